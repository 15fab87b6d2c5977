"""The entry points `watch` and `watch_detections`: open a source and a run, and process it."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from PIL import Image

from scratchnet import nn
from scratchnet.data.filesystem import walk_images
from scratchnet.data.images import MAX_PIXELS, resize_to_square
from scratchnet.data.video import VideoFrame, VideoSource, open_video, subsample_frames
from scratchnet.data.video.source import (
    MissingFrameRateError,
    check_every,
    check_fps,
    identify_address,
    is_address,
)
from scratchnet.detection.predictor import (
    Finder,
    check_confidence,
    choose_video_scale,
    get_default_confidence,
)
from scratchnet.detection.scale_selection import ScaleSearch, describe_scale
from scratchnet.errors import InputError
from scratchnet.extras import require_extra
from scratchnet.modelfile import SETTINGS_NAME, Model, hash_network
from scratchnet.tracking import Line, Tracker
from scratchnet.tracking.tracker import LOW_SCORE_FRACTION, SCORE_THRESHOLD
from scratchnet.training.runs import Run, open_run
from scratchnet.watcher import SILENT, Watcher

from ..common.options import hash_file
from ..weather import inference
from .counts import CSV_NAMES
from .outputs import AnnotatedVideoWriter, OutputWriter
from .pipeline import DetectionFile, FrameDetector, FramePipeline, WatchResult, decode_frame
from .state import WatchState, WeatherClassifier, WeatherSample, is_blank_frame
from .store import DATABASE_NAME, StreamConfig, open_store

MP4_LIMIT = 10  # gigabytes
MAX_TRACK_AGE = 2  # seconds without a detection, or three frame periods if that is longer
MAX_LINE_COUNT = 32
TILE_KEY, UNDECIDED = "tile", "undecided"  # a key in the store, and its value during the search


def watch(
    video: Path | str,
    detector: Model,
    out: Path | str,
    *,
    lines: Iterable[str | Sequence[float]] = (),
    weather: Model | None = None,
    fps: float | None = None,
    every: float = 0,
    confidence: float | None = None,
    tile: int | None = None,
    interval: float | None = None,
    seconds: float = math.inf,
    mp4: bool = True,
    mp4_limit: float = MP4_LIMIT,
    stop: threading.Event | None = None,
    watcher: Watcher = SILENT,
) -> WatchResult:
    """Count what crosses `lines` in a video, and write the tables and the report to `out`.

    Args:
        video: A video file, a directory of frames, or a stream's address.
        detector: The object detection model.
        out: The run directory. An unfinished run in it is resumed.
        lines: Segments, each (x1, y1, x2, y2) in pixels or "X1,Y1,X2,Y2".
        weather: The model that classifies the weather, if any.
        fps: The frame rate of a directory of frames. For a video, it replaces the timestamps.
        every: Seconds between processed frames, or 0 to process all.
        confidence: The minimum score for a box to start a track: by default 0.5, or 0.9 for DETR.
        tile: The side of the detector's tiles in pixels, or None to choose it.
        interval: Seconds in each row of counts.csv, or None to choose by the video's duration.
        seconds: The maximum seconds of video to process in this call.
        mp4: Whether to write the annotated video.
        mp4_limit: Its maximum size in gigabytes. A live watch deletes its oldest parts to fit.
        stop: Ends the watch between two frames when it is set.
        watcher: Receives progress and notes.

    Raises:
        InputError: If an argument is invalid, or `out` holds a run with other settings.
        UnsavedError: If a live watch ends with files that could not be written.
    """
    out, segments, stop = Path(out), tuple(map(Line.parse, lines)), stop or threading.Event()
    _check_arguments(out, len(segments), interval, seconds)
    if not mp4_limit > 0:
        raise InputError(f"Expected --mp4-limit above 0 gigabytes, or inf, got {mp4_limit}.")
    watcher = _BestEffortWatcher(watcher)
    if confidence is None:
        confidence = max(SCORE_THRESHOLD, get_default_confidence(detector))
    finder = Finder(detector, LOW_SCORE_FRACTION * check_confidence(confidence), tile)
    source = _open_source(video, fps, out, watcher)
    with contextlib.closing(source.frames):
        if mp4:
            with require_extra("video", "An annotated video, which --no-mp4 leaves out,"):
                import av  # noqa: F401
        frames = subsample_frames(_read_until_stopped(source, stop), every)
        first_frame, first_image = _decode_first_frame(frames, source.name, watcher)
        for line in segments:
            line.check_in_frame(first_image.size)
        names = _get_class_names(detector), _get_class_names(weather)
        start_timestamp = first_frame.time if source.is_live else None
        config = StreamConfig(first_image.size, segments, *names, start_timestamp)
        options = {
            "video": _identify_video(video), "detector": hash_network(detector.network),
            "weather": weather and hash_network(weather.network),
            "line": " ".join(map(str, segments)) or None, "fps": fps, "every": every,
            "confidence": confidence, "tile": tile,
        }  # fmt: skip
        classify = functools.partial(_classify_weather, _fold_model(weather)) if weather else None
        period = max(source.period, every)
        with _open_state(out, options, config, confidence, period, classify) as state:
            outputs = OutputWriter(out, source, state, interval, first_image, watcher)
            finder = _restore_or_choose_scale(finder, state, video, fps, watcher, stop)
            outputs.get_tile = lambda: finder.get_final_tile_size(state.config.frame_size)
            pipeline = FramePipeline(source, state, outputs, watcher)
            if mp4:
                max_bytes = mp4_limit * 1e9
                pipeline.video_writer = AnnotatedVideoWriter(out, state.config, max_bytes, watcher)
            frame_detector = FrameDetector(finder, state, source.is_live, watcher)
            detected = frame_detector.detect_frames(itertools.chain([first_frame], frames))
            return pipeline.run(detected, seconds, stop)


def watch_detections(
    detections: Path | str,
    out: Path | str,
    *,
    fps: float,
    frame_size: str | Sequence[int],
    lines: Iterable[str | Sequence[float]] = (),
    every: float = 0,
    confidence: float | None = None,
    interval: float | None = None,
    seconds: float = math.inf,
    stop: threading.Event | None = None,
    watcher: Watcher = SILENT,
) -> WatchResult:
    """Track the boxes in a MOTChallenge file, ignoring its ids, and count what crosses `lines`.

    Args:
        detections: The file, as `scratchnet.data.mot.read_mot` reads it.
        out: The run directory. An unfinished run in it is resumed.
        fps: The frame rate of the video that the file's frame numbers refer to.
        frame_size: That video's (width, height) in pixels, or "WxH".

    The other arguments, and the result, are those of `watch`.
    """
    out, segments, stop = Path(out), tuple(map(Line.parse, lines)), stop or threading.Event()
    _check_arguments(out, len(segments), interval, seconds)
    check_every(every)
    check_fps(fps)
    width, height = size = _parse_frame_size(frame_size)
    for line in segments:
        line.check_in_frame(size)
    confidence = SCORE_THRESHOLD if confidence is None else confidence
    min_confidence = LOW_SCORE_FRACTION * check_confidence(confidence)
    file = DetectionFile(Path(detections), fps, size, min_confidence)
    if ignored_count := file.sequence.ignored_count + file.outside_count:
        watcher.note(
            f"{detections}: ignored {ignored_count:,} rows with a score of 0 or less, "
            "or with no area inside the frame"
        )
    options = {
        "detections": hash_file(Path(detections)), "frame_size": f"{width}x{height}",
        "line": " ".join(map(str, segments)) or None, "fps": fps, "every": every,
        "confidence": confidence,
    }  # fmt: skip
    source, config = file.source, StreamConfig(size, segments, file.sequence.class_names, (), None)
    with _open_state(out, options, config, confidence, max(source.period, every)) as state:
        outputs = OutputWriter(out, source, state, interval, file.blank_image, watcher)
        pipeline = FramePipeline(source, state, outputs, watcher)
        return pipeline.run(file.detect_frames(every, state), seconds, stop)


@contextlib.contextmanager
def _open_state(
    out: Path,
    options: Mapping[str, object],
    new_config: StreamConfig,
    score_threshold: float,
    frame_period: float,
    classify_weather: WeatherClassifier | None = None,
) -> Iterator[WatchState]:
    """Start a run with `new_config` in `out`, or resume the one there if it has these `options`."""
    with open_run(out, "watch", options, "", lambda: new_config) as run:
        config = run.load_config([StreamConfig, Line])
        max_age = max(MAX_TRACK_AGE, 3 * frame_period)
        tracker = Tracker(config.class_names, config.frame_size, score_threshold, max_age)
        with open_store(out, is_live=config.is_live) as store:
            yield WatchState(config, store, classify_weather, tracker)


def _restore_or_choose_scale(
    finder: Finder,
    state: WatchState,
    video: Path | str,
    fps: float | None,
    watcher: Watcher,
    stop: threading.Event,
) -> Finder:
    """Return a finder with one tile size for all of `video`, which a resumed run keeps."""
    store = state.store

    def save_choice(search: ScaleSearch) -> None:
        """Store and report the tile size that `search` has chosen."""
        store.write_value(TILE_KEY, str(search.tile))
        watcher.note(describe_scale(search))

    finder = finder.share_scale(state.config.frame_size, save_choice)
    if not (search := finder.search) or search.is_final:
        return finder
    stored_tile = store.read_value(TILE_KEY)
    if stored_tile is None and store.read_value("state"):
        search.finalize(search.default_tile)  # started by a version that used the model's scale
    elif stored_tile in (None, UNDECIDED):
        store.write_value(TILE_KEY, UNDECIDED)
        choose_video_scale(finder, video, fps, watcher, stop)
    else:
        search.finalize(int(stored_tile))
    return finder


def _parse_frame_size(frame_size: str | Sequence[int]) -> tuple[int, int]:
    """Return (width, height) from "WxH" or a pair of numbers, or raise InputError."""
    sides = re.split("[xX×,]", frame_size) if isinstance(frame_size, str) else frame_size
    with contextlib.suppress(TypeError, ValueError):
        width, height = map(int, sides)
        if min(width, height) > 0 and width * height <= MAX_PIXELS:
            return width, height
    raise InputError(
        f"Expected --frame-size as WxH, such as 1920x1080, with at most {MAX_PIXELS:,} pixels, "
        f"got {frame_size!r}."
    )


def _check_arguments(out: Path, line_count: int, interval: float | None, seconds: float) -> None:
    """Raise InputError for a value out of range, or if a new run would overwrite files in `out`."""
    if line_count > MAX_LINE_COUNT:
        raise InputError(f"Expected --line at most {MAX_LINE_COUNT} times, got {line_count}.")
    if interval is not None and not 1 <= interval < math.inf:
        raise InputError(f"Expected --interval of 1 second or more, got {interval}.")
    if not seconds > 0:
        raise InputError(f"Expected --seconds above 0, got {seconds}.")
    for name in DATABASE_NAME, *CSV_NAMES:
        if (out / name).exists() and not (out / SETTINGS_NAME).exists():
            raise InputError(f"{out}: {name} would be overwritten; choose another directory")


class _BestEffortWatcher(Watcher):
    """Drops messages that can't be written, as when the log is on the disk that has filled."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def note(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._watcher.note(text)

    def progress(self, task: str, done: float, total: float, unit: str) -> None:
        with contextlib.suppress(OSError):
            self._watcher.progress(task, done, total, unit)


