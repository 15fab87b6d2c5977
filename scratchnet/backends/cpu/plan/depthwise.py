"""Depthwise convolution, by `einsum` over whole rows, since each inner loop has overhead."""

import math

import numpy as np

from scratchnet.backends.cpu.plan.kernels import SPARE, Batch, Kernel, Task, get_tap
from scratchnet.backends.cpu.plan.lane import Lane, view_windows
from scratchnet.backends.cpu.plan.rewrite import pad_to
from scratchnet.backends.cpu.plan.transforms import (
    Axis,
    emit_input_transform,
    emit_output_transform,
)
from scratchnet.backends.graph import Conv, Node
from scratchnet.backends.types import Array

TILE = 4
TILED_KERNEL_HEIGHTS = range(3, 8)


class DepthwiseKernel(Kernel):
    """Convolves each channel with its own kernel.

    At stride 1, Toom-Cook along y halves the multiplications. Otherwise the input's columns are
    first copied out for each tap along x, so that every tap reads a contiguous row.
    """

    row_step = TILE

    def __init__(self, node: Node, batch: Batch) -> None:
        conv = node.operation
        assert isinstance(conv, Conv)
        self.window = window = conv.window
        self.pass_count = 1.5 * math.prod(window.kernel_size) + 2 * math.prod(window.stride)
        super().__init__(node, batch)
        weight, self.axis = pad_to(conv.weight[:, :, 0] * conv.scale, node.shape[2:]), None
        if window.stride == window.dilation == (1, 1) and len(weight) in TILED_KERNEL_HEIGHTS:
            self.axis = Axis.from_window(window, 0, TILE)
            weight = np.tensordot(self.axis.matrices.kernel, weight, 1).astype(np.float32)
        self.weight = np.tile(weight, node.shape[1])

    def emit_operation(self, lane: Lane, task: Task, x: Array, y: Array) -> Array:
        out = y if y.flags.c_contiguous else lane.get_scratch(SPARE, y.shape)
        rows = range(task.rows.start, task.rows.stop)
        if self.axis:
            self._emit_tiled(lane, self.axis, x, rows, out.reshape(*y.shape[:2], -1))
        else:
            self._emit_direct(lane, x, rows, out)
        return out

    def _emit_tiled(self, lane: Lane, axis: Axis, x: Array, rows: range, y: Array) -> None:
        """Emit the output `rows` of `x` to `y` [n, rows, W_out · C]."""
        count, height, width, channels = x.shape
        shape = count, axis.count_tiles(len(rows)), axis.point_count
        margin, run = self.window.padding[1] * channels, width * channels
        tiles = lane.get_scratch(0, (*shape, run + 2 * margin))
        lane.emit_copy(0, view_windows(tiles, 3, 2, margin, margin + run))
        inside = tiles[..., margin : margin + run]
        emit_input_transform(lane, axis, x.reshape(count, height, run), inside, rows)
        taps = view_windows(tiles, 3, self.window.kernel_size[1], y.shape[2], channels)
        products = lane.get_scratch(1, (*shape, y.shape[2]))
        lane.emit(np.einsum, "ntpjr,pjr->ntpr", taps, self.weight, out=products)
        emit_output_transform(lane, axis, products, y)

    def _emit_direct(self, lane: Lane, x: Array, rows: range, y: Array) -> None:
        """Emit the output `rows` of `x` to `y` [n, rows, W_out, C]."""
        (kernel_height, kernel_width), (top, left) = self.window.kernel_size, self.window.padding
        (stride_y, stride_x), (dilation_y, dilation_x) = self.window.stride, self.window.dilation
        span = (kernel_height - 1) * dilation_y + 1
        row_count = (len(rows) - 1) * stride_y + span
        columns = lane.get_scratch(0, (len(x), row_count, kernel_width, *y.shape[2:]))
        source_rows, inside = get_tap(rows.start * stride_y - top, 1, x.shape[1], row_count)
        lane.emit_copy(0, columns[:, : inside.start])
        lane.emit_copy(0, columns[:, inside.stop :])
        for tap in range(kernel_width):
            source, target = get_tap(tap * dilation_x - left, stride_x, x.shape[2], y.shape[2])
            out = columns[:, inside, tap]
            lane.emit_copy(0, out[:, :, : target.start])
            lane.emit_copy(0, out[:, :, target.stop :])
            lane.emit_copy(x[:, source_rows, source], out[:, :, target])
        taps = view_windows(columns.reshape(*columns.shape[:3], -1), 1, len(rows), span, stride_y)
        out = y.reshape(*y.shape[:2], -1)
        lane.emit(np.einsum, "nyijr,ijr->nyr", taps[:, :, ::dilation_y], self.weight, out=out)
