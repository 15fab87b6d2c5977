import numpy as np
import pytest

from tests.backends.cuda.reference import PORTABLE, assert_exact, draw_normal


@pytest.mark.parametrize("p", [0.1, 0.75])
def test_dropout_draws_the_portable_masks_in_sequence(gpu, p):
    host_state = np.array([0xDEADBEEF, 7], np.uint32)
    rng_state = gpu.asarray(host_state)
    for shape in (7, 43), (0, 3), (1,), (401, 43):
        expected = PORTABLE.dropout_mask(shape, p, host_state)
        assert_exact(
            gpu, gpu.dropout(gpu.xp.ones(shape, np.float32), p, rng_state)[0], expected, np.float32
        )
    assert gpu.to_host(rng_state).tolist() == [0xDEADBEEF, 11]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(7, 43), (24, 301)], ids=["ragged", "vectors"])
def test_a_gradient_uses_its_own_mask_after_the_rng_state_has_advanced(gpu, rng, shape, dtype):
    host_state = np.array([5, 0], np.uint32)
    rng_state, x, grad = (
        gpu.asarray(host_state),
        draw_normal(rng, shape, dtype),
        draw_normal(rng, shape, dtype),
    )
    results = [gpu.dropout(gpu.asarray(x), 0.3, rng_state) for _ in range(2)]
    for y, backward_fn in results:
        mask = PORTABLE.dropout_mask(shape, 0.3, host_state)
        assert_exact(gpu, y, x * mask, dtype)
        assert_exact(gpu, backward_fn(gpu.asarray(grad)), grad * mask, dtype)
    assert gpu.to_host(rng_state).tolist() == [5, 2]
