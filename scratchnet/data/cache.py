"""On-disk caches of decoded images, so that memory use doesn't grow with the size of a data set."""

import copy
import math
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scratchnet.errors import InputError

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def get_host_memory() -> int:
    """Return the bytes of memory that this machine, its container or `ulimit -v` allows."""
    limits = [2**40]  # Windows has none of the limits below.
    if hasattr(os, "sysconf"):
        import resource

        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        if (rlimit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(rlimit)
    if _CGROUP_LIMIT.exists() and (text := _CGROUP_LIMIT.read_text().strip()) != "max":
        limits.append(int(text))
    return min(limits)


class PixelFile:
    """A uint8 array [count, side, side, 3] in a temporary file. Indexing axis 0 reads a copy.

    The file has no name, so it is deleted when the process ends. It is read, not memory-mapped:
    mapped pages would count as the process's memory.
    """

    def __init__(self, count: int, side: int) -> None:
        self._file, self._image_shape = _TemporaryFile(), (side, side, 3)
        self._offsets = np.arange(count, dtype=np.int64) * math.prod(self._image_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self._image_shape

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> NDArray[np.uint8]:
        offsets = self._offsets[index]
        images = np.empty((*offsets.shape, *self._image_shape), np.uint8)
        for offset, image in zip(offsets.flat, images.reshape(-1, *self._image_shape), strict=True):
            self._file.read_into(int(offset), image)
        return images

    def __setitem__(self, index: int, image: NDArray[np.uint8]) -> None:
        self._file.write_at(int(self._offsets[index]), image)

    def subset(self, indices: NDArray[np.intp]) -> "PixelFile":
        """Return a view of the images at `indices`, which shares the file."""
        view = copy.copy(self)
        view._offsets = self._offsets[indices]
        return view


type Pixels = NDArray[np.uint8] | PixelFile


class RowFile:
    """RGB images of any size in a temporary file, of which a few rows can be read at a time.

    Slicing it reads a copy of those bytes, as from a flat uint8 array.
    """

    def __init__(self) -> None:
        self._file, self._byte_count = _TemporaryFile(), 0

    @property
    def shape(self) -> tuple[int]:
        return (self._byte_count,)

    def __len__(self) -> int:
        return self._byte_count

    def __getitem__(self, span: slice) -> NDArray[np.uint8]:
        start, stop, _ = span.indices(self._byte_count)
        self._file.read_into(start, values := np.empty(stop - start, np.uint8))
        return values

    def append(self, image: NDArray[np.uint8]) -> int:
        """Write `image` [H, W, 3] at the end of the file, and return its byte offset."""
        self._file.write_at(offset := self._byte_count, image)
        self._byte_count += image.size
        return offset

    def read(self, offset: int, width: int, top: int, bottom: int) -> NDArray[np.uint8]:
        """Return the rows [bottom - top, width, 3] of the image that starts at byte `offset`."""
        rows = np.empty((bottom - top, width, 3), np.uint8)
        self._file.read_into(offset + top * width * 3, rows)
        return rows


class _TemporaryFile:
    """A thread-safe temporary file that is closed when its last reference is dropped."""

    def __init__(self) -> None:
        import tempfile  # here, since it would add 3% to the time of a single prediction

        self.directory = tempfile.gettempdir()
        self.file, self.lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self.file.raw.close)  # with no flush, which a full disk would refuse

    def read_into(self, offset: int, out: NDArray[np.uint8]) -> None:
        """Fill `out` with the bytes that start at `offset`."""
        with self.lock:
            self.file.seek(offset)
            self.file.readinto(out.data)

    def write_at(self, offset: int, pixels: NDArray[np.uint8]) -> None:
        """Write `pixels` at byte `offset`. Raise InputError if the disk is full."""
        try:
            with self.lock:
                self.file.seek(offset)
                self.file.write(pixels.tobytes())
                self.file.flush()
        except OSError as error:
            raise InputError(
                f"{self.directory}: {error.strerror}, and decoded images are cached there; "
                "free some space, or set TMPDIR to a directory on a larger disk"
            ) from error
