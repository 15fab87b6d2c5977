"""Detection metrics: COCO's mean average precision (mAP), precision, recall and confusion matrix.

All of them start from a greedy matching of detections to targets (ground truth) by IoU. Precision
and recall are at fixed thresholds, as in Kong and Song's paper.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, SupportsInt

import numpy as np
from numpy.typing import NDArray

from scratchnet.data.boxes import Boxes

type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]
type Curves = dict[int, NDArray[np.float64]]  # by label: precision [IOU_THRESHOLDS, RECALLS]

MIN_IOU = 0.5
MIN_CONFIDENCE = 0.25  # for precision, recall and the confusion matrix, but not for AP
COCO_MAX_DETECTIONS = 100  # of one class in one frame
IOU_THRESHOLDS = np.linspace(MIN_IOU, 0.95, 10).tolist()
RECALLS = np.linspace(0, 1, 101)
# Both ends are inclusive, so a box of 32×32 is both small and medium.
AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
UNMATCHED = -1  # instead of a target's index

_IOU_50, _IOU_75, _ALL_IOUS = 0, 5, slice(None)  # indices into `IOU_THRESHOLDS`
_CHUNK_SIZE = 512  # detections that are compared with a frame's targets at once
_PAIR_DTYPE = np.dtype(
    [("detection", np.intp), ("target", np.intp), ("iou", float), ("same_class", bool)]
)


@dataclass(frozen=True)
class ClassMetrics:
    """`precision` is None without confident detections, and the other metrics without targets."""

    target_count: int
    map50: float | None
    map: float | None
    precision: float | None
    recall: float | None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under the keys that `detect eval --json` gives them."""
        fields = asdict(self)
        return {"truths": fields.pop("target_count"), **fields}


@dataclass(frozen=True, eq=False)
class DetectionMetrics:
    """A detector's metrics. Means are over the classes that have targets, and 0 if none has."""

    map50: float
    map75: float
    map: float
    by_size: dict[str, dict[str, float] | None]  # `map50` and `map`, or None without targets
    mean_precision: float  # which the paper calls mAP
    recall: float
    by_class: tuple[ClassMetrics, ...]
    precision_curves: NDArray[np.float64]  # [C, 101]: at IoU 0.5 and recall 0, 0.01 … 1
    confusion_matrix: Indices  # [C + 1, C + 1]: true by predicted class, with background last
    error_counts: Indices  # [frames]
    min_confidence: float  # of the detections in precision, recall and the confusion matrix


def compute_detection_metrics(
    targets: Sequence[Boxes],
    detections: Sequence[Boxes],
    class_count: int,
    *,
    max_detections: Sequence[int] | None = None,
    min_confidence: float = MIN_CONFIDENCE,
) -> DetectionMetrics:
    """Compute mAP, precision, recall and the confusion matrix.

    Args:
        targets: Each frame's ground truth, in pixels.
        detections: Each frame's predicted boxes, in the same pixels.
        class_count: The number of classes, without background.
        max_detections: For each frame, how many of a class's most confident detections count
            toward AP (default: 100).
        min_confidence: Precision and recall count all the detections that reach it.

    Raises:
        ValueError: If the sequences differ in length, or a label is out of range.
    """
    if max_detections is None:
        max_detections = [COCO_MAX_DETECTIONS] * len(detections)
    if not len(targets) == len(detections) == len(max_detections):
        raise ValueError(
            "expected one entry per frame in targets, detections and max_detections, "
            f"got {len(targets)}, {len(detections)} and {len(max_detections)}"
        )
    table = MatchTable.from_frames(targets, detections)
    for labels in table.targets.labels, table.detections.labels:
        if len(invalid := labels[(labels < 0) | (labels >= class_count)]):
            raise ValueError(f"label {invalid[0]} is out of range for class_count={class_count}")

    ranked = _rank_detections(table, max_detections)
    curves = _compute_precision_curves(table, ranked, (0, np.inf))
    by_size: dict[str, dict[str, float] | None] = dict.fromkeys(AREA_RANGES)
    for name, area_range in AREA_RANGES.items():
        if subset := _compute_precision_curves(table, ranked, area_range):
            by_size[name] = {"map50": _compute_map(subset, _IOU_50), "map": _compute_map(subset)}
    outcomes = classify_detections(table, min_confidence)
    matrix = outcomes.compute_confusion_matrix(class_count)
    by_class = tuple(_compute_class_metrics(label, curves, matrix) for label in range(class_count))
    zeros = np.zeros((1, len(RECALLS)))
    return DetectionMetrics(
        map50=_compute_map(curves, _IOU_50),
        map75=_compute_map(curves, _IOU_75),
        map=_compute_map(curves),
        by_size=by_size,
        mean_precision=_mean_or_zero(each.precision or 0 for each in by_class if each.target_count),
        recall=_divide_or_none(matrix.trace(), matrix[:-1].sum()) or 0.0,
        by_class=by_class,
        precision_curves=np.array([curves.get(i, zeros)[_IOU_50] for i in range(class_count)]),
        confusion_matrix=matrix,
        error_counts=outcomes.count_errors(),
        min_confidence=min_confidence,
    )


