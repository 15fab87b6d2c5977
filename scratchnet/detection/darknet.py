"""The Darknet importer: a YOLO `.cfg` and its `.weights` become a model file."""

import re
import struct
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from scratchnet import Tensor, nn
from scratchnet.data.classes import ImageClass
from scratchnet.data.filesystem import read_text
from scratchnet.data.frames.formats.yolo import read_names_file
from scratchnet.detection.predictor import create_detection_model
from scratchnet.detection.tiling import Resize, Size, TilingConfig
from scratchnet.errors import InputError
from scratchnet.modelfile import MODEL_NAME, SETTINGS_NAME, check_detector
from scratchnet.models.detector import (
    BOX_FIELD_COUNT,
    BoundedHead,
    Detector,
    Head,
    MultiLabelDetector,
)
from scratchnet.models.yolo import INPUT_IMAGE, LEAKY_RELU_SLOPE, DetectorBuilder, FeatureMap
from scratchnet.nn import init
from scratchnet.nn.upsampling import MAX_IMAGE_SIDE

HEADER_BYTES = 20  # since version 0.2: three version numbers, and the count of images seen
MAX_SECTIONS = 2000
MAX_CHANNELS = 8192
MAX_KERNEL_SIZE = 31
MAX_STRIDE = 8
NEGATIVE_SLOPES = {"linear": 1, "leaky": LEAKY_RELU_SLOPE, "relu": 0}  # fused with a convolution
SMOOTH_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "mish": nn.Mish, "swish": nn.SiLU, "logistic": nn.Sigmoid, "tanh": nn.Tanh,
}  # fmt: skip

# Options that change what a layer computes, with their only supported value. None means unset.
_FIXED_OPTIONS: dict[str, Mapping[str, str | None]] = {
    "net": {"channels": "3"},
    "convolutional": {"dilation": "1"}
    | dict.fromkeys(("antialiasing", "xnor", "binary", "flipped", "cbn", "coordconv"), "0")
    | dict.fromkeys(("sway", "rotate", "stretch", "stretch_sway"), "0")
    | dict.fromkeys(("dontload", "dontloadscales"), "0")
    | dict.fromkeys(("stride_x", "stride_y", "share_index", "deform")),
    "maxpool": dict.fromkeys(("padding", "stride_x", "stride_y"))
    | dict.fromkeys(("maxpool_depth", "maxpool_zero_nonmax", "antialiasing"), "0"),
    "shortcut": {"weights_type": "none", "alpha": "1", "beta": "1"},
    "upsample": {"scale": "1"},
}
_SECTION_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool"}


@dataclass(frozen=True)
class ImportResult:
    """What `detect import-darknet` prints."""

    model: str  # the file's path
    classes: int
    parameters: int
    input: str  # width×height
    resize: str


def import_darknet(
    cfg: Path | str,
    weights: Path | str,
    out: Path | str,
    *,
    names: Path | str | None = None,
    resize: Resize | None = None,
) -> ImportResult:
    """Convert a Darknet network to a model file.

    Args:
        cfg: The `.cfg` file.
        weights: Its `.weights` file.
        out: The output directory, which must hold neither a model nor a run.
        names: A file with one class name per line (default: the classes are numbered).
        resize: How frames are fitted to the input (default: stretched, as in current Darknet,
            unless the cfg has `letter_box=1`).

    Raises:
        InputError: If a file is damaged, or the network uses an unsupported section or option.
    """
    network, size = read_cfg(Path(cfg))
    classes = _read_classes(names, network.heads[0].classes)
    load_weights(network, Path(weights))
    try:
        check_detector(network, max(size) ** 2)
    except ValueError as error:
        raise InputError(f"{cfg}: {error}; lower `width` and `height`, or `filters`") from error
    is_letterboxed = read_sections(Path(cfg))[0].options.get("letter_box", "0") != "0"
    tiling = TilingConfig(size, resize or ("letterbox" if is_letterboxed else "stretch"))
    if (path := Path(out, MODEL_NAME)).exists():
        raise InputError(f"{out}: its {MODEL_NAME} would be overwritten; choose another directory")
    if Path(out, SETTINGS_NAME).exists():
        raise InputError(f"{out}: it holds a run; choose another directory")
    path.parent.mkdir(parents=True, exist_ok=True)
    create_detection_model(network, classes, tiling, Path(cfg).stem).save(path)
    parameter_count, input_size = network.count_parameters(), f"{size[0]}×{size[1]}"
    return ImportResult(str(path), len(classes), parameter_count, input_size, tiling.resize)


