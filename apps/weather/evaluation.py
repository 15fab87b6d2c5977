"""Evaluating a weather ensemble and its members: accuracy, per-class recall and calibration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from scratchnet.data.classes import ImageClass, Split, abridge_names
from scratchnet.data.dataset import Catalog, ImageSet, read_catalog
from scratchnet.data.splits import HeldOutImages
from scratchnet.modelfile import Model
from scratchnet.nn import Module
from scratchnet.training.scoring import Score
from scratchnet.watcher import SILENT, Watcher

from ..common.evaluation import ClassificationMetrics, load_held_out_images
from . import inference
from .inference import MemberOutputs, get_ensemble

BIN_COUNT = 10  # confidence bins of the reliability diagram


@dataclass(frozen=True)
class WeatherMetrics(ClassificationMetrics):
    """The result of `weather eval`."""

    unfamiliar: int  # the unsure images that are out of distribution
    accuracy_when_sure: float | None
    calibration_error: float  # expected calibration error (ECE)
    parameters: int
    members: dict[str, float]  # each member's accuracy
    recall: dict[str, float]  # for each class that has images


@dataclass(frozen=True, eq=False)
class SplitOutputs:
    """Each member's outputs, by name, on one split whose labels index the model's classes."""

    split: str
    images: ImageSet
    outputs: dict[str, MemberOutputs]

    @property
    def member_probabilities(self) -> dict[str, np.ndarray]:
        """Each member's probabilities [N, K]."""
        return {name: outputs.probabilities for name, outputs in self.outputs.items()}

    def stack_probabilities(self, model: Model) -> np.ndarray:
        """Return the probabilities [M, N, K] of the M members of `model`, in its order."""
        return np.stack([self.member_probabilities[name] for name in get_ensemble(model).members])

    def compute_accuracy(self, probabilities: np.ndarray) -> float:
        """Return the top-1 accuracy of `probabilities` [N, K] on this split."""
        return Score.from_probabilities(probabilities, self.images.labels).accuracy


def evaluate(data: Path | str, model: Model, watcher: Watcher = SILENT) -> WeatherMetrics:
    """Evaluate `model` on the test split of `data`, else its validation split, else all of it.

    Images that the model was trained on are excluded.
    """
    inference.note_missing_detectors(model, watcher)
    catalog = note_missing_classes(read_catalog(Path(data)), model.classes)
    held_out = load_held_out_images(catalog, model, watcher, on_disk=True)
    for note in held_out.notes:
        watcher.note(note)
    return compute_metrics(run_members(held_out, get_ensemble(model).members, watcher), model)


def run_members(
    held_out: HeldOutImages, members: Mapping[str, Module], watcher: Watcher
) -> SplitOutputs:
    """Run each of `members` on the images of `held_out`."""
    outputs, image_count = {}, len(held_out.images)
    for index, (name, member) in enumerate(members.items()):
        watcher.progress("Scoring", index * image_count, len(members) * image_count, "predictions")
        outputs[name] = inference.run_member(member, held_out.images.pixels)
    return SplitOutputs(held_out.split, held_out.images, outputs)


def note_missing_classes(catalog: Catalog, classes: Sequence[ImageClass]) -> Catalog:
    """Return `catalog` with a note for each split that has no images of some of `classes`."""
    notes = []
    for split in get_args(Split):
        entries = catalog.get_split(split)
        present_keys = {entry.key for entry in entries}
        if entries and (missing_keys := [c.key for c in classes if c.key not in present_keys]):
            subject = "data" if len(entries) == len(catalog.entries) else f"{split} split"
            notes.append(f"The {subject} has no images of {abridge_names(missing_keys)}")
    return replace(catalog, notes=(*catalog.notes, *notes))


def compute_metrics(outputs: SplitOutputs, model: Model) -> WeatherMetrics:
    """Combine the members' `outputs` by the vote of `model`, and compare them with the labels."""
    ensemble, labels = get_ensemble(model), outputs.images.labels
    member_outputs = [outputs.outputs[name] for name in ensemble.members]
    probabilities, is_unsure, is_unfamiliar = inference.combine_outputs(
        ensemble.vote, member_outputs
    )
    is_correct = probabilities.argmax(1) == labels
    counts, confidence, accuracy = compute_reliability(probabilities, labels)
    member_accuracies = map(outputs.compute_accuracy, outputs.stack_probabilities(model))
    return WeatherMetrics.from_masks(
        outputs.split,
        is_correct,
        is_unsure,
        unfamiliar=int(is_unfamiliar.sum()),
        accuracy_when_sure=None if is_unsure.all() else float(is_correct[~is_unsure].mean()),
        calibration_error=float(np.average(abs(confidence - accuracy), weights=counts)),
        parameters=ensemble.count_parameters(),
        members=dict(zip(ensemble.members, member_accuracies, strict=True)),
        recall={
            model.classes[label].name: float(is_correct[labels == label].mean())
            for label in np.unique(labels)
        },
    )


def compute_reliability(probabilities: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the count, mean confidence and accuracy of each non-empty confidence bin."""
    confidence, is_correct = probabilities.max(1), probabilities.argmax(1) == labels
    bins = np.minimum(confidence * BIN_COUNT, BIN_COUNT - 1).astype(int)
    _, bins = np.unique(bins, return_inverse=True)  # renumbered without the empty ones
    counts = np.bincount(bins)
    return counts, np.bincount(bins, confidence) / counts, np.bincount(bins, is_correct) / counts
