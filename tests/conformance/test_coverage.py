"""The cases leave out no operation and no name."""

import ast

import numpy as np
import pytest

import scratchnet
from scratchnet import Function, Tensor, get_backend, nn
from scratchnet.export.converter import REFUSED, RULES
from scratchnet.export.layer_rules import DecodeBoxes
from scratchnet.tensor import observing
from tests.conformance.catalog import CASES
from tests.ops import cases as operation_cases

# A case is one expression on the CPU, and the harness calls `backward` on each.
EXEMPT_NAMES = {"backward", "cuda"}


@pytest.fixture(scope="module")
def applied_operations():
    """The type of each operation that some case applies, and whether its output has a gradient."""
    applied, backend = set(), get_backend("cpu")
    with observing(lambda function, _, y: applied.add((type(function), y.requires_grad))):
        for case in operation_cases.CASES.values():
            case.run(*(Tensor(x, True) for x in case.make_arrays(np.random.default_rng(0))))
        for case in CASES.values():
            tensors = case.create_tensors(case.generate_arrays(), backend)
            case.run(scratchnet, case.create_layer(backend), tensors)
    return applied


def test_every_backward_pass_has_a_case(applied_operations):
    differentiated = {cls for cls, requires_grad in applied_operations if requires_grad}
    remaining = operation_cases.list_operations() - differentiated
    assert [cls for cls in remaining if cls.backward is not Function.backward] == []


def test_every_operation_is_exported_or_refused_and_each_rule_has_a_case(applied_operations):
    assert not RULES.keys() & REFUSED.keys()
    assert operation_cases.list_operations() - RULES.keys() - REFUSED.keys() == set()
    # test_onnx_networks.py exports whole detectors, which apply `DecodeBoxes`.
    assert RULES.keys() - {cls for cls, _ in applied_operations} == {DecodeBoxes}


def list_used_names():
    """Return each attribute that a case reads: the `relu` of `F.relu` or of `x.relu`."""
    sources = (code for case in CASES.values() for code in (case.code, case.layer) if code)
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    return {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def test_every_name_that_pytorch_also_has_is_in_a_case(torch):
    pairs = [
        (scratchnet, torch),
        (Tensor, torch.Tensor),
        (nn, torch.nn),
        (nn.functional, torch.nn.functional),
    ]
    shared = {
        name
        for ours, theirs in pairs
        for name in dir(ours)
        if not name.startswith("_") and callable(getattr(ours, name)) and hasattr(theirs, name)
    }
    assert len(shared & list_used_names()) >= 150
    assert shared - list_used_names() == EXEMPT_NAMES
