"""Adapting a detector's config to a dataset, and building the network that training starts from."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from scratchnet import models
from scratchnet.backends import Backend
from scratchnet.data.classes import ImageClass
from scratchnet.data.frames import Frame
from scratchnet.detection.anchors import cluster_anchors
from scratchnet.detection.mosaic import compute_box_sizes, count_crops
from scratchnet.detection.predictor import get_detector
from scratchnet.detection.tiling import MAX_OBJECT_FRACTION, TilingConfig
from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from scratchnet.models import Design, Detector, Weights
from scratchnet.models.detector import BOX_FIELD_COUNT, Head
from scratchnet.models.yolo import ANCHORS_PER_SCALE, BACKBONES, MAX_STRIDE
from scratchnet.nn.summary import summarize
from scratchnet.nn.upsampling import MAX_IMAGE_SIDE
from scratchnet.training.fitting import check_batch_fits, get_memory_limit

from ..common.options import RANDOM_WEIGHTS
from ..common.training import override_fields
from .config import DEFAULT_SIZE, VARIANTS, Anchors, DetectConfig

MAX_WIDTH = 4  # the largest channel multiplier
OBJECT_QUANTILE = 0.98  # the fraction of objects that fit in a training crop, with a margin
MIN_EPOCHS = 3  # by default, however large the dataset is


def resolve_design(config: DetectConfig, backbone: str | None, width: float | None) -> Design:
    """Return the architecture of `config.variant`, with `backbone` and `width` if given."""
    if config.variant not in VARIANTS:
        raise InputError(f"There is no variant {config.variant!r}; give {', '.join(VARIANTS)}.")
    if width is not None and not 0 < width <= MAX_WIDTH:
        raise InputError(f"A width must be above 0 and at most {MAX_WIDTH}, not {width}.")
    design = VARIANTS[config.variant].design
    return override_fields(design, backbone=backbone, width=width, spread=config.spread)


def check_input_size(size: int, stride: int = MAX_STRIDE) -> int:
    """Return `size`, or raise `InputError` if a network of this `stride` can't take it."""
    if size % stride or not 2 * stride <= size <= MAX_IMAGE_SIDE:
        raise InputError(
            f"A size must be a multiple of {stride}, from {2 * stride} to {MAX_IMAGE_SIDE}, "
            f"not {size}."
        )
    return size


def choose_tiling(
    config: DetectConfig, frames: Sequence[Frame], input_size: int, tile: int | None
) -> TilingConfig:
    """Choose how `frames` are resized or tiled to `input_size`. `tile` is as for `--tile`."""
    tiling = TilingConfig((input_size, input_size), config.resize)
    if config.resize == "letterbox" or tile:
        boxes = [frame.boxes[~frame.boxes.crowd] for frame in frames]
        tiling = TilingConfig.from_dataset(input_size, [frame.size for frame in frames], boxes)
    return tiling.with_tile_size(tile)


def choose_anchors(config: DetectConfig, frames: Sequence[Frame], seed: int) -> Anchors:
    """Return the variant's fixed anchors scaled to the input, or else cluster the boxes' sizes."""
    assert config.design and config.tiling
    if fixed_anchors := VARIANTS[config.variant].anchors:
        anchors = np.array(fixed_anchors) * config.tiling.size / DEFAULT_SIZE
    else:
        box_sizes = compute_box_sizes(frames, config.tiling)
        anchors = cluster_anchors(box_sizes, ANCHORS_PER_SCALE * config.design.scales, seed)
    return tuple(map(tuple, anchors.round(2).tolist()))


def choose_crop_size(config: DetectConfig, frames: Sequence[Frame], stride: int) -> int:
    """Return the smallest side of a training crop, in pixels, that holds nearly every object.

    Many small crops train better than a few large ones, provided that they don't cut objects.
    """
    assert config.tiling
    input_size = max(config.tiling.size)
    object_size = np.quantile(compute_box_sizes(frames, config.tiling).max(1), OBJECT_QUANTILE)
    min_size = max(object_size / MAX_OBJECT_FRACTION, config.min_crop_fraction * input_size)
    return min(math.ceil(min_size / stride) * stride, input_size)