def _read_classes(path: Path | str | None, class_count: int) -> list[ImageClass]:
    """Return the classes that a `.names` file lists, or numbered ones without a file."""
    if not path:
        return [ImageClass(str(label), str(label)) for label in range(class_count)]
    classes = [ImageClass(name, name) for name in read_names_file(Path(path)).values()]
    if len(classes) != class_count:
        counts = f"{len(classes)} names for {class_count} classes"
        raise InputError(f"{path}: it has {counts}; give one per line")
    if repeated := [key for key, count in Counter(c.key for c in classes).items() if count > 1]:
        raise InputError(f"{path}: `{repeated[0]}` names two classes; make the names differ")
    return classes


def iterate_weights(network: Detector) -> Iterator[Tensor]:
    """Yield the tensors of `network` in the order that a `.weights` file stores them."""
    for layer in network.modules():
        if isinstance(layer, nn.ConvNorm):
            norm = layer.norm
            yield from (norm.bias, norm.weight, norm.running_mean, norm.running_var, layer.weight)
        elif isinstance(layer, nn.Conv2d) and layer.bias is not None:
            yield from (layer.bias, layer.weight)


def compute_weights_size(network: Detector, header_bytes: int = HEADER_BYTES) -> int:
    """Return the size in bytes of a `.weights` file for `network`."""
    return header_bytes + 4 * sum(tensor.data.size for tensor in iterate_weights(network))


