"""Images unlike the training set: in every command, and for models saved without detectors."""

import importlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from scratchnet import models, nn
from scratchnet.data.images import read_square
from scratchnet_apps.demo.synthetic import write_weather_dataset
from scratchnet_apps.weather.evaluation import evaluate
from scratchnet_apps.weather.inference import has_detectors, load_model, predict, predict_weather
from scratchnet_apps.weather.training import train
from scratchnet_apps.weather.voting import vote
from tests.apps.weather.tiny import ONE_MEMBER, RANDOM_WEIGHTS

BLACK = np.zeros((256, 256, 3), np.uint8)
BLANK_IMAGES = BLACK, BLACK + np.uint8([0, 0, 255]), BLACK + 190
NOISE = np.random.default_rng(0).integers(0, 256, BLACK.shape, np.uint8)
DARK_BARS = BLACK + np.uint8([[40, 0, 40], [0, 40, 0], [40, 0, 0], [0, 0, 0]]).repeat(64, 0)
OUTLIERS = np.stack([*BLANK_IMAGES, DARK_BARS])


def read_images(directory):
    return np.stack([read_square(path, 256) for path in sorted(directory.rglob("*.png"))])


def remove_detectors(path):
    """Rewrite the model at `path` as releases without outlier detection saved it."""
    model = load_model(path)
    members = {name: nn.Sequential(*m.layers) for name, m in model.network.members.items()}
    replace(model, network=models.Ensemble(members, model.network.vote)).save(path)


@pytest.fixture(scope="module")
def old_model_path(weather_run, tmp_path_factory):
    path = shutil.copy(weather_run / "model.safetensors", tmp_path_factory.mktemp("old"))
    remove_detectors(path)
    return path


def test_outliers_are_unfamiliar_and_test_images_are_not(weather_run, roads):
    model = load_model(weather_run)
    assert predict_weather(model, OUTLIERS)[1].all()
    assert not predict_weather(model, read_images(roads / "test"))[1].any()


def test_predict_explain_and_eval_report_an_unfamiliar_image(
    run_command, weather_run, roads, tmp_path
):
    data = shutil.copytree(roads / "test", tmp_path / "data")
    Image.fromarray(DARK_BARS).save(bars := data / "sun" / "bars.png")
    model = load_model(weather_run)
    assert [prediction.unsure for prediction in predict(bars, model)] == [True]
    assert evaluate(data, model).unfamiliar == 1
    arguments = "--model", weather_run, "--out", tmp_path / "maps", "--json"
    reply = run_command("weather", "explain", data / "sun" / "0.png", bars, *arguments)
    lines = [json.loads(line) for line in reply.out.splitlines()]
    assert [line["unfamiliar"] for line in lines] == [False, True] and lines[1]["unsure"]


def test_an_exported_model_is_unsure_of_the_same_images(run_command, weather_run, roads, tmp_path):
    runtime = importlib.import_module("tests.conformance.onnx_runtime")  # skips without ONNX
    shutil.copytree(roads / "test" / "fog", tmp_path / "images")
    for index, image in enumerate(OUTLIERS):
        Image.fromarray(image).save(tmp_path / "images" / f"outlier-{index}.png")
    expected = [
        prediction.unsure for prediction in predict(tmp_path / "images", load_model(weather_run))
    ]
    assert run_command("export", weather_run, "--out", path := tmp_path / "a.onnx").code == 0
    images = read_images(tmp_path / "images")
    assert runtime.run_onnx(path, images)["unsure"].tolist() == expected
    assert runtime.run_in_opencv(path, images, "unsure")[0].ravel().tolist() == expected
    assert not all(expected)


def test_night_is_familiar_only_to_a_model_that_was_trained_on_it(weather_run, tmp_path):
    for seed, (split, count) in enumerate({"train": 12, "val": 4, "test": 3}.items()):
        write_weather_dataset(
            directory := tmp_path / "data" / split, {"fog": count, "sun": count}, seed
        )
        for path in sorted(directory.rglob("*.png"))[:: 1 if split == "test" else 2]:
            Image.open(path).point(lambda value: value // 8).save(path)
    train(tmp_path / "data", tmp_path / "run", epochs=1, **ONE_MEMBER)
    night, model = read_images(tmp_path / "data" / "test"), load_model(tmp_path / "run")
    assert predict_weather(load_model(weather_run), night)[1].all()
    assert not predict_weather(model, night)[1].any()
    assert predict_weather(model, BLACK[None])[1].all()


def test_an_old_model_flags_blank_images_and_names_the_upgrade(run_command, old_model_path, roads):
    is_unfamiliar = predict_weather(load_model(old_model_path), np.stack([NOISE, *OUTLIERS]))[1]
    assert is_unfamiliar.tolist() == [True, True, True, True, False]
    reply = run_command("weather", "predict", roads / "test" / "fog", "--model", old_model_path)
    assert "scratchnet weather vote" in reply.err


# A detector that is fitted to the 12 images of `val` alone may reject a test image, depending on
# which member the rounding of training favors. It must accept those that it was calibrated on.
@pytest.mark.parametrize(("subdirectory", "familiar_split"), [(".", "test"), ("val", "val")])
def test_vote_upgrades_an_old_model(old_model_path, roads, tmp_path, subdirectory, familiar_split):
    vote([old_model_path], roads / subdirectory, tmp_path)
    assert has_detectors(load_model(tmp_path))
    images = np.concatenate([familiar := read_images(roads / familiar_split), BLANK_IMAGES])
    probabilities, is_unfamiliar = predict_weather(load_model(tmp_path), images)
    expected, _ = predict_weather(load_model(old_model_path), images)
    np.testing.assert_allclose(probabilities, expected, atol=1e-6)
    assert is_unfamiliar.tolist() == [False] * len(familiar) + [True] * len(BLANK_IMAGES)


def test_an_old_unfinished_run_resumes_and_gains_detectors(weather_run, roads, tmp_path):
    run = shutil.copytree(weather_run, tmp_path / "run")
    (run / "model.safetensors").unlink()
    for path in run.glob("members/*/model.safetensors"):
        remove_detectors(path)
        assert not has_detectors(load_model(path))
    train(roads, run, weights=RANDOM_WEIGHTS)
    assert (run / "model.safetensors").read_bytes() == (
        weather_run / "model.safetensors"
    ).read_bytes()
