"""The train, validation and test splits of a detection data set, without leakage.

A copy of a frame must be recognized, but not the next frame from its camera. So a frame is recorded
by two fingerprints and a sketch. The fingerprint of its pixels matches when it is renamed or
relabeled. That of its exact boxes and its brightness pattern matches even when its colors are
edited. The sketch matches when it is resized, compressed or mirrored, and its boxes rounded. Model
files store all three, so none must ever change.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from scratchnet.data import grouping, is_legacy
from scratchnet.data.classes import abridge_names
from scratchnet.data.fingerprints import (
    Sketches,
    SplitRecord,
    compute_fingerprint,
    compute_sketches,
    embed_boxes,
    mirror_features,
)
from scratchnet.data.frames.dataset import FEATURE_SIDE, Frame, FrameSet
from scratchnet.data.frames.discovery import is_structural_directory
from scratchnet.data.sampling import (
    NO_PREVIOUS_SPLIT,
    USED_FOR_VALIDATION,
    Fingerprints,
    Mask,
    PreviousSplit,
    Splitter,
    check_split_options,
    describe_exclusions,
    find_guard_band,
    list_labels,
    sample_groups,
    sample_runs,
)
from scratchnet.errors import InputError

_REPEAT = "repeat a training frame"
_CROWD_FLAGS = {"Pascal VOC": "`difficult` 1", "VisDrone": "a score of 0"}
_MAX_SIZE_RATIO = 3.5  # the factor by which whole scenes may miss the target validation size
_BRIGHTNESS_BITS = 2**32 - 1  # of a box fingerprint: which of 4 × 8 cells are bright
_MAX_BRIGHTNESS_DISTANCE = 3  # the cells in which a copy may differ


@dataclass(frozen=True, eq=False)
class FrameSplit:
    """The training and validation frames. The `notes` begin with the data set's own.

    `digest` identifies the pixels, boxes, classes and split, whatever the paths. A model stores
    `seen` and `held`, for `held_out_frames`.
    """

    train: tuple[Frame, ...]
    validation: tuple[Frame, ...]
    notes: tuple[str, ...]
    digest: str
    seen: Fingerprints
    held: SplitRecord


@dataclass(frozen=True, eq=False)
class HeldOutFrames:
    """Frames to score. `split` is `test`, `validation` or `unseen`."""

    frames: tuple[Frame, ...]
    split: str
    notes: tuple[str, ...]


def split_frames(
    frames: FrameSet,
    *,
    validation: float = 0.1,
    seed: int = 0,
    group_by: str = "auto",
    previous: PreviousSplit = NO_PREVIOUS_SPLIT,
) -> FrameSplit:
    """Split all but the test frames into train and validation. Raise the data set's faults.

    Args:
        frames: The data set. Its own validation split is used, unless all its boxes leak.
        validation: Otherwise, the fraction of the frames to hold out. At 0, there is none.
        seed: Seeds the choice of held-out groups.
        group_by: What stays on one side of the split, as in `compute_group_keys`.
        previous: The `seen` and `held` of the model to fine-tune, whose split is respected.
    """
    check_split_options(validation, group_by)
    if frames.faults:
        raise InputError(*frames.faults)
    pool = [frame for frame in frames.frames if frame.split != "test"]
    if not _collect_labels(candidates := frames.get_split("train") if validation else pool):
        cause = "no training frame has a box; label some, or add a train split"
        if any(len(frame.boxes) for frame in candidates):
            flag = _CROWD_FLAGS.get(frames.label_format, "`iscrowd` 1")
            cause = (
                f"every training box has {flag}, and such boxes are not learned; "
                "clear the flag on the boxes of single objects"
            )
        raise InputError(f"{frames.root}: {cause}", *frames.notes)  # They may give the cause.
    result = _FrameSplitter(frames, pool, group_by, previous).split_samples(validation, seed)
    train, held_out = (*compress(pool, result.train),), (*compress(pool, result.validation),)
    notes, trained = [*frames.notes, *result.notes], _collect_labels(train)
    for labels, problem in (
        ({*range(len(frames.classes))} - trained, "no training boxes, and so not learned"),
        (trained - _collect_labels(held_out) if held_out else set(), "no validation boxes"),
    ):
        if names := [frames.classes[label].name for label in sorted(labels)]:
            notes.append(f"Classes with {problem}: {abridge_names(names)}")
    digest = _compute_digest(frames, train, held_out)
    return FrameSplit(train, held_out, tuple(notes), digest, result.seen, result.held)


def held_out_frames(frames: FrameSet, seen: Fingerprints, held: SplitRecord) -> HeldOutFrames:
    """Return the test split, else the validation split, else all, less a model's training frames.

    `seen` and `held` are the model's. A split with nothing left to score is skipped.
    """
    if frames.faults:
        raise InputError(*frames.faults)
    notes = [*frames.notes]
    for split in ("test", "validation", "train"):
        pool = frames.get_split(split)
        trained, validated = _match_previous_split(frames, pool, seen, held)
        exclusions = {_REPEAT: trained, USED_FOR_VALIDATION: validated & (split == "test")}
        subject = "Frames" if split == "train" else f"{split.title()} frames"
        notes += describe_exclusions(subject, exclusions)
        if (is_kept := ~(trained | exclusions[USED_FOR_VALIDATION])).any():
            inferred_split = "validation" if validated[is_kept].all() else "unseen"
            name = inferred_split if split == "train" else split
            return HeldOutFrames(tuple(compress(pool, is_kept)), name, tuple(notes))
    raise InputError(
        f"{frames.root}: all {len(frames.frames):,} frames were trained or validated on, or are "
        "copies; add a test directory of frames that the model has not seen"
    )


class _FrameSplitter(Splitter):
    """The policies of detection, for the `frames` of `data`, which are in time order."""

    sample_noun, leak_reason = "frames", _REPEAT

    def __init__(
        self, data: FrameSet, frames: list[Frame], group_by: str, previous: PreviousSplit
    ) -> None:
        super().__init__(_get_pixel_fingerprints(data, frames), group_by, previous)
        self.data, self.frames, self.boxes = data, frames, [frame.boxes for frame in frames]
        self.is_predefined = np.array([frame.split == "validation" for frame in frames])

    @cached_property
    def scenes(self) -> NDArray[np.int64]:
        """[N]: each frame's near-duplicate cluster, which a fixed camera's frames share."""
        summaries = (self.data.summaries[frame.path] for frame in self.frames)
        return grouping.cluster_thumbnails(np.stack([summary.thumbnail for summary in summaries]))

    def select_validation(self, fraction: float, seed: int) -> tuple[Mask, list[str]]:
        """Use the predefined validation frames, else the previous model's, else sample some."""
        if not fraction:
            return np.zeros_like(self.is_predefined), []
        notes = []
        if (mask := self.is_predefined).any():
            if self._has_boxes(mask & ~self.find_leaks(mask, *self.record_training(~mask))):
                return mask, [f"Validation: the data's own {mask.sum():,} frames"]
            notes.append(f"The data's validation frames have no boxes, or {_REPEAT}")
        previous = self.previous_fingerprints, self.previous_record
        trained, validated = _match_previous_split(self.data, self.frames, *previous)
        count = validated.sum()
        is_enough = count >= fraction * len(self.frames) / 2
        if is_enough and self._has_boxes(validated) and self._has_boxes(~validated):
            return validated, [*notes, f"Validation: the previous model's {count:,} frames"]
        if trained.all():
            return ~trained, [*notes, "No validation, as the previous model trained on every frame"]
        mask, sampling_notes = self._sample_validation(trained, fraction, seed, self.group_by)
        return mask, notes + sampling_notes

    def record_samples(self, mask: Mask) -> tuple[Fingerprints, Fingerprints]:
        """Return `record_frames` of the frames in `mask` [N]."""
        return record_frames(self.data, [*compress(self.frames, mask)])

    def find_leaks(self, held_out: Mask, seen: Fingerprints, sketches: Fingerprints) -> Mask:
        """Return a mask [N] of the `held_out` frames that copy a training or a sampled frame."""
        frames, leaked = [*compress(self.frames, held_out)], np.zeros_like(held_out)
        is_predefined = self.is_predefined[held_out]
        leaked[held_out] = match_frames(self.data, frames, seen, sketches)
        if is_predefined.any() and not is_predefined.all() and not is_legacy():
            # A new split takes a copy along with its original, and only the original is scored.
            originals = self.record_training(held_out & ~self.is_predefined)
            leaked[held_out] |= is_predefined & match_frames(self.data, frames, *originals)
        return leaked

    def find_guard(self, held_out: Mask) -> Mask:
        """Return the guard bands [N] of a sampled split, if the grouping covers near-duplicates."""
        is_sampled = held_out.any() and (held_out != self.is_predefined).any()
        groups_scenes = grouping.NEAR_DUPLICATES in grouping.get_criteria(self.group_by)
        if is_sampled and groups_scenes and not is_legacy():
            return find_guard_band(self.boxes, self.scenes, held_out)
        return np.zeros_like(held_out)

    def _has_boxes(self, mask: Mask) -> bool:
        """Return whether any frame in `mask` [N] has a box that is not a crowd."""
        return any(map(list_labels, compress(self.boxes, mask)))

    def _sample_validation(
        self, excluded: Mask, fraction: float, seed: int, group_by: str
    ) -> tuple[Mask, list[str]]:
        """Return a mask [N] of about `fraction` of the frames, none `excluded`, and notes on it."""
        rng, target = np.random.default_rng(seed), max(fraction * len(self.frames), 1)

        def compute_size_ratio(mask: Mask) -> float:
            """Return the factor, at least 1, by which the count in `mask` misses the target."""
            return max(mask.sum() / target, target / mask.sum()) if mask.any() else np.inf

        keys, notes = self._compute_group_keys(group_by), []
        selection = sample_groups(keys, [*map(list_labels, self.boxes)], fraction, rng, excluded)
        # A fixed camera's frames are one cluster, so the clusters of one or two can't be divided.
        size_ratio = compute_size_ratio(selection.mask)
        if grouping.NEAR_DUPLICATES in selection.criteria and size_ratio > _MAX_SIZE_RATIO:
            runs = sample_runs(keys, self.boxes, fraction, rng, excluded)
            if compute_size_ratio(runs.mask) < size_ratio or not selection.mask.any():
                selection = runs
                notes = ["The frames are a fixed camera's, so validation scores that view alone"]
        mask, criteria = selection
        if mask.any():
            summary = f"Validation: {mask.sum():,} of {len(mask):,} frames"
            return mask, [f"{summary}, sampled {selection.describe_grouping()}", *notes]
        # The subdirectories may be one for each class, and not cameras.
        if grouping.CAMERAS in criteria and group_by == "auto":
            mask, notes = self._sample_validation(excluded, fraction, seed, "similar")
            return mask, [*notes, *["No whole subdirectory could be spared"] * bool(mask.any())]
        remedy = f", or don't keep {' and '.join(criteria)} together" if criteria else ""
        return mask, [f"No validation, as no frame with boxes can be spared; add frames{remedy}"]

    def _compute_group_keys(self, group_by: str) -> grouping.GroupKeys:
        """Return the keys of `group_by`. Copies and mirror images are together in any grouping."""
        paths = [frame.path for frame in self.frames]
        key_functions: grouping.KeyFunctions = {
            grouping.CAMERAS: lambda: _get_cameras(paths),
            grouping.NEAR_DUPLICATES: lambda: self.scenes.tolist(),
        }
        index = _BoxIndex(self.data, _fingerprint_unique_boxes(self.data, self.frames))
        return {
            "identical images": self.fingerprints.tolist(),
            "copies of one source frame": [frame.source_name for frame in self.frames],
            "mirror images": [min(index.find_matches(f), default=None) for f in self.frames],
            **grouping.compute_group_keys(group_by, paths, key_functions),
        }


