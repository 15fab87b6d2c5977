"""Softmax, GELU and attention, on cache-sized blocks in parallel."""

import functools
import math
from collections.abc import Callable

import numpy as np

from scratchnet.backends.cpu import activation
from scratchnet.backends.cpu.activation import split_blocks
from scratchnet.backends.cpu.allocator import empty
from scratchnet.backends.cpu.attention import Attention, compute_row_maxima, sum_rows
from scratchnet.backends.cpu.encoder_block import EncoderBlock
from scratchnet.backends.cpu.parallel import parallel_for
from scratchnet.backends.portable import Backend
from scratchnet.backends.portable.transformer import (
    AttentionBackwardFn,
    DropoutParams,
    EncoderBlockParams,
    GeluApproximation,
)
from scratchnet.backends.types import Array, are_float32


def _map_blocks(kernel: Callable[..., object], row_size: int, *arrays: Array) -> Array:
    """Return a new array, filled in parallel by `kernel(*inputs, out)` on [rows, row_size]."""
    y = empty(arrays[0].shape)
    matrices = [x.reshape(-1, row_size) for x in (*arrays, y)]
    blocks = split_blocks(*matrices[0].shape)
    parallel_for(lambda rows: kernel(*(x[rows] for x in matrices)), blocks)
    return y


class Transformer(Backend):
    """The CPU's overrides of softmax, GELU and attention."""

    def softmax(self, x: Array, axis: int) -> Array:
        if not (are_float32(x) and axis == x.ndim - 1 and x.size):
            return super().softmax(x, axis)

        def compute_softmax(x: Array, y: Array) -> None:
            np.exp(np.subtract(x, compute_row_maxima(x), y), y)
            y /= sum_rows(y)

        return _map_blocks(compute_softmax, x.shape[axis], x)

    def softmax_backward(self, grad: Array, y: Array, axis: int) -> Array:
        if not (are_float32(grad, y) and axis == y.ndim - 1 and y.size):
            return super().softmax_backward(grad, y, axis)

        def compute_gradient(grad: Array, y: Array, out: Array) -> None:
            np.subtract(grad, np.vecdot(grad, y)[:, None], out)
            out *= y

        return _map_blocks(compute_gradient, y.shape[axis], grad, y)

    def masked_softmax(self, scores: Array, mask: Array | None, is_causal: bool) -> Array:
        if mask is None and not is_causal:
            return self.softmax(scores, scores.ndim - 1)
        return super().masked_softmax(scores, mask, is_causal)

    def attention(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Array | None,
        is_causal: bool,
        scale: float,
        dropout: DropoutParams | None = None,
    ) -> tuple[Array, AttentionBackwardFn]:
        if dropout or not (are_float32(query, key, value) and query.size and value.size):
            return super().attention(query, key, value, mask, is_causal, scale, dropout)
        if mask is not None:
            if mask.dtype.kind == "b":
                mask = np.where(mask, np.float32(0), np.float32(-math.inf))
            mask = np.broadcast_to(mask, (*query.shape[:3], key.shape[2]))
        attention = Attention(query, key, value, mask, is_causal, scale)
        y = attention.forward()
        return y, functools.partial(attention.backward, y)

    def fold_encoder_block(self, params: EncoderBlockParams) -> Callable[[Array], Array] | None:
        is_supported = are_float32(*params.qkv, *params.projection, *params.fc1, *params.fc2)
        return EncoderBlock(params) if is_supported else None

    def gelu(self, x: Array, approximate: GeluApproximation) -> Array:
        if not are_float32(x):
            return super().gelu(x, approximate)
        return _map_blocks(functools.partial(activation.gelu, approximate=approximate), 1, x)

    def gelu_backward(self, grad: Array, x: Array, approximate: GeluApproximation) -> Array:
        if not are_float32(grad, x):
            return super().gelu_backward(grad, x, approximate)
        kernel = functools.partial(activation.gelu_backward, approximate=approximate)
        return _map_blocks(kernel, 1, grad, x)
