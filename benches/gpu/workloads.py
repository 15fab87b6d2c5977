"""The workloads that are timed on a GPU, counted on the emulator and run on the stubbed driver.

Training goes through `Trainer.epoch` and the apps' own batch sources, on synthetic images.
"""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benches import detectors
from benches.gpu.harness import Callback, Runner, create_runner
from scratchnet import Tensor, models, nn, no_grad
from scratchnet.backends import Backend
from scratchnet.cuda_graph import GraphRunner
from scratchnet.data.augment import Augmentation
from scratchnet.data.batches import NO_CLASS, ImageBatches
from scratchnet.data.frames import Frame
from scratchnet.detection.mosaic import ImagePyramidCache, MosaicLoader
from scratchnet.models.dinov2 import Dinov2
from scratchnet.nn import init
from scratchnet.training.trainer import BatchSource, Recipe, Trainer
from scratchnet.watcher import SILENT
from scratchnet_apps.demo.synthetic import draw_frame
from scratchnet_apps.detect import config as detect_presets
from scratchnet_apps.detect import planning
from scratchnet_apps.detect.planning import create_network
from scratchnet_apps.signs import config as sign_presets
from scratchnet_apps.signs import genome
from scratchnet_apps.signs.evolution import sample_genomes
from scratchnet_apps.signs.genome import build_network
from scratchnet_apps.weather import config as weather_presets
from scratchnet_apps.weather.finetuning import get_input_size

SIGN_CLASS_COUNT, SIGN_IMAGE_COUNT = 43, 35_279  # GTSRB's, without the validation images
WEATHER_CLASS_COUNT, WEATHER_IMAGE_COUNT = 6, 1024
FRAME_COUNT = 32
POPULATION_SIZE = 8  # of the paper's 20: as many as train concurrently
TINY_GENOME, TINY_BATCH_SIZE, TINY_SIDE = "2-2-0.1-0.1-0.1", 2, 64
VIT_BATCH_SIZE, VIT_PATCH_SIZE, VIT_SIDE = 64, 16, 224
TINY_VIT = {"width": 32, "depth": 2, "head_count": 2, "mlp_width": 64}
TINY_MEMBER_SIDES = {"alexnet": 223, "inception-v3": 75}


@dataclass
class Training:
    """A training step, from sampling its batch to updating the weights."""

    network: nn.Module
    recipe: Recipe
    image_count: int  # in the data set

    def create_trainer(self, backend: Backend) -> Trainer:
        return Trainer(self.network.to(backend), self.recipe)

    def create_batches(self, backend: Backend) -> BatchSource:
        raise NotImplementedError

    def create_runner(self, backend: Backend) -> Runner:
        batches = self.create_batches(backend)
        return functools.partial(run_epoch, self.create_trainer(backend), batches)


def run_epoch(trainer: Trainer, batches: BatchSource, step_count: int, on_step: Callback) -> None:
    """Train for an epoch of `step_count` steps, calling `on_step` after each."""
    trainer.recipe = dataclasses.replace(trainer.recipe, steps_per_epoch=step_count)
    trainer.epoch(batches, 0, 0, on_step)


@dataclass
class ClassifierTraining(Training):
    image_side: int
    class_count: int
    side: int  # of the network's input
    augmentation: Augmentation
    label_smoothing: float
    negative_fraction: float = 0

    def create_dataset(self) -> tuple[np.ndarray, np.ndarray]:
        """Return uint8 images [N, H, W, 3] and their labels."""
        rng, shape = np.random.default_rng(0), (self.image_side, self.image_side, 3)
        content = bytearray(rng.bytes(self.image_count * math.prod(shape)))
        labels = rng.integers(self.class_count, size=self.image_count)
        if self.negative_fraction:
            labels[::25] = NO_CLASS
        return np.frombuffer(content, np.uint8).reshape(-1, *shape), labels

    def create_batches(self, backend: Backend) -> BatchSource:
        return ImageBatches(
            *self.create_dataset(), self.class_count, backend, self.augmentation,
            self.label_smoothing, self.negative_fraction, side=self.side,
        )  # fmt: skip


@dataclass
class DetectorTraining(Training):
    network: models.Detector
    config: detect_presets.DetectConfig  # with its tiling and crop size resolved
    pixels: np.ndarray  # uint8 [N, H, W, 3]
    frames: list[Frame]
    directory: tempfile.TemporaryDirectory[str]  # of the frames' image files

    def create_trainer(self, backend: Backend) -> Trainer:
        priors = self.network.to(backend).priors(self.config.crop_size, self.config.crop_size)
        return Trainer(self.network, self.recipe, models.YoloLoss(priors, self.config.objective))

    def create_batches(self, backend: Backend) -> BatchSource:
        config, frames = self.config, self.frames[: self.image_count]
        pyramid = ImagePyramidCache(Path(self.directory.name), frames, config.tiling, SILENT)
        return MosaicLoader(pyramid, config.mosaic, config.crop_size, len(frames), backend)


