"""Losses: cross-entropy with label smoothing, binary cross-entropy, and the YOLO loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scratchnet.autograd import ClosureFunction, Function
from scratchnet.backends import Array
from scratchnet.backends.detection import Objective, Priors

MIN_LOG, MIN_VARIANCE = -100, 1e-12  # PyTorch's limits in binary cross-entropy


class CrossEntropy(Function):
    """The mean over N of −Σ targets · log softmax(logits [N, K]), with smoothed targets.

    `targets` are probabilities [N, K] or labels [N]. The label `ignore_index` doesn't count.
    The optional `weight` [K] scales each class, and gets no gradient.
    """

    def __init__(self, label_smoothing: float = 0, ignore_index: int = -100) -> None:
        self.label_smoothing, self.ignore_index = label_smoothing, ignore_index

    def forward(self, logits: Array, targets: Array, weight: Array | None) -> Array:
        options = self.label_smoothing, self.ignore_index, weight
        loss, self.logits_grad = self.backend.cross_entropy(logits, targets, *options)
        self.logits, self.weight = logits, weight
        return loss

    def backward(self, grad: Array) -> tuple[Array, Array | None, None]:
        logits_grad = self.backend.multiply(grad, self.logits_grad)
        if not self.needs_input_grad[1]:
            return logits_grad, None, None
        log_probs = self.backend.log_softmax(self.logits, 1)
        log_probs = log_probs if self.weight is None else log_probs * self.weight
        return logits_grad, -grad * (1 - self.label_smoothing) * log_probs / len(log_probs), None


class BinaryCrossEntropy(Function):
    """−(t · log p + (1 − t) · log(1 − p)), elementwise. It stays finite at p = 0 and p = 1."""

    def forward(self, p: Array, t: Array) -> Array:
        xp = self.backend.xp
        with np.errstate(divide="ignore"):
            log_p, log_q = xp.maximum(xp.log(p), MIN_LOG), xp.maximum(xp.log1p(-p), MIN_LOG)
        self.p, self.t, self.log_odds = p, t, log_p - log_q
        return (t - 1) * log_q - t * log_p

    def backward(self, grad: Array) -> tuple[Array, Array | None]:
        variance = self.backend.xp.maximum(self.p * (1 - self.p), MIN_VARIANCE)
        grad_t = -grad * self.log_odds if self.needs_input_grad[1] else None
        return grad * (self.p - self.t) / variance, grad_t


class DetectionLoss(ClosureFunction):
    """The YOLO loss under `objective`, summed and divided by `divisor`.

    `assignment` is the targets [N, T, 5], followed by `Backend.assign_targets`' result for them.
    """

    def __init__(
        self, assignment: Sequence[Array], priors: Priors, objective: Objective, divisor: int = 1
    ) -> None:
        self.arguments: tuple[Any, ...] = *assignment, priors, objective, divisor

    def forward(self, raw: Array) -> Array:
        loss, self.backward_fn = self.backend.detection_loss(raw, *self.arguments)
        return loss
