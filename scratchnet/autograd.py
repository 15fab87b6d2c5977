"""Reverse-mode automatic differentiation (backpropagation) over a define-by-run graph."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import _GeneratorContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from scratchnet.backends import Array, Backend, Shape
from scratchnet.backends.types import LazyGradient, allows_lazy_gradients, evaluate_gradient

grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)


class set_grad_enabled:
    """Turn graph recording in this thread on or off: from now on, in a block, or in a function."""

    def __init__(self, mode: bool) -> None:
        self.mode, self.previous_mode = mode, grad_enabled.get()
        grad_enabled.set(mode)

    def __enter__(self) -> None:
        grad_enabled.set(self.mode)

    def __exit__(self, *exception: object) -> None:
        grad_enabled.set(self.previous_mode)

    def __call__[**P, Result](self, function: Callable[P, Result]) -> Callable[P, Result]:
        self.__exit__()
        return _use_grad_mode(self.mode)(function)


@contextmanager
def _use_grad_mode(mode: bool) -> Iterator[None]:
    token = grad_enabled.set(mode)
    try:
        yield
    finally:
        grad_enabled.reset(token)


def no_grad() -> _GeneratorContextManager[None]:
    """Disable graph recording in this thread. It also works as a decorator."""
    return _use_grad_mode(False)


def enable_grad() -> _GeneratorContextManager[None]:
    """Enable graph recording in this thread, even within `no_grad`."""
    return _use_grad_mode(True)


def inference_mode(mode: bool = True) -> _GeneratorContextManager[None]:
    """Act as `no_grad`, or as `enable_grad` if `mode` is false."""
    if callable(mode):
        raise TypeError("inference_mode: expected a boolean mode; decorate with @inference_mode()")
    return _use_grad_mode(not mode)


def is_grad_enabled() -> bool:
    """Return whether this thread records a graph."""
    return grad_enabled.get()


class Function:
    """One call of a differentiable operation on arrays. Run it with `scratchnet.apply`.

    Neither `forward` nor `backward` may write to the arrays that it receives.
    """

    backend: Backend
    needs_input_grad: tuple[bool, ...]
    autocasts = False  # in mixed precision it computes in float16, whatever dtype it returns
    is_lazy = False  # `backward` accepts a `LazyGradient`, from the engine or from a primitive
    saved_inputs: Container[int] | None = None  # input indices that `backward` reads; None for all
    returns_view = False  # the output may share memory with the first input

    def forward(self, *inputs: Any, **unused: Any) -> Array:
        """Return the output for the arrays `inputs`, and save on `self` what `backward` needs."""
        raise NotImplementedError

    def backward(self, grad: Array) -> Array | tuple[Array | None, ...]:
        """Return each input's gradient, given the output's `grad`: an array, or a tuple of them.

        A gradient may be None where `needs_input_grad` is false, and may keep broadcast axes.
        """
        raise NotImplementedError

    def count_flops(self, output: Array) -> int:
        """Count the multiplications and additions of `forward`'s matrix products, done directly."""
        return 0


class ClosureFunction(Function):
    """A `Function` whose `forward` gets the backward pass from a primitive, as `backward_fn`."""

    backward_fn: Callable[[Array], Any]

    def backward(self, grad: Array) -> Any:
        return self.backward_fn(grad)


class NonDifferentiable(Function):
    """An edge of the graph at which `backward` raises RuntimeError with `message`."""

    def __init__(self, message: str) -> None:
        self.message = message

    def backward(self, grad: Array) -> Array:
        raise RuntimeError(self.message)


@dataclass(eq=False, slots=True)
class VersionCounter:
    """The number of in-place updates of some memory, and its state. Its views share the counter."""

    value: int = 0
    is_pinned: bool = False  # of a parameter, a buffer or a leaf, so updates must write to it
    is_recorded: bool = False  # an output in a graph, which its function may have saved
    write_error: str | None = None  # why an update wouldn't have PyTorch's effect
    read_error: str | None = None  # why the memory is out of date
    successor: "VersionCounter | None" = None  # of the result of the `+=` that set that

    def check_valid(self) -> None:
        """Raise RuntimeError if the memory missed an in-place update."""
        if self.read_error:
            raise RuntimeError(self.read_error)

    def check_writable(self) -> None:
        """Raise RuntimeError if the memory must not be updated in place."""
        if self.write_error:
            raise RuntimeError(self.write_error)


@dataclass(eq=False, slots=True)
class Node:
    """A tensor's vertex in the graph. It doesn't hold the data, which may be freed earlier."""

    shape: Shape
    dtype: Any
    function: Function | None = None  # None in a leaf, and after backward has visited it
    inputs: tuple["Node | None", ...] = ()  # empty in a leaf
    saved_versions: Sequence[tuple[int, VersionCounter, int]] = ()  # input index, counter, value
    grad: Array | None = None  # kept only in a leaf
    is_frozen: bool = False  # a leaf whose tensor no longer requires a gradient


