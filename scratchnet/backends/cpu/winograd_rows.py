"""Winograd's F(4, 3) along y alone, for 3×3 layers that have few channels and are padded by 1.

It needs twice the MACs of F(4×4, 3×3), but with few channels the transforms dominate, and its are
one pass of wide GEMMs. Along x, the three taps are adjacent pixels of a transformed row. Those of
every third output don't overlap, so each of three *phases* is a matrix without a copy.

Transformed rows are stored as [6, images, tiles in y, pitch, C]. The pitch exceeds the width, and
the gap between two rows is the zero padding of both.
"""

import numpy as np

from scratchnet.backends.cpu.allocator import copy_aligned, get_scratch
from scratchnet.backends.cpu.gemm import gemm_wide, prepare_gemm
from scratchnet.backends.cpu.winograd_transforms import (
    G,
    TransformFn,
    get_bands,
    prepare_rows_from_tiles,
)
from scratchnet.backends.types import Array, Pair, Shape

G_1D = G.astype(np.float32)
G_T_BY_PHASE = G_1D.T.repeat(3, axis=1)  # [3, 18]: back to 3 taps, adding up the phases


class RowSteps:
    """The steps of a convolution from images of shape `source` to `target`, as `TileSteps`."""

    group_size = 8192

    def __init__(self, source: Shape, target: Shape, origin: Pair) -> None:
        (count, height, width, out_channels), in_channels = target, source[3]
        grid = count, -(-height // 4), (width // 3 + 1) * 3  # images, tiles in y, pitch
        length = grid[0] * grid[1] * grid[2]
        self.to_tiles, pixels = _prepare_to_rows(source, 1, origin[0], grid, "tiles")
        self.tiles = _view_by_phase(pixels, length, 3)
        products = get_scratch("temp", (6 * length, out_channels))
        self.multiply = prepare_gemm(self.tiles, _view_by_phase(products, length, 1))
        rows = products.reshape(6, *grid[:2], -1)[..., : width * out_channels]
        self.from_tiles = prepare_rows_from_tiles(rows.transpose(1, 2, 0, 3), height)
        self.to_target_tiles, pixels = _prepare_to_rows(target, 0, 0, grid, "target")
        buffer = get_scratch("temp", (7, 3, out_channels, 3 * in_channels))
        self.grad_kernels, self.grad_taps = buffer[:6].reshape(18, -1), buffer[6].reshape(3, -1)
        self.grad_weight = buffer[6].reshape(3, out_channels, 3, -1).swapaxes(1, 2)[::-1, ::-1]
        target_tiles = _view_by_phase(pixels, length, 1)
        self.multiply_target = prepare_gemm(target_tiles.swapaxes(2, 3), buffer[:6])

    @staticmethod
    def transform_weight(weight: Array) -> Array:
        """Return G w [6, 1, 3 · C, K] of `weight` [3, 3, C, K]."""
        return copy_aligned(G_1D @ weight.reshape(3, -1)).reshape(6, 1, -1, weight.shape[3])

    def compute_weight_grad(self, x: Array, out: Array) -> None:
        """Write the weight's gradient to `out` [3, 3, C, K], if the source is the output's."""
        self.to_target_tiles(x)
        self.multiply_target(self.tiles)
        gemm_wide(G_T_BY_PHASE, self.grad_kernels, self.grad_taps)
        out[...] = self.grad_weight


def _prepare_to_rows(
    shape: Shape, halo: int, top: int, grid: Shape, slot: str
) -> tuple[TransformFn, Array]:
    """Return a function that computes Bᵀ x (`halo` 1) or A x (`halo` 0), and its result.

    The images have `shape`, and the tiles start at row `top`. `grid` is (images, tiles in y,
    pitch). The result is [pixels, C] in the scratch `slot`, from `halo` pixels before the first.
    """
    (count, height, width, channels), (_, tiles_y, pitch) = shape, grid
    padded, gap = get_scratch(slot, (6 * count * tiles_y + 1, pitch, channels)), pitch - width
    rows = padded[:-1, gap:].reshape(6, count, tiles_y, -1).transpose(1, 2, 0, 3)
    gaps, last_row = padded[:-1, :gap], padded[-1]
    along_y = [
        band.prepare((count, height, width * channels), rows)
        for band in get_bands(halo, height, top, tiles_y, 1)
    ]

    def transform(x: Array) -> None:
        gaps.fill(0)
        last_row.fill(0)
        for multiply in along_y:
            multiply(x)

    return transform, padded.reshape(-1, channels)[gap - halo :]


def _view_by_phase(pixels: Array, length: int, tap_count: int) -> Array:
    """View `pixels` [6 · `length` or more, C] as [6, phases, `length` / 3, `tap_count` · C]."""
    (pixel, item), shape = pixels.strides, (6, 3, length // 3, tap_count * pixels.shape[1])
    return np.ndarray(shape, pixels.dtype, pixels, 0, (length * pixel, pixel, 3 * pixel, item))
