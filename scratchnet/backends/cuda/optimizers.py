"""SGD, Adam, RMSprop, loss scaling, weight EMA and the step counter.

See kernels/optimizers.cu and kernels/training_step.cu, whose structs the named tuples mirror.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.device import THREADS, CudaDevice
from scratchnet.backends.cuda.launcher import MAX_LOAD_BYTES, ceil_div
from scratchnet.backends.portable.optimizers import AVERAGE_WARMUP
from scratchnet.backends.types import Array, are_float32

MAX_SEGMENTS = compiler.get_constant("optimizers.cu", "MAX_SEGMENTS")
CHUNK_SIZE = compiler.get_constant("optimizers.cu", "CHUNK_SIZE")
MAX_UPDATE_BLOCKS = 4096  # several waves on any GPU; each block pays for AdamW's counter once


class Segment(NamedTuple):
    source: Array
    destination: Array
    size: int
    first_block: int


class LossScaleState(NamedTuple):
    scale: Array | None = None
    growth_tracker: Array | None = None
    inv_scale: Array | None = None
    growth_interval: int = 0


class StepArguments(NamedTuple):
    weights: Array
    grads: Array
    lr: Array
    inv_scale: Array | None
    weight_decay: float
    decayed_count: int
    count: int  # type: ignore[assignment]
    vector_count: int

    @classmethod
    def create(cls, arrays: Sequence[Array], *scalars: Any) -> Self:
        """`arrays` are the weights, the gradients and the state; `scalars` are the next fields."""
        is_aligned = not any(x.data.ptr % MAX_LOAD_BYTES for x in arrays)
        count = arrays[0].size
        return cls._make([*arrays[:2], *scalars, count, count // 4 if is_aligned else 0])

    @property
    def grid(self) -> tuple[int]:
        """The number of blocks for a grid-stride loop over the weights."""
        return (min(ceil_div(self.count, 4 * THREADS), MAX_UPDATE_BLOCKS),)


def _are_supported(*arrays: Array) -> bool:
    """Return whether all `arrays` are float32, and not all are empty."""
    return are_float32(*arrays) and any(array.size for array in arrays)


class OptimizerMixin(CudaDevice):
    def flatten_arrays(self, arrays: Sequence[Array]) -> Array:
        """Concatenate the elements of `arrays` into one vector.

        CuPy's `concatenate` uploads the addresses of over eight arrays, which a graph forbids.
        """
        if not _are_supported(*arrays):
            return super().flatten_arrays(arrays)
        return self._gather_flat(arrays, None)

    def flatten_scaled_gradients(
        self, grads: Sequence[Array], scale: Array, growth_tracker: Array, growth_interval: int
    ) -> tuple[Array, Array]:
        """Return `grads` concatenated and 1 / scale (0 on overflow), and update `scale`."""
        if not _are_supported(*grads):
            return super().flatten_scaled_gradients(grads, scale, growth_tracker, growth_interval)
        inv_scale = self.xp.empty((), np.float32)
        state = LossScaleState(scale, growth_tracker, inv_scale, growth_interval)
        return self._gather_flat(grads, state), inv_scale

    def update_averages(
        self, averages: Sequence[Array], values: Sequence[Array], update_count: Array, decay: float
    ) -> None:
        """Move each exponential moving average toward its value, and increment `update_count`."""
        if not (_are_supported(*averages, *values) and all(x.flags.c_contiguous for x in averages)):
            return super().update_averages(averages, values, update_count, decay)
        for segments, grid, is_last in self._batch_segments(values, averages):
            self.launch(
                "average_segments", grid, segments=segments, update_count=update_count,
                min_weight=1 - decay, warmup=AVERAGE_WARMUP,
                counter=self.allocate_zeros((), np.int32) if is_last else None,
            )  # fmt: skip

    def _gather_flat(self, arrays: Sequence[Array], state: LossScaleState | None) -> Array:
        """Copy `arrays` into one vector. With `state`, detect overflow to update the loss scale."""
        offsets = [0, *itertools.accumulate(array.size for array in arrays)]
        flat = self.xp.empty(offsets[-1], np.float32)
        destinations = (flat[start:end] for start, end in itertools.pairwise(offsets))
        overflow = self.allocate_zeros((), np.int32) if state else None
        for segments, grid, is_last in self._batch_segments(arrays, destinations):
            self.launch(
                "gather_segments", grid, segments=segments, overflow=overflow,
                counter=self.allocate_zeros((), np.int32) if state and is_last else None,
                state=state or LossScaleState(),
            )  # fmt: skip
        return flat

    def _batch_segments(
        self, inputs: Sequence[Array], destinations: Iterable[Array]
    ) -> Iterator[tuple[list[Segment], tuple[int], bool]]:
        """Yield each launch's segments, its grid, and whether it is the last."""
        pairs = [pair for pair in zip(inputs, destinations, strict=True) if pair[0].size]
        for start in range(0, len(pairs), MAX_SEGMENTS):
            segments, block_count = [], 0
            for x, destination in pairs[start : start + MAX_SEGMENTS]:
                if x.size != destination.size:
                    raise ValueError(f"expected {destination.size} elements, got shape {x.shape}")
                source = x if x.flags.c_contiguous else self.make_contiguous(x)
                segments.append(Segment(source, destination, x.size, block_count))
                block_count += ceil_div(x.size, CHUNK_SIZE)
            yield segments, (block_count,), start + MAX_SEGMENTS >= len(pairs)

    def sgd_update(
        self,
        weights: Array,
        grads: Array,
        momentum_buffer: Array,
        lr: Array,
        inv_scale: Array | None,
        *,
        momentum: float,
        nesterov: bool,
        weight_decay: float,
        decayed_count: int,
    ) -> None:
        """Apply one SGD step to the flat `weights` in place. `inv_scale` = 0 skips it."""
        if not _are_supported(*(arrays := (weights, grads, momentum_buffer))):
            return super().sgd_update(
                weights, grads, momentum_buffer, lr, inv_scale, momentum=momentum,
                nesterov=nesterov, weight_decay=weight_decay, decayed_count=decayed_count,
            )  # fmt: skip
        arguments = StepArguments.create(arrays, lr, inv_scale, weight_decay, decayed_count)
        self.launch(
            "sgd_update", arguments.grid, arguments=arguments, momentum_buffer=momentum_buffer,
            momentum=momentum, nesterov=nesterov,
        )  # fmt: skip

    def adamw_update(
        self,
        weights: Array,
        grads: Array,
        exp_avg: Array,
        exp_avg_sq: Array,
        step_count: Array,
        lr: Array,
        inv_scale: Array | None,
        *,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decayed_count: int,
        is_decoupled: bool = True,
    ) -> None:
        """Apply one Adam(W) step to the flat `weights` in place. `inv_scale` = 0 skips it."""
        if not _are_supported(*(arrays := (weights, grads, exp_avg, exp_avg_sq))):
            return super().adamw_update(
                weights, grads, exp_avg, exp_avg_sq, step_count, lr, inv_scale,
                betas=betas, eps=eps, weight_decay=weight_decay, decayed_count=decayed_count,
                is_decoupled=is_decoupled,
            )  # fmt: skip
        arguments = StepArguments.create(arrays, lr, inv_scale, weight_decay, decayed_count)
        self.launch(
            "adamw_update", arguments.grid, arguments=arguments, exp_avg=exp_avg,
            exp_avg_sq=exp_avg_sq, step_count=step_count, counter=self.allocate_zeros((), np.int32),
            one_minus_beta1=1 - betas[0], one_minus_beta2=1 - betas[1], eps=eps,
            is_decoupled=is_decoupled,
        )  # fmt: skip

    def rmsprop_update(
        self,
        weights: Array,
        grads: Array,
        square_avg: Array,
        momentum_buffer: Array,
        lr: Array,
        inv_scale: Array | None,
        *,
        alpha: float,
        eps: float,
        momentum: float,
        weight_decay: float,
        decayed_count: int,
    ) -> None:
        """Apply one RMSprop step to the flat `weights` in place. `inv_scale` = 0 skips it."""
        if not _are_supported(*(arrays := (weights, grads, square_avg, momentum_buffer))):
            return super().rmsprop_update(
                *arrays, lr, inv_scale, alpha=alpha, eps=eps, momentum=momentum,
                weight_decay=weight_decay, decayed_count=decayed_count,
            )  # fmt: skip
        arguments = StepArguments.create(arrays, lr, inv_scale, weight_decay, decayed_count)
        self.launch(
            "rmsprop_update", arguments.grid, arguments=arguments, square_avg=square_avg,
            momentum_buffer=momentum_buffer, one_minus_alpha=1 - alpha, eps=eps, momentum=momentum,
        )  # fmt: skip

    def advance_step(
        self, step_index: Array, loss: Array, total_loss: Array, lr_table: Array, lr: Array
    ) -> None:
        """Add `loss` to `total_loss`, increment `step_index` and load the next step's `lr`."""
        if not are_float32(loss, total_loss, lr_table, lr):
            return super().advance_step(step_index, loss, total_loss, lr_table, lr)
        self.launch.for_each(
            "advance_step", 1, step_index=step_index, loss=loss, total_loss=total_loss,
            lr_table=lr_table, lr=lr,
        )  # fmt: skip

    def are_finite(self, arrays: Sequence[Array]) -> bool:
        """Return whether no value in `arrays` is infinite or NaN, with one download."""
        if not (arrays and are_float32(*arrays)):
            return super().are_finite(arrays)
        values, flag = self.flatten_arrays(arrays), self.allocate_zeros((1,), np.int32)
        self.launch.for_each("flag_nonfinite", values.size, values=values, flag=flag)
        return not self.to_host(flag).item()
