"""ONNX conversion rules for elementwise operations, activations, reductions and sorting.

A rule `convert_x(graph, op, y, *inputs)` adds the nodes for the traced operation `op`, and returns
its output `y`, which arrives with its sizes, its dtype and our axis order, bound to the ONNX tensor
that holds it. Unless it says otherwise, it keeps the layout of its inputs.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from scratchnet.autograd import Function
from scratchnet.export.graph import (
    CHANNELS_FIRST,
    Graph,
    Input,
    Operand,
    Order,
    Rules,
    UnsupportedError,
    Value,
)
from scratchnet.ops import activation, elementwise, movement, normalization, reductions

COMPARISONS = {
    operator.eq: "Equal",
    operator.ne: "Equal",
    operator.lt: "Less",
    operator.le: "LessOrEqual",
    operator.gt: "Greater",
    operator.ge: "GreaterOrEqual",
}
LOGICAL_OPERATORS: dict[Callable[..., Any], str] = {
    operator.and_: "And",
    operator.or_: "Or",
    operator.xor: "Xor",
    operator.invert: "Not",
}
GLOBAL_POOLS = {"ReduceMean": "GlobalAveragePool", "ReduceMax": "GlobalMaxPool"}
MAX_INDEX = 2**31 - 1  # past the end of any axis


def choose_order(y: Value, inputs: Sequence[Operand]) -> Order:
    """Return the layout in which to compute `y`: that of the first input that isn't in ours."""
    orders = (x.order for x in inputs if isinstance(x, Value) and x.ndim == y.ndim)
    return next((order for order in orders if order != y.order), y.order)


def to_float_input(graph: Graph, y: Value, x: Operand, order: Order | None = None) -> Input:
    """Return `x` in `order`, cast to the dtype of the result `y`, which must be a float."""
    if y.dtype.kind != "f":
        raise UnsupportedError(f"runtimes lack most operators on {y.dtype}; use astype(np.float32)")
    return graph.to_input(x, order, y.dtype)


def add_leaky_relu(graph: Graph, x: str, negative_slope: float) -> str:
    """Add a Relu or LeakyRelu of `x`, or nothing at slope 1, and return the output's name."""
    if negative_slope == 1:
        return x
    if negative_slope == 0:
        return graph.add_node("Relu", x)
    return graph.add_node("LeakyRelu", x, alpha=float(negative_slope))


def add_reduction(
    graph: Graph, op_type: str, x: Input, order: Order, axes: Sequence[int], is_float: bool = True
) -> str:
    """Reduce our `axes` of `x`, whose layout is `order`, to size 1. Return the output's name."""
    onnx_axes = sorted(map(order.index, axes))
    if not onnx_axes:  # which to ONNX would mean all of them
        return graph.add_node("Identity", x)
    if is_float and op_type in GLOBAL_POOLS and len(order) == 4 and onnx_axes == [2, 3]:
        return graph.add_node(GLOBAL_POOLS[op_type], x)  # runtimes optimize these
    if op_type == "ReduceSum":
        return graph.add_node(op_type, x, onnx_axes, keepdims=1)
    return graph.add_node(op_type, x, axes=tuple(onnx_axes), keepdims=1)


def add_slice(graph: Graph, x: str, axis: int, part: slice) -> str:
    """Add a Slice of `x` by `part` along the ONNX `axis`, and return the output's name."""
    step = part.step or 1
    first, last = (0, MAX_INDEX) if step > 0 else (-1, -MAX_INDEX)
    start = first if part.start is None else part.start
    stop = last if part.stop is None else part.stop
    return graph.add_node("Slice", x, [start], [stop], [axis], [step])


def convert_elementwise(op_type: str, graph: Graph, op: Function, y: Value, *xs: Operand) -> Value:
    """Emit one broadcasting ONNX node of `op_type` on the inputs `xs`."""
    order = choose_order(y, xs)
    inputs = (to_float_input(graph, y, x, order) for x in xs)
    return y.bind_name(graph.add_node(op_type, *inputs), order)


def bind_arithmetic(
    graph: Graph, y: Value, xs: Sequence[Operand], add_nodes: Callable[..., str]
) -> Value:
    """Return `y` bound to `add_nodes(*xs)`, computed in a dtype that runtimes support."""
    order, dtype = choose_order(y, xs), get_arithmetic_dtype(y.dtype)
    name = add_nodes(*(graph.to_input(x, order, dtype) for x in xs))
    return y.bind_name(
        name if dtype == y.dtype else graph.add_node("Cast", name, to=y.dtype), order
    )


