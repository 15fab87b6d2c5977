"""Convolution of small feature maps, in which each thread takes a block of channels.

Such a layer has about as many weights as activations, or far more. So the images are transformed
whole, and the weights one block at a time, just before their GEMM: transformed, those of a
512-channel 3×3 layer would fill 38 MB. Each result belongs to one block, so nothing is summed
across threads.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np

from scratchnet.backends.cpu import im2col, toom_cook
from scratchnet.backends.cpu.allocator import allocate_padded, empty, get_scratch
from scratchnet.backends.cpu.gemm import gemm
from scratchnet.backends.cpu.parallel import (
    Chunk,
    parallel_for,
    parallel_map,
    parallel_rows,
    split_range,
)
from scratchnet.backends.types import POINTWISE, Array, Shape, Window

VECTOR_LENGTH = 16  # floats in a cache line, of which a block has a multiple
IN_BLOCK_SIZE, OUT_BLOCK_SIZE = 64, 256  # channels whose transformed weights stay near the core
DIRECT_BLOCK_SIZE = 256  # every block packs the other operand again
MAX_TOOM_COOK_COST = 5 / 8  # of a direct convolution, whose one large GEMM is more efficient
MAX_SUMMED_TILES = 256  # in one GEMM: the inverse transform amplifies a longer sum's rounding
MIN_PARALLEL_MACS = 1 << 22  # fewer are not worth waking a thread for

# Returns the images [N, H, W, channels in the block] of a block of channels, on any thread.
type BlockSource = Callable[[slice], Array]


@functools.lru_cache(maxsize=1024)
def split_channels(channel_count: int, max_size: int, macs: int) -> list[slice]:
    """Split `channel_count` channels into blocks of about `max_size`, in a layer of `macs`."""
    if macs < MIN_PARALLEL_MACS:
        return [slice(0, channel_count)]
    vectors = split_range(-(-channel_count // VECTOR_LENGTH), max_size // VECTOR_LENGTH)
    ends = [min(part.stop * VECTOR_LENGTH, channel_count) for part in vectors]
    return list(map(slice, [0, *ends], ends))


class DirectConv:
    """A convolution of contiguous `x` by one GEMM for each block. It keeps the patches of `x`."""

    def __init__(self, x: Array, weight: Array, window: Window) -> None:
        self.window, self.matrix = window, weight.reshape(-1, weight.shape[3])
        self.pixels, patches = (len(x), *window.get_output_size(*x.shape[1:3])), x
        if window != POINTWISE:
            patches = empty((*self.pixels, len(self.matrix)))
            parallel_rows(lambda x, out: im2col.im2col(x, window, out=out), x, patches)
        self.rows = patches.reshape(-1, len(self.matrix))
        macs = len(self.rows) * weight.size
        self.in_blocks, self.out_blocks = (
            split_channels(count, DIRECT_BLOCK_SIZE, macs) for count in self.matrix.shape
        )

    def convolve(self, block: slice, out: Array) -> None:
        """Write the output channels `block` to `out` [N, H, W, channels in the block]."""
        np.matmul(self.rows, self.matrix[:, block], out=out.reshape(len(self.rows), -1))

    def backpropagate(self, get_grad: BlockSource, grad_x: Array | None, grad_w: Array) -> None:
        """Write `grad_x`, unless it is None, and the weight's gradient `grad_w`."""
        images = empty((*self.pixels, self.matrix.shape[1]))
        parallel_for(lambda block: np.copyto(images[..., block], get_grad(block)), self.out_blocks)
        grad, grad_w = images.reshape(len(self.rows), -1), grad_w.reshape(self.matrix.shape)
        if len(self.in_blocks) >= len(self.out_blocks):
            products = [(self.rows[:, b].T, grad, grad_w[b]) for b in self.in_blocks]
        else:
            products = [(self.rows.T, grad[:, b], grad_w[:, b]) for b in self.out_blocks]
        patches: Array = grad_x
        if grad_x is not None:
            if self.window != POINTWISE:
                patches = empty((*self.pixels, len(self.matrix)))
            out = patches.reshape(self.rows.shape)
            products[:0] = [(grad, self.matrix[b].T, out[:, b]) for b in self.in_blocks]
        parallel_for(lambda operands: np.matmul(*operands), products)
        if patches is not grad_x:
            parallel_rows(lambda a, out: im2col.col2im(a, self.window, out), patches, grad_x)


