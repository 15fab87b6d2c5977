"""Activation functions, as modules. Each calls the function of its name in `nn.functional`.

`inplace` is accepted as in PyTorch, but the input is never changed.
"""

import numpy as np

from scratchnet.backends.portable.transformer import GeluApproximation
from scratchnet.errors import reject_attributes
from scratchnet.nn import functional
from scratchnet.nn.init import create_constant
from scratchnet.nn.module import Module, Parameter
from scratchnet.ops.activation import check_gelu_approximation
from scratchnet.schema import omit_defaults, stored_as
from scratchnet.tensor import Tensor

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU",
    "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax",
    "Softplus", "Softsign", "Tanh",
]  # fmt: skip


class _InplaceActivation(Module):
    """An activation whose only argument is `inplace`."""

    def __init__(self, inplace: bool = False) -> None:
        pass


@stored_as("ReLU", negative_slope="slope")
@omit_defaults("inplace")
@reject_attributes(slope="negative_slope")
class ReLU(Module):
    """ReLU, or leaky ReLU if `negative_slope` (from 0 to 1) is positive.

    A boolean first argument is taken as `inplace`.
    """

    def __init__(self, negative_slope: float = 0, *, inplace: bool = False) -> None:
        if isinstance(negative_slope, bool | np.bool):
            negative_slope, self.built_from = 0, ((), {})
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return x.relu(self.negative_slope)


@stored_as("LeakyReLU")
class LeakyReLU(Module):
    """x where it is positive, and negative_slope · x elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(x, self.negative_slope)


@stored_as("PReLU")
class PReLU(Module):
    """Leaky ReLU with learned slopes that start at `init`: one, or one for each channel."""

    def __init__(self, num_parameters: int = 1, init: float = 0.25) -> None:
        self.num_parameters = num_parameters
        self.weight = Parameter(create_constant((num_parameters,), init))

    def forward(self, x: Tensor) -> Tensor:
        return functional.prelu(x, self.weight)


@stored_as("ReLU6")
class ReLU6(_InplaceActivation):
    """min(max(x, 0), 6)."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu6(x)


@stored_as("Hardtanh")
class Hardtanh(Module):
    """x clamped to [min_val, max_val]."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val = min_val, max_val

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardtanh(x, self.min_val, self.max_val)


@stored_as("Hardsigmoid")
class Hardsigmoid(_InplaceActivation):
    """relu6(x + 3) / 6."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardsigmoid(x)


@stored_as("Hardswish")
class Hardswish(_InplaceActivation):
    """x · relu6(x + 3) / 6."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.hardswish(x)


@stored_as("ELU")
class ELU(Module):
    """x where it is positive, and alpha · (eˣ − 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return functional.elu(x, self.alpha)


@stored_as("CELU")
class CELU(Module):
    """x where it is positive, and alpha · (exp(x / alpha) − 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha

    def forward(self, x: Tensor) -> Tensor:
        return functional.celu(x, self.alpha)


@stored_as("SELU")
class SELU(_InplaceActivation):
    """The scaled ELU that keeps a mean of 0 and a variance of 1."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.selu(x)


@stored_as("Sigmoid")
class Sigmoid(Module):
    """σ(x) = 1 / (1 + e⁻ˣ)."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.sigmoid(x)


@stored_as("Tanh")
class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.tanh(x)


@stored_as("SiLU")
class SiLU(_InplaceActivation):
    """x · σ(x), also called Swish."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(x)


@stored_as("Mish")
class Mish(_InplaceActivation):
    """x · tanh(log(1 + eˣ))."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.mish(x)


@stored_as("GELU")
class GELU(Module):
    """x · Φ(x), where Φ is the standard normal CDF. `approximate` is "none" or "tanh"."""

    def __init__(self, approximate: GeluApproximation = "none") -> None:
        check_gelu_approximation(approximate)
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(x, self.approximate)


@stored_as("LogSigmoid")
class LogSigmoid(Module):
    """log σ(x), which stays finite where σ(x) underflows."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.logsigmoid(x)


@stored_as("Softplus")
class Softplus(Module):
    """log(1 + exp(beta · x)) / beta, or x itself where beta · x exceeds `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Tensor) -> Tensor:
        return functional.softplus(x, self.beta, self.threshold)


@stored_as("Softsign")
class Softsign(Module):
    """x / (1 + |x|)."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.softsign(x)


@stored_as("GLU")
class GLU(Module):
    """a · σ(b), where a and b are the halves of the input along `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return functional.glu(x, self.dim)


@stored_as("Softmax")
class Softmax(Module):
    """eˣ / Σ eˣ along `dim`, which an input of more than two axes requires."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return functional.softmax(x, self.dim)


@stored_as("LogSoftmax")
class LogSoftmax(Module):
    """The logarithm of `Softmax`, which stays finite where that underflows."""

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return functional.log_softmax(x, self.dim)
