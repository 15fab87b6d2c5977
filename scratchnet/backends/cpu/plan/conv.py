"""The kernels of dense convolutions: im2col, and Toom-Cook tiles along one axis or both."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from scratchnet.backends.cpu.gemm import has_small_gemm_kernels
from scratchnet.backends.cpu.plan import matrices
from scratchnet.backends.cpu.plan.depthwise import DepthwiseKernel
from scratchnet.backends.cpu.plan.kernels import (
    SPARE,
    Batch,
    Kernel,
    Task,
    get_target,
)
from scratchnet.backends.cpu.plan.lane import Lane, view_windows
from scratchnet.backends.cpu.plan.rewrite import pad_to
from scratchnet.backends.cpu.plan.strategy import Layer, Strategy, select_strategy
from scratchnet.backends.cpu.plan.transforms import (
    emit_input_transform,
    emit_output_transform,
)
from scratchnet.backends.graph import Conv, Node, PreparedWeights
from scratchnet.backends.types import POINTWISE, Array, Shape, Window

PLANE_PADDING = 48  # elements, so that planes that are read together map to different cache sets


def create_conv_kernel(node: Node, batch: Batch, weights: PreparedWeights) -> Kernel:
    """Return the cheapest kernel for the convolution `node`, with its weights prepared."""
    conv = node.operation
    assert isinstance(conv, Conv)
    if conv.window.groups > 1:
        return DepthwiseKernel(node, batch)
    layer = Layer(node.inputs[0].shape, node.shape, conv.window)
    strategy = select_strategy(layer, batch)
    classes = RowKernel if layer.can_share_rows else Im2colKernel, ColumnKernel, TileKernel
    return classes[len(strategy.axes)](node, layer, strategy, weights)


class GemmKernel(Kernel):
    """The base of the dense convolutions: one GEMM of an operand that depends only on the pixels.

    Tasks that differ only in their output channels share that operand, if they are in one lane.
    """

    def __init__(
        self, node: Node, layer: Layer, strategy: Strategy, prepared: PreparedWeights
    ) -> None:
        conv = node.operation
        assert isinstance(conv, Conv)
        self.node, self.layer, (self.cost, self.axes, self.tasks) = node, layer, strategy
        self.weights: dict[slice, matrices.PackedWeights] = {}
        sizes = layer.input_shape[2], layer.shape[2]
        source = conv.weight.ctypes.data, conv.weight.strides, conv.scale.tobytes()
        key = source, conv.window, sizes, self.axes
        for channels in dict.fromkeys(task.channels for task in self.tasks):
            if (packed := prepared.get((*key, channels))) is None:
                weight, scale = pad_to(conv.weight, sizes), pad_to(conv.scale, sizes[1:])
                packed = self.pack_weights(weight[..., channels], scale[channels])
            self.weights[channels] = prepared[*key, channels] = packed

    def pack_weights(self, weight: Array, scale: Array) -> matrices.PackedWeights:
        """Return the GEMM's right operand for `weight` [kH, kW, C, K] · `scale` [K]."""
        raise NotImplementedError

    def block_rows(self, row_count: int) -> tuple[int, int]:
        """Return `matrices.block_rows`, for the channel slice that allows the fewest rows."""
        sizes = ((x.depth, channels.stop - channels.start) for channels, x in self.weights.items())
        return min(matrices.block_rows(row_count, *size) for size in sizes)


class Im2colKernel(GemmKernel):
    """A convolution as the product of its patches with the weights."""

    def pack_weights(self, weight: Array, scale: Array) -> matrices.PackedWeights:
        block_count = matrices.count_depth_blocks(math.prod(weight.shape[:3]))
        return matrices.PackedWeights(weight.reshape(block_count, -1, len(scale)), scale, None)

    def emit_operation(self, lane: Lane, task: Task, x: Array, y: Array) -> Array:
        weights, window, row_count = self.weights[task.channels], self.layer.window, y[..., 0].size
        block_rows, padded_count = self.block_rows(row_count)
        if window == POINTWISE:
            patches = matrices.extend_rows(x[:, task.rows].reshape(row_count, -1), padded_count)
        else:
            is_loaded = lane.loaded == (key := (self, task[:2]))
            patches = lane.get_scratch(
                0, (padded_count, math.prod(window.kernel_size) * x.shape[3])
            )
            if not is_loaded:
                _emit_patches(lane, _view_patches(lane, window, task.rows, x), patches[:row_count])
            lane.loaded = key
        patches = patches.reshape(padded_count, -1, weights.depth).swapaxes(0, 1)
        is_direct = y.flags.c_contiguous and padded_count == row_count
        shape = padded_count, y.shape[3]
        out = y.reshape(shape) if is_direct else lane.get_scratch(1, shape)
        terms = lane.get_scratch(SPARE, (len(patches), *shape)) if len(patches) > 1 else out[None]
        weights.emit_gemm(lane, patches, terms, block_rows)
        if len(terms) > 1:
            lane.emit(np.add.reduce, terms, 0, out=out)
        return y if is_direct else out[:row_count].reshape(y.shape)


