"""Training a weather ensemble: fine-tune the members, select their vote, then test and report."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends import Backend
from scratchnet.data.classes import match_classes
from scratchnet.data.dataset import Catalog, ImageSet, read_catalog
from scratchnet.data.splits import TrainingData
from scratchnet.errors import InputError
from scratchnet.modelfile import MODEL_NAME, Model
from scratchnet.models.ensemble import Rule
from scratchnet.training.fitting import FitResult, note_if_finished
from scratchnet.training.runs import MEMBERS_DIRECTORY, REPEATS_DIRECTORY, REPORT_NAME, Run
from scratchnet.watcher import SILENT, Watcher

from ..common.evaluation import load_held_out_images, remap_labels
from ..common.report import write_report
from ..common.training import LoadedData, TrainingJob, run_training
from . import evaluation, finetuning
from .config import CONFIG_TYPES, MIN_SIZE, PRESETS, WeatherConfig
from .finetuning import InitialWeights, MemberRun, MemberTrainer, TrainedMember, WeightFiles
from .inference import IMAGE_SIZE, get_ensemble, has_detectors, load_model, run_member
from .report import TITLE, build_sections
from .selection import check_rule, select_ensemble

type Members = dict[str, TrainedMember]  # by name


@dataclass(frozen=True)
class EnsembleResult:
    """The result of `weather vote`. Only `test` is unbiased: `validation` selected the vote."""

    rule: str
    parameters: int
    validation: evaluation.WeatherMetrics
    test: evaluation.WeatherMetrics | None
    model: str  # the model file's path
    report: str


@dataclass(frozen=True)
class WeatherTrainingResult(EnsembleResult):
    """The result of `weather train` and `distill`: the first run's, with times for this call."""

    images: int  # in the training set
    seconds: float
    images_per_second: float
    runs: tuple[float, ...]  # each run's accuracy, on the test split if there is one
    mean_accuracy: float


@dataclass(frozen=True, eq=False)
class SelectionData:
    """The images that a vote is selected on. `reference` has the classes and the split record."""

    catalog: Catalog
    reference: Model | TrainingData
    validation: ImageSet
    notes: Sequence[str]
    rule: Rule | None  # None to select it too
    z_threshold: float  # as in `WeatherConfig`


def train(
    data: Path | str,
    out: Path | str,
    *,
    preset: str = "default",
    members: Sequence[str] | None = None,
    weights: WeightFiles | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    size: int | None = None,
    rule: Rule | None = None,
    runs: int = 1,
    group_by: str = "auto",
    seed: int = 0,
    backend: Backend | None = None,
    ray: str | None = None,
    ray_device: str = "auto",
    watcher: Watcher = SILENT,
) -> WeatherTrainingResult:
    """Train a voting ensemble, or resume its run. An option that is None takes the preset's value.

    Args:
        data: A directory of classified images, or the file that describes it.
        out: The run directory, which gets the model, its members, the metrics and the report.
        preset: `default` or `paper`.
        members: The architectures to fine-tune, such as `["resnet18", "se-resnet18"]`.
        weights: A safetensors file or `"random"` by member name, in place of the hub's weights.
        epochs: Passes over the training set. By default a small dataset gets longer epochs.
        batch_size: Images per step.
        size: The members' input size in pixels, from 80 to 256.
        rule: The voting rule: `A`, `NA`, `G` or `B`. By default validation selects it.
        runs: How many times to train on the same split, for a mean accuracy.
        group_by: Which images stay in the same split, as for `--group-by`.
        seed: Seeds the split, the initial weights and the augmentation.
        backend: The device to train on. The default is the CPU.
        ray: The address of a Ray cluster to train the members on, or `local`.
        ray_device: The device of the Ray workers.
        watcher: Receives progress and notes.
    """
    members = None if members is None else tuple(members)
    return run_training(WeatherTraining(locals()))


class WeatherData(NamedTuple):
    """The list of all images, and the decoded training and validation splits."""

    catalog: Catalog
    splits: TrainingData


