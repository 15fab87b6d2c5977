"""Knowledge distillation of an ensemble into one small network, on mixup images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scratchnet.autograd import no_grad
from scratchnet.backends import Array
from scratchnet.data.loader import CapturableBatches, Loader
from scratchnet.modelfile import Model, hash_network
from scratchnet.models import Ensemble
from scratchnet.tensor import Tensor
from scratchnet.watcher import SILENT, Watcher

from ..common.training import run_training
from .config import DISTILLATION
from .finetuning import WeightFiles
from .inference import get_ensemble
from .training import WeatherTraining, WeatherTrainingResult


class DistillationBatches(CapturableBatches):
    """Mixup of `batches`, with the mean probabilities of the members of `teacher` as soft targets.

    A teacher has memorized its training images, so on those it only repeats the labels. Mixed
    images show how it weighs one kind of evidence against another (Beyer et al., 2022).
    """

    def __init__(self, batches: CapturableBatches, teacher: Ensemble) -> None:
        self.batches, self.teacher, self.backend = batches, teacher.eval(), batches.backend

    def __len__(self) -> int:
        return len(self.batches)

    def create_loader(self, step_count: int, batch_size: int) -> Loader:
        image_loader = self.batches.create_loader(step_count, batch_size)
        return _MixupLoader(image_loader, self.teacher, batch_size)


class _MixupLoader(Loader):
    """A step's first input is its mixup weights. The others are those of `image_loader`."""

    def __init__(self, image_loader: Loader, teacher: Ensemble, batch_size: int) -> None:
        self.image_loader, self.teacher, self.batch_size = image_loader, teacher, batch_size
        self.owners = [teacher, image_loader, *image_loader.owners]

    def start_epoch(self, seed: list[int]) -> Iterable[Sequence[Tensor]]:
        rng, backend = np.random.default_rng([*seed, 1, 1]), self.teacher.backend

        def sample_mixup_weights() -> Tensor:
            weights = rng.beta(0.4, 0.4, (self.batch_size, 1, 1, 1))
            return Tensor(weights.astype(np.float32), backend=backend)

        return ([sample_mixup_weights(), *inputs] for inputs in self.image_loader.start_epoch(seed))

    @no_grad()
    def load_batch(self, step_index: Array, /, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        weights, *image_inputs = inputs
        images, _ = self.image_loader.load_batch(step_index, *image_inputs)
        mixed = images + (images[::-1] - images) * weights
        # The plain mean: calibration would sharpen it, and a majority rule would hide uncertainty.
        member_probabilities = self.teacher.compute_member_probabilities(mixed)
        return mixed, self.teacher.vote.compute_weighted_mean(*member_probabilities)


def distill(
    data: Path | str,
    model: Model,
    out: Path | str,
    *,
    student: str | None = None,
    weights: WeightFiles | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    size: int | None = None,
    group_by: str = "auto",
    seed: int = 0,
    watcher: Watcher = SILENT,
) -> WeatherTrainingResult:
    """Train one network to reproduce an ensemble's outputs, or resume that training.

    Args:
        data: A data set. The teacher's split of it is kept.
        model: The teacher, on the device that is to train the student.
        out: The run directory.
        student: A backbone's name; by default, `mpn-cov-resnet18-short`.
        weights: The student's initial weights by its name: a safetensors file, or `random`.
        epochs: Passes over the training images.
        batch_size: Images per training step.
        size: The side in pixels of the student's input.
        group_by: How images are grouped so that a group stays on one side of the split.
        seed: Determines every random choice.
        watcher: Receives the progress.
    """
    return run_training(WeatherDistillation(locals()))


class WeatherDistillation(WeatherTraining):
    """The steps of `weather distill`: a training of one member, with the teacher's targets."""

    name = "weather distill"

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        options, student = dict(arguments), arguments["student"]
        self.teacher = options.pop("model")
        network = get_ensemble(self.teacher)
        self.wrap_batches = partial(DistillationBatches, teacher=network)
        members = DISTILLATION.members if student is None else (student,)
        self.presets = {"default": replace(DISTILLATION, members=members)}
        super().__init__({"teacher": hash_network(network), **options, "backend": network.backend})
        self.defaults["student"] = DISTILLATION.members[0]
