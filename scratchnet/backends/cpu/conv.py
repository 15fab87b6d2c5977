"""Convolution: the choice of algorithm (Winograd, Toom-Cook, im2col), grouped and depthwise."""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from scratchnet.backends.cpu import channel_blocks, im2col, parallel, toom_cook, winograd
from scratchnet.backends.cpu.allocator import empty, get_scratch
from scratchnet.backends.cpu.elementwise import concatenate_channels
from scratchnet.backends.cpu.parallel import (
    MAX_UNSPLIT_HEIGHT,
    Chunk,
    ChunkPlan,
    PartialSums,
    for_each_chunk,
    limit_blas_threads,
    parallel_rows,
    plan_chunks,
    plan_serial_chunks,
)
from scratchnet.backends.types import SAME_3X3, Array, Shape, Window, are_float32

type ChunkForwardFn = Callable[[Chunk, Array, Array], None]  # (chunk, x, y), which writes to y
type ConvGradients = tuple[Array | None, Array]  # of x, if needed, and of the weight

VALID_3X3 = Window((3, 3))
MAX_SMALL_MAP_SIDE = 36
MIN_TOOM_COOK_PATCH = 7 * 48  # taps times channels
MIN_WIDE_WEIGHTS = 1 << 16
MIN_LARGE_WEIGHTS, MIN_LARGE_CHANNELS = 300_000, 160
# From this many weights for each output pixel of the batch, `channel_blocks` is the faster.
WIDE_WEIGHTS_PER_PIXEL, WINOGRAD_WEIGHTS_PER_PIXEL = 128, 320
MIN_GROUP_CHANNELS = 8
MIN_WINOGRAD_PIXELS = 128  # in a single image: fewer don't amortize reading the larger weights
WIDE_CHUNK_SIZE = 1 << 23  # elements in the tiles of a wide layer's chunk
SINGLE_STRIP_PIXELS = 3000  # for a single image, where no earlier chunk has cached the weights
MIN_STRIP_MACS = 1 << 24  # fewer are not worth waking a thread for


def select_algorithm(shape: Shape, weight: Array, window: Window) -> ModuleType:
    """Return the module `winograd`, `channel_blocks` or `im2col`, for inputs of `shape`.

    Each has classes `Forward` and `Backward`. With few channels or pixels, the transforms of the
    first two cost more than they save.
    """
    if is_wide_layer(shape, weight, window):
        return channel_blocks
    is_batch = shape[0] > 1  # or else threads share one image, in strips
    if window == SAME_3X3 or (window == VALID_3X3 and is_batch):
        fits = shape[3] >= 8 and min(window.get_output_size(*shape[1:3])) >= 3
        is_large = is_batch or shape[1] * shape[2] > MIN_WINOGRAD_PIXELS
        return winograd if fits and is_large else im2col
    is_toom_cook = window.stride == (1, 1) and window.kernel_size != (1, 1)
    is_faster = is_batch and weight.size // max(weight.shape[2:]) >= MIN_TOOM_COOK_PATCH
    is_small = max(shape[1:3]) <= MAX_SMALL_MAP_SIDE
    return channel_blocks if is_toom_cook and is_faster and is_small else im2col


def is_wide_layer(shape: Shape, weight: Array, window: Window) -> bool:
    """Return whether the weights outweigh the images, so that threads share one large chunk."""
    if max(shape[1:3]) > MAX_SMALL_MAP_SIDE or weight.size < MIN_WIDE_WEIGHTS:
        return False
    is_large = weight.size >= MIN_LARGE_WEIGHTS and min(weight.shape[2:]) >= MIN_LARGE_CHANNELS
    if is_large and window.kernel_size != (1, 1):  # too large to read for each small chunk
        return True
    pixel_count = shape[0] * math.prod(window.get_output_size(*shape[1:3]))
    ratio = WINOGRAD_WEIGHTS_PER_PIXEL if window == SAME_3X3 else WIDE_WEIGHTS_PER_PIXEL
    return bool(weight.size >= ratio * pixel_count)


def get_output_shape(shape: Shape, weight: Array, window: Window) -> Shape:
    """Return the shape [N, H_out, W_out, K] of the convolution of inputs of `shape`."""
    return shape[0], *window.get_output_size(*shape[1:3]), weight.shape[3]


