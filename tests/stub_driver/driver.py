"""A stub of the CUDA runtime and driver, for an H100. It logs work, and checks stream captures."""

import ctypes
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

MEMORY_BYTES = 80 * 2**30
MAX_SHARED_BYTES, DEFAULT_SHARED_BYTES = 227 * 1024, 48 * 1024
PROPERTIES = {
    "name": b"Stubbed H100", "major": 9, "minor": 0, "multiProcessorCount": 132,
    "sharedMemPerBlockOptin": MAX_SHARED_BYTES, "sharedMemPerMultiprocessor": 228 * 1024,
}  # fmt: skip
ATTRIBUTES = {16: 132, 75: 9, 76: 0, 97: MAX_SHARED_BYTES}  # by cudaDeviceAttr
COPY_KINDS = {1: "upload", 2: "download"}  # by cudaMemcpyKind; any other is on the device
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # a CUfunction_attribute


class Operation(NamedTuple):
    kind: str  # kernel, memset, copy, upload, download, graph or wait
    name: str = ""  # of a kernel
    nodes: tuple["Operation", ...] = ()  # of a graph


@dataclass(eq=False)
class Capture:
    """`clocks[stream]` counts, for each stream, the operations that precede `stream`'s next."""

    origin: int
    nodes: list[Operation] = field(default_factory=list)
    clocks: dict[int, Counter] = field(default_factory=lambda: defaultdict(Counter))


