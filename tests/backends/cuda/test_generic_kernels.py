"""No built-in model's captured step or inference uses one of CuPy's generic kernels."""

import collections
import functools
import sys
from pathlib import Path

import numpy as np
import pytest

from scratchnet import Tensor, models, nn, no_grad, optim
from scratchnet.models.dinov2 import Dinov2
from scratchnet.training.trainer import Recipe, Trainer
from scratchnet_apps.detect.config import VARIANTS
from scratchnet_apps.signs.config import PRESETS
from scratchnet_apps.signs.genome import IMAGE_SIZE, build_network, parse_genome
from tests.backends import detections
from tests.backends.cuda.test_members import SIDES
from tests.emulator import arrays, compiler, create_emulated_backend, streams
from tests.support.narrow import patch_narrow_layers

BATCH_SIZE, CLASS_COUNT, DETECTOR_SIDE = 2, 3, 64
MEMSETS = "zeros", "zeros_like"  # CuPy leaves these to the driver
EMULATOR_DIRECTORY = Path(arrays.__file__).parent


@pytest.fixture(scope="module")
def gpu():
    return create_emulated_backend()


@pytest.fixture
def generic_calls(gpu, monkeypatch):
    """Counts of the generic operations in any capture, by call site. No kernel is executed."""
    calls = collections.Counter()

    def record_call(name):
        if streams.get_current_stream().is_capturing() and name not in MEMSETS:
            frame = sys._getframe(1)
            while Path(frame.f_code.co_filename).parent == EMULATOR_DIRECTORY:
                frame = frame.f_back
            file = Path(*Path(frame.f_code.co_filename).parts[-2:])
            calls[f"{name} at {file}:{frame.f_lineno}"] += 1

    monkeypatch.setattr(arrays, "observers", [record_call])
    monkeypatch.setattr(compiler, "launch", lambda *arguments: None)
    return calls


def warm_up_and_capture(gpu, function):
    function()
    gpu.capture_graph(lambda: function().data, [])


def capture_model(gpu, model, side, targets, infer, optimizer, loss=nn.cross_entropy):
    """Capture a training step with weight averaging, and inference, plain and folded."""
    x = Tensor(np.zeros((BATCH_SIZE, side, side, 3), np.float32), backend=gpu)
    trainer = Trainer(model, Recipe(1, optim.Steps(0), optimizer=optimizer, ema_decay=0.9), loss)
    warm_up_and_capture(gpu, functools.partial(trainer._step, x, Tensor(targets, backend=gpu)))
    with no_grad():
        for network in model.eval(), nn.fold(model):
            warm_up_and_capture(gpu, functools.partial(infer, network, x))


def capture_classifier(gpu, model, side, targets, optimizer):
    capture_model(gpu, model.to(gpu), side, targets, lambda net, x: net(x).softmax(), optimizer)


def test_a_generic_kernel_is_reported_with_its_call_site(gpu, generic_calls):
    x = Tensor(np.ones(3, np.float32), backend=gpu)
    warm_up_and_capture(gpu, lambda: (x + 1).abs())
    assert [call.split(":")[0] for call in generic_calls] == ["__abs__ at ops/elementwise.py"]


@pytest.mark.parametrize("preset", PRESETS)
def test_sign_networks_use_no_generic_kernel(gpu, generic_calls, preset):
    config = PRESETS[preset]
    model = build_network(
        parse_genome(config.genome), CLASS_COUNT, config.dropout, config.standardize
    )
    probabilities = np.eye(BATCH_SIZE, CLASS_COUNT, dtype=np.float32)
    capture_classifier(gpu, model, IMAGE_SIZE, probabilities, config.recipe.optimizer)
    assert not generic_calls, dict(generic_calls)


@pytest.mark.parametrize("name", SIDES)
def test_weather_members_use_no_generic_kernel(gpu, generic_calls, monkeypatch, name):
    patch_narrow_layers(monkeypatch)
    model = models.build(name, CLASS_COUNT)
    capture_classifier(gpu, model, SIDES[name], np.arange(BATCH_SIZE), "adamw")
    assert not generic_calls, dict(generic_calls)


def test_a_vision_transformer_uses_no_generic_kernel(gpu, generic_calls):
    backbone = Dinov2(width=16, depth=2, head_count=2, mlp_width=32, grid_side=3, side=28)
    model = nn.Sequential(backbone, nn.Linear(16, CLASS_COUNT))
    capture_classifier(gpu, model, 28, np.arange(BATCH_SIZE), "adamw")
    assert not generic_calls, dict(generic_calls)


@pytest.mark.parametrize(
    "name", {variant.design: name for name, variant in reversed(VARIANTS.items())}.values()
)
def test_detectors_use_no_generic_kernel(gpu, generic_calls, monkeypatch, rng, name):
    patch_narrow_layers(monkeypatch)
    design = VARIANTS[name].design
    anchors = [(4 + index, 5 + index) for index in range(3 * design.scales)]
    resnet = models.build(design.backbone, 1) if design.backbone in models.NAMES else None
    model = models.build_yolo(design, detections.CLASSES, anchors, resnet).to(gpu)
    loss = models.YoloLoss(model.priors(DETECTOR_SIDE, DETECTOR_SIDE), detections.GIOU)
    targets = detections.draw_targets(rng, (3,) * BATCH_SIZE)
    capture_model(gpu, model, DETECTOR_SIDE, targets, models.Detector.detect, "sgd", loss)
    assert not generic_calls, dict(generic_calls)


def test_an_ensemble_that_averages_its_members_uses_no_generic_kernel(
    gpu, generic_calls, monkeypatch
):
    patch_narrow_layers(monkeypatch)
    members = {
        name: nn.Sequential(nn.Resize(side), models.build(name, CLASS_COUNT))
        for name, side in [("resnet18", 32), ("mpn-cov-resnet18", 40)]
    }
    ensemble = models.Ensemble(members, models.Vote("NA", (0.6, 0.4), 1.5)).to(gpu).eval()
    x = Tensor(np.zeros((BATCH_SIZE, 48, 48, 3), np.float32), backend=gpu)
    with no_grad():
        warm_up_and_capture(gpu, functools.partial(ensemble, x))
    assert not generic_calls, dict(generic_calls)
