"""CUDA streams and graphs: a stream for each thread, side streams, capture and replay.

A thread runs Python only while it holds the stream pool's lock, and releases it only to wait for
the GPU. The GIL serializes the threads anyway, and the lock keeps the others from calling CUDA
while a thread captures a graph or times a kernel.
"""

import gc
import statistics
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from scratchnet.backends.types import Array, CaptureError

# With no limit, pinned upload buffers would pile up, and a thread would fill the driver's queue.
MAX_QUEUED_STEPS = 16
TIMING_REPEATS, TIMING_ROUNDS = 5, 3  # calls in the timed graph, and launches of that graph


class _StepQueue(threading.local):
    step_count = 0
    last_event: Any = None


class StreamPool:
    """Gives each of several concurrent threads its own stream on GPU `device`."""

    def __init__(self, cupy: Any, device: int) -> None:
        self.cuda, self.device = cupy.cuda, device
        self._lock, self._owner = threading.Lock(), 0
        self._idle: list[Any] = []  # reused, since CuPy keeps freed memory apart for each stream
        self._queue = _StepQueue()

    @contextmanager
    def acquire_stream(self) -> Iterator[None]:
        """Make an idle stream current, with the lock held. On exit, wait for its work."""
        self._acquire_lock()
        try:
            self.cuda.Device(self.device).use()
            stream = self._idle.pop() if self._idle else self.cuda.Stream(non_blocking=True)
            try:
                with stream:
                    yield
            finally:
                self.wait_for(stream)
                self._idle.append(stream)
        finally:
            self._release_lock()

    def limit_queued_steps(self) -> None:
        """Count a step, and block so that the host stays at most `MAX_QUEUED_STEPS` ahead."""
        queue = self._queue
        queue.step_count += 1
        if queue.step_count % (MAX_QUEUED_STEPS // 2) == 0:
            previous_event = queue.last_event
            event = self.cuda.Event(block=True, disable_timing=True)
            queue.last_event = self.cuda.get_current_stream().record(event)
            if previous_event is not None:
                self.wait_for(previous_event)

    def wait_for(self, work: Any) -> None:
        """Synchronize with `work`, a stream or an event, releasing the lock meanwhile."""
        if self.cuda.get_current_stream().is_capturing():
            raise RuntimeError("the captured function waits for the GPU")
        if self._owner != threading.get_ident():
            work.synchronize()
            return
        self._release_lock()
        try:
            work.synchronize()
        finally:
            self._acquire_lock()

    def _acquire_lock(self) -> None:
        self._lock.acquire()
        self._owner = threading.get_ident()

    def _release_lock(self) -> None:
        self._owner = 0
        self._lock.release()


class Branch:
    """Kernels on a side stream. Their results may be read only after `join`."""

    def __init__(self, join: Callable[[], None] | None = None) -> None:
        self._join = join

    def join(self) -> None:
        """Make the forking stream wait for the side stream. Later calls do nothing."""
        join, self._join = self._join, None
        if join:
            join()


class BranchPool(threading.local):
    """This thread's side streams. Only graphs use them: eager execution is bound by the host."""

    def __init__(self, cupy: Any) -> None:
        self.cuda = cupy.cuda
        self._idle: list[Any] = []
        self._forked: list[Branch] | None = None

    @contextmanager
    def allow_forks(self) -> Iterator[None]:
        """Enable `fork` during a capture. On exit, join every branch, as a capture requires."""
        forked: list[Branch] = []
        self._forked = forked
        try:
            yield
        finally:
            self._forked = None
            for branch in forked:
                branch.join()

    def fork(self, launch: Callable[[], None]) -> Branch:
        """Call `launch` on a side stream during a capture, and otherwise on the current stream."""
        if self._forked is None:
            launch()
            return Branch()
        main = self.cuda.get_current_stream()
        side = self._idle.pop() if self._idle else self.cuda.Stream(non_blocking=True)
        side.wait_event(main.record())

        # It holds `launch`, and so its arrays, whose memory the main stream could otherwise reuse.
        def join(_launch: object = launch) -> None:
            main.wait_event(side.record())
            self._idle.append(side)

        self._forked.append(branch := Branch(join))
        with side:
            launch()
        return branch


class Workspace:
    """The allocator during a capture. Its blocks return to CuPy's pool only when it is deleted.

    A freed array's block is reused for a later array, since a replay keeps their order. A second
    CuPy pool would not work: it frees idle blocks when memory is short, though the graph still uses
    them, and it leaks its blocks when it is deleted.
    """

    def __init__(self, cupy: Any) -> None:
        self.cuda, self.pool = cupy.cuda, cupy.get_default_memory_pool()
        self.stream = self.cuda.get_current_stream()
        self.idle_blocks: list[Any] = []
        if self.pool.free_bytes() > self.cuda.runtime.memGetInfo()[0]:
            self.pool.free_all_blocks()  # now, because freeing waits for the GPU

    def allocate(self, size: int) -> Any:
        """Return a `MemoryPointer` to `size` bytes, in the smallest idle block that suits."""
        candidates = [
            block for block in self.idle_blocks if size <= block.mem.size <= 2 * size + 512
        ]
        if candidates:
            self.idle_blocks.remove(block := min(candidates, key=lambda block: block.mem.size))
        else:
            with self.stream:  # the pool keeps blocks by stream, and the graph will run on this one
                block = self.pool.malloc(size)
        memory = self.cuda.UnownedMemory(block.ptr, size, _BlockLease(block, self), block.device_id)
        return self.cuda.MemoryPointer(memory, 0)


class _BlockLease:
    """Returns a block to its workspace when the array is freed, which may outlive the workspace."""

    def __init__(self, block: Any, workspace: Workspace) -> None:
        self.block, self.workspace = block, weakref.ref(workspace)

    def __del__(self) -> None:
        if workspace := self.workspace():
            workspace.idle_blocks.append(self.block)


class Graph:
    """A CUDA graph of the launches of `function(*inputs)`. Capturing runs nothing on the GPU.

    `function` must have run before, so that its kernels are loaded and its constants uploaded. A
    graph refers to arrays by address: it keeps alive those that `function` allocates, and the
    caller must keep the others. The constructor raises `CaptureError` if the capture fails.
    """

    def __init__(self, cupy: Any, function: Callable[..., Array], inputs: Sequence[Array]) -> None:
        self._inputs, self._workspace = [array.copy() for array in inputs], Workspace(cupy)
        stream = cupy.cuda.Stream(non_blocking=True)
        with (
            _disable_garbage_collection(),
            cupy.cuda.using_allocator(self._workspace.allocate),
            stream,
        ):
            stream.begin_capture()
            try:
                self._output = function(*self._inputs)
                self._graph = stream.end_capture()
            except BaseException as error:
                with suppress(Exception):  # an invalidated capture ends with an error
                    stream.end_capture()
                if isinstance(error, Exception):  # CuPy's errors have no common class
                    raise CaptureError(str(error)) from None
                raise

    def launch(self) -> None:
        """Replay the graph on its current inputs."""
        self._graph.launch()

    def __call__(self, *inputs: Array) -> Array:
        """Replay on `inputs`, and return a copy of the function's output, if it has one."""
        for static_input, array in zip(self._inputs, inputs, strict=True):
            static_input[...] = array
        self.launch()
        return None if self._output is None else self._output.copy()


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Pause the collector. It may free GPU memory, which synchronizes and so breaks a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def measure_gpu_seconds(cupy: Any, work: Callable[[], Array]) -> float:
    """Return the median GPU time of `work`, timed in a graph to exclude launch overhead."""

    def repeat_work() -> None:
        for _ in range(TIMING_REPEATS):
            work()

    graph, stream, events = Graph(cupy, repeat_work, []), cupy.cuda.get_current_stream(), []
    cupy.cuda.runtime.deviceSynchronize()
    for _ in range(1 + TIMING_ROUNDS):  # the first warms up
        graph.launch()
        events.append(stream.record())
    stream.synchronize()
    milliseconds: float = statistics.median(map(cupy.cuda.get_elapsed_time, events, events[1:]))
    return milliseconds / 1e3 / TIMING_REPEATS
