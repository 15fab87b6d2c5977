"""CUDA graph capture and replay of a function that runs on batch after batch."""

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

from scratchnet.backends import Backend
from scratchnet.backends.types import Array, CaptureError, expects_capture
from scratchnet.nn import Module
from scratchnet.schema import is_scratchnet_code
from scratchnet.tensor import Tensor


class GraphRunner:
    """Runs a function eagerly on its first call, captures it on the second, and then replays it.

    A replay runs no Python. So `owners` lists the modules, optimizers and functions that determine
    what the function does. If one of their attributes or an input's shape changes, the graph is
    discarded and captured again. `owners` also keeps alive the arrays that the graph knows only by
    address. On a back end without graphs, every call is eager.
    """

    def __init__(self) -> None:
        self.owners: Sequence[Any] = ()
        self._snapshot: _Snapshot | None = None
        self._input_signature: list[Any] = []
        self._graph: Callable[..., Array] | None = None
        self._is_uncapturable = self._expects_capture = False

    def __call__(
        self, function: Callable[..., Tensor], *inputs: Tensor, owners: Sequence[Any]
    ) -> Tensor:
        """Call `set_owners(owners)`, and then `run` on the back end of `inputs`."""
        self.set_owners(owners)
        return self.run(inputs[0].backend, function, *inputs)

    def set_owners(self, owners: Sequence[Any]) -> None:
        """Discard the graph if `owners` or their attributes have changed since it was captured."""
        self.owners = owners
        if self._snapshot and not self._snapshot.is_current(owners):
            self.discard_graph()

    def run[Output: Tensor | None](
        self, backend: Backend, function: Callable[..., Output], *inputs: Tensor
    ) -> Output:
        """Return `function(*inputs)`, assuming that no owner has changed since `set_owners`."""
        if not backend.supports_graphs:
            return function(*inputs)
        signature = [(tensor.shape, tensor.dtype, tensor.backend) for tensor in inputs]
        if not (self._graph or self._is_uncapturable):
            self.set_owners(self.owners)  # the graph must be captured in the snapshot's state
        if self._snapshot is None or signature != self._input_signature:
            self.discard_graph()
            self._expects_capture = not _find_capture_error(self.owners)
            result = self._run_eagerly(function, inputs)
            self._snapshot, self._input_signature = _Snapshot(self.owners), signature
            return result

        def call_on_arrays(*arrays: Array) -> Array:
            output = function(*(Tensor(array, backend=backend) for array in arrays))
            return None if output is None else output.data

        arrays = [tensor.data for tensor in inputs]
        if not (self._graph or self._is_uncapturable):
            try:
                if message := _find_capture_error(self.owners):
                    raise CaptureError(message)
                self._graph = backend.capture_graph(call_on_arrays, arrays)
            except CaptureError as error:
                self._is_uncapturable = True
                _warn_once(f"Running without a CUDA graph, which is slower: {error}")
        if not self._graph:
            return self._run_eagerly(function, inputs)
        output = self._graph(*arrays)
        return cast("Output", None if output is None else Tensor(output, backend=backend))

    def _run_eagerly[Output](
        self, function: Callable[..., Output], inputs: Sequence[Tensor]
    ) -> Output:
        """Return `function(*inputs)`, with the same kernels whether or not a capture has failed."""
        token = expects_capture.set(self._expects_capture)
        try:
            return function(*inputs)
        finally:
            expects_capture.reset(token)

    def discard_graph(self) -> None:
        """Make the next call run eagerly, and the one after it capture a new graph."""
        self._snapshot, self._graph, self._is_uncapturable = None, None, False


class _Snapshot:
    """The attributes and tensors of `owners` and their submodules, compared by identity."""

    def __init__(self, owners: Sequence[Any]) -> None:
        holders = (owner for owner in owners if hasattr(owner, "named_tensors"))
        self.tensors = [tensor for owner in holders for tensor in owner.named_tensors().values()]
        self.attributes = [getattr(item, "__dict__", {}) for item in _list_objects(owners)]
        self.state = self._get_state(owners)

    def _get_state(self, owners: Sequence[Any]) -> list[Any]:
        """List `owners`, and the current value of each attribute and tensor that is tracked."""
        state = [*owners]
        for attributes in self.attributes:
            state += attributes.values()
        for tensor in self.tensors:
            state += tensor.data, tensor.node
        return state

    def is_current(self, owners: Sequence[Any]) -> bool:
        """Return whether `owners` are the same objects as at the snapshot, and unchanged."""
        state = self._get_state(owners)
        return len(state) == len(self.state) and all(map(operator.is_, state, self.state))


def _list_objects(owners: Sequence[Any]) -> list[Any]:
    """List `owners`, with their submodules and parameter groups."""
    groups = (owner.modules() if isinstance(owner, Module) else [owner] for owner in owners)
    objects = [item for group in groups for item in group if item is not None]
    return objects + [group for owner in owners for group in getattr(owner, "param_groups", ())]


def _find_capture_error(owners: Sequence[Any]) -> str | None:
    """Return a message if `owners` have a hook, or user code without `capturable = True`.

    Such code may count, draw random numbers or branch in Python, which a replay would skip.
    """
    for item in _list_objects(owners):
        if isinstance(item, Module) and item.has_hooks:
            return f"{type(item).__name__} has a hook"
        code = item if hasattr(item, "__name__") else type(item)
        if not (is_scratchnet_code(code) or getattr(item, "capturable", False)):
            return f"set `capturable = True` on {code.__name__}, if it does the same at every call"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("scratchnet").warning(message)
