"""Matrix multiplication (GEMM), blocked to the size that BLAS runs fastest.

On AVX-512, OpenBLAS multiplies small matrices directly, without first packing them, and comes
within a few percent of the core's peak. So a GEMM that is split into small ones beats the whole.
"""

import functools
from collections.abc import Callable

import numpy as np

from scratchnet.backends.cpu.allocator import get_scratch
from scratchnet.backends.cpu.parallel import get_thread_pool
from scratchnet.backends.types import Array

SMALL_GEMM_MACS = 1_000_000  # OpenBLAS's limit for its small-matrix kernels
SMALL_GEMM_ARCHITECTURES = {"SkylakeX", "Cooperlake", "SapphireRapids"}
MIN_BLOCK_ROWS = 8
MIN_SPLIT_K = 56  # terms in each partial sum


@functools.cache
def has_small_gemm_kernels() -> bool:
    """Return whether this BLAS multiplies small matrices without packing them."""
    libraries = get_thread_pool().blas.info()
    return any(library.get("architecture") in SMALL_GEMM_ARCHITECTURES for library in libraries)


@functools.lru_cache(maxsize=1024)
def _count_blocks(row_count: int, macs_per_row: int) -> int:
    """Return how many equal blocks of rows make each one a small GEMM, or 1 if none do."""
    if not has_small_gemm_kernels():
        return 1
    heights = range(min(row_count, SMALL_GEMM_MACS // macs_per_row), MIN_BLOCK_ROWS - 1, -1)
    return next((row_count // height for height in heights if row_count % height == 0), 1)


def gemm(a: Array, b: Array, out: Array) -> Array:
    """Write `a` [..., M, K] @ `b` [..., K, N] to `out`, and return it. Any strides are allowed."""
    *batch, rows, inner = a.shape
    block_count = _count_blocks(rows, inner * b.shape[-1]) if b.strides[-1] == b.itemsize else 1
    if block_count == 1 and b.ndim == 2 and a.flags.c_contiguous and out.flags.c_contiguous:
        np.matmul(a.reshape(-1, inner), b, out=out.reshape(-1, b.shape[1]))  # packs b only once
        return out
    shape = (*batch, block_count, rows // block_count, -1)  # splitting rows always gives a view
    np.matmul(a.reshape(shape), b[..., None, :, :], out=out.reshape(shape))
    return out


def prepare_gemm(a: Array, out: Array) -> Callable[[Array], object]:
    """Return a function of `b` that does `gemm(a, b, out)`, for stacks `b` with contiguous rows."""
    *batch, rows, inner = a.shape
    if (block_count := _count_blocks(rows, inner * out.shape[-1])) == 1:
        return lambda b: np.matmul(a, b, out)
    a, out = (x.reshape(*batch, block_count, rows // block_count, -1) for x in (a, out))
    return lambda b: np.matmul(a, b[..., None, :, :], out)


def transpose_for_gemm(b: Array) -> Array:
    """Return bᵀ as `gemm`'s right operand: a copy if it is too small for BLAS to pack it."""
    return b.T.copy() if b.size * MIN_BLOCK_ROWS <= SMALL_GEMM_MACS else b.T


def gemm_wide(a: Array, b: Array, out: Array) -> None:
    """Write `a` @ `b` to `out`, for a small matrix `a` and a very wide matrix `b`."""
    block_count = _count_blocks(b.shape[1], a.size)
    b, out = (x.reshape(len(x), block_count, -1).swapaxes(0, 1) for x in (b, out))
    np.matmul(a, b, out=out)


def gemm_split_k(a: Array, b: Array, out: Array) -> None:
    """Write Σ aᵀ @ b to `out` [P, K], summed over tall matrices [n, rows, P] and [n, rows, K]."""
    rows = a.shape[1] // _count_blocks(a.shape[1], out.size)
    should_split = rows >= 2 * len(out) or MIN_SPLIT_K <= rows <= SMALL_GEMM_MACS // out.size
    if not should_split and a.flags.c_contiguous:  # adding partial sums would outweigh the gain
        np.matmul(a.reshape(-1, a.shape[2]).T, b.reshape(-1, b.shape[2]), out=out)
        return
    # NumPy sends aᵀ @ a to SYRK, which has no small-matrix kernel. Two halves avoid that.
    halves = [slice(len(out) // 2), slice(len(out) // 2, None)] if a is b else [slice(None)]
    a, b = (x.reshape(len(x), -1, rows, x.shape[2]) for x in (a, b))
    partial_sums = get_scratch("temp", (*a.shape[:2], *out.shape))
    for half in halves:
        np.matmul(a.swapaxes(2, 3)[:, :, half], b, out=partial_sums[:, :, half])
    np.add.reduce(partial_sums, (0, 1), out=out)
