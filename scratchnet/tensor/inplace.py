"""In-place methods, augmented assignment (`+=`) and item assignment.

An update writes to the tensor's memory, unless autograd or a trace has to see it. Then the tensor
takes the result's memory instead, and its views, which would miss the update, are invalidated. So
a program gets PyTorch's result or an error.
"""

import functools
from collections.abc import Callable
from typing import Any, Concatenate

import numpy as np

from scratchnet.autograd import Node, NonDifferentiable, grad_enabled
from scratchnet.ops.indexing import fill_subscript, is_basic_index
from scratchnet.ops.movement import Copy
from scratchnet.random import Generator
from scratchnet.tensor import sampling
from scratchnet.tensor.core import Gradient, Operand, Tensor, apply, is_observed
from scratchnet.tensor.creation import arange
from scratchnet.tensor.indexing import cast_value, masked_fill, scatter, split_subscript

_INVALIDATED_BY_OPERATOR = (
    "another name or a view of this tensor was the left side of an operator such as `a += b`, "
    "which PyTorch runs in place and scratchnet doesn't: write `a = a + b` to keep this tensor's "
    "values, or `a.add_(b)` to update them"
)
_INVALIDATED_BY_METHOD = (
    "this tensor shares memory with one that was updated in place while autograd or a trace "
    "recorded it, and didn't get the update: assign to the base tensor, as in `x[:, 0] = "
    "x[:, 0].clamp(0, 1)`, or clone() the view before updating it"
)
_UPDATED_WITHOUT_GRADIENT = (
    "backward reached the result of an operator such as `a += b` under no_grad(): write "
    "`a = a + b` there to stop the gradient, or `a.add_(b)` to pass it through, as PyTorch does"
)


