"""Max, average, adaptive and global pooling, and covariance pooling as in MPN-COV."""

import functools
from collections.abc import Callable

import numpy as np

from scratchnet.backends import Array, Backend
from scratchnet.nn import functional
from scratchnet.nn.functional.pooling import OutputSize
from scratchnet.nn.functional.sizes import Size
from scratchnet.nn.module import Module
from scratchnet.ops.pooling import CovarianceSqrt, UpperTriangle
from scratchnet.schema import omit_defaults, stored_as
from scratchnet.tensor import Tensor, apply

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AvgPool1d",
    "AvgPool2d", "CovariancePool", "GlobalAvgPool", "GlobalMaxPool", "MaxPool1d", "MaxPool2d",
]  # fmt: skip

MAX_ITERATIONS = 100
TRACE_EPS = 1e-12  # a constant feature map has a covariance of zero


class _MaxPool(Module):
    """Max pooling by the function `pool`."""

    pool: Callable[..., Tensor]

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if return_indices:
            raise ValueError(f"{type(self).__name__}: return_indices is not supported")
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation
        return self.pool(input, *geometry, self.ceil_mode)


@stored_as("MaxPool2d", kernel_size="size")
@omit_defaults("dilation", "return_indices", "ceil_mode")
class MaxPool2d(_MaxPool):
    """Max pooling of [N, H, W, C]. See `functional.max_pool2d`."""

    pool = staticmethod(functional.max_pool2d)


@stored_as("MaxPool1d")
class MaxPool1d(_MaxPool):
    """Max pooling of [N, L, C]. See `functional.max_pool2d`."""

    pool = staticmethod(functional.max_pool1d)


class _AvgPool(Module):
    """The arguments that `AvgPool1d` and `AvgPool2d` share."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode, self.count_include_pad = padding, ceil_mode, count_include_pad

    def _get_arguments(self) -> tuple[Size, Size, Size, bool, bool]:
        return self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad


@stored_as("AvgPool2d", kernel_size="size")
@omit_defaults("ceil_mode", "count_include_pad", "divisor_override")
class AvgPool2d(_AvgPool):
    """Average pooling of [N, H, W, C]. See `functional.avg_pool2d`."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        self.divisor_override = divisor_override

    def forward(self, input: Tensor) -> Tensor:
        return functional.avg_pool2d(input, *self._get_arguments(), self.divisor_override)


@stored_as("AvgPool1d")
class AvgPool1d(_AvgPool):
    """Average pooling of [N, L, C]. See `functional.avg_pool2d`."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.avg_pool1d(input, *self._get_arguments())


class _AdaptivePool(Module):
    """Pooling to `output_size` by the function `pool`."""

    pool: Callable[..., Tensor]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return self.pool(input, self.output_size)


@stored_as("AdaptiveAvgPool2d")
class AdaptiveAvgPool2d(_AdaptivePool):
    """Average pooling of [N, H, W, C] to [N, *output_size, C]."""

    pool = staticmethod(functional.adaptive_avg_pool2d)


@stored_as("AdaptiveAvgPool1d")
class AdaptiveAvgPool1d(_AdaptivePool):
    """Average pooling of [N, L, C] to [N, output_size, C]."""

    pool = staticmethod(functional.adaptive_avg_pool1d)


@stored_as("AdaptiveMaxPool2d")
class AdaptiveMaxPool2d(_AdaptivePool):
    """Max pooling of [N, H, W, C] to [N, *output_size, C]."""

    pool = staticmethod(functional.adaptive_max_pool2d)


@stored_as("AdaptiveMaxPool1d")
class AdaptiveMaxPool1d(_AdaptivePool):
    """Max pooling of [N, L, C] to [N, output_size, C]."""

    pool = staticmethod(functional.adaptive_max_pool1d)


@stored_as("GlobalAvgPool")
class GlobalAvgPool(Module):
    """Average [N, H, W, C] over H and W, to [N, C]."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((1, 2))


@stored_as("GlobalMaxPool")
class GlobalMaxPool(Module):
    """Take the maximum of [N, H, W, C] over H and W, to [N, C]."""

    def forward(self, x: Tensor) -> Tensor:
        return x.max((1, 2))


@stored_as("CovariancePool")
class CovariancePool(Module):
    """[N, H, W, C] to [N, C (C + 1) / 2]: the upper triangle of the covariance's square root.

    The matrix square root comes from `iterations` Newton–Schulz steps or, if that is None, from an
    eigendecomposition.
    """

    def __init__(self, iterations: int | None = None) -> None:
        if iterations is not None and not 1 <= iterations <= MAX_ITERATIONS:
            raise ValueError(f"expected 1 to {MAX_ITERATIONS} iterations, got {iterations}")
        self.iterations = iterations

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(len(x), -1, x.shape[3])
        if self.iterations is None:
            return apply(UpperTriangle(), apply(CovarianceSqrt(), rows))
        return apply(UpperTriangle(), _compute_newton_schulz_sqrt(rows, self.iterations))


def _compute_newton_schulz_sqrt(rows: Tensor, iterations: int) -> Tensor:
    """Approximate the square root [N, C, C] of the covariance of `rows` [N, positions, C]."""
    rows = rows.astype(np.result_type(rows.dtype, np.float32))
    centered = (rows - rows.mean(1, keepdim=True)) * rows.shape[1] ** -0.5
    trace: Tensor = (centered * centered).sum((1, 2), keepdim=True) + TRACE_EPS
    # With no eigenvalue above 1, `root` converges to the square root and `inverse` to its inverse.
    root: Tensor = centered.mT @ (centered / trace)
    inverse: Tensor | None = None
    offset = Tensor(_get_step_offset(rows.backend, rows.shape[2], rows.dtype), backend=rows.backend)
    for remaining in reversed(range(iterations)):
        step = root if inverse is None else inverse @ root
        step = step * -0.5 + offset
        root = root @ step
        if remaining:
            inverse = step if inverse is None else step @ inverse
    return root * trace.sqrt()


@functools.cache  # never evicted, since a CUDA graph may hold the array's address
def _get_step_offset(backend: Backend, size: int, dtype: np.dtype) -> Array:
    """Return 1.5 · I [size, size], the constant term of a Newton–Schulz step."""
    return backend.create_constant(1.5 * np.eye(size, dtype=dtype))
