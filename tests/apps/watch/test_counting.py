"""Clips whose crossings are known are counted exactly."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

from scratchnet.detection.predictor import load_model
from scratchnet_apps.demo import synthetic
from scratchnet_apps.watch import watch, watch_detections
from tests.apps.watch.support import LINE, SCRIPTS, read_rows
from tests.support.clips import write_video

pytestmark = pytest.mark.usefixtures("no_report")


def assert_counted(result, expected, tolerance):
    actual = sorted((c.direction, c.time) for c in result.crossings)
    expected = sorted((direction, time) for time, direction in expected)
    assert [direction for direction, _ in actual] == [direction for direction, _ in expected]
    assert [time for _, time in actual] == pytest.approx(
        [time for _, time in expected], abs=tolerance
    )


@pytest.mark.parametrize("variant", ["plain", "variable rate", "rotated"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_counts_are_exact(name, variant, block_detector, tmp_path):
    script, prepare = SCRIPTS[name], None
    uneven = np.random.default_rng(0).choice([0.03, 0.05, 0.08, 0.16], 200).cumsum()
    frames = script.render_frames(uneven - uneven[0] if variant == "variable rate" else None)
    if variant == "rotated":
        frames = [(time, image.transpose(Image.Transpose.ROTATE_90)) for time, image in frames]

        def prepare(stream):
            stream.set_display_rotation(-90)

    video = write_video(tmp_path / "clip.mp4", frames, prepare=prepare)
    result = watch(video, block_detector, tmp_path / "out", lines=[LINE], mp4=False)
    assert result.frames == len(frames) and not result.gaps
    assert_counted(result, script.crossings, 0.5 if script.occluders else 0.07)


def test_each_line_counts_by_itself_whichever_end_comes_first(block_detector, tmp_path):
    video = write_video(tmp_path / "clip.mp4", SCRIPTS["hidden by another"].render_frames())
    lines = "200,120,40,120", (60, 0, 60, 240), "60,240,60,0"
    result = watch(video, block_detector, tmp_path / "out", lines=lines, mp4=False)
    assert sorted((c.line, c.direction) for c in result.crossings) == [
        (1, "down"),
        (2, "right"),
        (3, "right"),
    ]


def test_a_trained_detector_counts_synthetic_traffic_by_class(detector, tmp_path):
    synthetic.write_clip_frames(
        tmp_path / "frames", trips := synthetic.sample_trips(seed=1), seed=1
    )
    options = {"lines": [synthetic.COUNTING_LINE], "fps": synthetic.CLIP_FPS, "mp4": False}
    result = watch(tmp_path / "frames", load_model(detector), tmp_path / "out", **options)
    counted, true = (
        Counter((x.label, x.direction) for x in xs) for xs in (result.crossings, trips)
    )
    # Its errors differ with the processor that it was trained on.
    assert true.total() > 20 and (counted - true).total() <= 3 and (true - counted).total() <= 2


@pytest.mark.parametrize("first_call_seconds", [1.5, 9])
def test_stored_crossings_follow_the_final_class_of_their_track(first_call_seconds, tmp_path):
    rows = (f"{n},{6 * n},50,40,24,0.9,{'car' if n < 20 else 'truck'}\n" for n in range(1, 58))
    (path := tmp_path / "boxes.csv").write_text("frame,x,y,w,h,score,label\n" + "".join(rows))
    options = {"fps": 10, "frame_size": (400, 200), "lines": ["60,0,60,200", "300,0,300,200"]}
    watch_detections(path, tmp_path / "out", seconds=first_call_seconds, **options)
    watch_detections(path, tmp_path / "out", **options)
    crossings = read_rows(tmp_path / "out" / "crossings.csv")
    assert [(row["label"], row["track"]) for row in crossings] == [("truck", "1")] * 2
