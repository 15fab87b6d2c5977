"""Cfgs with the layers of Darknet's YOLOv4, YOLOv4-tiny and YOLOv7-tiny, and random weights."""

import numpy as np

from scratchnet import Tensor, nn, no_grad
from scratchnet.detection.darknet import iterate_weights, read_cfg

V3_ANCHORS = "10,13, 16,30, 33,23, 30,61, 62,45, 59,119, 116,90, 156,198, 373,326"
V4_ANCHORS = "12,16, 19,36, 40,28, 36,75, 76,55, 72,146, 142,110, 192,243, 459,401"
TINY_ANCHORS = "10,14, 23,27, 37,58, 81,82, 135,169, 344,319"
IGNORED_KEYS = {
    "jitter": ".3", "ignore_thresh": ".7", "iou_loss": "ciou", "iou_normalizer": 0.07,
    "objectness_smooth": 1, "max_delta": 5, "resize": 1.5, "nms_kind": "greedynms", "beta_nms": 0.6,
}  # fmt: skip


class CfgWriter:
    """Every convolution's filter count is divided by `width_divisor`."""

    def __init__(self, side, class_count, width_divisor):
        self.class_count, self.width_divisor = class_count, width_divisor
        self.activation, self.text = "leaky", ""
        self.add("net", width=side, height=side, channels=3, mosaic=1, policy="steps")

    def add(self, kind, **settings):
        self.text += "\n".join([f"[{kind}]", *(f"{k}={v}" for k, v in settings.items()), "\n"])

    def add_conv(self, filters, size=1, stride=1):
        self.add(
            "convolutional", batch_normalize=1, filters=filters // self.width_divisor, size=size,
            stride=stride, pad=1, activation=self.activation,
        )  # fmt: skip

    def add_route(self, *layers, **settings):
        self.add("route", layers=",".join(map(str, layers)), **settings)

    def add_spp(self):
        for size, layers in (5, [-2]), (9, [-4]), (13, [-1, -3, -5, -6]):
            self.add("maxpool", stride=1, size=size)
            self.add_route(*layers)

    def add_lateral(self, filters, layer):
        self.add_conv(filters)
        self.add("upsample", stride=2)
        self.add_route(layer)
        self.add_conv(filters)
        self.add_route(-1, -3)

    def add_head(self, filters, mask, anchors, scale_x_y, new_coords=0):
        self.add_conv(filters, 3)
        self.add(
            "convolutional", size=1, stride=1, pad=1, filters=3 * (5 + self.class_count),
            activation="logistic" if new_coords else "linear",
        )  # fmt: skip
        self.add(
            "yolo", mask=mask, anchors=anchors, classes=self.class_count, num=len(anchors.split()),
            scale_x_y=scale_x_y, new_coords=new_coords, **IGNORED_KEYS,
        )  # fmt: skip