def _compute_class_metrics(label: int, curves: Curves, confusion_matrix: Indices) -> ClassMetrics:
    """Return one class's AP from `curves`, and its precision and recall from `confusion_matrix`."""
    true_positives, count = confusion_matrix[label, label], int(confusion_matrix[label].sum())
    return ClassMetrics(
        target_count=count,
        map50=float(curves[label][_IOU_50].mean()) if count else None,
        map=float(curves[label].mean()) if count else None,
        precision=_divide_or_none(true_positives, confusion_matrix[:, label].sum()),
        recall=_divide_or_none(true_positives, count),
    )


def _compute_map(curves: Curves, iou_index: int | slice = _ALL_IOUS) -> float:
    """Return the mean over classes of the average precision at `IOU_THRESHOLDS[iou_index]`."""
    return _mean_or_zero(curve[iou_index].mean() for curve in curves.values())


def _mean_or_zero(values: Iterable[float]) -> float:
    return fmean([*values] or [0])


def _divide_or_none(numerator: SupportsInt, denominator: SupportsInt) -> float | None:
    return int(numerator) / int(denominator) if denominator else None


@dataclass(frozen=True, eq=False)
class MatchTable:
    """The boxes of all frames, with detections sorted by descending confidence.

    `pairs` has a record (`detection`, `target`, `iou`, `same_class`) for each detection and target
    of one frame whose IoU is at least `MIN_IOU`. There are few, so matching is cheap.
    """

    frame_count: int
    targets: Boxes
    target_frames: Indices  # each target's frame index
    detections: Boxes
    detection_frames: Indices
    pairs: NDArray[np.void]

    @classmethod
    def from_frames(cls, targets: Sequence[Boxes], detections: Sequence[Boxes]) -> "MatchTable":
        """Build the table from one `Boxes` per frame. Equal confidences keep their order."""
        chunks, target_offset, detection_offset = [np.empty(0, _PAIR_DTYPE)], 0, 0
        for frame_targets, frame_detections in zip(targets, detections, strict=True):
            for pairs in _find_pairs(frame_targets, frame_detections):
                pairs["target"] += target_offset
                pairs["detection"] += detection_offset
                chunks.append(pairs)
            target_offset += len(frame_targets)
            detection_offset += len(frame_detections)
        pairs, joined = np.concatenate(chunks), Boxes.concatenate(detections)
        order = np.argsort(-joined.confidences, kind="stable")
        pairs["detection"] = np.argsort(order)[pairs["detection"]]
        target_columns = Boxes.concatenate(targets), _get_frame_indices(targets)
        detection_columns = joined[order], _get_frame_indices(detections)[order]
        return cls(len(targets), *target_columns, *detection_columns, pairs)

    def match_greedily(
        self, allowed: Mask, thresholds: Sequence[float] = (MIN_IOU,), ignored: Mask | None = None
    ) -> tuple[Indices, Indices]:
        """Match each detection in turn to the unmatched target with the highest IoU.

        Args:
            allowed: [pairs]: the pairs that may be matched.
            thresholds: T minimum IoUs, each of which gets an independent matching.
            ignored: [targets]: those that are matched only if no other is available (default:
                the crowds). A crowd can be matched any number of times.

        Returns:
            The indices [D] of the detections that have an allowed pair, and those of their
            targets [D, T], or `UNMATCHED`.
        """
        pairs = self.pairs[allowed]
        ignored = self.targets.crowd if ignored is None else ignored
        # Frames are independent, so all their first detections are matched at once, and so on.
        detections, row = np.unique(pairs["detection"], return_inverse=True)
        rank = _rank_within_groups(self.detection_frames[detections])[row]
        # A detection's pairs become contiguous, with the best last.
        order = np.lexsort((pairs["target"], pairs["iou"], ~ignored[pairs["target"]], row, rank))
        target, row, rank = pairs["target"][order], row[order], rank[order]
        overlaps = pairs["iou"][order, None] >= thresholds
        is_first = np.diff(row, prepend=-1) != 0

        matches = np.full((len(detections), len(thresholds)), UNMATCHED)
        is_free = np.ones((len(self.targets), len(thresholds)), bool)
        for start, stop in pairwise([*np.flatnonzero(np.diff(rank, prepend=-1)), len(rank)]):
            usable = overlaps[start:stop] & is_free[target[start:stop]]
            candidates = np.where(usable, np.arange(start, stop)[:, None], UNMATCHED)
            best = np.maximum.reduceat(candidates, np.flatnonzero(is_first[start:stop]))
            rows, columns = np.nonzero(best != UNMATCHED)
            chosen = best[rows, columns]
            matches[row[chosen], columns] = target[chosen]
            is_free[target[chosen], columns] = self.targets.crowd[target[chosen]]
        return detections, matches


