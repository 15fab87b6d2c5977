"""`Module`, the base class of layers and networks, with its parameters, buffers and state dict."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from scratchnet.backends import Backend, get_backend
from scratchnet.nn.hooks import Hook, RemovableHandle, call_with_hooks
from scratchnet.nn.state import IncompatibleKeys, load_tensors
from scratchnet.schema import is_scratchnet_code
from scratchnet.tensor import Tensor, check_boolean

__all__ = ["Buffer", "Module", "Parameter"]


class Parameter(Tensor):
    """A trainable tensor. A module's other tensors are saved, but not trained."""

    __slots__ = ()
    is_module_state = True

    def __init__(
        self, data: Any, requires_grad: bool = True, backend: Backend | None = None
    ) -> None:
        check_boolean("requires_grad", requires_grad)
        data, backend = _copy_if_tensor(data, backend)
        super().__init__(data, requires_grad=requires_grad, backend=backend)


class Buffer(Tensor):
    """A module's non-trainable state. As for a parameter, `+=` updates it in place."""

    __slots__ = ()
    is_module_state = True

    def __init__(self, data: Any, backend: Backend | None = None) -> None:
        data, backend = _copy_if_tensor(data, backend)
        super().__init__(data, backend=backend)


def _copy_if_tensor(data: Any, backend: Backend | None) -> tuple[Any, Backend | None]:
    """Replace a tensor by a copy of its array, whose back end is then the default."""
    if not isinstance(data, Tensor):
        return data, backend
    return (data.numpy(), backend) if backend else (data.data.copy(), data.backend)


class MemberList[T](list[T]):
    """A list that `next` accepts too, as it accepts the generators that PyTorch returns."""

    @functools.cached_property
    def _iterator(self) -> Iterator[T]:
        return iter(self)

    def __next__(self) -> T:
        return next(self._iterator)


