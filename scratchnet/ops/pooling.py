"""Max and average pooling, global pooling, and covariance (second-order) pooling."""

import functools
import math
import operator

import numpy as np

from scratchnet.autograd import ClosureFunction
from scratchnet.backends import Array, Backend, Window
from scratchnet.backends.types import Pair
from scratchnet.ops.conv import check_images
from scratchnet.ops.padding import get_interior, pad_constant


class Pool2d(ClosureFunction):
    """Max pooling (if `is_max`) or average pooling of [N, H, W, C] over `window`.

    The other arguments are those of `nn.functional.avg_pool2d`. With their defaults, this is one
    primitive. Otherwise the input is first extended, or the result is rescaled.
    """

    def __init__(
        self,
        window: Window,
        *,
        is_max: bool,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor: int | None = None,
    ) -> None:
        sizes = zip(window.padding, window.kernel_size, strict=True)
        if any(2 * padding > kernel_size for padding, kernel_size in sizes):
            raise ValueError(f"{window}: padding must be at most half of kernel_size")
        self.window, self.is_max = window, is_max
        self.count_include_pad, self.divisor = count_include_pad, divisor
        # Rounding the size up equals this much more padding at the bottom and right.
        self.overhang = _get_overhang(window) if ceil_mode else (0, 0)

    def forward(self, x: Array) -> Array:
        check_images(x)
        backend, window, size = self.backend, self.window, x.shape[1:3]
        self.interior = self.scale = None
        if any(self.overhang) and _adds_windows(window, size, self.overhang):
            widths = (0, 0), (0, self.overhang[0]), (0, self.overhang[1]), (0, 0)
            self.interior = get_interior(x.shape, widths)
            x = pad_constant(backend, x, widths, -math.inf if self.is_max else 0)
        y, self.backward_fn = (backend.max_pool2d if self.is_max else backend.avg_pool2d)(x, window)
        excludes_padding = any(window.padding) and not self.count_include_pad
        if self.divisor:
            self.scale = backend.create_scalar(
                math.prod(window.kernel_size) / self.divisor, y.dtype
            )
        elif not self.is_max and (self.interior or excludes_padding):
            axes = size, y.shape[1:3], window.kernel_size, window.stride, window.padding
            rows, columns = (
                _get_average_corrections(backend, y.dtype, self.count_include_pad, *axis)
                for axis in zip(*axes, strict=True)
            )
            self.scale = backend.multiply(rows[:, None], columns)
        return y if self.scale is None else backend.multiply(y, self.scale)

    def backward(self, grad: Array) -> Array:
        grad = grad if self.scale is None else self.backend.multiply(grad, self.scale)
        grad_x = self.backward_fn(grad)
        return grad_x[self.interior] if self.interior else grad_x


def _get_overhang(window: Window) -> Pair:
    """Return how far a last window may pass the padding, such that it starts within the image."""
    axes = zip(window.kernel_size, window.stride, window.padding, window.dilation, strict=True)
    rows, columns = (min(stride - 1, (size - 1) * step - pad) for size, stride, pad, step in axes)
    return rows, columns


def _adds_windows(window: Window, size: Pair, overhang: Pair) -> bool:
    """Return whether more windows fit in images of `size` if they are extended by `overhang`."""
    try:
        count = window.get_output_size(*size)
    except ValueError:  # none fits without it
        return True
    return count != window.get_output_size(*map(operator.add, size, overhang))


@functools.cache  # never evicted, since a CUDA graph may hold the array's address
def _get_average_corrections(
    backend: Backend, dtype: np.dtype, count_include_pad: bool, *axis: int
) -> Array:
    """Return each window's length over the number of pixels that count in it, as [windows, 1].

    `axis` is the input's length, the number of windows, and their size, stride and padding.
    """
    length, count, kernel_size, stride, padding = axis
    starts, margin = np.arange(count) * stride - padding, padding * count_include_pad
    ends = np.minimum(starts + kernel_size, length + margin)
    ratios = kernel_size / (ends - np.maximum(starts, -margin))
    return backend.create_constant(ratios[:, None].astype(dtype))


class GlobalPool(ClosureFunction):
    """[outer, length, inner] to its mean over `length`, then its maximum if `with_maximum`."""

    def __init__(self, *, with_maximum: bool) -> None:
        self.with_maximum = with_maximum

    def forward(self, x: Array) -> Array:
        y, self.backward_fn = self.backend.global_pool(x, self.with_maximum)
        return y


class CovarianceSqrt(ClosureFunction):
    """[N, positions, C] to the matrix square root [N, C, C] of the channels' covariance."""

    def forward(self, x: Array) -> Array:
        self.input_shape = x.shape
        y, self.backward_fn = self.backend.covariance_sqrt(x)
        return y

    def count_flops(self, output: Array) -> int:
        """Count the three matrix products, and not the eigendecomposition between them."""
        rank = min(self.input_shape[1:])
        return int(2 * rank * (2 * math.prod(self.input_shape) + output.size))


class UpperTriangle(ClosureFunction):
    """[N, C, C] to its upper triangle [N, C (C + 1) / 2], in row-major order."""

    def forward(self, x: Array) -> Array:
        self.matrix_size = x.shape[1]
        y, self.backward_fn = self.backend.upper_triangle(x)
        return y
