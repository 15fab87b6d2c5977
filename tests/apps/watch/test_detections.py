"""Counting from a file of boxes, and intervals with too few frames to count."""

import contextlib
import json
import sqlite3
import sys

import numpy as np
import pytest

from scratchnet.errors import InputError
from scratchnet_apps.watch import watch_detections
from tests.apps.watch.support import read_rows

LINE = "200,0,200,200"
SETTINGS = {"fps": 10, "frame_size": (400, 200), "lines": [LINE]}
SLOW, FAST = 20, 250  # pixels a second


def write_detections(path, vehicles, frame_numbers):
    """Each of `vehicles` is the time at which it crosses `LINE`, and its speed to the right."""
    rows = []
    for number in frame_numbers:
        for index, (time, speed) in enumerate(vehicles):
            if 20 <= (x := 200 + ((number - 1) / 10 - time) * speed) <= 380:
                rows.append(f"{number},-1,{x - 20:.2f},{10 + 45 * (index % 4)},40,24,0.9\n")
    path.write_text("".join(rows))
    return path


def sum_counts(directory):
    """Return each interval's count, or None if it is empty."""
    counts = {}
    for row in read_rows(directory / "counts.csv"):
        counts.setdefault(float(row["start"]), []).append(row["count"])
    return [sum(map(int, cells)) if any(cells) else None for cells in counts.values()]


@pytest.fixture
def detections(tmp_path):
    return write_detections(tmp_path / "det.txt", [(4.05, 100), (8.05, -100)], range(1, 100))


@pytest.fixture
def run(run_command, tmp_path):
    options = "--fps", 10, "--frame-size", "400x200", "--line", LINE, "--out", tmp_path / "out"
    return lambda path, *arguments: run_command("watch", "--detections", path, *options, *arguments)


def test_the_command_counts_without_video(run, detections, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    result = json.loads(run(detections, "--json").out)
    assert [(c["time"], c["direction"], c["label"]) for c in result["crossings"]] == [
        (pytest.approx(4.05, abs=0.02), "right", "object"),
        (pytest.approx(8.05, abs=0.02), "left", "object"),
    ]
    assert (result["frames"], result["gaps"], result["uncounted"]) == (99, [], [])
    assert [total["count"] for total in result["totals"]] == sum_counts(tmp_path / "out") == [1, 1]
    assert "latest 2 tracks" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--frame-size", "400"], "WxH"),
        (["--frame-size", "220x200"], "outside a frame of 220x200"),
        (["--fps", 0], "--fps"),
        (["--detector", "model"], "can't be used with --detections"),
        (["clip.mp4"], "can't be used with --detections"),
    ],
)
def test_bad_options_give_one_error_line_and_leave_no_directory(
    run, detections, tmp_path, arguments, cause
):
    (error,) = run(detections, *arguments).errors
    assert cause in error and not (tmp_path / "out").exists()


def test_an_uncounted_run_prints_and_reports_no_total(run, detections, tmp_path):
    reply = run(detections, "--every", 3)
    assert ["crossings", "not", "counted"] in map(str.split, reply.out.splitlines())
    assert "2 of 2 intervals have no count" in reply.err
    assert sum_counts(tmp_path / "out") == [None, None]
    assert "Direction" not in (tmp_path / "out/report.html").read_text()
    result = json.loads(run(detections, "--every", 3, "--json").out)
    assert result["totals"] is None and result["uncounted"] == [{"start": 0, "end": 9}]


