"""Darknet's inference in float64 and in its own layout, [C, H, W], straight from its files."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from scratchnet.detection.darknet import read_sections

ACTIVATIONS = {
    "linear": lambda x: x,
    "leaky": lambda x: np.where(x > 0, x, 0.1 * x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "swish": lambda x: x / (1 + np.exp(-x)),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
}


def run_darknet(cfg_path, weights_path, pixels):
    """Return [P, 4 + classes] for `pixels` [H, W, 3]: each box's corners and its class scores."""
    x, outputs, predictions = pixels.transpose(2, 0, 1) / 255, [], []
    with weights_path.open("rb") as file:
        file.seek(20)
        for section in read_sections(cfg_path)[1:]:
            options = section.options
            match section.name:
                case "convolutional":
                    x = ACTIVATIONS[options["activation"]](convolve(x, options, file))
                case "maxpool":
                    x = get_windows(x, options, -np.inf).max((3, 4))
                case "route":
                    group_count, group_index = options.get("groups", 1), options.get("group_id", 0)
                    inputs = (outputs[int(index)] for index in options["layers"].split(","))
                    x = np.vstack([np.split(y, int(group_count))[int(group_index)] for y in inputs])
                case "shortcut":
                    x = ACTIVATIONS[options["activation"]](x + outputs[int(options["from"])])
                case "upsample":
                    x = x.repeat(2, 1).repeat(2, 2)
                case "yolo":
                    predictions.append(decode_yolo(x, options, len(pixels) // x.shape[1]))
            outputs.append(x)
    return np.vstack(predictions)


def get_windows(x, options, fill):
    size, stride = int(options["size"]), int(options.get("stride", 1))
    padding = (size - 1) // 2, size // 2
    padded = np.pad(x, [(0, 0), padding, padding], constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def convolve(x, options, file):
    def read_values(*shape):
        return np.fromfile(file, "<f4", np.prod(shape)).reshape(shape).astype(float)

    filters, size = int(options["filters"]), int(options["size"])
    bias = read_values(filters, 1, 1)
    norm = read_values(3, filters, 1, 1) if "batch_normalize" in options else None
    weight = read_values(filters, len(x), size, size)
    y = np.tensordot(weight, get_windows(x, options, 0), ([1, 2, 3], [0, 3, 4]))
    if norm is not None:
        scale, mean, variance = norm
        y = scale * (y - mean) / np.sqrt(variance + 1e-5)
    return y + bias


def decode_yolo(x, options, stride):
    mask, scale_x_y = np.array(options["mask"].split(","), int), float(options["scale_x_y"])
    anchors = np.array(options["anchors"].split(","), float).reshape(-1, 2)[mask]
    x = x.reshape(len(mask), -1, *x.shape[1:]).transpose(2, 3, 0, 1)
    if options["new_coords"] == "1":
        sizes = 4 * x[..., 2:4] ** 2 * anchors
    else:
        sizes, x = np.exp(x[..., 2:4]) * anchors, ACTIVATIONS["logistic"](x)
    cells = np.stack(np.indices(x.shape[:2])[::-1], -1)[:, :, None]
    centers = (cells + x[..., :2] * scale_x_y - (scale_x_y - 1) / 2) * stride
    rows = np.concatenate([centers - sizes / 2, centers + sizes / 2, x[..., 4:5] * x[..., 5:]], -1)
    return rows.reshape(-1, rows.shape[-1])
