"""Bilinear sampling of images at arbitrary positions, which `grid_sample` is built on.

The images get a margin of zeros, and are flattened to one table of pixels. So a sample needs no
mask and only one index: that of the top left of its four pixels.
"""

import math
from typing import Any

import numpy as np

from scratchnet.backends.portable.sampling import SamplingOps
from scratchnet.backends.types import Array, Shape

MARGIN = 2  # pixels, so that a sample far outside has zeros on both sides, and no gradient


class WarpingOps(SamplingOps):
    """Sampling `x` [N, H, W, C] at `columns` and `rows` [N, P], in pixels, with zeros outside."""

    def allocate_rows(self, shape: Shape, dtype: Any) -> Array:
        """Return an uninitialized array [..., C]. A back end may store its channels as planes."""
        return self.xp.empty(shape, dtype)

    def take_rows(self, table: Array, indices: Array) -> Array:
        """Return the rows of `table` [L, C] at `indices` [P], in the same layout."""
        return table.take(indices, 0)

    def sample_bilinear(self, x: Array, columns: Array, rows: Array) -> Array:
        """Return the samples [N, P, C]."""
        indices, u, v = self._locate_samples(x.shape, columns, rows)
        upper, upper_slope, lower, lower_slope = self._gather_edges(x, indices, u.dtype)
        upper_slope *= u
        lower_slope *= u
        upper += upper_slope
        lower += lower_slope
        lower -= upper
        lower *= v
        lower += upper
        return self.cast(lower, x.dtype).reshape(*rows.shape, -1)

    def sample_bilinear_position_grads(
        self, grad: Array, x: Array, columns: Array, rows: Array
    ) -> tuple[Array, Array]:
        """Return the gradients of `columns` and `rows`, given that of the samples."""
        indices, u, v = self._locate_samples(x.shape, columns, rows)
        grad, edges = self._to_rows(grad, u.dtype), self._gather_edges(x, indices, u.dtype)
        upper, upper_slope, lower, lower_slope = (self.dot_rows(grad, edge) for edge in edges)
        twist = lower_slope - upper_slope
        grad_columns, grad_rows = upper_slope + twist * v[:, 0], lower - upper + twist * u[:, 0]
        return grad_columns.reshape(rows.shape), grad_rows.reshape(rows.shape)

    def dot_rows(self, a: Array, b: Array) -> Array:
        """Return the dot product [P] of each pair of rows of `a` and `b` [P, C]."""
        return (a * b).sum(1)

    def sample_bilinear_image_grad(
        self, grad: Array, shape: Shape, columns: Array, rows: Array
    ) -> Array:
        """Return the gradient of images of `shape`, given that of the samples."""
        indices, u, v = self._locate_samples(shape, columns, rows)
        grad, padded_shape = self._to_rows(grad, u.dtype), _get_padded_shape(shape)
        terms = self.allocate_rows((4, *grad.shape), grad.dtype)
        weights = (1 - u) * (1 - v), u * (1 - v), (1 - u) * v, u * v
        for corner, weight in enumerate(weights):
            self.xp.multiply(grad, weight, out=terms[corner])
        corners = self.xp.concatenate([indices + offset for offset in _get_corner_offsets(shape)])
        total = self.scatter_add_rows(
            math.prod(padded_shape[:3]), corners, terms.reshape(-1, shape[3])
        )
        return total.reshape(padded_shape)[:, MARGIN:-MARGIN, MARGIN:-MARGIN]

    def _to_rows(self, grad: Array, dtype: Any) -> Array:
        """Copy `grad` [N, P, C] to [N · P, C], in the layout of `allocate_rows`."""
        self.copy_into(rows := self.allocate_rows(grad.shape, dtype), grad)
        return rows.reshape(-1, grad.shape[2])

    def _locate_samples(
        self, shape: Shape, columns: Array, rows: Array
    ) -> tuple[Array, Array, Array]:
        """Return each sample's index [N · P] in the table, and its x and y [N · P, 1] past it."""
        xp, (batch_size, height, width, _) = self.xp, _get_padded_shape(shape)
        u, v = columns.clip(-MARGIN, shape[2]), rows.clip(-MARGIN, shape[1])
        left, top = xp.floor(u), xp.floor(v)
        indices = top.astype(np.int32) * width + left.astype(np.int32)
        first, image_size = MARGIN * (width + 1), height * width
        indices = indices.clip(-first, image_size - first - width - 2)  # for a position of NaN
        indices = indices + xp.arange(first, batch_size * image_size, image_size)[:, None]
        return indices.ravel(), (u - left).reshape(-1, 1), (v - top).reshape(-1, 1)

    def _gather_edges(self, x: Array, indices: Array, dtype: Any) -> list[Array]:
        """Return the left pixel and the slope of each sample's upper row, then of its lower row."""
        padded = self.allocate_rows(_get_padded_shape(x.shape), dtype)
        padded.fill(0)
        self.copy_into(padded[:, MARGIN:-MARGIN, MARGIN:-MARGIN], x)
        table = padded.reshape(-1, x.shape[3])
        edges = [self.take_rows(table, indices + offset) for offset in _get_corner_offsets(x.shape)]
        edges[1] -= edges[0]
        edges[3] -= edges[2]
        return edges


def _get_padded_shape(shape: Shape) -> Shape:
    return shape[0], shape[1] + 2 * MARGIN, shape[2] + 2 * MARGIN, shape[3]


def _get_corner_offsets(shape: Shape) -> tuple[int, ...]:
    """Return the offsets in the table of a sample's four pixels, in row-major order."""
    width = _get_padded_shape(shape)[2]
    return 0, 1, width, width + 1
