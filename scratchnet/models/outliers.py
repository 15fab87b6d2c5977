"""Out-of-distribution detection: is an image unlike those that a classifier was trained on?

The measure is the Mahalanobis distance (Lee et al., 2018) of statistics that are pooled from the
classifier's own feature maps, so it needs no second forward pass. The first stages respond to
lighting and noise, and the last to content. `fit_detector` estimates the parameters.
"""

import numpy as np

from scratchnet import nn
from scratchnet.models.backbone import Backbone
from scratchnet.nn import init
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, concatenate

GRID_SIZE = 8  # cells along each side; averaging over a cell removes pixel noise
MIN_CONTRAST = 2.5 / 255  # white noise has 1.8 / 255, and the densest fog measured has 3.5 / 255
BLANK_SCORE = 1e6  # added to the score of a blank image; finite, so that it can be averaged
SHALLOW_STAGE_COUNT = 2
SHALLOW_WEIGHT = 0.2  # in the geometric mean of the two distances; more rejects other cameras
EPS = 1e-12

# For fitting
MIN_IMAGE_COUNT = 8  # with fewer, no threshold is reliable
MAX_RANK = 128
IMAGES_PER_COMPONENT = 4
FOLD_COUNT = 5
DISTANCE_QUANTILE = 0.98
BRIGHTNESS_QUANTILE, CONTRAST_QUANTILE = 0.005, 0.01
OUTLIER_FRACTION = 0.02  # of validation images, at most, may exceed the threshold
VALIDATION_MARGIN = 1.03
STD_SMOOTHING = 0.1  # of the mean standard deviation; bounds the scale of a near-constant feature
MIN_STD = 1e-4


@stored_as("MahalanobisDistance")
class MahalanobisDistance(nn.Module):
    """Features [N, feature_count] to the root mean square [N, 1] of their whitened values.

    The Gaussian has `rank` principal components, and one variance in all other directions
    (probabilistic PCA). Every buffer is an aggregate: no image's features are stored.
    """

    def __init__(self, feature_count: int, rank: int) -> None:
        self.mean = Tensor(init.create_constant((feature_count,), 0))
        self.scale = Tensor(init.create_constant((feature_count,), 1))
        self.components = Tensor(init.create_constant((1, feature_count, rank), 0))

    def forward(self, features: Tensor) -> Tensor:
        scaled = (features - self.mean) * self.scale
        coordinates = scaled.reshape(1, len(scaled), -1) @ self.components
        whitened = scaled - (coordinates @ self.components.mT)[0]
        return (whitened * whitened).mean(1, keepdim=True).sqrt()


@stored_as("OutlierDetector")
class OutlierDetector(nn.Module):
    """Descriptors [N, D], from `extract_features`, to outlier scores [N, 1].

    The score is a weighted geometric mean of the `shallow` and `deep` distances, in units of
    `threshold`, so an outlier's exceeds 1. An image below `min_contrast` or `min_brightness` is
    blank.
    """

    def __init__(self, shallow: MahalanobisDistance, deep: MahalanobisDistance) -> None:
        self.shallow, self.deep = shallow, deep
        self.threshold = Tensor(init.create_constant((1,), 1))
        self.min_contrast = Tensor(init.create_constant((1,), MIN_CONTRAST))
        self.min_brightness = Tensor(init.create_constant((1,), 0))

    def forward(self, descriptors: Tensor) -> Tensor:
        scores = self.compute_distance(descriptors) / self.threshold
        scores = scores + _score_blank(descriptors[:, -2:-1], self.min_brightness)
        return scores + _score_blank(descriptors[:, -1:], self.min_contrast)

    def compute_distance(self, descriptors: Tensor) -> Tensor:
        """Return the combined distance [N, 1] of `descriptors` [N, D] from the training set."""
        split = len(self.shallow.mean)
        log_shallow = (self.shallow(descriptors[:, :split]) + EPS).log()
        log_deep = (self.deep(descriptors[:, split:-2]) + EPS).log()
        return (log_shallow * SHALLOW_WEIGHT + log_deep * (1 - SHALLOW_WEIGHT)).exp()


