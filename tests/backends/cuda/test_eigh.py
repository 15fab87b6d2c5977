"""The eigensolver's kernels, against LAPACK in float64."""

import numpy as np
import pytest

from scratchnet.backends.cuda.pooling import REGISTER_ROWS, compute_eigenvectors
from tests.backends.closeness import assert_close

TOLERANCE = 5e-6
SIZE = 45


def create_matrix(rng, eigenvalues):
    q, _ = np.linalg.qr(rng.standard_normal((len(eigenvalues),) * 2))
    return q * eigenvalues @ q.T


def create_tridiagonal(diagonal, subdiagonal):
    return np.diag(diagonal) + np.diag(subdiagonal, 1) + np.diag(subdiagonal, -1)


def assert_diagonalizes(gpu, matrices):
    matrices = np.asarray(matrices, np.float32)
    results = gpu.to_host(compute_eigenvectors(gpu, gpu.asarray(matrices.copy())))
    for matrix, vectors in zip(matrices.astype(float), results.astype(float), strict=True):
        assert_close(vectors @ vectors.T, np.eye(len(matrix)), TOLERANCE)
        assert_close(vectors @ matrix @ vectors.T, np.diag(np.linalg.eigvalsh(matrix)), TOLERANCE)


@pytest.mark.parametrize("size", [1, 2, 3, 15, 16, 17, 33, 100])
def test_eigenvectors_are_orthonormal_and_sorted_at_any_scale(gpu, rng, size):
    scales = 1e-24, 1, 1e24
    assert_diagonalizes(gpu, [scale * create_matrix(rng, rng.random(size)) for scale in scales])


@pytest.mark.parametrize("size", [REGISTER_ROWS, REGISTER_ROWS + 3])
def test_a_matrix_may_fill_the_registers_or_exceed_them(gpu, rng, size):
    assert_diagonalizes(gpu, [create_matrix(rng, rng.random(size) ** power) for power in (1, 8)])


@pytest.mark.parametrize(
    "eigenvalues",
    [np.ones(SIZE), np.arange(SIZE) // 15, 1 + 1e-7 * np.arange(SIZE), np.logspace(0, -12, SIZE)],
    ids=["equal", "clusters", "nearly equal", "graded"],
)
def test_repeated_and_tiny_eigenvalues_get_orthonormal_eigenvectors(gpu, rng, eigenvalues):
    assert_diagonalizes(gpu, [create_matrix(rng, eigenvalues), np.diag(eigenvalues)])


def test_matrices_with_equal_poles_or_vanishing_weights_are_solved(gpu):
    ones, indices = np.ones(SIZE), np.arange(SIZE)
    toeplitz = create_tridiagonal(2 * ones, -ones[1:])
    glue = np.where(indices[1:] % 15, 1, 1e-6)
    glued_wilkinson = create_tridiagonal(np.abs(indices % 15 - 7.0) + 2, glue)
    assert_diagonalizes(gpu, [toeplitz, glued_wilkinson, np.outer(ones, ones), 0 * toeplitz])
