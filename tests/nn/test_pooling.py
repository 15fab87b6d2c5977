"""Covariance pooling on degenerate inputs. tests/ops checks its gradient by finite differences."""

import numpy as np
import pytest

from scratchnet import Tensor, nn
from tests.backends.closeness import assert_close

METHODS = pytest.mark.parametrize("iterations", [None, 5], ids=["eigen", "newton-schulz"])
SHAPES = pytest.mark.parametrize(
    ("positions", "channels"), [(7, 12), (9, 9), (20, 6)], ids=["few", "as many", "many"]
)
SPECTRA = {  # the roots of the eigenvalues that are not zero
    "all equal": [2, 2, 2, 2, 2, 2],
    "pairs": [3, 3, 1, 1, 0.5, 0.5],
    "nearly equal": [1, 1 + 1e-6, 1 + 2e-6, 2, 2, 2 + 1e-6],
    "rank one": [1.5],
    "equal and zero": [1, 1, 1],
}


def run_covariance_pool(backend, rows, iterations=None, dtype=np.float32):
    """For rows [N, positions, C]: the output, a random gradient for it, and the rows' gradient."""
    x = Tensor(rows[:, None].astype(dtype), requires_grad=True, backend=backend)
    y = nn.CovariancePool(iterations)(x)
    grad = np.random.default_rng(1).standard_normal(y.shape).astype(np.float32)
    (y * Tensor(grad, backend=backend)).sum().backward()
    return y.numpy(), grad, backend.to_host(x.grad)[:, 0]


def make_rows_with_spectrum(rng, positions, channels, roots):
    """Centered rows whose covariance has the root V diag(roots) Vᵀ, and that V."""
    noise = rng.standard_normal((positions, len(roots)))
    u, _ = np.linalg.qr(noise - noise.mean(0))
    v, _ = np.linalg.qr(rng.standard_normal((channels, len(roots))))
    return positions**0.5 * u * roots @ v.T, v


def get_upper_triangle(matrix):
    return matrix[..., *np.triu_indices(matrix.shape[-1])]


def compute_sqrt_by_svd(rows):
    _, s, v = np.linalg.svd((rows - rows.mean(0)) / len(rows) ** 0.5, full_matrices=False)
    return get_upper_triangle(v.T * s @ v)


@SHAPES
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_root_and_gradient_are_right_at_repeated_and_zero_eigenvalues(
    backend, rng, spectrum, positions, channels
):
    rows, v = make_rows_with_spectrum(rng, positions, channels, roots := SPECTRA[spectrum])
    y, grad, x_grad = run_covariance_pool(backend, rows[None] + 0.5)
    assert_close(y[0], get_upper_triangle(v * roots @ v.T))
    # The root has a corner where a zero eigenvalue starts to grow, so go where the rank stays.
    direction = rows @ rng.standard_normal((channels, channels))
    direction += rng.standard_normal((positions, positions)) @ rows
    plus, minus = (compute_sqrt_by_svd(rows + step * direction) for step in (1e-6, -1e-6))
    terms = x_grad[0] * direction
    assert_close(terms.sum(), grad[0] @ (plus - minus) / 2e-6, floor=np.linalg.norm(terms))
    assert np.linalg.norm(x_grad) <= 2 * np.linalg.norm(grad) / positions**0.5


@SHAPES
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_newton_schulz_applies_the_scalar_iteration_to_each_eigenvalue(
    backend, rng, spectrum, positions, channels
):
    rows, v = make_rows_with_spectrum(rng, positions, channels, roots := SPECTRA[spectrum])
    trace = np.square(roots).sum()
    root, inverse = np.square(roots) / trace, 1
    for _ in range(5):
        step = (3 - inverse * root) / 2
        root, inverse = root * step, inverse * step
    y, _, x_grad = run_covariance_pool(backend, rows[None], 5)
    assert_close(y[0], get_upper_triangle(v * root @ v.T) * trace**0.5)
    assert np.isfinite(x_grad).all()


@METHODS
@SHAPES
@pytest.mark.parametrize("level", [0, 1, 0.1, 1234.567])
def test_a_constant_feature_map_gives_zeros_and_a_bounded_gradient(
    backend, level, positions, channels, iterations
):
    rows = np.full((1, positions, channels), level) * np.arange(1, channels + 1)
    y, grad, x_grad = run_covariance_pool(backend, rows, iterations)
    assert np.abs(y).max() <= 1e-6 * rows.max()  # the rounding of the mean
    assert np.linalg.norm(x_grad) <= 2 * np.linalg.norm(grad)


@METHODS
def test_a_single_position_has_no_covariance(backend, rng, iterations):
    y, _, x_grad = run_covariance_pool(backend, rng.standard_normal((2, 1, 5)), iterations)
    assert not y.any() and not x_grad.any()


@SHAPES
@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1, 1e4, 1e12])
def test_zero_and_duplicate_channels_are_correct_at_any_scale(
    backend, rng, scale, positions, channels
):
    rows = np.maximum(rng.standard_normal((positions, channels)), 0)
    rows[:, :2], rows[:, 2] = 0, rows[:, 3]
    y, grad, x_grad = run_covariance_pool(backend, rows[None] * scale)
    assert_close(y[0], compute_sqrt_by_svd(rows) * scale)
    assert 0 < np.linalg.norm(x_grad) <= 2 * np.linalg.norm(grad) / positions**0.5


@METHODS
@SHAPES
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_affects_only_its_own_image(
    backend, rng, value, positions, channels, iterations
):
    rows = rng.standard_normal((2, positions, channels))
    clean, _, clean_grad = run_covariance_pool(backend, rows, iterations)
    rows[0, 2, 3] = value
    with np.errstate(invalid="ignore"):
        y, _, x_grad = run_covariance_pool(backend, rows, iterations)
    assert np.isnan(y[0]).any() and np.isnan(x_grad[0]).any()
    assert np.array_equal(y[1], clean[1]) and np.array_equal(x_grad[1], clean_grad[1])


@METHODS
def test_a_float16_map_is_pooled_in_float32(backend, rng, iterations):
    rows = (300 * rng.standard_normal((2, 10, 8))).astype(np.float16)  # whose squares overflow
    expected, _, expected_grad = run_covariance_pool(backend, rows, iterations)
    y, _, x_grad = run_covariance_pool(backend, rows, iterations, np.float16)
    assert y.dtype == np.float32
    assert_close(y, expected)
    assert_close(x_grad, expected_grad, np.finfo(np.float16).eps)


@pytest.mark.parametrize("iterations", [0, 101])
def test_an_iteration_count_out_of_range_raises(iterations):
    with pytest.raises(ValueError, match="1 to 100 iterations"):
        nn.CovariancePool(iterations)
