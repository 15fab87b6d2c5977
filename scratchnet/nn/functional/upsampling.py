"""Resizing images, and moving pixels between the spatial axes and the channels."""

import math
from collections.abc import Sequence

from scratchnet.nn.functional.pooling import adaptive_avg_pool2d
from scratchnet.nn.functional.sizes import (
    Size,
    get_image_size,
    repeat_for_axes,
    to_sizes,
    view_as_images,
    view_as_signals,
)
from scratchnet.ops import interpolation, movement
from scratchnet.tensor import Tensor, apply, promote_to_float

__all__ = ["interpolate", "pixel_shuffle", "pixel_unshuffle"]

_ANY_RANK_MODES = "nearest", "nearest-exact", "area"
_FILTER_MODES = {3: ("linear",), 4: ("bilinear", "bicubic")}  # by the input's number of axes


def interpolate(
    input: Tensor,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize images [N, H, W, C] or signals [N, L, C].

    Args:
        input: The images or signals. Only the nearest modes keep an integer dtype.
        size: The output's (height, width) or length. Give either this or `scale_factor`.
        scale_factor: Multiplies the input's size, which is then rounded down.
        mode: "nearest", "nearest-exact" or "area"; "bilinear" or "bicubic" for images; "linear"
            for signals.
        align_corners: Align the centers of the corner pixels, not their outer edges.
        recompute_scale_factor: Sample by the ratio of the rounded sizes, not by `scale_factor`.
        antialias: Widen the bilinear or bicubic filter when shrinking, as Pillow does.
    """
    _check_mode(input, mode, align_corners, antialias)
    lengths, factors = _resolve_size(input.shape[1:-1], size, scale_factor)
    factors = (None,) * len(lengths) if recompute_scale_factor else factors
    if input.ndim == 4:
        return _resize_images(input, lengths, factors, mode, bool(align_corners), antialias)
    images, mode = view_as_images(input), "bilinear" if mode == "linear" else mode
    images = _resize_images(images, (1, *lengths), (1, *factors), mode, bool(align_corners), False)
    return view_as_signals(images)


def _check_mode(input: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    """Raise ValueError unless `mode` suits `input` and the other arguments of `interpolate`."""
    if input.ndim not in _FILTER_MODES:
        raise ValueError(f"interpolate: expected [N, H, W, C] or [N, L, C], got {input.shape}")
    if mode not in (modes := _ANY_RANK_MODES + _FILTER_MODES[input.ndim]):
        raise ValueError(f"interpolate: expected a mode in {modes} for {input.shape}, got {mode!r}")
    if align_corners is not None and mode in _ANY_RANK_MODES:
        raise ValueError(f"interpolate: align_corners doesn't apply to {mode=}")
    if antialias and mode not in _FILTER_MODES[4]:
        raise ValueError(f"interpolate: antialias doesn't apply to {mode=}")


def _resolve_size(
    input_size: Sequence[int], size: Size | None, scale_factor: float | Sequence[float] | None
) -> tuple[tuple[int, ...], tuple[float | None, ...]]:
    """Return the output's length and the scale factor, or None, for each spatial axis."""
    if (size is None) == (scale_factor is None):
        raise ValueError(f"interpolate: give size or scale_factor, got {size} and {scale_factor}")
    factors = repeat_for_axes(scale_factor, len(input_size))
    if size is None:
        size = [math.floor(n * factor) for n, factor in zip(input_size, factors, strict=True)]
    if min(lengths := to_sizes(size, len(input_size))) < 1 or min(input_size) < 1:
        raise ValueError(f"interpolate: sizes must be positive, got {input_size} to {lengths}")
    return lengths, factors


def _resize_images(
    images: Tensor,
    size: tuple[int, ...],
    factors: tuple[float | None, ...],
    mode: str,
    align_corners: bool,
    antialias: bool,
) -> Tensor:
    """Apply the operation that suits the validated arguments of `interpolate`."""
    if mode == "area":
        return adaptive_avg_pool2d(images, size)
    input_size, factor = get_image_size(images), factors[0]
    if mode not in interpolation.NEAREST_OFFSETS:
        images = promote_to_float(images)
    elif factor and factors[1] == factor == int(factor):
        return apply(movement.Upsample(int(factor)), images)
    if antialias:
        axes = zip(input_size, size, factors, strict=True)
        taps = (interpolation.compute_taps(*axis, mode, align_corners, True) for axis in axes)
        return apply(interpolation.Resample(*taps), images)
    return apply(interpolation.Interpolate(input_size, size, factors, mode, align_corners), images)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Rearrange [N, H, W, C · r²] to [N, H · r, W · r, C], where r is `upscale_factor`.

    The input's channels are ordered by output channel, then row, then column, as in PyTorch.
    """
    (height, width), factor = get_image_size(input), upscale_factor
    if factor < 1 or input.shape[3] % factor**2:
        raise ValueError(f"pixel_shuffle: {input.shape[3]} channels don't fit {upscale_factor=}")
    batch_size, channels = len(input), input.shape[3] // factor**2
    blocks = input.reshape(batch_size, height, width, channels, factor, factor)
    blocks = blocks.permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch_size, height * factor, width * factor, channels)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Rearrange [N, H · r, W · r, C] to [N, H, W, C · r²]: the inverse of `pixel_shuffle`."""
    (height, width), factor = get_image_size(input), downscale_factor
    if factor < 1 or height % factor or width % factor:
        raise ValueError(f"pixel_unshuffle: {height}×{width} doesn't fit {downscale_factor=}")
    batch_size, rows, columns = len(input), height // factor, width // factor
    blocks = input.reshape(batch_size, rows, factor, columns, factor, input.shape[3])
    return blocks.permute(0, 1, 3, 5, 2, 4).reshape(batch_size, rows, columns, -1)