def record_frames(data: FrameSet, frames: Sequence[Frame]) -> tuple[Fingerprints, Fingerprints]:
    """Return the sorted fingerprints [F] and the sketches [M, 4] of `frames` of `data`."""
    box_fingerprints = np.array([*_fingerprint_unique_boxes(data, frames)], np.uint64)
    fingerprints = np.union1d(_get_pixel_fingerprints(data, frames), box_fingerprints)
    return fingerprints, _sketch_frames(data, frames, mirrored=False).build_record()


def match_frames(
    data: FrameSet, frames: Sequence[Frame], fingerprints: Fingerprints, sketches: Fingerprints
) -> Mask:
    """Return a mask [N] of the `frames` of `data` that match a result of `record_frames`.

    A source's name is never recorded, as every video has a `frame_0001`. It only links a frame to
    another in `data` that matches by its content.
    """
    if not (known := set(fingerprints.tolist())):
        return np.zeros(len(frames), bool)
    index, sources = _BoxIndex(data, known), {frame.source_name for frame in frames} - {None}
    candidates = [*dict.fromkeys([*frames, *(f for f in data.frames if f.source_name in sources)])]

    def has_known_fingerprint(frame: Frame) -> bool:
        """Return whether the pixels or the boxes of `frame` match one of `fingerprints`."""
        summary = data.summaries[frame.path]
        has_known_pixels = summary.fingerprint in known or summary.legacy_fingerprint in known
        return has_known_pixels or any(index.find_matches(frame))

    is_match = np.array([*map(has_known_fingerprint, candidates)], bool)
    if len(sketches) and not is_legacy():
        for mirrored in (False, True):
            is_match |= _sketch_frames(data, candidates, mirrored).match_record(sketches)
    matches = {frame.source_name or frame for frame in compress(candidates, is_match)}
    return np.array([(frame.source_name or frame) in matches for frame in frames], bool)


