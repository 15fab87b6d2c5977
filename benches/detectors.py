"""Randomly initialized detectors that output as many boxes as trained ones, and Darknet files."""

from pathlib import Path

import numpy as np

from scratchnet import Tensor, models, nn, no_grad
from scratchnet.detection.darknet import iterate_weights
from scratchnet.models.detector import Head
from scratchnet.models.yolo import DarknetPool
from scratchnet_apps.detect.planning import create_network

CLASS_COUNT = 5
SCORE_THRESHOLD = 0.25
ANCHORS = (
    (10, 20), (18, 26), (33, 19), (34, 32), (31, 46), (58, 25), (49, 43), (93, 42), (73, 66),
    (134, 61), (126, 107), (260, 121),
)  # fmt: skip


def build_calibrated_detector(
    design: models.Design, image: np.ndarray, candidate_count: int = 100
) -> models.Detector:
    """Build `design` with random weights, and calibrate it on `image` [1, H, W, 3]."""
    with nn.seeded(0):
        network = create_network(design, CLASS_COUNT, ANCHORS, None, 0)
    return calibrate_detector(network, image, candidate_count)


def calibrate_detector(
    network: models.Detector, image: np.ndarray, candidate_count: int = 100
) -> models.Detector:
    """Set batch norm statistics and head biases so that `image` gives `candidate_count` boxes."""
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm)):
        norm.momentum = 1
    with no_grad():
        objectness = network(Tensor(image)).numpy()[0, :, 4]
    for head in network.heads:
        bias = head.get_anchor_parameters()[1].data
        bias[:, 4] += (
            np.log(SCORE_THRESHOLD / (1 - SCORE_THRESHOLD)) - np.sort(objectness)[-candidate_count]
        )
        bias[:, 5:] = -10
        bias[:, 5] = 10
    return network.eval()


def write_darknet(network: models.Detector, side: int, cfg: Path, weights: Path) -> None:
    """Write `network`, for inputs of `side` pixels, as Darknet's `cfg` and `weights` files."""
    sections, section_indices = [f"[net]\nwidth={side}\nheight={side}\nchannels=3"], {-1: -1}

    def format_conv_section(weight, stride: int, activation: str) -> str:
        size, has_norm = weight.shape[0], int(activation == "leaky")
        return (
            f"[convolutional]\nbatch_normalize={has_norm}\nfilters={weight.shape[3]}\nsize={size}\n"
            f"stride={stride}\npad=1\nactivation={activation}"
        )

    for index, (layer, sources) in enumerate(zip(network.layers, network.sources, strict=True)):
        first, *others = (section_indices[source] for source in sources)
        if isinstance(layer, nn.Join) or first != len(sections) - 2:
            sections.append(f"[route]\nlayers={','.join(map(str, [first, *others]))}")
        if isinstance(layer, nn.ConvNorm):
            sections.append(format_conv_section(layer.weight, layer.window.stride[0], "leaky"))
        elif isinstance(layer, nn.Sum):
            sections.append(f"[shortcut]\nfrom={others[0] - len(sections) + 1}\nactivation=linear")
        elif isinstance(layer, nn.Upsample):
            sections.append("[upsample]\nstride=2")
        elif isinstance(layer, DarknetPool):
            sections.append(f"[maxpool]\nsize={layer.kernel_size}\nstride={layer.stride}")
        elif isinstance(layer, Head):
            anchors = ",".join(str(round(x)) for anchor in layer.grid.anchors for x in anchor)
            sections.append(format_conv_section(layer.convolution.weight, 1, "linear"))
            sections.append(
                f"[yolo]\nmask=0,1,2\nanchors={anchors}\nclasses={layer.classes}\nnum=3"
            )
        section_indices[index] = len(sections) - 2
    cfg.write_text("\n\n".join(sections) + "\n")
    with weights.open("wb") as file:
        np.array([0, 2, 0, 0, 0], "<i4").tofile(file)
        for array in (tensor.numpy() for tensor in iterate_weights(network)):
            (array.transpose(3, 2, 0, 1) if array.ndim == 4 else array).tofile(file)
