"""Comparison of a fused layer with its unfused operations, run on `portable` in float64."""

import copy
import itertools
import math
from contextlib import suppress

import numpy as np

from scratchnet import Tensor, get_backend, nn, no_grad
from tests.backends.closeness import FLOAT32, assert_close

PORTABLE = get_backend("portable")
MARGIN = 2e-5  # well past what float32 can move a value of about 1


class NearKinkError(Exception):
    """Rounding could put a value on the other side of a ReLU, or change a pool's winner."""


def checked_relu(x, negative_slope=0):
    if negative_slope != 1 and abs(x.numpy()).min() < MARGIN:
        raise NearKinkError
    return x.relu(negative_slope)


def checked_max_pool(x):
    windows = np.lib.stride_tricks.sliding_window_view(x.numpy(), (2, 2), (1, 2))[:, ::2, ::2]
    ranked = np.sort(windows.reshape(-1, 4))
    if ((ranked[:, 3] > 0) & (ranked[:, 3] - ranked[:, 2] < MARGIN)).any():
        raise NearKinkError
    return nn.max_pool2d(x, 2)


def run_unfused(layer, x, residual=0):
    if isinstance(layer, nn.ResidualBlock):
        shortcut = run_unfused(layer.shortcut, x) if layer.shortcut else x
        y = run_unfused(layer.second, run_unfused(layer.first, x), shortcut)
        return (
            {"max": checked_max_pool, "average": nn.AvgPool2d(2)}[layer.pool](y)
            if layer.pool
            else y
        )
    window = layer.window
    geometry = window.stride, window.padding, window.dilation, window.groups
    return checked_relu(
        layer.norm(nn.conv2d(x, layer.weight, None, *geometry)) + residual, layer.negative_slope
    )


def assert_matches_unfused(layer, shapes, backend, needs_input_grad=True, distinct=None):
    """Compare the output, inference, running statistics and gradients, for inputs of `shapes`.

    Inputs are drawn until no value is too close to a kink. A large batch always has one that is,
    so it is sampled from only `distinct` images, though each gets a gradient of its own.
    """
    rng = np.random.default_rng(0)
    for name, tensor in layer.named_tensors().items():
        bound = math.prod(tensor.shape[:-1]) ** -0.5 * 1.5
        tensor.data[...] = rng.uniform(
            0.5 if "running_var" in name else -bound, bound, tensor.shape
        )
    count = shapes[0][0]
    indices = rng.integers(distinct, size=count) if distinct else slice(None)
    for attempt in itertools.count():
        assert attempt < 200, "too many distinct values for none to be near a kink"
        arrays = [rng.standard_normal(shape, np.float32)[indices] for shape in shapes]
        reference = copy.deepcopy(layer).to(PORTABLE, np.float64)
        exact = [Tensor(x.astype(np.float64), True, PORTABLE) for x in arrays]
        with suppress(NearKinkError):
            expected = run_unfused(reference, *exact)
            break

    inputs = [Tensor(x, needs_input_grad, backend) for x in arrays]
    with no_grad():
        assert_close(copy.deepcopy(layer).to(backend)(*inputs), expected, what="under no_grad")
    output, grad = layer.to(backend)(*inputs), rng.standard_normal(expected.shape)
    assert_close(output, expected, what="output")
    output.backward(grad)
    expected.backward(grad)
    actual_tensors, expected_tensors = layer.named_tensors(), reference.named_tensors()
    actual_tensors.update(enumerate(inputs))
    expected_tensors.update(enumerate(exact))
    # A gradient is a float32 sum over every pixel, whose rounding grows as the root of their count.
    grad_tolerance = max(FLOAT32, 4 * np.finfo(np.float32).eps * math.prod(shapes[0][:3]) ** 0.5)
    for name, tensor in actual_tensors.items():
        assert_close(tensor, expected_tensors[name], what=name)
        if tensor.requires_grad:
            assert_close(
                tensor.grad, expected_tensors[name].grad, grad_tolerance, f"gradient of {name}"
            )
