"""The kernel launcher, which validates arguments against a kernel's signature and encodes them.

CuPy checks nothing: it passes a Python int as 64 bits and a strided array as its first address,
and leaves missing arguments undefined.
"""

import functools
import operator
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda import compiler as sources
from scratchnet.backends.cuda.compiler import Compiler, Kernel, Parameter
from scratchnet.backends.types import Array
from scratchnet.errors import TooLargeError

SCALAR_TYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(np.bool_),
    "Half": np.dtype(np.float16),
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    "int": np.dtype(np.int32),
    "long long": np.dtype(np.int64),
    "unsigned": np.dtype(np.uint32),
    "unsigned char": np.dtype(np.uint8),
    "unsigned short": np.dtype(np.uint16),
}
_TYPE_NAMES = {dtype: name for name, dtype in SCALAR_TYPES.items()}
_ACCEPTED_TYPES = {"b": (bool, np.bool_), "f": Real, "i": Integral, "u": Integral}  # by dtype.kind

MAX_LOAD_BYTES = 16
MAX_ELEMENT_COUNT = 2**31 - 2**24  # kernels index with an int, and their last block may overshoot
NULL = bytes(8)
DEFAULT_SHARED_BYTES = 32 * 1024  # dynamic shared memory that needs no opt-in, beside static

type Encoder = Callable[[Any], bytes]