@dataclass
class Detection:
    """From one float32 image on the device to its boxes, after NMS, on the host."""

    network: models.Detector
    image: np.ndarray  # [1, side, side, 3]

    def create_runner(self, backend: Backend) -> Runner:
        network, graph_runner = nn.fold(self.network.to(backend)), GraphRunner()
        image = Tensor(self.image, backend=backend)
        owners = network, network.priors(*self.image.shape[1:3])
        return create_runner(lambda: graph_runner(network.detect, image, owners=owners).numpy())


@dataclass
class FeatureExtraction:
    """From float32 images on the device to a folded transformer's class tokens on the host."""

    network: Dinov2
    images: np.ndarray  # [N, side, side, 3]

    def create_runner(self, backend: Backend) -> Runner:
        network, graph_runner = nn.fold(self.network.to(backend)), GraphRunner()
        images = Tensor(self.images, backend=backend)
        extract = no_grad()(lambda: graph_runner(network, images, owners=[network]).numpy())
        return create_runner(extract)


@dataclass
class CovariancePooling:
    """The exact square root of the covariance, forward and backward, in float32."""

    features: np.ndarray  # [N, H, W, C]
    grad_output: np.ndarray  # [N, C (C + 1) / 2]

    def create_runner(self, backend: Backend) -> Runner:
        layer, graph_runner = nn.CovariancePool(), GraphRunner()
        features, grad_output = (
            Tensor(array, backend=backend) for array in (self.features, self.grad_output)
        )

        def compute_gradient(features: Tensor) -> Tensor:
            leaf = Tensor(features.data, True, backend)
            layer(leaf).backward(grad_output.data)
            return leaf.grad

        return create_runner(lambda: graph_runner(compute_gradient, features, owners=[layer]))


@dataclass
class Generation:
    """Random networks of the paper's search, trained concurrently. A step is one step of each."""

    candidates: list[ClassifierTraining]


type Workload = Training | Detection | FeatureExtraction | CovariancePooling | Generation


def _resize_recipe(recipe: Recipe, tiny: bool) -> Recipe:
    """Return `recipe` with 100 epochs, so that the first learning rates suit random labels."""
    recipe = dataclasses.replace(recipe, epochs=100)
    return recipe.with_batch_size(TINY_BATCH_SIZE) if tiny else recipe