def _match_previous_split(
    data: FrameSet, frames: Sequence[Frame], seen: Fingerprints, held: SplitRecord
) -> tuple[Mask, Mask]:
    """Return disjoint masks [N] of the `frames` that a model was trained and validated on.

    `seen` has the model's training fingerprints, and `held` is its split record.
    """
    trained = match_frames(data, frames, seen, held.train_sketches)
    return trained, match_frames(data, frames, held.validation, held.validation_sketches) & ~trained


class _BoxIndex:
    """Box `fingerprints`, looked up by their exact boxes and their approximate brightness."""

    def __init__(self, data: FrameSet, fingerprints: Iterable[int]) -> None:
        self.data, self.by_boxes = data, defaultdict(list)
        for fingerprint in fingerprints:
            self.by_boxes[fingerprint & ~_BRIGHTNESS_BITS].append(fingerprint)

    def find_matches(self, frame: Frame) -> Iterator[int]:
        """Yield the fingerprints that match `frame` or its mirror image."""
        for mirrored in (False, True):
            query = _fingerprint_boxes(self.data, frame, mirrored)
            for fingerprint in self.by_boxes.get(query & ~_BRIGHTNESS_BITS, []):
                if (query ^ fingerprint).bit_count() <= _MAX_BRIGHTNESS_DISTANCE:
                    yield fingerprint


