"""Scaled dot-product attention, its masked softmax, and a linear layer with a fused epilogue."""

import math
from collections.abc import Callable

from scratchnet.autograd import ClosureFunction, Function
from scratchnet.backends import Array
from scratchnet.backends.portable.transformer import DropoutParams, FusedActivation


class Attention(ClosureFunction):
    """softmax(scale · query @ keyᵀ + mask) @ value, on [B, H, length, features].

    The mask gets no gradient. `Backend.attention` has the shapes.
    """

    autocasts = True

    def __init__(self, is_causal: bool, scale: float, dropout: DropoutParams | None) -> None:
        self.is_causal, self.scale, self.dropout = is_causal, scale, dropout

    def forward(self, query: Array, key: Array, value: Array, mask: Array | None) -> Array:
        self.key_shape = key.shape
        y, self.backward_fn = self.backend.attention(
            query, key, value, mask, self.is_causal, self.scale, self.dropout
        )
        return y

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        return *self.backward_fn(grad), None

    def count_flops(self, output: Array) -> int:
        batch_size, head_count, key_count, key_size = self.key_shape
        query_count, value_size = output.shape[2:]
        return int(2 * batch_size * head_count * query_count * key_count * (key_size + value_size))


class MaskedSoftmax(Function):
    """The attention weights for scores [..., L, S]. `Backend.masked_softmax` describes the mask."""

    saved_inputs = ()

    def __init__(self, is_causal: bool) -> None:
        self.is_causal = is_causal

    def forward(self, scores: Array, mask: Array | None) -> Array:
        self.y = self.backend.masked_softmax(scores, mask, self.is_causal)
        return self.y

    def backward(self, grad: Array) -> tuple[Array, Array]:
        grad = self.backend.softmax_backward(grad, self.y, self.y.ndim - 1)
        return grad, grad


class FusedLinear(Function):
    """activation(x [..., C] @ weight [C, K] + bias) + residual. It has no backward pass."""

    autocasts = True

    def __init__(self, activation: FusedActivation) -> None:
        self.activation = activation

    def forward(self, x: Array, weight: Array, bias: Array | None, residual: Array | None) -> Array:
        self.in_features = len(weight)
        reshape, row_count = self.backend.reshape, math.prod(x.shape[:-1])
        rows = reshape(x, (row_count, self.in_features))
        residual = None if residual is None else reshape(residual, (row_count, weight.shape[1]))
        y = self.backend.fused_linear(rows, weight, bias, self.activation, residual)
        return reshape(y, (*x.shape[:-1], weight.shape[1]))

    def count_flops(self, output: Array) -> int:
        return int(2 * output.size * self.in_features)


class FoldedEncoderBlock(Function):
    """A whole transformer block: `run` is from `Backend.fold_encoder_block`. It has no backward."""

    def __init__(self, run: Callable[[Array], Array]) -> None:
        self.run = run

    def forward(self, x: Array) -> Array:
        return self.run(x)
