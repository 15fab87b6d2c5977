"""The steps that every training command shares: presets, overrides, data loading and resuming."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from scratchnet.backends import Backend, get_backend
from scratchnet.data import use_legacy_rules
from scratchnet.data.classes import abridge_names
from scratchnet.data.dataset import Catalog, ProgressCallback
from scratchnet.data.splits import TrainingData, load_training_data
from scratchnet.errors import InputError
from scratchnet.modelfile import SETTINGS_NAME
from scratchnet.training.cluster import open_cluster
from scratchnet.training.fitting import FitResult, note_if_finished
from scratchnet.training.runs import Run, open_run
from scratchnet.training.trainer import Recipe
from scratchnet.watcher import Watcher

if TYPE_CHECKING:
    from scratchnet.training.cluster.pool import Cluster


class LoadedData[Dataset](NamedTuple):
    """A dataset, the digest by which a run recognizes it, and the messages that describe it."""

    dataset: Dataset
    digest: str
    notes: Sequence[str]


class TrainingJob[Config, Dataset, Result](ABC):
    """One call of a training command. `run_training` calls its steps, and sets its attributes.

    Args:
        arguments: The command function's arguments by name, which is its `locals()` on entry.

    Attributes:
        config: The preset that the `preset` option names, with the other options applied.
        options: The arguments that affect the result, which `settings.json` stores under their
            names and a resumed run must repeat.
        defaults: What None stands for in `options`, so that a resumed run may give either.
    """

    name: ClassVar[str]  # stored in settings.json
    presets: Mapping[str, Config]
    config_types: ClassVar[Sequence[type]]  # the classes that a stored config may contain
    cluster: "Cluster | None"
    dataset: Dataset

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.options = options = dict(arguments)
        self.data_path, self.run_directory = Path(options.pop("data")), Path(options.pop("out"))
        self.backend: Backend = options.pop("backend") or get_backend()
        self.watcher: Watcher = options.pop("watcher")
        self.ray, self.ray_device = options.pop("ray", None), options.pop("ray_device", "auto")
        self.seed: int = options["seed"]
        preset = get_preset(self.presets, options.get("preset", "default"))
        self.config: Config = _apply_options(preset, options)
        self.defaults = _find_defaults(preset, options)

    @abstractmethod
    def load_dataset(self) -> LoadedData[Dataset]:
        """Read and split the data at `data_path`."""

    @abstractmethod
    def resolve_config(self) -> Config:
        """Return `config` adapted to `dataset`. Raise `InputError` before anything is written."""

    def create_stored_config(self) -> Config:
        """Return the config that a new run stores. A resumed run never calls this."""
        return self.config

    @abstractmethod
    def complete_run(self, run: Run) -> Result:
        """Do what remains of `run`: train, save the model, and write the report."""

    def load_image_splits(
        self, catalog: Catalog, side: int, **splitting: Any
    ) -> LoadedData[TrainingData]:
        """Call `load_training_data` on `catalog` with this job's seed, grouping and progress."""
        if self.seed < 0:
            raise InputError(f"A seed must be 0 or more, not {self.seed}.")
        progress, group_by = create_loading_callback(self.watcher), self.options["group_by"]
        splits = load_training_data(
            catalog, side, seed=self.seed, group_by=group_by, progress=progress, **splitting
        )
        names = abridge_names([image_class.name for image_class in splits.classes], 4)
        summary = f"Training: {len(splits.train):,} images of {len(splits.classes)} classes"
        return LoadedData(splits, splits.digest, [f"{summary}: {names}", *splits.notes])

    def fit_unless_finished(
        self, run: Run, fit_model: Callable[[Run], FitResult], *metric_names: str
    ) -> FitResult:
        """Call `fit_model`, or for a finished run read its history, which has `metric_names`."""
        if note_if_finished(run, self.watcher):
            return FitResult(run.read_history(*metric_names), seconds=0, image_count=0)
        return fit_model(run)


def run_training[Config, Dataset, Result](job: TrainingJob[Config, Dataset, Result]) -> Result:
    """Start `job` in its run directory, or resume it there with the config that the run stored."""
    with open_cluster(job.ray, job.ray_device, job.watcher) as job.cluster:
        job.dataset, digest, _ = load_run_data(job.load_dataset, job.run_directory, job.watcher)
        job.config = job.resolve_config()
        with open_run(
            job.run_directory, job.name, job.options, digest, job.create_stored_config, job.defaults
        ) as run:
            job.config = run.load_config(job.config_types)
            return job.complete_run(run)


def get_preset[Config](presets: Mapping[str, Config], name: str) -> Config:
    """Return `presets[name]`, or raise an `InputError` that lists the presets."""
    if name not in presets:
        raise InputError(f"There is no preset {name!r}; choose from {', '.join(presets)}.")
    return presets[name]


def override_fields[Config](config: Config, **values: Any) -> Config:
    """Return a copy of the dataclass `config` with those of `values` that are not None."""
    overrides = {name: value for name, value in values.items() if value is not None}
    return replace(config, **overrides)  # type: ignore[type-var]


def _apply_options(config: Any, options: Mapping[str, Any]) -> Any:
    """Override each field of `config`, at any depth, with the option of the same name.

    An option that is None is ignored. A `Recipe` takes only `epochs` and `batch_size`.
    """
    if isinstance(config, Recipe):
        recipe = override_fields(config, epochs=options.get("epochs"))
        return recipe.with_batch_size(options.get("batch_size"))
    values = {
        name: _apply_options(value, options) if is_dataclass(value) else options.get(name)
        for name, value in vars(config).items()
    }
    return override_fields(config, **values)


def _find_defaults(preset: object, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `preset`, at any depth, that have the names of `options`."""
    defaults: dict[str, Any] = {}
    for name, value in vars(preset).items():
        if is_dataclass(value):
            defaults |= _find_defaults(value, options)
        elif name in options and name != "epochs":  # the default epochs depend on the dataset
            defaults[name] = value
    return defaults


def create_loading_callback(watcher: Watcher) -> ProgressCallback:
    """Return a callback that reports a data loader's progress to `watcher`."""
    return lambda done, total: watcher.progress("Loading", done, total, "images")


def load_run_data[Dataset](
    load: Callable[[], LoadedData[Dataset]], run_directory: Path, watcher: Watcher
) -> LoadedData[Dataset]:
    """Call `load` as the run in `run_directory` did, if there is one, and show the data's notes."""
    if (run_directory / SETTINGS_NAME).is_file():
        loaded = _load_matching(load, str(Run.read(run_directory).data_digest), watcher)
    else:
        loaded = load()
    for note in loaded.notes:
        watcher.note(note)
    return loaded


def _load_matching[Dataset](
    load: Callable[[], LoadedData[Dataset]], stored_digest: str, watcher: Watcher
) -> LoadedData[Dataset]:
    """Call `load`, under the legacy data rules if only those reproduce `stored_digest`.

    If neither set of rules does, the current ones apply, and `open_run` refuses the changed data.
    """
    outcome: LoadedData[Dataset] | InputError
    try:
        if (outcome := load()).digest.startswith(stored_digest):
            return outcome
    except InputError as error:
        outcome = error
    with use_legacy_rules(), suppress(InputError):
        if (legacy_data := load()).digest.startswith(stored_digest):
            watcher.note(
                "This run keeps its data as an earlier version read and split it. "
                "It is now read or split differently: train into a new directory to use that"
            )
            return legacy_data
    if isinstance(outcome, InputError):
        raise outcome
    return outcome
