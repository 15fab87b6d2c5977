"""The training loop with validation and checkpoints, and the memory check that precedes it."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from scratchnet.backends import Backend
from scratchnet.data.cache import Pixels, get_host_memory
from scratchnet.errors import InputError, TooLargeError
from scratchnet.nn import Module
from scratchnet.training.runs import CHECKPOINT_NAME, Checkpoint, Run
from scratchnet.training.scoring import Classifier, Score
from scratchnet.training.trainer import BatchSource, DivergenceError, Trainer
from scratchnet.watcher import Watcher

if TYPE_CHECKING:
    from scratchnet.training.cluster.pool import Cluster

CHECKPOINT_SECONDS = 2  # the minimum interval: shorter epochs share a checkpoint
FAST_WRITE_SECONDS = 0.1  # slower checkpoint writes lengthen the interval in proportion

BYTES_PER_PARAMETER = 4 * 10  # with its gradient, the optimizer's state and a checkpoint's copies
HOST_BYTES_PER_ACTIVATION = 10  # before and after batch norm, and some of the gradients
# Upper bounds on the peak of a step, graph workspace included, over the built-in networks.
# tests/apps/test_memory.py checks them on the emulator.
GPU_FP16_BYTES_PER_ACTIVATION = 8
GPU_FP32_BYTES_PER_ACTIVATION = 12
GPU_MIN_FRACTION = 0.5  # of those bounds: the lowest peak, under which no batch is refused
GPU_USABLE_FRACTION = 0.75  # of its free memory: the data set may take the rest


@dataclass(frozen=True)
class FitResult:
    """`history` has one row per epoch. `seconds` and `image_count` exclude resumed epochs."""

    history: list[dict[str, float]]
    seconds: float
    image_count: int

    @property
    def images_per_second(self) -> float:
        return self.image_count / self.seconds if self.image_count else 0


class CheckpointStore(Protocol):
    """The part of a `Run` that `fit` uses. A remote worker implements it with a proxy."""

    @property
    def directory(self) -> Path: ...

    def read_checkpoint(self) -> Checkpoint | None: ...

    def write_checkpoint(self, checkpoint: Checkpoint) -> None: ...

    def write_metrics(self, rows: Iterable[Mapping[str, Any]]) -> None: ...


def fit(
    trainer: Trainer,
    batches: BatchSource,
    validate: Callable[[Module], dict[str, float]],
    run: CheckpointStore,
    seed: int,
    watcher: Watcher,
    validation_interval: int = 1,
) -> FitResult:
    """Train the epochs of `trainer.recipe` that the checkpoint of `run` lacks.

    Args:
        trainer: A new trainer, into which any checkpoint is loaded.
        batches: The training data.
        validate: Maps `trainer.result` to metrics, which are added to the epoch's row.
        run: Stores the checkpoint and the metrics.
        seed: Determines the batches.
        watcher: Receives the progress, and the metrics at each checkpoint.
        validation_interval: Epochs between validations, counted back from the last epoch.
    """
    history = []
    if checkpoint := run.read_checkpoint():
        try:
            trainer.load_state_dict(checkpoint.state)
            history = checkpoint.header["history"]
        except (ValueError, KeyError) as error:
            path = run.directory / CHECKPOINT_NAME
            raise InputError(f"{path}: from another run ({error}); move it away") from error
        run.write_metrics(history)
        watcher.note(f"Resuming after epoch {len(history)}")

    epochs, batch_size = trainer.recipe.epochs, trainer.recipe.batch_size
    images_per_epoch = trainer.recipe.count_steps(len(batches)) * batch_size
    resumed_count = image_count = len(history) * images_per_epoch

    def on_step() -> None:
        nonlocal image_count
        image_count += batch_size
        watcher.progress("Training", image_count, epochs * images_per_epoch, "images")

    start_time = time.monotonic()
    deadline = start_time + CHECKPOINT_SECONDS
    for epoch in range(len(history) + 1, epochs + 1):
        metrics = {"loss": trainer.epoch(batches, epoch - 1, seed, on_step)}
        if (epochs - epoch) % validation_interval == 0:
            metrics |= validate(trainer.result)
        history.append({"epoch": epoch, **metrics})
        if (now := time.monotonic()) > deadline or epoch == epochs:
            run.write_checkpoint(Checkpoint(trainer.state_dict(), {"history": history}))
            run.write_metrics(history)
            slowdown = max(1, (time.monotonic() - now) / FAST_WRITE_SECONDS)
            deadline = now + CHECKPOINT_SECONDS * slowdown
            fields = (f"{name.replace('_', ' ')} {value:.4f}" for name, value in metrics.items())
            watcher.note(f"Epoch {epoch}/{epochs}: {', '.join(fields)}")
    return FitResult(history, time.monotonic() - start_time, image_count - resumed_count)


def note_if_finished(run: Run, watcher: Watcher) -> bool:
    """Return whether `run` has finished, and if so tell `watcher` that its model is kept."""
    if run.is_finished:
        watcher.note("This run has finished, so its model is kept as it is")
    return run.is_finished


def prefix_validation_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return `metrics` with `validation_` before each name, as in `metrics.jsonl`."""
    return {f"validation_{name}": value for name, value in metrics.items()}


