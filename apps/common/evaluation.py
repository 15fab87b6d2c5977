"""What evaluating a sign model and a weather model share: held-out images and top-1 metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from scratchnet.data.classes import ImageClass, match_classes
from scratchnet.data.dataset import Catalog, ImageSet
from scratchnet.data.splits import HeldOutImages, load_held_out
from scratchnet.modelfile import Model
from scratchnet.watcher import Watcher

from .training import create_loading_callback


@dataclass(frozen=True)
class ClassificationMetrics:
    """A classifier's results on `split`. `accuracy` is top-1, and includes `unsure` predictions."""

    split: str
    accuracy: float
    images: int
    errors: int
    unsure: int

    @classmethod
    def from_masks(
        cls, split: str, is_correct: np.ndarray, is_unsure: np.ndarray, **subclass_fields: Any
    ) -> Self:
        """Count the boolean masks [N], which have an entry for each image."""
        counts = len(is_correct), int((~is_correct).sum()), int(is_unsure.sum())
        return cls(split, float(is_correct.mean()), *counts, **subclass_fields)


def load_held_out_images(
    catalog: Catalog, model: Model, watcher: Watcher, on_disk: bool = False
) -> HeldOutImages:
    """Load the images of `catalog` to evaluate `model` on, labeled with its class indices."""
    match_classes(catalog.classes, model.classes)  # fail before any image is decoded
    progress = create_loading_callback(watcher)
    held_out = load_held_out(
        catalog, model.side, model.seen, progress, held=model.held, on_disk=on_disk
    )
    return replace(held_out, images=remap_labels(held_out.images, catalog.classes, model.classes))


def remap_labels(
    images: ImageSet, source_classes: Sequence[ImageClass], target_classes: Sequence[ImageClass]
) -> ImageSet:
    """Return `images` with labels that index `target_classes` instead of `source_classes`."""
    target_indices = np.array(match_classes(source_classes, target_classes))
    return replace(images, labels=target_indices[images.labels])
