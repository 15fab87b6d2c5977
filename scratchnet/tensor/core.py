"""`Tensor`'s storage and gradient, and `apply`, through which every operation passes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from scratchnet.autograd import Function, Node, VersionCounter, backpropagate, grad_enabled
from scratchnet.backends import Array, Backend, Shape, get_backend

if TYPE_CHECKING:
    from scratchnet.tensor.methods import TensorMethods
else:  # its functions need `Tensor`, so `methods` installs them after this module has loaded
    TensorMethods = object

type Operand = Tensor | float | np.ndarray
type Observer = Callable[[Function, tuple[Tensor | None, ...], Tensor], None]
type Reader = Callable[[Tensor], None]

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())
_readers: ContextVar[tuple[Reader, ...]] = ContextVar("readers", default=())


class Tensor(TensorMethods):
    """An array on a back end, with an optional gradient.

    Args:
        data: An array, which keeps its dtype, or Python numbers, whose floats become float32.
        requires_grad: Whether `backward` computes this tensor's `grad`.
        backend: Where the data lives. The default is the CPU.
    """

    __slots__ = ("_grad", "_leaf", "backend", "data", "node", "version")
    is_module_state = False  # true of `nn.Parameter` and `nn.Buffer`
    __array_ufunc__ = None  # so that `array * tensor` calls `__rmul__`

    def __init__(
        self, data: Any, requires_grad: bool = False, backend: Backend | None = None
    ) -> None:
        if requires_grad not in (False, True):
            raise TypeError(f"got {requires_grad=}: Tensor() takes data, and zeros() takes sizes")
        self.backend = backend or get_backend()
        if not hasattr(data, "dtype"):
            data = np.array(data)
            data = data.astype(np.float32) if data.dtype.kind == "f" else data
        self.data: Array = self.backend.asarray(data)
        self.node: Node | None = None
        self._leaf: Node | None = None  # outlives `requires_grad = False`, with its `grad`
        self._grad: Gradient | None = None  # cached, so that every name sees an update of it
        self.version = VersionCounter(0, self.is_module_state)
        if requires_grad:
            self.requires_grad = True

    def __repr__(self) -> str:
        return f"Tensor({self.numpy()}, {self.dtype}, {self.backend.name})"

    def __len__(self) -> int:
        return len(self.data)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"expected a 0-d integer tensor, got {self.dtype} {self.shape}")
        return int(self)

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec or not self.ndim else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)  # or NumPy would index it element by element

    @property
    def shape(self) -> Shape:
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        return int(self.data.ndim)

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def device(self) -> Backend:
        """The back end, under the name that `device=` arguments take."""
        return self.backend

    @property
    def is_cuda(self) -> bool:
        """Whether the data is on a GPU."""
        return self.backend.type == "cuda"

    @property
    def T(self) -> "Tensor":
        """A view with the axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> "Tensor":
        """A view with the last two axes swapped."""
        return self.transpose(-2, -1)

    def numpy(self) -> np.ndarray:
        """Return a copy of the data on the host."""
        self.version.check_valid()
        for reader in _readers.get():
            reader(self)
        return self.backend.to_host(self.data)

    def item(self) -> Any:
        """Return the only element as a Python number."""
        return self.numpy().item()

    def tolist(self) -> Any:
        """Return the elements as nested lists of Python numbers."""
        return self.numpy().tolist()

    # Differentiation

    @property
    def requires_grad(self) -> bool:
        """Whether operations on this tensor are recorded for `backward`."""
        return self.node is not None

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if not requires_grad:
            self.node = None
        elif self.dtype.kind != "f":
            raise TypeError(f"only floats have gradients, not {self.dtype}")
        elif self.node is None:
            if self._leaf and (self._leaf.shape, self._leaf.dtype) != (self.shape, self.dtype):
                self._leaf = None
            self.node = self._leaf = self._leaf or Node(self.shape, self.dtype)
            self.version.is_pinned = True
        if self._leaf:
            self._leaf.is_frozen = not requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether this tensor is not the result of a recorded operation."""
        return self.node is None or not self.node.inputs

    @property
    def grad(self) -> "Tensor | None":
        """A leaf's accumulated gradient. Assign to it or update it in place, but not its `data`."""
        if self.node is None or self.node.grad is None:
            return None
        if self._grad is None or self._grad.data is not self.node.grad:
            self._grad = Gradient(self.node, self.backend)
        self._grad.version.check_valid()  # optimizers read its `data`, which has no check
        return self._grad

    @grad.setter
    def grad(self, grad: "Tensor | None") -> None:
        if grad is not None and grad.shape != self.shape:
            raise ValueError(f"expected grad.shape == {self.shape}, got {grad.shape}")
        if grad is not None:
            grad.version.check_valid()
        if grad is not self._grad:
            self._grad = None
        if node := self.node or self._leaf:
            node.grad = None if grad is None else grad.data

    def backward(self, gradient: "Operand | None" = None) -> None:
        """Backpropagate from this tensor, accumulate into each leaf's `grad`, and free the graph.

        `gradient` is that of the loss with respect to this tensor, and is 1 for a scalar.
        """
        if self.node is None:
            raise RuntimeError("nothing that this tensor was computed from requires a gradient")
        self.version.check_valid()
        if gradient is None and self.data.size != 1:
            raise ValueError(f"backward from a tensor of shape {self.shape} needs `gradient`")
        root_grad = self.backend.xp.empty(self.shape, self.dtype)
        self.backend.copy_into(
            root_grad, to_operand(1 if gradient is None else gradient, self).data
        )
        backpropagate(self.node, root_grad, self.backend, autoscale=gradient is None)

    def detach(self) -> "Tensor":
        """Return a tensor that shares this one's data and requires no gradient."""
        detached = Tensor(self.data, backend=self.backend)
        detached.version = self.version
        return detached

    def increment_version(self) -> None:
        """Record an in-place update of `data`, so that graphs that saved it refuse `backward`."""
        self.version.value += 1


