"""Sorting, deterministic scatter-add and resampling. See kernels/sort.cu and sampling.cu."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.device import CudaDevice, get_vector_size, is_supported_array
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.portable.sampling import Taps
from scratchnet.backends.types import Array, Shape

RUN_LENGTH = compiler.get_constant("sort.cu", "RUN_LENGTH")


class SortInput(NamedTuple):
    floats: Array | None = None
    integers: Array | None = None


class IndexingMixin(CudaDevice):
    def argsort(self, x: Array) -> Array:
        if x.size and x.ndim and (is_supported_array(x) or np.can_cast(x.dtype, np.int64)):
            return self._sort_rows(x)[1]
        return super().argsort(x)

    def _sort_rows(self, x: Array) -> tuple[Array, Array]:
        """Return int64 keys sorted along the last axis, and their indices. Integers are keys."""
        if x.dtype.kind == "f":
            source = SortInput(floats=self.make_contiguous(x, np.float32))
        else:
            source = SortInput(integers=self.make_contiguous(x, np.int64))
        keys, indices = (self.xp.empty(x.shape, np.int64) for _ in range(2))
        length, run_length = x.shape[-1], RUN_LENGTH
        self.launch.for_each(
            "sort_runs", x.size, input=source, keys=keys, indices=indices, length=length
        )
        while run_length < length:
            merged_keys, merged_indices = (self.xp.empty(x.shape, np.int64) for _ in range(2))
            self.launch.for_each(
                "merge_runs", x.size, keys=keys, indices=indices, merged_keys=merged_keys,
                merged_indices=merged_indices, length=length, run_length=run_length,
            )  # fmt: skip
            keys, indices, run_length = merged_keys, merged_indices, 2 * run_length
        return keys, indices

    def scatter_add(self, shape: Shape, index: Any, values: Array) -> Array:
        """Return zeros with `values` added at `index`. Floats are added in a fixed order."""
        if not (is_supported_array(values) and shape):
            return super().scatter_add(shape, index, values)
        indices, rank = self._flatten_subscript(shape, index)
        values = self.xp.broadcast_to(values, (*indices.shape, *shape[rank:]))
        rows = self.reshape(values, (indices.size, math.prod(shape[rank:])))
        total = self._sum_rows_by_index(math.prod(shape[:rank]), indices.ravel(), rows)
        return self.cast(total, values.dtype).reshape(shape)

    def _flatten_subscript(self, shape: Shape, index: Any) -> tuple[Array, int]:
        """Return the flat indices that `index` selects in the leading axes, and their rank.

        The other axes are selected whole, so one index is sorted for each row of those.
        """
        parts = index if isinstance(index, tuple) else (index,)
        while len(parts) > 1 and _is_last_part_redundant(parts):
            parts = parts[:-1]
        if not all(isinstance(p, self.xp.ndarray) and p.dtype.kind != "b" for p in parts):
            rank = len(shape) if _has_ellipsis(parts) else sum(map(_count_indexed_axes, parts))
            return self.xp.arange(math.prod(shape[:rank])).reshape(shape[:rank])[parts], rank
        indices = self._wrap_indices(parts[0], shape[0])
        for part, size in zip(parts[1:], shape[1:], strict=False):
            indices = indices * size + self._wrap_indices(part, size)
        return indices, len(parts)

    def _wrap_indices(self, indices: Array, size: int) -> Array:
        """Return int64 `indices` modulo `size`, as CuPy reads those that are out of range."""
        return self.cast(indices, np.int64) % size

    def scatter_add_rows(self, row_count: int, indices: Array, rows: Array) -> Array:
        if not is_supported_array(rows):
            return super().scatter_add_rows(row_count, indices, rows)
        return self._sum_rows_by_index(row_count, self._wrap_indices(indices, row_count), rows)

    def _sum_rows_by_index(self, row_count: int, indices: Array, rows: Array) -> Array:
        """Return float32 [row_count, C]: the sums of the `rows` [P, C] with equal `indices` [P]."""
        key_count, channels = rows.shape
        total = self.xp.zeros((row_count, channels), np.float32)
        if rows.size and row_count:
            keys, order = self._sort_rows(indices)
            carries = self.xp.empty((ceil_div(key_count, RUN_LENGTH), channels), np.float32)
            launch = functools.partial(
                self.launch.for_each, keys=keys, total=total, carries=carries, key_count=key_count,
                channels=channels,
            )  # fmt: skip
            launch("sum_sorted_rows", rows.size, rows=self.make_contiguous(rows), order=order)
            launch("add_carries", carries.size - channels)
        return total

    def resample(self, x: Array, axis: int, taps: Taps) -> Array:
        if not is_supported_array(x):
            return super().resample(x, axis, taps)
        indices, weights = self.get_tap_tables(taps, np.dtype(np.float32))
        inner_size = math.prod(x.shape[axis + 1 :])
        vector_size = get_vector_size(inner_size)
        y = self.xp.empty((*x.shape[:axis], len(taps), *x.shape[axis + 1 :]), x.dtype)
        self.launch.for_each(
            "resample_axis", y.size // vector_size, x=self.make_contiguous(x).ravel(), y=y.ravel(),
            indices=indices, weights=weights, tap_count=len(indices), input_length=x.shape[axis],
            output_length=len(taps), inner_size=inner_size // vector_size, VECTOR_SIZE=vector_size,
        )  # fmt: skip
        return y


def _has_ellipsis(parts: tuple[Any, ...]) -> bool:
    return any(part is ... for part in parts)


def _is_last_part_redundant(parts: tuple[Any, ...]) -> bool:
    """Return whether a subscript selects the same without its last part, as [i, :] does."""
    is_full_slice = isinstance(parts[-1], slice) and parts[-1] == slice(None)
    return parts[-1] is ... or (is_full_slice and not _has_ellipsis(parts))


def _count_indexed_axes(part: Any) -> int:
    """Return how many axes one part of a subscript consumes. A mask may consume several."""
    if part is None:
        return 0
    array = part if hasattr(part, "dtype") else np.asarray(part)
    return int(array.ndim) if array.dtype.kind == "b" else 1
