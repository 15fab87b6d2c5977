"""Resizing by interpolation or by pixel shuffling, and bilinear resizing with a center crop."""

import functools
import numbers
from collections.abc import Callable, Sequence

import numpy as np

from scratchnet.backends.portable.sampling import Taps
from scratchnet.errors import reject_attributes
from scratchnet.nn import functional
from scratchnet.nn.functional.sizes import Size
from scratchnet.nn.module import Module
from scratchnet.ops.interpolation import Resample
from scratchnet.schema import omit_defaults, stored_as
from scratchnet.tensor import Tensor, apply, promote_to_float

__all__ = ["PixelShuffle", "PixelUnshuffle", "Resize", "Upsample"]

MAX_IMAGE_SIDE = 2048


def _reject_positional_number[**P](constructor: Callable[P, None]) -> Callable[P, None]:
    """Make `constructor` raise for a first argument that could be a size or a scale factor."""

    @functools.wraps(constructor)
    def check_and_construct(*args: P.args, **kwargs: P.kwargs) -> None:
        if len(args) > 1 and isinstance(args[1], numbers.Number):
            raise TypeError(f"Upsample({args[1]}) is ambiguous: write size= or scale_factor=")
        constructor(*args, **kwargs)

    return check_and_construct


@stored_as("Upsample", size="output_size", scale_factor="factor")
@omit_defaults("size", "mode", "align_corners", "recompute_scale_factor")
@reject_attributes(factor="scale_factor")
class Upsample(Module):
    """Resize [N, H, W, C] or [N, L, C]. The arguments are those of `functional.interpolate`.

    With neither `size` nor `scale_factor`, the size doubles. A single number needs its keyword.
    """

    @_reject_positional_number
    def __init__(
        self,
        size: Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        if size is None and scale_factor is None:
            scale_factor = 2
            if type(self).__init__ is Upsample.__init__ and not self.built_from[0]:
                self.built_from[1]["scale_factor"] = 2  # a model file stores the factor
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return functional.interpolate(input, self.size, self.scale_factor, *options)


@stored_as("PixelShuffle")
class PixelShuffle(Module):
    """Rearrange [N, H, W, C · r²] to [N, H · r, W · r, C], where r is `upscale_factor`."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return functional.pixel_shuffle(input, self.upscale_factor)


@stored_as("PixelUnshuffle")
class PixelUnshuffle(Module):
    """Rearrange [N, H · r, W · r, C] to [N, H, W, C · r²], where r is `downscale_factor`."""

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return functional.pixel_unshuffle(input, self.downscale_factor)


@stored_as("Resize")
class Resize(Module):
    """Crop the center of [N, H, W, C], and resample it bilinearly, without antialiasing.

    It lets networks with different input sizes share one input. The augmentation in training
    doesn't antialias either.

    Args:
        side: The output's height and width, in pixels.
        share: The fraction of each side to keep, at most 2. Above 1, the edge pixels repeat.
    """

    def __init__(self, side: int, share: float = 1) -> None:
        if not (1 <= side <= MAX_IMAGE_SIDE and 0 < share <= 2):
            raise ValueError(
                f"expected 1 <= side <= {MAX_IMAGE_SIDE} and 0 < share <= 2, got {side} and {share}"
            )
        self.side, self.share = side, share

    def forward(self, x: Tensor) -> Tensor:
        x, (height, width) = promote_to_float(x), x.shape[1:3]
        margin, is_odd = divmod(height - self.side, 2)
        if self.share * height == self.side <= height == width and not is_odd:  # on pixel centers
            return x[:, margin : margin + self.side, margin : margin + self.side]
        taps = (_compute_crop_taps(length, self.side, self.share) for length in (height, width))
        return apply(Resample(*taps), x)


@functools.lru_cache(maxsize=256)
def _compute_crop_taps(length: int, side: int, fraction: float) -> Taps:
    """Return the linear filter that takes `side` samples from the central `fraction` of an axis."""
    centers = ((np.arange(side) + 0.5) / side - 0.5) * fraction + 0.5
    positions = np.clip(centers * length - 0.5, 0, length - 1)
    indices = np.stack([np.floor(positions), np.ceil(positions)], 1)
    offsets = positions - indices[:, 0]
    return Taps(indices, np.stack([1 - offsets, offsets], 1), length)