@pytest.mark.usefixtures("no_report")
class TestWithoutReports:
    def test_only_the_interval_with_fast_traffic_is_uncounted(self, tmp_path):
        vehicles = [(10, SLOW), (12, -SLOW), *((time, FAST) for time in range(32, 58, 3))]
        path = write_detections(tmp_path / "det.txt", [*vehicles, (75, SLOW)], range(1, 900))
        result = watch_detections(path, tmp_path / "out", every=0.5, interval=30, **SETTINGS)
        assert sum_counts(tmp_path / "out") == [2, None, 1]
        assert [(each.start, each.end) for each in result.uncounted] == [(30, 60)]
        assert sum(total.count for total in result.totals) == 3

    def test_parked_cars_do_not_hide_that_moving_ones_are_lost(self, tmp_path):
        vehicles = [(time, FAST) for time in range(2, 28, 4)]
        path = write_detections(tmp_path / "det.txt", vehicles, range(1, 300))
        rng = np.random.default_rng(0)
        with path.open("a") as file:
            for number, left in np.ndindex(300, 7):
                file.write(f"{number + 1},-1,{55 * left + rng.uniform(0, 8)},174,40,24,0.9\n")
        assert watch_detections(path, tmp_path / "a", every=0.5, interval=30, **SETTINGS).uncounted

    @pytest.mark.parametrize(("every", "expected"), [(0.5, [1, 0, 1]), (0.6, [None] * 3)])
    def test_no_interval_is_counted_below_two_frames_a_second(self, tmp_path, every, expected):
        path = write_detections(tmp_path / "det.txt", [(20, 10), (100, 10)], range(1, 1200))
        watch_detections(path, tmp_path / "out", every=every, interval=40, **SETTINGS)
        assert sum_counts(tmp_path / "out") == expected

    @pytest.mark.parametrize(("fps", "expected"), [(5, [20]), (2, [None]), (1, [None])])
    def test_a_platoon_gets_its_true_count_or_none(self, tmp_path, fps, expected):
        """At 1 frame a second its cars alias into a few long tracks that creep backward."""
        rows = (
            f"{index + 1},-1,{left:.1f},370,140,60,0.9\n"
            for index, car in np.ndindex(26 * fps, 20)
            if -130 < (left := 434 * (index / fps - 1.07 * car) - 150) < 1270
        )
        (path := tmp_path / "det.txt").write_text("".join(rows))
        options = {"frame_size": (1280, 720), "lines": ["640,0,640,720"], "interval": 60}
        watch_detections(path, tmp_path / "out", fps=fps, **options)
        assert sum_counts(tmp_path / "out") == expected

    def test_rows_flagged_0_continue_a_track_but_start_none(self, tmp_path):
        rows = (
            f"{number},-1,{10 * number},{top},40,24,{int(top == 10 and number < 10)}\n"
            for number in range(1, 36)
            for top in (10, 100)
        )
        (path := tmp_path / "gt.txt").write_text("".join(rows))
        assert len(watch_detections(path, tmp_path / "out", **SETTINGS).crossings) == 1

    def test_a_single_frame_gives_no_total(self, detections, tmp_path):
        assert watch_detections(detections, tmp_path / "out", every=60, **SETTINGS).totals is None

    def test_a_file_of_every_nth_frame_is_not_read_as_flickering_boxes(self, tmp_path):
        path = write_detections(tmp_path / "det.txt", [(10, SLOW)], range(1, 200, 5))
        result = watch_detections(path, tmp_path / "out", **SETTINGS)
        assert (result.frames, len(result.crossings), result.uncounted) == (39, 1, [])

    @pytest.mark.parametrize("every", [0, 0.5])
    def test_a_resumed_run_writes_the_same_tables(self, tmp_path, every):
        path = write_detections(tmp_path / "det.txt", [(2, FAST), (3, FAST), (8, 90)], range(1, 99))
        watch_detections(path, tmp_path / "whole", every=every, **SETTINGS)
        while not watch_detections(
            path, tmp_path / "out", every=every, seconds=1.3, **SETTINGS
        ).finished:
            pass
        for name in "crossings.csv", "counts.csv", "gaps.csv":
            assert read_rows(tmp_path / "out" / name) == read_rows(tmp_path / "whole" / name)
        path.write_text("1,1,10,10,40,24,1")
        with pytest.raises(InputError, match="detections was"):
            watch_detections(path, tmp_path / "out", every=every, **SETTINGS)

    def test_a_run_with_no_record_of_its_sampling_is_judged_by_its_rate(self, detections, tmp_path):
        watch_detections(detections, out := tmp_path / "out", every=1, **SETTINGS)
        with contextlib.closing(sqlite3.connect(out / "watch.sqlite")) as database:
            database.executescript(
                "drop table slow_spans; drop table sampled_tracks;"
                "delete from notes where name = 'sampling'"
            )
        assert watch_detections(detections, out, every=1, **SETTINGS).totals is None
