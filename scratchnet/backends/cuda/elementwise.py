"""Elementwise arithmetic, activations, dropout, casts and copies.

The operands of kernels/elementwise.cu may have any non-negative strides.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.device import CudaDevice, get_vector_size, is_supported_array
from scratchnet.backends.cuda.launcher import MAX_LOAD_BYTES, Launcher, ceil_div
from scratchnet.backends.portable.transformer import GeluApproximation
from scratchnet.backends.types import Array, BackwardFn, Shape

MAX_RANK = 4  # after adjacent axes are merged
VECTOR_SIZE = 8
GELU_OPERATIONS = {"none": "GELU", "tanh": "GELU_TANH"}
_get_constant = functools.partial(compiler.get_constant, "elementwise.cu")


class Operand(NamedTuple):
    """A strided array or a scalar, as kernels/elementwise.cu takes it."""

    halves: Array | None = None
    floats: Array | None = None
    scalar: float = 0
    stride0: int = 0
    stride1: int = 0
    stride2: int = 0
    stride3: int = 0


class Extents(NamedTuple):
    count: int  # type: ignore[assignment]
    size1: int
    size2: int
    size3: int


class Copy(NamedTuple):
    destination: Operand
    source: Operand
    extents: Extents
    first_block: int


class _StridedPlan(NamedTuple):
    operands: list[Operand]  # the output, then the inputs
    extents: Extents
    is_vectorized: bool


def has_kernel_dtype(x: Array) -> bool:
    """Return whether `x` is float16 or float32."""
    return x.dtype in (np.float16, np.float32)


def try_launch_map(launch: Launcher, operation: str, output: Array, *inputs: Array) -> bool:
    """Write `operation` of `inputs` to `output`, or return False if the kernel can't.

    `inputs` are up to three arrays or NumPy scalars that broadcast to the shape of `output`.
    """
    if (plan := _create_strided_plan(launch.cupy, output, *inputs)) is None:
        return False
    y, a, b, c = (*plan.operands, Operand(), Operand())[:4]
    vector_size = VECTOR_SIZE if plan.is_vectorized else 1
    launch(
        "map_elements", (_count_blocks(plan.extents, vector_size),), y=y, a=a, b=b, c=c,
        operation=_get_constant(operation), extents=plan.extents, VECTOR_SIZE=vector_size,
    )  # fmt: skip
    return True


def try_launch_copies(launch: Launcher, pairs: Sequence[tuple[Array, Array]]) -> bool:
    """Copy each (destination, source) pair, several in a launch, or return False and copy none."""
    plans = [plan for pair in pairs if (plan := _create_strided_plan(launch.cupy, *pair))]
    if len(plans) < len(pairs):
        return False
    vector_size = VECTOR_SIZE if all(plan.is_vectorized for plan in plans) else 1
    for start in range(0, len(plans), max_copies := _get_constant("MAX_COPIES")):
        copies, block_count = [], 0
        for (destination, source), extents, _ in plans[start : start + max_copies]:
            copies.append(Copy(destination, source, extents, block_count))
            block_count += _count_blocks(extents, vector_size)
        launch("copy_arrays", (block_count,), copies=copies, VECTOR_SIZE=vector_size)
    return True


def _count_blocks(extents: Extents, vector_size: int) -> int:
    """Return the number of thread blocks that cover `extents.count` elements."""
    per_thread = vector_size if vector_size > 1 else _get_constant("SCALARS_PER_THREAD")
    return ceil_div(extents.count, per_thread * _get_constant("THREADS"))


def _create_strided_plan(cupy: Any, output: Array, *inputs: Array) -> _StridedPlan | None:
    """Return the kernel's operands and extents, or None for an unsupported dtype or layout."""
    arrays = output, *inputs
    if not (output.size and all(map(has_kernel_dtype, arrays))):
        return None
    all_strides = tuple(get_broadcast_strides(array, output.ndim) for array in arrays)
    if (merged := _merge_axes(output.shape, all_strides)) is None:
        return None
    sizes, all_strides = merged
    operands, is_vectorized = [], sizes[-1] % VECTOR_SIZE == 0
    for array, strides in zip(arrays, all_strides, strict=True):
        if isinstance(array, np.generic):
            operands.append(Operand(scalar=float(array)))
            continue
        if strides[-1]:
            offsets = array.data.ptr, *(stride * array.itemsize for stride in strides[:-1])
            is_vectorized &= strides[-1] == 1 and math.gcd(*offsets) % MAX_LOAD_BYTES == 0
        span = view_memory_span(cupy, array)
        halves, floats = (span, None) if array.dtype == np.float16 else (None, span)
        operands.append(Operand(halves, floats, 0, *strides))
    return _StridedPlan(operands, Extents(output.size, *sizes[1:]), is_vectorized)


