"""Weight initialization, from a random generator that is set for a block of code.

A function whose name ends in `_` fills a tensor in place, with no gradient, and returns it. Fans
follow our layouts, in which a weight is [..., inputs, outputs].
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import numpy as np

from scratchnet.backends import Shape
from scratchnet.nn.module import Module, Parameter
from scratchnet.random import Generator, get_generator
from scratchnet.tensor import Tensor

type _Source = np.random.Generator | Literal["skip"] | None  # None: that of `manual_seed`

_GAINS = {"sigmoid": 1.0, "tanh": 5 / 3, "relu": 2**0.5, "selu": 0.75} | dict.fromkeys(
    ["linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"], 1.0
)

_source: ContextVar[_Source] = ContextVar("source", default=None)


@contextmanager
def seeded(seed: "int | np.random.Generator") -> Iterator[None]:
    """Initialize the layers that are built in the block reproducibly from `seed`."""
    yield from _use_source(np.random.default_rng(seed))


@contextmanager
def skip_init() -> Iterator[None]:
    """Give the layers that are built in the block zeros, which take no memory until written."""
    yield from _use_source("skip")


def _use_source(source: _Source) -> Iterator[None]:
    """Draw initial values from `source` until this generator is resumed."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


def is_skipped() -> bool:
    """Return whether `skip_init` applies."""
    return _source.get() == "skip"


def create_constant(shape: Shape, value: float) -> np.ndarray:
    """Return a float32 array filled with `value`, or with zeros under `skip_init`."""
    if is_skipped():
        return np.zeros(shape, np.float32)
    return np.full(shape, value, np.float32)


def create_weight(*shape: int) -> Parameter:
    """Return a weight that is uniform in ±1/√fan_in, as in PyTorch. Outputs are the last axis."""
    if min(shape) < 1:
        raise ValueError(f"a weight's sizes must be positive, got shape {shape}")
    if is_skipped():
        return Parameter(np.zeros(shape, np.float32))
    bound = math.prod(shape[:-1]) ** -0.5
    return Parameter(_get_rng().uniform(-bound, bound, shape).astype(np.float32))


def copy_module[T: Module](module: T) -> T:
    """Return a deep copy of `module`. Under `skip_init` its saved tensors are unwritten zeros."""
    tensors = module.named_persistent_tensors().values() if is_skipped() else ()
    replacements = {id(x.data): x.backend.xp.zeros(x.shape, x.dtype) for x in tensors}
    return copy.deepcopy(module, replacements)


def create_rng_state() -> np.ndarray:
    """Return the state of a counter-based random generator: uint32 [seed, counter]."""
    seed = 0 if is_skipped() else _get_rng().integers(2**32)
    return np.array([seed, 0], np.uint32)


def _get_rng(generator: Generator | None = None) -> "np.random.Generator":
    """Return the NumPy generator of `generator`, else of `seeded`, else of `manual_seed`."""
    if generator is not None:
        return generator.get_host_generator()
    source = _source.get()
    return get_generator() if source is None or isinstance(source, str) else source


def _fill[T: Tensor](tensor: T, create_values: Callable[[], np.ndarray]) -> T:
    """Overwrite `tensor` with the result of `create_values`, unless `skip_init` applies."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a Tensor, without `.data`, got {type(tensor).__name__}")
    if not (is_skipped() and isinstance(tensor, Parameter)):
        tensor.version.check_writable()
        tensor.backend.copy_from_host(
            tensor.data, np.asarray(create_values(), tensor.dtype, order="C")
        )
        tensor.increment_version()
    return tensor


def constant_[T: Tensor](tensor: T, val: float) -> T:
    """Fill `tensor` with `val`."""
    return _fill(tensor, lambda: np.full(tensor.shape, val, tensor.dtype))


def zeros_[T: Tensor](tensor: T) -> T:
    """Fill `tensor` with zeros."""
    return constant_(tensor, 0)


def ones_[T: Tensor](tensor: T) -> T:
    """Fill `tensor` with ones."""
    return constant_(tensor, 1)


def eye_[T: Tensor](tensor: T) -> T:
    """Fill a matrix with the identity."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_: expected a matrix, got shape {tensor.shape}")
    return _fill(tensor, lambda: np.eye(tensor.shape[0], tensor.shape[1]))