def get_arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    """Return `dtype` if it is float32 or int32, and otherwise int64."""
    return dtype if dtype in (np.float32, np.int32) else np.dtype(np.int64)


def convert_arithmetic(op_type: str, graph: Graph, op: Function, y: Value, *xs: Operand) -> Value:
    """Emit one broadcasting ONNX node of `op_type`, which also takes integers."""
    return bind_arithmetic(graph, y, xs, partial(graph.add_node, op_type))


def convert_division_part(graph: Graph, op: Function, y: Value, *xs: Operand) -> Value:
    """Emit the floored quotient or the remainder. ONNX's integer Div truncates."""
    add, is_remainder = graph.add_node, isinstance(op, elementwise.Remainder)

    def add_nodes(a: Input, b: Input) -> str:
        if y.dtype.kind == "f":
            quotient = add("Floor", add("Div", a, b))
            return add("Sub", a, add("Mul", quotient, b)) if is_remainder else quotient
        remainder = add("Mod", a, b)
        return remainder if is_remainder else add("Div", add("Sub", a, remainder), b)

    return bind_arithmetic(graph, y, xs, add_nodes)


def convert_atan2(graph: Graph, op: Function, y: Value, *xs: Operand) -> Value:
    """Emit Atan of the ratio, plus ±π in the left half-plane."""
    add = graph.add_node

    def add_is_negative(x: Input) -> str:
        return add("Less", add("Add", x, add("Reciprocal", x)), 0.0)  # true of −0 too

    def add_nodes(a: Input, b: Input) -> str:
        angle = add("Atan", add("Where", add("Equal", a, 0.0), 0.0, add("Div", a, b)))
        half_turn = add("Where", add_is_negative(a), -math.pi, math.pi)
        return add("Where", add_is_negative(b), add("Add", angle, half_turn), angle)

    return bind_arithmetic(graph, y, xs, add_nodes)


def convert_ufunc(graph: Graph, op: elementwise.Ufunc, y: Value, x: Value) -> Value:
    """Emit the ONNX node of the same function, or its definition."""
    add = graph.add_node
    definitions: dict[str, Callable[[Input], str]] = {
        "expm1": lambda x: add("Sub", add("Exp", x), 1.0),
        "log1p": lambda x: add("Log", add("Add", x, 1.0)),
        "log2": lambda x: add("Div", add("Log", x), math.log(2)),
        "log10": lambda x: add("Div", add("Log", x), math.log(10)),
        "trunc": lambda x: add("Mul", add("Sign", x), add("Floor", add("Abs", x))),
        "rint": partial(add, "Round"),
    }
    op_type = op.name.replace("arc", "a").capitalize()
    return bind_arithmetic(graph, y, [x], definitions.get(op.name, partial(add, op_type)))


def convert_clamp(graph: Graph, op: Function, y: Value, x: Operand, *bounds: Any) -> Value:
    """Emit Clip for constant scalar bounds on floats, and otherwise Max and Min."""
    present = {key: b for key, b in zip(("Max", "Min"), bounds, strict=True) if b is not None}

    def add_nodes(x: Input, *inputs: Input) -> str:
        if len(inputs) == 2 and y.dtype.kind == "f":
            low, high = inputs
            if all(isinstance(b, np.ndarray) and not b.ndim for b in inputs) and np.less(low, high):
                return graph.add_node("Clip", x, low, high)
        for op_type, bound in zip(present, inputs, strict=True):
            x = graph.add_node(op_type, x, bound)
        return str(x)

    return bind_arithmetic(graph, y, [x, *present.values()], add_nodes)


def convert_where(graph: Graph, op: Function, y: Value, condition: Operand, *xs: Operand) -> Value:
    """Emit Where."""
    mask = graph.to_input(condition, choose_order(y, xs))
    return bind_arithmetic(graph, y, xs, partial(graph.add_node, "Where", mask))


def convert_bitwise(graph: Graph, op: elementwise.Bitwise, y: Value, *xs: Operand) -> Value:
    """Emit And, Or, Xor or Not."""
    if y.dtype != bool:
        raise UnsupportedError(f"bitwise operators on {y.dtype} need opset 18; use // and %")
    order = choose_order(y, xs)
    inputs = (graph.to_input(x, order) for x in xs)
    return y.bind_name(graph.add_node(LOGICAL_OPERATORS[op.operation], *inputs), order)


