"""Open a video file, a directory of frames or a stream's URL as a `VideoSource` of timed frames.

A stream's address may hold a password anywhere: before the host, in its path or in its query. So
only `redact_address` of it is ever shown.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import os
import re
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from scratchnet.data.filesystem import IMAGE_SUFFIXES, walk_images
from scratchnet.data.images import read_image
from scratchnet.errors import InputError
from scratchnet.extras import require_extra
from scratchnet.watcher import SILENT, Watcher

MIN_FPS, MAX_FPS = 0.001, 1000
PROBE_FRAME_COUNT = 4  # decoded to measure the frame period, if the source states none

ADDRESS_PADDING = "\"' \t\r\n"  # that a file of environment variables may leave around an address
# A `Path` has one slash where its text had two, and a drive's letter is no scheme.
_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://?", re.IGNORECASE)
_UNAMBIGUOUS_HOST = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[\w:.%]+\])(?::\d+)?)(?:[/?#][^@]*)?")
_LOGIN = re.compile(r"[^/\\]+:[^\\].*@.")  # whose scheme was forgotten
_SECRET = re.compile(r"(?<=://).*@|(?:pass|pwd|token|key|auth|sig)\w*=(?:(?!_\w+=)[^&;])*", re.I)


class MissingFrameRateError(InputError):
    """The source's frames can't be timed without `fps`. `default_fps` is FFmpeg's guess."""

    def __init__(self, name: str, cause: str, default_fps: float | None = None) -> None:
        super().__init__(f"{name}: {cause}; give its frame rate with --fps")
        self.default_fps = default_fps


class VideoFrame(NamedTuple):
    """A frame whose pixels are converted only by `load_image`, to an upright RGB image.

    If `load_image` is None, it is a gap marker: nothing was readable since the last frame.
    """

    index: int  # type: ignore[assignment]  # from 0; it hides tuple.index
    time: float  # seconds from the first frame or, for a live stream, Unix time
    load_image: Callable[[], Image.Image] | None

    @property
    def is_gap(self) -> bool:
        return self.load_image is None


type FrameGenerator = Generator[VideoFrame, None, None]


@dataclass
class VideoSource:
    """An open video. `frames` can be iterated once; close it to release the source."""

    name: str  # for messages: a path, or a redacted address
    frames: FrameGenerator
    period: float  # the typical seconds between frames
    duration: float | None  # seconds, if known
    is_live: bool = False


def subsample_frames(frames: Iterable[VideoFrame], every: float) -> Iterator[VideoFrame]:
    """Yield the first frame in each period of `every` seconds (all for 0), and each gap marker."""
    check_every(every)
    last_period_index = -math.inf
    for frame in frames:
        if not every or frame.is_gap:
            yield frame
        elif (period_index := math.floor(frame.time / every + 1e-6)) > last_period_index:
            last_period_index = period_index
            yield frame


def check_every(every: float) -> None:
    """Raise InputError unless `every` is 0 or a valid sampling period in seconds."""
    if not (every == 0 or 1e-3 <= every < math.inf):
        raise InputError(f"Expected --every of 0.001 seconds or more, or 0 for all, got {every}.")


def check_fps(fps: float | None) -> None:
    """Raise InputError unless `fps` is None or from `MIN_FPS` to `MAX_FPS`."""
    if fps is not None and not MIN_FPS <= fps <= MAX_FPS:
        raise InputError(f"Expected --fps from {MIN_FPS} to {MAX_FPS:,}, got {fps}.")


def is_video(path: Path) -> bool:
    """Return whether `path` may be a video: a file without an image's suffix or header."""
    if path.name.lower().endswith(IMAGE_SUFFIXES) or not path.is_file():
        return False
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path) as image:
                # Pillow identifies MPEG but can't decode it, and takes MJPEG for a single JPEG.
                return image.format == "MPEG" or path.suffix.lower() in (".mjpeg", ".mjpg")
        except UnidentifiedImageError:
            return True
    return False


