"""Reading by index tables: resampling along an axis, and the scatter-add that undoes a gather."""

import functools
from typing import Any

import numpy as np

from scratchnet.backends.portable.base import BaseOps
from scratchnet.backends.types import Array


class Taps:
    """A sparse matrix on the host: output i is Σₜ weights[i, t] · input[indices[i, t]].

    Both tables are [output length, taps]. Instances compare by value, so that back ends can cache
    what they derive from them.
    """

    def __init__(self, indices: np.ndarray, weights: np.ndarray, input_length: int) -> None:
        self.indices, self.weights = indices.astype(np.int32), weights
        self.input_length = input_length
        self.is_selection = weights.shape[1] == 1 and bool((weights == 1).all())

    @classmethod
    def create_selection(cls, indices: np.ndarray, input_length: int) -> "Taps":
        """Return the matrix that copies the inputs at the flattened `indices`."""
        return cls(indices.reshape(-1, 1), np.ones((indices.size, 1)), input_length)

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        return self.input_length, self.indices.shape, self.indices.tobytes(), self.weights.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Taps) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __len__(self) -> int:
        return len(self.indices)

    @functools.cached_property
    def is_identity(self) -> bool:
        """Whether the output equals the input."""
        is_diagonal = self.indices == np.arange(len(self))[:, None]
        is_copy = ((self.weights * is_diagonal).sum(1) == 1) & (abs(self.weights).sum(1) == 1)
        return len(self) == self.input_length and bool(is_copy.all())

    @functools.cached_property
    def transposed(self) -> "Taps":
        """The transposed matrix. A short row is filled with a nearby index of weight 0."""
        outputs, taps = np.nonzero(self.weights)
        order = np.argsort(self.indices[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        inputs = self.indices[outputs, taps]
        starts = inputs.searchsorted(np.arange(self.input_length))
        ranks = np.arange(len(inputs)) - starts[inputs]
        indices = outputs.take(starts, mode="clip")[:, None].repeat(ranks.max() + 1, 1)
        weights = np.zeros(indices.shape)
        indices[inputs, ranks], weights[inputs, ranks] = outputs, self.weights[outputs, taps]
        return Taps(indices, weights, len(self))


class SamplingOps(BaseOps):
    """Primitives that gather and scatter along one axis."""

    @functools.cache  # noqa: B019  # never evicted, since a CUDA graph may hold the addresses
    def get_tap_tables(self, taps: Taps, dtype: Any) -> tuple[Array, Array]:
        """Upload int32 indices and weights of `dtype`, each [taps, output length]."""
        indices, weights = taps.indices.T.copy(), taps.weights.T.astype(dtype, order="C")
        return self.create_constant(indices), self.create_constant(weights)

    def resample(self, x: Array, axis: int, taps: Taps) -> Array:
        """Multiply `x` by the matrix `taps` along `axis`. Only a selection takes integers."""
        indices, weights = self.get_tap_tables(taps, np.promote_types(x.dtype, np.float32))
        if taps.is_selection:
            return x.take(indices[0], axis)
        weights = weights.reshape(*weights.shape, *(1,) * (x.ndim - axis - 1))
        y = x.take(indices[0], axis) * weights[0]
        for tap in range(1, len(indices)):
            y += x.take(indices[tap], axis) * weights[tap]
        return self.cast(y, x.dtype)

    def check_indices(self, indices: Array, count: int) -> None:
        """Raise IndexError for a value outside 0..count−1, unless that would synchronize a GPU."""
        if isinstance(indices, np.ndarray) and indices.size:
            low, high = indices.min(), indices.max()
            if low < 0 or high >= count:
                raise IndexError(f"expected indices from 0 to {count - 1}, got {low} to {high}")

    def scatter_add_rows(self, row_count: int, indices: Array, rows: Array) -> Array:
        """Add `rows` [P, C] at `indices` [P] into zeros [row_count, C], in float32 or wider."""
        rows = self.cast(rows, np.promote_types(rows.dtype, np.float32))
        return self.scatter_add((row_count, rows.shape[1]), indices, rows)
