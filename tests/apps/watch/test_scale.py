"""A watch of the same view at three times the resolution that its detector was trained on."""

import shutil
import sqlite3
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest

from scratchnet.detection import predictor
from scratchnet.detection.predictor import load_model
from scratchnet_apps.demo.synthetic import STREET_CLASSES, draw_empty_street, draw_sprite
from scratchnet_apps.watch import outputs, runner, watch

FPS, ZOOM = 8, 3
VEHICLES = ("car", 2), ("bus", 3.5), ("car", 5)  # with the time at the line; the road starts empty


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("frames"), np.random.default_rng(1)
    street, _ = draw_empty_street((128, 96), rng)
    sprites = [(draw_sprite(STREET_CLASSES.index(name), rng), time) for name, time in VEHICLES]
    for index in range(6 * FPS):
        image = street.copy()
        for sprite, time in sprites:
            image.paste(
                sprite, (round(64 + 60 * (index / FPS - time) - sprite.width / 2), 50), sprite
            )
        image.resize((128 * ZOOM, 96 * ZOOM)).save(directory / f"{index}.png", compress_level=1)
    return directory


@pytest.fixture(scope="module")
def run_watch(frames, detector):
    model, lines = load_model(detector), [(64 * ZOOM, 0, 64 * ZOOM, 96 * ZOOM)]

    def run_watch(out, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(outputs, "write_report", lambda *_: None)
            return watch(frames, model, out, lines=lines, fps=FPS, mp4=False, **options)

    return run_watch


@pytest.fixture(scope="module")
def started_run(run_watch, tmp_path_factory):
    """The directory, result and notes of a watch that chose its scale and then stopped."""
    directory, watcher = tmp_path_factory.mktemp("started"), Mock()
    result = run_watch(directory, seconds=0.5, watcher=watcher)
    return directory, result, [call.args[0] for call in watcher.note.call_args_list]


def test_a_file_is_sampled_once_and_a_resumed_watch_keeps_the_scale(
    run_watch, started_run, tmp_path, monkeypatch
):
    directory, first_result, notes = started_run
    assert first_result.tile == 384
    assert any("--tile 384" in note for note in notes)
    monkeypatch.delattr(runner, "choose_video_scale")
    result = run_watch(shutil.copytree(directory, tmp_path / "out"))
    assert result.tile == 384
    assert [crossing.label for crossing in result.crossings] == [name for name, _ in VEHICLES]


def test_a_source_without_samples_counts_while_it_searches(run_watch, tmp_path, monkeypatch):
    monkeypatch.setattr(predictor, "MAX_SAMPLE_COUNT", 0)
    assert run_watch(tmp_path, seconds=0.5).tile is None
    crossings = run_watch(tmp_path).crossings
    assert [crossing.label for crossing in crossings] == [name for name, _ in VEHICLES]


def test_a_watch_that_stored_no_scale_resumes_at_the_models(run_watch, started_run, tmp_path):
    out = shutil.copytree(started_run[0], tmp_path / "out")
    with closing(sqlite3.connect(out / "watch.sqlite")) as database, database:
        database.execute("delete from notes where name = 'tile'")
    assert run_watch(out, seconds=0.5).tile == 128
