"""Operator fusion: convolution + batch norm + residual + activation, and whole residual blocks.

A fused layer takes two passes over the chunks in each direction, and a block with its pool takes
three. Inference takes one. Narrow layers are bound by memory, not by arithmetic: in a fused block,
the shortcut's output and the map before the pool never leave the cache, and each pass wakes the
threads once.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from scratchnet.backends.cpu import channel_blocks, conv, pooling
from scratchnet.backends.cpu.allocator import empty, get_scratch
from scratchnet.backends.cpu.batch_norm import (
    BatchNorm,
    FoldedConvNorm,
    StoredConvNorm,
    create_conv_norm,
)
from scratchnet.backends.cpu.elementwise import ChannelVector, leaky_relu, leaky_relu_backward
from scratchnet.backends.cpu.parallel import (
    MAX_UNSPLIT_HEIGHT,
    Chunk,
    ChunkPlan,
    for_each_chunk,
    limit_blas_threads,
    parallel_for,
    plan_chunks,
)
from scratchnet.backends.portable import Backend
from scratchnet.backends.types import (
    POINTWISE,
    Array,
    BatchNormParams,
    BlockBackwardFn,
    ConvNormParams,
    NormBackwardFn,
    NormGradients,
    ParameterGradients,
    PoolKind,
    Shape,
    are_float32,
)

MIN_ROW_WEIGHTS = 64 * 64  # with fewer, one row of pixels is too small a GEMM
WHOLE_BATCH = Chunk(slice(None))

_contiguous = np.ascontiguousarray


class AnyNorm(Protocol):
    """A norm whose statistics are known, with its convolution if it has one."""

    shape: Shape  # of its output
    shift: Array

    def apply_scale(self, chunk: Chunk, x: Array, out: Array) -> Array: ...


class Fused(Backend):
    """The CPU's overrides of batch norm, and of the layers and blocks that contain one."""

    def batch_norm(
        self, x: Array, norm: BatchNormParams, residual: Array | None, negative_slope: float
    ) -> tuple[Array, NormBackwardFn]:
        if x.ndim != 4 or not are_float32(x, norm.weight, residual):
            return super().batch_norm(x, norm, residual, negative_slope)
        x, plan = _contiguous(x), plan_chunks(x.shape)
        with limit_blas_threads():
            return _run_layer(BatchNorm(norm, x, plan), plan, x, residual, negative_slope, True)

    def conv_norm(
        self,
        x: Array,
        layer: ConvNormParams,
        residual: Array | None,
        negative_slope: float,
        needs_input_grad: bool,
    ) -> tuple[Array, NormBackwardFn]:
        if not is_ungrouped_float32(x, layer, residual):
            return super().conv_norm(x, layer, residual, negative_slope, needs_input_grad)
        if layer.window == POINTWISE and x.shape[1] > 1 and layer.weight.size >= MIN_ROW_WEIGHTS:
            return self._apply_to_rows(x, layer, residual, negative_slope, needs_input_grad)
        x, plan = _contiguous(x), conv.plan_conv_chunks(x.shape, layer.weight, layer.window)
        if conv.is_wide_layer(x.shape, layer.weight, layer.window):
            if len(plan[0]) > 1:  # the norm has to wait for the convolution of every chunk
                return super().conv_norm(x, layer, residual, negative_slope, needs_input_grad)
            return _run_wide_layer(x, layer, residual, negative_slope, needs_input_grad)
        grad_plan = conv.plan_conv_chunks(x.shape, layer.weight, layer.window, needs_input_grad)
        with limit_blas_threads():
            fused = create_conv_norm(layer, x, plan, needs_input_grad)
            return _run_layer(fused, grad_plan, x, residual, negative_slope, needs_input_grad)

    def _apply_to_rows(
        self, x: Array, layer: ConvNormParams, residual: Array | None, *options: Any
    ) -> tuple[Array, NormBackwardFn]:
        """Apply a 1×1 `conv_norm` to each row as an image, so that its chunks are equal in size."""

        def reshape(array: Array | None, *pixels: int) -> Array:
            return None if array is None else array.reshape(*pixels, array.shape[3])

        pixels, rows = x.shape[:3], (-1, 1, x.shape[2])
        y, backward = self.conv_norm(reshape(x, *rows), layer, reshape(residual, *rows), *options)

        def backward_fn(grad_y: Array) -> NormGradients:
            grads = backward(reshape(grad_y, *rows))
            grad_x, grad_residual = reshape(grads.x, *pixels), reshape(grads.residual, *pixels)
            return grads._replace(x=grad_x, residual=grad_residual)

        return reshape(y, *pixels), backward_fn

    def residual_block(
        self, x: Array, layers: Sequence[ConvNormParams], pool: PoolKind, needs_input_grad: bool
    ) -> tuple[Array, BlockBackwardFn]:
        if not can_fuse_block(x, layers, pool):
            return super().residual_block(x, layers, pool, needs_input_grad)
        return _run_residual_block(_contiguous(x), layers, pool, needs_input_grad)


