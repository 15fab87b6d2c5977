"""Convert decoded YUV frames to RGB with BT.709 primaries, and tone-map HDR (PQ and HLG).

Color tags are the code points of ITU-T H.273.
"""

import functools
import threading

import av
import numpy as np
from av.video.reformatter import Interpolation
from PIL import Image, ImageFilter

BT709, UNSPECIFIED, BT601, YCGCO = 1, 2, 6, 8  # matrix coefficients
PQ, HLG = 16, 18  # transfer characteristics
LIMITED_RANGE, FULL_RANGE = 1, 2
REFERENCE_WHITE = 203  # cd/m² in HDR video, by ITU-R BT.2408
DISPLAY_GAMMA = 2.4  # ITU-R BT.1886
KNEE = 0.75  # the fraction of reference white above which highlights are compressed
LUT_SIZE = 52  # so that its nodes are every fifth 8-bit level

_UNSUPPORTED = {
    "color matrix": {
        10: "BT.2020 constant luminance",
        11: "SMPTE 2085",
        12: "chromaticity-derived",
        13: "chromaticity-derived constant luminance",
        14: "ICtCp",
        15: "IPT-C2",
        16: "YCgCo-Re",
        17: "YCgCo-Ro",
    },
    "transfer function": {8: "linear", 9: "log 100", 10: "log 316", 17: "SMPTE 428", 256: "V-Log"},
    "color primaries": {10: "CIE XYZ", 256: "V-Gamut"},
}
_ACCURATE_INTERPOLATION = (
    Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
)
_D65 = 0.3127, 0.3290
_BT709_GAMUT = (0.640, 0.330), (0.300, 0.600), (0.150, 0.060)  # CIE x, y of red, green and blue
_BT2020_GAMUT = (0.708, 0.292), (0.170, 0.797), (0.131, 0.046)
_P3_GAMUT = (0.680, 0.320), (0.265, 0.690), (0.150, 0.060)
_WIDE_GAMUTS = {9: _BT2020_GAMUT, 11: _P3_GAMUT, 12: _P3_GAMUT}  # the rest are close to BT.709
_SUPPORTED_MATRICES = BT709, 4, 5, BT601, 7, YCGCO, 9  # 4 is FCC, 7 SMPTE 240M and 9 BT.2020
_BT601_CODECS = "mjpeg", "mjpegb", "jpegls", "amv", "sp5x", "mxpeg", "smvjpeg", "webp", "theora"


def find_unsupported_tag(frame: av.VideoFrame) -> str | None:
    """Return the name and value of a tag of `frame` that `convert_to_rgb` can't apply, if any."""
    codes = frame.colorspace, frame.color_trc, frame.color_primaries
    tags = zip(_UNSUPPORTED.items(), codes, strict=True)
    return next((f"{tag} {names[code]}" for (tag, names), code in tags if code in names), None)


def convert_to_rgb(frame: av.VideoFrame, codec_name: str, size: tuple[int, int]) -> Image.Image:
    """Return `frame`, which `codec_name` decoded, as an RGB image of `size`: width, height."""
    if frame.colorspace not in _SUPPORTED_MATRICES:
        # H.273's reserved values mean unspecified, and so does GBR on a YUV pixel format.
        is_hd = frame.width >= 1280 or frame.height > 576
        frame.colorspace = BT709 if is_hd and codec_name not in _BT601_CODECS else BT601
    needs_lut = frame.color_trc in (PQ, HLG) or frame.color_primaries in _WIDE_GAMUTS
    # The table would amplify the rounding errors of swscale's fast path.
    interpolation = _ACCURATE_INTERPOLATION if needs_lut else None
    if frame.colorspace == YCGCO:
        image = _convert_ycgco(frame, size)
    elif size[0] % 16:  # `reformat_to` takes only aligned rows
        image = frame.to_image(width=size[0], height=size[1], interpolation=interpolation)
    else:  # Pillow stores four bytes a pixel, so this is faster than `to_image`'s three
        buffer = _get_rgbx_buffer(size, threading.get_ident())
        frame.reformat_to(buffer, interpolation=interpolation)
        plane = buffer.planes[0]
        image = Image.frombytes("RGB", size, memoryview(plane), "raw", "RGBX", plane.line_size)
    return image.filter(_build_lut(frame.color_trc, frame.color_primaries)) if needs_lut else image


