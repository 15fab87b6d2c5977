"""Padding with a constant, by reflection, by replication or circularly."""

from collections.abc import Iterator, Sequence

from scratchnet.autograd import Function
from scratchnet.backends import Array, Backend, Shape

MODES = "constant", "reflect", "replicate", "circular"

type Widths = Sequence[tuple[int, int]]  # for each axis, the elements to add before and after
type Index = tuple[slice, ...]


class Pad(Function):
    """Pad by non-negative `widths` in one of `MODES`. `value` fills the constant mode's border."""

    saved_inputs = ()

    def __init__(self, widths: Widths, mode: str = "constant", value: float = 0) -> None:
        self.widths, self.mode, self.value = widths, mode, value

    def forward(self, x: Array) -> Array:
        self.input_shape = x.shape
        if self.mode == "constant":
            return pad_constant(self.backend, x, self.widths, self.value)
        y = _allocate_around(self.backend, x, self.widths)
        for _, border, source in _iterate_borders(x.shape, self.widths, self.mode):
            self.backend.copy_into(y[border], y[source])  # a later axis overwrites the corners
        return y

    def backward(self, grad: Array) -> Array:
        if self.mode != "constant":
            grad, borders = grad.copy(), _iterate_borders(self.input_shape, self.widths, self.mode)
            for axis, border, source in reversed([*borders]):
                term, total = grad[border], grad[source]
                total += self.backend.sum(term, (axis,)) if self.mode == "replicate" else term
        return grad[get_interior(self.input_shape, self.widths)]


def pad_constant(backend: Backend, x: Array, widths: Widths, value: float) -> Array:
    """Return a copy of `x` with a border of `value`."""
    y, scalar = _allocate_around(backend, x, widths), backend.create_scalar(value, x.dtype)
    for _, border, _ in _iterate_borders(x.shape, widths, "constant"):
        backend.copy_into(y[border], scalar)
    return y


def get_interior(shape: Shape, widths: Widths) -> Index:
    """Return the index of an array of `shape` within its padded copy."""
    return tuple(slice(start, start + n) for n, (start, _) in zip(shape, widths, strict=True))


def _allocate_around(backend: Backend, x: Array, widths: Widths) -> Array:
    """Return a copy of `x` with an uninitialized border."""
    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, widths, strict=True))
    y = backend.xp.empty(shape, x.dtype)
    backend.copy_into(y[get_interior(x.shape, widths)], x)
    return y


def _iterate_borders(shape: Shape, widths: Widths, mode: str) -> Iterator[tuple[int, Index, Index]]:
    """Yield each border's axis, its index in the padded array, and that of the values it copies."""
    for axis, (length, (before, after)) in enumerate(zip(shape, widths, strict=True)):
        end, prefix = before + length, (slice(None),) * axis
        if mode == "reflect":
            sources = slice(2 * before, before, -1), slice(-after - 2, -2 * after - 2, -1)
        elif mode == "circular":
            sources = slice(length, end), slice(before, before + after)
        else:
            sources = slice(before, before + 1), slice(end - 1, end)
        if before:
            yield axis, (*prefix, slice(before)), (*prefix, sources[0])
        if after:
            yield axis, (*prefix, slice(end, None)), (*prefix, sources[1])
