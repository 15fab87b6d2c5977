"""Reading a detection data set into a `FrameSet`, with its boxes validated against the images.

Boxes that are slightly off are repaired and counted: clipped, deduplicated, scaled from fractions,
or rotated by the EXIF orientation.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scratchnet.data import is_legacy
from scratchnet.data.boxes import Boxes
from scratchnet.data.classes import ImageClass, Split, index_classes
from scratchnet.data.dataset import ProgressCallback
from scratchnet.data.filesystem import get_natural_sort_key, make_relative
from scratchnet.data.fingerprints import (
    compute_features,
    compute_fingerprint,
    compute_legacy_fingerprint,
    is_degraded,
)
from scratchnet.data.frames.annotations import (
    EVENTS,
    MAX_CLASSES,
    MAX_NORMALIZED,
    Annotation,
    Diagnostics,
    ImageAnnotations,
)
from scratchnet.data.frames.discovery import find_frame_layout
from scratchnet.data.frames.formats import read_labels
from scratchnet.data.grouping import make_thumbnails
from scratchnet.data.images import DecodedImage, decode_image, read_in_parallel, resize_to_square
from scratchnet.errors import InputError

FEATURE_SIDE = 64  # Model files store fingerprints of images at this size, so it must never change.

_MAX_OVERHANG = 0.1  # the fraction of an image's side by which a box may pass its edge
_PIXEL_TOLERANCE = 0.05  # for rounded coordinates
_NORMALIZED_TOLERANCE = 0.01
_IGNORE_LABEL = -1
_ROBOFLOW_NAME = re.compile(r"([^/]+)\.rf\.[^/]+$")
_PRECEDENCE = ("train", "validation", "test", None)
_LABELING_HINT = (
    "put a YOLO, KITTI or VisDrone .txt, a Pascal VOC .xml or a labelme .json of the same name "
    "beside each image or in a `labels` directory beside `images`, or add a COCO .json, a CVAT "
    ".xml or a GTSDB gt.txt"
)


@dataclass(frozen=True, eq=False)
class Frame:
    """A labeled image of a detection data set.

    Attributes:
        path: The POSIX path from the data set's root.
        size: The upright width and height, in pixels.
        boxes: The ground truth, in upright pixels.
        split: The split that the data set itself gives it.
        ignore_regions: [K, 4] xyxy rectangles that contain unlabeled objects of any class.
    """

    path: str
    size: tuple[int, int]
    boxes: Boxes
    split: Split
    ignore_regions: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 4)))

    def get_targets(self, class_count: int) -> Boxes:
        """Return `boxes`, and each ignore region as a crowd of each of `class_count` classes."""
        if not len(self.ignore_regions):
            return self.boxes
        labels = np.arange(class_count).repeat(len(self.ignore_regions))
        crowds = Boxes.of(np.tile(self.ignore_regions, (class_count, 1)), labels, crowd=True)
        return Boxes.concatenate([self.boxes, crowds])

    @property
    def source_name(self) -> str | None:
        """The name that Roboflow's augmented copies of one frame share."""
        return match[1] if (match := _ROBOFLOW_NAME.search(self.path)) else None

    @property
    def name(self) -> str:
        """The `source_name`, or else the file's stem."""
        return self.source_name or PurePosixPath(self.path).stem


class ImageSummary(NamedTuple):
    """What is kept of an image's pixels, for grouping and for finding copies.

    The fields are the results of `compute_fingerprint`, `make_thumbnails`, `compute_features`,
    `is_degraded` and `compute_legacy_fingerprint`, at `FEATURE_SIDE`.
    """

    fingerprint: int
    thumbnail: NDArray[np.float32]
    features: NDArray[np.float32]
    is_degraded: bool
    legacy_fingerprint: int | None


