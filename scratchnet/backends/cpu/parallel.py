"""The thread pool, parallel loops, cache blocking of a batch, and deterministic reductions.

NumPy releases the GIL inside each call, so plain threads suffice. BLAS is limited to one thread
meanwhile: our threads then cover the elementwise passes too, on data that is still in their own
core's cache, and BLAS's threads don't spin on the cores that we need next.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from scratchnet.backends.cpu.allocator import empty, get_scratch
from scratchnet.backends.types import Array, Shape

# In elements. Smaller chunks would stay in L2, but each NumPy call risks a wait for the GIL.
CHUNK_SIZE = 1 << 18
MAX_PARTITIONS = 16
MAX_UNSPLIT_HEIGHT = 64  # a taller image is split into strips, if the algorithm allows
MIN_HALVED_PIXELS = 1024  # in an image that is worth splitting only to balance the threads
ALL_ROWS = slice(0, None)

_in_parallel_region = ContextVar("in_parallel_region", default=False)


class ThreadPool:
    """Worker threads that, with the calling thread, are as many as BLAS would use."""

    def __init__(self) -> None:
        self.blas = ThreadpoolController().select(user_api="blas")
        counts = (library["num_threads"] for library in self.blas.info())
        self.size: int = max(counts, default=os.cpu_count() or 1)
        self.lock, self.is_blas_limited = threading.RLock(), False
        self.is_reversed = False  # the direction of the last `for_each_chunk`
        self.queue: SimpleQueue[Iterator[Callable[[], None]]] = SimpleQueue()
        for _ in range(self.size - 1):
            threading.Thread(target=self._run_worker, daemon=True).start()

    def _run_worker(self) -> None:
        """Run one job from each iterator in the queue, forever."""
        while True:
            next(self.queue.get(), int)()  # the caller may have canceled the job by consuming it


get_thread_pool = functools.cache(ThreadPool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_thread_pool.cache_clear)  # threads don't survive a fork


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, and lock the thread pool, until the block ends. It is reentrant."""
    if _in_parallel_region.get():  # the thread that started the loop holds the lock
        yield
        return
    pool = get_thread_pool()
    with pool.lock:
        if pool.is_blas_limited:
            yield
            return
        libraries = pool.blas.lib_controllers  # setting a count is slow, so skip those at 1
        counts = [(library, n) for library in libraries if (n := library.get_num_threads()) != 1]
        try:
            pool.is_blas_limited = True
            for library, _ in counts:  # `blas.limit` takes ten times as long
                library.set_num_threads(1)
            yield
        finally:
            pool.is_blas_limited = False
            for library, count in counts:
                library.set_num_threads(count)
                if hasattr(library, "clear_controlling_thread"):  # or no other thread may set it
                    library.clear_controlling_thread()


def count_available_threads() -> int:
    """Return how many threads a parallel loop would have, if it started now on this thread."""
    return 1 if _in_parallel_region.get() else get_thread_pool().size


