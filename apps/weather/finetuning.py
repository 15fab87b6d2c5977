"""Fine-tuning an ensemble's members from pretrained weights, locally or on a Ray cluster."""

import math
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from scratchnet import models, nn
from scratchnet.autograd import Function
from scratchnet.backends import Array, Backend
from scratchnet.data.batches import ImageBatches
from scratchnet.data.loader import CapturableBatches
from scratchnet.data.splits import TrainingData
from scratchnet.errors import InputError, TooLargeError
from scratchnet.modelfile import MODEL_NAME, Model
from scratchnet.models.outliers import OutlierAwareClassifier, split_classifier
from scratchnet.nn import init
from scratchnet.tensor import Tensor, observing
from scratchnet.training.fitting import (
    check_batch_fits,
    fit,
    get_memory_limit,
    prefix_validation_metrics,
    validate_classifier,
)
from scratchnet.training.jobs import JobResult
from scratchnet.training.runs import CHECKPOINT_NAME, Checkpoint, Run
from scratchnet.training.scoring import Classifier
from scratchnet.training.trainer import BatchSource, Trainer
from scratchnet.watcher import Watcher

from ..common.options import RANDOM_WEIGHTS, hash_file
from .config import WeatherConfig
from .inference import BATCH_SIZE, IMAGE_SIZE, TASK, MemberOutputs, get_ensemble, load_model
from .outliers import add_outlier_detector, calibrate_member
from .selection import calibrate_temperature

if TYPE_CHECKING:
    from scratchnet.training.cluster.pool import Cluster

type WeightFiles = Mapping[str, Path | str]  # by the member's name
type BatchWrapper = Callable[[CapturableBatches], BatchSource]
type JobEvent = str | ProgressEvent | Checkpoint | list[Mapping[str, Any]]  # or rows of metrics


class InitialWeights:
    """Initial weights for the members `names`: the user's `files`, or else pretrained ones."""

    def __init__(self, names: Sequence[str], files: WeightFiles, watcher: Watcher) -> None:
        if not names:
            raise InputError("Give at least one member, such as resnet18.")
        for name in names:
            models.check_name(name)
            if names.count(name) > 1:
                raise InputError(f"{name} is listed twice; for two, join two runs with `vote`.")
        if unknown_names := [name for name in files if name not in names]:
            raise InputError(
                f"--weights names {unknown_names[0]}, which is not a member; give one of "
                f"{', '.join(names)}."
            )
        self.files, self.watcher = files, watcher
        self._cache: dict[str, models.Weights | None] = {}

    def find_weights(self, name: str) -> models.Weights | None:
        """Return the weights of member `name`. For random ones, tell the user and return None."""
        if name not in self._cache:
            file = self.files.get(name)
            self._cache[name] = None if file == RANDOM_WEIGHTS else models.find_weights(name, file)
            if not self._cache[name]:
                reason = "as asked" if file else f"as none are known; see --weights {name}=FILE"
                self.watcher.note(f"{name} will start from random weights, {reason}")
        return self._cache[name]

    def hash_files(self) -> dict[str, str]:
        return {name: hash_file(file) for name, file in self.files.items()}


class MemberRun(NamedTuple):
    """A member to train. `run` is the member's own directory, and `seed` is its ensemble's."""

    name: str
    run: Run
    seed: list[int]


@dataclass(frozen=True, eq=False)
class TrainedMember:
    network: nn.Module  # maps images of `IMAGE_SIZE` to logits
    outputs: MemberOutputs  # on the validation images
    weights_origin: str  # a sentence on where its initial weights came from


class ProgressEvent(NamedTuple):
    image_count: float
    total_count: float


def get_input_size(backbone: models.Backbone, config: WeatherConfig) -> int:
    """Return the side in pixels at which `backbone` trains. AlexNet's linear layers fix its own."""
    return backbone.side if isinstance(backbone, models.AlexNet) else config.size or backbone.side


def prepend_resize(backbone: models.Backbone, config: WeatherConfig) -> nn.Module:
    """Return `backbone` after the crop and resize that let it take images of `IMAGE_SIZE`."""
    resize = nn.Resize(get_input_size(backbone, config), config.crop_fraction)
    return nn.Sequential(resize, backbone)


@dataclass(frozen=True, eq=False)
class FineTuneContext:
    """What the `FineTuneJob`s on one device share, with the images on the GPU if they fit."""

    data: TrainingData
    config: WeatherConfig
    backend: Backend
    wrap_batches: BatchWrapper | None = None

    @cached_property
    def train_pixels(self) -> Array:
        return self.backend.store_dataset(self.data.train.pixels)

    @cached_property
    def validation_pixels(self) -> Array:
        return self.backend.store_dataset(self.data.validation.pixels)

    def create_batches(self, side: int) -> BatchSource:
        """Return augmented training batches of `side` × `side` pixels."""
        labels, config = self.data.train.labels, self.config
        batches = ImageBatches(
            self.train_pixels, labels, len(self.data.classes), self.backend, config.augmentation,
            config.label_smoothing, side=side, balance=config.balance,
        )  # fmt: skip
        return self.wrap_batches(batches) if self.wrap_batches else batches