def add_yolov4_tiny(cfg):
    cfg.add_conv(32, 3, 2)
    cfg.add_conv(64, 3, 2)
    for filters in 64, 128, 256:
        cfg.add_conv(filters, 3)
        cfg.add_route(-1, groups=2, group_id=1)
        cfg.add_conv(filters // 2, 3)
        cfg.add_conv(filters // 2, 3)
        cfg.add_route(-1, -2)
        cfg.add_conv(filters)
        cfg.add_route(-6, -1)
        cfg.add("maxpool", size=2, stride=2)
    cfg.add_conv(512, 3)
    cfg.add_conv(256)
    cfg.add_head(512, "3,4,5", TINY_ANCHORS, 1.05)
    cfg.add_route(-4)
    cfg.add_conv(128)
    cfg.add("upsample", stride=2)
    cfg.add_route(-1, 23)
    cfg.add_head(256, "1,2,3", TINY_ANCHORS, 1.05)


def add_yolov4(cfg):
    def add_alternating(filters, count):
        for index in range(count):
            cfg.add_conv(*((2 * filters, 3) if index % 2 else (filters, 1)))

    cfg.activation = "mish"
    cfg.add_conv(32, 3)
    for filters, block_count in (64, 1), (128, 2), (256, 8), (512, 8), (1024, 4):
        branch_filters = max(filters // 2, 64)
        cfg.add_conv(filters, 3, 2)
        cfg.add_conv(branch_filters)
        cfg.add_route(-2)
        cfg.add_conv(branch_filters)
        for _ in range(block_count):
            cfg.add_conv(filters // 2)
            cfg.add_conv(branch_filters, 3)
            cfg.add("shortcut", **{"from": -3}, activation="linear")
        cfg.add_conv(branch_filters)
        cfg.add_route(-1, -4 - 3 * block_count)
        cfg.add_conv(filters)
    cfg.activation = "leaky"
    add_alternating(512, 3)
    cfg.add_spp()
    add_alternating(512, 3)
    for filters, layer in (256, 85), (128, 54):
        cfg.add_lateral(filters, layer)
        add_alternating(filters, 5)
    cfg.add_head(256, "0,1,2", V4_ANCHORS, 1.2)
    for filters, layer, mask, scale_x_y in (256, -16, "3,4,5", 1.1), (512, -37, "6,7,8", 1.05):
        cfg.add_route(-4)
        cfg.add_conv(filters, 3, 2)
        cfg.add_route(-1, layer)
        add_alternating(filters, 5)
        cfg.add_head(2 * filters, mask, V4_ANCHORS, scale_x_y)


def add_yolov7_tiny(cfg):
    def add_elan(filters):
        cfg.add_conv(filters)
        cfg.add_route(-2)
        for size in 1, 3, 3:
            cfg.add_conv(filters, size)
        cfg.add_route(-5, -3, -2, -1)
        cfg.add_conv(2 * filters)

    cfg.add_conv(32, 3, 2)
    cfg.add_conv(64, 3, 2)
    add_elan(32)
    for filters in 64, 128, 256:
        cfg.add("maxpool", size=2, stride=2)
        add_elan(filters)
    cfg.add_conv(256)
    cfg.add_route(-2)
    cfg.add_conv(256)
    cfg.add_spp()
    cfg.add_conv(256)
    cfg.add_route(-10, -1)
    cfg.add_conv(256)
    for filters, layer in (128, 24), (64, 16):
        cfg.add_lateral(filters, layer)
        add_elan(filters // 2)
    for filters, layer in (128, 56), (256, 44):
        cfg.add_conv(filters, 3, 2)
        cfg.add_route(-1, layer)
        add_elan(filters // 2)
    for filters, layer, mask in (128, 68, "0,1,2"), (256, 77, "3,4,5"), (512, 86, "6,7,8"):
        cfg.add_route(layer)
        cfg.add_head(filters, mask, V3_ANCHORS, 2.0, new_coords=1)


def add_variations(cfg):
    """What the three don't have: other activations, and groups of several inputs."""
    for cfg.activation in "swish", "tanh", "logistic", "mish":
        cfg.add_conv(192, 3, 2)
    cfg.add("convolutional", filters=192 // cfg.width_divisor, size=1, activation="swish")
    cfg.add_conv(192)
    cfg.add("shortcut", **{"from": -2}, activation="leaky")
    cfg.add_route(-1, -4, groups=3, group_id=1)
    cfg.add_head(128, "0,2,4", TINY_ANCHORS, 2.0, new_coords=1)


NETWORKS = {
    "yolov4": add_yolov4,
    "yolov4-tiny": add_yolov4_tiny,
    "yolov7-tiny": add_yolov7_tiny,
    "variations": add_variations,
}


def write_cfg(directory, name, side=64, class_count=3, width_divisor=16):
    NETWORKS[name](cfg := CfgWriter(side, class_count, width_divisor))
    (path := directory / f"{name}.cfg").write_text(cfg.text)
    return path


def write_random_weights(cfg_path, pixels):
    """Return the path of weights whose norms have the statistics of `pixels` [H, W, 3]."""
    network, rng = read_cfg(cfg_path)[0], np.random.default_rng(0)
    for tensor in iterate_weights(network):
        std = (tensor.data.size / tensor.shape[-1]) ** -0.5
        tensor.data = std * rng.standard_normal(tensor.shape, np.float32)
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm)):
        norm.weight.data[...] = rng.uniform(
            0.3, 0.6, norm.weight.shape
        )  # larger ones amplify rounding
        norm.momentum = 1
    with no_grad():
        network(Tensor(pixels[None] / np.float32(255)))
    with (path := cfg_path.with_suffix(".weights")).open("wb") as file:
        np.array([0, 2, 5, 0, 0], "<i4").tofile(file)
        for array in (tensor.numpy() for tensor in iterate_weights(network)):
            file.write((array.transpose(3, 2, 0, 1) if array.ndim == 4 else array).tobytes())
    return path
