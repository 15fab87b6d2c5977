"""Holding out validation data without leakage, for both classification and detection data sets.

`Splitter` is the procedure, and its subclasses in `splits` and `frames.splits` are the policies.
`sample_groups` is stratified group sampling. Where a fixed camera's frames form one group,
`sample_runs` holds out runs of consecutive frames, and `find_guard_band` separates them from the
training frames (purging, in time series cross-validation).
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scratchnet.data import is_legacy
from scratchnet.data.boxes import Boxes
from scratchnet.data.fingerprints import (
    EMPTY_RECORD,
    SplitRecord,
    create_empty_fingerprints,
    merge_fingerprints,
)
from scratchnet.data.grouping import NEAR_DUPLICATES, GroupKeys, check_group_by, find_groups
from scratchnet.errors import InputError

type Mask = NDArray[np.bool_]
type Fingerprints = NDArray[np.uint64]
type PreviousSplit = tuple[Fingerprints, SplitRecord]

NO_PREVIOUS_SPLIT = create_empty_fingerprints(), EMPTY_RECORD
USED_FOR_VALIDATION = "were used to validate the model"  # a reason to exclude test samples

_BACKGROUND = -1  # the stratum of the frames that have no boxes
_RUN_COUNTS = 4, 1  # Several runs cover more of a recording, but each needs two guard bands.
_MAX_GUARD_RATIO = 2  # of guard frames to validation frames, beyond which fewer runs are sampled
_MIN_STATIC_IOU = 0.5  # at which a memorized box would be scored as a detection
_BASELINE_SAMPLE_COUNT = 64


class Selection(NamedTuple):
    """A `mask` [N] of held-out samples, and the grouping `criteria` that constrained it."""

    mask: Mask
    criteria: list[str]

    def describe_grouping(self) -> str:
        """Return a phrase that names the criteria, for a note."""
        if not self.criteria:
            return "with no groups to keep together"
        return f"keeping {' and '.join(self.criteria)} on one side"


class SplitResult(NamedTuple):
    """Masks [N] of a split, `notes` on it, and the `seen` and `held` that a model stores.

    `seen` has the training fingerprints, and `held` the record of the rest of the split. The
    `leaked` samples were held out, but are not used as they match a training sample.
    """

    train: Mask
    validation: Mask
    leaked: Mask
    notes: list[str]
    seen: Fingerprints
    held: SplitRecord


class Splitter(ABC):
    """The train/validation split of N samples. A subclass has the policies of one task.

    Args:
        fingerprints: [N] the fingerprint of each sample's pixels.
        group_by: The grouping, as in `compute_group_keys`.
        previous: The training fingerprints and the split record (`Model.seen` and `Model.held`) of
            a model whose split this one must respect.
    """

    sample_noun: str  # for notes
    leak_reason: str  # completes "excluded because they"

    def __init__(self, fingerprints: Fingerprints, group_by: str, previous: PreviousSplit) -> None:
        self.fingerprints, self.group_by = fingerprints, group_by
        self.previous_fingerprints, self.previous_record = previous

    @abstractmethod
    def select_validation(self, fraction: float, seed: int) -> tuple[Mask, list[str]]:
        """Return a mask [N] of the samples to hold out, and notes on how they were chosen."""

    @abstractmethod
    def record_samples(self, mask: Mask) -> tuple[Fingerprints, Fingerprints]:
        """Return the fingerprints [F] and sketches [M, 4] that identify the samples in `mask`."""

    @abstractmethod
    def find_leaks(self, held_out: Mask, seen: Fingerprints, sketches: Fingerprints) -> Mask:
        """Return a mask [N] of the `held_out` samples that match a training sample.

        `seen` and `sketches` are the results of `record_training`.
        """

    def find_guard(self, held_out: Mask) -> Mask:
        """Return a mask [N] of the samples too close to the `held_out` ones to be trained on."""
        return np.zeros_like(held_out)

    def record_training(self, mask: Mask) -> tuple[Fingerprints, Fingerprints]:
        """Return `record_samples(mask)`, with the previous model's training samples added."""
        seen, sketches = self.record_samples(mask)
        seen = merge_fingerprints([seen, self.previous_fingerprints])
        return seen, merge_fingerprints([sketches, self.previous_record.train_sketches])

    def split_samples(self, fraction: float, seed: int) -> SplitResult:
        """Hold out about `fraction` of the samples, and exclude those that leak training data."""
        held_out, notes = self.select_validation(fraction, seed)
        guard = self.find_guard(held_out)
        train = ~held_out & ~guard
        seen, train_sketches = self.record_training(train)
        # Guard samples are as close to the training samples, so they must never be scored either.
        seen = merge_fingerprints([seen, self.fingerprints[guard]])
        leaked = self.find_leaks(held_out, seen, train_sketches)
        noun, validation = self.sample_noun, held_out & ~leaked
        notes += describe_exclusions(noun.title(), {"are next to a validation frame": guard})
        notes += describe_exclusions(f"Validation {noun}", {self.leak_reason: leaked})
        record = SplitRecord(
            self.fingerprints[validation],
            train_sketches=train_sketches,
            validation_sketches=self.record_samples(validation)[1],
        )
        record = SplitRecord.merge([record, self.previous_record])
        return SplitResult(train, validation, leaked, notes, seen, record)


def check_split_options(validation: float, group_by: str) -> None:
    """Raise InputError unless `group_by` is valid, and the fraction `validation` is in [0, 1)."""
    check_group_by(group_by)
    if not 0 <= validation < 1:
        raise InputError(f"can't validate on {validation} of the data; give at least 0, under 1")