@dataclass(frozen=True, eq=False)
class FineTuneJob:
    """The `Job` of one member. It never opens `run`: its caller writes the events there."""

    name: str
    run: Run
    seed: int
    backbone: models.Backbone
    weights_origin: str
    checkpoint: Checkpoint | None

    def __str__(self) -> str:
        return self.name

    def __call__(self, context: FineTuneContext, emit: Callable[[JobEvent], object]) -> JobResult:
        """Train the backbone with the cross-entropy loss, on targets that `ImageBatches` smooths.

        Return its weights, and as metrics its validation `outputs`, the `fit_result`, and the
        outlier `detector` that is fitted afterwards (None if there are too few images).
        """
        config, recipe, data = context.config, context.config.recipe, context.data
        network = prepend_resize(self.backbone.to(context.backend), config)
        batches = context.create_batches(get_input_size(self.backbone, config))
        min_steps = math.ceil(config.min_steps / recipe.epochs)
        recipe = replace(recipe, steps_per_epoch=max(recipe.count_steps(len(batches)), min_steps))
        classifier, labels = Classifier(network, BATCH_SIZE), data.validation.labels

        def validate(_: nn.Module) -> dict[str, float]:
            score = validate_classifier(classifier, context.validation_pixels, labels)
            return prefix_validation_metrics(asdict(score))

        trainer, proxy = Trainer(self.backbone, recipe), _EventProxy(self, emit)
        fit_result = fit(trainer, batches, validate, proxy, self.seed, proxy)
        trainer.optimizer.zero_grad()
        member = add_outlier_detector(network, data.train)
        outputs = calibrate_member(member, context.validation_pixels)
        detector = None
        if isinstance(member, OutlierAwareClassifier):
            detector = member.detector.to("portable")
        metrics = {"outputs": outputs, "detector": detector, "fit_result": fit_result}
        return JobResult(metrics, self.backbone.state_dict())


