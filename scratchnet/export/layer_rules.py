"""ONNX conversion rules for matrix products, global and covariance pools, gates and box decoding.

`tensor_rules` describes the signature of a rule.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from scratchnet.autograd import Function
from scratchnet.backends import Array
from scratchnet.backends.detection import MAX_LOG_SCALE, Grid, Priors
from scratchnet.export.graph import (
    CHANNELS_FIRST,
    UNIT_SIZE,
    Graph,
    Input,
    Operand,
    Rules,
    UnsupportedError,
    Value,
    is_static,
)
from scratchnet.export.tensor_rules import add_reduction, add_slice, to_float_input
from scratchnet.models.detector import BOX_FIELD_COUNT, Detector, Head
from scratchnet.ops import activation, linear, pooling
from scratchnet.tensor import Tensor, apply, concatenate

# For the Newton–Schulz iteration in `convert_covariance_sqrt`:
MIN_SINGULAR_VALUE = 1e-4  # relative to the norm of X; every larger one converges
CONVERGED_VALUE = 1 - 1e-6
MIN_STEP_TARGET = 0.1  # a step tuned to smaller singular values would cost the largest their digits
SQUARED_NORM_EPS = 1e-30  # a constant feature map has a norm of zero


def convert_matmul(
    op_type: str, graph: Graph, op: Function, y: Value, *xs: Operand | None
) -> Value:
    """Emit the matrix product `op_type` of the inputs `xs`: MatMul, or Gemm for a bias or None."""
    inputs = (to_float_input(graph, y, x) for x in xs if x is not None)
    return y.bind_name(graph.add_node(op_type, *inputs))


def convert_covariance_sqrt(graph: Graph, op: pooling.CovarianceSqrt, y: Value, x: Value) -> Value:
    """Emit the covariance's square root by a polar decomposition, as ONNX has no eigensolver.

    With centered rows X = U S Vᵀ, the root V S Vᵀ is Qᵀ X, where Q = U Vᵀ is X with every singular
    value set to 1. Newton–Schulz steps Q ← (3 I − Q Qᵀ) Q / 2 converge to it.

    The usual iteration on the covariance itself eventually diverges if that is singular, as it is
    with fewer positions than channels. This one can't: the rounding error in a zero singular value
    grows to 1 at most, and X multiplies it by zero again.
    """
    add, rows, order = graph.add_node, to_float_input(graph, y, x), y.order
    _, position_count, channel_count = op.input_shape

    def add_transpose(matrix: str) -> str:
        return add("Transpose", matrix, perm=(0, 2, 1))

    centered = add("Sub", rows, add_reduction(graph, "ReduceMean", rows, order, [1]))
    squared_norm = add_reduction(graph, "ReduceSum", add("Mul", centered, centered), order, [1, 2])
    q = add("Div", centered, add("Sqrt", add("Add", squared_norm, SQUARED_NORM_EPS)))
    is_wide = position_count <= channel_count
    q = q if is_wide else add_transpose(q)  # so that Q Qᵀ is the smaller Gram matrix
    for scale in _generate_step_scales():
        cubed = add("MatMul", add("MatMul", q, add_transpose(q)), q)
        q = add("Add", add("Mul", q, 1.5 * scale), add("Mul", cubed, -0.5 * scale**3))
    root = add("MatMul", add_transpose(q) if is_wide else q, centered)
    return y.bind_name(add("Mul", root, float(position_count) ** -0.5))


def _generate_step_scales() -> Iterator[float]:
    """Yield the factor that scales Q before each Newton–Schulz step, which halves the step count.

    Each factor maps the smallest singular value and the largest, 1, to the same value.
    """
    smallest = MIN_SINGULAR_VALUE
    while smallest < CONVERGED_VALUE:
        target = max(smallest, MIN_STEP_TARGET)
        yield (scale := (3 / (1 + target + target**2)) ** 0.5)
        smallest = scale * smallest * (3 - (scale * smallest) ** 2) / 2


def convert_upper_triangle(graph: Graph, op: pooling.UpperTriangle, y: Value, x: Value) -> Value:
    """Emit a Gather from the flattened matrices."""
    size = op.matrix_size
    indices = np.ravel_multi_index(np.triu_indices(size), (size, size))
    flat = graph.add_node("Reshape", graph.to_input(x), [0, size**2])
    return y.bind_name(graph.add_node("Gather", flat, indices, axis=1))


def convert_global_pool(graph: Graph, op: pooling.GlobalPool, y: Value, x: Value) -> Value:
    """Emit the reductions on the feature map that `x` is a reshape of, to avoid a Transpose."""
    source, axes = _undo_flatten(x)
    values, order = graph.materialize(source, source.order), source.order
    name = add_reduction(graph, "ReduceMean", values, order, axes)
    if op.with_maximum:
        maximum = add_reduction(graph, "ReduceMax", values, order, axes)
        name = graph.add_node("Concat", name, maximum, axis=order.index(axes[0]))
    pooled = _collapse_axes(source, axes).resize_axis(axes[0], y.sizes[1])
    return pooled.bind_name(name, order).reshape(y.sizes)


def convert_sigmoid_gate(graph: Graph, op: Function, y: Value, x: Operand, *others: Any) -> Value:
    """Emit the gate on the feature map that `x` is a reshape of, to avoid a Transpose."""
    if not isinstance(x, Value):
        raise UnsupportedError("its gated input is constant; write it as x * logits.sigmoid()")
    add, (source, axes), (logits, residual) = graph.add_node, _undo_flatten(x), others

    def reshape_input(operand: Operand, like: Value) -> Input:
        if isinstance(operand, Value):
            return graph.to_input(operand.reshape(like.sizes), source.order)
        return graph.to_input(operand.reshape([size[0] for size in like.sizes]), source.order)

    attention = add("Sigmoid", reshape_input(logits, _collapse_axes(source, axes)))
    name = add("Mul", reshape_input(x, source), attention)
    if residual is not None:
        name = add("Relu", add("Add", name, reshape_input(residual, source)))
    return source.bind_name(name, source.order).reshape(y.sizes)


def _undo_flatten(x: Value) -> tuple[Value, range]:
    """Return the value that `x` [outer, length, inner] is a reshape of, and its `length` axes."""
    source = x.base or x
    for start, stop in itertools.combinations(range(source.ndim + 1), 2):
        groups = source.sizes[:start], source.sizes[start:stop], source.sizes[stop:]
        if tuple(tuple(np.prod([UNIT_SIZE, *group], 0)) for group in groups) == x.sizes:
            return source, range(start, stop)
    return x, range(1, 2)


def _collapse_axes(x: Value, axes: range) -> Value:
    """Return `x` with size 1 along `axes`."""
    return functools.reduce(lambda value, axis: value.resize_axis(axis, UNIT_SIZE), axes, x)


def decode_boxes(detector: Detector, x: Tensor) -> Tensor:
    """Run `detector` on images `x`, and decode its boxes, without NMS, by traceable operations.

    Return [N, P, 6] as `Backend.decode_boxes` does or, for a multi-label detector, each head's
    `Backend.decode_multi_label`: [N, P · classes, 6].
    """
    batch_size, height, width, _ = x.shape
    head_boxes = []
    for head, raw in detector.iterate_outputs(x):
        if isinstance(head, Head):
            grid_size = height // head.grid.stride, width // head.grid.stride
            operation = DecodeBoxes(head.grid, detector.multi_label)
            head_boxes.append(apply(operation, raw.reshape(batch_size, *grid_size, -1)))
    return concatenate(head_boxes, 1)


class DecodeBoxes(Function):
    """Decode one head's output [N, H, W, anchors · (5 + classes)] to [N, H · W · anchors, 6].

    With `multi_label`, there are that many rows for each class.
    """

    def __init__(self, grid: Grid, multi_label: bool = False) -> None:
        self.grid, self.multi_label = grid, multi_label

    def forward(self, raw: Array) -> Array:
        backend, (batch_size, rows, columns, _) = self.backend, raw.shape
        width, height = columns * self.grid.stride, rows * self.grid.stride
        priors = Priors.from_grids([self.grid], width, height, backend.create_constant)
        decode = backend.decode_multi_label if self.multi_label else backend.decode_boxes
        return decode(raw.reshape(batch_size, len(priors.table), -1), priors)


def convert_decode_boxes(graph: Graph, op: DecodeBoxes, y: Value, raw: Value) -> Value:
    """Emit the decoding on [N, anchors, 5 + classes, cells], in which every inner loop is long."""
    add, (stride, anchors, spread) = graph.add_node, op.grid
    field_count = raw.sizes[3][0] // len(anchors)
    shape = [0, len(anchors), field_count, -1]
    planes = add("Reshape", graph.materialize(raw, CHANNELS_FIRST), shape)
    xy, log_size, objectness, classes = (
        add_slice(graph, planes, 2, slice(*bounds))
        for bounds in ((2,), (2, 4), (4, BOX_FIELD_COUNT), (BOX_FIELD_COUNT, None))
    )
    offset = add("Mul", add("Sub", add("Sigmoid", xy), 0.5), float(spread * stride))
    center = add("Add", offset, _add_cell_centers(graph, raw, stride))
    scale = add("Exp", add("Min", log_size, float(MAX_LOG_SCALE)))
    half_size = add("Mul", scale, np.array(anchors)[None, :, :, None] / 2)
    corners = add("Sub", center, half_size), add("Add", center, half_size)
    logits = classes if op.multi_label else add("ReduceMax", classes, axes=(2,), keepdims=1)
    scores = add("Mul", add("Sigmoid", objectness), add("Sigmoid", logits))
    if op.multi_label:
        columns = _repeat_for_classes(graph, corners, scores, field_count - BOX_FIELD_COUNT)
    else:
        labels = add("Cast", add("ArgMax", classes, axis=2, keepdims=1), to=y.dtype)
        columns = add("Concat", *corners, scores, labels, axis=2)
    return y.bind_name(add("Reshape", add("Transpose", columns, perm=(0, 3, 1, 2)), [0, -1, 6]))


def _repeat_for_classes(graph: Graph, corners: Sequence[str], scores: str, class_count: int) -> str:
    """Return the rows' six columns as [N, anchors, 6, classes · cells].

    Each of the two `corners` is [N, anchors, 2, cells], and `scores` [N, anchors, classes, cells].
    """
    add, zeros = graph.add_node, graph.add_node("Mul", scores, 0.0)
    coordinates = (add_slice(graph, xy, 2, slice(i, i + 1)) for xy in corners for i in (0, 1))
    labels = add("Add", zeros, np.arange(class_count, dtype=np.float32).reshape(1, 1, -1, 1))
    columns = *(add("Add", zeros, coordinate) for coordinate in coordinates), scores, labels
    return add("Reshape", add("Concat", *columns, axis=2), [0, 0, 6, -1])


def _add_cell_centers(graph: Graph, raw: Value, stride: int) -> Input:
    """Return the cells' x and y in pixels, [1, 1, 2, cells]: a constant if `raw` is static."""
    add, (_, rows, columns, _) = graph.add_node, raw.sizes
    if is_static(rows) and is_static(columns):
        return (np.indices((rows[0], columns[0]))[::-1].reshape(1, 1, 2, -1) + 0.5) * stride
    shape = add("Shape", graph.materialize(raw, CHANNELS_FIRST))
    steps = add("Expand", float(stride), add_slice(graph, shape, 0, slice(2, 4)))
    ends = add("Concat", *(add("CumSum", steps, np.array(axis)) for axis in (1, 0)), axis=0)
    return add("Reshape", add("Sub", ends, stride / 2), [1, 1, 2, -1])


RULES: Rules = {
    DecodeBoxes: convert_decode_boxes,
    activation.SigmoidGate: convert_sigmoid_gate,
    linear.Linear: functools.partial(convert_matmul, "Gemm"),
    linear.MatMul: functools.partial(convert_matmul, "MatMul"),
    pooling.CovarianceSqrt: convert_covariance_sqrt,
    pooling.GlobalPool: convert_global_pool,
    pooling.UpperTriangle: convert_upper_triangle,
}
