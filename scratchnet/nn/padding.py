"""Padding of images [N, H, W, C] and signals [N, L, C].

`padding` is one number for all sides, (left, right) for a signal, or (left, right, top, bottom).
"""

from scratchnet.nn import functional
from scratchnet.nn.functional.sizes import Size, to_sizes
from scratchnet.nn.module import Module
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor

__all__ = [
    "CircularPad1d", "CircularPad2d", "ConstantPad1d", "ConstantPad2d", "ReflectionPad1d",
    "ReflectionPad2d", "ReplicationPad1d", "ReplicationPad2d", "ZeroPad1d", "ZeroPad2d",
]  # fmt: skip

_LENGTH, _WIDTH_AND_HEIGHT = (1,), (2, 1)


class _Pad(Module):
    """Pad the axes `dims` in `mode`."""

    dims: tuple[int, ...]
    mode = "constant"
    value: float = 0

    def __init__(self, padding: Size) -> None:
        self.padding = to_sizes(padding, 2 * len(self.dims))

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim != (ndim := len(self.dims) + 2):
            raise ValueError(
                f"{type(self).__name__}: expected {ndim} axes, with channels last, got shape "
                f"{input.shape}; use nn.functional.pad"
            )
        return functional.pad(input, self.padding, self.mode, self.value, dims=self.dims)


class _ConstantPad(_Pad):
    """The constructor that takes a `value`."""

    def __init__(self, padding: Size, value: float) -> None:
        super().__init__(padding)
        self.value = value


@stored_as("ZeroPad1d")
class ZeroPad1d(_Pad):
    """Pad [N, L, C] with zeros."""

    dims = _LENGTH


@stored_as("ZeroPad2d")
class ZeroPad2d(_Pad):
    """Pad [N, H, W, C] with zeros."""

    dims = _WIDTH_AND_HEIGHT


@stored_as("ConstantPad1d")
class ConstantPad1d(_ConstantPad):
    """Pad [N, L, C] with `value`."""

    dims = _LENGTH


@stored_as("ConstantPad2d")
class ConstantPad2d(_ConstantPad):
    """Pad [N, H, W, C] with `value`."""

    dims = _WIDTH_AND_HEIGHT


@stored_as("ReflectionPad1d")
class ReflectionPad1d(_Pad):
    """Pad [N, L, C] by mirroring, without repeating the edge."""

    dims, mode = _LENGTH, "reflect"


@stored_as("ReflectionPad2d")
class ReflectionPad2d(_Pad):
    """Pad [N, H, W, C] by mirroring, without repeating the edge."""

    dims, mode = _WIDTH_AND_HEIGHT, "reflect"


@stored_as("ReplicationPad1d")
class ReplicationPad1d(_Pad):
    """Pad [N, L, C] by repeating the edge."""

    dims, mode = _LENGTH, "replicate"


@stored_as("ReplicationPad2d")
class ReplicationPad2d(_Pad):
    """Pad [N, H, W, C] by repeating the edge."""

    dims, mode = _WIDTH_AND_HEIGHT, "replicate"


@stored_as("CircularPad1d")
class CircularPad1d(_Pad):
    """Pad [N, L, C] by wrapping around."""

    dims, mode = _LENGTH, "circular"


@stored_as("CircularPad2d")
class CircularPad2d(_Pad):
    """Pad [N, H, W, C] by wrapping around."""

    dims, mode = _WIDTH_AND_HEIGHT, "circular"
