"""Streams, events and graphs. Work runs immediately, and raises where a GPU would race or fail."""

import threading
import time
from types import SimpleNamespace

from tests.emulator import memory
from tests.emulator.compiler import KernelFault

traffic = SimpleNamespace(uploads=0, downloads=0, launches=0, bytes=0)
"""Running counts: host-device copies; kernels and array operations, and their operands' bytes."""

_thread_state = threading.local()
_streams = []


class Stream:
    def __init__(self, non_blocking=False):
        self._recording = None
        self._is_invalidated = False
        self._forks = []  # side streams of its capture that have not joined
        self._queued = self._awaited = 0  # work items, and how many the host has waited for
        _streams.append(self)

    def __enter__(self):
        _get_stream_stack().append(self)
        return self

    def __exit__(self, *error):
        _get_stream_stack().pop()

    def begin_capture(self):
        if self is _DEFAULT_STREAM or self.is_capturing():
            raise RuntimeError("cannot capture on the default stream, or twice at once")
        self._recording, self._is_invalidated = [], False

    def is_capturing(self):
        return self._recording is not None

    def end_capture(self):
        recording, self._recording = self._recording, None
        if self._forks:
            for side in self._forks:
                side._recording = None
            self._forks = []
            raise RuntimeError("cudaErrorStreamCaptureUnjoined")
        if recording is None or self._is_invalidated:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        return Graph(recording)

    def record(self, event=None):
        event = event or Event()
        event._position = self, self._queued, time.perf_counter()
        return event

    def wait_event(self, event):
        """Fork from a capture, or join it. A branch runs at its join: as late as a GPU may."""
        other = event._position[0]
        if not other.is_capturing():
            raise NotImplementedError("only waits inside a capture are emulated")
        if self.is_capturing():
            self._forks.remove(other)
            self._recording += other._recording
            other._recording = None
        else:
            other._forks.append(self)
            self._recording = []

    def synchronize(self):
        self._await(self._queued)

    def _await(self, count):
        if self.is_capturing():
            self._is_invalidated = True
            raise RuntimeError("cudaErrorStreamCaptureUnsupported: a capturing stream can't wait")
        self._awaited = max(self._awaited, count)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._has_timing = not disable_timing
        self._position = None  # once recorded: the stream, its work count and the time

    def synchronize(self):
        stream, count, _ = self._position
        stream._await(count)


class Graph:
    """As on a GPU, it refers to its arrays by address, and does not keep them allocated."""

    def __init__(self, recording):
        self._recording = recording

    def launch(self):
        for node in self._recording:
            submit(*node)


_DEFAULT_STREAM = Stream()


def _get_stream_stack():
    return vars(_thread_state).setdefault("stack", [_DEFAULT_STREAM])


def get_current_stream():
    return _get_stream_stack()[-1]


def get_elapsed_time(start_event, end_event):
    if not all(
        e._has_timing and e._position[1] <= e._position[0]._awaited
        for e in (start_event, end_event)
    ):
        raise RuntimeError("an event has no timing, or may not have happened yet")
    return 1e3 * (end_event._position[2] - start_event._position[2])


def synchronize_all():
    for stream in _streams:
        stream.synchronize()


def forbid_in_capture(operations, error_type=RuntimeError):
    if get_current_stream().is_capturing():
        raise error_type(f"the current stream is capturing, so {operations} are disallowed")


def count_upload():
    forbid_in_capture("H2D transfers")
    traffic.uploads += 1


def count_download():
    forbid_in_capture("D2H transfers")
    get_current_stream().synchronize()
    traffic.downloads += 1


def submit(work, operands, launches=1):
    """Run `work` on the current stream, or capture it. `operands` are the NumPy arrays it uses."""
    stream = get_current_stream()
    if stream.is_capturing():
        stream._recording.append((work, operands, launches))
        return
    stream._queued += 1
    for allocation in filter(None, map(memory.find_allocation, operands)):
        if allocation.owner() is None:
            raise KernelFault("a graph used an array that has been freed")
        allocation.first_use = allocation.first_use or (stream, stream._queued)
        other, count = allocation.first_use
        if other is not stream and count > other._awaited:
            raise KernelFault("an array was used on one stream while another may yet fill it")
    traffic.launches += launches
    traffic.bytes += launches * sum(operand.nbytes for operand in operands)
    work()
