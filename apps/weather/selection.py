"""Ensemble selection by cross-validation, mixture weights, and temperature scaling.

Throughout, `member_probabilities` is [M, N, K], for M members, N validation images and K classes.
`labels` [N] has the true class indices.
"""

from dataclasses import dataclass

import numpy as np

from scratchnet.errors import InputError
from scratchnet.models.ensemble import MIN_PROBABILITY, RULES, Rule, Vote

from .inference import combine_probabilities

MIN_MEMBER_COUNT = 3
FOLD_COUNT = 10
PRIOR_IMAGE_COUNT = 2  # a pseudo-count per member, which pulls fitted weights toward equal
TEMPERATURES = np.geomspace(0.1, 10, 121)


@dataclass(frozen=True)
class VoteCandidate:
    """An ensemble of the `member_count` most accurate members, under `rule`."""

    rule: Rule
    member_count: int

    def fit_vote(
        self, member_probabilities: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, Vote]:
        """Return the indices of its members, from the best, and their uncalibrated vote."""
        indices = rank_members(member_probabilities, labels)[: self.member_count]
        weights = np.full(self.member_count, 1 / self.member_count)
        if self.rule == "NA":
            weights = fit_mixture_weights(member_probabilities[indices], labels)
        return indices, Vote(self.rule, weights.tolist())

    def cross_validate(self, member_probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return a mask [N] of the images that it gets right when fitted without their fold."""
        is_correct, folds = np.zeros(len(labels), bool), np.arange(len(labels)) % FOLD_COUNT
        for is_held_out in (folds == fold for fold in np.unique(folds)):
            is_fitted = ~is_held_out
            indices, vote = self.fit_vote(member_probabilities[:, is_fitted], labels[is_fitted])
            held_out = combine_probabilities(vote, member_probabilities[indices][:, is_held_out])
            is_correct[is_held_out] = held_out.argmax(1) == labels[is_held_out]
        return is_correct


def check_rule(rule: str | None) -> None:
    """Raise InputError unless `rule` is a voting rule or None."""
    if rule not in (None, *RULES):
        raise InputError(f"There is no rule {rule!r}; choose from {', '.join(RULES)}.")


def list_candidates(member_count: int) -> list[VoteCandidate]:
    """Return every rule at every ensemble size. The first fits nothing: all members, rule A."""
    sizes = range(member_count, min(member_count, MIN_MEMBER_COUNT) - 1, -1)
    return [VoteCandidate(rule, n) for n in sizes for rule in (RULES if n > 1 else RULES[:1])]


def select_ensemble(
    member_probabilities: np.ndarray,
    labels: np.ndarray,
    z_threshold: float,
    rule: Rule | None = None,
) -> tuple[np.ndarray, Vote]:
    """Return the indices of the selected members, from the best, and their calibrated vote.

    Among many candidates on few images, the best is mostly noise. So the first candidate is kept
    unless another beats it by `z_threshold` standard errors, on the images where they differ (a
    sign test). If `rule` is given, only candidates with that rule or with one member compete.
    """
    candidates = list_candidates(len(member_probabilities))
    candidates = [c for c in candidates if rule in (None, c.rule) or c.member_count == 1]
    is_correct = np.array([c.cross_validate(member_probabilities, labels) for c in candidates])
    gains = is_correct.sum(1) - is_correct[0].sum()
    standard_errors = np.sqrt((is_correct != is_correct[0]).sum(1))
    best = candidates[np.where(gains > z_threshold * standard_errors, gains, 0).argmax()]
    indices, vote = best.fit_vote(member_probabilities, labels)
    return indices, calibrate_temperature(vote, member_probabilities[indices], labels)


def rank_members(member_probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the members' indices sorted by error count, and then by cross-entropy."""
    error_counts = (member_probabilities.argmax(2) != labels).sum(1)
    losses = -np.log(_get_likelihoods(member_probabilities, labels)).sum(1)
    return np.asarray(np.lexsort((losses, error_counts)))


def fit_mixture_weights(member_probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the weights [M] that minimize the cross-entropy, by expectation-maximization."""
    likelihoods = _get_likelihoods(member_probabilities, labels)
    weights = np.full(len(likelihoods), 1 / len(likelihoods))
    for _ in range(200):
        counts = weights * (likelihoods / (weights @ likelihoods)).sum(1) + PRIOR_IMAGE_COUNT
        weights = counts / counts.sum()
    return weights


def calibrate_temperature(vote: Vote, member_probabilities: np.ndarray, labels: np.ndarray) -> Vote:
    """Return `vote` with the temperature at which its confidence best predicts its correctness.

    As in Platt scaling, each of R correct predictions has the target (R + 1) / (R + 2), and errors
    are smoothed likewise. So a few images without an error don't lead to a confidence of 1.
    """
    probabilities = combine_probabilities(vote, member_probabilities).astype(np.float64)
    is_correct = probabilities.argmax(1) == labels
    targets = np.where(is_correct, 1 - 1 / (is_correct.sum() + 2), 1 / ((~is_correct).sum() + 2))
    odds = probabilities / probabilities.max(1, keepdims=True)

    def compute_loss(temperature: float) -> float:
        confidence = np.minimum(1 / (odds ** (1 / temperature)).sum(1), 1 - 1e-6)
        return -float(targets @ np.log(confidence) + (1 - targets) @ np.log1p(-confidence))

    return Vote(vote.rule, vote.weights, float(min(TEMPERATURES, key=compute_loss)))


def _get_likelihoods(member_probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return [M, N]: each member's probability for the true class, kept above zero."""
    likelihoods = member_probabilities[:, np.arange(len(labels)), labels]
    return likelihoods.astype(np.float64) + MIN_PROBABILITY
