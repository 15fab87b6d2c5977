"""Atomic file writes: a crash never leaves a partial file, and an OSError names its path."""

import errno
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scratchnet.errors import InputError

DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT
HEADER_BYTES = 4096  # every file that scratchnet writes identifies itself within this prefix


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path to write, which replaces `path` if the block succeeds."""
    target = path.resolve()  # write through a symlink
    # The name fits any file system, and is deterministic, so a killed run's leftover is removed.
    digest = zlib.crc32(os.fsencode(target.name))
    temp_path = target.with_name(f".{target.name[:32]}.{digest:08x}.part")
    with attach_path_to_errors(path, temp_path):
        temp_path.unlink(missing_ok=True)
        try:
            yield temp_path
            with temp_path.open("r+b") as file:
                os.fsync(file.fileno())
            temp_path.replace(target)
        finally:
            temp_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, so that a reader sees either the old content or the new."""
    with replace_atomically(path) as temp_path:
        temp_path.write_bytes(content)


def append_atomically(path: Path, content: bytes) -> None:
    """Append all of `content` to the existing file `path`, or on an OSError none of it."""
    with attach_path_to_errors(path):
        size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            os.truncate(path, size)
            raise


@contextmanager
def attach_path_to_errors(path: Path, temp_path: Path | None = None) -> Iterator[None]:
    """Re-raise an OSError with `path` as its filename, if it has none or has `temp_path`."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename in (None, str(temp_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def read_output_header(path: Path) -> bytes:
    """Return the first bytes of the file that writing `path` would replace, or b"" if none.

    Raises:
        InputError: `path` exists but is not a regular file, or its directory doesn't exist.
    """
    if (path.exists() and not path.is_file()) or not path.absolute().parent.is_dir():
        raise InputError(f"{path}: can't write there; give a file in a directory that exists")
    if not path.exists():
        return b""
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)
