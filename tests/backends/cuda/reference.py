"""Inputs for a kernel, and the comparison of its results with the portable back end's."""

import numpy as np

from scratchnet import nn
from scratchnet.backends import Backend

PORTABLE = Backend()


def draw_normal(rng, shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def draw_integers(rng, shape, dtype=np.float32):
    """Return integers so small that sums of their products are exact, in any order."""
    return rng.integers(-2, 3, shape).astype(dtype)


def randomize_norms(network):
    """Give each batch norm a trained one's parameters. Initial ones amplify rounding errors."""
    rng = np.random.default_rng(0)
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm)):
        norm.weight.data[...] = rng.uniform(0.2, 0.4, norm.weight.shape)
        norm.bias.data[...] = rng.uniform(0.2, 0.8, norm.weight.shape)


def upload(gpu, *arrays):
    return [None if array is None else gpu.asarray(array) for array in arrays]


def to_float64(*arrays):
    return [None if array is None else array.astype(np.float64) for array in arrays]


def assert_exact(gpu, actual, expected, dtype):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(gpu.to_host(actual), expected.astype(dtype), strict=True)


def assert_close(gpu, actual, expected, dtype):
    """Assert equality up to float32 arithmetic and one rounding to `dtype`."""
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(
        gpu.to_host(actual).astype(np.float64),
        expected,
        rtol=np.finfo(dtype).eps / 2,
        atol=5e-6 * np.abs(expected).max(),
        equal_nan=False,
    )