def create_method[**P](
    function: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Return a method such as `add_`, which stores the result of `function` in its tensor."""

    @functools.wraps(function)
    def update(tensor: Tensor, /, *arguments: P.args, **keywords: P.kwargs) -> Tensor:
        return _store(tensor, function(tensor, *arguments, **keywords))

    return update


def create_operator(function: Callable[..., Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    """Return a method such as `__iadd__` that applies `function`.

    It updates a parameter, a buffer, a gradient or a leaf that requires one. For any other tensor
    it returns a new one, and invalidates the old one, which PyTorch would have updated.
    """

    def assign(tensor: Tensor, other: Operand) -> Tensor:
        result = function(tensor, other)
        if _owns_state(tensor):
            return _store(tensor, result)
        _check_differentiable(tensor, result)
        if tensor.node and not grad_enabled.get():
            marker = NonDifferentiable(_UPDATED_WITHOUT_GRADIENT)
            result.node = Node(result.shape, result.dtype, marker, (tensor.node,))
        tensor.version.read_error = _INVALIDATED_BY_OPERATOR
        tensor.version.successor = result.version
        return result

    return assign


def _owns_state(tensor: Tensor) -> bool:
    """Return whether `tensor` is a parameter, a buffer, a gradient or a leaf that requires one."""
    is_trained = tensor.requires_grad and tensor.is_leaf
    return tensor.is_module_state or is_trained or isinstance(tensor, Gradient)


def _check_differentiable(tensor: Tensor, value: Tensor) -> None:
    """Raise RuntimeError if `tensor` must keep its memory, and storing `value` needs a gradient."""
    needs_gradient = (tensor.requires_grad or value.requires_grad) and grad_enabled.get()
    if needs_gradient and tensor.version.is_pinned:
        raise RuntimeError(
            "an in-place update of a parameter, a buffer, a leaf or a view of one can't be "
            "differentiated: run it under no_grad(), or write `a = a + b`"
        )


def _writes_memory(tensor: Tensor, value: Tensor) -> bool:
    """Return whether `value` is to be written into the memory of `tensor`, or to replace it."""
    if not isinstance(tensor, Gradient):
        tensor.version.check_writable()
    _check_differentiable(tensor, value)
    if tensor.version.is_pinned:
        return True
    if isinstance(tensor, Gradient):
        return False
    is_recorded = tensor.version.is_recorded or (value.requires_grad and grad_enabled.get())
    return not (is_recorded or is_observed())


def _store(tensor: Tensor, result: Tensor) -> Tensor:
    """Give `tensor` the values of `result`, which shares no memory, and return `tensor`."""
    if result.shape != tensor.shape:
        raise ValueError(f"can't store shape {result.shape} in place in a tensor of {tensor.shape}")
    if result.dtype != tensor.dtype:
        if not np.can_cast(result.dtype, tensor.dtype, "same_kind"):
            raise TypeError(f"can't store {result.dtype} in place in a tensor of {tensor.dtype}")
        result = result.astype(tensor.dtype)
    if _writes_memory(tensor, result):
        tensor.backend.copy_into(tensor.data, result.data)
        tensor.increment_version()
        return tensor
    tensor.version.read_error = _INVALIDATED_BY_METHOD
    if isinstance(tensor, Gradient):
        tensor.replace_data(result.data)
        return tensor
    tensor.data, tensor.version = result.data, result.version
    if grad_enabled.get():
        tensor.node = result.node
    tensor.version.is_recorded = tensor.requires_grad
    return tensor


def create_reshape_method[**P](
    function: Callable[Concatenate[Tensor, P], Tensor],
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """Return a method such as `squeeze_`, which turns its tensor into the view `function` gives."""

    @functools.wraps(function)
    def update(tensor: Tensor, /, *arguments: P.args, **keywords: P.kwargs) -> Tensor:
        if _owns_state(tensor) or (tensor.requires_grad and not grad_enabled.get()):
            raise RuntimeError(f"this tensor's shape is fixed: write `a = a.{function.__name__}()`")
        view = function(tensor, *arguments, **keywords)
        tensor.data, tensor.node = view.data, view.node
        return tensor

    return update


def copy_(input: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrite this tensor with `src`, which is broadcast and converted."""
    source = src.to(input.backend) if isinstance(src, Tensor) else src
    input.version.check_valid()
    return _store(input, apply(Copy(input.shape), cast_value(source, input)))


def fill_(input: Tensor, value: Operand) -> Tensor:
    """Set every element to the scalar `value`."""
    return copy_(input, value)


def zero_(input: Tensor) -> Tensor:
    """Set every element to 0."""
    return copy_(input, 0)


def uniform_(
    input: Tensor, a: float = 0, b: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill with values that are uniform in [a, b)."""
    return copy_(input, sampling.rand_like(input, generator=generator) * (b - a) + a)


def normal_(
    input: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill from a normal distribution."""
    return copy_(input, sampling.randn_like(input, generator=generator) * std + mean)


def bernoulli_(
    input: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None
) -> Tensor:
    """Fill with 1 with probability `p`, and otherwise 0."""
    return copy_(input, sampling.bernoulli(input, p, generator=generator))


def detach_(input: Tensor) -> Tensor:
    """Stop requiring a gradient, and return this tensor."""
    return input.requires_grad_(False)


def set_item(input: Tensor, index: Any, value: Operand) -> None:
    """Assign `value`, which is broadcast and converted, to `input[index]`."""
    if isinstance(value, Tensor) and value.version is input.version.successor:
        # This call completes `input[index] += other`, whose operator invalidated `input`.
        input.version.read_error = input.version.successor = None
    input.version.check_valid()
    source = cast_value(value.to(input.backend) if isinstance(value, Tensor) else value, input)
    source.version.check_valid()
    if isinstance(index, Tensor) and index.dtype == np.bool and source.ndim == 0:
        if index.shape != input.shape[: index.ndim]:
            raise IndexError(f"a mask of shape {index.shape} doesn't fit the shape {input.shape}")
        mask = index.to(input.backend)[..., *[None] * (input.ndim - index.ndim)]
        _store(input, masked_fill(input, mask, source))  # which needs no count on the host
    elif _writes_memory(input, source):
        _write_item(input, index, source.clone() if source.version is input.version else source)
    else:
        offsets = arange(input.numel(), device=input.backend).reshape(input.shape)[index]
        values = apply(Copy(offsets.shape), _drop_leading_axes(source, offsets.ndim))
        updated = scatter(input.flatten(), 0, offsets.flatten(), values.flatten())
        _store(input, updated.reshape(input.shape))


def _write_item(input: Tensor, index: Any, source: Tensor) -> None:
    """Write `source` into the memory of `input[index]`."""
    parts, tensors = split_subscript(index, input)
    for tensor in tensors:
        tensor.version.check_valid()
    subscript = fill_subscript(parts, [tensor.data for tensor in tensors])
    if all(map(is_basic_index, parts)):
        destination = input.data[subscript]
        input.backend.copy_into(destination, _drop_leading_axes(source, destination.ndim).data)
    else:
        input.data[subscript] = source.data
    input.increment_version()


def _drop_leading_axes(source: Tensor, ndim: int) -> Tensor:
    """Remove the leading axes of size 1 by which `source` exceeds `ndim` axes."""
    return source.squeeze(range(source.ndim - ndim)) if source.ndim > ndim else source