def _rank_within_groups(groups: Indices) -> Indices:
    """Return, for each element of `groups`, the number of equal elements before it."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return ranks


def _get_frame_indices(frames: Sequence[Boxes]) -> Indices:
    """Return the frame index of each box in `Boxes.concatenate(frames)`."""
    return np.repeat(np.arange(len(frames)), [len(boxes) for boxes in frames])


def _find_pairs(targets: Boxes, detections: Boxes) -> Iterator[NDArray[np.void]]:
    """Yield one frame's `MatchTable.pairs`, in vertical strips to bound a panorama's memory."""
    left_to_right = np.argsort(detections.xyxy[:, 0])
    for start in range(0, len(detections), _CHUNK_SIZE):
        strip = detections[indices := left_to_right[start : start + _CHUNK_SIZE]]
        left, right = np.fmin.reduce(strip.xyxy[:, 0]), np.fmax.reduce(strip.xyxy[:, 2])
        nearby = np.flatnonzero((targets.xyxy[:, 2] > left) & (targets.xyxy[:, 0] < right))
        ious = _compute_ious(strip, targets[nearby])
        rows, columns = np.nonzero(ious >= MIN_IOU)
        pairs = np.empty(len(rows), _PAIR_DTYPE)
        pairs["detection"], pairs["target"] = indices[rows], nearby[columns]
        pairs["iou"] = ious[rows, columns]
        pairs["same_class"] = strip.labels[rows] == targets.labels[nearby[columns]]
        yield pairs


def _compute_ious(detections: Boxes, targets: Boxes) -> NDArray[np.float64]:
    """Return IoUs [detections, targets]; for a crowd, the fraction of the detection inside it."""
    ious, areas = detections.compute_iou(targets), detections.areas[:, None]
    inside = detections.compute_intersections(targets[targets.crowd])
    ious[:, targets.crowd] = np.divide(inside, areas, out=np.zeros_like(inside), where=inside > 0)
    return ious


def _rank_detections(table: MatchTable, max_detections: Sequence[int]) -> dict[int, Indices]:
    """Return each class's detections, most confident first, up to each frame's `max_detections`."""
    ranked = {}
    for label in np.unique(table.detections.labels).tolist():
        indices = np.flatnonzero(table.detections.labels == label)
        frames = table.detection_frames[indices]
        ranked[label] = indices[_rank_within_groups(frames) < np.asarray(max_detections)[frames]]
    return ranked


def _compute_precision_curves(
    table: MatchTable, ranked: dict[int, Indices], area_range: tuple[float, float]
) -> Curves:
    """Return COCO's precision–recall curves of the classes that have targets in `area_range`.

    Crowds and targets outside the range are ignored. So is a detection that matches one of those,
    or that is unmatched and itself outside the range.
    """

    def is_out_of_range(boxes: Boxes) -> Mask:
        """Return whether the area of each of `boxes` is outside `area_range`."""
        areas = boxes.object_areas
        return (areas < area_range[0]) | (areas > area_range[1])

    ignored = table.targets.crowd | is_out_of_range(table.targets)
    # Detections beyond `max_detections` are matched last, so they take no target from the others.
    indices, matches = table.match_greedily(table.pairs["same_class"], IOU_THRESHOLDS, ignored)
    is_matched = matches != UNMATCHED
    true_positives = np.zeros((len(table.detections), len(IOU_THRESHOLDS)), bool)
    true_positives[indices] = is_matched & ~ignored[matches]
    false_positives = np.repeat(~is_out_of_range(table.detections)[:, None], len(IOU_THRESHOLDS), 1)
    false_positives[indices] &= ~is_matched

    curves = {}
    for label, count in enumerate(np.bincount(table.targets.labels[~ignored]).tolist()):
        if count:
            rows = ranked.get(label, np.empty(0, np.intp))
            columns = zip(true_positives[rows].T, false_positives[rows].T, strict=True)
            precisions = [_interpolate_precision(tp[tp | fp], count) for tp, fp in columns]
            curves[label] = np.stack(precisions)
    return curves


def _interpolate_precision(is_true_positive: Mask, target_count: int) -> NDArray[np.float64]:
    """Return the highest precision of ranked detections at or beyond each of `RECALLS`."""
    ranks = np.flatnonzero(is_true_positive) + 1  # precision peaks only at true positives
    true_counts = np.arange(1, len(ranks) + 1)
    precision = np.append(true_counts / ranks, 0)  # and is 0 at a recall that is never reached
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return envelope[np.searchsorted(true_counts / target_count, RECALLS)]


@dataclass(frozen=True, eq=False)
class MatchOutcomes:
    """The outcome of each confident detection in `table`, as disjoint masks, and of each target."""

    table: MatchTable
    matches: Indices  # [detections]: a target's index, or `UNMATCHED`
    true_positives: Mask
    misclassified: Mask  # on a target of another class
    false_positives: Mask  # on no target, or on one that is already matched
    missed: Mask  # [targets]

    def compute_confusion_matrix(self, class_count: int) -> Indices:
        """Return counts [C + 1, C + 1] of true by predicted class, with background last."""
        labels, predictions = self.table.targets.labels, self.table.detections.labels
        counts = np.zeros((class_count + 1, class_count + 1), np.intp)
        is_matched = self.true_positives | self.misclassified
        np.add.at(counts, (labels[self.matches[is_matched]], predictions[is_matched]), 1)
        np.add.at(counts[-1], predictions[self.false_positives], 1)
        np.add.at(counts[:, -1], labels[self.missed], 1)
        return counts

    def count_errors(self) -> Indices:
        """Return each frame's total of misclassifications, false positives and missed targets."""
        table, is_wrong = self.table, self.misclassified | self.false_positives
        frames = table.detection_frames[is_wrong], table.target_frames[self.missed]
        return np.bincount(np.concatenate(frames), minlength=table.frame_count)


