"""The text label formats that are in pixels, with a row for each object.

KITTI has a file for each image, with 15 columns: the type, truncation, occlusion, observation
angle, the box's left, top, right and bottom, and seven of the 3D box. Results add a score.

VisDrone-DET has a file for each image, with 8 columns: left, top, width, height, score, category,
truncation and occlusion.

GTSDB has one `gt.txt` for many scenes, with rows of `file;left;top;right;bottom;class`.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from scratchnet.data.classes import ImageClass, Split, normalize_class_key
from scratchnet.data.filesystem import read_text
from scratchnet.data.frames.annotations import (
    Annotation,
    Diagnostics,
    ImageAnnotations,
    ImageIndex,
    ParsedLabels,
    collect_classes,
    enumerate_lines,
    merge_entries,
    parse_number,
)
from scratchnet.data.frames.discovery import FrameLayout, is_gtsdb_file
from scratchnet.errors import InputError

# A name, perhaps after a byte-order mark, and then the numbers.
KITTI_SIGNATURE = re.compile(
    r"(^|\r)[\xef\xbb\xbf\xff\xfe \t]*+[a-z\x80-\xff]\S*([ \t]+-?[0-9][0-9.,e+-]*){14,15}\s*$",
    re.IGNORECASE | re.MULTILINE,
)
_NUMBER, _INTEGER, _DELIMITER = r'"?-?[0-9][0-9.E+]*"?', r'"?-?[0-9]+(\.0+)?"?', r"[,;\t] ?"
VISDRONE_SIGNATURE = re.compile(
    rf"(^|[\r\xbf\xfe])({_NUMBER}{_DELIMITER}){{5}}{_INTEGER}({_DELIMITER}{_INTEGER}){{2}}[,;\s]*$",
    re.MULTILINE,
)

# By category. The benchmark scores neither 0, ignored regions, nor 11, other objects.
_VISDRONE_KEYS = (
    *(None, "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle"),
    *("awning-tricycle", "bus", "motor", None),
)
VISDRONE_CLASSES = tuple(ImageClass(key, key) for key in _VISDRONE_KEYS if key)
_VISDRONE_FIELD = re.compile(r'[^\s,;"]+')
# One scene in six has no sign, so a longer run after the last row is a test set without labels.
_MAX_TRAILING_BACKGROUNDS = 20
_GTSDB_STEM = re.compile(r"(?<![a-z])gt(?![a-z])", re.IGNORECASE)


def _parse_kitti_row(location: str, line: str) -> Annotation:
    """Parse the `line` at `location`. A `DontCare` object is an ignore region."""
    if len(fields := line.split()) not in (15, 16):
        raise InputError(f"the line has {len(fields)} values, not KITTI's 15; correct or remove it")
    _, _, _, left, top, right, bottom, *_ = map(parse_number, fields[1:])
    key = None if fields[0].casefold() == "dontcare" else normalize_class_key(fields[0])
    return Annotation(location, key, (left, top, right, bottom))


def _parse_visdrone_row(location: str, line: str) -> Annotation:
    """Parse the `line` at `location`. An object with a score of 0 is a crowd."""
    if (count := len(fields := _VISDRONE_FIELD.findall(line))) != 8:
        raise InputError(f"the line has {count} values, not VisDrone's 8; correct or remove it")
    left, top, width, height, score, category, _, _ = map(parse_number, fields)
    if not (category.is_integer() and 0 <= category < len(_VISDRONE_KEYS)):
        raise InputError(f"VisDrone has no category {category:g}; write one from 0 to 11")
    xyxy = left, top, left + width, top + height
    return Annotation(location, _VISDRONE_KEYS[int(category)], xyxy, is_crowd=score == 0)


def _read_row_file(
    parse_row: Callable[[str, str], Annotation], entry: ImageAnnotations, diagnostics: Diagnostics
) -> None:
    """Fill `entry` with `parse_row(location, line)` of each line of its file."""
    for number, line in enumerate_lines(read_text(entry.file)):
        with diagnostics.collect_faults(location := f"{entry.file}:{number}"):
            entry.annotations.append(parse_row(location, line))


read_kitti_file = partial(_read_row_file, _parse_kitti_row)
read_visdrone_file = partial(_read_row_file, _parse_visdrone_row)


class GtsdbDocument(NamedTuple):
    """A `gt.txt` `file`, whose `rows` are the annotations by the name of their image."""

    file: Path
    split: Split | None
    rows: dict[str, list[Annotation]]


def load_gtsdb_documents(
    files: Mapping[Path, Split | None], diagnostics: Diagnostics, *, is_explicit: bool
) -> list[GtsdbDocument]:
    """Load the GTSDB files among `files`. Unless `is_explicit`, they are named like `gt.txt`."""
    documents = []
    for file, split in files.items():
        with diagnostics.collect_faults():
            if is_explicit or (_GTSDB_STEM.search(file.stem) and is_gtsdb_file(file)):
                documents.append(GtsdbDocument(file, split, _read_gtsdb_rows(file, diagnostics)))
    return documents


def read_gtsdb(
    layout: FrameLayout, documents: list[GtsdbDocument], diagnostics: Diagnostics
) -> ParsedLabels:
    """Read the scenes that `documents` list, and those between them as backgrounds."""
    index, entries = ImageIndex(layout.root, layout.images, match_stems=True), []
    for file, split, rows in documents:
        with diagnostics.collect_faults():
            matches = index.find_all([*rows], file, split)
            for (name, annotations), candidates in zip(rows.items(), matches, strict=True):
                with diagnostics.collect_faults(annotations[0].location):
                    entries.append(entry := index.create_entry(name, candidates, file, split))
                    entry.annotations = annotations
    entries = merge_entries(entries, diagnostics)
    return ParsedLabels(entries + _find_backgrounds(index, entries), collect_classes(entries))


def _read_gtsdb_rows(file: Path, diagnostics: Diagnostics) -> dict[str, list[Annotation]]:
    """Return the annotations in a `gt.txt`, by the name of their image."""
    rows = defaultdict(list)
    for index, (number, line) in enumerate(enumerate_lines(read_text(file))):
        with diagnostics.collect_faults(location := f"{file}:{number}"):
            delimiter = max(";\t,", key=line.count)
            try:
                (fields,) = csv.reader([line.rstrip(delimiter)], delimiter=delimiter)
            except csv.Error:
                fields = []
            if len(fields) != 6 or not (key := normalize_class_key(fields[5])):
                raise InputError("expected `file;left;top;right;bottom;class`; correct the line")
            if index == 0 and all(field.strip()[:1].isalpha() for field in fields[1:5]):
                continue  # a header
            left, top, right, bottom = map(parse_number, fields[1:5])
            xyxy = left, top, right + 1, bottom + 1  # The last column and row are inclusive.
            rows[fields[0].strip()].append(Annotation(location, key, xyxy))
    return rows


def _find_backgrounds(index: ImageIndex, entries: list[ImageAnnotations]) -> list[ImageAnnotations]:
    """Return the images without a row, in the directories of the images that have one."""
    labeled = {entry.image: entry for entry in entries}
    directories = defaultdict(list)
    for image in index.splits:
        directories[image.parent].append(image)
    backgrounds = []
    for directory in dict.fromkeys(image.parent for image in labeled):
        images = directories[directory]
        indices = [i for i, image in enumerate(images) if image in labeled]
        if len(images) - 1 - indices[-1] > _MAX_TRAILING_BACKGROUNDS:
            images = images[: indices[-1] + 1]
        neighbor = labeled[images[indices[0]]]
        for image in images:  # It takes the split of the scene before it.
            neighbor = labeled.get(image, neighbor)
            if image not in labeled:
                backgrounds.append(ImageAnnotations(image, neighbor.split, neighbor.file))
    return backgrounds
