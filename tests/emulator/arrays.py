"""A fake `cupy.ndarray`, which computes with NumPy and rejects what CuPy rejects.

The tables below list the CuPy functions that scratchnet may call, each with its allowed
keywords. `test_real_cupy.py` checks every entry against the real package; add entries as needed.
"""

import functools
import operator
import weakref
from types import SimpleNamespace

import numpy as np

from tests.emulator import memory, streams

REDUCTION = "axis dtype out keepdims"
REDUCTION_WITHOUT_DTYPE = "axis out keepdims"
METHODS = {
    "all": REDUCTION_WITHOUT_DTYPE,
    "any": REDUCTION_WITHOUT_DTYPE,
    "argmax": "axis keepdims",
    "argmin": "axis keepdims",
    "astype": "order copy",
    "clip": "min max out",
    "copy": "order",
    "cumsum": "axis dtype",
    "fill": "",
    "max": REDUCTION_WITHOUT_DTYPE,
    "mean": REDUCTION,
    "min": REDUCTION_WITHOUT_DTYPE,
    "prod": REDUCTION,
    "ravel": "",
    "repeat": "axis",
    "reshape": "",
    "squeeze": "axis",
    "std": f"{REDUCTION} ddof",
    "sum": REDUCTION,
    "swapaxes": "",
    "take": "",
    "transpose": "",
    "var": f"{REDUCTION} ddof",
    "view": "dtype",
}
FUNCTIONS = {
    "all": REDUCTION_WITHOUT_DTYPE,
    "any": REDUCTION_WITHOUT_DTYPE,
    "arange": "dtype",
    "argmax": "axis keepdims",
    "argsort": "axis kind",
    "ascontiguousarray": "dtype",
    "broadcast_to": "",
    "clip": "out",
    "concatenate": "axis",
    "copyto": "casting",
    "empty_like": "dtype",
    "expand_dims": "axis",
    "full": "dtype",
    "full_like": "dtype",
    "matmul": "out",
    "max": REDUCTION_WITHOUT_DTYPE,
    "mean": REDUCTION,
    "moveaxis": "",
    "ones": "dtype",
    "ones_like": "dtype",
    "pad": "mode",
    "split": "axis",
    "stack": "axis",
    "sum": REDUCTION,
    "take_along_axis": "axis",
    "tile": "",
    "where": "",
    "zeros": "dtype",
    "zeros_like": "dtype",
}
UFUNCS = (  # noqa: SIM905
    "abs add arccos arcsin arctan arctan2 ceil cos cosh divide equal exp expm1 floor greater "
    "isfinite isnan less log log10 log1p log2 logical_and logical_not maximum minimum multiply "
    "negative power rint sign sin sinh sqrt square subtract tan tanh trunc"
).split()
UFUNC_KEYWORDS = "out dtype"
ATTRIBUTES = ("dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size", "strides")
BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
OTHER_OPERATORS = "lt le gt ge eq ne neg pos abs invert"

SEQUENCE_TYPES = list, tuple  # faster in `isinstance` than a union that is built at each call
IN_PLACE_FUNCTIONS = ("fill", "copyto")  # they change their first argument
CUBLAS_FUNCTIONS = ("matmul", "__matmul__", "__rmatmul__")  # on cuBLAS
CONCATENATIONS = ("concatenate", "stack")  # of over eight arrays, they upload a table of addresses

by_address = weakref.WeakValueDictionary()
"""The arrays whose `data` was read, so that a launch can resolve the pointers inside a struct."""

observers = []
"""Each is called with the name of every operation for which CuPy would use the device."""


def unwrap(value):
    """Replace device arrays by their NumPy arrays, and raise TypeError for host arrays."""
    if isinstance(value, ndarray):
        return value._array
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    if isinstance(value, SEQUENCE_TYPES):
        return type(value)(map(unwrap, value))
    return value


def list_operands(value):
    """Return the NumPy arrays among unwrapped arguments."""
    if isinstance(value, SEQUENCE_TYPES):
        return [array for item in value for array in list_operands(item)]
    return [value] if isinstance(value, np.ndarray) else []


def empty_like(array):
    """Return a poisoned device array with the shape, dtype and memory order of NumPy's `array`."""
    if array.dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {array.dtype}")
    owner = memory.allocate(array.nbytes)
    allocation, strides = owner._allocation, np.empty_like(array).strides
    if streams.get_current_stream().is_capturing():  # so that each replay finds it poisoned again
        streams.submit(allocation.poison, [allocation.get_contents()], launches=0)
    return ndarray(np.ndarray(array.shape, array.dtype, allocation, allocation.start, strides))


def wrap_view(result):
    """Wrap `result` if it is a view of device memory, or a list of views; otherwise return None."""
    if isinstance(result, SEQUENCE_TYPES):
        return type(result)(map(wrap_view, result))
    return ndarray(result) if memory.find_allocation(result) is not None else None