class Gradient(Tensor):
    """A leaf's `grad`. Leaves may share its memory, so an in-place update replaces that."""

    __slots__ = ("_owner",)
    _VIEW_ERROR = "a view of a gradient can't be updated in place: write `w.grad[index] = values`"

    def __init__(self, owner: Node, backend: Backend) -> None:
        super().__init__(owner.grad, backend=backend)
        self._owner, self.data, self.version.write_error = owner, owner.grad, self._VIEW_ERROR

    def detach(self) -> Tensor:
        return self if self.node is None else super().detach()

    def replace_data(self, data: Array) -> None:
        """Hold `data`, and give it to the leaf unless that has another gradient by now."""
        if self._owner.grad is self.data:
            self._owner.grad = data
        self.data, self.version = data, VersionCounter(write_error=self._VIEW_ERROR)


def to_python_scalar(value: Any) -> Any:
    """Convert a NumPy scalar, which would promote float32 to float64. Return others unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def create_scalar(value: float, dtype: Any, backend: Backend) -> Tensor:
    """Return `value` as an operand of `dtype` for an elementwise operation, with no upload."""
    scalar = Tensor.__new__(Tensor)
    scalar.backend, scalar.data = backend, backend.create_scalar(value, dtype)
    scalar.node = scalar._leaf = scalar._grad = None
    scalar.version = VersionCounter()
    return scalar


def to_operand(value: Operand, other: Tensor) -> Tensor:
    """Convert `value` to a tensor on the back end of `other`.

    A number gets the dtype of `other` if that has its kind. Otherwise a float gets float32.
    """
    if isinstance(value, Tensor):
        return value
    value = to_python_scalar(value)
    if isinstance(value, (int, float)):
        dtype = np.result_type(other.dtype, value)
        is_promoted = dtype.kind == "f" and other.dtype.kind != "f"
        return create_scalar(value, np.float32 if is_promoted else dtype, other.backend)
    return Tensor(value, backend=other.backend)


def apply(function: Function, *inputs: Tensor | None) -> Tensor:
    """Run a new `function` on `inputs`, and record it in the graph if any requires a gradient."""
    if hasattr(function, "needs_input_grad"):  # a second call would overwrite what the first saved
        raise RuntimeError(f"a Function can be applied once: make a new {type(function).__name__}")
    is_recording, backend = grad_enabled.get(), None
    arrays: list[Array] = []
    nodes: list[Node | None] = []
    for tensor in inputs:  # one plain loop, since this runs for every operation
        if tensor is None:
            arrays.append(None)
            nodes.append(None)
            continue
        if tensor.backend is not backend:
            if backend is not None:
                name = type(function).__name__
                raise ValueError(f"{name} got tensors on {backend} and on {tensor.backend}")
            backend = tensor.backend
        if tensor.version.read_error:
            raise RuntimeError(tensor.version.read_error)
        arrays.append(tensor.data)
        nodes.append(tensor.node if is_recording else None)
    if backend is None:
        raise ValueError(f"{type(function).__name__} needs at least one tensor")
    function.backend = backend
    function.needs_input_grad = tuple([node is not None for node in nodes])
    output = Tensor(function.forward(*arrays), False, backend)
    if function.returns_view and inputs[0] is not None:
        output.version = inputs[0].version
    if any(function.needs_input_grad) and output.data.dtype.kind == "f":
        output.version.is_recorded = True
        saved_inputs = function.saved_inputs
        versions = [
            (index, tensor.version, tensor.version.value)
            for index, tensor in enumerate(inputs)
            if tensor is not None and (saved_inputs is None or index in saved_inputs)
        ]
        output.node = Node(output.shape, output.dtype, function, tuple(nodes), versions)
    for observer in _observers.get():
        observer(function, inputs, output)
    return output


def is_observed() -> bool:
    """Return whether this thread is within `observing`."""
    return bool(_observers.get())


@contextmanager
def observing(observer: Observer, *readers: Reader) -> Iterator[None]:
    """Within the block, call `observer(function, inputs, output)` after every operation.

    Each of `readers` is called with every tensor whose values are copied to the host.
    """
    observers_token = _observers.set((*_observers.get(), observer))
    readers_token = _readers.set((*_readers.get(), *readers))
    try:
        yield
    finally:
        _observers.reset(observers_token)
        _readers.reset(readers_token)