@dataclass(frozen=True, eq=False)
class FrameSet:
    """A detection data set. One without splits has all its frames in `train`.

    Attributes:
        root: The directory that the frames' paths start from.
        classes: What the boxes' labels index.
        frames: The readable images, in natural order.
        notes: Messages on what was repaired or skipped.
        faults: Error messages. With any, the data set can be inspected but not split.
        label_format: The name of the format that was read, such as `COCO`.
        summaries: The summary of each frame's pixels, by path.
        event_counts: How often each of `annotations.EVENTS` occurred.
    """

    root: Path
    classes: tuple[ImageClass, ...]
    frames: tuple[Frame, ...] = field(repr=False)
    notes: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    label_format: str = ""
    summaries: Mapping[str, ImageSummary] = field(default_factory=dict, repr=False)
    event_counts: Mapping[str, int] = field(default_factory=dict)

    def get_split(self, name: Split) -> list[Frame]:
        """Return the frames that the data set itself puts in the split `name`."""
        return [frame for frame in self.frames if frame.split == name]


class _ImageGeometry(NamedTuple):
    """`size` is the upright width and height, and `orientation` is EXIF's, 1 to 8."""

    size: tuple[int, int]
    orientation: int

    @property
    def stored_size(self) -> tuple[int, int]:
        """The width and height in the file, before the EXIF rotation."""
        return self.size[::-1] if self.orientation > 4 else self.size


def read_frames(data: Path, progress: ProgressCallback | None = None) -> FrameSet:
    """Read a detection data set, validate its boxes, and decode every image once.

    Args:
        data: A directory, a data.yaml, a Darknet .data or list file, or one file of labels.
        progress: Called after each image is decoded.

    Raises:
        InputError: Only if there is nothing to read. Other faults are in the result's `faults`.
    """
    diagnostics = Diagnostics()
    layout = find_frame_layout(data, diagnostics)
    label_format, (entries, classes) = read_labels(layout, diagnostics)
    if not (entries := _resolve_splits(entries, diagnostics)):
        faults = diagnostics.faults or [f"{data}: no labeled images; {_LABELING_HINT}"]
        raise InputError(*faults, *diagnostics.format_notes())  # What was skipped may be the cause.
    if len(classes) > MAX_CLASSES:
        raise InputError(f"{data}: it has {len(classes):,} classes; keep at most {MAX_CLASSES:,}")
    _detect_normalized_files(entries, diagnostics)

    root, readable, summaries = layout.root, [], {}
    results = read_in_parallel(_decode_downscaled, [entry.image for entry in entries])
    for count, (entry, decoded) in enumerate(zip(entries, results, strict=True), 1):
        if isinstance(decoded, InputError):
            diagnostics.faults += decoded.faults
        else:
            readable.append((entry, _ImageGeometry(decoded.size, decoded.orientation)))
            summaries[make_relative(entry.image, root)] = _summarize_image(decoded, entry.image)
        if progress:
            progress(count, len(entries))
    class_indices, frames = index_classes(classes), []
    _detect_unrotated_boxes(readable, diagnostics)
    for path, (entry, geometry) in zip(summaries, readable, strict=True):
        boxes, regions = _clean_boxes(entry, geometry, class_indices, diagnostics)
        frames.append(Frame(path, geometry.size, boxes, entry.split or "train", regions))
    messages = tuple(diagnostics.format_notes()), tuple(dict.fromkeys(diagnostics.faults))
    counts = {event: len(diagnostics.events[event]) for event in EVENTS}
    return FrameSet(root, (*classes,), (*frames,), *messages, label_format, summaries, counts)


def _resolve_splits(
    entries: list[ImageAnnotations], diagnostics: Diagnostics
) -> list[ImageAnnotations]:
    """Return one entry for each image, in natural order, from the first split that lists it.

    If there is a training split, the images in no split are excluded.
    """
    has_train_split = any(entry.split == "train" for entry in entries)
    kept: dict[Path, ImageAnnotations] = {}
    for entry in sorted(entries, key=lambda entry: _PRECEDENCE.index(entry.split)):
        if has_train_split and not entry.split:
            diagnostics.events["unlisted"] += [entry.image] * (entry.image not in kept)
        elif kept.setdefault(entry.image, entry).split != entry.split:
            diagnostics.events["relisted"].append(entry.image)
    return sorted(kept.values(), key=lambda entry: get_natural_sort_key(entry.image.as_posix()))


