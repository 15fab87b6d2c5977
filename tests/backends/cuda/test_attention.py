import numpy as np
import pytest

from tests.backends.cuda.reference import (
    PORTABLE,
    assert_close,
    draw_integers,
    draw_normal,
    to_float64,
    upload,
)

CASES = {
    "channels": (2, 49, 32),
    "three vectors": (3, 70, 24),
    "ragged channels": (2, 9, 5),
    "channels, split among blocks": (2, 530, 72),
    "positions": (37, 40, 1),
    "ragged positions": (9, 43, 1),
    "one position": (1, 1, 8),
}
SHAPES = pytest.mark.parametrize("shape", CASES.values(), ids=CASES)
DTYPES = pytest.mark.parametrize("dtype", [np.float16, np.float32])


@SHAPES
@DTYPES
@pytest.mark.parametrize("draw", [draw_normal, draw_integers], ids=["distinct", "ties"])
@pytest.mark.parametrize("with_maximum", [False, True])
def test_global_pool_and_its_gradient_match_the_portable_ones(
    gpu, rng, shape, dtype, draw, with_maximum
):
    x = draw(rng, shape, dtype) - 3  # negative, so that a maximum that starts at zero is wrong
    expected, portable_backward = PORTABLE.global_pool(*to_float64(x), with_maximum)
    y, backward_fn = gpu.global_pool(gpu.asarray(x), with_maximum)
    assert_close(gpu, y, expected, np.float32)
    grad = draw_normal(rng, y.shape)
    assert_close(gpu, backward_fn(gpu.asarray(grad)), portable_backward(*to_float64(grad)), dtype)


@SHAPES
@DTYPES
@pytest.mark.parametrize("with_residual", [False, True])
def test_gate_and_its_gradients_match_the_portable_ones(gpu, rng, shape, dtype, with_residual):
    x, logits = draw_normal(rng, shape, dtype), 3 * draw_normal(rng, (shape[0], 1, shape[2]))
    inputs = x, logits, draw_normal(rng, shape, dtype) if with_residual else None
    expected, portable_backward = PORTABLE.sigmoid_gate(*to_float64(*inputs))
    y, backward_fn = gpu.sigmoid_gate(*upload(gpu, *inputs))
    assert_close(gpu, y, expected, dtype)
    grad = draw_normal(rng, shape, dtype)
    actual, expected_grads = backward_fn(gpu.asarray(grad)), portable_backward(*to_float64(grad))
    assert_close(gpu, actual[0], expected_grads[0], dtype)
    assert_close(gpu, actual[1], expected_grads[1], np.float32)
    if with_residual:
        assert_close(gpu, actual[2], expected_grads[2], dtype)


def test_sums_that_would_overflow_float16_are_kept_in_float32(gpu):
    x = gpu.asarray(np.full((1, 64, 8), 60_000, np.float16))
    assert (gpu.to_host(gpu.global_pool(x, False)[0]) == 60_000).all()
    _, backward_fn = gpu.sigmoid_gate(x, gpu.asarray(np.zeros((1, 1, 8), np.float32)), None)
    assert_close(gpu, backward_fn(x)[1], np.full((1, 1, 8), 64 * 60_000**2 / 4), np.float32)


def test_a_saturated_gate_is_zero_or_one_and_has_no_gradient(gpu):
    x = gpu.asarray(np.ones((1, 1, 2), np.float16))
    y, backward_fn = gpu.sigmoid_gate(x, gpu.asarray(np.array([[[-1e4, 1e4]]], np.float32)), None)
    assert gpu.to_host(y).ravel().tolist() == [0, 1]
    assert gpu.to_host(backward_fn(x)[1]).ravel().tolist() == [0, 0]


def test_the_mean_the_maximum_and_the_gate_propagate_nan(gpu):
    x = gpu.asarray(np.array([1, np.nan, 3], np.float16).reshape(1, 3, 1))
    assert np.isnan(gpu.to_host(gpu.global_pool(x, True)[0])).all()
    y, _ = gpu.sigmoid_gate(x, gpu.asarray(np.zeros((1, 1, 1), np.float32)), x)
    assert np.isnan(gpu.to_host(y)).ravel().tolist() == [False, True, False]
