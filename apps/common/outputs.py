"""Output files: path checks that protect a user's files, annotated images, and CSV tables."""

import codecs
import csv
import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from scratchnet.errors import InputError
from scratchnet.files import DISK_FULL_ERRNOS, read_output_header, write_atomically

# The start of a formula. Many spreadsheets split cells at semicolons and tabs, and not at commas.
_FORMULA_START = r'(?<![^;\t\r\n])(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])'


class OutputMirror:
    """Maps input paths to paths under `directory`, relative to the common parent of `inputs`."""

    def __init__(self, inputs: Sequence[Path], directory: Path | str) -> None:
        self.inputs, self.directory = inputs, Path(directory)
        if self.directory.exists() and not self.directory.is_dir():
            raise InputError(f"{directory}: this is a file; give a directory")
        parents = (path if path.is_dir() else path.parent for path in inputs)
        self.root = os.path.commonpath([*map(os.path.abspath, parents)] or ["."])

    def get_output_path(self, source: Path) -> Path:
        """Return the path under `directory` that corresponds to the input `source`."""
        return self.directory / os.path.relpath(source, self.root)

    def get_image_path(self, source: Path) -> Path:
        """Like `get_output_path`, but raise `InputError` if that is `source` itself."""
        if (path := self.get_output_path(source)).exists() and path.samefile(source):
            raise InputError(f"{source}: it would be overwritten; choose another directory")
        return path

    def check_outside_inputs(self) -> "OutputMirror":
        """Return `self`, or raise `InputError` if the next run would read its images as inputs."""
        for path in filter(Path.is_dir, self.inputs):
            outputs = self.directory, self.get_output_path(path)
            if any(output.resolve().is_relative_to(path.resolve()) for output in outputs):
                raise InputError(
                    f"{self.directory}: its images would be among the inputs in {path}; "
                    "choose another directory"
                )
        return self


class WriteErrors(list[str]):
    """The error messages for one input's output files, which don't stop the other inputs."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Suppress and record an `InputError` or `OSError`, unless the disk is full."""
        try:
            yield
        except InputError as error:
            self.append(str(error))
        except OSError as error:
            if error.errno in DISK_FULL_ERRNOS:  # every other input would fail too
                raise
            self.append(f"{error.filename}: {error.strerror}; choose another directory")

    def __str__(self) -> str:
        return ". ".join(self[:2]) + f" (and {len(self) - 2:,} more files)" * (len(self) > 2)


def save_file(path: Path, content: bytes) -> None:
    """Write `content` atomically, creating the parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def save_annotated_image(annotated: Image.Image, source: Image.Image, path: Path) -> None:
    """Save `annotated` as PNG or JPEG, with the digest of `source` in its metadata.

    An existing file is replaced only if it has the same digest.
    """
    digest, png_info = hashlib.sha256(source.tobytes()).hexdigest(), PngInfo()
    if path.exists() and _read_source_digest(path) != digest:
        raise InputError(
            f"{path}: it is of another image, and would be overwritten; choose another directory"
        )
    png_info.add_text("source", digest)
    file_format = "PNG" if path.suffix.lower() == ".png" else "JPEG"
    annotated.save(file := io.BytesIO(), file_format, quality=90, comment=digest, pnginfo=png_info)
    save_file(path, file.getvalue())


def _read_source_digest(path: Path) -> str | None:
    """Return the digest that `save_annotated_image` stored in `path`, if any."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
        if image.format == "JPEG":
            return str(image.info.get("comment", b""), "ascii")
        return image.info.get("source")
    return None


def check_report_path(path: Path, title: str) -> None:
    """Raise `InputError` unless `path` is unused or holds an earlier report with this `title`."""
    marker = f'<meta charset="utf-8"><title>{title}</title>'.encode()
    if (header := read_output_header(path)) and marker not in header:
        raise InputError(f"{path}: this file would be overwritten; give another name")


def check_csv_path(path: Path, columns: Sequence[str], overwrite: bool) -> None:
    """Raise `InputError` unless `path` is unused or, with `overwrite`, has these `columns`."""
    header = read_output_header(path)
    has_columns = header.startswith(",".join(columns).encode("utf-8-sig"))
    if header and not (has_columns and overwrite):  # someone may have corrected its labels
        remedy = "give another name" + ", or --overwrite" * has_columns
        raise InputError(f"{path}: this file would be overwritten; {remedy}")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write a header and `rows`, after the byte order mark that spreadsheets need for UTF-8."""
    cells = ([row.get(column, "") for column in columns] for row in rows)
    write_atomically(path, codecs.BOM_UTF8 + encode_csv([columns]) + encode_csv(cells))


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Return `rows` as UTF-8 CSV, with formulas escaped against CSV injection."""

    def escape_formulas(cell: object) -> object:
        return re.sub(_FORMULA_START, "'", cell) if isinstance(cell, str) else cell

    csv.writer(text := io.StringIO()).writerows(map(escape_formulas, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