def _fingerprint_unique_boxes(data: FrameSet, frames: Sequence[Frame]) -> Iterator[int]:
    """Yield the box fingerprints of `frames`, except for boxes that several share (parked cars)."""
    encodings = [_encode_boxes(frame, mirrored=False) for frame in frames]
    sources = defaultdict(set)
    for frame, encoding in zip(frames, encodings, strict=True):
        sources[encoding].add(frame.source_name or data.summaries[frame.path].fingerprint)
    for frame, encoding in zip(frames, encodings, strict=True):
        if encoding and len(sources[encoding]) == 1:
            yield _fingerprint_boxes(data, frame, mirrored=False)


def _fingerprint_boxes(data: FrameSet, frame: Frame, mirrored: bool) -> int:
    """Return 32 bits that hash the boxes of `frame`, above 32 of its brightness pattern."""
    cells = data.summaries[frame.path].thumbnail.reshape(4, 4, 8, 2).sum((1, 3))
    brightness = int.from_bytes(np.packbits((cells[:, ::-1] if mirrored else cells) > 0).tobytes())
    # A single box may coincide by chance, so then the name must agree too.
    name = frame.name.encode(errors="surrogateescape") if len(frame.boxes) < 2 else b""
    box_hash = compute_fingerprint(_encode_boxes(frame, mirrored) + name)
    return box_hash & ~_BRIGHTNESS_BITS | brightness


