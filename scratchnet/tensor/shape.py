"""Functions that rearrange elements: views, copies, joins and splits."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np

from scratchnet.backends import Shape
from scratchnet.ops import movement
from scratchnet.ops.indexing import Index
from scratchnet.tensor.arguments import (
    Axes,
    Sizes,
    flatten_sizes,
    normalize_dim,
    normalize_dims,
    promote_integers,
    resolve_dim,
)
from scratchnet.tensor.core import Tensor, apply

__all__ = [
    "broadcast_tensors", "broadcast_to", "cat", "chunk", "clone", "concat", "concatenate", "diff",
    "flatten", "flip", "hstack", "meshgrid", "movedim", "narrow", "numel", "permute", "reshape",
    "roll", "rot90", "select", "split", "squeeze", "stack", "swapaxes", "t", "tile", "transpose",
    "unbind", "unflatten", "unsqueeze", "vstack",
]  # fmt: skip

# No function skips an operation because of a size, or the two traces of an export would differ.


@overload
def size(input: Tensor, dim: None = None) -> Shape: ...
@overload
def size(input: Tensor, dim: int) -> int: ...
def size(input: Tensor, dim: int | None = None) -> Shape | int:
    """Return the shape, or the size of axis `dim`."""
    return input.shape if dim is None else input.shape[dim]


def get_ndim(input: Tensor) -> int:
    """Return the number of axes."""
    return input.ndim


def numel(input: Tensor) -> int:
    """Return the number of elements."""
    return int(input.data.size)


def reshape(input: Tensor, *sizes: Sizes, shape: Sequence[int] = ()) -> Tensor:
    """Return the same values with `sizes`, of which one may be −1. It is a view if possible."""
    return apply(movement.Reshape(flatten_sizes((*sizes, shape) if shape else sizes)), input)


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """Reshape to the shape of `other`."""
    return reshape(input, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the axes from `start_dim` to `end_dim`, inclusive."""
    shape = input.shape
    start, stop = normalize_dim(start_dim, len(shape)), normalize_dim(end_dim, len(shape)) + 1
    if start >= stop:
        raise ValueError(f"flatten: start_dim={start_dim} comes after end_dim={end_dim}")
    return reshape(input, *shape[:start], math.prod(shape[start:stop]), *shape[stop:])


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split axis `dim` into axes of `sizes`, of which one may be −1."""
    dim = normalize_dim(dim, input.ndim)
    return reshape(input, *input.shape[:dim], *sizes, *input.shape[dim + 1 :])


def squeeze(input: Tensor, dim: Axes = None) -> Tensor:
    """Remove the axes of size 1 among `dim`, by default among all."""
    axes = normalize_dims(dim, input.ndim)
    return reshape(input, [n for axis, n in enumerate(input.shape) if n != 1 or axis not in axes])


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert an axis of size 1, which is axis `dim` of the result."""
    dim = normalize_dim(dim, input.ndim + 1)
    return reshape(input, *input.shape[:dim], 1, *input.shape[dim:])


