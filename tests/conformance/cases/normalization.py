"""Cases for the norms."""

from tests.conformance.case import Case, floats, images

IMAGES, SIGNALS, TOKENS = images(2, 3, 2, 4), images(2, 3, 4), floats(2, 3, 4)
AFFINE = {"w": floats(4), "b": floats(4)}
RUNNING = "layer.running_mean + 0.3, layer.running_var * 2"

CASES = [
    Case("F.layer_norm(x, (4,), w, b, 0.1)", x=TOKENS, **AFFINE),
    Case("F.layer_norm(x, [4])", x=floats(4)),
    Case("layer(x)", layer="nn.LayerNorm(4)", x=TOKENS),
    Case("layer(x)", layer="nn.LayerNorm((3, 4), 0.01)", x=TOKENS),
    Case("layer(x)", layer="nn.LayerNorm(4, bias=False)", x=TOKENS),
    Case("layer(x)", layer="nn.LayerNorm(4, elementwise_affine=False)", x=TOKENS),
    Case("F.rms_norm(x, (3, 4), w, 0.1)", x=TOKENS, w=floats(3, 4)),
    Case("layer(x)", layer="nn.RMSNorm(4)", x=TOKENS),
    Case("layer(x)", layer="nn.RMSNorm(4, 0.1, False)", x=TOKENS),
    Case("F.group_norm(x, 2, w, b, 0.1)", x=SIGNALS, **AFFINE),
    Case("layer(x)", layer="nn.GroupNorm(2, 4)", x=IMAGES),
    Case("layer(x)", layer="nn.GroupNorm(1, 4, 0.1, affine=False)", x=floats(3, 4)),
    Case("F.instance_norm(x, weight=w, bias=b, eps=0.1)", x=IMAGES, **AFFINE),
    Case("layer(x)", layer="nn.InstanceNorm1d(4, affine=True)", x=SIGNALS),
    Case("layer(x)", layer="nn.InstanceNorm2d(4, 0.1)", x=IMAGES),
    Case("layer(x)", layer="nn.BatchNorm1d(4)", x=floats(5, 4)),
    Case("layer(x)", layer="nn.BatchNorm1d(4, affine=False)", x=SIGNALS),
    Case("layer(x)", layer="nn.BatchNorm2d(4, 0.1)", x=IMAGES),
    Case("layer.eval()(x)", layer="nn.BatchNorm2d(4, track_running_stats=False)", x=IMAGES),
    Case(
        f"F.batch_norm(x, {RUNNING}, layer.weight, layer.bias, eps=0.1)",
        layer="nn.BatchNorm2d(4)",
        x=IMAGES,
    ),
    Case("F.batch_norm(x, None, None, w, b, True)", x=IMAGES, **AFFINE),
]