def validate_classifier(classifier: Classifier, pixels: Pixels, labels: np.ndarray) -> Score:
    """Score `classifier` on uint8 `pixels` [N, H, W, 3]. Raise if its loss is not finite."""
    with np.errstate(all="ignore"):  # divergence is reported once, below
        score = Score.from_probabilities(classifier(pixels), labels)
    if not math.isfinite(score.loss):
        raise DivergenceError(
            "The validation loss stopped being finite. The last good checkpoint is kept; "
            "start another run with a larger batch or a smaller network."
        )
    return score


class MemoryLimit(NamedTuple):
    """A device's memory, and how much of it one activation takes in a training step.

    A batch is refused only if it exceeds `total_bytes`, which other processes don't change.
    So a run that has started is never refused on resuming because the GPU is busy.
    `usable_bytes` only determines the batch size that a refusal suggests.
    """

    device: str
    total_bytes: int
    usable_bytes: int
    bytes_per_activation: int
    is_gpu: bool = False


def get_memory_limit(backend: Backend, cluster: "Cluster | None" = None) -> MemoryLimit | None:
    """Return the limit of `cluster`'s largest node if there is a cluster, or else of `backend`.

    Return None for a cluster of GPUs, whose memory only the workers can query.
    """
    if cluster:
        if cluster.uses_gpus:
            return None
        node_bytes = cluster.max_node_bytes
        return MemoryLimit("any node", node_bytes, node_bytes, HOST_BYTES_PER_ACTIVATION)
    if memory := backend.get_available_memory():
        is_mixed = backend.initial_loss_scale is not None
        itemsize = GPU_FP16_BYTES_PER_ACTIVATION if is_mixed else GPU_FP32_BYTES_PER_ACTIVATION
        usable_bytes = int(GPU_USABLE_FRACTION * memory.free_bytes)
        return MemoryLimit(backend.name, memory.total_bytes, usable_bytes, itemsize, is_gpu=True)
    host_bytes = get_host_memory()
    return MemoryLimit(backend.name, host_bytes, host_bytes, HOST_BYTES_PER_ACTIVATION)


def check_batch_fits(
    parameter_count: int, activation_count: int, batch_size: int, limit: MemoryLimit | None
) -> None:
    """Raise TooLargeError, naming a batch size that fits, if a training step exceeds `limit`.

    `activation_count` is the number of values that the layers output for one image.
    """
    if limit is None:
        return

    def get_max_batch_size(byte_count: int, fraction: float = 1) -> int:
        remaining_bytes = byte_count - BYTES_PER_PARAMETER * parameter_count
        bytes_per_image = fraction * limit.bytes_per_activation * activation_count
        return math.floor(remaining_bytes / bytes_per_image)

    if batch_size <= get_max_batch_size(limit.total_bytes, GPU_MIN_FRACTION if limit.is_gpu else 1):
        return
    if (suggested_size := get_max_batch_size(limit.usable_bytes)) > 0:
        remedy = f"at most {suggested_size:,} fit"
    elif get_max_batch_size(limit.total_bytes) > 0:
        remedy = "use a smaller --batch-size, and stop any other program that uses the GPU"
    else:
        remedy = "choose a smaller network"
    raise TooLargeError(
        f"A batch of {batch_size:,} images doesn't fit in the memory of {limit.device}; {remedy}."
    )
