"""Activations, as functions.

`inplace` is accepted as in PyTorch, but the input is never changed: use the result.
"""

from typing import Any

from scratchnet.backends.portable.transformer import GeluApproximation
from scratchnet.ops import activation
from scratchnet.tensor import Tensor, apply, check_boolean, promote_to_float
from scratchnet.tensor.activation import sigmoid, tanh
from scratchnet.tensor.indexing import where

__all__ = [
    "celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6", "selu", "sigmoid", "silu",
    "softmax", "softplus", "softsign", "tanh",
]  # fmt: skip

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805  # Klambauer et al., 2017


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return max(x, 0)."""
    check_boolean("inplace", inplace)  # `Tensor.relu` takes a slope here
    return input.relu()


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Return x where it is positive, and negative_slope · x elsewhere."""
    if 0 <= negative_slope <= 1:
        return input.relu(negative_slope)
    x = promote_to_float(input)
    return where(x > 0, x, x * negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Apply `leaky_relu` with the slopes `weight`: [1], or [C] for `input` [..., C]."""
    if weight.shape not in ((), (1,), input.shape[-1:]):
        raise ValueError(
            f"prelu: expected weight of (1,) or {input.shape[-1:]} for the last axis of "
            f"{input.shape}, got {weight.shape}"
        )
    return where(input > 0, input, input * (weight if input.ndim else weight.reshape(())))


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Clamp x to [min_val, max_val]. Unlike with `clamp`, the gradient at a bound is 0."""
    return apply(activation.Hardtanh(min_val, max_val), promote_to_float(input))


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Return min(max(x, 0), 6)."""
    return hardtanh(input, 0, 6)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Return relu6(x + 3) / 6."""
    return apply(activation.Hardsigmoid(), promote_to_float(input))


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return x · hardsigmoid(x)."""
    x = promote_to_float(input)
    return x * hardsigmoid(x)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return x where it is positive, and alpha · (eˣ − 1) elsewhere."""
    x = promote_to_float(input)
    return where(x > 0, x, x.clamp(max=0).expm1() * alpha)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return x where it is positive, and alpha · (exp(x / alpha) − 1) elsewhere."""
    x = promote_to_float(input)
    return where(x > 0, x, (x.clamp(max=0) * (1 / alpha)).expm1() * alpha)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return the scaled `elu` that keeps a mean of 0 and a variance of 1."""
    return elu(input, SELU_ALPHA) * SELU_SCALE


def gelu(input: Tensor, approximate: GeluApproximation = "none") -> Tensor:
    """Return x · Φ(x), where Φ is the standard normal CDF. `approximate` is "none" or "tanh"."""
    return apply(activation.GELU(approximate), promote_to_float(input))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return x · sigmoid(x), also called Swish."""
    return apply(activation.SiLU(), promote_to_float(input))


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return x · tanh(softplus(x))."""
    return apply(activation.Mish(), promote_to_float(input))


def logsigmoid(input: Tensor) -> Tensor:
    """Return log(sigmoid(x)), which stays finite where the sigmoid underflows."""
    return apply(activation.LogSigmoid(), promote_to_float(input))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return log(1 + exp(beta · x)) / beta, or x itself where beta · x exceeds `threshold`."""
    x = promote_to_float(input)
    negated = x * -beta
    return where(negated < -threshold, x, logsigmoid(negated) * (-1 / beta))


def softsign(input: Tensor) -> Tensor:
    """Return x / (1 + |x|)."""
    x = promote_to_float(input)
    return x / (x.abs() + 1)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """Return a · sigmoid(b), where a and b are the halves of `input` along `dim`."""
    if input.shape[dim] % 2:
        raise ValueError(f"glu: expected an even size along {dim=}, got shape {input.shape}")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def softmax(input: Tensor, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """Return eˣ / Σ eˣ along `dim`, after a cast to any `dtype`. Only a matrix may omit `dim`."""
    return input.softmax(_resolve_softmax_dim(input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """Return the logarithm of `softmax`, which stays finite where that underflows."""
    return input.log_softmax(_resolve_softmax_dim(input, dim), dtype)


def _resolve_softmax_dim(input: Tensor, dim: int | None) -> int:
    """Default `dim` to the last axis, where that is also PyTorch's implicit choice."""
    if dim is None and input.ndim > 2:
        raise TypeError(f"softmax needs dim for an input of shape {input.shape}")
    return -1 if dim is None else dim
