"""ONNX conversion rules for convolution, batch norm, pooling and patches.

Convolutions and pools run in NCHW, and each batch norm is folded into the convolution before it.
`tensor_rules` describes the signature of a rule.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from scratchnet.backends import Backend, Window
from scratchnet.backends.types import POOL_2X2, BatchNormParams, ConvNormParams
from scratchnet.export.graph import (
    CHANNELS_FIRST,
    Graph,
    Input,
    Operand,
    Rules,
    UnsupportedError,
    Value,
)
from scratchnet.export.tensor_rules import add_leaky_relu, to_float_input
from scratchnet.ops import conv, normalization, patches, pooling

WEIGHT_ORDER = 3, 2, 0, 1  # ONNX's convolution weights are [K, C, height, width]


def convert_conv2d(graph: Graph, op: conv.Conv2d, y: Value, x: Operand, *params: Any) -> Value:
    """Emit Conv. `params` are the weight and the bias or None, and may depend on the input."""
    weight, bias = params
    inputs = [graph.to_input(weight, WEIGHT_ORDER)]
    inputs += [] if bias is None else [graph.to_input(bias)]
    name = _add_conv(graph, graph.to_input(x, CHANNELS_FIRST), op.window, *inputs)
    return y.bind_name(name, CHANNELS_FIRST)


def convert_conv_transpose2d(
    graph: Graph, op: conv.ConvTranspose2d, y: Value, x: Operand, *params: Any
) -> Value:
    """Emit ConvTranspose. `params` are the weight and the bias or None."""
    weight, bias = params
    inputs = [graph.to_input(weight, WEIGHT_ORDER)]
    inputs += [] if bias is None else [graph.to_input(bias)]
    images = graph.to_input(x, CHANNELS_FIRST)
    name = _add_conv_transpose(graph, images, op.window, op.output_padding, *inputs)
    return y.bind_name(name, CHANNELS_FIRST)


def convert_unfold(graph: Graph, op: patches.Unfold, y: Value, x: Value) -> Value:
    """Emit a grouped Conv whose kernels each select one tap."""
    channels, area = x.sizes[3][0], y.sizes[2][0] // x.sizes[3][0]
    window, weight = replace(op.window, groups=channels), _create_selectors(op.window, channels)
    name = _add_conv(graph, graph.to_input(x, CHANNELS_FIRST), window, weight)
    return y.bind_name(graph.add_node("Reshape", name, [0, channels * area, -1]), (0, 2, 1))


def convert_fold(graph: Graph, op: patches.Fold, y: Value, x: Value) -> Value:
    """Emit the ConvTranspose of `convert_unfold`'s Conv, since Col2Im needs opset 18."""
    window, channels, grid = op.window, y.sizes[3][0], op.window.get_output_size(*op.size)
    axes = grid, window.kernel_size, window.stride, window.padding, window.dilation
    extra = tuple(map(operator.sub, op.size, map(conv.get_transposed_length, *axes)))
    images = graph.add_node("Reshape", graph.to_input(x, (0, 2, 1)), [0, 0, *grid])
    weight = _create_selectors(window, channels)
    name = _add_conv_transpose(graph, images, replace(window, groups=channels), extra, weight)
    return y.bind_name(name, CHANNELS_FIRST)


def _create_selectors(window: Window, channels: int) -> np.ndarray:
    """Return one-hot kernels [channels · taps, 1, height, width], one for each channel and tap."""
    kernels = np.eye(math.prod(window.kernel_size)).reshape(-1, 1, *window.kernel_size)
    return np.tile(kernels, (channels, 1, 1, 1))


def convert_batch_norm(
    graph: Graph, op: normalization.BatchNorm, y: Value, x: Operand, *params: Operand
) -> Value:
    """Emit an eval-mode batch norm as x · scale + shift."""
    _check_constant(*params)
    assert isinstance(x, Value), "a traced step has an input that is not constant"
    scale, shift = (graph.to_input(a, x.order) for a in _compute_affine(op.backend, op.norm))
    scaled = graph.add_node("Mul", to_float_input(graph, y, x, x.order), scale)
    return y.bind_name(graph.add_node("Add", scaled, shift), x.order)


def convert_conv_norm(graph: Graph, op: conv.ConvNorm, y: Value, x: Operand, *others: Any) -> Value:
    """Emit Conv with the norm folded in, then the residual's Add and the activation."""
    *params, residual = others
    _check_constant(*params)
    layer = ConvNormParams(op.weight, op.window, op.norm)
    name = _add_folded_conv(graph, graph.to_input(x, CHANNELS_FIRST), op.backend, layer)
    if residual is not None:
        name = graph.add_node("Add", name, graph.to_input(residual, CHANNELS_FIRST))
    return y.bind_name(add_leaky_relu(graph, name, op.negative_slope), CHANNELS_FIRST)


