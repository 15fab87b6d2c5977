import numpy as np
import pytest

from scratchnet.backends import Window
from tests.backends.cuda.reference import (
    PORTABLE,
    assert_close,
    draw_integers,
    draw_normal,
    to_float64,
)

CASES = {
    "2x2": ((2, 8, 8, 16), Window((2, 2), (2, 2))),
    "odd map": ((1, 7, 9, 43), Window((2, 2), (2, 2))),
    "overlapping and padded": ((3, 7, 6, 8), Window((3, 3), (2, 2), (1, 1))),
    "uneven": ((2, 5, 9, 3), Window((2, 4), (1, 3), (1, 2))),
    "gaps between windows": ((1, 8, 9, 8), Window((2, 1), (3, 4))),
    "taller than a tile": ((2, 9, 6, 8), Window((7, 3), (1, 1), (3, 1))),
    "spatial pyramid": ((1, 7, 8, 8), Window((13, 13), (1, 1), (6, 6))),
    "over 256 taps": ((1, 18, 17, 8), Window((18, 17))),
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("draw", [draw_normal, draw_integers], ids=["distinct", "ties"])
@pytest.mark.parametrize("pool", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize("case", CASES)
def test_pooling_and_its_gradient_match_the_portable_ones(gpu, case, pool, draw, dtype):
    (shape, window), rng = CASES[case], np.random.default_rng(0)
    x = draw(rng, shape, dtype) - 1  # mostly negative, so that padding with zeros would win
    expected, portable_backward = getattr(PORTABLE, pool)(*to_float64(x), window)
    y, backward_fn = getattr(gpu, pool)(gpu.asarray(x), window)
    assert_close(gpu, y, expected, dtype)
    grad = 1 + abs(draw_normal(rng, y.shape, dtype))
    assert_close(gpu, backward_fn(gpu.asarray(grad)), portable_backward(*to_float64(grad)), dtype)


def test_max_pooling_propagates_nan(gpu):
    x = np.array([1, np.nan, 3, 2], np.float16).reshape(1, 2, 2, 1)
    assert np.isnan(gpu.to_host(gpu.max_pool2d(gpu.asarray(x), Window((2, 2)))[0])).all()


def test_padding_gets_no_gradient_even_where_every_value_is_minus_infinity(gpu):
    x = gpu.asarray(np.full((1, 1, 1, 1), -np.inf, np.float16))
    y, backward_fn = gpu.max_pool2d(x, Window((3, 3), padding=(1, 1)))
    assert gpu.to_host(backward_fn(gpu.xp.ones_like(y))).item() == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("channel_count", "factor"), [(16, 2), (5, 3)])
def test_the_gradient_of_upsampling_sums_each_square(gpu, rng, channel_count, factor, dtype):
    squares = draw_normal(rng, (2, 3, factor, 7, factor, channel_count), dtype)
    grad = gpu.asarray(squares.reshape(2, 3 * factor, 7 * factor, channel_count))
    assert_close(gpu, gpu.upsample_backward(grad, factor), squares.sum((2, 4), float), dtype)
