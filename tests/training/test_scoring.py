import math

import numpy as np
import pytest

from scratchnet import Tensor, nn
from scratchnet.training.scoring import Classifier, Score, classify


def test_classify_scales_pixels_and_applies_softmax_across_uneven_batches(rng):
    pixels = rng.integers(0, 256, (7, 1, 1, 3), np.uint8)
    exponentials = np.exp(pixels[:, 0, 0] / 255)
    probabilities = classify(nn.Sequential(nn.Flatten(), nn.Dropout(0.5)), pixels, batch_size=3)
    np.testing.assert_allclose(
        probabilities, exponentials / exponentials.sum(1, keepdims=True), rtol=1e-6
    )


def test_logits_are_averaged_over_zooms_about_the_center(backend):
    ramp = np.arange(5) * 40 + np.arange(3)[:, None] * 20
    pixels = np.tile(ramp[..., None], (5, 1, 1, 3)).astype(np.uint8)
    mean_pixels = (
        100 + (ramp - 100) * (1 + 1 / 2) / 2
    )  # a ramp that is magnified twice is half as steep
    exponentials = np.exp(np.repeat(mean_pixels, 3) / 255)
    model = nn.Sequential(nn.Flatten(), nn.Linear(45, 45))
    model.load_state_dict({"layers.1.weight": np.eye(45), "layers.1.bias": np.zeros(45)})
    probabilities = classify(model.to(backend), pixels, batch_size=2, zooms=(1, 2))
    np.testing.assert_allclose(
        probabilities, np.tile(exponentials / exponentials.sum(), (5, 1)), rtol=1e-5
    )


def test_a_score_is_the_accuracy_and_the_mean_cross_entropy():
    score = Score.from_probabilities(np.array([[0.8, 0.2], [0.75, 0.25]]), np.array([0, 1]))
    assert (score.accuracy, score.loss) == (0.5, pytest.approx(math.log(5) / 2))


def test_zero_probability_for_the_label_gives_a_finite_loss():
    assert math.isfinite(
        Score.from_probabilities(np.array([[1, 0]], np.float32), np.array([1])).loss
    )


@pytest.mark.parametrize(
    ("image_counts", "is_constant", "expected"),
    [
        ([1], True, 0),
        ([130], False, 1),
        ([130, 130], False, 2),
        ([130, 130], True, 1),
        ([1] * 17, True, 1),
        ([1] * 17, False, 0),
    ],
)
def test_a_classifier_folds_only_for_enough_work(
    image_counts, is_constant, expected, monkeypatch, rng
):
    monkeypatch.setattr("scratchnet.training.scoring.MIN_FOLDED_PIXELS", 128 * 32 * 32)
    copies, fold = [], nn.fold
    monkeypatch.setattr(nn, "fold", lambda model: copies.append(fold(model)) or copies[-1])
    model = nn.Sequential(nn.ConvNorm(3, 4, stride=4), nn.GlobalAvgPool(), nn.Linear(4, 3)).eval()
    classifier = Classifier(model, 64, is_constant=is_constant)
    for count in image_counts:
        if not is_constant:
            model.layers[0].norm.running_mean.data -= 0.5
        pixels = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        probabilities = model(Tensor(pixels / np.float32(255))).softmax(1).numpy()
        np.testing.assert_allclose(classifier(pixels), probabilities, atol=1e-5)
    assert len(copies) == expected