@stored_as("OutlierAwareClassifier")
class OutlierAwareClassifier(nn.Sequential):
    """`Sequential(resize, backbone)`, with a `detector` that `classify_and_score` applies."""

    detector: OutlierDetector

    def __init__(self, resize: nn.Module, backbone: nn.Module, detector: OutlierDetector) -> None:
        super().__init__(resize, backbone)
        vars(self)["detector"] = detector  # a submodule that is not one of the layers

    def list_layers(self) -> tuple[nn.Module, ...]:
        """Return the modules that `forward` runs, in order, for `nn.summary`."""
        return self.layers


def split_classifier(classifier: nn.Module) -> tuple[nn.Resize, Backbone]:
    """Return the two layers of a `Sequential(resize, backbone)`."""
    assert isinstance(classifier, nn.Sequential)
    resize, backbone = classifier.layers
    assert isinstance(resize, nn.Resize) and isinstance(backbone, Backbone)
    return resize, backbone


def extract_features(classifier: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Run the stages of `classifier` on square `images` [N, S, S, 3] in 0..1.

    Return the last feature map [N, h, w, C] and the descriptors [N, D]. A descriptor holds, as
    unit vectors, the channel means and standard deviations of each shallow stage, then those
    of the last stage (2C values). It ends with the image's brightness and contrast.
    """
    resize, backbone = split_classifier(classifier)
    x = resize(images)
    statistics: list[Tensor] = []
    for index, stage in enumerate(backbone.stages):
        x = stage(x)
        if index < SHALLOW_STAGE_COUNT:
            statistics += _pool_statistics(x)
    statistics += _pool_statistics(x)
    brightness = images.reshape(len(images), -1).mean(1, keepdim=True)
    return x, concatenate([*statistics, brightness, compute_contrast(images)], 1)


def classify_and_score(classifier: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return probabilities [N, K] and outlier scores [N, 1] for `images` [N, S, S, 3] in 0..1.

    For a `classifier` without a detector, only blank images are outliers.
    """
    if isinstance(classifier, OutlierAwareClassifier):
        _, backbone = split_classifier(classifier)
        feature_map, descriptors = extract_features(classifier, images)
        return backbone.head(backbone.pool(feature_map)).softmax(), classifier.detector(descriptors)
    return classifier(images).softmax(), _score_blank(compute_contrast(images), MIN_CONTRAST)


def score_descriptors(classifier: nn.Module, descriptors: Tensor) -> Tensor:
    """Return the outlier scores [N, 1] that `classify_and_score` gives for these descriptors."""
    if isinstance(classifier, OutlierAwareClassifier):
        return classifier.detector(descriptors)
    return _score_blank(descriptors[:, -1:], MIN_CONTRAST)


def compute_contrast(images: Tensor) -> Tensor:
    """Return the large-scale contrast [N, 1] of square `images` [N, S, S, 3] in 0..1.

    It is the mean absolute deviation of a grid's cell colors from the image's mean color.
    """
    cells = nn.AvgPool2d(images.shape[1] // GRID_SIZE)(images)
    deviations = (cells - cells.mean((1, 2), keepdim=True)).abs()
    return deviations.reshape(len(images), -1).mean(1, keepdim=True)


def _score_blank(statistic: Tensor, minimum: Tensor | float) -> Tensor:
    """Return `BLANK_SCORE` where `statistic` is below `minimum`, and 0 elsewhere."""
    is_blank: Tensor = statistic < minimum
    return is_blank.astype(np.float32) * BLANK_SCORE


def _pool_statistics(feature_map: Tensor) -> tuple[Tensor, Tensor]:
    """Return the channel means and standard deviations [N, C], each row scaled to unit length."""
    values = feature_map.astype(np.float32)  # float16 squares can overflow
    mean = values.mean((1, 2))
    variance = (values * values).mean((1, 2)) - mean * mean
    return _normalize_rows(mean), _normalize_rows(variance.relu().sqrt())


def _normalize_rows(vectors: Tensor) -> Tensor:
    """Scale each row of `vectors` [N, C] to unit L2 norm."""
    return vectors / ((vectors * vectors).sum(1, keepdim=True) + EPS).sqrt()


def fit_detector(descriptors: np.ndarray, deep_feature_count: int) -> OutlierDetector:
    """Fit a detector to `descriptors` [N, D], from `extract_features`, with N >= MIN_IMAGE_COUNT.

    `deep_feature_count` is twice the last feature map's channel count. The detector is on the host.
    """
    detector = _fit_gaussians(descriptors, deep_feature_count)
    detector.threshold.data[...] = _estimate_threshold(descriptors, deep_feature_count)
    # Low contrast is not blank where training has it, as with night frames.
    low_contrast = np.quantile(descriptors[:, -1], CONTRAST_QUANTILE)
    detector.min_contrast.data[...] = min(MIN_CONTRAST, low_contrast / 2)
    low_brightness = np.quantile(descriptors[:, -2], BRIGHTNESS_QUANTILE)
    detector.min_brightness.data[...] = low_brightness / (1 + 3 * len(descriptors) ** -0.5)
    return detector


def calibrate_threshold(detector: OutlierDetector, scores: np.ndarray) -> np.ndarray:
    """Raise `detector.threshold` if it rejects more than `OUTLIER_FRACTION` of held-out images.

    `scores` [N] are its scores of those images, of which blank ones are ignored. Return their
    scores under the new threshold. Cross-validation alone gives too low a threshold where training
    images share a camera and held-out ones don't.
    """
    is_blank = scores >= BLANK_SCORE
    descending = np.sort(scores[~is_blank])[::-1]
    allowed_count = int(OUTLIER_FRACTION * len(descending))
    if (descending > 1).sum() <= allowed_count:
        return scores
    factor = float(descending[allowed_count]) * VALIDATION_MARGIN
    threshold = detector.threshold.numpy() * factor
    detector.load_state_dict(detector.state_dict() | {"threshold": threshold})
    return np.where(is_blank, scores, scores / factor)


def _estimate_threshold(descriptors: np.ndarray, deep_feature_count: int) -> float:
    """Return the `DISTANCE_QUANTILE` of the cross-validated distances of `descriptors` [N, D].

    It is multiplied by 1 + 0.5 / sqrt(N), for the quantile's sampling error.
    """
    fold_indices, distances = np.arange(len(descriptors)) % FOLD_COUNT, []
    for fold in range(FOLD_COUNT):
        detector = _fit_gaussians(descriptors[fold_indices != fold], deep_feature_count)
        held_out = Tensor(descriptors[fold_indices == fold], backend=detector.backend)
        distances.append(detector.compute_distance(held_out).numpy())
    # An in-sample distance has a root mean square of 1, unless all rows are equal.
    threshold = max(np.quantile(np.concatenate(distances), DISTANCE_QUANTILE), 1)
    return float(threshold * (1 + 0.5 * len(descriptors) ** -0.5))


def _fit_gaussians(descriptors: np.ndarray, deep_feature_count: int) -> OutlierDetector:
    """Return a detector with both Gaussians fitted to `descriptors` [N, D], and default limits."""
    shallow, deep = np.split(descriptors[:, :-2], [-deep_feature_count], axis=1)
    return OutlierDetector(fit_gaussian(shallow), fit_gaussian(deep)).to("portable")


def fit_gaussian(features: np.ndarray) -> MahalanobisDistance:
    """Fit probabilistic PCA (Tipping and Bishop, 1999) to the standardized `features` [N, D]."""
    features = features.astype(np.float64)
    image_count, feature_count = features.shape
    rank = min(MAX_RANK, image_count // IMAGES_PER_COMPONENT, feature_count // 2)
    mean, std = features.mean(0), features.std(0)
    std += STD_SMOOTHING * std.mean() + MIN_STD
    standardized = (features - mean) / std

    _, singular_values, axes = np.linalg.svd(standardized, full_matrices=False)
    eigenvalues = singular_values**2 / image_count
    residual_variance = max(eigenvalues[rank:].sum() / (feature_count - rank), MIN_STD)
    variances = np.maximum(eigenvalues[:rank], residual_variance)

    gaussian = MahalanobisDistance(feature_count, rank).to("portable")
    gaussian.mean.data[...] = mean
    gaussian.scale.data[...] = 1 / (std * np.sqrt(residual_variance))
    # Subtracting this projection shrinks each axis to the residual standard deviation.
    axis_lengths = np.sqrt(1 - np.sqrt(residual_variance / variances))
    gaussian.components.data[0] = axes[:rank].T * axis_lengths
    return gaussian
