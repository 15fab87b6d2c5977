"""ONNX conversion rules for reshaping, broadcasting, joining and indexing.

`tensor_rules` describes the signature of a rule.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from scratchnet.autograd import Function
from scratchnet.export.graph import (
    UNIT_SIZE,
    Graph,
    Input,
    Operand,
    Rules,
    Size,
    UnsupportedError,
    Value,
    get_sizes,
    is_static,
    multiply_sizes,
)
from scratchnet.export.tensor_rules import (
    MAX_INDEX,
    add_slice,
    choose_order,
    get_arithmetic_dtype,
)
from scratchnet.ops import indexing, movement


def convert_reshape(graph: Graph, op: movement.Reshape, y: Value, x: Value) -> Value:
    """Defer the reshape until a node reads its result."""
    return x.reshape(y.sizes)


def convert_permute(graph: Graph, op: movement.Permute, y: Value, x: Value) -> Value:
    """Relabel the axes of the same ONNX tensor, without a Transpose."""
    return _permute(graph, x, [axis % x.ndim for axis in op.axes])


def _permute(graph: Graph, x: Value, axes: Sequence[int]) -> Value:
    """Return `x` with its axis `axes[i]` as axis i."""
    sizes, order = tuple(x.sizes[axis] for axis in axes), tuple(map(axes.index, x.order))
    return Value(sizes, x.dtype, order, graph.materialize(x, x.order))


def convert_expand(graph: Graph, op: movement.Expand, y: Value, x: Value) -> Value:
    """Emit Expand, unless no size changes."""
    padded = (UNIT_SIZE,) * (y.ndim - x.ndim) + x.sizes
    if padded == y.sizes:
        return x.reshape(y.sizes)
    order = choose_order(y, [x])
    sizes = [UNIT_SIZE if padded[axis] == y.sizes[axis] else y.sizes[axis] for axis in order]
    name = graph.add_node("Expand", graph.to_input(x, order), graph.add_shape(sizes))
    return y.bind_name(name, order)


def convert_concatenate(graph: Graph, op: movement.Concatenate, y: Value, *xs: Operand) -> Value:
    """Emit Concat."""
    order = choose_order(y, xs)
    inputs = (graph.to_input(x, order, y.dtype) for x in xs)
    return y.bind_name(graph.add_node("Concat", *inputs, axis=order.index(op.axis % y.ndim)), order)


def convert_arange(graph: Graph, op: Function, y: Value, start: Operand, step: Operand) -> Value:
    """Emit Range, scaled and shifted."""
    counts = graph.add_node("Cast", _add_range(graph, y.sizes[0]), to=y.dtype)
    scaled = graph.add_node("Mul", counts, graph.to_input(step))
    return y.bind_name(graph.add_node("Add", scaled, graph.to_input(start)))


def _add_range(graph: Graph, size: Size) -> str:
    """Add the int64 values 0, 1, …, `size` − 1, and return their name."""
    limit = graph.add_node("Squeeze", graph.add_size(size), [0])
    return graph.add_node("Range", np.array(0), limit, np.array(1))


def convert_gather(
    graph: Graph, op: indexing.Gather, y: Value, x: Operand, index: Operand
) -> Value:
    """Emit GatherElements."""
    order = choose_order(y, [x, index])
    inputs = graph.to_input(x, order), graph.to_input(index, order, np.int64)
    return y.bind_name(graph.add_node("GatherElements", *inputs, axis=order.index(op.axis)), order)


def convert_scatter(graph: Graph, op: indexing.Scatter, y: Value, *inputs: Operand) -> Value:
    """Emit ScatterElements."""
    dtypes = y.dtype, np.int64, y.dtype
    names = (graph.to_input(x, dtype=dtype) for x, dtype in zip(inputs, dtypes, strict=True))
    return y.bind_name(graph.add_node("ScatterElements", *names, axis=op.axis))


def convert_scatter_add(graph: Graph, op: indexing.ScatterAdd, y: Value, *inputs: Operand) -> Value:
    """Emit a sum under a one-hot mask, since ScatterElements can add only from opset 16."""
    add, (x, index, source), axis = graph.add_node, inputs, op.axis
    if y.resize_axis(axis, get_sizes(index)[axis]).sizes != get_sizes(index):
        raise UnsupportedError("its index is smaller than its input along another axis; pad it")
    dtype = get_arithmetic_dtype(y.dtype)
    positions = add("Reshape", _add_range(graph, y.sizes[axis]), [-1, *[1] * (y.ndim - axis)])
    mask = add("Equal", positions, add("Unsqueeze", graph.to_input(index, None, np.int64), [axis]))
    values = add("Unsqueeze", graph.to_input(source, None, dtype), [axis])
    sums = add("ReduceSum", add("Where", mask, values, np.zeros((), dtype)), [axis + 1], keepdims=0)
    return y.bind_name(add("Cast", add("Add", graph.to_input(x, None, dtype), sums), to=y.dtype))


def convert_index(
    graph: Graph, op: indexing.Index, y: Value, source: Operand, *index_inputs: Operand
) -> Value:
    """Emit a Slice for each sliced axis, and one Gather for all arrays. A reshape does the rest."""
    x, inputs = graph.to_value(source), iter(index_inputs)
    parts = [next(inputs) if p is indexing.INDEX_INPUT else _to_host(op, p) for p in op.index]
    is_advanced = "".join("-" if _keeps_axes(part) else "a" for part in parts)
    arrays: dict[int, Operand] = {}
    axis = output_axis = 0
    for part in _expand_ellipsis(parts, x.ndim):
        if isinstance(part, slice):
            x = _slice(graph, x, axis, part, y.sizes[output_axis] if op.returns_view else None)
        elif isinstance(part, int):
            x = _slice(graph, x, axis, slice(part, part + 1 or None))
        elif part is not None:
            if part.dtype == bool:
                raise UnsupportedError("it has a mask; use where(), or np.flatnonzero of it")
            arrays[axis] = part
        axis += part is not None
        output_axis += _keeps_axes(part)
    if arrays:  # as in NumPy, their axes come first if anything separates them
        x = _gather(graph, x, arrays, 0 if "-" in is_advanced.strip("-") else min(arrays))
    return x.reshape(y.sizes)


def _keeps_axes(part: Any) -> bool:
    """Return whether `part` of a subscript is neither an integer nor an array."""
    return part is None or part is ... or isinstance(part, slice)


def _to_host(op: indexing.Index, part: Any) -> Any:
    """Return a constant `part` of a subscript, with any list or array as a NumPy array."""
    if indexing.is_basic_index(part):
        return int(part) if isinstance(part, np.integer) else part
    return op.backend.to_host(op.backend.asarray(part))


def _expand_ellipsis(parts: Sequence[Any], ndim: int) -> list[Any]:
    """Return `parts` with full slices in place of an ellipsis."""
    count = ndim - sum(part is not None and part is not ... for part in parts)
    return [item for part in parts for item in ([slice(None)] * count if part is ... else [part])]


def _slice(
    graph: Graph, x: Value, axis: int, part: slice, traced_size: Size | None = None
) -> Value:
    """Return `x` sliced along `axis`. If that misses `traced_size`, `part.stop` is dynamic."""
    if part == slice(None):
        return x
    name, position = graph.materialize(x, x.order), x.order.index(axis)
    size = tuple(len(range(length)[part]) for length in x.sizes[axis])
    if traced_size not in (None, size) and not part.start and part.step in (None, 1):
        name = graph.add_node("Slice", name, [0], graph.add_size(traced_size), [position])
        return x.resize_axis(axis, traced_size).bind_name(name, x.order)
    actual = len(range(MAX_INDEX)[part])  # on the longest axis, as opposed to what the traces imply
    implied = size[0] if is_static(size) else MAX_INDEX if size == x.sizes[axis] else actual
    if not is_static(x.sizes[axis]) and implied != actual:
        raise UnsupportedError(
            "it slices a dynamic axis past its traced size; do that outside the graph"
        )
    return x.resize_axis(axis, size).bind_name(add_slice(graph, name, position, part), x.order)


def _gather(graph: Graph, x: Value, arrays: dict[int, Operand], destination: int) -> Value:
    """Index `x` by the broadcast `arrays`, by axis. Those axes become one, at `destination`."""
    add, index = graph.add_node, None
    for axis, array in arrays.items():
        part: Input = graph.to_input(array, dtype=np.int64)
        if index is not None:  # a row-major offset, in which only the first part may be negative
            size = graph.add_size(x.sizes[axis])
            part = add("Add", add("Mul", index, size), add("Mod", part, size))
        index = part
    assert index is not None
    if [*arrays] != [destination]:
        others = [axis for axis in range(x.ndim) if axis not in arrays]
        x = _permute(graph, x, [*others[:destination], *arrays, *others[destination:]])
        stop = destination + len(arrays)
        merged = multiply_sizes(x.sizes[destination:stop])
        x = x.reshape([*x.sizes[:destination], merged, *x.sizes[stop:]])
    index = index.ravel() if isinstance(index, np.ndarray) else add("Reshape", index, [-1])
    name = add("Gather", graph.materialize(x, x.order), index, axis=x.order.index(destination))
    counts = (
        np.broadcast_shapes(*([size[trace] for size in get_sizes(a)] for a in arrays.values()))
        for trace in (0, 1)
    )
    return x.resize_axis(destination, tuple(map(math.prod, counts))).bind_name(name, x.order)


RULES: Rules = {
    indexing.Arange: convert_arange,
    indexing.Gather: convert_gather,
    indexing.Index: convert_index,
    indexing.Scatter: convert_scatter,
    indexing.ScatterAdd: convert_scatter_add,
    movement.Concatenate: convert_concatenate,
    movement.Contiguous: convert_expand,
    movement.Copy: convert_expand,
    movement.Expand: convert_expand,
    movement.Permute: convert_permute,
    movement.Reshape: convert_reshape,
}
