"""GELU and the exponential on cache-sized float32 blocks, from the ufuncs that NumPy vectorizes."""

import functools
import math
from collections.abc import Callable

import numpy as np

from scratchnet.backends.cpu.allocator import get_scratch
from scratchnet.backends.cpu.parallel import split_range
from scratchnet.backends.portable.transformer import GELU_TANH_COEFFICIENTS, GeluApproximation
from scratchnet.backends.types import Array

BLOCK_SIZE = 1 << 17  # elements. Smaller blocks would stay in L2, but wait more often for the GIL

# erf(x / √2) = tanh(x · P(x²)) within 1.1e-7, where P(u) = a·u + b + c / (u + d + e / (u + f)) is a
# minimax fit. As a continued fraction it takes fewer passes than a polynomial, and can't give NaN.
ERF_COEFFICIENTS = (
    0.01813799568, 1.183315569, -2.666913120, -23.59192184, 1382.472942, 45.31029152
)  # fmt: skip


def split_if_longer(count: int, max_size: int) -> list[slice]:
    """Return `split_range(count, max_size)`, or one slice if `count` is within `max_size`."""
    return split_range(count, max_size) if count > max(max_size, 1) else [slice(0, count)]


def split_equally(count: int, max_size: int) -> list[slice]:
    """As `split_range`, but with two more slices if they are then equal, so no thread idles."""
    parts = split_range(count, max_size)
    if count % len(parts) and not count % (len(parts) + 2):
        return split_range(count, count // (len(parts) + 2))
    return parts


def split_blocks(row_count: int, row_size: int) -> list[slice]:
    """Split rows of `row_size` elements into blocks of about `BLOCK_SIZE`."""
    return split_if_longer(row_count, BLOCK_SIZE // row_size)


@functools.cache
def select_exponential() -> tuple[Callable[..., Array], float]:
    """Return the faster of exp and exp2, and the factor of x with which it computes eˣ.

    exp2 takes half the time where it is vectorized, but is slow on results that aren't normal.
    """
    from numpy.lib.introspect import opt_func_info

    targets = opt_func_info("^exp2$", "float32").get("exp2", {}).values()
    is_vectorized = any(not target["current"].startswith("baseline") for target in targets)
    return (np.exp2, math.log2(math.e)) if is_vectorized else (np.exp, 1.0)


def _compute_erf(x: Array, square: Array, approximate: GeluApproximation) -> Array:
    """Return erf(x / √2) or its approximation in a scratch buffer, and overwrite `square`, x²."""
    y = get_scratch("erf", x.shape)
    if approximate == "tanh":
        linear, cubic = GELU_TANH_COEFFICIENTS
        np.multiply(square, cubic, y)
        y += linear
    else:
        a, b, c, d, e, f = ERF_COEFFICIENTS
        np.divide(e, np.add(square, f, y), y)
        y += square
        y += d
        np.divide(c, y, y)
        square *= a
        y += square
        y += b
    y *= x
    return np.tanh(y, y)


def gelu(x: Array, out: Array, approximate: GeluApproximation) -> Array:
    """Write GELU of the block `x` to `out`, which may be `x`, and return it."""
    cdf = _compute_erf(x, np.square(x, get_scratch("temp", x.shape)), approximate)
    cdf *= 0.5
    cdf += 0.5
    return np.multiply(cdf, x, out)


def gelu_backward(grad: Array, x: Array, out: Array, approximate: GeluApproximation) -> None:
    """Write grad · (1 + erf + x · erf′) / 2 to `out`, where erf is a function of `x`."""
    square = np.square(x, get_scratch("temp", x.shape))
    if approximate == "tanh":
        linear, cubic = GELU_TANH_COEFFICIENTS
        np.add(np.multiply(square, 3 * cubic, out), linear, out)
        erf = _compute_erf(x, square, approximate)
        out *= np.subtract(1, np.square(erf, square), square)
    else:
        np.exp(np.multiply(square, -0.5, out), out)
        out *= math.sqrt(2 / math.pi)
        erf = _compute_erf(x, square, approximate)
    out *= x
    out += erf
    out += 1
    out *= 0.5
    out *= grad
