from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from scratchnet.data.video import VideoFrame, open_video, subsample_frames
from scratchnet.data.video.source import identify_address, is_address, is_video, redact_address
from scratchnet.errors import InputError
from tests.support.clips import make_file_response, read_video, serve_responses, write_video

from scratchnet.data.video.writer import VideoWriter  # isort: skip

TRANSPOSE = Image.Transpose


def draw_corner(size=(64, 48)):
    """Return an image that no rotation or flip leaves the same."""
    image = Image.new("RGB", size, (30, 60, 200))
    image.paste((220, 40, 30), (0, 0, size[0] // 2, size[1] // 3))
    return image


def make_timed_images(count=10, image=None):
    return [(number / 10, image or draw_corner()) for number in range(count)]


def compute_mean_error(a, b):
    assert a.size == b.size
    return np.abs(np.asarray(a, int) - np.asarray(b)).mean()


def test_frames_are_timed_by_their_timestamps_from_the_first(tmp_path):
    times = [0, 0.04, 0.1, 0.6, 0.633, 1.5]
    path = write_video(tmp_path / "a.mkv", [(7 + time, draw_corner()) for time in times])
    video = open_video(path)
    assert [(frame.index, frame.time) for frame in video.frames] == [*enumerate(times)]


@pytest.mark.parametrize(
    ("name", "codec", "format_name"),
    [
        ("a.avi", "mpeg4", None),
        ("a.webm", "libvpx", None),
        ("a.ts", "libx264", None),
        ("a.m1v", "mpeg1video", None),
        ("a.mjpeg", "mjpeg", None),
        ("a.264", "libx264", "h264"),
        ("路口 12:30:00", "libx264", "mp4"),
    ],
)
def test_any_container_gives_all_its_frames_in_order(
    tmp_path, monkeypatch, name, codec, format_name
):
    write_video(tmp_path / name, make_timed_images(), codec, format_name)
    monkeypatch.chdir(tmp_path)
    assert is_video(tmp_path / name)
    frames = [*open_video(name, 10 if codec == "mjpeg" or format_name == "h264" else None).frames]
    assert len(frames) == 10 and (np.diff([frame.time for frame in frames]) > 0.01).all()
    assert compute_mean_error(frames[-1].load_image(), draw_corner()) < 6


@pytest.mark.parametrize(
    ("degrees", "mirrored", "transpose"),
    [
        (90, False, TRANSPOSE.ROTATE_90),
        (180, False, TRANSPOSE.ROTATE_180),
        (-90, False, TRANSPOSE.ROTATE_270),
        (0, True, TRANSPOSE.FLIP_LEFT_RIGHT),
    ],
)
def test_a_rotated_video_is_read_upright(tmp_path, degrees, mirrored, transpose):
    def prepare(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    path = write_video(tmp_path / "a.mp4", make_timed_images(), prepare=prepare)
    assert (
        compute_mean_error(
            next(open_video(path).frames).load_image(), draw_corner().transpose(transpose)
        )
        < 4
    )


def test_non_square_pixels_are_made_square(tmp_path):
    def prepare(stream):
        stream.cctx.sample_aspect_ratio = Fraction(1, 2)

    path = write_video(tmp_path / "a.mp4", make_timed_images(), prepare=prepare)
    assert compute_mean_error(next(open_video(path).frames).load_image(), draw_corner((64, 96))) < 6


def test_joined_recordings_continue_in_time_and_keep_the_first_size(tmp_path):
    first, second = (
        write_video(tmp_path / "a.ts", make_timed_images(30, draw_corner(size))).read_bytes()
        for size in [(64, 48), (128, 96)]
    )
    (path := tmp_path / "joined.ts").write_bytes(first + second)
    frames = [*open_video(path).frames]
    assert [frame.time for frame in frames] == pytest.approx(np.arange(60) / 10)
    assert compute_mean_error(frames[-1].load_image(), draw_corner()) < 6


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_truncated_recording_ends_in_a_gap(tmp_path, name):
    noise = np.random.default_rng(0).integers(256, size=(100, 48, 64, 3), dtype=np.uint8)
    images = [(number / 10, Image.fromarray(pixels)) for number, pixels in enumerate(noise)]
    options = {"movflags": "faststart"} if name == "a.mp4" else None
    path = write_video(tmp_path / name, images, "mpeg4", options=options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    *frames, last = open_video(path).frames
    assert 10 < len(frames) < 70 and all(frame.load_image for frame in frames)
    assert last.load_image is None and last.time == pytest.approx(10, abs=0.11)


@pytest.mark.parametrize("content", [b"", b"some notes\n" * 500, bytes(range(256)) * 50])
@pytest.mark.parametrize("name", ["a.mp4", "a.txt"])
def test_a_file_that_is_no_video_is_refused_by_name(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"{name}: .*video.*; "):
        open_video(tmp_path / name)


def test_an_image_is_no_video_whatever_its_name(tmp_path):
    draw_corner().save(tmp_path / "a.mp4", "BMP")
    assert not is_video(tmp_path / "a.mp4")


def test_a_directory_is_read_in_natural_order_at_its_rate(tmp_path):
    for number in 1, 2, 10:
        Image.new("RGB", (number, 1)).save(tmp_path / f"frame{number}.png")
    (tmp_path / "Thumbs.db").write_bytes(b"0")
    frames = open_video(tmp_path, fps=4).frames
    assert [(frame.time, frame.load_image().width) for frame in frames] == [
        (0, 1),
        (0.25, 2),
        (0.5, 10),
    ]
    with pytest.raises(InputError, match="--fps"):
        open_video(tmp_path)


def test_subsampling_keeps_one_frame_a_period_without_drift():
    frames = [VideoFrame(number, round(number / 30, 6), draw_corner) for number in range(3000)]
    assert [frame.index for frame in subsample_frames(frames, 0.1)] == [*range(0, 3000, 3)]


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_a_recording_on_a_server_is_not_live(tmp_path, name):
    with serve_responses(
        make_file_response(write_video(tmp_path / name, make_timed_images()).read_bytes())
    ) as host:
        video = open_video(f"http://{host}/{name}")
        assert not video.is_live and len([*video.frames]) == 10


def test_a_written_video_keeps_its_times_and_colors_and_plays_before_it_is_closed(tmp_path):
    writer, times = VideoWriter(tmp_path / "a.mp4"), np.cumsum([0, *[0.05, 0.15] * 20])
    for time in times:
        writer.write(draw_corner((63, 48)), 100 + time)
    assert len(read_video(tmp_path / "a.mp4")) >= 25
    writer.close()
    frames = read_video(tmp_path / "a.mp4")
    assert [time for time, _ in frames] == pytest.approx(times, abs=1e-3)
    assert compute_mean_error(frames[-1][1], draw_corner()) < 6


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://admin:hunter2@cam.test:554/1", "rtsp://cam.test:554"),
        ("rtsp://admin:a@hunter2@cam.test/1", "rtsp://cam.test"),
        ("rtsp://admin:hunter2 x@[::1]:554", "rtsp://[::1]:554"),
        ("rtsp://cam.test/user=admin&password=hunter2&channel=1", "rtsp://cam.test"),
        ("http://cam.test?pwd=hunter2", "http://cam.test"),
        ("rtmp://cam.test/live/hunter2", "rtmp://cam.test"),
        ("rtsp://admin:12/hunter2@cam.test/1", "rtsp://…"),
        ("rtsp://admin:a@hunter2#b@cam.test/1", "rtsp://…"),
        ("http://cam.test/?pwd=a@hunter2", "http://…"),
        (' "rtsp://admin:hunter2@cam.test"', "rtsp://cam.test"),
        ("admin:hunter2@cam.test/1", "An address without rtsp:// or the like"),
        ("rtsp://admin:hunter2", "rtsp://…"),
    ],
)
def test_a_redacted_address_holds_no_password_from_any_position(address, name):
    assert redact_address(address) == redact_address(Path(address)) == name
    assert "hunter2" not in identify_address(address)


@pytest.mark.parametrize(
    "template",
    ["admin:{0}@cam.test/live?channel={1}&token={0}", "cam.test/password={0}_channel={1}.sdp"],
)
def test_a_camera_is_the_same_with_a_new_password_but_not_on_another_channel(template):
    address = f"rtsp://{template}".format
    assert identify_address(address("a", 1)) == identify_address(address("b", 1))
    assert identify_address(address("a", 1)) != identify_address(address("a", 2))


@pytest.mark.parametrize("path", ["C:/clips/a.mp4", "12:30:00.mp4", "cam:1.mp4", "./rtsp://a"])
def test_a_colon_does_not_make_an_address(path):
    assert not is_address(path)
