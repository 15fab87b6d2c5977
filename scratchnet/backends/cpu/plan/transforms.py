"""Toom-Cook transforms along one axis of a feature map, as products with banded matrices.

`toom_cook.py` derives the matrices. Here the axis is the second to last of an array
[..., pixels, R], whose tiles are [..., tiles, points, R].
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from scratchnet.backends.cpu import toom_cook
from scratchnet.backends.cpu.plan.lane import Lane, view_windows
from scratchnet.backends.types import Array, Window

# In multiply-adds of a transform: the overheads of a NumPy call, and of each BLAS call in it.
NUMPY_CALL_COST, BLAS_CALL_COST = 50_000, 3_500
MAX_TILES_PER_BLOCK = 4


class Axis(NamedTuple):
    """A convolution's geometry along one axis, and the outputs in each `tile`."""

    tile: int
    size: int
    stride: int
    padding: int
    dilation: int

    @classmethod
    def from_window(cls, window: Window, axis: int, tile: int) -> "Axis":
        """Return the geometry of `window` along the height (`axis` 0) or the width (1)."""
        pairs = window.kernel_size, window.stride, window.padding, window.dilation
        return cls(tile, *(pair[axis] for pair in pairs))

    @property
    def input_count(self) -> int:
        """The pixels that one tile reads."""
        return (self.tile - 1) * self.stride + self.size

    @property
    def matrices(self) -> toom_cook.AxisTransform:
        """The transform of a single tile."""
        return toom_cook.get_axis_transform(
            self.input_count, self.tile, self.size, self.stride, 0, 1
        )

    @property
    def point_count(self) -> int:
        return len(self.matrices.kernel)

    @property
    def is_identity(self) -> bool:
        """Whether each pixel is its own tile, in the input and in the output."""
        return self[:4] == (1, 1, 1, 0)

    def split_phases(self, output_count: int) -> list[slice]:
        """Return the tiles of each phase of the dilation, for `output_count` outputs."""
        lengths = (len(range(phase, output_count, self.dilation)) for phase in range(self.dilation))
        ends = itertools.accumulate((-(-length // self.tile) for length in lengths), initial=0)
        return [slice(*span) for span in itertools.pairwise(ends) if span[0] < span[1]]

    def count_tiles(self, output_count: int) -> int:
        """Return how many tiles cover `output_count` outputs."""
        return int(self.split_phases(output_count)[-1].stop)


class Band(NamedTuple):
    """Part of a banded matrix: `blocks` [count, rows, length], at intervals of `step` columns."""

    blocks: Array
    tiles: slice
    start: int
    step: int


def emit_input_transform(lane: Lane, axis: Axis, x: Array, tiles: Array, outputs: range) -> None:
    """Emit `tiles` = Bᵀ `x`, for the `outputs` of a convolution. `x` starts at pixel 0."""
    can_merge = _are_tiles_adjacent(tiles)
    for phase, span in enumerate(axis.split_phases(len(outputs))):
        start, offset = divmod((outputs.start + phase) * axis.stride - axis.padding, axis.dilation)
        source, target = x[..., offset :: axis.dilation, :], tiles[..., span, :, :]
        sizes = source.shape[-2], target.shape[-3], x.shape[-1], x[..., 0, 0].size
        for band in _select_bands(axis, start, *sizes, can_merge):
            count, rows, length = band.blocks.shape
            windows = view_windows(source[..., band.start :, :], -2, count, length, band.step)
            out = target[..., band.tiles, :, :].reshape(*x.shape[:-2], count, rows, -1, copy=False)
            lane.emit(np.matmul, band.blocks, windows, out)


def emit_output_transform(lane: Lane, axis: Axis, tiles: Array, y: Array) -> None:
    """Emit `y` = Aᵀ `tiles`. The last tile is cropped to the length of `y`."""
    *batch, _, point_count, run = tiles.shape
    can_merge, repeats = _are_tiles_adjacent(tiles), y[..., 0, 0].size
    for phase, span in enumerate(axis.split_phases(y.shape[-2])):
        source, target = tiles[..., span, :, :], y[..., phase :: axis.dilation, :]
        first_tile = first_pixel = 0
        for matrix, count in _select_output_blocks(axis, target.shape[-2], run, repeats, can_merge):
            rows, length = matrix.shape
            inputs = source[..., first_tile : first_tile + count * length // point_count, :, :]
            out = target[..., first_pixel : first_pixel + count * rows, :]
            first_tile, first_pixel = inputs.shape[-3], out.shape[-2]
            inputs = inputs.reshape(*batch, count, length, run, copy=False)
            lane.emit(np.matmul, matrix, inputs, out.reshape(*batch, count, rows, run, copy=False))


def _are_tiles_adjacent(tiles: Array) -> bool:
    """Return whether the points of consecutive `tiles` are the rows of one matrix."""
    return bool(tiles.strides[-3] == tiles.shape[-2] * tiles.strides[-2])


def _estimate_cost(blocks: list[tuple[int, int]], run: int, repeats: int) -> int:
    """Return the cost of one call for each (count, matrix size) in `blocks`."""
    products = sum(count * (BLAS_CALL_COST + size * run) for count, size in blocks)
    return NUMPY_CALL_COST * len(blocks) + repeats * products


@functools.lru_cache(maxsize=1024)
def _select_output_blocks(
    axis: Axis, pixels: int, run: int, repeats: int, can_merge: bool
) -> list[tuple[Array, int]]:
    """Return Aᵀ for `pixels` outputs as the cheapest (matrix, count) of blocks, and a remainder."""
    matrix, options = axis.matrices.outputs[0].T, []
    for tile_count in range(1, MAX_TILES_PER_BLOCK + 1 if can_merge else 2):
        block = np.kron(np.eye(tile_count, dtype=np.float32), matrix).copy(order="C")
        count, rest = divmod(pixels, len(block))
        remainder = block[:rest, : -(-rest // axis.tile) * matrix.shape[1]].copy()
        options.append([(x, n) for x, n in ((block, count), (remainder, 1)) if n * x.size])
    return min(options, key=lambda o: _estimate_cost([(n, x.size) for x, n in o], run, repeats))


@functools.lru_cache(maxsize=4096)
def _select_bands(
    axis: Axis, start: int, pixels: int, tile_count: int, run: int, repeats: int, can_merge: bool
) -> list[Band]:
    """Return Bᵀ for `tile_count` tiles from pixel `start`, as the cheapest bands.

    Zero padding is implicit: a band's windows stay inside the `pixels`, by a step that is shorter
    than a block's. That widens the blocks, so on a long axis the ends get bands of their own.
    """
    matrix, step = axis.matrices.inputs[0], axis.tile * axis.stride
    starts = range(start, start + tile_count * step, step)
    options = []
    for size in range(1, MAX_TILES_PER_BLOCK + 1 if can_merge else 2):
        end = tile_count - tile_count % size
        for inner in (), (size,), (end - size,), (size, end - size):
            cuts = sorted({cut for cut in (0, *inner, end, tile_count) if 0 <= cut <= tile_count})
            spans = [(slice(a, b), min(size, b - a)) for a, b in itertools.pairwise(cuts)]
            options.append([(s, n, *_fit_windows(starts[s], n, matrix, pixels)) for s, n in spans])

    def estimate_cost(option: list[tuple[slice, int, int, int, int]]) -> int:
        blocks = [(len(starts[s]) // n, n * len(matrix) * length) for s, n, _, _, length in option]
        return _estimate_cost(blocks, run, repeats)

    bands = []
    for span, size, first, window_step, length in min(options, key=estimate_cost):
        offsets = (
            np.array(starts[span]) - first - np.arange(len(starts[span])) // size * window_step
        )
        blocks = toom_cook.expand_matrix(matrix, offsets, 1, length)
        bands.append(Band(blocks.reshape(-1, size * len(matrix), length), span, first, window_step))
    return bands


def _fit_windows(starts: range, size: int, matrix: Array, pixels: int) -> tuple[int, int, int]:
    """Return (first, step, length) of windows in `pixels` that each cover `size` tiles' inputs."""
    lows = [min(max(start, 0), pixels - 1) for start in starts[::size]]
    highs = [min(max(start + matrix.shape[1], 1), pixels) for start in starts[size - 1 :: size]]
    step = min(((low - lows[0]) // index for index, low in enumerate(lows) if index), default=0)
    while True:
        length = max(high - lows[0] - index * step for index, high in enumerate(highs))
        if lows[0] + (len(lows) - 1) * step + length <= pixels:
            return lows[0], step, length
        step -= 1
