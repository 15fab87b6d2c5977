"""Console output: results and predictions as tables or JSON, and messages on standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

if TYPE_CHECKING:
    from scratchnet.watcher import Watcher

type Record = dict[str, Any]

_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))}


def escape_text(value: object) -> str:
    """Return `value` as one printable line, with control characters and surrogates escaped."""
    return str(value).encode(errors="backslashreplace").decode().translate(_CONTROL_ESCAPES)


def print_message(text: str) -> None:
    """Print one escaped line to standard error."""
    click.echo(escape_text(text), err=True)


def _print_line(line: str) -> None:
    """Print to standard output, and name that stream in any `OSError`."""
    try:
        click.echo(line)
    except OSError as error:
        error.filename = "Standard output"
        with suppress(OSError):
            sys.stdout.close()  # otherwise Python flushes it again at exit, and reports that too
        raise


def print_table(rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> None:
    """Print columns padded with spaces. Cells are never truncated, so a pipe gets the same text."""
    from rich.cells import cell_len, set_cell_size

    cells = [[escape_text(cell) for cell in row] for row in (headings, *rows) if row]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        _print_line("  ".join(map(set_cell_size, row, widths)).rstrip())


def print_json(result: object) -> None:
    """Print a dataclass or a dict as one line of JSON."""
    from scratchnet.schema import to_record

    _print_line(json.dumps(to_record(result)))


def print_result(result: object, as_json: bool, **table_values: object) -> None:
    """Print a dataclass or a dict, as JSON or as a table with a row for each key.

    `table_values` replace values in the table only. The table omits values that are None.
    """
    from scratchnet.schema import to_record

    if as_json:
        print_json(result)
        return
    rows: list[tuple[str, object]] = []
    for key, value in (to_record(result) | table_values).items():
        if isinstance(value, dict):
            rows += value.items()
        elif value is not None:
            rows.append((key.replace("_", " "), _format_value(key, value)))
    print_table(rows)


def _format_value(key: str, value: object) -> str:
    """Format a number as a percentage, a detection metric or a count, according to its `key`."""
    if not isinstance(value, int | float):
        return str(value)
    if key.endswith(("accuracy", "fitness", "when_sure", "calibration_error")):
        return f"{value:.2%}"
    if key.endswith(("map", "map50", "map75", "precision", "recall", "iou")):
        return f"{value:.3f}"
    return f"{value:.3g}" if value >= 1e10 else f"{round(value, 1):,}"


class TableFormat(NamedTuple):
    """How a task's predictions are laid out in the console table and in a CSV file."""

    headings: Sequence[str]  # of the console table, after the path
    csv_columns: Sequence[str]
    split_rows: Callable[[Record], Iterable[Record]]  # a prediction's rows
    format_cells: Callable[[Record], Sequence[str]]  # a row's cells under `headings`


def create_classification_format(heading: str) -> TableFormat:
    """Return the format of a classifier's predictions, with the label under `heading`."""

    def format_cells(row: Record) -> tuple[str, str]:
        if row["unsure"]:
            return "unsure", f"{row['confidence']:.0%} for {row['label']}"
        return row["label"], f"{row['confidence']:.0%}"

    columns = "path", "class_id", "label", "confidence", "unsure", "error"
    return TableFormat((heading, "confidence"), columns, lambda record: [record], format_cells)


def print_predictions(
    predict: Callable[["Watcher"], Iterable[Any]],
    table_format: TableFormat,
    as_json: bool,
    csv_path: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Print what `predict` yields, as JSON lines while it runs or as a table at the end.

    With `csv_path`, also write a CSV file, which replaces an earlier one only with `overwrite`.
    Exit with status 1 if any prediction has an `error`.
    """
    from scratchnet.schema import to_record

    from .outputs import check_csv_path, write_csv
    from .progress import Progress

    if csv_path:
        check_csv_path(csv_path, table_format.csv_columns, overwrite)
    rows: list[Record] = []
    error_count, paths = 0, set()
    with Progress() as watcher:
        for record in map(to_record, predict(watcher)):
            error_count += "error" in record
            paths.add(record["path"])
            rows += _split_rows(record, table_format) if csv_path or not as_json else ()
            if as_json:
                watcher.erase()
                _print_line(json.dumps(record))
    if not as_json:
        cells = (_format_cells(row, table_format) for row in rows)
        print_table(cells, ["path", *table_format.headings])
    if csv_path:
        video_columns = ("frame", "time") * any("frame" in row for row in rows)
        write_csv(csv_path, [*table_format.csv_columns, *video_columns], rows)
    if error_count:
        print_message(
            f"Error: {error_count:,} of {len(paths):,} inputs failed; see their error messages"
        )
        raise SystemExit(1)


def _split_rows(record: Record, table_format: TableFormat) -> list[Record]:
    """Return the table rows of a prediction, followed by a row for its error if it has one."""
    prediction = {key: value for key, value in record.items() if key != "error"}
    error_rows = [{"path": record["path"], "error": record["error"]}] if "error" in record else []
    return [*(table_format.split_rows(prediction) if len(prediction) > 1 else ()), *error_rows]


def _format_cells(row: Record, table_format: TableFormat) -> list[str]:
    """Return the console cells of `row`, starting with its path and its position in a video."""
    if "error" in row:
        padding = [""] * (len(table_format.headings) - 2)
        return [row["path"], "error", *padding, row["error"].removeprefix(f"{row['path']}: ")]
    position = f" at frame {row['frame']}" if "frame" in row else ""
    if row.get("time") is not None:
        position = f" at {row['time']:.2f} s"
    return [row["path"] + position, *table_format.format_cells(row)]