class WeatherTraining(TrainingJob[WeatherConfig, WeatherData, WeatherTrainingResult]):
    """The steps of `weather train`. Its runs share the split, but no other random choice."""

    name, presets, config_types = "weather train", PRESETS, CONFIG_TYPES
    teacher: Model | None = None  # in a distillation, its classes and its split are kept
    wrap_batches: finetuning.BatchWrapper | None = None  # in a distillation, gives soft targets

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(arguments)
        if (size := self.options["size"]) is not None and not MIN_SIZE <= size <= IMAGE_SIZE:
            raise InputError(f"A size must be from {MIN_SIZE} to {IMAGE_SIZE} pixels, not {size}.")
        if self.options["epochs"] is not None:  # explicit epochs are single passes, however short
            self.config = replace(self.config, min_steps=0)
        weight_files, run_count = self.options.pop("weights") or {}, self.options.pop("runs", 1)
        self.initial_weights = InitialWeights(self.config.members, weight_files, self.watcher)
        check_rule(self.options.get("rule"))
        if run_count < 1:
            raise InputError(f"The number of runs must be 1 or more, not {run_count}.")
        repeats = (Path(REPEATS_DIRECTORY, str(number)) for number in range(2, run_count + 1))
        self.directories = [self.run_directory, *(self.run_directory / path for path in repeats)]

    def load_dataset(self) -> LoadedData[WeatherData]:
        catalog, config, teacher = read_catalog(self.data_path), self.config, self.teacher
        classes = (teacher or catalog).classes
        catalog = evaluation.note_missing_classes(catalog, classes)
        match_classes(catalog.classes, classes)
        _check_class_sizes(catalog, config)
        splitting: dict[str, Any] = {"validation": config.validation, "test": config.test}
        if teacher:
            splitting["previous"] = teacher.seen, teacher.held
        loaded = self.load_image_splits(catalog, IMAGE_SIZE, on_disk=True, **splitting)
        if not len((splits := loaded.dataset).validation):
            raise InputError(f"{catalog.root}: every validation image was trained on; add new ones")
        if teacher:
            train = remap_labels(splits.train, splits.classes, classes)
            validation = remap_labels(splits.validation, splits.classes, classes)
            splits = replace(splits, classes=classes, train=train, validation=validation)
        return LoadedData(WeatherData(catalog, splits), loaded.digest, loaded.notes)

    def _create_member_trainer(self) -> MemberTrainer:
        """Return a trainer for the members, with the current `config`."""
        inputs = self.dataset.splits, self.config, self.initial_weights
        return MemberTrainer(*inputs, self.backend, self.watcher, self.wrap_batches, self.cluster)

    def resolve_config(self) -> WeatherConfig:
        """Check each untrained member's memory and initial weights; return `config` unchanged.

        Then add the hashes of the weight files to `options`, since they are now known to exist.
        """
        member_trainer = self._create_member_trainer()
        for name in self.config.members:
            if not all(_is_member_finished(directory, name) for directory in self.directories):
                member_trainer.check_member(name)
        self.options["weights"] = self.initial_weights.hash_files()
        return self.config

    def complete_run(self, run: Run) -> WeatherTrainingResult:
        member_trainer = self._create_member_trainer()
        runs = [replace(run, directory=directory) for directory in self.directories]
        results = self._train_ensembles(runs, member_trainer)
        accuracies = tuple((result.test or result.validation).accuracy for result in results)
        timing = FitResult([], member_trainer.seconds, member_trainer.image_count)
        return WeatherTrainingResult(
            **vars(results[0]),
            images=len(member_trainer.data.train),
            seconds=timing.seconds,
            images_per_second=timing.images_per_second,
            runs=accuracies,
            mean_accuracy=statistics.fmean(accuracies),
        )

    def _train_ensembles(
        self, runs: Sequence[Run], member_trainer: MemberTrainer
    ) -> list[EnsembleResult]:
        """Complete `runs`. All their members are submitted at once, to keep a cluster busy."""
        (catalog, splits), rule, results = self.dataset, self.options.get("rule"), []
        z_threshold = self.config.z_threshold
        data = SelectionData(catalog, splits, splits.validation, splits.notes, rule, z_threshold)
        member_runs = [self._list_member_runs(run, index) for index, run in enumerate(runs)]
        pending = [
            member_run
            for index, run in enumerate(runs)
            for member_run in member_runs[index]
            if not _is_member_finished(run.directory, member_run.name)
        ]
        with closing(member_trainer.train_members(pending)) as trained:
            for index, run in enumerate(runs):
                if len(runs) > 1:
                    self.watcher.note(f"Run {index + 1} of {len(runs)}")
                members = _collect_members(run, member_runs[index], member_trainer, trained)
                results.append(finalize_ensemble(run, data, members, self.backend, self.watcher))
        return results

    def _list_member_runs(self, run: Run, run_index: int) -> list[MemberRun]:
        """Return the subdirectory and the seed of each member of `run`."""
        parent, seed = run.directory / MEMBERS_DIRECTORY, [self.seed, run_index]
        names = self.config.members
        return [MemberRun(name, replace(run, directory=parent / name), seed) for name in names]


