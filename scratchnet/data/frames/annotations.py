"""What the label parsers share: annotations, diagnostics, shape bounds, and image lookup.

Annotations are as their files state them, before `dataset` validates them against the images.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from scratchnet.data.classes import ImageClass, Split, abridge_names, sort_classes
from scratchnet.data.filesystem import IMAGE_SUFFIXES, fold_name
from scratchnet.errors import InputError

MAX_CLASSES = 2_000
MAX_NORMALIZED = 1.5  # A larger coordinate is in pixels, and not a fraction that overhangs.
MAX_DOCUMENT_MEGABYTES = 600  # of a label file for many images. COCO's own largest has 450.

# The text of the note on each repair or omission. The keys are those of `detect check --json`.
EVENTS = {
    "unlabelled": "Images excluded because they have no labels",
    "unlisted": "Images excluded because they are in no split",
    "relisted": "Images listed in two splits, and kept in the first of train, validation and test",
    "orphaned": "Label files skipped because they have no image",
    "clipped": "Boxes clipped to the image's edge",
    "merged": "Duplicate boxes merged",
    "polygons": "Polygons replaced by their bounding boxes",
    "turned": "Images whose boxes were rotated by their EXIF orientation",
    "implicit_backgrounds": "Listed images read as backgrounds because they have no label file",
    "zero_area": "Boxes dropped because they have no area in the image",
    "rotated": "Rotated boxes replaced by their bounding boxes",
    "normalized": "Boxes converted from fractions to pixels",
    "extra_columns": "Lines whose confidence or track id was ignored",
    "skipped_shapes": "Points, lines and tags skipped",
    "interpolated": "Boxes interpolated between keyframes",
    "missing_frames": "Boxes skipped because their video frame has no image",
}

_COMMENT = re.compile(r"#(?!DIV/0!|N/A|NAME\?|NUM!|REF!|VALUE!)")  # Those are Excel's errors.
_MAX_TAIL_LENGTH = 6  # in path components

Corners = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(slots=True)
class _FaultCollector:
    """The context of `collect_faults`. It is entered for each line, and a generator is too slow."""

    faults: list[str]
    location: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, InputError):
            return False
        prefix = f"{self.location}: " if self.location else ""
        self.faults += [prefix + fault for fault in error.faults]
        return True


@dataclass
class Diagnostics:
    """The faults, notes and repairs of a data set, collected so that all are reported at once.

    `events` has, for each key of `EVENTS`, the file of each occurrence.
    """

    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    events: defaultdict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def collect_faults(self, location: str = "") -> _FaultCollector:
        """Return a context that suppresses an InputError and adds its faults, after `location`."""
        return _FaultCollector(self.faults, location)

    def format_notes(self) -> Iterator[str]:
        """Yield the notes, and one with the count of each event that occurred."""
        yield from self.notes
        for event, text in EVENTS.items():
            if files := self.events[event]:
                names = abridge_names([file.name for file in dict.fromkeys(files)], 2)
                yield f"{text}: {len(files):,} ({names})"


class Annotation(NamedTuple):
    """A box, and the `location` in a file that states it.

    A `class_key` of None marks an ignore region. `area` is the object's own, where it is stated.
    """

    location: str
    class_key: str | None
    xyxy: Corners
    is_crowd: bool = False
    area: float = math.nan


@dataclass
class ImageAnnotations:
    """The annotations of one image: in fractions of its sides if `is_normalized`, else pixels.

    With `is_unrotated`, they are on the stored pixels, before any EXIF rotation.
    """

    image: Path
    split: Split | None
    file: Path
    annotations: list[Annotation] = field(default_factory=list)
    stated_size: tuple[float, float] = (0, 0)
    is_normalized: bool = False
    is_unrotated: bool = False


class ParsedLabels(NamedTuple):
    """The result of every format's parser: the annotations of each image, and the classes."""

    images: list[ImageAnnotations]
    classes: list[ImageClass]


def create_entries(
    images: Iterable[tuple[Path, Split | None]], files: Mapping[Path, Path]
) -> list[ImageAnnotations]:
    """Return an empty entry for each of `images` that has a label file in `files`."""
    return [ImageAnnotations(path, split, files[path]) for path, split in images if path in files]


