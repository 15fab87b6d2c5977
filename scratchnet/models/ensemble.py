"""Ensembles of classifiers, by soft or majority voting (Cui et al.'s joint voting network)."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from scratchnet import nn
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor

type Rule = Literal["A", "NA", "G", "B"]
RULES: tuple[Rule, ...] = get_args(Rule.__value__)
MIN_PROBABILITY = 1e-30  # so that its logarithm is finite


@stored_as("Vote")
class Vote(nn.Module):
    """Combine the members' probabilities [N, K], best member first, into log-probabilities [N, K].

    Args:
        rule: "A" and "NA" are soft voting by `weights`, which are equal under A. "G" and "B" are
            majority voting, where the best (G) or worst (B) of the members that voted for a tied
            class breaks the tie. The winning class gets half of the probability, and the members'
            mean distributes the rest.
        weights: One for each member. They sum to 1.
        temperature: Calibrates the result, and never changes which class wins.
    """

    def __init__(self, rule: Rule, weights: Sequence[float], temperature: float = 1) -> None:
        if rule not in RULES:
            raise ValueError(f"rule must be one of {', '.join(RULES)}, got {rule!r}")
        if not (min(weights) >= 0 and abs(sum(weights) - 1) < 1e-4 and temperature > 0):
            raise ValueError("weights must be non-negative and sum to 1, and temperature positive")
        self.rule, self.weights, self.temperature = rule, tuple(weights), temperature

    def compute_weighted_mean(self, *values: Tensor) -> Tensor:
        """Average `values`, one tensor for each member, by `weights`."""
        return nn.Sum()(*(x * weight for x, weight in zip(values, self.weights, strict=True)))

    def forward(self, *probabilities: Tensor) -> Tensor:
        combined = self.compute_weighted_mean(*probabilities)
        if self.rule in ("G", "B"):
            ranked = probabilities if self.rule == "B" else probabilities[::-1]
            combined = (combined + _select_majority(ranked)) * 0.5
        return ((combined + MIN_PROBABILITY).log() * (1 / self.temperature)).log_softmax()


def _select_majority(probabilities: Sequence[Tensor]) -> Tensor:
    """Return the class with most votes, one-hot [N, K]. A later member wins a tie."""
    votes = [_mark_maxima(p) for p in probabilities]
    tie_breaker = votes[0] * 0  # the rank of each class's last voter, scaled below 1
    for index, vote in enumerate(votes):
        tie_breaker = tie_breaker + vote * (index / len(votes) - tie_breaker)
    return _mark_maxima(nn.Sum()(*votes) + tie_breaker)


def _mark_maxima(scores: Tensor) -> Tensor:
    """Return 1 where `scores` [N, K] equals its row's maximum, and 0 elsewhere."""
    is_max: Tensor = scores == scores.amax(1, keepdim=True)
    return is_max.astype(scores.dtype)


@stored_as("Ensemble")
class Ensemble(nn.Module):
    """Images to log-probabilities, by `vote` over `members`, which each return logits.

    `members` maps names to networks, in the order of `vote.weights`.
    """

    def __init__(self, members: Mapping[str, nn.Module], vote: Vote) -> None:
        if len(members) != len(vote.weights):
            raise ValueError(f"got {len(members)} members but {len(vote.weights)} vote weights")
        self.members, self.vote = dict(members), vote

    def compute_member_probabilities(self, x: Tensor) -> list[Tensor]:
        """Return each member's class probabilities [N, K] for the images `x`."""
        return [member(x).softmax() for member in self.members.values()]

    def forward(self, x: Tensor) -> Tensor:
        return self.vote(*self.compute_member_probabilities(x))
