"""Batch, layer and group norm, normalization by given statistics, and standardization."""

import math

from scratchnet.autograd import ClosureFunction, Function
from scratchnet.backends.types import Array, BatchNormParams


class BatchNorm(Function):
    """Batch normalization over all axes but the last.

    The inputs `weight` and `bias` are those in `norm`, passed again so that they get gradients.
    """

    def __init__(self, norm: BatchNormParams) -> None:
        self.norm = norm

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        check_num_features(x.shape[-1], weight)
        y, self.backward_fn = self.backend.batch_norm(x, self.norm, residual=None, negative_slope=1)
        return y

    def backward(self, grad: Array) -> tuple[Array, Array, Array]:
        grads = self.backward_fn(grad)
        return grads.x, grads.norm_weight, grads.norm_bias


def check_num_features(channel_count: int, weight: Array) -> None:
    """Raise ValueError unless a batch norm's `weight` has one value for each channel."""
    if weight.shape != (channel_count,):
        raise ValueError(
            f"BatchNorm: expected input.shape[-1] == num_features, got {channel_count} channels "
            f"and a weight of shape {weight.shape}"
        )


class LayerNorm(ClosureFunction):
    """Layer normalization over the last axis. `weight` and `bias` are [C], or None."""

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def forward(self, x: Array, weight: Array | None, bias: Array | None) -> Array:
        self.row_shape = math.prod(x.shape[:-1]), x.shape[-1]
        rows = self.backend.reshape(x, self.row_shape)
        y, self.backward_fn = self.backend.layer_norm(rows, weight, bias, self.eps)
        return self.backend.reshape(y, x.shape)

    def backward(self, grad: Array) -> tuple[Array, Array | None, Array | None]:
        grad_x, *others = self.backward_fn(self.backend.reshape(grad, self.row_shape))
        return self.backend.reshape(grad_x, grad.shape), *others


class GroupNorm(ClosureFunction):
    """Group normalization of [N, ..., C]. `weight` and `bias` are [C], or None."""

    def __init__(self, group_count: int, eps: float) -> None:
        self.group_count, self.eps = group_count, eps

    def forward(self, x: Array, weight: Array | None, bias: Array | None) -> Array:
        self.flat_shape = len(x), math.prod(x.shape[1:-1]), x.shape[-1]
        flat = self.backend.reshape(x, self.flat_shape)
        y, self.backward_fn = self.backend.group_norm(
            flat, self.group_count, weight, bias, self.eps
        )
        return self.backend.reshape(y, x.shape)

    def backward(self, grad: Array) -> tuple[Array, Array | None, Array | None]:
        grad_x, *others = self.backward_fn(self.backend.reshape(grad, self.flat_shape))
        return self.backend.reshape(grad_x, grad.shape), *others


class Normalize(Function):
    """(x − mean) / std, in one pass."""

    def forward(self, x: Array, mean: Array, std: Array) -> Array:
        y = self.backend.normalize(x, mean, std)
        self.std, self.y = std, y if self.needs_input_grad[2] else None
        return y

    def backward(self, grad: Array) -> tuple[Array, Array | None, Array | None]:
        grad_x = self.backend.divide(grad, self.std)
        _, needs_mean, needs_std = self.needs_input_grad
        return grad_x, -grad_x if needs_mean else None, -grad_x * self.y if needs_std else None


class Standardize(Function):
    """(x − mean) / √(variance + floor²) for each row of [N, L], with weighted statistics.

    `weights` [L] sum to 1. With `limit`, the result z becomes limit · tanh(z / limit).
    """

    def __init__(self, weights: Array, floor: float, limit: float | None = None) -> None:
        self.weights, self.floor, self.limit = weights, floor, limit

    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.standardize(x, self.weights, self.floor, self.limit)[0]

    def backward(self, grad: Array) -> Array:
        # Recomputed, since an input layer rarely needs a gradient.
        z, inverse_std = self.backend.standardize(self.x, self.weights, self.floor)
        if self.limit:
            grad = self.backend.tanh_backward(grad, self.backend.tanh(z / self.limit))
        total, projection = grad.sum(1, keepdims=True), (grad * z).sum(1, keepdims=True)
        return (grad - self.weights * (total + z * projection)) * inverse_std