class _EventProxy(Watcher):
    """A job's watcher and `CheckpointStore`, which passes every message and write to `emit`."""

    def __init__(self, job: FineTuneJob, emit: Callable[[JobEvent], object]) -> None:
        self.job, self.emit, self.directory = job, emit, job.run.directory

    def note(self, text: str) -> None:
        self.emit(text)

    def progress(self, task: str, done: float, total: float, unit: str) -> None:
        self.emit(ProgressEvent(done, total))

    def read_checkpoint(self) -> Checkpoint | None:
        return self.job.checkpoint

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.emit(checkpoint)

    def write_metrics(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self.emit(list(rows))


@dataclass(eq=False)
class MemberTrainer:
    """Fine-tunes members on `backend`, or on `cluster` if given, and saves each as a model.

    `wrap_batches` transforms the training batches, as distillation does. `seconds` and
    `image_count` are totals over the epochs that it has run.
    """

    data: TrainingData
    config: WeatherConfig
    initial_weights: InitialWeights
    backend: Backend
    watcher: Watcher
    wrap_batches: BatchWrapper | None = None
    cluster: "Cluster | None" = None
    seconds: float = 0.0
    image_count: int = 0

    def check_member(self, name: str) -> None:
        """Raise InputError if member `name` doesn't fit in memory, or its weights are unusable."""
        with init.skip_init():
            backbone = models.build(name, len(self.data.classes)).freeze()
        limit = get_memory_limit(self.backend, self.cluster)
        side, batch_size = get_input_size(backbone, self.config), self.config.recipe.batch_size
        activation_count = count_activations(backbone, side, bool(limit and limit.is_gpu))
        try:
            check_batch_fits(backbone.count_parameters(), activation_count, batch_size, limit)
        except TooLargeError as error:
            raise TooLargeError(f"{name}: {error}") from error
        self.initial_weights.find_weights(name)

    def load_member(self, member_run: MemberRun) -> TrainedMember:
        """Load a member whose training has finished, and delete any leftover checkpoint."""
        name, run, _ = member_run
        (run.directory / CHECKPOINT_NAME).unlink(missing_ok=True)
        model = load_model(run.directory / MODEL_NAME, self.backend)
        [network] = get_ensemble(model).members.values()
        network = add_outlier_detector(network, self.data.train)  # an older release saved none
        outputs = calibrate_member(network, self.data.validation.pixels)
        return TrainedMember(network, outputs, model.details["starts"][name])

    def train_members(self, runs: Sequence[MemberRun]) -> Generator[TrainedMember, None, None]:
        """Train or resume each member, and yield them in order. Closing this cancels the rest."""
        if self.cluster:
            yield from self._train_on_cluster(runs, self.cluster)
            return
        context = FineTuneContext(self.data, self.config, self.backend, self.wrap_batches)
        for job in map(self._create_job, runs):
            yield self._save_member(job, job(context, partial(self._handle_event, job)))

    def _train_on_cluster(
        self, runs: Sequence[MemberRun], cluster: "Cluster"
    ) -> Iterator[TrainedMember]:
        """Train the members concurrently, one on each worker, and yield them in order."""
        pending_jobs, image_counts = deque[FineTuneJob](), dict[Path, float]()

        def submit_job(member_run: MemberRun) -> FineTuneJob:
            pending_jobs.append(self._create_job(member_run))
            return pending_jobs[-1]

        def reload_checkpoint(job: FineTuneJob) -> FineTuneJob:
            return replace(job, checkpoint=job.run.read_checkpoint())

        def handle_event(job: FineTuneJob, event: JobEvent) -> None:
            if isinstance(event, ProgressEvent):  # one progress bar for all members
                image_counts[job.run.directory] = event.image_count
                total_count = len(runs) * event.total_count
                self.watcher.progress("Training", sum(image_counts.values()), total_count, "images")
            else:
                self._handle_event(job, f"{job}: {event}" if isinstance(event, str) else event)

        prepare = partial(FineTuneContext, self.data, self.config, wrap_batches=self.wrap_batches)
        with cluster.crew(len(runs), prepare, reload_checkpoint) as pool:
            self.watcher.note(f"Ray: {pool}")
            for result in pool.run(map(submit_job, runs), handle_event):
                if result is None:
                    raise TooLargeError(
                        f"{pending_jobs[0]} doesn't fit in the memory of {pool.device_name}; "
                        "start another run with a smaller --batch-size"
                    )
                yield self._save_member(pending_jobs.popleft(), result)

    def _create_job(self, member_run: MemberRun) -> FineTuneJob:
        """Create the member's directory, and return its job with any checkpoint in there."""
        name, run, run_seed = member_run
        # Each member sees the images in its own order, so that their errors differ more.
        seed = int(np.random.default_rng([*run_seed, zlib.crc32(name.encode())]).integers(2**32))
        backbone, weights_origin = self._create_backbone(name, seed)
        self.watcher.note(f"{name}: {weights_origin}")
        run.directory.mkdir(parents=True, exist_ok=True)
        return FineTuneJob(name, run, seed, backbone, weights_origin, run.read_checkpoint())

    def _create_backbone(self, name: str, seed: int) -> tuple[models.Backbone, str]:
        """Return the backbone, with any pretrained stages frozen, and its weights' origin."""
        with nn.seeded(seed):
            backbone = models.build(name, len(self.data.classes))
        if (weights := self.initial_weights.find_weights(name)) is None:
            return backbone, "All of its weights start random."
        weights_origin = models.load_pretrained(backbone, weights)
        if not isinstance(backbone, models.DRN):  # whose stem is not pretrained
            for stage in backbone.stages[: self.config.frozen_stages]:
                stage.freeze()
        return backbone, weights_origin

    def _handle_event(self, job: FineTuneJob, event: JobEvent) -> None:
        """Pass a message or progress to the watcher, or write a checkpoint or metrics."""
        match event:
            case str():
                self.watcher.note(event)
            case ProgressEvent(image_count, total_count):
                self.watcher.progress(f"Training {job}", image_count, total_count, "images")
            case Checkpoint():
                job.run.write_checkpoint(event)
            case list():
                job.run.write_metrics(event)

    def _save_member(self, job: FineTuneJob, result: JobResult) -> TrainedMember:
        """Save a job's `result` as a calibrated one-member model, in place of its checkpoint."""
        self.seconds += result.metrics["fit_result"].seconds
        self.image_count += result.metrics["fit_result"].image_count
        job.backbone.load_state_dict(result.weights)
        network = prepend_resize(job.backbone.to(self.backend), self.config)
        if detector := result.metrics["detector"]:
            network = OutlierAwareClassifier(*split_classifier(network), detector.to(self.backend))
        member = TrainedMember(network.eval(), result.metrics["outputs"], job.weights_origin)
        probabilities, labels = member.outputs.probabilities[None], self.data.validation.labels
        vote = calibrate_temperature(models.Vote("A", [1]), probabilities, labels)
        model = create_ensemble_model({job.name: member}, vote, self.data)
        model.save(job.run.directory / MODEL_NAME)
        (job.run.directory / CHECKPOINT_NAME).unlink()  # three times the model's size
        return member


def count_activations(backbone: nn.Module, side: int, products_only: bool) -> int:
    """Count the values that `backbone`'s operations output for one `side` × `side` image.

    `products_only` counts convolutions and matrix products alone. A GPU's peak memory is
    proportional to that count: the full one overstates it up to sixfold for gated networks.
    """
    sizes: list[int] = []

    def record_size(function: Function, inputs: object, output: Tensor) -> None:
        if not products_only or function.count_flops(output.data):
            sizes.append(output.data.size)

    with observing(record_size):
        backbone(Tensor(np.zeros((1, side, side, 3), np.float32)))
    return sum(sizes)


def create_ensemble_model(
    members: dict[str, TrainedMember], vote: models.Vote, source: Model | TrainingData
) -> Model:
    """Return the `Model` of `members` under `vote`, with the classes and split of `source`."""
    ensemble = models.Ensemble({name: member.network for name, member in members.items()}, vote)
    origins = {name: member.weights_origin for name, member in members.items()}
    details = {"rule": vote.rule, "starts": origins}
    return Model(ensemble, source.classes, IMAGE_SIZE, TASK, details, source.seen, held=source.held)