def backpropagate(root: Node, root_grad: Array, backend: Backend, autoscale: bool) -> None:
    """Add the gradient of sum(root_grad · root) to each leaf's `grad`, and free the graph.

    With `autoscale`, a back end in mixed precision scales the gradients so that none underflows.
    """
    pending, nodes, scale = {root: root_grad}, _sort_topologically(root), None
    if autoscale and backend.initial_loss_scale is not None:
        scale = _propagate_loss_and_scale(nodes, pending, backend)
    for node in nodes:
        _propagate_gradient(node, pending, backend)
    for leaf, grad in pending.items():  # last, so that lazy ones overlap all the other work
        grad = evaluate_gradient(grad)
        grad = backend.cast(grad if scale is None else backend.divide(grad, scale), leaf.dtype)
        if not leaf.is_frozen:
            leaf.grad = grad if leaf.grad is None else backend.add(leaf.grad, grad)


def _propagate_loss_and_scale(
    nodes: Sequence[Node], pending: dict[Node, Array], backend: Backend
) -> Array | None:
    """Backpropagate down to the first float16 layers, and scale up the gradients that enter them.

    Return the scale, or None if no gradient enters such a layer.
    """
    network: set[Node | None] = set()  # those layers, and all that precedes them
    for node in nodes:
        is_half = node.dtype == np.float16 or (node.function and node.function.autocasts)
        if is_half or node in network:
            network.update((node, *node.inputs))
        else:
            _propagate_gradient(node, pending, backend, min_dtype=np.float32)
    pending.update({node: evaluate_gradient(grad) for node, grad in pending.items()})
    if not (entering := [grad for node, grad in pending.items() if node.inputs and grad.size]):
        return None
    scale = backend.compute_gradient_scale(entering)
    for node, grad in pending.items():
        scaled = backend.multiply(grad, scale)
        pending[node] = backend.cast(scaled, node.dtype) if node.inputs else scaled
    return scale


def _propagate_gradient(
    node: Node, pending: dict[Node, Array], backend: Backend, min_dtype: Any = np.float16
) -> None:
    """Turn the gradient of `node` into those of its inputs, in `min_dtype` or their wider one."""
    function, node.function = node.function, None
    if function is None or node not in pending:
        return
    if not (function.is_lazy and getattr(pending[node], "is_from_backend", True)):
        pending[node] = backend.cast(evaluate_gradient(pending[node]), node.dtype)
    token = allows_lazy_gradients.set(function.is_lazy)
    try:
        grads, name = function.backward(pending.pop(node)), f"{type(function).__name__}.backward"
    finally:
        allows_lazy_gradients.reset(token)
    grads = grads if isinstance(grads, tuple) else (grads,)
    if len(grads) != len(node.inputs):
        raise ValueError(f"{name} returned {len(grads)} gradients for {len(node.inputs)} inputs")
    for source, grad in zip(node.inputs, grads, strict=True):
        if source is None or grad is None:
            continue
        if not isinstance(grad, LazyGradient):
            dtype = np.promote_types(source.dtype, min_dtype)
            grad = backend.cast(_unbroadcast(grad, source, name, backend), dtype)
        elif not source.inputs:
            grad.start()
        pending[source] = (
            backend.add_gradients(pending[source], grad) if source in pending else grad
        )


def _unbroadcast(grad: Array, source: Node, caller: str, backend: Backend) -> Array:
    """Sum `grad` over the axes along which `source` was broadcast, in the wider dtype."""
    if grad.shape == (shape := source.shape):
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    if len(padded) > grad.ndim or any(p not in (1, g) for p, g in zip(padded, grad.shape)):  # noqa: B905
        raise ValueError(f"{caller} returned gradient shape {grad.shape} for input shape {shape}")
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return backend.sum(grad, axes, np.promote_types(grad.dtype, source.dtype)).reshape(shape)


def _check_saved_versions(node: Node) -> None:
    """Raise RuntimeError if an input that `node` saved was updated in place since."""
    for index, counter, saved_value in node.saved_versions:
        if counter.value != saved_value:
            raise RuntimeError(
                f"input {index} of {type(node.function).__name__} was updated in place after the "
                "forward pass, so its gradient would be wrong: call backward() before step(), "
                "load_state_dict() or an in-place operator, or run forward again"
            )


def _sort_topologically(root: Node) -> list[Node]:
    """Return the nodes under `root`, each after its consumers. Iterative, so depth is unlimited."""
    order, visited, stack = [], set(), [(root, False)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            order.append(node)
        elif node not in visited:
            if node.inputs and node.function is None:
                raise RuntimeError("backward has already freed this graph: run forward again")
            _check_saved_versions(node)
            visited.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in node.inputs if source is not None)
    return order[::-1]
