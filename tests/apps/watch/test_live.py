"""Streams from a camera on loopback."""

import json
import threading
import traceback

import pytest

from scratchnet.errors import InputError
from scratchnet.watcher import Watcher
from scratchnet_apps.watch import watch
from tests.apps.watch.support import LINE, Script, move_down, move_up
from tests.support.clips import make_error_response, make_stream_response, serve_responses

SECRET = "hunter2"


def make_stream(make_path):
    """Return a response that streams one block on the path from `make_path`, and then drops."""
    return make_stream_response(Script([make_path(100, 0, 2)], []).render_frames(), speed=1.2)


class DropWatcher(Watcher):
    """Sets `stop` once the stream has dropped `max_drops` times."""

    def __init__(self, max_drops):
        self.notes, self.max_drops, self.stop = [], max_drops, threading.Event()

    def note(self, text):
        self.notes.append(text)
        if sum("dropped" in note for note in self.notes) == self.max_drops:
            self.stop.set()


def test_a_stream_that_drops_is_reconnected_and_a_restart_appends(
    block_detector, tmp_path, read_files
):
    with serve_responses(
        make_stream(move_down),
        make_error_response(503),
        make_stream(move_up),
        *[make_stream(move_down)] * 3,
    ) as host:

        def watch_stream(password, watcher):
            address = f"http://admin:{password}@{host}/live?token={password}"
            return watch(
                address, block_detector, tmp_path, lines=[LINE], stop=watcher.stop, watcher=watcher
            )

        first = watch_stream(SECRET, watcher := DropWatcher(max_drops=2))
        assert [c.direction for c in first.crossings] == ["down", "up"]
        assert first.crossings[0].time < first.gaps[0].start < first.gaps[0].end
        assert first.gaps[0].end < first.crossings[1].time
        assert [note.split()[-1] for note in watcher.notes] == ["again", "back", "again"]
        second = watch_stream("changed", DropWatcher(max_drops=1))
    assert second.crossings[:2] == first.crossings and second.crossings[2].direction == "down"
    assert first.crossings[1].time < second.gaps[1].end < second.crossings[2].time
    files = read_files(tmp_path)
    assert {"annotated.mp4", "annotated-2.mp4", "report.html"} <= files.keys()
    assert files["crossings.csv"].count(b"\n") == 4 and b"Not watched" in files["report.html"]
    assert not any(SECRET.encode() in content for content in files.values())
    assert SECRET not in repr([watcher.notes, first])


@pytest.mark.usefixtures("no_report")
def test_the_address_can_stay_off_the_command_line(
    run_command, block_detector, tmp_path, monkeypatch
):
    block_detector.save(model := tmp_path / "model.safetensors")
    with serve_responses(make_stream(move_down)) as host:
        monkeypatch.setenv("SCRATCHNET_VIDEO", f"http://admin:{SECRET}@{host}/")
        reply = run_command(
            "watch", "--detector", model, "--out", tmp_path / "out", "--seconds", 0.5, "--json"
        )
    assert json.loads(reply.out)["live"] and SECRET not in reply.out + reply.err


def test_a_wrong_password_is_an_error_that_does_not_repeat_it(block_detector, tmp_path):
    with (
        serve_responses(*[make_error_response(401)] * 4) as host,
        pytest.raises(InputError, match="401") as raised,
    ):
        watch(f"http://admin:{SECRET}@{host}/", block_detector, tmp_path / "out")
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    assert raised.value.__context__ is None and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["signs", "predict", "{}"],
        ["signs", "eval", "{}"],
        ["watch", "clip.mp4", "{}", "--detector", "m", "--out", "o"],
        ["watch", "clip.mp4", "--detector={}", "--out", "o"],
        ["watch", "clip.mp4", "--fps", "{}"],
        ["{}"],
    ],
)
def test_an_address_in_the_wrong_argument_is_not_repeated(run_command, arguments):
    reply = run_command(*(word.format(f"rtsp://admin:{SECRET}@127.0.0.1//1") for word in arguments))
    assert reply.errors and SECRET not in reply.err
