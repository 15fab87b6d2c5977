"""Warping images by a grid of sample positions, as in spatial transformer networks.

A position is (x, y), from −1 at the left and top to 1 at the right and bottom. Those are the
centers of the corner pixels if `align_corners`, and otherwise their outer edges.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

from scratchnet.nn.functional.sizes import get_image_size
from scratchnet.ops.interpolation import compute_far_cubic, compute_near_cubic
from scratchnet.ops.sampling import SampleBilinear
from scratchnet.tensor import Tensor, apply, promote_to_float, widen_to_float32
from scratchnet.tensor.conversion import cast_if_needed

__all__ = ["affine_grid", "grid_sample"]

type Tap = tuple[Tensor, Tensor]  # indices [N, P] along one axis, and their weights [N, P, 1]

_MODES = "bilinear", "nearest", "bicubic"
_PADDING_MODES = "zeros", "border", "reflection"


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """Return the positions [N, H, W, 2] that the matrices `theta` [N, 2, 3] map each pixel to.

    `size` is the shape [N, H, W, C] of the output of `grid_sample`. Its C is not used.
    """
    if len(size) != 4 or theta.shape != (size[0], 2, 3):
        raise ValueError(
            f"expected theta [N, 2, 3] and size [N, H, W, C], got {theta.shape}, {size}"
        )
    if size[1] in (1, 3) and size[3] > 4:
        raise ValueError(
            f"affine_grid: {size=} looks like [N, C, H, W]; pass [N, H, W, C], with a C of 1 if "
            f"the height is {size[1]}"
        )
    theta = widen_to_float32(theta)[:, :, None]
    y, x = (_create_pixel_centers(length, bool(align_corners), theta) for length in size[1:3])
    # As planes [N, 2, H, W], so that every inner loop is long.
    planes = theta[..., :1] * x + (theta[..., 1:2] * y[:, None] + theta[..., 2:])
    return planes.permute(0, 2, 3, 1)


def _create_pixel_centers(length: int, align_corners: bool, like: Tensor) -> Tensor:
    """Return the positions [length] of an axis's pixels, with the dtype and device of `like`."""
    doubled = like.backend.xp.arange(1 - length, length, 2, dtype=like.dtype)
    return Tensor(doubled, backend=like.backend) / max(length - align_corners, 1)


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample the images `input` [N, H, W, C] at the positions `grid` [N, H', W', 2].

    Args:
        input: The images.
        grid: An (x, y) for each pixel of the output [N, H', W', C].
        mode: "bilinear", "nearest" or "bicubic".
        padding_mode: What lies outside an image: "zeros", its "border" or its "reflection".
        align_corners: Whether ±1 is the center of an outermost pixel, not its outer edge.
    """
    if mode not in _MODES or padding_mode not in _PADDING_MODES:
        raise ValueError(
            f"grid_sample: expected a mode in {_MODES} and a padding_mode in "
            f"{_PADDING_MODES}, got {mode!r} and {padding_mode!r}"
        )
    (height, width), batch_size = get_image_size(input), len(input)
    if grid.ndim != 4 or (len(grid), grid.shape[3]) != (batch_size, 2):
        raise ValueError(f"grid_sample: expected grid [{batch_size}, H, W, 2], got {grid.shape}")
    input, align_corners = promote_to_float(input), bool(align_corners)
    grid = cast_if_needed(grid, np.result_type(grid.dtype, input.dtype, np.float32))
    if not math.prod(grid.shape):  # an empty result that gradients pass through
        return input.sum((1, 2), keepdim=True) * cast_if_needed(grid[..., :1], input.dtype)
    coordinates = grid.reshape(batch_size, -1, 2).unbind(2)
    columns, rows = (
        _to_pixels(positions, length, padding_mode if mode != "bicubic" else "zeros", align_corners)
        for positions, length in zip(coordinates, (width, height), strict=True)
    )
    if mode == "bilinear":
        samples = apply(SampleBilinear(), input, columns, rows)
    else:
        options = mode, padding_mode, align_corners
        samples = _sum_taps(
            input, _find_taps(columns, width, *options), _find_taps(rows, height, *options)
        )
    return samples.reshape(*grid.shape[:3], input.shape[3])


def _to_pixels(positions: Tensor, length: int, padding_mode: str, align_corners: bool) -> Tensor:
    """Convert `positions` to pixels along an axis of `length`, and apply `padding_mode`."""
    pixels = positions * ((length - align_corners) / 2) + (length - 1) / 2
    if padding_mode == "zeros":
        return pixels
    pixels = _reflect(pixels, length, align_corners) if padding_mode == "reflection" else pixels
    is_inside = (pixels > 0) & (pixels < length - 1)  # on the border, there is no gradient
    return pixels.where(is_inside, pixels.detach().clamp(0, length - 1))


def _reflect(pixels: Tensor, length: int, align_corners: bool) -> Tensor:
    """Mirror the positions `pixels` about the outermost pixels' centers, or else their edges."""
    period = max(2 * (length - align_corners), 1)
    pixels = pixels % period
    return pixels.minimum(period - (not align_corners) - pixels)


def _find_taps(
    pixels: Tensor, length: int, mode: str, padding_mode: str, align_corners: bool
) -> list[Tap]:
    """Return the nearest pixel, or the four around it, for each of the positions `pixels`."""
    if mode == "nearest":
        taps = [(pixels.detach().round(), pixels * 0 + 1)]
    else:
        t = pixels - (origins := pixels.detach().floor())
        near = compute_near_cubic(t), compute_near_cubic(1 - t)
        weights = compute_far_cubic(1 + t), *near, compute_far_cubic(2 - t)
        taps = [(origins + offset, weight) for offset, weight in enumerate(weights, -1)]
    results = []
    for positions, weight in taps:
        if padding_mode == "reflection":
            positions = _reflect(positions, length, align_corners)
        clamped = positions.clamp(0, length - 1)
        weight = weight * (clamped == positions) if padding_mode == "zeros" else weight
        results.append((clamped.astype(np.int64), weight.unsqueeze(2)))
    return results


def _sum_taps(images: Tensor, columns: list[Tap], rows: list[Tap]) -> Tensor:
    """Return the weighted sum [N, P, C] of the pixels at each pair of a row and a column."""
    pixels = images.flatten(1, 2)
    terms = (
        pixels.take_along_dim((row * images.shape[2] + column).unsqueeze(2), 1) * (v * u)
        for (row, v), (column, u) in itertools.product(rows, columns)
    )
    return cast_if_needed(functools.reduce(operator.add, terms), images.dtype)
