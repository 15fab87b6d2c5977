"""Loading a sign model, and classifying images and video frames with it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from scratchnet.backends import Backend
from scratchnet.modelfile import Model
from scratchnet.training.scoring import Classifier
from scratchnet.watcher import SILENT, Watcher

from ..common import prediction
from ..common.prediction import FailedInput, Inputs, PendingResult, Prediction, is_low_confidence

TASK = "signs"
BUNDLED_MODEL = Path(__file__).with_name("gtsrb.safetensors")
BATCH_SIZE = 128


def load_model(path: Path | str | None = None, backend: Backend | None = None) -> Model:
    """Load a sign model from a file or a run directory, or with no `path` the bundled one."""
    if path is None:  # it needs none of the checks, which cost a forward pass
        return Model.load(BUNDLED_MODEL, backend)
    return prediction.load_classifier(path, TASK, backend)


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
    classifier = Classifier(model.network, zooms=model.zooms, is_constant=True)

    def submit(pixels: np.ndarray) -> PendingResult:
        wait_for_probabilities = classifier.submit(pixels)
        return lambda: (probabilities := wait_for_probabilities(), is_low_confidence(probabilities))

    return prediction.classify_inputs(inputs, model, submit, BATCH_SIZE, watcher, every, fps)