def is_ungrouped_float32(x: Array, layer: ConvNormParams, residual: Array | None) -> bool:
    return layer.window.groups == 1 and are_float32(x, layer.weight, layer.norm.weight, residual)


def can_fuse_layer(x: Array, layer: ConvNormParams, residual: Array | None = None) -> bool:
    """Return whether a convolution of `x` and its norm can run together, one chunk at a time.

    A wide layer's convolution takes the whole batch, so its norm has to wait for it.
    """
    is_wide = conv.is_wide_layer(x.shape, layer.weight, layer.window)
    return is_ungrouped_float32(x, layer, residual) and not is_wide


def can_fuse_block(x: Array, layers: Sequence[ConvNormParams], pool: PoolKind) -> bool:
    """Return whether a residual block can be fused.

    It works on whole images, so they must be small, and a single image gets only one thread.
    """
    rows, columns = layers[0].window.get_output_size(*x.shape[1:3])
    macs = rows * columns * max(layer.weight.size for layer in layers)
    return (
        (len(x) > 1 or macs < 2 * conv.MIN_STRIP_MACS)
        and x.shape[1] <= MAX_UNSPLIT_HEIGHT
        and not (pool and (rows % 2 or columns % 2))
        and all(can_fuse_layer(x, layer) for layer in layers)
    )


def compute_output(
    layer: AnyNorm, plan: ChunkPlan, x: Array, residual: Array | None, negative_slope: float
) -> Array:
    """Return leaky_relu(layer(x) + residual) in one pass, once the statistics are known."""
    y, shift = empty(layer.shape), ChannelVector(layer.shift, layer.shape)

    def compute_chunk(chunk: Chunk) -> None:
        out = layer.apply_scale(chunk, chunk.select_forward_input(x), chunk.select(y))
        shift.add_to(out)
        if residual is not None:
            out += chunk.select(residual)
        leaky_relu(out, negative_slope)

    for_each_chunk(plan, compute_chunk)
    return y


def _run_layer(
    layer: BatchNorm | FoldedConvNorm,
    grad_plan: ChunkPlan,
    x: Array,
    residual: Array | None,
    negative_slope: float,
    needs_input_grad: bool,
) -> tuple[Array, NormBackwardFn]:
    """Return leaky_relu(layer(x) + residual), and its backward function.

    The pass that writes x's gradient has its own `grad_plan`, since it may not allow strips.
    """
    plan, has_residual = layer.plan, residual is not None
    for_each_chunk(plan, lambda c: layer.accumulate_stats(c, c.select_forward_input(x)))
    layer.finalize_stats()
    y = compute_output(layer, plan, x, residual, negative_slope)

    @limit_blas_threads()
    def backward_fn(grad_y: Array) -> NormGradients:
        grad_y = _contiguous(grad_y)
        grad = grad_y if negative_slope == 1 else empty(y.shape)  # before the activation
        grad_x = empty(x.shape) if needs_input_grad else None

        def accumulate_grads(c: Chunk) -> None:
            if negative_slope != 1:
                leaky_relu_backward(c.select(grad_y), c.select(y), c.select(grad), negative_slope)
            layer.accumulate_grads(c, c.select(grad), c.select_backward_input(x))

        def backpropagate(c: Chunk) -> None:
            inputs = c.select_backward_input(x)
            layer.backpropagate(c, c.select_with_halo(grad), inputs, c.select(grad_x))

        for_each_chunk(plan, accumulate_grads)
        layer.finalize_grads(grad_plan, needs_input_grad)
        for_each_chunk(grad_plan, backpropagate)
        weight, norm_weight, norm_bias = layer.get_gradients()
        return NormGradients(grad_x, norm_weight, norm_bias, grad if has_residual else None, weight)

    return y, backward_fn


def _slice_channels(norm: BatchNormParams, block: slice) -> BatchNormParams:
    """Return `norm` with views of the channels `block`, which update its running statistics."""
    weight, bias, mean, variance = (array[block] for array in norm[:4])
    return BatchNormParams(weight, bias, mean, variance, norm.training, norm.momentum, norm.eps)


