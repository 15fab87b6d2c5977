"""What a watch writes, and how it stops and resumes."""

import errno
import json
import shutil
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from scratchnet.errors import InputError
from scratchnet.files import append_atomically
from scratchnet_apps.watch import counts as count_tables
from scratchnet_apps.watch import outputs, runner, state, watch
from scratchnet_apps.watch.state import WatchState
from tests.apps.watch.support import LINE, SCRIPTS, Script, move_down, move_up, read_rows
from tests.support.clips import make_file_response, read_video, serve_responses, write_video

TRAFFIC = Script(
    [
        move_down(100),
        move_up(140, 1),
        move_down(100, 3),
        move_up(140, 4),
        move_down(100, 6),
        move_down(160, 6),
    ],
    [],
)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4", TRAFFIC.render_frames())


@pytest.fixture
def run(run_command, block_detector, tmp_path):
    block_detector.save(model := tmp_path / "detector.safetensors")
    return lambda *arguments: run_command(
        "watch", "--detector", model, "--out", tmp_path / "out", *arguments
    )


def test_the_command_writes_tables_a_report_and_a_video(run, video, tmp_path):
    command = run(video, "--line", LINE, "--json")
    assert command.code == 0, command.err
    result = json.loads(command.out)
    assert result["frames"] == 95
    assert [(c["line"], c["label"], c["direction"]) for c in result["crossings"][:2]] == [
        (1, "<car>", "down"),
        (1, "<car>", "up"),
    ]
    out = tmp_path / "out"
    assert sorted(row["label"] for row in read_rows(out / "crossings.csv")) == [
        "'=bus",
        *["<car>"] * 5,
    ]
    counts = {
        (r["start"], r["label"], r["direction"]): r["count"] for r in read_rows(out / "counts.csv")
    }
    assert counts == {
        **{("0", "'=bus", "up"): "0", ("0", "'=bus", "down"): "0"},
        **{("0", "<car>", "up"): "1", ("0", "<car>", "down"): "2"},
        **{("5", "'=bus", "up"): "0", ("5", "'=bus", "down"): "1"},
        **{("5", "<car>", "up"): "1", ("5", "<car>", "down"): "1"},
    }
    page = (out / "report.html").read_text()
    assert "&lt;car&gt;" in page and "<car>" not in page and page.count("<img") == 2
    assert f"--tile {result['tile']}<" in page
    annotated = read_video(out / "annotated.mp4")
    assert [time for time, _ in annotated] == pytest.approx(np.arange(95) / 10, abs=1e-3)
    red, green, blue = annotated[0][1].getpixel((190, 120))
    assert min(red, green) > blue + 40  # the line


def test_outputs_that_fall_due_between_frames_do_not_change_the_result(
    block_detector, video, tmp_path, monkeypatch
):
    """As on a slow machine: the state is saved after each frame, and the report in mid-run."""
    monkeypatch.setattr(outputs, "SAVE_SECONDS", 0)
    monkeypatch.setattr(outputs, "REPORT_SECONDS", 0)
    result = watch(video, block_detector, tmp_path / "out", lines=[LINE], mp4=False)
    assert (result.frames, len(result.crossings)) == (95, 6)
    assert len(read_rows(tmp_path / "out" / "crossings.csv")) == 6


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(("frame", "parts"), [(25, [20, 64]), (93, [90])])
def test_a_watch_continues_when_its_annotated_video_is_moved(
    block_detector, video, tmp_path, monkeypatch, frame, parts
):
    process_frame, out = WatchState.process_frame, tmp_path / "out"

    def move_video_then_process(watch_state, *arguments):
        if watch_state.position.frame_count == frame:
            (out / "annotated.mp4").rename(out / "a.mp4")
        return process_frame(watch_state, *arguments)

    monkeypatch.setattr(WatchState, "process_frame", move_video_then_process)
    assert len(watch(video, block_detector, out, lines=[LINE]).crossings) == 6
    frame_counts = [len(read_video(path)) for path in sorted(out.glob("*.mp4"))]
    assert frame_counts == pytest.approx(parts, abs=1)  # the unfinished fragment is lost


def test_without_a_line_the_report_shows_the_tracks_to_choose_one(run, video, tmp_path):
    assert run(video, "--no-mp4").code == 0
    page = (tmp_path / "out/report.html").read_text()
    assert "latest 6 tracks" in page and "--line X1,Y1,X2,Y2" in page


