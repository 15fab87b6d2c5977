"""The encoder and decoder of a transformer (Vaswani et al., 2017).

Sequences are [L, N, d_model], or [N, L, d_model] if `batch_first`. Masks are those of
`MultiheadAttention`: a boolean one is true at the keys to ignore.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scratchnet.backends.portable.transformer import FusedActivation
from scratchnet.nn import functional, init
from scratchnet.nn.container import ModuleList
from scratchnet.nn.dense import Dropout, Linear
from scratchnet.nn.functional.transformer import apply_epilogue
from scratchnet.nn.module import Module
from scratchnet.nn.multihead_attention import MultiheadAttention
from scratchnet.nn.normalization import LayerNorm
from scratchnet.schema import is_scratchnet_code, stored_as
from scratchnet.tensor import Tensor
from scratchnet.tensor.creation import full

__all__ = [
    "MultiheadAttention", "Transformer", "TransformerDecoder", "TransformerDecoderLayer",
    "TransformerEncoder", "TransformerEncoderLayer",
]  # fmt: skip

type Activation = str | Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[FusedActivation, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
}


def apply_linear(
    layer: Module, x: Tensor, activation: FusedActivation = None, residual: Tensor | None = None
) -> Tensor:
    """Return activation(layer(x)) + residual, fused if `layer` is a `Linear` without hooks."""
    if type(layer) is Linear and not layer.has_hooks:
        return functional.fused_linear(x, layer.weight, layer.bias, activation, residual)
    return apply_epilogue(layer(x), activation, residual)


def _get_activation_name(activation: object) -> FusedActivation:
    """Return "relu" or "gelu" for those two functions, and otherwise None."""
    return next((name for name, function in _ACTIVATIONS.items() if function is activation), None)


def _store_activation_by_name(module: Module) -> None:
    """Replace `F.relu` or `F.gelu` in `built_from` by its name, which a model file can hold."""
    if not is_scratchnet_code(type(module)):  # a subclass may expect the function itself
        return
    args, kwargs = module.built_from
    module.built_from = (
        tuple(_get_activation_name(value) or value for value in args),
        {name: _get_activation_name(value) or value for name, value in kwargs.items()},
    )


class _TransformerLayer(Module):
    """The constructor and the branches that encoder and decoder layers share."""

    has_cross_attention = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        if not callable(activation) and activation not in _ACTIVATIONS:
            raise ValueError(f"expected 'relu', 'gelu' or a callable, got {activation=}")
        _store_activation_by_name(self)
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first)
        if self.has_cross_attention:
            self.multihead_attn = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first
            )
        self.linear1, self.dropout = Linear(d_model, dim_feedforward, bias), Dropout(dropout)
        self.linear2, self.norm_first = Linear(dim_feedforward, d_model, bias), norm_first
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self.has_cross_attention:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, bias=bias)
            self.dropout3 = Dropout(dropout)
        self.activation = activation if callable(activation) else getattr(functional, activation)

    def _add_branch(
        self, x: Tensor, branch: Callable[[Tensor], Tensor], norm: Module, dropout: Module
    ) -> Tensor:
        """Return x + dropout(branch(x)), with `norm` before the branch or after the sum."""
        if self.norm_first:
            return x + dropout(branch(norm(x)))
        return norm(x + dropout(branch(x)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        name = _get_activation_name(self.activation)
        hidden = apply_linear(self.linear1, x, name) if name else self.activation(self.linear1(x))
        return self.linear2(self.dropout(hidden))


def _bind_attention(
    attention: MultiheadAttention,
    memory: Tensor | None,
    mask: Tensor | None,
    padding_mask: Tensor | None,
    is_causal: bool,
) -> Callable[[Tensor], Tensor]:
    """Return the function that attends from its input to `memory`, or to itself if that is None."""

    def attend(x: Tensor) -> Tensor:
        source = x if memory is None else memory
        masks = {"attn_mask": mask, "key_padding_mask": padding_mask}
        return attention(x, source, source, need_weights=False, is_causal=is_causal, **masks)[0]

    return attend


@stored_as("TransformerEncoderLayer")
class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention and then an MLP, each with a residual connection and a layer norm.

    Args:
        d_model: The features of a token.
        nhead: The number of attention heads.
        dim_feedforward: The MLP's hidden units.
        dropout: The probability for the attention weights, the hidden units and both branches.
        activation: The MLP's: "relu", "gelu", a module or a function.
        layer_norm_eps: The norms' `eps`.
        batch_first: Whether sequences are [N, L, d_model], and not [L, N, d_model].
        norm_first: Whether each norm precedes its branch, and doesn't follow the sum.
        bias: Whether the linear layers and the norms have biases.
    """

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Transform the sequences `src`. The masks are [L, L] and [N, L]."""
        attend = _bind_attention(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._add_branch(src, attend, self.norm1, self.dropout1)
        return self._add_branch(x, self._feed_forward, self.norm2, self.dropout2)


@stored_as("TransformerDecoderLayer")
class TransformerDecoderLayer(_TransformerLayer):
    """A `TransformerEncoderLayer`, with the same arguments, and cross-attention before the MLP."""

    has_cross_attention = True

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Transform the sequences `tgt`, given the encoder's output `memory`."""
        masks = tgt_mask, tgt_key_padding_mask, tgt_is_causal
        attend = _bind_attention(self.self_attn, None, *masks)
        x = self._add_branch(tgt, attend, self.norm1, self.dropout1)
        masks = memory_mask, memory_key_padding_mask, memory_is_causal
        attend = _bind_attention(self.multihead_attn, memory, *masks)
        x = self._add_branch(x, attend, self.norm2, self.dropout2)
        return self._add_branch(x, self._feed_forward, self.norm3, self.dropout3)


