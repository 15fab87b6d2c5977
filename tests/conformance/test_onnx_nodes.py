"""ONNX's backend node cases, with their own inputs, outputs and tolerances, on our operations.

A case is left out only if NumPy lacks one of its dtypes, or its adapter names the variant of the
operator that our API doesn't have. Outputs that our function doesn't return are not compared.
"""

import warnings
from collections import Counter, defaultdict

import numpy as np
import pytest

from scratchnet import Tensor, get_backend
from tests.conformance.onnx_nodes import layer_operators, tensor_operators
from tests.conformance.onnx_nodes.variants import UnsupportedVariant, require

onnx = pytest.importorskip("onnx", reason="needs ONNX for its test cases")

OPERATORS = tensor_operators.OPERATORS | layer_operators.OPERATORS


@pytest.fixture(scope="module")
def cases_by_operator():
    from onnx.backend.test.case.node import collect_testcases

    cases = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases(None):
            if len(nodes := case.model.graph.node) == 1 and "_expanded" not in case.name:
                cases[nodes[0].op_type].append(case)
    return cases


def to_array(value):
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    require(isinstance(value, np.ndarray | np.generic), "a sequence or an optional value")
    require(
        value.dtype.kind in "biuf" and value.dtype.type.__module__ == "numpy",
        "a dtype outside NumPy",
    )
    return np.array(value)


def check_case(case, backend):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    arrays, expected_outputs = map(to_array, inputs), [*map(to_array, outputs)]
    tensors = [Tensor(next(arrays), backend=backend) if name else None for name in node.input]
    values = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}
    if node.op_type == "Split":
        attributes["num_outputs"] = len(outputs)
    results = OPERATORS[node.op_type](*tensors, **attributes)
    results = [results] if isinstance(results, Tensor) else results
    for result, expected in zip(results, expected_outputs[: len(results)], strict=True):
        assert result.shape == expected.shape, case.name
        assert (result.dtype.kind == "f") == (expected.dtype.kind == "f"), case.name
        np.testing.assert_allclose(
            result.numpy(), expected, case.rtol, case.atol, err_msg=case.name
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # some cases overflow or divide by zero
@pytest.mark.parametrize("backend_name", ["portable", "cpu"])
@pytest.mark.parametrize("name", sorted(OPERATORS))
def test_node_cases_pass(name, backend_name, cases_by_operator, record_property):
    outcomes = Counter()
    for case in cases_by_operator[name]:
        try:
            check_case(case, get_backend(backend_name))
            outcomes["passed"] += 1
        except UnsupportedVariant as variant:
            outcomes[str(variant)] += 1
    record_property("outcomes", dict(outcomes))
    assert outcomes["passed"], outcomes