@limit_blas_threads()
def _run_wide_layer(
    x: Array,
    layer: ConvNormParams,
    residual: Array | None,
    negative_slope: float,
    needs_input_grad: bool,
) -> tuple[Array, NormBackwardFn]:
    """Compute `Backend.conv_norm` on blocks of output channels, each with the whole batch.

    A norm's channels are independent, so a block is normalized while it is still in cache.
    """
    weight, window, params = layer
    convolution = channel_blocks.create_conv(x, weight, window)
    y, has_residual = empty(conv.get_output_shape(x.shape, weight, window)), residual is not None
    storage = empty((y.shape[3], *y.shape[:3]))  # of z, in which each block is contiguous
    norms: dict[int, BatchNorm] = {}

    def compute_block(block: slice) -> None:
        z = storage[block].reshape(*y.shape[:3], -1)
        convolution.convolve(block, z)
        norm = BatchNorm(_slice_channels(params, block), z, ((WHOLE_BATCH,),))
        norm.accumulate_stats(WHOLE_BATCH, z)
        norm.finalize_stats()
        out = norm.apply_scale(WHOLE_BATCH, z, get_scratch("sum", z.shape))
        ChannelVector(norm.shift, z.shape).add_to(out)
        if residual is not None:
            out += residual[..., block]
        y[..., block], norms[block.start] = leaky_relu(out, negative_slope), norm

    parallel_for(compute_block, convolution.out_blocks)

    @limit_blas_threads()
    def backward_fn(grad_y: Array) -> NormGradients:
        grad_x, grad_weight = empty(x.shape) if needs_input_grad else None, empty(weight.shape)
        grad_residual = empty(y.shape) if has_residual else None
        grad_norm = np.empty((2, y.shape[3]), np.float32)

        def backpropagate_norm(block: slice) -> Array:
            norm = norms[block.start]
            grad = get_scratch("sum", norm.shape)
            if negative_slope == 1:
                grad[...] = grad_y[..., block]
            else:
                leaky_relu_backward(grad_y[..., block], y[..., block], grad, negative_slope)
            if grad_residual is not None:
                grad_residual[..., block] = grad
            norm.accumulate_grads(WHOLE_BATCH, grad, x)
            norm.finalize_grads(norm.plan, needs_input_grad=True)
            norm.backpropagate(WHOLE_BATCH, grad, x, grad_x=grad)
            grad_norm[:, block] = norm.grad_norm_weight, norm.grad_bias
            return grad

        convolution.backpropagate(backpropagate_norm, grad_x, grad_weight)
        return NormGradients(grad_x, grad_norm[0], grad_norm[1], grad_residual, grad_weight)

    return y, backward_fn


def get_chunk_scratch(slot: str, x: Array, shape: Shape) -> Array:
    """Return the scratch buffer `slot`, for as many images of `shape` as the chunk `x` has."""
    return get_scratch(slot, (len(x), *shape[1:]))


def fuse_relu(layer: AnyNorm) -> Callable[[Chunk, Array, Array], Array]:
    """Return a function of (chunk, x, out) that writes relu(layer(x)) to `out`."""
    shift = ChannelVector(layer.shift, layer.shape)
    return lambda chunk, x, out: leaky_relu(shift.add_to(layer.apply_scale(chunk, x, out)))


class BlockEpilogue:
    """The end of a residual block: y = pool(relu(second(hidden) + shortcut(x))).

    `second` is the block's second convolution and norm. Empty `shortcuts` mean the identity.
    """

    def __init__(
        self, second: AnyNorm, shortcuts: Sequence[AnyNorm], pool: PoolKind, training: bool
    ) -> None:
        self.second, self.shortcuts, self.pool, shape = second, shortcuts, pool, second.shape
        self.y = empty(pooling.get_pooled_shape(shape) if pool else shape)
        pool_class = pooling.MaxPool2x2 if pool == "max" else pooling.AvgPool2x2
        self.pool_layer = pool_class(shape if training else None)
        self.relu_mask = empty(shape, bool) if pool == "average" and training else None
        # A maximum commutes with the shift and the ReLU, which then have a quarter of the work.
        shift = sum(layer.shift for layer in (second, *shortcuts))
        self.shift = ChannelVector(shift, self.y.shape if pool == "max" else shape)

    def forward(self, chunk: Chunk, x: Array, hidden: Array | None) -> None:
        """Write the chunk's part of `y`, given the block's input `x` for that chunk.

        `hidden` is the first layer's output for the chunk, which is the input of `second`. It may
        be None if `second` has already convolved it and stored the result, as in training.
        """
        y, shape = chunk.select(self.y), self.second.shape
        total = get_chunk_scratch("sum", x, shape) if self.pool else y
        self.second.apply_scale(chunk, hidden, total)
        for shortcut in self.shortcuts:
            x = shortcut.apply_scale(chunk, x, get_chunk_scratch("hidden", x, shape))
        total += x
        if self.pool == "max":
            total = self.pool_layer.forward(chunk, total, y)
        leaky_relu(self.shift.add_to(total))
        if self.relu_mask is not None:
            np.greater(total, 0, out=chunk.select(self.relu_mask))
        if self.pool == "average":
            self.pool_layer.forward(chunk, total, y)

    def backward(self, chunk: Chunk, grad_y: Array, out: Array) -> None:
        """Write the gradient of the two branches' sum to `out`, given the chunk's `grad_y`."""
        if self.pool == "average":
            self.pool_layer.backward(chunk, grad_y, out)
            out *= chunk.select(self.relu_mask)
            return
        masked = get_scratch("sum", grad_y.shape) if self.pool else out
        leaky_relu_backward(grad_y, chunk.select(self.y), masked)
        if self.pool:
            self.pool_layer.backward(chunk, masked, out)