def compute_on_device(compute, sources):
    """Return the result of `compute` on the device. As in CuPy, a scalar becomes a 0-d array."""
    with np.errstate(all="ignore"):  # a GPU overflows with no warning
        result = compute()
    if not isinstance(result, (np.ndarray, np.generic, list, tuple)):
        return result
    if (view := wrap_view(result)) is not None:
        return view
    target = (array := empty_like(np.asarray(result)))._array
    is_replayed = streams.get_current_stream().is_capturing()
    submit_write(
        lambda: np.copyto(target, compute() if is_replayed else result), [*sources, target], compute
    )
    return array


def submit_write(work, sources, operation=None):
    """Submit `work`. `operation`, by default `work` itself, is a partial of a NumPy function."""
    for observer in observers:
        observer((operation or work).func.__name__)
    streams.submit(np.errstate(all="ignore")(work), list_operands(sources))


def wrap_function(function, keywords="", *, elementwise=False, is_in_place=False):
    """Wrap a NumPy function so that it takes and returns device arrays, and only `keywords`."""
    name, allowed = function.__name__, set(keywords.split())

    def call(*arguments, **options):
        if unknown := options.keys() - allowed:
            raise TypeError(f"{name} is not known to take {sorted(unknown)} in CuPy")
        if elementwise and any(isinstance(argument, SEQUENCE_TYPES) for argument in arguments):
            raise TypeError("Unsupported type: a sequence")
        if name in CUBLAS_FUNCTIONS:
            streams.forbid_in_capture("cuBLAS calls", NotImplementedError)
        if name == "argsort":
            streams.forbid_in_capture("Thrust's sorts", RuntimeError)
        if name in CONCATENATIONS and len(arguments[0]) > 8:
            streams.count_upload()
        positional, named = (
            unwrap(arguments),
            {key: unwrap(value) for key, value in options.items()},
        )
        work, sources = (
            functools.partial(function, *positional, **named),
            [positional, [*named.values()]],
        )
        if not (is_in_place or name in IN_PLACE_FUNCTIONS or options.get("out") is not None):
            return compute_on_device(work, sources)
        submit_write(work, sources)
        return arguments[0] if is_in_place else options.get("out")

    return call


def unwrap_index(index):
    """CuPy uploads an index that is on the host, and waits to count a mask."""
    if isinstance(index, tuple):
        return tuple(unwrap_index(part) for part in index)
    if isinstance(index, np.ndarray | list):
        streams.count_upload()
        return index
    if isinstance(index, ndarray) and index.dtype == bool:
        streams.count_download()
    return unwrap(index)


class ndarray:
    __slots__ = ("_array", "_owner", "_pointer")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, array):
        self._array, self._owner = array, memory.find_allocation(array).holder()
        self._pointer = None

    @property
    def data(self):
        self._pointer = self._pointer or SimpleNamespace(ptr=self._array.ctypes.data, device_id=0)
        if by_address.get(self._pointer.ptr) is not self._array:
            by_address[self._pointer.ptr] = self._array
        return self._pointer

    @property
    def T(self):
        return ndarray(self._array.T)

    @property
    def mT(self):
        return ndarray(self._array.mT)

    def get(self):
        streams.submit(lambda: None, [self._array], launches=0)
        streams.count_download()
        return self._array.copy()

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError("Only a numpy.ndarray of the same dtype can be set")
        if arr.shape != self.shape:
            raise ValueError("Shape mismatch")
        streams.count_upload()
        streams.submit(lambda: np.copyto(self._array, arr), [self._array], launches=0)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __repr__(self):
        return f"emulated {self._array!r}"

    def __deepcopy__(self, memo):
        return self.copy()

    def __getitem__(self, index):
        index = unwrap_index(index)
        parts = index if isinstance(index, tuple) else (index,)
        if not any(part is Ellipsis for part in parts):
            index = (*parts, ...)  # one element is a view too
        return compute_on_device(
            functools.partial(self._array.__getitem__, index), [self._array, index]
        )

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray | list | tuple):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        operands = self._array, unwrap_index(index), unwrap(value)
        submit_write(functools.partial(operator.setitem, *operands), operands)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    # NumPy dispatches `np.exp(x)` and `np.sum(x)` to CuPy's functions of the same names.

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if method != "__call__":
            return NotImplemented
        if "out" in options:
            (options["out"],) = options["out"]
        return wrap_function(ufunc, UFUNC_KEYWORDS, elementwise=True)(*inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        if function.__name__ not in FUNCTIONS:
            return NotImplemented
        return wrap_function(function, FUNCTIONS[function.__name__])(*arguments, **options)


for name in ATTRIBUTES:
    setattr(ndarray, name, property(operator.attrgetter(f"_array.{name}")))
for name, keywords in METHODS.items():
    setattr(ndarray, name, wrap_function(getattr(np.ndarray, name), keywords))
for name in [*BINARY.split(), *(f"r{name}" for name in BINARY.split()), *OTHER_OPERATORS.split()]:
    setattr(
        ndarray, f"__{name}__", wrap_function(getattr(np.ndarray, f"__{name}__"), elementwise=True)
    )
for name in BINARY.replace("matmul", "").split():
    in_place = getattr(np.ndarray, f"__i{name}__")
    setattr(ndarray, f"__i{name}__", wrap_function(in_place, elementwise=True, is_in_place=True))
