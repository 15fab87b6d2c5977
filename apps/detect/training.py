"""Training a detector, from a directory of labeled frames to a run directory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scratchnet import nn
from scratchnet.backends import Backend
from scratchnet.data.classes import abridge_names
from scratchnet.data.frames import FrameSet, FrameSplit, read_frames, split_frames
from scratchnet.detection import mosaic, predictor
from scratchnet.detection.scale_selection import TrainingSizes
from scratchnet.errors import InputError
from scratchnet.modelfile import MODEL_NAME, Model
from scratchnet.models import Detector, YoloLoss
from scratchnet.models.detr import Detr
from scratchnet.models.yolo import MAX_STRIDE
from scratchnet.schema import rename_keys
from scratchnet.training.fitting import FitResult, fit
from scratchnet.training.runs import REPORT_NAME, Run
from scratchnet.training.trainer import Trainer
from scratchnet.watcher import SILENT, Watcher

from ..common.options import hash_file
from ..common.report import build_summary, write_report
from ..common.training import LoadedData, TrainingJob, create_loading_callback, run_training
from . import planning
from .config import CONFIG_TYPES, DEFAULT_SIZE, PRESETS, DetectConfig
from .evaluation import DetectionEvaluator
from .report import build_anchor_section, build_history_sections, build_metrics_sections

MIN_VALIDATION_COUNT = 4  # in a short run, where validating every epoch would take most of the time
MAX_CROPS_PER_VALIDATION_FRAME = 50  # that a long run trains on between two validations
METRIC_NAMES = "validation_map50", "validation_map"
TITLE = "Detector training"


@dataclass(frozen=True)
class DetectTrainingResult:
    """The result of `detect train`. Times cover this call's epochs, with their validation."""

    variant: str
    parameters: int
    epochs: int
    images: int  # per epoch: as many training crops as the frames' area would fill
    seconds: float
    images_per_second: float
    validation_map50: float | None
    validation_map: float | None
    model: str  # the model file's path
    report: str


def train(
    data: Path | str,
    out: Path | str,
    *,
    preset: str = "default",
    variant: str | None = None,
    backbone: str | None = None,
    width: float | None = None,
    weights: Path | str | None = None,
    start: Path | str | None = None,
    size: int | None = None,
    tile: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    validation: float | None = None,
    group_by: str = "auto",
    seed: int = 0,
    backend: Backend | None = None,
    watcher: Watcher = SILENT,
) -> DetectTrainingResult:
    """Train a detector, or resume its run. An option that is None takes the preset's value.

    Args:
        data: A directory of labeled frames, or the file that describes it.
        out: The run directory, which gets the model, the metrics and the report.
        preset: `default` or `paper`.
        variant: The architecture, such as `lean`, `yolov3` or `tiny`.
        backbone: Replaces the variant's backbone.
        width: Multiplies the channels of all layers but a ResNet's.
        weights: A safetensors file for a ResNet backbone or `"random"`, in place of the hub's.
        start: A detector to fine-tune, as for `--from`.
        size: The network's input size in pixels.
        tile: The frame pixels that the input spans, or 0 to resize frames whole. By default it is
            chosen from the frames.
        epochs: Passes over the frames. The default depends on the dataset and the device.
        batch_size: Crops per step.
        validation: The fraction of frames to hold out if `data` has no validation split.
        group_by: Which frames stay in the same split, as for `--group-by`.
        seed: Seeds the split, the anchors, the initial weights and the augmentation.
        backend: The device to train on. The default is the CPU.
        watcher: Receives progress and notes.
    """
    return run_training(DetectTraining(locals()))


class DetectData(NamedTuple):
    """All labeled frames, and their split into training and validation frames."""

    frames: FrameSet
    split: FrameSplit


