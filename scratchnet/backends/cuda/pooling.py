"""Max, average and covariance pooling, upsampling, and the eigensolver for covariance pooling.

Unlike cuSOLVER and cuBLAS, these kernels can be captured in a graph. portable/covariance.py derives
the formulas of covariance pooling, with the centered rows X = U S Vᵀ.
"""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.device import CudaDevice, get_vector_size, is_supported_array
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.cuda.matmul import MatmulMixin
from scratchnet.backends.types import Array, BackwardFn, Shape, Window, are_float32

MAX_TAPS = 256  # of a max pool, whose argmax is stored in a byte
REGISTER_ROWS = compiler.get_constant("tridiagonal.cu", "REGISTER_ROWS")
BLOCK_ROWS = compiler.get_constant("tridiagonal.cu", "BLOCK_ROWS")
VECTORS_PER_BLOCK = {256: 16, 1024: 8}  # by the MAX_SIZE of `form_eigenvectors`
MAX_EIGH_SIZE = max(VECTORS_PER_BLOCK)

WARP_SIZE = 32
RANK_THRESHOLD = float(np.finfo(np.float32).eps) ** 0.5  # of the largest singular value


class PoolAxis(NamedTuple):
    input: int
    output: int
    kernel: int
    stride: int
    padding: int


