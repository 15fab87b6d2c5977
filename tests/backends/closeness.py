"""The shared comparison of computed arrays with expected ones."""

import numpy as np

FLOAT32, FLOAT64 = 2e-5, 1e-12


def assert_close(actual, expected, tolerance=FLOAT32, what="values", floor=0.0):
    """Assert that no error exceeds `tolerance` times the largest expected magnitude. NaN fails.

    `floor` is a minimum for that magnitude, for a sum that cancels. `what` labels the message.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    error, size = np.abs(actual - expected).max(), max(np.abs(expected).max(), floor)
    assert error <= tolerance * size < np.inf, f"{what}: off by {error:.3g} in {size:.3g}"
