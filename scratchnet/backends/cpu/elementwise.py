"""Elementwise ops, activations and attention gates, in the forms that NumPy vectorizes best.

Large float32 arrays are processed in parallel chunks, and written to cached memory. Each of NumPy's
inner loops has overhead, so operands are reshaped into long *runs* of contiguous elements.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from scratchnet.backends.cpu.allocator import empty, get_scratch
from scratchnet.backends.cpu.parallel import (
    CHUNK_SIZE,
    MAX_UNSPLIT_HEIGHT,
    parallel_for,
    parallel_rows,
    split_range,
)
from scratchnet.backends.portable import Backend
from scratchnet.backends.portable.base import derive_key, draw_bits
from scratchnet.backends.types import Array, BackwardFn, GateBackwardFn, Shape, are_float32

MIN_PARALLEL_SIZE = CHUNK_SIZE // 4  # elements: a smaller array is left to NumPy
CLAMP_RUN_LENGTH = 4096


def get_run_length(shape: Shape) -> int:
    """Return a long run of whole pixels, in elements, that divides every chunk of `shape`."""
    batch_size, height, width, channels = shape
    may_be_strips = height > MAX_UNSPLIT_HEIGHT or batch_size % 2
    return width * channels * (1 if may_be_strips else math.gcd(height, 4))


class ChannelVector:
    """`values` [C], repeated along a run, to broadcast over contiguous chunks of `shape`."""

    def __init__(self, values: Array, shape: Shape) -> None:
        run = np.empty((get_run_length(shape) // len(values), len(values)), np.float32)
        run[...] = values.astype(np.float32)
        self.run = run.ravel()

    def add_to(self, x: Array) -> Array:
        """Add the values to `x` in place, and return it."""
        runs = x.reshape(-1, len(self.run))
        runs += self.run
        return x

    def multiply(self, x: Array, out: Array) -> Array:
        """Write `x` times the values to `out`, and return it."""
        return self.apply_ufunc(np.multiply, x, out)

    def apply_ufunc(self, ufunc: np.ufunc, x: Array, out: Array) -> Array:
        """Write `ufunc(x, values)` to `out`, and return it."""
        ufunc(x.reshape(-1, len(self.run)), self.run, out=out.reshape(-1, len(self.run)))
        return out


@functools.lru_cache(maxsize=64)
def get_constant_vector(length: int, value: float) -> Array:
    """Return a cached float32 [length] of `value`. A GEMV with ones is twice as fast as `sum`."""
    return np.full(length, value, np.float32)


def clamp_min(x: Array, minimum: float, out: Array) -> Array:
    """Write max(x, minimum) to `out`, comparing with a run, since a scalar is not vectorized."""
    length = CLAMP_RUN_LENGTH
    end, run = x.size - x.size % length, get_constant_vector(length, minimum)
    values, target = x.reshape(-1), out.reshape(-1)
    np.maximum(values[:end].reshape(-1, length), run, out=target[:end].reshape(-1, length))
    if end < x.size:
        np.maximum(values[end:], run[: x.size - end], out=target[end:])
    return out


def leaky_relu(x: Array, negative_slope: float = 0, out: Array | None = None) -> Array:
    """Apply leaky ReLU to contiguous `x`, in place unless `out` is given. Slope 1 returns `x`."""
    out = x if out is None else out
    if negative_slope == 0:
        return clamp_min(x, 0, out)
    if negative_slope == 1:
        return x
    return np.maximum(x, np.multiply(x, negative_slope, out=get_scratch("temp", x.shape)), out=out)


def leaky_relu_backward(grad: Array, y: Array, out: Array, negative_slope: float = 0) -> Array:
    """Write the gradient of `leaky_relu`'s input to `out`, which may be `y` but not `grad`."""
    if negative_slope == 0:
        # Read as unsigned integers, even NaNs have sign 0 or 1: a mask that needs no conversion.
        mask = np.sign(y.view(np.uint32), out=out.view(np.uint32))
        np.multiply(mask, grad.view(np.uint32), out=mask)
        return out
    clamp_min(np.greater(y, 0, out=out), negative_slope, out)
    return np.multiply(out, grad, out=out)


def _compute_sigmoid(x: Array, out: Array) -> Array:
    """Write the sigmoid of `x` to `out`. A form with tanh would round small values to 0."""
    np.exp(np.negative(x, out), out)  # where it overflows, the result is correctly 0
    return np.divide(1, np.add(out, 1, out), out)


def _can_map_flat(*arrays: Array) -> bool:
    """Return whether `arrays` are large, contiguous, float32 and of one shape."""
    matches = (x.shape == arrays[0].shape and x.flags.c_contiguous for x in arrays)
    return bool(arrays[0].size >= MIN_PARALLEL_SIZE) and all(matches) and are_float32(*arrays)


def _are_large_images(*arrays: Array) -> bool:
    """Return whether `arrays` are float32 [N, H, W, C], and the first is worth parallelizing."""
    are_images = all(x.ndim == 4 for x in arrays)
    return are_images and arrays[0].size >= MIN_PARALLEL_SIZE and are_float32(*arrays)


