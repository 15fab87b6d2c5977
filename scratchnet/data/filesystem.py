"""File system access for data sets: listing images, resolving foreign paths, and reading text."""

import math
import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from scratchnet.data import is_legacy
from scratchnet.errors import InputError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

# Pillow can't read HEIC. It is listed so that a phone's photos are reported, not skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".gif", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".qoi", ".heic", ".heif"),
    ".dib",
)
_FORMATS_WITH_A_SIGNATURE = ("JPEG", "PNG", "GIF", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_IGNORED_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"),
    *("system volume information", "lost+found"),
}
_DIGITS = re.compile(r"([0-9]{1,255})")  # `int` refuses thousands of digits
# What editors and Excel save, in order of preference. GB2312 is the common subset of GBK.
_ENCODINGS = ["utf_8", "utf_16", "gb2312", "cp1252", "gbk"]

_exists = os.path.exists  # Unlike Path.exists, it never raises, whatever a table's cell holds.


def find_images(inputs: Iterable[Path]) -> list[Path]:
    """Expand each directory in `inputs` to its images in natural order, and keep other paths.

    A missing file or a directory without images stays in the list, so that reading it reports it.
    """
    paths: list[Path] = []
    for path in inputs:
        names = walk_images(path) if path.is_dir() else []
        paths += [path / name for name in names] or [path]
    return paths


def walk_images(directory: Path) -> Iterator[str]:
    """Yield the images at any depth under `directory`, as relative POSIX paths in natural order."""
    return walk_files(directory, is_image)


def walk_files(
    directory: Path,
    predicate: Callable[[os.DirEntry[str]], bool],
    _ancestors: tuple[Path, ...] = (),
) -> Iterator[str]:
    """Yield the relative POSIX path of each file under `directory` that satisfies `predicate`."""
    if (resolved := directory.resolve()) in _ancestors:  # a symlink cycle
        return
    for item in list_directory(directory):
        if item.is_dir():
            names = walk_files(Path(item), predicate, (*_ancestors, resolved))
            yield from (f"{item.name}/{name}" for name in names)
        elif predicate(item):
            yield item.name


