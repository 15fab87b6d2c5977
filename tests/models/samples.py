"""Images, and weights files whose keys are written out here as timm and torchvision have them."""

import math

import numpy as np

from scratchnet import Tensor, no_grad

TOLERANCE = 1e-4  # on logits, and absolute


def make_images(side, count=2):
    """Return `count` images of color patches under noise, in 0..1."""
    rng = np.random.default_rng(side)
    patch = np.arange(side) * 6 // side
    patches = rng.random((count, 6, 6, 3), np.float32)[:, patch][:, :, patch]
    return 0.7 * patches + 0.3 * rng.random((count, side, side, 3), np.float32)


@no_grad()
def compute_logits(network, pixels):
    return network.eval()(Tensor(pixels, backend=network.backend)).numpy()


def assert_same_logits(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(expected[0] - expected[1]).max() > 100 * TOLERANCE, "the images don't matter"
    print(f"largest error {np.abs(actual - expected).max():.1e} in {np.abs(expected).max():.1f}")
    assert np.abs(actual - expected).max() <= TOLERANCE


def make_resnet_arrays(blocks=(2, 2, 2, 2), classes=5, base_width=64):
    """Random weights, none left at 0 or 1, of a ResNet-18 or, with other `blocks`, a deeper one."""
    rng, arrays = np.random.default_rng(0), {}

    def add(name, shape, low, high):
        arrays[name] = low + (high - low) * rng.random(shape, np.float32)

    def convolution(name, norm, *shape):
        bound = math.sqrt(3 / math.prod(shape[1:]))
        add(f"{name}.weight", shape, -bound, bound)
        for key, mean in ("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1):
            add(f"{norm}.{key}", shape[0], mean - 0.2, mean + 0.2)
        arrays[f"{norm}.num_batches_tracked"] = np.array(7)

    convolution("conv1", "bn1", in_channels := base_width, 3, 7, 7)
    for stage, count in enumerate(blocks):
        width = base_width << stage
        for name in (f"layer{stage + 1}.{index}" for index in range(count)):
            convolution(f"{name}.conv1", f"{name}.bn1", width, in_channels, 3, 3)
            convolution(f"{name}.conv2", f"{name}.bn2", width, width, 3, 3)
            if in_channels != width:
                convolution(
                    f"{name}.downsample.0", f"{name}.downsample.1", width, in_channels, 1, 1
                )
            in_channels = width
    add("fc.weight", (classes, 8 * base_width), -0.1, 0.1)
    add("fc.bias", classes, -0.1, 0.1)
    return arrays