def _map_flat(kernel: Callable[..., object], *arrays: Array) -> Array:
    """Return a new array, filled by calling `kernel(*inputs, out)` on flat chunks in parallel."""
    y = empty(arrays[0].shape)
    parallel_rows(kernel, *(x.reshape(-1) for x in (*arrays, y)))
    return y


def _view_as_batch(x: Array) -> Array:
    """View a single image as a batch of its rows, which threads can share. Return others as is."""
    return x.swapaxes(0, 1) if len(x) == 1 else x


def apply_per_channel(ufunc: np.ufunc, x: Array, values: Array, out: Array) -> Array:
    """Write `ufunc` of `x` [N, H, W, C] and `values` [C] to `out`, in parallel, and return it."""
    apply = functools.partial(ChannelVector(values, x.shape).apply_ufunc, ufunc)
    parallel_rows(apply, _view_as_batch(x), _view_as_batch(out))
    return out


def concatenate_channels(arrays: Sequence[Array]) -> Array:
    """Concatenate float32 images [N, H, W, C] along C, in parallel."""
    y = empty((*arrays[0].shape[:3], sum(x.shape[3] for x in arrays)))
    views = map(_view_as_batch, (y, *arrays))
    parallel_rows(lambda out, *parts: np.concatenate(parts, 3, out), *views)
    return y


def _apply_binary(ufunc: np.ufunc, a: Array, b: Array) -> Array:
    """Return `ufunc(a, b)`, in parallel if `a` is large and `b` has its shape or is per channel."""
    if _can_map_flat(a, b):
        return _map_flat(ufunc, a, b)
    if _are_large_images(a) and b.shape == a.shape[3:] and are_float32(b):
        return apply_per_channel(ufunc, a, b, empty(a.shape))
    return ufunc(a, b)


