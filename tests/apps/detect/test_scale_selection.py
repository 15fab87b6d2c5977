"""The choice of scale, with a detector that was trained on frames of 128×128."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from scratchnet.detection.metrics import compute_detection_metrics
from scratchnet.detection.predictor import Finder, get_training_sizes, load_model
from scratchnet.detection.scale_selection import (
    INFORMATIVE_FRAME_COUNT,
)
from scratchnet.models import Detector
from scratchnet_apps.demo.synthetic import draw_empty_street, draw_frame, write_street_dataset


@pytest.fixture(scope="module")
def model(detector):
    return load_model(detector)


def remove_training_sizes(model):
    return replace(model, details={key: model.details[key] for key in ("variant", "framing")})


def draw_zoomed_frame(rng, zoom, size=(128, 128)):
    image, boxes = draw_frame(rng, size)
    return image.resize([round(side * zoom) for side in size]), boxes.transform(zoom)


@pytest.mark.parametrize(
    ("stores_sizes", "zoom", "size", "count"),
    [
        (True, 0.5, (128, 128), 8),
        (False, 3, (128, 128), 8),
        (False, 0.5, (768, 128), 2),
        (True, 2, (640, 128), 2),
    ],
    ids=["view at 0.5x", "view at 3x", "panorama at 0.5x", "panorama at 2x"],
)
def test_map_at_other_resolutions_is_near_that_of_the_correct_tile_size(
    model, stores_sizes, zoom, size, count
):
    model, rng = model if stores_sizes else remove_training_sizes(model), np.random.default_rng(0)
    images, targets = zip(*(draw_zoomed_frame(rng, zoom, size) for _ in range(count)), strict=True)

    def compute_map50(tile):
        results = Finder(model, 0.05, tile).detect_batch(images)
        return compute_detection_metrics(targets, [boxes for boxes, _ in results], 3).map50

    chosen, correct, unscaled = map(compute_map50, [None, round(128 * zoom), 128])
    assert chosen > correct - 0.05
    assert chosen > unscaled + 0.1


def test_a_wider_camera_of_the_same_height_gets_the_same_view(model, rng):
    assert Finder(model).detect(draw_zoomed_frame(rng, 3, (256, 128))[0]).tile == 384


def test_a_panorama_keeps_the_training_scale(model, rng):
    assert Finder(model).detect(draw_frame(rng, (640, 256))[0]).tile == 128


@pytest.mark.parametrize("zoom", [0.5, 1.5, 4])
def test_the_reported_tile_gives_the_same_boxes_at_any_confidence(model, zoom, rng):
    image, _ = draw_zoomed_frame(rng, zoom, (160, 128))
    tiles = set()
    for confidence in 0.05, 0.6:
        boxes, tile = Finder(model, confidence).detect(image)
        expected = Finder(model, confidence, tile)(image)
        assert len(expected)
        np.testing.assert_allclose(boxes.xyxy, expected.xyxy, atol=1e-6)
        np.testing.assert_allclose(boxes.confidences, expected.confidences, atol=1e-6)
        tiles.add(tile)
    assert len(tiles) == 1


@pytest.mark.parametrize("size", [(128, 128), (128, 72), (384, 384)])
def test_the_search_adds_no_forward_pass_at_or_above_the_training_size(model, size, monkeypatch):
    shapes, detect = [], Detector.detect

    def record_shape(self, x, *arguments):
        shapes.append(x.shape)
        return detect(self, x, *arguments)

    monkeypatch.setattr(Detector, "detect", record_shape)
    image = draw_frame(np.random.default_rng(0))[0].resize(size)
    Finder(model, tile=128)(image)
    expected = shapes.copy()
    Finder(model)(image)
    assert shapes == 2 * expected


def test_a_model_stores_its_training_sizes(model):
    sizes = get_training_sizes(model)
    assert sizes.long_side == 128
    assert 16 < math.exp(sizes.object_log_mean) < 26  # pedestrians are about 16, and buses 32
    assert get_training_sizes(remove_training_sizes(model)).long_side == 128


def test_a_video_frame_of_another_size_gets_its_own_scale(model, rng):
    finder = Finder(model).share_scale((128, 128))
    assert finder.detect(draw_zoomed_frame(rng, 3)[0]).tile == 384
    assert finder.detect(draw_frame(rng)[0]).tile == 128


def test_predict_reports_each_images_own_scale(detector, run_command, rng, tmp_path):
    draw_zoomed_frame(rng, 3)[0].save(tmp_path / "a.png")
    draw_frame(rng, (384, 384))[0].save(tmp_path / "b.png")
    draw_frame(rng)[0].save(tmp_path / "c.png")
    options = "--model", detector, "--json"
    reply = run_command("detect", "predict", tmp_path, *options)
    lines = reply.out.splitlines()
    assert [json.loads(line)["tile"] for line in lines] == [384, 128, 128]
    assert "--tile 384 for 1 image, --tile 128 for 1 image" in reply.err
    assert run_command("detect", "predict", tmp_path / "b.png", *options).out.strip() == lines[1]


def test_eval_reports_the_scale(detector, run_command, tmp_path):
    write_street_dataset(tmp_path, {"test": 3}, seed=7)
    for path in tmp_path.rglob("*.png"):
        Image.open(path).resize((384, 384)).save(path)
    reply = run_command("detect", "eval", tmp_path, "--model", detector, "--json")
    assert json.loads(reply.out)["tiles"] == {"384": 3}
    assert "--tile 384 for 3 images" in reply.err


def test_a_stream_decides_on_moving_objects_and_detects_them_meanwhile(model, rng):
    choices = []
    finder = Finder(model).share_scale((384, 384), lambda search: choices.append(search.tile))
    empty_road = draw_empty_street((128, 128), rng)[0].resize((384, 384))
    for image in empty_road, draw_zoomed_frame(rng, 3)[0]:  # the second stands for parked cars
        finder.detect_batch([image] * (INFORMATIVE_FRAME_COUNT + 1))
    assert finder.get_final_tile_size((384, 384)) is None
    images, targets = zip(*(draw_zoomed_frame(rng, 3) for _ in range(32)), strict=True)
    assert compute_detection_metrics(targets, [*map(finder, images)], 3).map50 > 0.8
    assert choices == [384]
