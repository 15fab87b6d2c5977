"""Optimizer steps (SGD, Adam, RMSprop), gradient clipping, loss scaling and weight averaging.

They work in place, on flat arrays that hold all of a model's parameters. Whatever changes from
step to step is an array, so that the host never has to read or branch on it.
"""

import functools
import itertools
import math
from collections.abc import Sequence

from scratchnet.backends.portable.base import BaseOps
from scratchnet.backends.types import Array

AVERAGE_WARMUP = 9  # the update count at which the warm-up decay of a weight average is 0.5
# The largest gradient that enters float16 layers after scaling: 2¹¹ times float16's smallest normal
# number, and 2⁻¹⁹ of its largest, since a backward pass sums over pixels.
SCALED_GRADIENT_PEAK = 2**-3
MAX_GRADIENT_SCALE = 2**40
CLIP_EPS = 1e-6  # added to the gradients' norm before dividing by it, as in PyTorch


def _split_like(flat: Array, arrays: Sequence[Array]) -> list[Array]:
    """Return consecutive views of `flat` with the shapes of `arrays`."""
    ends = itertools.accumulate(array.size for array in arrays)
    return [flat[end - x.size : end].reshape(x.shape) for x, end in zip(arrays, ends, strict=True)]


def _add_weight_decay(
    grads: Array, weights: Array, inv_scale: Array | None, weight_decay: float, decayed_count: int
) -> Array:
    """Return the unscaled `grads`, plus the L2 penalty's for the first `decayed_count` weights."""
    grads = grads.copy() if inv_scale is None else grads * inv_scale
    grads[:decayed_count] += weight_decay * weights[:decayed_count]
    return grads


