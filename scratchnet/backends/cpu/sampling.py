"""Resampling as banded GEMMs, and gathers and scatters that avoid NumPy's slow `add.at` of rows."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cpu.allocator import empty
from scratchnet.backends.cpu.parallel import CHUNK_SIZE, parallel_for, parallel_rows, split_range
from scratchnet.backends.portable import Backend
from scratchnet.backends.portable.sampling import Taps
from scratchnet.backends.types import Array, Shape, are_float32

BAND_LENGTH = 16  # outputs or inputs, whichever are more; a longer band multiplies more zeros
MAX_NARROW_CHANNELS = 7  # with so few, NumPy's inner loops must run along another axis
MIN_ROUND_ROWS = 8  # of a scatter's round; with fewer, summing each row's remainder is faster


class Band(NamedTuple):
    """The dense block of a sparse matrix that computes `outputs` from `inputs`."""

    outputs: slice
    inputs: slice
    matrix: Array


@functools.lru_cache(maxsize=256)
def _split_into_bands(taps: Taps, channels: int | None) -> list[Band]:
    """Return the bands of `taps`, which multiply from the left.

    Given `channels`, they multiply rows of that many interleaved signals from the right.
    """
    step = channels or 1
    bands, length = [], BAND_LENGTH * len(taps) // max(len(taps), taps.input_length)
    for rows in split_range(len(taps), max(length, 4)):
        indices = taps.indices[rows]
        start, stop = int(indices.min()), int(indices.max()) + 1
        matrix = np.zeros((len(indices), stop - start), np.float32)
        np.add.at(matrix, (np.arange(len(indices))[:, None], indices - start), taps.weights[rows])
        outputs = slice(rows.start * step, rows.stop * step)
        if channels:
            matrix = np.kron(matrix.T, np.eye(channels, dtype=np.float32)).copy()
        bands.append(Band(outputs, slice(start * step, stop * step), matrix))
    return bands


def _multiply_bands(x: Array, taps: Taps) -> Array | None:
    """Multiply `x` [outer, length, inner] by `taps`, or return None unless all values are finite.

    A band's zeros would spread an infinity or NaN to outputs that don't depend on it.
    """
    outer, length, inner = x.shape
    y, is_narrow = empty((outer, len(taps), inner)), inner <= MAX_NARROW_CHANNELS
    bands, squared_norms = _split_into_bands(taps, inner if is_narrow else None), []

    def multiply(task: tuple[slice, slice]) -> None:
        source, target, group = x[task[0]], y[task[0]], bands[task[1]]
        if is_narrow:
            source, target = source.reshape(len(source), -1), target.reshape(len(target), -1)
        for outputs, inputs, matrix in group:
            if is_narrow:
                np.matmul(source[:, inputs], matrix, out=target[:, outputs])
            else:
                np.matmul(matrix, source[:, inputs], out=target[:, outputs])
        # Such a value shows on both sides, so read the smaller.
        written = target[:, group[0].outputs.start : group[-1].outputs.stop]
        values = source if source.size < written.size else written
        squared_norms.append(np.vdot(values, values))

    row_size = max(length, len(taps)) * inner
    parts, groups = split_range(outer, CHUNK_SIZE // row_size), [slice(None)]
    if outer == 1 and row_size > CHUNK_SIZE:
        groups = split_range(len(bands), len(bands) * CHUNK_SIZE // row_size)
    parallel_for(multiply, [*itertools.product(parts, groups)])
    return y if np.isfinite(squared_norms).all() else None


def _scatter_in_rounds(indices: Array, rows: Array, out: Array) -> None:
    """Write the sum of the `rows` [P, C] at each of `indices` [P] to `out` [L, C].

    Round r adds the r-th row of every index that has as many, so no round has a duplicate.
    """
    order = np.argsort(indices.astype(np.min_scalar_type(len(out))), kind="stable")
    counts = np.bincount(indices, minlength=len(out))
    starts, targets = counts.cumsum() - counts, np.flatnonzero(counts)
    targets = targets[np.argsort(-counts[targets], kind="stable")]  # a round takes a prefix
    starts, counts = starts[targets], counts[targets]
    sums, rank = rows.take(order[starts], 0), 1
    while (active_count := np.count_nonzero(counts > rank)) >= MIN_ROUND_ROWS:
        sums[:active_count] += rows.take(order[starts[:active_count] + rank], 0)
        rank += 1
    for i in range(active_count):
        sums[i] += rows[order[starts[i] + rank : starts[i] + counts[i]]].sum(0)
    out[targets] = sums


def _copy_channels(destination: Array, source: Array) -> None:
    """Copy `source` [..., C], one channel at a time if there are few."""
    channels = source.shape[-1]
    for channel in range(channels) if channels <= MAX_NARROW_CHANNELS else [slice(None)]:
        destination[..., channel] = source[..., channel]


class Sampling(Backend):
    """The CPU's overrides of the primitives that gather and scatter."""

    def resample(self, x: Array, axis: int, taps: Taps) -> Array:
        shape = *x.shape[:axis], len(taps), *x.shape[axis + 1 :]
        rows = x.reshape(math.prod(shape[:axis]), x.shape[axis], math.prod(shape[axis + 1 :]))
        if x.size and taps.is_selection:
            y, indices = empty((len(rows), len(taps), rows.shape[2]), x.dtype), taps.indices[:, 0]
            parallel_rows(lambda source, out: source.take(indices, 1, out, "clip"), rows, y)
            return y.reshape(shape)
        y = _multiply_bands(np.ascontiguousarray(rows), taps) if x.size and are_float32(x) else None
        return super().resample(x, axis, taps) if y is None else y.reshape(shape)

    def scatter_add_rows(self, row_count: int, indices: Array, rows: Array) -> Array:
        if not (rows.size and are_float32(rows)):
            return super().scatter_add_rows(row_count, indices, rows)
        out = self.allocate_rows((row_count, rows.shape[1]), np.float32)
        out.fill(0)
        if rows.shape[1] > MAX_NARROW_CHANNELS:
            _scatter_in_rounds(indices.astype(np.intp), rows, out)
        else:
            for plane, values in zip(out.T, rows.T, strict=True):
                np.add.at(plane, indices, values)  # which is fast on one axis
        return out

    def allocate_rows(self, shape: Shape, dtype: Any) -> Array:
        if shape[-1] > MAX_NARROW_CHANNELS:
            return empty(shape, dtype)
        return np.moveaxis(empty((shape[-1], *shape[:-1]), dtype), 0, -1)

    def take_rows(self, table: Array, indices: Array) -> Array:
        rows = self.allocate_rows((len(indices), table.shape[1]), table.dtype)
        if table.shape[1] > MAX_NARROW_CHANNELS:
            return table.take(indices, 0, rows, "clip")  # the default mode would buffer `rows`
        return table.T.take(indices, 1, rows.T, "clip").T

    def dot_rows(self, a: Array, b: Array) -> Array:
        return np.einsum("pc,pc->p", a, b)

    def sample_bilinear(self, x: Array, columns: Array, rows: Array) -> Array:
        y, sample = empty((*rows.shape, x.shape[3]), x.dtype), super().sample_bilinear
        parallel_rows(lambda y, *inputs: _copy_channels(y, sample(*inputs)), y, x, columns, rows)
        return y

    def sample_bilinear_position_grads(
        self, grad: Array, x: Array, columns: Array, rows: Array
    ) -> tuple[Array, Array]:
        grad_columns, grad_rows = empty((2, *rows.shape), rows.dtype)
        compute = super().sample_bilinear_position_grads

        def backpropagate(
            grad: Array, grad_columns: Array, grad_rows: Array, *inputs: Array
        ) -> None:
            grad_columns[...], grad_rows[...] = compute(grad, *inputs)

        parallel_rows(backpropagate, grad, grad_columns, grad_rows, x, columns, rows)
        return grad_columns, grad_rows

    def sample_bilinear_image_grad(
        self, grad: Array, shape: Shape, columns: Array, rows: Array
    ) -> Array:
        grad_x, compute = empty(shape, grad.dtype), super().sample_bilinear_image_grad

        def backpropagate(grad: Array, grad_x: Array, *positions: Array) -> None:
            _copy_channels(grad_x, compute(grad, grad_x.shape, *positions))

        parallel_rows(backpropagate, grad, grad_x, columns, rows)
        return grad_x