def choose_epoch_count(config: DetectConfig, frames: Sequence[Frame], backend: Backend) -> int:
    """Return the number of epochs that trains on as many pixels as `config.sample_budget`."""
    assert config.tiling
    budget = config.sample_budget * (config.gpu_budget_multiplier if backend.is_accelerator else 1)
    crop_count = budget * math.prod(config.tiling.size) / config.crop_size**2
    return max(round(crop_count / count_crops(frames, config.tiling, config.crop_size)), MIN_EPOCHS)


def check_memory(network: Detector, crop_size: int, batch_size: int, backend: Backend) -> None:
    """Raise `TooLarge` if a training batch doesn't fit in the memory of `backend`."""
    side = 2 * network.stride  # activations grow with the area, so a small image is enough
    value_count = sum(math.prod(layer.shape) for layer in summarize(network, (side, side, 3)))
    activation_count, limit = value_count * crop_size**2 // side**2, get_memory_limit(backend)
    check_batch_fits(network.count_parameters(), activation_count, batch_size, limit)


def find_backbone_weights(design: Design | None, source: Path | str | None) -> Weights | None:
    """Return a ResNet backbone's pretrained weights, from `source` or else from the hub.

    Return None if there is no ResNet in `design`, or if `source` is `RANDOM_WEIGHTS`.
    """
    if design and design.backbone not in BACKBONES:
        raise InputError(f"There is no backbone {design.backbone!r}; give {', '.join(BACKBONES)}.")
    if not design or source == RANDOM_WEIGHTS:
        return None
    if design.backbone not in models.NAMES:
        if source:
            raise InputError("--weights is for a ResNet; to start from Darknet's, use --from.")
        return None
    return models.find_weights(design.backbone, source, "--weights FILE, or --weights random")


def create_network(
    design: Design, class_count: int, anchors: Anchors, weights: Weights | None, frozen_layers: int
) -> Detector:
    """Build a detector. With pretrained backbone `weights`, freeze its first `frozen_layers`."""
    resnet = models.build(design.backbone, 1) if design.backbone in models.NAMES else None
    try:
        network = models.build_yolo(design, class_count, anchors, resnet)
    except ValueError as error:
        raise InputError(f"Can't build this variant: {error}; choose another backbone.") from error
    if resnet and weights:
        models.load_pretrained(resnet, weights)
        for layer in network.layers[:frozen_layers]:
            layer.freeze()
    return network


def replace_heads(model: Model, classes: Sequence[ImageClass], spread: float) -> Detector:
    """Return a copy of the network of `model`, with heads for `classes`, for fine-tuning.

    The new heads keep the weights for the box, the objectness and each class that `model` has.
    """
    network, old_keys = copy.deepcopy(get_detector(model)).to("cpu"), [c.key for c in model.classes]
    old_channels = {channel: channel for channel in range(BOX_FIELD_COUNT)}  # by the new channel
    for channel, image_class in enumerate(classes, BOX_FIELD_COUNT):
        if image_class.key in old_keys:
            old_channels[channel] = BOX_FIELD_COUNT + old_keys.index(image_class.key)

    def replace_head(old: Head) -> Head:
        """Return a head for `classes`, with the channels in `old_channels` copied from `old`."""
        in_channels, (stride, anchors, old_spread) = old.convolution.weight.shape[2], old.grid
        new = type(old)(in_channels, len(classes), stride, anchors, spread).init_weights()
        pairs = zip(new.get_anchor_parameters(), old.get_anchor_parameters(), strict=True)
        for target, source in pairs:
            target.data[..., [*old_channels]] = source.data[..., [*old_channels.values()]]
            target.data[..., :2] *= old_spread / spread  # keeps boxes near a cell's center in place
        return new

    layers = [replace_head(layer) if isinstance(layer, Head) else layer for layer in network.layers]
    return Detector(layers, network.sources)
