"""Elementwise functions: arithmetic, mathematics, comparisons and logic. Operands broadcast."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from scratchnet.backends import Array
from scratchnet.ops import elementwise
from scratchnet.tensor.arguments import promote_integers, to_fill_value, to_operands
from scratchnet.tensor.conversion import cast_if_needed, promote_to_float
from scratchnet.tensor.core import Operand, Tensor, apply, to_operand, to_python_scalar
from scratchnet.tensor.shape import clone

__all__ = [
    "abs", "acos", "add", "addcdiv", "addcmul", "allclose", "asin", "atan", "atan2", "bitwise_and",
    "bitwise_not", "bitwise_or", "bitwise_xor", "ceil", "clamp", "clamp_max", "clamp_min", "clip",
    "cos", "cosh", "div", "eq", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "fmod",
    "ge", "gt", "isclose", "isfinite", "isinf", "isnan", "le", "lerp", "log", "log1p", "log2",
    "log10", "logical_and", "logical_not", "logical_or", "logical_xor", "lt", "maximum", "minimum",
    "mul", "nan_to_num", "ne", "neg", "pow", "reciprocal", "remainder", "round", "rsqrt", "sign",
    "sin", "sinh", "sqrt", "square", "sub", "tan", "trunc",
]  # fmt: skip

# Arithmetic


def add(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """Return input + alpha · other."""
    return apply(elementwise.Add(), *to_operands(input, other if alpha == 1 else other * alpha))


def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """Return input − alpha · other."""
    other = other if alpha == 1 else other * alpha
    return apply(elementwise.Subtract(), *to_operands(input, other))


def mul(input: Operand, other: Operand) -> Tensor:
    """Return input · other."""
    return apply(elementwise.Multiply(), *to_operands(input, other))


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """Return input / other, rounded down if `rounding_mode` is "floor", or to zero if "trunc"."""
    if rounding_mode is None:
        return apply(elementwise.Divide(), *_to_float_operands(input, other))
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode == "trunc":
        a, b = to_operands(input, other)
        if "f" in (a.dtype.kind, b.dtype.kind):
            return trunc(div(a, b))
        return floor_divide(sub(a, fmod(a, other)), b)
    raise ValueError(f"div: rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")


def _to_float_operands(input: Operand, other: Operand) -> tuple[Tensor, Tensor]:
    """Return `to_operands(input, other)`, cast to float32 if neither is a float."""
    if isinstance(other, int | np.integer):  # which may not fit the dtype of an integer `input`
        other = float(other)
    if isinstance(input, int | np.integer):
        input = float(input)
    a, b = to_operands(input, other)
    if "f" in (a.dtype.kind, b.dtype.kind):
        return a, b
    return promote_to_float(a), promote_to_float(b)


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """Return ⌊input / other⌋."""
    return apply(elementwise.FloorDivide(), *to_operands(input, other))


def remainder(input: Operand, other: Operand) -> Tensor:
    """Return input % other, which has the sign of `other`."""
    return apply(elementwise.Remainder(), *to_operands(input, other))


def fmod(input: Tensor, other: Operand) -> Tensor:
    """Return the remainder of input / other that has the sign of `input`."""
    divisor = abs(other) if isinstance(other, Tensor) else np.abs(other)
    return mul(remainder(abs(input), divisor), sign(input))


def pow(input: Operand, exponent: Operand) -> Tensor:
    """Return input ** exponent. Either may be a number."""
    exponent = to_python_scalar(exponent)
    if isinstance(input, Tensor) and isinstance(exponent, (int, float)):
        base = promote_to_float(input) if isinstance(exponent, float) else input
        return apply(elementwise.Power(exponent), base)
    return apply(elementwise.TensorPower(), *to_operands(input, exponent))


def neg(input: Tensor) -> Tensor:
    """Return −input."""
    return mul(input, -1)


def positive(input: Tensor) -> Tensor:
    """Return `input` itself."""
    return input


def abs(input: Tensor) -> Tensor:
    """Return the absolute value."""
    return apply(elementwise.Abs(), input)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """Return input + value · tensor1 · tensor2."""
    return add(input, mul(tensor1, tensor2), alpha=value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    """Return input + value · tensor1 / tensor2."""
    return add(input, div(tensor1, tensor2), alpha=value)


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Return input + weight · (end − input)."""
    return add(input, mul(sub(end, input), weight))


