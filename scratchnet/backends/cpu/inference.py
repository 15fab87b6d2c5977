"""Inference of convolutions with batch norm, and of residual blocks, in one pass."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from scratchnet.backends.cpu import conv
from scratchnet.backends.cpu.elementwise import ChannelVector
from scratchnet.backends.cpu.fused import (
    BlockEpilogue,
    Fused,
    can_fuse_block,
    can_fuse_layer,
    compute_output,
    fuse_relu,
    get_chunk_scratch,
    plan_block,
)
from scratchnet.backends.cpu.parallel import Chunk, for_each_chunk, limit_blas_threads
from scratchnet.backends.graph import Graph, GraphFn, PreparedWeights
from scratchnet.backends.types import Array, ConvNormParams, InferenceFn, PoolKind, Shape

_contiguous = np.ascontiguousarray


class Inference(Fused):
    """The CPU's overrides of the layers and blocks whose norms use their running statistics."""

    def conv_norm_inference(
        self, x: Array, layer: ConvNormParams, residual: Array | None, negative_slope: float
    ) -> Array:
        if not can_fuse_layer(x, layer, residual):
            return super().conv_norm_inference(x, layer, residual, negative_slope)
        return _prepare_conv_norm(layer, x.shape, negative_slope)(_contiguous(x), residual)

    def residual_block_inference(
        self, x: Array, layers: Sequence[ConvNormParams], pool: PoolKind
    ) -> Array:
        if not can_fuse_block(x, layers, pool):
            return super().residual_block_inference(x, layers, pool)
        return _prepare_residual_block(layers, x.shape, pool)(_contiguous(x))

    def compile_graph(self, graph: Graph, batch_size: int, weights: PreparedWeights) -> GraphFn:
        """Implement `GraphCompiler`."""
        from scratchnet.backends.cpu.plan import Plan  # which unfolded networks don't need

        return Plan(graph, batch_size, weights)


class InferenceConvNorm:
    """A convolution and its norm for inference, which save nothing for a backward pass.

    The running statistics scale the weights or the output, whichever has fewer values.
    """

    def __init__(self, layer: ConvNormParams, input_shape: Shape) -> None:
        weight, window, norm = layer
        scale = norm.weight / np.sqrt(norm.running_var + norm.eps)
        self.shift = norm.bias - norm.running_mean * scale
        self.shape = conv.get_output_shape(input_shape, weight, window)
        should_fold = weight.size <= math.prod(self.shape)
        weight = weight * scale if should_fold else weight
        self.conv_forward = conv.create_forward(input_shape, weight, window)
        self._scale = None if should_fold else ChannelVector(scale, self.shape)

    def apply_scale(self, chunk: Chunk, x: Array, out: Array) -> Array:
        """Write the scaled convolution of `x` to `out`, and return it. The caller adds `shift`."""
        self.conv_forward(chunk, x, out)
        return self._scale.multiply(out, out) if self._scale else out


@limit_blas_threads()
def _prepare_conv_norm(params: ConvNormParams, shape: Shape, negative_slope: float) -> InferenceFn:
    """Transform the weights, and return the layer's inference on inputs of `shape`."""
    layer = InferenceConvNorm(params, shape)
    plan = conv.plan_conv_chunks(shape, params.weight, params.window)
    return lambda x, residual: compute_output(layer, plan, x, residual, negative_slope)


@limit_blas_threads()
def _prepare_residual_block(
    layers: Sequence[ConvNormParams], shape: Shape, pool: PoolKind
) -> Callable[[Array], Array]:
    """Transform the weights, and return the block's inference on inputs of `shape`."""
    hidden_shape, plan = plan_block(shape, layers)
    pairs = zip(layers, (shape, hidden_shape, shape), strict=False)
    first, second, *shortcuts = (InferenceConvNorm(*pair) for pair in pairs)
    run_first = fuse_relu(first)

    def run_block(x: Array) -> Array:
        epilogue = BlockEpilogue(second, shortcuts, pool, training=False)

        def compute_chunk(chunk: Chunk) -> None:
            inputs = chunk.select(x)
            hidden = run_first(chunk, inputs, get_chunk_scratch("hidden", inputs, hidden_shape))
            epilogue.forward(chunk, inputs, hidden)

        for_each_chunk(plan, compute_chunk)
        return epilogue.y

    return run_block
