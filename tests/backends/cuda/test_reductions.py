import numpy as np
import pytest

from tests.backends.cuda.reference import (
    PORTABLE,
    assert_close,
    assert_exact,
    draw_integers,
    draw_normal,
    to_float64,
    upload,
)

CASES = {
    "global pool": ((3, 7, 7, 88), (1, 2)),
    "bias, split among blocks": ((3, 21, 19, 72), (0, 1, 2)),
    "ragged bias, split among blocks": ((700, 43), (0,)),
    "ragged bias, in one round of loads": ((128, 43), (0,)),
    "vectors, in one round of loads": ((2, 500, 40), (1,)),
    "rows of vectors": ((37, 40), (1,)),
    "ragged rows": ((5, 3, 301), (-1,)),
    "everything, split among blocks": ((40, 1000, 1), (0, 1, 2)),
    "long rows of vectors, split among blocks": ((2, 40_000), (1,)),
    "separate axes": ((4, 5, 1, 6, 7), (0, 3)),
    "axes around one of size 1": ((4, 1, 6, 8), (0, 2)),
    "an axis of size 1": ((4, 1, 8), (1,)),
    "no axis": ((), ()),
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("case", CASES)
def test_sum_and_mean_match_numpy(gpu, rng, case, dtype):
    shape, axes = CASES[case]
    x = np.asarray(draw_integers(rng, shape, dtype))
    expected_sum = np.asarray(x.sum(axes, np.float64, keepdims=True))
    assert_exact(gpu, gpu.sum(gpu.asarray(x), axes), expected_sum, dtype)
    assert_exact(gpu, gpu.sum(gpu.asarray(x), axes, np.float32), expected_sum, np.float32)
    expected_mean = np.asarray(x.mean(axes, np.float64, keepdims=True))
    assert_close(gpu, gpu.mean(gpu.asarray(x), axes), expected_mean, dtype)


def test_float16_is_accumulated_in_float32(gpu):
    x = gpu.asarray(np.full((64, 3, 64), 60_000, np.float16))
    assert_exact(gpu, gpu.mean(x, (0, 2)), np.full((1, 3, 1), 60_000), np.float16)


def test_a_sum_has_the_same_bits_in_any_order_of_blocks(gpu, rng):
    x = gpu.asarray(draw_normal(rng, (3000, 24)))
    assert len({gpu.to_host(gpu.sum(x, (0,))).tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize("shape", [(3, 3072), (2, 3076), (5, 75), (1, 1001)], ids=str)
def test_standardize_matches_the_portable_one(gpu, rng, shape, limit):
    x, weights = draw_normal(rng, shape) + 2, rng.random(shape[1], np.float32)
    weights /= weights.sum()
    actual = gpu.standardize(*upload(gpu, x, weights), 0.1, limit)
    for pair in zip(actual, PORTABLE.standardize(*to_float64(x, weights), 0.1, limit), strict=True):
        assert_close(gpu, *pair, np.float32)
