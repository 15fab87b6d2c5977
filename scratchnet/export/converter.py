"""Conversion of two traces to one ONNX graph, and serialization of that graph to a file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from scratchnet.autograd import Function
from scratchnet.errors import InputError, TooLargeError
from scratchnet.export import (
    conv_rules,
    layer_rules,
    movement_rules,
    sampling_rules,
    tensor_rules,
    transformer_rules,
)
from scratchnet.export.graph import (
    DEPENDS_ON_INPUT,
    Graph,
    Operand,
    UnsupportedError,
    Value,
    create_value,
    is_static,
)
from scratchnet.export.tracing import Free, Step, Trace
from scratchnet.extras import require_extra
from scratchnet.files import read_output_header, write_atomically
from scratchnet.ops.conv import FoldedBlock, FoldedConvNorm
from scratchnet.ops.elementwise import Dropout
from scratchnet.ops.loss import BinaryCrossEntropy, CrossEntropy, DetectionLoss
from scratchnet.ops.random import Random
from scratchnet.ops.transformer import FoldedEncoderBlock
from scratchnet.tensor import Tensor

OPSET, IR_VERSION = 13, 7  # both from 2020
PRODUCER = "scratchnet"
MAX_CONSTANT_BYTES = 2_100_000_000  # a protocol buffer is limited to 2 GiB
_SIGNATURE = bytes([0x12, len(PRODUCER)]) + PRODUCER.encode()  # after two bytes of IR version

# By exact type, since a subclass may do anything.
RULES = (
    tensor_rules.RULES
    | movement_rules.RULES
    | conv_rules.RULES
    | layer_rules.RULES
    | sampling_rules.RULES
    | transformer_rules.RULES
)
_IS_LOSS = "a loss is only for training; export the network without it"
_IS_FOLDED = "its weights were prepared for one device; export the network before `fold`"
_HAS_NO_RULE = "it has no rule for ONNX; build it from Tensor's methods and scratchnet.nn"
REFUSED: dict[type[Function], str] = {
    BinaryCrossEntropy: _IS_LOSS,
    CrossEntropy: _IS_LOSS,
    DetectionLoss: _IS_LOSS,
    Dropout: "it is random; use nn.Dropout, which does nothing in `eval`",
    Random: "it is random; draw only while `self.training` is true",
    FoldedBlock: _IS_FOLDED,
    FoldedConvNorm: _IS_FOLDED,
    FoldedEncoderBlock: _IS_FOLDED,
}


@dataclass(frozen=True)
class ExportResult:
    """A written ONNX file. `inputs` and `outputs` map names to text like `float32 [batch, 43]`."""

    path: str
    opset: int
    bytes: int
    inputs: dict[str, str]
    outputs: dict[str, str]


def convert_traces(
    traces: Sequence[Trace], input_name: str
) -> tuple[Graph, Value, dict[str, Value]]:
    """Return the ONNX graph of two `traces`, its input, and its outputs by name.

    Each trace is converted separately. If the graphs differ, a constant depends on the input.

    Raises:
        InputError: An operation can't be exported.
    """
    _check_operations(traces[0])
    constants: dict[str, np.ndarray] = {}
    graphs = [Graph(constants) for _ in traces]
    values: list[Value] = []
    for steps in zip(*(trace.steps for trace in traces), strict=True):
        y = create_value([step.shape for step in steps], steps[0].dtype)
        with _report_unsupported(type(steps[0].function).__name__):
            y, other = (
                _apply_rule(graph, step, y, values) if values else y.bind_name(input_name)
                for graph, step in zip(graphs, steps, strict=True)
            )
            if y != other or [*graphs[0].nodes] != [*graphs[1].nodes]:
                raise UnsupportedError(DEPENDS_ON_INPUT)
        values.append(y)
        for graph in graphs:
            graph.register_axes(y)
    outputs = {}
    for name, index in traces[0].outputs.items():
        with _report_unsupported(f"`{name}`"):
            outputs[name] = values[index].bind_name(str(graphs[0].to_input(values[index])))
    return graphs[0], values[0], outputs


def _apply_rule(graph: Graph, step: Step, y: Value, values: Sequence[Value]) -> Value:
    """Add the nodes of `step` to `graph`, and return its output `y`. `values` are by step index."""
    operands: list[Operand | None] = [
        x.numpy() if isinstance(x, Tensor) else None if x is None else values[x]
        for x in step.inputs
    ]
    if operands[0] is not None and not any(isinstance(x, Value) for x in operands):
        operands[0] = graph.to_value(operands[0])  # every rule may expect one value
    return RULES[type(step.function)](graph, step.function, y, *operands)


def _check_operations(trace: Trace) -> None:
    """Raise InputError unless there is a rule for every step of `trace`."""
    _, *steps = trace.steps
    op_types = dict.fromkeys(type(step.function) for step in steps)
    reasons = {cls.__name__: REFUSED.get(cls, _HAS_NO_RULE) for cls in op_types if cls not in RULES}
    if reasons:
        raise InputError(*(f"Can't export {name}: {reason}" for name, reason in reasons.items()))


@contextmanager
def _report_unsupported(name: str) -> Iterator[None]:
    """Re-raise an UnsupportedError as an InputError about the operation or output `name`."""
    try:
        yield
    except UnsupportedError as error:
        raise InputError(f"Can't export {name}: {error}") from error


def check_output_path(path: Path) -> None:
    """Raise InputError unless `path` is a new file, an empty one, or an earlier export."""
    if (header := read_output_header(path)) and not header.startswith(_SIGNATURE, 2):
        raise InputError(f"{path}: this file would be written over; give another name")


def write_onnx(
    path: Path,
    graph: Graph,
    source: Value,
    axes: Sequence[int | Free],
    outputs: Mapping[str, Value],
    metadata: Mapping[str, Any],
) -> ExportResult:
    """Write `graph` to `path`, atomically. Equal graphs give equal bytes.

    `source` is the graph's input, and `axes` its shape, with the names of the dynamic axes. Each
    value of `metadata` is stored as JSON.
    """
    with require_extra("onnx", "Exporting"):
        from onnx import helper, numpy_helper

    if source.name in outputs:
        raise InputError(f"The input and an output are both `{source.name}`; rename one.")
    if (byte_count := sum(x.nbytes for x in graph.constants.values())) > MAX_CONSTANT_BYTES:
        raise TooLargeError(
            f"{path}: the weights take {byte_count / 1e9:.1f} GB, and an ONNX file holds "
            f"{MAX_CONSTANT_BYTES / 1e9:.1f}; export a smaller network, or one member at a time"
        )
    axis_names = {s: a.name for s, a in zip(source.sizes, axes, strict=True) if isinstance(a, Free)}

    def encode_dtype(value: Any) -> Any:
        return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

    nodes = []
    for (op_type, inputs, options), name in graph.nodes.items():
        names = [f"{name}_values", name] if op_type == "TopK" else [name]  # rules read its indices
        attributes = {key: encode_dtype(value) for key, value in options}
        nodes.append(helper.make_node(op_type, inputs, names, name, **attributes))
    nodes += [helper.make_node("Identity", [y.name], [name], name) for name, y in outputs.items()]
    value_infos, descriptions = [], {}  # of the input, then of each output
    for name, x in {source.name: source, **outputs}.items():
        shape = [
            size[0] if is_static(size) else axis_names.get(size, f"{name}_{axis}")
            for axis, size in enumerate(x.sizes)
        ]
        value_infos.append(helper.make_tensor_value_info(name, encode_dtype(x.dtype), shape))
        descriptions[name] = f"{x.dtype} [{', '.join(map(str, shape))}]"
    model = helper.make_model(
        helper.make_graph(nodes, PRODUCER, value_infos[:1], value_infos[1:]),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name=PRODUCER,
        producer_version=version("scratchnet"),
    )
    for name, array in graph.constants.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    write_atomically(path, content := model.SerializeToString())
    input_descriptions = {source.name: descriptions.pop(source.name)}
    return ExportResult(str(path), OPSET, len(content), input_descriptions, descriptions)
