"""Finding and decoding images, including deep ones and those that Pillow alone refuses."""

import io
import struct
import subprocess
import sys
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin

from scratchnet.data.filesystem import find_images
from scratchnet.data.images import read_image, read_square
from scratchnet.errors import InputError
from tests.data.samples import get_shared_data, write_images


@pytest.mark.parametrize(
    ("mode", "value", "image_format", "expected"),
    [
        ("1", 1, "PNG", (255, 255, 255)),
        ("L", 90, "PNG", (90, 90, 90)),
        ("I;16", 100 * 257, "PNG", (100, 100, 100)),
        ("I;16", 100 * 257, "PPM", (100, 100, 100)),
        ("I;16B", 3 * 257, "TIFF", (3, 3, 3)),
        ("F", 0.2, "TIFF", (51, 51, 51)),
        ("P", (10, 20, 30), "GIF", (10, 20, 30)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "PNG", (255, 204, 204)),
        ("CMYK", (255, 0, 0, 0), "TIFF", (0, 255, 255)),
    ],
)
def test_every_mode_reads_as_rgb_whatever_the_name(tmp_path, mode, value, image_format, expected):
    Image.new(mode, (3, 2), value).save(tmp_path / "image.jpg", image_format)
    image = read_image(tmp_path / "image.jpg")
    assert (image.mode, image.size, image.getpixel((0, 0))) == ("RGB", (3, 2), expected)


def test_a_transparent_palette_color_shows_white(tmp_path):
    Image.new("P", (2, 2), (10, 20, 30)).save(tmp_path / "a.png", transparency=0)
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tiff"])
def test_an_image_is_rotated_by_its_exif_orientation(tmp_path, name):
    stored = Image.new("L", (64, 32))
    stored.paste(255, (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6  # The stored left edge is the top.
    stored.save(tmp_path / name, exif=exif)
    assert read_image(tmp_path / name).size == (32, 64)
    assert (read_square(tmp_path / name, 2)[..., 0] > 127).tolist() == [[1, 1], [0, 0]]


def test_an_image_with_invalid_exif_is_read(tmp_path):
    Image.new("RGB", (4, 2)).save(tmp_path / "a.png", exif=b"Exif\0\0rubbish, not TIFF")
    assert read_image(tmp_path / "a.png").size == (4, 2)


def test_a_square_is_pillows_bilinear_resize_of_the_whole_image(tmp_path):
    write_images(tmp_path, "a.png")
    with Image.open(tmp_path / "a.png") as image:
        expected = image.resize((5, 5), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(read_square(tmp_path / "a.png", 5), expected)


def test_draft_decoding_of_a_large_jpeg_hardly_changes_the_pixels(tmp_path):
    write_images(tmp_path, "small.png")
    read_image(tmp_path / "small.png").resize((1603, 1201)).save(tmp_path / "a.jpg", quality=95)
    with Image.open(tmp_path / "a.jpg") as image:
        expected = np.asarray(image.resize((32, 32), Image.Resampling.BILINEAR), int)
    assert np.abs(read_square(tmp_path / "a.jpg", 32) - expected).mean() < 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (b"P6 8 8 255 short", "damaged"),
        (b"P6 12000 12000 255 ", "more than 120,000,000 pixels"),
        (b"GIF89a" + struct.pack("<HH", 65535, 65535) + b"\0\0\0," + bytes(10), "more than"),
    ],
)
def test_an_unreadable_file_gets_one_line_with_its_name(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=f"^.*a.jpg: .*{cause}.*$"):
        read_image(tmp_path / "a.jpg")


def test_directories_are_walked_in_natural_order_without_system_files(tmp_path):
    write_images(tmp_path, "f10.png", "f2.PNG", "b/1.png", ".cache/1.png", "__MACOSX/1.png")
    for junk in ("Thumbs.db", "._f2.png", "notes.txt", "GT.csv"):
        (tmp_path / junk).write_text("BM junk")
    (tmp_path / "no-suffix").write_bytes((tmp_path / "f10.png").read_bytes())
    (tmp_path / "b/loop").symlink_to(tmp_path)
    expected = ["b/1.png", "f2.PNG", "f10.png", "no-suffix"]
    assert find_images([tmp_path]) == [tmp_path / name for name in expected]


def test_missing_files_and_empty_directories_stay_to_be_reported(tmp_path):
    inputs = [tmp_path / "gone.jpg", tmp_path]
    assert find_images(inputs) == inputs
    with pytest.raises(InputError, match="contains no images"):
        read_image(tmp_path)


def test_real_images_in_unusual_encodings_are_read():
    paths = find_images([get_shared_data("odd-images")])
    assert [read_square(path, 16).std() > 5 for path in paths] == [True] * 7


def test_opening_a_model_and_decoding_import_no_data_set_code():
    modules = {"yaml", *(f"scratchnet.data.{name}" for name in ("dataset", "grouping", "frames"))}
    imports = "import sys, scratchnet.modelfile, scratchnet.data.images"
    code = f"{imports}; sys.exit(bool({modules} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("image_format", ["JPEG", "BMP", "PPM", "JPEG2000", "AVIF"])
def test_an_image_is_found_in_a_directory_whatever_its_name(tmp_path, image_format):
    Image.new("RGB", (8, 8)).save(tmp_path / "frame.001", image_format)
    (tmp_path / "notes.txt").write_text("BMW and P1 car park")
    assert find_images([tmp_path]) == [tmp_path / "frame.001"]


RAMP = np.arange(256.0).repeat(16).reshape(64, 64)


def read_values(values, dtype, directory):
    Image.fromarray(values.astype(dtype)).save(directory / "a.tiff")
    return np.asarray(read_image(directory / "a.tiff"), int)[..., 0]


def encode_chunk(chunk_type, content):
    body = chunk_type + content
    return struct.pack(">I", len(content)) + body + zlib.crc32(body).to_bytes(4)


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("u2", 0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        *(("u2", 7044, 7428), ("i4", 0, 255), ("i4", -900, -100), ("i4", 2e9, 2e9 + 510)),
        *(("f4", 0, 1), ("f4", 0, 255), ("f4", 0.50, 0.52), ("f4", 280, 300), ("f4", -1, 1)),
    ],
)
def test_a_ramp_reads_as_its_8_bit_equivalent(dtype, black, white, tmp_path):
    pixels = read_values(black + RAMP / 255 * (white - black), dtype, tmp_path)
    assert np.abs(pixels - RAMP).max() <= 1


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (RAMP * 100 + 20000, (RAMP * 100 + 20000) / 257),
        (RAMP // 16 * 257, RAMP // 16),
        (RAMP * 8 + 1000, (RAMP * 8 + 1000) * 255 / 4095),
    ],
    ids=["16-bit", "converted from 8-bit", "12-bit"],
)
def test_an_image_that_suits_its_bit_depth_keeps_its_brightness(values, expected, tmp_path):
    assert np.abs(read_values(values, "u2", tmp_path) - expected).max() < 0.51


