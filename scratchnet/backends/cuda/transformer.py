"""Layer norm, softmax and fused attention.

See kernels/layer_norm.cu, softmax.cu and flash_attention.cu.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.conv_plan import VECTOR_BYTES
from scratchnet.backends.cuda.device import THREADS, is_supported_array, next_power_of_two
from scratchnet.backends.cuda.elementwise import get_broadcast_strides, view_memory_span
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.cuda.reductions import LOADS_PER_THREAD, ReductionMixin
from scratchnet.backends.portable.transformer import (
    AttentionBackwardFn,
    DropoutParams,
    LayerNormBackwardFn,
)
from scratchnet.backends.types import Array, Shape

ATTENTION_TILE = compiler.get_constant("flash_attention.cu", "ATTENTION_TILE")
ATTENTION_STAGES = compiler.get_constant("flash_attention.cu", "ATTENTION_STAGES")
HEAD_SIZES = 32, 64  # that the attention kernels are compiled for; smaller ones are zero-padded
WARP_SIZE = 32
MIN_STRIDED_ROWS = 4096  # from which a thread for each row keeps a GPU busy


class RowLayout(NamedTuple):
    """How threads cover the rows of a norm or a softmax. See kernels/row_reduce.cuh."""

    row_count: int
    length: int
    lanes: int

    @classmethod
    def from_shape(cls, row_count: int, length: int, inner_size: int = 1) -> "RowLayout":
        """Return the layout for rows of `length` vectors, which are `inner_size` apart."""
        lanes = next_power_of_two(ceil_div(length, LOADS_PER_THREAD))
        if inner_size > 1 and row_count >= MIN_STRIDED_ROWS:
            lanes = 1  # neighboring rows are adjacent in memory
        return cls(row_count, length, THREADS if lanes >= THREADS else min(lanes, WARP_SIZE))

    @property
    def grid(self) -> tuple[int]:
        """The number of blocks."""
        return (ceil_div(self.row_count, THREADS // self.lanes),)


class AttentionMask(NamedTuple):
    is_visible: Array | None = None
    addends: Array | None = None
    batch_stride: int = 0
    head_stride: int = 0
    query_stride: int = 0
    key_stride: int = 0
    is_causal: bool = False


class AttentionDropout(NamedTuple):
    key: Array | None = None
    threshold: int = 0
    scale: float = 1


class HeadArray(NamedTuple):
    data: Array
    batch_stride: int
    head_stride: int
    row_stride: int
    vectors: int


class AttentionProblem(NamedTuple):
    query: HeadArray
    key: HeadArray
    value: HeadArray
    output: HeadArray
    statistics: Array
    mask: AttentionMask
    dropout: AttentionDropout
    head_count: int
    query_count: int
    key_count: int
    scale: float


class TransformerMixin(ReductionMixin):
    def layer_norm(
        self, x: Array, weight: Array | None, bias: Array | None, eps: float
    ) -> tuple[Array, LayerNormBackwardFn]:
        parameters = [array for array in (weight, bias) if array is not None]
        if not all(map(is_supported_array, (x, *parameters))) or x.shape[1] == 1:
            return super().layer_norm(x, weight, bias, eps)
        x, (row_count, channels) = self.make_contiguous(x), x.shape
        weight, bias = (
            p if p is None else self.make_contiguous(p, np.float32) for p in (weight, bias)
        )
        vector_size = 1 if channels % 4 else 4
        layout = RowLayout.from_shape(row_count, channels // vector_size)
        y, statistics = self.xp.empty(x.shape, x.dtype), self.xp.empty((row_count, 2), np.float32)
        inputs = {"x": x, "statistics": statistics}
        rows = {"weight": weight, "layout": layout, "VECTOR_SIZE": vector_size, **inputs}
        self.launch("layer_norm", layout.grid, bias=bias, eps=eps, y=y, **rows)

        def backward_fn(grad: Array) -> tuple[Array, Array | None, Array | None]:
            grad, x_grad = self.make_contiguous(grad, x.dtype), self.xp.empty(x.shape, x.dtype)
            self.launch("layer_norm_backward", layout.grid, y_grad=grad, x_grad=x_grad, **rows)
            if not parameters:
                return x_grad, None, None
            weight_grad, bias_grad = (self.xp.empty(channels, np.float32) for _ in range(2))
            self._launch_axis_reduction(
                "layer_norm_wgrad", (1, *x.shape), 2, y_grad=grad, weight_grad=weight_grad,
                bias_grad=bias_grad, **inputs,
            )  # fmt: skip
            return (
                x_grad,
                None if weight is None else weight_grad,
                None if bias is None else bias_grad,
            )

        return y, backward_fn

    def softmax(self, x: Array, axis: int) -> Array:
        if not (is_supported_array(x) and x.ndim):
            return super().softmax(x, axis)
        return self._run_softmax(x, axis, None)

    def masked_softmax(self, scores: Array, mask: Array | None, is_causal: bool) -> Array:
        if not is_supported_array(scores) or (scores.ndim > 4 and mask is not None):
            return super().masked_softmax(scores, mask, is_causal)
        kernel_mask = self._create_attention_mask(mask, is_causal, scores.shape)
        return self._run_softmax(scores, scores.ndim - 1, kernel_mask)

    def softmax_backward(self, grad: Array, y: Array, axis: int) -> Array:
        if not (is_supported_array(y) and y.ndim):
            return super().softmax_backward(grad, y, axis)
        x_grad = self.xp.empty(y.shape, y.dtype)
        self._launch_along_axis(
            "softmax_backward", y.shape, axis, y_grad=self.make_contiguous(grad, y.dtype),
            y=self.make_contiguous(y), x_grad=x_grad,
        )  # fmt: skip
        return x_grad

    def _run_softmax(self, x: Array, axis: int, mask: AttentionMask | None) -> Array:
        """Return the softmax along `axis`, of attention scores if there is a `mask`."""
        y, (head_count, query_count) = self.xp.empty(x.shape, x.dtype), (1, 1, *x.shape)[-3:-1]
        self._launch_along_axis(
            "softmax", x.shape, axis, x=self.make_contiguous(x), y=y, is_attention=mask is not None,
            mask=mask or AttentionMask(), head_count=head_count, query_count=query_count,
        )  # fmt: skip
        return y

    def _launch_along_axis(self, name: str, shape: Shape, axis: int, /, **arguments: Any) -> None:
        """Launch a kernel of softmax.cu, whose rows lie along `axis` of `shape`."""
        length, inner_size = shape[axis], math.prod(shape[axis:][1:])
        layout = RowLayout.from_shape(math.prod(shape) // length, length, inner_size)
        self.launch(name, layout.grid, layout=layout, inner_size=inner_size, **arguments)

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
        """Return attention in float16, fused on tensor cores, if the head sizes allow that.

        They must be multiples of 8, up to 64. Others are composed from float32 products.
        """
        sizes = query.shape[3], value.shape[3]
        has_kernel = max(sizes) <= HEAD_SIZES[-1] and math.gcd(*sizes) % 8 == 0
        if not (self.mixed and has_kernel and all(map(is_supported_array, (query, key, value)))):
            return super().attention(query, key, value, mask, is_causal, scale, dropout)
        (batch_size, head_count, query_count, _), key_count = query.shape, key.shape[2]
        input_shapes = query.shape, key.shape, value.shape
        y = self._allocate_heads((*query.shape[:3], value.shape[3]))
        heads = [*map(self._create_head_array, (query, key, value, y))]
        problem = AttentionProblem(
            heads[0], heads[1], heads[2], heads[3],
            self.xp.empty((*query.shape[:3], 4), np.float32),
            self._create_attention_mask(mask, is_causal, (*query.shape[:3], key_count)),
            self._draw_dropout(*dropout) if dropout else AttentionDropout(), head_count,
            query_count, key_count, scale,
        )  # fmt: skip
        head_size = next(size for size in HEAD_SIZES if size >= max(sizes))
        # A stage has two tiles, each with 8 vectors of padding, and a vector for each query.
        stage_size = 2 * (ATTENTION_TILE * head_size // 8 + 8) + ATTENTION_TILE

        def launch(name: str, row_count: int, **arrays: HeadArray) -> None:
            tile_count = ceil_div(row_count, ATTENTION_TILE)
            self.launch(
                name, (batch_size * head_count * tile_count,),
                ATTENTION_STAGES * stage_size * VECTOR_BYTES, problem=problem,
                tile_count=tile_count, HEAD_SIZE=head_size, **arrays,
            )  # fmt: skip

        def backward_fn(grad: Array) -> tuple[Array, Array, Array]:
            grads = [*map(self._allocate_heads, input_shapes)]
            query_grad, key_grad, value_grad = map(self._create_head_array, grads)
            launch_backward = functools.partial(launch, output_grad=self._create_head_array(grad))
            launch_backward("attention_backward_queries", query_count, query_grad=query_grad)
            launch_backward(
                "attention_backward_keys", key_count, key_grad=key_grad, value_grad=value_grad
            )
            return grads[0], grads[1], grads[2]

        launch("attention_forward", query_count)
        return y, backward_fn

    def _draw_dropout(self, p: float, rng_state: Array) -> AttentionDropout:
        """Advance `rng_state`, and return what the kernels recompute that draw's mask from."""
        key = self.xp.empty(1, np.uint32)
        self.launch("draw_dropout_key", (1,), rng_state=rng_state, key=key)
        return AttentionDropout(key, int(p * 2**32), 1 / (1 - p))

    def _allocate_heads(self, shape: Shape) -> Array:
        """Return float16 of `shape`, [B, H, L, E], as a view of contiguous [B, L, H, E]."""
        batch_size, head_count, length, size = shape
        return self.xp.empty((batch_size, length, head_count, size), np.float16).swapaxes(1, 2)

    def _create_head_array(self, x: Array) -> HeadArray:
        """Return the kernel's view of `x` [B, H, L, E], copied unless it is aligned float16."""
        *strides, feature_stride = get_broadcast_strides(x, 4)
        is_aligned = x.data.ptr % VECTOR_BYTES == 0 and math.gcd(*strides) % 8 == 0
        if not (x.dtype == np.float16 and feature_stride == 1 and is_aligned and min(strides) >= 0):
            self.copy_into(copy := self.xp.empty(x.shape, np.float16), x)
            return self._create_head_array(copy)
        batch_stride, head_stride, row_stride = (stride // 8 for stride in strides)
        span = view_memory_span(self.xp, x)
        return HeadArray(span, batch_stride, head_stride, row_stride, x.shape[3] // 8)

    def _create_attention_mask(
        self, mask: Array | None, is_causal: bool, shape: Shape
    ) -> AttentionMask:
        """Return the kernels' form of a `mask` that broadcasts to scores of `shape`."""
        if mask is None:
            return AttentionMask(is_causal=is_causal)
        if np.broadcast_shapes(mask.shape, shape) != shape:
            raise ValueError(f"expected a mask that broadcasts to {shape}, got {mask.shape}")
        is_boolean = mask.dtype.kind == "b"
        if min(mask.strides, default=0) < 0 or not (is_boolean or mask.dtype == np.float32):
            mask = self.make_contiguous(mask, bool if is_boolean else np.float32)
        span, strides = view_memory_span(self.xp, mask), get_broadcast_strides(mask, 4)
        pointers = (span, None) if is_boolean else (None, span)
        return AttentionMask(*pointers, *strides)._replace(is_causal=is_causal)
