"""ONNX conversion rules for layer and group norm, softmax, GELU, hard activations and attention.

Those that opset 13 lacks are expanded, in the forms that runtimes fuse again.
`tensor_rules` describes the signature of a rule.
"""

import math

import numpy as np

from scratchnet.backends.portable.transformer import (
    GELU_APPROXIMATIONS,
    GELU_TANH_COEFFICIENTS,
    GeluApproximation,
)
from scratchnet.export.graph import Graph, Input, Operand, Rules, UnsupportedError, Value
from scratchnet.export.tensor_rules import to_float_input
from scratchnet.ops import activation, normalization, transformer


def convert_layer_norm(
    graph: Graph, op: normalization.LayerNorm, y: Value, x: Operand, *params: Operand | None
) -> Value:
    """Emit (x − mean) / √(variance + eps), then the weight and the bias among `params`."""
    values = to_float_input(graph, y, x)
    centered = graph.add_node("Sub", values, graph.add_node("ReduceMean", values, axes=(-1,)))
    variance = graph.add_node("ReduceMean", graph.add_node("Pow", centered, 2.0), axes=(-1,))
    std = graph.add_node("Sqrt", graph.add_node("Add", variance, float(op.eps)))
    name = graph.add_node("Div", centered, std)
    return _add_affine(graph, y.bind_name(name), *params)


def convert_group_norm(
    graph: Graph, op: normalization.GroupNorm, y: Value, x: Operand, *params: Operand | None
) -> Value:
    """Emit InstanceNormalization with a channel for each group, then the weight and the bias."""
    order = 0, y.ndim - 1, *range(1, y.ndim - 1)
    values = to_float_input(graph, y, x, order)
    groups = graph.add_node("Reshape", values, [0, op.group_count, -1])
    identity = np.ones(op.group_count), np.zeros(op.group_count)
    name = graph.add_node("InstanceNormalization", groups, *identity, epsilon=float(op.eps))
    name = graph.add_node("Reshape", name, graph.add_node("Shape", values))
    return _add_affine(graph, y.bind_name(name, order), *params)


def _add_affine(graph: Graph, x: Value, *params: Operand | None) -> Value:
    """Return x · weight + bias, where `params` are the weight and the bias, or None."""
    name, order = x.name, x.order if x.order[-1] != x.ndim - 1 else None
    for op_type, parameter in zip(("Mul", "Add"), params, strict=True):
        if parameter is not None:
            name = graph.add_node(op_type, name, to_float_input(graph, x, parameter, order))
    return x.bind_name(name, x.order)


def convert_softmax(graph: Graph, op: activation.Softmax, y: Value, x: Value) -> Value:
    """Emit Softmax."""
    values, axis = to_float_input(graph, y, x, x.order), x.order.index(op.axis % x.ndim)
    return y.bind_name(graph.add_node("Softmax", values, axis=axis), x.order)


def convert_hardtanh(graph: Graph, op: activation.Hardtanh, y: Value, x: Value) -> Value:
    """Emit Clip."""
    values = to_float_input(graph, y, x, x.order)
    return y.bind_name(graph.add_node("Clip", values, op.low, op.high), x.order)


def convert_hardsigmoid(graph: Graph, op: activation.Hardsigmoid, y: Value, x: Value) -> Value:
    """Emit HardSigmoid."""
    values = to_float_input(graph, y, x, x.order)
    return y.bind_name(graph.add_node("HardSigmoid", values, alpha=1 / 6, beta=0.5), x.order)


def convert_gelu(graph: Graph, op: activation.GELU, y: Value, x: Value) -> Value:
    """Emit GELU from Erf or Tanh."""
    values = to_float_input(graph, y, x, x.order)
    return y.bind_name(_add_gelu(graph, values, op.approximate), x.order)


