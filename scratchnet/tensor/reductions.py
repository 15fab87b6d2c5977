"""Sums, products and extrema.

A reduction is over `dim`, by default all axes, and drops those axes unless `keepdim`. NumPy's
spellings `axis` and `keepdims` work too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, TypedDict, Unpack, overload

import numpy as np

from scratchnet.backends import Shape
from scratchnet.ops import reductions
from scratchnet.tensor.arguments import (
    Axes,
    check_boolean,
    normalize_dim,
    normalize_dims,
    resolve_dim,
)
from scratchnet.tensor.conversion import cast_if_needed, promote_to_float
from scratchnet.tensor.core import Tensor, apply
from scratchnet.tensor.indexing import gather
from scratchnet.tensor.pointwise import maximum, minimum
from scratchnet.tensor.shape import reshape

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "cumsum", "max", "mean",
    "min", "prod", "sum",
]  # fmt: skip


class NumpyKeywords(TypedDict, total=False):
    """NumPy's spellings of `dim` and `keepdim`."""

    axis: Axes
    keepdims: bool


class ValuesAndIndices(NamedTuple):
    """The selected values, and their int64 indices along the axis."""

    values: Tensor
    indices: Tensor


class Extrema(ValuesAndIndices):
    """The result of `max(dim)` and `min(dim)`, which raises wherever it is used as one tensor."""

    __slots__ = ()
    _MESSAGE = (
        "max(dim) and min(dim) return (values, indices): use `.values`, or amax(dim) and amin(dim)"
    )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"no attribute {name!r}, since {self._MESSAGE}")

    def _reject(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(self._MESSAGE)

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index) if isinstance(index, int) else self._reject()

    __array__ = __bool__ = __float__ = __neg__ = __abs__ = __pow__ = __matmul__ = _reject
    __add__ = __radd__ = __sub__ = __rsub__ = _reject
    __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _reject
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _reject


def resolve_axes(
    input: Tensor, dim: Axes, keepdim: bool, /, axis: Axes = None, keepdims: bool = False
) -> tuple[Shape, bool]:
    """Return the axes to reduce and whether to keep them, from either spelling."""
    check_boolean("keepdim", keepdim)  # or `x.sum(1, 2)` would silently reduce one axis
    check_boolean("keepdims", keepdims)
    return normalize_dims(resolve_dim(dim, axis, None), input.ndim), keepdim or keepdims


def drop_axes(reduced: Tensor, axes: Shape, keepdim: bool) -> Tensor:
    """Remove `axes`, which have size 1, unless `keepdim`."""
    if keepdim:
        return reduced
    return reshape(reduced, [size for axis, size in enumerate(reduced.shape) if axis not in axes])


def _reduce(
    op_type: type[reductions.Reduction], input: Tensor, dim: Axes, keepdim: bool, /, **keywords: Any
) -> Tensor:
    """Apply the reduction `op_type`."""
    axes, keepdim = resolve_axes(input, dim, keepdim, **keywords)
    return drop_axes(apply(op_type(axes), input), axes, keepdim)


def _cast_for_accumulation(input: Tensor, dtype: Any = None) -> Tensor:
    """Cast to any `dtype`, and unsigned integers to int64, since NumPy's uint64 would underflow."""
    x = cast_if_needed(input, dtype)
    return x.long() if x.dtype.kind == "u" else x


def sum(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    **keywords: Unpack[NumpyKeywords],
) -> Tensor:
    """Sum over `dim`, after a cast to any `dtype`."""
    total = _reduce(reductions.Sum, _cast_for_accumulation(input, dtype), dim, keepdim, **keywords)
    return cast_if_needed(total, dtype)


def mean(
    input: Tensor,
    dim: Axes = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    **keywords: Unpack[NumpyKeywords],
) -> Tensor:
    """Average over `dim`, after a cast to any `dtype`. Integers become float32."""
    x = promote_to_float(cast_if_needed(input, dtype))
    return _reduce(reductions.Mean, x, dim, keepdim, **keywords)


def prod(
    input: Tensor, dim: Axes = None, keepdim: bool = False, **keywords: Unpack[NumpyKeywords]
) -> Tensor:
    """Multiply over `dim`."""
    return _reduce(reductions.Product, _cast_for_accumulation(input), dim, keepdim, **keywords)


def amax(
    input: Tensor, dim: Axes = None, keepdim: bool = False, **keywords: Unpack[NumpyKeywords]
) -> Tensor:
    """Return the maximum over `dim`. Tied elements split its gradient evenly."""
    return _reduce(reductions.Max, input, dim, keepdim, **keywords)


def amin(
    input: Tensor, dim: Axes = None, keepdim: bool = False, **keywords: Unpack[NumpyKeywords]
) -> Tensor:
    """Return the minimum over `dim`. Tied elements split its gradient evenly."""
    return _reduce(reductions.Min, input, dim, keepdim, **keywords)


