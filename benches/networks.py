"""The layers and networks that are timed, mostly at sizes that no app uses."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from benches.detectors import ANCHORS
from benches.modes import Case
from scratchnet import models, nn
from scratchnet.backends import Shape
from scratchnet_apps.detect.config import VARIANTS
from scratchnet_apps.detect.planning import create_network
from scratchnet_apps.signs.config import DEFAULT, PAPER
from scratchnet_apps.signs.genome import build_network, parse_genome

type Builder = Callable[[], nn.Module]

IRREGULAR_GENOME = "24-40-0.9-72-56-56-88-0.1-112-104-0.1"
DEEP_GENOME = "20-28-28-28-28-28-0.9-44-44-44-44-44-44-0.1-60-60-60-60"
# In float32, rounding flips a few ReLU masks and max-pool indices.
NONSMOOTH_TOLERANCE = 2e-2


def _create_layer_cases(name: str, build: Builder, shape: Shape, **options: Any) -> Iterator[Case]:
    title = f"{name}, {'×'.join(map(str, shape))}"
    yield Case(title, build, shape, "pass", **{"tolerance": NONSMOOTH_TOLERANCE} | options)
    if "dropout" not in name:
        yield Case(title, build, shape, "prediction", **options)


def create_layer_cases() -> Iterator[Case]:
    """Yield the single layers. A convolution includes batch norm and ReLU, unless it has a bias."""
    for name, shape, out_channels, *geometry in (
        ("3×3", (24, 27, 27, 40), 56, 3),
        ("3×3", (1, 75, 51, 72), 72, 3),
        ("3×3", (5, 11, 11, 320), 400, 3),
        ("1×1", (16, 19, 19, 96), 200, 1),
        ("1×1", (1, 37, 29, 384), 136, 1),
        ("3×3 at stride 2", (12, 45, 45, 48), 96, 3, 2),
        ("3×3 at stride 2", (1, 93, 61, 88), 176, 3, 2),
        ("7×7 at stride 2", (6, 131, 131, 3), 48, 7, 2),
        ("3×3 dilated by 2", (6, 25, 25, 80), 80, 3, 1, None, 2),
        ("3×3 depthwise", (10, 35, 35, 120), 120, 3, 1, None, 1, 120),
        ("3×3 in 4 groups", (10, 23, 23, 128), 128, 3, 1, None, 1, 4),
    ):
        build = partial(nn.ConvNorm, shape[3], out_channels, *geometry)
        yield from _create_layer_cases(f"{name} to {out_channels}", build, shape)
    input_shape = 14, 43, 43, 72
    yield from _create_layer_cases(
        "5×5 to 40 with a bias", partial(nn.Conv2d, 24, 40, 5), (18, 33, 33, 24)
    )
    yield from _create_layer_cases("linear to 700", partial(nn.Linear, 1500, 700), (90, 1500))
    yield from _create_layer_cases("batch norm", partial(nn.BatchNorm, 72), input_shape)
    yield from _create_layer_cases(
        "3×3 max pool at stride 2", partial(nn.MaxPool2d, 3, 2, 1), input_shape
    )
    yield from _create_layer_cases("2×2 average pool", partial(nn.AvgPool2d, 2), input_shape)
    yield from _create_layer_cases("upsampling", nn.Upsample, input_shape)
    yield from _create_layer_cases("ReLU", nn.ReLU, input_shape)
    yield from _create_layer_cases("SiLU", nn.SiLU, input_shape)
    yield from _create_layer_cases(
        "dropout", nn.Dropout, input_shape, tolerance=1.2
    )  # the masks differ
    yield from _create_layer_cases(
        "squeeze and excite", partial(nn.SqueezeExcite, 72), input_shape, input_count=2
    )
    yield from _create_layer_cases("CBAM", partial(nn.CBAM, 72), input_shape, input_count=2)
    yield from _create_layer_cases(
        "covariance",
        nn.CovariancePool,
        (12, 13, 13, 200),
        tolerance=NONSMOOTH_TOLERANCE,
        exportable=False,
    )


def _get_sign_builder(genome: str) -> Builder:
    return partial(build_network, parse_genome(genome), 43, standardize=False)


def _get_backbone_builder(name: str) -> Builder:
    return partial(models.build, name, 7)


def _get_detector_builder(variant: str) -> Builder:
    return partial(create_network, VARIANTS[variant].design, 5, ANCHORS, None, 0)


def _build_vgg() -> nn.Module:
    """Return a VGG-style network of separate layers, as it is usually written in PyTorch."""
    layers: list[nn.Module] = []
    for in_channels, width in pairwise((3, 40, 80, 144)):
        for channels in in_channels, width:
            layers += nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm(width), nn.ReLU()
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.GlobalAvgPool(), nn.Linear(144, 7))


def _build_mobilenet() -> nn.Module:
    """Return a MobileNetV1-style network of depthwise separable convolutions."""
    layers = [nn.ConvNorm(3, 24, stride=2)]
    for channels, width in pairwise((24, 48, 96, 96, 192, 192, 384, 384, 384)):
        stride = 2 if width > channels > 24 else 1
        layers.append(nn.ConvNorm(channels, channels, stride=stride, groups=channels))
        layers.append(nn.ConvNorm(channels, width, 1))
    return nn.Sequential(*layers, nn.GlobalAvgPool(), nn.Linear(384, 7))


def _create_network_cases(*networks: tuple[str, Builder, Shape]) -> Iterator[Case]:
    """Yield a step and two predictions for each (name, builder, (batch size, height, width))."""
    for name, build, (batch, *size) in networks:
        covariance = (
            {"tolerance": NONSMOOTH_TOLERANCE, "exportable": False} if "cov" in name else {}
        )
        for workload, batch_size in ("step", batch), ("prediction", batch), ("prediction", 1):
            title = f"{name}, {batch_size}×{size[0]}×{size[1]}"
            yield Case(title, build, (batch_size, *size, 3), workload, **covariance)


def create_network_cases() -> Iterator[Case]:
    """Yield the networks of the apps, which the CPU back end was profiled and tuned on."""
    return _create_network_cases(
        ("signs, the default", _get_sign_builder(DEFAULT.genome), (128, 32, 32)),
        ("signs, deep and narrow", _get_sign_builder(DEEP_GENOME), (50, 32, 32)),
        ("signs, the paper's", _get_sign_builder(PAPER.genome), (21, 32, 32)),
        ("se-resnet18", _get_backbone_builder("se-resnet18"), (11, 171, 171)),
        ("mpn-cov-resnet50-short", _get_backbone_builder("mpn-cov-resnet50-short"), (5, 200, 200)),
        ("inception-v3", _get_backbone_builder("inception-v3"), (6, 203, 203)),
        ("the default detector", _get_detector_builder("lean"), (4, 224, 352)),
        ("four-scale Darknet-53", _get_detector_builder("four-scales"), (2, 192, 256)),
    )


def create_held_out_cases() -> Iterator[Case]:
    """Yield networks and shapes that show how the tuning generalizes. Don't tune on them."""
    return _create_network_cases(
        ("signs, irregular", _get_sign_builder(IRREGULAR_GENOME), (90, 32, 32)),
        ("resnet34", _get_backbone_builder("resnet34"), (14, 118, 150)),
        ("resnet50", _get_backbone_builder("resnet50"), (7, 144, 112)),
        ("drn-d-22", _get_backbone_builder("drn-d-22"), (3, 104, 136)),
        ("VGG-style", _build_vgg, (26, 56, 48)),
        ("MobileNet-style", _build_mobilenet, (12, 136, 152)),
    )


CASE_GROUPS = {
    "networks": create_network_cases,
    "held-out": create_held_out_cases,
    "layers": create_layer_cases,
}
