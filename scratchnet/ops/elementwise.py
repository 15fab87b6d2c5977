"""Elementwise operations. They broadcast as NumPy's do, and the engine sums their gradients."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scratchnet.autograd import ClosureFunction, Function
from scratchnet.backends import Array, Backend
from scratchnet.backends.portable.transformer import compute_normal_cdf


class Add(Function):
    saved_inputs = ()

    def forward(self, a: Array, b: Array) -> Array:
        return self.backend.add(a, b)

    def backward(self, grad: Array) -> tuple[Array, Array]:
        return grad, grad


class Subtract(Function):
    saved_inputs = ()

    def forward(self, a: Array, b: Array) -> Array:
        return self.backend.subtract(a, b)

    def backward(self, grad: Array) -> tuple[Array, Array | None]:
        return grad, self.backend.scale(grad, -1) if self.needs_input_grad[1] else None


class Multiply(Function):
    def forward(self, a: Array, b: Array) -> Array:
        self.saved_inputs = get_saved_factors(self.needs_input_grad)
        needs_a, needs_b = self.needs_input_grad
        self.other_factors = b if needs_a else None, a if needs_b else None
        return self.backend.multiply(a, b)

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        multiply = self.backend.multiply
        return tuple(None if x is None else multiply(grad, x) for x in self.other_factors)


def get_saved_factors(needs_input_grad: tuple[bool, ...]) -> list[int]:
    """Return `saved_inputs` for a product: each factor's gradient reads the other factor."""
    return [index for index in (0, 1) if needs_input_grad[1 - index]]


class Divide(Function):
    saved_inputs = (1,)

    def forward(self, a: Array, b: Array) -> Array:
        y = self.backend.divide(a, b)
        self.b, self.y = b, y if self.needs_input_grad[1] else None
        return y

    def backward(self, grad: Array) -> tuple[Array, Array | None]:
        grad_a = self.backend.divide(grad, self.b)
        if not self.needs_input_grad[1]:
            return grad_a, None
        return grad_a, self.backend.multiply(self.backend.scale(grad_a, -1), self.y)


class Power(Function):
    def __init__(self, exponent: float) -> None:
        self.exponent = exponent

    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.power(x, self.exponent)

    def backward(self, grad: Array) -> Array:
        # x⁰ is constant, also at 0, where x⁻¹ is not finite.
        power = self.backend.power(self.x, self.exponent - 1 if self.exponent else 0)
        return self.backend.multiply(self.backend.scale(grad, self.exponent), power)


class TensorPower(Function):
    """base ** exponent, where the exponent is an array too."""

    def forward(self, base: Array, exponent: Array) -> Array:
        self.base, self.exponent = base, exponent
        self.y = self.backend.xp.power(base, exponent)
        return self.y

    def backward(self, grad: Array) -> tuple[Array | None, Array | None]:
        xp, base, exponent = self.backend.xp, self.base, self.exponent
        grad_base = grad_exponent = None
        if self.needs_input_grad[0]:  # x⁰ is constant, also at 0
            grad_base = grad * exponent * xp.power(base, exponent - (exponent != 0))
        if self.needs_input_grad[1]:  # and so is 0ˣ
            grad_exponent = (
                grad * self.y * xp.log(self.backend.cast(base + (base == 0), grad.dtype))
            )
        return grad_base, grad_exponent


class FloorDivide(Function):
    saved_inputs = ()

    def forward(self, a: Array, b: Array) -> Array:
        return a // b

    def backward(self, grad: Array) -> tuple[Array, Array]:
        zeros = self.backend.xp.zeros_like(grad)
        return zeros, zeros


