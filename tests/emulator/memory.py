"""Emulated device memory, with guard pages and poison values that expose invalid accesses."""

import ctypes
import mmap
import weakref
from collections import defaultdict, deque
from contextlib import contextmanager
from contextvars import ContextVar
from types import SimpleNamespace

import numpy as np

POISON = 0xFF  # NaN in every floating-point type
ALIGNMENT = 16
GUARD_BYTES = 16 * mmap.PAGESIZE
MAX_RECYCLED_BYTES = 32 * mmap.PAGESIZE

budget = SimpleNamespace(capacity=2**33, used=0)
"""In bytes, for all emulated GPUs together."""

_live_allocations = weakref.WeakValueDictionary()
# Mapping and faulting in pages takes longer than a small kernel, so small mappings are recycled.
_idle_mappings = defaultdict(lambda: deque(maxlen=256))
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _map_guarded_pages(byte_count):
    """Return `byte_count` zeros in whole pages between two guard regions, and their address."""
    mapping = mmap.mmap(-1, GUARD_BYTES + byte_count + GUARD_BYTES, flags=mmap.MAP_PRIVATE)
    pages = np.frombuffer(mapping, np.uint8, byte_count, GUARD_BYTES)
    address = pages.ctypes.data
    if _mprotect(address - GUARD_BYTES, GUARD_BYTES, 0) or _mprotect(
        address + byte_count, GUARD_BYTES, 0
    ):
        raise MemoryError("the emulator could not protect a guard page")
    return pages, address


class Allocation:
    """A buffer of poisoned bytes that end at a guard page, as nearly as alignment allows.

    [guard] [margin] [the bytes] [margin of under 16 bytes] [guard]

    Accessing a guard stops the kernel. A margin reads as NaN, and is checked after each launch.
    """

    is_poisoned = True  # if not, it reads as zeros and occupies no pages; it must not be written
    _mapping = None
    _poison_byte = POISON  # the module's globals may be cleared before `Memory.__del__`

    def __init__(self, size):
        limit = -(-(size + ALIGNMENT) // mmap.PAGESIZE) * mmap.PAGESIZE
        self.is_poisoned = self.is_poisoned  # for its lifetime
        self._idle = _idle_mappings[limit, self.is_poisoned] if limit <= MAX_RECYCLED_BYTES else []
        try:
            self._mapping = self._idle.pop()
        except IndexError:
            self._mapping = _map_guarded_pages(limit)
        self._pages, address = self._mapping
        self.start = (limit - size) // ALIGNMENT * ALIGNMENT
        self.end, self.address = self.start + size, address + self.start
        self.first_use = None  # a stream, and the index of the work in it
        self.poison()
        _live_allocations[self.address] = self

    def __buffer__(self, flags):
        return self._pages.data

    def __del__(self):
        if self._mapping:
            self._idle.append(self._mapping)

    def get_contents(self):
        return np.ndarray(self.end - self.start, np.uint8, self, self.start)

    def poison(self):
        if self.is_poisoned:
            self._pages.fill(self._poison_byte)

    def has_intact_margins(self):
        margins = self._pages[: self.start].tobytes() + self._pages[self.end :].tobytes()
        return margins == bytes([POISON]) * len(margins)


def find_allocation(array):
    """Return the allocation that a NumPy array is a view of, or None for host memory."""
    while array is not None and not isinstance(array, Allocation):
        array = getattr(array, "base", None)
    return array


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    """Owns an allocation, and poisons it when the last reference to this object is dropped."""

    def __init__(self, size):
        self.size, self._budget = 0, budget  # the module's globals may be cleared before __del__
        if budget.used + size > budget.capacity:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        self.size, self._allocation = size, Allocation(size)
        self._allocation.owner = self._allocation.holder = weakref.ref(self)
        budget.used += size

    def __del__(self):
        if self.size:
            self._budget.used -= self.size
            self._allocation.poison()


class UnownedMemory:
    """The start of a live allocation. Arrays created on it keep `owner` alive, and nothing else."""

    def __init__(self, ptr, size, owner, device_id=-1):
        self._allocation, self._owner = _live_allocations[ptr], owner
        assert size <= self._allocation.owner().size
        self._allocation.holder = weakref.ref(self)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem._allocation.address + offset, 0


class MemoryPool:
    """It keeps no idle block, so that freed memory is poisoned at once."""

    def malloc(self, size):
        return MemoryPointer(Memory(size), 0)

    def used_bytes(self):
        return budget.used

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass


DEFAULT_POOL = MemoryPool()
_allocator = ContextVar("allocator", default=DEFAULT_POOL.malloc)


@contextmanager
def using_allocator(allocator=None):
    token = _allocator.set(allocator or DEFAULT_POOL.malloc)
    try:
        yield
    finally:
        _allocator.reset(token)


def allocate(size):
    return _allocator.get()(size).mem
