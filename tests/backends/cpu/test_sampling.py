"""The CPU's resampling, scatters, warping and cross-entropy give the portable results."""

import numpy as np
import pytest

from scratchnet import get_backend
from scratchnet.backends import Window
from scratchnet.ops.interpolation import compute_taps
from tests.backends.closeness import assert_close

CPU, PORTABLE = get_backend("cpu"), get_backend("portable")


def assert_matches_portable(name, *arguments):
    def compute(backend):
        results = getattr(backend, name)(*arguments)
        return results if isinstance(results, tuple) else (results,)

    for actual, expected in zip(compute(CPU), compute(PORTABLE), strict=True):
        assert actual.dtype == np.float32
        assert_close(actual, expected)


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
@pytest.mark.parametrize(
    ("shape", "axis", "length"),
    [((1, 70, 90, 24), 1, 150), ((3, 40, 301, 3), 2, 77), ((5, 40, 33, 16), 2, 100)],
)
def test_resampling_and_its_transpose(shape, axis, length, mode, rng):
    x = rng.standard_normal(shape, np.float32)
    taps = compute_taps(shape[axis], length, None, mode, False)
    assert_matches_portable("resample", x, axis, taps)
    assert_matches_portable("resample", CPU.resample(x, axis, taps), axis, taps.transposed)


@pytest.mark.parametrize(("channels", "length"), [(2, 80), (8, 80), (8, 20)])
def test_a_nan_reaches_only_the_outputs_that_read_it(channels, length):
    x = np.ones((1, 40, channels), np.float32)
    x[0, 20, 1] = np.nan
    y = CPU.resample(x, 1, compute_taps(40, length, None, "bilinear", False))
    expected = [[0, i, 1] for i in (range(39, 43) if length == 80 else [10])]
    assert np.argwhere(np.isnan(y)).tolist() == expected


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("row_count", [2, 300])
def test_scatter_with_rare_and_frequent_indices(row_count, channels, rng):
    indices = np.minimum(rng.geometric(0.03, 2000) - 1, row_count - 1).astype(np.uint16)
    rows = rng.standard_normal((2000, channels), np.float32)
    assert_matches_portable("scatter_add_rows", row_count, indices, rows)


@pytest.mark.parametrize("shape", [(5, 90, 70, 3), (5, 30, 20, 32)])
def test_bilinear_sampling_and_its_gradients(shape, rng):
    x, count = rng.standard_normal(shape, np.float32), 2 * shape[1] * shape[2]
    positions = rng.uniform(-5, shape[1] + 5, (2, 5, count)).astype(np.float32)
    grad = rng.standard_normal((5, count, shape[3]), np.float32)
    assert_matches_portable("sample_bilinear", x, *positions)
    assert_matches_portable("sample_bilinear_position_grads", grad, x, *positions)
    assert_matches_portable("sample_bilinear_image_grad", grad, shape, *positions)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    ("window", "size"),
    [
        (Window((2, 3), (2, 3)), (48, 90)),
        (Window((2, 2), (2, 2)), (48, 61)),
        (Window((4, 4), (2, 2), (1, 1)), (48, 60)),
        (Window((3, 3), (2, 2), (1, 1)), (48, 59)),
        (Window((3, 5), (2, 3), (1, 1), groups=2), (48, 90)),
    ],
)
def test_transposed_convolution_is_the_input_gradient(window, size, batch_size, rng):
    x = rng.standard_normal((batch_size, 24, 30, 32), np.float32)
    weight = rng.standard_normal((*window.kernel_size, 16 // window.groups, 32), np.float32)
    bias, y = rng.standard_normal(16, np.float32), np.zeros((batch_size, *size, 16), np.float32)
    expected = PORTABLE.conv2d_backward(x, y, weight, window, True)[0] + bias
    assert_close(CPU.conv_transpose2d(x, weight, window, size, bias), expected)


@pytest.mark.parametrize("label_smoothing", [0, 0.1])
@pytest.mark.parametrize("shape", [(30_000, 3), (400, 200)])
def test_cross_entropy_of_many_rows(shape, label_smoothing, rng):
    logits = 3 * rng.standard_normal(shape, np.float32) + 100
    labels = rng.integers(shape[1], size=shape[0]).astype(np.uint8)
    labels[::7] = 255
    assert_matches_portable("cross_entropy", logits, labels, label_smoothing, 255)
    weight = rng.random(shape[1], np.float32)
    assert_matches_portable("cross_entropy", logits, labels, label_smoothing, 255, weight)
    assert np.isnan(CPU.cross_entropy(logits, labels)[0])
