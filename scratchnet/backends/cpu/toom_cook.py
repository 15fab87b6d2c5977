"""Toom-Cook transforms of small feature maps, for any kernel size, stride and dilation.

Along one axis, a tile of m outputs of a kernel of r taps is Aᵀ [(G w) ∘ (Bᵀ x)]: the product of two
polynomials, evaluated at m + r − 1 points and interpolated. A stride splits the kernel into phases
that each have stride 1, and a dilation splits the outputs likewise.

The maps are small enough for a transform to be one dense matrix per axis, and its adjoint is the
same matrix transposed. `channel_blocks.py` convolves with these transforms.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from scratchnet.backends.cpu.allocator import get_scratch
from scratchnet.backends.cpu.gemm import gemm_wide
from scratchnet.backends.types import Array, Pair, Shape, Window

# Interpolation points by their count, which includes ∞. Reciprocal pairs keep the entries of the
# matrices near 1, and so their rounding errors small.
POINTS = {
    2: (0,),
    3: (1, -1),
    4: (0, 1, -1),
    5: (0, 1, -1, 1 / 2),
    6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
    7: (1 / 4, -1 / 4, 4 / 5, -4 / 5, 2, -2),
    8: (0, 1, -1, 1 / 2, -1 / 2, 2, -2),
    9: (1 / 4, -1 / 4, 3 / 5, -3 / 5, 5 / 4, -5 / 4, 2, -2),
    10: (0, 2 / 5, -2 / 5, 4 / 5, -4 / 5, 5 / 4, -5 / 4, 5 / 2, -5 / 2),
}
MAX_ERROR_GROWTH = 22  # F(4×4, 3×3) has 7, and F(6×6, 3×3) has 46
WEIGHT_TRANSFORM_COST = 12  # the time to transform the weights at a point, in GEMMs of one tile


class AxisTransform(NamedTuple):
    """A, G and Bᵀ for a whole axis. Padding is implicit: entries past the ends are omitted."""

    outputs: Array  # [tiles, points, output pixels]
    kernel: Array  # [points, taps]
    inputs: Array  # [tiles, points, input pixels]
    error_growth: float  # rounding error, relative to that of direct convolution


class Transform:
    """The transform of images to tiles, by a matrix [tiles, points, pixels] along each axis."""

    def __init__(self, matrix_y: Array, matrix_x: Array) -> None:
        self.vertical = _flatten_unless_identity(matrix_y.swapaxes(0, 1), matrix_y.shape[1])
        self.horizontal = _flatten_unless_identity(matrix_x, matrix_x.shape[1])

    def to_tiles(self, x: Array, tiles: Array) -> None:
        """Transform `x` [n, H, W, C] into `tiles`. `x` may be a slice along C."""
        rows, out = x.swapaxes(0, 1), _view_as_rows(tiles)
        if self.horizontal is not None:
            target = out if self.vertical is None else _get_scratch_rows(x, out)
            rows = np.matmul(self.horizontal, rows, out=target)
        if self.vertical is not None:
            _multiply_rows(self.vertical, rows, out)
        elif self.horizontal is None:
            out[...] = rows

    def from_tiles(self, tiles: Array, y: Array) -> None:
        """Transform `tiles` back into `y` [n, H, W, C]: the adjoint of `to_tiles`."""
        rows, out = _view_as_rows(tiles), y.swapaxes(0, 1)
        if self.vertical is not None:
            target = out if self.horizontal is None else _get_scratch_rows(y, rows)
            rows = _multiply_rows(self.vertical.T.copy(), rows, target)
        if self.horizontal is not None:
            np.matmul(self.horizontal.T.copy(), rows, out=out)
        elif self.vertical is None:
            out[...] = rows


def _flatten_unless_identity(matrix: Array, point_count: int) -> Array | None:
    """Return `matrix` [a, b, pixels] as [a · b, pixels], or None if it changes nothing."""
    flat = matrix.reshape(-1, matrix.shape[2])
    is_identity = point_count == 1 and np.array_equal(flat, np.eye(flat.shape[1]))
    return None if is_identity else flat


def _view_as_rows(tiles: Array) -> Array:
    """View `tiles` as [points in y · tiles in y, images, tiles in x · points in x, C]."""
    points_y, tiles_y, image_count, *_, channels = tiles.shape
    return tiles.reshape(points_y * tiles_y, image_count, -1, channels)


def _get_scratch_rows(images: Array, tile_rows: Array) -> Array:
    """Return a buffer for `images` that are transformed along x alone."""
    return get_scratch("temp", (images.shape[1], *tile_rows.shape[1:]))


def _multiply_rows(matrix: Array, x: Array, out: Array) -> Array:
    """Multiply `x` [rows, n, columns, C] by `matrix` along axis 0 into `out`, and return it."""
    if x.flags.c_contiguous and out.flags.c_contiguous:
        gemm_wide(matrix, x.reshape(len(x), -1), out.reshape(len(out), -1))
    else:
        np.matmul(matrix, x.transpose(1, 2, 0, 3), out=out.transpose(1, 2, 0, 3))
    return out


class Tiling:
    """The transforms of the inputs, the outputs and the kernel, along both axes.

    Attributes:
        kernel: [points, taps] for both axes at once.
        cost: The estimated MACs for each pair of an input and an output channel.
        tile_count: The tiles in one image.
    """

    def __init__(self, y: AxisTransform, x: AxisTransform, cost: int) -> None:
        self.inputs, self.outputs = Transform(y.inputs, x.inputs), Transform(y.outputs, x.outputs)
        self.kernel = np.kron(y.kernel, x.kernel).astype(np.float32)
        self.cost = cost
        self.points: Pair = len(y.kernel), len(x.kernel)
        self.tiles: Pair = len(y.inputs), len(x.inputs)
        self.point_count, self.tile_count = math.prod(self.points), math.prod(self.tiles)

    def get_tiles_shape(self, image_count: int, channel_count: int) -> Shape:
        """Return [points in y, tiles in y, images, tiles in x, points in x, C].

        In this order, both passes of a transform and the GEMM at a point see strided matrices.
        """
        (points_y, points_x), (tiles_y, tiles_x) = self.points, self.tiles
        return points_y, tiles_y, image_count, tiles_x, points_x, channel_count


def create_matrices(tile: int, taps: int) -> tuple[Array, Array, Array]:
    """Return A [points, tile], G [points, taps] and Bᵀ [points, points] of F(tile, taps).

    They are float64, and there are tile + taps − 1 points.
    """
    count = tile + taps - 1
    if taps == 1:
        return np.eye(tile), np.ones((tile, 1)), np.eye(tile)
    if tile == 1:
        return np.ones((taps, 1)), np.eye(taps), np.eye(taps)
    a, g, vandermonde = (
        np.vstack([np.vander(POINTS[count], terms, increasing=True), np.eye(terms)[-1]])
        for terms in (tile, taps, count)
    )
    return a, g, np.linalg.inv(vandermonde).T


def expand_matrix(matrix: Array, starts: Array, step: int, pixels: int) -> Array:
    """Return [tiles, points, pixels], with column j of `matrix` at each start + j · `step`."""
    indices = starts[:, None] + step * np.arange(matrix.shape[1])
    return (matrix @ (indices[..., None] == np.arange(pixels))).astype(np.float32)


@functools.lru_cache(maxsize=1024)
def get_axis_transform(
    pixels: int, tile: int, size: int, stride: int, padding: int, dilation: int
) -> AxisTransform:
    """Return the transform of `pixels` inputs, for a kernel of `size` and `tile` outputs per tile.

    One of `stride` and `dilation` must be 1.
    """
    count = (pixels + 2 * padding - dilation * (size - 1) - 1) // stride + 1
    starts = np.array([first for first in range(count) if first // dilation % tile == 0])
    outputs, kernel, inputs, variance = [], [], [], np.zeros(tile)
    phases = stride if tile > 1 else 1  # direct convolution keeps its taps in order
    for phase in range(min(phases, size)):
        a, g, b = create_matrices(tile, len(range(phase, size, phases)))
        outputs.append(expand_matrix(a, starts, dilation, count))
        kernel.append(g @ np.eye(size)[phase::phases])
        input_starts = starts * stride + phase - padding
        inputs.append(expand_matrix(b, input_starts, phases * dilation, pixels))
        variance += (g**2).sum(1) * (b**2).sum(1) @ a**2
    matrices = np.hstack(outputs), np.vstack(kernel), np.hstack(inputs)
    return AxisTransform(*matrices, error_growth=(variance.max() / size) ** 0.5)


@functools.lru_cache(maxsize=256)
def select_tiling(shape: Shape, window: Window) -> Tiling:
    """Return the cheapest tiling for inputs of `shape` that is within `MAX_ERROR_GROWTH`.

    Large tiles need fewer multiplications, but lose precision and make the weights' transform
    costlier.
    """
    geometry = zip(window.kernel_size, window.stride, window.padding, window.dilation, strict=True)
    choices = [
        [get_axis_transform(pixels, tile, size, *rest) for tile in _list_tile_sizes(size, rest[0])]
        for pixels, (size, *rest) in zip(shape[1:3], geometry, strict=True)
    ]

    def estimate_cost(axes: tuple[AxisTransform, ...]) -> int:
        y, x = axes
        tile_count = shape[0] * len(y.inputs) * len(x.inputs)
        return len(y.kernel) * len(x.kernel) * (tile_count + WEIGHT_TRANSFORM_COST)

    pairs = itertools.product(*choices)
    accurate = ((y, x) for y, x in pairs if y.error_growth * x.error_growth <= MAX_ERROR_GROWTH)
    best = min(accurate, key=estimate_cost)
    return Tiling(*best, estimate_cost(best))


def _list_tile_sizes(kernel_size: int, stride: int) -> range:
    """Return the tile sizes for which there are enough interpolation points."""
    taps = -(-kernel_size // stride)
    return range(1, 2 if taps == 1 else max(max(POINTS) + 2 - taps, 2))
