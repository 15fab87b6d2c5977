"""An ONNX graph under construction, with lazy transposes and reshapes.

Our images are NHWC and ONNX's convolutions take NCHW. So a value stays in the axis order in which
it was produced, and is transposed only for a node that needs another. A reshape is deferred in the
same way, and a second one often cancels it before any node reads the value.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from scratchnet.autograd import Function

type Order = tuple[int, ...]  # a layout: our axis at each of the ONNX tensor's positions
type Size = tuple[int, ...]  # of one axis, in each trace
type Operand = Value | np.ndarray
type Input = str | np.ndarray | float | list[int]  # of a node: a name, or a constant
type Rules = dict[type[Function], Callable[..., Value]]

CHANNELS_FIRST = 0, 3, 1, 2
UNIT_SIZE: Size = 1, 1
DEPENDS_ON_INPUT = (
    "it takes a number or an array that changes with the input's size or values, and a trace would "
    "make it constant; compute that with Tensor's methods, such as mean(0) for sum(0) / len(x)"
)


class UnsupportedError(Exception):
    """An operation can't be expressed in ONNX. The message has the reason and the remedy."""


def get_identity_order(ndim: int) -> Order:
    """Return the layout that has `ndim` axes in scratchnet's order."""
    return tuple(range(ndim))


def is_static(size: Size) -> bool:
    """Return whether an axis has the same size in every trace."""
    return len(set(size)) == 1


def multiply_sizes(sizes: Sequence[Size]) -> Size:
    """Return the size of the axis that merges axes of `sizes`."""
    return tuple(map(math.prod, zip(UNIT_SIZE, *sizes, strict=True)))


def get_sizes(x: Operand) -> tuple[Size, ...]:
    """Return the size of each axis of a value or a constant."""
    return x.sizes if isinstance(x, Value) else tuple((size, size) for size in x.shape)


def get_export_dtype(dtype: Any) -> np.dtype:
    """Return float32 for any float type, since all runtimes have it, and otherwise `dtype`."""
    return np.dtype(np.float32 if np.dtype(dtype).kind == "f" else dtype)


@dataclass(frozen=True)
class Value:
    """A tensor that depends on the input: the ONNX tensor `name` in `order`, or `base` reshaped."""

    sizes: tuple[Size, ...]
    dtype: np.dtype
    order: Order
    name: str = ""
    base: "Value | None" = None

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def bind_name(self, name: str, order: Order | None = None) -> "Value":
        """Return this value as held by the ONNX tensor `name` in `order`, by default ours."""
        return Value(self.sizes, self.dtype, order or get_identity_order(self.ndim), name)

    def reshape(self, sizes: Sequence[Size]) -> "Value":
        """Return a deferred reshape to `sizes`, which adds no node."""
        base = self.base or self
        if base.sizes == tuple(sizes):
            return base
        return Value(tuple(sizes), self.dtype, get_identity_order(len(sizes)), base=base)

    def resize_axis(self, axis: int, size: Size) -> "Value":
        """Return a copy whose `axis` has `size`."""
        return replace(self, sizes=(*self.sizes[:axis], size, *self.sizes[axis + 1 :]))

    def needs_transpose(self, order: Order) -> bool:
        """Return whether changing to `order` moves any data, which axes of size 1 don't."""
        long_axes = [axis for axis, size in enumerate(self.sizes) if size != UNIT_SIZE]
        return [a for a in self.order if a in long_axes] != [a for a in order if a in long_axes]


def create_value(shapes: Sequence[tuple[int, ...]], dtype: Any) -> Value:
    """Return an unnamed value for a tensor of `dtype` that has one of `shapes` in each trace."""
    sizes = tuple(zip(*shapes, strict=True))
    return Value(sizes, get_export_dtype(dtype), get_identity_order(len(sizes)))


class Node(NamedTuple):
    """An ONNX node, without the name of its output."""

    op_type: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]


