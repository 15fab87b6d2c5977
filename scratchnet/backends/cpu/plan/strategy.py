"""The choice of a dense convolution's algorithm, tile size and tasks, by a model of their cost.

It depends on shapes and on the kind of BLAS, and never on a timing or on the number of threads.
"""

import functools
import itertools
import math
from typing import NamedTuple

from scratchnet.backends.cpu import toom_cook
from scratchnet.backends.cpu.gemm import has_small_gemm_kernels
from scratchnet.backends.cpu.linear import PANEL_WIDTH
from scratchnet.backends.cpu.plan.kernels import (
    MIN_SHARED_COST,
    PASS_COST,
    TASK_SIZE,
    Batch,
    Task,
    split_pixels,
)
from scratchnet.backends.cpu.plan.transforms import Axis
from scratchnet.backends.types import POINTWISE, Shape, Window

type Axes = tuple[Axis, ...]  # those that are tiled: none, the height, or the height and the width

# In nanoseconds.
MAC_COST, TRANSFORM_MAC_COST = 1 / 35, 1 / 13
SUM_COST = 14 * MAC_COST  # of starting and storing each output of a GEMM
CALL_COST, BLAS_CALL_COST = 3_500, 250
CACHED_READ_COST, MEMORY_READ_COST, PACKING_COST = 0.2, 0.55, 0.35  # of one weight

MAX_TILE, MIN_TILED_CHANNELS = 6, 8
MAX_DILATED_PIXELS = 64 * 64  # for tiles, since a dilated map is not split into strips
MIN_ROW_PIXELS, MAX_ROW_DEPTH = 24, 600  # for `RowKernel`
MIN_TASK_ROWS = 96  # of a GEMM whose weights don't fit in L2
SLICE_CHANNELS = 128


