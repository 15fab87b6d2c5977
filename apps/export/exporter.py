"""Exporting a model file to ONNX, from uint8 pixels to predictions.

The graph holds as much of `predict` as it can, and the metadata has the constants for the rest.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scratchnet import Tensor, concatenate, nn
from scratchnet.backends.portable.resampling import PADDING_COLOR
from scratchnet.detection import predictor, scale_selection, tiling
from scratchnet.errors import InputError
from scratchnet.export import ExportResult, Free, export
from scratchnet.export.layer_rules import decode_boxes
from scratchnet.modelfile import EMBEDDING_TASK, Model
from scratchnet.models.detector import NMS_IOU_THRESHOLD
from scratchnet.models.detr import DETR_CONFIDENCE, Detr
from scratchnet.models.dinov2 import Dinov2
from scratchnet.models.outliers import classify_and_score
from scratchnet.schema import to_record

from ..common.prediction import get_class_ids, load_classifier
from ..common.task import TASK_PACKAGES, get_task
from ..signs.inference import BUNDLED_MODEL
from ..weather import inference as weather

type Outputs = dict[str, Tensor]
type Forward = Callable[[Tensor], Outputs]  # takes images [N, H, W, 3] in 0..1

METADATA_FORMAT = 1


class ExportSpec(NamedTuple):
    """The function to trace for one type of model, and the metadata that goes with it."""

    forward: Forward
    image_shape: Sequence[int | Free]
    metadata: dict[str, Any]


def export_model(
    model: Path | str | None, out: Path | str, *, member: str | None = None, tile: int | None = None
) -> ExportResult:
    """Write a model as an ONNX file.

    Args:
        model: A model file, a run directory, or None for the bundled model.
        out: The file to write.
        member: For a weather model, the one member to export instead of the ensemble.
        tile: For a detector, as in `detect predict`.
    """
    path = BUNDLED_MODEL if model is None else model
    task = (loaded := Model.load(path)).task
    for option, value, owner in ("member", member, weather.TASK), ("tile", tile, predictor.TASK):
        if value is not None and task != owner:
            raise InputError(f"{path}: --{option} is for {owner} models, not {task}; leave it out")
    if task in TASK_PACKAGES:
        loaded = get_task(task).load_model(path)
    elif task != EMBEDDING_TASK:  # a user-defined classifier
        loaded = load_classifier(path, task, None)
    if task == EMBEDDING_TASK:
        spec = _create_embedding_spec(loaded)
    elif isinstance(loaded.network, Detr):
        if tile is not None:
            raise InputError(f"{path}: DETR's export takes any image size; leave out --tile")
        spec = _create_detr_spec(loaded.network)
    elif task == predictor.TASK:
        spec = _create_detector_spec(loaded, tile)
    elif task == weather.TASK:
        spec = _create_ensemble_spec(loaded, member)
    else:
        spec = _create_classifier_spec(loaded)
    classes = zip(get_class_ids(loaded.classes), loaded.classes, strict=True)
    metadata = {
        "format": METADATA_FORMAT,
        "task": task,
        "classes": [{"id": class_id, **to_record(entry)} for class_id, entry in classes],
        **spec.metadata,
    }
    return export(
        loaded.network,
        spec.image_shape,
        out,
        run=lambda pixels: spec.forward(pixels.astype(np.float32) / 255),
        name="pixels",
        dtype=np.uint8,
        metadata=metadata,
    )


def _create_classifier_spec(model: Model) -> ExportSpec:
    """Return the spec of a classifier, which averages its logits over `model.zooms`."""

    def forward(x: Tensor) -> Outputs:
        views = [nn.Resize(model.side, 1 / zoom)(x) for zoom in model.zooms]
        logits = model.network(concatenate(views)).reshape(len(views), len(x), -1)
        return _create_outputs(logits.mean(0).softmax())

    return _create_square_spec(model.side, forward)


def _create_ensemble_spec(model: Model, member: str | None) -> ExportSpec:
    """Return the spec of a weather model's vote, or of its one `member`."""
    members, vote = weather.get_ensemble(model).members, weather.get_ensemble(model).vote
    if member is not None:
        if member not in members:
            raise InputError(f"There is no member {member!r}; give {', '.join(members)}.")

        def forward_member(x: Tensor) -> Outputs:
            probabilities, outlier_scores = classify_and_score(members[member], x)
            return _create_outputs(probabilities, outlier_scores > 1)

        return _create_square_spec(model.side, forward_member, members=[member])

    def forward(x: Tensor) -> Outputs:
        outputs = (classify_and_score(network, x) for network in members.values())
        member_probabilities, outlier_scores = zip(*outputs, strict=True)
        is_unfamiliar = vote.compute_weighted_mean(*outlier_scores) > 1
        probabilities = vote(*member_probabilities).exp()
        one_hot = _to_float(probabilities == _row_max(probabilities))
        dissents = (_to_float(_row_max(p * one_hot) < _row_max(p)) for p in member_probabilities)
        is_disputed = vote.compute_weighted_mean(*dissents) >= weather.DISSENT_THRESHOLD - 5e-7
        return _create_outputs(probabilities, is_disputed, is_unfamiliar)

    return _create_square_spec(model.side, forward, members=[*members])