def plan_block(shape: Shape, layers: Sequence[ConvNormParams]) -> tuple[Shape, ChunkPlan]:
    """Return the first layer's output shape for inputs of `shape`, and chunks of whole images."""
    first, second = layers[:2]
    hidden_shape = conv.get_output_shape(shape, first.weight, first.window)
    plan = conv.plan_conv_chunks(hidden_shape, second.weight, second.window, strips=False)
    return hidden_shape, plan


@limit_blas_threads()
def _run_residual_block(
    x: Array, layers: Sequence[ConvNormParams], pool: PoolKind, needs_input_grad: bool
) -> tuple[Array, BlockBackwardFn]:
    """Compute `Backend.residual_block` for contiguous float32 `x`, on chunks of whole images."""
    hidden_shape, plan = plan_block(x.shape, layers)
    input_layers = [create_conv_norm(p, x, plan, needs_input_grad) for p in layers[::2]]
    first, *shortcuts = input_layers
    for_each_chunk(plan, lambda c: [norm.accumulate_stats(c, c.select(x)) for norm in input_layers])
    for layer in input_layers:
        layer.finalize_stats()

    run_first, hidden = fuse_relu(first), empty(hidden_shape)
    second = StoredConvNorm(layers[1], hidden_shape, plan)
    for_each_chunk(
        plan, lambda c: second.accumulate_stats(c, run_first(c, c.select(x), c.select(hidden)))
    )
    second.finalize_stats()

    epilogue = BlockEpilogue(second, shortcuts, pool, training=True)
    for_each_chunk(plan, lambda chunk: epilogue.forward(chunk, chunk.select(x), None))

    @limit_blas_threads()
    def backward_fn(grad_y: Array) -> tuple[Array | None, list[ParameterGradients]]:
        grad_y, grad_sum = _contiguous(grad_y), empty(second.shape)
        grad_x = empty(x.shape) if needs_input_grad else None

        def backpropagate_epilogue(chunk: Chunk) -> None:
            epilogue.backward(chunk, chunk.select(grad_y), chunk.select(grad_sum))
            for layer in (second, *shortcuts):
                layer.accumulate_grads(chunk, chunk.select(grad_sum), chunk.select(x))

        def backpropagate_second(chunk: Chunk) -> None:
            """Overwrite the chunk of `hidden`, which is in cache, with its gradient."""
            h = chunk.select(hidden)
            grad_h = get_scratch("sum", h.shape)
            second.backpropagate(chunk, chunk.select(grad_sum), h, grad_h)
            first.accumulate_grads(chunk, leaky_relu_backward(grad_h, h, out=h), chunk.select(x))

        def backpropagate_input_layers(chunk: Chunk) -> None:
            inputs, out, grad_skip = chunk.select(x), chunk.select(grad_x), chunk.select(grad_sum)
            first.backpropagate(chunk, chunk.select(hidden), inputs, out)
            for shortcut in shortcuts:
                grad_skip = get_scratch("sum", inputs.shape) if needs_input_grad else None
                shortcut.backpropagate(chunk, chunk.select(grad_sum), inputs, grad_skip)
            if needs_input_grad:
                out += grad_skip

        for_each_chunk(plan, backpropagate_epilogue)
        second.finalize_grads(plan, needs_input_grad=True)
        for_each_chunk(plan, backpropagate_second)
        for layer in input_layers:
            layer.finalize_grads(plan, needs_input_grad)
        # A folded layer gets its weight's gradient from `accumulate_grads`, with no third pass.
        if needs_input_grad or any(isinstance(layer, StoredConvNorm) for layer in input_layers):
            for_each_chunk(plan, backpropagate_input_layers)
        return grad_x, [layer.get_gradients() for layer in (first, second, *shortcuts)]

    return epilogue.y, backward_fn
