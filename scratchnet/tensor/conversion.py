"""Conversion of a tensor to another dtype or device."""

from collections.abc import Callable
from typing import Any

import numpy as np

from scratchnet.autograd import Node, NonDifferentiable, grad_enabled
from scratchnet.backends import Backend
from scratchnet.ops.elementwise import Cast
from scratchnet.tensor.arguments import Device, resolve_device
from scratchnet.tensor.core import Tensor, apply
from scratchnet.tensor.shape import clone

__all__ = ["is_floating_point", "is_tensor"]

_CROSSES_DEVICES = "a gradient can't cross devices: move the tensor before setting requires_grad"


def is_tensor(obj: object) -> bool:
    """Return whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


def is_floating_point(input: Tensor) -> bool:
    """Return whether the dtype is float16, float32 or float64."""
    return bool(input.dtype.kind == "f")


def element_size(input: Tensor) -> int:
    """Return the size of one element, in bytes."""
    return int(input.dtype.itemsize)


def astype(input: Tensor, dtype: Any) -> Tensor:
    """Cast to the NumPy `dtype`. A cast between float types is differentiable."""
    return apply(Cast(np.dtype(dtype)), input)


def cast_if_needed(input: Tensor, dtype: Any) -> Tensor:
    """Return `input` itself if `dtype` is None or its own, and otherwise cast it."""
    return input if dtype is None or input.dtype == dtype else astype(input, dtype)


def create_cast_method(dtype: Any) -> Callable[[Tensor], Tensor]:
    """Return a method such as `float` that casts to `dtype`."""

    def cast(input: Tensor) -> Tensor:
        return cast_if_needed(input, dtype)

    cast.__doc__ = f"Cast to {np.dtype(dtype)}."
    return cast


def promote_to_float(tensor: Tensor) -> Tensor:
    """Cast integers and booleans to float32."""
    return tensor if tensor.dtype.kind == "f" else astype(tensor, np.float32)


def widen_to_float32(tensor: Tensor) -> Tensor:
    """Cast every dtype but float64 to float32, for arithmetic that would overflow float16."""
    return tensor if tensor.dtype == np.float64 else cast_if_needed(tensor, np.float32)


def type_as(input: Tensor, other: Tensor) -> Tensor:
    """Convert to the dtype and device of `other`."""
    return to(input, other)


def to(
    input: Tensor,
    device: Any = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Tensor:
    """Convert as `to(dtype)`, `to(device, dtype)` or `to(other_tensor)`.

    Return `input` itself if nothing changes, unless `copy`. A gradient can't cross devices.
    `non_blocking` permits an asynchronous transfer, and so changes no result.
    """
    if isinstance(device, Tensor):
        device, dtype = device.backend, device.dtype
    elif not isinstance(device, Backend | str | None):
        if dtype is not None:
            raise TypeError(f"to: expected a device before dtype={dtype}, got {device!r}")
        device, dtype = None, device
    output = cast_if_needed(input, dtype)
    if device is not None and (backend := resolve_device(device)) is not input.backend:
        moved = Tensor(output.numpy(), backend=backend)
        if output.node and grad_enabled.get():
            moved.node = Node(
                moved.shape, moved.dtype, NonDifferentiable(_CROSSES_DEVICES), (output.node,)
            )
        return moved
    return clone(output) if copy and output is input else output


def cpu(input: Tensor) -> Tensor:
    """Move to the CPU."""
    return to(input, "cpu")


def cuda(input: Tensor, device: Device | int = None, non_blocking: bool = False) -> Tensor:
    """Move to the GPU `device`, by default the first."""
    return to(input, f"cuda:{device}" if isinstance(device, int) else device or "cuda")
