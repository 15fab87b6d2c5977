"""Arrays large enough to be split into chunks, compared with the portable back end in float64."""

import numpy as np
import pytest

from scratchnet import Tensor, get_backend
from tests.backends.closeness import assert_close

FUNCTIONS = {
    "relu": lambda x, y: x.relu(),
    "leaky": lambda x, y: x.relu(0.1),
    "sigmoid": lambda x, y: x.sigmoid(),
    "tanh": lambda x, y: x.tanh(),
    "silu": lambda x, y: x * x.sigmoid(),
    "operators": lambda x, y: (x * y - x) / (y * y + 1) + y,
    "per channel": lambda x, y: x * y.reshape(-1, x.shape[-1])[0],
    "transposed": lambda x, y: (x.permute(*range(x.ndim)[::-1]) * 2).relu().sigmoid(),
}


@pytest.mark.parametrize("shape", [(300_007,), (3, 37, 41, 67)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_match_portable(name, shape, rng):
    x, y, grad = rng.standard_normal((3, *shape), np.float32)
    results = []
    for device, dtype in ("cpu", np.float32), ("portable", np.float64):
        inputs = [Tensor(array.astype(dtype), True, get_backend(device)) for array in (x, y)]
        output = FUNCTIONS[name](*inputs)
        output.backward(grad.reshape(output.shape))
        assert output.dtype == inputs[0].grad.dtype == dtype
        results.append((output.numpy(), inputs[0].grad.numpy()))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_sigmoid_is_precise_far_from_zero_and_never_warns():
    x = np.linspace(-200, 200, 100_001, dtype=np.float32)
    with np.errstate(all="raise"):
        actual = get_backend("cpu").sigmoid(x)
    np.testing.assert_allclose(actual, 1 / (1 + np.exp(-x.astype(float))), 1e-6, 1e-37)


@pytest.mark.parametrize("sign", [1, -1])
def test_relu_passes_the_gradient_at_nan_of_either_sign(sign):
    """On x86, inf − inf is the NaN whose sign bit is set."""
    x = Tensor(np.copysign(np.full(70_001, np.nan, np.float32), sign), True, get_backend("cpu"))
    x.relu().backward(grad := np.full(x.shape, 0.3, np.float32))
    np.testing.assert_array_equal(x.grad.numpy(), grad)
