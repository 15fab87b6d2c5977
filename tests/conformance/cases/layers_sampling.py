from tests.conformance.case import Case, floats, images, integers

IMAGES, SIGNALS = images(2, 6, 7, 4), images(2, 9, 3)

IMAGE_EXPRESSIONS = [
    "F.pad(x, (1, 2, 0, 3))",
    "F.pad(x, (-1, 2, 1, -2), value=1.5)",
    "F.pad(x, (0, 6, 5, 2), 'reflect')",
    "F.pad(x, (-3, 5, 1, 0), 'reflect')",
    "F.pad(x, (9, 1, 2, -1), 'replicate')",
    "F.pad(x, (7, 2, -1, 3), 'circular')",
    "F.pad(x > 0, (1, 0, 0, 1), value=True)",
    "F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=(1.7, 0.6))",
    "F.interpolate(x, (4, 11)), F.interpolate(x, 5, mode='nearest-exact')",
    "F.interpolate(x, scale_factor=2, mode='bilinear', align_corners=False)",
    "F.interpolate(x, (1, 10), mode='bilinear'), F.interpolate(x, (6, 3), mode='bicubic')",
    "F.interpolate(x, (13, 4), mode='bilinear', align_corners=True)",
    "F.interpolate(x, scale_factor=1.4, mode='bilinear')",
    "F.interpolate(x, scale_factor=1.4, mode='bilinear', recompute_scale_factor=True)",
    "F.interpolate(x, scale_factor=(2.1, 0.8), mode='bicubic')",
    "F.interpolate(x, (9, 1), mode='bicubic', align_corners=True)",
    "F.interpolate(x, (2, 9), mode='bilinear', antialias=True)",
    "F.interpolate(x, (11, 3), mode='bicubic', antialias=True)",
    "F.interpolate(x, 4, mode='bicubic', align_corners=True, antialias=True)",
    "F.interpolate(x, scale_factor=(1.1, 1.5), mode='bilinear')",
    "F.interpolate(x, (4, 3), mode='area')",
    "F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 1)",
]
IMAGE_LAYERS = [
    "nn.ZeroPad2d(1)",
    "nn.ConstantPad2d((0, 1, 2, 0), -1.0)",
    "nn.ReflectionPad2d((1, 2, 3, 0))",
    "nn.ReplicationPad2d(2)",
    "nn.CircularPad2d((1, 0, 0, 2))",
    "nn.Upsample(scale_factor=3)",
    "nn.Upsample((8, 9), mode='bicubic', align_corners=True)",
    "nn.Upsample(size=5, mode='bilinear')",
]
SIGNAL_LAYERS = [
    "nn.ZeroPad1d((2, 0))",
    "nn.ConstantPad1d(1, 3.0)",
    "nn.ReflectionPad1d(2)",
    "nn.ReplicationPad1d((0, 3))",
    "nn.CircularPad1d(1)",
    "nn.Upsample(scale_factor=2)",
    "nn.Upsample(size=14, mode='linear', align_corners=True)",
]
GRID = floats(2, 5, 3, 2, low=-1.6, high=1.6)
GRID_OPTIONS = [
    "'bilinear', 'border', False",
    "'bilinear', 'reflection', False",
    "'nearest', 'zeros', False",
    "'nearest', 'reflection', True",
    "'bicubic', 'zeros', True",
    "'bicubic', 'border', False",
    "'bicubic', 'reflection', True",
]

CASES = [
    *(Case(code, x=IMAGES) for code in IMAGE_EXPRESSIONS),
    *(Case("layer(x)", layer=layer, x=IMAGES) for layer in IMAGE_LAYERS),
    *(Case("layer(x)", layer=layer, x=SIGNALS) for layer in SIGNAL_LAYERS),
    Case("F.pad(x, (2, 1), 'reflect'), F.interpolate(x, 4, mode='linear')", x=SIGNALS),
    Case(
        "F.pad(x, (1, 0, 2, 1)), F.pad(i, (0, 2), value=7)", x=floats(3, 4), i=integers(3, high=5)
    ),
    *(Case(f"F.grid_sample(x, grid, {options})", x=IMAGES, grid=GRID) for options in GRID_OPTIONS),
    *(
        Case(
            f"F.grid_sample(x, F.affine_grid(t, x.shape, {flag}), align_corners={flag})",
            x=IMAGES,
            t=floats(2, 2, 3, low=-1, high=1),
        )
        for flag in (False, True)
    ),
    Case("layer(x)", layer="nn.PixelShuffle(2)", x=images(2, 3, 2, 12)),
    Case("layer(x)", layer="nn.PixelUnshuffle(2)", x=images(2, 4, 6, 3)),
]