class PoolGeometry(NamedTuple):
    height: PoolAxis
    width: PoolAxis
    vectors: int

    @classmethod
    def from_window(cls, window: Window, input_shape: Shape) -> "PoolGeometry":
        """Return the geometry of `window` over images of `input_shape`, [N, H, W, C]."""
        _, *size, channel_count = input_shape
        lengths = (
            size,
            window.get_output_size(*size),
            window.kernel_size,
            window.stride,
            window.padding,
        )
        height, width = map(PoolAxis, *lengths)
        return cls(height, width, channel_count // get_vector_size(channel_count))


def _is_supported(x: Array, window: Window) -> bool:
    """Return whether the pooling kernels take `x` and `window`. They have no dilation."""
    return is_supported_array(x) and window.dilation == (1, 1)


class PoolingMixin(CudaDevice):
    def max_pool2d(self, x: Array, window: Window) -> tuple[Array, BackwardFn]:
        if not _is_supported(x, window) or math.prod(window.kernel_size) > MAX_TAPS:
            return super().max_pool2d(x, window)
        return self._run_pool(x, window, is_maximum=True)

    def avg_pool2d(self, x: Array, window: Window) -> tuple[Array, BackwardFn]:
        if not _is_supported(x, window):
            return super().avg_pool2d(x, window)
        return self._run_pool(x, window, scale=1 / math.prod(window.kernel_size))

    def upsample(self, x: Array, factor: int) -> Array:
        if not is_supported_array(x):
            return super().upsample(x, factor)
        batch_size, height, width, channel_count = x.shape
        y = self.xp.empty((batch_size, height * factor, width * factor, channel_count), x.dtype)
        vector_size = get_vector_size(channel_count)
        self.launch.for_each(
            "upsample", y.size // vector_size, x=self.make_contiguous(x), y=y,
            geometry=PoolGeometry.from_window(Window.create_non_overlapping(factor), y.shape),
            VECTOR_SIZE=vector_size,
        )  # fmt: skip
        return y

    def upsample_backward(self, grad: Array, factor: int) -> Array:
        if not is_supported_array(grad):
            return super().upsample_backward(grad, factor)
        return self._run_pool(grad, Window.create_non_overlapping(factor))[0]

    def _run_pool(
        self, x: Array, window: Window, *, is_maximum: bool = False, scale: float = 1
    ) -> tuple[Array, BackwardFn]:
        """Return `scale` times each window's maximum or sum, and the backward function."""
        shape, dtype, vector_size = x.shape, x.dtype, get_vector_size(x.shape[3])
        geometry = PoolGeometry.from_window(window, shape)
        y = self.xp.empty((len(x), *window.get_output_size(*shape[1:3]), shape[3]), dtype)
        argmax = self.xp.empty(y.shape, np.uint8) if is_maximum else None
        arguments = {"argmax": argmax, "scale": scale, "geometry": geometry}
        kernel_width = window.kernel_size[1]
        self.launch.for_each(
            "pool_forward", y.size // vector_size, x=self.make_contiguous(x), y=y, **arguments,
            VECTOR_SIZE=vector_size, TILE_ROWS=kernel_width if kernel_width <= 3 else 1,
        )  # fmt: skip

        def backward_fn(grad: Array) -> Array:
            x_grad = self.xp.empty(shape, dtype)
            overlaps = any(map(operator.gt, window.kernel_size, window.stride))
            self.launch.for_each(
                "pool_backward", x_grad.size // vector_size, x_grad=x_grad, **arguments,
                y_grad=self.make_contiguous(grad, dtype), VECTOR_SIZE=vector_size,
                TILE_SIZE=2 if overlaps else 1,
            )  # fmt: skip
            return x_grad

        return y, backward_fn


def compute_eigenvectors(backend: CudaDevice, matrices: Array) -> Array:
    """Return orthonormal eigenvectors as rows, in ascending order of their eigenvalues.

    `matrices` [N, size, size] are float32 and positive semidefinite, with `size` <= MAX_EIGH_SIZE.
    They may be overwritten.
    """
    batch_size, size, _ = matrices.shape
    tridiagonal, reflectors = _tridiagonalize(backend, matrices)
    max_size = min(limit for limit in VECTORS_PER_BLOCK if limit >= size)
    depth_count = max((size - 1).bit_length(), 1)
    poles, roots = backend.xp.empty((2, batch_size, depth_count, size, 4), np.float32)
    tree = {"all_poles": poles, "all_roots": roots, "size": size, "depth_count": depth_count}
    backend.launch(
        "solve_tridiagonal", (batch_size,), tridiagonal=tridiagonal, MAX_SIZE=max_size, **tree
    )
    eigenvectors = backend.xp.empty(matrices.shape, np.float32)
    backend.launch(
        "form_eigenvectors", (batch_size, ceil_div(size, VECTORS_PER_BLOCK[max_size])),
        reflectors=reflectors, eigenvectors=eigenvectors, MAX_SIZE=max_size, **tree,
    )  # fmt: skip
    return eigenvectors


def _tridiagonalize(backend: CudaDevice, matrices: Array) -> tuple[Array, Array]:
    """Reduce symmetric `matrices` to tridiagonal form with Householder reflectors.

    Return the diagonals and subdiagonals [N, size, 2], and the reflectors [N, size, size].
    """
    batch_size, size, _ = matrices.shape
    tridiagonal = backend.xp.empty((batch_size, size, 2), np.float32)
    reflectors = backend.xp.empty(matrices.shape, np.float32)
    products = backend.xp.empty((batch_size, size), np.float32)
    shared = {"matrices": matrices, "reflectors": reflectors, "size": size}
    for k in reversed(range(REGISTER_ROWS, size)):
        grid = ceil_div(k, BLOCK_ROWS), batch_size
        backend.launch(
            "multiply_by_reflector", grid, tridiagonal=tridiagonal, products=products, k=k, **shared
        )
        backend.launch("apply_reflector", grid, products=products, k=k, **shared)
    backend.launch("tridiagonalize", (batch_size,), tridiagonal=tridiagonal, **shared)
    return tridiagonal, reflectors


class CovarianceMixin(MatmulMixin):
    def covariance_sqrt(self, x: Array) -> tuple[Array, BackwardFn]:
        """Return the matrix square root [N, C, C] of the covariance of `x` [N, positions, C]."""
        if not is_supported_array(x) or min(x.shape[1:]) > MAX_EIGH_SIZE:
            return super().covariance_sqrt(x)
        x_dtype, is_wide = x.dtype, x.shape[1] <= x.shape[2]
        centered = self._center_positions(x, np.float32)
        wide = centered if is_wide else _transpose(centered)  # for the smaller Gram matrix
        eigenvectors = compute_eigenvectors(self, self.run_bmm(wide, _transpose(wide)))

        # The singular values are these rows' norms: the roots of small eigenvalues are inaccurate.
        rows = self.run_bmm(eigenvectors, wide)
        batch_size, rank, length = rows.shape
        s, unit_rows = (self.xp.empty(shape, np.float32) for shape in (rows.shape[:2], rows.shape))
        scaled = None if is_wide else self.xp.empty(eigenvectors.shape, np.float32)
        self.launch.for_each(
            "normalize_rows", WARP_SIZE * batch_size * rank, rows=rows, eigenvectors=eigenvectors,
            s=s, unit_rows=unit_rows, scaled=scaled, rank=rank, length=length,
            threshold=RANK_THRESHOLD,
        )  # fmt: skip
        ut, vt = (eigenvectors, unit_rows) if is_wide else (unit_rows, eigenvectors)

        def backward_fn(grad: Array) -> Array:
            projected = self.run_bmm(vt, self._add_transpose(grad))
            weighted = self.run_bmm(projected, _transpose(vt), s=s)
            difference = self.run_bmm(weighted, vt, minuend=projected)
            return self._center_positions(self.run_bmm(_transpose(ut), difference), x_dtype)

        return self.run_bmm(_transpose(vt), rows if is_wide else scaled), backward_fn

    def upper_triangle(self, x: Array) -> tuple[Array, BackwardFn]:
        """Return the flattened upper triangles of `x` [N, side, side], and a backward function."""
        if not (are_float32(x) and x.size):
            return super().upper_triangle(x)
        batch_size, side, _ = shape = x.shape

        def copy_triangle(**arguments: Any) -> None:
            thread_count = WARP_SIZE * batch_size * side
            self.launch.for_each("copy_triangle", thread_count, side=side, **arguments)

        def backward_fn(grad: Array) -> Array:
            x_grad = self.xp.empty(shape, np.float32)
            copy_triangle(matrices=x_grad, triangles=self.make_contiguous(grad), UNPACK=True)
            return x_grad

        y = self.xp.empty((batch_size, side * (side + 1) // 2), np.float32)
        copy_triangle(matrices=self.make_contiguous(x), triangles=y, UNPACK=False)
        return y, backward_fn

    def _center_positions(self, x: Array, dtype: Any) -> Array:
        """Return (x - its mean over positions) / sqrt(positions), for `x` [N, positions, C]."""
        batch_size, positions, channels = x.shape
        y = self.xp.empty(x.shape, dtype)
        self.launch(
            "center_positions", (batch_size, ceil_div(channels, WARP_SIZE)),
            x=self.make_contiguous(x), y=y, positions=positions, channels=channels,
            scale=positions**-0.5,
        )  # fmt: skip
        return y

    def _add_transpose(self, x: Array) -> Array:
        """Return x + xᵀ for each matrix of `x` [N, side, side]."""
        y, tile_count = self.xp.empty(x.shape, np.float32), ceil_div(x.shape[1], WARP_SIZE)
        grid = len(x), tile_count, tile_count
        self.launch("add_transpose", grid, x=self.make_contiguous(x), y=y, side=x.shape[1])
        return y


def _transpose(x: Array) -> Array:
    """Return a view of `x` [N, rows, columns] with each matrix transposed."""
    return x.swapaxes(1, 2)
