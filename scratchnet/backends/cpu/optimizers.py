"""Optimizer steps on chunks of the flat parameters, whose temporaries stay in cache.

A step is bound by memory, so the gradients are read where they lie, without a flat copy. The
results are bitwise equal to the portable ones.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scratchnet.backends.cpu.allocator import empty, get_scratch
from scratchnet.backends.cpu.parallel import parallel_for, parallel_map, split_range
from scratchnet.backends.portable import Backend
from scratchnet.backends.portable.optimizers import CLIP_EPS
from scratchnet.backends.types import Array

OPTIMIZER_CHUNK_SIZE = 1 << 16  # elements
MIN_PARALLEL_SIZE = 16 * OPTIMIZER_CHUNK_SIZE


class Concatenation:
    """The elements `span` of flat `arrays` end to end, which are copied only by `np.asarray`.

    `starts` has the index of each array's first element, and then the total size.
    """

    def __init__(self, arrays: Sequence[Array], starts: Sequence[int], span: range) -> None:
        self.arrays, self.starts, self.span = arrays, starts, span

    def __getitem__(self, part: slice) -> "Concatenation":
        return Concatenation(self.arrays, self.starts, self.span[part])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        start, stop = self.span.start, self.span.stop
        first = min(bisect.bisect_right(self.starts, start), len(self.arrays)) - 1
        indices = range(first, max(bisect.bisect_left(self.starts, stop), first + 1))
        parts = [
            self.arrays[i][max(start - self.starts[i], 0) : stop - self.starts[i]] for i in indices
        ]
        return np.array(parts[0], dtype, copy=copy) if len(parts) == 1 else np.concatenate(parts)


class Optimizers(Backend):
    """The CPU's overrides of the optimizer steps and of gradient clipping."""

    def flatten_arrays(self, arrays: Sequence[Array]) -> Array:
        ends = np.cumsum([array.size for array in arrays])
        if ends[-1] < MIN_PARALLEL_SIZE:
            return super().flatten_arrays(arrays)
        flat = empty((ends[-1],), np.result_type(*{array.dtype for array in arrays}))
        pairs = list(zip(np.split(flat, ends[:-1]), arrays, strict=True))
        parallel_for(lambda pair: np.copyto(pair[0].reshape(pair[1].shape), pair[1]), pairs)
        return flat

    def gather_gradients(self, grads: Sequence[Array]) -> Array:
        starts = [0, *itertools.accumulate(grad.size for grad in grads)]
        if starts[-1] < MIN_PARALLEL_SIZE:
            return self.flatten_arrays(grads)
        return Concatenation([grad.ravel() for grad in grads], starts, range(starts[-1]))

    def clip_gradient_norm(
        self, grads: Sequence[Array], max_norm: float, norm_type: float, scale: Array | None
    ) -> tuple[Sequence[Array], Array]:
        """Return `grads` themselves if they are within `max_norm`, which is the usual case."""
        if norm_type != 2 or scale is not None or sum(x.size for x in grads) < MIN_PARALLEL_SIZE:
            return super().clip_gradient_norm(grads, max_norm, norm_type, scale)
        norm = np.sqrt(np.sum(parallel_map(lambda grad: np.vdot(grad, grad), grads)))
        if (factor := np.minimum(max_norm / (norm + CLIP_EPS), 1)) != 1:
            grads = parallel_map(lambda x: np.multiply(x, factor, empty(x.shape, x.dtype)), grads)
        return grads, np.asarray(norm)

    def sgd_update(self, *arrays: Array, **settings: Any) -> None:
        *flat, lr, inv_scale = arrays
        update = _update_sgd_in_place if inv_scale is None else super().sgd_update
        _update_in_chunks(update, flat, lambda part: (lr, inv_scale), **settings)

    def rmsprop_update(self, *arrays: Array, **settings: Any) -> None:
        *flat, lr, inv_scale = arrays
        _update_in_chunks(super().rmsprop_update, flat, lambda part: (lr, inv_scale), **settings)

    def adamw_update(self, *arrays: Array, **settings: Any) -> None:
        *flat, step_count, lr, inv_scale = arrays
        initial_count = step_count.copy()

        def get_scalars(part: slice) -> tuple[Array, ...]:
            count = initial_count.copy() if part.start else step_count  # one chunk increments it
            return count, lr, inv_scale

        update = self._update_adam_in_place if inv_scale is None else super().adamw_update
        _update_in_chunks(update, flat, get_scalars, **settings)

    def _update_adam_in_place(
        self,
        *arrays: Array,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decayed_count: int,
        is_decoupled: bool = True,
    ) -> None:
        """Compute `Backend.adamw_update` without loss scaling, in two scratch buffers."""
        weights, grads, m, v, step_count, lr, _ = arrays
        scratch, update = get_scratch("temp", (2, len(weights)), weights.dtype)
        decayed = slice(decayed_count if weight_decay else 0)
        if not is_decoupled and decayed.stop:
            np.multiply(weights, weight_decay, out=scratch)[decayed_count:] = 0
            grads = np.add(scratch, grads, out=scratch)
        step_count += 1
        m += np.multiply(np.subtract(grads, m, out=update), 1 - betas[0], out=update)
        np.subtract(np.square(grads, out=update), v, out=update)
        v += np.multiply(update, 1 - betas[1], out=update)
        np.divide(v, self.compute_bias_correction(betas[1], step_count), out=scratch)
        np.divide(m, self.compute_bias_correction(betas[0], step_count), out=update)
        update /= np.add(np.sqrt(scratch, out=scratch), eps, out=scratch)
        if is_decoupled:
            update[decayed] += np.multiply(weights[decayed], weight_decay, out=scratch[decayed])
        weights -= np.multiply(update, lr, out=update)


def _update_sgd_in_place(
    weights: Array,
    grads: Array,
    momentum_buffer: Array,
    lr: Array,
    inv_scale: None,
    *,
    momentum: float,
    nesterov: bool,
    weight_decay: float,
    decayed_count: int,
) -> None:
    """Compute `Backend.sgd_update` without loss scaling, in two scratch buffers."""
    decayed, update = get_scratch("temp", (2, len(weights)), weights.dtype)
    if weight_decay and decayed_count:
        np.multiply(weights, weight_decay, out=decayed)[decayed_count:] = 0
        grads = np.add(decayed, grads, out=decayed)
    momentum_buffer *= momentum
    momentum_buffer += grads
    if nesterov:
        np.add(np.multiply(momentum_buffer, momentum, out=update), grads, out=update)
    weights -= np.multiply(update if nesterov else momentum_buffer, lr, out=update)


def _update_in_chunks(
    update: Callable[..., None],
    flat_arrays: Sequence[Array],
    get_scalars: Callable[[slice], Sequence[Array]],
    decayed_count: int,
    **settings: Any,
) -> None:
    """Apply the optimizer step `update` to chunks of `flat_arrays`, in parallel.

    Its positional arguments are a slice of each array, and then `get_scalars` of that slice.
    """

    def update_chunk(part: slice) -> None:
        arguments = *(np.asarray(array[part]) for array in flat_arrays), *get_scalars(part)
        update(*arguments, decayed_count=max(decayed_count - part.start, 0), **settings)

    count, size = len(flat_arrays[0]), OPTIMIZER_CHUNK_SIZE
    parallel_for(update_chunk, split_range(count, size) if count > size else [slice(0, count)])
