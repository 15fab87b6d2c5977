"""Matrix products: on cuBLAS, or in float32 on kernels/bmm.cu, which a graph can capture."""

import math

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.conv_plan import MIN_SPLIT_TERMS, SM_COUNT
from scratchnet.backends.cuda.device import CudaDevice, is_supported_array
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.types import Array, Shape, expects_capture

BMM_TILE = compiler.get_constant("bmm.cu", "BMM_TILE")
BMM_TILE_K = compiler.get_constant("bmm.cu", "BMM_TILE_K")
MIN_CUBLAS_MACS = 512**3  # a smaller product should take about as long as its eager launch


class MatmulMixin(CudaDevice):
    def matmul(self, a: Array, b: Array) -> Array:
        if not (is_supported_array(a) and is_supported_array(b)) or a.shape[-1] != b.shape[-2]:
            return super().matmul(a, b)
        batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = *batch_shape, a.shape[-2], b.shape[-1]
        if math.prod(shape) * a.shape[-1] >= MIN_CUBLAS_MACS and self._allows_cublas():
            return super().matmul(a, b)
        if math.prod(b.shape[:-2]) == 1:  # one product, of all the rows of `a`
            rows = a if a.ndim == 2 else self.reshape(a, (-1, a.shape[-1]))
            operands = rows[None], b[(0,) * (b.ndim - 2)][None]
        else:
            operands = self._stack_matrices(a, batch_shape), self._stack_matrices(b, batch_shape)
        product = self.run_bmm(*operands, allows_split_k=True)
        return self.cast(product.reshape(shape), np.promote_types(a.dtype, b.dtype))

    def _allows_cublas(self) -> bool:
        """Return whether no graph will replay this call, since CuPy can't capture cuBLAS."""
        return not (expects_capture.get() or self.xp.cuda.get_current_stream().is_capturing())

    def run_bmm(
        self,
        a: Array,
        b: Array,
        s: Array | None = None,
        minuend: Array | None = None,
        *,
        allows_split_k: bool = False,
    ) -> Array:
        """Return float32 `a` [N, M, K] @ `b` [N, K, P], with an epilogue or with split-K.

        Given `s`, element (i, j) is scaled by s_j / (s_i + s_j). It is subtracted from `minuend`.
        """
        (batch_size, m_count, k_count), n_count = a.shape, b.shape[2]
        m_tiles, n_tiles = ceil_div(m_count, BMM_TILE), ceil_div(n_count, BMM_TILE)
        tile_count = batch_size * m_tiles * n_tiles
        max_split_count = min(2 * SM_COUNT // tile_count, k_count // MIN_SPLIT_TERMS)
        split_count = max(max_split_count, 1) if allows_split_k else 1
        split_size = BMM_TILE_K * ceil_div(k_count, BMM_TILE_K * split_count)
        c = self.xp.empty((ceil_div(k_count, split_size), batch_size, m_count, n_count), np.float32)
        a, is_a_k_major = self._get_bmm_operand(a)
        b, is_b_k_major = self._get_bmm_operand(b.swapaxes(1, 2))
        self.launch(
            "bmm", (tile_count, len(c)), a=a, b=b, s=s, minuend=minuend, c=c, m_count=m_count,
            n_count=n_count, k_count=k_count, batch_size=batch_size, m_tiles=m_tiles,
            n_tiles=n_tiles, split_size=split_size, A_K_MAJOR=is_a_k_major, B_K_MAJOR=is_b_k_major,
        )  # fmt: skip
        return c[0] if len(c) == 1 else self.sum_partials(c)

    def _stack_matrices(self, x: Array, batch_shape: Shape) -> Array:
        """Return `x` broadcast to `batch_shape`, as float32 [N, rows, columns] in its own order."""
        if x.strides[-2] < x.strides[-1]:
            return self._stack_matrices(x.swapaxes(-1, -2), batch_shape).swapaxes(1, 2)
        matrices = self.xp.broadcast_to(x, (*batch_shape, *x.shape[-2:]))
        return self.make_contiguous(matrices, np.float32).reshape(-1, *x.shape[-2:])

    def _get_bmm_operand(self, x: Array) -> tuple[Array, bool]:
        """Return `x` [N, outer, k] as a contiguous array, and whether its last axis is still k."""
        transposed = x.swapaxes(1, 2)
        is_k_major = not transposed.flags.c_contiguous
        return self.make_contiguous(x if is_k_major else transposed, np.float32), is_k_major
