"""A working directory with small synthetic datasets under the manual's names, and small presets."""

import functools
import shutil
import struct
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from scratchnet.models import PRETRAINED_NAMES, huggingface, pretrained
from scratchnet.optim import WarmCosine
from scratchnet.training.trainer import Recipe
from scratchnet_apps.common.report import Section
from scratchnet_apps.demo import synthetic
from scratchnet_apps.detect import config as detect_config
from scratchnet_apps.detect import training as detect_training
from scratchnet_apps.signs import config as sign_config
from scratchnet_apps.weather import config as weather_config
from scratchnet_apps.weather import distillation
from scratchnet_apps.weather import training as weather_training
from tests.apps.conftest import TRAINING, shrink_signs_presets
from tests.apps.weather.tiny import skip_weather_plots
from tests.models.checkpoints import MODEL_TYPES, write_checkpoint
from tests.models.samples import make_resnet_arrays
from tests.support.manual import ROOT
from tests.support.narrow import patch_narrow_layers

WEATHER = replace(
    weather_config.DEFAULT,
    members=("mpn-cov-resnet18-short", "se-resnet18"),
    recipe=Recipe(1, WarmCosine(1e-3), 8, "adamw"),
    size=32,
    min_steps=0,
)
DARKNET = """[net]
width=64
height=64
[convolutional]
filters=6
size=3
stride=8
pad=1
activation=leaky
[convolutional]
filters=6
size=1
activation=linear
[yolo]
anchors=20,10
classes=1
"""


@pytest.fixture(scope="module", autouse=True)
def tiny_presets(tmp_path_factory):
    """Shrink every preset, and replace the hub with a random ResNet-18 and tiny transformers."""

    @functools.cache
    def create_checkpoint(repository):
        model_type = MODEL_TYPES[PRETRAINED_NAMES.index(repository)]
        return write_checkpoint(tmp_path_factory.mktemp(model_type), model_type)

    save_file(make_resnet_arrays(), weights := tmp_path_factory.mktemp("hub") / "model.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        shrink_signs_presets(patch)
        skip_weather_plots(patch)
        patch.setattr(pretrained, "fetch_hub_file", lambda *_: weights)
        patch.setattr(
            huggingface, "fetch_hub_file", lambda name, file, _: create_checkpoint(name) / file
        )
        patch.setitem(sign_config.PRESETS, "bundled", replace(TRAINING, half=True))
        patch.setitem(weather_config.PRESETS, "default", WEATHER)
        patch.setattr(distillation, "DISTILLATION", replace(WEATHER, members=WEATHER.members[:1]))
        patch.setitem(
            detect_config.PRESETS, "default", replace(detect_config.DEFAULT, sample_budget=1)
        )
        patch.setattr(detect_training, "DEFAULT_SIZE", 64)
        patch.setattr(detect_training, "build_anchor_section", lambda *_: Section("Anchors", []))
        patch.setattr(detect_training, "build_history_sections", lambda *_: [])
        yield


@pytest.fixture(scope="module")
def narrow_networks(tmp_path_factory):
    """Return a context manager that narrows new layers, and the hub's ResNet-18 to match."""
    weights = tmp_path_factory.mktemp("narrow-hub") / "model.safetensors"
    save_file(make_resnet_arrays(base_width=8), weights)

    @contextmanager
    def narrow_networks():
        with pytest.MonkeyPatch.context() as patch:
            patch_narrow_layers(patch)
            patch.setattr(pretrained, "fetch_hub_file", lambda *_: weights)
            yield

    return narrow_networks


@pytest.fixture(scope="module")
def workspace(signs, tmp_path_factory):
    workspace, rng = tmp_path_factory.mktemp("workspace"), np.random.default_rng(0)
    shutil.copytree(ROOT / "examples", workspace / "examples")

    shutil.copytree(signs, workspace / "gtsrb")
    shutil.copytree(signs / "train", workspace / "my-signs")
    with Image.open(next(signs.glob("test/stop/*"))) as photo:
        photo.save(workspace / "photo.jpg")

    for name in "my-frames", "weather":
        synthetic.write_weather_dataset(workspace / name, {"fog": 5, "sun": 5})
    synthetic.write_weather_dataset(workspace / "new", {"fog": 1, "sun": 1}, seed=1)

    for name in "my-boxes", "roads", "highway", "highway-train":
        synthetic.write_street_dataset(
            workspace / name, {"train": 4, "val": 1, "test": 1}, (64, 64)
        )
    synthetic.draw_frame(rng)[0].save(workspace / "frame.jpg")
    synthetic.draw_frame(rng, (400, 64))[0].save(workspace / "panorama.jpg")

    weights = rng.uniform(-0.1, 0.1, 6 * (1 + 27) + 6 * (1 + 6)).astype("<f4")
    (workspace / "yolov3.weights").write_bytes(struct.pack("<3iq", 0, 2, 0, 0) + weights.tobytes())
    (workspace / "yolov3.cfg").write_text(DARKNET)
    (workspace / "coco.names").write_text("car\n")
    (workspace / "det.txt").write_text("1,-1,300,200,40,30,0.9\n2,-1,302,204,40,30,0.8\n")
    return workspace


def train_example_weather(workspace, directory):
    weather_training.train(workspace / "my-frames", directory, members=["se-resnet18", "resnet18"])
    return directory


@pytest.fixture(scope="module")
def example_weather_run(workspace, tmp_path_factory):
    """The run directory of a training on `my-frames`."""
    return train_example_weather(workspace, tmp_path_factory.mktemp("example_weather_run"))


@pytest.fixture(scope="module")
def narrow_weather_run(workspace, narrow_networks, tmp_path_factory):
    """Like `example_weather_run`, but its models load only under `narrow_networks`."""
    with narrow_networks():
        return train_example_weather(workspace, tmp_path_factory.mktemp("narrow_weather_run"))
