import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from scratchnet import Tensor, nn
from scratchnet.backends.types import SAME_3X3, Window
from tests.backends.cuda.reference import (
    PORTABLE,
    assert_close,
    assert_exact,
    draw_integers,
    draw_normal,
    to_float64,
    upload,
)
from tests.emulator import create_emulated_backend

CASES = {
    "whole vectors": ((2, 8, 8, 16), 32, SAME_3X3),
    "first layer": ((3, 9, 7, 3), 20, SAME_3X3),
    "43 channels": ((1, 5, 7, 43), 43, SAME_3X3),
    "several tiles each way": ((2, 9, 9, 72), 128, Window((1, 2))),
    "strided": ((2, 9, 10, 8), 64, Window((3, 3), (2, 2), (1, 1))),
    "stride skips inputs": ((2, 8, 8, 64), 8, Window((1, 1), (2, 3))),
    "uneven": ((1, 11, 13, 5), 9, Window((2, 5), (3, 1), (0, 4), (2, 3))),
    "padding past the kernel": ((1, 2, 2, 8), 8, Window((1, 1), padding=(2, 1))),
    "one pixel": ((1, 1, 1, 1), 1, SAME_3X3),
    "halo, in strips": ((1, 4, 125, 16), 16, SAME_3X3),
    "halo, widest single strip": ((2, 4, 62, 16), 24, SAME_3X3),
    "halo, split along K": ((1, 7, 7, 144), 80, SAME_3X3),
    "gather, split along K": ((3, 2, 2, 600), 24, Window((1, 1))),
    "nine phases": ((1, 10, 11, 8), 8, Window((4, 5), (3, 3), (2, 1))),
    "stride and dilation share a factor": (
        (1, 12, 9, 8),
        8,
        Window((3, 3), (2, 4), (2, 2), (2, 2)),
    ),
    "split sum with a short last split": ((5, 23, 23, 3), 8, SAME_3X3),
}