def _clone_layer(layer: Module, count: int) -> ModuleList[Module]:
    """Return `count` copies of `layer`, with equal weights but independent dropout masks."""
    if count < 1:
        raise ValueError(f"expected num_layers >= 1, got {count}")
    clones = ModuleList([init.copy_module(layer) for _ in range(count)])
    for module in clones.modules():
        if isinstance(module, Dropout):
            module.stream.backend.copy_from_host(module.stream.data, init.create_rng_state())
    return clones


@stored_as("TransformerEncoder")
class TransformerEncoder(Module):
    """`num_layers` copies of `encoder_layer`, and then `norm` if given.

    `enable_nested_tensor` and `mask_check` tune PyTorch's nested tensors, and have no effect. So
    the output at a padded position is always computed, where PyTorch's inference may give zeros.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        self.layers = _clone_layer(encoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """Run the layers on `src`, each with the same masks."""
        masks = {"src_mask": mask, "src_key_padding_mask": src_key_padding_mask}
        for layer in self.layers:
            src = layer(src, **masks, is_causal=bool(is_causal))
        return src if self.norm is None else self.norm(src)


@stored_as("TransformerDecoder")
class TransformerDecoder(Module):
    """`num_layers` copies of `decoder_layer`, and then `norm` if given."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self.layers = _clone_layer(decoder_layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Run the layers on `tgt`, each with the same `memory` and masks."""
        for layer in self.layers:
            tgt = layer(
                tgt,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return tgt if self.norm is None else self.norm(tgt)


@stored_as("Transformer")
class Transformer(Module):
    """An encoder and a decoder, each with a final layer norm and Xavier's initialization.

    `custom_encoder` and `custom_decoder` replace them. `TransformerEncoderLayer` describes the
    other arguments.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        _store_activation_by_name(self)
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        sizes = d_model, nhead, dim_feedforward
        arguments = *sizes, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
        norms = [LayerNorm(d_model, layer_norm_eps, bias=bias) for _ in range(2)]
        self.encoder = custom_encoder or TransformerEncoder(
            TransformerEncoderLayer(*arguments), num_encoder_layers, norms[0]
        )
        self.decoder = custom_decoder or TransformerDecoder(
            TransformerDecoderLayer(*arguments), num_decoder_layers, norms[1]
        )
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Encode the sequences `src`, and return the decoder's output for `tgt`."""
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Tensor:
        """Return the causal mask [sz, sz]: −∞ above the diagonal, and 0 elsewhere."""
        return full((sz, sz), -math.inf, dtype=dtype or np.float32, device=device).triu(1)
