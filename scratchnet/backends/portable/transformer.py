"""Layer and group norm, softmax, GELU and scaled dot-product attention.

Each returns the dtype of its first argument, and computes float16 in float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from scratchnet.backends.portable.base import BaseOps
from scratchnet.backends.types import Array, Shape

type GeluApproximation = Literal["none", "tanh"]
type FusedActivation = Literal["relu", "gelu", "gelu_tanh"] | None
type DropoutParams = tuple[float, Array]  # `p` and `rng_state` of `dropout`
type AffineParams = tuple[Array, Array]  # a linear layer's weight [C, K] and bias [K]
type LayerNormBackwardFn = Callable[[Array], tuple[Array, Array | None, Array | None]]
type AttentionBackwardFn = Callable[[Array], tuple[Array, Array, Array]]  # query, key, value

GELU_APPROXIMATIONS: dict[str, GeluApproximation] = {"gelu": "none", "gelu_tanh": "tanh"}
GELU_TANH_COEFFICIENTS = math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715  # of x and x³
MAX_ERFC_ARGUMENT = 26.0  # erfc is about 1e-296 here, near float64's underflow


class EncoderBlockParams(NamedTuple):
    """A pre-norm block of self-attention and an MLP, whose layer norms have no weight or bias."""

    qkv: AffineParams
    projection: AffineParams
    fc1: AffineParams
    fc2: AffineParams
    head_count: int
    activation: FusedActivation
    eps: float


class TransformerOps(BaseOps):
    def _widen(self, x: Array) -> Array:
        """Return `x` in float32 or wider."""
        return self.cast(x, np.promote_types(x.dtype, np.float32))

    def layer_norm(
        self, x: Array, weight: Array | None, bias: Array | None, eps: float
    ) -> tuple[Array, LayerNormBackwardFn]:
        """Return (x − mean) / √(variance + eps) · weight + bias for each row of `x` [R, C].

        The backward function returns the gradients of `x`, `weight` [C] and `bias` [C].
        """
        return self._normalize_axes(x, (1,), weight, bias, eps)

    def group_norm(
        self, x: Array, group_count: int, weight: Array | None, bias: Array | None, eps: float
    ) -> tuple[Array, LayerNormBackwardFn]:
        """As `layer_norm`, for each example and each group of channels of `x` [N, P, C]."""
        group_shape = group_count, x.shape[2] // group_count
        shape = *x.shape[:2], *group_shape
        weight, bias = (None if p is None else p.reshape(group_shape) for p in (weight, bias))
        y, backpropagate = self._normalize_axes(self.reshape(x, shape), (1, 3), weight, bias, eps)

        def backward_fn(grad: Array) -> tuple[Array, Array | None, Array | None]:
            grad_x, *others = backpropagate(self.reshape(grad, shape))
            grad_weight, grad_bias = (None if g is None else g.reshape(-1) for g in others)
            return self.reshape(grad_x, grad.shape), grad_weight, grad_bias

        return self.reshape(y, x.shape), backward_fn

    def _normalize_axes(
        self, x: Array, axes: Shape, weight: Array | None, bias: Array | None, eps: float
    ) -> tuple[Array, LayerNormBackwardFn]:
        """Normalize `x` over `axes`. `weight` and `bias` have the shape of its last axes."""
        wide = self._widen(x)
        centered = wide - self.mean(wide, axes)
        inverse_std = (self.mean(centered * centered, axes) + eps) ** -0.5
        normalized = centered * inverse_std
        y = normalized if weight is None else normalized * weight
        y = y if bias is None else y + bias

        def sum_to(terms: Array, parameter: Array) -> Array:
            leading_axes = tuple(range(terms.ndim - parameter.ndim))
            return self.sum(terms, leading_axes).reshape(parameter.shape)

        def backward_fn(grad: Array) -> tuple[Array, Array | None, Array | None]:
            grad = self._widen(grad)
            grad_weight = None if weight is None else sum_to(grad * normalized, weight)
            grad_bias = None if bias is None else sum_to(grad, bias)
            grad = grad if weight is None else grad * weight
            projection = self.mean(grad * normalized, axes)
            grad_x = (grad - self.mean(grad, axes) - normalized * projection) * inverse_std
            return grad_x, grad_weight, grad_bias

        return self.cast(y, x.dtype), backward_fn

    def softmax(self, x: Array, axis: int) -> Array:
        """Return eˣ / Σ eˣ along `axis`, which is not negative."""
        wide = self._widen(x)
        exp = self.xp.exp(wide - wide.max(axis, keepdims=True))
        return self.cast(exp / self.sum(exp, (axis,)), x.dtype)

    def softmax_backward(self, grad: Array, y: Array, axis: int) -> Array:
        product = self._widen(grad) * y
        return self.cast(product - y * self.sum(product, (axis,)), y.dtype)

    def masked_softmax(self, scores: Array, mask: Array | None, is_causal: bool) -> Array:
        """Return the softmax of `scores` [..., L, S] along S, or zeros in a fully masked row.

        `mask` broadcasts to `scores`. A float mask is added, and a boolean one is false at the
        excluded keys. If `is_causal`, query i also excludes each key j > i.
        """
        xp, wide = self.xp, self._widen(scores)
        if mask is not None:
            wide = xp.where(mask, wide, -math.inf) if mask.dtype.kind == "b" else wide + mask
        if is_causal:
            query_count, key_count = scores.shape[-2:]
            is_visible = xp.arange(key_count) <= xp.arange(query_count)[:, None]
            wide = xp.where(is_visible, wide, -math.inf)
        maximum = wide.max(-1, keepdims=True)
        exp = xp.exp(wide - xp.where(maximum == -math.inf, 0, maximum))
        total = self.sum(exp, (exp.ndim - 1,))  # at least 1, unless the row is fully masked
        return self.cast(exp / xp.maximum(total, 1), scores.dtype)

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
        """Return masked_softmax(scale · query @ keyᵀ) @ value, [B, H, L, V], and its backward.

        `query` is [B, H, L, E], `key` [B, H, S, E] and `value` [B, H, S, V], with any strides.
        `mask` has four axes, and gets no gradient. A fast back end returns a view of
        [B, L, H, V], whose heads can then be merged without a copy. With `dropout`, the weights
        [B, H, L, S] pass through the primitive of that name.
        """
        dtype = query.dtype
        query, key, value = map(self._widen, (query, key, value))
        scores = self.scale(self.matmul(query, key.swapaxes(2, 3)), scale)
        weights = self.masked_softmax(scores, mask, is_causal)
        kept, backpropagate_dropout = (
            self.dropout(weights, *dropout) if dropout else (weights, None)
        )

        def backward_fn(grad: Array) -> tuple[Array, Array, Array]:
            grad = self._widen(grad)
            grad_weights = self.matmul(grad, value.swapaxes(2, 3))
            if backpropagate_dropout:
                grad_weights = backpropagate_dropout(grad_weights)
            grad_scores = self.scale(self.softmax_backward(grad_weights, weights, 3), scale)
            grad_key = self.matmul(grad_scores.swapaxes(2, 3), query)
            grad_value = self.matmul(kept.swapaxes(2, 3), grad)
            return self.matmul(grad_scores, key), grad_key, grad_value

        return self.cast(self.matmul(kept, value), dtype), backward_fn

    def gelu(self, x: Array, approximate: GeluApproximation) -> Array:
        """Return x · Φ(x), where Φ is the standard normal CDF or its tanh approximation."""
        wide = self._widen(x)
        if approximate == "none":
            return self.cast(wide * compute_normal_cdf(self.xp, wide), x.dtype)
        return self.cast(0.5 * wide * (1 + _compute_gelu_tanh(self.xp, wide)), x.dtype)

    def gelu_backward(self, grad: Array, x: Array, approximate: GeluApproximation) -> Array:
        wide = self._widen(x)
        if approximate == "none":
            cdf = compute_normal_cdf(self.xp, wide)
            density = self.xp.exp(-0.5 * wide * wide) / math.sqrt(2 * math.pi)
        else:
            tanh, (linear, cubic) = _compute_gelu_tanh(self.xp, wide), GELU_TANH_COEFFICIENTS
            cdf = 0.5 * (1 + tanh)
            density = 0.5 * (1 - tanh * tanh) * (linear + 3 * cubic * wide * wide)
        return self.cast(grad * (cdf + wide * density), x.dtype)

    def fused_linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: FusedActivation,
        residual: Array | None,
    ) -> Array:
        """Return activation(`linear`(x, weight, bias)) + `residual` [N, K], for inference."""
        y = self.linear(x, weight, bias)
        if activation == "relu":
            y = self.leaky_relu(y, 0)
        elif activation:
            y = self.gelu(y, GELU_APPROXIMATIONS[activation])
        return y if residual is None else self.add(y, residual)

    def fold_encoder_block(self, params: EncoderBlockParams) -> Callable[[Array], Array] | None:
        """Return the block as one function of non-empty float32 tokens [N, L, C], for inference.

        Return None if that is no faster than its layers. The arrays of `params` must not change.
        """
        return None


def _compute_gelu_tanh(xp: Any, x: Array) -> Array:
    """Return the tanh that approximates erf(x / √2)."""
    linear, cubic = GELU_TANH_COEFFICIENTS
    return xp.tanh(x * (linear + cubic * x * x))


def compute_normal_cdf(xp: Any, x: Array) -> Array:
    """Return Φ(x) = erfc(−x / √2) / 2 to the precision of `x`, since NumPy has no erf."""
    z = xp.minimum(abs(x) * math.sqrt(0.5), MAX_ERFC_ARGUMENT)
    *coefficients, polynomial = _fit_scaled_erfc(22 if x.dtype == np.float64 else 10)
    t = (z - 3) / (z + 3)
    for coefficient in reversed(coefficients):
        polynomial = polynomial * t + coefficient
    tail = polynomial * xp.exp(-0.5 * x * x) / (z + 3)
    return xp.where(x < 0, tail, 1 - tail)


@functools.cache
def _fit_scaled_erfc(degree: int) -> list[float]:
    """Return the coefficients of (z + 3) · exp(z²) · erfc(z) / 2 in t = (z − 3) / (z + 3).

    That function is smooth and nearly constant, so Chebyshev interpolation converges quickly.
    """

    def evaluate(t: float) -> float:
        z = 3 * (1 + t) / (1 - t)
        return (z + 3) * math.exp(z * z) * math.erfc(z) / 2

    domain = -1, (MAX_ERFC_ARGUMENT - 3) / (MAX_ERFC_ARGUMENT + 3)
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(evaluate), degree, domain)
    return [*map(float, series.convert(kind=np.polynomial.Polynomial).coef)]