def check_convolution(
    gpu, shape, out_channels, window, dtype, draw=draw_integers, compare=assert_exact
):
    rng = np.random.default_rng(0)
    x = draw(rng, shape, np.float16).astype(dtype)
    weight = draw(rng, (*window.kernel_size, shape[3] // window.groups, out_channels), np.float16)
    weight = weight.astype(np.float32)
    y = PORTABLE.conv2d(*to_float64(x, weight), window)
    compare(gpu, gpu.conv2d(*upload(gpu, x, weight), window), y, np.float16)

    grad = draw(rng, y.shape, np.float16)
    expected = PORTABLE.conv2d_backward(*to_float64(grad, x, weight), window, True)
    actual = gpu.conv2d_backward(*upload(gpu, grad, x, weight), window, True)
    compare(gpu, actual[0], expected[0], dtype)
    compare(gpu, actual[1], expected[1], np.float32)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("case", CASES)
def test_convolution_and_its_gradients_are_exact_on_integers(gpu, case, dtype):
    check_convolution(gpu, *CASES[case], dtype)


def test_sums_keep_float32_precision(gpu):
    check_convolution(gpu, (2, 12, 12, 40), 24, SAME_3X3, np.float32, draw_normal, assert_close)


def test_grouped_convolution_has_the_same_types(gpu):
    check_convolution(gpu, (2, 5, 5, 12), 6, Window((3, 3), groups=3), np.float16)


def integer_pairs(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.builds(
        Window, integer_pairs(1, 4), integer_pairs(1, 3), integer_pairs(0, 3), integer_pairs(1, 2)
    ),
    st.integers(1, 3),
    integer_pairs(1, 9),
    integer_pairs(1, 20),
)
def test_any_geometry_is_exact(window, batch, size, channels):
    span = np.multiply(window.dilation, np.subtract(window.kernel_size, 1))
    assume((np.add(size, np.multiply(2, window.padding)) > span).all())
    check_convolution(
        create_emulated_backend(), (batch, *size, channels[0]), channels[1], window, np.float16
    )


def test_strided_and_misaligned_arrays_are_convolved_like_any_other(gpu):
    rng = np.random.default_rng(0)
    flat, weight = draw_integers(rng, 1 + 4 * 4 * 8, np.float16), draw_integers(rng, (8, 8, 3, 3))

    def convolve(backend, flat, weight):
        return backend.conv2d(flat[1:].reshape(1, 4, 4, 8), weight.transpose(2, 3, 1, 0), SAME_3X3)

    expected = convolve(PORTABLE, *to_float64(flat, weight))
    assert_exact(gpu, convolve(gpu, *upload(gpu, flat, weight)), expected, np.float16)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("rows", "in_channels", "out_channels"), [(1, 3, 43), (130, 64, 64), (300, 43, 10)]
)
def test_linear_layer_gives_float32_and_exact_gradients(
    gpu, rows, in_channels, out_channels, dtype
):
    rng = np.random.default_rng(0)
    x, grad = (
        draw_integers(rng, (rows, in_channels), dtype),
        draw_integers(rng, (rows, out_channels)),
    )
    weight, bias = (
        draw_integers(rng, (in_channels, out_channels)),
        draw_integers(rng, out_channels) + 2**-12,
    )
    for optional_bias in (bias, None):
        expected = PORTABLE.linear(*to_float64(x, weight, optional_bias))
        assert_exact(gpu, gpu.linear(*upload(gpu, x, weight, optional_bias)), expected, np.float32)
    expected = PORTABLE.linear_backward(*to_float64(grad, x, weight))
    actual = gpu.linear_backward(*upload(gpu, grad, x, weight))
    assert_exact(gpu, actual[0], expected[0], dtype)
    assert_exact(gpu, actual[1], expected[1], np.float32)


def test_without_mixed_precision_convolution_is_float32(create_gpu):
    gpu, rng = create_gpu(mixed=False), np.random.default_rng(0)
    x, weight = draw_normal(rng, (2, 6, 6, 8)), draw_normal(rng, (3, 3, 8, 8))
    expected = PORTABLE.conv2d(*to_float64(x, weight), SAME_3X3)
    assert_close(gpu, gpu.conv2d(*upload(gpu, x, weight), SAME_3X3), expected, np.float32)


@pytest.mark.parametrize("groups", [1, 3])
def test_a_bias_keeps_float16_and_its_gradient_is_summed_in_float32(gpu, groups):
    rng = np.random.default_rng(0)
    shapes = (2, 5, 7, 3), (3, 3, 3 // groups, 9), 9
    arrays = [draw_integers(rng, shape) for shape in shapes]
    x, weight, bias = (Tensor(array, requires_grad=True, backend=gpu) for array in arrays)
    y = nn.conv2d(x, weight, bias, padding=1, groups=groups)
    window = Window((3, 3), padding=(1, 1), groups=groups)
    assert_exact(gpu, y.data, PORTABLE.conv2d(*arrays[:2], window) + arrays[2], np.float16)
    y.backward(np.full(y.shape, 1024))
    assert (bias.grad.numpy() == 70 * 1024).all()  # which exceeds float16's maximum


@pytest.mark.parametrize(
    ("window", "size", "out_channels"),
    [
        (Window((2, 2), (2, 2), (0, 0)), (10, 8), 16),
        (Window((4, 3), (3, 2), (1, 1), (1, 2)), (15, 10), 5),
        (Window((1, 1), (2, 2), (0, 0)), (10, 7), 8),  # some outputs are only the bias
    ],
)
def test_a_transposed_convolution_is_exact(gpu, rng, window, size, out_channels):
    x, bias = (
        draw_integers(rng, (2, *window.get_output_size(*size), 12)),
        draw_integers(rng, out_channels),
    )
    weight = draw_integers(rng, (*window.kernel_size, out_channels, 12))
    y = gpu.conv_transpose2d(*upload(gpu, x, weight), window, size, gpu.asarray(bias))
    assert_exact(gpu, y, PORTABLE.conv_transpose2d(x, weight, window, size, bias), np.float16)
