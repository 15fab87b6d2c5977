import numpy as np
import pytest

from scratchnet.models import Vote
from scratchnet_apps.weather.inference import combine_probabilities, compute_vote
from scratchnet_apps.weather.selection import (
    VoteCandidate,
    calibrate_temperature,
    fit_mixture_weights,
    list_candidates,
    rank_members,
    select_ensemble,
)

CLASS_COUNT = 4


def simulate_members(accuracies, image_count, rng):
    """Return probabilities and labels for members with independent, fully confident errors."""
    labels = rng.integers(CLASS_COUNT, size=image_count)
    is_wrong = rng.random((len(accuracies), image_count)) > np.array(accuracies)[:, None]
    predictions = (labels + is_wrong * rng.integers(1, CLASS_COUNT, is_wrong.shape)) % CLASS_COUNT
    scores = 3 * np.eye(CLASS_COUNT)[predictions] + rng.uniform(
        0, 0.5, (*is_wrong.shape, CLASS_COUNT)
    )
    return (np.exp(scores) / np.exp(scores).sum(2, keepdims=True)).astype(np.float32), labels


def test_members_are_ranked_by_error_count_and_then_by_loss():
    likelihoods = np.array([[0.99, 0.4], [0.6, 0.6], [0.7, 0.7]])
    assert rank_members(np.stack([likelihoods, 1 - likelihoods], 2), np.zeros(2, int)).tolist() == [
        2,
        1,
        0,
    ]


def test_fitted_weights_minimize_the_cross_entropy(rng):
    member_probabilities, labels = simulate_members([0.9, 0.7], 5000, rng)
    fractions = np.linspace(0, 1, 1001)[:, None]
    first, second = member_probabilities[:, np.arange(5000), labels]
    best = fractions[np.log(fractions * first + (1 - fractions) * second).sum(1).argmax(), 0]
    assert 0.6 < best < 0.99
    np.testing.assert_allclose(
        fit_mixture_weights(member_probabilities, labels), [best, 1 - best], atol=0.01
    )


def test_the_prior_keeps_weights_near_equal_on_few_images(rng):
    assert 0.5 < fit_mixture_weights(*simulate_members([1, 0], 3, rng))[0] < 0.75


def test_the_z_threshold_keeps_the_default_vote_among_equal_members(rng):
    def count_non_default_votes(z_threshold):
        votes = (select_ensemble(*dataset, z_threshold)[1] for dataset in datasets)
        return sum((vote.rule, len(vote.weights)) != ("A", 4) for vote in votes)

    datasets = [simulate_members([0.7] * 4, 50, rng) for _ in range(8)]
    assert count_non_default_votes(z_threshold=2) == 0
    assert count_non_default_votes(z_threshold=0) > 2


def test_clearly_harmful_members_are_dropped(rng):
    accuracies = [0.3, 0.95, 0.3, 0.9, 0.3, 0.3, 0.85]
    indices, vote = select_ensemble(*simulate_members(accuracies, 400, rng), z_threshold=2)
    member_probabilities, labels = simulate_members(accuracies, 3000, rng)
    selected, averaged = (
        combine_probabilities(vote, member_probabilities[indices]),
        member_probabilities.mean(0),
    )
    assert indices[:3].tolist() == [1, 3, 6]
    assert (selected.argmax(1) == labels).mean() > (averaged.argmax(1) == labels).mean() + 0.02


@pytest.mark.parametrize("rule", ["A", "NA", "G", "B"])
def test_a_requested_rule_is_kept(rule, rng):
    assert select_ensemble(*simulate_members([0.9, 0.8, 0.6], 60, rng), 0, rule)[1].rule == rule


def test_cross_validation_ranks_members_without_the_scored_image():
    # Each member is right on one image, so the best on either image is is_wrong on the other.
    member_probabilities = np.array(
        [[[0.9, 0.1], [0.1, 0.9]], [[0.1, 0.9], [0.9, 0.1]]], np.float32
    )
    assert not VoteCandidate("A", 1).cross_validate(member_probabilities, np.zeros(2, int)).any()


@pytest.mark.parametrize(("member_count", "sizes"), [(1, {1}), (2, {2}), (3, {3}), (5, {3, 4, 5})])
def test_candidates_have_at_least_three_members_if_available(member_count, sizes):
    assert {candidate.member_count for candidate in list_candidates(member_count)} == sizes


@pytest.mark.parametrize("temperature", [0.5, 3])
def test_calibration_recovers_the_temperature(temperature, rng):
    true_probabilities = rng.dirichlet(np.full(CLASS_COUNT, 0.5), 8000)
    labels = (true_probabilities.cumsum(1) < rng.random((8000, 1))).sum(1)
    reported = true_probabilities**temperature / (true_probabilities**temperature).sum(
        1, keepdims=True
    )
    vote = calibrate_temperature(Vote("A", [1]), reported[None].astype(np.float32), labels)
    assert vote.temperature == pytest.approx(temperature, rel=0.08)


def test_a_few_correct_images_give_a_smoothed_confidence():
    member_probabilities, labels = np.tile(np.float32([0.8, 0.2]), (1, 8, 1)), np.zeros(8, int)
    confidence = combine_probabilities(
        calibrate_temperature(Vote("A", [1]), member_probabilities, labels), member_probabilities
    ).max()
    assert confidence == pytest.approx(9 / 10, abs=0.01)


def test_predictions_are_unsure_on_disagreement_or_low_confidence():
    first_class = np.float32([[0.9, 0.99, 0.6], [0.9, 0.99, 0.6], [0.9, 0.45, 0.6]])
    probabilities, is_unsure = compute_vote(
        Vote("A", [1 / 3] * 3), np.stack([first_class, 1 - first_class], 2)
    )
    assert probabilities[1, 0] > 0.8
    assert is_unsure.tolist() == [False, True, True]