class Elementwise(Backend):
    """The CPU's overrides of the elementwise and attention primitives."""

    def pointwise(self, formula: Callable[..., Array], *arrays: Array) -> Array:
        if not _can_map_flat(*arrays):
            return formula(*arrays)
        return _map_flat(lambda *parts: np.copyto(parts[-1], formula(*parts[:-1])), *arrays)

    def add(self, a: Array, b: Array) -> Array:
        if a.shape != b.shape or not _are_large_images(a, b):
            return _apply_binary(np.add, a, b)
        parallel_rows(np.add, *map(_view_as_batch, (a, b, y := empty(a.shape))))  # any strides
        return y

    def subtract(self, a: Array, b: Array) -> Array:
        return _apply_binary(np.subtract, a, b)

    def multiply(self, a: Array, b: Array) -> Array:
        return _apply_binary(np.multiply, a, b)

    def divide(self, a: Array, b: Array) -> Array:
        return _apply_binary(np.divide, a, b)

    def power(self, x: Array, exponent: float) -> Array:
        if exponent not in (3, 4):
            return super().power(x, exponent)
        square = self.multiply(x, x)  # NumPy's `pow` is very slow on a negative base
        return self.multiply(square, x if exponent == 3 else square)

    def argsort(self, x: Array) -> Array:
        """Sort int64 keys of a value and its index, since NumPy's stable sort isn't vectorized."""
        if x.dtype != np.float32 or x.shape[-1] < 64:
            return super().argsort(x)
        bits = np.where(np.isnan(x), np.float32(np.nan), x + 0).view(np.int32)  # no −NaN or −0
        ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # as integers, these order as the floats do
        keys = ordered.astype(np.int64) << 32
        keys |= np.arange(x.shape[-1])
        keys.sort()
        return keys & 0xFFFFFFFF

    def concatenate(self, arrays: Sequence[Array], axis: int) -> Array:
        have_same_pixels = all(x.shape[:3] == arrays[0].shape[:3] for x in arrays)
        if axis in (3, -1) and have_same_pixels and _are_large_images(*arrays):
            return concatenate_channels(arrays)
        return super().concatenate(arrays, axis)

    def sigmoid(self, x: Array) -> Array:
        return _map_flat(_compute_sigmoid, x) if _can_map_flat(x) else super().sigmoid(x)

    def silu(self, x: Array) -> Array:
        def compute_silu(x: Array, y: Array) -> None:
            np.exp(np.negative(x, y), y)
            np.divide(x, np.add(y, 1, y), y)

        return _map_flat(compute_silu, x) if _can_map_flat(x) else super().silu(x)

    def silu_backward(self, grad: Array, x: Array) -> Array:
        def compute_gradient(grad: Array, x: Array, out: Array) -> None:
            """Write grad · σ · (1 + x · (1 − σ)), where σ is the sigmoid of `x`."""
            sigmoid = _compute_sigmoid(x, get_scratch("temp", x.shape))
            np.multiply(np.subtract(1, sigmoid, out), x, out)
            out += 1
            out *= sigmoid
            out *= grad

        if not _can_map_flat(grad, x):
            return super().silu_backward(grad, x)
        return _map_flat(compute_gradient, grad, x)

    def mish(self, x: Array) -> Array:
        def compute_mish(x: Array, y: Array) -> None:
            """Write x / (1 + 2 / (eˣ (eˣ + 2))), which is correct even where a term overflows."""
            np.exp(x, y)
            y *= np.add(y, 2, get_scratch("temp", x.shape))
            np.divide(x, np.add(np.divide(2, y, y), 1, y), y)

        return _map_flat(compute_mish, x) if _can_map_flat(x) else super().mish(x)

    def leaky_relu(self, x: Array, negative_slope: float) -> Array:
        if negative_slope == 1 or not _can_map_flat(x):
            return super().leaky_relu(x, negative_slope)
        return _map_flat(lambda x, y: leaky_relu(x, negative_slope, y), x)

    def leaky_relu_backward(self, grad: Array, y: Array, negative_slope: float) -> Array:
        if negative_slope == 1 or not _can_map_flat(grad, y):
            return super().leaky_relu_backward(grad, y, negative_slope)
        kernel = functools.partial(leaky_relu_backward, negative_slope=negative_slope)
        return _map_flat(kernel, grad, y)

    def dropout_mask(self, shape: Shape, p: float, rng_state: Array) -> Array:
        if (count := math.prod(shape)) < MIN_PARALLEL_SIZE:
            return super().dropout_mask(shape, p, rng_state)
        key, mask = derive_key(rng_state[:1], rng_state[1:]), empty((count,))
        rng_state[1:] += 1

        def draw_chunk(part: slice) -> None:
            bits = draw_bits(key, np.arange(part.start, part.stop, dtype=np.uint32))
            np.multiply(bits >= int(p * 2**32), np.float32(1 / (1 - p)), mask[part])

        parallel_for(draw_chunk, split_range(count, MIN_PARALLEL_SIZE))
        return mask.reshape(shape)

    def global_pool(self, x: Array, with_maximum: bool) -> tuple[Array, BackwardFn]:
        if not are_float32(x):
            return super().global_pool(x, with_maximum)
        x = np.ascontiguousarray(x)
        outer, length, inner = shape = x.shape
        y = empty((outer, 1 + with_maximum, inner))

        def pool_rows(x: Array, y: Array) -> None:
            np.divide(_sum_over_length(x), length, out=y[:, :1])
            if with_maximum:
                y[:, 1:] = _max_over_length(x)

        parallel_rows(pool_rows, x, y)
        if not with_maximum:
            return y, lambda grad: np.broadcast_to(grad / length, shape)

        def backpropagate_rows(x: Array, y: Array, grad: Array, grad_x: Array) -> None:
            np.equal(x, y[:, 1:], out=grad_x)
            grad_x *= grad[:, 1:] / _sum_over_length(grad_x)
            grad_x += grad[:, :1] / length

        def backward_fn(grad: Array) -> Array:
            parallel_rows(backpropagate_rows, x, y, grad, grad_x := empty(shape))
            return grad_x

        return y, backward_fn

    def sigmoid_gate(
        self, x: Array, logits: Array, residual: Array | None
    ) -> tuple[Array, GateBackwardFn]:
        if not are_float32(x, logits, residual):
            return super().sigmoid_gate(x, logits, residual)
        gate, y = self.sigmoid(logits), empty(x.shape)

        def gate_rows(x: Array, gate: Array, residual: Array | None, y: Array) -> None:
            np.multiply(x, gate, out=y)
            if residual is not None:
                y += residual
                leaky_relu(y)

        parallel_rows(gate_rows, x, gate, residual, y)
        relu_output = None if residual is None else y

        def backpropagate(grad: Array, y: Array | None, *arrays: Array) -> None:
            grad_sum, x, gate, grad_x, grad_gate = arrays
            if y is not None:
                leaky_relu_backward(grad, y, grad_sum)
            np.multiply(grad_sum, gate, out=grad_x)
            np.einsum("nlc,nlc->nc", grad_sum, x, out=grad_gate[:, 0])

        def backward_fn(grad: Array) -> tuple[Array, Array, Array]:
            grad_sum = grad if relu_output is None else empty(x.shape)
            grad_x, grad_gate = empty(x.shape), empty(gate.shape)
            parallel_rows(backpropagate, grad, relu_output, grad_sum, x, gate, grad_x, grad_gate)
            return grad_x, grad_gate * gate * self.sigmoid(-logits), grad_sum

        return y, backward_fn


def _sum_over_length(x: Array) -> Array:
    """Sum `x` [outer, length, inner] to [outer, 1, inner]."""
    ones = np.ones(x.shape[1], np.float32)
    return (x[..., 0] @ ones)[:, None, None] if x.shape[2] == 1 else ones[None] @ x


def _max_over_length(x: Array) -> Array:
    """Reduce `x` [outer, length, inner] to its maxima [outer, 1, inner], first over long runs."""
    outer, length, inner = x.shape
    if inner == 1:
        starts = np.arange(0, x.size, length)
        return np.maximum.reduceat(x.reshape(-1), starts).reshape(outer, 1, 1)
    factor = max(n for n in range(1, 17) if length % n == 0)
    runs = get_scratch("temp", (outer, factor * inner))
    x.reshape(outer, -1, factor * inner).max(1, out=runs)
    return runs.reshape(outer, factor, inner).max(1, keepdims=True)
