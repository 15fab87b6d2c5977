"""A parameter group: its hyperparameters, and its weights and optimizer state as flat arrays."""

import itertools
import warnings
import weakref
from collections import UserDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends import Array
from scratchnet.tensor import Tensor, to_python_scalar

_FIXED_PARAMS = 'a group\'s "params" are fixed: use `add_param_group`'

# The group that holds each view of a flat array, by the view's id.
_view_owners = weakref.WeakValueDictionary[int, "ParamGroup"]()


class Span(NamedTuple):
    """Adjacent parameters that one call updates: their indices, and their range in `weights`."""

    indices: slice
    elements: slice


class ParamGroup(UserDict[str, Any]):
    """An entry of `Optimizer.param_groups`: a dict of "params", "lr" and other hyperparameters.

    Assigning "lr" writes to the scalar array `lr`, which a CUDA graph reads on each replay. Any
    other change rebinds an attribute, so that the graph is captured again.

    Args:
        settings: The dict's content.
        state_names: The names of the optimizer's arrays with one element for each weight.
        counts_steps: Whether the optimizer needs `steps`.
        is_dense: Whether a missing gradient counts as zeros, instead of skipping its parameter.

    Attributes:
        parameters: Those of "params" that have ever been trainable, the matrices first.
        weights: The flat array of which they are views.
        state: A flat tensor for each of `state_names`, and "steps": each parameter's update count,
            or one count for all of them.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        state_names: Sequence[str],
        counts_steps: bool,
        is_dense: bool,
    ) -> None:
        self.data, self.is_dense = {k: _to_python(v) for k, v in settings.items()}, is_dense
        first = self["params"][0] if self["params"] else Tensor(0.0)
        self.backend, dtype = first.backend, first.dtype
        self.lr = self.backend.xp.full((), self["lr"], np.result_type(dtype, np.float32))
        self.parameters: list[Tensor] = []
        self.weights, self._offsets = self.backend.xp.empty(0, dtype), [0]
        self._views: list[Array] = []
        self._excluded = [(parameter, parameter.data) for parameter in self["params"]]
        self.state = {name: self._create_zeros(0) for name in state_names}
        if counts_steps:
            self.state["steps"] = self._create_zeros(() if is_dense else 0)
        self._step_boundaries: set[int] = set()  # indices whose count may differ from the previous
        self._steps_version = 0
        self.include(self.list_unfrozen())

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise TypeError(_FIXED_PARAMS)
        value = _to_python(value)
        if key == "lr":
            self.lr.fill(value)
            self.data[key] = value
        elif key not in self.data or self.data[key] != value:
            self.data = self.data | {key: value}

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def _create_zeros(self, shape: Any) -> Tensor:
        return Tensor(self.backend.xp.zeros(shape, self.weights.dtype), backend=self.backend)

    # The flat layout

    def list_unfrozen(self) -> list[Tensor]:
        """Return the trainable "params" outside `weights`, unless a later optimizer has them."""
        return [
            p
            for p, data in self._excluded
            if p.requires_grad and (p.data is data or id(p.data) not in _view_owners)
        ]

    def include(self, parameters: Sequence[Tensor]) -> None:
        """Add `parameters`, with a state of zeros. The layout is that of a new group with them."""
        if not parameters or not (added := set(parameters).difference(self.parameters)):
            return
        self.check_ownership()
        self._check_compatible(added)
        old_state = {p: self.get_state_views(index) for index, p in enumerate(self.parameters)}
        included = (p for p in self["params"] if p in added or p in old_state)
        self.parameters = sorted(included, key=lambda parameter: parameter.ndim < 2)
        self._excluded = [pair for pair in self._excluded if pair[0] not in added]
        self.weights = self.backend.flatten_arrays([p.data for p in self.parameters])
        self._offsets = [0, *itertools.accumulate(p.data.size for p in self.parameters)]
        self.bind_parameters()
        step_shape = () if self.is_dense and not old_state else len(self.parameters)
        self.state = {
            name: self._create_zeros(step_shape if name == "steps" else self.weights.size)
            for name in self.state
        }
        for index, parameter in enumerate(self.parameters):
            for name, old in old_state.get(parameter, {}).items():
                self.backend.copy_into(self.get_state_views(index)[name].data, old.data)
        if old_state:
            self.find_step_boundaries()

    def _check_compatible(self, added: set[Tensor]) -> None:
        """Raise if `added` are on another back end, and warn if one array must promote a dtype."""
        if others := {
            tensor.backend.name for tensor in added if tensor.backend is not self.backend
        }:
            raise ValueError(
                f"expected a group's parameters on {self.backend.name}, got {sorted(others)}: call "
                "`to` before making the optimizer"
            )
        if len(dtypes := {tensor.dtype for tensor in (*added, *self.parameters)}) > 1:
            warnings.warn(
                f"a group has parameters of {sorted(map(str, dtypes))}, and all become "
                f"{np.result_type(*dtypes)}: call `model.float()` first, or make a group of each",
                skip_file_prefixes=(str(Path(__file__).parent),),
            )

    def bind_parameters(self) -> None:
        """Make each parameter a view of `weights`."""
        for view in self._views:
            _view_owners.pop(id(view), None)
        self._views = [self._select(self.weights, i) for i in range(len(self.parameters))]
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.data, _view_owners[id(view)] = view, self

    def _select(self, flat: Array, index: int) -> Array:
        """Return the view of `flat` that belongs to parameter `index`, in its shape."""
        start, stop = self._offsets[index : index + 2]
        return flat[start:stop].reshape(self.parameters[index].shape)

    def owns_parameters(self) -> bool:
        """Return whether every parameter is still a view of `weights`."""
        return all(p.data is view for p, view in zip(self.parameters, self._views, strict=True))

    def check_ownership(self) -> None:
        """Raise RuntimeError if an update of `weights` would leave a parameter unchanged."""
        if len(self["params"]) != len(self.parameters) + len(self._excluded):
            raise RuntimeError(_FIXED_PARAMS)
        if not self.owns_parameters():
            raise RuntimeError(
                "the parameters have moved since this optimizer was made: call `to` before making "
                "it, write `weight.data[...] = values`, and give a parameter to one optimizer"
            )

    def get_state_views(self, index: int) -> dict[str, Tensor]:
        """Return views of the state of parameter `index`, by PyTorch's names."""
        views = {
            "step" if name == "steps" else name: (
                self.get_step_count(index) if name == "steps" else self._select(flat.data, index)
            )
            for name, flat in self.state.items()
        }
        return {name: Tensor(view, backend=self.backend) for name, view in views.items()}

    def count_decayed(self) -> int:
        """Return how many of the first elements of `weights` the weight decay applies to."""
        if self["decay_all"]:
            return self._offsets[-1]
        return self._offsets[sum(parameter.data.ndim >= 2 for parameter in self.parameters)]

    # Step counts

    def get_step_count(self, index: int) -> Array:
        """Return a scalar view of the update count of parameter `index`."""
        steps = self.state["steps"].data
        return steps[index : index + 1].reshape(()) if steps.ndim else steps

    def separate_step_counts(self) -> None:
        """Give each parameter its own count, if they share one."""
        if "steps" in self.state and not (shared := self.state["steps"]).ndim:
            self.state = self.state | {"steps": self._create_zeros(len(self.parameters))}
            self.backend.copy_into(self.state["steps"].data, shared.data)
            self._steps_version = 0

    def find_step_boundaries(self) -> None:
        """Read the counts from the device, to learn which adjacent parameters have equal ones."""
        if (steps := self.state.get("steps")) is not None and steps.ndim:
            changes = np.flatnonzero(np.diff(steps.numpy()))
            self._step_boundaries = {int(index) + 1 for index in changes}
            self._steps_version = steps.version.value

    def plan_step(self) -> tuple[list[Array], list[Span]]:
        """Return the gradients of the parameters to update, and spans that cover those in order."""
        steps = self.state.get("steps")
        if steps is not None and steps.ndim and steps.version.value != self._steps_version:
            self.find_step_boundaries()  # the counts were loaded
        grads = [self._get_gradient(parameter) for parameter in self.parameters]
        count = len(grads)
        bounds = {i for i in range(1, count) if (grads[i] is None) != (grads[i - 1] is None)}
        if steps is not None and steps.ndim:
            self._step_boundaries.update(bounds)
            bounds = self._step_boundaries
        spans = [
            Span(slice(start, stop), slice(self._offsets[start], self._offsets[stop]))
            for start, stop in itertools.pairwise(sorted({0, *bounds, count}))
            if grads[start] is not None
        ]
        return [grad for grad in grads if grad is not None], spans

    def _get_gradient(self, parameter: Tensor) -> Array | None:
        """Return the gradient to apply to `parameter`, or None to skip it."""
        if (grad := parameter.grad) is not None:
            return grad.data
        is_zero = self.is_dense and parameter.requires_grad
        return self.backend.xp.zeros_like(parameter.data) if is_zero else None


def _to_python(value: Any) -> Any:
    """Convert a NumPy or tensor scalar, which would promote or not be stored, to a number."""
    return value.item() if isinstance(value, Tensor) else to_python_scalar(value)