@functools.lru_cache(maxsize=2)
def _get_rgbx_buffer(size: tuple[int, int], thread_id: int) -> av.VideoFrame:
    """Return a thread's reused frame: a new HD buffer's page faults cost more than decoding."""
    return av.VideoFrame(*size, "rgb0")


def _convert_ycgco(frame: av.VideoFrame, size: tuple[int, int]) -> Image.Image:
    """Return a YCgCo `frame` as an RGB image of `size`: width, height."""
    is_full_range = frame.color_range == FULL_RANGE or frame.format.name.startswith("yuvj")
    color_range = FULL_RANGE if is_full_range else LIMITED_RANGE
    planes = frame.to_ndarray(  # with one matrix on both sides, swscale only resamples
        format="yuv444p", width=size[0], height=size[1], src_colorspace="itu601",
        dst_colorspace="itu601", src_color_range=color_range, dst_color_range=color_range,
    ).astype(np.float32)  # fmt: skip
    luma, green, orange = planes[0], planes[1] - 128, planes[2] - 128
    rgb = np.stack([luma - green + orange, luma + green, luma - green - orange], -1)
    if not is_full_range:
        rgb = (rgb - 16) * (255 / 219)
    return Image.fromarray(rgb.round().clip(0, 255).astype(np.uint8))


@functools.cache
def _build_lut(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    """Build the table from R'G'B' with these tags to R'G'B' in BT.709."""
    signal = np.indices([LUT_SIZE] * 3).reshape(3, -1)[::-1].T / (LUT_SIZE - 1)  # red is fastest
    is_hdr = transfer in (PQ, HLG)
    default_gamut = _BT2020_GAMUT if is_hdr and primaries == UNSPECIFIED else _BT709_GAMUT
    to_xyz = _compute_xyz_matrix(_WIDE_GAMUTS.get(primaries, default_gamut))
    to_bt709 = np.linalg.solve(_compute_xyz_matrix(_BT709_GAMUT), to_xyz)
    light = (_linearize_signal(signal, transfer) @ to_bt709.T).clip(min=0)
    if is_hdr:  # one gain for the three channels keeps the hue
        peak = light.max(1, keepdims=True).clip(min=KNEE)
        excess = (peak - KNEE) / (1 - KNEE)
        light *= (KNEE + (1 - KNEE) * excess / (1 + excess)) / peak
    table = light.clip(max=1) ** (1 / DISPLAY_GAMMA)
    return ImageFilter.Color3DLUT(LUT_SIZE, table.astype(np.float32).ravel())


def _linearize_signal(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return the display light [N, 3] of R'G'B' `signal` [N, 3] in 0..1. Reference white is 1."""
    light: np.ndarray
    if transfer == PQ:  # ITU-R BT.2100, table 4
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)
        light = 10_000 / REFERENCE_WHITE * ratio ** (1 / 0.1593017578125)
    elif transfer == HLG:  # table 5, on a display of 1,000 cd/m²
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, upper)
        luminance = scene @ np.array([[0.2627], [0.6780], [0.0593]])
        light = 1000 / REFERENCE_WHITE * luminance**0.2 * scene
    else:
        light = signal**DISPLAY_GAMMA
    return np.asarray(light)


def _compute_xyz_matrix(gamut: tuple[tuple[float, float], ...]) -> np.ndarray:
    """Return the matrix [3, 3] from linear RGB in `gamut`, with a D65 white, to CIE XYZ."""
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*gamut, _D65)]).T
    primaries: np.ndarray = columns[:, :3]
    white: np.ndarray = columns[:, 3]
    matrix: np.ndarray = primaries * np.linalg.solve(primaries, white)
    return matrix
