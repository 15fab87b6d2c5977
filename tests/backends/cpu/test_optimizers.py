"""The CPU's optimizer steps are the portable ones on chunks, so they are bitwise equal."""

import itertools

import numpy as np
import pytest

from scratchnet import get_backend
from scratchnet.backends.cpu.optimizers import OPTIMIZER_CHUNK_SIZE

CPU, PORTABLE = get_backend("cpu"), get_backend("portable")


def apply_sgd(
    backend, weights, grads, momentum_buffer, exp_avg_sq, step_count, *scalars, **settings
):
    """Take the arguments of `apply_adamw`, and ignore the state that SGD doesn't have."""
    backend.sgd_update(
        weights, grads, momentum_buffer, *scalars, momentum=0.9, nesterov=True, **settings
    )


def apply_plain_sgd(backend, *arrays, **settings):
    backend.sgd_update(*arrays[:3], *arrays[5:], momentum=0.5, nesterov=False, **settings)


def apply_rmsprop(backend, *arrays, **settings):
    backend.rmsprop_update(*arrays[:4], *arrays[5:], alpha=0.9, eps=1e-8, momentum=0.5, **settings)


def apply_adamw(backend, *arrays, **settings):
    backend.adamw_update(*arrays, betas=(0.9, 0.99), eps=1e-8, **settings)


def apply_adam(backend, *arrays, **settings):
    apply_adamw(backend, *arrays, is_decoupled=False, **settings)


@pytest.mark.parametrize("inv_scale", [None, np.float32(0.5), np.float32(0)])
@pytest.mark.parametrize("count", [7, 3 * OPTIMIZER_CHUNK_SIZE + 5])
@pytest.mark.parametrize(
    "update", [apply_sgd, apply_plain_sgd, apply_adam, apply_adamw, apply_rmsprop]
)
def test_steps_equal_portable(update, count, inv_scale, rng):
    initial, lr, results = rng.random((4, count), np.float32), np.float32(0.1), []
    for backend in CPU, PORTABLE:
        state = [*initial.copy(), np.zeros((), np.float32)]
        for _ in range(2):
            update(backend, *state, lr, inv_scale, weight_decay=0.1, decayed_count=count * 3 // 5)
        results.append(state)
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture
def gradients(rng):
    large = rng.random((17, OPTIMIZER_CHUNK_SIZE), np.float32)
    return [large[0, :5], large.T, np.ones((), np.float32), large[:0], large[::2, 3:9]]


def test_any_slice_of_gathered_gradients_equals_the_flat_copy(gradients):
    gathered, flat = CPU.gather_gradients(gradients), PORTABLE.gather_gradients(gradients)
    bounds = 0, 3, 5, 9, len(flat) - 55, len(flat) - 54, len(flat)
    for start, stop in itertools.combinations_with_replacement(bounds, 2):
        np.testing.assert_array_equal(gathered[start:][: stop - start], flat[start:stop])


@pytest.mark.parametrize("max_norm", [2, 1e6])
def test_clipping_matches_portable(gradients, max_norm):
    actual, norm = CPU.clip_gradient_norm(gradients, max_norm, 2, None)
    expected, expected_norm = PORTABLE.clip_gradient_norm(gradients, max_norm, 2, None)
    np.testing.assert_allclose(norm, expected_norm, rtol=1e-5, strict=True)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5, strict=True)


def test_flatten_arrays_keeps_order_for_any_strides(gradients):
    np.testing.assert_array_equal(
        CPU.flatten_arrays(gradients), PORTABLE.flatten_arrays(gradients), strict=True
    )