def merge_entries(
    entries: Iterable[ImageAnnotations], diagnostics: Diagnostics
) -> list[ImageAnnotations]:
    """Merge the entries that one file gives for one image. Two files for an image are a fault."""
    reported_files = set()
    merged: dict[tuple[Path, Split | None], ImageAnnotations] = {}
    for entry in entries:
        first = merged.setdefault((entry.image, entry.split), entry)
        if first.file == entry.file and first is not entry:
            first.annotations += entry.annotations
        elif first.file != entry.file and entry.file not in reported_files:
            reported_files.add(entry.file)
            diagnostics.faults.append(
                f"{entry.file}: it labels {entry.image.name}, and so does {first.file}; "
                "remove one, or give one as DATA"
            )
    return [*merged.values()]


def collect_classes(images: Iterable[ImageAnnotations]) -> list[ImageClass]:
    """Return the classes that are annotated in `images`, in the natural order of their keys."""
    keys = {annotation.class_key for entry in images for annotation in entry.annotations}
    return [*sort_classes(ImageClass(key, key) for key in keys if key is not None)]


def enumerate_lines(text: str) -> list[tuple[int, str]]:
    """Return the lines that are neither blank nor comments, each with its 1-based number."""
    lines = enumerate((line.strip(" \t\xa0\u3000\ufeff") for line in text.split("\n")), 1)
    return [(n, line) for n, line in lines if line.strip(" \t,;") and not _COMMENT.match(line)]


def parse_number(value: object) -> float:
    """Parse a finite number that has a decimal point or a decimal comma, or raise InputError."""
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"`{value!s:.40}` is not a finite number; correct it")
    return number


def parse_size(width: object, height: object) -> tuple[float, float]:
    """Parse the image size that a label file states. A missing side is 0."""
    return parse_number(width or 0), parse_number(height or 0)