def permute(input: Tensor, *axes: Sizes, dims: Sequence[int] = ()) -> Tensor:
    """Return a view whose axis i is axis `axes[i]` of `input`."""
    return apply(movement.Permute(flatten_sizes((*axes, dims) if dims else axes)), input)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Return a view with axes `dim0` and `dim1` swapped."""
    dim0, dim1 = normalize_dim(dim0, input.ndim), normalize_dim(dim1, input.ndim)
    return permute(input, [{dim0: dim1, dim1: dim0}.get(axis, axis) for axis in range(input.ndim)])


swapaxes = transpose


def t(input: Tensor) -> Tensor:
    """Transpose a tensor of at most two axes."""
    if input.ndim > 2:
        raise ValueError(f"t: expected at most 2 axes, got shape {input.shape}")
    return transpose(input, 0, -1)


def movedim(input: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    """Return a view with the axes `source` at `destination`, and the others in order."""
    sources, destinations = (normalize_dims(dims, input.ndim) for dims in (source, destination))
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(input.ndim) if axis not in sources)
    return permute(input, [moved[i] if i in moved else next(others) for i in range(input.ndim)])


def expand(input: Tensor, *sizes: Sizes, size: Sequence[int] = ()) -> Tensor:
    """Broadcast to `sizes`, in which −1 keeps a size. The result is a read-only view."""
    shape = flatten_sizes((*sizes, size))
    current = (-1,) * (len(shape) - input.ndim) + input.shape
    if len(current) != len(shape):
        raise ValueError(f"expand: sizes {shape} have fewer axes than the input's {input.shape}")
    shape = tuple(old if new == -1 else new for old, new in zip(current, shape, strict=True))
    return apply(movement.Expand(shape), input)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """Broadcast to the shape of `other`."""
    return expand(input, other.shape)


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """Broadcast to the shape `size`, as `Tensor.expand` does."""
    return expand(input, size)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Broadcast `tensors` to their common shape."""
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(expand(tensor, shape) for tensor in tensors)


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """Broadcast each 1-D tensor along its own axis of a grid. "xy" swaps the first two axes."""
    if indexing not in ("ij", "xy"):
        raise ValueError(f"meshgrid: indexing must be 'ij' or 'xy', got {indexing!r}")
    vectors = [x for item in tensors for x in ([item] if isinstance(item, Tensor) else item)]
    if any(x.ndim > 1 for x in vectors):
        raise ValueError(f"meshgrid: expected 1-D tensors, got shapes {[x.shape for x in vectors]}")
    count = len(vectors)
    grids = broadcast_tensors(
        *(reshape(x, numel(x), *[1] * (count - axis - 1)) for axis, x in enumerate(vectors))
    )
    return tuple(transpose(x, 0, 1) for x in grids) if indexing == "xy" and count > 1 else grids


def clone(input: Tensor) -> Tensor:
    """Return a contiguous, differentiable copy."""
    return apply(movement.Copy(input.shape), input)


def contiguous(input: Tensor) -> Tensor:
    """Return the values in row-major memory, copied only if necessary. No operation needs it."""
    return apply(movement.Contiguous(input.shape), input)


def is_contiguous(input: Tensor) -> bool:
    """Return whether the values lie in row-major memory, with no gaps."""
    return bool(input.data.flags.c_contiguous)


def repeat(input: Tensor, *repeats: Sizes) -> Tensor:
    """Tile a copy `repeats[i]` times along axis i. Extra counts add leading axes."""
    counts = flatten_sizes(repeats)
    if len(counts) < input.ndim:
        raise ValueError(f"repeat: expected at least {input.ndim} counts, got {counts}")
    pairs = [*zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True)]
    interleaved = reshape(input, *((1, size) for _, size in pairs))
    tiles = apply(movement.Copy(flatten_sizes(pairs)), interleaved)
    return reshape(tiles, [count * size for count, size in pairs])


def tile(input: Tensor, *dims: Sizes) -> Tensor:
    """Tile as `Tensor.repeat` does, with missing leading counts taken as 1."""
    counts = flatten_sizes(dims)
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)


