"""Shuffled, augmented batches for image classification, with label smoothing."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from scratchnet.backends import Array, Backend
from scratchnet.data.augment import Augmentation
from scratchnet.data.cache import Pixels
from scratchnet.data.loader import CapturableBatches, Loader
from scratchnet.tensor import Tensor

NO_CLASS = -1  # the label of an image that belongs to no class, whose target is uniform


class ImageBatches(CapturableBatches):
    """A source of augmented images and target probabilities, which is the same on every device.

    The images are kept on a GPU if they fit. Otherwise they are read a batch at a time, as a
    `PixelFile` is on the CPU.

    Args:
        pixels: uint8 [N, S, S, 3].
        labels: [N] class indices below `num_classes`, or `NO_CLASS` for a negative example.
        num_classes: The length of each target.
        backend: The back end that holds and augments the images.
        augmentation: The random transforms.
        label_smoothing: The probability mass of each target that is spread over all classes.
        negative_fraction: The mean fraction of a batch that is negatives, however many there are.
        side: The side of the output images in pixels, by default S.
        balance: Whether to oversample a class that is n times rarer than the commonest √n times.
    """

    def __init__(
        self,
        pixels: Pixels,
        labels: np.ndarray,
        num_classes: int,
        backend: Backend,
        augmentation: Augmentation,
        label_smoothing: float = 0,
        negative_fraction: float = 0,
        *,
        side: int | None = None,
        balance: bool = False,
    ) -> None:
        positives = np.flatnonzero(labels >= 0)
        if not len(positives):
            raise ValueError("there are no images of any class to draw batches from")
        # The kernel indexes with these, and can't check them.
        _, height, *_ = shape = pixels.shape
        if shape != (len(labels), height, height, 3):
            raise ValueError(f"expected pixels of [{len(labels)}, side, side, 3], got {shape}")
        if labels.max() >= num_classes:
            raise ValueError(f"expected labels below num_classes={num_classes}, got {labels.max()}")
        if balance:
            counts = np.bincount(labels[positives])[labels[positives]]
            positives = positives.repeat(np.rint(np.sqrt(counts.max() / counts)).astype(int))
        self.positive_indices, self.negative_indices = positives, np.flatnonzero(labels == NO_CLASS)
        self.pixels, self.side = backend.store_dataset(pixels), side or height
        self.backend, self.params = backend, augmentation.to_params()
        self.negative_fraction = negative_fraction
        self.target_rows = np.where(labels == NO_CLASS, num_classes, labels.astype(np.int64))
        smoothed = np.eye(num_classes) * (1 - label_smoothing) + label_smoothing / num_classes
        target_table = np.vstack([smoothed, np.full(num_classes, 1 / num_classes)])
        self.target_table = backend.create_constant(target_table.astype(np.float32))

    def __len__(self) -> int:
        return len(self.positive_indices)

    def create_loader(self, step_count: int, batch_size: int) -> Loader:
        return _ImageLoader(self, step_count, batch_size)

    def draw_samples(self, step_count: int, batch_size: int, seed: list[int]) -> np.ndarray:
        """Return uint32 [step_count, batch_size, 3]: image index, target row and random key.

        No image of a class repeats before all are seen.
        """
        rng = np.random.default_rng(seed)
        negative_counts = rng.binomial(batch_size, self.negative_fraction, (step_count, 1))
        is_positive = np.arange(batch_size) < batch_size - negative_counts
        positive_count = is_positive.sum()
        orders = np.tile(self.positive_indices, (math.ceil(positive_count / len(self)), 1))
        indices = np.empty(is_positive.shape, np.intp)
        indices[is_positive] = rng.permuted(orders, axis=1).ravel()[:positive_count]
        indices[~is_positive] = rng.choice(self.negative_indices, negative_counts.sum())
        keys = rng.integers(2**32, size=indices.shape)
        return np.stack([indices, self.target_rows[indices], keys], axis=2).astype(np.uint32)


class _ImageLoader(Loader):
    """The loader of `ImageBatches`, whose device state is the epoch's `draw_samples`."""

    def __init__(self, batches: ImageBatches, step_count: int, batch_size: int) -> None:
        self.batches = batches
        self.samples = batches.backend.xp.empty((step_count, batch_size, 3), np.uint32)

    def start_epoch(self, seed: list[int]) -> Iterable[Sequence[Tensor]]:
        backend, pixels = self.batches.backend, self.batches.pixels
        step_count, batch_size, _ = self.samples.shape
        samples = self.batches.draw_samples(step_count, batch_size, seed)
        step_inputs: Iterable[Sequence[Tensor]] = itertools.repeat((), step_count)
        if not isinstance(pixels, backend.xp.ndarray):
            # Launches don't wait, so the host reads a batch while the GPU trains on earlier ones.
            indices = samples[..., 0].astype(np.intp)
            step_inputs = ([Tensor(pixels[row], backend=backend)] for row in indices)
            samples[..., 0] = np.arange(batch_size)
        backend.copy_from_host(self.samples, samples)
        return step_inputs

    def load_batch(self, step_index: Array, /, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        batches, backend = self.batches, self.batches.backend
        images, targets = backend.augment_batch(
            inputs[0].data if inputs else batches.pixels, batches.target_table, self.samples,
            step_index, batches.params, batches.side,
        )  # fmt: skip
        return Tensor(images, backend=backend), Tensor(targets, backend=backend)
