"""The CPU's transformer primitives and matrix products give the portable results in float64."""

import math

import numpy as np
import pytest

from scratchnet import get_backend
from scratchnet.backends.cpu import activation, attention, linear, parallel
from tests.backends.closeness import assert_close

CPU, PORTABLE = get_backend("cpu"), get_backend("portable")


@pytest.fixture(params=["whole", "split"])
def blocks(request, monkeypatch):
    """Also split small arrays as if they were large."""
    if request.param == "split":
        monkeypatch.setattr(activation, "BLOCK_SIZE", 100)
        monkeypatch.setattr(attention, "GROUP_SCORES", 150)
        monkeypatch.setattr(attention, "BLOCK_SCORES", 150)
        monkeypatch.setattr(attention, "MIN_PARALLEL_SCORES", 1)
        monkeypatch.setattr(attention, "MIN_BLOCK_QUERIES", 1)
        monkeypatch.setattr(attention, "MIN_PADDED_LENGTH", 6)
        monkeypatch.setattr(linear, "MAX_SERIAL_BLAS_MACS", 0)
        monkeypatch.setattr(linear, "MAX_SMALL_OPERAND_SIZE", 66)
        monkeypatch.setattr(linear, "MIN_PARALLEL_MACS", 1)
        monkeypatch.setattr(linear, "MAX_TILE_SIDE", 8)
        monkeypatch.setattr(linear, "SMALL_GEMM_MACS", 1000)
        monkeypatch.setattr(linear, "PANEL_WIDTH", 2)
        monkeypatch.setattr(linear, "MAX_PANEL_DEPTH", 4)
        monkeypatch.setattr(linear, "MAX_PANEL_TILE_ROWS", 15)
        monkeypatch.setattr(linear, "PANEL_TILE_SIZE", 90)
        monkeypatch.setattr(linear, "MIN_UNPREPARED_ROWS", 30)
        monkeypatch.setattr(linear, "has_small_gemm_kernels", lambda: True)
    linear.plan_tiles.cache_clear()
    yield
    linear.plan_tiles.cache_clear()