def _decode_downscaled(path: Path) -> DecodedImage:
    """Decode the image at `path`, and resize it to a square of `FEATURE_SIDE`."""
    decoded = decode_image(path, FEATURE_SIDE)
    return decoded._replace(image=Image.fromarray(resize_to_square(decoded.image, FEATURE_SIDE)))


def _summarize_image(decoded: DecodedImage, path: Path) -> ImageSummary:
    """Return the summary of the image at `path`, from the result of `_decode_downscaled`."""
    pixels = np.asarray(decoded.image)[None]
    return ImageSummary(
        compute_fingerprint(pixels.tobytes()),
        make_thumbnails(pixels)[0],
        compute_features(pixels)[0],
        is_degraded(decoded),
        compute_legacy_fingerprint(path, decoded, FEATURE_SIDE),
    )


def _detect_unrotated_boxes(
    images: Sequence[tuple[ImageAnnotations, _ImageGeometry]], diagnostics: Diagnostics
) -> None:
    """Set `is_unrotated` on each of `images` whose boxes are on the stored pixels.

    The stated size shows it for an image whose sides EXIF swaps. The other rotated or mirrored
    images follow those, as one tool annotated them all.
    """
    conventions, undecided = set(), []
    for entry, geometry in images:
        if geometry.size != geometry.stored_size and all(entry.stated_size):
            entry.is_unrotated = entry.stated_size == geometry.stored_size
            conventions.add(entry.is_unrotated)
        elif geometry.orientation > 1 and not is_legacy():
            undecided.append(entry)
    for entry in undecided:
        entry.is_unrotated = conventions == {True}
        if len(conventions) > 1 and entry.annotations:
            diagnostics.faults.append(
                f"{entry.file}: the boxes of {entry.image.name} may be from before or after its "
                "EXIF rotation, as the data has both; save it as it was annotated, without EXIF"
            )


def _rotate_upright(boxes: Boxes, geometry: _ImageGeometry) -> Boxes:
    """Map `boxes` from the stored image to the upright one: 5 to 8 transpose, and then mirror."""
    orientation = geometry.orientation
    mirrored = np.array([orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)])
    if orientation > 4:
        boxes = replace(boxes, xyxy=boxes.xyxy[:, [1, 0, 3, 2]])
    return boxes.transform(1 - 2 * mirrored, mirrored * geometry.size)


def _detect_normalized_files(entries: Iterable[ImageAnnotations], diagnostics: Diagnostics) -> None:
    """Set `is_normalized` on the entries of each file that gives fractions in place of pixels."""
    entries_by_file = defaultdict(list)
    for entry in entries:
        if not (entry.is_normalized or is_legacy()):
            entries_by_file[entry.file].append(entry)
    for file, group in entries_by_file.items():
        annotations = [a for entry in group for a in entry.annotations if _has_area(a)]
        fractional = [a for a in annotations if max(a.xyxy) <= MAX_NORMALIZED]
        if all(value == int(value) for a in fractional for value in a.xyxy):
            continue
        if len(fractional) < len(annotations):
            diagnostics.faults.append(
                f"{fractional[0].location}: the box is in fractions of the image's sides, and "
                "others in the file are in pixels; write them all in pixels"
            )
        elif _are_centered(np.array([a.xyxy for a in annotations])):
            diagnostics.faults.append(
                f"{file}: its boxes are in fractions, and fit their images only if x and y are "
                "the center; write the left, top, width and height in pixels"
            )
        else:
            diagnostics.events["normalized"] += [file] * len(annotations)
            for entry in group:
                entry.is_normalized = True


