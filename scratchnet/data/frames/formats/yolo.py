"""The YOLO label format, and its class names from a data.yaml, classes.txt or a .names file.

It has a text file for each image and a line for each box, in fractions of the image's sides. After
the class, a line has a box (center and size) or a polygon's points, and then perhaps a confidence,
a track id, or both. So `x y width height confidence track` has a triangle's length, and the other
lines of the data set decide which it is.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from scratchnet.data import is_legacy
from scratchnet.data.boxes import Boxes
from scratchnet.data.classes import ImageClass, normalize_class_key
from scratchnet.data.discovery import parse_class_names
from scratchnet.data.filesystem import list_files, locate_path, read_text
from scratchnet.data.frames.annotations import (
    MAX_CLASSES,
    MAX_NORMALIZED,
    Annotation,
    Corners,
    Diagnostics,
    ImageAnnotations,
    ParsedLabels,
    compute_bounding_box,
    convert_center_box,
    create_entries,
    enumerate_lines,
    parse_number,
)
from scratchnet.data.frames.discovery import (
    FrameLayout,
    find_config_file,
    is_structural_directory,
    read_config,
)
from scratchnet.errors import InputError

_FIELD = re.compile(r'[^\s;"]+')
_BOX_LENGTH, _ORIENTED_BOX_LENGTH = 4, 8  # in values, without the class
_EDGE_TOLERANCE = 0.02  # of a side: a tracker's boxes are clipped to the image
_NAME_LISTS = ("classes.txt", "labels.txt", "names.txt")

_RowType = Literal["tracked", "polygon"]


class _Row(NamedTuple):
    """The line at `location`: its class `label`, the other `values`, and the last one's text."""

    location: str
    label: str
    values: list[float]
    last_field: str

    @property
    def has_polygon_length(self) -> bool:
        """True for an even count above 4, as a box with a confidence and a track id also has."""
        return len(self.values) > _BOX_LENGTH and len(self.values) % 2 == 0


def read_yolo(
    layout: FrameLayout, files: Mapping[Path, Path], diagnostics: Diagnostics
) -> ParsedLabels:
    """Read each image's file in `files`. A class's index is its number."""
    config_file = layout.config_file if is_legacy() else _find_root_config_file(layout)
    if config_file and "kpt_shape" in read_config(config_file):  # They look like polygons.
        raise InputError(f"{config_file}: it has keypoints; export the boxes alone")
    entries = create_entries(layout.images, files)
    rows_by_file = [_read_rows(entry.file, diagnostics) for entry in entries]
    rows = [row for file_rows in rows_by_file for row in file_rows]
    used_numbers = {_parse_class_number(label) for label in {row.label for row in rows}} - {-1}
    names: dict[int, str] = {}
    with diagnostics.collect_faults():
        names, names_file = _find_class_names(layout, files.values(), used_numbers)
        _check_names(names, names_file)
        if not names:
            diagnostics.notes.append("Classes have no names: add a data.yaml or classes.txt")
    keys = {number: normalize_class_key(name) for number, name in names.items()}
    keys = keys or {number: str(number) for number in range(MAX_CLASSES)}
    parser = _RowParser(rows, keys, diagnostics)
    for entry, file_rows in zip(entries, rows_by_file, strict=True):
        parser.parse_file(entry, file_rows)
    class_count = max(names or used_numbers, default=-1) + 1
    display_names = (names.get(number, str(number)) for number in range(class_count))
    return ParsedLabels(entries, [ImageClass(name, name.strip()) for name in display_names])