def slice_axis(input: Tensor, dim: int, part: slice | int) -> Tensor:
    """Return the view `input[..., part, ...]`, with `part` at axis `dim`."""
    return apply(Index((*[slice(None)] * normalize_dim(dim, input.ndim), part)), input)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """Return the view at `index` along `dim`, without that axis."""
    return slice_axis(input, dim, index)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Return the view of `length` elements from `start` along `dim`."""
    size = input.shape[dim]
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise ValueError(f"narrow: start={start} and length={length} exceed the size {size}")
    return slice_axis(input, dim, slice(first, first + length))


def split(tensor: Tensor, split_size: Sizes, dim: int = 0) -> tuple[Tensor, ...]:
    """Split `dim` into views of `split_size` (the last may be smaller), or of the listed sizes."""
    size = tensor.shape[dim]
    if isinstance(split_size, Sequence):
        if sum(split_size) != size or min(split_size) < 0:
            raise ValueError(f"split: expected sizes >= 0 that sum to {size}, got {split_size}")
        offsets = [0, *itertools.accumulate(split_size)]
    elif split_size > 0:
        offsets = [0, *range(split_size, size, split_size), size]
    else:
        raise ValueError(f"split: split_size must be positive, got {split_size}")
    return tuple(slice_axis(tensor, dim, slice(*pair)) for pair in itertools.pairwise(offsets))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Split `dim` into at most `chunks` views of equal size, but for a smaller last one."""
    if chunks < 1:
        raise ValueError(f"chunk: chunks must be positive, got {chunks}")
    return split(input, math.ceil(input.shape[dim] / chunks) or [0] * chunks, dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Return the view at each index along `dim`."""
    return tuple(slice_axis(input, dim, index) for index in range(input.shape[dim]))


def iterate_rows(input: Tensor) -> Iterator[Tensor]:
    """Iterate over the views along the first axis."""
    return (slice_axis(input, 0, index) for index in range(len(input)))


def cat(tensors: Sequence[Tensor], dim: int = 0, *, axis: int = 0) -> Tensor:
    """Join `tensors` along their axis `dim` (or `axis`). Those of shape [0] are skipped."""
    if not len(tensors):
        raise ValueError("expected at least one tensor to join, got none")
    parts = [x for x in tensors if x.shape != (0,)] or tensors
    return apply(movement.Concatenate(resolve_dim(dim, axis, 0)), *promote_integers(*parts))


concat = concatenate = cat


def stack(tensors: Sequence[Tensor], dim: int = 0, *, axis: int = 0) -> Tensor:
    """Join `tensors` of one shape along a new axis `dim` (or `axis`)."""
    dim = resolve_dim(dim, axis, 0)
    if len(shapes := {x.shape for x in tensors}) > 1:
        raise ValueError(f"stack: expected tensors of one shape, got {sorted(shapes)}")
    return cat([unsqueeze(x, dim) for x in tensors], dim)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join `tensors` along axis 1, or end to end if they are 1-D."""
    parts = [x if x.ndim else reshape(x, 1) for x in tensors]
    return cat(parts, int(any(x.ndim > 1 for x in parts)))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join `tensors` along axis 0, with each 1-D tensor as a row."""
    return cat([x if x.ndim > 1 else reshape(x, 1, -1) for x in tensors])


def flip(input: Tensor, *axes: Sizes, dims: Sizes = ()) -> Tensor:
    """Return a copy with the order of elements reversed along `axes` (or `dims`)."""
    flipped = normalize_dims(flatten_sizes((*axes, dims)), input.ndim)
    index = tuple(slice(None, None, -1 if axis in flipped else None) for axis in range(input.ndim))
    return clone(apply(Index(index), input))


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Rotate a copy `k` times by 90°, from axis `dims[0]` toward `dims[1]`."""
    first, second = normalize_dims(dims, input.ndim)
    flipped = flip(input, ((), (second,), (first, second), (first,))[k % 4])
    return transpose(flipped, first, second) if k % 2 else flipped


def diff(input: Tensor, n: int = 1, dim: int = -1) -> Tensor:
    """Return the differences of neighbors along `dim`, taken `n` times."""
    output = input if n else clone(input)
    for _ in range(n):
        output = slice_axis(output, dim, slice(1, None)) - slice_axis(output, dim, slice(-1))
    return output


def roll(input: Tensor, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    """Shift cyclically by `shifts` along `dims`, or along the flattened tensor."""
    if dims is None:
        return reshape_as(roll(flatten(input), shifts, 0), input)
    for shift, dim in zip(flatten_sizes([shifts]), flatten_sizes([dims]), strict=True):
        if abs(shift) > input.shape[dim] > 0:
            shift %= input.shape[dim]
        parts = slice(-shift, None), slice(-shift)
        input = cat([slice_axis(input, dim, part) for part in parts], dim)
    return input