class Remainder(Function):
    """a − b · ⌊a / b⌋, which has the sign of b."""

    def forward(self, a: Array, b: Array) -> Array:
        self.a, self.b = a, b
        return a % b

    def backward(self, grad: Array) -> tuple[Array, Array | None]:
        return grad, -grad * (self.a // self.b) if self.needs_input_grad[1] else None


class Atan2(Function):
    def forward(self, y: Array, x: Array) -> Array:
        self.y, self.x = y, x
        return self.backend.xp.arctan2(y, x)

    def backward(self, grad: Array) -> tuple[Array, Array]:
        squared_radius = self.x * self.x + self.y * self.y
        scaled = grad / (squared_radius + (squared_radius == 0))
        return scaled * self.x, -scaled * self.y


class Maximum(Function):
    """The larger of two inputs. Its gradient is split evenly at a tie."""

    def forward(self, a: Array, b: Array) -> Array:
        self.a, self.b, self.y = a, b, self.backend.xp.maximum(a, b)
        return self.y

    def backward(self, grad: Array) -> tuple[Array, Array]:
        is_a, is_b = self.y == self.a, self.y == self.b
        grad = self.backend.xp.where(is_a & is_b, grad / 2, grad)
        return mask_gradient(self.backend, grad, is_a), mask_gradient(self.backend, grad, is_b)


class Minimum(Maximum):
    def forward(self, a: Array, b: Array) -> Array:
        self.a, self.b, self.y = a, b, self.backend.xp.minimum(a, b)
        return self.y


class Clamp(Function):
    """min(max(x, low), high), where a bound may be None. At a bound, x gets the gradient."""

    def forward(self, x: Array, low: Array | None, high: Array | None) -> Array:
        y = x if low is None else self.backend.xp.maximum(x, low)
        self.x, self.high = x, high
        self.y = y if high is None else self.backend.xp.minimum(y, high)
        return self.y

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        is_x = self.y == self.x
        masks = [is_x, None, None]
        if any(self.needs_input_grad[1:]):
            is_high = False if self.high is None else self.y == self.high
            masks[1:] = ~(is_x | is_high), ~is_x & is_high
        pairs = zip(masks, self.needs_input_grad, strict=True)
        return tuple(mask_gradient(self.backend, grad, m) if needs else None for m, needs in pairs)


class Where(Function):
    """a where the boolean `condition` is true, and b elsewhere."""

    saved_inputs = (0,)

    def forward(self, condition: Array, a: Array, b: Array) -> Array:
        self.condition = condition
        return self.backend.xp.where(condition, a, b)

    def backward(self, grad: Array) -> tuple[None, Array | None, Array | None]:
        _, needs_a, needs_b = self.needs_input_grad
        grad_a = mask_gradient(self.backend, grad, self.condition) if needs_a else None
        return None, grad_a, mask_gradient(self.backend, grad, ~self.condition) if needs_b else None


def mask_gradient(backend: Backend, grad: Array, mask: Array) -> Array:
    """Return `grad` where `mask` is true and 0 elsewhere. A product would keep NaN and infinity."""
    return backend.xp.where(mask, grad, backend.create_scalar(0, grad.dtype))


class Bitwise(Function):
    """Apply `operator.and_`, `or_`, `xor` or `invert` to booleans or integers."""

    def __init__(self, operation: Callable[..., Array]) -> None:
        self.operation = operation

    def forward(self, *inputs: Array) -> Array:
        return self.operation(*inputs)


class Compare(Function):
    """Apply a comparison such as `operator.lt`. The result is boolean, and has no gradient."""

    def __init__(self, relation: Callable[[Array, Array], Array]) -> None:
        self.relation = relation

    def forward(self, a: Array, b: Array) -> Array:
        return self.relation(a, b)


class Exp(Function):
    saved_inputs = ()

    def forward(self, x: Array) -> Array:
        self.y = self.backend.exp(x)
        return self.y

    def backward(self, grad: Array) -> Array:
        return self.backend.multiply(grad, self.y)


class Log(Function):
    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.log(x)

    def backward(self, grad: Array) -> Array:
        return self.backend.divide(grad, self.x)


class Abs(Function):
    def forward(self, x: Array) -> Array:
        self.x = x
        return abs(x)

    def backward(self, grad: Array) -> Array:
        return grad * self.backend.xp.sign(self.x)


# By NumPy's name of a function: its derivative at x, given the array module. None is zero.
DERIVATIVES: dict[str, Callable[[Any, Array], Array] | None] = {
    "sin": lambda xp, x: xp.cos(x),
    "cos": lambda xp, x: -xp.sin(x),
    "tan": lambda xp, x: xp.cos(x) ** -2,
    "arcsin": lambda xp, x: (1 - x * x) ** -0.5,
    "arccos": lambda xp, x: -((1 - x * x) ** -0.5),
    "arctan": lambda xp, x: 1 / (1 + x * x),
    "sinh": lambda xp, x: xp.cosh(x),
    "cosh": lambda xp, x: xp.sinh(x),
    "expm1": lambda xp, x: xp.exp(x),
    "log1p": lambda xp, x: 1 / (1 + x),
    "log2": lambda xp, x: 1 / (x * math.log(2)),
    "log10": lambda xp, x: 1 / (x * math.log(10)),
    **dict.fromkeys(["sign", "floor", "ceil", "rint", "trunc"]),
}


class Ufunc(Function):
    """Apply the function of one argument called `name`, which is a key of `DERIVATIVES`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.pointwise(getattr(self.backend.xp, self.name), x)

    def backward(self, grad: Array) -> Array:
        xp, derivative = self.backend.xp, DERIVATIVES[self.name]
        if derivative is None:
            return xp.zeros_like(grad)
        return self.backend.pointwise(lambda grad, x: grad * derivative(xp, x), grad, self.x)


class Erf(Function):
    """The error function, 2 Φ(√2 x) − 1."""

    def forward(self, x: Array) -> Array:
        self.x, wide = x, self.backend.cast(x, np.promote_types(x.dtype, np.float32))
        cdf = compute_normal_cdf(self.backend.xp, wide * math.sqrt(2))
        return self.backend.cast(2 * cdf - 1, x.dtype)

    def backward(self, grad: Array) -> Array:
        return grad * self.backend.xp.exp(-self.x * self.x) * (2 / math.sqrt(math.pi))


class Cast(Function):
    saved_inputs = ()

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def forward(self, x: Array) -> Array:
        self.returns_view = x.dtype == self.dtype
        return self.backend.cast(x, self.dtype)

    def backward(self, grad: Array) -> Array:
        return grad  # the engine casts each gradient to its input's dtype


class Dropout(ClosureFunction):
    """Zero each element with probability `p`, and divide the others by 1 − p.

    `rng_state` is uint32 [seed, counter], and is advanced in place.
    """

    saved_inputs = ()

    def __init__(self, p: float, rng_state: Array) -> None:
        self.p, self.rng_state = p, rng_state

    def forward(self, x: Array) -> Array:
        y, self.backward_fn = self.backend.dropout(x, self.p, self.rng_state)
        return y
