"""Kernels, which split a node into tasks and emit each task's calls: all but the convolutions."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scratchnet.backends import graph
from scratchnet.backends.cpu.allocator import copy_aligned
from scratchnet.backends.cpu.parallel import split_range
from scratchnet.backends.cpu.plan.lane import Lane
from scratchnet.backends.graph import Node
from scratchnet.backends.types import Array, Shape, Window

# Costs are estimates in nanoseconds, on a core that multiplies matrices at 70 GFLOP/s.
PASS_COST = 0.3  # of an elementwise call, for each element
MIN_SHARED_COST = 350_000  # less is not worth waking a thread for
TASK_SIZE = 1 << 17  # elements that a task keeps in cache
MAX_TILED_SIZE = 1 << 13
SPARE = 2  # a scratch buffer that is used only where 0 and 1 are taken, to spare the cache


class Batch(NamedTuple):
    """What a kernel is built for.

    Attributes:
        size: The number of images.
        is_shared: Whether all the threads work on it, as opposed to each on a batch of its own.
        are_weights_cached: Whether the graph's weights stay in cache from one run to the next.
    """

    size: int
    is_shared: bool
    are_weights_cached: bool


class Task(NamedTuple):
    """Part of a node's output: whole images or a strip of one, and some or all of the channels."""

    images: slice
    rows: slice
    channels: slice

    def select(self, y: Array) -> Array:
        """Return the task's view of `y` [N, H, W, C], or of [N, 1, 1, C] that broadcasts to it."""
        return y[self.images, self.rows if y.shape[1] > 1 else slice(None), :, self.channels]


