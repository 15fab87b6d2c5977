"""Separable image resampling: nearest-neighbor, bilinear, bicubic and area filters.

Along one axis, each filter is a sparse matrix that depends only on the lengths. So one operation
applies them all, and its gradient is the same operation with the matrices transposed.
"""

import functools
from collections.abc import Sequence

import numpy as np

from scratchnet.autograd import Function
from scratchnet.backends import Array
from scratchnet.backends.portable.sampling import Taps

FILTER_RADII = {"bilinear": 1, "bicubic": 2}  # in input pixels, without antialiasing
NEAREST_OFFSETS = {"nearest": 0, "nearest-exact": 0.5}  # of the sample within an output pixel
CUBIC_COEFFICIENT = -0.75  # as in OpenCV
ANTIALIASED_CUBIC_COEFFICIENT = -0.5  # as in Pillow


class Resample(Function):
    """Multiply [N, H, W, C] by one sparse matrix along H, and by another along W."""

    saved_inputs = ()

    def __init__(self, row_taps: Taps, column_taps: Taps) -> None:
        passes = [(1, row_taps), (2, column_taps)]
        # The pass along W has the shorter runs, so it is applied to the fewer rows.
        passes = passes[::-1] if len(row_taps) > row_taps.input_length else passes
        self.passes = [(axis, taps) for axis, taps in passes if not taps.is_identity]
        self.returns_view = not self.passes

    def forward(self, x: Array) -> Array:
        for axis, taps in self.passes:
            x = self.backend.resample(x, axis, taps)
        return x

    def backward(self, grad: Array) -> Array:
        for axis, taps in reversed(self.passes):
            grad = self.backend.resample(grad, axis, taps.transposed)
        return grad


class Interpolate(Resample):
    """Resize images of `input_size` to `size`, both (height, width), without antialiasing.

    The other arguments are those of `compute_taps`, with a scale factor or None for each axis.
    """

    def __init__(
        self,
        input_size: Sequence[int],
        size: Sequence[int],
        scale_factors: Sequence[float | None],
        mode: str,
        align_corners: bool,
    ) -> None:
        self.scale_factors, self.mode, self.align_corners = scale_factors, mode, align_corners
        axes = zip(input_size, size, scale_factors, strict=True)
        super().__init__(*(compute_taps(*axis, mode, align_corners) for axis in axes))


@functools.lru_cache(maxsize=256)
def compute_taps(
    input_length: int,
    length: int,
    scale_factor: float | None,
    mode: str,
    align_corners: bool,
    antialias: bool = False,
) -> Taps:
    """Return the filter that resizes one axis from `input_length` to `length`.

    Args:
        scale_factor: Output pixels for each input pixel. None for the ratio of the lengths.
        mode: A key of `FILTER_RADII` or `NEAREST_OFFSETS`.
        align_corners: Whether the centers of the first and last pixels align, not their edges.
        antialias: Whether to widen the filter when shrinking, and renormalize it at the edges.
    """
    # PyTorch's channels-last kernels ignore the factor where they have a shortcut for the lengths.
    is_copy = length == input_length and (antialias or mode in ("nearest", "bilinear"))
    if is_copy or (mode == "nearest" and length == 2 * input_length):
        scale_factor = None
    step = 1 / scale_factor if scale_factor else input_length / length
    step = (input_length - 1) / max(length - 1, 1) * (length > 1) if align_corners else step
    outputs = np.arange(length)[:, None]
    if mode in NEAREST_OFFSETS:  # in float32, which decides the ties as in PyTorch
        positions = (outputs + NEAREST_OFFSETS[mode]).astype(np.float32) * np.float32(step)
        return Taps.create_selection(np.minimum(positions, input_length - 1), input_length)
    centers = outputs * step if align_corners and not antialias else (outputs + 0.5) * step - 0.5
    widening = max(step, 1) if antialias else 1
    radius = FILTER_RADII[mode] * widening
    indices = np.floor(centers - radius) + 1 + np.arange(np.ceil(2 * radius))
    distances = abs(indices - centers) / widening
    if mode == "bilinear":
        weights = np.maximum(1 - distances, 0)
    else:
        a = ANTIALIASED_CUBIC_COEFFICIENT if antialias else CUBIC_COEFFICIENT
        near, far = compute_near_cubic(distances, a), compute_far_cubic(distances, a)
        weights = np.where(distances <= 1, near, far * (distances < 2))
    clipped = indices.clip(0, input_length - 1)
    if antialias:
        weights *= indices == clipped
        weights /= weights.sum(1, keepdims=True)
    return Taps(clipped, weights, input_length)


def compute_near_cubic(distance: Array, a: float = CUBIC_COEFFICIENT) -> Array:
    """Return Keys' cubic convolution kernel with coefficient `a`, at a `distance` from 0 to 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def compute_far_cubic(distance: Array, a: float = CUBIC_COEFFICIENT) -> Array:
    """Return the same kernel at a `distance` from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * a


@functools.lru_cache(maxsize=256)
def compute_area_taps(input_length: int, length: int) -> Taps:
    """Return the filter that averages each of the `length` windows of an adaptive pool."""
    edges = np.arange(length + 1)[:, None] * input_length
    starts, ends = edges[:-1] // length, -(-edges[1:] // length)
    indices = starts + np.arange((ends - starts).max())
    return Taps(np.minimum(indices, ends - 1), (indices < ends) / (ends - starts), input_length)


@functools.lru_cache(maxsize=256)
def compute_window_taps(input_length: int, length: int) -> Taps:
    """Return the selection that lays those windows end to end, each padded with its last pixel."""
    return Taps.create_selection(compute_area_taps(input_length, length).indices, input_length)