def _check_class_sizes(catalog: Catalog, config: WeatherConfig) -> None:
    """Raise `InputError` if a class has too few images to give one to each split."""
    counts, splits = Counter(e.key for e in catalog.entries), {e.split for e in catalog.entries}
    min_count = 3 if config.test and splits == {"train"} else 2
    faults = [
        f"{catalog.root}: class `{key}` has {count} image(s), too few to split; "
        f"it needs {min_count}, and is better with 20: add some, or remove it"
        for key, count in counts.items()
        if count < min_count
    ]
    if faults and "validation" not in splits:
        raise InputError(*faults)


def _is_member_finished(run_directory: Path, member_name: str) -> bool:
    """Return whether the member's model, or the run's ensemble, has been saved."""
    directories = run_directory, run_directory / MEMBERS_DIRECTORY / member_name
    return any((directory / MODEL_NAME).exists() for directory in directories)


def _collect_members(
    run: Run,
    member_runs: list[MemberRun],
    member_trainer: MemberTrainer,
    trained: Iterator[TrainedMember],
) -> Members:
    """Load each finished member or take it from `trained`, and copy its metrics into `run`."""
    members, rows, is_finished = {}, [], run.is_finished
    for member_run in member_runs:
        if member_run.run.is_finished:
            members[member_run.name] = member_trainer.load_member(member_run)
        elif not is_finished:
            members[member_run.name] = next(trained)
        if not is_finished:
            history = member_run.run.read_history("validation_accuracy")
            rows += [{"member": member_run.name, **row} for row in history]
            run.write_metrics(rows)
    return members


def finalize_ensemble(
    run: Run, data: SelectionData, members: Members, backend: Backend, watcher: Watcher
) -> EnsembleResult:
    """Select a vote among `members` and save it; only then test it and write the report.

    A finished `run` keeps its model, and `members` may lack those whose files were deleted.
    """
    model_path, report_path = run.directory / MODEL_NAME, run.directory / REPORT_NAME
    if note_if_finished(run, watcher):
        model = load_model(model_path, backend)
        if not (members.keys() >= get_ensemble(model).members.keys() and has_detectors(model)):
            members = members | _extract_members(model, data.validation)
    else:
        probabilities = np.stack([member.outputs.probabilities for member in members.values()])
        labels = data.validation.labels
        indices, vote = select_ensemble(probabilities, labels, data.z_threshold, data.rule)
        selected = dict([*members.items()][index] for index in indices)
        model = finetuning.create_ensemble_model(selected, vote, data.reference)
        model.save(model_path)

    outputs = {name: member.outputs for name, member in members.items()}
    validation = evaluation.SplitOutputs("validation", data.validation, outputs)
    test, notes = _run_on_test_split(data.catalog, model, members, watcher)
    for note in notes:
        watcher.note(note)
    report_notes = [*data.notes, *notes]
    sections = build_sections(run, model, members, validation, test, data.catalog, report_notes)
    write_report(report_path, TITLE, sections)
    return EnsembleResult(
        rule=get_ensemble(model).vote.rule,
        parameters=model.network.count_parameters(),
        validation=evaluation.compute_metrics(validation, model),
        test=evaluation.compute_metrics(test, model) if test else None,
        model=str(model_path),
        report=str(report_path),
    )


def _extract_members(model: Model, validation: ImageSet) -> Members:
    """Return the members of a saved ensemble, with their outputs on `validation`."""
    origins = model.details["starts"]
    return {
        name: TrainedMember(network, run_member(network, validation.pixels), origins[name])
        for name, network in get_ensemble(model).members.items()
    }


def _run_on_test_split(
    catalog: Catalog, model: Model, members: Members, watcher: Watcher
) -> tuple[evaluation.SplitOutputs | None, list[str]]:
    """Return the members' outputs on the test split, if any, and notes on excluded images."""
    if not (catalog.get_split("test") or len(model.held.test)):
        return None, []
    try:
        held_out = load_held_out_images(replace(catalog, notes=()), model, watcher, on_disk=True)
    except InputError as error:  # the model is already saved, so the run still succeeds
        return None, [f"Not tested: {error}"]
    if held_out.split != "test":
        return None, []
    networks = {name: member.network for name, member in members.items()}
    notes = [f"Testing: {note}" for note in held_out.notes] if catalog.get_split("test") else []
    return evaluation.run_members(held_out, networks, watcher), notes
