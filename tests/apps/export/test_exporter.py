"""The example ONNX client gives the same predictions on exported classifiers as `predict`."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from scratchnet import models, nn
from scratchnet.data.images import read_square
from scratchnet.modelfile import Model
from scratchnet.training.scoring import classify
from scratchnet_apps.export.exporter import export_model
from scratchnet_apps.signs import inference as signs_classifier
from scratchnet_apps.weather import inference as weather
from tests.apps.weather.reference import classify_with_each_member
from tests.conformance.onnx_runtime import predict_onnx, run_in_opencv, run_onnx
from tests.models.samples import make_images
from tests.models.test_saving import make_classes


@pytest.fixture(scope="module")
def photos(signs, tmp_path_factory):
    """Synthetic signs and color patches, in each format that is decoded differently."""
    directory, (exif := Image.Exif())[0x0112] = tmp_path_factory.mktemp("photos"), 6
    sources = [Image.open(path) for path in sorted(signs.rglob("*.png"))[::5]]
    sources += map(Image.fromarray, np.uint8(make_images(70, 6) * 255))
    for index, image in enumerate(sources):
        image.save(directory / f"{index}.png")
    sign = sources[0].convert("RGB")
    sign.resize((701, 523)).save(directory / "large.jpg")
    sign.resize((2101, 2303)).rotate(90, expand=True).save(directory / "turned.jpg", exif=exif)
    sign.convert("L").save(directory / "grey.png")
    sign.putalpha(Image.linear_gradient("L").resize(sign.size))
    sign.save(directory / "clear.png")
    return directory


def assert_classifies_as_predict(path, predictions):
    assert {prediction.unsure for prediction in predictions} == {False, True}
    session, metadata = predict_onnx.load_model(path)
    for prediction in predictions:
        entry, confidence, unsure = predict_onnx.classify(session, metadata, prediction.path)
        assert (entry["id"], entry["name"], unsure) == (
            prediction.class_id,
            prediction.label,
            prediction.unsure,
        )
        assert confidence == pytest.approx(prediction.confidence, abs=1e-4)


@pytest.mark.parametrize("zooms", [None, (1,), (0.5, 2)], ids=str)
def test_an_exported_sign_model_matches_predict(zooms, photos, tmp_path):
    model = signs_classifier.load_model()
    (model := replace(model, zooms=zooms or model.zooms)).save(tmp_path / "model")
    export_model(tmp_path / "model", path := tmp_path / "a.onnx")
    assert_classifies_as_predict(path, [*signs_classifier.predict(photos, model)])

    pixels = np.stack([read_square(photo, model.side) for photo in photos.iterdir()])
    expected = classify(model.network, pixels, zooms=model.zooms)
    assert np.abs(run_onnx(path, pixels)["probabilities"] - expected).max() <= 1e-4
    assert np.abs(run_in_opencv(path, pixels, "probabilities")[0] - expected).max() <= 1e-4


def save_ensemble(path, rule):
    """Save and load an ensemble of four confident members that often disagree."""
    with nn.seeded(0):
        members = {
            name: nn.Sequential(
                nn.Resize(4, fraction), nn.Standardize(), nn.Flatten(), nn.Linear(48, 3)
            )
            for name, fraction in zip("abcd", (1, 1, 0.875, 0.9), strict=True)
        }
    for member in members.values():
        member.layers[-1].weight.data *= 4
        member.layers[-1].bias.data[0] = 3.5
    vote = models.Vote(rule, [0.25] * 4 if rule == "A" else [0.5, 0.25, 0.15, 0.1], temperature=0.6)
    details = {"starts": dict.fromkeys(members, "")}
    Model(models.Ensemble(members, vote), make_classes(3), 256, "weather", details).save(path)
    return weather.load_model(path)


@pytest.mark.parametrize("rule", models.ensemble.RULES)
def test_an_exported_ensemble_matches_predict(rule, photos, rng, tmp_path):
    model = save_ensemble(tmp_path / "model", rule)
    export_model(tmp_path / "model", path := tmp_path / "a.onnx")
    assert_classifies_as_predict(path, [*weather.predict(photos, model)])

    # Blocks of 4 × 4 pixels, since finer noise counts as blank.
    pixels = rng.integers(0, 256, (60, 64, 64, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    expected, unsure = weather.compute_vote(
        model.network.vote, classify_with_each_member(model.network, pixels)
    )
    assert 5 < unsure.sum() < 55
    for actual in (
        run_onnx(path, pixels).values(),
        run_in_opencv(path, pixels, "probabilities", "unsure"),
    ):
        probabilities, is_unsure = actual
        assert np.abs(probabilities - expected).max() <= 1e-4
        assert np.array_equal(is_unsure.ravel(), unsure)


def test_an_exported_member_gives_its_own_probabilities(run_command, rng, tmp_path):
    model, path = save_ensemble(tmp_path / "model", "G"), tmp_path / "a.onnx"
    assert run_command("export", tmp_path / "model", "--member", "c", "--out", path).code == 0
    pixels = rng.integers(0, 256, (5, 256, 256, 3), np.uint8)
    expected = weather.run_member(model.network.members["c"], pixels).probabilities
    assert np.abs(run_onnx(path, pixels)["probabilities"] - expected).max() <= 1e-4
    (line,) = run_command("export", tmp_path / "model", "--member", "e", "--out", path).errors
    assert "give a, b, c, d" in line


def test_the_command_shows_what_it_wrote(run_command, tmp_path):
    result = run_command("export", "--out", path := tmp_path / "a.onnx", "--json")
    assert json.loads(result.out) == {
        "path": str(path),
        "opset": 13,
        "bytes": path.stat().st_size,
        "inputs": {"pixels": "uint8 [batch, 32, 32, 3]"},
        "outputs": {"probabilities": "float32 [batch, 43]", "unsure": "bool [batch]"},
    }


def test_bad_input_gets_one_line_and_the_model_is_never_overwritten(run_command, tmp_path):
    signs_classifier.load_model().save(model := tmp_path / "model")
    before, out = model.read_bytes(), tmp_path / "a.onnx"
    for arguments, message in (
        ([model, "--out", model], "would be written over"),
        ([tmp_path / "none", "--out", out], "no such model"),
        ([model, "--out", out, "--member", "a"], "--member is for weather models"),
        ([model, "--out", out, "--tile", 0], "--tile is for detection models"),
    ):
        (line,) = run_command("export", *arguments).errors
        assert message in line
    assert ([*tmp_path.iterdir()], model.read_bytes()) == ([model], before)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_the_example_rejects_an_image_that_it_would_clip(dtype, tmp_path):
    Image.fromarray(np.full((4, 4), 3000, dtype)).save(tmp_path / "deep.tif")
    with Image.open(tmp_path / "deep.tif") as image, pytest.raises(ValueError, match="8 bits"):
        predict_onnx.convert_to_rgb(image)