def uniform_[T: Tensor](
    tensor: T, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> T:
    """Fill `tensor` uniformly from `a` to `b`."""
    return _fill(tensor, lambda: _get_rng(generator).uniform(a, b, tensor.shape))


def normal_[T: Tensor](
    tensor: T, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> T:
    """Fill `tensor` from a normal distribution."""
    return _fill(tensor, lambda: _get_rng(generator).normal(mean, std, tensor.shape))


def trunc_normal_[T: Tensor](
    tensor: T,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> T:
    """Fill `tensor` from a normal distribution, truncated to the values (not deviations) a to b."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_: expected a < b and std > 0, got {a=}, {b=} and {std=}")
    low, high, rng = (a - mean) / std, (b - mean) / std, _get_rng(generator)

    def create_values() -> np.ndarray:
        deviations = _draw_truncated_normal(rng, low, high, math.prod(tensor.shape))
        return np.asarray(deviations * std + mean).reshape(tensor.shape)

    return _fill(tensor, create_values)


def _draw_truncated_normal(
    rng: "np.random.Generator", low: float, high: float, count: int
) -> np.ndarray:
    """Draw `count` standard normal values from `low` to `high`, by rejection sampling."""
    nearest = min(max(low, 0), high)  # to the mean
    # Beyond these limits, the density is under e⁻²⁰ of its maximum.
    limit = math.sqrt(nearest**2 + 40)
    values = np.empty(0)
    while (missing := count - len(values)) > 0:
        if low <= 0 <= high and high - low > 2:
            draws = rng.standard_normal(missing)
            is_accepted = (low <= draws) & (draws <= high)
        else:
            draws = rng.uniform(max(low, -limit), min(high, limit), missing)
            is_accepted = rng.random(missing) < np.exp((nearest**2 - draws**2) / 2)
        values = np.concatenate([values, draws[is_accepted]])
    return values


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor on a weight's deviation that offsets `nonlinearity`.

    `param` is the negative slope of "leaky_relu", by default 0.01.
    """
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"expected one of {[*_GAINS, 'leaky_relu']}, got {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Return the inputs and outputs of a weight [..., inputs, outputs], times its kernel's area."""
    if tensor.ndim < 2:
        raise ValueError(f"fans need a weight with at least 2 axes, got shape {tensor.shape}")
    *kernel_size, inputs, outputs = tensor.shape
    return math.prod(kernel_size) * inputs, math.prod(kernel_size) * outputs


def xavier_uniform_[T: Tensor](
    tensor: T, gain: float = 1.0, generator: Generator | None = None
) -> T:
    """Fill `tensor` uniformly, with a deviation of gain · √(2 / (fan_in + fan_out))."""
    bound = gain * math.sqrt(6 / sum(_calculate_fan_in_and_fan_out(tensor)))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_[T: Tensor](
    tensor: T, gain: float = 1.0, generator: Generator | None = None
) -> T:
    """Fill `tensor` normally, with the deviation of `xavier_uniform_`."""
    std = gain * math.sqrt(2 / sum(_calculate_fan_in_and_fan_out(tensor)))
    return normal_(tensor, 0, std, generator)


def kaiming_uniform_[T: Tensor](
    tensor: T,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> T:
    """Fill `tensor` uniformly, with a deviation of calculate_gain(nonlinearity, a) / √fan.

    `mode` selects the fan: "fan_in" or "fan_out".
    """
    bound = math.sqrt(3) * _compute_kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_[T: Tensor](
    tensor: T,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> T:
    """Fill `tensor` normally, with the deviation of `kaiming_uniform_`."""
    return normal_(tensor, 0, _compute_kaiming_std(tensor, a, mode, nonlinearity), generator)


def _compute_kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f'mode must be "fan_in" or "fan_out", got {mode!r}')
    fan_in, fan_out = _calculate_fan_in_and_fan_out(tensor)
    return calculate_gain(nonlinearity, a) / math.sqrt(fan_in if mode == "fan_in" else fan_out)


def orthogonal_[T: Tensor](tensor: T, gain: float = 1, generator: Generator | None = None) -> T:
    """Fill `tensor`, as a matrix [fan_in, outputs], with `gain` times a random orthogonal one."""
    shape = _calculate_fan_in_and_fan_out(tensor)[0], tensor.shape[-1]

    def create_values() -> np.ndarray:
        q, r = np.linalg.qr(_get_rng(generator).standard_normal((max(shape), min(shape))))
        q *= gain * np.sign(r.diagonal())  # or the distribution would not be uniform
        return (q if q.shape == shape else q.T).reshape(tensor.shape)

    return _fill(tensor, create_values)
