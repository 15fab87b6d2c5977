"""Extracting the patches that a window covers (im2col), and summing them into images (col2im)."""

from scratchnet.autograd import Function
from scratchnet.backends import Array, Window
from scratchnet.backends.types import Pair
from scratchnet.ops.conv import check_images


class Unfold(Function):
    """Images [N, H, W, C] to their patches [N, L, C · kH · kW], at the L positions of `window`."""

    saved_inputs = ()

    def __init__(self, window: Window) -> None:
        self.window = window

    def forward(self, x: Array) -> Array:
        check_images(x)
        self.size = x.shape[1:3]
        return self.backend.extract_patches(x, self.window)

    def backward(self, grad: Array) -> Array:
        return self.backend.sum_patches(grad, self.window, self.size)


class Fold(Function):
    """The adjoint of `Unfold`, for images of `size`."""

    saved_inputs = ()

    def __init__(self, window: Window, size: Pair) -> None:
        self.window, self.size = window, size

    def forward(self, patches: Array) -> Array:
        return self.backend.sum_patches(patches, self.window, self.size)

    def backward(self, grad: Array) -> Array:
        return self.backend.extract_patches(grad, self.window)
