"""CSV and TSV label tables: finding the header, and its path, label, split and camera columns."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from scratchnet.data import is_legacy
from scratchnet.data.classes import Split, parse_split_name
from scratchnet.data.filesystem import IMAGE_SUFFIXES, has_image_suffix, read_text
from scratchnet.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv")
IMAGE_NAME = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)

_MAX_MEGABYTES = 256
_FORMULA_ESCAPE = re.compile(r"(?<![^;])'(?= *[-=+@])")  # as `predict` escapes a cell
_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 20  # A title may precede the header.
_SPLIT_HINT = "add a `split` column of train, val and test, or rename this one if it is not a split"

# The headings of each column, in order of preference, reduced to their letters.
_STANDARD_HEADINGS = {
    "path": (
        *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile"),
        *("imagename", "image", "img", "路径", "文件名", "图片"),
    ),
    "label": (
        *("label", "classid", "class", "classname", "labelid", "labels", "category"),
        *("target", "标签", "类别"),
    ),
    "split": ("split", "subset", "set"),
    "camera": ("camera", "group"),
    "unsure": ("unsure",),  # Only `predict` writes this one.
}
_SIGN_HEADINGS = ("sign", "signtype", "signclass", "signname")
_WEATHER_HEADINGS = ("weather", "weathertype", "weathercondition", "天气", "天气类型")
_CAMERA_STEMS = (
    *("camera", "cam", "webcam", "cctv", "kamera", "caméra", "cámara", "câmera", "摄像头"),
    *("摄像机", "相机", "group", "site", "station", "location", "intersection", "junction"),
    *("点位", "路口", "video", "clip", "sequence"),
)
_CAMERA_SUFFIXES = (
    *("id", "", "name", "no", "nr", "num", "number", "code", "index", "idx", "serial"),
    *("location", "编号", "名称"),
)
_ALTERNATIVE_HEADINGS = {
    "path": (
        *("imageid", "imgid", "imgname", "imagefilename", "fname", "filenames", "images"),
        *("photo", "picture", "文件", "文件路径", "图片路径", "图片名", "图片名称", "图像"),
    ),
    "label": (
        *("labelname", "classlabel", "categoryid", "categoryname", *_SIGN_HEADINGS),
        *(*_WEATHER_HEADINGS, "condition", "分类", "类别名称", "类型"),
    ),
    "camera": tuple(stem + suffix for stem in _CAMERA_STEMS for suffix in _CAMERA_SUFFIXES),
}
_SPLIT_HEADINGS = ("split", "partition", "fold", "划分", "traintest", "trainval")  # at either end
# These may name something else, such as the phase of a signal or the source of an image.
_POSSIBLE_SPLIT_HEADINGS = ("phase", "usage", "stage", "dataset", "purpose", "数据集", "用途")
# These name held-out rows, but not whether they are for validation or for the test.
_HELD_OUT_NAMES = ("dev", "eval", "evaluation", "holdout", "heldout")
_FLAG_AFFIXES = re.compile("^(is|in(?!valid)|for|used?for|used?in)|(image|flag)$")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "x", "1", "1.0", "是"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0", "否", "nan", "na", "null"), False),
}


@dataclass(frozen=True, slots=True)
class TableRow:
    """The cells of the row that starts on `line`. They are empty where there is no such column."""

    line: int
    fault: str  # what is wrong with the row, or empty
    path: str = ""
    label: str = ""
    split: str = ""
    camera: str = ""
    unsure: str = ""


class _SplitCell(NamedTuple):
    """A row's split, which is empty if no column gives one, or else the reason for refusing it."""

    split: str = ""
    fault: str = ""


