"""The smoothed weather, and frames whose weather is unknown."""

from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image, ImageDraw

from scratchnet_apps.watch import runner
from scratchnet_apps.watch.state import (
    WEATHER_PERIOD,
    WeatherSample,
    WeatherSmoother,
    is_blank_frame,
)
from scratchnet_apps.watch.store import UNKNOWN_WEATHER
from tests.apps.watch.support import LINE, Script, move_down, read_rows

CLEAR, RAIN = WeatherSample(np.array([0.95, 0.05])), WeatherSample(np.array([0.05, 0.95]))
OUTLIER = RAIN._replace(is_outlier=True)
BLANK = OUTLIER._replace(is_blank=True)


def smooth_samples(samples):
    smoother, labels = WeatherSmoother([0, 0]), []
    for index, sample in enumerate(samples):
        smoother.update(sample, index * WEATHER_PERIOD)
        labels.append(smoother.label)
    return labels


@pytest.mark.parametrize(("sample", "expected"), [(RAIN, 1), (OUTLIER, UNKNOWN_WEATHER)])
def test_the_weather_ignores_a_transient_and_follows_a_change(sample, expected):
    samples = [CLEAR] * 25 + [sample] * 3 + [CLEAR] * 22 + [sample] * 50 + [CLEAR] * 20
    labels = smooth_samples(samples)
    assert set(labels[:52]) == set(labels[110:]) == {0}
    assert set(labels[60:102]) == {expected}
    assert set(labels) == {0, expected}


def test_the_weather_does_not_flicker_between_two_that_are_about_as_likely():
    offsets = np.random.default_rng(0).normal(0, 0.05, 200)
    labels = smooth_samples(WeatherSample(0.5 + np.array([x, -x])) for x in offsets)
    assert len(set(labels[5:])) == 1


def test_a_blank_frame_is_unknown_at_once_and_so_is_an_outlier_first_frame():
    labels = smooth_samples([CLEAR] * 20 + [BLANK] * 2 + [CLEAR])
    assert labels[19:] == [0, UNKNOWN_WEATHER, UNKNOWN_WEATHER, 0]
    assert smooth_samples([OUTLIER]) == [UNKNOWN_WEATHER]


def test_a_frame_is_blank_despite_a_caption_but_not_if_it_is_only_dark():
    image = Image.new("RGB", (128, 128), "navy")
    ImageDraw.Draw(image).text((4, 4), "No signal", "white")
    assert is_blank_frame(np.asarray(image))
    assert not is_blank_frame(np.asarray(Image.linear_gradient("L").convert("RGB")) // 10)


@pytest.mark.parametrize("has_model", [True, False])
def test_unknown_weather_differs_from_having_no_model(
    block_detector, tmp_path, monkeypatch, has_model
):
    prediction = np.array([[0.99, 0.01]]), np.array([True])
    monkeypatch.setattr(runner.inference, "predict_weather", lambda *_: prediction)
    (frames := tmp_path / "frames").mkdir()
    for index, (_, image) in enumerate(Script([move_down(100, 0, 1.5)], []).render_frames()):
        image.save(frames / f"{index}.bmp")
    weather, out = block_detector if has_model else None, tmp_path / "out"
    watcher = Mock()
    result = runner.watch(
        frames,
        block_detector,
        out,
        lines=[LINE],
        weather=weather,
        fps=10,
        mp4=False,
        watcher=watcher,
    )
    expected = "unknown" if has_model else None
    assert [result.weather, *(crossing.weather for crossing in result.crossings)] == [expected] * 2
    for name in "crossings.csv", "counts.csv":
        assert {row["weather"] for row in read_rows(out / name)} == {expected or ""}
    report = (out / "report.html").read_text()
    assert ("<td>unknown</td>" in report) == ("scratchnet weather train" in report) == has_model
    assert str(watcher.note.call_args_list).count("scratchnet weather train") == int(has_model)
