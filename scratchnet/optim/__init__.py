"""Optimizers, learning-rate schedules, loss scaling and weight averaging."""

from scratchnet.optim import lr_scheduler
from scratchnet.optim.averaging import WeightAverage
from scratchnet.optim.loss_scale import LossScale
from scratchnet.optim.optimizer import Optimizer
from scratchnet.optim.optimizers import SGD, Adam, AdamW, RMSprop
from scratchnet.optim.schedules import BurnIn, Schedule, Steps, WarmCosine

__all__ = [
    "SGD", "Adam", "AdamW", "BurnIn", "LossScale", "Optimizer", "RMSprop", "Schedule", "Steps",
    "WarmCosine", "WeightAverage", "lr_scheduler",
]  # fmt: skip
