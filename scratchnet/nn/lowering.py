"""Lowering: the nodes of an inference graph that compute a layer or a traced `Function`."""

import copy
import math
from collections.abc import Callable, Sequence

import numpy as np

from scratchnet.autograd import Function
from scratchnet.backends import graph
from scratchnet.backends.graph import Node
from scratchnet.backends.types import (
    POINTWISE,
    POOL_2X2,
    Array,
    BatchNormParams,
    ConvNormParams,
    PoolKind,
    Shape,
    Window,
    are_float32,
)
from scratchnet.ops import (
    activation,
    conv,
    elementwise,
    linear,
    movement,
    normalization,
    pooling,
    reductions,
)

type Lowering = Callable[..., Node]  # from the nodes of the inputs that aren't constants

MAX_HEAD_WEIGHTS = 1 << 20  # a larger linear layer is not worth a second copy
ELEMENTWISE_FUNCTIONS = (
    activation.GELU, activation.Hardsigmoid, activation.Hardtanh, activation.Mish,
    activation.Sigmoid, activation.SiLU, activation.Tanh,
)  # fmt: skip


def lower_function(
    function: Function, template: Function, shapes: Sequence[Shape], constants: Sequence[Array]
) -> tuple[Lowering | None, bool]:
    """Return the lowering of `function` if it has one, and whether it is a convolution.

    It has run on feature maps of `shapes`, and then `constants`. `template` is its prior state.
    """
    if not are_float32(*constants):
        return None, False
    match function, len(shapes), constants:
        case conv.Conv2d(window=window), 1, [weight, bias] if can_lower_conv(weight, window):
            return lambda x: _add_bias(_convolve(x, weight, window), bias), True
        case normalization.BatchNorm(norm=norm), 1, _ if not norm.training:
            return lambda x: _normalize(x, norm), False
        case normalization.Normalize(), 1, [mean, std] if mean.shape == std.shape == shapes[0][3:]:
            return lambda x: x.apply(graph.Bias(-mean)).apply(graph.Scale(1 / std)), False
        case reductions.Mean(axes=(1, 2)), 1, []:
            return _average, False
        case activation.LeakyReLU(negative_slope=slope), 1, []:
            return lambda x: activate(x, slope), False
        case elementwise.Add(), 2, [] if shapes[0] == shapes[1]:
            return lambda x, other: x.apply(graph.Add(), other), False
        case pooling.Pool2d(interior=None, scale=None, window=window, is_max=is_max), 1, []:
            return lambda x: _pool(x, window, is_max), False
        case movement.Concatenate(axis=3 | -1), _, []:
            return _concatenate, False
        case movement.Upsample(scale_factor=factor), 1, []:
            return lambda x: _upsample(x, factor), False
    if type(function) in ELEMENTWISE_FUNCTIONS:
        return lambda x: x.apply(graph.Map(lambda a: copy.copy(template).forward(a))), False
    return None, False


def lower_head(function: Function, constants: Sequence[Array]) -> Lowering | None:
    """Return the lowering, if any, of a `function` from a node to rows [N, features].

    Flattening leaves the node as it is, so a linear layer is a convolution over the whole map.
    """
    match function, constants:
        case movement.Reshape(), []:
            return lambda x: x
        case linear.Linear(), [weight, bias] if (
            are_float32(weight, bias) and weight.size <= MAX_HEAD_WEIGHTS
        ):
            return lambda x: _add_bias(
                _convolve(
                    x, weight.reshape(*x.shape, weight.shape[1]), Window((x.shape[0], x.shape[1]))
                ),
                bias,
            )
    return None


def can_lower_conv(weight: Array, window: Window) -> bool:
    """Return whether a convolution is in float32, and dense or depthwise."""
    return are_float32(weight) and (window.groups == 1 or weight.shape[2:] == (1, window.groups))


def lower_conv_norm(x: Node, layer: ConvNormParams, residual: Node | None = None) -> Node:
    """Return batch_norm(conv2d(`x`)) + `residual`."""
    y = _normalize(_convolve(x, layer.weight, layer.window), layer.norm)
    return y.apply(graph.Add(), residual) if residual else y


def lower_residual_block(x: Node, layers: Sequence[ConvNormParams], pool: PoolKind) -> Node:
    """Return `Backend.residual_block` of `x`."""
    hidden = activate(lower_conv_norm(x, layers[0]), 0)
    skip = lower_conv_norm(x, layers[2]) if len(layers) == 3 else x
    y = activate(lower_conv_norm(hidden, layers[1], skip), 0)
    return _pool(y, POOL_2X2, pool == "max") if pool else y


def lower_squeeze_excite(
    layers: Sequence[tuple[Array, Array]],
    x: Node,
    residual: Node,
) -> Node:
    """Return relu(`x` · attention + `residual`), given the (weight, bias) of the MLP `layers`."""
    gate = _average(x)
    for (weight, bias), last in zip(layers, (graph.LeakyReLU(0), graph.Map(_sigmoid)), strict=True):
        gate = _add_bias(_convolve(gate, weight[None, None], POINTWISE), bias).apply(last)
    return activate(x.apply(graph.Gate(), gate).apply(graph.Add(), residual), 0)


def activate(x: Node, negative_slope: float) -> Node:
    """Return leaky ReLU of `x`."""
    return x if negative_slope == 1 else x.apply(graph.LeakyReLU(negative_slope))


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))  # where it overflows, the result is correctly 0


def _convolve(x: Node, weight: Array, window: Window) -> Node:
    operation = graph.Conv(weight, window, np.ones(weight.shape[3], np.float32))
    return Node(operation, [x], (*window.get_output_size(*x.shape[:2]), weight.shape[3]))


def _add_bias(x: Node, bias: Array | None) -> Node:
    return x if bias is None else x.apply(graph.Bias(bias))


def _normalize(x: Node, norm: BatchNormParams) -> Node:
    scale = norm.weight / np.sqrt(norm.running_var + norm.eps)
    return x.apply(graph.Scale(scale)).apply(graph.Bias(norm.bias - norm.running_mean * scale))


def _divide(x: Node, divisor: int) -> Node:
    return x.apply(graph.Scale(np.full(x.shape[2], 1 / divisor, np.float32)))


def _average(x: Node) -> Node:
    return _divide(Node(graph.GlobalSum(), [x], (1, 1, x.shape[2])), math.prod(x.shape[:2]))


def _pool(x: Node, window: Window, is_max: bool) -> Node:
    y = Node(graph.Pool(window, is_max), [x], (*window.get_output_size(*x.shape[:2]), x.shape[2]))
    return y if is_max else _divide(y, math.prod(window.kernel_size))


def _concatenate(*parts: Node) -> Node:
    shape = *parts[0].shape[:2], sum(part.shape[2] for part in parts)
    return Node(graph.Concat(), list(parts), shape)


def _upsample(x: Node, factor: int) -> Node:
    height, width, channels = x.shape
    return Node(graph.Upsample(factor), [x], (height * factor, width * factor, channels))
