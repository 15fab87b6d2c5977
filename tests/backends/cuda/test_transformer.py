"""Layer norm, softmax, GELU and matmul, against the portable primitives in float64."""

import numpy as np
import pytest

from scratchnet import Tensor, nn
from tests.backends.cuda.reference import (
    PORTABLE,
    assert_close,
    assert_exact,
    draw_integers,
    draw_normal,
    to_float64,
    upload,
)

DTYPES = np.float16, np.float32


# One thread, part of a warp, a warp and a block for each row; then rows that blocks split.
@pytest.mark.parametrize("shape", [(300, 3), (37, 24), (9, 387), (3, 4104), (1100, 40)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_layer_norm_and_its_gradients(gpu, rng, shape, dtype):
    x, grad = draw_normal(rng, (2, *shape), dtype)
    weight, bias = draw_normal(rng, (2, shape[1]))
    y, backward_fn = gpu.layer_norm(*upload(gpu, x, weight, bias), 1e-3)
    expected, expected_backward_fn = PORTABLE.layer_norm(*to_float64(x, weight, bias), 1e-3)
    assert_close(gpu, y, expected, dtype)
    pairs = backward_fn(gpu.asarray(grad)), expected_backward_fn(*to_float64(grad))
    for result in zip(*pairs, (dtype, np.float32, np.float32), strict=True):
        assert_close(gpu, *result)


@pytest.mark.parametrize(("has_weight", "has_bias"), [(False, False), (True, False), (False, True)])
def test_layer_norm_returns_no_gradient_for_an_absent_parameter(gpu, rng, has_weight, has_bias):
    x, grad = draw_normal(rng, (2, 24, 5)).swapaxes(1, 2)
    parameters = [draw_normal(rng, 24) if exists else None for exists in (has_weight, has_bias)]
    y, backward_fn = gpu.layer_norm(*upload(gpu, x, *parameters), 1e-5)
    expected, expected_backward_fn = PORTABLE.layer_norm(*to_float64(x, *parameters), 1e-5)
    results = y, *backward_fn(gpu.asarray(grad))
    for actual, reference in zip(results, (expected, *expected_backward_fn(grad)), strict=True):
        if reference is None:
            assert actual is None
        else:
            assert_close(gpu, actual, reference, np.float32)


def test_a_large_mean_does_not_cancel_the_variance(gpu):
    x = np.tile(np.float32([9999, 10001]), (2, 32))
    y, _ = gpu.layer_norm(gpu.asarray(x), None, None, 0)
    assert_exact(gpu, y, x - 10000, np.float32)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((70, 3), 1), ((3, 3, 197), 2), ((2, 1100), 1), ((3, 21, 5), 1), ((3, 4100), 0), ((1,), 0)],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_softmax_and_its_gradient_along_any_axis(gpu, rng, shape, axis, dtype):
    x, grad = draw_normal(rng, (2, *shape), dtype)
    y = gpu.softmax(gpu.asarray(x + 100), axis)
    assert_close(gpu, y, PORTABLE.softmax(*to_float64(x + 100), axis), dtype)
    expected = PORTABLE.softmax_backward(*to_float64(grad, gpu.to_host(y)), axis)
    assert_close(gpu, gpu.softmax_backward(gpu.asarray(grad), y, axis), expected, dtype)


def test_a_row_of_negative_infinity_is_nan_unless_it_is_of_attention_scores(gpu):
    x = gpu.asarray(np.float32([[-np.inf, -np.inf], [-np.inf, 0], [np.nan, -np.inf]]))
    for y, first in (gpu.softmax(x, 1), np.nan), (gpu.masked_softmax(x, None, False), 0):
        np.testing.assert_array_equal(gpu.to_host(y), [[first, first], [0, 1], [np.nan, np.nan]])


@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 7), (3, 5, 7), (5, 1)])
@pytest.mark.parametrize("mask_dtype", [bool, np.float16])
@pytest.mark.parametrize("is_causal", [False, True])
def test_masked_softmax_broadcasts_its_mask(gpu, rng, mask_shape, mask_dtype, is_causal):
    scores, mask = (
        draw_normal(rng, (2, 3, 5, 7)),
        rng.integers(2, size=mask_shape).astype(mask_dtype),
    )
    y = gpu.masked_softmax(gpu.asarray(scores), gpu.asarray(mask)[::-1], is_causal)
    expected = PORTABLE.masked_softmax(*to_float64(scores), mask[::-1], is_causal)
    assert_close(gpu, y, expected, np.float32)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gelu_and_its_gradient(gpu, rng, approximate, dtype):
    x, grad = np.linspace(-12, 12, 200, dtype=dtype), draw_normal(rng, 200, dtype)
    expected = PORTABLE.gelu(*to_float64(x), approximate)
    assert_close(gpu, gpu.gelu(gpu.asarray(x), approximate), expected, dtype)
    expected = PORTABLE.gelu_backward(*to_float64(grad, x), approximate)
    assert_close(gpu, gpu.gelu_backward(*upload(gpu, grad, x), approximate), expected, dtype)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5, 7), (7, 3)),
        ((2, 3, 70, 9), (1, 9, 66)),
        ((5, 8), (3, 8, 4)),
        ((2, 1, 5, 6), (3, 6, 7)),
        ((2, 3, 1001), (2, 1001, 4)),  # split-K
    ],
)
@pytest.mark.parametrize("dtypes", [DTYPES, (np.float16, np.float16)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_matmul_broadcasts_and_promotes_in_a_graph(
    gpu, rng, a_shape, b_shape, dtypes, is_transposed
):
    a, b = map(draw_integers, (rng, rng), (a_shape, b_shape), dtypes)
    operands = [gpu.asarray(x.mT.copy()).mT if is_transposed else gpu.asarray(x) for x in (a, b)]
    gpu.matmul(*operands)
    product = gpu.capture_graph(lambda: gpu.matmul(*operands), [])()
    assert_exact(gpu, product, np.matmul(*to_float64(a, b)), np.result_type(*dtypes))


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize(
    ("out_features", "has_residual", "dtype"),
    [
        (40, False, np.float16),
        (40, True, np.float32),
        (16, False, np.float32),
        (21, True, np.float32),
    ],
)
def test_only_a_token_layer_that_widens_returns_float16(
    gpu, rng, activation, out_features, has_residual, dtype
):
    x, weight = draw_integers(rng, (70, 19)) / 4, draw_integers(rng, (19, out_features))
    bias = draw_normal(rng, out_features)
    residual = draw_normal(rng, (70, out_features)) if has_residual else None
    y = gpu.fused_linear(*upload(gpu, x, weight, bias), activation, *upload(gpu, residual))
    expected = PORTABLE.fused_linear(*to_float64(x, weight, bias), activation, residual)
    assert_close(gpu, y, expected, dtype)


def test_logits_of_feature_vectors_stay_float32(gpu):
    layer = nn.Linear(16, 40).to(gpu)
    vectors, tokens = (
        Tensor(np.ones(shape, np.float32), backend=gpu) for shape in [(2, 16), (1, 2, 16)]
    )
    assert (layer(vectors).dtype, layer(tokens).dtype) == (np.float32, np.float16)