class RowKernel(Im2colKernel):
    """im2col that copies each input row once (MEC, Cho and Brand, 2017), for a shallow layer.

    Rows are expanded along x only, and stored as [n, W_out, H, kW · C]. A patch is then a run of
    kH of them, so the patches of one output row are a strided matrix.
    """

    def pack_weights(self, weight: Array, scale: Array) -> matrices.PackedWeights:
        return matrices.PackedWeights(weight.reshape(1, -1, len(scale)), scale, None)

    def emit_operation(self, lane: Lane, task: Task, x: Array, y: Array) -> Array:
        weights, window = self.weights[task.channels], self.layer.window
        patches = _view_patches(lane, window, task.rows, x)
        (count, height, width, kernel_height), stride = patches.shape[:4], window.stride[0]
        row_count = (height - 1) * stride + kernel_height
        rows = view_windows(patches[:, 0], 2, 1, row_count, 0)[:, :, 0]
        lowered = lane.get_scratch(0, rows.shape)
        _emit_patches(lane, rows[:, :, :, None], lowered)
        step = stride * math.prod(rows.shape[3:])
        patches = view_windows(lowered.reshape(count, width, -1), 2, height, weights.depth, step)
        block_rows, out = self.block_rows(width)[0], get_target(lane, y)
        end = width - width % block_rows
        for part, size in (slice(end), block_rows), (slice(end, width), width - end):
            if size:
                weights.emit_gemm(lane, patches.swapaxes(1, 2)[:, :, part], out[:, :, part], size)
        return out


def _view_patches(lane: Lane, window: Window, rows: slice, x: Array) -> Array:
    """Return a view [n, rows, W_out, kH, kW, C] of `x`, or of a padded copy in scratch 1."""
    (stride_y, stride_x), (dilation_y, dilation_x) = window.stride, window.dilation
    (top, left), (count, height, width, channels) = window.padding, x.shape
    size = rows.stop - rows.start, window.get_output_size(height, width)[1]
    start = rows.start * stride_y - top
    end = start + (size[0] - 1) * stride_y + (window.kernel_size[0] - 1) * dilation_y + 1
    x = x[:, max(start, 0) : max(end, 0)]
    if left or x.shape[1] < end - start:
        padded = lane.get_scratch(1, (count, end - start, width + 2 * left, channels))
        first, last = max(-start, 0), max(-start, 0) + x.shape[1]
        for border in padded[:, :first], padded[:, last:]:
            lane.emit_copy(0, border)
        for border in padded[:, :, :left], padded[:, :, left + width :]:
            lane.emit_copy(0, border)
        lane.emit_copy(x, padded[:, first:last, left : left + width])
        x = padded
    image, row, column, item = x.strides
    strides = stride_y * row, stride_x * column, dilation_y * row, dilation_x * column
    return as_strided(x, (count, *size, *window.kernel_size, channels), (image, *strides, item))


def _emit_patches(lane: Lane, patches: Array, out: Array) -> None:
    """Emit the copy of the view `patches` to the contiguous `out`."""
    is_dilated = patches.strides[4] != patches.shape[5] * patches.itemsize
    patches = patches if is_dilated else patches.reshape(*patches.shape[:4], 1, -1, copy=False)
    source, target = _view_runs(patches), _view_runs(out.reshape(patches.shape))
    # With short runs, copying one kernel row at a time makes the inner loop go along the image.
    for row in range(source.shape[3]) if source.itemsize < 128 else [slice(None)]:
        lane.emit_copy(source[:, :, :, row], target[:, :, :, row])


def _view_runs(x: Array) -> Array:
    """View the last axis of `x` as one item, since each of NumPy's inner loops has overhead."""
    return x.view(np.dtype((np.void, x.shape[-1] * x.itemsize)))[..., 0]


