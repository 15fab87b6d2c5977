"""SiLU, Mish and LogSigmoid on every back end, against their definitions in float64."""

import numpy as np
import pytest

from scratchnet import Tensor, nn

DEFINITIONS = {
    nn.SiLU: lambda x: x * np.exp(-np.logaddexp(0, -x)),
    nn.Mish: lambda x: x * np.tanh(np.logaddexp(0, x)),
    nn.LogSigmoid: lambda x: -np.logaddexp(0, -x),
}


def run_activation(layer_type, values, backend):
    """Return the values and the derivatives."""
    x = Tensor(values, True, backend)
    y = layer_type()(x)
    y.backward(np.ones_like(values))
    assert y.dtype == x.grad.dtype == values.dtype
    return y.numpy(), x.grad.numpy()


@pytest.mark.parametrize("layer_type", DEFINITIONS)
@pytest.mark.parametrize("count", [101, 70_001], ids=["plain", "chunked"])
def test_values_and_derivatives_match_the_definition(layer_type, count, backend):
    values, definition = np.linspace(-60, 60, count, dtype=np.float32), DEFINITIONS[layer_type]
    y, derivatives = run_activation(layer_type, values, backend)
    x = values.astype(np.float64)
    np.testing.assert_allclose(y, definition(x), rtol=2e-6)
    expected = (definition(x + 1e-5) - definition(x - 1e-5)) / 2e-5
    np.testing.assert_allclose(derivatives, expected, atol=4e-6)


@pytest.mark.parametrize("layer_type", DEFINITIONS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("repeats", [1, 20_000], ids=["plain", "chunked"])
def test_extreme_inputs_give_the_asymptotes(layer_type, dtype, repeats, backend):
    largest = np.finfo(dtype).max
    values = np.tile(np.array([-largest, -200, 200, largest], dtype), repeats)
    y, derivatives = run_activation(layer_type, values, backend)
    is_linear = values < 0 if layer_type is nn.LogSigmoid else values > 0
    np.testing.assert_array_equal(y, values * is_linear)
    np.testing.assert_array_equal(derivatives, is_linear)


@pytest.mark.parametrize("layer_type", DEFINITIONS)
def test_integers_are_promoted_and_nan_is_propagated(layer_type, backend):
    y = layer_type()(Tensor(np.array([0, 3, 200], np.uint8), backend=backend))
    np.testing.assert_allclose(
        y.numpy(), DEFINITIONS[layer_type](np.array([0, 3, 200.0])), 1e-6, 1e-30
    )
    assert np.isnan(layer_type()(Tensor([np.nan], backend=backend)).numpy()).all()
