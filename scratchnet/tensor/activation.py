"""The activation functions that are also methods of `Tensor`."""

from typing import Any

from scratchnet.ops import activation
from scratchnet.tensor.arguments import resolve_dim
from scratchnet.tensor.conversion import cast_if_needed, promote_to_float
from scratchnet.tensor.core import Tensor, apply

__all__ = ["log_softmax", "relu", "sigmoid", "softmax", "tanh"]


def tanh(input: Tensor) -> Tensor:
    """Return the hyperbolic tangent."""
    return apply(activation.Tanh(), promote_to_float(input))


def sigmoid(input: Tensor) -> Tensor:
    """Return 1 / (1 + exp(−input))."""
    return apply(activation.Sigmoid(), promote_to_float(input))


def relu(input: Tensor, negative_slope: float = 0) -> Tensor:
    """Apply ReLU, or leaky ReLU if `negative_slope` (from 0 to 1) is positive."""
    x = promote_to_float(input) if negative_slope else input
    return apply(activation.LeakyReLU(negative_slope), x)


def log_softmax(input: Tensor, dim: int = -1, dtype: Any = None, *, axis: int = -1) -> Tensor:
    """Return the logarithm of the softmax along `dim` (or `axis`), after a cast to any `dtype`."""
    x = promote_to_float(cast_if_needed(input, dtype))
    return apply(activation.LogSoftmax(resolve_dim(dim, axis, -1)), x)


def softmax(input: Tensor, dim: int = -1, dtype: Any = None, *, axis: int = -1) -> Tensor:
    """Return the softmax along `dim` (or `axis`), after a cast to any `dtype`."""
    x = promote_to_float(cast_if_needed(input, dtype))
    if not isinstance(dim := resolve_dim(dim, axis, -1), int):  # NumPy's None or tuple of axes
        return log_softmax(x, dim).exp()
    return apply(activation.Softmax(dim), x)
