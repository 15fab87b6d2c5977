"""PyTorch's learning-rate schedulers: each `step()` sets the `lr` of an optimizer's groups."""

import bisect
import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from scratchnet.optim.optimizer import Optimizer


class _Stateful:
    """A scheduler's optimizer, and its state, which is its other attributes."""

    optimizer: Optimizer

    def get_last_lr(self) -> list[float]:
        """Return each group's current learning rate."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set_lrs(self, lrs: Iterable[float]) -> None:
        for group, lr in zip(self.optimizer.param_groups, lrs, strict=True):
            group["lr"] = lr

    def _repeat_per_group[T](self, value: T | Sequence[T]) -> list[T]:
        """Return `value` once for each group, unless it is a sequence with one for each."""
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, Sequence) else [value] * count
        if len(values) != count:
            raise ValueError(f"expected a value for each of {count} groups, got {len(values)}")
        return values

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint. The learning rates are in the optimizer's."""
        excluded = "optimizer", "lr_lambdas", "schedulers"
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in excluded})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a `state_dict`."""
        vars(self).update(copy.deepcopy(dict(state_dict)))


class LRScheduler(_Stateful):
    """The base class of schedulers. A subclass implements `get_lr`, and calls `__init__` last.

    Attributes:
        last_epoch: The number of calls of `step` so far. As an argument it must be −1.
        base_lrs: Each group's learning rate before any scheduler changed it.
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if last_epoch != -1:
            raise NotImplementedError(f"{last_epoch=} is not supported: use `load_state_dict`")
        self.optimizer, self.last_epoch = optimizer, -1
        self.base_lrs = [g.setdefault("initial_lr", g["lr"]) for g in optimizer.param_groups]
        self.step()

    def get_lr(self) -> list[float]:
        """Return each group's learning rate for `last_epoch`."""
        raise NotImplementedError

    def step(self) -> None:
        """Advance by one epoch or batch. Call it after the optimizer's `step`."""
        self.last_epoch += 1
        self._set_lrs(self.get_lr())

    def _scale_lrs(self, factor: float) -> list[float]:
        """Multiply the current learning rates, so that several schedulers compose."""
        return [lr * factor for lr in self.get_last_lr()]


class StepLR(LRScheduler):
    """Multiply the learning rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._scale_lrs(self.gamma if is_due else 1)


class ExponentialLR(StepLR):
    """Multiply the learning rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch)


