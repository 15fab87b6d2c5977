"""Indexing: subscripts, gather, scatter and ranges of indices."""

from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from scratchnet.autograd import Function
from scratchnet.backends import Array, Backend, Shape
from scratchnet.backends.types import LazyGradient

INDEX_INPUT = object()  # in a subscript, stands for the operation's next input


class Index(Function):
    """x[index], by NumPy's rules. The inputs after `x` replace each `INDEX_INPUT` in `index`."""

    saved_inputs = ()

    def __init__(self, index: tuple[Any, ...]) -> None:
        self.index = index
        self.returns_view = all(map(is_basic_index, index))

    def forward(self, x: Array, *index_arrays: Array) -> Array:
        self.input_shape, index = x.shape, fill_subscript(self.index, index_arrays)
        if self.returns_view:
            self.saved_index = index
        elif self.needs_input_grad[0]:
            # The caller may update an array or a list in place before `backward`.
            self.saved_index = tuple([p.copy() if hasattr(p, "copy") else p for p in index])
        return x[index]

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        if self.returns_view:
            grad_x = SliceGradient(self.backend, self.input_shape, self.saved_index, grad)
        else:
            grad_x = self.backend.scatter_add(self.input_shape, self.saved_index, grad)
        return grad_x, *[None] * (len(self.needs_input_grad) - 1)


class SliceGradient(LazyGradient):
    """Zeros of `shape`, with `grad` at the basic subscript `index`.

    The gradients of all slices of a tensor accumulate in one array, so `chunk` or a loop over
    `x[:, t]` costs one pass over x instead of several for each slice.
    """

    is_from_backend = False

    def __init__(self, backend: Backend, shape: Shape, index: tuple[Any, ...], grad: Array) -> None:
        self.backend, self.shape, self.index, self.grad = backend, shape, index, grad
        self.total: Array | None = None
        self.is_shared = False  # `evaluate` has returned `total`, which must no longer change
        self.written: tuple[int, set[int]] | None = None  # outside these positions, `total` is 0

    def try_accumulate(self, other: Array) -> bool:
        if self.is_shared or not isinstance(other, SliceGradient) or other.total is not None:
            return False
        destination, (axis, positions) = self._get_total()[other.index], other._get_extent()
        is_zero = False
        if self.written and self.written[0] == axis:
            is_zero = self.written[1].isdisjoint(positions)
            self.written[1].update(positions)
        else:
            self.written = None
        values = other.grad if is_zero else self.backend.add(destination, other.grad)
        self.backend.copy_into(destination, values)
        return True

    def evaluate(self) -> Array:
        self.is_shared = True
        return self._get_total()

    def _get_total(self) -> Array:
        if self.total is None:
            self.total = self.backend.xp.zeros(self.shape, self.grad.dtype)
            self.backend.copy_into(self.total[self.index], self.grad)
            if not self.is_shared:
                axis, positions = self._get_extent()
                self.written = axis, set(positions)
        return self.total

    def _get_extent(self) -> tuple[int, range]:
        """Return the first axis that `index` restricts (or −1), and its selected positions."""
        parts = [part for part in self.index if part is not None]
        ellipsis_position = parts.index(...)
        for position, part in enumerate(parts):
            if part not in (..., slice(None)):
                axis = position if position < ellipsis_position else position - len(parts)
                selected = range(self.shape[axis])[part]
                positions = range(selected, selected + 1) if isinstance(selected, int) else selected
                return axis % len(self.shape), positions
        return -1, range(1)


def fill_subscript(parts: tuple[Any, ...], arrays: Sequence[Array]) -> tuple[Any, ...]:
    """Replace each `INDEX_INPUT` by the next of `arrays`.

    A basic subscript gets an ellipsis, with which even one element is a view.
    """
    if all(map(is_basic_index, parts)):
        return parts if ... in parts else (*parts, ...)
    remaining = iter(arrays)
    return tuple([next(remaining) if part is INDEX_INPUT else part for part in parts])


def is_basic_index(part: Any) -> bool:
    """Return whether indexing by `part` gives a view. A boolean is a mask, not an integer."""
    return type(part) in (int, slice, EllipsisType, NoneType) or isinstance(part, np.integer)


class Gather(Function):
    """y[i, j] = x[i, indices[i, j]] for `axis` 1, and likewise for any axis and rank."""

    saved_inputs = (1,)

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, x: Array, indices: Array) -> Array:
        self.input_shape, self.index = x.shape, _create_subscript(self.backend, indices, self.axis)
        return x[self.index]

    def backward(self, grad: Array) -> tuple[Array, None]:
        return self.backend.scatter_add(self.input_shape, self.index, grad), None


class Scatter(Function):
    """A copy of x with y[i, indices[i, j]] = source[i, j] for `axis` 1, and likewise for others."""

    saved_inputs = (1,)

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, x: Array, indices: Array, source: Array) -> Array:
        self.index, y = _create_subscript(self.backend, indices, self.axis), x.copy()
        y[self.index] = source
        return y

    def backward(self, grad: Array) -> tuple[Array, None, Array]:
        grad_x = grad.copy()
        grad_x[self.index] = 0
        return grad_x, None, grad[self.index]


class ScatterAdd(Scatter):
    """`Scatter` that adds to x, so that duplicate indices accumulate."""

    def forward(self, x: Array, indices: Array, source: Array) -> Array:
        self.index = _create_subscript(self.backend, indices, self.axis)
        return self.backend.add(x, self.backend.scatter_add(x.shape, self.index, source))

    def backward(self, grad: Array) -> tuple[Array, None, Array]:
        return grad, None, grad[self.index]


def _create_subscript(backend: Backend, indices: Array, axis: int) -> tuple[Array, ...]:
    """Return `indices` for `axis`, and for each other axis a range that broadcasts with it."""
    return tuple(
        indices
        if i == axis
        else backend.xp.arange(size).reshape(size, *[1] * (indices.ndim - i - 1))
        for i, size in enumerate(indices.shape)
    )


class Arange(Function):
    """start + step · [0, 1, …, count − 1], for the scalars `start` and `step`."""

    def __init__(self, count: int) -> None:
        self.count = count

    def forward(self, start: Array, step: Array) -> Array:
        return self.backend.xp.arange(self.count, dtype=start.dtype) * step + start