def convert_normalize(graph: Graph, op: Function, y: Value, *inputs: Operand) -> Value:
    """Emit (x − mean) / std."""
    order = choose_order(y, inputs)
    x, mean, std = (to_float_input(graph, y, operand, order) for operand in inputs)
    return y.bind_name(graph.add_node("Div", graph.add_node("Sub", x, mean), std), order)


def convert_power(graph: Graph, op: elementwise.Power, y: Value, x: Value) -> Value:
    """Emit Pow, with a constant exponent."""
    return convert_arithmetic("Pow", graph, op, y, x, np.array(op.exponent))


def convert_compare(graph: Graph, op: elementwise.Compare, y: Value, *inputs: Operand) -> Value:
    """Emit a comparison of two inputs, promoted to at least int32. `!=` is Not(Equal)."""
    if op.relation not in COMPARISONS:
        raise UnsupportedError("its relation is not an operator; use ==, !=, <, <=, > or >=")
    order, dtype = choose_order(y, inputs), np.result_type(*(x.dtype for x in inputs), np.int32)
    a, b = (graph.to_input(x, order, dtype) for x in inputs)
    name = graph.add_node(COMPARISONS[op.relation], a, b)
    return y.bind_name(graph.add_node("Not", name) if op.relation is operator.ne else name, order)


def convert_leaky_relu(graph: Graph, op: activation.LeakyReLU, y: Value, x: Value) -> Value:
    """Emit Relu or LeakyRelu."""
    name = str(to_float_input(graph, y, x, x.order))
    return y.bind_name(add_leaky_relu(graph, name, op.negative_slope), x.order)


def convert_silu(graph: Graph, op: activation.SiLU, y: Value, x: Value) -> Value:
    """Emit x · Sigmoid(x)."""
    values = to_float_input(graph, y, x, x.order)
    return y.bind_name(graph.add_node("Mul", values, graph.add_node("Sigmoid", values)), x.order)


def convert_mish(graph: Graph, op: activation.Mish, y: Value, x: Value) -> Value:
    """Emit x · Tanh(Softplus(x)), since ONNX's Mish needs opset 18."""
    values = to_float_input(graph, y, x, x.order)
    gate = graph.add_node("Tanh", graph.add_node("Softplus", values))
    return y.bind_name(graph.add_node("Mul", values, gate), x.order)


def convert_log_sigmoid(graph: Graph, op: activation.LogSigmoid, y: Value, x: Value) -> Value:
    """Emit −Softplus(−x)."""
    negated = graph.add_node("Neg", to_float_input(graph, y, x, x.order))
    return y.bind_name(graph.add_node("Neg", graph.add_node("Softplus", negated)), x.order)


def convert_log_softmax(graph: Graph, op: activation.LogSoftmax, y: Value, x: Value) -> Value:
    """Emit LogSoftmax."""
    values, axis = to_float_input(graph, y, x, x.order), x.order.index(op.axis % x.ndim)
    return y.bind_name(graph.add_node("LogSoftmax", values, axis=axis), x.order)


def convert_cast(graph: Graph, op: elementwise.Cast, y: Value, x: Value) -> Value:
    """Emit Cast, unless both dtypes export as the same one."""
    if x.dtype == y.dtype:
        return x
    return y.bind_name(graph.add_node("Cast", graph.materialize(x, x.order), to=y.dtype), x.order)


def convert_reduction(
    op_type: str, graph: Graph, op: reductions.Reduction, y: Value, x: Value
) -> Value:
    """Emit the ONNX reduction `op_type` over the axes of `op`."""
    add_nodes = partial(
        add_reduction, graph, op_type, order=x.order, axes=op.axes, is_float=y.dtype.kind == "f"
    )
    return bind_arithmetic(graph, y, [x], add_nodes)


def convert_cumulative_sum(graph: Graph, op: reductions.CumulativeSum, y: Value, x: Value) -> Value:
    """Emit CumSum."""
    axis = np.array(x.order.index(op.axis))
    return bind_arithmetic(graph, y, [x], lambda values: graph.add_node("CumSum", values, axis))


