"""Inference with a weather model, which is always a voting ensemble, even with one member."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scratchnet.backends import Backend, get_backend
from scratchnet.data.cache import Pixels
from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from scratchnet.models import Ensemble, Vote
from scratchnet.models.outliers import OutlierAwareClassifier, classify_and_score
from scratchnet.nn import Module
from scratchnet.tensor import Tensor, concatenate
from scratchnet.training.scoring import Classifier
from scratchnet.watcher import SILENT, Watcher

from ..common import prediction
from ..common.prediction import FailedInput, Inputs, PendingResult, Prediction, is_low_confidence

TASK = "weather"
IMAGE_SIZE = 256  # the input size of every weather model, so that any of them can vote together
BATCH_SIZE = 16
DISSENT_THRESHOLD = 0.25  # the members' weight against a prediction that makes it unsure


def load_model(path: Path | str, backend: Backend | None = None) -> Model:
    """Load a weather model from a file or a run directory."""
    model = prediction.load_classifier(path, TASK, backend)
    members = model.network.members if isinstance(model.network, Ensemble) else {}
    has_origins = members and members.keys() == {*model.details.get("starts", ())}
    if not has_origins or model.side != IMAGE_SIZE:
        raise InputError(f"{path}: `scratchnet weather` didn't make this model; give one it did")
    return model


def get_ensemble(model: Model) -> Ensemble:
    """Return the network of a weather model."""
    assert isinstance(model.network, Ensemble), "a weather model comes from `load_model`"
    return model.network


def combine_probabilities(vote: Vote, member_probabilities: np.ndarray) -> np.ndarray:
    """Apply `vote` to the probabilities [M, N, K] of M members, and return probabilities [N, K]."""
    host = get_backend("portable")
    return vote(*(Tensor(array, backend=host) for array in member_probabilities)).exp().numpy()


def compute_vote(vote: Vote, member_probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `combine_probabilities`, and a mask [N] of predictions with dissent or a low score."""
    probabilities = combine_probabilities(vote, member_probabilities)
    dissent = np.array(vote.weights) @ (member_probabilities.argmax(2) != probabilities.argmax(1))
    return probabilities, (dissent.round(6) >= DISSENT_THRESHOLD) | is_low_confidence(probabilities)


class MemberOutputs(NamedTuple):
    """One member's outputs for N images."""

    probabilities: np.ndarray  # [N, K]
    outlier_scores: np.ndarray  # [N]; an outlier's exceeds 1


class EnsembleOutputs(NamedTuple):
    """The vote's outputs for N images."""

    probabilities: np.ndarray  # [N, K]
    is_unsure: np.ndarray  # [N]; includes the unfamiliar images
    is_unfamiliar: np.ndarray  # [N]: out of distribution


def combine_outputs(vote: Vote, member_outputs: Sequence[MemberOutputs]) -> EnsembleOutputs:
    """Combine `member_outputs`, in the order of `vote.weights`, which also average the scores."""
    member_probabilities, outlier_scores = map(np.stack, zip(*member_outputs, strict=True))
    probabilities, is_unsure = compute_vote(vote, member_probabilities)
    is_unfamiliar = np.array(vote.weights) @ outlier_scores > 1
    return EnsembleOutputs(probabilities, is_unsure | is_unfamiliar, is_unfamiliar)


class MemberRunner(Classifier):
    """Batches uint8 images through `function`, which takes `member` and images in 0..1.

    `function` returns one row for each image, so that one CUDA graph computes all of it.
    """

    def __init__(self, member: Module, function: Callable[[Module, Tensor], Tensor]) -> None:
        super().__init__(member, BATCH_SIZE, is_constant=True)
        self.function = function

    def _forward(self, network: Module, batch: Tensor) -> Tensor:
        backend = batch.backend
        with np.errstate(all="ignore"):  # a training that diverges is reported by its caller
            images = Tensor(backend.zoom_images(batch.data, (1,)), backend=backend)
            return self.function(network, images)


def run_member(member: Module, pixels: Pixels) -> MemberOutputs:
    """Run `member` once on uint8 `pixels` [N, S, S, 3]."""
    return _unpack_rows(MemberRunner(member, _compute_rows)(pixels))


def _compute_rows(member: Module, images: Tensor) -> Tensor:
    """Return [N, K + 1]: the probabilities that `member` gives `images`, and the outlier score."""
    probabilities, outlier_scores = classify_and_score(member, images)
    return concatenate([probabilities.astype(np.float32), outlier_scores], 1)


def _unpack_rows(rows: np.ndarray) -> MemberOutputs:
    """Split the result of `_compute_rows` into probabilities and outlier scores."""
    return MemberOutputs(rows[:, :-1], rows[:, -1])


class EnsembleClassifier:
    """Classifies uint8 images. On a GPU it keeps each member's graph between calls."""

    def __init__(self, model: Model) -> None:
        self.ensemble = get_ensemble(model)
        self.runners = [MemberRunner(x, _compute_rows) for x in self.ensemble.members.values()]

    def submit(self, pixels: np.ndarray) -> Callable[[], EnsembleOutputs]:
        """Queue the work for `pixels`, and return a function that waits for the result."""
        uploaded = self.ensemble.backend.asarray(pixels)  # once for all members
        pending = [runner.submit(uploaded) for runner in self.runners]
        return lambda: combine_outputs(self.ensemble.vote, [_unpack_rows(get()) for get in pending])


def predict_weather(model: Model, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Classify uint8 `images` [N, model.side, model.side, 3].

    Return the vote's probabilities [N, K], and a mask [N] of the images that are unlike the
    training set. The probabilities of those images carry no information.
    """
    outputs = EnsembleClassifier(model).submit(images)()
    return outputs.probabilities, outputs.is_unfamiliar


def predict(
    inputs: Inputs,
    model: Model,
    watcher: Watcher = SILENT,
    *,
    every: float = 0,
    fps: float | None = None,
) -> Iterator[Prediction | FailedInput]:
    """Yield a prediction for each image and sampled video frame of `inputs`, in order.

    `inputs` are images, directories of them, or videos. A video is sampled once per `every`
    seconds, or at each frame for 0, and `fps` overrides its timestamps.
    """
    note_missing_detectors(model, watcher)
    classifier = EnsembleClassifier(model)

    def submit(pixels: np.ndarray) -> PendingResult:
        wait_for_outputs = classifier.submit(pixels)
        return lambda: wait_for_outputs()[:2]

    return prediction.classify_inputs(inputs, model, submit, BATCH_SIZE, watcher, every, fps)


def has_detectors(model: Model) -> bool:
    """Return whether every member has an outlier detector. Others flag only blank images."""
    members = get_ensemble(model).members.values()
    return all(isinstance(member, OutlierAwareClassifier) for member in members)


def note_missing_detectors(model: Model, watcher: Watcher) -> None:
    """Tell `watcher` how to upgrade a model that was saved without outlier detectors."""
    if not has_detectors(model):
        watcher.note(
            "This weather model has no outlier statistics, so only blank images count as "
            "unfamiliar; add them with `scratchnet weather vote MODEL --data DATA --out DIR`"
        )
