"""A fake `cupy` module, whose kernels run on the emulator."""

import functools
import itertools
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.emulator import arrays, compiler, memory, nvrtc, streams
from tests.emulator.arrays import ndarray, unwrap, wrap_function

STREAM_NAMES = "Stream", "Event", "get_current_stream", "get_elapsed_time"
SHARED_KIB = {61: 48, 75: 64, 80: 163, 86: 99, 90: 227, 120: 99}  # for a block, by architecture
VALUE_TYPES = np.ndarray, np.generic, int, float
MEMORY_NAMES = "MemoryPointer", "UnownedMemory", "using_allocator"


def asarray(a, dtype=None, *, blocking=False):
    if isinstance(a, ndarray):
        return a.astype(dtype or a.dtype, copy=False)
    array = arrays.empty_like(host := np.array(a, dtype))
    if host.ndim == 0:  # CuPy passes one number to a kernel, and doesn't wait even if asked to
        array.fill(host[()])
        return array
    array.set(host)
    if blocking:
        streams.get_current_stream().synchronize()
    return array


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)


def empty(shape, dtype=float):
    return arrays.empty_like(np.empty(shape, dtype))


def add_at(a, indices, b):
    if a.dtype.kind != "f" and a.dtype.name not in ("int32", "int64", "uint32", "uint64"):
        raise TypeError(f"cupy.add.at doesn't support {a.dtype}")
    operands = unwrap(a), arrays.unwrap_index(indices), unwrap(b)
    arrays.submit_write(functools.partial(np.add.at, *operands), operands)


def encode_argument(argument):
    """Return the bytes of `argument` as CuPy passes them, regardless of the kernel's signature."""
    if isinstance(argument, ndarray):
        return argument.data.ptr.to_bytes(8, sys.byteorder)
    if not isinstance(argument, VALUE_TYPES) or (value := np.asarray(argument)).size != 1:
        raise TypeError(f"Unsupported kernel argument: {type(argument)}")
    return value.tobytes()  # Python's numbers become 64 bits wide


def find_arrays(struct):
    """Return the arrays whose addresses are among the 64-bit words of the bytes `struct`."""
    words = set(memoryview(struct)[: len(struct) // 8 * 8].cast("Q"))
    candidates = map(arrays.by_address.get, words)
    return [array for array in candidates if array is not None]


class Kernel:
    """A fake `cupy.RawKernel`, which g++ builds when it first runs."""

    def __init__(self, device, name, load_function):
        self._device, self._name, self._load_function = device, name, load_function
        self.max_dynamic_shared_size_bytes = 48 * 1024

    def __call__(self, grid, block, args, *, shared_mem=0):
        if not all(isinstance(part, tuple) for part in (grid, block, args)):
            raise TypeError("grid, block and args are tuples")
        if not shared_mem <= self.max_dynamic_shared_size_bytes <= self._device.max_shared_bytes:
            raise compiler.KernelFault("too much dynamic shared memory")
        values = [encode_argument(argument) for argument in args]
        operands = []
        for argument, value in zip(args, values, strict=True):
            if isinstance(argument, ndarray):
                operands.append(unwrap(argument))
            elif len(value) >= 8:
                operands += find_arrays(value)

        def work():
            seed = next(self._device.seeds)
            compiler.launch(self._load_function, grid, block, values, seed, shared_mem)
            allocations = set(map(memory.find_allocation, operands))
            if not all(allocation.has_intact_margins() for allocation in allocations):
                raise compiler.KernelFault("a write just outside an array")

        work.kernel_name, work.grid = self._name, grid  # for `dry_run`
        streams.submit(work, operands)


class Device:
    """`seed` decides the order in which blocks and threads run. No result may depend on it."""

    def __init__(self, architecture, seed):
        self.architecture = architecture
        self.max_shared_bytes = 1024 * SHARED_KIB[architecture]
        self.seeds = itertools.count(seed << 16 | 1)

    def get_properties(self, device):
        if device != 0:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        major, minor = divmod(self.architecture, 10)
        return {
            "name": b"Emulated sm_%d" % self.architecture,
            "major": major,
            "minor": minor,
            "sharedMemPerBlockOptin": self.max_shared_bytes,
        }

    def select(self, device):
        return SimpleNamespace(use=lambda: self.get_properties(device))

    def load_module(self, code=None, *, path=None, name_expressions=()):
        if path:
            code, name_expressions = nvrtc.read_image(path)

        def load_function(name):
            return compiler.compile_kernels(code, tuple(name_expressions), self.architecture)[name]

        return SimpleNamespace(
            get_function=lambda name: Kernel(self, name, lambda: load_function(name))
        )


def create_fake_cupy(architecture=80, seed=0):
    """Return a module with those parts of CuPy that scratchnet uses, and no others."""
    compiler.require_compiler()
    cupy, device = ModuleType("cupy"), Device(architecture, seed)
    for name, keywords in arrays.FUNCTIONS.items():
        setattr(cupy, name, wrap_function(getattr(np, name), keywords))
    for name in arrays.UFUNCS:
        setattr(
            cupy, name, wrap_function(getattr(np, name), arrays.UFUNC_KEYWORDS, elementwise=True)
        )
    cupy.add.at = add_at
    cupy.ndarray, cupy.asarray, cupy.asnumpy, cupy.empty = ndarray, asarray, asnumpy, empty
    cupy.lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=wrap_function(as_strided)))
    cupy.RawModule = device.load_module
    runtime = SimpleNamespace(
        getDeviceProperties=device.get_properties,
        driverGetVersion=lambda: 13000,
        deviceSynchronize=streams.synchronize_all,
        memGetInfo=lambda: (memory.budget.capacity - memory.budget.used, memory.budget.capacity),
    )
    cupy.cuda = SimpleNamespace(
        Device=device.select,
        nvrtc=nvrtc.API,
        runtime=runtime,
        **{name: getattr(streams, name) for name in STREAM_NAMES},
        **{name: getattr(memory, name) for name in MEMORY_NAMES},
    )
    cupy.get_default_memory_pool = lambda: memory.DEFAULT_POOL
    return cupy