def _add_gelu(graph: Graph, x: Input, approximate: GeluApproximation) -> str:
    """Add x · (1 + erf(x / √2)) / 2 or its approximation, and return the output's name."""
    if approximate == "none":
        erf = graph.add_node("Erf", graph.add_node("Div", x, math.sqrt(2)))
    else:
        linear, cubic = GELU_TANH_COEFFICIENTS
        cube = graph.add_node("Mul", graph.add_node("Pow", x, 3.0), cubic / linear)
        erf = graph.add_node("Tanh", graph.add_node("Mul", graph.add_node("Add", x, cube), linear))
    return graph.add_node("Mul", graph.add_node("Mul", x, graph.add_node("Add", erf, 1.0)), 0.5)


def convert_fused_linear(
    graph: Graph, op: transformer.FusedLinear, y: Value, *inputs: Operand | None
) -> Value:
    """Emit MatMul, then the bias, the activation and the residual that `op` has."""
    x, weight, bias, residual = (None if x is None else to_float_input(graph, y, x) for x in inputs)
    assert x is not None
    assert weight is not None
    name = graph.add_node("MatMul", x, weight)
    name = name if bias is None else graph.add_node("Add", name, bias)
    if op.activation == "relu":
        name = graph.add_node("Relu", name)
    elif op.activation:
        name = _add_gelu(graph, name, GELU_APPROXIMATIONS[op.activation])
    return y.bind_name(name if residual is None else graph.add_node("Add", name, residual))


def convert_attention(
    graph: Graph,
    op: transformer.Attention,
    y: Value,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
) -> Value:
    """Emit two MatMuls around a masked Softmax."""
    if op.dropout:
        raise UnsupportedError("its dropout is random; pass dropout_p=0 unless `self.training`")
    transposed = to_float_input(graph, y, key, (0, 1, 3, 2))
    scores = graph.add_node("MatMul", to_float_input(graph, y, query), transposed)
    weights = _add_masked_softmax(
        graph, graph.add_node("Mul", scores, op.scale), mask, op.is_causal
    )
    return y.bind_name(graph.add_node("MatMul", weights, to_float_input(graph, y, value)))


def convert_masked_softmax(
    graph: Graph, op: transformer.MaskedSoftmax, y: Value, scores: Operand, mask: Operand | None
) -> Value:
    """Emit a masked Softmax."""
    values = to_float_input(graph, y, scores)
    return y.bind_name(_add_masked_softmax(graph, values, mask, op.is_causal))


def _add_masked_softmax(graph: Graph, scores: Input, mask: Operand | None, is_causal: bool) -> str:
    """Add `Backend.masked_softmax` of `scores` [..., L, S], and return the output's name."""
    if is_causal:
        queries, keys = (_add_positions(graph, scores, axis) for axis in (-2, -1))
        is_visible = graph.add_node("LessOrEqual", keys, graph.add_node("Unsqueeze", queries, [1]))
        scores = graph.add_node("Where", is_visible, scores, -math.inf)
    if mask is None:
        return graph.add_node("Softmax", scores, axis=-1)
    if mask.dtype.kind == "b":
        scores = graph.add_node("Where", graph.to_input(mask), scores, -math.inf)
    else:
        scores = graph.add_node("Add", scores, graph.to_input(mask))
    is_empty = graph.add_node("Equal", graph.add_node("ReduceMax", scores, axes=(-1,)), -math.inf)
    return graph.add_node("Where", is_empty, 0.0, graph.add_node("Softmax", scores, axis=-1))


def _add_positions(graph: Graph, x: Input, axis: int) -> str:
    """Add the indices along `axis` of `x`, whose size may be dynamic, and return their name."""
    size = graph.add_node("Gather", graph.add_node("Shape", x), np.array(axis, np.int64))
    return graph.add_node("Range", np.array(0, np.int64), size, np.array(1, np.int64))


RULES: Rules = {
    activation.GELU: convert_gelu,
    activation.Hardsigmoid: convert_hardsigmoid,
    activation.Hardtanh: convert_hardtanh,
    activation.Softmax: convert_softmax,
    normalization.GroupNorm: convert_group_norm,
    normalization.LayerNorm: convert_layer_norm,
    transformer.Attention: convert_attention,
    transformer.FusedLinear: convert_fused_linear,
    transformer.MaskedSoftmax: convert_masked_softmax,
}
