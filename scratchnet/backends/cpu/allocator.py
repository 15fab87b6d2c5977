"""A caching allocator for outputs, and per-thread scratch buffers for temporaries.

Memory is reused because the page faults of a fresh array cost more than computing its values.
"""

import bisect
import functools
import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from scratchnet.backends.types import Array, Shape

MIN_CACHED_BYTES = 64 << 10  # malloc caches smaller blocks itself
MAX_SCRATCH_BYTES = 32 << 20  # a larger buffer is not kept
CACHE_LINE_BYTES = 64
MAX_CACHED_VIEWS = 512


def _allocate_aligned(size: int) -> Array:
    """Return `size` uninitialized bytes that start on a cache line."""
    raw = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE_BYTES
    return raw[start : start + size]


def copy_aligned(x: Array) -> Array:
    """Return a contiguous copy of `x` that starts on a cache line."""
    copy = np.ndarray(x.shape, x.dtype, _allocate_aligned(x.nbytes))
    copy[...] = x
    return copy


def allocate_padded(allocate: Callable[[Shape], Array], shape: Shape) -> Array:
    """Return float32 of `shape` from `allocate`, with a cache line of padding after each row.

    Rows a power of two apart that are read together would otherwise all map to one cache set.
    """
    return allocate((*shape[:-1], shape[-1] + CACHE_LINE_BYTES // 4))[..., : shape[-1]]


class CachingAllocator:
    """Reuses a block once the last reference to its array, or to any view of it, is gone.

    Its allocated and free blocks together are at most 1.25 times `peak_bytes`.
    """

    def __init__(self) -> None:
        # (bytes, −release number, block), sorted: of equal blocks, the likeliest cached is first.
        self.free_blocks: list[tuple[int, int, Array]] = []
        self.allocated_bytes = self.peak_bytes = 0
        self._release_numbers = itertools.count()
        self._in_use: dict[int, tuple[object, Array]] = {}  # (weak reference, block), by its id
        self._released: deque[object] = deque()  # references append themselves, with no lock
        self._lock = threading.Lock()

    def empty(self, shape: Shape, dtype: Any = np.float32) -> Array:
        """Return an uninitialized array, like `np.empty`."""
        count = math.prod(shape)
        size = count * np.dtype(dtype).itemsize
        if size < MIN_CACHED_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            block = self._acquire_block(size)
        # Through a memoryview, so that NumPy makes `array`, not `block`, the base of every view.
        array = np.frombuffer(block.data, dtype, count)
        # The callback runs no Python code, in which a KeyboardInterrupt would be discarded.
        reference = weakref.ref(array, self._released.append)
        self._in_use[id(reference)] = reference, block
        return array.reshape(shape)

    def _acquire_block(self, size: int) -> Array:
        """Return the best-fitting free block for `size` bytes, or evict old ones and allocate."""
        while self._released:
            _, block = self._in_use.pop(id(self._released.popleft()))
            bisect.insort(self.free_blocks, (len(block), -next(self._release_numbers), block))
            self.allocated_bytes -= len(block)
        index = bisect.bisect_left(self.free_blocks, (size,))
        if index < len(self.free_blocks) and self.free_blocks[index][0] <= 1.25 * size:
            block = self.free_blocks.pop(index)[2]
        else:
            required = self.allocated_bytes + size
            self._evict_blocks(1.25 * max(self.peak_bytes, required) - required)
            block = _allocate_aligned(size)
        self.allocated_bytes += len(block)
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        return block

    def _evict_blocks(self, max_free_bytes: float) -> None:
        """Keep the most recently released free blocks, up to `max_free_bytes` in all."""
        newest_first = sorted(self.free_blocks, key=lambda entry: entry[1])
        totals = list(itertools.accumulate(entry[0] for entry in newest_first))
        self.free_blocks = sorted(newest_first[: bisect.bisect_right(totals, max_free_bytes)])


empty = CachingAllocator().empty

_scratch = threading.local()  # each thread's buffers, as attributes named by their slots
_views = threading.local()  # each thread's `cache` of results that view its buffers


def get_scratch(slot: str, shape: Shape, dtype: Any = np.float32) -> Array:
    """Return an uninitialized array that is valid until this thread next requests `slot`.

    A primitive never returns one.
    """
    try:
        return np.ndarray(shape, dtype, getattr(_scratch, slot))
    except (AttributeError, TypeError):  # there is no buffer yet, or it is too small
        block = _allocate_aligned(math.prod(shape) * np.dtype(dtype).itemsize)
        _views.cache = {}  # they may be of the old buffer
        if len(block) <= MAX_SCRATCH_BYTES:
            setattr(_scratch, slot, block)
        return np.ndarray(shape, dtype, block)


def cache_scratch_views[Result](build: Callable[..., Result]) -> Callable[..., Result]:
    """Cache the results of `build`, which hold scratch, until this thread replaces a buffer."""

    @functools.wraps(build)
    def get_result(*arguments: Hashable) -> Result:
        cache: dict[Hashable, Result] = vars(_views).setdefault("cache", {})
        if (result := cache.get((build, arguments))) is None:
            if len(cache) >= MAX_CACHED_VIEWS:
                cache.clear()
            result = cache[build, arguments] = build(*arguments)
        return result

    return get_result