def open_video(
    source: Path | str, fps: float | None = None, watcher: Watcher = SILENT
) -> VideoSource:
    """Open a video file, a stream's address, or a directory of frames.

    Args:
        fps: Frames per second, which override the source's timestamps.
        watcher: Receives notes on repaired timestamps and damaged frames.

    Raises:
        MissingFrameRateError: If `fps` is None and a recording has no timestamps or frame rate.
        InputError: If `source` can't be opened as a video.
    """
    check_fps(fps)
    if not is_address(source) and Path(source).is_dir():
        return _open_directory(Path(source), fps)
    with require_extra("video", "Reading video"):
        from scratchnet.data.video.demuxer import Demuxer
        from scratchnet.data.video.reader import read_live_stream, read_recording
    demuxer = Demuxer(source)
    is_live = demuxer.is_live
    period, duration = 1 / fps if fps else demuxer.period, demuxer.duration
    if not (period or demuxer.has_timestamps or is_live):
        with contextlib.closing(demuxer):
            default_fps = float(demuxer.stream.guessed_rate or 0)
        raise MissingFrameRateError(demuxer.name, "it has no timestamps or frame rate", default_fps)
    counted_duration = demuxer.estimate_frame_count() * (period or 0)
    if fps or counted_duration > 2 * (duration or 0):  # stuck timestamps shorten the stated one
        duration = counted_duration or None
    frames = (read_live_stream if is_live else read_recording)(demuxer, fps, watcher)
    if not period:
        period, frames = _measure_period(frames)
    return VideoSource(demuxer.name, frames, period, None if is_live else duration, is_live)


def _measure_period(frames: FrameGenerator) -> tuple[float, FrameGenerator]:
    """Return the median seconds between the first few `frames`, and a generator of all of them."""
    first_frames = [*itertools.islice(frames, PROBE_FRAME_COUNT)]
    pairs = itertools.pairwise(first_frames)
    steps = [b.time - a.time for a, b in pairs if not (a.is_gap or b.is_gap)]

    def replay_frames() -> FrameGenerator:
        """Yield the frames that were read ahead, releasing each, and then the rest."""
        with contextlib.closing(frames):
            while first_frames:
                yield first_frames.pop(0)
            yield from frames

    return float(np.median(steps or [1])), replay_frames()


def _open_directory(directory: Path, fps: float | None) -> VideoSource:
    """Open the images under `directory`, in natural order, as frames at `fps`."""
    if not (names := [*walk_images(directory)]):
        raise InputError(f"{directory}: it holds no images; give frames, or one video file")
    if fps is None:
        raise MissingFrameRateError(str(directory), "a directory of frames has no timestamps")
    frames = (
        VideoFrame(index, index / fps, functools.partial(read_image, directory / name))
        for index, name in enumerate(names)
    )
    return VideoSource(str(directory), frames, 1 / fps, len(names) / fps)


def is_address(source: object) -> bool:
    """Return whether `source` is a URL, or `user:password@host` with no scheme, and not a path."""
    text = str(source).strip(ADDRESS_PADDING)
    return bool(_SCHEME.match(text) or (_LOGIN.match(text) and not os.path.lexists(text)))


def redact_address(address: object) -> str:
    """Return `address` as "scheme://host", without its login, path and query.

    The host becomes "…" if a stray @ makes it ambiguous. Without a scheme, return a fixed phrase.
    """
    if not (scheme := _SCHEME.match(text := str(address).strip(ADDRESS_PADDING))):
        return "An address without rtsp:// or the like"
    host = _UNAMBIGUOUS_HOST.fullmatch(text, scheme.end())
    return f"{scheme[1]}://{host[1] if host else '…'}"


def identify_address(address: str) -> str:
    """Return an identifier that differs between a host's cameras, but not with the password.

    The digest is too short to reveal a secret that `_SECRET` did not match.
    """
    digest = hashlib.sha256(_SECRET.sub("", address).encode(errors="replace")).hexdigest()
    return f"{redact_address(address)} {digest[:4]}"
