"""GEMMs with constant weights, which are stored in the blocks that BLAS multiplies fastest.

OpenBLAS packs both operands at every call, which costs a quarter of a large GEMM, and most of one
that has few rows. Its small-matrix kernels don't. So where it has them, the weights are packed
once, as panels of 64 columns, and each GEMM is a batch of small ones in a single NumPy call.
"""

import functools
import math

import numpy as np

from scratchnet.backends.cpu.allocator import copy_aligned
from scratchnet.backends.cpu.gemm import SMALL_GEMM_MACS, has_small_gemm_kernels
from scratchnet.backends.cpu.linear import KERNEL_ROWS, PANEL_WIDTH
from scratchnet.backends.cpu.plan.lane import (
    HUGE_PAGE_BYTES,
    Lane,
    allocate_huge_pages,
    view_windows,
)
from scratchnet.backends.types import Array

MAX_BLOCK_ROWS = 96
MAX_DEPTH = 1300  # rows of a panel, which has to stay in L2


class PackedWeights:
    """A stack of matrices [*points, depth, columns], as `panels` [*points, count, 1, depth, width].

    Args:
        weight: The matrices [taps, depth, columns].
        scale: Multiplies each column.
        transform: Combines the taps into each point's matrix, as [*points, taps]. With None, each
            tap is a point.
    """

    def __init__(self, weight: Array, scale: Array, transform: Array | None) -> None:
        taps, self.depth, column_count = weight.shape
        points = (taps,) if transform is None else transform.shape[:-1]
        storage = _allocate(math.prod(points) * self.depth * column_count)
        self.panels: list[tuple[slice, Array]] = []
        for columns, width in _split_columns(column_count):
            source = weight[..., columns].reshape(taps, self.depth, -1, width).swapaxes(1, 2)
            packed, storage = np.split(storage, [math.prod(points) * source[0].size])
            scaled = packed if transform is None else np.empty(source.size, np.float32)
            np.multiply(source, scale[columns].reshape(-1, 1, width), scaled.reshape(source.shape))
            if transform is not None:
                matrix = transform.reshape(-1, taps)
                np.matmul(matrix, scaled.reshape(taps, -1), packed.reshape(len(matrix), -1))
            self.panels.append((columns, packed.reshape(*points, -1, 1, self.depth, width)))

    def emit_gemm(self, lane: Lane, x: Array, y: Array, block_rows: int) -> None:
        """Emit `y` = `x` @ weights, for [*points, rows, ·] with a multiple of `block_rows` rows."""
        x = x.reshape(*x.shape[:-2], 1, -1, block_rows, self.depth)
        for columns, panels in self.panels:
            out = y[..., columns].reshape(*y.shape[:-2], -1, block_rows, *panels.shape[-4::3])
            # In C order, a panel meets all the rows before the next one is read.
            lane.emit(np.matmul, x, panels, np.moveaxis(out, -2, -4), order="C")


def _allocate(size: int) -> Array:
    """Return aligned float32 [size], in huge pages if it fills one."""
    if 4 * size >= HUGE_PAGE_BYTES:
        return allocate_huge_pages(size)[:size]
    return copy_aligned(np.broadcast_to(np.float32(0), size))


def _split_columns(count: int) -> list[tuple[slice, int]]:
    """Split `count` columns into at most two ranges, and return each with its panels' width."""
    if count < 2 * PANEL_WIDTH or not has_small_gemm_kernels():
        return [(slice(0, count), count)]
    end = count - count % PANEL_WIDTH
    return [(slice(0, end), PANEL_WIDTH), (slice(end, count), count - end)][: 1 + (end < count)]


def count_depth_blocks(depth: int) -> int:
    """Return into how many equal parts to split a GEMM's inner dimension. Their products add up."""
    minimum = -(-depth // MAX_DEPTH) if has_small_gemm_kernels() else 1
    return next((count for count in range(minimum, 2 * minimum + 2) if depth % count == 0), 1)


@functools.lru_cache(maxsize=1024)
def block_rows(row_count: int, depth: int, column_count: int) -> tuple[int, int]:
    """Return the rows in each block of a GEMM, and `row_count` rounded up to whole blocks."""
    limit = SMALL_GEMM_MACS // (depth * _split_columns(column_count)[0][1])
    if limit < KERNEL_ROWS or not has_small_gemm_kernels():
        return row_count, row_count
    if row_count <= MAX_BLOCK_ROWS and row_count % KERNEL_ROWS > 2:  # a full tile is faster
        row_count += -row_count % KERNEL_ROWS
    if row_count <= limit:
        return row_count, row_count
    heights = range(KERNEL_ROWS, min(limit, MAX_BLOCK_ROWS) + 1, KERNEL_ROWS)
    call_cost = 12_000 / (depth * PANEL_WIDTH)  # in rows
    height = min(heights, key=lambda rows: -(-row_count // rows) * (rows + call_cost))
    return height, row_count + -row_count % height


def extend_rows(x: Array, row_count: int) -> Array:
    """View `x` [rows, depth] with `row_count` rows, so with up to `MAX_BLOCK_ROWS` past its end."""
    return view_windows(x, 0, 1, row_count, 0)[0]