class TileKernel(GemmKernel):
    """A Toom-Cook (or Winograd) convolution: transform, one GEMM at each point, transform back.

    Tiles are stored as [points in y, images, tiles in y, tiles in x, points in x, C], so that every
    step reads and writes strided matrices. The pass along x then has only a pixel's channels as its
    columns. A BLAS without small-matrix kernels is slow at that, so a copy first swaps the axes,
    and tiles are [points in x, tiles in x, images, tiles in y, points in y, C].
    """

    def pack_weights(self, weight: Array, scale: Array) -> matrices.PackedWeights:
        y, x = (axis.matrices.kernel for axis in self.axes)
        transform = np.kron(y, x).astype(np.float32).reshape(len(y), len(x), -1)
        transform = transform if has_small_gemm_kernels() else transform.swapaxes(0, 1)
        return matrices.PackedWeights(weight.reshape(-1, *weight.shape[2:]), scale, transform)

    def emit_operation(self, lane: Lane, task: Task, x: Array, y: Array) -> Array:
        axis_y, axis_x = self.axes
        counts = len(y), axis_y.count_tiles(y.shape[1]), axis_x.count_tiles(y.shape[2])
        block_rows, padded_count = self.block_rows(math.prod(counts))
        is_loaded = lane.loaded == (key := (self, task[:2]))
        matrix, tiles = self._get_tiles(lane, 0, counts, padded_count, x.shape[3])
        is_strided = has_small_gemm_kernels()
        if not is_loaded:
            emit = self._emit_strided_input if is_strided else self._emit_transposing_input
            emit(lane, x, tiles, range(task.rows.start, task.rows.stop), range(y.shape[2]))
        lane.loaded = key
        products, tiles = self._get_tiles(lane, 1, counts, padded_count, y.shape[3])
        self.weights[task.channels].emit_gemm(lane, matrix, products, block_rows)
        slot = 0 if len(self.weights) == 1 else SPARE
        emit_output = self._emit_strided_output if is_strided else self._emit_transposing_output
        return emit_output(lane, tiles, y, slot)

    def _get_tiles(
        self, lane: Lane, slot: int, counts: Shape, row_count: int, channels: int
    ) -> tuple[Array, Array]:
        """Return two views of scratch `slot`: [points, points, `row_count`, C], and as stored."""
        outer, inner = (axis.point_count for axis in self.axes)
        if not has_small_gemm_kernels():
            outer, inner, counts = inner, outer, (counts[2], *counts[:2])
        size = row_count * inner * channels
        planes = lane.get_scratch(slot, (outer, size + PLANE_PADDING))[:, :size]
        rows = planes.reshape(outer, row_count, inner, channels)
        return rows.swapaxes(1, 2), rows[:, : math.prod(counts)].reshape(outer, *counts, inner, -1)

    def _emit_strided_input(
        self, lane: Lane, x: Array, tiles: Array, rows: range, columns: range
    ) -> None:
        axis_y, axis_x = self.axes
        by_row = _view_by_row(tiles, tiles.shape[1:3])
        if axis_y.is_identity:
            emit_input_transform(lane, axis_x, x[:, rows.start : rows.stop], tiles[0], columns)
            return
        if not axis_x.is_identity:
            if axis_y.dilation == 1:  # only the rows under the strip's tiles
                top = rows.start * axis_y.stride - axis_y.padding
                bottom = top + (len(rows) - 1) * axis_y.stride + axis_y.size
                first = min(max(top, 0), x.shape[1] - 1)
                x = x[:, first : max(bottom, first + 1)]
                axis_y = axis_y._replace(padding=first - top)
                rows = range(len(rows))
            temp = lane.get_scratch(1, (*x.shape[:2], *tiles.shape[3:]))
            emit_input_transform(lane, axis_x, x, temp, columns)
            x = temp
        emit_input_transform(lane, axis_y, x.reshape(*x.shape[:2], -1), by_row, rows)

    def _emit_strided_output(self, lane: Lane, tiles: Array, y: Array, slot: int) -> Array:
        axis_y, axis_x = self.axes
        by_row = _view_by_row(tiles, tiles.shape[1:3])
        if axis_y.is_identity or axis_x.is_identity:
            out = y if y.flags.c_contiguous else lane.get_scratch(slot, y.shape)
            if axis_y.is_identity:
                emit_output_transform(lane, axis_x, tiles[0], out)
            else:
                emit_output_transform(lane, axis_y, by_row, out.reshape(*y.shape[:2], -1))
            return out
        temp = lane.get_scratch(slot, (*y.shape[:2], *tiles.shape[3:]))
        emit_output_transform(lane, axis_y, by_row, temp.reshape(*y.shape[:2], -1))
        emit_output_transform(lane, axis_x, temp, out := get_target(lane, y))
        return out

    def _emit_transposing_input(
        self, lane: Lane, x: Array, tiles: Array, rows: range, columns: range
    ) -> None:
        (axis_y, axis_x), (width, channels) = self.axes, x.shape[2:]
        temp = lane.get_scratch(0, (*tiles.shape[2:5], width * channels))
        emit_input_transform(lane, axis_y, x.reshape(*x.shape[:2], -1), temp, rows)
        by_column = lane.get_scratch(1, (width, temp[..., 0].size, channels))
        lane.emit_copy(_view_runs(temp.reshape(-1, width, channels)).T, _view_runs(by_column))
        tiles = tiles.reshape(*tiles.shape[:2], -1).swapaxes(0, 1)
        emit_input_transform(lane, axis_x, by_column.reshape(width, -1), tiles, columns)

    def _emit_transposing_output(self, lane: Lane, tiles: Array, y: Array, slot: int) -> Array:
        (axis_y, axis_x), (width, channels) = self.axes, y.shape[2:]
        temp = lane.get_scratch(1, (*tiles.shape[2:5], width * channels))
        by_column = lane.get_scratch(slot, (width, temp[..., 0].size, channels))
        tiles = tiles.reshape(*tiles.shape[:2], -1).swapaxes(0, 1)
        emit_output_transform(lane, axis_x, tiles, by_column.reshape(width, -1))
        lane.emit_copy(_view_runs(by_column).T, _view_runs(temp.reshape(-1, width, channels)))
        out = y if y.flags.c_contiguous else lane.get_scratch(slot, y.shape)
        emit_output_transform(lane, axis_y, temp, out.reshape(*y.shape[:2], -1))
        return out


