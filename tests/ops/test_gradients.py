import numpy as np
import pytest

from scratchnet import Tensor, gradcheck, no_grad
from tests.backends.closeness import assert_close
from tests.ops.cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name, rng):
    assert gradcheck(CASES[name].run, *CASES[name].make_arrays(rng)) <= 1e-6


@pytest.mark.parametrize("name", [name for name in CASES if len(CASES[name].inputs) > 1])
def test_gradient_is_the_same_whichever_other_inputs_need_one(name, backend, rng):
    case, arrays = CASES[name], CASES[name].make_arrays(rng)

    def gradients(grad_indices):
        inputs = [Tensor(x, i in grad_indices, backend) for i, x in enumerate(arrays)]
        output = case.run(*inputs)
        output.backward(np.random.default_rng(1).standard_normal(output.shape))
        return [x.grad for x in inputs]

    for index, together in enumerate(gradients(range(len(arrays)))):
        alone = gradients([index])
        assert_close(alone.pop(index).numpy(), together.numpy())
        assert alone == [None] * len(alone)


@pytest.mark.parametrize("name", CASES)
def test_value_is_the_same_with_no_gradient_and_stays_float32(name, backend, rng):
    inputs = [Tensor(x, True, backend) for x in CASES[name].make_arrays(rng)]
    with no_grad():
        plain = CASES[name].run(*inputs)
    assert not plain.requires_grad
    assert plain.dtype == (np.float64 if name == "cast" else np.float32)
    assert_close(plain.numpy(), CASES[name].run(*inputs).numpy())