def _clean_boxes(
    entry: ImageAnnotations,
    geometry: _ImageGeometry,
    class_indices: Mapping[str, int],
    diagnostics: Diagnostics,
) -> tuple[Boxes, NDArray[np.float64]]:
    """Return the valid boxes and the ignore regions [K, 4], both in upright pixels."""
    annotations, (width, height) = entry.annotations, geometry.size
    boxes = Boxes.of(
        np.clip([a.xyxy for a in annotations], -1e9, 1e9),
        [_IGNORE_LABEL if a.class_key is None else class_indices[a.class_key] for a in annotations],
        crowd=[a.is_crowd for a in annotations],
    )
    is_inverted, areas = (boxes.sizes < 0).any(1), np.array([a.area for a in annotations])
    canvas_size = geometry.stored_size if entry.is_unrotated else geometry.size
    if annotations and all(entry.stated_size) and entry.stated_size != canvas_size:
        stated = "×".join(f"{side:g}" for side in entry.stated_size)
        diagnostics.faults.append(
            f"{entry.file}: the boxes are for a {stated} image, but {entry.image.name} is "
            f"{width}×{height}; restore the image, or correct the size and the boxes"
        )
        return boxes[:0], boxes.xyxy[:0]
    if entry.is_normalized:
        boxes = boxes.transform(canvas_size)
        areas = np.where(areas <= MAX_NORMALIZED, areas * width * height, areas)
    if annotations and entry.is_unrotated:
        boxes = _rotate_upright(boxes, geometry)
        diagnostics.events["turned"].append(entry.image)

    clipped = replace(boxes.clip(0, 0, width, height), stated_areas=areas)
    overhangs = np.abs(boxes.xyxy - clipped.xyxy)
    is_ignored = boxes.labels == _IGNORE_LABEL
    is_inside = (overhangs <= np.tile(geometry.size, 2) * _MAX_OVERHANG + _PIXEL_TOLERANCE).all(1)
    is_valid = ~is_inverted & (is_inside | is_ignored)
    for index in np.flatnonzero(~is_valid):
        cause = (
            "the box's width or height is negative"
            if is_inverted[index]
            else f"the box lies {overhangs[index].max():,.0f} px outside the {width}×{height} image"
        )
        diagnostics.faults.append(f"{annotations[index].location}: {cause}; correct or remove it")
    is_kept = is_valid & (clipped.areas > 0)
    regions, indices = clipped.xyxy[is_kept & is_ignored], np.flatnonzero(is_kept & ~is_ignored)
    rows = np.column_stack([clipped.xyxy.round(1), clipped.labels])[indices]
    first_indices: dict[tuple[float, ...], int] = {}
    for row, box_index in zip(rows.tolist(), indices.tolist(), strict=True):
        first_indices.setdefault(tuple(row), box_index)
    unique_indices = np.array([*first_indices.values()], np.intp)
    is_clipped = (overhangs[unique_indices] > _PIXEL_TOLERANCE).any(1)
    diagnostics.events["zero_area"] += [entry.image] * int((is_valid & ~is_kept).sum())
    diagnostics.events["clipped"] += [entry.image] * int(is_clipped.sum())
    diagnostics.events["merged"] += [entry.image] * (len(indices) - len(unique_indices))
    return clipped[unique_indices], regions


def _has_area(annotation: Annotation) -> bool:
    """Return whether the box has a positive, finite width and height."""
    left, top, right, bottom = annotation.xyxy
    return 0 < right - left < np.inf and 0 < bottom - top < np.inf


def _are_centered(xyxy: NDArray[np.float64]) -> bool:
    """Return whether normalized boxes [N, 4] fit only if their top-left corners are centers."""
    shifted = xyxy - np.tile(xyxy[:, 2:] - xyxy[:, :2], 2) / 2
    overhang, shifted_overhang = (np.abs(boxes - 0.5).max() - 0.5 for boxes in (xyxy, shifted))
    return bool(shifted_overhang <= _NORMALIZED_TOLERANCE < overhang)
