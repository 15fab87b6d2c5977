"""DETR in `detect`, `info` and `export`, with a tiny random checkpoint."""

import json

import numpy as np
import pytest
from PIL import Image

from scratchnet import models
from scratchnet.detection.predictor import Finder, load_model
from scratchnet_apps.demo import synthetic
from tests.backends.closeness import assert_close
from tests.emulator import create_emulated_backend
from tests.models.checkpoints import narrow_resnets, read_photograph, write_checkpoint

CONFIDENCE = 0.01


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    with narrow_resnets():
        yield write_checkpoint(tmp_path_factory.mktemp("detr"), "detr")


@pytest.fixture
def photograph(tmp_path):
    read_photograph().save(path := tmp_path / "photo.png")
    return path


def to_rows(boxes):
    return np.column_stack([boxes.xyxy, boxes.confidences, boxes.labels])


def test_predict_gives_the_networks_top_box_in_the_images_pixels(
    run_command, checkpoint, photograph, tmp_path
):
    arguments = "detect", "predict", photograph, "--model", checkpoint, "--json"
    result = json.loads(run_command(*arguments, "--confidence", CONFIDENCE).out)
    network = models.from_pretrained(checkpoint)
    [rows] = network.decode_boxes(network(network.preprocess([read_photograph()]))).numpy()
    *corners, score, index = rows[rows[:, 4].argmax()]
    box = result["boxes"][0]
    assert (result["tile"], box["label"]) == (0, network.class_names[int(index)])
    assert_close(box["xyxy"], np.clip(corners, 0, 1) * [512, 600, 512, 600], 1e-4)
    assert box["confidence"] == pytest.approx(score, abs=1e-4)


def test_the_default_confidence_is_detrs(checkpoint):
    assert Finder(load_model(checkpoint)).confidence == 0.9


def test_a_panorama_is_tiled_and_the_tile_size_reproduces_it(checkpoint):
    model, panorama = load_model(checkpoint), read_photograph().resize((300, 80))
    boxes, tile = Finder(model, CONFIDENCE).detect(panorama)
    assert tile == 80
    assert len(boxes) > len(Finder(model, CONFIDENCE, tile=0)(panorama))
    assert np.array_equal(to_rows(Finder(model, CONFIDENCE, tile)(panorama)), to_rows(boxes))


def test_the_emulator_finds_the_same_boxes(checkpoint):
    image, gpu = read_photograph().resize((40, 24)), create_emulated_backend(mixed=False)
    expected = to_rows(Finder(load_model(checkpoint), CONFIDENCE, tile=64)(image))
    finder = Finder(load_model(checkpoint, gpu), CONFIDENCE, tile=64)
    assert_close(to_rows(finder(image)), expected, 1e-4)


def test_eval_matches_classes_by_name_and_uses_detrs_confidence(
    run_command, checkpoint, photograph, tmp_path
):
    boxes = Finder(model := load_model(checkpoint), CONFIDENCE)(read_photograph())
    (left, top, right, bottom), name = boxes.xyxy[0], model.classes[boxes.labels[0]].name
    box = (left + right) / 1024, (top + bottom) / 1200, (right - left) / 512, (bottom - top) / 600
    photograph.with_suffix(".txt").write_text("1 {} {} {} {}\n".format(*box))
    (tmp_path / "classes.txt").write_text(f"unused\n{name}\n")
    arguments = "detect", "eval", tmp_path, "--model", checkpoint, "--json"
    result = json.loads(run_command(*arguments, "--report", report := tmp_path / "r.html").out)
    assert result["classes"][name]["map50"] == 1
    assert 0.25 < boxes.confidences[0] < 0.9
    assert result["recall"] == 0
    assert "1 of 1 have an error at confidence 0.9." in report.read_text()


def test_info_lists_the_labeled_classes(run_command, checkpoint):
    description = json.loads(run_command("info", checkpoint, "--json").out)
    assert [entry["name"] for entry in description["classes"]] == ["car", "bus", "person"]
    assert description["layers"][-1]["shape"] == [7, 4 + 5 + 1]


def test_fine_tuning_and_an_embedding_model_are_refused(run_command, checkpoint, tmp_path):
    synthetic.write_street_dataset(data := tmp_path / "data", {"train": 1}, (64, 64))
    result = run_command("detect", "train", data, "--from", checkpoint, "--out", tmp_path / "run")
    assert "DETR can't be fine-tuned" in result.errors[0]
    dinov2 = write_checkpoint(tmp_path / "dinov2", "dinov2")
    result = run_command("detect", "predict", data, "--model", dinov2)
    assert "this model is for embedding" in result.errors[0]


def test_the_export_finds_the_same_boxes_at_any_size(run_command, checkpoint, tmp_path):
    from tests.conformance.onnx_runtime import predict_onnx

    run_command("export", checkpoint, "--out", path := tmp_path / "detr.onnx")
    session, metadata = predict_onnx.load_model(str(path))
    metadata["suppression"]["confidence"] = CONFIDENCE
    finder = Finder(load_model(checkpoint), CONFIDENCE, tile=0)
    for size in (512, 600), (500, 130):
        image = read_photograph().resize(size, Image.Resampling.BILINEAR)
        rows = predict_onnx.find_with_detr(session, metadata, image)
        assert_close(rows, to_rows(finder(image)), 1e-4)


@pytest.mark.parametrize(("options", "expected"), [([], 0.9), (["--confidence", 0.5], 0.5)])
def test_watch_starts_tracks_at_detrs_default_confidence(
    run_command, checkpoint, photograph, tmp_path, options, expected
):
    arguments = "watch", photograph.parent, "--fps", 5, "--detector", checkpoint, "--no-mp4"
    run_command(*arguments, "--out", out := tmp_path.with_suffix(".out"), *options)
    assert json.loads((out / "settings.json").read_text())["options"]["confidence"] == expected