class ToomCookConv:
    """A convolution of `x` by a GEMM at each point of a transform, with `DirectConv`'s methods.

    It keeps the transform of `x`, which serves the weight's gradient too.
    """

    def __init__(self, x: Array, weight: Array, window: Window) -> None:
        self.tiling, self.image_count = toom_cook.select_tiling(x.shape, window), len(x)
        self.taps = np.ascontiguousarray(weight).reshape(-1, *weight.shape[2:])
        tile_count = len(x) * self.tiling.tile_count
        macs = self.tiling.point_count * tile_count * self.taps[0].size
        # With many tiles, adding up the blocks' products would cost more than the cache saves.
        self.in_blocks = split_channels(x.shape[3], max(IN_BLOCK_SIZE, tile_count), macs)
        self.out_blocks = split_channels(weight.shape[3], OUT_BLOCK_SIZE, macs)
        self.inputs = self._transform(self.tiling.inputs, lambda b: x[..., b], self.in_blocks)

    def convolve(self, block: slice, out: Array) -> None:
        """Write the output channels `block` to `out` [N, H, W, channels in the block]."""
        kernels = (self._transform_weight(in_block, block) for in_block in self.in_blocks)
        self.tiling.outputs.from_tiles(self._sum_products(self.inputs, kernels, block), out)

    def backpropagate(self, get_grad: BlockSource, grad_x: Array | None, grad_w: Array) -> None:
        """Write `grad_x`, unless it is None, and the weight's gradient `grad_w`."""
        grads = self._transform(self.tiling.outputs, get_grad, self.out_blocks)
        grad_taps, inverse = grad_w.reshape(self.taps.shape), self.tiling.kernel.T.copy()
        starts = range(0, grads[0].shape[2], MAX_SUMMED_TILES)
        tile_parts = [slice(start, start + MAX_SUMMED_TILES) for start in starts]

        def compute_input_grad(block: slice, out: Array) -> None:
            kernels = (self._transform_weight(block, b).swapaxes(2, 3) for b in self.out_blocks)
            self.tiling.inputs.from_tiles(self._sum_products(grads, kernels, block), out)

        def compute_weight_grad(block: slice, tiles: Array) -> None:
            for out_block, grad in zip(self.out_blocks, grads, strict=True):
                out = grad_taps[:, block, out_block]
                kernels = self._get_scratch_kernels(out)
                pairs = ((tiles[:, :, i].swapaxes(2, 3), grad[:, :, i]) for i in tile_parts)
                _sum_gemms(pairs, kernels, get_scratch("temp", kernels.shape))
                np.matmul(inverse, _view_by_channel(kernels), out=out.swapaxes(0, 1))

        blocks, partial = self.in_blocks, functools.partial
        tasks = [partial(compute_weight_grad, *pair) for pair in zip(blocks, self.inputs)]  # noqa: B905
        if grad_x is not None:
            tasks[:0] = [partial(compute_input_grad, b, grad_x[..., b]) for b in blocks]
        parallel_for(operator.call, tasks)

    def _transform(
        self, transform: toom_cook.Transform, get_images: BlockSource, blocks: list[slice]
    ) -> list[Array]:
        """Return the tiles [points in y, points in x, tiles, channels] of each of `blocks`."""

        def transform_block(block: slice) -> Array:
            tiles = empty(self._get_tiles_shape(block))
            transform.to_tiles(get_images(block), tiles)
            return _view_by_point(tiles)

        return parallel_map(transform_block, blocks)

    def _sum_products(self, tiles: list[Array], kernels: Iterable[Array], block: slice) -> Array:
        """Return Σ `tiles` @ `kernels` in scratch: the tiles of the channels `block`."""
        total, term = (
            get_scratch(slot, self._get_tiles_shape(block)) for slot in ("tiles", "temp")
        )
        _sum_gemms(zip(tiles, kernels, strict=True), _view_by_point(total), _view_by_point(term))
        return total

    def _get_tiles_shape(self, block: slice) -> Shape:
        return self.tiling.get_tiles_shape(self.image_count, block.stop - block.start)

    def _get_scratch_kernels(self, taps: Array) -> Array:
        """Return a buffer [points in y, points in x, C, K] for the transform of `taps`."""
        shape = *self.tiling.points, math.prod(taps.shape[1:])
        kernels = allocate_padded(functools.partial(get_scratch, "kernels"), shape)
        return kernels.reshape(*shape[:2], *taps.shape[1:])

    def _transform_weight(self, in_block: slice, out_block: slice) -> Array:
        """Return G w Gᵀ of a block of the weights in scratch, as a matrix [C, K] at each point."""
        taps = self.taps[:, in_block, out_block]
        kernels = self._get_scratch_kernels(taps)
        np.matmul(self.tiling.kernel, taps.swapaxes(0, 1), out=_view_by_channel(kernels))
        return kernels