def load_weights(network: Detector, path: Path) -> None:
    """Fill `network`, from `read_cfg`, with the `.weights` file at `path`, and validate them."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; give Darknet's .weights after its cfg")
    with path.open("rb") as file:
        major, minor = struct.unpack("<2i", file.read(8).ljust(8, b"\0"))
        header_bytes = HEADER_BYTES if (major, minor) >= (0, 2) else HEADER_BYTES - 4
        actual, expected = path.stat().st_size, compute_weights_size(network, header_bytes)
        if actual != expected:
            raise InputError(
                f"{path}: it has {actual:,} bytes, and the cfg needs {expected:,}; "
                "give the whole weights file of this cfg"
            )
        file.seek(header_bytes)
        for tensor in iterate_weights(network):
            values: np.ndarray = np.fromfile(file, "<f4", tensor.data.size)
            if not np.isfinite(values).all():
                raise InputError(f"{path}: some of its weights are not finite; get another copy")
            if tensor.ndim == 4:  # Darknet's kernels are OIHW, and ours HWIO
                height, width, in_channels, _ = tensor.shape
                values = values.reshape(-1, in_channels, height, width).transpose(2, 3, 1, 0)
            tensor.data[...] = values
    norms = (module for module in network.modules() if isinstance(module, nn.BatchNorm))
    if any(norm.running_var.data.min() < 0 for norm in norms):
        raise InputError(f"{path}: it has negative variances; give the weights of this cfg")


@dataclass
class CfgSection:
    """A `[name]` heading of a cfg file, with its `key=value` options."""

    name: str
    line_number: int
    options: dict[str, str] = field(default_factory=dict)

    def get_numbers[Number](
        self, key: str, parse: Callable[[str], Number], default: str = ""
    ) -> list[Number]:
        """Parse the comma-separated option `key`, which is required if it has no `default`."""
        text = self.options.get(key, default)
        try:
            return [parse(part) for part in text.rstrip(",").split(",")]
        except ValueError:
            message = f"`{key}={text}` should be numbers" if text else f"it lacks `{key}`"
            raise ValueError(message) from None

    def get_positive_int(self, key: str, maximum: int, default: int | str = "") -> int:
        """Parse the option `key` as one integer from 1 to `maximum`."""
        value, *extra = self.get_numbers(key, int, str(default))
        if extra or not 1 <= value <= maximum:
            raise ValueError(f"`{key}` should be one number from 1 to {maximum}")
        return value

    def get_flag(self, key: str) -> bool:
        """Return whether the option `key` is present and nonzero."""
        return bool(self.get_numbers(key, int, "0")[0])


def read_sections(path: Path) -> list[CfgSection]:
    """Parse the cfg file at `path` into its sections, of which the first is `[net]`."""
    sections: list[CfgSection] = []
    for line_number, raw_line in enumerate(read_text(path).splitlines(), 1):
        line = "".join(re.split("[#;]", raw_line)[0].split()).lower()
        if heading := re.fullmatch(r"\[(.*)]", line):
            sections.append(CfgSection(_SECTION_ALIASES.get(heading[1], heading[1]), line_number))
        elif "=" in line and sections:
            sections[-1].options.setdefault(*line.split("=", 1))  # Darknet too keeps the first
        elif line:
            raise InputError(
                f"{path}:{line_number}: neither a [section] nor key=value in one; give a cfg"
            )
    if not sections or sections[0].name != "net":
        raise InputError(f"{path}:1: it doesn't begin with [net]; give a Darknet cfg")
    if len(sections) > MAX_SECTIONS:
        raise InputError(f"{path}: it has over {MAX_SECTIONS:,} sections; give a smaller network")
    return sections


def read_cfg(path: Path) -> tuple[Detector, Size]:
    """Return the network of a cfg file, with uninitialized weights, and its input size."""
    sections, converter = read_sections(path), _CfgConverter()
    with init.skip_init():
        for section, next_section in zip(sections, [*sections[1:], None], strict=True):
            try:
                converter.add_section(section, next_section)
            except (ValueError, MemoryError) as error:
                raise InputError(
                    f"{path}:{section.line_number}: [{section.name}] can't be imported: {error}"
                ) from error
    network = converter.builder.build(MultiLabelDetector)
    if len({head.classes for head in network.heads}) != 1:
        raise InputError(f"{path}: it needs [yolo] sections, all with the same `classes`")
    if any(x and network.stride % x.stride for x in converter.outputs):
        raise InputError(f"{path}: it needs a [yolo] section at its coarsest scale")
    if any(side % network.stride for side in converter.input_size):
        raise InputError(f"{path}: `width` and `height` should be multiples of {network.stride}")
    return network, converter.input_size


class _CfgConverter:
    """Adds the layers of each cfg section in turn. Its methods return the section's feature map."""

    def __init__(self) -> None:
        self.builder, self.input_size = DetectorBuilder(), (0, 0)
        self.outputs: list[FeatureMap | None] = []  # by layer index; None for the layers of a head
        self.head_conv: tuple[CfgSection, FeatureMap] | None = None  # with its input

    def add_section(self, section: CfgSection, next_section: CfgSection | None) -> None:
        """Convert `section`, or raise a `ValueError` that names what is unsupported."""
        for key, supported in _FIXED_OPTIONS.get(section.name, {}).items():
            if (value := section.options.get(key, supported)) != supported:
                raise ValueError(f"`{key}={value}` is not supported")
        converters: dict[str, Callable[[CfgSection], FeatureMap]] = {
            "convolutional": self.add_convolution,
            "maxpool": self.add_max_pool,
            "route": self.add_route,
            "shortcut": self.add_shortcut,
            "upsample": self.add_upsample,
            "dropout": lambda _: self.get_output(-1),  # the identity outside Darknet's training
        }
        if section.name == "net" and not self.outputs:
            width = section.get_positive_int("width", MAX_IMAGE_SIDE)
            self.input_size = width, section.get_positive_int("height", MAX_IMAGE_SIDE)
        elif section.name == "yolo":
            self.outputs.append(None)
            self.add_head(section)
        elif section.name not in converters:
            names = ", ".join(f"[{name}]" for name in (*converters, "yolo"))
            raise ValueError(f"the supported sections are {names}")
        elif section.name == "convolutional" and next_section and next_section.name == "yolo":
            self.head_conv = section, self.get_output(-1)
            self.outputs.append(None)
        else:
            self.outputs.append(converters[section.name](section))

    def get_output(self, index: int) -> FeatureMap:
        """Return the feature map of layer `index`. A negative one is relative to this section."""
        if index == -1 and not self.outputs:
            return INPUT_IMAGE
        if not -len(self.outputs) <= index < len(self.outputs) or not (x := self.outputs[index]):
            raise ValueError(f"layer {index} is not an earlier feature map")
        return x

    def add_convolution(self, section: CfgSection) -> FeatureMap:
        """Add a convolution with its batch norm or bias, and its activation."""
        x, filters = self.get_output(-1), section.get_positive_int("filters", MAX_CHANNELS)
        size = section.get_positive_int("size", MAX_KERNEL_SIZE, 1)
        stride = section.get_positive_int("stride", MAX_STRIDE, 1)
        groups = section.get_positive_int("groups", MAX_CHANNELS, 1)
        is_padded = section.get_flag("pad")
        padding = size // 2 if is_padded else section.get_numbers("padding", int, "0")[0]
        if 2 * padding != size - 1:
            raise ValueError("its kernel size should be odd, with `pad=1`")
        activation = section.options.get("activation", "logistic")
        arguments = x.channels, filters, size, stride, padding, 1, groups
        slope = NEGATIVE_SLOPES.get(activation, 1)
        if section.get_flag("batch_normalize"):
            layer: nn.Module = nn.ConvNorm(*arguments, slope)
        else:
            layer = nn.Sequential(nn.Conv2d(*arguments), nn.ReLU(slope))
        x = self.builder.add_layer(layer, [x], filters, stride)
        return x if activation in NEGATIVE_SLOPES else self.add_activation(x, activation)

    def add_activation(self, x: FeatureMap, name: str) -> FeatureMap:
        """Apply the activation that Darknet calls `name` to `x`."""
        if name in SMOOTH_ACTIVATIONS:
            return self.builder.add_layer(SMOOTH_ACTIVATIONS[name](), [x], x.channels)
        if name not in NEGATIVE_SLOPES:
            supported = ", ".join([*NEGATIVE_SLOPES, *SMOOTH_ACTIVATIONS])
            raise ValueError(f"`activation={name}` is not one of {supported}")
        if name == "linear":
            return x
        return self.builder.add_layer(nn.ReLU(NEGATIVE_SLOPES[name]), [x], x.channels)

    def add_max_pool(self, section: CfgSection) -> FeatureMap:
        """Add max pooling, whose `size` defaults to its `stride`."""
        stride, x = section.get_positive_int("stride", MAX_STRIDE, 1), self.get_output(-1)
        size = section.get_positive_int("size", MAX_KERNEL_SIZE, stride)
        return self.builder.add_max_pool(x, size, stride)

    def add_route(self, section: CfgSection) -> FeatureMap:
        """Concatenate the `layers`' channels or, with `groups`, group `group_id` of each."""
        inputs = [self.get_output(index) for index in section.get_numbers("layers", int)]
        group_count = section.get_positive_int("groups", MAX_CHANNELS, 1)
        group_index, *extra = section.get_numbers("group_id", int, "0")
        if extra or not 0 <= group_index < group_count:
            raise ValueError(f"`group_id` should be one number from 0 to {group_count - 1}")
        if group_count > 1:
            inputs = [self.builder.add_channel_group(x, group_count, group_index) for x in inputs]
        return self.builder.add_concat(*inputs) if len(inputs) > 1 else inputs[0]

    def add_shortcut(self, section: CfgSection) -> FeatureMap:
        """Add a residual connection: the sum of the previous layer and the layers `from`."""
        total = self.builder.add_sum(*map(self.get_output, [-1, *section.get_numbers("from", int)]))
        return self.add_activation(total, section.options.get("activation", "linear"))

    def add_upsample(self, section: CfgSection) -> FeatureMap:
        """Add upsampling by the factor `stride`."""
        x = self.get_output(-1)
        return self.builder.add_upsample(x, section.get_positive_int("stride", MAX_STRIDE, 2))

    def add_head(self, section: CfgSection) -> None:
        """Add one detection head for a `[yolo]` section and the convolution before it."""
        class_count = section.get_positive_int("classes", MAX_CHANNELS, 20)
        sides = section.get_numbers("anchors", float)
        anchor_count = len(sides) // 2
        mask = section.get_numbers("mask", int, ",".join(map(str, range(anchor_count))))
        if len(sides) % 2 or not all(0 <= index < anchor_count for index in mask):
            raise ValueError("`anchors` should have a width and a height for each index in `mask`")
        if not self.head_conv:
            raise ValueError("it should follow a [convolutional]")
        (conv, x), self.head_conv = self.head_conv, None
        # With `new_coords`, the convolution applies the sigmoid that [yolo] otherwise would.
        new_coords = section.get_flag("new_coords")
        defaults = {"size": "1", "stride": "1", "groups": "1", "batch_normalize": "0"}
        defaults |= {"activation": "logistic"}
        expected = defaults | {"filters": str(len(mask) * (BOX_FIELD_COUNT + class_count))}
        expected |= {"activation": "logistic" if new_coords else "linear"}
        for key, value in expected.items():
            if conv.options.get(key, defaults.get(key)) != value:
                raise ValueError(f"the [convolutional] before it should have `{key}={value}`")
        anchors = [sides[2 * index : 2 * index + 2] for index in mask]
        scale_x_y = section.get_numbers("scale_x_y", float, "1")[0]
        head_type = BoundedHead if new_coords else Head
        self.builder.add_head(x, class_count, anchors, scale_x_y, head_type)