def maximum(input: Tensor, other: Operand) -> Tensor:
    """Return the larger of each pair. A tie splits the gradient evenly."""
    return apply(elementwise.Maximum(), *to_operands(input, other))


def minimum(input: Tensor, other: Operand) -> Tensor:
    """Return the smaller of each pair. A tie splits the gradient evenly."""
    return apply(elementwise.Minimum(), *to_operands(input, other))


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit `input` to [min, max]. Each bound is a number, a tensor or None."""
    if min is None and max is None:
        raise ValueError("clamp: expected min or max, got neither")
    x, *bounds = promote_integers(
        input, *(to_fill_value(bound, input) for bound in (min, max) if bound is not None)
    )
    low, high = None if min is None else bounds[0], None if max is None else bounds[-1]
    return apply(elementwise.Clamp(), x, low, high)


clip = clamp


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Return `clamp(input, min=min)`."""
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Return `clamp(input, max=max)`."""
    return clamp(input, max=max)


# Mathematics


def exp(input: Tensor) -> Tensor:
    """Return e ** input."""
    return apply(elementwise.Exp(), promote_to_float(input))


def log(input: Tensor) -> Tensor:
    """Return the natural logarithm."""
    return apply(elementwise.Log(), promote_to_float(input))


def erf(input: Tensor) -> Tensor:
    """Return the error function."""
    return apply(elementwise.Erf(), promote_to_float(input))


def sqrt(input: Tensor) -> Tensor:
    """Return the square root."""
    return pow(input, 0.5)


def rsqrt(input: Tensor) -> Tensor:
    """Return 1 / √input."""
    return pow(input, -0.5)


def square(input: Tensor) -> Tensor:
    """Return input²."""
    return pow(input, 2)


def reciprocal(input: Tensor) -> Tensor:
    """Return 1 / input."""
    return div(1, input)


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """Return the angle of the point x = other, y = input, in radians from −π to π."""
    return apply(elementwise.Atan2(), promote_to_float(input), promote_to_float(other))


def _create_ufunc(name: str, description: str, rounds: bool = False) -> Callable[[Tensor], Tensor]:
    """Return a function that applies NumPy's `name`. Integers become floats, unless it `rounds`."""

    def apply_ufunc(input: Tensor) -> Tensor:
        if rounds and input.dtype.kind != "f":
            return clone(input)
        return apply(elementwise.Ufunc(name), promote_to_float(input))

    apply_ufunc.__doc__ = f"Return {description}."
    return apply_ufunc


sin = _create_ufunc("sin", "the sine of radians")
cos = _create_ufunc("cos", "the cosine of radians")
tan = _create_ufunc("tan", "the tangent of radians")
asin = _create_ufunc("arcsin", "the inverse sine, in radians")
acos = _create_ufunc("arccos", "the inverse cosine, in radians")
atan = _create_ufunc("arctan", "the inverse tangent, in radians")
sinh = _create_ufunc("sinh", "the hyperbolic sine")
cosh = _create_ufunc("cosh", "the hyperbolic cosine")
expm1 = _create_ufunc("expm1", "exp(input) − 1, accurately near 0")
log1p = _create_ufunc("log1p", "log(1 + input), accurately near 0")
log2 = _create_ufunc("log2", "the base-2 logarithm")
log10 = _create_ufunc("log10", "the base-10 logarithm")
floor = _create_ufunc("floor", "the values rounded down", rounds=True)
ceil = _create_ufunc("ceil", "the values rounded up", rounds=True)
trunc = _create_ufunc("trunc", "the values rounded toward zero", rounds=True)
_round_to_even = _create_ufunc("rint", "the nearest integers", rounds=True)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round to `decimals` digits after the point, with ties to even."""
    if decimals == 0:
        return _round_to_even(input)
    return div(_round_to_even(mul(input, 10.0**decimals)), 10.0**decimals)


def sign(input: Tensor) -> Tensor:
    """Return −1, 0 or 1."""
    return apply(elementwise.Ufunc("sign"), input)


def nan_to_num(
    input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN, ∞ and −∞. The last two default to the dtype's largest and smallest value."""
    if input.dtype.kind != "f":
        return clone(input)
    limit = float(np.finfo(input.dtype).max)
    output = input.masked_fill(isnan(input), nan)
    output = output.masked_fill(eq(input, math.inf), limit if posinf is None else posinf)
    return output.masked_fill(eq(input, -math.inf), -limit if neginf is None else neginf)


