"""ONNX conversion rules for embedding, padding, resampling and warping.

`tensor_rules` describes the signature of a rule.
"""

from typing import Any

import numpy as np

from scratchnet.autograd import Function
from scratchnet.backends.portable.warping import MARGIN
from scratchnet.export.graph import (
    CHANNELS_FIRST,
    Graph,
    Operand,
    Rules,
    Value,
    is_static,
)
from scratchnet.export.tensor_rules import add_slice
from scratchnet.ops import interpolation, padding, sampling

PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
RESIZE_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "nearest": {"mode": "nearest", "nearest_mode": "floor"},
    "nearest-exact": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": interpolation.CUBIC_COEFFICIENT},
}


def convert_embedding(
    graph: Graph, op: Function, y: Value, indices: Operand, weight: Operand
) -> Value:
    """Emit a Gather of the weight's rows."""
    inputs = graph.to_input(weight), graph.to_input(indices, dtype=np.int64)
    return y.bind_name(graph.add_node("Gather", *inputs, axis=0))


def convert_sample_bilinear(graph: Graph, op: Function, y: Value, *inputs: Operand) -> Value:
    """Emit four GatherNDs from the padded images, since GridSample needs opset 16."""
    add, (x, columns, rows) = graph.add_node, inputs
    images = graph.to_input(x)
    padded = add("Pad", images, [0, MARGIN, MARGIN, 0] * 2)
    size = add("Cast", add_slice(graph, add("Shape", images), 0, slice(1, 3)), to=y.dtype)
    planes = (add("Unsqueeze", graph.to_input(axis), [2]) for axis in (rows, columns))
    positions = add("Min", add("Max", add("Concat", *planes, axis=2), -float(MARGIN)), size)
    origins = add("Floor", positions)
    v, u = (add_slice(graph, add("Sub", positions, origins), 2, slice(i, i + 1)) for i in (0, 1))

    def add_pixels(row: int, column: int) -> str:
        indices = add(
            "Add", add("Cast", origins, to=np.dtype(np.int64)), [MARGIN + row, MARGIN + column]
        )
        return add("GatherND", padded, indices, batch_dims=1)

    def add_blend(first: str, second: str, weight: str) -> str:
        return add("Add", first, add("Mul", add("Sub", second, first), weight))

    upper, lower = (add_blend(add_pixels(row, 0), add_pixels(row, 1), u) for row in (0, 1))
    return y.bind_name(add_blend(upper, lower, v))


def convert_pad(graph: Graph, op: padding.Pad, y: Value, x: Value) -> Value:
    """Emit Pad or, since its circular mode needs opset 19, a Concat of slices for each axis."""
    dtype = x.dtype if x.dtype.kind == "f" else np.dtype(np.int64)  # runtimes pad few types
    name, widths = str(graph.to_input(x, x.order, dtype)), [op.widths[axis] for axis in x.order]
    if op.mode in PAD_MODES:
        pads, value = [pair[side] for side in (0, 1) for pair in widths], np.array(op.value, dtype)
        name = graph.add_node("Pad", name, pads, value, mode=PAD_MODES[op.mode])
    else:
        for axis, (before, after) in enumerate(widths):
            head = [add_slice(graph, name, axis, slice(-before, None))] if before else []
            tail = [add_slice(graph, name, axis, slice(after))] if after else []
            name = graph.add_node("Concat", *head, name, *tail, axis=axis) if head + tail else name
    name = name if dtype == y.dtype else graph.add_node("Cast", name, to=y.dtype)
    return y.bind_name(name, x.order)


def convert_resample(graph: Graph, op: interpolation.Resample, y: Value, x: Value) -> Value:
    """Emit a Gather of the taps along each axis, and their weighted sum."""
    name = graph.materialize(x, x.order)
    for axis, taps in op.passes:
        onnx_axis, indices = x.order.index(axis), taps.indices.astype(np.int64)
        if taps.is_selection:
            name = graph.add_node("Gather", name, indices[:, 0], axis=onnx_axis)
            continue
        weights = taps.weights.reshape(*indices.shape, *(1,) * (x.ndim - onnx_axis - 1))
        terms = graph.add_node(
            "Mul", graph.add_node("Gather", name, indices, axis=onnx_axis), weights
        )
        name = graph.add_node("ReduceSum", terms, [onnx_axis + 1], keepdims=0)
    return y.bind_name(name, x.order)


def convert_interpolate(graph: Graph, op: interpolation.Interpolate, y: Value, x: Value) -> Value:
    """Emit Resize in NCHW. At a static size, use the taps wherever runtimes differ in rounding."""
    axes = zip(op.scale_factors, x.sizes[1:3], y.sizes[1:3], strict=True)
    is_exact = all(not factor or before[0] * factor == after[0] for factor, before, after in axes)
    is_dynamic = not all(map(is_static, x.sizes[1:3] + y.sizes[1:3]))
    if not (is_dynamic or (op.mode == "bilinear" and is_exact)):
        return convert_resample(graph, op, y, x)
    add, images = graph.add_node, graph.to_input(x, CHANNELS_FIRST)
    if op.mode == "bicubic":  # or ONNX Runtime moves the Resize to NHWC, where it can't shrink
        images = add("Reshape", images, [0, 0, 0, -1])
    if is_dynamic and all(op.scale_factors):
        target: list[Any] = [np.array([1, 1, *op.scale_factors], np.float32)]
    else:
        target = ["", graph.add_shape([y.sizes[axis] for axis in CHANNELS_FIRST])]
    coordinates = "asymmetric" if op.mode == "nearest" else "half_pixel"
    name = add(
        "Resize", images, "", *target, **RESIZE_ATTRIBUTES[op.mode],
        coordinate_transformation_mode="align_corners" if op.align_corners else coordinates,
    )  # fmt: skip
    return y.bind_name(name, CHANNELS_FIRST)


RULES: Rules = {
    interpolation.Interpolate: convert_interpolate,
    interpolation.Resample: convert_resample,
    padding.Pad: convert_pad,
    sampling.Embedding: convert_embedding,
    sampling.SampleBilinear: convert_sample_bilinear,
}
