"""Fused attention, against the portable primitive in float64."""

import numpy as np
import pytest

from tests.backends.closeness import assert_close
from tests.backends.cuda.reference import PORTABLE, draw_normal, to_float64, upload
from tests.emulator import create_emulated_backend, streams

# The weights, their gradients and the results are each rounded to float16.
TOLERANCE = 3 * float(np.finfo(np.float16).eps) / 2


def draw_inputs(rng, query_count, key_count, key_size=32, value_size=32, heads=(1, 2)):
    """Return the query, the key, the value and the output's gradient."""
    lengths = query_count, key_count, key_count, query_count
    sizes = key_size, key_size, value_size, value_size
    return [
        draw_normal(rng, (*heads, *shape), np.float16) for shape in zip(lengths, sizes, strict=True)
    ]


def run_attention(backend, inputs, mask=None, is_causal=False):
    """Return the output and the three gradients, on the host."""
    *operands, grad = inputs
    y, backward_fn = backend.attention(*operands, mask, is_causal, 0.2)
    return [*map(backend.to_host, (y, *backward_fn(grad)))]


def check_attention(gpu, inputs, mask=None, is_causal=False):
    results = run_attention(gpu, upload(gpu, *inputs), *upload(gpu, mask), is_causal)
    expected = run_attention(PORTABLE, to_float64(*inputs), mask, is_causal)
    for actual, reference in zip(results, expected, strict=True):
        assert_close(actual, reference, TOLERANCE, floor=0.01)
    return results


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [(1, 1), (64, 128), (197, 150, 64, 64), (5, 140, 8, 24), (131, 33, 56, 16)],
    ids=str,
)
def test_ragged_lengths_and_head_sizes(gpu, rng, sizes, is_causal):
    results = check_attention(gpu, draw_inputs(rng, *sizes), None, is_causal)
    assert {result.dtype for result in results} == {np.dtype(np.float16)}


@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 70), (1, 3, 67, 70), (2, 3, 67, 1)], ids=str)
@pytest.mark.parametrize("is_boolean", [False, True])
def test_masks_broadcast(gpu, rng, mask_shape, is_boolean):
    mask = np.where(rng.random(mask_shape) < 0.3, -np.inf, draw_normal(rng, mask_shape))
    inputs = draw_inputs(rng, 67, 70, heads=(2, 3))
    check_attention(gpu, inputs, np.isfinite(mask) if is_boolean else mask, is_causal=is_boolean)


def test_a_fully_masked_tile_or_row_adds_nothing(gpu, rng):
    mask = np.ones((1, 1, 3, 140), bool)
    mask[..., 0, :], mask[..., 1, :130], mask[..., 2, 60:] = False, False, False
    y, query_grad, _, _ = check_attention(gpu, draw_inputs(rng, 3, 140), mask)
    assert not y[:, :, 0].any() and not query_grad[:, :, 0].any()


def test_a_row_of_the_lowest_finite_mask_has_uniform_weights(gpu, rng):
    mask = np.full((1, 1, 1, 70), np.finfo(np.float32).min)
    check_attention(gpu, draw_inputs(rng, 3, 70), mask)


@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout_draws_the_portable_mask_and_advances_its_state(gpu, rng, is_causal):
    *inputs, grad = draw_inputs(rng, 70, 75, heads=(2, 2))

    def run(backend, dtype):
        *operands, output_grad = (backend.asarray(x, dtype) for x in (*inputs, grad))
        rng_state = backend.asarray(np.uint32([5, 7]))
        y, backward_fn = backend.attention(*operands, None, is_causal, 0.2, (0.3, rng_state))
        results = [*map(backend.to_host, (y, *backward_fn(output_grad)))]
        assert backend.to_host(rng_state).tolist() == [5, 8]
        return results

    for actual, expected in zip(run(gpu, np.float16), run(PORTABLE, np.float64), strict=True):
        assert_close(actual, expected, TOLERANCE)


def test_large_scores_do_not_overflow(gpu, rng):
    query, key, value, grad = draw_inputs(rng, 20, 130)
    query[..., 0], key[..., 0] = 64, np.where(np.arange(130) < 70, -16, 16)  # scores near ±200
    inputs = query, key, value, grad
    y, *grads = run_attention(gpu, upload(gpu, *inputs))
    assert_close(y, run_attention(PORTABLE, to_float64(*inputs))[0], TOLERANCE)
    assert all(np.isfinite(grad).all() for grad in grads)


def test_heads_of_one_projection_are_read_in_place_and_merge_without_a_copy(rng):
    gpu, packed = create_emulated_backend(), draw_normal(rng, (2, 9, 4, 3, 32), np.float16)
    inputs, host_inputs = ([*x.transpose(2, 0, 3, 1, 4)] for x in (gpu.asarray(packed), packed))
    launch_count = streams.traffic.launches
    y, backward_fn = gpu.attention(*inputs[:3], None, False, 0.2)
    results = y, *backward_fn(inputs[3])
    assert streams.traffic.launches - launch_count == 3
    expected = run_attention(gpu, upload(gpu, *map(np.ascontiguousarray, host_inputs)))
    for result, reference in zip(results, expected, strict=True):
        assert result.swapaxes(1, 2).flags.c_contiguous
        np.testing.assert_array_equal(gpu.to_host(result), reference)


def test_unaligned_reversed_broadcast_and_float32_inputs(gpu, rng):
    query, key, value, grad = draw_inputs(rng, 9, 11, 40, 32)
    query, key = gpu.asarray(query)[..., 1:33], gpu.asarray(key)[:, :, ::-1, 8:]
    value = gpu.xp.broadcast_to(gpu.asarray(value[:, :1]), value.shape)
    inputs = query, key, value, gpu.asarray(grad, np.float32)
    copies = [gpu.asarray(np.array(gpu.to_host(x), np.float16, order="C")) for x in inputs]
    np.testing.assert_equal(run_attention(gpu, inputs), run_attention(gpu, copies))


@pytest.mark.parametrize("head_size", [12, 72])
def test_other_head_sizes_are_composed_in_a_graph(gpu, rng, head_size):
    inputs = draw_inputs(rng, 5, 7, head_size, head_size)
    *_, expected = check_attention(gpu, inputs, None, is_causal=True)

    def compute_value_gradient(query, key, value, grad):
        return gpu.attention(query, key, value, None, True, 0.2)[1](grad)[2]

    replay = gpu.capture_graph(compute_value_gradient, arrays := upload(gpu, *inputs))
    np.testing.assert_array_equal(gpu.to_host(replay(*arrays)), expected)


def test_the_order_of_blocks_and_warps_changes_no_bit(rng):
    inputs, gpus = draw_inputs(rng, 130, 130), [create_emulated_backend(seed=i) for i in (1, 2)]
    np.testing.assert_equal(*(run_attention(gpu, upload(gpu, *inputs)) for gpu in gpus))


def test_turing_loads_through_registers(rng):
    check_attention(
        create_emulated_backend(architecture=75), draw_inputs(rng, 130, 150), None, True
    )