class Module:
    """The base class of layers and networks. A subclass implements `forward`.

    Tensors and submodules are found among its attributes, also inside lists, tuples and dicts,
    in the order of assignment. Calling `super().__init__()` is optional.
    """

    training = True
    frozen = False
    built_from: tuple[tuple[Any, ...], dict[str, Any]]
    _hooks: tuple[Hook, ...] = ()
    _replayer: Callable[..., Any] | None = None  # set by `fold`
    _non_persistent_buffers: frozenset[str] = frozenset()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:  # which would ignore them
            raise TypeError(f"{cls.__name__}() takes no arguments, got {[*args, *kwargs]}")
        module = super().__new__(cls)
        module.built_from = args, kwargs  # a model file stores these to rebuild the module
        return module

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        """Compute the output. Calling the module runs this, with its hooks."""
        raise NotImplementedError(f"{type(self).__name__} has no `forward` method")

    def __call__(self, /, *inputs: Any, **options: Any) -> Tensor:
        if self._hooks:
            return call_with_hooks(self, inputs, options)  # type: ignore[no-any-return]
        if self._replayer and not options and "forward" not in vars(self):
            return self._replayer(self, type(self).forward, *inputs)  # type: ignore[no-any-return]
        return self.forward(*inputs, **options)

    # Members

    def _get_attributes(self) -> Iterable[tuple[str, Any]]:
        """Return the names and values among which the members are found."""
        return vars(self).items()

    def _iterate_own_members(self, prefix: str = "") -> Iterator[tuple[str, "Module | Tensor"]]:
        """Yield the path of each child module and of each tensor that no child holds."""
        for name, value in self._get_attributes():
            if name != "built_from" and isinstance(value, _SEARCHED_TYPES):
                yield from _iterate_members(value, prefix + name)

    def named_members(self, prefix: str = "") -> Iterator[tuple[str, "Module | Tensor"]]:
        """Yield the path of every module and tensor within, a shared one once for each path."""
        for path, member in self._iterate_own_members(prefix):
            yield path, member
            if isinstance(member, Module):
                yield from member.named_members(f"{path}.")

    def _select_members[T](
        self, cls: type[T], prefix: str, recurse: bool, remove_duplicate: bool
    ) -> MemberList[tuple[str, T]]:
        """Return the paths and members of type `cls`, for the methods that follow."""
        iterate = self.named_members if recurse else self._iterate_own_members
        selected: MemberList[tuple[str, T]] = MemberList()
        seen_ids: set[int] = set()
        for path, member in iterate(prefix and f"{prefix}."):
            if isinstance(member, cls) and not (remove_duplicate and id(member) in seen_ids):
                selected.append((path, member))
                seen_ids.add(id(member))
        return selected

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> MemberList[tuple[str, "Module"]]:
        """Return this module and all of its submodules, depth first, each after its path."""
        submodules = self._select_members(Module, prefix, True, remove_duplicate)
        return MemberList([(prefix, self), *submodules])

    def modules(self) -> MemberList["Module"]:
        """Return this module and all of its submodules, depth first, a shared one once."""
        return MemberList(module for _, module in self.named_modules())

    def named_children(self) -> MemberList[tuple[str, "Module"]]:
        """Return the immediate submodules, each after its path."""
        return self._select_members(Module, "", False, True)

    def children(self) -> MemberList["Module"]:
        """Return the immediate submodules."""
        return MemberList(module for _, module in self.named_children())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> MemberList[tuple[str, Parameter]]:
        """Return each parameter after its path. Without `recurse`, omit those of submodules."""
        return self._select_members(Parameter, prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> MemberList[Parameter]:
        """Return each parameter once, even if layers share it."""
        return MemberList(parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> MemberList[tuple[str, Tensor]]:
        """Return each tensor that is not a parameter, as `named_parameters` does."""
        tensors = self._select_members(Tensor, prefix, recurse, remove_duplicate)
        return MemberList(pair for pair in tensors if not isinstance(pair[1], Parameter))

    def buffers(self, recurse: bool = True) -> MemberList[Tensor]:
        """Return each tensor that is not a parameter, once."""
        return MemberList(buffer for _, buffer in self.named_buffers(recurse=recurse))

    def named_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and buffers, by paths such as `layers.1.first.weight`."""
        return {path: member for path, member in self.named_members() if isinstance(member, Tensor)}

    def count_parameters(self) -> int:
        """Return the total number of elements in `parameters()`."""
        return sum(parameter.data.size for parameter in self.parameters())

    def _get_torch_name(self, name: str) -> str:
        """Return the name that PyTorch gives to this module's member `name`."""
        return name

    def get_submodule(self, target: str) -> "Module":
        """Return the submodule at the path `target`, such as `blocks.0.norm`."""
        if not (target and self._get_torch_name(f"{target}.")):  # as for a Sequential's `layers`
            return self
        for name, child in self._select_members(Module, "", False, False):
            for alias in name, self._get_torch_name(name):
                if f"{target}.".startswith(f"{alias}."):
                    return child.get_submodule(target[len(alias) + 1 :])
        raise AttributeError(f"{type(self).__name__} has no submodule {target!r}")

    def apply(self, fn: Callable[["Module"], object]) -> Self:
        """Call `fn` on every submodule and on this one, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def _add_member(self, name: str, member: object, cls: type) -> None:
        """Set the attribute `name` to `member`, which must be a `cls` or None."""
        if not isinstance(member, cls | None):
            raise TypeError(f"{name!r} must be a {cls.__name__}, got {type(member).__name__}")
        if not name or "." in name or not isinstance(getattr(self, name, None), cls | None):
            raise KeyError(f"the name {name!r} is empty, has a dot, or is another attribute's")
        setattr(self, name, member)

    def add_module(self, name: str, module: "Module | None") -> None:
        """Add `module` as the attribute `name`."""
        self._add_member(name, module, Module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add `param` as the attribute `name`."""
        self._add_member(name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add `tensor` as the `Buffer` `name`, which `state_dict` includes if `persistent`."""
        self._add_member(name, None if tensor is None else Buffer(tensor), Tensor)
        others = self._non_persistent_buffers - {name}
        self._non_persistent_buffers = others if persistent else others | {name}

    # Hooks

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before `forward`. It may return new `args`.

        With `with_kwargs` it is `hook(module, args, kwargs)`, which may return both. `prepend` runs
        it before the existing hooks.
        """
        return RemovableHandle(self, Hook(hook, True, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after `forward`. It may return a new output.

        With `with_kwargs` it is `hook(module, args, kwargs, output)`.
        """
        return RemovableHandle(self, Hook(hook, False, with_kwargs), prepend)

    @property
    def has_hooks(self) -> bool:
        """Whether this very module has a hook, in which case no fusion or replay may bypass it."""
        return bool(self._hooks)

    # Modes and gradients

    def train(self, mode: bool = True) -> Self:
        """Set training mode, which affects dropout and batch norm. Frozen modules stay in eval."""
        self.training = mode and not self.frozen
        for _, child in self.named_children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Set evaluation mode. The module stays differentiable."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` on every parameter. Unlike `freeze`, it leaves the mode alone."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def freeze(self) -> Self:
        """Keep this module in eval mode, without gradients, while the rest of a network trains."""
        for module in self.modules():
            module.frozen = True
        self.requires_grad_(False).zero_grad()
        return self.eval()

    def unfreeze(self) -> Self:
        """Undo `freeze`: require gradients for every parameter, and set training mode."""
        for module in self.modules():
            module.frozen = False
        return self.requires_grad_().train()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `grad` to None, or to zeros if it has one and not `set_to_none`."""
        clear_gradients(self.parameters(), set_to_none)

    # Devices and dtypes

    @property
    def backend(self) -> Backend:
        """The back end of the first tensor, or the CPU if there is none."""
        tensors = (member for _, member in self.named_members() if isinstance(member, Tensor))
        return next((tensor.backend for tensor in tensors), None) or get_backend()

    def to(self, backend: Any = None, dtype: Any = None, *, device: Any = None) -> Self:
        """Move to `backend`, and cast the float tensors to `dtype`, in place.

        `backend` (or `device`) is a back end or its name. A `dtype` may come alone, as the first
        argument. Do this before making an optimizer.
        """
        if dtype is None and not isinstance(backend, Backend | str | None):
            backend, dtype = None, backend
        if dtype is not None and np.dtype(dtype).kind != "f":
            raise TypeError(f"Module.to: dtype must be a float type, got {np.dtype(dtype)}")
        backend = backend or device
        backend = get_backend(backend) if isinstance(backend, str) else backend
        for tensor in self.named_tensors().values():
            target = backend or tensor.backend
            new_dtype = dtype if dtype is not None and tensor.dtype.kind == "f" else tensor.dtype
            if tensor.backend is not target or tensor.dtype != new_dtype:
                requires_grad, tensor.requires_grad = tensor.requires_grad, False
                tensor.data, tensor.backend = target.asarray(tensor.numpy(), new_dtype), target
                tensor.requires_grad, tensor.grad = requires_grad, None
        return self

    def cpu(self) -> Self:
        """Move to the CPU back end."""
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        """Move to the GPU of index `device`, by default the first."""
        return self.to("cuda" if device is None else f"cuda:{device}")

    def float(self) -> Self:
        """Cast the float tensors to float32."""
        return self.to(np.float32)

    def double(self) -> Self:
        """Cast the float tensors to float64."""
        return self.to(np.float64)

    # State

    def named_persistent_tensors(self) -> dict[str, Tensor]:
        """Return `named_tensors()` without the buffers registered with `persistent=False`."""
        tensors = self.named_tensors()
        for path, module in self.named_modules(remove_duplicate=False):
            for name in module._non_persistent_buffers:
                tensors.pop(f"{path}.{name}" if path else name, None)
        return tensors

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return a host copy of every parameter and persistent buffer, by path."""
        return {path: tensor.numpy() for path, tensor in self.named_persistent_tensors().items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Copy the arrays of `state_dict` into the tensors, and return the unmatched paths.

        Raises:
            ValueError: A shape differs, or a path is unmatched and `strict`. Nothing has changed.
        """
        return load_tensors(self.named_persistent_tensors(), state_dict, strict)

    # Printing

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows: a built-in layer's non-default arguments."""
        if not is_scratchnet_code(type(self)) or type(self).__init__ is object.__init__:
            return ""
        args, kwargs = self.built_from
        bound = inspect.signature(type(self).__init__).bind_partial(None, *args, **kwargs)
        bound.apply_defaults()
        settings = []
        for name, parameter in list(bound.signature.parameters.items())[1:]:
            value, current = bound.arguments.get(name, parameter.empty), vars(self).get(name)
            value = current if type(current) is type(value) else value  # it may have been assigned
            if _is_printable(value) and value != parameter.default:
                settings.append(f"{name}={value!r}")
        return ", ".join(settings)

    def _format_children(self) -> list[str]:
        """Return a line, or an indented block, for each child."""
        children = self._select_members(Module, "", False, False)
        return [f"({self._get_torch_name(name)}): {child!r}" for name, child in children]

    def __repr__(self) -> str:
        settings, children = self.extra_repr().splitlines(), self._format_children()
        if not children and len(settings) < 2:
            return f"{type(self).__name__}({''.join(settings)})"
        body = textwrap.indent("\n".join(settings + children), "  ")
        return f"{type(self).__name__}(\n{body}\n)"


_SEARCHED_TYPES = Module, Tensor, list, tuple, dict


def _iterate_members(value: Any, path: str) -> Iterator[tuple[str, Module | Tensor]]:
    """Yield each outermost module and tensor in `value`, with its path under `path`."""
    if isinstance(value, (Module, Tensor)):  # a tuple, since building a union on each call is slow
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, _SEARCHED_TYPES):
            yield from _iterate_members(item, f"{path}.{key}")


def _is_printable(value: Any) -> bool:
    """Return whether `value` is a number, a string, None, or a short sequence of those."""
    items = value if isinstance(value, list | tuple) else [value]
    return 0 < len(items) <= 8 and all(isinstance(x, int | float | str | None) for x in items)


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """Set the `grad` of `parameters` to None, or replace each existing one by zeros."""
    for parameter in parameters:
        if set_to_none or parameter.grad is None:
            parameter.grad = None
        else:
            zeros = parameter.backend.xp.zeros_like(parameter.data)
            parameter.grad = Tensor(zeros, backend=parameter.backend)