class OptimizerOps(BaseOps):
    """In-place updates of training state."""

    initial_loss_scale: float | None = None  # set by a back end whose gradients can underflow

    def compute_gradient_scale(self, grads: Sequence[Array]) -> Array:
        """Return a power of 2, at least 1, that brings the peak of `grads` to about 2⁻³."""
        xp, min_peak = self.xp, SCALED_GRADIENT_PEAK / MAX_GRADIENT_SCALE
        peak = functools.reduce(xp.maximum, (abs(grad).max() for grad in grads))
        ratio = SCALED_GRADIENT_PEAK / xp.maximum(self.cast(peak, "float32"), min_peak)
        return 2 ** xp.floor(xp.log2(xp.maximum(ratio, 1)))

    def gather_gradients(self, grads: Sequence[Array]) -> Array:
        """Return `grads` end to end, for slicing at their bounds and passing to an update."""
        return self.flatten_arrays(grads)

    def clip_gradient_norm(
        self, grads: Sequence[Array], max_norm: float, norm_type: float, scale: Array | None
    ) -> tuple[Sequence[Array], Array]:
        """Return `grads` rescaled to a total norm of at most `max_norm`, and their former norm.

        `grads` are multiples of the loss `scale`, if given, and stay so; the norms are unscaled.
        Gradients that have overflowed stay non-finite.
        """
        xp, flat = self.xp, self.flatten_arrays(grads)
        if norm_type == math.inf:
            norm = xp.abs(flat).max()
        else:
            powers = flat * flat if norm_type == 2 else xp.abs(flat) ** norm_type
            norm = powers.sum() ** (1 / norm_type)
        norm = norm if scale is None else norm / scale
        flat *= xp.minimum(max_norm / (norm + CLIP_EPS), 1)
        return _split_like(flat, grads), xp.asarray(norm)

    def clip_gradient_values(
        self, grads: Sequence[Array], limit: float, scale: Array | None
    ) -> Sequence[Array]:
        """Return `grads` clamped to ±`limit`, or to ±`limit` · `scale` except for overflows."""
        xp, flat = self.xp, self.flatten_arrays(grads)
        if scale is None:
            return _split_like(xp.clip(flat, -limit, limit), grads)
        clipped = xp.clip(flat, -limit * scale, limit * scale)
        return _split_like(xp.where(xp.isfinite(flat), clipped, flat), grads)

    def flatten_scaled_gradients(
        self, grads: Sequence[Array], scale: Array, growth_tracker: Array, growth_interval: int
    ) -> tuple[Array, Array]:
        """Flatten `grads`, and update the loss `scale` and `growth_tracker` in place.

        The scale halves on overflow, and doubles after `growth_interval` consecutive finite steps,
        which `growth_tracker` counts. Return the flat gradients and `inv_scale`: the reciprocal of
        the old scale, or 0 on overflow.
        """
        xp, flat = self.xp, self.flatten_arrays(grads)
        is_finite = xp.isfinite(flat).all()
        inv_scale = is_finite / scale
        growth_tracker[...] = (growth_tracker + 1) * is_finite
        should_grow = growth_tracker >= growth_interval
        scale[...] = xp.where(is_finite, xp.where(should_grow, scale * 2, scale), scale / 2)
        growth_tracker[...] = growth_tracker * ~should_grow
        return flat, inv_scale

    def update_averages(
        self, averages: Sequence[Array], values: Sequence[Array], update_count: Array, decay: float
    ) -> None:
        """Blend `values` into their exponential moving `averages`, and increment `update_count`.

        An average keeps the fraction `decay` of itself, or less in the first updates.
        """
        weight = self.xp.maximum(1 - decay, AVERAGE_WARMUP / (update_count + AVERAGE_WARMUP))
        for average, value in zip(averages, values, strict=True):
            average += weight * (value - average)
        update_count += 1

    def sgd_update(
        self,
        weights: Array,
        grads: Array,
        momentum_buffer: Array,
        lr: Array,
        inv_scale: Array | None,
        /,
        *,
        momentum: float,
        nesterov: bool,
        weight_decay: float,
        decayed_count: int,
    ) -> None:
        """Apply one step of SGD to flat `weights` and `momentum_buffer`, in place.

        `inv_scale` multiplies `grads`: 0 skips the step, and None means no loss scaling.
        `weight_decay` applies to the first `decayed_count` weights.
        """
        grads = _add_weight_decay(grads, weights, inv_scale, weight_decay, decayed_count)
        buffer = momentum * momentum_buffer + grads
        update = grads + momentum * buffer if nesterov else buffer
        self._commit_step(inv_scale, (weights, weights - lr * update), (momentum_buffer, buffer))

    def adamw_update(
        self,
        weights: Array,
        grads: Array,
        exp_avg: Array,
        exp_avg_sq: Array,
        step_count: Array,
        lr: Array,
        inv_scale: Array | None,
        /,
        *,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decayed_count: int,
        is_decoupled: bool = True,
    ) -> None:
        """Apply one step of AdamW to flat `weights`, both moments and `step_count`, in place.

        `step_count` is a float scalar. `inv_scale` and `decayed_count` are as in `sgd_update`.
        Unless `is_decoupled` this is Adam, whose weight decay is added to the gradient.
        """
        if weight_decay and not is_decoupled:
            grads = _add_weight_decay(grads, weights, inv_scale, weight_decay, decayed_count)
        elif inv_scale is not None:
            grads = grads * inv_scale
        step = step_count + 1
        m = exp_avg + (1 - betas[0]) * (grads - exp_avg)
        v = exp_avg_sq + (1 - betas[1]) * (grads * grads - exp_avg_sq)
        bias_correction1, bias_correction2 = (self.compute_bias_correction(b, step) for b in betas)
        update = m / bias_correction1 / (self.xp.sqrt(v / bias_correction2) + eps)
        if is_decoupled:
            update[:decayed_count] += weight_decay * weights[:decayed_count]
        state = (exp_avg, m), (exp_avg_sq, v), (step_count, step)
        self._commit_step(inv_scale, (weights, weights - lr * update), *state)

    def compute_bias_correction(self, beta: float, step: Array) -> Array:
        """Return Adam's 1 − beta^step. expm1 keeps its precision where `beta` is near 1."""
        return -self.xp.expm1(step * (math.log(beta) if beta else -math.inf))

    def rmsprop_update(
        self,
        weights: Array,
        grads: Array,
        square_avg: Array,
        momentum_buffer: Array,
        lr: Array,
        inv_scale: Array | None,
        /,
        *,
        alpha: float,
        eps: float,
        momentum: float,
        weight_decay: float,
        decayed_count: int,
    ) -> None:
        """Apply one step of RMSprop to flat `weights` and its state, in place, as `sgd_update`."""
        grads = _add_weight_decay(grads, weights, inv_scale, weight_decay, decayed_count)
        v = square_avg + (1 - alpha) * (grads * grads - square_avg)
        buffer = momentum * momentum_buffer + grads / (self.xp.sqrt(v) + eps)
        state = (square_avg, v), (momentum_buffer, buffer)
        self._commit_step(inv_scale, (weights, weights - lr * buffer), *state)

    def _commit_step(self, inv_scale: Array | None, *changes: tuple[Array, Array]) -> None:
        """Overwrite `old` with `new` for each (old, new) of `changes`, unless `inv_scale` is 0."""
        for old, new in changes:
            old[...] = new if inv_scale is None else self.xp.where(inv_scale > 0, new, old)

    def advance_step(
        self, step_index: Array, loss: Array, total_loss: Array, lr_table: Array, lr: Array
    ) -> None:
        """End step `step_index`, an int32 [1], in place.

        Add `loss` to `total_loss`, increment the index, and set `lr` to its entry of `lr_table`.
        """
        total_loss += loss
        step_index += 1
        lr[...] = lr_table[step_index].reshape(())

    def are_finite(self, arrays: Sequence[Array]) -> bool:
        """Return whether no array has an infinity or a NaN."""
        return all(self.xp.isfinite(array).all() for array in arrays)