def _encode_boxes(frame: Frame, mirrored: bool) -> bytes:
    """Return the sorted boxes of `frame` as bytes, quantized to thousandths of its sides."""
    # The irrational offset keeps round numbers away from the quantization steps.
    steps = np.floor(_normalize_corners(frame, mirrored) * 1000 + 1 / np.pi).astype("<i2")
    return b"".join(sorted(row.tobytes() for row in steps))


def _normalize_corners(frame: Frame, mirrored: bool) -> NDArray[np.float64]:
    """Return the xyxy boxes [K, 4] of `frame`, or of its mirror image, in fractions of a side."""
    boxes = frame.boxes.transform(1 / np.array(frame.size))
    return (boxes.transform((-1, 1), (1, 0)) if mirrored else boxes).xyxy


def _sketch_frames(data: FrameSet, frames: Sequence[Frame], mirrored: bool) -> Sketches:
    """Return the sketches of `frames` and their boxes, or of their mirror images."""
    summaries = [data.summaries[frame.path] for frame in frames]
    features = [summary.features for summary in summaries]
    if mirrored:
        features = [mirror_features(row, FEATURE_SIDE) for row in features]
    annotations = [embed_boxes(_normalize_corners(frame, mirrored)) for frame in frames]
    return compute_sketches(features, annotations, [s.is_degraded for s in summaries], FEATURE_SIDE)


def _get_pixel_fingerprints(data: FrameSet, frames: Sequence[Frame]) -> Fingerprints:
    """Return the fingerprint [N] of the pixels of each of `frames`."""
    return np.array([data.summaries[frame.path].fingerprint for frame in frames], np.uint64)


def _get_cameras(paths: Sequence[str]) -> list[tuple[str, ...] | None]:
    """Return each path's non-structural directories, or None without any or if all are the same."""
    directories = (path.split("/")[:-1] for path in paths)
    cameras = [tuple(n for n in names if not is_structural_directory(n)) for names in directories]
    has_several = len(set(cameras)) > 1
    return [camera if camera and has_several else None for camera in cameras]


def _collect_labels(frames: Iterable[Frame]) -> set[int]:
    """Return the labels of the boxes in `frames` that are not crowds."""
    return {label for frame in frames for label in list_labels(frame.boxes)}


def _compute_digest(data: FrameSet, train: Sequence[Frame], validation: Sequence[Frame]) -> str:
    """Return a hash of the classes, pixels, boxes and split. Stored runs resume only on it."""
    digest = hashlib.sha256(repr(([c.key for c in data.classes], len(train))).encode())
    for frame in (*train, *validation):
        boxes, fingerprint = frame.boxes, data.summaries[frame.path].fingerprint
        digest.update(repr((fingerprint, frame.size, len(boxes))).encode())
        digest.update(np.column_stack([boxes.xyxy, boxes.labels, boxes.crowd]).astype("<f8"))
        digest.update(frame.ignore_regions.astype("<f8").tobytes())
    return digest.hexdigest()
