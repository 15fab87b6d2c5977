"""Transposed convolution: two direct forms, and the interleaving pass of the portable one."""

import itertools
import operator

import numpy as np

from scratchnet.backends.cpu import im2col
from scratchnet.backends.cpu.allocator import copy_aligned, empty
from scratchnet.backends.cpu.gemm import MIN_BLOCK_ROWS, gemm
from scratchnet.backends.cpu.parallel import parallel_rows
from scratchnet.backends.portable import Backend
from scratchnet.backends.types import Array, Pair, Window, are_float32


def _multiply_tiles(x: Array, weight: Array, bias: Array | None) -> Array:
    """Apply a kernel whose stride is its size, as one GEMM for each of its rows."""
    (batch_size, height, width, channels), (tile_height, tile_width) = x.shape, weight.shape[:2]
    matrices = copy_aligned(weight.reshape(tile_height, -1, channels).swapaxes(1, 2))
    y = empty((batch_size * height, tile_height, width, matrices.shape[2]))
    bias_row = None if bias is None else np.tile(bias, (width, tile_width))

    def multiply_rows(rows: Array, out: Array) -> None:
        for index, matrix in enumerate(matrices):
            gemm(rows, matrix, out[:, index])
        if bias_row is not None:
            out += bias_row

    parallel_rows(multiply_rows, x.reshape(-1, width, channels), y)
    return y.reshape(batch_size, height * tile_height, width * tile_width, -1)


class ConvTranspose(Backend):
    """The CPU's overrides of transposed convolution."""

    def conv_transpose2d(
        self, x: Array, weight: Array, window: Window, size: Pair, bias: Array | None = None
    ) -> Array:
        if window.groups == 1 and x.shape[2] >= MIN_BLOCK_ROWS and are_float32(x, weight, bias):
            x, stride = np.ascontiguousarray(x), window.stride
            is_multiple = size == tuple(map(operator.mul, x.shape[1:3], stride))
            if window == Window(stride, stride) and is_multiple:
                return _multiply_tiles(x, weight, bias)
            # The portable form pads the kernel to whole strides, and this one skips those rows.
            shape, has_zero_rows = (len(x), *size, weight.shape[2]), len(weight) % stride[0]
            if has_zero_rows and (run := im2col.Backward(shape, weight, window, True).polyphase):
                parallel_rows(run, x, y := empty(shape))
                return y if bias is None else self.add(y, bias)
        return super().conv_transpose2d(x, weight, window, size, bias)

    def interleave_phases(
        self, phases: Array, start: Pair, size: Pair, bias: Array | None
    ) -> Array:
        if not are_float32(phases, bias):
            return super().interleave_phases(phases, start, size, bias)
        batch_size, _, _, groups, stride_y, stride_x, group_size = phases.shape
        y = empty((batch_size, *size, groups * group_size))
        bias_row = None if bias is None else np.tile(bias, (size[1], 1))
        item = np.dtype((np.void, 4 * group_size))  # copied whole, to save an inner loop

        def interleave_images(sources: Array, out: Array) -> None:
            for row, column in itertools.product(range(stride_y), range(stride_x)):
                target = out.view(item)[:, row::stride_y, column::stride_x]
                top, phase_y = divmod(start[0] + row, stride_y)
                left, phase_x = divmod(start[1] + column, stride_x)
                source = sources[:, top:, left:, :, phase_y, phase_x, 0]
                target[...] = source[:, : target.shape[1], : target.shape[2]]
            if bias_row is not None:
                out += bias_row

        parallel_rows(interleave_images, np.ascontiguousarray(phases).view(item), y)
        return y
