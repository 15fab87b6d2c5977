from tests.conformance.case import Case, floats, images

IMAGES, SIGNALS = images(2, 6, 7, 4), images(2, 9, 4)
WEIGHT_2D = floats(3, 2, 2, 4, torch_axes=(3, 2, 0, 1))
WEIGHT_1D = floats(3, 2, 4, torch_axes=(2, 1, 0))

IMAGE_LAYERS = [
    "nn.Conv2d(4, 6, (3, 2), (2, 1), (0, 1), (1, 2), 2, False)",
    "nn.Conv2d(4, 3, (2, 3), padding='same', dilation=(3, 2))",
    "nn.Conv2d(4, 3, 3, 2, 'valid')",
    "nn.Conv2d(4, 3, 3, padding=(2, 1), padding_mode='reflect')",
    "nn.Conv2d(4, 3, (4, 3), padding='same', padding_mode='circular')",
    "nn.ConvTranspose2d(4, 3, 2, stride=2)",
    "nn.ConvTranspose2d(4, 3, 4, 2, 1, bias=False)",
    "nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1, output_padding=1)",
    "nn.ConvTranspose2d(4, 6, (1, 5), (3, 2), (0, 5), (2, 0), groups=2)",
    "nn.ConvTranspose2d(4, 4, 3, (1, 2), 1, groups=4, dilation=(2, 3))",
    "nn.Unfold((2, 3), (2, 1), (0, 1), 2)",
    "nn.MaxPool2d(2)",
    "nn.MaxPool2d(3, 2, ceil_mode=True)",
    "nn.MaxPool2d(2, 3, 1, 1, False, True)",
    "nn.MaxPool2d((2, 3), (4, 1), 1, (3, 2), ceil_mode=True)",
    "nn.AvgPool2d(3, 2, 1)",
    "nn.AvgPool2d(3, 2, 1, ceil_mode=True)",
    "nn.AvgPool2d(3, 1, 1, count_include_pad=False)",
    "nn.AvgPool2d((7, 4), 3, (0, 2), True, False)",
    "nn.AvgPool2d(2, ceil_mode=True, divisor_override=3)",
    "nn.AdaptiveAvgPool2d(1)",
    "nn.AdaptiveAvgPool2d((4, 9))",
    "nn.AdaptiveMaxPool2d(1)",
    "nn.AdaptiveMaxPool2d((4, 3))",
]
SIGNAL_LAYERS = [
    "nn.Conv1d(4, 6, 3, 2, 1, 2, 2)",
    "nn.Conv1d(4, 3, 4, padding='same', padding_mode='replicate')",
    "nn.ConvTranspose1d(4, 3, 5, 3, 1, 2)",
    "nn.MaxPool1d(3, 2, 1, 2, ceil_mode=True)",
    "nn.AvgPool1d(4, 3, 1, True, False)",
    "nn.AdaptiveAvgPool1d(4)",
    "nn.AdaptiveMaxPool1d(4)",
]

CASES = [
    *(Case("layer(x)", layer=layer, x=IMAGES) for layer in IMAGE_LAYERS),
    *(Case("layer(x)", layer=layer, x=SIGNALS) for layer in SIGNAL_LAYERS),
    Case("layer(x, output_size=(12, 13))", layer="nn.ConvTranspose2d(4, 2, 3, 2, 1)", x=IMAGES),
    Case("F.conv2d(x, w, b, 2, 1, groups=2)", x=IMAGES, w=WEIGHT_2D, b=floats(4)),
    Case("F.conv1d(x, w, padding='same', groups=2)", x=SIGNALS, w=WEIGHT_1D),
    Case("F.conv_transpose2d(x, w, b, 2, 1, 1)", x=IMAGES, w=WEIGHT_2D, b=floats(2)),
    Case("F.conv_transpose1d(x, w, groups=2, dilation=2)", x=SIGNALS, w=WEIGHT_1D),
    Case("F.fold(F.unfold(x, 3, 2, 1, 2), (6, 7), 3, 2, 1, 2)", x=IMAGES),
    Case("layer(x)", layer="nn.Fold((4, 7), 2, stride=(1, 2))", x=SIGNALS),
    Case("F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, (2, 3))", x=IMAGES),
    Case("F.max_pool1d(x, 2), F.avg_pool1d(x, 2, ceil_mode=True)", x=SIGNALS),
    Case("F.adaptive_avg_pool2d(x, (3, None)), F.adaptive_max_pool2d(x, (2, 7))", x=IMAGES),
    Case("F.adaptive_avg_pool1d(x, 1), F.adaptive_max_pool1d(x, 3)", x=SIGNALS),
]