def describe_exclusions(subject: str, masks: Mapping[str, Mask]) -> list[str]:
    """Return a note with the count of excluded samples for each reason in `masks` that has any."""
    counts = {reason: mask.sum() for reason, mask in masks.items() if mask.any()}
    return [f"{subject} excluded because they {reason}: {n:,}" for reason, n in counts.items()]


def sample_groups(
    group_keys: GroupKeys,
    labels: Sequence[Iterable[int]],
    fraction: float,
    rng: np.random.Generator,
    excluded: Mask | None = None,
) -> Selection:
    """Hold out whole groups with about `fraction` of each class, and never all of a class.

    Args:
        group_keys: The keys that connect the N samples into groups.
        labels: The distinct class indices of each sample: one for a classified image, and any
            number for a frame. Samples with none are a stratum too, but are never held out alone.
        fraction: The target fraction of each class's samples. The target is at least one sample.
        rng: Shuffles the groups, which are then taken greedily.
        excluded: A mask [N] of the samples whose groups must not be held out.
    """
    groups, criteria = find_groups(group_keys, len(labels))
    if excluded is not None:
        groups = [group for group in groups if not excluded[group].any()]
    strata = [[*sample_labels] or [_BACKGROUND] for sample_labels in labels]
    sizes = Counter(label for sample_labels in strata for label in sample_labels)
    targets = {label: max(1.0, fraction * size) for label, size in sizes.items()}
    taken, mask = Counter[int](), np.zeros(len(labels), bool)
    shuffled = [groups[index] for index in rng.permutation(len(groups))]
    candidates = [(g, Counter(label for i in g for label in strata[i])) for g in shuffled]

    def take_group(group: list[int], counts: Counter[int]) -> None:
        """Hold out `group`, which has `counts` samples by class, unless that empties a class."""
        if not mask[group[0]] and all(taken[c] + n < sizes[c] for c, n in counts.items()):
            mask[group] = True
            taken.update(counts)

    for group, counts in candidates:  # Take a group if it reduces the total relative error.
        gaps = [(targets[c] - taken[c], n, targets[c]) for c, n in counts.items()]
        if sum((abs(gap) - abs(gap - n)) / target for gap, n, target in gaps) > 0:
            take_group(group, counts)
    # A class whose groups all overshoot gives up its smallest, rather than go unvalidated.
    for group, counts in sorted(candidates, key=lambda candidate: candidate[1].total()):
        if not all(taken[c] for c in counts):
            take_group(group, counts)
    return Selection(mask & any(label != _BACKGROUND for label in taken), criteria)


def sample_runs(
    group_keys: GroupKeys,
    frame_boxes: Sequence[Boxes],
    fraction: float,
    rng: np.random.Generator,
    excluded: Mask,
) -> Selection:
    """Call `sample_groups` with runs of consecutive frames in place of near-duplicate clusters.

    `frame_boxes` has the ground truth of N frames, in time order. Nothing is selected if the runs
    and their guard bands would leave a class without training boxes.
    """
    group_keys = dict(group_keys)
    scenes = group_keys.pop(NEAR_DUPLICATES)
    labels = [list_labels(boxes) for boxes in frame_boxes]
    for run_count in _RUN_COUNTS:
        run_length = max(1, round(max(fraction * len(labels), 1) / run_count))
        runs = [(scene, index // run_length) for index, scene in enumerate(scenes)]
        group_keys["runs of consecutive frames"] = runs
        mask, criteria = sample_groups(group_keys, labels, fraction, rng, excluded)
        if is_legacy():
            return Selection(mask, criteria)
        guard = find_guard_band(frame_boxes, np.array(scenes), mask)
        keeps_classes = set().union(*compress(labels, ~mask & ~guard)) == set().union(*labels)
        if keeps_classes and guard.sum() <= _MAX_GUARD_RATIO * mask.sum():
            break
    return Selection(mask & keeps_classes, criteria)


def list_labels(boxes: Boxes) -> list[int]:
    """Return the distinct labels of the `boxes` that are not crowds, in ascending order."""
    return sorted({*boxes.labels[~boxes.crowd].tolist()})


def find_guard_band(
    frame_boxes: Sequence[Boxes], scenes: NDArray[np.int64], held_out: Mask
) -> Mask:
    """Return a mask [N] of the frames beside each run of `held_out` [N] frames.

    The frames are in time order, and those of one camera have the same value in `scenes` [N]. A
    band has at least one frame, and extends until the objects at the run's end have moved away.
    """
    guard = np.zeros(len(frame_boxes), bool)
    for scene in np.intersect1d(scenes[held_out], scenes[~held_out]):
        indices = np.flatnonzero(scenes == scene)
        stride = 1 + len(indices) // _BASELINE_SAMPLE_COUNT
        samples = [frame_boxes[int(index)] for index in indices[::stride]]
        for order in (indices, indices[::-1]):
            for end in np.flatnonzero(held_out[order[:-1]] & ~held_out[order[1:]]):
                last = frame_boxes[int(order[end])]
                # Parked vehicles are in most frames, so they don't make a frame a neighbor.
                baseline = np.median([_count_static_boxes(last, other) for other in samples])
                guard[order[end + 1]] = True
                for index in order[end + 2 :]:
                    if _count_static_boxes(last, frame_boxes[int(index)]) <= baseline:
                        break
                    guard[index] = True
    return guard & ~held_out


def _count_static_boxes(boxes: Boxes, others: Boxes) -> int:
    """Return how many of `boxes` overlap one of `others` with an IoU of at least 0.5."""
    return int((boxes.compute_iou(others) >= _MIN_STATIC_IOU).any(1).sum())