def classify_detections(table: MatchTable, min_confidence: float) -> MatchOutcomes:
    """Sort the detections of at least `min_confidence` into true and false positives.

    Matching is within each class first, so that a wrong label never takes a target from the right
    one. The rest are then matched as misclassifications. A box in a crowd of its class is ignored.
    """
    detection, target = table.pairs["detection"], table.pairs["target"]
    is_confident = table.detections.confidences >= min_confidence
    matches = np.full(len(table.detections), UNMATCHED)
    missed = ~table.targets.crowd

    def match_pairs(allowed: Mask) -> Mask:
        """Match the `allowed` pairs, and return the detections that got a non-crowd target."""
        is_pending = is_confident[detection] & (matches[detection] == UNMATCHED)
        indices, new_matches = table.match_greedily(allowed & is_pending)
        matches[indices] = targets = new_matches[:, 0]
        is_object = (targets != UNMATCHED) & ~table.targets.crowd[targets]
        missed[targets[is_object]] = False
        is_matched = np.zeros_like(is_confident)
        is_matched[indices[is_object]] = True
        return is_matched

    true_positives = match_pairs(table.pairs["same_class"])
    misclassified = match_pairs(missed[target])
    false_positives = is_confident & (matches == UNMATCHED)
    return MatchOutcomes(table, matches, true_positives, misclassified, false_positives, missed)
