"""`Optimizer`, the base class, which handles parameter groups, loss scaling and the state dict."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from scratchnet.backends import Array
from scratchnet.errors import reject_attributes
from scratchnet.nn.module import Parameter, clear_gradients
from scratchnet.nn.state import load_tensors
from scratchnet.optim.groups import ParamGroup, Span
from scratchnet.optim.loss_scale import LossScale
from scratchnet.tensor import Tensor

type Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]

_NON_NEGATIVE_SETTINGS = "lr", "momentum", "weight_decay", "eps", "alpha"
_UNSUPPORTED_SETTINGS = "amsgrad", "centered", "dampening", "maximize"  # unless 0 or False


@reject_attributes(rate="lr", set_rate="set_lr", decay="weight_decay")
class Optimizer:
    """The base class of optimizers. It moves each group's parameters into one flat array.

    A hyperparameter other than `lr` is also an attribute: reading it gives the first group's
    value, and assigning it changes every group.

    Args:
        params: The tensors to train, or a dict for each group, with its tensors as "params" and
            any hyperparameters of its own. A tensor is not updated while it requires no gradient.
        defaults: The hyperparameters of a group that doesn't set them. "decay_all" is whether
            weight decay applies to parameters with under two axes too: by default, unless dense.
        is_dense: Whether a missing gradient counts as zeros if `params` are not in groups.
    """

    state_names: tuple[str, ...] = ()  # of the arrays with one element for each weight
    counts_steps = False
    _is_copy = False

    def __init__(self, params: Params, defaults: Mapping[str, Any], is_dense: bool = False) -> None:
        if isinstance(params, Tensor | set):
            raise TypeError(f"params must be a list of tensors or dicts, got a {type(params)}")
        entries: list[Any] = list(params)
        self.param_groups: list[ParamGroup] = []
        self.defaults = dict(defaults)
        if entries and isinstance(entries[0], Mapping):
            for entry in entries:
                self.add_param_group(entry)
        else:
            self._add_group({"params": entries}, is_dense)
        tensors = [tensor for group in self.param_groups for tensor in group["params"]]
        if not any(tensor.requires_grad or isinstance(tensor, Parameter) for tensor in tensors):
            raise ValueError("there are no parameters to optimize")
        self.backend = tensors[0].backend

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a dict of "params" and of the hyperparameters that differ from the defaults."""
        self._add_group(param_group, is_dense=False)

    def _add_group(self, entry: Mapping[str, Any], is_dense: bool) -> None:
        params = entry["params"]
        tensors = [params] if isinstance(params, Tensor) else list(dict.fromkeys(params))
        taken = {tensor for group in self.param_groups for tensor in group["params"]}
        for tensor in tensors:
            if not isinstance(tensor, Tensor):
                raise TypeError(f"an optimizer takes tensors, got a {type(tensor).__name__}")
            if tensor.node and tensor.node.inputs:
                raise ValueError("can't optimize the result of an operation, which gets no `grad`")
            if tensor in taken:
                raise ValueError(f"a parameter of shape {tensor.shape} is in more than one group")
        settings = {"params": tensors, **self.defaults, **entry} | {"params": tensors}
        if settings.get("decay_all") is None:
            settings["decay_all"] = not is_dense
        self._check_settings(settings)
        group = ParamGroup(settings, self.state_names, self.counts_steps, is_dense)
        self.param_groups = [*self.param_groups, group]  # a new list, which a CUDA graph notices

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        """Raise if a group's hyperparameter is out of range or not supported."""
        for name in _NON_NEGATIVE_SETTINGS:
            if not settings.get(name, 0) >= 0:
                raise ValueError(f"expected {name} >= 0, got {settings[name]}")
        if not all(0 <= beta < 1 for beta in settings.get("betas", ())):
            raise ValueError(f"expected betas in [0, 1), got {settings['betas']}")
        for name in _UNSUPPORTED_SETTINGS:
            if settings.get(name):
                raise NotImplementedError(f"{name}={settings[name]} is not supported")

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("defaults", ()):
            return self.param_groups[0][name]
        if name in self.state_names:
            return self.param_groups[0].state[name]
        return object.__getattribute__(self, name)  # which raises the usual AttributeError

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "lr" and name in vars(self).get("defaults", ()):
            for group in self.param_groups:
                group[name] = value
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`copy.deepcopy` and `pickle` turn views into separate arrays, so bind them again."""
        vars(self).update(state, _is_copy=True)
        for group in self.param_groups:
            if group.owns_parameters():
                group.bind_parameters()

    def __repr__(self) -> str:
        lines = (
            f"  ({index}): {len(group['params'])} tensors, "
            + ", ".join(f"{name}={value}" for name, value in group.items() if name != "params")
            for index, group in enumerate(self.param_groups)
        )
        return "\n".join([f"{type(self).__name__}(", *lines, ")"])

    @property
    def parameters(self) -> list[Tensor]:
        """The tensors that are, or have been, trainable."""
        return [parameter for group in self.param_groups for parameter in group.parameters]

    @property
    def weights(self) -> Array:
        """The first group's flat array, of which its parameters are views."""
        return self.param_groups[0].weights

    @property
    def lr(self) -> Array:
        """The first group's learning rate, as a scalar array. Set it by `set_lr`."""
        return self.param_groups[0].lr

    def set_lr(self, lr: float) -> None:
        """Set the learning rate of every group for the following steps."""
        for group in self.param_groups:
            group["lr"] = lr

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's `grad` to None, or to zeros if it has one and not `set_to_none`."""
        for group in self.param_groups:
            clear_gradients(group.parameters + group.list_unfrozen(), set_to_none)

    def include_unfrozen(self) -> bool:
        """Move newly trainable parameters into the flat arrays. Return whether there were any."""
        unfrozen = [group.list_unfrozen() for group in self.param_groups]
        for group, parameters in zip(self.param_groups, unfrozen, strict=True):
            group.include(parameters)
        return any(unfrozen)

    def step(self, scaling: LossScale | None = None) -> None:
        """Update the parameters from their gradients, which `scaling` unscales if it is given."""
        if not isinstance(scaling, LossScale | None):
            raise TypeError(f"step takes a LossScale, got {scaling!r}: a closure is not supported")
        self.include_unfrozen()
        self._check_groups()
        plans = [group.plan_step() for group in self.param_groups]
        if not (grads := [grad for group_grads, _ in plans for grad in group_grads]):
            return
        if scaling:
            flat, inv_scale = scaling.flatten_gradients(grads)
        else:
            flat, inv_scale = self.backend.gather_gradients(grads), None
        stop = 0
        for group, (_, spans) in zip(self.param_groups, plans, strict=True):
            for span in spans:
                start, stop = stop, stop + span.elements.stop - span.elements.start
                self._update_span(group, span, flat[start:stop], inv_scale, span is spans[-1])
        self.increment_versions()

    def _check_groups(self) -> None:
        """Raise wherever a step would silently leave a parameter or a setting out."""
        for group in self.param_groups:
            group.check_ownership()
            self._check_settings(group.data | {"lr": 0})  # a schedule may round it below 0
        if self._is_copy and all(parameter.grad is None for parameter in self.parameters):
            raise RuntimeError(
                "no parameter of this copied optimizer has a gradient: copy or pickle it in one "
                "call with its model, as in `copy.deepcopy((model, optimizer))`"
            )

    def _update_span(
        self, group: ParamGroup, span: Span, grads: Array, inv_scale: Array | None, is_last: bool
    ) -> None:
        """Update the parameters in `span` from their flat `grads`, and count the step."""
        state = [group.state[name].data[span.elements] for name in self.state_names]
        if self.counts_steps:
            steps, count = group.state["steps"].data, group.get_step_count(span.indices.start)
            state.append(count if steps.ndim or is_last else count.copy())  # a shared one, once
        self.update(
            group, [group.weights[span.elements], grads, *state, group.lr, inv_scale],
            weight_decay=group["weight_decay"],
            decayed_count=max(group.count_decayed() - span.elements.start, 0),
        )  # fmt: skip
        if self.counts_steps and steps.ndim and (others := steps[span.indices][1:]).size:
            self.backend.copy_into(others, count)

    def update(self, group: ParamGroup, arrays: Sequence[Array], **decay: Any) -> None:
        """Call the back end's update on `arrays`, with `decay` and the settings of `group`."""
        raise NotImplementedError

    def increment_versions(self) -> None:
        """Record that a step has updated the trainable parameters in place."""
        for group in self.param_groups:
            for parameter in group.parameters:
                if parameter.requires_grad and (group.is_dense or parameter.grad is not None):
                    parameter.increment_version()

    def named_tensors(self) -> dict[str, Tensor]:
        """Return the flat state for a checkpoint. After the first group, a name has its index."""
        return {
            f"{index}.{name}" if index else name: tensor
            for index, group in enumerate(self.param_groups)
            for name, tensor in group.state.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return host copies of the state and the hyperparameters, nested as in PyTorch."""
        tensors = (tensor for group in self.param_groups for tensor in group["params"])
        ids = {tensor: index for index, tensor in enumerate(tensors)}
        state = {
            ids[parameter]: {name: x.numpy() for name, x in group.get_state_views(index).items()}
            for group in self.param_groups
            for index, parameter in enumerate(group.parameters)
        }
        groups = [g.data | {"params": [ids[p] for p in g["params"]]} for g in self.param_groups]
        return {"state": dict(sorted(state.items())), "param_groups": copy.deepcopy(groups)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a `state_dict`. A parameter that has no state in it starts from zeros.

        Raises:
            ValueError: The groups' sizes, a shape or the kind of optimizer differ.
        """
        state, saved_groups = state_dict["state"], state_dict["param_groups"]
        sizes = [[len(g["params"]) for g in groups] for groups in (self.param_groups, saved_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"expected groups of {sizes[0]} parameters, got {sizes[1]}")
        views: dict[str, Tensor] = {}
        arrays: dict[str, Any] = {}
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            ids = dict(zip(group["params"], saved["params"], strict=True))
            group.include([tensor for tensor in ids if ids[tensor] in state])
            entries = [state.get(ids[parameter], {}) for parameter in group.parameters]
            if len({float(entry.get("step", 0)) for entry in entries}) > 1:
                group.separate_step_counts()
            for index, entry in enumerate(entries):
                prefix, own = f"state.{ids[group.parameters[index]]}.", group.get_state_views(index)
                entry = entry or {name: np.zeros(view.shape) for name, view in own.items()}
                views |= {prefix + name: view for name, view in own.items()}
                arrays |= {prefix + name: array for name, array in entry.items()}
        load_tensors(views, arrays)
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            group.update({name: value for name, value in saved.items() if name != "params"})
            group.find_step_boundaries()
