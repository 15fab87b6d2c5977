"""Every `predict` takes a video."""

import csv
import json

import numpy as np
import pytest

from scratchnet.data.frames import read_frames
from scratchnet.data.video import open_video
from scratchnet.detection.predictor import Finder, load_model
from scratchnet_apps.demo.synthetic import draw_frame
from tests.support.clips import read_video, write_numbered_video, write_video

TIMES = 0, 0.1, 0.5, 0.6, 1.2


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A video, beside a directory of the same frames."""
    directory = tmp_path_factory.mktemp("clip")
    frames = [(time, draw_frame(np.random.default_rng(n))[0]) for n, time in enumerate(TIMES)]
    path = write_video(directory / "clip.mp4", frames)
    (directory / "frames").mkdir()
    for index, (_, image) in enumerate(read_video(path)):
        image.save(directory / "frames" / f"{index}.png")
    return path


def parse_json_lines(result):
    return [*map(json.loads, result.out.splitlines())]


@pytest.mark.parametrize(("app", "model"), [("signs", "signs_run"), ("detect", "detector")])
def test_a_frame_gets_the_same_prediction_as_its_image(run_command, clip, request, app, model):
    arguments = app, "predict", "--model", request.getfixturevalue(model), "--json"
    image_predictions = parse_json_lines(run_command(*arguments, clip.parent / "frames"))
    assert parse_json_lines(run_command(*arguments, clip)) == [
        still | {"path": str(clip), "frame": index, "time": time}
        for index, (still, time) in enumerate(zip(image_predictions, TIMES, strict=True))
    ]
    assert [
        a["frame"] for a in parse_json_lines(run_command(*arguments, clip, "--every", 0.5))
    ] == [
        0,
        2,
        4,
    ]


def test_tables_identify_frames_and_a_damaged_video_affects_no_other(run_command, clip, tmp_path):
    (bad := tmp_path / "bad.mp4").write_bytes(clip.read_bytes()[:3000])
    result = run_command("signs", "predict", bad, clip, "--csv", table := tmp_path / "a.csv")
    rows = [*csv.DictReader(table.read_text("utf-8-sig").splitlines())]
    assert result.code == 1 and "clip.mp4 at 1.20 s" in result.out
    assert [row["frame"] for row in rows] == ["", *"01234"] and "bad.mp4: " in rows[0]["error"]


def test_boxes_are_drawn_as_a_video_and_labels_come_with_their_frames(
    run_command, clip, detector, tmp_path
):
    arguments = "detect", "predict", "--model", detector, "--json"
    for _ in range(2):
        result = run_command(
            *arguments, clip, "--draw", tmp_path / "drawn", "--save-labels", tmp_path / "set"
        )
    assert [time for time, _ in read_video(tmp_path / "drawn/clip.mp4")] == pytest.approx(TIMES)
    boxes = [len(frame.boxes) for frame in read_frames(tmp_path / "set").frames]
    assert (
        boxes == [len(prediction["boxes"]) for prediction in parse_json_lines(result)]
        and sum(boxes) > 10
    )

    for video in clip, tmp_path / "drawn/clip.mp4":
        before = video.read_bytes()
        *frames, last = parse_json_lines(run_command(*arguments, video, "--draw", video.parent))
        assert "overwritten" in last["error"] and len(frames) == len(TIMES)
        assert video.read_bytes() == before


def test_every_frame_of_a_truncated_video_is_predicted_in_order_and_drawn(
    run_command, detector, tmp_path
):
    frames = [(n / 2, draw_frame(np.random.default_rng(n))[0]) for n in range(30)]
    path = write_video(tmp_path / "cut.mp4", frames, options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    arguments = (
        "detect",
        "predict",
        path,
        "--model",
        detector,
        "--json",
        "--draw",
        tmp_path / "drawn",
    )
    *actual, last = parse_json_lines(run_command(*arguments))
    readable = [frame.index for frame in open_video(path).frames if frame.load_image]
    assert [prediction["frame"] for prediction in actual] == readable and 4 < len(readable) < 30
    assert "truncated or damaged" in last["error"]
    assert len(read_video(tmp_path / "drawn/cut.mp4")) == len(readable)


def test_batched_frames_get_the_same_boxes_as_single_frames(detector):
    finder = Finder(load_model(detector))
    frames = [draw_frame(np.random.default_rng(seed), (200, 128))[0] for seed in range(3)]
    results = finder.detect_batch(frames)
    for (batched, _), expected in zip(results, map(finder, frames), strict=True):
        assert len(expected) and batched.labels.tolist() == expected.labels.tolist()
        assert batched.xyxy == pytest.approx(expected.xyxy, abs=1e-2)


@pytest.mark.parametrize(("app", "model"), [("signs", "signs_run"), ("detect", "detector")])
def test_a_video_with_no_frame_rate_has_times_only_with_fps(
    run_command, request, tmp_path, app, model
):
    path = write_numbered_video(tmp_path / "a.mjpeg", 3, "mjpeg")
    arguments = app, "predict", path, "--model", request.getfixturevalue(model)
    assert [
        prediction["time"] for prediction in parse_json_lines(run_command(*arguments, "--json"))
    ] == [None] * 3
    assert "a.mjpeg at frame 2" in run_command(*arguments).out
    assert "--fps" in parse_json_lines(run_command(*arguments, "--json", "--every", 1))[0]["error"]
    result = run_command(*arguments, "--json", "--every", 1, "--fps", 2)
    assert [
        (prediction["frame"], prediction["time"]) for prediction in parse_json_lines(result)
    ] == [(0, 0), (2, 1)]


def test_frames_after_a_damaged_part_are_predicted_before_the_error(run_command, tmp_path):
    path = write_numbered_video(tmp_path / "a.mp4", 80, options={"movflags": "faststart"})
    content = np.fromfile(path, np.uint8)
    content[len(content) // 4 : len(content) * 3 // 4] = 0
    content.tofile(path)
    *frames, last = parse_json_lines(run_command("signs", "predict", path, "--json", "--every", 1))
    assert frames[-1]["time"] == 7 and "damaged after 1.0 seconds" in last["error"]
