"""Cases for attention and the transformer layers."""

from tests.conformance.case import Case, booleans, constant, floats

SDPA = "F.scaled_dot_product_attention"
HEADS = {"q": floats(2, 2, 3, 4), "k": floats(2, 2, 5, 4), "v": floats(2, 2, 5, 3)}
EMPTY_ROW_MASK = constant([[True, False, True, True, False], [False] * 5, [True] * 5])
SEQUENCES = {"x": floats(3, 2, 4), "y": floats(5, 2, 4)}  # [length, batch, features]
PADDING = constant([[False] * 5, [False, False, False, True, True]])
IGNORED = constant(
    [[False, True, False, False, True], [False] * 5, [True, True, False, True, False]]
)
ATTENTION = "nn.MultiheadAttention(4, 2)"
CAUSAL = "nn.Transformer.generate_square_subsequent_mask(3, x.device, x.dtype)"
ENCODER_LAYER = "nn.TransformerEncoderLayer(4, 2, 3, 0.0, F.gelu, batch_first=True)"
DECODER_LAYER = "nn.TransformerDecoderLayer(4, 1, 3, 0.0, F.silu, 0.1, False, True, False)"

CASES = [
    Case(f"{SDPA}(q, k, v)", **HEADS),
    Case(f"{SDPA}(q, k, v, is_causal=True, scale=0.3)", **HEADS),
    Case(f"{SDPA}(q, k, v, m)", m=booleans(2, 1, 1, 5), **HEADS),
    Case(f"{SDPA}(q, k, v, attn_mask=m)", m=EMPTY_ROW_MASK, **HEADS),
    Case(f"{SDPA}(q, k, v, m)", m=floats(2, 3, 5, requires_grad=False), **HEADS),
    Case(f"{SDPA}(q, k, v, bias)", bias=floats(3, 5), **HEADS),
    Case(f"{SDPA}(q, k, v)", q=floats(3, 4), k=floats(5, 4), v=floats(5, 2)),
    Case(f"{SDPA}(q, k, v, m)", m=booleans(2, 1, 3, 5), **HEADS | {"q": floats(2, 1, 2, 3, 4)}),
    Case(f"{SDPA}(q, k, v, enable_gqa=True)", **HEADS | {"q": floats(2, 4, 3, 4)}),
    Case("layer(x, x, x)", layer=ATTENTION, x=floats(3, 2, 4)),
    Case("layer(x, x, x, average_attn_weights=False)", layer=ATTENTION, x=floats(3, 4)),
    Case("layer(x, y, y, p, False, m)", layer=ATTENTION, p=PADDING, m=IGNORED, **SEQUENCES),
    Case("layer(x, y, y, key_padding_mask=p)", layer=ATTENTION, p=PADDING, **SEQUENCES),
    Case(
        "layer(x, y, y, p, attn_mask=m)",
        layer=ATTENTION,
        p=floats(2, 5),
        m=floats(4, 3, 5),
        **SEQUENCES,
    ),
    Case(
        f"layer(x, x, x, None, False, {CAUSAL}, is_causal=True)", layer=ATTENTION, x=floats(3, 2, 4)
    ),
    Case(
        "layer.eval()(x, y, y, need_weights=False)",
        layer="nn.MultiheadAttention(4, 2, 0.5, batch_first=True)",
        x=floats(2, 3, 4),
        y=floats(2, 5, 4),
    ),
    Case(
        "layer(x, k, v)",
        layer="nn.MultiheadAttention(4, 2, bias=False, kdim=3, vdim=2)",
        x=floats(3, 2, 4),
        k=floats(5, 2, 3),
        v=floats(5, 2, 2),
    ),
    Case(
        "layer(y, None, p)",
        layer="nn.TransformerEncoderLayer(4, 2, 3, 0.0)",
        y=floats(5, 2, 4),
        p=PADDING,
    ),
    Case(
        f"layer(x, {CAUSAL})",
        layer=f"nn.TransformerEncoder({ENCODER_LAYER}, 2, nn.LayerNorm(4))",
        x=floats(2, 3, 4),
    ),
    Case(
        "torch.no_grad()(layer.forward)(x)",
        layer=ENCODER_LAYER,
        x=floats(2, 3, 4, requires_grad=False),
    ),
    Case(
        "layer(x, y, memory_mask=m, memory_key_padding_mask=p)",
        layer=f"nn.TransformerDecoder({DECODER_LAYER}, 1)",
        m=IGNORED,
        p=PADDING,
        **SEQUENCES,
    ),
    Case(
        f"layer(y, x, tgt_mask={CAUSAL})",
        layer="nn.Transformer(3, 1, 1, 1, 1, 0.0, 'gelu', None, None, 0.1, True, bias=False)",
        x=floats(1, 3, 3),
        y=floats(1, 2, 3),
    ),
]
