"""Export of networks to ONNX, by tracing.

`tracing` runs a network twice, at different sizes, and records its operations. `converter` turns
each into nodes of a `graph`, by the `*_rules` modules, and writes the file.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from scratchnet.export.converter import ExportResult, check_output_path, convert_traces, write_onnx
from scratchnet.export.tracing import Free, Outputs, trace_twice
from scratchnet.nn import Module
from scratchnet.tensor import Tensor

__all__ = ["ExportResult", "Free", "export"]


def export(
    network: Module,
    shape: Sequence[int | Free],
    path: Path | str,
    *,
    run: Callable[[Tensor], Outputs] | None = None,
    name: str = "input",
    dtype: Any = np.float32,
    metadata: Mapping[str, Any] | None = None,
) -> ExportResult:
    """Export `network`, in eval mode, as an ONNX file that takes any batch size.

    Args:
        network: The network, which is left in the mode that it was in.
        shape: The shape of one input, without the batch axis. `Free` marks a dynamic axis.
        path: The file to write. It may replace only an earlier export.
        run: A function to trace in place of `network`, to add steps around it. It returns a
            tensor, a sequence of tensors, or a dict of them by output name.
        name: The input's name.
        dtype: The input's dtype.
        metadata: Entries for the file's metadata. Each value is stored as JSON.

    Raises:
        InputError: An operation can't be exported, or `path` can't be written.
    """
    check_output_path(path := Path(path))
    traces = trace_twice(network, run or network, shape, dtype)
    graph, source, outputs = convert_traces(traces, name)
    return write_onnx(path, graph, source, (Free("batch"), *shape), outputs, metadata or {})
