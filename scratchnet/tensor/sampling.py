"""Functions that create random tensors.

Each takes a `generator`, by default the one that `manual_seed` seeds, and the keyword arguments of
`creation`. The numbers are not PyTorch's, but are the same on every device.
"""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from scratchnet.backends import Shape
from scratchnet.ops.random import Random
from scratchnet.random import Generator, get_default_generator
from scratchnet.tensor.arguments import Device, Sizes, flatten_sizes, resolve_device
from scratchnet.tensor.conversion import cast_if_needed, widen_to_float32
from scratchnet.tensor.core import Tensor, apply
from scratchnet.tensor.creation import Options, inherit_options

__all__ = [
    "bernoulli", "multinomial", "normal", "rand", "rand_like", "randint", "randn", "randn_like",
    "randperm",
]  # fmt: skip


def _draw(distribution: str, shape: Shape, generator: Generator | None, device: Device) -> Tensor:
    """Return float32 or int64 values of `Random`'s `distribution`."""
    if min(shape, default=0) < 0:
        raise ValueError(f"expected sizes >= 0, got {shape}")
    backend = resolve_device(device)
    rng_state = (generator or get_default_generator()).get_rng_state(backend)
    return apply(Random(distribution, shape), Tensor(rng_state, backend=backend))


def _draw_floats(
    distribution: str,
    shape: Shape,
    generator: Generator | None,
    dtype: Any = None,
    device: Device = None,
    requires_grad: bool = False,
) -> Tensor:
    if (dtype := np.dtype(dtype or np.float32)).kind != "f":
        raise TypeError(f"expected a floating-point dtype, got {dtype}")
    values = _draw(distribution, shape, generator, device)
    if distribution == "uniform" and dtype == np.float16:  # rounding would reach 1
        values = (values * 2048).floor() / 2048
    return cast_if_needed(values, dtype).requires_grad_(requires_grad)


def rand(
    *sizes: Sizes,
    size: Sequence[int] = (),
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return values of shape `sizes` (or `size`) that are uniform in [0, 1)."""
    return _draw_floats("uniform", flatten_sizes((*sizes, size)), generator, **options)


def randn(
    *sizes: Sizes,
    size: Sequence[int] = (),
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return values of shape `sizes` (or `size`) from the standard normal distribution."""
    return _draw_floats("normal", flatten_sizes((*sizes, size)), generator, **options)


def rand_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return `rand` with the shape of `input`, and by default its dtype and device."""
    return rand(input.shape, generator=generator, **inherit_options(input, options))


def randn_like(
    input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return `randn` with the shape of `input`, and by default its dtype and device."""
    return randn(input.shape, generator=generator, **inherit_options(input, options))


def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return normal values of shape `size`, or the broadcast shape of tensors `mean` and `std`."""
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    options = inherit_options(tensors[0], options) if tensors else options
    shape = np.broadcast_shapes(*(x.shape for x in tensors)) if size is None else size
    requires_grad = options.pop("requires_grad", False)
    values = randn(shape, generator=generator, **options) * std + mean
    return values.detach().requires_grad_(requires_grad)


def randint(
    low: int = 0,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Device = None,
) -> Tensor:
    """Return integers in [low, high), as `randint(high, size)` or `randint(low, high, size)`."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, Sequence):
        raise TypeError(f"randint: expected a shape as size, got {size!r}")
    if low >= high:
        raise ValueError(f"randint: expected low < high, got low={low} and high={high}")
    bits = _draw("bits", flatten_sizes(size), generator, device)
    return cast_if_needed(bits % (high - low) + low, dtype)


def randperm(
    n: int, *, generator: Generator | None = None, dtype: Any = None, device: Device = None
) -> Tensor:
    """Return a random permutation of 0, 1, …, n − 1."""
    return cast_if_needed(_draw("bits", (n,), generator, device).argsort(), dtype)


def bernoulli(
    input: Tensor, p: Tensor | float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Return 1 with probability `p`, by default `input`, and otherwise 0, like `input`."""
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise ValueError(f"bernoulli: expected 0 <= p <= 1, got {p}")
    uniform = _draw("uniform", input.shape, generator, input.backend)
    return cast_if_needed(uniform < (input if p is None else p), input.dtype)


def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draw indices [..., num_samples] in proportion to the non-negative weights [..., K]."""
    weights = widen_to_float32(input.detach())
    if replacement:
        totals = weights.cumsum(-1)
        uniform = _draw("uniform", (*input.shape[:-1], num_samples), generator, input.backend)
        return (totals.unsqueeze(-2) <= (uniform * totals[..., -1:]).unsqueeze(-1)).sum(-1)
    # The smallest of exponential variates with rates `weights` is a draw in proportion to them.
    variates = -(_draw("uniform", input.shape, generator, input.backend) + 2**-25).log()
    return (weights / variates.clamp(min=2**-25)).topk(num_samples).indices
