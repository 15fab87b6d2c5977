"""Whole detectors, through the real trainer and the real launch code."""

import copy

import numpy as np
import pytest

from scratchnet import Tensor, get_backend, models, nn, optim
from scratchnet.cuda_graph import GraphRunner
from scratchnet.detection.darknet import load_weights, read_cfg
from scratchnet.training.trainer import Recipe, Trainer
from tests.apps.detect.darknet_networks import write_cfg, write_random_weights
from tests.backends import detections
from tests.backends.cuda.reference import PORTABLE, assert_exact, draw_normal, randomize_norms
from tests.backends.detections import DARKNET, GIOU
from tests.models.samples import make_images

DESIGNS = {
    "four scales": (
        models.Design("patches", 1 / 4, 4, neck=(64,) * 4, depths=(2,) * 4, spread=2.5),
        GIOU,
    ),
    "spp": (models.Design("tiny", 1 / 16, spp=True), DARKNET),
    "tiny": (models.Design("tiny", 1 / 16, 2, depths=(2, 1)), DARKNET),
}


def build_detector(design, backend):
    anchors = [(4 + 3 * i, 5 + 2 * i) for i in range(3 * design.scales)]
    with nn.seeded(0):
        network = models.build_yolo(design, detections.CLASSES, anchors)
    randomize_norms(network)
    return network.to(backend)


def run_three_steps(network, objective):
    """Return the losses of an eager, a captured and a replayed step, and the flat weight update."""
    backend, rng = network.backend, np.random.default_rng(0)
    loss = models.YoloLoss(network.priors(64, 64), objective)
    trainer = Trainer(network, Recipe(1, optim.Steps(0), 3, "sgd", weight_decay=0), loss)
    trainer.optimizer.set_lr(1e-4)
    trainer.scaler.scale.data.fill(min(trainer.scaler.scale.item(), 2**8))  # so no step is skipped
    before, inputs = network.state_dict(), Tensor(make_images(64, 3), backend=backend)
    all_targets = (
        Tensor(detections.draw_targets(rng, (3, 0, 7)), backend=backend) for _ in range(3)
    )
    losses = [trainer.step(inputs, targets).item() for targets in all_targets]
    after = network.state_dict()
    return losses, np.concatenate(
        [(after[k] - before[k]).ravel() for k in after if "running" not in k]
    )


@pytest.mark.parametrize("name", DESIGNS)
def test_a_detectors_captured_step_matches_the_cpu(gpu, name, caplog):
    design, objective = DESIGNS[name]
    assert_training_matches_the_cpu(build_detector(design, get_backend()), objective, gpu, caplog)


def assert_training_matches_the_cpu(network, objective, gpu, caplog):
    losses, update = run_three_steps(copy.deepcopy(network).to(gpu), objective)
    expected, cpu_update = run_three_steps(network, objective)
    assert "without a CUDA graph" not in caplog.text
    np.testing.assert_allclose(losses, expected, rtol=2e-3)
    assert np.linalg.norm(update - cpu_update) < 0.1 * np.linalg.norm(cpu_update)


def test_a_folded_detector_replays_the_detections_of_the_unfolded_one(gpu, caplog, rng):
    network = build_detector(DESIGNS["four scales"][0], gpu).eval()
    folded, replay = nn.fold(network), GraphRunner()
    for _ in range(3):
        x = Tensor(rng.random((1, 64, 96, 3), np.float32), backend=gpu)
        actual = replay(lambda x: folded.detect(x, 1e-4, 20), x, owners=[folded]).numpy()
        assert actual[..., 4].all()
        np.testing.assert_array_equal(actual, network.detect(x, 1e-4, 20).numpy())
    assert "without a CUDA graph" not in caplog.text


def test_an_imported_networks_layers_train_and_detect_in_a_graph(gpu, caplog, tmp_path):
    """It has Mish, SiLU, channel slices, a bounded head and multi-label NMS."""
    pixels = (255 * make_images(64, 1)).astype(np.uint8)
    network, _ = read_cfg(cfg := write_cfg(tmp_path, "variations", width_divisor=8))
    load_weights(network, write_random_weights(cfg, pixels[0]))
    folded, replay = nn.fold(copy.deepcopy(network).to(gpu)), GraphRunner()
    x = pixels / np.float32(255)
    raw = folded(Tensor(x, backend=gpu)).numpy()
    np.testing.assert_allclose(raw, nn.fold(network)(Tensor(x)).numpy(), atol=0.03)
    expected = PORTABLE.detect_boxes(
        [np.float32(raw)], network.priors(64, 64), 0.25, 0.45, 99, True
    )
    for _ in range(3):
        actual = replay(
            lambda x: folded.detect(x, 0.25, 99), Tensor(x, backend=gpu), owners=[folded]
        )
        np.testing.assert_allclose(actual.numpy(), expected, atol=1e-3)
    assert_training_matches_the_cpu(network, GIOU, gpu, caplog)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("channels", "factor"), [(16, 2), (5, 3)])
def test_upsampling_repeats_each_pixel(gpu, channels, factor, dtype, rng):
    x = draw_normal(rng, (2, 3, 7, channels), dtype)
    expected = np.kron(x, np.ones((1, factor, factor, 1)))
    assert_exact(gpu, gpu.upsample(gpu.asarray(x), factor), expected, dtype)
