"""Replay of a folded module from a compiled trace, for each recent shape of its inputs."""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from scratchnet.autograd import grad_enabled
from scratchnet.backends import Backend
from scratchnet.backends.graph import GraphCompiler, PreparedWeights
from scratchnet.nn.module import Module
from scratchnet.nn.tracing import Trace, active_trace
from scratchnet.schema import is_scratchnet_code
from scratchnet.tensor import Tensor, observing
from scratchnet.tensor.core import is_observed

MAX_REPLAYS = 8  # input shapes, for each module

type Method = Callable[..., Any]  # of a module, from tensors to a tensor or a list of them


class HostReadError(Exception):
    """A traced call read a tensor's values, so what it does may depend on them."""


class Replayer:
    """Runs the methods of one module from traces, where nothing could tell the difference.

    A replay calls no module. So a module that contains a user's code or a hook runs eagerly, and
    those within it have their own replayers. A change to any attribute discards the traces.
    """

    def __init__(self) -> None:
        self._cache: _TraceCache | None = None

    def __reduce__(self) -> tuple[type["Replayer"], tuple[()]]:
        return Replayer, ()  # a copy of the module makes its own traces

    def __call__(self, module: Module, method: Method, *inputs: Any) -> Any:
        """Return `method(module, *inputs)`."""
        if is_observed() or not _are_constant_tensors(inputs):
            return method(module, *inputs)
        if not ((cache := self._cache) and cache.is_current(module)):
            self._cache = cache = _TraceCache(module)
        replay = cache.get_replay(module, method, inputs) if cache.is_traceable else None
        return replay(*inputs) if replay else method(module, *inputs)


def replayable[M: Method](method: M) -> M:
    """Decorate a method of tensors, other than `forward`, so that a folded module replays it."""

    @functools.wraps(method)
    def run_method(module: Module, *inputs: Tensor, **options: Any) -> Any:
        if module._replayer and not options:
            return module._replayer(module, method, *inputs)
        return method(module, *inputs, **options)

    return run_method  # type: ignore[return-value]


def _are_constant_tensors(inputs: Sequence[Any]) -> bool:
    """Return whether `inputs` are tensors that need no gradient, on a back end with graphs."""
    return bool(inputs) and all(
        isinstance(x, Tensor)
        and _compiles_graphs(x.backend)
        and not (x.requires_grad and grad_enabled.get())
        for x in inputs
    )


@functools.lru_cache(maxsize=8)  # since checking a protocol is slow
def _compiles_graphs(backend: Backend) -> bool:
    return isinstance(backend, GraphCompiler)


class _TraceCache:
    """The replays of `module` in its present state.

    It has no reference to `module`, since a cycle would keep the transformed weights in memory.
    """

    def __init__(self, module: Module) -> None:
        modules = module.modules()
        self._attributes = [vars(submodule) for submodule in modules[1:]]
        self._tensors = list(module.named_tensors().values())
        self._state, self._versions = self._get_state(module)
        self.is_traceable = all(map(_is_traceable, modules)) and not any(
            tensor.requires_grad for tensor in self._tensors
        )
        self._weights: PreparedWeights = weakref.WeakValueDictionary()
        self._replays: dict[Hashable, Method | None] = {}  # the last is the most recently used

    def _get_state(self, module: Module) -> tuple[list[Any], list[int]]:
        """Return the objects that determine what `module` does, and its tensors' versions."""
        state = [value for value in vars(module).values() if value is not module._replayer]
        for attributes in self._attributes:
            state += attributes.values()
        for tensor in self._tensors:
            state += tensor.data, tensor.node
        return state, [tensor.version.value for tensor in self._tensors]

    def is_current(self, module: Module) -> bool:
        """Return whether `module` is unchanged since this cache was made."""
        state, versions = self._get_state(module)
        is_same_size = len(state) == len(self._state) and versions == self._versions
        return is_same_size and all(map(operator.is_, state, self._state))

    def get_replay(self, module: Module, method: Method, inputs: Sequence[Tensor]) -> Method | None:
        """Return the replay of `method` for tensors like `inputs`, or None if it can't have one."""
        key = method, *[(x.shape, x.dtype, x.backend) for x in inputs]
        try:
            replay = self._replays[key]
        except KeyError:
            replay = _compile(module, method, inputs, self._weights)
        # Replaced and not updated, so that threads need no lock.
        others = [item for item in self._replays.items() if item[0] != key]
        self._replays = dict([*others, (key, replay)][-MAX_REPLAYS:])
        return replay


def _is_traceable(module: Module) -> bool:
    """Return whether `module` itself runs only scratchnet's code, in eval mode."""
    is_builtin = is_scratchnet_code(type(module)) and not (module.has_hooks or module.training)
    functions = (x for x in vars(module).values() if callable(x) and not isinstance(x, Module))
    return is_builtin and all(hasattr(x, "__module__") and is_scratchnet_code(x) for x in functions)


def _compile(
    module: Module, method: Method, inputs: Sequence[Tensor], weights: PreparedWeights
) -> Method | None:
    """Trace `method` on zeros like `inputs`, and return its replay, or None if it has none."""
    backend = inputs[0].backend
    assert isinstance(backend, GraphCompiler)
    zeros = [Tensor(np.zeros(x.shape, x.dtype), backend=x.backend) for x in inputs]
    token = active_trace.set(trace := Trace(zeros))
    try:
        with observing(trace.record_function, _raise_host_read), np.errstate(all="ignore"):
            result = method(module, *zeros)
    except HostReadError:
        return None
    finally:
        active_trace.reset(token)
    result_type, outputs = type(result), result if type(result) in (list, tuple) else [result]
    if not all(type(y) is Tensor for y in outputs):
        return None
    run = trace.compile(outputs, backend, weights)

    def replay(*inputs: Tensor) -> Any:
        outputs = [Tensor(y, backend=backend) for y in run(*[x.data for x in inputs])]
        return outputs[0] if result_type is Tensor else result_type(outputs)

    return replay


def _raise_host_read(*arguments: Any) -> None:
    raise HostReadError
