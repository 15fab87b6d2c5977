"""Gradient clipping, and loading PyTorch's weights."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol

from scratchnet.backends import Array
from scratchnet.nn.conversion import load_torch_state_dict
from scratchnet.tensor import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_", "load_torch_state_dict"]

# By id, the first gradient that each call without `scaling` left, for as long as it lives.
_clipped_without_scaling = weakref.WeakValueDictionary[int, Array]()


class _Scaling(Protocol):
    """An `optim.LossScale`."""

    scale: Tensor


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    *,
    scaling: _Scaling | None = None,
) -> Tensor:
    """Rescale the gradients so that their total norm is at most `max_norm`. Return the former norm.

    Args:
        parameters: The tensors whose `grad` is replaced. Those with none are skipped.
        max_norm: The limit on the norm of all gradients, taken as one vector.
        norm_type: The positive order p of the norm, or infinity.
        error_if_nonfinite: Raise RuntimeError if the norm is not finite. Only this waits for a GPU.
        scaling: The `LossScale` of the backward pass. Both norms are of the unscaled gradients.
    """
    if not (norm_type := float(norm_type)) > 0:
        raise ValueError(f"clip_grad_norm_: expected norm_type > 0, got {norm_type}")
    tensors, grads = _collect_gradients(parameters)
    if not tensors:
        return Tensor(0.0)
    backend, scale = tensors[0].backend, scaling and scaling.scale.data
    clipped, norm = backend.clip_gradient_norm(grads, float(max_norm), norm_type, scale)
    if error_if_nonfinite and not math.isfinite(value := backend.to_host(norm).item()):
        raise RuntimeError(f"the gradients' norm of order {norm_type} is {value}")
    _replace_gradients(tensors, clipped, scaling)
    return Tensor(norm, backend=backend)


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, *, scaling: _Scaling | None = None
) -> None:
    """Clamp each gradient element to ±`clip_value`. `clip_grad_norm_` has the other arguments."""
    tensors, grads = _collect_gradients(parameters)
    if tensors:
        backend, scale = tensors[0].backend, scaling and scaling.scale.data
        clipped = backend.clip_gradient_values(grads, float(clip_value), scale)
        _replace_gradients(tensors, clipped, scaling)


def check_clipping_was_scaled(grads: Sequence[Array]) -> None:
    """Raise RuntimeError if the loss-scaled `grads` were clipped as if they were unscaled.

    It raises on the CPU too, where the scale is 1, so that the error shows before a run on a GPU.
    """
    if _clipped_without_scaling and any(id(grad) in _clipped_without_scaling for grad in grads):
        raise RuntimeError(
            "these gradients were clipped without their loss scale: pass `scaling=scaling` to "
            "clip_grad_norm_ or clip_grad_value_"
        )


def _collect_gradients(parameters: Tensor | Iterable[Tensor]) -> tuple[list[Tensor], list[Array]]:
    """Return each of `parameters` that has a gradient, once, and those gradients' arrays."""
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    grads = {tensor: grad.data for tensor in tensors if (grad := tensor.grad) is not None}
    return [*grads], [*grads.values()]


def _replace_gradients(
    tensors: Sequence[Tensor], grads: Sequence[Array], scaling: _Scaling | None
) -> None:
    """Assign `grads`, which are not written in place because leaves may share their memory."""
    replacements = [Tensor(grad, backend=tensors[0].backend) for grad in grads]
    for tensor, grad in zip(tensors, replacements, strict=True):
        tensor.grad = grad
    if scaling is None:
        _clipped_without_scaling[id(replacements[0].data)] = replacements[0].data
