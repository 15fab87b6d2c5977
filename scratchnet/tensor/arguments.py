"""Validation and normalization of the arguments that tensor functions share."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from scratchnet.backends import Backend, Shape, get_backend
from scratchnet.ops.elementwise import Cast
from scratchnet.tensor.core import (
    Operand,
    Tensor,
    apply,
    create_scalar,
    to_operand,
    to_python_scalar,
)

type Axes = int | Sequence[int] | None
type Sizes = int | Sequence[int]
type Device = Backend | str | None


def check_boolean(name: str, value: object) -> None:
    """Raise TypeError unless the argument `name` is a boolean: a number was meant for another."""
    if not isinstance(value, bool | np.bool):
        raise TypeError(f"{name} must be True or False, got {value!r}: check the arguments' order")


def resolve_dim(dim: Any, axis: Any, default: int | None) -> Any:
    """Return whichever of PyTorch's `dim` and NumPy's `axis` is not their `default`."""
    if dim is not default and axis is not default:  # not `!=`, since either may be an array
        raise TypeError(f"give either dim or axis, got dim={dim} and axis={axis}")
    return axis if dim is default else dim


def normalize_dim(dim: int, ndim: int) -> int:
    """Return `dim` in 0..ndim−1. A 0-d tensor accepts 0 and −1."""
    return int(normalize_axis_index(dim, ndim or 1))


def normalize_dims(dim: Axes, ndim: int) -> Shape:
    """Return the axes that `dim` names, each in 0..ndim−1. None names all of them."""
    if dim is None:
        return tuple(range(ndim))
    return tuple(normalize_axis_tuple(dim, ndim or 1))[:ndim]


def flatten_sizes(sizes: Sequence[Sizes]) -> Shape:
    """Return (2, 3) for the arguments of both f(2, 3) and f((2, 3))."""
    groups = [size if isinstance(size, Sequence) else [size] for size in sizes]
    return tuple([operator.index(size) for group in groups for size in group])


def resolve_device(device: Device) -> Backend:
    """Return the back end that `device` is or names. None is the CPU."""
    return (
        device if isinstance(device, Backend) else get_backend("cpu" if device is None else device)
    )


def to_operands(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """Return `a` and `b` as tensors on the back end of whichever is one, after type promotion."""
    if isinstance(a, Tensor):
        b = to_operand(b, a)
    elif isinstance(b, Tensor):
        a = to_operand(a, b)
    else:
        raise TypeError(f"expected a tensor, got {type(a).__name__} and {type(b).__name__}")
    if a.dtype != b.dtype:
        a, b = promote_integers(a, b)
    return a, b


def promote_integers(*tensors: Tensor) -> Sequence[Tensor]:
    """Cast integer operands to float32 where NumPy would introduce float64, as PyTorch does."""
    dtypes = {x.dtype for x in tensors}
    if np.dtype(np.float64) in dtypes or np.result_type(*dtypes) != np.float64:
        return tensors
    return [x if x.dtype.kind == "f" else apply(Cast(np.dtype(np.float32)), x) for x in tensors]


def to_fill_value(value: Operand, other: Tensor) -> Tensor:
    """Return `to_operand(value, other)`, with a finite number saturated to the range of float16.

    On a GPU activations are float16, in which a mask value such as −1e9 would become infinite.
    """
    value = to_python_scalar(value)
    if other.dtype == np.float16 and isinstance(value, (int, float)) and math.isfinite(value):
        limit = float(np.finfo(np.float16).max)
        return create_scalar(min(max(value, -limit), limit), np.float16, other.backend)
    return to_operand(value, other)


def get_default_dtype(*numbers: float) -> np.dtype:
    """Return the dtype of a tensor of Python `numbers`: bool, int64 or float32."""
    dtype = np.result_type(*map(to_python_scalar, numbers))
    return np.dtype(np.float32) if dtype.kind == "f" else dtype
