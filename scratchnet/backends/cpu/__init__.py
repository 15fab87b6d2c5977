"""The CPU back end: Winograd convolution, cache blocking, threads and cached memory, in float32.

`CpuBackend` and its mixins dispatch each primitive. Other dtypes, and geometries that have no fast
path, fall back to the portable implementation.
"""

from collections.abc import Callable, Sequence

import numpy as np

from scratchnet.backends.cpu import conv
from scratchnet.backends.cpu.allocator import empty
from scratchnet.backends.cpu.conv_transpose import ConvTranspose
from scratchnet.backends.cpu.elementwise import Elementwise, apply_per_channel
from scratchnet.backends.cpu.inference import Inference
from scratchnet.backends.cpu.linear import Linear
from scratchnet.backends.cpu.loss import Loss
from scratchnet.backends.cpu.normalization import Normalization
from scratchnet.backends.cpu.optimizers import Optimizers
from scratchnet.backends.cpu.parallel import (
    get_thread_pool,
    limit_blas_threads,
    parallel_map,
    parallel_rows,
)
from scratchnet.backends.cpu.pooling import Pooling
from scratchnet.backends.cpu.sampling import Sampling
from scratchnet.backends.cpu.transformer import Transformer
from scratchnet.backends.cpu.vision import Vision
from scratchnet.backends.types import Array, Window, are_float32


class CpuBackend(
    ConvTranspose,
    Elementwise,
    Inference,
    Linear,
    Normalization,
    Optimizers,
    Loss,
    Pooling,
    Sampling,
    Transformer,
    Vision,
):
    """The multithreaded NumPy back end. `Backend` documents each primitive."""

    name = "cpu"

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"{get_thread_pool().size} thread(s)"

    def parallel_map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `function` of each item, with whole items per thread so that none waits."""
        return parallel_map(function, items)

    @limit_blas_threads()
    def standardize(
        self, x: Array, weights: Array, std_floor: float, limit: float | None = None
    ) -> tuple[Array, Array]:
        y = x - x @ weights[:, None]
        scale = (np.square(y) @ weights[:, None] + std_floor**2) ** -0.5
        y *= scale
        return self.soft_clip(y, limit), scale

    def conv2d(self, x: Array, weight: Array, window: Window, bias: Array | None = None) -> Array:
        if not (functions := conv.select_functions(weight, window, x)):
            return super().conv2d(x, weight, window, bias)
        y = functions.forward(np.ascontiguousarray(x), weight, window)
        if bias is None:
            return y
        return apply_per_channel(np.add, y, bias, y) if are_float32(bias) else y + bias

    def conv2d_backward(
        self, grad: Array, x: Array, weight: Array, window: Window, needs_input_grad: bool
    ) -> tuple[Array | None, Array]:
        if not (functions := conv.select_functions(weight, window, x, grad)):
            return super().conv2d_backward(grad, x, weight, window, needs_input_grad)
        grad, x = np.ascontiguousarray(grad), np.ascontiguousarray(x)
        return functions.backward(grad, x, weight, window, needs_input_grad)

    def upsample(self, x: Array, factor: int) -> Array:
        count, rows, columns, channels = x.shape
        y = empty((count * rows, factor, columns, factor, channels), x.dtype)
        parallel_rows(np.copyto, y, x.reshape(-1, 1, columns, 1, channels))
        return y.reshape(count, rows * factor, columns * factor, channels)
