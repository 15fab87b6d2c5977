"""Inception-v3 (Szegedy et al., 2016), without its auxiliary head."""

from scratchnet import nn
from scratchnet.models.backbone import Backbone, Normalize
from scratchnet.nn import ConvNorm, Sequential
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, concatenate

ROW, COLUMN = (1, 7), (7, 1)  # the kernel sizes that factorize a 7×7


@stored_as("Branches")
class Branches(nn.Module):
    """Run every branch on the same input, and concatenate their outputs' channels."""

    def __init__(self, *branches: nn.Module) -> None:
        self.branches = branches

    def forward(self, x: Tensor) -> Tensor:
        return concatenate([branch(x) for branch in self.branches], axis=3)


@stored_as("InceptionV3")
class InceptionV3(Backbone):
    """Inception-v3 with `classes` outputs, for images of at least 75 pixels a side.

    At 299 pixels, the feature maps of its stages have sides of 73, 35, 35, 17 and 8.
    """

    side = 299

    def __init__(self, classes: int) -> None:
        normalize = Normalize(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
        stem_convs = _build_strided_conv(3, 32), ConvNorm(32, 32, padding=0), ConvNorm(32, 64)
        self.stages = (
            Sequential(normalize, *stem_convs, nn.MaxPool2d(3, 2)),
            Sequential(ConvNorm(64, 80, 1), ConvNorm(80, 192, padding=0), nn.MaxPool2d(3, 2)),
            Sequential(*map(_build_inception_a, (192, 256, 288), (32, 64, 64))),
            Sequential(_build_reduction_a(), *map(_build_inception_b, (128, 160, 160, 192))),
            Sequential(_build_reduction_b(), _build_inception_c(1280), _build_inception_c(2048)),
        )
        self.pool = nn.GlobalAvgPool()
        self.head = nn.Linear(2048, classes)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm):
                module.eps = 1e-3  # TensorFlow's, with which its weights were trained


def _build_inception_a(in_channels: int, pool_channels: int) -> Branches:
    """Build a 35×35 block, with 5×5 receptive fields from one kernel and from two 3×3."""
    return Branches(
        ConvNorm(in_channels, 64, 1),
        Sequential(ConvNorm(in_channels, 48, 1), ConvNorm(48, 64, 5)),
        Sequential(ConvNorm(in_channels, 64, 1), ConvNorm(64, 96), ConvNorm(96, 96)),
        _build_pool_branch(in_channels, pool_channels),
    )


def _build_reduction_a() -> Branches:
    """Build the block that reduces the 35×35 grid to 17×17."""
    return Branches(
        _build_strided_conv(288, 384),
        Sequential(ConvNorm(288, 64, 1), ConvNorm(64, 96), _build_strided_conv(96, 96)),
        nn.MaxPool2d(3, 2),
    )


def _build_inception_b(width: int) -> Branches:
    """Build a 17×17 block of `width` inner channels, with each 7×7 factorized as 1×7 and 7×1."""
    return Branches(
        ConvNorm(768, 192, 1),
        Sequential(*_build_factorized_convs(width, ROW, COLUMN)),
        Sequential(*_build_factorized_convs(width, COLUMN, ROW, COLUMN, ROW)),
        _build_pool_branch(768, 192),
    )


def _build_reduction_b() -> Branches:
    """Build the block that reduces the 17×17 grid to 8×8."""
    return Branches(
        Sequential(ConvNorm(768, 192, 1), _build_strided_conv(192, 320)),
        Sequential(*_build_factorized_convs(192, ROW, COLUMN), _build_strided_conv(192, 192)),
        nn.MaxPool2d(3, 2),
    )


def _build_inception_c(in_channels: int) -> Branches:
    """Build an 8×8 block, whose parallel 1×3 and 3×1 convolutions are concatenated."""

    def build_split() -> Branches:
        return Branches(ConvNorm(384, 384, (1, 3)), ConvNorm(384, 384, (3, 1)))

    return Branches(
        ConvNorm(in_channels, 320, 1),
        Sequential(ConvNorm(in_channels, 384, 1), build_split()),
        Sequential(ConvNorm(in_channels, 448, 1), ConvNorm(448, 384), build_split()),
        _build_pool_branch(in_channels, 192),
    )


def _build_factorized_convs(width: int, *kernel_sizes: tuple[int, int]) -> list[ConvNorm]:
    """Build a 1×1 convolution from 768 to `width` channels, then one for each of `kernel_sizes`.

    The last one has 192 output channels.
    """
    *inner_sizes, last_size = kernel_sizes
    convs = [ConvNorm(768, width, 1), *(ConvNorm(width, width, size) for size in inner_sizes)]
    return [*convs, ConvNorm(width, 192, last_size)]


def _build_strided_conv(in_channels: int, out_channels: int) -> ConvNorm:
    """Build an unpadded 3×3 convolution at stride 2."""
    return ConvNorm(in_channels, out_channels, stride=2, padding=0)


def _build_pool_branch(in_channels: int, out_channels: int) -> Sequential:
    """Build a 3×3 average pool at stride 1, followed by a 1×1 convolution."""
    return Sequential(nn.AvgPool2d(3, stride=1, padding=1), ConvNorm(in_channels, out_channels, 1))
