"""Selection of elements by subscripts, masks and index tensors."""

from typing import Any, overload

import numpy as np

from scratchnet.ops import indexing
from scratchnet.ops.elementwise import Where
from scratchnet.ops.movement import Copy
from scratchnet.ops.padding import Pad
from scratchnet.tensor.arguments import (
    get_default_dtype,
    normalize_dim,
    promote_integers,
    to_fill_value,
)
from scratchnet.tensor.conversion import cast_if_needed
from scratchnet.tensor.core import (
    Operand,
    Tensor,
    apply,
    create_scalar,
    is_observed,
    to_operand,
    to_python_scalar,
)
from scratchnet.tensor.creation import arange
from scratchnet.tensor.shape import broadcast_tensors

__all__ = [
    "bincount", "diag", "diagonal", "gather", "index_add", "index_select", "masked_fill",
    "masked_select", "nonzero", "repeat_interleave", "scatter", "scatter_add", "take_along_dim",
    "trace", "tril", "triu", "unique", "where",
]  # fmt: skip


def get_item(input: Tensor, index: Any) -> Tensor:
    """Return `input[index]`. Integers, slices, None and `...` give a view, and arrays a copy."""
    if type(index) is int and input.node is None and not is_observed():
        # Nothing records it. A data set indexes each sample so, and `apply` would double the time.
        row = Tensor(input.data[index, ...], backend=input.backend)
        row.version = input.version
        return row
    parts, tensors = split_subscript(index, input)
    return apply(indexing.Index(parts), input, *tensors)


def split_subscript(index: Any, input: Tensor) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Return the parts of `index`, with `INDEX_INPUT` for each tensor, and those tensors."""
    parts = index if isinstance(index, tuple) else (index,)
    if all(map(indexing.is_basic_index, parts)):
        return parts, []
    _check_unambiguous(parts)
    tensors = [part.to(input.backend) for part in parts if isinstance(part, Tensor)]
    return tuple(indexing.INDEX_INPUT if isinstance(p, Tensor) else p for p in parts), tensors


def _check_unambiguous(parts: tuple[Any, ...]) -> None:
    """Raise IndexError for a subscript such as [0, :, array].

    NumPy counts the integer as an array, and so moves the array's axis first. PyTorch doesn't.
    """
    kinds = "".join(
        "s" if part is None or part is ... or isinstance(part, slice)
        else "a" if isinstance(part, list) or getattr(part, "ndim", 0) > 0
        else "i"
        for part in parts
    )  # fmt: skip
    without_integers = kinds.replace("i", "")
    is_in_place = "a" in kinds and "s" not in without_integers.strip("s")
    if is_in_place and without_integers.startswith("s") and "s" in kinds.strip("s"):
        raise IndexError(
            "NumPy and PyTorch order the axes differently if a slice separates an integer from an "
            "index array: index in two steps, as in x[0][:, indices]"
        )


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """Return `input` where the boolean `condition` is true, and `other` elsewhere.

    With `condition` alone, return `nonzero(condition, as_tuple=True)`.
    """
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    if input is None or other is None:
        raise TypeError("where: expected both input and other, or neither")
    tensors = [x for x in (condition, input, other) if isinstance(x, Tensor)]
    condition = to_operand(condition, tensors[0])
    if condition.dtype != np.bool:
        raise TypeError(f"expected a boolean condition or mask, got {condition.dtype}")
    input, other = to_python_scalar(input), to_python_scalar(other)
    if isinstance(input, int | float) and isinstance(other, int | float):
        input = create_scalar(input, get_default_dtype(input, other), condition.backend)
    reference = to_operand(other if isinstance(input, int | float) else input, condition)
    branches = promote_integers(to_fill_value(input, reference), to_fill_value(other, reference))
    return apply(Where(), condition, *branches)


def keep_where(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """Return this tensor where `condition` is true, and `other` elsewhere."""
    return where(condition, input, other)


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """Return `input` with the scalar `value` where the broadcast boolean `mask` is true."""
    return where(mask, cast_value(value, input), input)


def cast_value(value: Operand, input: Tensor) -> Tensor:
    """Return `value` as an operand with the dtype and device of `input`."""
    if np.isscalar(value) and input.dtype.kind != "f":
        return create_scalar(np.array(value).astype(input.dtype).item(), input.dtype, input.backend)
    return cast_if_needed(to_fill_value(value, input), input.dtype)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements of [..., M, N] above `diagonal`, which counts up from the main one."""
    return masked_fill(input, _get_diagonal_offsets(input) > diagonal, 0)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements of [..., M, N] below `diagonal`, which counts up from the main one."""
    return masked_fill(input, _get_diagonal_offsets(input) < diagonal, 0)


def _get_diagonal_offsets(input: Tensor) -> Tensor:
    """Return column − row as [M, N], for `input` [..., M, N]."""
    if input.ndim < 2:
        raise ValueError(f"expected a tensor of at least 2 axes, got shape {input.shape}")
    rows, columns = (arange(size, device=input.backend) for size in input.shape[-2:])
    return columns - rows[:, None]


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Copy the diagonal `offset` of axes `dim1` and `dim2` into a last axis that replaces them."""
    matrices = input.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    indices = arange(min(matrices.shape[-2:]), device=input.backend)
    return _forbid_updates(matrices[..., indices, indices], "diagonal")