def read_table(path: Path) -> list[TableRow]:
    """Return the rows below the header, trying each delimiter until a header is found.

    Raises:
        InputError: If the file is unreadable, or has no path and label columns.
    """
    text = read_text(path, _MAX_MEGABYTES)
    for delimiter in _DELIMITERS:
        lines = _tokenize_rows(path, text, delimiter)
        preamble = [*islice(lines, _MAX_HEADER_ROW + 1)]
        candidates = pairwise([*(cells for _, cells in preamble), []])
        for index, (header, first_row) in enumerate(islice(candidates, _MAX_HEADER_ROW)):
            if {"path", "label"} <= (columns := _find_columns(header, first_row)).keys():
                if conflict := _find_label_conflict(header, columns):
                    raise InputError(f"{path}:{preamble[index][0]}: {conflict}")
                body = [line for line in (*preamble[index + 1 :], *lines) if line[1] != header]
                return _parse_rows(header, body, columns)
    for delimiter in _DELIMITERS:  # A table of just those two columns needs no header.
        lines = _tokenize_rows(path, text, delimiter)
        for number, cells in islice(lines, _MAX_HEADER_ROW):
            if has_image_suffix(cells[0]) and cells[1:] and not any(cells[2:]):
                return _parse_rows(["", ""], [(number, cells), *lines], {"path": 0, "label": 1})
            if sum(map(bool, cells)) > 1:  # This is not a title, but another table's header.
                break
    raise InputError(
        f"{path}:1: no header with a path and a label; name those columns `path` and `label`"
    )


def find_table_fault(path: Path) -> str | None:
    """Return why a table that was found among the data must not be used as labels, or None."""
    try:
        rows = read_table(path)
    except InputError as error:
        return str(error)
    if any(row.unsure for row in rows):
        return f"{path}: it has a model's predictions; to use them as labels, give it as the data"
    return None


def _tokenize_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the stripped cells of each non-blank row of `text`."""
    reader, start = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for raw_cells in reader:
            if any(cells := [cell.strip() for cell in raw_cells]):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}:{start}: {error}; look for an open quote") from error


def _parse_rows(
    header: list[str], lines: Sequence[tuple[int, list[str]]], columns: dict[str, int]
) -> list[TableRow]:
    """Convert tokenized `lines` to rows. `columns` has the index of each column by its role."""
    splits = _infer_splits(header, [cells for _, cells in lines], columns)
    pairs = zip(lines, splits, strict=True)
    return [_parse_row(*line, columns, len(header), split) for line, split in pairs]


def _parse_row(
    line: int, cells: list[str], columns: dict[str, int], column_count: int, inferred: _SplitCell
) -> TableRow:
    """Convert the `cells` on `line` to a row. It has the `inferred` split by default."""
    fault = inferred.fault
    if any(cells[column_count:]):
        fault = f"the row has more than {column_count} cells; quote a cell that holds the delimiter"
    elif any("\n" in cell and IMAGE_NAME.search(cell) for cell in cells):
        fault = "a cell runs on into the next rows; close its quote"
    row = {key: _FORMULA_ESCAPE.sub("", cells[i]) for key, i in columns.items() if i < len(cells)}
    if parse_split_name(row.get("camera", "")) == inferred.split:
        del row["camera"]  # Such as a `group` of train and test.
    return TableRow(line, fault, **{"split": inferred.split, **row})


def _find_columns(header: Sequence[str], first_row: Sequence[str]) -> dict[str, int]:
    """Return the index of each column that `header` has, by the column's role.

    Without a standard heading, the path column is the only one with an image's name in `first_row`.
    """
    headings = [_normalize_heading(cell) for cell in header]
    columns: dict[str, int] = {}

    def add_columns(known: dict[str, tuple[str, ...]]) -> None:
        """Give each role without a column the first of its `known` headings that is present."""
        for role, candidates in known.items():
            if matches := [heading for heading in candidates if heading in headings]:
                columns.setdefault(role, headings.index(matches[0]))

    add_columns(_STANDARD_HEADINGS)
    if not is_legacy():
        indices = [index for index, cell in enumerate(first_row) if has_image_suffix(cell)]
        if len(indices) == 1 and not any(map(has_image_suffix, header)):
            columns.setdefault("path", indices[0])
        add_columns(_ALTERNATIVE_HEADINGS)
    return columns


def _find_label_conflict(header: Sequence[str], columns: dict[str, int]) -> str | None:
    """Return the fault of a `header` that offers both a sign and the weather as its label."""
    label = header[columns["label"]]
    weather_headings = (cell for cell in header if _normalize_heading(cell) in _WEATHER_HEADINGS)
    if _normalize_heading(label) in _SIGN_HEADINGS and (weather := next(weather_headings, None)):
        return f"`{label}` and `{weather}` may each be the label; rename one of them `label`"
    return None


def _infer_splits(
    header: Sequence[str], rows: Sequence[Sequence[str]], columns: dict[str, int]
) -> list[_SplitCell]:
    """Return each row's split, from the columns of `header` besides the path and the label.

    The fault of a whole column is reported once, on the first row.
    """
    if "split" in columns or is_legacy():
        return [_SplitCell()] * len(rows)
    split_columns: dict[str, list[str]] = {}  # by heading
    faults, unclear_headings = [], []
    excluded_from_training = [False] * len(rows)
    for index in sorted({*range(len(header))} - {columns["path"], columns["label"]}):
        heading = header[index]
        cells = [row[index] if index < len(row) else "" for row in rows]
        values = {cell.casefold() for cell in cells} - {""}
        if (split := _get_flagged_split(heading)) and values <= _BOOLEANS.keys():
            flags = [_BOOLEANS.get(cell.casefold(), False) for cell in cells]
            split_columns[heading] = [split if flag else "" for flag in flags]
            if split == "train" and values:
                excluded_from_training = [not flag for flag in flags]
            elif split == "validation" and 2 * sum(flags) > len(flags):
                faults.append(f"`{heading}` is true in most rows, so it may not mean validation")
        elif split and values & _BOOLEANS.keys():
            value = min(values - _BOOLEANS.keys())
            faults.append(f"`{heading}` has `{value:.40}`, which is neither true nor false")
        elif _is_split_column(heading, values):
            split_columns[heading] = cells
        elif _is_ambiguous_split_column(heading, values):
            unclear_headings.append(heading)
    if not split_columns:  # A `fold` is harmless beside a column that does give the splits.
        faults += [f"`{heading}` does not name the held-out rows" for heading in unclear_headings]
    results = [
        _merge_split_cells({name: cells[index] for name, cells in split_columns.items()}, excluded)
        for index, excluded in enumerate(excluded_from_training)
    ]
    if faults:
        results[0] = _SplitCell(fault=f"{faults[0]}; {_SPLIT_HINT}")
    return results


def _merge_split_cells(cells: dict[str, str], is_excluded_from_training: bool) -> _SplitCell:
    """Return the split that one row's `cells`, by heading, give, or a fault if they disagree."""
    splits = {heading: parse_split_name(cell) or cell for heading, cell in cells.items() if cell}
    if len({*splits.values()}) > 1:
        described = " and ".join(f"`{heading}` says {split}" for heading, split in splits.items())
        return _SplitCell(fault=f"{described}; rename the correct one `split`")
    return _SplitCell(next(iter(splits.values()), "test" if is_excluded_from_training else ""))


