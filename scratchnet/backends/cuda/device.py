"""The base of the CUDA back end: opening a GPU, streams, graphs, transfers and shared helpers."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.compiler import Compiler, DiskCache, get_default_cache_directory
from scratchnet.backends.cuda.graphs import Branch, BranchPool, Graph, StreamPool
from scratchnet.backends.cuda.launcher import MAX_LOAD_BYTES, Launcher, ceil_div
from scratchnet.backends.portable import Backend
from scratchnet.backends.types import Array, DeviceMemory, Shape
from scratchnet.errors import InputError
from scratchnet.extras import get_install_command

THREADS = compiler.get_constant("common.cuh", "THREADS")
MAX_SUM_TASKS = compiler.get_constant("sum_partials.cu", "MAX_SUM_TASKS")
TURING = 75  # the first architecture with ldmatrix and this kind of mma
MAX_DATASET_FRACTION = 0.25  # of the GPU's free memory
UPLOAD_CHUNK_BYTES = 32 * 2**20
ARENA_BYTES = 256 * 1024


class SumTask(NamedTuple):
    """One reduction of kernel `sum_partials`. See kernels/sum_partials.cu."""

    partial_sums: Array
    total: Array
    rows: int
    columns: int
    slices: int
    first_block: int = 0


class _Arena(threading.local):
    """Zeroed bytes that are not yet allocated, and the stream that zeroed them."""

    stream: Any = None
    remainder: Array = ()


class CudaDevice(Backend):
    """One GPU, with what all CUDA primitives share. `launch` launches a kernel on it."""

    is_accelerator = supports_graphs = True
    stream_count = 8

    def __init__(
        self,
        index: int = 0,
        *,
        mixed: bool = True,
        tune: bool = True,
        cache_directory: Path | None = None,
    ) -> None:
        """Make GPU `index` this thread's current device, and run a test kernel on it.

        Args:
            mixed: Use mixed precision, if the GPU has tensor cores.
            tune: Time each GEMM's candidate tiles on its first use, and keep the fastest.
            cache_directory: Where compiled kernels and tuned tiles are cached.

        Raises:
            InputError: CuPy, the driver or the GPU is unusable. The message says what to install.
        """
        self.name, self.tune = f"cuda:{index}", tune
        self._arena = _Arena()
        self.cache = DiskCache(cache_directory or get_default_cache_directory())
        # CuPy imports with no driver and no compiler, so only a kernel that ran proves anything.
        # What it raises for each missing part has no common class.
        try:
            import cupy

            cupy.cuda.Device(index).use()
            properties = cupy.cuda.runtime.getDeviceProperties(index)
            self.architecture: int = 10 * properties["major"] + properties["minor"]
            self.launch = Launcher(cupy, index, Compiler(cupy, self.architecture, self.cache))
            self.xp, self._streams = cupy, StreamPool(cupy, index)
            self._branches = BranchPool(cupy)
            self._run_test_kernel()
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise InputError(
                f"{self.name} doesn't work ({cause}). It needs an NVIDIA GPU with that index, its "
                f"driver, and the extra `cuda`: run {get_install_command('cuda')} "
                "(with cupy-cuda13x for CUDA 13). Or use --device cpu."
            ) from error
        self.description = properties["name"].decode()
        self.max_shared_bytes: int = properties["sharedMemPerBlockOptin"]  # for one block
        self.mixed = mixed and self.architecture >= TURING
        self.initial_loss_scale = 2.0**14 if self.mixed else None

    def _run_test_kernel(self) -> None:
        """Compile and run one small kernel, and raise RuntimeError if its result is wrong."""
        values = self.asarray(np.arange(100, dtype=np.float32))
        if (total := self.to_host(self.sum_partials(values))) != 4950:
            raise RuntimeError(f"a test kernel summed 0..99 to {total}")

    def synchronize(self) -> None:
        self._streams.wait_for(self.xp.cuda.get_current_stream())

    def get_available_memory(self) -> DeviceMemory:
        """Return the free and total bytes. Idle blocks in CuPy's pool count as free."""
        free_bytes, total_bytes = self.xp.cuda.runtime.memGetInfo()
        idle_bytes = self.xp.get_default_memory_pool().free_bytes()
        return DeviceMemory(free_bytes + idle_bytes, total_bytes)

    def capture_graph(self, function: Callable[..., Array], inputs: Sequence[Array]) -> Graph:
        """Capture `function(*inputs)` as a CUDA graph, in which `fork_stream` overlaps kernels."""

        def run_and_join(*arrays: Array) -> Array:
            with self._branches.allow_forks():
                return function(*arrays)

        try:
            return Graph(self.xp, run_and_join, inputs)
        finally:
            self._arena.remainder = ()

    def fork_stream(self, launch: Callable[[], None]) -> Branch:
        """Call `launch`, which must not allocate. In a graph its kernels run on a side stream."""
        return self._branches.fork(launch)

    def use_stream(self) -> AbstractContextManager[None]:
        """Return a context in which this thread has its own CUDA stream."""
        return self._streams.acquire_stream()

    def limit_queued_steps(self) -> None:
        """Count a training step, and block if the host is too far ahead of the GPU."""
        self._streams.limit_queued_steps()

    def map_pipelined[Item, Result](
        self, items: Iterable[Item], submit: Callable[[Item], Callable[[], Result]]
    ) -> Iterator[Result]:
        """Yield `submit(item)()` for each item, overlapping the GPU's work with the host's.

        The GPU works on one item while the host consumes the previous and produces the next.
        """
        pending: deque[Callable[[], Result]] = deque()
        results: deque[Result] = deque()

        def collect_result() -> None:
            if pending:
                results.append(pending.pop()())

        try:
            for item in items:
                collect_result()  # first, because a download waits for all the work that is queued
                pending.append(submit(item))
                if results:
                    yield results.pop()
        except Exception:
            collect_result()
            yield from results
            raise
        collect_result()
        yield from results

    def create_constant(self, values: np.ndarray) -> Array:
        """Upload `values` synchronously, so that any stream may read them."""
        return self.xp.asarray(values, blocking=True)

    def store_dataset(self, images: Any) -> Array:
        """Upload `images` if they fit in `MAX_DATASET_FRACTION` of free memory, or return them."""
        free_bytes, _ = self.xp.cuda.runtime.memGetInfo()
        image_bytes = math.prod(images.shape[1:]) * images[:0].itemsize
        fits = len(images) * image_bytes <= MAX_DATASET_FRACTION * free_bytes
        if isinstance(images, self.xp.ndarray) or not fits:
            return images
        # In chunks, so that neither host memory nor pinned memory grows with the data set.
        stored = self.xp.empty(images.shape, images[:0].dtype)
        chunk_length = ceil_div(UPLOAD_CHUNK_BYTES, max(image_bytes, 1))
        for start in range(0, len(images), chunk_length):
            chunk = slice(start, start + chunk_length)
            stored[chunk] = self.create_constant(images[chunk])
        self.synchronize()
        return stored

    def to_host(self, x: Array) -> np.ndarray:
        self.synchronize()
        host: np.ndarray = self.xp.asnumpy(x)
        return host

    def make_contiguous(self, x: Array, dtype: object = None) -> Array:
        """Return `x` contiguous, aligned to 16 bytes and as `dtype`, copying only if necessary."""
        dtype = dtype or x.dtype
        if x.dtype == dtype and x.flags.c_contiguous and x.data.ptr % MAX_LOAD_BYTES == 0:
            return x
        y = self.xp.empty(x.shape, dtype)
        self.copy_into(y, x)
        return y

    def allocate_zeros(self, shape: Shape, dtype: Any) -> Array:
        """Return a small array of zeros, for counters or sums. Many share one memset."""
        arena, stream = self._arena, self.xp.cuda.get_current_stream()
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        padded_count = ceil_div(byte_count, MAX_LOAD_BYTES) * MAX_LOAD_BYTES
        # A capture has a stream of its own, so each graph zeroes its own arena at every replay.
        if arena.stream is not stream or len(arena.remainder) < padded_count:
            arena.stream = stream
            arena.remainder = self.xp.zeros(max(padded_count, ARENA_BYTES), np.uint8)
        zeros, arena.remainder = arena.remainder[:byte_count], arena.remainder[padded_count:]
        return zeros.view(dtype).reshape(shape)

    def sum_partials(self, partial_sums: Array) -> Array:
        """Sum float32 `partial_sums` over their first axis, always in the same order."""
        total = self.xp.empty(partial_sums.shape[1:], np.float32)
        self.sum_partials_into([(partial_sums, total)])
        return total

    def sum_partials_into(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        """Reduce each pair (partial sums, total) as `sum_partials` does, many in one launch."""
        for batch in itertools.batched(pairs, MAX_SUM_TASKS):
            tasks = []
            for partial_sums, total in batch:
                limit = 32 if total.size > 1024 else 128  # few columns need more threads each
                slices = min(next_power_of_two(ceil_div(len(partial_sums), 8)), limit)
                tasks.append(SumTask(partial_sums, total, len(partial_sums), total.size, slices))
            arrays = itertools.chain(*batch)
            vector_size = 1 if any(x.size % 4 or x.data.ptr % MAX_LOAD_BYTES for x in arrays) else 4
            counts = [ceil_div(t.columns // vector_size, THREADS // t.slices) for t in tasks]
            self.launch_tasks("sum_partials", tasks, counts, VECTOR_SIZE=vector_size)

    def launch_tasks(
        self, kernel: str, tasks: Sequence[Any], block_counts: Sequence[int], **arguments: Any
    ) -> None:
        """Launch `kernel` once for all `tasks`, named tuples whose `first_block` this fills in."""
        *starts, total = itertools.accumulate(block_counts, initial=0)
        tasks = [task._replace(first_block=i) for task, i in zip(tasks, starts, strict=True)]
        self.launch(kernel, (total,), tasks=tasks, **arguments)


def is_supported_array(x: Array) -> bool:
    """Return whether `x` is nonempty float16 or float32. Others use the portable primitive."""
    return x.dtype in (np.float16, np.float32) and x.size > 0


def get_vector_size(channels: int) -> int:
    """Return how many of `channels` a thread loads at once: 8 if that divides them, else 1."""
    return 1 if channels % 8 else 8


def next_power_of_two(value: int) -> int:
    """Return the smallest power of two that is at least `value`."""
    return 1 << (value - 1).bit_length()
