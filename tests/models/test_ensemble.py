from collections import Counter

import numpy as np
import pytest

from scratchnet import Tensor, nn
from scratchnet.data.classes import ImageClass
from scratchnet.data.fingerprints import SplitRecord
from scratchnet.modelfile import Model
from scratchnet.models import Ensemble, Vote
from scratchnet.training.scoring import classify


def apply_vote(vote, probabilities, backend=None):
    return (
        vote(*(Tensor(p.astype(np.float32), backend=backend) for p in probabilities)).exp().numpy()
    )


def select_majority(predictions, rule):
    """As the paper words it, with the best member first."""
    counts = Counter(predictions)
    tied = [prediction for prediction in predictions if counts[prediction] == max(counts.values())]
    return tied[0] if rule == "G" else tied[-1]


def test_soft_voting_is_the_weighted_mean(backend, rng):
    probabilities, weights = rng.dirichlet(np.ones(5), (3, 20)), [0.5, 0.3, 0.2]
    actual = apply_vote(Vote("NA", weights), probabilities, backend)
    np.testing.assert_allclose(actual, np.tensordot(weights, probabilities, 1), atol=1e-6)


@pytest.mark.parametrize("rule", ["G", "B"])
@pytest.mark.parametrize("members", [1, 2, 3, 4, 5, 6, 40])
def test_hard_voting_follows_the_majority_and_breaks_ties_by_rank(rule, members, rng):
    probabilities = rng.dirichlet(np.full(4, 0.3), (members, 300))
    expected = [
        select_majority(predictions.tolist(), rule) for predictions in probabilities.argmax(2).T
    ]
    for temperature in 0.2, 1, 5:
        actual = apply_vote(Vote(rule, [1 / members] * members, temperature), probabilities)
        assert actual.argmax(1).tolist() == expected
        np.testing.assert_allclose(actual.sum(1), 1, atol=1e-5)


def test_a_class_with_zero_probability_stays_finite():
    assert np.isfinite(Vote("A", [1], 0.1)(Tensor(np.float32([[1, 0]]))).numpy()).all()


@pytest.mark.parametrize(
    "arguments", [("C", [1]), ("A", [0.5, 0.6]), ("NA", [2, -1]), ("A", [1], 0), ("A", [np.nan])]
)
def test_invalid_vote_arguments_raise(arguments):
    with pytest.raises(ValueError, match=r"rule|weights"):
        Vote(*arguments)


def test_a_saved_ensemble_predicts_the_same_on_every_back_end(backend, rng, tmp_path):
    members = {
        name: nn.Sequential(nn.Resize(side), nn.Flatten(), nn.Linear(3 * side**2, 3))
        for name, side in {"c": 5, "a": 8, "b": 11}.items()
    }
    ensemble, held = (
        Ensemble(members, Vote("B", [0.5, 0.25, 0.25], 0.7)),
        SplitRecord(np.uint64([3, 4])),
    )
    classes = tuple(ImageClass(key, key) for key in "xyz")
    Model(ensemble, classes, 8, held=held).save(tmp_path / "model")
    loaded = Model.load(tmp_path / "model", backend)
    pixels = rng.integers(256, size=(9, 8, 8, 3), dtype=np.uint8)
    assert [*loaded.network.members] == ["c", "a", "b"]
    assert (loaded.held.validation.tolist(), loaded.held.test.tolist()) == ([3, 4], [])
    np.testing.assert_allclose(
        classify(loaded.network, pixels, 3), classify(ensemble, pixels), atol=1e-5
    )
