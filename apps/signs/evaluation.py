"""Evaluating a sign model on images that it was not trained on."""

from dataclasses import dataclass
from pathlib import Path

from scratchnet.modelfile import Model
from scratchnet.training.scoring import classify
from scratchnet.watcher import SILENT, Watcher

from ..common.evaluation import ClassificationMetrics, load_held_out_images
from ..common.prediction import is_low_confidence
from .dataset import open_signs


@dataclass(frozen=True)
class SignsMetrics(ClassificationMetrics):
    """The result of `signs eval`."""

    parameters: int


def evaluate(data: Path | str, model: Model, watcher: Watcher = SILENT) -> SignsMetrics:
    """Evaluate `model` on the test split of `data`, else its validation split, else all of it.

    Images that the model was trained on are excluded.
    """
    held_out = load_held_out_images(open_signs(Path(data)), model, watcher)
    for note in held_out.notes:
        watcher.note(note)
    probabilities = classify(model.network, held_out.images.pixels, zooms=model.zooms)
    return SignsMetrics.from_masks(
        held_out.split,
        is_correct=probabilities.argmax(1) == held_out.images.labels,
        is_unsure=is_low_confidence(probabilities),
        parameters=model.network.count_parameters(),
    )
