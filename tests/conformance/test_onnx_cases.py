"""Each case exports to ONNX, and ONNX Runtime gives our values."""

import numpy as np
import pytest

import scratchnet
from scratchnet import get_backend
from scratchnet.errors import InputError
from scratchnet.export import export
from tests.conformance.case import assert_matches
from tests.conformance.catalog import CASES
from tests.conformance.onnx_runtime import run_onnx


def pack_arrays(arrays):
    """Return one float32 row that holds all of `arrays`, since an export has a single input."""
    return np.concatenate([array.ravel() for array in arrays.values()], dtype=np.float32)[None]


def unpack_tensors(rows, arrays):
    """Invert `pack_arrays` with tensor operations, so that no input is exported as a constant."""
    row, tensors, offset = rows.mean(0), {}, 0
    for key, array in arrays.items():
        tensors[key] = row[offset : offset + array.size].reshape(array.shape).astype(array.dtype)
        offset += array.size
    return tensors


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a trace's random input may be out of range
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.inputs])
def test_export_gives_the_same_values(name, tmp_path):
    case, backend, path = CASES[name], get_backend("cpu"), tmp_path / "case.onnx"
    layer, arrays = case.create_layer(backend).eval(), case.generate_arrays()
    rows = pack_arrays(arrays)

    def run(x):
        return case.run(scratchnet, layer, unpack_tensors(x, arrays))

    if case.not_exportable:
        with pytest.raises(InputError, match="Can't export"):
            export(layer, rows.shape[1:], path, run=run)
        return
    export(layer, rows.shape[1:], path, run=run)
    expected_outputs = case.run(scratchnet, layer, case.create_tensors(arrays, backend))
    for output, expected in zip(run_onnx(path, rows).values(), expected_outputs, strict=True):
        assert output.dtype.kind == expected.dtype.kind
        assert_matches(output, expected.numpy())
