import json
import re
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from scratchnet.optim import Steps
from scratchnet.training.trainer import Recipe, Trainer
from scratchnet_apps.signs import config, training
from scratchnet_apps.signs.inference import load_model
from scratchnet_apps.signs.training import train
from tests.emulator import create_emulated_backend

pytestmark = pytest.mark.usefixtures("tiny_signs")


def test_a_small_dataset_gets_more_epochs_unless_they_are_given(signs, tmp_path, monkeypatch):
    longer = replace(config.PRESETS["default"], min_steps=13)
    monkeypatch.setitem(config.PRESETS, "default", longer)
    assert train(signs, tmp_path / "a").epochs == 5  # of 18 images, in 3 steps
    assert train(signs, tmp_path / "b", epochs=1).epochs == 1


@pytest.mark.parametrize("row", ['{"epoch": 2}', '{"epoch": 2, "loss": "low"}', "[1]", '{"epo'])
def test_a_damaged_line_of_metrics_is_named(row, signs, signs_run, tmp_path):
    path = shutil.copytree(signs_run, tmp_path / "run") / "metrics.jsonl"
    path.write_text(f"{path.read_text().splitlines()[0]}\n{row}\n")
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 2: damaged"):
        train(signs, path.parent, epochs=15)


def test_with_no_validation_every_image_is_trained_on(signs, tmp_path):
    result = train(signs, tmp_path, validation=0, epochs=1)
    assert (result.images, result.validation_accuracy) == (24, None)


def test_a_finished_run_stays_as_it_is_though_the_defaults_change(
    signs, signs_run, tmp_path, read_files, monkeypatch
):
    other = replace(config.PRESETS["default"], genome="2-2-0.1", dropout=0.5)
    monkeypatch.setitem(config.PRESETS, "default", other)
    train(signs, shutil.copytree(signs_run, tmp_path / "run"), epochs=15)
    assert read_files(tmp_path / "run") == read_files(signs_run)


def test_a_run_moves_from_the_cpu_to_a_gpu_and_back(signs, tmp_path, monkeypatch):
    def losses(name):
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line)["loss"] for line in lines]

    def one_epoch(trainer, *args, original=Trainer.epoch):
        if trainer.model.backend.name in devices[-1:]:
            raise KeyboardInterrupt
        devices.append(trainer.model.backend.name)
        return original(trainer, *args)

    devices, gpu = [], create_emulated_backend()
    train(signs, tmp_path / "stayed")
    monkeypatch.setattr(Trainer, "epoch", one_epoch)
    for backend in None, gpu:
        with pytest.raises(KeyboardInterrupt):
            train(signs, tmp_path / "moved", backend=backend)
    train(signs, tmp_path / "moved")
    assert devices == ["cpu", gpu.name, "cpu"]
    assert losses("moved") == pytest.approx(losses("stayed"), rel=1e-2)
    assert Model.load(tmp_path / "moved", gpu).network.backend is gpu


def test_a_finished_runs_model_is_kept_when_its_checkpoint_is_gone(signs, tmp_path):
    first = train(signs, tmp_path)
    (tmp_path / "checkpoint.safetensors").unlink()
    written = (tmp_path / "model.safetensors").stat().st_mtime_ns
    assert train(signs, tmp_path) == replace(first, seconds=0, images_per_second=0)
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == written


@pytest.fixture
def short_finetuning(monkeypatch):
    """Make the tiny default preset count as unmodified, and fine-tune for one step at lr 0."""
    recipe = Recipe(1, Steps(0), batch_size=4, steps_per_epoch=1)
    monkeypatch.setattr(training, "DEFAULT", config.PRESETS["default"])
    monkeypatch.setattr(training, "FINETUNE", replace(config.FINETUNE, recipe=recipe, min_steps=0))


def test_a_small_dataset_starts_from_the_bundled_blocks(signs, tmp_path, short_finetuning):
    assert train(signs, tmp_path, validation=0).images == 24
    *blocks, head_weight, _ = Model.load(tmp_path).network.parameters()
    *expected_blocks, _, _ = load_model().network.parameters()
    assert "GTSRB" in Model.load(tmp_path).details["pretrained"]
    assert "Started from" in (tmp_path / "report.html").read_text()
    assert head_weight.shape[1] == len(Model.load(tmp_path).classes)
    for actual, expected in zip(blocks, expected_blocks, strict=True):
        np.testing.assert_array_equal(actual.data, expected.data)


@pytest.mark.parametrize("options", [{"epochs": 1}, {"batch_size": 8}, {"genome": "4-4-0.1"}])
def test_an_explicit_option_trains_from_scratch(options, signs, tmp_path, short_finetuning):
    assert train(signs, tmp_path, **options).genome != config.BUNDLED.genome


def test_a_run_from_before_finetuning_resumes_as_it_was(
    signs, tmp_path, short_finetuning, monkeypatch
):
    monkeypatch.setattr(training, "MAX_FINETUNE_IMAGES", 17)  # of 18
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "epoch", Mock(side_effect=KeyboardInterrupt))
        train(signs, tmp_path)
    path = tmp_path / "settings.json"
    settings, removed_count = re.subn(r',\s*"pretrained": false', "", path.read_text())
    assert removed_count == 1
    path.write_text(settings)
    monkeypatch.setattr(training, "MAX_FINETUNE_IMAGES", 18)
    train(signs, tmp_path)
    assert Model.load(tmp_path).details == {"genome": config.PRESETS["default"].genome}


def test_finetuning_refuses_another_genome(signs, tmp_path):
    with pytest.raises(InputError, match="needs the bundled model's genome"):
        train(signs, tmp_path / "run", preset="finetune", genome="4-4-0.1")
    assert not (tmp_path / "run").exists()
