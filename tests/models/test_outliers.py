"""The outlier detector: its descriptors, its distance and its threshold."""

import importlib

import numpy as np
import pytest

from scratchnet import Tensor, models, nn
from scratchnet.models.outliers import (
    BLANK_SCORE,
    MIN_CONTRAST,
    MahalanobisDistance,
    OutlierDetector,
    calibrate_threshold,
    classify_and_score,
    compute_contrast,
    extract_features,
    fit_detector,
    fit_gaussian,
)

FEATURE_COUNT = 200
MIXING = np.random.default_rng(0).normal(size=(6, FEATURE_COUNT))


def draw_descriptors(rng, count, contrast=0.1, brightness=0.5):
    """Draw from a Gaussian with six strong directions, and append the image statistics."""
    features = rng.normal(size=(count, 6)) @ MIXING + rng.normal(size=(count, FEATURE_COUNT))
    return np.column_stack([features, np.tile([brightness, contrast], (count, 1))]).astype(
        np.float32
    )


def compute_scores(detector, descriptors):
    return detector(Tensor(descriptors, backend=detector.backend)).numpy()[:, 0]


def test_contrast_is_the_mean_deviation_of_cells_and_ignores_fine_patterns():
    images = np.zeros((3, 16, 16, 3), np.float32)
    images[0, :, :, 2] = 1
    images[1, ::2] = 1
    images[2, :8] = 0.5
    np.testing.assert_allclose(compute_contrast(Tensor(images)).numpy()[:, 0], [0, 0, 0.25])