def _freeze_layers(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        layer.freeze()


def create_sign_training(config: sign_presets.SignsConfig, tiny: bool) -> ClassifierTraining:
    genes = genome.parse_genome(TINY_GENOME if tiny else config.genome)
    network = build_network(genes, SIGN_CLASS_COUNT, config.dropout, config.standardize)
    image_count, side = 8 if tiny else SIGN_IMAGE_COUNT, genome.IMAGE_SIZE
    return ClassifierTraining(
        network, _resize_recipe(config.recipe, tiny), image_count, side, SIGN_CLASS_COUNT, side,
        config.augmentation, config.label_smoothing, config.negative_fraction,
    )  # fmt: skip


def create_member_training(name: str, tiny: bool) -> ClassifierTraining:
    """Return weather member `name`, with the default preset if it is in that, else the paper's."""
    is_default = name in weather_presets.DEFAULT.members
    config = weather_presets.DEFAULT if is_default else weather_presets.PAPER
    network = models.build(name, WEATHER_CLASS_COUNT)
    _freeze_layers(network.stages[: config.frozen_stages])
    side = TINY_MEMBER_SIDES.get(name, 32) if tiny else get_input_size(network, config)
    image_count = 4 if tiny else WEATHER_IMAGE_COUNT
    return ClassifierTraining(
        network, _resize_recipe(config.recipe, tiny), image_count, weather_presets.IMAGE_SIZE,
        WEATHER_CLASS_COUNT, side, config.augmentation, config.label_smoothing,
    )  # fmt: skip


def create_detector_training(
    config: detect_presets.DetectConfig, batch_size: int, tiny: bool
) -> DetectorTraining:
    side = TINY_SIDE if tiny else detect_presets.DEFAULT_SIZE
    rng, directory = np.random.default_rng(0), tempfile.TemporaryDirectory()
    frames, images = [], []
    for index in range(FRAME_COUNT):
        image, boxes = draw_frame(rng, (side, side))
        image.save(Path(directory.name, f"{index}.png"), compress_level=1)
        frames.append(Frame(f"{index}.png", image.size, boxes, "train"))
        images.append(image)
    config = dataclasses.replace(config, tiling=planning.choose_tiling(config, frames, side, None))
    design = planning.resolve_design(config, None, 1 / 32 if tiny else None)
    anchors = planning.choose_anchors(dataclasses.replace(config, design=design), frames, 0)
    network = create_network(design, detectors.CLASS_COUNT, anchors, None, 0)
    if design.backbone in models.NAMES:  # as when it starts from pretrained weights
        _freeze_layers(network.layers[: config.frozen_layers])
    config = dataclasses.replace(
        config, crop_size=planning.choose_crop_size(config, frames, network.stride)
    )
    recipe = _resize_recipe(config.recipe.with_batch_size(batch_size), tiny)
    return DetectorTraining(
        network, recipe, FRAME_COUNT, config, np.stack(images), frames, directory
    )


def create_detection(variant: str, tiny: bool) -> Detection:
    side, width = (TINY_SIDE, 1 / 32) if tiny else (detect_presets.DEFAULT_SIZE, 1)
    design = dataclasses.replace(detect_presets.VARIANTS[variant].design, width=width)
    image = np.random.default_rng(0).random((1, side, side, 3), np.float32)
    return Detection(
        create_network(design, detectors.CLASS_COUNT, detectors.ANCHORS, None, 0), image
    )


def create_vit_training(tiny: bool) -> ClassifierTraining:
    """Return ViT-S/16, trained with AdamW on the weather members' batches."""
    config, side = weather_presets.DEFAULT, 32 if tiny else VIT_SIDE
    sizes = {"patch_size": VIT_PATCH_SIZE, "grid_side": side // VIT_PATCH_SIZE, "side": side}
    backbone = Dinov2(**sizes, **(TINY_VIT if tiny else {}))
    for block in backbone.encoder.blocks:
        block.scales = []
    recipe = dataclasses.replace(config.recipe.with_batch_size(VIT_BATCH_SIZE), optimizer="adamw")
    return ClassifierTraining(
        nn.Sequential(backbone, nn.Linear(backbone.width, WEATHER_CLASS_COUNT)),
        _resize_recipe(recipe, tiny), 4 if tiny else WEATHER_IMAGE_COUNT,
        weather_presets.IMAGE_SIZE, WEATHER_CLASS_COUNT, side, config.augmentation,
        config.label_smoothing,
    )  # fmt: skip


def create_feature_extraction(batch_size: int, tiny: bool) -> FeatureExtraction:
    """Return DINOv2-small with random weights."""
    network = Dinov2(**TINY_VIT, grid_side=3, side=28) if tiny else Dinov2()
    shape = min(batch_size, TINY_BATCH_SIZE) if tiny else batch_size, network.side, network.side, 3
    return FeatureExtraction(network, np.random.default_rng(0).random(shape, np.float32))


def create_covariance_pooling(tiny: bool) -> CovariancePooling:
    batch_size, side, channels = (2, 2, 8) if tiny else (32, 14, 256)
    rng = np.random.default_rng(0)
    features = rng.standard_normal((batch_size, side, side, channels), np.float32).clip(min=0)
    output_shape = batch_size, channels * (channels + 1) // 2
    return CovariancePooling(features, rng.standard_normal(output_shape, np.float32))


def create_generation(tiny: bool) -> Generation:
    search, rng = sign_presets.SEARCH_PRESETS["paper"], np.random.default_rng(0)
    genomes = sample_genomes(2 if tiny else POPULATION_SIZE, search.space, SIGN_CLASS_COUNT, rng)
    configs = (
        dataclasses.replace(search.training, genome=genome.format_genome(g)) for g in genomes
    )
    return Generation([create_sign_training(config, tiny) for config in configs])


FACTORIES: dict[str, Callable[[bool], Workload]] = {
    **{
        f"signs-{name}": functools.partial(create_sign_training, config)
        for name, config in sign_presets.PRESETS.items()
    },
    **{
        f"train-{variant}": functools.partial(
            create_detector_training,
            dataclasses.replace(detect_presets.DEFAULT, variant=variant),
            8,
        )
        for variant in detect_presets.VARIANTS
    },
    "train-darknet53": functools.partial(create_detector_training, detect_presets.PAPER, 16),
    "detect-lean": functools.partial(create_detection, "lean"),
    "detect-darknet53": functools.partial(create_detection, "four-scales"),
    "train-vit": create_vit_training,
    "dinov2-batch-1": functools.partial(create_feature_extraction, 1),
    "dinov2-batch-32": functools.partial(create_feature_extraction, 32),
    "generation": create_generation,
    "covariance": create_covariance_pooling,
    **{name: functools.partial(create_member_training, name) for name in models.NAMES},
}


def create_workload(name: str, tiny: bool = False, *, skip_init: bool = False) -> Workload:
    """Build the workload on the host. With `tiny`, it is small enough for the emulator.

    With `skip_init`, its weights are zeros, which is quicker where no kernel will run.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(init.skip_init() if skip_init else nn.seeded(0))
        if tiny and name in models.NAMES:
            from pytest import MonkeyPatch

            from tests.support.narrow import patch_narrow_layers

            patch_narrow_layers(stack.enter_context(MonkeyPatch.context()))
        workload = FACTORIES[name](tiny)
    if isinstance(workload, Detection) and not skip_init:
        detectors.calibrate_detector(workload.network, workload.image)
    return workload