def view_memory_span(cupy: Any, x: Array) -> Array:
    """Return the contiguous memory that `x` spans, for the launcher. No stride may be negative."""
    if x.flags.c_contiguous:
        return x
    last_byte = sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
    return cupy.lib.stride_tricks.as_strided(x, (last_byte // x.itemsize + 1,), (x.itemsize,))


def get_broadcast_strides(x: Array, rank: int) -> Shape:
    """Return the strides of `x` in elements for `rank` axes, with 0 where it is repeated."""
    pairs = zip(x.shape, x.strides, strict=True)
    strides = [step // x.itemsize * (size > 1) for size, step in pairs]
    return (*[0] * (rank - x.ndim), *strides)


@functools.lru_cache(maxsize=4096)
def _merge_axes(
    shape: Shape, all_strides: tuple[Shape, ...]
) -> tuple[Shape, tuple[Shape, ...]] | None:
    """Coalesce adjacent axes into a shape and strides of `MAX_RANK` axes, or return None."""
    sizes: list[int] = []
    columns: list[Shape] = []  # for each axis, every operand's stride
    for size, column in zip(shape, zip(*all_strides, strict=True), strict=True):
        if min(column) < 0:
            return None
        if columns and columns[-1] == tuple(stride * size for stride in column):
            sizes[-1], columns[-1] = sizes[-1] * size, column
        elif size > 1:
            sizes.append(size)
            columns.append(column)
    if (padding := MAX_RANK - len(sizes)) < 0:
        return None
    columns[:0] = [(0,) * len(all_strides)] * padding
    return (*[1] * padding, *sizes), tuple(zip(*columns, strict=True))


class ElementwiseMixin(CudaDevice):
    def create_scalar(self, value: float, dtype: Any) -> Array:
        """Return `value` as a NumPy scalar, which kernels take by value with no upload."""
        return np.dtype(dtype).type(value)

    def copy_into(self, destination: Array, source: Array) -> None:
        broadcasts = np.broadcast_shapes(destination.shape, source.shape) == destination.shape
        if not (broadcasts and try_launch_copies(self.launch, [(destination, source)])):
            super().copy_into(destination, source)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else self.make_contiguous(x, dtype)

    def reshape(self, x: Array, shape: Shape) -> Array:
        """Return a view if `x` is contiguous, or its last axis is split, as into heads.

        Otherwise it is copied here, once, since most kernels would each copy it.
        """
        splits_last_axis = len(shape) > x.ndim and tuple(shape[: x.ndim - 1]) == x.shape[:-1]
        is_view = x.flags.c_contiguous or splits_last_axis
        return (x if is_view else self.make_contiguous(x)).reshape(shape)

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        first = arrays[0]
        axis = np.lib.array_utils.normalize_axis_index(axis, first.ndim)
        if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) == 1:
            ends = list(itertools.accumulate(x.shape[axis] for x in arrays))
            shape = *first.shape[:axis], ends[-1], *first.shape[axis + 1 :]
            y = self.xp.empty(shape, np.result_type(*(x.dtype for x in arrays)))
            pairs = list(zip(self.xp.split(y, ends[:-1], axis), arrays, strict=True))
            if not try_launch_copies(self.launch, pairs):
                for pair in pairs:  # for over 8 arrays, CuPy's concatenate uploads their addresses
                    self.copy_into(*pair)
            return y
        return super().concatenate(arrays, axis)

    def add(self, a: Array, b: Array) -> Array:
        return self._apply("ADD", self.xp.add, a, b)

    def subtract(self, a: Array, b: Array) -> Array:
        return self._apply("SUBTRACT", self.xp.subtract, a, b)

    def multiply(self, a: Array, b: Array) -> Array:
        return self._apply("MULTIPLY", self.xp.multiply, a, b)

    def divide(self, a: Array, b: Array) -> Array:
        return self._apply("DIVIDE", self.xp.divide, a, b)

    def normalize(self, x: Array, mean: Array, std: Array) -> Array:
        """Return (x - mean) / std in one launch."""
        return self._apply("NORMALIZE", super().normalize, x, mean, std)

    def power(self, x: Array, exponent: float) -> Array:
        return self._apply("POWER", super().power, x, constant=exponent)

    def exp(self, x: Array) -> Array:
        return self._apply("EXP", super().exp, x)

    def log(self, x: Array) -> Array:
        return self._apply("LOG", super().log, x)

    def tanh(self, x: Array) -> Array:
        return self._apply("TANH", super().tanh, x)

    def tanh_backward(self, grad: Array, y: Array) -> Array:
        return self._apply("TANH_BACKWARD", super().tanh_backward, grad, y)

    def sigmoid(self, x: Array) -> Array:
        return self._apply("SIGMOID", super().sigmoid, x)

    def sigmoid_backward(self, grad: Array, y: Array) -> Array:
        return self._apply("SIGMOID_BACKWARD", super().sigmoid_backward, grad, y)

    def silu(self, x: Array) -> Array:
        return self._apply("SILU", super().silu, x)

    def silu_backward(self, grad: Array, x: Array) -> Array:
        return self._apply("SILU_BACKWARD", super().silu_backward, grad, x)

    def mish(self, x: Array) -> Array:
        return self._apply("MISH", super().mish, x)

    def mish_backward(self, grad: Array, x: Array) -> Array:
        return self._apply("MISH_BACKWARD", super().mish_backward, grad, x)

    def log_sigmoid(self, x: Array) -> Array:
        return self._apply("LOG_SIGMOID", super().log_sigmoid, x)

    def log_sigmoid_backward(self, grad: Array, x: Array) -> Array:
        return self._apply("LOG_SIGMOID_BACKWARD", super().log_sigmoid_backward, grad, x)

    def gelu(self, x: Array, approximate: GeluApproximation) -> Array:
        fallback = functools.partial(super().gelu, approximate=approximate)
        return self._apply(GELU_OPERATIONS[approximate], fallback, x)

    def gelu_backward(self, grad: Array, x: Array, approximate: GeluApproximation) -> Array:
        fallback = functools.partial(super().gelu_backward, approximate=approximate)
        return self._apply(f"{GELU_OPERATIONS[approximate]}_BACKWARD", fallback, grad, x)

    def leaky_relu(self, x: Array, negative_slope: float) -> Array:
        if negative_slope == 1:
            return x
        return self._apply("LEAKY_RELU", super().leaky_relu, x, constant=negative_slope)

    def leaky_relu_backward(self, grad: Array, y: Array, negative_slope: float) -> Array:
        if negative_slope == 1:
            return grad
        return self._apply(
            "LEAKY_RELU_BACKWARD", super().leaky_relu_backward, grad, y, constant=negative_slope
        )

    def dropout(self, x: Array, p: float, rng_state: Array) -> tuple[Array, BackwardFn]:
        """Zero each element with probability `p`. The backward pass recomputes the mask."""
        if not is_supported_array(x):
            return super().dropout(x, p, rng_state)
        dtype, vector_size, saved_key = x.dtype, get_vector_size(x.size), self.xp.empty(1, "uint32")

        def apply_mask(x: Array, rng_state: Array = None, counter: Array = None) -> Array:
            y = self.xp.empty(x.shape, dtype)
            self.launch.for_each(
                "apply_dropout", x.size // vector_size, x=self.make_contiguous(x, dtype).ravel(),
                y=y.ravel(), rng_state=rng_state, counter=counter, saved_key=saved_key,
                threshold=int(p * 2**32), scale=1 / (1 - p), VECTOR_SIZE=vector_size,
            )  # fmt: skip
            return y

        return apply_mask(x, rng_state, self.allocate_zeros((), np.int32)), apply_mask

    def _apply(
        self,
        operation: str,
        fallback: Callable[..., Array],
        *inputs: Array,
        constant: float | None = None,
    ) -> Array:
        """Apply the kernel's `operation` with NumPy's type promotion, or else `fallback`.

        `constant` is a last operand that doesn't affect the result's dtype.
        """
        constants = () if constant is None else (constant,)
        if all(map(has_kernel_dtype, inputs)):
            shape = np.broadcast_shapes(*(x.shape for x in inputs))
            y = self.xp.empty(shape, np.result_type(*(x.dtype for x in inputs)))
            if try_launch_map(self.launch, operation, y, *inputs, *map(np.float32, constants)):
                return y
        return fallback(*inputs, *constants)