def format_yolo_labels(boxes: Boxes, size: tuple[int, int]) -> str:
    """Return the label file for `boxes`, in pixels, on an image of `size` (width, height)."""
    normalized = boxes.transform(1 / np.array(size))
    rows = np.column_stack([boxes.labels, normalized.centers, normalized.sizes])
    return "".join("{:.0f} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows)


def _read_rows(file: Path, diagnostics: Diagnostics) -> list[_Row]:
    """Return the lines of a label `file` as numbers, whatever their delimiter."""
    rows = []
    with diagnostics.collect_faults():
        for number, line in enumerate_lines(read_text(file)):
            with diagnostics.collect_faults(location := f"{file}:{number}"):
                fields = _FIELD.findall(line)
                if "," in line:
                    fields = [field.strip(",") for field in fields]
                if len(fields) < 5:  # The commas are delimiters, and not decimal commas.
                    fields = _FIELD.findall(line.replace(",", " ")) or [line]
                values = [*map(parse_number, fields[1:])]
                rows.append(_Row(location, fields[0], values, fields[-1]))
    return rows


@lru_cache(MAX_CLASSES)
def _parse_class_number(label: str) -> int:
    """Return the class number that `label` spells, or -1."""
    number = normalize_class_key(label)
    is_valid = number.isdecimal() and len(number) < 9 and int(number) < MAX_CLASSES
    return int(number) if is_valid else -1


def _check_names(names: dict[int, str], file: Path | None) -> None:
    """Raise InputError if a class name from `file` is empty or repeated."""
    first_numbers: dict[str, int] = {}
    for number in range(max(names, default=-1) + 1):
        if not (key := normalize_class_key(names.get(number, str(number)))):
            raise InputError(f"{file}: class {number} has an empty name; give it one")
        if (first := first_numbers.setdefault(key, number)) != number:
            raise InputError(f"{file}: classes {first} and {number} are both `{key}`; rename one")


class _RowParser:
    """Converts rows to annotations, given all the `rows` of the data and each class's key."""

    def __init__(self, rows: list[_Row], keys: dict[int, str], diagnostics: Diagnostics) -> None:
        self.keys, self.diagnostics = keys, diagnostics
        self.data_row_types = _collect_row_types(rows)
        # Polygons differ in length. Long rows that don't may be keypoints, so none is trimmed.
        self.has_polygons = len({len(row.values) for row in rows if len(row.values) > 6}) > 2

    def parse_file(self, entry: ImageAnnotations, rows: Sequence[_Row]) -> None:
        """Append an annotation to `entry` for each of its file's `rows`."""
        entry.is_normalized, row_types = True, _collect_row_types(rows) or self.data_row_types
        boxes_by_track = defaultdict(set)
        for row in rows:
            with self.diagnostics.collect_faults(row.location):
                length = self._count_coordinates(row, row_types)
                xyxy, key = _parse_shape(row.values[:length]), self._get_key(row.label)
                if len(row.values) == _BOX_LENGTH + 1 and (track_id := row.values[-1]) > 1:
                    boxes_by_track[key, track_id].add(xyxy)
                    if len(boxes_by_track[key, track_id]) > 1:
                        raise _create_angle_error(row)
                entry.annotations.append(Annotation(row.location, key, xyxy))
                if length > _BOX_LENGTH:
                    self.diagnostics.events["polygons"].append(entry.file)
                if length < len(row.values):
                    self.diagnostics.events["extra_columns"].append(entry.file)

    def _get_key(self, label: str) -> str:
        """Return the class key for the number `label`, or raise InputError if there is none."""
        if (number := _parse_class_number(label)) not in self.keys:
            raise InputError(
                f"there is no class `{label:.40}`; begin the line with a number from "
                f"{min(self.keys)} to {max(self.keys):,}, or add the class to the names"
            )
        return self.keys[number]

    def _count_coordinates(self, row: _Row, row_types: set[_RowType]) -> int:
        """Return how many of the row's values are its shape, before a confidence or track id."""
        count = len(row.values)
        if count == _BOX_LENGTH:
            return count
        length = count - (2 if row.has_polygon_length else 1)
        is_trimmable = length in (_BOX_LENGTH, _ORIENTED_BOX_LENGTH) or self.has_polygons
        if row.has_polygon_length:
            return length if is_trimmable and _is_tracked(row, row_types) else count
        if count > _BOX_LENGTH and is_trimmable:
            if _is_confidence(row.values[-1]) or _is_track_id(row.values[-1]):
                return length
            if length == _BOX_LENGTH:
                raise _create_angle_error(row)
        raise InputError(
            f"the line has {count + 1} values; write the class, the center's x and y, "
            "the width and the height"
        )


def _is_confidence(value: float) -> bool:
    """Return whether `value` is in the range of a confidence score."""
    return 0 <= value <= 1


def _is_track_id(value: float) -> bool:
    """Return whether `value` is an integer that a tracker may write as an id."""
    return value.is_integer() and value >= -1  # -1 is an untracked detection


def _classify_row(row: _Row) -> _RowType | None:
    """Return what a row of even length must be, or None if its values allow both types."""
    *shape, first, last = row.values
    if _is_track_id(first) and first > MAX_NORMALIZED:  # Some trackers write the id first.
        first, last = last, first
    if not (_is_confidence(first) and _is_track_id(last)):
        return "polygon"
    if last > MAX_NORMALIZED or last < 0:
        return "tracked"
    if len(shape) == _BOX_LENGTH:
        left, top, right, bottom = convert_center_box(*shape)
        is_inside = max(-left, -top, right - 1, bottom - 1) <= _EDGE_TOLERANCE
        if not (is_inside and right > left and bottom > top):
            return "polygon"
    return None


def _collect_row_types(rows: Iterable[_Row]) -> set[_RowType]:
    """Return the row types that `_classify_row` finds among the `rows` of even length."""
    return {row_type for row in rows if row.has_polygon_length and (row_type := _classify_row(row))}


def _is_tracked(row: _Row, row_types: set[_RowType]) -> bool:
    """Return whether `row` ends in a confidence and a track id, and not in a polygon's point.

    Its own values decide, or else the `row_types` of the other rows, or else its spelling.
    """
    if is_legacy():
        return False
    if row_type := _classify_row(row):
        return row_type == "tracked"
    if len(row_types) > 1:
        raise InputError(
            "the last two values may be a polygon's point, or a confidence and a track id, as "
            "other lines have both; remove the confidences and track ids"
        )
    if row_types:
        return "tracked" in row_types
    return row.last_field.isdecimal() and not row.values[-2].is_integer()


def _create_angle_error(row: _Row) -> InputError:
    """Return the error for a box `row` whose sixth value may be a rotation angle."""
    return InputError(
        f"the sixth value, {row.values[-1]:g}, is neither a confidence nor one object's track id; "
        "remove it or, if it is an angle, write the rotated box as its four corners"
    )


def _parse_shape(values: Sequence[float]) -> Corners:
    """Return the corners of a normalized center and size, or the bounds of a polygon."""
    if max(values) > MAX_NORMALIZED:
        raise InputError(
            f"{max(values):g} looks like pixels; divide by the image's width and height, "
            "to get numbers from 0 to 1"
        )
    is_box = len(values) == _BOX_LENGTH
    return convert_center_box(*values) if is_box else compute_bounding_box(values)


def _find_class_names(
    layout: FrameLayout, label_files: Iterable[Path], used_numbers: Set[int]
) -> tuple[dict[int, str], Path | None]:
    """Return the name of each class number, and the file that gives them, if there is one.

    `used_numbers` are those in the labels, which tell whether a list's blank line has a number.
    """
    directories, config_file = _list_roots(layout), _find_root_config_file(layout)
    if config_file and (names := _read_configured_names(config_file, used_numbers)):
        return names, config_file
    for directory in dict.fromkeys(file.parent for file in label_files):
        directories += [p for p in (directory, *directory.parents) if p.is_relative_to(layout.root)]
    lists = {
        file: read_names_file(file)
        for directory in dict.fromkeys(directories)
        for file in list_files(directory, ".names", ".labels", ".txt")
        if file.suffix.lower() != ".txt" or file.name.casefold() in _NAME_LISTS
    }
    if not lists:
        return {}, None
    longest = max(lists, key=lambda file: len(lists[file]))  # labelImg's lists grow with use.
    for file, names in lists.items():
        if not names.items() <= lists[longest].items():
            cause = f"it numbers the classes differently from {longest}"
            raise InputError(f"{file}: {cause}; make them agree")
    return _number_names(longest, used_numbers), longest


def _find_root_config_file(layout: FrameLayout) -> Path | None:
    """Return the data.yaml or .data file of `layout`, or of the data set that it is a split of."""
    config_files = map(find_config_file, _list_roots(layout)[1:])
    return layout.config_file or next(filter(None, config_files), None)


def _list_roots(layout: FrameLayout) -> list[Path]:
    """Return the root of `layout`, and its parents up to the root of the whole data set."""
    roots = [layout.root]
    while is_structural_directory(roots[-1].name):
        roots.append(roots[-1].parent)
    return roots


def find_enclosing_names(directory: Path) -> tuple[dict[int, str], Path | None]:
    """Return the class names by number, and their file, of the data set around `directory`."""
    directories = [directory := directory.resolve(), *directory.parents[:3]]
    for config_file in filter(None, map(find_config_file, filter(Path.is_dir, directories))):
        if names := _read_configured_names(config_file, set()):
            return names, config_file
    return {}, None


def read_names_file(file: Path) -> dict[int, str]:
    """Return the names in a classes.txt or a Darknet .names `file`. Blank lines have no number."""
    return dict(enumerate(line for _, line in enumerate_lines(read_text(file))))


def _read_configured_names(path: Path, used_numbers: Set[int]) -> dict[int, str]:
    """Return the class names by number that the config file `path` lists or points to."""
    config = read_config(path)
    value, count = config.get("names", []), config.get("nc", config.get("classes"))
    class_count = float(count) if isinstance(count, str) and count.isdecimal() else None
    if isinstance(value, str) and (file := locate_path(value, [path.parent, path.parent.parent])):
        names = _number_names(file, used_numbers, class_count)
    elif isinstance(value, str) and path.suffix.lower() == ".data":
        raise InputError(f"{path}: `names = {value}` does not exist; correct or remove it")
    else:
        names = {_parse_class_number(k): name for k, name in parse_class_names(path, value).items()}
        if -1 in names:
            raise InputError(
                f"{path}: `names` must be numbered from 0 to {MAX_CLASSES - 1:,}; "
                "write `names: {0: car, 1: bus}`"
            )
    if names and class_count not in (None, max(names) + 1):
        raise InputError(f"{path}: it counts {count} classes but names {len(names)}; correct one")
    return names


def _number_names(
    file: Path, used_numbers: Set[int], class_count: float | None = None
) -> dict[int, str]:
    """Number a list of names, with or without its blank lines, whichever fits the labels.

    labelImg and Darknet give a blank line a number, and a person who adds one means it as space.
    """
    text = read_text(file)
    lines, names = text.split("\n"), dict(enumerate_lines(text))
    blanks = [n for n in range(1, max(names, default=0)) if not lines[n - 1].strip(" \t\xa0,;")]
    without_blanks = dict(enumerate(names.values()))
    with_blanks = {i: names[n] for i, n in enumerate(sorted([*names, *blanks])) if n in names}
    if not blanks or is_legacy() or class_count == len(without_blanks):
        return without_blanks
    if class_count == max(with_blanks) + 1:
        return with_blanks
    consistent = [n for n in (without_blanks, with_blanks) if used_numbers <= n.keys()]
    if len({tuple(option[number] for number in used_numbers) for option in consistent}) == 1:
        return consistent[0]
    raise InputError(
        f"{file}:{blanks[0]}: the labels do not show whether this blank line has a class number; "
        "write a name on it if it has, and otherwise remove it"
    )
