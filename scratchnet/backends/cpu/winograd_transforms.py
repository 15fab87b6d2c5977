"""The input and output transforms of Winograd's F(4×4, 3×3), as matrix products, in two forms.

- Strided. Tiles are stored as [6, images, tiles in y, tiles in x, 6, C]. In that order both passes
  of a transform, and the 36 GEMMs over channels, read and write strided matrices, so nothing is
  ever padded, gathered or transposed.
- Transposing, for a BLAS on which a GEMM with few columns is slow. The pass along x has only a
  pixel's channels as its columns, so a copy first swaps the spatial axes, which makes both passes
  a few wide GEMMs. Tiles are stored as [6, tiles in x, images, tiles in y, 6, C].

A transform is prepared once for a shape, with all its views of the thread's scratch buffers. A run
is then a few NumPy calls with almost no Python between them, which leaves the GIL to others.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scratchnet.backends.cpu import toom_cook
from scratchnet.backends.cpu.allocator import get_scratch
from scratchnet.backends.cpu.gemm import has_small_gemm_kernels
from scratchnet.backends.types import Array, Pair, Shape

type TransformFn = Callable[[Array], None]  # reads or writes contiguous images

A, G, B_T = toom_cook.create_matrices(4, 3)
A_T = A.T.astype(np.float32, order="C")
A_T_PAIR = np.kron(np.eye(2, dtype=np.float32), A_T)  # for two adjacent tiles at once
MATRIX_BY_HALO = A.astype(np.float32), B_T.astype(np.float32)
MAX_BAND_BLOCKS = 8


class Band(NamedTuple):
    """A section of a banded matrix as dense blocks, each `step` pixels after the previous one."""

    blocks: Array  # [blocks, rows, length]
    first_row: int  # in the whole matrix
    start: int
    step: int

    def prepare(self, shape: Shape, out: Array) -> TransformFn:
        """Return a function that multiplies images, as `shape` [M, pixels, R], by this band.

        It writes the band's rows of `out` [M, tiles, 6, R].
        """
        blocks, (count, pixels, run) = self.blocks, shape
        block_count, row_count, length = blocks.shape
        tiles = slice(self.first_row // 6, (self.first_row + block_count * row_count) // 6)
        out = out[:, tiles].reshape(count, block_count, row_count, run)
        pixel = run * out.itemsize
        strides = pixels * pixel, self.step * pixel, pixel, out.itemsize
        shape, dtype, offset = (count, block_count, length, run), out.dtype, self.start * pixel
        return lambda x: np.matmul(blocks, np.ndarray(shape, dtype, x, offset, strides), out)


@functools.lru_cache(maxsize=1024)
def get_bands(halo: int, pixels: int, origin: int, tiles: int, tiles_per_block: int) -> list[Band]:
    """Return Bᵀ (`halo` 1) or A (`halo` 0) for `tiles` tiles along an axis, from pixel `origin`.

    Zero padding is implicit in the columns past the ends, and a step shorter than a tile keeps
    every block inside the image. That widens the blocks by one pixel per block, so a long axis
    has separate bands for its ends. Tiles that don't fill a block are a band too.
    """
    starts = origin - halo + 4 * np.arange(tiles)
    dense = toom_cook.expand_matrix(B_T if halo else A, starts, 1, pixels).reshape(-1, pixels)
    rows, count = 6 * tiles_per_block, tiles // tiles_per_block
    inner_cuts = [1, count - 2] if count > MAX_BAND_BLOCKS else []
    cuts = sorted({0, *(rows * cut for cut in (*inner_cuts, count)), len(dense)})
    return [
        _compress_band(dense[a:b].reshape(-1, min(rows, b - a), pixels), a)
        for a, b in itertools.pairwise(cuts)
    ]


def _compress_band(dense: Array, first_row: int) -> Band:
    """Return the `Band` with the nonzero columns of `dense` [blocks, rows, pixels]."""
    start = int(np.flatnonzero(dense[0].any(0))[0])
    dense = dense[..., start:]
    nonzero = [np.flatnonzero(block.any(0)) for block in dense]
    step = min((int(columns[0]) // k for k, columns in enumerate(nonzero) if k), default=0)
    while True:
        length = max(int(columns[-1]) + 1 - k * step for k, columns in enumerate(nonzero))
        if (len(dense) - 1) * step + length <= dense.shape[2]:
            blocks = np.stack([block[:, k * step :][:, :length] for k, block in enumerate(dense)])
            return Band(blocks, first_row, start, step)
        step -= 1


def _prepare_to_tiles_strided(
    shape: Shape, halo: int, origin: Pair, size: Pair, slot: str
) -> tuple[TransformFn, Array]:
    """Implement `Transforms.prepare_to_tiles` on strided views."""
    count, height, width, channels = shape
    tiles_y, tiles_x = -(-size[0] // 4), -(-size[1] // 4)
    run = tiles_x * 6 * channels
    temp = get_scratch("temp", (count * height, tiles_x, 6, channels))
    tiles = get_scratch(slot, (6, count, tiles_y, run))
    along_x = [  # two tiles per GEMM halves the calls
        band.prepare((count * height, width, channels), temp)
        for band in get_bands(halo, width, origin[1], tiles_x, 2)
    ]
    along_y = [
        band.prepare((count, height, run), tiles.transpose(1, 2, 0, 3))
        for band in get_bands(halo, height, origin[0], tiles_y, 1)
    ]

    def transform(x: Array) -> None:
        for multiply in along_x:
            multiply(x)
        for multiply in along_y:
            multiply(temp)

    return transform, tiles.reshape(6, -1, 6, channels).transpose(STRIDED.point_axes)


def _prepare_from_tiles_strided(products: Array, shape: Shape) -> TransformFn:
    """Implement `Transforms.prepare_from_tiles` on strided views."""
    count, height, width, channels = shape
    tiles_y, tiles_x = -(-height // 4), -(-width // 4)
    products = products.reshape(6, count * tiles_y, -1).swapaxes(0, 1)
    temp = get_scratch("tiles", (count * tiles_y, 4, tiles_x * 6 * channels))
    rows = temp.reshape(count, 4 * tiles_y, tiles_x * 6, channels)[:, :height]
    pair_count, extra_pixels = divmod(width, 8)
    pairs = rows[:, :, : 12 * pair_count].reshape(count, height, pair_count, 12, channels)
    extra, pairs_shape = rows[:, :, 12 * pair_count :], (*pairs.shape[:3], 8, channels)
    extra_matrix = A_T_PAIR[:extra_pixels, : extra.shape[2]].copy()

    def transform(y: Array) -> None:
        np.matmul(A_T, products, temp)
        if pair_count:
            np.matmul(A_T_PAIR, pairs, y[:, :, : 8 * pair_count].reshape(pairs_shape))
        if extra_pixels:
            np.matmul(extra_matrix, extra, y[:, :, 8 * pair_count :])

    return transform


def _transpose_pixels(x: Array, out: Array) -> None:
    """Copy `x` [A, B, C] to `out` [B, A, C], with each pixel as one item to shorten the loops."""
    pixel = np.dtype((np.void, x.shape[2] * x.itemsize))
    out.view(pixel)[..., 0] = x.view(pixel)[..., 0].T


def _prepare_to_tiles_transposing(
    shape: Shape, halo: int, origin: Pair, size: Pair, slot: str
) -> tuple[TransformFn, Array]:
    """Implement `Transforms.prepare_to_tiles` with a transposing copy between the two passes."""
    count, height, width, channels = shape
    tiles_y, tiles_x = -(-size[0] // 4), -(-size[1] // 4)
    columns = get_scratch("temp", (4 * tiles_x + 2 * halo, count * tiles_y * 6, channels))
    left, step, length = halo - origin[1], columns.strides[0], columns[0].size
    windows_shape = tiles_x, 4 + 2 * halo, length
    windows = np.ndarray(windows_shape, columns.dtype, columns, 0, (4 * step, step, 4))
    tiles = get_scratch(slot, (6, tiles_x, length))
    temp = get_scratch(slot, (count, tiles_y, 6, width * channels))
    along_y = [
        band.prepare((count, height, width * channels), temp)
        for band in get_bands(halo, height, origin[0], tiles_y, 1)
    ]

    def transform(x: Array) -> None:
        for multiply in along_y:
            multiply(x)
        columns[:left] = columns[left + width :] = 0
        _transpose_pixels(temp.reshape(-1, width, channels), columns[left : left + width])
        np.matmul(MATRIX_BY_HALO[halo], windows, tiles.swapaxes(0, 1))

    return transform, tiles.reshape(6, -1, 6, channels).transpose(TRANSPOSING.point_axes)


def _prepare_from_tiles_transposing(products: Array, shape: Shape) -> TransformFn:
    """Implement `Transforms.prepare_from_tiles` with a transposing copy between the two passes."""
    count, height, width, channels = shape
    tiles_y, tiles_x = -(-height // 4), -(-width // 4)
    products = products.reshape(6, tiles_x, -1).swapaxes(0, 1)
    columns = get_scratch("tiles", (tiles_x, 4, count * tiles_y * 6 * channels))
    cropped = columns.reshape(4 * tiles_x, -1, channels)[:width]
    temp = get_scratch("temp", (count, tiles_y, 6, width * channels))
    along_y = prepare_rows_from_tiles(temp, height)

    def transform(y: Array) -> None:
        np.matmul(A_T, products, columns)
        _transpose_pixels(cropped, temp.reshape(-1, width, channels))
        along_y(y)

    return transform


def prepare_rows_from_tiles(rows: Array, height: int) -> TransformFn:
    """Return a function that writes Aᵀ `rows` [n, tiles in y, 6, W · C] to images of `height`."""
    (count, *_, run), (full_count, extra_rows) = rows.shape, divmod(height, 4)
    full_tiles, last_tiles, extra_matrix = rows[:, :full_count], rows[:, -1], A_T[:extra_rows]

    def transform(y: Array) -> None:
        out = y.reshape(count, height, run)
        np.matmul(A_T, full_tiles, out[:, : 4 * full_count].reshape(count, full_count, 4, run))
        if extra_rows:
            np.matmul(extra_matrix, last_tiles, out[:, 4 * full_count :])

    return transform


class Transforms(NamedTuple):
    """One form of the input and output transforms.

    Attributes:
        prepare_to_tiles: Takes (shape [n, H, W, C], halo, origin, size, slot). Returns a function
            that computes Bᵀ x B (`halo` 1) or A x Aᵀ (`halo` 0) of the tiles that cover `size`
            pixels from `origin`, and its result: a view [6, 6, tiles, C] of the scratch `slot`.
        prepare_from_tiles: Takes (products [6, tiles, 6, K], shape [n, H, W, K]). Returns a
            function that writes Aᵀ products A, and overwrites the scratch "tiles" and "temp".
        point_axes: The permutation from stored tiles [6, tiles, 6, C] to [y, x, tiles, C].
        group_size: The tiles to convolve at a time, times their input and output channels.
    """

    prepare_to_tiles: Callable[[Shape, int, Pair, Pair, str], tuple[TransformFn, Array]]
    prepare_from_tiles: Callable[[Array, Shape], TransformFn]
    point_axes: Shape
    group_size: int


STRIDED = Transforms(_prepare_to_tiles_strided, _prepare_from_tiles_strided, (0, 2, 1, 3), 8192)
TRANSPOSING = Transforms(
    _prepare_to_tiles_transposing, _prepare_from_tiles_transposing, (2, 0, 1, 3), 65536
)


def get_transforms() -> Transforms:
    """Return the form of the transforms that is faster with this BLAS."""
    return STRIDED if has_small_gemm_kernels() else TRANSPOSING
