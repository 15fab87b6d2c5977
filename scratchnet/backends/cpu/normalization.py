"""Layer norm and group norm, on cache-sized blocks in parallel. Sums are GEMVs with ones."""

import math

import numpy as np

from scratchnet.backends.cpu.activation import split_blocks
from scratchnet.backends.cpu.allocator import empty, get_scratch
from scratchnet.backends.cpu.elementwise import get_constant_vector
from scratchnet.backends.cpu.parallel import parallel_for, parallel_map
from scratchnet.backends.portable import Backend
from scratchnet.backends.portable.transformer import LayerNormBackwardFn
from scratchnet.backends.types import Array, are_float32

RUN_SIZE = 512  # elements that a run should exceed


def _sum_columns(x: Array, out: Array | None = None) -> Array:
    """Sum `x` [..., rows, columns] over its rows."""
    return np.matmul(get_constant_vector(x.shape[-2], 1), x, out=out)


def normalize_rows(x: Array, eps: float, out: Array) -> tuple[Array, Array]:
    """Write each row of `x`, standardized, to `out`. Return the means and 1 / std, as [R, 1]."""
    size = x.shape[1]
    mean = (x @ get_constant_vector(size, 1) / size)[:, None]
    np.subtract(x, mean, out)
    inverse_std = (1 / np.sqrt(np.vecdot(out, out) / size + eps))[:, None]
    out *= inverse_std
    return mean, inverse_std