class StubDriver:
    """`log` has the operations outside captures, and `errors` has what a GPU would reject.

    A function that C calls cannot raise, so an error is only recorded.
    """

    def __init__(self):
        self.log, self.errors = [], []
        self._handles, self._next_address = itertools.count(1000), 2**40
        self._allocations, self._host_buffers, self._graphs = {}, {}, {}
        self._captures, self._captured_events = {}, {}  # by stream, and by event
        self._kernel_names, self._shared_limits = {}, {}

    def get_runtime_functions(self):
        constants = {
            "getDevice": 0, "getDeviceCount": 1, "getDeviceProperties": PROPERTIES,
            "driverGetVersion": 13000, "runtimeGetVersion": 13000, "eventQuery": 0,
            "eventElapsedTime": 1.0, "pointerGetMemoryType": 0,
        }  # fmt: skip
        ignored = (
            "setDevice", "_ensure_context", "streamDestroy", "eventDestroy", "graphDestroy",
            "graphExecDestroy", "graphUpload",
        )  # fmt: skip
        constructors = (
            "streamCreate", "streamCreateWithFlags", "streamCreateWithPriority",
            "eventCreateWithFlags",
        )  # fmt: skip
        waits = "deviceSynchronize", "streamSynchronize", "eventSynchronize"
        return {
            **{name: _return_constant(value) for name, value in constants.items()},
            **dict.fromkeys(ignored, _return_constant(None)),
            **dict.fromkeys(constructors, self.create_handle),
            **dict.fromkeys(waits, self.synchronize),
            "deviceGetAttribute": lambda attribute, device: ATTRIBUTES.get(attribute, 0),
            "memGetInfo": lambda: (MEMORY_BYTES - sum(self._allocations.values()), MEMORY_BYTES),
            "malloc": self.allocate,
            "free": self.free,
            "hostAlloc": self.allocate_pinned,
            "freeHost": self.free_pinned,
            "memcpy": self.copy,
            "memcpyAsync": self.copy,
            "memsetAsync": lambda *arguments: self.enqueue(arguments[-1], Operation("memset")),
            "eventRecord": self.record_event,
            "streamWaitEvent": self.wait_for_event,
            "streamBeginCapture": self.begin_capture,
            "streamEndCapture": self.end_capture,
            "streamIsCapturing": lambda stream: stream in self._captures,
            "graphInstantiate": lambda graph: graph,
            "graphLaunch": lambda graph, stream: self.enqueue(stream, self._graphs[graph]),
        }

    def get_driver_functions(self):
        return {
            "moduleLoad": self.load_module,
            "moduleLoadData": self.create_handle,
            "moduleUnload": _return_constant(None),
            "moduleGetFunction": self.get_function,
            "funcSetAttribute": self.set_function_attribute,
            "launchKernel": self.launch_kernel,
        }

    def require(self, condition, error):
        if not condition:
            self.errors.append(error)

    def create_handle(self, *arguments):
        return next(self._handles)

    def allocate(self, byte_count):
        address = self._next_address
        self._next_address += -(-byte_count // 512) * 512
        self._allocations[address] = byte_count
        return address

    def free(self, address):
        self.require(not self._captures, "a free during a capture")
        del self._allocations[address]

    def allocate_pinned(self, byte_count, flags):
        buffer = ctypes.create_string_buffer(byte_count)
        self._host_buffers[ctypes.addressof(buffer)] = buffer
        return ctypes.addressof(buffer)

    def free_pinned(self, address):
        self.require(not self._captures, "a free during a capture")
        del self._host_buffers[address]

    def synchronize(self, *handle):
        self.require(not self._captures, "a wait during a capture")
        self.log.append(Operation("wait"))

    def copy(self, target, source, byte_count, kind, stream=0):
        kind = COPY_KINDS.get(kind, "copy")
        self.require(kind == "copy" or not self._captures, "a host copy during a capture")
        if kind == "download":
            ctypes.memset(target, 0, byte_count)
        self.enqueue(stream, Operation(kind))

    def enqueue(self, stream, operation):
        if capture := self._captures.get(stream):
            capture.nodes.append(operation)
            capture.clocks[stream][stream] += 1
        else:
            self.require(not self._captures, f"a {operation.kind} on a stream outside the capture")
            self.log.append(operation)

    def begin_capture(self, stream, mode=None):
        self.require(stream not in self._captures, "a capture within a capture")
        self._captures[stream] = Capture(stream)

    def record_event(self, event, stream):
        self._captured_events.pop(event, None)
        if capture := self._captures.get(stream):
            self._captured_events[event] = capture, capture.clocks[stream].copy()

    def wait_for_event(self, stream, event, flags=0):
        """A stream that waits for a captured event joins that capture."""
        if event not in self._captured_events:
            self.require(stream not in self._captures, "a capture waits for an event outside it")
            return
        capture, clock = self._captured_events[event]
        if self._captures.get(capture.origin) is capture:
            self._captures[stream] = capture
            capture.clocks[stream] |= clock
        else:
            self.errors.append("a wait for an event of a capture that has ended")

    def end_capture(self, stream):
        capture, graph = self._captures.get(stream, Capture(0)), self.create_handle()
        self.require(capture.origin == stream, "a capture ends on a stream that did not begin it")
        is_joined = capture.clocks[stream].total() == len(capture.nodes)
        self.require(is_joined, "a capture ends with work on a stream that was not joined")
        self._captures = {key: c for key, c in self._captures.items() if c is not capture}
        self._graphs[graph] = Operation("graph", nodes=tuple(capture.nodes))
        return graph

    def load_module(self, path):
        self.require(Path(path).is_file(), f"a module is loaded from a missing file, {path}")
        return self.create_handle()

    def get_function(self, module, name):
        self._kernel_names[function := self.create_handle()] = name
        return function

    def set_function_attribute(self, function, attribute, value):
        if attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES:
            self._shared_limits[function] = min(value, MAX_SHARED_BYTES)

    def launch_kernel(self, function, *arguments):
        *sizes, shared_bytes, stream, _, _ = arguments  # the grid's three sizes, then the block's
        name, limit = self._kernel_names[function], self._shared_limits.get(function)
        is_valid = min(sizes) > 0 and max(sizes[1:3]) < 2**16 and max(sizes[3:]) <= 1024
        self.require(is_valid, f"{name} has a grid and block of {sizes}")
        fits = shared_bytes <= (limit or DEFAULT_SHARED_BYTES)
        self.require(fits, f"{name} has {shared_bytes} bytes of shared memory, over its limit")
        self.enqueue(stream, Operation("kernel", name))


def _return_constant(value):
    return lambda *arguments: value
