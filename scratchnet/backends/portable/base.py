"""The base of every back end: transfers, scheduling, elementwise ops, losses and dropout.

Here work runs at once and serially; a GPU queues it on streams and captures it in graphs. Random
numbers are counter-based, so every device draws the same ones and a run can resume.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np

from scratchnet.backends.types import (
    Array,
    BackwardFn,
    CaptureError,
    DeviceMemory,
    LazyGradient,
    Shape,
    WeightCache,
    evaluate_gradient,
)

HASH_CHUNK_SIZE = 2**14  # elements that are hashed at once, so that the temporaries stay in cache


class Device:
    """Where arrays are stored, and when the work on them runs."""

    name = "portable"
    description = "plain NumPy"
    xp: Any = np  # the array module: NumPy or CuPy
    is_accelerator = False  # fast enough for much larger training budgets
    supports_graphs = False
    stream_count = 1  # the number of jobs that are worth running concurrently

    def __repr__(self) -> str:
        return f"<{self.name} back end>"

    @property
    def type(self) -> str:
        """The name without a GPU's index: "cpu", "cuda" or "portable"."""
        return self.name.partition(":")[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return this back end, so that a copy of a model stays on the same device."""
        return self

    def asarray(self, values: Any, dtype: Any = None) -> Array:
        """Return `values` as an array on this device, copied only if necessary."""
        return self.xp.asarray(values, dtype=dtype)

    def copy_from_host(self, destination: Array, values: np.ndarray) -> None:
        """Overwrite `destination` with `values`, after the work that is queued."""
        destination[...] = self.asarray(values, destination.dtype)

    def create_constant(self, values: np.ndarray) -> Array:
        """Return `values` on this device, ready for any stream to read."""
        return self.asarray(values)

    def store_dataset(self, images: Any) -> Array:
        """Return a data set in a GPU's memory if it fits there, and otherwise `images` itself.

        `images` is an array, or a file that has a shape and can be sliced like one.
        """
        return images

    def to_host(self, x: Array) -> np.ndarray:
        """Return a NumPy copy of `x`. On a GPU this waits for all queued work."""
        return np.array(x, order="C")

    def get_available_memory(self) -> DeviceMemory | None:
        """Return the device's own memory, or None if its arrays are in host memory."""
        return None

    def synchronize(self) -> None:
        """Wait until all the work that this thread has queued on the device is done."""

    def parallel_map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return `function(item)` for each item, in order. The calls may run on several threads."""
        return [*map(function, items)]

    def map_pipelined[Item, Result](
        self, items: Iterable[Item], submit: Callable[[Item], Callable[[], Result]]
    ) -> Iterator[Result]:
        """Yield each item's result. `submit` starts its work, and returns a function that waits.

        A GPU reads one item ahead. Results that precede an exception are yielded before it.
        """
        return (submit(item)() for item in items)

    def capture_graph(
        self, function: Callable[..., Array], inputs: Sequence[Array]
    ) -> Callable[..., Array]:
        """Capture `function(*inputs)` as a graph, and return a function that replays it.

        The replay takes arrays with the shapes and dtypes of `inputs`. Raise CaptureError if the
        device or `function` doesn't allow a capture.
        """
        raise CaptureError("this device has no graphs")

    def create_weight_cache(self, weights: Sequence[Array]) -> WeightCache:
        """Return a context manager to enter for each forward and backward pass through `weights`.

        They must not change inside it, so a GPU can convert them all at once on entering.
        """
        return nullcontext

    def prepare_weight(self, weight: Array) -> object:
        """Convert a constant `weight` to the device's layout, cached while the result is held."""
        return None

    def use_stream(self) -> AbstractContextManager[None]:
        """Return a context in which this thread's work may overlap that of other threads."""
        return nullcontext()

    def limit_queued_steps(self) -> None:
        """Count one step, and wait if this thread is too many steps ahead of the device."""


class BaseOps(Device):
    """Elementwise ops, reductions and losses.

    A `*_backward` method returns the input's gradient, given the output's gradient `grad` and
    either the forward input `x` or the forward output `y`.
    """

    def create_scalar(self, value: float, dtype: Any) -> Array:
        """Return `value` as an operand for `copy_into`, comparisons and arithmetic."""
        return self.xp.full((), value, dtype)

    def copy_into(self, destination: Array, source: Array) -> None:
        """Broadcast and cast `source` into `destination`, which it doesn't overlap."""
        destination[...] = source

    def cast(self, x: Array, dtype: Any) -> Array:
        """Return `x` as `dtype`, copied only if its dtype differs."""
        return x.astype(dtype, copy=False)

    def reshape(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        return self.xp.concatenate(arrays, axis)

    def flatten_arrays(self, arrays: Sequence[Array]) -> Array:
        """Return the values of all `arrays`, in order, as one new flat array."""
        return self.xp.concatenate([array.ravel() for array in arrays])

    def scatter_add(self, shape: Shape, index: Any, values: Array) -> Array:
        """Return zeros of `shape` with `values` added at `index`, which may have duplicates."""
        total = self.xp.zeros(shape, values.dtype)
        self.xp.add.at(total, index, values)
        return total

    def sum(self, x: Array, axes: Shape, dtype: Any = None) -> Array:
        """Sum over `axes`, which are kept with size 1."""
        return x.sum(axes, dtype=dtype, keepdims=True)

    def mean(self, x: Array, axes: Shape) -> Array:
        """Average over `axes`, which are kept with size 1."""
        return x.mean(axes, keepdims=True)

    def argsort(self, x: Array) -> Array:
        """Return the int64 indices of a stable ascending sort of the last axis, with NaN last."""
        return self.xp.argsort(x, axis=-1, kind="stable")

    def pointwise(self, formula: Callable[..., Array], *arrays: Array) -> Array:
        """Return `formula(*arrays)`. It must be elementwise, since it may be called on chunks."""
        return formula(*arrays)

    def add(self, a: Array, b: Array) -> Array:
        return a + b

    def add_gradients(self, a: Array, b: Array) -> Array:
        """Add two gradients of one value. Either may be a `LazyGradient`, and so may the sum."""
        if isinstance(a, LazyGradient) and a.try_accumulate(b):
            return a
        return self.add(evaluate_gradient(a), evaluate_gradient(b))

    def subtract(self, a: Array, b: Array) -> Array:
        return a - b

    def multiply(self, a: Array, b: Array) -> Array:
        return a * b

    def divide(self, a: Array, b: Array) -> Array:
        return a / b

    def scale(self, x: Array, factor: float) -> Array:
        """Multiply floating-point `x` by `factor`, keeping its dtype."""
        return self.multiply(x, self.create_scalar(factor, x.dtype))

    def normalize(self, x: Array, mean: Array, std: Array) -> Array:
        """Return (x − mean) / std, with broadcasting."""
        return self.divide(self.subtract(x, mean), std)

    def standardize(
        self, x: Array, weights: Array, std_floor: float, limit: float | None = None
    ) -> tuple[Array, Array]:
        """Center each row of `x` [N, L], and scale it by 1 / √(variance + std_floor²).

        The mean and variance are weighted by `weights` [L], which sum to 1. Return the rows after
        `soft_clip` at `limit`, and their scales [N, 1].
        """
        y = x - (x * weights).sum(1, keepdims=True)
        scale = ((y * y * weights).sum(1, keepdims=True) + std_floor**2) ** -0.5
        return self.soft_clip(y * scale, limit), scale

    def power(self, x: Array, exponent: float) -> Array:
        return x**exponent

    def exp(self, x: Array) -> Array:
        return self.xp.exp(x)

    def log(self, x: Array) -> Array:
        return self.xp.log(x)

    def tanh(self, x: Array) -> Array:
        return self.pointwise(self.xp.tanh, x)

    def tanh_backward(self, grad: Array, y: Array) -> Array:
        return self.pointwise(lambda grad, y: grad * (1 - y * y), grad, y)

    def soft_clip(self, x: Array, limit: float | None) -> Array:
        """Return limit · tanh(x / limit), or `x` if there is no `limit`."""
        return self.scale(self.tanh(self.scale(x, 1 / limit)), limit) if limit else x

    def sigmoid(self, x: Array) -> Array:
        exp = self.xp.exp(-abs(x))  # never overflows
        return self.xp.where(x >= 0, 1 / (1 + exp), exp / (1 + exp))

    def sigmoid_backward(self, grad: Array, y: Array) -> Array:
        return self.pointwise(lambda grad, y: grad * y * (1 - y), grad, y)

    def leaky_relu(self, x: Array, negative_slope: float) -> Array:
        """Scale negative values by `negative_slope`: 0 is ReLU, and 1 returns `x` itself."""
        if negative_slope == 1:
            return x
        return self.xp.maximum(x, negative_slope * x if negative_slope else 0)

    def leaky_relu_backward(self, grad: Array, y: Array, negative_slope: float) -> Array:
        return grad if negative_slope == 1 else self.xp.where(y > 0, grad, negative_slope * grad)

    def silu(self, x: Array) -> Array:
        return x * self.sigmoid(x)

    def silu_backward(self, grad: Array, x: Array) -> Array:
        def compute_gradient(grad: Array, x: Array, sigmoid: Array) -> Array:
            return grad * (sigmoid * (1 + x * (1 - sigmoid)))

        return self.pointwise(compute_gradient, grad, x, self.sigmoid(x))

    def mish(self, x: Array) -> Array:
        return x * _compute_mish_gate(self.sigmoid(x))

    def mish_backward(self, grad: Array, x: Array) -> Array:
        def compute_gradient(grad: Array, x: Array, sigmoid: Array) -> Array:
            gate = _compute_mish_gate(sigmoid)
            return grad * (gate + x * sigmoid * (1 - gate * gate))

        return self.pointwise(compute_gradient, grad, x, self.sigmoid(x))

    def log_sigmoid(self, x: Array) -> Array:
        return self.xp.minimum(x, 0) - self.xp.log1p(self.xp.exp(-abs(x)))

    def log_sigmoid_backward(self, grad: Array, x: Array) -> Array:
        return grad * self.sigmoid(-x)

    def matmul(self, a: Array, b: Array) -> Array:
        """Return `a` [..., M, K] @ `b` [..., K, N] in full precision. Batch axes broadcast."""
        return a @ b

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        """Return `x` [N, C] @ `weight` [C, K] + `bias` [K]."""
        return x @ weight if bias is None else x @ weight + bias

    def token_linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        """Return `linear` of rows that are tokens. Unlike a classifier's, it may be float16."""
        return self.linear(x, weight, bias)

    def linear_backward(self, grad: Array, x: Array, weight: Array) -> tuple[Array, Array]:
        """Return the gradients of `x` and `weight`, given `grad` [N, K]."""
        return grad @ weight.T, x.T @ grad

    def log_softmax(self, x: Array, axis: int) -> Array:
        shifted = x - x.max(axis, keepdims=True)
        # log1p adds one maximum's term, 1, which in the sum would round off the small terms.
        is_max, terms = shifted == 0, self.xp.exp(shifted)
        terms -= is_max
        tie_count = is_max.sum(axis, dtype=terms.dtype, keepdims=True) - 1
        return shifted - self.xp.log1p(terms.sum(axis, keepdims=True) + tie_count)

    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        label_smoothing: float = 0,
        ignore_index: int = -100,
        weight: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return the mean loss of `logits` [N, K], and their gradient.

        `targets` are probabilities [N, K], or labels [N]. A row whose label is `ignore_index`
        doesn't count, and any other label outside 0..K−1 gives NaN. `weight` [K] scales each
        class's terms, and each label's share of the mean.
        """
        xp, (row_count, class_count), is_kept = self.xp, logits.shape, None
        if targets.ndim == 1:
            is_kept = targets[:, None] != np.int64(ignore_index)
            one_hot = targets[:, None] == xp.arange(class_count)
            targets = xp.where(one_hot.any(1, keepdims=True), one_hot, math.nan)
        targets = self.cast(targets, logits.dtype)
        if label_smoothing:
            targets = targets * (1 - label_smoothing) + label_smoothing / class_count
        targets = targets if weight is None else targets * weight
        if is_kept is not None:
            counts = is_kept if weight is None else (one_hot & is_kept) * weight
            targets, row_count = xp.where(is_kept, targets, 0), counts.sum().astype(logits.dtype)
        log_p = self.log_softmax(logits, 1)
        grad = xp.exp(log_p) * targets.sum(1, keepdims=True) - targets
        log_p = xp.where(targets == 0, 0, log_p)  # or a masked logit gives 0 · ∞
        return -(targets * log_p).sum() / row_count, grad / (row_count + (row_count == 0))

    def draw_random_bits(self, count: int, rng_state: Array) -> Array:
        """Return `count` random uint32.

        `rng_state` is uint32 [2]: a seed, and a draw count that is incremented in place.
        """
        key = derive_key(rng_state[:1], rng_state[1:])
        rng_state[1:] += 1
        bits = self.xp.empty(count, "uint32")
        chunk_size = max(count, 1) if self.is_accelerator else HASH_CHUNK_SIZE
        for start in range(0, count, chunk_size):
            indices = self.xp.arange(start, min(start + chunk_size, count), dtype="uint32")
            bits[start : start + chunk_size] = draw_bits(key, indices)
        return bits

    def dropout_mask(self, shape: Shape, p: float, rng_state: Array) -> Array:
        """Return float32 of `shape`: 0 with probability `p`, and otherwise 1 / (1 − p)."""
        is_kept = self.draw_random_bits(math.prod(shape), rng_state) >= int(p * 2**32)
        mask = is_kept.astype("float32")
        mask *= 1 / (1 - p)
        return mask.reshape(shape)

    def dropout(self, x: Array, p: float, rng_state: Array) -> tuple[Array, BackwardFn]:
        """Return `x` times the next `dropout_mask` of `rng_state`, and the backward function."""
        mask = self.cast(self.dropout_mask(x.shape, p, rng_state), x.dtype)
        return self.multiply(x, mask), lambda grad: self.multiply(grad, mask)


def _compute_mish_gate(sigmoid: Array) -> Array:
    """Return tanh(softplus(x)) from σ(x): it is m / (2 − m), where m = σ (2 − σ)."""
    numerator = sigmoid * (2 - sigmoid)
    return numerator / (2 - numerator)


# The counter-based generator works on uint32 arrays, and gives the same bits as kernels/random.cuh.
def mix_bits(bits: Array) -> Array:
    """Apply MurmurHash3's finalizer: each input bit flips half of the output bits."""
    bits = bits ^ (bits >> 16)
    bits *= 0x85EBCA6B
    bits ^= bits >> 13
    bits *= 0xC2B2AE35
    bits ^= bits >> 16
    return bits


def derive_key(key: Array, counter: Array) -> Array:
    """Return the key of the independent random stream number `counter` under `key`."""
    return mix_bits(mix_bits(key) + counter)


def draw_bits(key: Array, index: Array) -> Array:
    """Return the uint32 at position `index` of the random stream `key`."""
    return mix_bits(index * 0x9E3779B9 + key)


def draw_uniform(key: Array, index: Array) -> Array:
    """Return `draw_bits` as float32 values in [0, 1). They have 24 bits, so they are exact."""
    return (draw_bits(key, index) >> 8).astype(np.float32) * np.float32(2**-24)
