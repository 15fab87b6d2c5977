"""Evaluating a detector on frames that it was not trained on: mAP, precision and recall."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from scratchnet.data.boxes import Boxes
from scratchnet.data.classes import ImageClass, match_classes
from scratchnet.data.frames import Frame, held_out_frames, read_frames
from scratchnet.detection.metrics import COCO_MAX_DETECTIONS, compute_detection_metrics
from scratchnet.detection.predictor import Finder, get_default_confidence
from scratchnet.detection.scale_selection import describe_tile_counts
from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from scratchnet.watcher import SILENT, Watcher

from ..common.outputs import check_report_path
from ..common.report import Section, build_summary, write_report
from ..common.training import create_loading_callback
from .report import build_metrics_sections

SCORE_THRESHOLD = 0.001  # low, since average precision is the area under the whole curve
TITLE = "Detector evaluation"


@dataclass(frozen=True)
class DetectMetrics:
    """The result of `detect eval`."""

    split: str
    images: int
    map50: float
    map75: float
    map: float
    mean_precision: float
    recall: float
    parameters: int
    classes: dict[str, dict[str, Any]]  # the metrics of each class that has objects
    sizes: dict[str, dict[str, float] | None]  # the metrics of small, medium and large objects
    tiles: dict[int, int]  # the image count at each `--tile`, whether it was given or chosen


class DetectionEvaluator:
    """Runs `model` on `frames` under `root`, whose labels index its classes, and scores the result.

    Attributes:
        results: Each frame's path, ground truth and detections.
        tile_counts: The number of frames at each tile size.
        metrics: The metrics over all frames.
    """

    def __init__(
        self,
        model: Model,
        root: Path,
        frames: Sequence[Frame],
        tile: int | None = None,
        watcher: Watcher = SILENT,
    ) -> None:
        self.class_names = [image_class.name for image_class in model.classes]
        targets = [frame.get_targets(len(model.classes)) for frame in frames]
        finder, paths = Finder(model, SCORE_THRESHOLD, tile), [root / f.path for f in frames]
        finder.tiling.check_frames(root, frames, finder.network.stride)
        detections: list[Boxes] = []
        self.tile_counts, max_detections = Counter[int](), []
        for index, outcome in enumerate(finder.detect_files(paths)):
            watcher.progress("Scoring", index, len(frames), "images")
            if isinstance(outcome, InputError):
                raise outcome
            image, boxes, tile = outcome
            detections.append(boxes)
            self.tile_counts[tile] += 1
            # COCO's limit for an image applies to each network view.
            max_detections.append(COCO_MAX_DETECTIONS * finder.count_views(image.size, tile))
        if any(finder.needs_search(frame.size) for frame in frames):
            watcher.note(describe_tile_counts(self.tile_counts))
        self.results = list(zip(paths, targets, detections, strict=True))
        self.metrics = compute_detection_metrics(
            targets,
            detections,
            len(model.classes),
            max_detections=max_detections,
            min_confidence=get_default_confidence(model),
        )

    def build_sections(self) -> list[Section]:
        """Return the report sections for these metrics."""
        return build_metrics_sections(self.metrics, self.results, self.class_names)


def evaluate(
    data: Path | str,
    model: Model,
    watcher: Watcher = SILENT,
    *,
    tile: int | None = None,
    report: Path | str | None = None,
) -> DetectMetrics:
    """Evaluate `model` on the test split of `data`, else its validation split, else all of it.

    Frames that the model was trained on are excluded. `tile` is as for `Finder`, and `report` is
    where to write an HTML report.
    """
    if report:
        check_report_path(Path(report), TITLE)
    dataset = read_frames(Path(data), create_loading_callback(watcher))
    held_out = held_out_frames(dataset, model.seen, model.held)
    for note in held_out.notes:
        watcher.note(note)
    if not any((~frame.boxes.crowd).any() for frame in held_out.frames):
        raise InputError(
            f"{dataset.root}: its {held_out.split} frames have no boxes, or only crowds; label some"
        )
    frames = _remap_labels(held_out.frames, dataset.classes, model.classes)
    evaluator = DetectionEvaluator(model, dataset.root, frames, tile, watcher)
    if report:
        summary = build_summary({"split": held_out.split, "images": len(frames)})
        write_report(Path(report), TITLE, [summary, *evaluator.build_sections()])
    metrics = evaluator.metrics
    by_class = zip(evaluator.class_names, metrics.by_class, strict=True)
    return DetectMetrics(
        held_out.split, len(frames), metrics.map50, metrics.map75, metrics.map,
        metrics.mean_precision, metrics.recall, model.network.count_parameters(),
        classes={name: entry.to_dict() for name, entry in by_class if entry.target_count},
        sizes=metrics.by_size, tiles=dict(evaluator.tile_counts.most_common()),
    )  # fmt: skip


def _remap_labels(
    frames: Sequence[Frame], source: Sequence[ImageClass], target: Sequence[ImageClass]
) -> list[Frame]:
    """Convert labels from indices of `source` to those of `target`, which may lack unused ones."""
    used_labels = np.unique(np.concatenate([frame.boxes.labels for frame in frames]))
    indices = np.zeros(len(source), np.int64)
    indices[used_labels] = match_classes([source[label] for label in used_labels.tolist()], target)
    return [replace(f, boxes=replace(f.boxes, labels=indices[f.boxes.labels])) for f in frames]