def split_pixels(
    image_count: int, height: int, count: int, row_step: int = 1
) -> list[tuple[slice, slice]]:
    """Split a batch into about `count` (images, rows): one, or an even number if it can.

    Strips start at multiples of `row_step`.
    """
    if count <= 1:
        return [(slice(0, image_count), slice(0, height))]
    if 2 * count <= image_count or (count <= image_count and image_count % 2 == 0):
        parts = split_range(image_count, -(-image_count // count))
        return [(images, slice(0, height)) for images in parts]
    units, strip_count = -(-height // row_step), -(-count // image_count)
    strip_count = min(units, strip_count + (image_count < 12) * (strip_count * image_count % 2))
    ends = [min(units * i // strip_count * row_step, height) for i in range(strip_count + 1)]
    strips = list(map(slice, ends, ends[1:]))
    return [(slice(image, image + 1), rows) for image in range(image_count) for rows in strips]


class Kernel:
    """Computes `node`, with its epilogue, as independent `tasks` of a total `cost`."""

    pass_count = 1.0  # over the output, for the cost
    row_step = 1  # strips start at multiples of it

    def __init__(self, node: Node, batch: Batch) -> None:
        self.node = node
        size = batch.size * math.prod(node.shape)
        self.cost = size * PASS_COST * (self.pass_count + len(node.epilogue))
        count = (size + batch.size * math.prod(node.inputs[0].shape)) // (2 * TASK_SIZE)
        count = max(count, 1 + (batch.is_shared and self.cost >= MIN_SHARED_COST / 2))
        parts = split_pixels(batch.size, node.shape[0], count, self.row_step)
        self.tasks = [Task(*part, slice(0, node.shape[2])) for part in parts]

    def emit_task(self, lane: Lane, task: Task) -> None:
        """Append the calls of `task` to `lane`."""
        x, y = lane.values[self.node.inputs[0]][task.images], task.select(lane.values[self.node])
        result = self.emit_operation(lane, task, x, y)
        if not self.node.epilogue and result is not y:
            lane.emit_copy(result, y)
        is_input = np.may_share_memory(result, x)
        for index, (operation, operand) in enumerate(self.node.epilogue, 1):
            out = get_target(lane, y) if is_input else result
            out, is_input = y if index == len(self.node.epilogue) else out, False
            if operand and isinstance(operation, graph.Gate):
                row = _get_temporary(lane, (len(y), 1, *y.shape[2:]), result, out)
                lane.emit_copy(task.select(lane.values[operand]), row)  # for a longer inner loop
                lane.emit(np.multiply, result, row, out)
            elif operand:
                lane.emit(np.add, result, task.select(lane.values[operand]), out)
            else:
                _emit_unary(lane, operation, task.channels, result, out)
            result = out

    def emit_operation(self, lane: Lane, task: Task, x: Array, y: Array) -> Array:
        """Emit the task's operation on the whole images `x`, and return where its result is.

        That is `y`, a view of `x`, or a scratch buffer.
        """
        raise NotImplementedError


def get_target(lane: Lane, y: Array) -> Array:
    """Return `y` if it is contiguous, since NumPy is faster then, or else a view of scratch 1."""
    return y if y.flags.c_contiguous else lane.get_scratch(1, y.shape)


def _emit_unary(
    lane: Lane, operation: graph.Operation, channels: slice, x: Array, y: Array
) -> None:
    """Emit `y` = `operation` of `x` [n, H, W, `channels`]."""
    match operation:
        case graph.Bias(values):
            lane.emit(np.add, x, _tile(values[channels], x), y)
        case graph.Scale(values):
            lane.emit(np.multiply, x, _tile(values[channels], x), y)
        case graph.LeakyReLU(0):  # NumPy doesn't vectorize the maximum with a scalar
            lane.emit(np.maximum, x, _tile(np.zeros(x.shape[3], np.float32), x), out=y)
        case graph.LeakyReLU(slope):
            scaled = _get_temporary(lane, x.shape, x, y)
            lane.emit(np.multiply, x, np.array(slope, np.float32), scaled)
            lane.emit(np.maximum, x, scaled, out=y)
        case graph.Map(function):
            lane.emit(_map_into, function, x, y)


def _get_temporary(lane: Lane, shape: Shape, *in_use: Array) -> Array:
    """Return scratch of `shape` that overlaps neither `in_use` nor what `lane` has loaded."""
    buffers = (lane.get_scratch(slot, shape) for slot in range(bool(lane.loaded), SPARE + 1))
    return next(x for x in buffers if not any(np.may_share_memory(x, other) for other in in_use))


def _tile(values: Array, x: Array) -> Array:
    """Repeat `values` [C] along a row of `x`, so that NumPy's inner loop is long.

    If `x` is small, they fill its shape, which also saves NumPy the setup of an iterator.
    """
    return _tile_bytes(values.tobytes(), x.shape if x.size <= MAX_TILED_SIZE else x.shape[2:])


@functools.lru_cache(maxsize=64)  # so that tasks share their constants
def _tile_bytes(values: bytes, shape: Shape) -> Array:
    return copy_aligned(np.broadcast_to(np.frombuffer(values, np.float32), shape))


def _map_into(function: Callable[[Array], Array], x: Array, y: Array) -> None:
    y[...] = function(x)


class UpsampleKernel(Kernel):
    """Nearest-neighbor upsampling, or a copy."""

    def emit_operation(self, lane: Lane, task: Task, x: Array, y: Array) -> Array:
        assert isinstance(self.node.operation, graph.Upsample)
        if (factor := self.node.operation.factor) == 1:
            return x[:, task.rows]
        out = get_target(lane, y) if self.node.epilogue else y
        for phase in range(factor):
            rows = out[:, phase::factor]
            source = x[:, (task.rows.start + phase) // factor :][:, : rows.shape[1], :, None]
            lane.emit_copy(source, rows.reshape(*source.shape[:3], factor, x.shape[3], copy=False))
        return out


class GlobalSumKernel(Kernel):
    """The sum of each image's pixels, as a product with ones."""

    def emit_operation(self, lane: Lane, task: Task, x: Array, y: Array) -> Array:
        pixels = x.reshape(len(x), 1, -1, x.shape[3])
        lane.emit(np.matmul, np.ones((1, pixels.shape[2]), np.float32), pixels, y)
        return y


class PoolKernel(Kernel):
    """Pooling as a pass along the height and one along the width, with no padded copy."""

    def __init__(self, node: Node, batch: Batch) -> None:
        assert isinstance(node.operation, graph.Pool)
        self.window = window = node.operation.window
        self.ufunc = np.maximum if node.operation.is_max else np.add
        self.pass_count = 1.5 * (window.kernel_size[0] * window.stride[1] + window.kernel_size[1])
        super().__init__(node, batch)

    def emit_operation(self, lane: Lane, task: Task, x: Array, y: Array) -> Array:
        temp, out = lane.get_scratch(0, (*y.shape[:2], *x.shape[2:])), get_target(lane, y)
        self._emit_reduction(lane, _list_taps(self.window, 0, task.rows.start, x, temp), temp)
        self._emit_reduction(lane, _list_taps(self.window, 1, 0, temp, out), out)
        return out

    def _emit_reduction(self, lane: Lane, taps: list[tuple[Array, Array]], y: Array) -> None:
        """Emit the reduction into `y` of `taps`: each a view of the input, and one of `y`."""
        taps.sort(key=lambda tap: -tap[1].size)
        complete = [source for source, target in taps[:2] if target.size == y.size]
        if len(complete) == 2:
            lane.emit(self.ufunc, *complete, out=y)
        else:
            lane.emit_copy(complete[0] if complete else 0 if self.ufunc is np.add else -np.inf, y)
        for source, target in taps[len(complete) :]:
            lane.emit(self.ufunc, target, source, out=target)


def _list_taps(
    window: Window, axis: int, first_output: int, x: Array, y: Array
) -> list[tuple[Array, Array]]:
    """Return matching views of `x` and `y` for each kernel position along a spatial `axis`.

    `y` starts at `first_output`. The views omit reads outside `x`.
    """
    stride, dilation, prefix = (
        window.stride[axis],
        window.dilation[axis],
        (slice(None),) * (axis + 1),
    )
    origin, taps = first_output * stride - window.padding[axis], []
    for offset in range(origin, origin + window.kernel_size[axis] * dilation, dilation):
        source, target = get_tap(offset, stride, x.shape[axis + 1], y.shape[axis + 1])
        if target.start < target.stop:
            taps.append((x[(*prefix, source)], y[(*prefix, target)]))
    return taps


def get_tap(offset: int, stride: int, input_count: int, output_count: int) -> tuple[slice, slice]:
    """Return the inputs `offset` + `stride` · i that exist, and their outputs i."""
    first = min(max(-(offset // stride), 0), output_count)
    count = max(min(output_count, (input_count - 1 - offset) // stride + 1) - first, 0)
    start = first * stride + offset
    return slice(start, start + count * stride, stride), slice(first, first + count)
