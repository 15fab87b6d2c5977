"""Frame times from real containers: repaired, overridden, missing, and around damage."""

import io
import itertools
import time
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from scratchnet.data.video import open_video
from scratchnet.data.video.source import MissingFrameRateError
from scratchnet.errors import InputError
from scratchnet.watcher import Watcher
from tests.data.samples import get_shared_data
from tests.support.clips import av, read_frame_index, serve_responses, write_numbered_video

B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}
FAULTS = {  # a frame's timestamp from its index, and a part of the text of the note
    "burst": (lambda n: n // 10 + n % 10 * 0.002, "bursts"),
    "stuck": (lambda n: min(n, 19) / 10 + max(n - 19, 0) / 1000, "stick"),
}


class NoteList(Watcher, list):
    note = list.append


def rewrite_timestamps(
    target, compute_time, format_name=None, keeps_order=True, codec="libx264", **options
):
    """Write 50 numbered frames. Unless `keeps_order`, timestamps follow the decoding order."""
    source = write_numbered_video(io.BytesIO(), 50, codec, "mp4", **options)
    source.seek(0)
    with av.open(source) as reader, av.open(target, "w", format_name) as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for index, packet in enumerate(packet for packet in reader.demux() if packet.size):
            indices = [
                round(ticks * 10 * float(packet.time_base)) for ticks in (packet.pts, packet.dts)
            ]
            packet.stream, packet.time_base, packet.duration = stream, Fraction(1, 1000), 1
            packet.pts, packet.dts = (
                round(1000 * compute_time(n)) for n in (indices if keeps_order else [index] * 2)
            )
            writer.mux(packet)
    return target


def assert_true_times(frames, count):
    """Each frame's time is that at which its image was taken."""
    times = np.array([frame.time for frame in frames]) - frames[0].time
    assert times == pytest.approx(np.arange(count) / 10, abs=2e-3)
    assert [*map(read_frame_index, frames)] == pytest.approx(range(count), abs=1.5)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("keeps_order", [True, False])
def test_faulty_timestamps_are_repaired_with_one_note(tmp_path, name, fault, keeps_order):
    compute_time, message = FAULTS[fault]
    path = rewrite_timestamps(tmp_path / name, compute_time, None, keeps_order, **B_FRAMES)
    assert_true_times([*open_video(path, None, notes := NoteList()).frames], 50)
    assert len(notes) == 1 and name in notes[0] and message in notes[0]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
@pytest.mark.parametrize("keeps_order", [True, False])
def test_b_frames_keep_their_variable_times(tmp_path, name, keeps_order):
    times = np.random.default_rng(0).choice([0.04, 0.04, 0.1, 0.3, 5], 52).cumsum().round(2)
    path = rewrite_timestamps(
        tmp_path / name, lambda n: times[n + 2], None, keeps_order, **B_FRAMES
    )
    frames = open_video(path, None, notes := NoteList()).frames
    assert [frame.time for frame in frames] == pytest.approx(
        times[2:] - times[2], abs=1e-4
    )  # a tick
    assert not notes


@pytest.mark.parametrize("name", ["a.avi", "a.h264"])
def test_b_frames_without_presentation_timestamps_are_evenly_spaced(tmp_path, name):
    path = write_numbered_video(tmp_path / name, 30, **B_FRAMES)
    assert_true_times([*open_video(path).frames], 30)


def test_invisible_vp8_frames_take_no_time(tmp_path):
    source, path = (
        write_numbered_video(tmp_path / "a.webm", 10, "libvpx", qmin="2", crf="5"),
        tmp_path / "b.webm",
    )
    with av.open(source) as reader, av.open(path, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in itertools.islice(reader.demux(), 10):
            hidden = av.Packet(bytes([bytes(packet)[0] & ~0x10]) + bytes(packet)[1:])
            hidden.pts, hidden.dts, hidden.time_base = packet.pts, packet.dts, packet.time_base
            hidden.stream = packet.stream = stream
            writer.mux([hidden, packet] if packet.pts == 500 else packet)
    frames = open_video(path, None, notes := NoteList()).frames
    assert [frame.time for frame in frames] == [index / 10 for index in range(10)] and not notes


def test_real_clips_keep_their_times():
    for path in [
        *get_shared_data("video").glob("*.mp4"),
        *get_shared_data("tracks").glob("*/*.mp4"),
    ]:
        frames = itertools.islice(open_video(path, None, notes := NoteList()).frames, 20)
        with av.open(path) as container:
            expected = [frame.time for frame in itertools.islice(container.decode(video=0), 20)]
        assert [frame.time for frame in frames] == [
            round(time, 6) for time in expected
        ] and not notes


def test_timestamps_that_never_advance_are_refused_without_a_frame_rate(tmp_path):
    path = rewrite_timestamps(tmp_path / "a.mp4", lambda n: n / 1000, codec="mjpeg")
    with pytest.raises(MissingFrameRateError, match=r"a\.mp4: its timestamps don't advance.*--fps"):
        open_video(path)
    assert_true_times([*open_video(path, 10).frames], 50)


def test_fps_overrides_valid_timestamps_and_is_checked(tmp_path):
    video = open_video(path := write_numbered_video(tmp_path / "a.mkv", 20), 4)
    assert [frame.time for frame in video.frames] == [index / 4 for index in range(20)]
    assert (video.period, video.duration) == (0.25, pytest.approx(5))
    for fps in 0, -1, float("nan"), 1e9:
        with pytest.raises(InputError, match="--fps from"):
            open_video(path, fps)


@pytest.mark.parametrize("name", ["a.mjpeg", "a.mpjpeg", "a.hevc", "a.gif", "a.apng"])
def test_no_frame_rate_is_assumed(tmp_path, name):
    path, format_name = tmp_path / name, name[2:]
    if format_name in ("gif", "apng"):
        first, *others = (Image.new("L", (32, 32), 2 * index) for index in range(10))
        first.save(path, save_all=True, append_images=others, duration=0)
    elif format_name == "hevc":
        parameters = {"x265-params": "vui-timing-info=0:log-level=none:crf=5"}
        write_numbered_video(path, 10, "libx265", format_name, **parameters)
    else:
        write_numbered_video(path, 10, "mjpeg", format_name)
    with pytest.raises(MissingFrameRateError, match=rf"{name}: .*no timestamps.*--fps"):
        open_video(path)
    assert_true_times([*open_video(path, 10).frames], 10)


def read_until_drop(frames):
    return [*itertools.takewhile(lambda frame: frame.load_image, frames)]


def send_stream(*chunks, interval=0, content_type="video/mp2t"):
    def respond(request):
        request.send_response(200)
        request.send_header("Content-Type", content_type)
        request.end_headers()
        for chunk in chunks:
            request.wfile.write(chunk)
            time.sleep(interval)

    return respond


@pytest.mark.parametrize("source", ["burst", "stuck", "stated rate", "fps"])
def test_a_live_stream_gets_its_true_times(source):
    if source in FAULTS:
        content = rewrite_timestamps(io.BytesIO(), FAULTS[source][0], "mpegts")
    else:
        codec, format_name = ("mjpeg", "mpjpeg") if source == "fps" else ("libx264", "h264")
        content = write_numbered_video(io.BytesIO(), 50, codec, format_name)
    with serve_responses(send_stream(content.getvalue())) as host:
        video = open_video(f"http://{host}/", 10 if source == "fps" else None)
        frames = read_until_drop(video.frames)
    assert video.is_live and np.diff([frame.time for frame in frames]) == pytest.approx(
        0.1, abs=2e-3
    )
    assert len(frames) == 50


def test_live_frames_with_no_rate_are_timed_on_arrival():
    content = write_numbered_video(io.BytesIO(), 12, "mjpeg", "mpjpeg").getvalue()
    parts = [b"--ffmpeg" + part for part in content.split(b"--ffmpeg")[1:]]
    content_type = "multipart/x-mixed-replace;boundary=ffmpeg"
    with serve_responses(send_stream(*parts, interval=0.2, content_type=content_type)) as host:
        frames = read_until_drop(open_video(f"http://{host}/").frames)
    assert len(frames) == 12 and frames[-1].time - frames[0].time > 2 * 11 / 25


@pytest.mark.parametrize(
    ("name", "codec", "tolerance"),
    [
        ("a.mp4", "libx264", 0.1),
        ("a.mkv", "libx264", 0.1),
        ("a.avi", "mjpeg", 0.1),
        ("a.ts", "libx264", 1),  # these state no length, so it is estimated
        ("a.h264", "libx264", 1),
    ],
)
@pytest.mark.parametrize("part", ["middle", "tail"])
def test_a_zero_filled_part_is_a_gap(tmp_path, name, codec, tolerance, part):
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    path = write_numbered_video(tmp_path / name, 120, codec, options=options)
    content = np.fromfile(path, np.uint8)
    content[len(content) * 4 // 10 : len(content) * 7 // 10 if part == "middle" else None] = 0
    content.tofile(path)
    frames = [*open_video(path).frames]
    (gap,) = (index for index, frame in enumerate(frames) if not frame.load_image)
    assert 4 < frames[gap - 1].time < 5.5
    if part == "tail":
        assert gap == len(frames) - 1 and frames[gap].time == pytest.approx(12, abs=tolerance)
    else:
        later_frames = frames[gap + 1 :]
        assert len(later_frames) >= 20
        expected = [read_frame_index(frame) / 10 for frame in later_frames]
        assert [frame.time for frame in later_frames] == pytest.approx(
            expected, abs=tolerance + 0.1
        )