def _get_flagged_split(heading: str) -> Split | None:
    """Return the split of a heading such as `is_valid` or `test`."""
    name = _FLAG_AFFIXES.sub("", _normalize_heading(heading))
    return "test" if name in _HELD_OUT_NAMES else parse_split_name(name)


def _is_split_column(heading: str, values: set[str]) -> bool:
    """Return whether a column with the case-folded `values` gives each row's split by name."""
    splits = {parse_split_name(value) for value in values}
    if _is_split_heading(heading) or _normalize_heading(heading) in _POSSIBLE_SPLIT_HEADINGS:
        return bool(splits - {None})
    if "train" in splits and any(_normalize_heading(value) in _HELD_OUT_NAMES for value in values):
        return True
    # Alone, `train` may be a vehicle and `valid` a status.
    return len(splits - {None}) > 1 or (None not in splits and bool(values - {"train", "valid"}))


def _is_ambiguous_split_column(heading: str, values: set[str]) -> bool:
    """Return whether a column seems to give splits without naming them, as a `fold` of 0 to 4."""
    is_numbered = all(value.isdigit() for value in values)
    is_possible = is_numbered and _normalize_heading(heading) in _POSSIBLE_SPLIT_HEADINGS
    return len(values) > 1 and (_is_split_heading(heading) or is_possible)


def _is_split_heading(heading: str) -> bool:
    """Return whether `heading` starts or ends with a word such as `split` or `fold`."""
    letters = _normalize_heading(heading)
    has_split_word = letters.startswith(_SPLIT_HEADINGS) or letters.endswith(_SPLIT_HEADINGS)
    return has_split_word and "folder" not in letters


def _normalize_heading(heading: str) -> str:
    """Return the letters of `heading`, case-folded."""
    return "".join(filter(str.isalpha, heading.casefold()))