def plan_conv_chunks(
    shape: Shape, weight: Array, window: Window, writes_grad_x: bool = False, strips: bool = True
) -> ChunkPlan:
    """Split the convolution of inputs of `shape` into chunks: whole images, unless `strips`."""
    *pixels, out_channels = get_output_shape(shape, weight, window)
    batch_size, channel_sum = shape[0], shape[3] + out_channels
    # Every chunk reads all the weights, so many channels need more pixels than fit in cache.
    min_pixels = 8 * min(shape[3], out_channels)
    algorithm, macs = select_algorithm(shape, weight, window), weight.size * pixels[1] * pixels[2]
    is_tiny = batch_size * macs < MIN_STRIP_MACS and shape[1] <= MAX_UNSPLIT_HEIGHT
    if is_tiny and math.prod(pixels) * channel_sum <= parallel.CHUNK_SIZE:
        return plan_serial_chunks(batch_size, batch_size)
    if is_wide_layer(shape, weight, window):
        image_size = 3 * shape[1] * shape[2] * max(shape[3], out_channels)  # as tiles or patches
        return plan_serial_chunks(batch_size, WIDE_CHUNK_SIZE // image_size)
    if algorithm is channel_blocks:
        tiling = toom_cook.select_tiling(shape, window)
        # A chunk's tiles are the rows of its GEMMs.
        tile_size = tiling.point_count * channel_sum // 2
        return plan_chunks((batch_size, tiling.tile_count, 1, tile_size), 256)
    if algorithm is winograd:
        min_pixels = max(min_pixels, SINGLE_STRIP_PIXELS) if batch_size == 1 else min_pixels
        strips = strips and window == SAME_3X3 and (batch_size > 1 or macs >= 2 * MIN_STRIP_MACS)
        return plan_chunks((*pixels, channel_sum // 2), min_pixels, strips)
    # im2col's strips overlap in the input, so they can't each write their part of its gradient.
    strips = strips and not writes_grad_x and macs >= MIN_STRIP_MACS
    pixel_size = (weight.size // out_channels + out_channels + 3) // 4
    return plan_chunks((*pixels, pixel_size), min_pixels, strips, False)


def create_forward(shape: Shape, weight: Array, window: Window) -> ChunkForwardFn:
    """Return a function that convolves one chunk of a batch of `shape`."""
    forward: ChunkForwardFn = select_algorithm(shape, weight, window).Forward(shape, weight, window)
    return forward


class ChunkedBackward:
    """A convolution's backward pass, one chunk at a time. `grad_weight` sums their terms."""

    def __init__(
        self, shape: Shape, weight: Array, window: Window, plan: ChunkPlan, needs_input_grad: bool
    ) -> None:
        algorithm = select_algorithm(shape, weight, window)
        self.backward = algorithm.Backward(shape, weight, window, needs_input_grad)
        self.grad_weight = PartialSums(plan, weight.shape)

    def __call__(self, chunk: Chunk, grad: Array, x: Array, grad_x: Array | None) -> None:
        """Write the chunk's `grad_x`, unless it is None, and add its term to `grad_weight`."""
        term = self.grad_weight.get_term(chunk)
        self.backward(chunk, grad, x, grad_x, term)
        self.grad_weight.accumulate(chunk, term)


@limit_blas_threads()
def _conv2d(x: Array, weight: Array, window: Window) -> Array:
    """Convolve contiguous float32 `x` in one group."""
    forward = create_forward(x.shape, weight, window)
    y = empty(get_output_shape(x.shape, weight, window))
    plan = plan_conv_chunks(x.shape, weight, window)
    for_each_chunk(plan, lambda c: forward(c, c.select_forward_input(x), c.select(y)))
    return y


@limit_blas_threads()
def _conv2d_backward(
    grad: Array, x: Array, weight: Array, window: Window, needs_input_grad: bool
) -> ConvGradients:
    """Return the gradients of `_conv2d`'s `x` and `weight`."""
    plan = plan_conv_chunks(x.shape, weight, window, needs_input_grad)
    grad_x = empty(x.shape) if needs_input_grad else None
    backward = ChunkedBackward(x.shape, weight, window, plan, needs_input_grad)

    def backpropagate(c: Chunk) -> None:
        backward(c, c.select_with_halo(grad), c.select_backward_input(x), c.select(grad_x))

    for_each_chunk(plan, backpropagate)
    return grad_x, backward.grad_weight.compute_total()


def _split_groups(x: Array, groups: int) -> Array:
    """Copy `x` [N, H, W, C] to [groups, N, H, W, C / groups]."""
    parts = empty((groups, *x.shape[:3], x.shape[3] // groups))
    parallel_rows(np.copyto, np.moveaxis(parts, 0, 3), x.reshape(*x.shape[:3], groups, -1))
    return parts


def _grouped_conv2d(x: Array, weight: Array, window: Window) -> Array:
    """Convolve a copy of each group's channels in turn."""
    pairs = zip(_split_groups(x, window.groups), _split_groups(weight, window.groups), strict=True)
    window = dataclasses.replace(window, groups=1)
    return concatenate_channels([_conv2d(*pair, window) for pair in pairs])


def _grouped_conv2d_backward(
    grad: Array, x: Array, weight: Array, window: Window, needs_input_grad: bool
) -> ConvGradients:
    """Return the gradients of `_grouped_conv2d`'s `x` and `weight`."""
    groups = zip(*[_split_groups(array, window.groups) for array in (grad, x, weight)], strict=True)
    window = dataclasses.replace(window, groups=1)
    grads = [_conv2d_backward(g, part, w, window, needs_input_grad) for g, part, w in groups]
    grads_x, grads_weight = zip(*grads, strict=True)
    grad_x = concatenate_channels(grads_x) if needs_input_grad else None
    return grad_x, concatenate_channels(grads_weight)


def _view_depthwise_patches(x: Array, window: Window) -> Array:
    """Return a view [N, H_out, kH, kW, runs, run length] of a padded copy of `x`.

    A run is one pixel or, at stride 1, a whole row, since each of NumPy's inner loops has overhead.
    """
    (top, left), (rows, columns) = window.padding, window.get_output_size(*x.shape[1:3])
    x = im2col.pad_rows(x, -top, x.shape[1] + top, left)
    (stride_y, stride_x), (dilation_y, dilation_x) = window.stride, window.dilation
    image, row, column, item = x.strides
    runs = (1, columns * x.shape[3]) if stride_x == 1 else (columns, x.shape[3])
    strides = image, stride_y * row, dilation_y * row, dilation_x * column, stride_x * column, item
    return np.ndarray((len(x), rows, *window.kernel_size, *runs), x.dtype, x, 0, strides)


def _depthwise_conv2d(x: Array, weight: Array, window: Window) -> Array:
    """Convolve each channel with its own kernel, by short sums instead of a GEMM."""
    y = empty((len(x), *window.get_output_size(*x.shape[1:3]), x.shape[3]))
    kernel = np.tile(weight[:, :, 0], y.shape[2] if window.stride[1] == 1 else 1)

    def convolve_images(x: Array, out: Array) -> None:
        runs = out.reshape(*out.shape[:2], -1, kernel.shape[2])
        np.einsum("nyijxr,ijr->nyxr", _view_depthwise_patches(x, window), kernel, out=runs)

    parallel_rows(convolve_images, x, y)
    return y


def _depthwise_conv2d_backward(
    grad: Array, x: Array, weight: Array, window: Window, needs_input_grad: bool
) -> ConvGradients:
    """Return the gradients of `_depthwise_conv2d`'s `x` and `weight`."""
    count, channels = len(x), x.shape[3]
    per_image = empty((count, *window.kernel_size, channels))

    def compute_weight_grads(x: Array, grad: Array, out: Array) -> None:
        patches = _view_depthwise_patches(x, window)
        runs = grad.reshape(*grad.shape[:2], *patches.shape[4:])
        sums = np.einsum("nyijxr,nyxr->nijr", patches, runs)
        sums.reshape(*out.shape[:3], -1, channels).sum(3, out=out)

    parallel_rows(compute_weight_grads, x, grad, per_image)
    grad_weight = per_image.sum(0).reshape(weight.shape)
    if not needs_input_grad:
        return None, grad_weight
    if transposed := im2col.transpose_window(window):
        return _depthwise_conv2d(grad, weight[::-1, ::-1], transposed), grad_weight
    return _scatter_depthwise_grad(grad, weight, window, x.shape), grad_weight


def _scatter_depthwise_grad(grad: Array, weight: Array, window: Window, shape: Shape) -> Array:
    """Return the gradient of a depthwise convolution's input of `shape`, one tap at a time."""
    grad_x, kernel = empty(shape), np.tile(weight[:, :, 0], grad.shape[2])
    taps_y, taps_x = (im2col.get_taps(window, shape, axis) for axis in (1, 2))

    def scatter_images(grad: Array, out: Array) -> None:
        term, runs = get_scratch("temp", grad.shape), grad.reshape(-1, kernel.shape[2])
        out.fill(0)
        for i, (rows, input_rows) in enumerate(taps_y):
            for j, (columns, input_columns) in enumerate(taps_x):
                np.multiply(runs, kernel[i, j], out=term.reshape(runs.shape))
                out[:, input_rows, input_columns] += term[:, rows, columns]

    parallel_rows(scatter_images, grad, grad_x)
    return grad_x


class ConvFunctions(NamedTuple):
    """`conv2d` without a bias, and `conv2d_backward`, for contiguous float32 images."""

    forward: Callable[[Array, Array, Window], Array]
    backward: Callable[[Array, Array, Array, Window, bool], ConvGradients]


def select_functions(weight: Array, window: Window, *arrays: Array) -> ConvFunctions | None:
    """Return the fast path for `weight`'s grouping and the dtypes of `arrays`, if there is one."""
    if not are_float32(weight, *arrays):
        return None
    if window.groups == 1:
        return ConvFunctions(_conv2d, _conv2d_backward)
    if weight.shape[2:] == (1, window.groups):
        return ConvFunctions(_depthwise_conv2d, _depthwise_conv2d_backward)
    is_wide_enough = weight.shape[2] >= MIN_GROUP_CHANNELS
    return ConvFunctions(_grouped_conv2d, _grouped_conv2d_backward) if is_wide_enough else None
