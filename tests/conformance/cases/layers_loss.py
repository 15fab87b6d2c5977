from tests.conformance.case import Case, constant, floats, images, integers

FUSED = {"not_exportable": "a loss is only for training"}
LOGITS, PROBABILITIES = floats(6, 4), floats(6, 4, low=0.05, high=0.95)
WEIGHTS = floats(4, low=0.5, requires_grad=False)
LABELS = {"x": LOGITS, "t": integers(6, high=4)}
PIXELS = {"x": images(2, 3, 5, 4), "t": integers(2, 3, 5, high=4), "returns_images": False}
SOFT = {"x": LOGITS, "t": PROBABILITIES}
PAIRS = {"x": LOGITS, "y": LOGITS, "t": constant([1, -1, -1, 1, -1, -1])}
CLASS_WEIGHTS = "torch.tensor([1.0, 2.0, 0.5, 3.0])"

CASES = [
    Case("layer(x, t)", layer="nn.CrossEntropyLoss()", **PIXELS, **FUSED),
    Case("F.cross_entropy(x, t, ignore_index=1, label_smoothing=0.2)", **PIXELS, **FUSED),
    Case("F.cross_entropy(x, t)", x=floats(3, 4), t=constant([2, -100, 0]), **FUSED),
    Case("F.cross_entropy(x, t)", x=floats(4), t=integers(high=4), **FUSED),
    Case("F.cross_entropy(x, t)", x=images(2, 3, 4), t=images(2, 3, 4, low=0), **FUSED),
    Case("F.cross_entropy(x, t, w, label_smoothing=0.1)", **PIXELS, w=WEIGHTS, **FUSED),
    Case("F.cross_entropy(x, t, w, ignore_index=2)", **PIXELS, w=WEIGHTS, **FUSED),
    Case("F.cross_entropy(x, t, w, reduction='sum', label_smoothing=0.1)", **PIXELS, w=WEIGHTS),
    Case("F.cross_entropy(x, t, reduction='none', ignore_index=0)", **PIXELS),
    Case("F.cross_entropy(x, t, w, label_smoothing=0.3)", **SOFT, w=WEIGHTS, **FUSED),
    Case("F.cross_entropy(x, t, w, reduction='none', label_smoothing=0.3)", **SOFT, w=WEIGHTS),
    Case("layer(x, t)", layer=f"nn.CrossEntropyLoss({CLASS_WEIGHTS}, reduction='sum')", **LABELS),
    Case("layer(x, t)", layer="nn.NLLLoss(ignore_index=3)", **PIXELS),
    Case("F.nll_loss(x, t, w), F.nll_loss(x, t, w, reduction='none')", **LABELS, w=WEIGHTS),
    Case("layer(x, t)", layer="nn.BCELoss()", x=PROBABILITIES, t=PROBABILITIES, **FUSED),
    Case(
        "F.binary_cross_entropy(x, t, w, reduction='none')",
        x=PROBABILITIES, t=PROBABILITIES, w=WEIGHTS, **FUSED,
    ),
    Case("layer(x, t)", layer=f"nn.BCEWithLogitsLoss(pos_weight={CLASS_WEIGHTS})", **SOFT),
    Case("F.binary_cross_entropy_with_logits(x * 50, t, w, reduction='sum')", **SOFT, w=WEIGHTS),
    Case("layer(x, t)", layer="nn.KLDivLoss(reduction='batchmean')", **SOFT),
    Case("F.kl_div(x, t, reduction='none', log_target=True)", **SOFT),
    Case("F.kl_div(x, t, reduction='sum')", x=floats(3), t=constant([0.0, 0.4, 0.6])),
    Case("nn.MSELoss()(x, t), nn.L1Loss(reduction='none')(x, t)", **SOFT),
    Case("F.mse_loss(x, t, weight=w), F.l1_loss(x, t, weight=w)", **SOFT, w=PROBABILITIES),
    Case("nn.SmoothL1Loss(beta=0.5)(x, t), nn.HuberLoss('sum', 0.7)(x, t)", **SOFT),
    Case("F.smooth_l1_loss(x, t, beta=0.0), F.huber_loss(x, t, reduction='none')", **SOFT),
    Case("layer(x, y, t)", layer="nn.CosineEmbeddingLoss(-0.2)", **PAIRS),
    Case("F.cosine_embedding_loss(x, y, t, reduction='none')", **PAIRS),
    Case("layer(x[:, 0], y[:, 0], t)", layer="nn.MarginRankingLoss(0.5)", **PAIRS),
    Case("F.margin_ranking_loss(x[:, 0], y[:, 0], t, reduction='sum')", **PAIRS),
    Case("layer(x, y, z)", layer="nn.TripletMarginLoss()", x=LOGITS, y=LOGITS, z=LOGITS),
    Case("F.triplet_margin_loss(x, y, z, 0.5, 1, swap=True)", x=LOGITS, y=LOGITS, z=LOGITS),
]  # fmt: skip
