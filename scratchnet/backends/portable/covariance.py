"""Covariance pooling: a matrix square root whose gradient is finite for a singular covariance.

With centered rows X = U S Vᵀ (an SVD), the covariance XᵀX has eigenvectors V and eigenvalues S²,
and its root is V S Vᵀ. The textbook gradient of V divides by the gaps between eigenvalues. That of
the root as a whole divides only by sᵢ + sⱼ, and backpropagating to X multiplies by sᵢ again:

    dX = U (Vᵀ G − (sⱼ / (sᵢ + sⱼ) ∘ Vᵀ G V) Vᵀ),  where G is the root's gradient plus its transpose

No factor there exceeds 1. Directions with s = 0 are left out of U and V, so the part of the
spectrum that is zero never has to be computed.
"""

import functools

import numpy as np

from scratchnet.backends.portable.base import BaseOps
from scratchnet.backends.types import Array, BackwardFn


class CovarianceOps(BaseOps):
    """Linear algebra on batches of matrices."""

    def compute_eigenvectors(self, gram: Array) -> Array:
        """Return the eigenvectors of symmetric matrices `gram` [N, R, R], as columns."""
        return self.xp.linalg.eigh(gram)[1]

    def covariance_sqrt(self, x: Array) -> tuple[Array, BackwardFn]:
        """Return the root [N, C, C] of the covariance of `x` [N, positions, C], and its backward.

        The result is float32 or wider.
        """
        x, scale = x.astype(np.result_type(x.dtype, np.float32), copy=False), x.shape[1] ** -0.5
        u, s, vt = self._compute_svd((x - x.mean(1, keepdims=True)) * scale)

        def backward_fn(grad: Array) -> Array:
            projected = self.matmul(vt, grad + _transpose(grad))
            ratios = _transpose(s) / (s + _transpose(s) + np.finfo(s.dtype).tiny)
            correction = self.matmul(self.matmul(projected, _transpose(vt)) * ratios, vt)
            return (
                self.matmul(u, projected - correction) * scale
            )  # U's columns are centered already

        return self.matmul(_transpose(vt), s * vt), backward_fn

    def upper_triangle(self, x: Array) -> tuple[Array, BackwardFn]:
        """Flatten the upper triangle of `x` [N, C, C] to [N, C (C + 1) / 2], row by row."""
        shape = x.shape
        matrix_indices, triangle_indices, is_upper = _get_triangle_indices(self, shape[1])

        def backward_fn(grad: Array) -> Array:
            return (grad.take(triangle_indices, 1) * is_upper).reshape(shape)

        return x.reshape(len(x), -1).take(matrix_indices, 1), backward_fn

    def _compute_svd(self, x: Array) -> tuple[Array, Array, Array]:
        """Return U, S [N, rank, 1] and Vᵀ of `x`, from whichever of x xᵀ and xᵀ x is smaller."""
        is_wide = x.shape[1] <= x.shape[2]
        x = x if is_wide else _transpose(x)
        gram = self.matmul(x, _transpose(x))
        # LAPACK raises on a NaN. Zeroed here, it still propagates through x to the loss.
        u = self.compute_eigenvectors(self.xp.where(self.xp.isfinite(gram), gram, 0))
        rows = self.matmul(_transpose(u), x)
        s = self.xp.sqrt((rows * rows).sum(2, keepdims=True))
        # An eigenvalue s² below the largest one's rounding error is noise, and so is its vector.
        is_nonzero = s > np.finfo(s.dtype).eps ** 0.5 * s.max(1, keepdims=True)
        u, vt = u * _transpose(is_nonzero), rows * (is_nonzero / (s + ~is_nonzero))
        return (u, s, vt) if is_wide else (_transpose(vt), s, _transpose(u))


@functools.cache  # never evicted, since a graph may hold their addresses
def _get_triangle_indices(backend: BaseOps, side: int) -> tuple[Array, ...]:
    """Return the triangle's indices in a flat matrix, the matrix's in the triangle, and a mask."""
    is_upper = np.triu(np.ones((side, side), bool)).ravel()
    arrays = np.flatnonzero(is_upper), is_upper.cumsum() - 1, is_upper
    return tuple(map(backend.create_constant, arrays))


def _transpose(matrices: Array) -> Array:
    return matrices.swapaxes(1, 2)