class _GroupNorm:
    """One call of `Backend.group_norm`.

    It views the images as [N, runs, pixels · C], since NumPy broadcasts faster along long rows.
    A block has whole examples. A large example is split into strips of runs, which fit in cache.
    """

    def __init__(self, x: Array, group_count: int, weight: Array | None) -> None:
        example_count, pixel_count, self.channel_count = self.shape = x.shape
        self.run_pixels = math.gcd(pixel_count, 1 << (RUN_SIZE // self.channel_count).bit_length())
        self.group_count = group_count
        self.x = x.reshape(example_count, -1, self.run_pixels * self.channel_count)
        self.weight = get_constant_vector(self.channel_count, 1) if weight is None else weight
        self.mean, self.inverse_std = np.empty((2, example_count, self.channel_count), np.float32)
        self.blocks = split_blocks(example_count, pixel_count * self.channel_count)
        self.strips = split_blocks(*self.x.shape[1:])

    def _sum_pixels(self, x: Array) -> Array:
        """Return the sum [n, C] of each channel of the runs `x`."""
        return _sum_columns(_sum_columns(x).reshape(len(x), self.run_pixels, -1))

    def _sum_products(self, a: Array, b: Array) -> Array:
        """Return `_sum_pixels` of `a` · `b`, in one pass."""
        return _sum_columns(np.einsum("nrc,nrc->nc", a, b).reshape(len(a), self.run_pixels, -1))

    def _average_groups(self, sums: Array) -> Array:
        """Turn the channels' `sums` [n, C] into the mean of each channel's group, [n, C]."""
        groups = sums.reshape(len(sums), self.group_count, -1)
        return (groups.sum(2) / (groups.shape[2] * self.shape[1])).repeat(groups.shape[2], 1)

    def _to_runs(self, values: Array) -> Array:
        """Repeat `values` [n, C] so that they broadcast over runs."""
        return values[:, None].repeat(self.run_pixels, 1).reshape(len(values), 1, -1)

    def forward(self, bias: Array | None, eps: float) -> Array:
        y = empty(self.x.shape)
        shift = None if bias is None else self._to_runs(bias[None])

        def normalize(examples: slice) -> None:
            x, out = self.x[examples], y[examples]
            sums = parallel_map(lambda strip: self._sum_pixels(x[:, strip]), self.strips)
            self.mean[examples] = self._average_groups(sum(sums))
            mean = self._to_runs(self.mean[examples])

            def center(strip: slice) -> Array:
                centered = np.subtract(x[:, strip], mean, out[:, strip])
                return self._sum_products(centered, centered)

            variance = self._average_groups(sum(parallel_map(center, self.strips)))
            self.inverse_std[examples] = 1 / np.sqrt(variance + eps)
            scale = self._to_runs(self.inverse_std[examples] * self.weight)

            def rescale(strip: slice) -> None:
                centered = out[:, strip]
                centered *= scale
                if shift is not None:
                    centered += shift

            parallel_for(rescale, self.strips)

        parallel_for(normalize, self.blocks)
        return y.reshape(self.shape)

    def backward(self, grad_y: Array) -> tuple[Array, Array, Array]:
        grad_y, grad_x = grad_y.reshape(self.x.shape), empty(self.x.shape)
        grad_weights, grad_biases = np.empty((2, *self.mean.shape), np.float32)  # by example

        def backpropagate(examples: slice) -> None:
            grad, out, inverse_std = grad_y[examples], grad_x[examples], self.inverse_std[examples]
            mean = self._to_runs(self.mean[examples])

            def center(strip: slice) -> tuple[Array, Array]:
                centered = np.subtract(self.x[examples, strip], mean, out[:, strip])
                terms = grad[:, strip]
                return self._sum_products(terms, centered), self._sum_pixels(terms)

            products, sums = map(sum, zip(*parallel_map(center, self.strips), strict=True))
            grad_weights[examples], grad_biases[examples] = products * inverse_std, sums
            projection = self._average_groups(grad_weights[examples] * self.weight)
            slope = self._to_runs(-projection * inverse_std * inverse_std)
            offset = self._to_runs(self._average_groups(sums * self.weight) * inverse_std)
            scale = self._to_runs(inverse_std * self.weight)

            def combine(strip: slice) -> None:
                total = out[:, strip]
                total *= slope
                total -= offset
                total += np.multiply(grad[:, strip], scale, get_scratch("temp", total.shape))

            parallel_for(combine, self.strips)

        parallel_for(backpropagate, self.blocks)
        return grad_x.reshape(self.shape), grad_weights.sum(0), grad_biases.sum(0)


class Normalization(Backend):
    """The CPU's overrides of layer norm and group norm."""

    def layer_norm(
        self, x: Array, weight: Array | None, bias: Array | None, eps: float
    ) -> tuple[Array, LayerNormBackwardFn]:
        if not (are_float32(x, weight, bias) and x.size):
            return super().layer_norm(x, weight, bias, eps)
        row_count, size = x.shape
        y, (mean, inverse_std) = empty(x.shape), np.empty((2, row_count, 1), np.float32)
        blocks, ones = split_blocks(row_count, size), get_constant_vector(size, 1)

        def normalize(rows: slice) -> None:
            out = y[rows]
            mean[rows], inverse_std[rows] = normalize_rows(x[rows], eps, out)
            if weight is not None:
                out *= weight
            if bias is not None:
                out += bias

        def backward_fn(grad: Array) -> tuple[Array, Array | None, Array | None]:
            grad_x, sums = empty(x.shape), np.empty((2, len(blocks), size), np.float32)
            scale = ones if weight is None else weight
            mean_weights = scale / size

            def backpropagate(index: int) -> None:
                rows = blocks[index]
                normalized = np.subtract(x[rows], mean[rows], get_scratch("temp", x[rows].shape))
                normalized *= inverse_std[rows]
                out = np.multiply(grad[rows], normalized, grad_x[rows])
                _sum_columns(out, sums[0, index])
                _sum_columns(grad[rows], sums[1, index])
                normalized *= (out @ mean_weights)[:, None]
                np.multiply(grad[rows], scale, out)
                out -= normalized
                out -= (grad[rows] @ mean_weights)[:, None]
                out *= inverse_std[rows]

            parallel_for(backpropagate, range(len(blocks)))
            grad_weight = None if weight is None else sums[0].sum(0)
            return grad_x, grad_weight, None if bias is None else sums[1].sum(0)

        parallel_for(normalize, blocks)
        return y, backward_fn

    def group_norm(
        self, x: Array, group_count: int, weight: Array | None, bias: Array | None, eps: float
    ) -> tuple[Array, LayerNormBackwardFn]:
        if not (are_float32(x, weight, bias) and x.size):
            return super().group_norm(x, group_count, weight, bias, eps)
        norm = _GroupNorm(x, group_count, weight)

        def backward_fn(grad: Array) -> tuple[Array, Array | None, Array | None]:
            grad_x, grad_weight, grad_bias = norm.backward(grad)
            grad_weight = None if weight is None else grad_weight
            return grad_x, grad_weight, None if bias is None else grad_bias

        return norm.forward(bias, eps), backward_fn
