"""Fitting and calibrating a member's out-of-distribution detector, for unfamiliar images."""

import numpy as np

from scratchnet.data.cache import Pixels
from scratchnet.data.dataset import Catalog, ImageSet, decode_images
from scratchnet.data.fingerprints import fingerprint_images
from scratchnet.modelfile import Model
from scratchnet.models.outliers import (
    MIN_IMAGE_COUNT,
    OutlierAwareClassifier,
    calibrate_threshold,
    extract_features,
    fit_detector,
    split_classifier,
)
from scratchnet.nn import Module
from scratchnet.tensor import Tensor
from scratchnet.watcher import Watcher

from ..common.training import create_loading_callback
from .inference import MemberOutputs, MemberRunner, run_member

MAX_IMAGE_COUNT = 1024  # that a detector is fitted to


def add_outlier_detector(member: Module, train: ImageSet) -> Module:
    """Return `member` with a detector fitted to `train`, unless it has one or `train` is tiny."""
    if isinstance(member, OutlierAwareClassifier) or len(train) < MIN_IMAGE_COUNT:
        return member
    channel_counts = []

    def compute_descriptors(network: Module, images: Tensor) -> Tensor:
        feature_map, descriptors = extract_features(network, images)
        channel_counts.append(feature_map.shape[3])
        return descriptors

    sample = train.subset(_sample_evenly(len(train)))
    descriptors = MemberRunner(member, compute_descriptors)(sample.pixels)
    detector = fit_detector(descriptors, 2 * channel_counts[0]).to(member.backend)
    return OutlierAwareClassifier(*split_classifier(member), detector).eval()


def calibrate_member(member: Module, validation_pixels: Pixels) -> MemberOutputs:
    """Make the detector of `member`, if any, accept `validation_pixels`. Return its outputs."""
    outputs = run_member(member, validation_pixels)
    if not isinstance(member, OutlierAwareClassifier):
        return outputs
    scores = calibrate_threshold(member.detector, outputs.outlier_scores)
    return outputs._replace(outlier_scores=scores)


def load_training_sample(catalog: Catalog, model: Model, watcher: Watcher) -> ImageSet:
    """Decode at most `MAX_IMAGE_COUNT` of the images in `catalog` that `model` was trained on."""
    entries = catalog.get_split("train")
    sample = [entries[index] for index in _sample_evenly(len(entries))]
    progress = create_loading_callback(watcher)
    images = decode_images(catalog, sample, model.side, progress, on_disk=True)
    return images.subset(np.isin(fingerprint_images(images), model.seen))


def _sample_evenly(count: int) -> np.ndarray:
    """Return at most `MAX_IMAGE_COUNT` evenly spaced indices into `count` items."""
    sample_count = min(count, MAX_IMAGE_COUNT)
    return np.arange(sample_count) * count // max(sample_count, 1)