def convert_residual_block(
    graph: Graph, op: conv.ResidualBlock, y: Value, x: Operand, *params: Operand
) -> Value:
    """Emit the block's folded convolutions, its sum, its ReLUs and its optional pool."""
    _check_constant(*params)
    add, (first, second, *shortcut) = graph.add_node, op.layers
    images = graph.to_input(x, CHANNELS_FIRST)
    hidden = add("Relu", _add_folded_conv(graph, images, op.backend, first))
    residual = _add_folded_conv(graph, images, op.backend, *shortcut) if shortcut else images
    name = add("Relu", add("Add", _add_folded_conv(graph, hidden, op.backend, second), residual))
    if op.pool:
        name = _add_pool(graph, name, pooling.Pool2d(POOL_2X2, is_max=op.pool == "max"))
    return y.bind_name(name, CHANNELS_FIRST)


def convert_pool2d(graph: Graph, op: pooling.Pool2d, y: Value, x: Value) -> Value:
    """Emit MaxPool or AveragePool."""
    name = _add_pool(graph, graph.to_input(x, CHANNELS_FIRST), op)
    return y.bind_name(name, CHANNELS_FIRST)


def _add_pool(graph: Graph, x: Input, op: pooling.Pool2d) -> str:
    """Add the pool `op` of the NCHW tensor `x`, and return the output's name.

    Runtimes disagree on `ceil_mode` and `count_include_pad`. So padding that counts is a Pad, and
    the rest, with the overhang, is the pool's own.
    """
    window, (top, left) = op.window, op.window.padding
    pads = np.array([top, left, top + op.overhang[0], left + op.overhang[1]])
    explicit = np.array([top, left] * 2) * (op.count_include_pad and not op.is_max)
    attributes = _get_window_attributes(window)
    if window.dilation != (1, 1):
        attributes["dilations"] = window.dilation
    if op.divisor or (pads - explicit >= window.kernel_size * 2).any():  # beyond the pool's limit
        explicit = pads
    if explicit.any():
        widths = [0, 0, *explicit[:2], 0, 0, *explicit[2:]]
        x = graph.add_node("Pad", x, widths, *([-math.inf] if op.is_max else []))
    attributes["pads"] = tuple((pads - explicit).tolist())
    name = graph.add_node("MaxPool" if op.is_max else "AveragePool", x, **attributes)
    if op.divisor:
        return graph.add_node("Mul", name, math.prod(window.kernel_size) / op.divisor)
    return name


def _add_conv(graph: Graph, x: Input, window: Window, *params: Input) -> str:
    """Add a Conv of `x` with `params`, a weight and an optional bias. Return the output's name."""
    attributes = {"dilations": window.dilation, "group": window.groups}
    return graph.add_node("Conv", x, *params, **_get_window_attributes(window), **attributes)


def _add_conv_transpose(
    graph: Graph, x: Input, window: Window, output_padding: Sequence[int], *params: Input
) -> str:
    """Add a ConvTranspose, as `_add_conv` adds a Conv."""
    return graph.add_node(
        "ConvTranspose", x, *params, **_get_window_attributes(window), dilations=window.dilation,
        group=window.groups, output_padding=output_padding,
    )  # fmt: skip


def _get_window_attributes(window: Window) -> dict[str, tuple[int, ...]]:
    """Return the ONNX attributes that convolutions and pools share."""
    pads = window.padding * 2
    return {"kernel_shape": window.kernel_size, "strides": window.stride, "pads": pads}


def _add_folded_conv(graph: Graph, x: Input, backend: Backend, layer: ConvNormParams) -> str:
    """Add one Conv for the convolution and batch norm of `layer`. Return the output's name."""
    scale, shift = _compute_affine(backend, layer.norm)
    weight = graph.to_input(backend.to_host(layer.weight) * scale, WEIGHT_ORDER)
    return _add_conv(graph, x, layer.window, weight, shift)


def _compute_affine(backend: Backend, norm: BatchNormParams) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and shift [C] for which the eval-mode `norm` is x · scale + shift."""
    if norm.training:
        raise UnsupportedError("it uses the batch's statistics; let `eval` reach its norm")
    weight, bias, mean, variance = (backend.to_host(x).astype(np.float64) for x in norm[:4])
    scale = weight / np.sqrt(variance + norm.eps)
    return scale, bias - mean * scale


def _check_constant(*params: Operand) -> None:
    """Raise UnsupportedError if any of `params` depends on the input, and so can't be folded."""
    if any(isinstance(x, Value) for x in params):
        raise UnsupportedError("its weights depend on the input; scale the result of nn.conv2d")


RULES: Rules = {
    conv.Conv2d: convert_conv2d,
    conv.ConvNorm: convert_conv_norm,
    conv.ConvTranspose2d: convert_conv_transpose2d,
    conv.ResidualBlock: convert_residual_block,
    normalization.BatchNorm: convert_batch_norm,
    patches.Fold: convert_fold,
    patches.Unfold: convert_unfold,
    pooling.Pool2d: convert_pool2d,
}
