"""Scaled dot-product attention, and the fused linear layer of a transformer, as functions."""

import math

import numpy as np

from scratchnet.autograd import grad_enabled
from scratchnet.backends import Array, Shape
from scratchnet.backends.portable.transformer import GELU_APPROXIMATIONS, FusedActivation
from scratchnet.nn.functional import dense
from scratchnet.nn.functional.activation import gelu
from scratchnet.ops import transformer
from scratchnet.ops.linear import check_bias
from scratchnet.random import get_rng_state
from scratchnet.tensor import Tensor, apply, check_boolean, promote_to_float

__all__ = ["fused_linear", "scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return softmax(scale · query @ keyᵀ + mask) @ value, [..., L, V].

    Args:
        query: [..., L, E], usually [batch, heads, L, E]. The leading axes broadcast.
        key: [..., S, E].
        value: [..., S, V].
        attn_mask: Broadcasts to [..., L, S]. A float mask is added to the scores. A boolean one is
            true where the query may attend to the key. A query with no key gives zeros.
        dropout_p: The probability of dropping each attention weight, in eval mode too.
        is_causal: Whether query i attends only to the keys j ≤ i.
        scale: By default 1 / √E.
        enable_gqa: Whether each head of `key` and `value` serves a group of the query's heads.
    """
    check_boolean("is_causal", is_causal)
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    return attend(query, key, value, attn_mask, is_causal, scale, dropout_p)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None = None,
    dropout_p: float = 0,
    rng_state: Array | None = None,
) -> Tensor:
    """Return `scaled_dot_product_attention`, whose dropout draws from any given `rng_state`.

    It is one operation, unless the mask needs a gradient.
    """
    dense.check_probability(dropout_p)
    batch_shape = _check_attention_shapes(query, key, value, mask)
    if _requires_grad(mask) or dropout_p == 1:
        weights = compute_attention_weights(query, key, mask, is_causal, scale, batch_shape)
        return dense.apply_dropout(weights, dropout_p, True, rng_state) @ value
    dropout = None
    if dropout_p:
        dropout = dropout_p, get_rng_state(query.backend) if rng_state is None else rng_state
    inputs = [_expand_batch(promote_to_float(x), batch_shape) for x in (query, key, value)]
    if mask is not None and len(batch_shape) > 2:
        mask = _expand_batch(mask, batch_shape)
    mask = None if mask is None else _to_four_axes(mask)
    operation = transformer.Attention(is_causal, _resolve_scale(query, scale), dropout)
    y = apply(operation, *map(_to_four_axes, inputs), mask)
    return y if len(batch_shape) == 2 else y.reshape(*batch_shape, *y.shape[2:])


def compute_attention_weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    batch_shape: Shape,
) -> Tensor:
    """Return the weights [*batch_shape, L, S] that `attend` gives to the values."""
    scaled = _expand_batch(promote_to_float(query) * _resolve_scale(query, scale), batch_shape)
    return apply(transformer.MaskedSoftmax(is_causal), scaled @ key.transpose(-2, -1), mask)


def _resolve_scale(query: Tensor, scale: float | None) -> float:
    return float(query.shape[-1] ** -0.5 if scale is None else scale)


def _requires_grad(*tensors: Tensor | None) -> bool:
    """Return whether an operation on `tensors` would be recorded for the backward pass."""
    return grad_enabled.get() and any(x is not None and x.requires_grad for x in tensors)


def _check_attention_shapes(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Shape:
    """Return the broadcast leading axes of the inputs. Raise ValueError if they don't match."""
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
        or 0 in key.shape[-2:]
    ):
        raise ValueError(
            "attention: expected query [..., L, E], key [..., S, E] and value [..., S, V] with "
            f"S, E > 0, got {query.shape}, {key.shape} and {value.shape}"
        )
    batch_shape = np.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    if mask is not None:
        check_mask_dtype("attn_mask", mask)
        shape = *batch_shape, query.shape[-2], key.shape[-2]
        pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
        if not 2 <= mask.ndim <= len(shape) or any(size not in (1, full) for size, full in pairs):
            raise ValueError(f"expected attn_mask that broadcasts to {shape}, got {mask.shape}")
    return batch_shape


def check_mask_dtype(name: str, mask: Tensor) -> None:
    """Raise TypeError for an integer mask, which could be meant as either kind."""
    if mask.dtype.kind not in "bf":
        raise TypeError(f"{name} must be boolean or floating-point, got {mask.dtype}")


def _expand_batch(x: Tensor, batch_shape: Shape) -> Tensor:
    """Broadcast all axes of `x` but the last two to `batch_shape`."""
    return x if x.shape[:-2] == batch_shape else x.expand(*batch_shape, *x.shape[-2:])


def _to_four_axes(x: Tensor) -> Tensor:
    """Add leading axes of size 1 to `x`, or merge its leading axes, until it has four."""
    if x.ndim > 4:
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])
    return x if x.ndim == 4 else x[(None,) * (4 - x.ndim)]


def _repeat_heads(x: Tensor, head_count: int) -> Tensor:
    """Repeat each head of `x` [..., heads, S, E], so that it has `head_count`."""
    *batch_shape, group_count, length, size = x.shape
    if head_count % group_count:
        raise ValueError(f"enable_gqa: {group_count} heads don't divide the query's {head_count}")
    groups = _expand_batch(x[..., None, :, :], (*x.shape[:-2], head_count // group_count))
    return groups.reshape(*batch_shape, head_count, length, size)


def fused_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: FusedActivation = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Return activation(linear(input, weight, bias)) + residual: one operation in inference.

    `activation` is None, "relu", "gelu" or "gelu_tanh". `residual` broadcasts with the result.
    """
    if activation not in (None, "relu", *GELU_APPROXIMATIONS):
        raise ValueError(f"expected None, 'relu', 'gelu' or 'gelu_tanh', got {activation=}")
    shape = *input.shape[:-1], weight.shape[-1]
    if (
        _requires_grad(input, weight, bias, residual)
        or input.shape[-1:] != weight.shape[:-1]  # which `linear` reports
        or (residual is not None and residual.shape != shape)
    ):
        return apply_epilogue(dense.linear(input, weight, bias), activation, residual)
    check_bias(None if bias is None else bias.data, weight.data)
    return apply(transformer.FusedLinear(activation), input, weight, bias, residual)


def apply_epilogue(x: Tensor, activation: FusedActivation, residual: Tensor | None) -> Tensor:
    """Return activation(x) + residual, as separate operations."""
    if activation:
        x = x.relu() if activation == "relu" else gelu(x, GELU_APPROXIMATIONS[activation])
    return x if residual is None else x + residual
