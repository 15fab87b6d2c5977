"""Grouped and depthwise kernels against the portable primitive."""

import numpy as np
import pytest

from scratchnet.backends.cuda.conv import grouped_conv2d, grouped_conv2d_backward
from scratchnet.backends.portable import Backend
from scratchnet.backends.types import Window
from tests.backends.closeness import assert_close

CHANNELS = {  # groups, and each group's input and output channels
    "depthwise by 8": (40, 1, 1),
    "depthwise by 4": (12, 1, 1),
    "depthwise by 1": (7, 1, 1),
    "channel multiplier": (8, 1, 3),
    "groups by 8": (2, 16, 24),
    "groups by 4": (3, 8, 4),
    "groups by 1": (3, 5, 2),
}
WINDOWS = {  # kernel size, stride, padding, dilation
    "3x3": ((3, 3), (1, 1), (1, 1), (1, 1)),
    "5x5 strided": ((5, 5), (2, 2), (2, 2), (1, 1)),
    "1x1": ((1, 1), (1, 1), (0, 0), (1, 1)),
    "asymmetric": ((2, 3), (3, 1), (0, 4), (1, 2)),
}


def create_operands(rng, channels, window_name):
    """Return small integers, whose sums are exact in any order: x, weight, bias, grad, window."""
    groups, in_channels, out_channels = CHANNELS[channels]
    window = Window(*WINDOWS[window_name], groups)
    shapes = (
        (3, 9, 7, groups * in_channels),
        (*window.kernel_size, in_channels, groups * out_channels),
        (groups * out_channels,),
        (3, *window.get_output_size(9, 7), groups * out_channels),
    )
    return *(rng.integers(-2, 3, shape).astype(np.float32) for shape in shapes), window


@pytest.mark.parametrize("window_name", WINDOWS)
@pytest.mark.parametrize("channels", CHANNELS)
def test_output_and_gradients_equal_the_portable_ones(gpu, rng, channels, window_name):
    x, weight, bias, grad, window = create_operands(rng, channels, window_name)
    operands = gpu.asarray(x.astype(np.float16)), gpu.asarray(weight), window
    y = grouped_conv2d(gpu, *operands, gpu.asarray(bias))
    grads = grouped_conv2d_backward(gpu, gpu.asarray(grad.astype(np.float16)), *operands, True)
    assert [array.dtype for array in (y, *grads)] == [np.float16, np.float16, np.float32]
    assert np.array_equal(gpu.to_host(y), Backend().conv2d(x, weight, window, bias))
    expected_grads = Backend().conv2d_backward(grad, x, weight, window, True)
    for actual, expected in zip(grads, expected_grads, strict=True):
        assert np.array_equal(gpu.to_host(actual), expected)


@pytest.mark.parametrize("channels", ["depthwise by 8", "groups by 4"])
def test_gradients_match_finite_differences(gpu, rng, channels):
    """The output is linear in each operand, so a difference of any step size is exact."""
    x, weight, _, grad, window = create_operands(rng, channels, "5x5 strided")
    x_step, weight_step, *_ = create_operands(rng, channels, "5x5 strided")

    def compute_loss(x, weight):
        y = grouped_conv2d(gpu, gpu.asarray(x), gpu.asarray(weight), window)
        return (gpu.to_host(y) * grad).sum()

    grads = grouped_conv2d_backward(gpu, *map(gpu.asarray, (grad, x, weight)), window, True)
    x_grad, weight_grad = map(gpu.to_host, grads)
    loss = compute_loss(x, weight)
    assert x_grad.dtype == x.dtype
    assert compute_loss(x + x_step, weight) - loss == (x_grad * x_step).sum()
    assert compute_loss(x, weight + weight_step) - loss == (weight_grad * weight_step).sum()


def test_a_captured_weight_gradient_sums_many_pixels_in_float32(gpu, rng):
    window = Window((3, 3), padding=(1, 1), groups=8)
    x, grad = (100 * rng.standard_normal((2, 2, 23, 19, 8))).astype(np.float16)
    weight = gpu.asarray(np.ones((3, 3, 1, 8), np.float32))

    def compute_weight_grad(grad, x):
        x_grad, weight_grad = grouped_conv2d_backward(gpu, grad, x, weight, window, False)
        assert x_grad is None
        return weight_grad

    inputs = gpu.asarray(grad), gpu.asarray(x)
    eager = gpu.to_host(compute_weight_grad(*inputs))
    wide = grad.astype(np.float64), x.astype(np.float64), np.ones(weight.shape)
    assert_close(eager, Backend().conv2d_backward(*wide, window, False)[1])
    assert np.array_equal(
        gpu.to_host(gpu.capture_graph(compute_weight_grad, inputs)(*inputs)), eager
    )
