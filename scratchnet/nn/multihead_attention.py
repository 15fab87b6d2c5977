"""Multi-head attention."""

import math
from typing import TYPE_CHECKING, Any

from scratchnet.nn import functional, init
from scratchnet.nn.dense import Dropout, Linear
from scratchnet.nn.functional.transformer import attend, check_mask_dtype, compute_attention_weights
from scratchnet.nn.module import Module, Parameter
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, check_boolean


@stored_as("MultiheadAttention")
class MultiheadAttention(Module):
    """Project queries, keys and values, attend in each of `num_heads` heads, and project back.

    `in_proj_weight` [embed_dim, 3 · embed_dim] holds the three input projections side by side. If
    `kdim` or `vdim` differs, they are `q_proj_weight`, `k_proj_weight` and `v_proj_weight` instead.

    Args:
        embed_dim: The features of a query and of the output, which the heads divide equally.
        num_heads: The number of heads.
        dropout: The probability of dropping each attention weight in training.
        bias: Whether the projections have biases.
        add_bias_kv: Not supported.
        add_zero_attn: Not supported.
        kdim: The features of a key, by default `embed_dim`.
        vdim: The features of a value, by default `embed_dim`.
        batch_first: Whether sequences are [N, L, features], and not [L, N, features].
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
    ) -> None:
        if add_bias_kv or add_zero_attn:
            raise NotImplementedError("MultiheadAttention has no add_bias_kv or add_zero_attn")
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"expected {embed_dim=} to be a positive multiple of {num_heads=}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.batch_first = batch_first
        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = _create_projection(embed_dim, 3 * embed_dim) if is_packed else None
        if not is_packed:
            self.q_proj_weight = _create_projection(embed_dim, embed_dim)
            self.k_proj_weight = _create_projection(self.kdim, embed_dim)
            self.v_proj_weight = _create_projection(self.vdim, embed_dim)
        self.in_proj_bias = Parameter(init.create_constant((3 * embed_dim,), 0)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        self.attention_dropout: Dropout | None = None
        self.dropout = dropout

    @property
    def dropout(self) -> float:
        """The probability of dropping each attention weight in training."""
        return 0.0 if self.attention_dropout is None else self.attention_dropout.p

    @dropout.setter
    def dropout(self, p: float) -> None:
        self.attention_dropout = Dropout(p).to(self.backend) if p else None
        self.train(self.training)

    if TYPE_CHECKING:

        def __call__(  # type: ignore[override]
            self, /, *inputs: Any, **options: Any
        ) -> tuple[Tensor, Tensor | None]: ...

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, in the shape of `query`, and the attention weights or None.

        A float mask is added to the scores, and a boolean one is true at the keys to *ignore*.

        Args:
            query: [L, N, embed_dim], or [N, L, embed_dim] if `batch_first`. Every argument and
                result may omit the batch axis N.
            key: [S, N, kdim], or [N, S, kdim].
            value: [S, N, vdim], or [N, S, vdim].
            key_padding_mask: [N, S].
            need_weights: Whether to return the weights. False is faster.
            attn_mask: [L, S], or [N · num_heads, L, S].
            average_attn_weights: Whether the weights are the heads' mean [N, L, S], and not
                [N, num_heads, L, S].
            is_causal: Whether query i attends only to the keys j ≤ i. It needs no `attn_mask`.
        """
        check_boolean("need_weights", need_weights)
        self._check_inputs(query, key, value)
        q, k, v = self._project_heads(query, key, value)
        mask = self._merge_masks(attn_mask, key_padding_mask, q, k)
        dropout, weights = self.attention_dropout, None
        if need_weights or not (dropout is None or _is_plain_dropout(dropout)):
            weights = compute_attention_weights(q, k, mask, is_causal, None, q.shape[:-2])
            weights = weights if dropout is None else dropout(weights)
            y = weights @ v
            weights = weights.mean(-3) if need_weights and average_attn_weights else weights
        elif dropout is not None and dropout.training:
            y = attend(q, k, v, mask, is_causal, None, dropout.p, dropout.stream.data)
        else:
            y = attend(q, k, v, mask, is_causal)
        order = (1, 0, 2) if query.ndim == 2 else (0, 2, 1, 3) if self.batch_first else (2, 0, 1, 3)
        return self.out_proj(
            y.permute(order).reshape(query.shape)
        ), weights if need_weights else None

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Raise ValueError unless the three shapes match each other and this module."""
        batch_axis = 0 if self.batch_first else 1
        features = self.embed_dim, self.kdim, self.vdim
        if (
            not 2 <= query.ndim == key.ndim <= 3
            or key.shape[:-1] != value.shape[:-1]
            or (query.shape[-1], key.shape[-1], value.shape[-1]) != features
            or (query.ndim == 3 and query.shape[batch_axis] != key.shape[batch_axis])
        ):
            axes = "N, length" if self.batch_first else "length, N"
            raise ValueError(
                f"MultiheadAttention: expected query, key and value [{axes}, features] with "
                f"{features} features, got {query.shape}, {key.shape} and {value.shape}"
            )

    def _project_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the projected query, key and value, as views [N, num_heads, length, head_dim]."""
        size, packed, bias = self.embed_dim, self.in_proj_weight, self.in_proj_bias
        parts = [slice(index * size, (index + 1) * size) for index in range(3)]
        if packed is not None and query is key is value:
            projected = functional.linear(query, packed, bias)
            return [self._split_heads(projected[..., part]) for part in parts]
        if packed is None:
            weights: list[Tensor] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        else:
            weights = [packed[:, part] for part in parts]
        return [
            self._split_heads(functional.linear(x, weight, None if bias is None else bias[part]))
            for x, weight, part in zip((query, key, value), weights, parts, strict=True)
        ]

    def _split_heads(self, x: Tensor) -> Tensor:
        """View a sequence of `embed_dim` features as [N, num_heads, length, head_dim]."""
        order = (1, 0, 2) if x.ndim == 2 else (0, 2, 1, 3) if self.batch_first else (1, 2, 0, 3)
        return x.reshape(*x.shape[:-1], self.num_heads, self.head_dim).permute(order)

    def _merge_masks(
        self, mask: Tensor | None, padding: Tensor | None, query: Tensor, key: Tensor
    ) -> Tensor | None:
        """Return the `attn_mask` of `scaled_dot_product_attention` for heads `query` and `key`."""
        *batch_shape, head_count, query_count, _ = query.shape
        size = query_count, key.shape[-2]
        masks = []
        if mask is not None:
            _check_mask("attn_mask", mask, size, (math.prod(batch_shape) * head_count, *size))
            masks.append(mask if mask.ndim == 2 else mask.reshape(*batch_shape, head_count, *size))
        if padding is not None:
            _check_mask("key_padding_mask", padding, (*batch_shape, size[1]))
            masks.append(padding[..., None, None, :])
        if not masks:
            return None
        if all(x.dtype.kind == "b" for x in masks):
            return ~(masks[0] | masks[1]) if masks[1:] else ~masks[0]
        first, *others = (_to_additive_mask(x, query) for x in masks)
        return sum(others, first)


def _is_plain_dropout(module: Module) -> bool:
    """Return whether `attend` may apply the dropout of `module` without calling it."""
    return type(module) is Dropout and not module.has_hooks


def _create_projection(in_features: int, out_features: int) -> Parameter:
    """Return a weight [in_features, out_features] with Xavier's uniform initialization."""
    return init.xavier_uniform_(Parameter(init.create_constant((in_features, out_features), 0)))


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    """Raise unless the argument `name` is a boolean or float mask with one of `shapes`."""
    check_mask_dtype(name, mask)
    if mask.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"MultiheadAttention: expected {name} of {expected}, got {mask.shape}")


def _to_additive_mask(mask: Tensor, query: Tensor) -> Tensor:
    """Return a boolean `mask` as −∞ where it is true and 0 elsewhere, in the dtype of `query`."""
    if mask.dtype.kind == "f":
        return mask
    return mask.astype(query.dtype).masked_fill(mask, -math.inf)
