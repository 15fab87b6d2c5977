"""Boxes in MOTChallenge's text format: detections, tracker output or ground truth.

A row is `frame, id, left, top, width, height, score`, followed by `x, y, z` (MOT15) or by
`class, visibility` (MOT16 and later). In ground truth, `score` is a flag: 0 means not evaluated.
"""

import csv
import itertools
import math
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from scratchnet.data.boxes import Boxes
from scratchnet.data.filesystem import read_text
from scratchnet.errors import InputError

MAX_MEGABYTES = 256
MAX_FRAME_NUMBER = 10_000_000
MAX_CLASS_COUNT = 1000
MAX_PREAMBLE_LINES = 20  # a title and a header may precede the first row
DEFAULT_CLASS = "object"
CLASS_NAMES_FILE = "labels.txt"  # as CVAT exports it: line N names class N
FLAGGED_CONFIDENCE = 0.25  # for a flag of 0: enough to continue a track, but not to start one
SCORE_PERCENTILE = 95  # of raw scores: the one that maps to a confidence of 1

_POSITIONAL_COLUMNS = "frame", "id", "left", "top", "width", "height", "score"
_NUMERIC_COLUMNS = *_POSITIONAL_COLUMNS, "right", "bottom", "visibility"
_COLUMN_LIST = ", ".join(_POSITIONAL_COLUMNS)
# The headings of each column, best first, reduced to their letters and digits.
_HEADINGS = {
    "frame": ("frame", "frameid", "framenumber", "framenum", "frameno", "frameindex", "frameidx"),
    "id": ("id", "trackid", "trackerid", "objectid", "targetid", "track"),
    "left": ("left", "bbleft", "bboxleft", "xmin", "x1", "x"),
    "top": ("top", "bbtop", "bboxtop", "ymin", "y1", "y"),
    "width": ("width", "bbwidth", "bboxwidth", "w"),
    "height": ("height", "bbheight", "bboxheight", "h"),
    "right": ("right", "xmax", "x2"),
    "bottom": ("bottom", "ymax", "y2"),
    "score": ("score", "conf", "confidence", "use", "flag", "notignored"),
    "class": ("classname", "label", "class", "classid", "cls", "category", "objectcategory"),
}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_COORDINATE = re.compile(r"\W*\d[\d\We]*")  # a number in any notation
_GROUPED_DIGITS = re.compile(r"-?[1-9]\d{0,2},\d{3}")

type Row = tuple[int, list[str]]  # a line number and its cells


@dataclass(frozen=True, eq=False)
class MotSequence:
    """A file's rows, sorted by frame and then by descending confidence.

    Attributes:
        frame_indices: [N], from 0. A file numbers its frames from 1, unless it has a frame 0.
        track_ids: [N], as in the file; -1 in a file of detections.
        boxes: N boxes in pixels, not clipped, whose labels index `class_names`.
        class_names: The classes that occur.
        frame_count: The index of the file's last frame, plus 1.
        ignored_count: Rows left out for a confidence of 0, or for a box with no area.
    """

    frame_indices: NDArray[np.int64]
    track_ids: NDArray[np.int64]
    boxes: Boxes
    class_names: tuple[str, ...]
    frame_count: int
    ignored_count: int

    def get_rows(self, frame_index: int) -> slice:
        """Return the slice of `boxes` and `track_ids` that belongs to `frame_index`."""
        start, stop = self.frame_indices.searchsorted([frame_index, frame_index + 1]).tolist()
        return slice(start, stop)


def read_mot(path: Path | str) -> MotSequence:
    """Read a MOTChallenge file, with or without a header, its rows in any order.

    Cells are separated by commas, semicolons, tabs or spaces. `normalize_scores` gives the
    confidences. Raises `InputError`, naming the line, for a row that is not a box.
    """
    path = Path(path)
    header, rows = _split_rows(path)
    line_numbers, columns, class_cells = _parse_rows(path, rows, _find_columns(path, header))

    def check_rows(is_valid: NDArray[np.bool_], expectation: str) -> None:
        """Raise InputError for the first row where `is_valid` [N] is false."""
        if not is_valid.all():
            line_number = line_numbers[is_valid.argmin()]
            raise InputError(f"{path}:{line_number}: expected {expectation}; correct the row")

    frames = columns["frame"]
    check_rows(
        (frames >= 0) & (frames <= MAX_FRAME_NUMBER) & (frames == frames.round()),
        f"a whole frame number from 0 to {MAX_FRAME_NUMBER:,}",
    )
    xyxy = _compute_corners(path, columns, has_header=header is not None)
    check_rows((xyxy[:, 2:] >= xyxy[:, :2]).all(1), "a width and a height of 0 or more")
    scores = columns.get("score", np.ones(len(frames)))
    confidences = normalize_scores(scores)
    if not confidences.any():
        raise InputError(f"{path}: no score is above 0; give scores from 0 to 1, or -1 for none")
    class_names, labels = _encode_classes(path, class_cells, columns.get("visibility"))
    boxes = Boxes.of(xyxy, labels, confidences)
    frame_indices = (frames - min(frames.min(), 1)).astype(np.int64)
    track_ids = columns.get("id", np.full(len(frames), -1)).astype(np.int64)
    # Ties are broken by the box, so that the result depends on neither the rows' order nor the ids.
    order = np.lexsort((labels, *xyxy.T, -confidences, frame_indices))
    order = order[((confidences > 0) & (boxes.areas > 0))[order]]
    return MotSequence(
        frame_indices[order], track_ids[order], boxes[order], class_names,
        frame_count=int(frame_indices.max()) + 1, ignored_count=len(frames) - len(order),
    )  # fmt: skip