def parallel_for[Item](task: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Call `task` on every item, in any order and on any thread, and re-raise any exception.

    A nested loop runs serially, unless the outer loop has only one item.
    """
    if _in_parallel_region.get():
        for item in items:
            task(item)
        return
    results: SimpleQueue[BaseException | None] = SimpleQueue()
    job = functools.partial(_process_items, task, iter(items), results, len(items) > 1)
    worker_count = max(min(get_thread_pool().size, len(items)) - 1, 0)
    jobs = iter([job] * worker_count)
    with limit_blas_threads():
        for _ in range(worker_count):
            get_thread_pool().queue.put(jobs)
        job()
        canceled_count = len([*jobs])  # a worker that has yet to wake is not waited for
        errors = [results.get() for _ in range(1 + worker_count - canceled_count)]
    for error in filter(None, errors):
        raise error


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Return `function` of each item, computed as by `parallel_for`."""
    results: dict[int, Result] = {}
    parallel_for(lambda i: results.setdefault(i, function(items[i])), range(len(items)))
    return [results[i] for i in range(len(items))]


def _process_items(
    task: Callable[[Any], object], items: Iterator[Any], results: SimpleQueue[Any], is_shared: bool
) -> None:
    """Call `task` until `items` is exhausted, then put None or the exception in `results`.

    `is_shared` is whether other threads may be taking from `items` too.
    """
    result, token = None, _in_parallel_region.set(is_shared)
    try:
        with np.errstate(all="ignore"):  # as on a GPU, overflow shows in the values
            np.setbufsize(1024)  # or NumPy copies even long rows into a buffer to broadcast them
            for item in items:
                task(item)
    except BaseException as error:
        result = error
    _in_parallel_region.reset(token)
    results.put(result)


def split_range(count: int, max_size: int) -> list[slice]:
    """Split `range(count)` into near-equal slices of at most `max_size`, an even number if it can.

    They depend on the arguments alone, so that sums are identical on any number of cores.
    """
    parts = -(-count // max(max_size, 1))
    parts = min(count, parts + parts % 2)
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def parallel_rows(task: Callable[..., object], *arrays: Array) -> None:
    """Split `arrays` alike along axis 0, and call `task` on each set of parts, in parallel."""
    rows, size = len(arrays[0]), max(x.size for x in arrays if x is not None)
    parts = split_range(rows, CHUNK_SIZE * rows // size) if size > CHUNK_SIZE // 4 else [ALL_ROWS]
    parallel_for(lambda part: task(*(x if x is None else x[part] for x in arrays)), parts)


class Chunk(NamedTuple):
    """A cache-sized part of a batch: some whole images, or a horizontal strip of one."""

    images: slice
    rows: slice = ALL_ROWS
    halo_rows: slice = ALL_ROWS  # `rows` and, in a strip with a halo, the rows above and below
    has_halo: bool = True  # if not, a convolution gets whole images, and selects the rows itself
    partition: int = 0
    is_first: bool = True  # in its partition

    def select(self, x: Array | None) -> Array:
        """Return the view of `x` [N, H, W, C] that this chunk covers, or None if `x` is None."""
        return None if x is None else x[self.images, self.rows]

    def select_with_halo(self, x: Array) -> Array:
        """Return the view of `x` [N, H, W, C] that covers `halo_rows`."""
        return x[self.images, self.halo_rows]

    def select_forward_input(self, x: Array) -> Array:
        """Return the view of its input `x` that a convolution's forward pass reads."""
        return self.select_with_halo(x) if self.has_halo else x[self.images]

    def select_backward_input(self, x: Array) -> Array:
        """Return the view of its input `x` that a convolution's backward pass reads."""
        return self.select(x) if self.has_halo else x[self.images]


type ChunkPlan = tuple[tuple[Chunk, ...], ...]  # partitions: one thread takes each one's in order


@functools.lru_cache(maxsize=256)
def plan_chunks(
    shape: Shape, min_pixels: int = 1, allow_strips: bool = False, halo: bool = True
) -> ChunkPlan:
    """Split a batch of `shape` into chunks of about `CHUNK_SIZE` elements, or `min_pixels` pixels.

    Strips start at multiples of 4 rows and, with `halo`, also read one row on each side.
    """
    batch_size, height, width, channels = shape
    pixels = max(CHUNK_SIZE // channels, min_pixels)

    def split_image(index: int, max_strip_tiles: int) -> list[Chunk]:
        image, strips = slice(index, index + 1), split_range(-(-height // 4), max_strip_tiles)
        return [
            Chunk(image, slice(top, end), slice(max(top - halo, 0), end + halo), halo)
            for top, end in ((4 * strip.start, 4 * strip.stop) for strip in strips)
        ]

    if allow_strips and (height > MAX_UNSPLIT_HEIGHT or batch_size == 1):
        strip_tiles = min(8, pixels // (4 * width))
        chunks = [chunk for i in range(batch_size) for chunk in split_image(i, strip_tiles)]
    else:
        # Halving the last image of an odd batch balances the threads.
        can_halve = allow_strips and height * width >= max(min_pixels, MIN_HALVED_PIXELS)
        odd_count = batch_size % 2 if can_halve else 0
        spans = split_range(batch_size - odd_count, pixels // (height * width))
        chunks = [*map(Chunk, spans), *(split_image(batch_size - 1, height) if odd_count else [])]
    return tuple(
        tuple(chunk._replace(partition=i, is_first=not j) for j, chunk in enumerate(chunks[span]))
        for i, span in enumerate(split_range(len(chunks), -(-len(chunks) // MAX_PARTITIONS)))
    )


def plan_serial_chunks(count: int, max_images: int) -> ChunkPlan:
    """Split `count` images into chunks of up to `max_images`, all in one partition.

    Loops that are nested in a chunk's task then get all the threads.
    """
    spans = split_range(count, max_images) if count > max_images else [slice(0, count)]
    return (tuple(Chunk(images, is_first=not images.start) for images in spans),)


def for_each_chunk(plan: ChunkPlan, task: Callable[[Chunk], object]) -> None:
    """Call `task` on every chunk of `plan`: partitions in parallel, and their chunks in order.

    Calls alternate in direction, to start with the partitions that the last one left in cache.
    """
    pool = get_thread_pool()
    pool.is_reversed = not pool.is_reversed
    partitions = plan[::-1] if pool.is_reversed else plan
    parallel_for(lambda partition: [task(chunk) for chunk in partition], partitions)


class PartialSums:
    """A sum with one term of `shape` per chunk, added in an order that threads don't affect."""

    def __init__(self, plan: ChunkPlan, shape: Shape) -> None:
        self.sums = empty((len(plan), *shape))

    def get_term(self, chunk: Chunk) -> Array:
        """Return the buffer to fill with `chunk`'s term, and then to pass to `accumulate`."""
        sums = self.sums
        return sums[chunk.partition] if chunk.is_first else get_scratch("term", sums.shape[1:])

    def accumulate(self, chunk: Chunk, term: Array) -> None:
        """Add `term`, from `get_term`, to the sum of `chunk`'s partition."""
        if not chunk.is_first:
            self.sums[chunk.partition] += term

    def compute_total(self) -> Array:
        """Return the sum over all partitions."""
        if len(self.sums) == 1:
            return self.sums[0]
        flat = self.sums.reshape(len(self.sums), -1)
        return (np.ones(len(flat), np.float32) @ flat).reshape(self.sums.shape[1:])