def any(
    input: Tensor, dim: Axes = None, keepdim: bool = False, **keywords: Unpack[NumpyKeywords]
) -> Tensor:
    """Return whether any element over `dim` is nonzero."""
    return _reduce(reductions.Sum, cast_if_needed(input, np.bool), dim, keepdim, **keywords) > 0


def all(
    input: Tensor, dim: Axes = None, keepdim: bool = False, **keywords: Unpack[NumpyKeywords]
) -> Tensor:
    """Return whether every element over `dim` is nonzero."""
    return _reduce(reductions.Sum, input.logical_not(), dim, keepdim, **keywords) == 0


def count_nonzero(input: Tensor, dim: Axes = None) -> Tensor:
    """Count the nonzero elements over `dim`."""
    return sum(cast_if_needed(input, np.bool), dim)


def argmax(
    input: Tensor, dim: int | None = None, keepdim: bool = False, **keywords: Unpack[NumpyKeywords]
) -> Tensor:
    """Return the index of the first maximum along `dim`, or in the flattened tensor."""
    return _find_extremum(reductions.ArgMax, input, *resolve_axes(input, dim, keepdim, **keywords))


def argmin(
    input: Tensor, dim: int | None = None, keepdim: bool = False, **keywords: Unpack[NumpyKeywords]
) -> Tensor:
    """Return the index of the first minimum along `dim`, or in the flattened tensor."""
    return _find_extremum(reductions.ArgMin, input, *resolve_axes(input, dim, keepdim, **keywords))


def _find_extremum(
    op_type: type[reductions.ArgMax], input: Tensor, axes: Shape, keepdim: bool
) -> Tensor:
    """Apply `op_type` along one of the axes, or along all of them flattened."""
    if len(axes) == 1:
        return drop_axes(apply(op_type(axes[0]), input), axes, keepdim)
    if len(axes) != input.ndim:
        raise TypeError(f"expected dim to be one axis or None, got {axes}")
    return reshape(apply(op_type(0), input.flatten()), [1] * input.ndim if keepdim else [])


@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Extrema: ...
@overload
def max(
    input: Tensor,
    dim: Tensor | Sequence[int] | None = None,
    keepdim: bool = False,
    **keywords: Unpack[NumpyKeywords],
) -> Tensor: ...
def max(input: Tensor, dim: Any = None, keepdim: bool = False, **keywords: Any) -> Any:
    """Return (values, indices) of the first maximum along the integer `dim`.

    With no `dim`, several, or `axis`, return `amax`. With a tensor as `dim`, return `maximum`.
    """
    if isinstance(dim, Tensor):
        return maximum(input, dim)
    if isinstance(dim, int | np.integer):
        return _select_extrema(reductions.ArgMax, input, int(dim), keepdim, **keywords)
    return amax(input, dim, keepdim, **keywords)


@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Extrema: ...
@overload
def min(
    input: Tensor,
    dim: Tensor | Sequence[int] | None = None,
    keepdim: bool = False,
    **keywords: Unpack[NumpyKeywords],
) -> Tensor: ...
def min(input: Tensor, dim: Any = None, keepdim: bool = False, **keywords: Any) -> Any:
    """Return (values, indices) of the first minimum along the integer `dim`.

    With no `dim`, several, or `axis`, return `amin`. With a tensor as `dim`, return `minimum`.
    """
    if isinstance(dim, Tensor):
        return minimum(input, dim)
    if isinstance(dim, int | np.integer):
        return _select_extrema(reductions.ArgMin, input, int(dim), keepdim, **keywords)
    return amin(input, dim, keepdim, **keywords)


def _select_extrema(
    op_type: type[reductions.ArgMax], input: Tensor, dim: int, keepdim: bool, /, **keywords: Any
) -> Extrema:
    """Return the indices that `op_type` finds along `dim`, after the values there."""
    axes, keepdim = resolve_axes(input, dim, keepdim, **keywords)
    indices = _find_extremum(op_type, input, axes, keepdim=True)
    values = gather(input, dim, indices) if axes else input.clone()
    return Extrema(drop_axes(values, axes, keepdim), drop_axes(indices, axes, keepdim))


def cumsum(
    input: Tensor, dim: int | None = None, *, dtype: Any = None, axis: int | None = None
) -> Tensor:
    """Return the cumulative sum along `dim` (or `axis`), after a cast to any `dtype`."""
    if (dim := resolve_dim(dim, axis, None)) is None:
        raise TypeError("cumsum: dim is required")
    if input.ndim == 0:
        return sum(input, dim, dtype=dtype)
    op = reductions.CumulativeSum(normalize_dim(dim, input.ndim))
    return cast_if_needed(apply(op, _cast_for_accumulation(input, dtype)), dtype)