class MultiStepLR(LRScheduler):
    """Multiply the learning rate by `gamma` at each of the steps `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scale_lrs(self.gamma ** self.milestones.count(self.last_epoch))


class LinearLR(LRScheduler):
    """Scale the learning rate by a factor that moves linearly over `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(f"expected 0 < {start_factor=} <= 1 and 0 <= {end_factor=} <= 1")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if not 0 < self.last_epoch <= self.total_iters:
            return self._scale_lrs(1 if self.last_epoch else self.start_factor)
        slope = (self.end_factor - self.start_factor) / self.total_iters
        previous_factor = self.start_factor + slope * (self.last_epoch - 1)
        return self._scale_lrs(max(1 + slope / previous_factor, 0))


class ConstantLR(LRScheduler):
    """Scale the learning rate by `factor` for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not 0 < factor <= 1:
            raise ValueError(f"expected 0 < {factor=} <= 1")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._scale_lrs(self.factor)
        return self._scale_lrs(1 / self.factor if self.last_epoch == self.total_iters else 1)


class PolynomialLR(LRScheduler):
    """Scale the learning rate by (1 − step / total_iters) ** power, which ends at 0."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if not 0 < self.last_epoch <= self.total_iters:
            return self.get_last_lr()
        remaining_steps = self.total_iters - self.last_epoch
        return self._scale_lrs((remaining_steps / (remaining_steps + 1)) ** self.power)


class CosineAnnealingLR(LRScheduler):
    """Lower the learning rate to `eta_min` along half a cosine period of `T_max` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step, floor, lrs = self.last_epoch, self.eta_min, self.get_last_lr()
        if step == 0:
            return lrs
        previous, current = (_interpolate_cosine(1, 0, t / self.T_max) for t in (step - 1, step))
        if (step - 1) % (2 * self.T_max) == self.T_max:  # rising from the minimum: `previous` is 0
            return [lr + (b - floor) * current for lr, b in zip(lrs, self.base_lrs, strict=True)]
        return [floor + (lr - floor) * current / previous for lr in lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosine decay to `eta_min` over `T_0` steps, restarted with `T_mult` times the last period."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        if min(T_0, T_mult) < 1:
            raise ValueError(f"expected {T_0=} >= 1 and {T_mult=} >= 1")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def _compute_lrs(self, epoch: float) -> list[float]:
        period, elapsed = self.T_0, epoch % self.T_0 if self.T_mult == 1 else epoch
        while elapsed >= period:
            period, elapsed = period * self.T_mult, elapsed - period
        return [_interpolate_cosine(lr, self.eta_min, elapsed / period) for lr in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Advance by one step, or move to `epoch`, which may be fractional."""
        epoch = self.last_epoch + 1 if epoch is None else epoch
        self.last_epoch = math.floor(epoch)
        self._set_lrs(self._compute_lrs(epoch))


def _interpolate_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class LambdaLR(LRScheduler):
    """Set the learning rate to its initial value times `lr_lambda(step)`, or one for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.optimizer = optimizer
        self.lr_lambdas: list[Callable[[int], float]] = self._repeat_per_group(lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base_lr * get_factor(self.last_epoch) for base_lr, get_factor in pairs]


class OneCycleLR(LRScheduler):
    """Raise the learning rate from max_lr / div_factor to `max_lr`, then anneal it.

    It rises for the fraction `pct_start` of `total_steps` (or epochs · steps_per_epoch), and ends
    at its initial value / `final_div_factor`. With `cycle_momentum`, the momentum (or Adam's first
    beta) moves from `max_momentum` to `base_momentum` and back.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        if self.total_steps < 1:
            raise ValueError("expected a positive total_steps, or both epochs and steps_per_epoch")
        if anneal_strategy not in ("cos", "linear") or not 0 <= pct_start <= 1:
            raise ValueError(
                f"expected {anneal_strategy=} in (cos, linear), 0 <= {pct_start=} <= 1"
            )
        self.optimizer, self.pct_start, self.anneal_strategy = optimizer, pct_start, anneal_strategy
        self.lr_knots = [
            (peak / div_factor, peak, peak / div_factor / final_div_factor)
            for peak in self._repeat_per_group(max_lr)
        ]
        self.momentum_knots = (max_momentum, base_momentum, max_momentum) if cycle_momentum else ()
        for group, knots in zip(optimizer.param_groups, self.lr_knots, strict=True):
            group["initial_lr"] = knots[0]
        super().__init__(optimizer)

    def _interpolate(self, knots: Sequence[float]) -> float:
        """Return the current value, given those at the start, at the peak and at the end."""
        step, peak_step = self.last_epoch, self.pct_start * self.total_steps - 1
        is_rising = step <= peak_step
        first, last = (0, peak_step) if is_rising else (peak_step, self.total_steps - 1)
        start, end = knots[:2] if is_rising else knots[1:]
        progress = (step - first) / (last - first) if last > first else 1
        if self.anneal_strategy == "linear":
            return start + (end - start) * progress
        return _interpolate_cosine(start, end, progress)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"step {self.last_epoch} exceeds total_steps={self.total_steps}")
        return [*map(self._interpolate, self.lr_knots)]

    def step(self) -> None:
        super().step()
        for group in self.optimizer.param_groups if self.momentum_knots else ():
            momentum = self._interpolate(self.momentum_knots)
            if "betas" in group:
                group["betas"] = momentum, group["betas"][1]
            else:
                group["momentum"] = momentum


class SequentialLR(LRScheduler):
    """Run `schedulers` in turn. At each of the steps `milestones`, the next starts afresh."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(schedulers) != len(milestones) + 1:
            raise ValueError(f"expected {len(milestones) + 1} schedulers, got {len(schedulers)}")
        self.schedulers, self.milestones = list(schedulers), list(milestones)
        super().__init__(optimizer)

    def step(self) -> None:
        self.last_epoch += 1
        scheduler = self.schedulers[bisect.bisect_right(self.milestones, self.last_epoch)]
        start = max(step for step in (0, *self.milestones) if step <= self.last_epoch)
        if start == self.last_epoch:
            self._set_lrs(scheduler.base_lrs)
        scheduler.last_epoch = self.last_epoch - start - 1
        scheduler.step()


class ReduceLROnPlateau(_Stateful):
    """Multiply the learning rate by `factor` after over `patience` steps without improvement.

    Args:
        optimizer: The optimizer whose groups are changed.
        mode: Whether the metric should be minimized or maximized.
        factor: Below 1.
        patience: The number of steps without improvement that are tolerated.
        threshold: The minimum change from the best metric that counts as an improvement.
        threshold_mode: Whether `threshold` is relative to the best metric, or absolute.
        cooldown: The number of steps after a reduction that are not counted.
        min_lr: A lower bound on the learning rate, or one for each group.
        eps: A smaller reduction is skipped.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: Literal["min", "max"] = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs") or factor >= 1:
            raise ValueError(
                f"expected {mode=} in (min, max), {threshold_mode=} in (rel, abs) and {factor=} < 1"
            )
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode, self.cooldown = threshold, threshold_mode, cooldown
        self._repeat_per_group(min_lr)  # which validates it; groups may be added later
        self.min_lr = min_lr
        self.eps, self.best = eps, math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: Any) -> None:
        """Record the metric `metrics`, a number or a scalar tensor."""
        value, sign = float(metrics), -1 if self.mode == "min" else 1
        self.last_epoch += 1
        margin = sign * self.threshold
        bound = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        if sign * value > sign * bound:
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            min_lrs: list[float] = self._repeat_per_group(self.min_lr)
            for group, min_lr in zip(self.optimizer.param_groups, min_lrs, strict=True):
                if group["lr"] - (lr := max(group["lr"] * self.factor, min_lr)) > self.eps:
                    group["lr"] = lr
