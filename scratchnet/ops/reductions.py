"""Reductions: sum, mean, product, extrema and their indices, cumulative sums and sorting."""

import math

from scratchnet.autograd import Function
from scratchnet.backends import Array


class Reduction(Function):
    """The base of operations that reduce `axes` to size 1, so that the gradient broadcasts back."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes


class Sum(Reduction):
    saved_inputs = ()

    def forward(self, x: Array) -> Array:
        self.input_shape = x.shape
        return self.backend.sum(x, self.axes)

    def backward(self, grad: Array) -> Array:
        return self.backend.xp.broadcast_to(grad, self.input_shape)


class Mean(Reduction):
    saved_inputs = ()

    def forward(self, x: Array) -> Array:
        self.input_shape = x.shape
        return self.backend.mean(x, self.axes)

    def backward(self, grad: Array) -> Array:
        count = math.prod(self.input_shape[axis] for axis in self.axes)
        return self.backend.xp.broadcast_to(self.backend.scale(grad, 1 / count), self.input_shape)


class Max(Reduction):
    """The maximum. Its gradient is split evenly among tied elements."""

    def forward(self, x: Array) -> Array:
        self.x, self.y = x, x.max(self.axes, keepdims=True)
        return self.y

    def backward(self, grad: Array) -> Array:
        is_max = (self.x == self.y).astype(grad.dtype)
        return grad * is_max / is_max.sum(self.axes, keepdims=True)


class Min(Max):
    def forward(self, x: Array) -> Array:
        self.x, self.y = x, x.min(self.axes, keepdims=True)
        return self.y


class Product(Reduction):
    def forward(self, x: Array) -> Array:
        self.x = x
        return x.prod(self.axes, keepdims=True)

    def backward(self, grad: Array) -> Array:
        # Each element's derivative is the product of the others, which y / x misses at a zero.
        is_zero = self.x == 0
        nonzero = self.x + is_zero
        has_no_other_zero = is_zero.sum(self.axes, keepdims=True) == is_zero
        return grad * has_no_other_zero * (nonzero.prod(self.axes, keepdims=True) / nonzero)


class ArgMax(Function):
    """The int64 index of the first maximum along `axis`, which is kept with size 1."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, x: Array) -> Array:
        return x.argmax(self.axis, keepdims=True)


class ArgMin(ArgMax):
    def forward(self, x: Array) -> Array:
        return x.argmin(self.axis, keepdims=True)


class ArgSort(Function):
    """The first `count` indices (or all, if None) of a stable sort along `axis`."""

    def __init__(self, axis: int, descending: bool, count: int | None = None) -> None:
        self.axis, self.descending, self.count = axis, descending, count

    def forward(self, x: Array) -> Array:
        rows = x.swapaxes(self.axis, -1)
        if self.descending:  # reversed twice, so that ties stay in order
            indices = rows.shape[-1] - 1 - self.backend.argsort(rows[..., ::-1])[..., ::-1]
        else:
            indices = self.backend.argsort(rows)
        return indices[..., : self.count].swapaxes(self.axis, -1)


class CumulativeSum(Function):
    saved_inputs = ()

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, x: Array) -> Array:
        return self._accumulate(x)

    def backward(self, grad: Array) -> Array:
        reverse = (*[slice(None)] * self.axis, slice(None, None, -1))
        return self._accumulate(grad[reverse])[reverse]

    def _accumulate(self, x: Array) -> Array:
        if x.dtype != "float16":
            return x.cumsum(self.axis)
        return self.backend.cast(x.cumsum(self.axis, dtype="float32"), x.dtype)  # it stalls at 2048
