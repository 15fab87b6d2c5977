"""The CPU's pooling, arithmetic and linear ops, compared with the portable back end in float64."""

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from scratchnet import get_backend
from scratchnet.backends import Window
from tests.backends.closeness import assert_close

CPU, PORTABLE = get_backend("cpu"), get_backend("portable")
POOL_2X2 = Window((2, 2), (2, 2))


@pytest.mark.parametrize("method", ["max_pool2d", "avg_pool2d"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(2, 12), st.integers(2, 12), st.integers(1, 9)),
    order=st.sampled_from("CF"),
    is_uniform_grad=st.booleans(),
)
@example(shape=(25, 32, 32, 32), order="C", is_uniform_grad=False)  # several chunks
def test_2x2_pool_matches_portable_exactly_with_ties(method, shape, order, is_uniform_grad):
    rng = np.random.default_rng(0)
    x = rng.integers(-1, 2, shape).astype(np.float32, order)
    y, backward_fn = getattr(CPU, method)(x, POOL_2X2)
    expected, expected_backward_fn = getattr(PORTABLE, method)(x.astype(np.float64), POOL_2X2)
    grad = rng.standard_normal(y.shape).astype(np.float32, order)
    grad = np.broadcast_to(grad[:, :1, :1] if is_uniform_grad else grad, y.shape)  # and read-only
    np.testing.assert_array_equal(y, expected.astype(np.float32), strict=True)
    np.testing.assert_array_equal(backward_fn(grad), expected_backward_fn(grad), strict=True)


@pytest.mark.parametrize("method", ["max_pool2d", "avg_pool2d"])
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(1, 12), st.integers(1, 12), st.integers(1, 9)),
    size=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    order=st.sampled_from("CF"),
)
@example(shape=(9, 40, 41, 64), size=(3, 3), stride=(2, 2), padding=(1, 1), order="C")
@example(shape=(2, 17, 17, 2), size=(16, 16), stride=(1, 1), padding=(0, 0), order="C")
def test_any_pool_matches_portable_with_ties(method, shape, size, stride, padding, order):
    padding = tuple(min(pad, side // 2) for pad, side in zip(padding, size, strict=True))
    assume(all(shape[1 + i] + 2 * padding[i] >= size[i] for i in range(2)))
    rng, window = np.random.default_rng(0), Window(size, stride, padding)
    x = rng.integers(-3, 1, shape).astype(np.float32, order)
    y, backward_fn = getattr(CPU, method)(x, window)
    expected, expected_backward_fn = getattr(PORTABLE, method)(x.astype(np.float64), window)
    grad = rng.standard_normal(y.shape).astype(np.float32, order)
    assert_close(y, expected, 1e-6)
    assert_close(backward_fn(grad), expected_backward_fn(grad.astype(np.float64)), 1e-6)
    assert y.dtype == backward_fn(grad).dtype == np.float32


def test_nan_wins_overlapping_windows_and_gets_no_gradient(rng):
    x, window = rng.standard_normal((2, 7, 7, 3), np.float32), Window((3, 3), (2, 2), (1, 1))
    x[0, 0, 0] = x[1, 3, 3, 1] = np.nan
    (y, backward_fn), (expected, expected_backward_fn) = (
        b.max_pool2d(x, window) for b in (CPU, PORTABLE)
    )
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(
        backward_fn(np.ones_like(y)), expected_backward_fn(np.ones_like(y))
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(5, 3), (1, 150, 151, 3), (37, 44, 45, 3)])
def test_arithmetic_per_channel_and_concatenation_are_exact(shape, order, rng):
    x = np.asarray(rng.standard_normal(shape), np.float32, order=order)
    values = rng.standard_normal(3, np.float32)
    np.testing.assert_array_equal(CPU.subtract(x, values), x - values, strict=True)
    np.testing.assert_array_equal(CPU.divide(x, values), x / values, strict=True)
    for parts, axis in ([x, x[..., :2], -x], -1), ([x, -x], 0):
        expected = np.concatenate(parts, axis)
        np.testing.assert_array_equal(CPU.concatenate(parts, axis), expected, strict=True)


@pytest.mark.parametrize("index", range(4))
def test_nan_wins_a_max_pool(index):
    x = np.where(np.arange(4) == index, np.nan, 1).astype(np.float32).reshape(1, 2, 2, 1)
    assert np.isnan(CPU.max_pool2d(x, POOL_2X2)[0]).all()


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4, 5), (21, 32, 32, 31)])
def test_sum_of_gradients_is_exact_for_any_strides(shape, rng):
    a = np.asarray(rng.standard_normal(shape), np.float32, order="F")
    b = np.broadcast_to(rng.standard_normal(shape[-1:], np.float32), shape)
    np.testing.assert_array_equal(CPU.add(a, b), a + b, strict=True)


@pytest.mark.parametrize(
    ("rows", "in_features", "out_features"), [(1, 7, 1), (5, 2100, 9), (2100, 33, 43)]
)
def test_linear_and_its_gradients_match_portable(rows, in_features, out_features, rng):
    shapes = (rows, out_features), (rows, in_features), (in_features, out_features), (out_features,)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    float64_arrays = [x.astype(np.float64) for x in arrays]
    actual = CPU.linear(*arrays[1:]), *CPU.linear_backward(*arrays[:3])
    expected = PORTABLE.linear(*float64_arrays[1:]), *PORTABLE.linear_backward(*float64_arrays[:3])
    for result, reference in zip(actual, expected, strict=True):
        assert_close(result, reference)
        assert result.dtype == np.float32