def _sum_gemms(pairs: Iterable[tuple[Array, Array]], out: Array, term: Array) -> None:
    """Write Σ a @ b over `pairs` to `out`. `term` is a buffer of the same shape."""
    for index, (a, b) in enumerate(pairs):
        gemm(a, b, term if index else out)
        if index:
            out += term


def _view_by_channel(kernels: Array) -> Array:
    """View `kernels` [points in y, points in x, C, K] as [C, points, K]."""
    return kernels.reshape(-1, *kernels.shape[2:]).swapaxes(0, 1)


def _view_by_point(tiles: Array) -> Array:
    """View `tiles` of `Tiling.get_tiles_shape` as [points in y, points in x, tiles, C]."""
    return tiles.reshape(len(tiles), -1, *tiles.shape[-2:]).swapaxes(1, 2)


def create_conv(x: Array, weight: Array, window: Window) -> DirectConv | ToomCookConv:
    """Return the faster convolution of the contiguous images `x` with `weight`."""
    if window.stride == (1, 1) and window.kernel_size != (1, 1):
        direct_cost = len(x) * math.prod(
            (*window.get_output_size(*x.shape[1:3]), *weight.shape[:2])
        )
        if toom_cook.select_tiling(x.shape, window).cost < MAX_TOOM_COOK_COST * direct_cost:
            return ToomCookConv(x, weight, window)
    return DirectConv(x, weight, window)


class Forward:
    """The forward pass, for chunks of whole images."""

    def __init__(self, shape: Shape, weight: Array, window: Window) -> None:
        self.weight, self.window = weight, window

    def __call__(self, chunk: Chunk, x: Array, y: Array) -> None:
        """Convolve the images `x`, and write the output to `y`."""
        conv = create_conv(x, self.weight, self.window)
        parallel_for(lambda block: conv.convolve(block, y[..., block]), conv.out_blocks)


class Backward:
    """The backward pass, for chunks of whole images."""

    def __init__(self, shape: Shape, weight: Array, window: Window, needs_input_grad: bool) -> None:
        self.weight, self.window = weight, window

    def __call__(
        self, chunk: Chunk, grad: Array, x: Array, grad_x: Array | None, grad_weight: Array
    ) -> None:
        """Write the chunk's `grad_x`, unless it is None, and its term of `grad_weight`."""
        conv = create_conv(x, self.weight, self.window)
        conv.backpropagate(lambda block: grad[..., block], grad_x, grad_weight)