def _open_source(video: Path | str, fps: float | None, out: Path, watcher: Watcher) -> VideoSource:
    """Open `video`. A run in `out` that assumed FFmpeg's default frame rate resumes at it."""
    try:
        return open_video(video, fps, watcher)
    except MissingFrameRateError as error:
        options = Run.read(out).options if (out / SETTINGS_NAME).exists() else {}
        is_same_video = options and options.get("video") == _identify_video(video)
        if not (is_same_video and not options.get("fps") and error.default_fps):
            raise
        watcher.note(
            f"{out}: this run assumed {error.default_fps:g} frames a second; if that is wrong, "
            "so are its times: give --fps and another --out"
        )
        return open_video(video, error.default_fps, watcher)


def _read_until_stopped(source: VideoSource, stop: threading.Event) -> Iterator[VideoFrame]:
    """Yield frames until `stop` is set, so that a stop doesn't wait for `--every` to select one."""
    for frame in source.frames:
        yield frame
        if stop.is_set():
            return


def _decode_first_frame(
    frames: Iterator[VideoFrame], source_name: str, watcher: Watcher
) -> tuple[VideoFrame, Image.Image]:
    """Consume `frames` up to the first readable one, and return it with its image."""
    for frame in itertools.takewhile(lambda frame: not frame.is_gap, frames):
        if image := decode_frame(frame, watcher):
            return frame, image
    raise InputError(f"{source_name}: none of its frames can be read; check that it plays")


def _get_class_names(model: Model | None) -> tuple[str, ...]:
    """Return the names of `model`'s classes, or none without a model."""
    return tuple(image_class.name for image_class in model.classes) if model else ()


def _identify_video(video: Path | str) -> str:
    """Return an identifier that differs between videos, but not when a video is moved."""
    if is_address(video):
        return identify_address(str(video))
    if not (directory := Path(video)).is_dir():
        return hash_file(video)
    sizes = [(name, (directory / name).lstat().st_size) for name in walk_images(directory)]
    return hashlib.sha256(ascii(sizes).encode()).hexdigest()[:16]


def _fold_model(model: Model) -> Model:
    """Return `model` folded for every sample, so that a resumed run rounds as a whole one does."""
    return dataclasses.replace(model, network=nn.fold(model.network))


def _classify_weather(model: Model, image: Image.Image) -> WeatherSample:
    """Return the class probabilities of one frame, and whether it is out of distribution."""
    pixels = resize_to_square(image, model.side)
    probabilities, is_outlier = inference.predict_weather(model, pixels[None])
    is_unknown = bool(is_outlier[0])
    return WeatherSample(probabilities[0], is_unknown, is_unknown and is_blank_frame(pixels))