# Comparisons


def _create_comparison(
    relation: Callable[[Array, Array], Array], symbol: str
) -> Callable[[Tensor, Any], Tensor]:
    """Return a function such as `lt`, which also serves as the method `__lt__`."""

    def compare(input: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return apply(elementwise.Compare(relation), input, to_operand(other, input))

    compare.__doc__ = f"Return the booleans input {symbol} other."
    return compare


eq, ne = _create_comparison(operator.eq, "=="), _create_comparison(operator.ne, "!=")
lt, le = _create_comparison(operator.lt, "<"), _create_comparison(operator.le, "<=")
gt, ge = _create_comparison(operator.gt, ">"), _create_comparison(operator.ge, ">=")


def isnan(input: Tensor) -> Tensor:
    """Return whether each element is NaN."""
    return ne(input, input)


def isinf(input: Tensor) -> Tensor:
    """Return whether each element is ∞ or −∞."""
    return eq(abs(input), math.inf)


def isfinite(input: Tensor) -> Tensor:
    """Return whether each element is neither NaN nor infinite."""
    return lt(abs(input), math.inf)


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Return whether each |input − other| ≤ atol + rtol · |other|. Equal infinities are close."""
    a, b = (promote_to_float(x.detach()) for x in to_operands(input, other))
    is_finite = isfinite(a) & isfinite(b)
    finite_a, finite_b = a.where(is_finite, 0), b.where(is_finite, 0)
    is_close = eq(a, b) | (is_finite & le(abs(finite_a - finite_b), abs(finite_b) * rtol + atol))
    return is_close | (isnan(a) & isnan(b)) if equal_nan else is_close


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Return whether `isclose` holds for every element."""
    return bool(isclose(input, other, rtol, atol, equal_nan).numpy().all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Return whether the shapes and all elements are equal."""
    return input.shape == other.shape and bool(eq(input, other).numpy().all())


def contains(input: Tensor, element: Operand) -> bool:
    """Return whether any element equals `element`."""
    return bool(eq(input, element).numpy().any())


# Logic


def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """Return input & other, for booleans or integers."""
    return apply(elementwise.Bitwise(operator.and_), *to_operands(input, other))


def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """Return input | other, for booleans or integers."""
    return apply(elementwise.Bitwise(operator.or_), *to_operands(input, other))


def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """Return input ^ other, for booleans or integers."""
    return apply(elementwise.Bitwise(operator.xor), *to_operands(input, other))


def bitwise_not(input: Tensor) -> Tensor:
    """Return ~input, for booleans or integers."""
    return apply(elementwise.Bitwise(operator.invert), input)


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Return whether both elements are nonzero."""
    return bitwise_and(cast_if_needed(input, np.bool), cast_if_needed(other, np.bool))


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Return whether either element is nonzero."""
    return bitwise_or(cast_if_needed(input, np.bool), cast_if_needed(other, np.bool))


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Return whether exactly one of the two elements is nonzero."""
    return bitwise_xor(cast_if_needed(input, np.bool), cast_if_needed(other, np.bool))


def logical_not(input: Tensor) -> Tensor:
    """Return whether each element is zero."""
    return bitwise_not(cast_if_needed(input, np.bool))