class FastDivmod(NamedTuple):
    """Division by `value` as a multiplication and a shift, after Granlund and Montgomery."""

    value: int
    multiplier: int
    shift: int

    @classmethod
    def from_divisor(cls, value: int) -> "FastDivmod":
        """Precompute the multiplier and shift that divide by the positive integer `value`."""
        if value < 1:
            raise ValueError(f"expected a positive divisor, got {value}")
        shift = (value - 1).bit_length()
        return cls(value, 2**32 * (2**shift - value) // value + 1, shift)


class EncoderFactory(NamedTuple):
    """Creates the functions that validate one kernel instance's arguments and encode them as bytes.

    An encoder raises TypeError, ValueError or OverflowError for an invalid argument.
    """

    file: str
    template: Mapping[str, Any]
    array_type: Any
    device: int

    def create_encoder(self, parameter: Parameter) -> Encoder:
        """Return the encoder for `parameter`: a pointer, a scalar, a struct or a list."""
        if parameter.is_pointer:
            return self._create_pointer_encoder(parameter)
        if parameter.type in SCALAR_TYPES or parameter.type == "FastDivmod":
            return functools.partial(_encode_scalar, parameter.type)
        fields = sources.parse_struct(self.file, parameter.type)
        dtype = _get_dtype(self.file, parameter)
        if fields[0].length:
            return self._create_list_encoder(fields[0], dtype)
        names, encoders = dtype.names, [*map(self.create_encoder, fields)]
        ends = [*(dtype.fields[name][1] for name in names[1:]), dtype.itemsize]
        sizes = [end - dtype.fields[name][1] for name, end in zip(names, ends, strict=True)]
        pack = struct.Struct("".join(f"{size}s" for size in sizes)).pack  # it pads with zeros

        def encode_struct(value: Any) -> bytes:
            if getattr(value, "_fields", None) != names:
                raise TypeError(
                    f"expected a {parameter.type} with the fields {names}, got {value!r}"
                )
            return pack(*map(operator.call, encoders, value))

        return encode_struct

    def _create_list_encoder(self, items: Parameter, dtype: Any) -> Encoder:
        """Return an encoder from a list to a struct of `items[capacity]` and their `count`."""
        (capacity,), items_size = dtype["items"].shape, dtype["items"].itemsize
        pack = struct.Struct(f"{items_size}s{dtype.itemsize - items_size}s").pack
        encode_item = self.create_encoder(items)

        def encode_list(values: Any) -> bytes:
            if not 0 < len(values) <= capacity:
                raise ValueError(f"expected 1 to {capacity} items, got {len(values)}")
            return pack(b"".join(map(encode_item, values)), _encode_scalar("int", len(values)))

        return encode_list

    def _create_pointer_encoder(self, parameter: Parameter) -> Encoder:
        """Return an encoder that checks an array's device, dtype, layout, alignment and size."""
        template, array_type, device = self.template, self.array_type, self.device
        dtype = SCALAR_TYPES[template.get(parameter.type, parameter.type)]
        vector_size = int(template.get(parameter.vector_size, parameter.vector_size))
        alignment = min(vector_size * dtype.itemsize, MAX_LOAD_BYTES)

        def encode_pointer(array: Array) -> bytes:
            if array is None and parameter.is_optional:
                return NULL
            if not isinstance(array, array_type) or (memory := array.data).device_id != device:
                raise TypeError(f"{type(array).__name__} is not an array on cuda:{device}")
            if array.dtype != dtype:
                raise TypeError(f"expected {dtype}, got {array.dtype}")
            if not array.flags.c_contiguous:
                raise ValueError("the array is not contiguous")
            if memory.ptr % alignment:
                raise ValueError(f"the array is not aligned for vectors of {vector_size}")
            if vector_size > 1 and array.shape[-1] % vector_size:
                raise ValueError(
                    f"rows of {array.shape[-1]} are not whole vectors of {vector_size}"
                )
            if array.size > MAX_ELEMENT_COUNT:
                raise TooLargeError(
                    f"An array of {array.shape} has over {MAX_ELEMENT_COUNT:,} values, which is "
                    "the limit of a GPU kernel: use a smaller batch."
                )
            return struct.pack("Q", memory.ptr)

        return encode_pointer


@functools.lru_cache(maxsize=4096, typed=True)
def _encode_scalar(type_name: str, value: Any) -> bytes:
    """Return the bytes of `value` as the C++ type `type_name`, such as "int" or "FastDivmod"."""
    if type_name == "FastDivmod":
        (divisor,) = struct.unpack("i", _encode_scalar("int", value))
        return struct.pack("iIi", *FastDivmod.from_divisor(divisor))
    dtype = SCALAR_TYPES[type_name]
    if not isinstance(value, _ACCEPTED_TYPES[dtype.kind]):  # type: ignore[arg-type]
        raise TypeError(f"expected {type_name}, got {type(value).__name__}")
    number = int(value) if dtype.kind in "iu" else value  # so that an overflow raises
    return bytes(dtype.type(number).tobytes())


def _get_dtype(file: str, parameter: Parameter) -> Any:
    """Return the NumPy dtype that has the memory layout of `parameter`."""
    if parameter.is_pointer:
        return np.dtype(np.uint64)
    if parameter.type in SCALAR_TYPES:
        return SCALAR_TYPES[parameter.type]
    fields = [
        (f.name, _get_dtype(file, f), (sources.get_constant(file, f.length),) if f.length else ())
        for f in sources.parse_struct(file, parameter.type)
    ]
    return np.dtype(fields, align=True)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass
class _KernelInstance:
    """A loaded kernel with fixed template arguments, and the encoders of its parameters."""

    function: Any
    threads: int
    encoders: list[Encoder]
    max_shared_bytes: int = DEFAULT_SHARED_BYTES


class Launcher:
    """Launches the kernels in `kernels/` by name, on GPU `device`. No other code launches any."""

    def __init__(self, cupy: Any, device: int, compiler: Compiler) -> None:
        self.cupy, self.device, self.compiler = cupy, device, compiler
        self._instances: dict[tuple[Any, ...], _KernelInstance] = {}

    def __call__(
        self, name: str, grid: tuple[int, ...], /, shared_bytes: int = 0, **arguments: Any
    ) -> None:
        """Launch kernel `name` on the current stream, compiling it on first use.

        Args:
            grid: The number of blocks along one to three axes.
            shared_bytes: The dynamic shared memory of each block.
            **arguments: The kernel's arguments and template arguments, except element types,
                which are deduced from the arrays. A struct is a named tuple with its fields, a
                `FastDivmod` is an int, and a struct of `items` and their `count` is a list.

        Raises:
            TypeError: An argument is missing, unknown or invalid for the signature.
        """
        kernel = sources.parse_kernels()[name]
        key = name, *_get_template_arguments(kernel, arguments)
        if key not in self._instances:
            self._instances[key] = self._load_instance(kernel, key[1:])
        instance, values = self._instances[key], []
        for parameter, encode in zip(kernel.parameters, instance.encoders, strict=True):
            value = arguments[parameter.name]
            try:
                encoded = encode(value)
            except (TypeError, ValueError, OverflowError) as error:
                raise TypeError(f"{name}, argument {parameter.name}: {error}") from None
            # CuPy passes the bytes of a NumPy array of one element by value.
            is_array = parameter.is_pointer and encoded is not NULL
            values.append(
                value if is_array else np.frombuffer(encoded, _get_bytes_dtype(len(encoded)))
            )
        if not 1 <= len(grid) <= 3 or min(grid) < 1 or max(grid[1:], default=1) > 65535:
            raise ValueError(f"{name} can't be launched on a grid of {grid}")
        if shared_bytes > instance.max_shared_bytes:
            instance.function.max_dynamic_shared_size_bytes = shared_bytes
            instance.max_shared_bytes = shared_bytes
        instance.function(grid, (instance.threads,), tuple(values), shared_mem=shared_bytes)

    def for_each(self, name: str, count: int, /, **arguments: Any) -> None:
        """Launch kernel `name` with a thread for each of `count` items, and pass it `count`."""
        if count:
            threads = sources.parse_kernels()[name].threads
            assert threads is not None
            self(name, (ceil_div(count, threads),), count=count, **arguments)

    def _load_instance(self, kernel: Kernel, values: tuple[Any, ...]) -> _KernelInstance:
        """Compile and load `kernel` with the template arguments `values`."""
        template = dict(zip(kernel.template, values, strict=True))
        for name, choices in kernel.template.items():
            if choices and template[name] not in choices:
                raise TypeError(
                    f"{kernel.name} is compiled for {name} in {choices}, not {template[name]}"
                )
        factory = EncoderFactory(kernel.file, template, self.cupy.ndarray, self.device)
        return _KernelInstance(
            self.compiler.load_function(kernel.file, kernel.format_instance(values)),
            kernel.threads or template["Tile"].threads,
            [*map(factory.create_encoder, kernel.parameters)],
        )


def _get_template_arguments(kernel: Kernel, arguments: dict[str, Any]) -> list[Any]:
    """Check that `arguments` has exactly the declared names, and return the template's values."""
    names, deduced = _get_argument_names(kernel)
    if names != arguments.keys():
        missing, unknown = sorted(names - arguments.keys()), sorted(arguments.keys() - names)
        raise TypeError(f"{kernel.name}: missing arguments {missing}, unknown arguments {unknown}")
    return [
        _TYPE_NAMES.get(getattr(arguments[deduced[name]], "dtype", np.dtype(object)))
        if name in deduced
        else arguments[name]
        for name in kernel.template
    ]


@functools.cache
def _get_argument_names(kernel: Kernel) -> tuple[set[str], dict[str, str]]:
    """Return the required keywords, and the parameter that each element type is deduced from."""
    deduced = {p.type: p.name for p in reversed(kernel.parameters) if p.type in kernel.template}
    return {*(p.name for p in kernel.parameters), *kernel.template} - deduced.keys(), deduced


@functools.cache
def _get_bytes_dtype(byte_count: int) -> np.dtype[Any]:
    """Return the NumPy dtype of `byte_count` opaque bytes."""
    return np.dtype((np.void, byte_count))
