"""Learning-rate schedules: stateless functions of the epoch, which a `Recipe` stores."""

import math
from dataclasses import dataclass

from scratchnet.errors import reject_attributes
from scratchnet.schema import stored_as


@stored_as("WarmCosine")
@reject_attributes(rate="get_lr")
@dataclass(frozen=True)
class WarmCosine:
    """Linear warmup to `peak` over the fraction `warmup` of training, then cosine decay to 0."""

    peak: float
    warmup: float = 0.15

    def get_lr(self, epoch: float, epochs: float) -> float:
        """Return the learning rate after `epoch` of `epochs` epochs."""
        progress = epoch / epochs
        if progress < self.warmup or self.warmup == 1:
            return self.peak * progress / self.warmup
        return self.peak * math.cos(math.pi / 2 * (progress - self.warmup) / (1 - self.warmup)) ** 2


@stored_as("Steps")
@reject_attributes(rate="get_lr")
@dataclass(frozen=True)
class Steps:
    """A piecewise constant schedule: `first`, then each (start epoch, lr) of `changes` in order."""

    first: float
    changes: tuple[tuple[float, float], ...] = ()

    def get_lr(self, epoch: float, epochs: float) -> float:
        """Return the learning rate after `epoch` of `epochs` epochs."""
        return [self.first, *(lr for start, lr in self.changes if epoch >= start)][-1]


@stored_as("BurnIn")
@reject_attributes(rate="get_lr")
@dataclass(frozen=True)
class BurnIn:
    """Darknet's schedule: a fourth-power warmup to `peak`, then ×0.1 at each of `drops`.

    `climb`, the length of the warmup, and `drops` are fractions of training.
    """

    peak: float
    climb: float
    drops: tuple[float, ...] = ()

    def get_lr(self, epoch: float, epochs: float) -> float:
        """Return the learning rate after `epoch` of `epochs` epochs."""
        progress = epoch / epochs
        if progress < self.climb:
            return self.peak * (progress / self.climb) ** 4
        return self.peak / 10.0 ** sum(progress >= drop for drop in self.drops)


type Schedule = WarmCosine | Steps | BurnIn
