"""Data augmentation: random crops, affine transforms, flips, color jitter, blur and erasing."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np

from scratchnet.backends import Array, Backend
from scratchnet.backends.portable.augment import AugmentParams
from scratchnet.schema import stored_as

if TYPE_CHECKING:  # Inference needs no `numpy.random`, which is slow to import.
    from numpy.random import Generator


@stored_as("Augmentation")
@dataclass(frozen=True)
class Augmentation:
    """The maximum strength of each random transform, in either direction. The default is none.

    Attributes:
        crop: Pixels of black padding, before a random crop of the original size at whole pixels.
        rotation: Degrees of rotation.
        zoom: The logarithm of the scale factor.
        stretch: The logarithm of the stretch factor, which changes the aspect ratio.
        shear: The shear factor.
        shift: Translation, as a fraction of the side.
        exposure: The logarithm of the brightness gain.
        tint: The logarithm of each color channel's own gain.
        saturation: The relative change in saturation.
        blur: The fraction of images that are blurred or sharpened.
        shade: The fraction of images that get a shadow or a glare.
        cover: The fraction of images that have a part occluded (random erasing).
        window: The minimum and maximum fraction of each side that a random resized crop keeps.
        mirror: Whether half of the images are flipped horizontally.
    """

    crop: int = 0
    rotation: float = 0
    zoom: float = 0
    stretch: float = 0
    shear: float = 0
    shift: float = 0
    exposure: float = 0
    tint: float = 0
    saturation: float = 0
    blur: float = 0
    shade: float = 0
    cover: float = 0
    window: tuple[float, float] = (1, 1)
    mirror: bool = False

    def __post_init__(self) -> None:
        if self.crop < 0 or not all(0 < fraction <= 1 for fraction in self.window):
            raise ValueError(
                "expected crop >= 0 and a window within (0, 1], "
                f"got crop={self.crop} and window={self.window}"
            )

    def to_params(self) -> AugmentParams:
        """Return these settings in the layout that `Backend.augment_batch` takes."""
        fields = asdict(self)
        fields["min_window"], fields["max_window"] = fields.pop("window")
        return AugmentParams(**fields)

    def apply(
        self,
        backend: Backend,
        images: Array,
        indices: np.ndarray,
        rng: Generator,
        side: int | None = None,
    ) -> Array:
        """Augment `images[indices]` of uint8 `images` [M, S, S, 3], with random keys from `rng`.

        Return float32 [N, side, side, 3] in 0..1. `side` defaults to S.
        """
        samples = np.zeros((1, len(indices), 3), np.uint32)
        samples[..., 0] = np.arange(len(images))[indices]
        samples[..., 2] = rng.integers(2**32, size=len(indices))
        arrays = images, np.zeros((1, 1), np.float32), samples, np.zeros(1, np.int32)
        images, target_table, samples, step_index = map(backend.asarray, arrays)
        return backend.augment_batch(
            images, target_table, samples, step_index, self.to_params(), side or images.shape[1]
        )[0]