def list_directory(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` in natural order, without dotfiles and system files."""
    try:
        with os.scandir(directory) as items:
            kept = [i for i in items if i.name[0] != "." and i.name.lower() not in _IGNORED_NAMES]
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}; make it a readable directory") from error
    return sorted(kept, key=lambda item: get_natural_sort_key(item.name))


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the directories among the entries of `list_directory`."""
    return [Path(item) for item in list_directory(directory) if item.is_dir()]


def list_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return the files directly in `directory` that end in one of the lowercase `suffixes`."""
    items = (item for item in list_directory(directory) if item.name.lower().endswith(suffixes))
    return [Path(item) for item in items if not item.is_dir()]


def find_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return the files at any depth under `directory` that end in one of `suffixes`."""
    names = walk_files(directory, lambda item: item.name.lower().endswith(suffixes))
    return [directory / name for name in names]


def is_image(item: os.DirEntry[str]) -> bool:
    """Return whether a file has an image's suffix or, failing that, an image's header."""
    if has_image_suffix(item.name):
        return not item.is_dir()
    if not item.is_file():
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            Image.open(item.path, formats=_FORMATS_WITH_A_SIGNATURE).close()
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError) or is_metadata_limit_error(error)
    return True


def has_image_suffix(name: str) -> bool:
    """Return whether `name` ends in one of `IMAGE_SUFFIXES`, in any letter case."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_metadata_limit_error(error: Exception) -> bool:
    """Return whether `error` is Pillow's refusal of a PNG's large text or color profile."""
    return isinstance(error, ValueError) and "MAX_TEXT_" in str(error)


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts `frame2` before `frame10`."""
    pieces = _DIGITS.split(name.casefold())
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name


def make_absolute(path: Path) -> Path:
    """Return `path` as a normalized absolute path, without resolving symlinks."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def make_relative(path: Path, root: Path) -> str:
    """Return `path` relative to `root`, with forward slashes on every system."""
    return os.path.relpath(path, root).replace(os.sep, "/")


def fold_name(name: str) -> str:
    """Return a file name in NFC and case-folded, as file systems differ in both respects."""
    return unicodedata.normalize("NFC", name).casefold()


def locate_path(text: str, bases: Sequence[Path], *, infer_suffix: bool = False) -> Path | None:
    """Find the file or directory for a path that may have been written on another machine.

    Args:
        text: The path, with either kind of slash. Case is ignored if no name matches exactly.
        bases: The directories to search, in order of preference.
        infer_suffix: Whether `text` may omit an image's suffix.

    Returns:
        The longest tail of the path that exists under one of `bases`, or None.

    Raises:
        InputError: If several files match inexactly.
    """
    parts = text.replace("\\", "/").rstrip("/").split("/")
    for start, first in enumerate(parts):
        tail = "/".join(parts[start:])
        # macOS decomposes the accents in file names, and most editors compose them.
        for spelling in (tail, *(unicodedata.normalize(form, tail) for form in ("NFC", "NFD"))):
            for base in bases:
                if tail and _exists(path := base / spelling):
                    return path
        for base in bases if tail and not is_legacy() else ():
            matches = _match_path(base / tail, infer_suffix)
            if len(matches) > 1:
                names = " and ".join(map(str, matches))
                raise InputError(f"`{text}` matches both {names}; write the exact name of one")
            if matches:
                return matches[0]
        # The directory exists without the file, so a shorter tail would find an unrelated file.
        if first.strip(".") and any(_match_path((base / tail).parent) for base in bases):
            break
    return None


def _match_path(path: Path, infer_suffix: bool = False) -> list[Path]:
    """Return `path` if it exists, or else the paths that differ from it only in letter case."""
    if _exists(path):
        return [path]
    if path == path.parent or is_legacy() or len(path.parts) > 255:
        return []
    name, matches = fold_name(path.name), []
    for directory in filter(Path.is_dir, _match_path(path.parent)):
        index = _index_directory(directory.absolute(), directory.stat().st_mtime_ns)
        suffixes = IMAGE_SUFFIXES if infer_suffix and name not in index else ("",)
        matches += [directory / item for s in suffixes for item in index.get(name + s, ())]
    return matches


@lru_cache(maxsize=256)
def _index_directory(directory: Path, modification_time: int) -> dict[str, list[str]]:
    """Return the names in `directory` by folded name. `modification_time` expires the cache."""
    index = defaultdict(list)
    if os.access(directory, os.R_OK):
        for path in sorted(directory.iterdir()):
            index[fold_name(path.name)].append(path.name)
    return index


def read_text(path: Path, max_megabytes: int = 16) -> str:
    """Decode a UTF-8, UTF-16, Windows-1252 or GBK file of at most `max_megabytes` MiB.

    A byte-order mark is dropped, and every line ending becomes a line feed.
    """
    import charset_normalizer

    matches = charset_normalizer.from_bytes(
        read_bytes(path, max_megabytes),
        steps=16,
        chunk_size=16,  # In longer chunks, a label that repeats is scored as noise.
        threshold=math.inf,
        cp_isolation=["utf_8"] if is_legacy() else _ENCODINGS,
        preemptive_behaviour=False,
    )
    if not matches:
        raise InputError(
            f"{path}: the text is not UTF-8, UTF-16, Windows-1252 or GBK; save it as UTF-8"
        )
    return str(min(matches, key=_rank_encoding)).replace("\r\n", "\n").replace("\r", "\n")


def _rank_encoding(match: "CharsetMatch") -> tuple[int, float, int]:
    """Return a sort key that puts Unicode first, which the library's order does not guarantee."""
    index = min(map(_ENCODINGS.index, match.could_be_from_charset))
    return min(index, _ENCODINGS.index("gb2312")), match.chaos, index


def read_bytes(path: Path, max_megabytes: int = 16) -> bytes:
    """Return the content of a file of at most `max_megabytes` MiB, or raise InputError."""
    with _translate_os_errors(path):
        if path.stat().st_size > max_megabytes * 2**20:
            raise InputError(
                f"{path}: a file of this type may have {max_megabytes:,} MB, and it has more; "
                "check that it is the right one, or divide it"
            )
        return path.read_bytes()


def has_signature(path: Path, signature: re.Pattern[str]) -> bool:
    """Return whether the ASCII `signature` occurs in a file's first 64 KiB, in any encoding."""
    with _translate_os_errors(path), path.open("rb") as file:
        return bool(signature.search(file.read(2**16).replace(b"\0", b"").decode("latin-1")))


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into an InputError that names `path`."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file; check the path") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; make it a readable file") from error
