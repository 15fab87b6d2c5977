"""Variances, norms and logsumexp. They take `dim` and `keepdim` as `reductions` do."""

import math
from typing import Any, Unpack

from scratchnet.tensor.arguments import Axes, check_boolean
from scratchnet.tensor.conversion import cast_if_needed, widen_to_float32
from scratchnet.tensor.core import Tensor
from scratchnet.tensor.reductions import (
    NumpyKeywords,
    amax,
    amin,
    drop_axes,
    mean,
    resolve_axes,
    sum,
)

__all__ = ["logsumexp", "norm", "std", "std_mean", "var", "var_mean"]


def _restore_precision(output: Tensor, input: Tensor) -> Tensor:
    """Undo `widen_to_float32` on the result of a floating-point `input`."""
    return cast_if_needed(output, input.dtype) if input.dtype.kind == "f" else output


def _compute_moments(
    input: Tensor,
    dim: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **keywords: Unpack[NumpyKeywords],
) -> tuple[Tensor, Tensor]:
    """Return the variance and the mean, in float32 or wider. See `var` for the arguments."""
    if isinstance(dim, bool):  # var(False)
        dim, unbiased = None, dim
    if unbiased is not None:
        check_boolean("unbiased", unbiased)
        if correction is not None:
            raise TypeError(f"give either unbiased or correction, got {unbiased} and {correction}")
        correction = int(unbiased)
    axes, keepdim = resolve_axes(input, dim, keepdim, **keywords)
    average = mean(x := widen_to_float32(input), axes, keepdim=True)
    variance = mean((x - average).square(), axes, keepdim)
    if correction != 0:
        count = math.prod(input.shape[axis] for axis in axes)
        degrees_of_freedom = count - (1 if correction is None else correction)
        variance = variance * (count / degrees_of_freedom if degrees_of_freedom > 0 else math.nan)
    return variance, drop_axes(average, axes, keepdim)


def var(
    input: Tensor,
    dim: Axes = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **keywords: Unpack[NumpyKeywords],
) -> Tensor:
    """Return the sum of squared deviations over `dim`, divided by count − `correction`.

    `correction` defaults to 1, and `unbiased=False` sets it to 0.
    """
    variance, _ = _compute_moments(input, dim, unbiased, keepdim, correction=correction, **keywords)
    return _restore_precision(variance, input)


def var_mean(input: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    """Return the variance and the mean. The arguments are those of `var`."""
    variance, average = _compute_moments(input, *arguments, **keywords)
    return _restore_precision(variance, input), _restore_precision(average, input)


def std(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """Return the standard deviation. The arguments are those of `var`."""
    return std_mean(input, *arguments, **keywords)[0]


def std_mean(input: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    """Return the standard deviation and the mean. The arguments are those of `var`."""
    variance, average = _compute_moments(input, *arguments, **keywords)
    return _restore_precision(_take_root(variance, 2), input), _restore_precision(average, input)


def _take_root(x: Tensor, degree: float) -> Tensor:
    """Return x ** (1 / degree), with the subgradient 0 at 0, where the derivative is infinite."""
    is_zero = x == 0
    return (x.masked_fill(is_zero, 1) ** (1 / degree)).masked_fill(is_zero, 0)


def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Axes = None,
    keepdim: bool = False,
    **keywords: Unpack[NumpyKeywords],
) -> Tensor:
    """Return the vector `p`-norm over `dim`. `p` may be 0 or ±inf, and "fro" is 2."""
    p = 2 if p is None or p == "fro" else p
    if isinstance(p, str):
        raise ValueError(f"norm: p must be a number or 'fro', got {p!r}")
    x, (axes, keepdim) = widen_to_float32(input), resolve_axes(input, dim, keepdim, **keywords)
    if math.isinf(p):
        output = (amax if p > 0 else amin)(x.abs(), axes, keepdim)
    elif p == 0:
        output = sum(x.sign().abs(), axes, keepdim)
    else:
        output = _take_root(sum(x * x if p == 2 else x.abs() ** p, axes, keepdim), p)
    return _restore_precision(output, input)


def logsumexp(
    input: Tensor, dim: Axes = None, keepdim: bool = False, **keywords: Unpack[NumpyKeywords]
) -> Tensor:
    """Return log(sum(exp(input))) over `dim`, without overflow."""
    axes, keepdim = resolve_axes(input, dim, keepdim, **keywords)
    x = widen_to_float32(input)
    peak = amax(x.detach(), axes, keepdim=True)
    is_infinite = peak.isinf()  # then it is the result, and subtracting it would give NaN
    shifted = x.masked_fill(is_infinite, 0) - peak.masked_fill(is_infinite, 0)
    output = sum(shifted.exp(), axes, keepdim=True).log() + peak
    return _restore_precision(drop_axes(output, axes, keepdim), input)