def convert_arg_extremum(graph: Graph, op: reductions.ArgMax, y: Value, x: Value) -> Value:
    """Emit ArgMax or ArgMin."""
    values = graph.to_input(x, x.order, get_arithmetic_dtype(x.dtype))
    name = graph.add_node(type(op).__name__, values, axis=x.order.index(op.axis), keepdims=1)
    return y.bind_name(name, x.order)


def convert_arg_sort(graph: Graph, op: reductions.ArgSort, y: Value, x: Value) -> Value:
    """Emit TopK, which breaks ties by the lower index too."""
    values, axis = graph.to_input(x, x.order, get_arithmetic_dtype(x.dtype)), x.order.index(op.axis)
    count = graph.add_size(y.sizes[op.axis])
    name = graph.add_node("TopK", values, count, axis=axis, largest=int(op.descending))
    return y.bind_name(name, x.order)


def convert_standardize(graph: Graph, op: normalization.Standardize, y: Value, x: Value) -> Value:
    """Emit the weighted standardization of each row, and its optional soft clip."""
    add, rows = graph.add_node, to_float_input(graph, y, x)
    weights = op.backend.to_host(op.weights)[None]

    def add_weighted_mean(values: Input) -> str:
        return add_reduction(graph, "ReduceSum", add("Mul", values, weights), y.order, [1])

    centered = add("Sub", rows, add_weighted_mean(rows))
    variance = add("Add", add_weighted_mean(add("Mul", centered, centered)), float(op.floor) ** 2)
    z = add("Div", centered, add("Sqrt", variance))
    if op.limit:
        z = add("Mul", add("Tanh", add("Mul", z, 1 / float(op.limit))), float(op.limit))
    return y.bind_name(z)


def convert_upsample(graph: Graph, op: movement.Upsample, y: Value, x: Value) -> Value:
    """Emit a nearest-neighbor Resize in NCHW."""
    scales = np.array([1, 1, op.scale_factor, op.scale_factor], np.float32)
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    images = graph.to_input(x, CHANNELS_FIRST)
    name = graph.add_node("Resize", images, "", scales, mode="nearest", **rounding)
    return y.bind_name(name, CHANNELS_FIRST)


RULES: Rules = {
    activation.LeakyReLU: convert_leaky_relu,
    activation.LogSigmoid: convert_log_sigmoid,
    activation.LogSoftmax: convert_log_softmax,
    activation.Mish: convert_mish,
    activation.Sigmoid: partial(convert_elementwise, "Sigmoid"),
    activation.SiLU: convert_silu,
    activation.Tanh: partial(convert_elementwise, "Tanh"),
    elementwise.Abs: partial(convert_arithmetic, "Abs"),
    elementwise.Add: partial(convert_arithmetic, "Add"),
    elementwise.Atan2: convert_atan2,
    elementwise.Bitwise: convert_bitwise,
    elementwise.Cast: convert_cast,
    elementwise.Clamp: convert_clamp,
    elementwise.Compare: convert_compare,
    elementwise.Divide: partial(convert_elementwise, "Div"),
    elementwise.Erf: partial(convert_elementwise, "Erf"),
    elementwise.Exp: partial(convert_elementwise, "Exp"),
    elementwise.FloorDivide: convert_division_part,
    elementwise.Log: partial(convert_elementwise, "Log"),
    elementwise.Maximum: partial(convert_arithmetic, "Max"),
    elementwise.Minimum: partial(convert_arithmetic, "Min"),
    elementwise.Multiply: partial(convert_arithmetic, "Mul"),
    elementwise.Power: convert_power,
    elementwise.Remainder: convert_division_part,
    elementwise.Subtract: partial(convert_arithmetic, "Sub"),
    elementwise.TensorPower: partial(convert_arithmetic, "Pow"),
    elementwise.Ufunc: convert_ufunc,
    elementwise.Where: convert_where,
    movement.Upsample: convert_upsample,
    normalization.Normalize: convert_normalize,
    normalization.Standardize: convert_standardize,
    reductions.ArgMax: convert_arg_extremum,
    reductions.ArgMin: convert_arg_extremum,
    reductions.ArgSort: convert_arg_sort,
    reductions.CumulativeSum: convert_cumulative_sum,
    reductions.Max: partial(convert_reduction, "ReduceMax"),
    reductions.Mean: partial(convert_reduction, "ReduceMean"),
    reductions.Min: partial(convert_reduction, "ReduceMin"),
    reductions.Product: partial(convert_reduction, "ReduceProd"),
    reductions.Sum: partial(convert_reduction, "ReduceSum"),
}
