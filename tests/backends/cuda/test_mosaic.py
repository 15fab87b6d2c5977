"""A detector's batches on the GPU: the CPU's, resident or streamed, and in the training loop."""

import numpy as np
import pytest
from PIL import Image

from scratchnet import get_backend, models, optim
from scratchnet.backends.cuda import device
from scratchnet.data.boxes import Boxes
from scratchnet.data.frames import Frame
from scratchnet.detection.mosaic import ImagePyramidCache, MosaicConfig, MosaicLoader
from scratchnet.detection.tiling import TilingConfig
from scratchnet.training.trainer import Recipe, Trainer
from scratchnet.watcher import SILENT
from scratchnet_apps.detect.config import DEFAULT, PAPER
from tests.backends.cuda.reference import assert_exact
from tests.backends.cuda.test_detectors import build_detector

MOSAIC_CONFIGS = {
    "default": DEFAULT.mosaic,
    "paper": PAPER.mosaic,
    "unchanged": MosaicConfig(),
    "far mosaics": MosaicConfig(
        mosaic_fraction=1, stretch=0.3, wide_zoom_fraction=0.8, object_fraction=0.5
    ),
}


@pytest.fixture(scope="module")
def pyramid(tmp_path_factory):
    """A wide frame with many boxes, one that is smaller than a crop, and one with no box."""
    directory, rng, frames = tmp_path_factory.mktemp("frames"), np.random.default_rng(0), []
    for index, (size, box_count) in enumerate([((301, 90), 70), ((23, 31), 2), ((64, 70), 0)]):
        pixels = rng.integers(0, 256, (*size[::-1], 3), np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        corners = rng.uniform(0, 0.8, (box_count, 2)) * size
        ends = np.minimum(corners + np.exp(rng.uniform(1, 4.3, corners.shape)), size)
        boxes = Boxes.of(np.hstack([corners, ends]), rng.integers(3, size=box_count))
        frames.append(Frame(f"{index}.png", size, boxes, "train"))
    return ImagePyramidCache(directory, frames, TilingConfig((64, 64), scale=1), SILENT)


def draw_arrays(batches):
    images, targets = zip(
        *([t.numpy() for t in b] for b in batches.draw(3, 5, [7, 1])), strict=True
    )
    return np.concatenate(images), np.concatenate(targets)


@pytest.mark.parametrize("name", MOSAIC_CONFIGS)
def test_the_kernel_samples_the_portable_pieces_and_targets_bit_for_bit(gpu, pyramid, name):
    batches = MosaicLoader(pyramid, MOSAIC_CONFIGS[name], 45, 1, get_backend())
    tables, counters = batches.tables, (np.array([4e9], np.uint32), np.array([3], np.int32))
    expected = batches.backend.sample_mosaics(tables, batches.params, *counters, 150)
    tables = type(tables)(*map(gpu.asarray, tables))
    actual = gpu.sample_mosaics(tables, batches.params, *map(gpu.asarray, counters), 150)
    assert (expected[1][..., 4] >= 0).sum() > 150
    for pair in zip(actual, expected, strict=True):
        assert_exact(gpu, *pair, np.float32)


@pytest.mark.parametrize("name", MOSAIC_CONFIGS)
def test_both_devices_draw_the_same_batches(gpu, pyramid, name):
    (images, targets), (cpu_images, cpu_targets) = (
        draw_arrays(MosaicLoader(pyramid, MOSAIC_CONFIGS[name], 45, 1, backend))
        for backend in (gpu, get_backend())
    )
    np.testing.assert_array_equal(targets, cpu_targets, strict=True)
    # One level in each channel, through a color matrix whose rows' absolute sums are below 3.
    np.testing.assert_allclose(images, cpu_images, rtol=0, atol=3.001 / 255, strict=True)
    assert abs((images - cpu_images).mean()) < 0.02 / 255  # the rounding has no bias


@pytest.mark.parametrize("name", ["default", "far mosaics"])
def test_a_streamed_pyramid_gives_the_bits_of_a_resident_one(gpu, pyramid, name, monkeypatch):
    resident = MosaicLoader(pyramid, MOSAIC_CONFIGS[name], 45, 1, gpu)
    monkeypatch.setattr(device, "MAX_DATASET_FRACTION", 0)
    streamed = MosaicLoader(pyramid, MOSAIC_CONFIGS[name], 45, 1, gpu)
    assert resident.sources and not streamed.sources
    for actual, expected in zip(draw_arrays(streamed), draw_arrays(resident), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def create_trainer(backend):
    design = models.Design("patches", 1 / 4, 2, neck=(32,) * 3, depths=(2, 2), spread=2.5)
    network = build_detector(design, backend)
    loss = models.YoloLoss(network.priors(64, 64), DEFAULT.objective)
    trainer = Trainer(
        network, Recipe(3, optim.WarmCosine(2e-3, 0.1), 3, "sgd", steps_per_epoch=2), loss
    )
    trainer.scaler.scale.data.fill(min(trainer.scaler.scale.item(), 2**8))  # no step is skipped
    return trainer


def train_epochs(trainer, pyramid, epochs):
    batches = MosaicLoader(pyramid, DEFAULT.mosaic, 64, 6, trainer.model.backend)
    return [trainer.epoch(batches, epoch, seed=5) for epoch in epochs]


def test_training_matches_the_cpu_and_resumes_with_the_same_bits(gpu, pyramid, monkeypatch, caplog):
    uninterrupted, interrupted, resumed = (create_trainer(gpu) for _ in range(3))
    losses = train_epochs(uninterrupted, pyramid, range(3))
    cpu_losses = train_epochs(create_trainer(get_backend()), pyramid, range(3))
    np.testing.assert_allclose(losses, cpu_losses, rtol=2e-3)

    train_epochs(interrupted, pyramid, [0])
    resumed.load_state_dict(interrupted.state_dict())
    monkeypatch.setattr(device, "MAX_DATASET_FRACTION", 0)  # as on a GPU that has less free memory
    assert train_epochs(resumed, pyramid, [1, 2]) == losses[1:]
    np.testing.assert_equal(resumed.state_dict(), uninterrupted.state_dict())
    assert "without a CUDA graph" not in caplog.text