def draw(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def widen(x):
    return x.astype(np.float64) if getattr(x, "dtype", None) == np.float32 else x


def assert_matches_portable(name, *arguments, tolerance=2e-5):
    """Compare the primitive `name`, and its backward function if it returns one."""
    actual = getattr(CPU, name)(*arguments)
    expected = getattr(PORTABLE, name)(*map(widen, arguments))
    pairs = [(actual, expected)]
    if isinstance(actual, tuple) and callable(actual[1]):
        grad = draw(np.random.default_rng(123), *actual[0].shape)
        pairs = [(actual[0], expected[0]), *zip(actual[1](grad), expected[1](grad), strict=True)]
    elif isinstance(actual, tuple):
        pairs = zip(actual, expected, strict=True)
    for index, (ours, reference) in enumerate(pairs):
        assert (ours is None) == (reference is None)
        if ours is not None:
            assert ours.dtype == np.float32
            assert_close(ours, reference, tolerance, f"result {index}")


def draw_heads(rng, batch_size, head_count, query_count, key_count):
    """Query, key and value as the strided views that a projection gives."""
    sizes = (query_count, 8), (key_count, 8), (key_count, 6)
    return [draw(rng, batch_size, n, head_count, size).swapaxes(1, 2) for n, size in sizes]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("mask_kind", [None, "padding", "additive"])
@pytest.mark.parametrize("shape", [(5, 2, 4, 5), (1, 5, 7, 9), (2, 2, 41, 11), (1, 1, 13, 37)])
def test_attention_matches(blocks, rng, shape, mask_kind, is_causal):
    batch_size, head_count, query_count, key_count = shape
    additive = draw(rng, 1, head_count, query_count, key_count)
    additive[0, 0, 2] = additive[..., 1] = -math.inf
    masks = {"padding": rng.random((batch_size, 1, 1, key_count)) < 0.7, "additive": additive}
    mask = masks.get(mask_kind)
    assert_matches_portable("attention", *draw_heads(rng, *shape), mask, is_causal, 0.3)


@pytest.mark.parametrize("exponential", [(np.exp, 1.0), (np.exp2, math.log2(math.e))])
@pytest.mark.parametrize("offset", [-150, -35, 35, 150])
def test_attention_ignores_an_offset_of_all_scores(rng, monkeypatch, offset, exponential):
    monkeypatch.setattr(attention, "select_exponential", lambda: exponential)
    query, key, value = draw_heads(rng, 1, 2, 6, 9)
    query[..., 0], key[..., 0] = offset / 3, 10
    expected, _ = PORTABLE.attention(query[..., 1:], key[..., 1:], value, None, False, 0.3)
    assert_close(CPU.attention(query, key, value, None, False, 0.3)[0], expected, 1e-4)


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_masked_value_has_no_effect_however_large(rng, is_causal):
    query, key, value = draw_heads(rng, 1, 2, 6, 9)
    mask = None if is_causal else (np.arange(9) < 6).reshape(1, 1, 1, 9)
    expected, _ = CPU.attention(query, key, value, mask, is_causal, 1)
    value[:, :, 5 if is_causal else 6 :] = 1e30
    actual, _ = CPU.attention(query, key, value, mask, is_causal, 1)
    assert np.array_equal(actual[:, :, :5], expected[:, :, :5])


def test_a_nan_query_spoils_only_its_own_row(rng):
    query, key, value = draw_heads(rng, 1, 1, 4, 5)
    query[0, 0, 2, 0] = math.nan
    y, _ = CPU.attention(query, key, value, None, False, 1)
    assert np.isnan(y[0, 0]).all(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("has_weight", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_layer_norm_matches(blocks, rng, has_weight, has_bias):
    weight, bias = (draw(rng, 24) if is_given else None for is_given in (has_weight, has_bias))
    assert_matches_portable("layer_norm", draw(rng, 24, 19).T + 20, weight, bias, 1e-3)


@pytest.mark.parametrize("shape", [(5, 6, 4), (1, 33, 12), (2, 64, 4), (3, 200, 4)])
@pytest.mark.parametrize("group_count", [1, 2, 4])
@pytest.mark.parametrize("is_affine", [False, True])
def test_group_norm_matches(blocks, rng, shape, group_count, is_affine):
    weight, bias = draw(rng, 2, shape[2]) if is_affine else (None, None)
    assert_matches_portable("group_norm", draw(rng, *shape) + 20, group_count, weight, bias, 1e-3)


def test_softmax_matches(blocks, rng):
    x = 50 * draw(rng, 3, 11, 7).swapaxes(1, 2)
    assert_matches_portable("softmax", x, 2)
    assert_matches_portable("softmax_backward", draw(rng, *x.shape), CPU.softmax(x / 50, 2), 2)


@pytest.mark.parametrize("backend", [CPU, PORTABLE])
def test_gelu_has_the_accuracy_of_float32(backend):
    x = np.float32([*np.linspace(-12, 12, 4001), -1e15, 1e15, 1e-30])
    expected = np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    assert (abs(backend.gelu(x, "none") - expected) <= 4e-7 * abs(x)).all()


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_matches(blocks, rng, approximate):
    x = 3 * draw(rng, 17, 23).T
    assert_matches_portable("gelu", x, approximate, tolerance=1e-6)
    assert_matches_portable("gelu_backward", draw(rng, 23, 17), x, approximate, tolerance=2e-6)


@pytest.mark.parametrize("shape", [(37, 5, 12), (37, 9, 12), (21, 9, 70)])
@pytest.mark.parametrize("activation_name", [None, "relu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("has_residual", [False, True])
def test_fused_linear_matches(blocks, rng, shape, activation_name, has_bias, has_residual):
    row_count, in_features, out_features = shape
    x, weight = draw(rng, row_count, in_features), draw(rng, in_features, out_features)
    bias = draw(rng, out_features) if has_bias else None
    residual = draw(rng, row_count, out_features) if has_residual else None
    assert_matches_portable("fused_linear", x, weight, bias, activation_name, residual)


@pytest.mark.parametrize("row_count", [0, 1, 13, 47])
def test_a_prepared_weight_gives_the_same_product(blocks, rng, row_count):
    x, weight, bias = draw(rng, row_count, 150), draw(rng, 150, 128), draw(rng, 128)
    prepared = CPU.prepare_weight(weight)
    np.testing.assert_allclose(CPU.linear(x, weight, bias), widen(x) @ weight + bias, atol=1e-4)
    if prepared is not None:
        assert ("panels" in vars(prepared)) == (row_count >= linear.MIN_PREPARED_ROWS)


def test_panels_are_released_with_the_result_of_prepare_weight(blocks, rng):
    x, weight = draw(rng, 20, 8), draw(rng, 8, 64)
    prepared = CPU.prepare_weight(weight)
    CPU.linear(x, weight, None)
    del prepared
    weight[...] = 0
    assert not CPU.linear(x, weight, None).any()


def test_linear_backward_matches(blocks, rng):
    assert_matches_portable(
        "linear_backward", draw(rng, 39, 30), draw(rng, 39, 8), draw(rng, 8, 30)
    )


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((), ()), ((2, 3), ()), ((), (3,)), ((1, 1), (1,)), ((1, 5), (1, 5)), ((3, 1), (1, 2))],
)
def test_matmul_broadcasts(blocks, rng, a_batch, b_batch):
    assert_matches_portable("matmul", draw(rng, *a_batch, 6, 11).mT, draw(rng, *b_batch, 6, 13))


def test_matmul_refuses_a_left_operand_that_is_too_narrow(rng):
    with pytest.raises(ValueError, match=r"\(600, 100\) and \(200, 64\)"):
        CPU.matmul(draw(rng, 600, 100), draw(rng, 200, 64))


def test_results_are_the_same_on_one_thread(blocks, rng, monkeypatch):
    heads, x, weight = draw_heads(rng, 2, 3, 20, 17), draw(rng, 40, 24), draw(rng, 24, 50)

    def run():
        y, backward_fn = CPU.attention(*heads, None, False, 0.3)
        z, norm_backward_fn = CPU.layer_norm(x, x[0], x[1], 1e-5)
        product = CPU.fused_linear(x, weight, weight[0], "gelu", None)
        return [y, *backward_fn(y), z, *norm_backward_fn(x), product]

    expected = run()
    monkeypatch.setattr(parallel.get_thread_pool(), "size", 1)
    assert all(map(np.array_equal, run(), expected))


def test_a_large_dropout_mask_has_the_portable_bits():
    states = np.array([[7, 3], [7, 3]], np.uint32)
    mask = CPU.dropout_mask((301, 499), 0.1, states[0])
    assert np.array_equal(mask, PORTABLE.dropout_mask((301, 499), 0.1, states[1]))
    assert states.tolist() == [[7, 4], [7, 4]]
