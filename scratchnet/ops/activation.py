"""Activation functions that have their own primitive or gradient, softmax, and gating."""

from numpy.lib.array_utils import normalize_axis_index

from scratchnet.autograd import ClosureFunction, Function
from scratchnet.backends import Array
from scratchnet.backends.portable.transformer import GeluApproximation


class LeakyReLU(Function):
    """max(x, negative_slope · x), which is ReLU at slope 0 and the identity at slope 1."""

    saved_inputs = ()

    def __init__(self, negative_slope: float) -> None:
        check_negative_slope(negative_slope)
        self.negative_slope, self.returns_view = negative_slope, negative_slope == 1

    def forward(self, x: Array) -> Array:
        self.y = self.backend.leaky_relu(x, self.negative_slope)
        return self.y

    def backward(self, grad: Array) -> Array:
        return self.backend.leaky_relu_backward(grad, self.y, self.negative_slope)


def check_negative_slope(negative_slope: float) -> None:
    """Raise ValueError outside [0, 1], where the output no longer determines the gradient."""
    if not 0 <= negative_slope <= 1:
        raise ValueError(f"negative_slope must be between 0 and 1, got {negative_slope}")


class Hardtanh(Function):
    """x clamped to [low, high], with no gradient at either bound."""

    saved_inputs = ()

    def __init__(self, low: float, high: float) -> None:
        if not low <= high:
            raise ValueError(f"hardtanh: expected min_val <= max_val, got {low} and {high}")
        self.low, self.high = float(low), float(high)

    def forward(self, x: Array) -> Array:
        self.y = self.backend.pointwise(lambda x: x.clip(self.low, self.high), x)
        return self.y

    def backward(self, grad: Array) -> Array:
        def mask_gradient(grad: Array, y: Array) -> Array:
            return grad * ((y > self.low) & (y < self.high))

        return self.backend.pointwise(mask_gradient, grad, self.y)


class Hardsigmoid(Hardtanh):
    """x / 6 + 1 / 2, clamped to [0, 1]."""

    def __init__(self) -> None:
        super().__init__(0, 1)

    def forward(self, x: Array) -> Array:
        self.y = self.backend.pointwise(lambda x: (x / 6 + 0.5).clip(0, 1), x)
        return self.y

    def backward(self, grad: Array) -> Array:
        return self.backend.scale(super().backward(grad), 1 / 6)


class Sigmoid(Function):
    saved_inputs = ()

    def forward(self, x: Array) -> Array:
        self.y = self.backend.sigmoid(x)
        return self.y

    def backward(self, grad: Array) -> Array:
        return self.backend.sigmoid_backward(grad, self.y)


class Tanh(Function):
    saved_inputs = ()

    def forward(self, x: Array) -> Array:
        self.y = self.backend.tanh(x)
        return self.y

    def backward(self, grad: Array) -> Array:
        return self.backend.tanh_backward(grad, self.y)


class SiLU(Function):
    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.silu(x)

    def backward(self, grad: Array) -> Array:
        return self.backend.silu_backward(grad, self.x)


class Mish(Function):
    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.mish(x)

    def backward(self, grad: Array) -> Array:
        return self.backend.mish_backward(grad, self.x)


class GELU(Function):
    def __init__(self, approximate: GeluApproximation) -> None:
        check_gelu_approximation(approximate)
        self.approximate = approximate

    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.gelu(x, self.approximate)

    def backward(self, grad: Array) -> Array:
        return self.backend.gelu_backward(grad, self.x, self.approximate)


def check_gelu_approximation(approximate: str) -> None:
    """Raise ValueError unless `approximate` names one of GELU's two forms."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"GELU: approximate must be 'none' or 'tanh', got {approximate!r}")


class LogSigmoid(Function):
    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.log_sigmoid(x)

    def backward(self, grad: Array) -> Array:
        return self.backend.log_sigmoid_backward(grad, self.x)


class Softmax(Function):
    saved_inputs = ()

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, x: Array) -> Array:
        self.y = self.backend.softmax(x, normalize_axis_index(self.axis, x.ndim))
        return self.y

    def backward(self, grad: Array) -> Array:
        return self.backend.softmax_backward(grad, self.y, self.axis % self.y.ndim)


class LogSoftmax(Function):
    saved_inputs = ()

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def forward(self, x: Array) -> Array:
        self.y = self.backend.log_softmax(x, self.axis)
        return self.y

    def backward(self, grad: Array) -> Array:
        return grad - self.backend.xp.exp(self.y) * grad.sum(self.axis, keepdims=True)


class SigmoidGate(ClosureFunction):
    """x [outer, length, inner] · sigmoid(logits). With a residual, relu(product + residual)."""

    def forward(self, x: Array, logits: Array, residual: Array | None) -> Array:
        y, self.backward_fn = self.backend.sigmoid_gate(x, logits, residual)
        return y