@pytest.mark.parametrize(
    ("dtype", "outlier", "expected"),
    [("u2", 60000, 255), ("u2", 3, 0), ("f4", 1e30, 255), ("f4", np.nan, 0), ("f4", np.inf, 0)],
)
def test_hot_dead_and_missing_pixels_do_not_cost_contrast(dtype, outlier, expected, tmp_path):
    values, pixels = RAMP * 2 + 7000, RAMP.copy()
    values[10:14, 5], pixels[10:14, 5] = outlier, expected
    values[:, -8:] = pixels[:, -8:] = 0
    assert np.array_equal(read_values(values, dtype, tmp_path), pixels)


def test_flat_frames_stay_flat(tmp_path):
    assert (read_values(RAMP * 0 + 7000, "u2", tmp_path) == 27).all()
    assert (read_values(RAMP * np.nan, "f4", tmp_path) == 0).all()
    assert np.ptp(read_values(RAMP % 3 + 7000, "u2", tmp_path)) <= 8


def test_narrow_16_bit_color_keeps_its_contrast(tmp_path):
    expected = np.stack([RAMP, RAMP.T, RAMP[::-1]], axis=2)
    rows = b"".join(b"\0" + row.tobytes() for row in (expected * 2 + 7000).astype(">u2"))
    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 64, 64, 16, 2, 0, 0, 0))
    body = encode_chunk(b"IDAT", zlib.compress(rows)) + encode_chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
    assert np.array_equal(read_image(tmp_path / "a.png"), expected)


@pytest.fixture(params=[{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def jpeg(request, rng):
    image = Image.fromarray(rng.integers(0, 256, (48, 32, 3), np.uint8))
    image.save(content := io.BytesIO(), "JPEG", quality=30, **request.param)
    return content.getvalue()


@pytest.mark.parametrize("missing_count", [1, 2])
def test_a_jpeg_without_its_end_marker_is_read(jpeg, missing_count, tmp_path):
    (tmp_path / "a.jpg").write_bytes(jpeg[:-missing_count])
    assert np.array_equal(read_image(tmp_path / "a.jpg"), Image.open(io.BytesIO(jpeg)))
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_truncated_jpeg_is_refused_wherever_it_is_cut(jpeg, tmp_path):
    markers = [index for index, byte in enumerate(jpeg[:-8]) if byte == 0xFF]
    for length in (*markers, *(index + 2 for index in markers), *range(9, len(jpeg) - 8, 31)):
        (tmp_path / "a.jpg").write_bytes(jpeg[:length])
        with pytest.raises(InputError):
            read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("name", ["a.png", "a.001"])
def test_a_png_with_a_large_text_chunk_is_read_in_little_memory(name, tmp_path):
    (metadata := PngImagePlugin.PngInfo()).add_text("log", "a" * 20_000_000, zip=True)
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (4, 2), "red").save(tmp_path / name, "PNG", pnginfo=metadata, exif=exif)
    tracemalloc.start()
    image = read_image(*find_images([tmp_path]))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (image.size, image.getpixel((0, 0))) == ((2, 4), (255, 0, 0))
    assert peak_bytes < 8_000_000 and PngImagePlugin.MAX_TEXT_CHUNK == 2**20