def trace(input: Tensor) -> Tensor:
    """Return the sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise ValueError(f"trace: expected a matrix, got shape {input.shape}")
    return diagonal(input).sum()


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Copy the windows of `size`, `step` apart along `dimension`, into a new last axis."""
    dim = normalize_dim(dimension, input.ndim)
    if not 1 <= size <= input.shape[dim] or step < 1:
        raise ValueError(
            f"unfold: expected 1 <= size <= {input.shape[dim]} and step >= 1, got {size} and {step}"
        )
    starts = arange(0, input.shape[dim] - size + 1, step, device=input.backend)
    indices = starts[:, None] + arange(size, device=input.backend)
    return _forbid_updates(input[*[slice(None)] * dim, indices].movedim(dim + 1, -1), "unfold")


def _forbid_updates(copy: Tensor, name: str) -> Tensor:
    """Make in-place updates of `copy` raise, since PyTorch's function `name` returns a view."""
    copy.version.write_error = f"{name}() returns a copy, so an update wouldn't reach its input"
    return copy


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """Return a matrix with the 1-D `input` on `diagonal`, or that diagonal of a 2-D `input`."""
    if input.ndim == 2:
        return input.diagonal(diagonal).clone()
    if input.ndim != 1:
        raise ValueError(f"diag: expected 1 or 2 axes, got shape {input.shape}")
    columns = apply(Pad([(max(diagonal, 0), max(-diagonal, 0))]), input)
    matrix = columns.expand(len(columns), -1)
    return masked_fill(matrix, _get_diagonal_offsets(matrix) != diagonal, 0)


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return y[i, j] = input[i, index[i, j]] for `dim` 1, and likewise for any axis and rank."""
    dim, index = _check_index(input, dim, index)
    return apply(indexing.Gather(dim), input, index)


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather` with the other axes broadcast, or from the flattened `input` if `dim` is None."""
    if dim is None:
        return gather(input.flatten(), 0, indices.flatten())
    dim = normalize_dim(dim, input.ndim)
    pairs = enumerate(zip(input.shape, indices.shape, strict=True))
    shape = [-1 if axis == dim else b if a == 1 else a for axis, (a, b) in pairs]
    return gather(input.expand(shape), dim, indices.expand(shape))


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: float | None = None,
) -> Tensor:
    """Return a copy with y[i, index[i, j]] = src[i, j] for `dim` 1, and likewise for other axes.

    `src` (or `value`) may be a number. Of duplicate indices, any one takes effect.
    """
    source = value if src is None else src
    if source is None or (src is not None and value is not None):
        raise TypeError("scatter: expected either src or value")
    dim, index = _check_index(input, dim, index)
    return apply(indexing.Scatter(dim), input, index, _fit_source(source, input, index))


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter` that adds to `input`, so that duplicate indices accumulate."""
    dim, index = _check_index(input, dim, index)
    return apply(indexing.ScatterAdd(dim), input, index, _fit_source(src, input, index))


def _check_index(input: Tensor, dim: int, index: Tensor) -> tuple[int, Tensor]:
    """Return the normalized `dim` and `index` of a gather or scatter, after validating them."""
    dim, index = normalize_dim(dim, input.ndim), to_operand(index, input)
    if index.dtype.kind not in "iu":
        raise TypeError(f"expected an integer index, got {index.dtype}")
    if index.ndim != input.ndim or any(
        axis != dim and size > input.shape[axis] for axis, size in enumerate(index.shape)
    ):
        raise ValueError(
            f"expected index.shape within input.shape={input.shape} except at dim={dim}, "
            f"got {index.shape}"
        )
    return dim, index


def _fit_source(src: Operand, input: Tensor, index: Tensor) -> Tensor:
    """Return `src` with the dtype of `input`, and filled or cropped to the shape of `index`."""
    source = cast_value(src, input)
    if source.ndim == 0:
        return apply(Copy(index.shape), source)
    if source.ndim != index.ndim or any(map(int.__lt__, source.shape, index.shape)):
        raise ValueError(f"expected src.shape >= index.shape={index.shape}, got {source.shape}")
    pairs = zip(source.shape, index.shape, strict=True)
    return source[tuple(slice(None if size == needed else needed) for size, needed in pairs)]


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return the slices along `dim` at the 1-D integer `index`."""
    index = to_operand(index, input)
    if index.ndim > 1 or index.dtype.kind not in "iu":
        raise ValueError(f"expected a 1-D integer index, got {index.dtype} {index.shape}")
    return input[*[slice(None)] * normalize_dim(dim, input.ndim), index.flatten()]


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """Return a copy with alpha · slice i of `source` added to slice `index[i]`, along `dim`."""
    trailing_ones = [1] * (input.ndim - normalize_dim(dim, input.ndim) - 1)
    index = index.reshape(-1, *trailing_ones).expand_as(source)
    return scatter_add(input, dim, index, source if alpha == 1 else source * alpha)


def repeat_interleave(input: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
    """Repeat each slice along `dim`, or each element of the flattened `input`, consecutively.

    If `repeats` is a tensor, with a count for each, it is read on the host.
    """
    if dim is None:
        input, dim = input.flatten(), 0
    dim = normalize_dim(dim, input.ndim)
    if isinstance(repeats, Tensor):
        indices = np.arange(input.shape[dim]).repeat(repeats.numpy())
        return index_select(input, dim, Tensor(indices, backend=input.backend))
    shape = *input.shape[: dim + 1], repeats, *input.shape[dim + 1 :]
    return apply(Copy(shape), input.unsqueeze(dim + 1)).flatten(dim, dim + 1)


# The shapes of these results depend on values, so they synchronize a GPU and can't be exported.


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Return the elements where the boolean `mask` is true, as 1-D. Both broadcast."""
    if mask.dtype != np.bool:
        raise TypeError(f"masked_select: expected a boolean mask, got {mask.dtype}")
    input, mask = broadcast_tensors(input, mask)
    return input[mask]


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Return the indices of the nonzero elements: [count, ndim], or a tensor for each axis."""
    indices = Tensor(np.argwhere(input.numpy()), backend=input.backend)
    return tuple(column.clone() for column in indices.unbind(1)) if as_tuple else indices


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Return the distinct elements, or slices along `dim`, always sorted and with no gradient.

    If requested, a tuple also has each element's index among them, and their counts.
    """
    values, inverse, counts = np.unique(input.numpy(), False, True, True, dim, equal_nan=False)
    arrays = [values, *[inverse] * return_inverse, *[counts] * return_counts]
    tensors = tuple(Tensor(array, backend=input.backend) for array in arrays)
    return tensors if len(tensors) > 1 else tensors[0]


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Count each non-negative integer of the 1-D `input`, or sum its `weights`."""
    counts = np.bincount(input.numpy(), None if weights is None else weights.numpy(), minlength)
    if weights is not None and weights.dtype.kind == "f":
        counts = counts.astype(weights.dtype)
    return Tensor(counts, backend=input.backend)
