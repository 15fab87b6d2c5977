"""Image decoding: any file that Pillow opens becomes upright 8-bit RGB, as a viewer shows it.

This covers EXIF rotation, transparency, images of more than 8 bits, and in-memory repairs of files
that hold all their pixels but that Pillow refuses.
"""

import contextlib
import contextvars
import io
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from scratchnet.data import is_legacy
from scratchnet.data.cache import get_host_memory
from scratchnet.data.filesystem import is_metadata_limit_error
from scratchnet.errors import InputError

MAX_PIXELS = 120_000_000
MAX_READER_THREADS = 4  # and fewer unless each has memory for an image of `MAX_PIXELS`
MIN_THREADED_BYTES = 16_000  # Smaller files take less time to decode than to pass to a thread.

_PEAK_BYTES_PER_PIXEL = 16  # while transparency is composited on white
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
_DEEP_COLOR_RAW_MODE = re.compile(r"(RGB[AX]?;16)([BLN])")

_BIT_DEPTHS = (8, 10, 12, 14, 16)  # of sensors whose values are stored unshifted
_MIN_RANGE_FRACTION = 0.25  # An image that spans less of its nominal range is stretched.
_MIN_INTEGER_SPAN = 64  # limits the gain, so that a blank frame's noise stays faint
_OUTLIER_FRACTION = 0.001  # at each end: hot and dead pixels
_MAX_SAMPLE_COUNT = 2**20

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA_CHUNKS = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # marker and length
_JPEG_FRAME_MARKERS, _JPEG_SCAN_MARKER = b"\xc0\xc1\xc2\xc9\xca", b"\xda"
# Arbitrary entropy-coded data, before and after each of the eight restart markers.
_JPEG_FILLER = b"".join(bytes([*range(37, 250, 3), 0xFF, 0xD0 + i % 8]) for i in range(9))


class DecodedImage(NamedTuple):
    """An upright RGB image, and facts about its file.

    Attributes:
        image: The pixels, which may have been downscaled while decoding.
        size: The upright width and height, before any downscaling.
        orientation: The EXIF orientation, from 1 to 8.
        is_lossy: Whether the file's format is lossy.
        is_windowed: Whether it has more than 8 bits, of whose range a part was mapped to 0..255.
    """

    image: Image.Image
    size: tuple[int, int]
    orientation: int
    is_lossy: bool = False
    is_windowed: bool = False


def read_image(path: Path, side: int | None = None) -> Image.Image:
    """Return the image at `path`, upright and in 8-bit RGB. Raise InputError if it is unreadable.

    With `side`, a large JPEG may be returned at side × side, which is much faster to decode.
    """
    return decode_image(path, side).image


def read_square(path: Path, side: int) -> NDArray[np.uint8]:
    """Return the whole image at `path`, stretched to [side, side, 3]."""
    return resize_to_square(read_image(path, side), side)


def read_squares(paths: Sequence[Path], side: int) -> list[NDArray[np.uint8] | InputError]:
    """Return `read_square` of each of `paths`, or the error that it raised."""
    return [*read_in_parallel(lambda path: read_square(path, side), paths)]


def find_decoding_faults(paths: Iterable[Path]) -> Iterator[str]:
    """Yield an error message for each image in `paths` that can't be read."""
    results = read_in_parallel(lambda path: read_square(path, 1), paths)
    return (str(result) for result in results if isinstance(result, InputError))


def read_in_parallel[T](
    read: Callable[[Path], T], paths: Iterable[Path], chunk_size: int = 64
) -> Iterator[T | InputError]:
    """Yield `read(path)` for each of `paths` in order, or the InputError that it raised.

    Large files are read on a thread pool. Up to `chunk_size` results are in memory at once.
    """

    def try_read(path: Path) -> T | InputError:
        try:
            return read(path)
        except InputError as error:
            return InputError(*error.faults)  # without its traceback, which holds the image

    for chunk in itertools.batched(paths, chunk_size):
        sizes = (path.stat().st_size for path in chunk[::8] if path.is_file())
        if len(chunk) == 1 or not any(size >= MIN_THREADED_BYTES for size in sizes):
            yield from map(try_read, chunk)
            continue
        max_image_count = get_host_memory() // (MAX_PIXELS * _PEAK_BYTES_PER_PIXEL)
        thread_count = min(max(max_image_count, 1), MAX_READER_THREADS)
        # Threads restore each other's warning filters in any order, so the caller's are saved here.
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(thread_count) as pool:
            futures = [pool.submit(contextvars.copy_context().run, try_read, p) for p in chunk]
            results = [future.result() for future in futures]
        yield from results


def resize_to_square(image: Image.Image, side: int) -> NDArray[np.uint8]:
    """Stretch `image` to [side, side, 3] with a bilinear filter."""
    return np.array(image.resize((side, side), Image.Resampling.BILINEAR))


