"""Reductions: sum, mean, standardization, attention gates, log-softmax and cross-entropy.

See kernels/reductions.cu, attention.cu and losses.cu.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda.device import (
    THREADS,
    CudaDevice,
    get_vector_size,
    is_supported_array,
    next_power_of_two,
)
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.types import Array, BackwardFn, GateBackwardFn, Shape, are_float32

TARGET_BLOCK_COUNT = 512  # a constant, so that the order of additions is the same on every GPU
LOADS_PER_THREAD = 4  # that are in flight at once
STATISTICS_SIZE = 3  # floats in `Statistics` of kernels/attention.cu
ROWS_PER_BLOCK = THREADS // 32  # of logits: one for each warp


class AxisShape(NamedTuple):
    """Sizes in vectors. See kernels/axis_reduce.cuh."""

    outer: int
    length: int
    inner: int
    is_vector_along_length: bool

    @classmethod
    def from_elements(cls, shape: Shape) -> tuple["AxisShape", int]:
        """Return `shape`, [outer, length, inner], in vectors, and the size of a vector."""
        outer, length, inner = shape
        vector_size = get_vector_size(length if inner == 1 else inner)
        if inner == 1:
            return cls(outer, length // vector_size, 1, True), vector_size
        return cls(outer, length, inner // vector_size, False), vector_size


class AxisReduceLayout(NamedTuple):
    shape: AxisShape
    lanes: int
    slices: int
    inner_tiles: int
    partial_sums: Array | None
    counters: Array | None


class Targets(NamedTuple):
    probabilities: Array | None = None
    labels32: Array | None = None
    labels64: Array | None = None
    label_smoothing: float = 0
    ignore_index: int = 0


def view_as_rows(x: Array) -> Array:
    """Return a view of contiguous `x` [outer, length, inner] whose last axis holds the vectors."""
    return x.reshape(x.shape[:2]) if x.shape[2] == 1 else x


class ReductionMixin(CudaDevice):
    def sum(self, x: Array, axes: Shape, dtype: Any = None) -> Array:
        output_dtype = np.dtype(dtype or x.dtype)
        if not (is_supported_array(x) and output_dtype in (np.float16, np.float32)):
            return super().sum(x, axes, dtype)
        return self._sum_axes(x, axes, output_dtype, divisor=1)

    def mean(self, x: Array, axes: Shape) -> Array:
        if not is_supported_array(x):
            return super().mean(x, axes)
        return self._sum_axes(x, axes, x.dtype, math.prod(x.shape[axis] for axis in axes))

    def standardize(
        self, x: Array, weights: Array, std_floor: float, limit: float | None = None
    ) -> tuple[Array, Array]:
        """Return the rows of `x` at zero weighted mean and unit variance, and their 1 / std."""
        if not (are_float32(x, weights) and x.size):
            return super().standardize(x, weights, std_floor, limit)
        row_count, length = x.shape
        y = self.xp.empty(x.shape, np.float32)
        inverse_stds = self.xp.empty((row_count, 1), np.float32)
        vector_size = 1 if length % 4 else 4
        self.launch(
            "standardize_rows", (row_count,), x=self.make_contiguous(x), min_variance=std_floor**2,
            weights=self.make_contiguous(weights), limit=limit or 0, y=y, inverse_stds=inverse_stds,
            length=length // vector_size, VECTOR_SIZE=vector_size,
        )  # fmt: skip
        return y, inverse_stds

    def _launch_axis_reduction(
        self, name: str, shape: Shape, state_size: int = 1, /, **arguments: Any
    ) -> None:
        """Launch a kernel that uses `AxisReducer` on `shape`, [outer, length, inner].

        `state_size` is the number of floats that it accumulates for each output element.
        """
        vectors, vector_size = AxisShape.from_elements(shape)
        outer, length, inner, _ = vectors
        # Lanes cover a cache line, or as little as one of its four sectors if that leaves enough
        # slices to load all of `length` in one round.
        lanes = 8 if vector_size > 1 else 32
        slices = next_power_of_two(ceil_div(length, LOADS_PER_THREAD))
        if THREADS // slices >= lanes // 4:
            lanes = min(lanes, THREADS // slices)
        lanes = min(lanes, next_power_of_two(inner))
        slices = min(slices, THREADS // lanes)
        inner_tiles = ceil_div(inner, lanes)
        tile_count = ceil_div(outer, THREADS // (lanes * slices)) * inner_tiles
        # A split costs a second round of latency, so each must save at least two.
        max_split_count = length // (2 * LOADS_PER_THREAD * slices)
        split_count = max(min(TARGET_BLOCK_COUNT // tile_count, max_split_count), 1)
        partial_sums = counters = None
        if split_count > 1:
            partial_count = split_count * outer * inner * vector_size * state_size
            partial_sums = self.xp.empty(partial_count, np.float32)
            counters = self.allocate_zeros((tile_count,), np.int32)
        layout = AxisReduceLayout(vectors, lanes, slices, inner_tiles, partial_sums, counters)
        grid = tile_count, split_count
        self.launch(name, grid, layout=layout, VECTOR_SIZE=vector_size, **arguments)

    def _sum_axes(self, x: Array, axes: Shape, dtype: Any, divisor: int) -> Array:
        """Return the sum over `axes`, divided by `divisor`. Adjacent axes share a launch."""
        remaining = {axis % x.ndim for axis in axes if x.shape[axis] > 1}
        if not remaining:
            return self.cast(x, dtype)
        start = end = max(remaining) + 1
        while start > 0 and (start - 1 in remaining or x.shape[start - 1] == 1):
            start -= 1
        remaining -= {*range(start, end)}
        outer, summed, inner = x.shape[:start], x.shape[start:end], x.shape[end:]
        x = self.make_contiguous(x).reshape([*map(math.prod, (outer, summed, inner))])
        y = self.xp.empty((*outer, *[1] * len(summed), *inner), np.float32 if remaining else dtype)
        self._launch_axis_reduction("sum_axis", x.shape, x=view_as_rows(x), y=y, divisor=divisor)
        return self._sum_axes(y, tuple(remaining), dtype, divisor=1)

    def global_pool(self, x: Array, with_maximum: bool) -> tuple[Array, BackwardFn]:
        """Return the float32 mean, and optionally maximum, of `x` [N, length, C] on axis 1."""
        if not is_supported_array(x):
            return super().global_pool(x, with_maximum)
        shape, dtype = x.shape, x.dtype
        outer, length, inner = shape
        if not with_maximum:
            mean = self._sum_axes(x, (1,), np.float32, divisor=length)
            return mean, lambda grad: self.xp.broadcast_to(
                self.cast(self.scale(grad, 1 / length), dtype), shape
            )
        rows = view_as_rows(self.make_contiguous(x))
        y = self.xp.empty((outer, 2, inner), np.float32)
        arrays = {"x": rows, "y": y, "tie_counts": self.xp.empty((outer, inner), np.float32)}
        self._launch_axis_reduction("global_pool", shape, STATISTICS_SIZE, divisor=length, **arrays)

        def backward_fn(grad: Array) -> Array:
            x_grad = self.xp.empty(rows.shape, dtype)
            self._launch_broadcast(
                "global_pool_backward", shape, y_grad=self.make_contiguous(grad, np.float32),
                mean_weight=1 / length, x_grad=x_grad, **arrays,
            )  # fmt: skip
            return x_grad.reshape(shape)

        return y, backward_fn

    def sigmoid_gate(
        self, x: Array, logits: Array, residual: Array | None
    ) -> tuple[Array, GateBackwardFn]:
        """Return x * sigmoid(logits), or ReLU of that plus `residual`, and a backward function."""
        if not is_supported_array(x):
            return super().sigmoid_gate(x, logits, residual)
        shape, dtype, has_residual = x.shape, x.dtype, residual is not None

        def get_rows(array: Array) -> Array:
            return view_as_rows(self.make_contiguous(array, dtype))

        x, logits = get_rows(x), self.make_contiguous(logits, np.float32)
        y = self.xp.empty(x.shape, dtype)
        residual = get_rows(residual) if has_residual else None
        self._launch_broadcast("sigmoid_gate", shape, x=x, logits=logits, residual=residual, y=y)
        relu_output = y if has_residual else x  # x is loaded anyway, so it costs no traffic

        def backward_fn(grad: Array) -> tuple[Array, Array, Array]:
            x_grad = self.xp.empty(shape, dtype)
            logits_grad = self.xp.empty(logits.shape, np.float32)
            residual_grad = self.xp.empty(shape, dtype) if has_residual else None
            self._launch_axis_reduction(
                "sigmoid_gate_backward", shape, y_grad=get_rows(grad), x=x, logits=logits,
                y=relu_output, x_grad=view_as_rows(x_grad), logits_grad=logits_grad,
                residual_grad=view_as_rows(residual_grad) if has_residual else None,
            )  # fmt: skip
            return x_grad, logits_grad, residual_grad

        return y.reshape(shape), backward_fn

    def _launch_broadcast(self, name: str, shape: Shape, /, **arguments: Any) -> None:
        """Launch a thread for each vector of an array of `shape`, [outer, length, inner]."""
        vectors, vector_size = AxisShape.from_elements(shape)
        count = vectors.outer * vectors.length * vectors.inner
        self.launch.for_each(name, count, shape=vectors, VECTOR_SIZE=vector_size, **arguments)

    def log_softmax(self, x: Array, axis: int) -> Array:
        if not (is_supported_array(x) and x.ndim and axis in (-1, x.ndim - 1)):
            return super().log_softmax(x, axis)
        y, row_count = self.xp.empty(x.shape, np.float32), x.size // x.shape[-1]
        self.launch(
            "log_softmax", (ceil_div(row_count, ROWS_PER_BLOCK),), y=y, row_count=row_count,
            logits=self.make_contiguous(x, np.float32), class_count=x.shape[-1],
        )  # fmt: skip
        return self.cast(y, x.dtype)

    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        label_smoothing: float = 0,
        ignore_index: int = -100,
        weight: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return the mean loss and its gradient in float32, since the loss scale comes later."""
        if weight is not None or not is_supported_array(logits):
            return super().cross_entropy(logits, targets, label_smoothing, ignore_index, weight)
        if targets.ndim == 2:
            pointers = Targets(probabilities=self.make_contiguous(targets, np.float32))
        elif targets.dtype == np.int32:
            pointers = Targets(labels32=self.make_contiguous(targets))
        else:
            pointers = Targets(labels64=self.make_contiguous(targets, np.int64))
        pointers = pointers._replace(label_smoothing=label_smoothing, ignore_index=ignore_index)
        (row_count, class_count), kept_count = logits.shape, None
        if targets.ndim == 1:
            kept_count = self.xp.empty((), np.float32)
            self.launch(
                "count_labels", (1,), targets=pointers, kept_count=kept_count, row_count=row_count
            )
        loss, grad = self.xp.empty((), np.float32), self.xp.empty(logits.shape, np.float32)
        self.launch(
            "cross_entropy", (ceil_div(row_count, ROWS_PER_BLOCK),),
            logits=self.make_contiguous(logits, np.float32),
            targets=pointers, kept_count=kept_count, loss=loss, grad=grad,
            row_losses=self.xp.empty(row_count, np.float32),
            counter=self.allocate_zeros((), np.int32), row_count=row_count, class_count=class_count,
        )  # fmt: skip
        return loss, grad