def _create_outputs(probabilities: Tensor, *unsure_masks: Tensor) -> Outputs:
    """Return a classifier's outputs. `unsure` is `is_low_confidence`, or any mask [N, 1]."""
    is_low = _row_max(probabilities) < (1 / probabilities.shape[1] + 1) / 2
    is_unsure = sum(map(_to_float, unsure_masks), _to_float(is_low)) > 0
    return {"probabilities": probabilities, "unsure": is_unsure.reshape(-1)}


def _row_max(scores: Tensor) -> Tensor:
    """Return each row's maximum as [N, 1], since OpenCV compares 1-D tensors incorrectly."""
    return scores.amax(1, keepdim=True)


def _to_float(mask: Tensor) -> Tensor:
    """Return the boolean `mask` as float32 zeros and ones."""
    return mask.astype(np.float32)


def _create_square_spec(side: int, forward: Forward, **extra: Any) -> ExportSpec:
    """Return the spec of a model whose images are stretched to a square, with `extra` metadata."""
    metadata = {**extra, "preprocessing": _describe_preprocessing((side, side), "stretch")}
    return ExportSpec(forward, (side, side, 3), metadata)


def _create_embedding_spec(model: Model) -> ExportSpec:
    """Return the spec of DINOv2 or of SigLIP's image encoder."""
    network, size = model.network, (model.side, model.side)
    preprocessing = _describe_preprocessing(size, "stretch", filter="bicubic")
    if isinstance(network, Dinov2):
        preprocessing |= {"resize": "center-crop", "short_side": network.resize_side}
    metadata = {"preprocessing": preprocessing}
    return ExportSpec(lambda x: {"embedding": network(x)}, (*size, 3), metadata)


def _create_detr_spec(network: Detr) -> ExportSpec:
    """Return the spec of DETR, whose input has any size and whose boxes are fractions of it."""
    metadata = {
        "preprocessing": _describe_preprocessing((network.max_side, network.side), "short-side"),
        "suppression": _describe_nms(DETR_CONFIDENCE),
    }
    shape = Free("height"), Free("width"), 3
    return ExportSpec(
        lambda x: {"relative_boxes": network.decode_boxes(network(x))}, shape, metadata
    )


def _describe_nms(confidence: float) -> dict[str, float]:
    """Return the constants of the NMS that `predict` applies to the graph's boxes."""
    max_count = predictor.MAX_DETECTIONS_PER_VIEW
    return {"confidence": confidence, "overlap": NMS_IOU_THRESHOLD, "most": max_count}


def _create_detector_spec(model: Model, tile: int | None) -> ExportSpec:
    """Return the spec of a detector. Its input size is dynamic if it tiles, and otherwise fixed."""
    network = predictor.get_detector(model)
    config = predictor.get_tiling(model).with_tile_size(tile)
    tiling_constants = {
        "scale": config.scale,
        "stride": network.stride,
        "shrink": tiling.SCALE_SNAP_RATIO,
        "longest": tiling.MAX_INPUT_SIDE,
        "shared": tiling.MIN_TILE_OVERLAP,
        "slack": tiling.EDGE_TOLERANCE,
        "near": tiling.SEAM_MARGIN,
        "doubt": tiling.SCALE_TOLERANCE,
        "roomy": tiling.MAX_OBJECT_FRACTION,
        "within": tiling.MIN_CONTAINED_FRACTION,
        "search": _describe_scale_search(model) if tile is None else None,
    }
    metadata = {
        "preprocessing": _describe_preprocessing(config.size, config.resize, fill=PADDING_COLOR),
        "suppression": _describe_nms(predictor.DEFAULT_CONFIDENCE),
        "tiling": tiling_constants if config.scale else None,
    }
    dynamic_size = Free("height", network.stride), Free("width", network.stride)
    shape = *(dynamic_size if config.scale else config.size[::-1]), 3
    return ExportSpec(lambda x: {"boxes": decode_boxes(network, x)}, shape, metadata)


def _describe_scale_search(model: Model) -> dict[str, float] | None:
    """Return the constants with which `predict` chooses an image's scale."""
    if not (sizes := predictor.get_training_sizes(model)):
        return None
    return {
        **to_record(sizes),
        "confidence": scale_selection.EVIDENCE_THRESHOLD,
        "scene_std_ratio": scale_selection.SCENE_STD_RATIO,
        "min_log_std": scale_selection.MIN_LOG_STD,
        "default_weight": scale_selection.DEFAULT_WEIGHT,
        "same_view_weight": scale_selection.SAME_VIEW_WEIGHT,
        "small_object_ratio": scale_selection.SMALL_OBJECT_RATIO,
        "min_tile": tiling.MIN_TILE_SIZE,
        "max_extra_views": scale_selection.MAX_EXTRA_VIEWS,
        "rival_margin": scale_selection.RIVAL_MARGIN,
    }


def _describe_preprocessing(size: tiling.Size, resize: str, **extra: Any) -> dict[str, Any]:
    """Return the metadata that tells a client how to turn an image into the graph's input."""
    pixels = {"layout": "NHWC", "colours": "RGB", "range": [0, 255]}
    resizing = {"size": size, "resize": resize, "filter": "bilinear", "antialias": True}
    return pixels | resizing | extra