class Layer(NamedTuple):
    """A convolution's geometry. Shapes are [H, W, C]."""

    input_shape: Shape
    shape: Shape
    window: Window

    @property
    def row_pitch(self) -> int:
        """The outputs from one row to the next, if consecutive input rows share their padding."""
        padded_width = self.input_shape[1] + self.window.padding[1]
        return max(-(-padded_width // self.window.stride[1]), self.shape[1])

    @property
    def phase_count(self) -> int:
        """The distance between two outputs of a row whose taps don't overlap."""
        return -(-self.window.kernel_size[1] // self.window.stride[1])

    @property
    def can_share_rows(self) -> bool:
        """Whether `RowKernel` is valid, and its GEMMs of one output row each are efficient."""
        window, depth = self.window, math.prod(self.window.kernel_size) * self.input_shape[2]
        do_rows_overlap = window.kernel_size[0] > window.stride[0] and window.dilation[0] == 1
        return do_rows_overlap and self.shape[1] >= MIN_ROW_PIXELS and depth <= MAX_ROW_DEPTH


class Work(NamedTuple):
    """What an algorithm does for one image, whatever the channels."""

    row_count: int  # of each GEMM
    gemm_count: int
    matrix_count: int  # of transformed weights [C, K], in all the GEMMs
    copy_count: int  # of the input's channels that are stored for each row
    input_cost: float  # for each row and input channel
    output_cost: float  # for each row and output channel
    call_count: int


class Estimate(NamedTuple):
    """The `cost` with `axes`, in `part_count` parts of pixels by `slice_count` of channels."""

    cost: float
    axes: Axes
    part_count: int
    slice_count: int


class Strategy(NamedTuple):
    """How to convolve: by tiles on `axes`, and in which `tasks`."""

    cost: float
    axes: Axes
    tasks: list[Task]


@functools.lru_cache(maxsize=512)
def select_strategy(layer: Layer, batch: Batch) -> Strategy:
    """Return the strategy with the lowest estimated cost."""
    estimates = (_estimate(layer, batch, axes) for axes in _list_tilings(layer))
    cost, axes, part_count, slice_count = min(estimates, key=lambda estimate: estimate.cost)
    height, _, channels = layer.shape
    row_step = 1 if not axes else axes[0].tile if layer.window.dilation == (1, 1) else height
    panel_count = -(-channels // PANEL_WIDTH)
    starts = [panel_count * index // slice_count * PANEL_WIDTH for index in range(slice_count)]
    slices = list(map(slice, starts, [*starts[1:], channels]))
    parts = split_pixels(batch.size, height, part_count, row_step)
    return Strategy(cost, axes, [Task(*part, span) for part in parts for span in slices])


def _list_tilings(layer: Layer) -> list[Axes]:
    """Return the tilings that a kernel supports, within the limit on rounding error."""
    window, pixel_count = layer.window, math.prod(layer.shape[:2])
    if (
        window.kernel_size == (1, 1)
        or pixel_count == 1
        or layer.input_shape[2] < MIN_TILED_CHANNELS
    ):
        return [()]
    options: list[Axes] = [()]
    axes_y, axes_x, is_dilated = (
        _list_axes(window, 0),
        _list_axes(window, 1),
        max(window.dilation) > 1,
    )
    if min(window.kernel_size) > 1 and not is_dilated:
        options += zip(axes_y)
    if not is_dilated or (window.stride == (1, 1) and pixel_count <= MAX_DILATED_PIXELS):
        options += itertools.product(axes_y, axes_x)
    limit = toom_cook.MAX_ERROR_GROWTH
    return [axes for axes in options if math.prod(x.matrices.error_growth for x in axes) <= limit]


def _list_axes(window: Window, axis: int) -> list[Axis]:
    """Return the tilings of `axis` for which there are enough interpolation points."""
    taps = -(-window.kernel_size[axis] // window.stride[axis])
    tiles = range(2, min(max(toom_cook.POINTS) + 1 - taps, MAX_TILE) + 1) if taps > 1 else ()
    return [Axis.from_window(window, axis, tile) for tile in tiles or [1]]


def _count_work(layer: Layer, axes: Axes) -> Work:
    """Return the work of im2col, of tiles along y, or of tiles along both `axes`."""
    (height, width, out_channels), window = layer.shape, layer.window
    if not axes:
        taps = math.prod(window.kernel_size)
        copies = window.stride[0] * window.kernel_size[1] if layer.can_share_rows else taps
        cost = 0 if window == POINTWISE else PASS_COST * (copies + math.prod(window.stride))
        return Work(height * width, 1, taps, copies, cost, 0, 4)
    y, x = axes[0], axes[-1]
    # For each point, the multiply-adds of the two passes along y.
    macs_in, macs_out = (0, 0) if y.is_identity else (y.input_count, y.tile)
    if len(axes) == 1:
        points, copies = y.point_count, y.point_count * window.stride[1]
        costs = TRANSFORM_MAC_COST * copies * macs_in, TRANSFORM_MAC_COST * points * macs_out
        row_count = y.count_tiles(height) * layer.row_pitch
        return Work(row_count, points, points * window.kernel_size[1], copies, *costs, 6)
    points = y.point_count * x.point_count
    cost_in, cost_out = (TRANSFORM_MAC_COST * points * macs for macs in (macs_in, macs_out))
    if not x.is_identity:  # a BLAS call for about 3 tiles of a row, whose matrix is 3 columns wider
        mac_cost, call_cost = TRANSFORM_MAC_COST * x.point_count, BLAS_CALL_COST / 3
        row_cost = mac_cost * (x.input_count + 3) + call_cost / layer.input_shape[2]
        cost_in += y.tile * y.stride * row_cost
        cost_out += y.tile * (mac_cost * (x.tile + 3) + call_cost / out_channels)
    row_count = y.count_tiles(height) * x.count_tiles(width)
    return Work(row_count, points, points, points, cost_in, cost_out, 7)


def _estimate(layer: Layer, batch: Batch, axes: Axes) -> Estimate:
    """Return the cheapest split into tasks for `axes`, whose tasks fit in cache if they can."""
    work, in_channels, out_channels = _count_work(layer, axes), layer.input_shape[2], layer.shape[2]
    row_count = batch.size * work.row_count
    weight_count = work.matrix_count * in_channels * out_channels
    input_cost = row_count * in_channels * work.input_cost
    fixed_cost = row_count * out_channels * (work.output_cost + SUM_COST * work.gemm_count)
    fixed_cost += 2 * PASS_COST * batch.size * math.prod(layer.shape)  # a typical epilogue
    task_cost = work.call_count * CALL_COST + work.matrix_count * BLAS_CALL_COST * bool(axes)
    read_cost = CACHED_READ_COST if batch.are_weights_cached else MEMORY_READ_COST
    reread_cost = read_cost if weight_count > 8 * TASK_SIZE else CACHED_READ_COST
    packing_cost = 0 if has_small_gemm_kernels() else PACKING_COST
    packing_cost *= layer.phase_count if len(axes) == 1 else 1

    def estimate_split(part_count: int, slice_count: int) -> Estimate:
        # Reading the weights hardly overlaps with the arithmetic, so the costs add up.
        read_costs = read_cost + (part_count - 1) * reread_cost + part_count * packing_cost
        cost = (MAC_COST * row_count + read_costs) * weight_count + fixed_cost
        cost += input_cost * min(slice_count, 2)  # each thread transforms the input for its slices
        return Estimate(cost + part_count * slice_count * task_cost, axes, part_count, slice_count)

    row_size = work.copy_count * in_channels + work.gemm_count * out_channels
    min_rows = (weight_count > TASK_SIZE) * MIN_TASK_ROWS * (2 if packing_cost else 1)
    part_count = round(row_count / max(2 * TASK_SIZE / row_size, min_rows, 1))
    whole = estimate_split(max(part_count, 1), 1)
    if part_count > 1 or not batch.is_shared or whole.cost < MIN_SHARED_COST:
        return whole
    options = [estimate_split(2, 1)] if row_count > 1 else []
    if out_channels % (2 * PANEL_WIDTH) == 0 or out_channels > 4 * PANEL_WIDTH:
        options.append(estimate_split(1, 2 * max(out_channels // (2 * SLICE_CHANNELS), 1)))
    return min(options or [whole], key=lambda estimate: estimate.cost)
