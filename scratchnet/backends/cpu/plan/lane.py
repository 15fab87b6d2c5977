"""A lane: one thread's list of NumPy calls, and the memory that their arguments view."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

from scratchnet.backends.graph import Node
from scratchnet.backends.types import Array, Shape

type Call = Callable[[], object]

HUGE_PAGE_BYTES = 2 << 20


def allocate_huge_pages(size: int) -> Array:
    """Return float32 zeros [at least `size`] that start on a huge page. Untouched ones are free.

    NumPy requests huge pages for large arrays. They save TLB misses and, since they are physically
    contiguous, conflict misses in L2.
    """
    byte_count = max(4 * size, HUGE_PAGE_BYTES) + 2 * HUGE_PAGE_BYTES
    return _align_to_huge_page(np.zeros(byte_count, np.uint8))


def _align_to_huge_page(block: Array) -> Array:
    """View the bytes `block` as float32, from the first that starts a huge page."""
    return block[-block.ctypes.data % HUGE_PAGE_BYTES :].view(np.float32)


class Workspace:
    """Named buffers that all plans share, and that one caller at a time may use.

    Only the plans' views keep a buffer alive.
    """

    def __init__(self) -> None:
        self._blocks: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()

    def get_buffer(self, name: Hashable, size: int) -> Array:
        """Return float32 [size] from the buffer `name`, which is replaced if it is too short."""
        block = self._blocks.get(name)
        if block is None or len(block) < 4 * size + HUGE_PAGE_BYTES:
            self._blocks[name] = block = allocate_huge_pages(2 * size).base
        return _align_to_huge_page(block)[:size]


class Lane:
    """Collects the calls of one thread in one stage.

    Attributes:
        values: Each node's array [N, H, W, C]. Those that are read are contiguous.
        loaded: A key for what scratch buffer 0 holds, so that the next task can reuse it.
    """

    def __init__(self, workspace: Workspace, index: int, values: Mapping[Node, Array]) -> None:
        self.workspace, self.index, self.values = workspace, index, values
        self.calls: list[Call] = []
        self.loaded: Hashable = None
        self._scratch: dict[int, Array] = {}

    def get_scratch(self, slot: int, shape: Shape) -> Array:
        """Return a view of this lane's scratch buffer `slot`, which is 0, 1 or 2."""
        if slot == 0:
            self.loaded = None
        if len(self._scratch.get(slot, ())) < (size := math.prod(shape)):
            self._scratch[slot] = self.workspace.get_buffer((self.index, slot), size)
        return self._scratch[slot][:size].reshape(shape)

    def emit(self, function: Callable[..., object], *arguments: Any, **options: Any) -> None:
        """Append the call `function(*arguments, **options)`."""
        self.calls.append(functools.partial(function, *arguments, **options))

    def emit_copy(self, source: Array | float, target: Array) -> None:
        """Append `target[...] = source`, unless `target` is empty."""
        if target.size:
            self.emit(target.__setitem__, ..., source)


def view_windows(x: Array, axis: int, count: int, length: int, step: int) -> Array:
    """Replace `axis` of `x` by two: `count` windows of `length`, each `step` after the last.

    Bounds are not checked.
    """
    axis %= x.ndim
    shape = *x.shape[:axis], count, length, *x.shape[axis + 1 :]
    return as_strided(x, shape, (*x.strides[:axis], step * x.strides[axis], *x.strides[axis:]))