def test_a_descriptor_holds_normalized_stage_statistics_and_the_brightness(rng, backend):
    backbone = models.Backbone()
    backbone.stages = [nn.AvgPool2d(2) for _ in range(3)]
    images = rng.random((2, 16, 16, 3), np.float32)
    expected = []
    for size in 8, 4, 2:
        pooled = images.reshape(2, size, 16 // size, size, 16 // size, 3).mean((2, 4))
        for statistic in pooled.mean((1, 2)), pooled.std((1, 2)):
            expected.append(statistic / np.linalg.norm(statistic, axis=1, keepdims=True))
    expected.append(images.mean((1, 2, 3))[:, None])
    classifier = nn.Sequential(nn.Resize(16), backbone)
    _, descriptors = extract_features(classifier, Tensor(images, backend=backend))
    np.testing.assert_allclose(descriptors.numpy()[:, :-1], np.hstack(expected), atol=1e-4)


def test_the_distance_is_mahalanobis_under_the_probabilistic_pca_covariance(rng, backend):
    train, queries = draw_descriptors(rng, 40)[:, :-2], draw_descriptors(rng, 5)[:, :-2]
    features = train.astype(np.float64)
    std = features.std(0) + 0.1 * features.std(0).mean() + 1e-4
    variances, axes = np.linalg.eigh(np.cov(features / std, rowvar=False, bias=True))
    variances[:-10] = variances[:-10].mean()
    offsets = (queries - features.mean(0)) / std
    expected = (offsets * np.linalg.solve(axes * variances @ axes.T, offsets.T).T).mean(1) ** 0.5
    distances = fit_gaussian(train).to(backend)(Tensor(queries, backend=backend))
    np.testing.assert_allclose(distances.numpy()[:, 0], expected, rtol=1e-4)


def test_the_score_is_a_weighted_geometric_mean_of_the_distances(backend):
    detector = OutlierDetector(MahalanobisDistance(4, 1), MahalanobisDistance(6, 1)).to(backend)
    descriptors = np.float32(
        [[a] * 4 + [b] * 6 + [0.5, 0.1] for a, b in [(32, 1), (1, 32), (0, 0)]]
    )
    np.testing.assert_allclose(compute_scores(detector, descriptors), [2, 16, 0], atol=1e-4)


@pytest.mark.parametrize("image_count", [8, 30, 300])
def test_at_most_3_percent_of_new_inliers_are_flagged_and_outliers_are(rng, image_count):
    detector = fit_detector(draw_descriptors(rng, image_count), 100)
    assert (compute_scores(detector, draw_descriptors(rng, 2000)) > 1).mean() <= 0.03
    outliers = draw_descriptors(rng, 50)
    outliers[:, 100:-2] += rng.normal(0, 12, (50, 100))  # the deep features
    assert (compute_scores(detector, outliers) > 1).all()


def test_an_outlier_in_the_shallow_features_alone_is_flagged(rng):
    detector, outliers = fit_detector(draw_descriptors(rng, 300), 100), draw_descriptors(rng, 25)
    outliers[:, :100] += rng.normal(0, 12, (25, 100))
    assert (compute_scores(detector, outliers) > 1).all()


def test_identical_training_images_give_a_detector_that_accepts_only_them(rng):
    first, second = draw_descriptors(rng, 2)
    scores = compute_scores(fit_detector(np.tile(first, (8, 1)), 100), np.stack([first, second]))
    assert np.isfinite(scores).all() and (scores > 1).tolist() == [False, True]


@pytest.mark.parametrize(("train_contrast", "expected"), [(0.1, True), (MIN_CONTRAST / 2, False)])
def test_low_contrast_is_blank_unless_training_has_it(rng, train_contrast, expected):
    train = np.vstack([draw_descriptors(rng, 36), draw_descriptors(rng, 4, train_contrast)])
    queries = np.vstack([draw_descriptors(rng, 1, c) for c in (MIN_CONTRAST / 2, 0)])
    assert (compute_scores(fit_detector(train, 100), queries) > 1).tolist() == [expected, True]


@pytest.mark.parametrize(("train_brightness", "expected"), [(0.4, True), (0.1, False)])
def test_a_dark_image_is_an_outlier_unless_training_has_some(rng, train_brightness, expected):
    train = np.vstack([draw_descriptors(rng, 36), draw_descriptors(rng, 4, 0.1, train_brightness)])
    [score] = compute_scores(fit_detector(train, 100), draw_descriptors(rng, 1, 0.1, 0.1))
    assert (score > 1) == expected


def test_the_threshold_rises_for_shifted_validation_images_but_not_for_rare_outliers(rng):
    detector = fit_detector(draw_descriptors(rng, 100), 100)
    shift = np.append(rng.normal(0, 3, FEATURE_COUNT), [0, 0]).astype(np.float32)
    threshold = detector.threshold.numpy()
    calibrate_threshold(detector, np.float32([0.9] * 98 + [5] * 2 + [BLANK_SCORE] * 20))
    assert np.array_equal(detector.threshold.numpy(), threshold)

    validation, test = (draw_descriptors(rng, count) + shift for count in (200, 2000))
    assert (compute_scores(detector, test) > 1).all()
    scores = calibrate_threshold(detector, compute_scores(detector, validation))
    np.testing.assert_allclose(scores, compute_scores(detector, validation), rtol=1e-5)
    assert (compute_scores(detector, test) > 1).mean() <= 0.03


@pytest.fixture
def scored_images(rng):
    """A classifier fitted to gray-balanced images; and five such images, then a tinted one."""
    with nn.seeded(0):
        backbone = models.Backbone()
        backbone.stages = nn.ConvNorm(3, 8), nn.ConvNorm(8, 8), nn.ConvNorm(8, 16, stride=2)
        backbone.pool, backbone.head = nn.GlobalAvgPool(), nn.Linear(16, 3)
    layers, images = (nn.Resize(16), backbone.eval()), rng.random((106, 16, 16, 3), np.float32)
    images[-1] *= np.float32([1.5, 0, 1.5])  # with the same brightness
    _, descriptors = extract_features(nn.Sequential(*layers), Tensor(images[:100]))
    detector = fit_detector(descriptors.numpy(), 32).to(backbone.backend)
    return models.OutlierAwareClassifier(*layers, detector).eval(), images[100:]


def test_a_tinted_image_is_an_outlier_by_its_distance(scored_images):
    classifier, images = scored_images
    probabilities, scores = classify_and_score(classifier, Tensor(images))
    assert np.array_equal(probabilities.numpy(), classifier(Tensor(images)).softmax().numpy())
    assert scores.numpy()[:-1].max() < 1 < scores.numpy()[-1, 0] < BLANK_SCORE


def test_exported_scores_equal_native_scores(scored_images, tmp_path):
    runtime = importlib.import_module("tests.conformance.onnx_runtime")  # skips without ONNX
    from scratchnet.export import export

    classifier, images = scored_images

    def compute_scores(x):
        return classify_and_score(classifier, x)[1]

    export(classifier, images.shape[1:], path := tmp_path / "a.onnx", run=compute_scores)
    expected = compute_scores(Tensor(images)).numpy()
    np.testing.assert_allclose(runtime.run_onnx(path, images)["output"], expected, rtol=1e-4)
    np.testing.assert_allclose(
        runtime.run_in_opencv(path, images, "output")[0], expected, rtol=1e-4
    )
