"""Functions that create tensors.

Each takes a `dtype`, a `device` (a back end or its name) and `requires_grad`. Only those that take
Python or NumPy data upload anything, so the others work inside a CUDA graph.
"""

import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from scratchnet.ops.indexing import Arange
from scratchnet.ops.movement import Copy
from scratchnet.tensor.arguments import (
    Device,
    Sizes,
    flatten_sizes,
    get_default_dtype,
    resolve_device,
)
from scratchnet.tensor.conversion import cast_if_needed, to
from scratchnet.tensor.core import Tensor, apply, create_scalar, to_python_scalar

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "from_numpy", "full", "full_like",
    "linspace", "ones", "ones_like", "zeros", "zeros_like",
]  # fmt: skip


class Options(TypedDict, total=False):
    """The keyword arguments of every function that creates a tensor."""

    dtype: Any
    device: Device
    requires_grad: bool


def inherit_options(input: Tensor, options: Options) -> Options:
    """Return `options` with the dtype and device of `input` as their defaults."""
    dtype, device = options.get("dtype"), options.get("device")
    dtype = input.dtype if dtype is None else dtype
    return {**options, "dtype": dtype, "device": device or input.backend}


def tensor(
    data: Any, *, dtype: Any = None, device: Device = None, requires_grad: bool = False
) -> Tensor:
    """Copy `data` into a new leaf. An array keeps its dtype, and Python's floats become float32."""
    if isinstance(data, Tensor):
        return to(data.detach(), device, dtype, copy=True).requires_grad_(requires_grad)
    values = np.array(data, dtype)
    if dtype is None and values.dtype.kind == "f" and not hasattr(data, "dtype"):
        values = values.astype(np.float32)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"tensor: expected booleans, integers or floats, got {values.dtype}")
    return Tensor(values, requires_grad, resolve_device(device))


def as_tensor(data: Any, dtype: Any = None, device: Device = None) -> Tensor:
    """Convert `data` as `tensor` does, but share the memory of a tensor or array if possible."""
    if isinstance(data, np.ndarray):
        data = from_numpy(data)
    if isinstance(data, Tensor):
        return to(data, device, dtype)
    return tensor(data, dtype=dtype, device=device)


def from_numpy(array: np.ndarray) -> Tensor:
    """Return a CPU tensor that shares the memory of `array`."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(array).__name__}")
    return Tensor(array)


def full(
    size: Sequence[int],
    fill_value: float,
    *,
    dtype: Any = None,
    device: Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return a tensor of shape `size` filled with `fill_value`, whose type is the default dtype."""
    fill_value = fill_value.item() if isinstance(fill_value, Tensor) else fill_value
    dtype = get_default_dtype(fill_value) if dtype is None else dtype
    scalar = create_scalar(fill_value, dtype, resolve_device(device))
    return apply(Copy(flatten_sizes([size])), scalar).requires_grad_(requires_grad)


def zeros(*sizes: Sizes, size: Sequence[int] = (), **options: Unpack[Options]) -> Tensor:
    """Return zeros of shape `sizes` (or `size`), by default as float32."""
    return full(flatten_sizes((*sizes, size)), 0.0, **options)


def ones(*sizes: Sizes, size: Sequence[int] = (), **options: Unpack[Options]) -> Tensor:
    """Return ones of shape `sizes` (or `size`), by default as float32."""
    return full(flatten_sizes((*sizes, size)), 1.0, **options)


def full_like(input: Tensor, fill_value: float, **options: Unpack[Options]) -> Tensor:
    """Return `fill_value` with the shape of `input`, and by default its dtype and device."""
    return full(input.shape, fill_value, **inherit_options(input, options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return zeros with the shape of `input`, and by default its dtype and device."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Return ones with the shape of `input`, and by default its dtype and device."""
    return full_like(input, 1, **options)


empty, empty_like = zeros, zeros_like  # uninitialized values would make results irreproducible


def new_full(
    input: Tensor, size: Sequence[int], fill_value: float, **options: Unpack[Options]
) -> Tensor:
    """Return `fill_value` with shape `size`, and by default this tensor's dtype and device."""
    return full(size, fill_value, **inherit_options(input, options))


def new_zeros(
    input: Tensor, *sizes: Sizes, size: Sequence[int] = (), **options: Unpack[Options]
) -> Tensor:
    """Return zeros of shape `sizes`, by default with this tensor's dtype and device."""
    return new_full(input, flatten_sizes((*sizes, size)), 0, **options)


def new_ones(
    input: Tensor, *sizes: Sizes, size: Sequence[int] = (), **options: Unpack[Options]
) -> Tensor:
    """Return ones of shape `sizes`, by default with this tensor's dtype and device."""
    return new_full(input, flatten_sizes((*sizes, size)), 1, **options)


def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """Copy `data` into a new leaf, by default with this tensor's dtype and device."""
    return tensor(data, **inherit_options(input, options))


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return start, start + step, … up to but excluding `end`. One argument is `end`.

    The default dtype is int64 if all three are integers, and otherwise float32.
    """
    start, end = (0, start) if end is None else (start, end)
    start, end, step = (x.item() if isinstance(x, Tensor) else x for x in (start, end, step))
    if step == 0 or (end - start) * step < 0:
        raise ValueError(f"arange: step={step} doesn't lead from start={start} to end={end}")
    dtype = get_default_dtype(start, end, step) if dtype is None else dtype
    values = _create_range(start, step, math.ceil((end - start) / step), device)
    return cast_if_needed(values, dtype).requires_grad_(requires_grad)


def linspace(
    start: float,
    end: float,
    steps: int,
    *,
    dtype: Any = None,
    device: Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return `steps` evenly spaced values from `start` to `end`, by default as float32."""
    if steps < 0:
        raise ValueError(f"linspace: steps must not be negative, got {steps}")
    start, end = float(start), float(end)
    values = _create_range(start, (end - start) / max(steps - 1, 1), steps, device)
    if steps > 1:  # rounding may miss `end`
        values = values.masked_fill(_create_range(0, 1, steps, device) == steps - 1, end)
    return cast_if_needed(values, dtype or np.float32).requires_grad_(requires_grad)


def _create_range(start: float, step: float, count: int, device: Device) -> Tensor:
    """Return `count` values from `start`, `step` apart, as int64 or float64."""
    backend, dtype = resolve_device(device), np.result_type(*map(to_python_scalar, (start, step)))
    return apply(Arange(count), *(create_scalar(x, dtype, backend) for x in (start, step)))


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: Any = None,
    device: Device = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return [n, m] (or [n, n]) with ones on the diagonal, by default as float32."""
    is_diagonal = arange(n, device=device)[:, None] == arange(n if m is None else m, device=device)
    return cast_if_needed(is_diagonal, dtype or np.float32).requires_grad_(requires_grad)