@pytest.mark.usefixtures("no_report")
class TestWithoutReports:
    def test_counts_are_split_by_the_weather(self, block_detector, video, tmp_path, monkeypatch):
        probabilities = iter([[1, 0], [1, 0], *[[0, 1]] * 9])  # at 0, 2, 4… seconds
        monkeypatch.setattr(
            runner,
            "_classify_weather",
            lambda *_: state.WeatherSample(np.array(next(probabilities))),
        )
        monkeypatch.setattr(state, "WEATHER_TIME_CONSTANT", 0.1)
        result = watch(
            video,
            block_detector,
            tmp_path,
            lines=[LINE],
            weather=block_detector,
            interval=60,
            mp4=False,
        )
        assert [c.weather for c in result.crossings] == ["=bus"] * 2 + ["<car>"] * 4
        totals = {}
        for row in read_rows(tmp_path / "counts.csv"):
            key = row["weather"], float(row["seconds_watched"])
            totals[key] = totals.get(key, 0) + int(row["count"])
        assert totals == {("'=bus", 3.9): 2, ("<car>", 5.5): 4}

    def test_a_time_jump_in_a_recording_is_a_gap_and_not_an_empty_road(
        self, block_detector, tmp_path
    ):
        frames = [(time + 11 * (time > 3.45), image) for time, image in TRAFFIC.render_frames()]
        video = write_video(tmp_path / "clip.mp4", frames)
        result = watch(video, block_detector, out := tmp_path / "out", lines=[LINE], mp4=False)
        assert [(gap.start, gap.end) for gap in result.gaps] == [(3.4, 14.5)]
        assert [(row["start"], row["end"]) for row in read_rows(out / "gaps.csv")] == [
            ("3.4", "14.5")
        ]
        by_start = {
            row["start"]: (row["seconds_watched"], row["count"])
            for row in read_rows(out / "counts.csv")
        }
        assert by_start["5"] == ("0", "") and by_start["10"] == ("0.5", "0")

    @pytest.mark.parametrize("frames", [1, 17, 94])
    def test_a_killed_run_resumes_to_the_same_tables(
        self, frames, block_detector, video, tmp_path, monkeypatch
    ):
        whole = watch(video, block_detector, tmp_path / "whole", lines=[LINE], mp4=False)
        process_frame = WatchState.process_frame

        def process_until_killed(watch_state, *arguments):
            if watch_state.position.frame_count == frames:
                raise KeyboardInterrupt
            return process_frame(watch_state, *arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(WatchState, "process_frame", process_until_killed)
            patch.setattr(outputs, "SAVE_SECONDS", 0)
            watch(video, block_detector, out := tmp_path / "out", lines=[LINE])
        assert len(read_rows(out / "crossings.csv")) == sum(
            c.time + 0.2 < frames / 10 - 0.1 for c in whole.crossings
        )
        with (out / "crossings.csv").open("a") as file:
            file.write("7.5,,1,half a ro")
        moved = shutil.copy(video, tmp_path / "moved.mp4")
        assert watch(moved, block_detector, out, lines=[LINE]).crossings == whole.crossings
        for name in "crossings.csv", "counts.csv", "gaps.csv":
            assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
        parts = [len(read_video(out / name)) for name in ("annotated.mp4", "annotated-2.mp4")]
        assert parts == [frames, 95 - frames]

    def test_a_finished_run_adds_nothing_and_another_is_refused(
        self, block_detector, video, tmp_path, read_files
    ):
        out, options = tmp_path / "out", {"lines": [LINE], "mp4": False}
        assert watch(video, block_detector, out, seconds=2, **options).frames == 20
        first, again = (watch(video, block_detector, out, **options) for _ in range(2))
        assert (again.frames, again.crossings) == (95, first.crossings)
        before = read_files(out)
        other = write_video(tmp_path / "b.mp4", SCRIPTS["fast"].render_frames())
        with pytest.raises(InputError, match="video was"):
            watch(other, block_detector, out, **options)
        with pytest.raises(InputError, match=f"line was {LINE} and is now 0,9,99,9"):
            watch(video, block_detector, out, lines=["0,9,99,9"])
        assert read_files(out) == before

    def test_a_download_that_was_truncated_is_a_gap_until_it_is_repeated(
        self, block_detector, tmp_path
    ):
        video = write_video(
            tmp_path / "a.mp4", TRAFFIC.render_frames(), options={"movflags": "faststart"}
        )
        content, options = video.read_bytes(), {"lines": [LINE], "mp4": False}
        truncated = make_file_response(content, 0.3)
        with serve_responses(truncated) as host:
            partial = watch(f"http://{host}/", block_detector, tmp_path / "out", **options)
            assert not partial.finished and partial.gaps[0].end == pytest.approx(9.5, abs=0.11)
            host.set_responses(make_file_response(content))
            whole = watch(f"http://{host}/", block_detector, tmp_path / "out", **options)
        assert whole.finished and len(partial.crossings) < len(whole.crossings)
        assert sum(gap.end - gap.start for gap in whole.gaps) < 0.5

    def test_a_table_that_a_spreadsheet_locks_is_written_later(
        self, block_detector, video, tmp_path, monkeypatch
    ):
        def fail_once(path, content):
            failed_writes.append(content)
            monkeypatch.setattr(count_tables, "append_atomically", append_atomically)
            raise PermissionError(errno.EACCES, "Permission denied", str(path))

        failed_writes = []
        monkeypatch.setattr(count_tables, "append_atomically", fail_once)
        monkeypatch.setattr(outputs, "SAVE_SECONDS", 0)
        assert watch(video, block_detector, tmp_path, lines=[LINE], mp4=False).finished
        assert (len(failed_writes), len(read_rows(tmp_path / "crossings.csv"))) == (1, 6)

    def test_a_stop_does_not_wait_for_frames_that_are_far_apart(
        self, block_detector, video, tmp_path, monkeypatch
    ):
        def record_indices(frames, every, subsample=runner.subsample_frames):
            return subsample((indices.append(frame.index) or frame for frame in frames), every)

        indices, stop = [], threading.Event()
        monkeypatch.setattr(runner, "subsample_frames", record_indices)
        stop.set()
        assert not watch(video, block_detector, tmp_path, every=3, stop=stop, mp4=False).finished
        assert indices == [0]

    def test_a_damaged_frame_is_counted_once_though_a_stop_follows_it(
        self, block_detector, tmp_path
    ):
        (directory := tmp_path / "frames").mkdir()
        for number in range(6):
            TRAFFIC.render_frame(number / 10).save(directory / f"{number}.png")
        (directory / "2.png").write_bytes(b"")
        for seconds in 0.25, 9:
            result = watch(
                directory, block_detector, tmp_path / "out", fps=10, seconds=seconds, mp4=False
            )
        assert (result.frames, result.skipped) == (5, 1)

    def test_a_directory_needs_no_pyav_and_skips_damaged_images(self, run, tmp_path, monkeypatch):
        (directory := tmp_path / "frames").mkdir()
        for number, (_, image) in enumerate(SCRIPTS["side by side"].render_frames()):
            image.resize((480, 480) if number == 15 else image.size, Image.NEAREST).save(
                directory / f"{number}.png"
            )
        for name in "14.png", "99.png":
            (directory / name).write_bytes(b"")
        monkeypatch.setitem(sys.modules, "av", None)
        (error,) = run(directory, "--fps", 10).errors
        assert "extra `video`" in error and "--no-mp4" in error
        reply = run(directory, "--fps", 10, "--line", LINE, "--no-mp4", "--json")
        result = json.loads(reply.out)
        assert (len(result["crossings"]), result["skipped"]) == (3, 2) and "14.png" in reply.err
        assert result["gaps"] == [{"start": 3.9, "end": 4}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--line", "1,2,3"], "four numbers"),
        (["--line", "0,0.5,1,0.5"], "in pixels"),
        (["--line", "0,nan,100,5"], "in pixels"),
        (["--line", "0,540,1920,540"], "240×240 frame"),
        (["--fps", 0], "--fps from"),
        (["--every", -1], "--every"),
        (["--interval", 0], "interval"),
        (["--confidence", 2], "confidence"),
    ],
)
def test_a_bad_option_gives_one_error_line_and_no_directory(run, video, tmp_path, arguments, cause):
    (error,) = run(video, *arguments).errors
    assert cause in error and not (tmp_path / "out").exists()


def test_a_users_own_table_is_not_overwritten(run, video, tmp_path):
    (tmp_path / "out").mkdir()
    (user_file := tmp_path / "out/counts.csv").write_text("by hand")
    assert "counts.csv would be overwritten" in run(video).errors[0]
    assert user_file.read_text() == "by hand"


@pytest.mark.usefixtures("no_report")
def test_a_run_that_assumed_a_frame_rate_resumes_at_that_rate(block_detector, tmp_path):
    path = write_video(tmp_path / "a.mjpeg", TRAFFIC.render_frames(), "mjpeg")
    out = tmp_path / "out"
    watch(path, block_detector, out, fps=25, seconds=1, mp4=False)
    with pytest.raises(InputError, match="--fps"):
        watch(path, block_detector, out, mp4=False)
    settings = json.loads((out / "settings.json").read_text())
    settings["options"]["fps"] = None  # as versions that assumed 25 wrote it
    (out / "settings.json").write_text(json.dumps(settings))
    result = watch(path, block_detector, out, mp4=False)
    assert result.finished and result.seconds == pytest.approx((result.frames - 1) / 25)
