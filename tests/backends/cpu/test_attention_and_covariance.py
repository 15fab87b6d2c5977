"""The CPU's attention and covariance ops, compared with the portable back end in float64."""

import numpy as np
import pytest

from scratchnet import get_backend
from tests.backends.closeness import assert_close

pytestmark = pytest.mark.usefixtures("one_blas_thread")

CPU, PORTABLE = get_backend("cpu"), get_backend("portable")
SHAPES = [(1, 1, 1), (3, 35, 7), (9, 784, 64), (5, 13, 1), (7000, 64, 1)]


def assert_matches_portable(primitive, arguments, rng, order="C"):
    """Compare the output and every gradient. Read-only inputs make any write to them an error."""

    def cast(x, dtype):
        if not isinstance(x, np.ndarray):
            return x
        x = x.astype(np.float32).astype(dtype, order)
        x.flags.writeable = False
        return x

    y, backward_fn = getattr(CPU, primitive)(*(cast(x, np.float32) for x in arguments))
    expected_y, expected_backward_fn = getattr(PORTABLE, primitive)(
        *(cast(x, np.float64) for x in arguments)
    )
    grad = rng.standard_normal(y.shape)
    grads = backward_fn(cast(grad, np.float32)), expected_backward_fn(cast(grad, np.float64))
    pairs = zip(*grads, strict=True) if isinstance(grads[0], tuple) else [grads]
    for actual, expected in (y, expected_y), *pairs:
        assert_close(actual, expected)
        assert actual.dtype == np.float32


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("with_maximum", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_global_pool_matches_portable_with_ties(shape, with_maximum, order, rng):
    assert_matches_portable("global_pool", [rng.integers(-9, 9, shape), with_maximum], rng, order)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_sigmoid_gate_matches_portable(shape, with_residual, order, rng):
    x, logits = rng.uniform(-1, 1, shape), 3 * rng.standard_normal((shape[0], 1, shape[2]))
    residual = rng.choice([-1.5, 1.5], shape) if with_residual else None  # far from ReLU's kink
    assert_matches_portable("sigmoid_gate", [x, logits, residual], rng, order)


@pytest.mark.parametrize("shape", [(1, 2, 3), (70, 9, 40), (5, 90, 24), (3, 196, 256)])
def test_covariance_sqrt_matches_portable(shape, rng):
    assert_matches_portable("covariance_sqrt", [np.maximum(rng.standard_normal(shape), -0.5)], rng)


def test_covariance_sqrt_works_without_numpys_private_solver(rng, monkeypatch):
    monkeypatch.delattr(np.linalg, "_umath_linalg")
    assert_matches_portable("covariance_sqrt", [rng.standard_normal((3, 9, 12))], rng)


def test_batched_matmul_matches_numpy(rng):
    a, b = rng.standard_normal((2, 37, 50, 60), np.float32)
    assert_close(CPU.matmul(a, b.swapaxes(1, 2)), a.astype(np.float64) @ b.swapaxes(1, 2))
