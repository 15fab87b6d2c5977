"""Sorting, and the selections that need it."""

from typing import Any

from scratchnet.ops import reductions
from scratchnet.tensor.arguments import check_boolean, normalize_dim
from scratchnet.tensor.core import Tensor, apply
from scratchnet.tensor.indexing import gather
from scratchnet.tensor.reductions import ValuesAndIndices, any, argmax, drop_axes, resolve_axes

__all__ = ["argsort", "median", "sort", "topk"]


def argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tensor:
    """Return the indices that sort along `dim`. The sort is always stable, and NaN is largest."""
    check_boolean("descending", descending)
    return apply(reductions.ArgSort(normalize_dim(dim, input.ndim), descending), input)


def sort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> ValuesAndIndices:
    """Return the values sorted along `dim`, and `argsort`'s indices."""
    indices = argsort(input, dim, descending)
    return ValuesAndIndices(gather(input, dim, indices), indices)


def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """Return the `k` largest (or smallest) values along `dim` and their indices, always sorted."""
    dim = normalize_dim(dim, input.ndim)
    if not 0 <= k <= input.shape[dim]:
        raise ValueError(f"topk: expected 0 <= k <= {input.shape[dim]}, got {k}")
    indices = apply(reductions.ArgSort(dim, bool(largest), k), input)
    return ValuesAndIndices(gather(input, dim, indices), indices)


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the median of all elements, or (values, indices) along `dim`.

    Of two middle values it is the lower, and it is NaN if any element is.
    """
    if dim is None:
        return median(input.flatten(), 0).values
    axes, keepdim = resolve_axes(input, dim, keepdim)
    middle = argsort(input, dim).narrow(dim, (input.shape[dim] - 1) // 2, 1)
    is_nan = input.isnan()
    indices = argmax(is_nan, dim, keepdim=True).where(any(is_nan, dim, keepdim=True), middle)
    values = gather(input, dim, indices)
    return ValuesAndIndices(drop_axes(values, axes, keepdim), drop_axes(indices, axes, keepdim))