def fit_longer_side(size: tuple[int, int], side: int) -> tuple[int, int]:
    """Scale `size` (width, height) so that the longer side is `side`, and the other at least 1."""
    width, height = (max(side * length // max(size), 1) for length in size)
    return width, height


def decode_image(path: Path, side: int | None = None) -> DecodedImage:
    """Read an image as `read_image` does, and return it with its original size and orientation."""
    try:
        # Pillow warns of odd metadata, which we don't need, and of sizes, which we limit.
        with warnings.catch_warnings(action="ignore"):
            try:
                return _decode_source(path, side)
            except (OSError, ValueError) as error:
                if not (repaired := _repair_image(path, error)):
                    raise
            return _decode_source(repaired, side)
    except Exception as error:  # Pillow's decoders raise a dozen error types on damaged files.
        raise InputError(f"{path}: {_describe_error(error)}") from error


def _decode_source(source: Path | BinaryIO, side: int | None) -> DecodedImage:
    """Decode a file or stream. Pillow's errors propagate."""
    with Image.open(source) as file:
        if file.width * file.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image: Image.Image = file
        stored_size, is_deep_color = file.size, _is_deep_color(file)
        # A JPEG decodes much faster at a fraction of its size. The margin leaves the
        # filtering to the resize, and the box leaves out what rounding the size up added.
        if side and (draft := file.draft(None, (4 * side, 4 * side))):
            image = file.resize((side, side), Image.Resampling.BILINEAR, box=draft[1])
        orientation = _load_upright(image)
        upright_size = stored_size[::-1] if orientation > 4 else stored_size
        size = image.size if image is file else upright_size
        image, is_windowed = _reduce_depth(image, source if is_deep_color else None)
        is_lossy = file.format in _LOSSY_FORMATS
        return DecodedImage(_convert_to_rgb(image), size, orientation, is_lossy, is_windowed)


def _load_upright(image: Image.Image) -> int:
    """Decode `image` and rotate it in place. Return its EXIF orientation."""
    image.load()
    orientation = 1
    with contextlib.suppress(Exception):  # Broken metadata doesn't affect the pixels.
        orientation = range(9).index(image.getexif().get(ExifTags.Base.Orientation, 1)) or 1
        ImageOps.exif_transpose(image, in_place=True)
    return orientation


def _reduce_depth(
    image: Image.Image, deep_color_source: Path | BinaryIO | None
) -> tuple[Image.Image, bool]:
    """Return `image` in 8 bits, and whether a window narrower than its nominal range was used."""
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if not is_legacy() and (window := _find_window(values)):
            return Image.fromarray(_scale_window(values, *window)), True
        # Pillow's own conversion clips deep grays at 255, which turns most of them white.
        return Image.fromarray(_scale_nominal_range(values)), False
    if deep_color_source and not is_legacy():
        pixels = np.array(image)
        values = pixels[..., :3].astype(np.uint16) << 8 | _read_low_bytes(deep_color_source)
        if window := _find_window(values):
            for channel in range(3):
                pixels[..., channel] = _scale_window(values[..., channel], *window)
            return Image.fromarray(pixels), True
    return image, False


def _is_deep_color(file: ImageFile.ImageFile) -> bool:
    """Return whether `file`, which is not yet loaded, has 16 bits for each color channel."""
    return bool(file.tile and _DEEP_COLOR_RAW_MODE.search(str(file.tile[0].args)))


def _read_low_bytes(source: Path | BinaryIO) -> NDArray[np.uint8]:
    """Return the low bytes [H, W, 3] of 16-bit color, which Pillow drops, by a byte swap."""

    def swap_byte_order(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(swap_byte_order, argument))
        if match := _DEEP_COLOR_RAW_MODE.fullmatch(str(argument)):
            return match[1] + ("L" if match[2] == "B" else "B")  # Native is little-endian.
        return argument

    with Image.open(source) as file:
        file.tile = [tile._replace(args=swap_byte_order(tile.args)) for tile in file.tile]
        _load_upright(file)
        return np.asarray(file)[..., :3]


def _describe_error(error: Exception) -> str:
    """Return the cause of a decoding `error` and its remedy, for a message."""
    match error:
        case FileNotFoundError():
            return "no such file; check the path"
        case IsADirectoryError():
            return "the directory contains no images; check the path"
        case PermissionError():
            return "permission denied; make the file readable"
        case OSError(filename=str()):
            return f"{error.strerror}; check the path"
        case UnidentifiedImageError():
            return "not an image that Pillow can read; convert it to JPEG or PNG, or remove it"
        case Image.DecompressionBombError():
            return f"the image has more than {MAX_PIXELS:,} pixels; scale it down"
        case MemoryError():
            return "the image doesn't fit in memory; scale it down"
        case _:
            return f"the image is damaged ({error}); replace or remove it"


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert `image` to RGB, and composite any transparency on white."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def _scale_nominal_range(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Map 0..65535 (0..1 for floats, or 0..maximum if that is larger) to 0..255."""
    clipped = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0).clip(min=0)
    white = max(clipped.max(), 1 if values.dtype.kind == "f" else 65535)
    return np.asarray(np.rint(clipped * (255 / white)), np.uint8)


def _find_window(values: NDArray[Any]) -> tuple[float, float] | None:
    """Return the range of `values` to map to 0..255, or None if the nominal range suits them."""
    is_integer = values.dtype.kind != "f"
    nominal_white = 65535 if is_integer else 1
    stride = math.ceil(math.sqrt(values.size / _MAX_SAMPLE_COUNT))
    samples = values[::stride, ::stride].astype(np.float64).ravel()
    # Exact black and white also mark missing and saturated pixels, such as a border or a caption.
    samples = samples[np.isfinite(samples) & (samples != 0) & (samples != nominal_white)]
    if not len(samples) or (is_integer and not (samples % 257).any()):  # 257 × an 8-bit image
        return None
    low, high = _find_inlier_range(samples)
    if low == high:
        return None

    def fills_range(white: float) -> bool:
        """Return whether the values span enough of the range from 0 to `white`."""
        return low > -white / 8 and high - low >= _MIN_RANGE_FRACTION * white

    if fills_range(np.max(values, where=np.isfinite(values), initial=nominal_white)):
        return None
    if not is_integer:
        return low, high
    white = next((2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits), high)
    if fills_range(white):
        return 0, white
    span = max(high - low, _MIN_INTEGER_SPAN)
    black = max((low + high - span) / 2, min(low, 0))
    return black, black + span


def _scale_window(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """Map `black`..`white` to 0..255, and clip the rest. NaN and infinities become 0."""
    scaled = values.astype(np.float64)
    scaled[~np.isfinite(scaled)] = black
    scaled.clip(black, white, out=scaled)
    scaled -= black
    scaled *= 255 / (white - black)
    return np.asarray(np.rint(scaled, out=scaled), np.uint8)


def _find_inlier_range(samples: NDArray[np.float64]) -> tuple[float, float]:
    """Return the minimum and maximum of `samples`, ignoring the few that lie far from the rest."""
    outlier_count = round(_OUTLIER_FRACTION * len(samples)) + (len(samples) >= 32)
    ranks = [outlier_count, -1 - outlier_count]
    low, high = np.partition(samples, ranks)[ranks]
    if low < high:
        samples = samples[np.abs(samples - (low + high) / 2) <= high - low]
    return float(samples.min()), float(samples.max())


def _repair_image(path: Path, error: Exception) -> io.BytesIO | None:
    """Return a readable copy of the file on which Pillow raised `error`, or None if none exists."""
    if is_metadata_limit_error(error):
        with path.open("rb") as file:
            return _strip_png_metadata(file)
    if isinstance(error, OSError) and "truncated" in str(error):
        with path.open("rb") as file:
            if file.read(2) == _JPEG_START:
                return _append_jpeg_end(_JPEG_START + file.read())
    return None


def _strip_png_metadata(file: BinaryIO) -> io.BytesIO:
    """Copy a PNG without its text and color profile, which are neither read nor inflated."""
    stripped, file_size = io.BytesIO(), file.seek(0, io.SEEK_END)
    file.seek(stripped.write(_PNG_SIGNATURE))
    while len(header := file.read(8)) == 8:
        size = min(int.from_bytes(header[:4]) + 4, file_size)  # with the CRC
        if header[4:] in _PNG_METADATA_CHUNKS:
            file.seek(size, io.SEEK_CUR)
        else:
            stripped.write(header + file.read(size))
    return stripped


def _append_jpeg_end(content: bytes) -> io.BytesIO | None:
    """Append the end marker, if that is all that `content` lacks.

    At an early end marker the decoder invents the remaining pixels. So the file is complete only
    if it decodes the same with arbitrary data before the marker.
    """
    if content.endswith(bytes(16)):  # An interrupted write may leave the rest of a file zeroed.
        content = content.rstrip(b"\0")
    content = content.removesuffix(b"\xff")
    if not _has_all_scans(content):
        return None
    terminated, padded = (io.BytesIO(content + tail + _JPEG_END) for tail in (b"", _JPEG_FILLER))
    with Image.open(terminated) as first, Image.open(padded) as second:
        return terminated if first.tobytes() == second.tobytes() else None


def _has_all_scans(content: bytes) -> bool:
    """Return whether the scan headers cover every coefficient of every component, to bit 0."""
    missing: set[tuple[int, int]] = set()
    offset = 0
    while match := _JPEG_SEGMENT.search(content, offset):
        offset = match.start(2) + max(int.from_bytes(match[2]), 2)
        segment = content[match.end() : offset]
        if match[1] in _JPEG_FRAME_MARKERS:
            missing = {(component, index) for component in segment[6::3] for index in range(64)}
        elif match[1] == _JPEG_SCAN_MARKER and offset <= len(content):
            first, last, bit_positions = segment[-3:]
            if not bit_positions & 0x0F:
                missing -= {(c, index) for c in segment[1:-3:2] for index in range(first, last + 1)}
    return not missing
