"""Data movement: reshape, permute, broadcast, copy, concatenate and upsample."""

import itertools

from scratchnet.autograd import Function
from scratchnet.backends import Array, Shape


class Reshape(Function):
    saved_inputs = ()

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def forward(self, x: Array) -> Array:
        self.input_shape, y = x.shape, self.backend.reshape(x, self.shape)
        self.returns_view = x.flags.c_contiguous or not y.flags.c_contiguous  # else it was copied
        return y

    def backward(self, grad: Array) -> Array:
        return self.backend.reshape(grad, self.input_shape)


class Permute(Function):
    saved_inputs = ()
    returns_view = True

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes

    def forward(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Array) -> Array:
        return grad.transpose(sorted(range(grad.ndim), key=lambda i: self.axes[i] % grad.ndim))


class Expand(Function):
    """Broadcast to `shape`, as a view."""

    saved_inputs = ()
    returns_view = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def forward(self, x: Array) -> Array:
        y = self.backend.xp.broadcast_to(x, self.shape)
        return self.backend.reshape(x, self.shape) if y.size == x.size else y  # y is read-only

    def backward(self, grad: Array) -> Array:
        return grad  # the engine sums it over the broadcast axes


class Copy(Expand):
    """Broadcast an array or a scalar to `shape`, in new contiguous memory."""

    returns_view = False

    def forward(self, x: Array) -> Array:
        y = self.backend.xp.empty(self.shape, x.dtype)
        self.backend.copy_into(y, x)
        return y


class Contiguous(Copy):
    """Copy the input unless it is contiguous already."""

    def forward(self, x: Array) -> Array:
        self.returns_view = x.flags.c_contiguous
        return x if self.returns_view else super().forward(x)


class Concatenate(Function):
    saved_inputs = ()

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, *parts: Array) -> Array:
        self.end_offsets = list(itertools.accumulate(part.shape[self.axis] for part in parts))
        return self.backend.concatenate(parts, self.axis)

    def backward(self, grad: Array) -> tuple[Array, ...]:
        return tuple(self.backend.xp.split(grad, self.end_offsets[:-1], self.axis))


class Upsample(Function):
    """Repeat each pixel of [N, H, W, C] `scale_factor` times along H and W."""

    saved_inputs = ()

    def __init__(self, scale_factor: int) -> None:
        self.scale_factor = scale_factor

    def forward(self, x: Array) -> Array:
        if x.ndim != 4 or self.scale_factor < 1:
            raise ValueError(
                "Upsample: expected shape [N, H, W, C] and scale_factor >= 1, "
                f"got {x.shape} and {self.scale_factor}"
            )
        return self.backend.upsample(x, self.scale_factor)

    def backward(self, grad: Array) -> Array:
        return self.backend.upsample_backward(grad, self.scale_factor)