class Graph:
    """ONNX nodes and constants, each deduplicated. A constant is named by its content's hash."""

    def __init__(self, constants: dict[str, np.ndarray]) -> None:
        self.constants = constants
        self.nodes: dict[Node, str] = {}  # to the names of their outputs, in execution order
        self._dynamic_axes: dict[Size, tuple[str, int]] = {}  # a tensor and its axis of each size

    def add_node(self, op_type: str, /, *inputs: Input, **attributes: Any) -> str:
        """Add an ONNX node unless an equal one exists, and return the name of its output."""
        names = tuple(x if isinstance(x, str) else self._add_constant(x) for x in inputs)
        node = Node(op_type, names, tuple(attributes.items()))
        return self.nodes.setdefault(node, f"{op_type}_{len(self.nodes)}")

    def _add_constant(self, value: Input) -> str:
        """Store `value` as an initializer, and return its name. A list becomes int64."""
        array = np.asarray(value, np.int64 if isinstance(value, list) else None)
        array = np.asarray(array, get_export_dtype(array.dtype), order="C")
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
        self.constants.setdefault(name := f"constant_{digest.hexdigest()[:16]}", array)
        return name

    def register_axes(self, x: Value) -> None:
        """Let `add_size` read the dynamic sizes of `x`."""
        for position, axis in enumerate(x.order):
            if x.name and not is_static(x.sizes[axis]):
                self._dynamic_axes.setdefault(x.sizes[axis], (x.name, position))

    def add_size(self, size: Size) -> Input:
        """Return `size` as an int64 input of shape [1].

        A dynamic size is that of a registered axis; or that times, divided by or plus a constant;
        or a multiple of the product of two or three.
        """
        if is_static(size):
            return [size[0]]
        if size in self._dynamic_axes:
            name, axis = self._dynamic_axes[size]
            return self.add_node("Gather", self.add_node("Shape", name), [axis])
        for known in self._dynamic_axes:
            if ratio := _get_ratio(size, known):
                return self.add_node("Mul", self.add_size(known), [ratio])
            if ratio := _get_ratio(known, size):
                return self.add_node("Div", self.add_size(known), [ratio])
        for count in 2, 3:
            for factors in itertools.combinations_with_replacement(self._dynamic_axes, count):
                if ratio := _get_ratio(size, multiply_sizes(factors)):
                    product: Input = [ratio]
                    for factor in factors:
                        product = self.add_node("Mul", self.add_size(factor), product)
                    return product
        for known in self._dynamic_axes:
            if (offset := size[0] - known[0]) == size[1] - known[1]:
                return self.add_node("Add", self.add_size(known), [offset])
        raise UnsupportedError(DEPENDS_ON_INPUT)

    def add_shape(self, sizes: Sequence[Size]) -> Input:
        """Return `sizes` as an int64 input."""
        if all(map(is_static, sizes)):
            return [size[0] for size in sizes]
        return self.add_node("Concat", *map(self.add_size, sizes), axis=0)

    def to_input(self, x: Operand, order: Order | None = None, dtype: Any = None) -> Input:
        """Return `x` as a node's input of `dtype` in `order`, by default its dtype and our order.

        If `order` has more axes than `x`, leading axes of size 1 are added.
        """
        order, dtype = order or get_identity_order(x.ndim), get_export_dtype(dtype or x.dtype)
        if isinstance(x, np.ndarray):
            if x.ndim:
                x = np.expand_dims(x, get_identity_order(len(order) - x.ndim)).transpose(order)
            return x.astype(dtype, copy=False)
        name = self.materialize(x.reshape((UNIT_SIZE,) * (len(order) - x.ndim) + x.sizes), order)
        return name if dtype == x.dtype else self.add_node("Cast", name, to=dtype)

    def to_value(self, x: Operand) -> Value:
        """Return `x` as a value, for a rule that tracks its layout."""
        if isinstance(x, Value):
            return x
        return create_value([x.shape] * 2, x.dtype).bind_name(self._add_constant(x))

    def materialize(self, x: Value, order: Order) -> str:
        """Return the name of `x` in `order`, after adding any Transpose or Reshape that needs."""
        if x.base is None and x.order == order:
            return x.name
        if x.needs_transpose(order):
            permutation = tuple(map(x.order.index, order))
            return self.add_node("Transpose", self.materialize(x, x.order), perm=permutation)
        base = x.base or x
        identity = get_identity_order(base.ndim)
        base_order = identity if x.base and base.needs_transpose(identity) else base.order
        name = self.materialize(base, base_order)
        before, after = [base.sizes[a] for a in base_order], [x.sizes[a] for a in order]
        return self.add_node("Reshape", name, self._encode_shape(before, after))

    def _encode_shape(self, before: Sequence[Size], after: Sequence[Size]) -> Input:
        """Return `after` as a Reshape's target: 0 copies a size of `before`, and −1 infers one."""
        shape = [
            size[0] if is_static(size) else 0 if size in before[axis : axis + 1] else -1
            for axis, size in enumerate(after)
        ]
        return self.add_shape(after) if shape.count(-1) > 1 else shape


def _get_ratio(size: Size, divisor: Size) -> int:
    """Return the integer that `size` is `divisor` times in every trace, or 0 if there is none."""
    ratio = size[-1] // (divisor[-1] or 1)
    return ratio if size == tuple(ratio * n for n in divisor) else 0