class ColumnKernel(GemmKernel):
    """Toom-Cook along y only. With few channels, the pass along x costs more than it saves.

    Each point's transformed rows are stored end to end, with zeros between them as the padding. The
    taps along x are then one run, and the runs of every few outputs are a strided matrix.
    """

    def pack_weights(self, weight: Array, scale: Array) -> matrices.PackedWeights:
        transform = self.axes[0].matrices.kernel.astype(np.float32)[:, None]
        return matrices.PackedWeights(weight.reshape(len(weight), -1, len(scale)), scale, transform)

    def emit_operation(self, lane: Lane, task: Task, x: Array, y: Array) -> Array:
        (axis,), window, weights = self.axes, self.layer.window, self.weights[task.channels]
        (count, height, width, channels), stride = x.shape, window.stride[1]
        counts, pitch = (count, axis.count_tiles(y.shape[1])), self.layer.row_pitch
        row_count, gap = math.prod(counts), pitch * stride - width
        phases = self.layer.phase_count  # BLAS's rows can't overlap
        block_rows, padded_count = self.block_rows(-(-row_count * pitch // phases))
        is_loaded = lane.loaded == (key := (self, task[:2]))
        output_count, step = padded_count * phases, stride * channels
        size = (
            gap * channels + (output_count + phases + pitch) * step
        )  # with the last row's padding
        planes = lane.get_scratch(0, (axis.point_count, size + PLANE_PADDING))
        if not is_loaded:
            rows = view_windows(planes, 1, row_count + 1, pitch * step, pitch * step)
            lane.emit_copy(0, rows[..., : gap * channels])
            tiles = _view_by_row(rows[:, :-1, gap * channels :], counts)
            outputs = range(task.rows.start, task.rows.stop)
            emit_input_transform(lane, axis, x.reshape(count, height, -1), tiles, outputs)
        lane.loaded, start = key, (gap - window.padding[1]) * channels
        runs = view_windows(planes[:, start:], 1, output_count, weights.depth, step)
        products = lane.get_scratch(1, (len(planes), output_count * y.shape[3] + PLANE_PADDING))
        runs, sums = (
            a.reshape(len(planes), padded_count, phases, -1, copy=False).swapaxes(1, 2)
            for a in (runs, products[:, :-PLANE_PADDING])
        )
        weights.emit_gemm(lane, runs, sums, block_rows)
        tiles = view_windows(products, 1, row_count, y[0, 0].size, pitch * y.shape[3])
        out = y if y.flags.c_contiguous else lane.get_scratch(SPARE, y.shape)
        emit_output_transform(
            lane, axis, _view_by_row(tiles, counts), out.reshape(*y.shape[:2], -1)
        )
        return out


def _view_by_row(tiles: Array, counts: Shape) -> Array:
    """View `tiles` [points in y, ...] as [*counts, points in y, ·]: by image and tile row."""
    return tiles.reshape(len(tiles), *counts, -1, copy=False).transpose(1, 2, 0, 3)