def normalize_scores(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Map a whole file's `scores` [N] to confidences [N] from 0 to 1.

    Scores from 0 to 1 are confidences already. Among them, -1 means "no score" and becomes 1, as
    does a column of zeros. In a column of flags, 0 marks both distractors and real objects outside
    the evaluated region, and becomes `FLAGGED_CONFIDENCE`. Any other range holds a classifier's raw
    margins, whose scale is arbitrary: a score becomes sqrt(score / the 95th percentile of the
    positive scores), clipped.
    """
    if not scores.any():
        return np.ones_like(scores)
    if np.isin(scores, (0, 1)).all():
        return np.maximum(scores, FLAGGED_CONFIDENCE)
    if ((scores == -1) | ((scores >= 0) & (scores <= 1))).all():
        return np.abs(scores)
    scale = np.percentile(scores[scores > 0], SCORE_PERCENTILE) if scores.max() > 0 else 1
    return np.sqrt((scores / scale).clip(0, 1))


def _split_rows(path: Path) -> tuple[Row | None, Iterator[Row]]:
    """Return the header, if any, and the rows. The separator is one that yields a numeric row."""
    lines = [line.lstrip("# ") for line in read_text(path, MAX_MEGABYTES).splitlines()]
    for separator in ";\t, ":
        rows, header = _read_cells(path, lines, separator), None
        for row in itertools.islice(rows, MAX_PREAMBLE_LINES):
            number_count = sum(bool(_NUMBER.fullmatch(cell)) for cell in row[1])
            if number_count >= 4:
                rows = itertools.chain([row], rows)
                return header, (each for each in rows if not header or each[1] != header[1])
            if sum(map(bool, row[1])) >= 5:
                header = row
    raise InputError(f"{path}:1: found no boxes; give each a row with the columns {_COLUMN_LIST}")


def _read_cells(path: Path, lines: list[str], separator: str) -> Iterator[Row]:
    """Yield the line number and the stripped cells of each row that is not blank."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_number = 1
    try:
        for raw_cells in reader:
            if reader.line_num > line_number:
                raise csv.Error("a cell continues on the next line")
            if any(cells := [cell.strip() for cell in raw_cells]):
                yield line_number, cells
            line_number += 1
    except csv.Error as error:
        raise InputError(f"{path}:{line_number}: {error}; look for an open quote") from error


def _find_columns(path: Path, header: Row | None) -> dict[str, int] | None:
    """Return each column's index by its heading, or None if the columns are positional.

    Raise InputError if `header` has known headings, but not those of a frame number and a box.
    """
    if header is None:
        return None
    headings = ["".join(filter(str.isalnum, cell.casefold())) for cell in header[1]]
    indices = {
        column: headings.index(matches[0])
        for column, aliases in _HEADINGS.items()
        if (matches := [alias for alias in aliases if alias in headings])
    }
    if not indices.keys() - {"id", "left", "top"}:  # in another language, but for id, x and y
        return None
    for extent in ("width", "height"), ("right", "bottom"):
        if indices.keys() >= {"frame", "left", "top", *extent}:
            return indices
    raise InputError(
        f"{path}:{header[0]}: the header does not name a frame and a box; "
        f"name the columns {_COLUMN_LIST}, or delete the header if they are in that order"
    )


def _parse_rows(
    path: Path, rows: Iterator[Row], indices: dict[str, int] | None
) -> tuple["array[int]", dict[str, NDArray[np.float64]], list[str]]:
    """Return the line numbers, each numeric column by name, and the class column's cells."""
    first_row = next(rows)
    if indices is None:
        cell_count = max(index for index, cell in enumerate(first_row[1], 1) if cell)
        names = (*_POSITIONAL_COLUMNS, "class", "visibility")[: max(cell_count, 6)]
        indices = {name: index for index, name in enumerate(names)}
    numeric = {name: indices[name] for name in _NUMERIC_COLUMNS if name in indices}
    line_numbers, values, class_cells = array("q"), array("d"), []
    unique_cells: dict[str, str] = {}  # equal cells share one string
    has_decimal_comma, comma_cell = False, None
    for line_number, cells in itertools.chain([first_row], rows):
        cells += [""] * (max(indices.values()) + 1 - len(cells))
        for name, index in numeric.items():
            if not abs(value := _parse_number(cells[index])) < 1e15:
                if name not in ("id", "visibility"):  # these two don't affect the boxes
                    raise InputError(
                        f"{path}:{line_number}: expected a number for `{name}` in column "
                        f"{index + 1}, got {cells[index][:40]!r}; correct or delete the row"
                    )
                value = -1
            values.append(value)
            if "," in cells[index] and not has_decimal_comma:
                has_decimal_comma = not _GROUPED_DIGITS.fullmatch(cells[index])
                comma_cell = comma_cell or (line_number, cells[index])
        line_numbers.append(line_number)
        cell = cells[indices["class"]] if "class" in indices else ""
        class_cells.append(unique_cells.setdefault(cell, cell))
    if comma_cell and not has_decimal_comma:
        raise InputError(
            f"{path}:{comma_cell[0]}: the comma in {comma_cell[1]!r} may separate thousands or "
            "decimals; save the numbers with a decimal point and no thousands separator"
        )
    table = np.frombuffer(values).reshape(-1, len(numeric))
    return line_numbers, dict(zip(numeric, table.T, strict=True)), class_cells


def _parse_number(cell: str) -> float:
    """Return `cell` as a float, with a decimal point or comma, or NaN if it is no number."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def _compute_corners(
    path: Path, columns: dict[str, NDArray[np.float64]], has_header: bool
) -> NDArray[np.float64]:
    """Return [N, 4]: left, top, right and bottom, in pixels."""
    origins = np.stack([columns["left"], columns["top"]], 1)
    if "right" in columns and "bottom" in columns:
        corners = np.stack([columns["right"], columns["bottom"]], 1)
    else:
        sizes = np.stack([columns["width"], columns["height"]], 1)
        # A far corner is always past the near one, and moves with it. A size does neither.
        follows_origin = 2 * (sizes - origins).std(0).sum() < sizes.std(0).sum()
        if not has_header and follows_origin and (sizes > origins).all():
            raise InputError(
                f"{path}: columns 5 and 6 look like right and bottom, not width and height; "
                "say which with a header, such as frame,id,left,top,right,bottom,score"
            )
        corners = origins + sizes
    if corners.max() <= 2:
        raise InputError(f"{path}: the boxes are fractions of the frame; give them in pixels")
    return np.hstack([origins, corners])


def _encode_classes(
    path: Path, cells: list[str], ninth_column: NDArray[np.float64] | None
) -> tuple[tuple[str, ...], NDArray[np.int64]]:
    """Return the class names, and each row's index into them."""
    numbers = {cell: _parse_number(cell) for cell in set(cells)}
    # Columns 8 and 9 of MOT15 are a position on the ground, and not a class and a visibility.
    has_coordinates = any(
        number < -1 or (not number.is_integer() and _COORDINATE.fullmatch(cell))
        for cell, number in numbers.items()
    )
    if has_coordinates or (ninth_column is not None and np.abs(ninth_column).max() > 2):
        return (DEFAULT_CLASS,), np.zeros(len(cells), np.int64)
    if len(numbers) > MAX_CLASS_COUNT:
        raise InputError(
            f"{path}: expected at most {MAX_CLASS_COUNT:,} classes, got {len(numbers):,}; "
            "delete the columns after the score if they hold no class"
        )
    names_path = path.with_name(CLASS_NAMES_FILE)
    has_names = names_path.is_file() and names_path != path and 0 not in numbers.values()
    listed_names = dict(enumerate(read_text(names_path).splitlines() if has_names else [], 1))

    def get_name(cell: str) -> str:
        """Return the class name of a cell: its text, or the name listed for its number."""
        if not cell or (number := numbers[cell]) == -1:
            return DEFAULT_CLASS
        if not number.is_integer():
            return cell
        return listed_names.get(int(number), "").strip() or str(int(number))

    names: dict[str, str] = {}
    spellings: dict[str, str] = {}  # "Car" and "car" are one class, under the more frequent name
    for cell, _ in sorted(Counter(cells).items(), key=lambda item: (-item[1], item[0])):
        name = get_name(cell)
        names[cell] = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
    class_names = tuple(sorted(set(names.values())))
    labels = {cell: class_names.index(name) for cell, name in names.items()}
    return class_names, np.array([labels[cell] for cell in cells])
