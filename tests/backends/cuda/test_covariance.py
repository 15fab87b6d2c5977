"""Covariance pooling's kernels against the portable primitives. tests/nn has the hard spectra."""

import numpy as np
import pytest

from scratchnet import Tensor, nn
from tests.backends.closeness import assert_close
from tests.backends.cuda.reference import PORTABLE, assert_exact, draw_integers, draw_normal
from tests.emulator.dry_run import GENERIC, dry_run


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (68, 132, 36), (67, 5, 33), (9, 70, 16)], ids=str)
def test_bmm_is_exact_in_every_layout(gpu, rng, sizes, transpose_a, transpose_b):
    def upload_view(x, is_transposed):
        if is_transposed:
            return gpu.asarray(x.swapaxes(1, 2).copy()).swapaxes(1, 2)
        return gpu.asarray(x)

    m, n, k = sizes
    a, b = draw_integers(rng, (2, m, k)), draw_integers(rng, (2, k, n))
    c = gpu.matmul(upload_view(a, transpose_a), upload_view(b, transpose_b))
    assert_exact(gpu, c, a @ b, np.float32)


@pytest.mark.parametrize("side", [1, 5, 32, 270])
def test_upper_triangle_and_its_gradient_are_exact(gpu, rng, side):
    x = draw_normal(rng, (2, side, side))
    expected, expected_backward_fn = PORTABLE.upper_triangle(x)
    y, backward_fn = gpu.upper_triangle(gpu.asarray(x))
    grad = draw_normal(rng, y.shape)
    assert_exact(gpu, y, expected, np.float32)
    assert_exact(gpu, backward_fn(gpu.asarray(grad)), expected_backward_fn(grad), np.float32)


@pytest.mark.parametrize("shape", [(1, 196, 256), (2, 21, 270), (2, 301, 35), (3, 40, 72)], ids=str)
def test_square_root_and_gradient_match_float64(gpu, rng, shape):
    x, grad = (
        np.maximum(draw_normal(rng, shape), 0),
        draw_normal(rng, (shape[0], shape[2], shape[2])),
    )
    expected, expected_backward_fn = PORTABLE.covariance_sqrt(x.astype(np.float64))
    y, backward_fn = gpu.covariance_sqrt(gpu.asarray(x))
    assert_close(gpu.to_host(y), expected)
    assert_close(
        gpu.to_host(backward_fn(gpu.asarray(grad))), expected_backward_fn(grad.astype(float))
    )


def test_a_graph_repeats_the_gradient_bit_for_bit(gpu, rng):
    def compute_gradient(x):
        y, backward_fn = gpu.covariance_sqrt(x)
        return backward_fn(y)

    first, second = (gpu.asarray(draw_normal(rng, (2, 20, 24), np.float16)) for _ in range(2))
    expected = gpu.to_host(compute_gradient(second))
    assert_exact(gpu, gpu.capture_graph(compute_gradient, [first])(second), expected, np.float16)


@pytest.mark.parametrize("iterations", [None, 5], ids=["eigen", "newton-schulz"])
@pytest.mark.parametrize("shape", [(2, 14, 14, 256), (1, 28, 28, 260)], ids=str)
def test_the_layer_launches_no_generic_kernel(shape, iterations):
    with dry_run() as (backend, log):
        x = Tensor(np.ones(shape, np.float16), requires_grad=True, backend=backend)
        seed = backend.asarray(np.ones((shape[0], shape[3] * (shape[3] + 1) // 2), np.float32))
        for _ in range(2):  # the first pass uploads constants
            x.grad, start = None, len(log)
            nn.CovariancePool(iterations)(x).backward(seed)
    names = [launch.name.partition("<")[0] for launch in log[start:]]
    assert "bmm" in names and GENERIC not in names
