"""Each case's gradients match finite differences."""

import numpy as np
import pytest

import scratchnet
from scratchnet import Tensor, concatenate, get_backend, gradcheck
from tests.conformance.catalog import CASES

PORTABLE = get_backend("portable")


def is_differentiable(case):
    """Whether an output has a gradient, and isn't rounded to float32 on the way."""
    tensors = case.create_tensors(generate_float64_arrays(case), PORTABLE)
    outputs = case.run(scratchnet, case.create_layer(PORTABLE, np.float64), tensors)
    return any(y.requires_grad and y.dtype == np.float64 for y in outputs)


def generate_float64_arrays(case):
    arrays = case.generate_arrays().items()
    return {key: x.astype(np.float64) if x.dtype.kind == "f" else x for key, x in arrays}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if is_differentiable(case)])
def test_gradients_match_finite_differences(name):
    case = CASES[name]
    arrays = generate_float64_arrays(case)
    keys = [key for key, spec in case.inputs.items() if spec.requires_grad]

    def run(*leaves):
        layer = case.create_layer(PORTABLE, np.float64)
        for parameter, leaf in zip(layer.parameters(), leaves[len(keys) :], strict=True):
            parameter.data, parameter.node = leaf.data, leaf.node
        tensors = {key: Tensor(array, backend=PORTABLE) for key, array in arrays.items()}
        outputs = case.run(scratchnet, layer, tensors | dict(zip(keys, leaves, strict=False)))
        return concatenate([y.reshape(-1) for y in outputs if y.dtype == np.float64])

    parameters = case.create_layer(PORTABLE, np.float64).parameters()
    assert gradcheck(run, *(arrays[key] for key in keys), *parameters) <= 1e-6
