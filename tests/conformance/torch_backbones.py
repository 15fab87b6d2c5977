"""The backbones that timm lacks, in PyTorch, from their papers. They take normalized [N, 3, H, W].

Layers are declared in the order that ours are, so that weights can be paired by their position.
"""

from collections import OrderedDict

import torch
from torch import nn

BLOCK_COUNTS = {18: (2, 2, 2, 2), 101: (3, 4, 23, 3)}


def build_alexnet(classes):
    """With torchvision's keys."""
    features = nn.Sequential(
        nn.Conv2d(3, 64, 11, 4, 2), nn.ReLU(), nn.MaxPool2d(3, 2),
        nn.Conv2d(64, 192, 5, 1, 2), nn.ReLU(), nn.MaxPool2d(3, 2),
        nn.Conv2d(192, 384, 3, 1, 1), nn.ReLU(),
        nn.Conv2d(384, 256, 3, 1, 1), nn.ReLU(),
        nn.Conv2d(256, 256, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(3, 2),
    )  # fmt: skip
    classifier = nn.Sequential(
        nn.Dropout(), nn.Linear(9216, 4096), nn.ReLU(),
        nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(),
        nn.Linear(4096, classes),
    )  # fmt: skip
    return nn.Sequential(OrderedDict(features=features, flat=nn.Flatten(), classifier=classifier))


def build_conv_norm(in_channels, out_channels, size, stride=1, dilation=1, relu=True):
    convolution = nn.Conv2d(
        in_channels, out_channels, size, stride, size // 2 * dilation, dilation, 1, False
    )
    return nn.Sequential(
        convolution, nn.BatchNorm2d(out_channels), nn.ReLU() if relu else nn.Identity()
    )


class SE(nn.Module):
    def __init__(self, channels):
        super().__init__()
        hidden = max(channels // 16, 8)
        self.mlp = nn.Sequential(
            nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels)
        )

    def forward(self, x):
        return x * self.mlp(x.mean((2, 3))).sigmoid()[..., None, None]


class CBAM(SE):
    def __init__(self, channels):
        super().__init__(channels)
        self.spatial = build_conv_norm(2, 1, 7, relu=False)

    def forward(self, x):
        x = x * (self.mlp(x.mean((2, 3))) + self.mlp(x.amax((2, 3)))).sigmoid()[..., None, None]
        return x * self.spatial(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, width, out_channels, stride, dilation, gate):
        super().__init__()
        if out_channels == width:
            first = [build_conv_norm(in_channels, width, 3, stride, dilation)]
            last = build_conv_norm(width, width, 3, 1, dilation, relu=False)
        else:
            first = [
                build_conv_norm(in_channels, width, 1),
                build_conv_norm(width, width, 3, stride, dilation),
            ]
            last = build_conv_norm(width, out_channels, 1, relu=False)
        self.branch = nn.Sequential(*first, last, gate(out_channels))
        is_identity = (in_channels, stride) == (out_channels, 1)
        self.shortcut = (
            nn.Identity()
            if is_identity
            else build_conv_norm(in_channels, out_channels, 1, stride, relu=False)
        )

    def forward(self, x):
        return (self.branch(x) + self.shortcut(x)).relu()


def generate_blocks(depth, in_channels, strides, dilations=(1, 1, 1, 1), gate=nn.Identity):
    for level, count in enumerate(BLOCK_COUNTS[depth]):
        width = 64 << level
        out_channels = width * get_expansion(depth)
        for stride in [strides[level]] + [1] * (count - 1):
            yield ResidualBlock(in_channels, width, out_channels, stride, dilations[level], gate)
            in_channels = out_channels


def get_expansion(depth):
    return 1 if depth == 18 else 4


def build_stem():
    return build_conv_norm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)


def build_average_head(channels, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


def build_gated_resnet(classes, depth, gate):
    body = generate_blocks(depth, 64, (1, 2, 2, 2), gate=gate)
    return nn.Sequential(
        *build_stem(), *body, *build_average_head(512 * get_expansion(depth), classes)
    )


def build_drn(classes, depth):
    return nn.Sequential(
        build_conv_norm(3, 16, 7),
        build_conv_norm(16, 16, 3),
        build_conv_norm(16, 32, 3, 2),
        *generate_blocks(depth, 32, (2, 2, 1, 1), (1, 1, 2, 4)),
        build_conv_norm(512 * get_expansion(depth), 512, 3, dilation=2),
        build_conv_norm(512, 512, 3),
        *build_average_head(512, classes),
    )


class CovarianceSqrt(nn.Module):
    """In float64: in float32, the root of an eigenvalue that should be zero is about 3e-4."""

    def __init__(self, fast):
        super().__init__()
        self.fast = fast

    def forward(self, x):
        covariance = torch.stack([image.flatten(1).cov(correction=0) for image in x.double()])
        if self.fast:
            trace = covariance.diagonal(0, 1, 2).sum(1)[:, None, None]
            identity = torch.eye(x.shape[1], dtype=torch.float64)
            y, z = covariance / trace, identity
            for _ in range(5):
                step = (3 * identity - z @ y) / 2
                y, z = y @ step, step @ z
            root = y * trace.sqrt()
        else:
            values, vectors = torch.linalg.eigh(covariance)
            root = vectors * values.clamp(min=0).sqrt()[:, None] @ vectors.mT
        return root[:, *torch.triu_indices(*root.shape[1:])].to(x.dtype)


def build_mpn_cov(classes, depth, channels, fast=False):
    return nn.Sequential(
        *build_stem(),
        *generate_blocks(depth, 64, (1, 2, 2, 1)),
        build_conv_norm(512 * get_expansion(depth), channels, 1),
        CovarianceSqrt(fast),
        nn.Linear(channels * (channels + 1) // 2, classes),
    )