class DetectTraining(TrainingJob[DetectConfig, DetectData, DetectTrainingResult]):
    """The steps of `detect train`."""

    name, presets, config_types = "detect train", PRESETS, CONFIG_TYPES
    evaluator: DetectionEvaluator | None = None  # of the latest validation

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(rename_keys(arguments, {"start": "from"}))
        options, weights = self.options, self.options["weights"]
        self.base_model = predictor.load_model(options["from"]) if options["from"] else None
        if self.base_model:
            if isinstance(self.base_model.network, Detr):
                raise InputError(
                    f"{options['from']}: DETR can't be fine-tuned; label frames with it by "
                    "`detect predict --save-labels`, and train on those"
                )
            if any(options[name] for name in ("variant", "backbone", "width", "weights")):
                raise InputError(
                    "--from keeps its model's network: give no variant, backbone, width or weights."
                )
            self.config = replace(self.config, variant=str(self.base_model.details.get("variant")))
            self.stride = predictor.get_detector(self.base_model).stride
        else:
            design = planning.resolve_design(self.config, options["backbone"], options["width"])
            self.config = replace(self.config, design=design)
            self.stride = MAX_STRIDE
        self.defaults["size"] = size = self.base_model.side if self.base_model else DEFAULT_SIZE
        self.input_size = planning.check_input_size(options["size"] or size, self.stride)
        self.backbone_weights = planning.find_backbone_weights(self.config.design, weights)
        options["weights"] = weights and hash_file(weights)
        options["from"] = options["from"] and hash_file(Model.locate(options["from"]))

    def load_dataset(self) -> LoadedData[DetectData]:
        frames = read_frames(self.data_path, create_loading_callback(self.watcher))
        splitting = {"seed": self.seed, "group_by": self.options["group_by"]}
        if self.base_model:
            splitting["previous"] = self.base_model.seen, self.base_model.held
        split = split_frames(frames, validation=self.config.validation, **splitting)
        box_count = sum(len(frame.boxes) for frame in split.train)
        names = abridge_names([image_class.name for image_class in frames.classes], 5)
        summary = f"Training: {len(split.train):,} frames with {box_count:,} boxes of {names}"
        return LoadedData(DetectData(frames, split), split.digest, [summary, *split.notes])

    def resolve_config(self) -> DetectConfig:
        """Choose the tiling, crop size, epochs and anchors, and check that a batch fits."""
        (frames, split), config = self.dataset, self.config
        tiling = planning.choose_tiling(config, split.train, self.input_size, self.options["tile"])
        tiling.check_frames(frames.root, (*split.train, *split.validation), self.stride)
        config = replace(config, tiling=tiling)
        crop_size = planning.choose_crop_size(config, split.train, self.stride)
        config = replace(config, crop_size=crop_size)
        if self.options["epochs"] is None:
            epochs = planning.choose_epoch_count(config, split.train, self.backend)
            config = replace(config, recipe=replace(config.recipe, epochs=epochs))
        if not self.base_model:
            anchors = planning.choose_anchors(config, split.train, self.seed)
            config = replace(config, anchors=anchors)
        network = self._create_network(config)
        planning.check_memory(network, crop_size, config.recipe.batch_size, self.backend)
        return config

    def complete_run(self, run: Run) -> DetectTrainingResult:
        if self.backbone_weights:
            self.watcher.note(f"The backbone starts from {self.backbone_weights.origin}")
        fit_result = self.fit_unless_finished(run, self._fit_model, *METRIC_NAMES)
        model = predictor.load_model(model_path := run.directory / MODEL_NAME, self.backend)
        self._write_report(run, model, fit_result)
        last_metrics = (fit_result.history or [{}])[-1]
        return DetectTrainingResult(
            variant=self.config.variant,
            parameters=model.network.count_parameters(),
            epochs=self.config.recipe.epochs,
            images=self._count_crops(),
            seconds=fit_result.seconds,
            images_per_second=fit_result.images_per_second,
            **{name: last_metrics.get(name) for name in METRIC_NAMES},
            model=str(model_path),
            report=str(run.directory / REPORT_NAME),
        )

    def _create_network(self, config: DetectConfig) -> Detector:
        """Return the network before training: a new one, or the base model's with new heads."""
        classes, weights = self.dataset.frames.classes, self.backbone_weights
        with nn.seeded(self.seed):
            if self.base_model:
                return planning.replace_heads(self.base_model, classes, config.spread)
            assert config.design and config.anchors
            return planning.create_network(
                config.design, len(classes), config.anchors, weights, config.frozen_layers
            )

    def _count_crops(self) -> int:
        """Return the number of training crops in one epoch."""
        config = self.config
        assert config.tiling
        return mosaic.count_crops(self.dataset.split.train, config.tiling, config.crop_size)

    def _fit_model(self, run: Run) -> FitResult:
        """Train the epochs that remain in `run`, and save the model."""
        (frames, split), config, tiling = self.dataset, self.config, self.config.tiling
        assert tiling
        network, crop_size = self._create_network(config).to(self.backend), config.crop_size
        frame_sizes = [frame.size for frame in split.train]
        self.watcher.note(f"Frames are {tiling.describe(max(frame_sizes))}")
        pyramid = mosaic.ImagePyramidCache(frames.root, split.train, tiling, self.watcher)
        batches = mosaic.MosaicLoader(
            pyramid, config.mosaic, crop_size, self._count_crops(), self.backend
        )
        loss = YoloLoss(network.priors(crop_size, crop_size), config.objective)
        trainer = Trainer(network, config.recipe, loss)
        sizes = TrainingSizes.from_sizes(frame_sizes, mosaic.compute_box_sizes(split.train, tiling))

        def create_model(trained: nn.Module) -> Model:
            assert isinstance(trained, Detector)
            record = {"seen": split.seen, "held": split.held}
            return predictor.create_detection_model(
                trained, frames.classes, tiling, config.variant, sizes, **record
            )

        def validate(trained: nn.Module) -> dict[str, float]:
            return self._validate(create_model(trained)) if split.validation else {}

        max_interval = MAX_CROPS_PER_VALIDATION_FRAME * len(split.validation) / len(batches)
        interval = math.ceil(min(config.recipe.epochs / MIN_VALIDATION_COUNT, max_interval)) or 1
        fit_result = fit(trainer, batches, validate, run, self.seed, self.watcher, interval)
        create_model(trainer.result).save(run.directory / MODEL_NAME)
        return fit_result

    def _validate(self, model: Model) -> dict[str, float]:
        """Return the mAP of `model` on the validation split, and keep details for the report."""
        frames, split = self.dataset
        self.evaluator = DetectionEvaluator(model, frames.root, split.validation)
        metrics = self.evaluator.metrics
        return dict(zip(METRIC_NAMES, (metrics.map50, metrics.map), strict=True))

    def _write_report(self, run: Run, model: Model, fit_result: FitResult) -> None:
        """Write `report.html`, validating `model` first if this call has not done so."""
        split, tiling = self.dataset.split, predictor.get_tiling(model)
        if split.validation and not self.evaluator:
            self._validate(model)
        evaluator = self.evaluator
        facts = {
            "variant": self.config.variant,
            "options": run.options_summary,
            "parameters": f"{model.network.count_parameters():,}",
            "training frames": f"{len(split.train):,}",
            "validation frames": f"{len(split.validation):,}",
            "frames are": tiling.describe(max(frame.size for frame in split.train)),
            "notes": " · ".join(split.notes),
        }
        heads = predictor.get_detector(model).heads
        anchors = np.concatenate([head.grid.anchors for head in heads])
        sections = [
            build_summary(facts),
            *build_history_sections(fit_result.history),
            *(evaluator.build_sections() if evaluator else build_metrics_sections(None, [], [])),
            build_anchor_section(mosaic.compute_box_sizes(split.train, tiling), anchors),
        ]
        write_report(run.directory / REPORT_NAME, TITLE, sections)
