"""YOLOv3 (Redmon and Farhadi, 2018) and its variants: Darknet-53 and other backbones, FPN, SPP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scratchnet import nn
from scratchnet.models.backbone import Backbone
from scratchnet.models.detector import Detector, Head
from scratchnet.models.resnet import BLOCK_COUNTS, STAGE_WIDTHS, Block, ResNet
from scratchnet.nn.container import INPUT
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor

LEAKY_RELU_SLOPE = 0.1
ANCHORS_PER_SCALE = 3
MAX_STRIDE = 32


class FeatureMap(NamedTuple):
    """The output of the layer with index `layer` in a `DetectorBuilder`."""

    layer: int
    channels: int
    stride: int  # image pixels per cell


INPUT_IMAGE = FeatureMap(INPUT, 3, 1)


@stored_as("DarknetPool", kernel_size="size")
class DarknetPool(nn.Module):
    """Darknet's max pool: padded by `kernel_size` − 1 in total, with the smaller half first."""

    def __init__(self, kernel_size: int, stride: int) -> None:
        self.kernel_size, self.stride = kernel_size, stride

    def forward(self, x: Tensor) -> Tensor:
        size, stride = self.kernel_size, self.stride
        if size % 2 or size == stride == 2:  # with even H and W, 2×2 never reaches the padding
            return nn.max_pool2d(x, size, stride, (size - 1) // 2)
        return nn.max_pool2d(x, size, 1, size // 2)[:, 1::stride, 1::stride]


@stored_as("ChannelSlice")
class ChannelSlice(nn.Module):
    """Select the channels `start:stop` of a feature map [N, H, W, C]."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.start : self.stop]


class DetectorBuilder:
    """Builds a `Detector` one layer at a time, and infers the channels and strides.

    Each `add_` method appends a layer that reads the given feature maps, and returns its output.
    `negative_slope` is that of the leaky ReLU in `add_conv`.
    """

    def __init__(self, negative_slope: float = LEAKY_RELU_SLOPE) -> None:
        self.negative_slope = negative_slope
        self.layers: list[nn.Module] = []
        self.sources: list[list[int]] = []

    def add_layer(
        self, layer: nn.Module, inputs: Sequence[FeatureMap], channels: int, stride: int = 1
    ) -> FeatureMap:
        """Append `layer`, which outputs `channels` and downsamples `inputs` by `stride`."""
        if len({x.stride for x in inputs}) > 1:
            raise ValueError("its inputs are maps of different sizes")
        self.layers.append(layer)
        self.sources.append([x.layer for x in inputs])
        return FeatureMap(len(self.layers) - 1, channels, inputs[0].stride * stride)

    def add_conv(
        self, x: FeatureMap, channels: int, kernel_size: int, stride: int = 1
    ) -> FeatureMap:
        """Append a `ConvNorm` with `channels` output channels."""
        slope = self.negative_slope
        layer = nn.ConvNorm(x.channels, channels, kernel_size, stride, negative_slope=slope)
        return self.add_layer(layer, [x], channels, stride)

    def add_max_pool(self, x: FeatureMap, kernel_size: int, stride: int) -> FeatureMap:
        """Append a `DarknetPool`."""
        return self.add_layer(DarknetPool(kernel_size, stride), [x], x.channels, stride)

    def add_upsample(self, x: FeatureMap, scale_factor: int = 2) -> FeatureMap:
        """Append a nearest-neighbor upsampling."""
        if x.stride % scale_factor:
            raise ValueError(f"a map at stride {x.stride} can't be upsampled {scale_factor} times")
        y = self.add_layer(nn.Upsample(scale_factor=scale_factor), [x], x.channels)
        return y._replace(stride=x.stride // scale_factor)

    def add_sum(self, *inputs: FeatureMap) -> FeatureMap:
        """Append an elementwise sum: Darknet's `shortcut`."""
        if len({x.channels for x in inputs}) > 1:
            raise ValueError("its inputs have different numbers of channels")
        return self.add_layer(nn.Sum(), inputs, inputs[0].channels)

    def add_concat(self, *inputs: FeatureMap) -> FeatureMap:
        """Append a concatenation of channels: Darknet's `route`."""
        return self.add_layer(nn.Join(), inputs, sum(x.channels for x in inputs))

    def add_channel_group(self, x: FeatureMap, group_count: int, group_index: int) -> FeatureMap:
        """Take one of `group_count` equal, consecutive groups of the channels of `x`."""
        group_size, remainder = divmod(x.channels, group_count)
        if remainder:
            raise ValueError(f"{x.channels} channels don't split into {group_count} groups")
        start = group_index * group_size
        return self.add_layer(ChannelSlice(start, start + group_size), [x], group_size)

    def add_head(
        self,
        x: FeatureMap,
        classes: int,
        anchors: Sequence[Sequence[float]],
        spread: float = 1,
        head_type: type[Head] = Head,
    ) -> Head:
        """Append and return a head that reads `x`. `Head` has the arguments."""
        self.add_layer(head := head_type(x.channels, classes, x.stride, anchors, spread), [x], 0)
        return head

    def build(self, detector_type: type[Detector] = Detector) -> Detector:
        """Return a detector with the layers that have been added."""
        return detector_type(self.layers, self.sources)


@stored_as("Design", negative_slope="slope")
@dataclass(frozen=True)
class Design:
    """The architecture of a YOLO detector. The default is YOLOv3."""

    backbone: str = "darknet53"  # or any of `BACKBONES`
    width: float = 1  # multiplies the channel counts, except in a ResNet
    scales: int = 3  # from stride 32 down, halving
    spp: bool = False  # spatial pyramid pooling at the coarsest scale
    neck: tuple[int, ...] = (512, 256, 128, 64, 32)  # each scale's 1×1 channels, half of its 3×3's
    depths: tuple[int, ...] = (6, 6, 6, 6, 6)  # each scale's convolutions: 1×1 and 3×3 alternately
    negative_slope: float = LEAKY_RELU_SLOPE  # of the leaky ReLUs
    spread: float = 1  # see `Head`

    def scale_channels(self, count: int) -> int:
        """Return `count` · `width`, rounded to a multiple of 8 for tensor cores and SIMD units."""
        return max(round(count * self.width / 8), 1) * 8


def build_yolo(
    design: Design, classes: int, anchors: Sequence[Sequence[float]], resnet: Backbone | None = None
) -> Detector:
    """Build a YOLO detector, with random weights except in `resnet`.

    Args:
        design: The architecture.
        classes: The number of classes.
        anchors: Three (width, height) pairs in pixels for each scale, smallest first.
        resnet: The backbone, if `design.backbone` names a ResNet. The detector shares its layers.
    """
    if len(anchors) != ANCHORS_PER_SCALE * design.scales:
        raise ValueError(f"{design.scales} scales need three anchors each, got {len(anchors)}")
    builder = DetectorBuilder(design.negative_slope)
    if isinstance(resnet, ResNet):
        backbone_maps = _add_resnet(builder, resnet)
    else:
        backbone_maps = _BACKBONE_BUILDERS[design.backbone](builder, design)
    maps = {x.stride: x for x in backbone_maps}  # the last at each stride
    if (min_stride := MAX_STRIDE >> design.scales - 1) not in maps:
        raise ValueError(f"backbone {design.backbone} has no feature map at stride {min_stride}")
    x, add_conv = maps[MAX_STRIDE], builder.add_conv
    for scale in range(design.scales):
        channels = design.scale_channels(design.neck[scale])
        if scale:
            x = add_conv(x, design.scale_channels(max(design.neck[scale], design.neck[2])), 1)
            x = builder.add_concat(builder.add_upsample(x), maps[MAX_STRIDE >> scale])
        for remaining in range(design.depths[scale], 1, -1):
            if design.spp and not scale and remaining == 3:
                pooled = [builder.add_max_pool(x, size, 1) for size in (5, 9, 13)]
                x = add_conv(builder.add_concat(*reversed(pooled), x), channels, 1)
            x = add_conv(x, 2 * channels, 3) if remaining % 2 else add_conv(x, channels, 1)
        start = ANCHORS_PER_SCALE * (design.scales - 1 - scale)
        head_anchors = anchors[start : start + ANCHORS_PER_SCALE]
        features = add_conv(x, 2 * channels, 3)
        builder.add_head(features, classes, head_anchors, design.spread).init_weights()
    return builder.build()


def _add_darknet53(builder: DetectorBuilder, design: Design) -> list[FeatureMap]:
    """Append Darknet-53 to `builder`, and return the output of each stage."""
    x, maps = builder.add_conv(INPUT_IMAGE, design.scale_channels(32), 3), []
    for stage, block_count in enumerate((1, 2, 8, 8, 4)):
        mid_channels, out_channels = map(design.scale_channels, (32 << stage, 64 << stage))
        x = builder.add_conv(x, out_channels, 3, stride=2)
        for _ in range(block_count):
            branch = builder.add_conv(builder.add_conv(x, mid_channels, 1), out_channels, 3)
            x = builder.add_sum(branch, x)
        maps.append(x)
    return maps


def _add_tiny_darknet(builder: DetectorBuilder, design: Design) -> list[FeatureMap]:
    """Append YOLOv3-tiny's backbone to `builder`, and return each convolution's output."""
    x, maps = INPUT_IMAGE, []
    for stage in range(6):
        maps.append(builder.add_conv(x, design.scale_channels(16 << stage), 3))
        x = builder.add_max_pool(maps[-1], 2, stride=2 if stage < 5 else 1)
    return [*maps, builder.add_conv(x, design.scale_channels(1024), 3)]


def _add_patch_backbone(builder: DetectorBuilder, design: Design) -> list[FeatureMap]:
    """Append a backbone for CPUs to `builder`, and return the output of each stage.

    Narrow layers on large feature maps cost a CPU far more than their FLOPs, so it has none. It
    embeds 4×4 patches and downsamples by 2×2 ones, with a residual block at each size.
    """
    x, maps = INPUT_IMAGE, []
    for base_channels, patch_size in (32, 4), (64, 2), (128, 2), (192, 2):
        channels = design.scale_channels(base_channels)
        embedding = nn.ConvNorm(x.channels, channels, patch_size, patch_size, 0)
        x = builder.add_layer(embedding, [x], channels, patch_size)
        x = builder.add_layer(Block(channels, channels, channels, 1, 1, None), [x], channels)
        maps.append(x)
    return maps


def _add_resnet(builder: DetectorBuilder, resnet: ResNet) -> list[FeatureMap]:
    """Append the stem and stages of `resnet` to `builder`, and return the output of each.

    A short ResNet gets a new strided convolution in place of its last stage.
    """
    stem, *stages = resnet.stages
    assert isinstance(stem, nn.Sequential)
    *first, pool = stem.layers
    maps = [builder.add_layer(nn.Sequential(*first), [INPUT_IMAGE], STAGE_WIDTHS[0], stride=2)]
    x = builder.add_layer(pool, maps, STAGE_WIDTHS[0], stride=2)
    for index, (stage, width) in enumerate(zip(stages, STAGE_WIDTHS, strict=False)):
        channels = width * (4 if resnet.depth >= 50 else 1)
        maps.append(x := builder.add_layer(stage, [x], channels, stride=2 if index else 1))
    return [*maps, builder.add_conv(x, STAGE_WIDTHS[2], 3, stride=2)] if resnet.short else maps


_BACKBONE_BUILDERS = {
    "darknet53": _add_darknet53,
    "tiny": _add_tiny_darknet,
    "patches": _add_patch_backbone,
}
_RESNET_NAMES = [f"resnet{depth}{suffix}" for depth in BLOCK_COUNTS for suffix in ("", "-short")]
BACKBONES = *_BACKBONE_BUILDERS, *_RESNET_NAMES
