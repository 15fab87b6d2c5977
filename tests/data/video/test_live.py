"""Live streams, from a camera on loopback."""

import itertools
import time

import numpy as np
import pytest
from PIL import Image

from scratchnet.data.video import open_video
from scratchnet.data.video.timestamps import StreamClock
from tests.support.clips import make_stream_response, serve_responses

from scratchnet.data.video import demuxer, reader  # isort: skip

MAX_SPEED = 1e4  # times real time


def make_clip(start, stop):
    return [(n / 10, Image.new("RGB", (64, 48), (n % 256, 0, 0))) for n in range(start, stop)]


def read_times_until_drop(frames):
    connected = itertools.dropwhile(lambda frame: not frame.load_image, frames)
    return [frame.time for frame in itertools.takewhile(lambda frame: frame.load_image, connected)]


def test_a_backlog_is_dated_into_the_past_and_no_frame_is_squeezed_or_lost():
    with serve_responses(*[make_stream_response(make_clip(0, 200), MAX_SPEED)] * 2) as host:
        video = open_video(f"http://{host}/")
        first, now = read_times_until_drop(video.frames), time.time()
        second = read_times_until_drop(video.frames)
    assert (
        video.is_live and first[-1] <= now and second[0] - first[-1] >= reader.MIN_RECONNECT_DELAY
    )
    for times in first, second:
        assert np.diff(times) == pytest.approx([0.1] * 199, abs=1e-3)


def test_what_a_server_sends_again_is_not_yielded_twice():
    with serve_responses(
        make_stream_response(make_clip(0, 100), MAX_SPEED),
        make_stream_response(make_clip(60, 130), MAX_SPEED),
    ) as host:
        frames = open_video(f"http://{host}/").frames
        first, second = read_times_until_drop(frames), read_times_until_drop(frames)
    assert len(first) == 100 and len(second) in (30, 31)
    assert second[-1] - first[0] == pytest.approx(12.9, abs=0.02)


def test_a_camera_that_restarts_its_timestamps_is_not_taken_for_a_replay():
    clock = StreamClock()
    clock.synchronize(first_timestamp=1.4, start_time=0, open_time=0, arrival=0)
    assert clock.to_unix_time(3600, 3600) == 3600
    clock.synchronize(first_timestamp=6.4, start_time=3640, open_time=3640, arrival=3640)
    assert clock.to_unix_time(0, 3640) == 3640


def test_a_slow_reader_gets_frames_that_are_spread_out(monkeypatch):
    monkeypatch.setattr(reader, "MAX_QUEUE_SECONDS", -5)  # as if they had waited long
    with serve_responses(make_stream_response(make_clip(0, 200), MAX_SPEED)) as host:
        times = read_times_until_drop(open_video(f"http://{host}/").frames)
    assert np.diff(times).min() > 0.5 and len(times) > 3


def test_a_stream_that_stays_open_without_frames_has_dropped(monkeypatch):
    monkeypatch.setattr(demuxer, "TIMEOUT", 1)
    with serve_responses(
        make_stream_response(make_clip(0, 50), MAX_SPEED, silent_seconds=60),
        make_stream_response(make_clip(0, 30), MAX_SPEED),
    ) as host:
        frames = open_video(f"http://{host}/").frames
        assert len(read_times_until_drop(frames)) > 40 and len(read_times_until_drop(frames)) == 30