def compute_bounding_box(coordinates: Sequence[float]) -> Corners:
    """Return the axis-aligned bounding box of the points in `coordinates`: x1, y1, x2, y2, ...

    Raises:
        InputError: If there are fewer than two points, or an odd number of coordinates.
    """
    if len(coordinates) < 4 or len(coordinates) % 2:
        raise InputError("the shape needs two or more points of x and y; correct or remove it")
    xs, ys = coordinates[::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def convert_center_box(x: float, y: float, width: float, height: float) -> Corners:
    """Return the corners of the box that is centered on (`x`, `y`)."""
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def compute_rotated_bounds(xyxy: Corners, radians: float) -> Corners:
    """Return the bounding box of `xyxy` after a rotation about its center, in either direction."""
    left, top, right, bottom = xyxy
    width, height = right - left, bottom - top
    if width <= 0 or height <= 0:  # Rotation must not hide a degenerate box from validation.
        return xyxy
    cos, sin = _compute_abs_cos_sin(radians)
    size = width * cos + height * sin, width * sin + height * cos
    return convert_center_box((left + right) / 2, (top + bottom) / 2, *size)


def compute_ellipse_bounds(
    x: float, y: float, radius_x: float, radius_y: float, radians: float
) -> Corners:
    """Return the bounding box of an ellipse, rotated by `radians` about its center (`x`, `y`)."""
    cos, sin = _compute_abs_cos_sin(radians)
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return convert_center_box(x, y, 2 * half_width, 2 * half_height)


def merge_parts(parts: Iterable[tuple[Annotation, Hashable]]) -> list[Annotation]:
    """Merge the annotations that have the same class and group id, as parts of one object.

    An annotation whose group id is None is not merged.
    """
    objects: dict[Hashable, Annotation] = {}
    for index, (part, group_id) in enumerate(parts):
        key = index if group_id is None else (part.class_key, group_id)
        if first := objects.get(key):
            part = first._replace(xyxy=compute_bounding_box([*first.xyxy, *part.xyxy]))
        objects[key] = part
    return [*objects.values()]


def _compute_abs_cos_sin(radians: float) -> tuple[float, float]:
    """Return |cos| and |sin| of `radians`, rounded so that they are exact at right angles."""
    return round(abs(math.cos(radians)), 15), round(abs(math.sin(radians)), 15)


class ImageIndex:
    """Finds the `images` that a label file names by the tails of their paths, in any letter case.

    A label file seldom says where its paths start. With `match_stems`, a name that has no match
    finds an image with another extension.
    """

    def __init__(
        self, root: Path, images: Iterable[tuple[Path, Split | None]], *, match_stems: bool = False
    ) -> None:
        self.root, self.splits = root, dict(images)
        self._match_stems, self._present_splits = match_stems, set(self.splits.values())
        self._directory_names = {fold_name(image.parent.name) for image in self.splits}
        self._images_by_tail = defaultdict(list)
        self._get_by_ancestor = cache(self._group_by_ancestor)  # Every video has a frame_0001.
        for image in self.splits:
            for path in [image, image.with_name(f"{image.stem}.")] if match_stems else [image]:
                parts = [*map(fold_name, path.parts)]
                for length in range(1, min(len(parts), _MAX_TAIL_LENGTH) + 1):
                    self._images_by_tail["/".join(parts[-length:])].append(image)

    def find_all(self, names: Sequence[str], file: Path, split: Split | None) -> list[list[Path]]:
        """Return the candidates for each of the `names` in `file`. Raise if none has any."""
        candidates = [self._find_candidates(name, file, split) for name in names]
        if candidates and not any(candidates):
            raise InputError(
                f"{file}: neither `{names[0]}` nor any other image that it lists is under "
                f"{self.root}; put them there, or remove the file"
            )
        return candidates

    def create_entry(
        self, name: str, candidates: list[Path], file: Path, split: Split | None
    ) -> ImageAnnotations:
        """Return an empty entry of the label `file` for the image `name`, by default in its split.

        Raises:
            InputError: Unless there is exactly one of the `candidates` from `find_all`.
        """
        if not candidates:
            raise InputError(f"no image at `{name}`; correct or remove it")
        image, *others = candidates
        if others:
            raise InputError(f"`{name}` may be {image} or {others[0]}; give its directory too")
        return ImageAnnotations(image, split or self.splits[image], file)

    def _find_candidates(self, name: str, file: Path, split: Split | None) -> list[Path]:
        """Return the images that `name` may mean, in the label `file` of `split`."""
        name = fold_name(name).replace("\\", "/")
        images = self._match_tail(name, file, split)
        if images or not self._match_stems:
            return images
        stem = name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name
        return self._match_tail(f"{stem}.", file, split)

    def _match_tail(self, name: str, file: Path, split: Split | None) -> list[Path]:
        """Return the images that share the longest tail with `name` and are nearest to `file`."""
        parts = name.split("/")
        tails = ["/".join(parts[start:]) for start in range(len(parts))]
        if len(parts) > 1 and parts[-2] in self._directory_names:
            tails.pop()  # The bare name would match an unrelated image.
        if not (tail := next((tail for tail in tails if tail in self._images_by_tail), None)):
            return []
        split = split if len(parts) == 1 and split in self._present_splits else None
        if len(images := self._images_by_tail[tail]) == 1:
            return self._filter_split(images, split)
        by_ancestor = self._get_by_ancestor(tail, split)
        nearest = next((by_ancestor[path] for path in file.parents if path in by_ancestor), [])
        return [image for image in nearest if image.parent == file.parent] or nearest

    def _group_by_ancestor(self, tail: str, split: Split | None) -> dict[Path, list[Path]]:
        """Return the images that end in `tail`, under each of their ancestor directories."""
        by_ancestor = defaultdict(list)
        for image in self._filter_split(self._images_by_tail[tail], split):
            for directory in image.parents:
                by_ancestor[directory].append(image)
        return by_ancestor

    def _filter_split(self, images: list[Path], split: Split | None) -> list[Path]:
        """Return the `images` that are in `split` or in none. All are kept if `split` is None."""
        return [image for image in images if not split or self.splits[image] in (split, None)]
