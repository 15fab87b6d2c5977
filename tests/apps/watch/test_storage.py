"""The store and crossings.csv: their order, their labels, and a live watch's storage errors."""

import contextlib
import errno
import json
import shutil
import sqlite3

import numpy as np
import pytest

from scratchnet.data.video import VideoFrame, VideoSource
from scratchnet.tracking import CrossingEvent
from scratchnet.watcher import Watcher
from scratchnet_apps.watch import outputs, runner
from scratchnet_apps.watch.counts import CrossingsFile
from scratchnet_apps.watch.store import (
    DATABASE_NAME,
    MAX_TRAIL_COUNT,
    Span,
    StreamConfig,
    open_store,
)
from tests.apps.watch.support import LINE, Script, move_down, move_up, read_rows

CONFIG = StreamConfig((240, 240), (), ("car", "articulated truck"), (), None)
ADDRESS = "http://127.0.0.1/mock"  # never opened
DIRECTIONS = ["down", "up", "down"]


def read_directions(directory):
    with contextlib.closing(sqlite3.connect(directory / DATABASE_NAME)) as database:
        return [row[0] for row in database.execute("select direction from crossings order by time")]


def test_the_table_follows_late_and_relabeled_crossings(tmp_path):
    rng, expected = np.random.default_rng(0), []
    with open_store(tmp_path) as store:
        table = CrossingsFile(tmp_path, store, CONFIG)
        for step in range(60):
            time, track_id = step - int(rng.integers(8)), int(rng.integers(step, step + 4))
            store.add_crossing(CrossingEvent(time, 1, 0, "up", track_id))
            expected.append([time, track_id, "car"])
            track_id, label = int(rng.integers(step - 4, step + 4)), int(rng.integers(2))
            store.set_track_label(track_id, label)
            for row in (row for row in expected if row[1] == track_id):
                row[2] = CONFIG.class_names[label]
            store.commit()
            if step == 30:
                table.path.write_text("edited")
            assert table.update() < 16 or step == 30  # not the whole file
            rows = [[int(r["time"]), int(r["track"]), r["label"]] for r in read_rows(table.path)]
            assert rows == sorted(expected, key=lambda row: row[0])
    assert {path.name for path in tmp_path.iterdir()} == {DATABASE_NAME, "crossings.csv"}


def test_pending_writes_keep_their_order_and_only_the_latest_trails(tmp_path):
    with open_store(tmp_path) as store:
        for second in range(MAX_TRAIL_COUNT + 5):
            store.add_span(Span(second, second + 1, second // 300))
            store.add_crossing(CrossingEvent(second + 0.5, 1, 0, "up", second))
            store.add_trail(type("Trajectory", (), {"label": second, "path": []}))
        store.commit()
        assert store.read_spans() == [(0, 300, 0), (300, MAX_TRAIL_COUNT + 5, 1)]
        assert [weather for _, weather in store.read_crossings(298)][:4] == [0, 0, 1, 1]
        assert [label for label, _ in store.read_trails()] == [*range(5, MAX_TRAIL_COUNT + 5)]


@pytest.fixture
def stream(monkeypatch, no_report):
    """Mocks a live stream with `DIRECTIONS`. It calls `stream[n]()`, if any, before frame n."""
    hooks = {}

    def generate_frames():
        script = Script(
            [move_down(100, 0, 1.5), move_up(140, 1.5, 1.5), move_down(100, 3, 1.5)], []
        )
        for number, (time, image) in enumerate(script.render_frames()):
            hooks.get(number, lambda: None)()
            yield VideoFrame(number, 1.8e9 + time, lambda image=image: image)

    def open_mock_stream(*_):
        return VideoSource("camera", generate_frames(), 0.1, None, is_live=True)

    monkeypatch.setattr(runner, "open_video", open_mock_stream)
    for name in "SAVE_SECONDS", "RETRY_SECONDS":
        monkeypatch.setattr(outputs, name, 0)
    monkeypatch.setattr(outputs, "MAX_TIME_FRACTION", float("inf"))
    return hooks


@pytest.fixture
def limit_file_size():
    """Fails every write past so many bytes into a file. With no argument, it lifts the limit."""
    resource = pytest.importorskip("resource", reason="needs RLIMIT_FSIZE")
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size=soft: resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


class FullLog(Watcher):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)
        raise OSError(errno.ENOSPC, "No space left on device")


def test_a_live_watch_survives_a_full_disk(stream, limit_file_size, block_detector, tmp_path):
    stream.update({6: lambda: limit_file_size(0), 42: limit_file_size})
    try:
        result = runner.watch(
            ADDRESS, block_detector, tmp_path, lines=[LINE], mp4=False, watcher=(log := FullLog())
        )
    finally:
        limit_file_size()
    assert [crossing.direction for crossing in result.crossings] == DIRECTIONS
    assert [row["direction"] for row in read_rows(tmp_path / "crossings.csv")] == DIRECTIONS
    assert read_directions(tmp_path) == DIRECTIONS and not result.gaps
    first, last = (note for note in log.notes if DATABASE_NAME in note)
    assert "counting continues" in first and "caught up" in last


def test_a_result_that_cannot_be_saved_is_still_printed(
    stream, limit_file_size, run_command, block_detector, tmp_path
):
    block_detector.save(model := tmp_path / "model.safetensors")
    stream[6] = lambda: limit_file_size(0)
    options = "--line", LINE, "--out", tmp_path / "out", "--no-mp4", "--json"
    try:
        reply = run_command("watch", ADDRESS, "--detector", model, *options)
    finally:
        limit_file_size()
    assert [c["direction"] for c in json.loads(reply.out)["crossings"]] == DIRECTIONS
    assert reply.code == 1 and "only in this result" in reply.err


def test_a_reader_blocks_no_save_and_a_copy_of_the_directory_is_complete(
    stream, block_detector, tmp_path
):
    out, readers = tmp_path / "out", []

    def begin_read():
        readers.append(sqlite3.connect(out / DATABASE_NAME))
        readers[0].execute("begin").execute("select * from notes").fetchone()

    stream.update({6: begin_read, 36: lambda: shutil.copytree(out, tmp_path / "killed")})
    runner.watch(ADDRESS, block_detector, out, lines=[LINE], mp4=False)
    shutil.copytree(out, tmp_path / "stopped")
    assert readers[0].execute("select count(*) from crossings").fetchone() == (0,)
    readers[0].close()
    assert read_directions(tmp_path / "killed") == DIRECTIONS[:2]
    assert read_directions(tmp_path / "stopped") == DIRECTIONS


def test_a_reader_of_a_rollback_journal_database_only_delays_a_commit(tmp_path):
    with open_store(tmp_path) as store:
        store.commit()
    with contextlib.closing(sqlite3.connect(tmp_path / DATABASE_NAME)) as reader:
        reader.execute("begin").execute("select * from notes").fetchone()
        with open_store(tmp_path, is_live=True) as store:
            store.add_crossing(CrossingEvent(1, 1, 0, "up", 1))
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                store.commit()
            reader.rollback()
            store.commit()
    assert read_directions(tmp_path) == ["up"]
