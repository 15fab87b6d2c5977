"""ResNet (He et al., 2016) and its variants: SE, CBAM, MPN-COV and the dilated DRN-D."""

from collections.abc import Collection
from typing import Literal

from scratchnet import nn
from scratchnet.models.backbone import Backbone, Normalize
from scratchnet.nn.conv import create_shortcut
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor

type Attention = Literal["se", "cbam"] | None
type Pooling = Literal["average", "eigen", "newton-schulz"]

# Of each stage, by depth.
BLOCK_COUNTS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
STAGE_WIDTHS = 64, 128, 256, 512
GATES: dict[str, type[nn.SqueezeExcite | nn.CBAM]] = {"se": nn.SqueezeExcite, "cbam": nn.CBAM}
SQRT_ITERATIONS = {"eigen": None, "newton-schulz": 5}
MAX_COVARIANCE_CHANNELS = 1024  # the pooled features number half its square


@stored_as("Block", in_channels="inputs", out_channels="outputs")
class Block(nn.Module):
    """A basic or bottleneck residual block: relu(gate(branch(x)) + shortcut(x)).

    Args:
        in_channels: The input's channels.
        width: The channels of the 3×3 convolutions.
        out_channels: If it exceeds `width`, the branch is a bottleneck (1×1, 3×3, 1×1), and
            otherwise two 3×3 convolutions.
        stride: That of the first 3×3 convolution, and of the shortcut.
        dilation: That of the 3×3 convolutions.
        gate: The attention on the branch: "se", "cbam" or None.
    """

    def __init__(
        self,
        in_channels: int,
        width: int,
        out_channels: int,
        stride: int,
        dilation: int,
        gate: Attention,
    ) -> None:
        slope = 1 if gate else 0  # a gate adds the shortcut and applies ReLU
        self.branch: tuple[nn.ConvNorm, ...]
        if out_channels > width:
            reduce = nn.ConvNorm(in_channels, width, 1)
            conv = nn.ConvNorm(width, width, 3, stride, dilation=dilation)
            self.branch = reduce, conv, nn.ConvNorm(width, out_channels, 1, negative_slope=slope)
        else:
            conv1 = nn.ConvNorm(in_channels, width, 3, stride, dilation=dilation)
            conv2 = nn.ConvNorm(width, out_channels, 3, dilation=dilation, negative_slope=slope)
            self.branch = conv1, conv2
        reduction = min(16, out_channels // 8)  # which leaves at least 8 hidden units, as timm does
        self.gate = GATES[gate](out_channels, reduction) if gate else None
        self.shortcut = create_shortcut(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.shortcut(x) if self.shortcut else x
        *first, last = self.branch
        for layer in first:
            x = layer(x)
        return self.gate(last(x), residual) if self.gate else last(x, residual)


def build_stages(
    depth: int,
    in_channels: int,
    strides: tuple[int, ...],
    dilations: tuple[int, ...] = (1, 1, 1, 1),
    gate: Attention = None,
) -> tuple[list[nn.Sequential], int]:
    """Build a stage of the ResNet of `depth` for each of three or four `strides`.

    Return the stages and the last one's output channels. `gate` is each block's attention.
    """
    _check_choice("depth", depth, BLOCK_COUNTS)
    stages = []
    settings = zip(BLOCK_COUNTS[depth], STAGE_WIDTHS, strides, dilations, strict=False)
    for count, width, stride, dilation in settings:
        out_channels = 4 * width if depth >= 50 else width
        blocks = []
        for block_stride in stride, *[1] * (count - 1):
            blocks.append(Block(in_channels, width, out_channels, block_stride, dilation, gate))
            in_channels = out_channels
        stages.append(nn.Sequential(*blocks))
    return stages, in_channels


@stored_as("ResNet")
class ResNet(Backbone):
    """A ResNet, with optional attention in its blocks and covariance pooling after them.

    Args:
        classes: The number of outputs.
        depth: 18, 34, 50 or 101.
        attention: "se" for squeeze-and-excitation (Hu et al.), "cbam" (Woo et al.) or None.
        pooling: "average", or for MPN-COV (Li et al.) how the covariance's square root is
            computed: "eigen" or "newton-schulz".
        channels: For MPN-COV, the channels that the last feature map is reduced to.
        short: Omit the last stage. Its pretrained weights are tuned to objects, and the stage
            before it says more about haze, light and texture.
    """

    def __init__(
        self,
        classes: int,
        depth: int,
        attention: Attention = None,
        pooling: Pooling = "average",
        channels: int = 256,
        short: bool = False,
    ) -> None:
        _check_choice("attention", attention, [None, *GATES])
        _check_choice("pooling", pooling, ["average", *SQRT_ITERATIONS])
        if not 1 <= channels <= MAX_COVARIANCE_CHANNELS:
            raise ValueError(f"expected 1 to {MAX_COVARIANCE_CHANNELS} channels, got {channels}")
        self.depth, self.attention, self.pooling, self.short = depth, attention, pooling, short

        stem = nn.Sequential(Normalize(), nn.ConvNorm(3, 64, 7, 2), nn.MaxPool2d(3, 2, padding=1))
        last_stride = 2 if pooling == "average" else 1  # a covariance needs many positions
        strides = (1, 2, 2) if short else (1, 2, 2, last_stride)
        stages, features = build_stages(depth, 64, strides, gate=attention)
        self.stages = stem, *stages
        if pooling == "average":
            self.pool = nn.GlobalAvgPool()
        else:
            reduce = nn.ConvNorm(features, channels, 1)
            self.pool = nn.Sequential(reduce, nn.CovariancePool(SQRT_ITERATIONS[pooling]))
            features = channels * (channels + 1) // 2
        self.head = nn.Linear(features, classes)


@stored_as("DRN")
class DRN(Backbone):
    """The dilated residual network DRN-D-(`depth` + 4) (Yu, Koltun and Funkhouser, 2017).

    It is the ResNet of `depth` with dilation in place of its last two strides, so its output stride
    is 8. Against gridding artifacts, two convolutions replace the stem's max pool, and two more
    follow the blocks.
    """

    def __init__(self, classes: int, depth: int) -> None:
        self.depth = depth
        stem = nn.Sequential(
            Normalize(), nn.ConvNorm(3, 16, 7), nn.ConvNorm(16, 16), nn.ConvNorm(16, 32, stride=2)
        )
        (*stages, last), channels = build_stages(depth, 32, (2, 2, 1, 1), dilations=(1, 1, 2, 4))
        degridding = nn.ConvNorm(channels, 512, dilation=2), nn.ConvNorm(512, 512)
        self.stages = stem, *stages, nn.Sequential(*last.layers, *degridding)
        self.pool = nn.GlobalAvgPool()
        self.head = nn.Linear(512, classes)


def _check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise ValueError unless the argument `name` has a `value` among `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
