"""Known colors, encoded by the standards' formulas, and read back through their tags."""

import contextlib

import numpy as np
import pytest
from PIL import Image

from scratchnet.data.video import open_video
from scratchnet.errors import InputError
from tests.support.clips import av

from scratchnet.data.video.colors import convert_to_rgb  # isort: skip
from scratchnet.data.video.writer import VideoWriter  # isort: skip

COLORS = np.array([(200, 40, 30), (40, 180, 60), (50, 70, 190), (128, 128, 128), (20, 20, 20)])
BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)  # Kr and Kb
BT709_TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]


def encode_yuv(rgb, weights, is_full_range=False, bit_depth=8):
    """Return the code values [N, 3] of R'G'B' [N, 3] in 0..1. `weights` of None is YCgCo."""
    red, green, blue = rgb.T
    if weights:
        luma = weights[0] * red + (1 - sum(weights)) * green + weights[1] * blue
        chroma = (blue - luma) / (2 - 2 * weights[1]), (red - luma) / (2 - 2 * weights[0])
    else:
        luma, chroma = (
            (red + 2 * green + blue) / 4,
            ((2 * green - red - blue) / 4, (red - blue) / 2),
        )
    scale = 255 if is_full_range else [219, *[224 if weights else 219] * 2]
    offset = [0 if is_full_range else 16, 128, 128]
    return ((np.stack([luma, *chroma], 1) * scale + offset) * 2 ** (bit_depth - 8)).round()


def write_colors(path, values, size=(64, 48), pix_fmt="yuv420p", codec="libx264", **tags):
    """Write a flat frame for each row of `values` [N, 3], which has a value for each plane."""
    with av.open(path, "w") as container:
        lossless = {"qp": "0", "preset": "ultrafast"} if codec == "libx264" else {"qmax": "2"}
        stream = container.add_stream(codec, 10, lossless)
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = *size, pix_fmt
        for name, code in tags.items():
            setattr(stream.cctx, name, code)
        for index, row in enumerate(values):
            frame = av.VideoFrame(*size, pix_fmt)
            for plane, value in zip(frame.planes, row, strict=True):
                np.frombuffer(plane, np.uint16 if "10" in pix_fmt else np.uint8)[:] = value
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_colors(path):
    return np.array([frame.load_image().getpixel((20, 20)) for frame in open_video(path).frames])


@pytest.mark.parametrize(
    ("weights", "settings"),
    [
        (BT601, {"size": (1024, 576)}),
        (BT709, {"size": (1280, 544)}),
        (BT709, {"size": (720, 1280)}),
        (BT709, {"size": (1280, 720), "color_range": 2}),
        (BT601, {"size": (1280, 720), "colorspace": 6}),
        (BT601, {"size": (1280, 720), "codec": "mjpeg", "pix_fmt": "yuvj420p", "color_range": 2}),
        (BT709, {"colorspace": 1}),
        (BT709, {"colorspace": 1, "pix_fmt": "yuv420p10le"}),
        (BT709, {"colorspace": 1, "pix_fmt": "yuv420p10le", "color_range": 2}),
        (BT601, {"colorspace": 3}),  # reserved
        ((0.30, 0.11), {"colorspace": 4}),  # FCC
        ((0.212, 0.087), {"colorspace": 7}),  # SMPTE 240M
        (BT2020, {"colorspace": 9}),
        (None, {"colorspace": 8}),
        (None, {"colorspace": 8, "color_range": 2}),
        (None, {"colorspace": 8, "pix_fmt": "yuv420p10le"}),
    ],
    ids=str,
)
def test_colors_are_decoded_by_their_tags_or_the_players_default(tmp_path, weights, settings):
    bit_depth = 10 if "10" in settings.get("pix_fmt", "") else 8
    values = encode_yuv(COLORS / 255, weights, settings.get("color_range") == 2, bit_depth)
    path = write_colors(tmp_path / "a.mkv", values, **settings)
    assert read_colors(path) == pytest.approx(COLORS, abs=3)


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuvj422p", "yuv444p10le", "gray", "bgra", "rgb0"])
@pytest.mark.parametrize("size", [(48, 37), (80, 37), (50, 37)])
def test_the_conversion_equals_pyavs(pix_fmt, size):
    pixels = np.random.default_rng(0).integers(256, size=(37, 48, 3), dtype=np.uint8)
    frame = av.VideoFrame.from_ndarray(pixels).reformat(format=pix_fmt)
    expected = np.asarray(frame.to_image(width=size[0], height=size[1]))
    assert np.array_equal(convert_to_rgb(frame, "h264", size), expected)


def test_gbr_planes_are_not_taken_for_yuv(tmp_path):
    path = write_colors(tmp_path / "a.avi", COLORS[:, [1, 2, 0]], pix_fmt="gbrp", codec="utvideo")
    assert read_colors(path).tolist() == COLORS.tolist()


@pytest.mark.parametrize("transfer", [1, 16, 18], ids=["SDR", "PQ", "HLG"])
def test_wide_gamut_and_hdr_video_gives_the_colors_that_it_was_made_from(tmp_path, transfer):
    colors = np.array([(190, 90, 80), (90, 180, 100), (80, 90, 190), (128, 128, 128), (30, 30, 30)])
    light = (colors / 255) ** 2.4 @ np.transpose(BT709_TO_BT2020)  # ITU-R BT.2087
    if transfer == 16:  # with white at 203 cd/m²
        power = (light * 203 / 10_000) ** (2610 / 16384)
        signal = ((107 / 128 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    elif transfer == 18:
        luminance = light @ [[0.2627], [0.6780], [0.0593]] * 0.203
        scene = light * 0.203 * luminance ** (-0.2 / 1.2)
        upper = 0.17883277 * np.log(12 * scene.clip(min=1 / 12) - 0.28466892) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    else:
        signal = light ** (1 / 2.4)
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    values = encode_yuv(signal, BT2020, bit_depth=10)
    path = write_colors(tmp_path / "a.mkv", values, pix_fmt="yuv420p10le", **tags)
    assert read_colors(path) == pytest.approx(colors, abs=5)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"colorspace": 10}, "color matrix BT.2020 constant luminance"),
        ({"colorspace": 14}, "color matrix ICtCp"),
        ({"color_trc": 9}, "transfer function log 100"),
        ({"color_primaries": 10}, "color primaries CIE XYZ"),
    ],
)
def test_a_tag_that_is_not_supported_is_named(tmp_path, tags, message):
    path = write_colors(tmp_path / "a.mkv", [(128, 128, 128)], **tags)
    with pytest.raises(InputError, match=rf"a\.mkv: .*{message}.*convert"):
        next(open_video(path).frames)


@pytest.mark.parametrize("size", [(64, 48), (1280, 720)])
def test_a_recorded_video_reads_back_in_its_colors(tmp_path, size):
    with contextlib.closing(VideoWriter(tmp_path / "a.mp4")) as writer:
        for index, color in enumerate(COLORS.tolist()):
            writer.write(Image.new("RGB", size, tuple(color)), index / 10)
    assert read_colors(tmp_path / "a.mp4") == pytest.approx(COLORS, abs=4)
