"""The frame loop of a watch: decode, detect, track and count, then write the outputs.

Detections come from a detector (`FrameDetector`) or from a MOTChallenge file (`DetectionFile`).
"""

import itertools
import math
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
from PIL import Image

from scratchnet.data.boxes import Boxes
from scratchnet.data.mot import read_mot
from scratchnet.data.video import VideoFrame, VideoSource, subsample_frames
from scratchnet.detection.predictor import Finder, ScaledBoxes
from scratchnet.errors import InputError
from scratchnet.watcher import Watcher

from .counts import Crossing, Gap
from .outputs import AnnotatedVideoWriter, OutputWriter, annotate_frame
from .state import WatchState
from .store import UNKNOWN_WEATHER, UNKNOWN_WEATHER_ADVICE

MAX_OUTSIDE_FRACTION = 0.05  # of a file's boxes: with more outside the frame, its size is wrong
MIN_STRIDE_SAMPLES = 10  # frames with rows, below which their spacing says nothing

type DecodedBatch = list[tuple[VideoFrame, float, Image.Image | None]]


class DetectedFrame(NamedTuple):
    """A frame with its image and its detections."""

    frame: VideoFrame
    time: float  # seconds from the start of the watch
    content: tuple[Image.Image, Boxes] | None  # None if the frame was not decoded


@dataclass(frozen=True, order=True)
class Total:
    """The number of crossings of one line (from 1), in one direction, by one class."""

    line: int
    direction: str
    label: str
    count: int


@dataclass(frozen=True)
class WatchResult:
    """The result of a watch, including the calls before it was resumed.

    Attributes:
        frames: The number of frames that were processed.
        skipped: The number that were not: unreadable, or dropped by `every` or to keep up.
        seconds: The time that the watch has reached, from the first frame.
        live: Whether the source is a live stream.
        finished: Whether a recording was read to its end.
        speed: Seconds of video processed per second, in this call only.
        crossings: Every crossing, in time order.
        gaps: The time ranges that were not watched.
        weather: The latest weather, or None without a weather model.
        report: The path of the HTML report.
        uncounted: The intervals with too few frames to count. `crossings` is incomplete there.
        totals: The counts of the other intervals, or None if there are none.
        tile: The `--tile` that was given or chosen, or None until enough objects were detected.
    """

    frames: int
    skipped: int
    seconds: float
    live: bool
    finished: bool
    speed: float
    crossings: list[Crossing]
    gaps: list[Gap]
    weather: str | None
    report: str
    uncounted: list[Gap]
    totals: list[Total] | None
    tile: int | None


class UnsavedError(InputError):
    """A live watch ended with files that could not be written. `result` is complete."""

    def __init__(self, result: WatchResult, *messages: str) -> None:
        super().__init__(*messages)
        self.result = result


@dataclass
class FrameDetector:
    """Decodes frames, and runs `finder` on them in batches."""

    finder: Finder
    state: WatchState
    is_live: bool
    watcher: Watcher

    def detect_frames(self, frames: Iterable[VideoFrame]) -> Iterator[DetectedFrame]:
        """Yield each of `frames`, in order, with its image and detections if it was decoded."""
        batches = self._decode_batches(frames)
        results: Iterator[tuple[DecodedBatch, list[ScaledBoxes]]]
        if self.is_live:  # reading ahead would hold each result until more frames arrive
            results = ((batch, self.finder.detect_batch(_get_images(batch))) for batch in batches)
        else:
            results = self.finder.detect_batches(batches, _get_images)
        for batch, detections in results:
            remaining = (boxes for boxes, _ in detections)
            for frame, time, image in batch:
                yield DetectedFrame(frame, time, (image, next(remaining)) if image else None)

    def _decode_batches(self, frames: Iterable[VideoFrame]) -> Iterator[DecodedBatch]:
        """Group `frames` into decoded batches of the finder's size. A gap ends a batch early.

        Times become seconds from the start of the watch. The last batch may be empty.
        """
        config, batch = self.state.config, []
        batch_size = self.finder.get_batch_size(config.frame_size)
        for frame in frames:
            batch.append((frame, frame.time - (config.start_timestamp or 0)))
            if len(batch) == batch_size or frame.is_gap:
                yield self._decode_batch(batch)
                batch = []
        yield self._decode_batch(batch)

    def _decode_batch(self, batch: list[tuple[VideoFrame, float]]) -> DecodedBatch:
        """Add to each (frame, time) its resized image, or None if the batch is already processed.

        A batch with any new frame is decoded whole, as in a run that never stopped.
        """
        size, last_time = self.state.config.frame_size, self.state.position.last_frame_time
        is_new = any(time > last_time for _, time in batch)
        decoded = (decode_frame(frame, self.watcher) if is_new else None for frame, _ in batch)
        images = [image and image.resize(size, Image.Resampling.BILINEAR) for image in decoded]
        return [(frame, time, image) for (frame, time), image in zip(batch, images, strict=True)]


def _get_images(batch: DecodedBatch) -> list[Image.Image]:
    """Return the images of the frames in `batch` that were decoded."""
    return [image for *_, image in batch if image]


def decode_frame(frame: VideoFrame, watcher: Watcher) -> Image.Image | None:
    """Return the image of `frame`, or None for a gap or, with a note, an unreadable image file."""
    try:
        return frame.load_image() if frame.load_image else None
    except InputError as error:
        watcher.note(f"Skipped {error}")
        return None


class DetectionFile:
    """A MOTChallenge file as a recording of blank frames of `frame_size`, with known boxes."""

    def __init__(
        self, path: Path, fps: float, frame_size: tuple[int, int], min_confidence: float
    ) -> None:
        self.sequence = sequence = read_mot(path)
        self.blank_image = Image.new("RGB", frame_size, (96, 96, 96))
        is_inside = sequence.boxes.clip(0, 0, *frame_size).areas > 0
        self.outside_count = int(np.count_nonzero(~is_inside))
        if self.outside_count > max(MAX_OUTSIDE_FRACTION * len(is_inside), 1):
            right, bottom = map(math.ceil, sequence.boxes.xyxy[:, 2:].max(0))
            raise InputError(
                f"{path}: {self.outside_count:,} of {len(is_inside):,} boxes lie outside a frame "
                f"of {frame_size[0]}x{frame_size[1]}, reaching {right}x{bottom}; "
                "correct --frame-size"
            )
        self._is_used = is_inside & (sequence.boxes.confidences >= min_confidence)
        # A detector that ran on every nth frame says nothing about the frames between.
        self._occupied_indices = np.unique(sequence.frame_indices)
        steps = np.diff(self._occupied_indices)
        self._stride = int(steps.min()) if len(steps) >= MIN_STRIDE_SAMPLES else 1
        frames = self._generate_frames(fps)
        self.source = VideoSource(str(path), frames, self._stride / fps, sequence.frame_count / fps)

    def _generate_frames(self, fps: float) -> Generator[VideoFrame, None, None]:
        """Yield the frames that have rows and, as empty frames, those around them at the stride."""
        stride, indices = self._stride, self._occupied_indices.tolist()
        previous = indices[0] % stride - stride if indices else -1
        for occupied_index in [*indices, self.sequence.frame_count - 1]:
            if occupied_index > previous:
                empty_indices = range(previous + stride, occupied_index - stride + 1, stride)
                for index in itertools.chain(empty_indices, [occupied_index]):
                    yield VideoFrame(index, index / fps, lambda: self.blank_image)
            previous = occupied_index

    def detect_frames(self, every: float, state: WatchState) -> Iterator[DetectedFrame]:
        """Yield a frame `every` so many seconds, with its boxes unless `state` has processed it."""
        for frame in subsample_frames(self.source.frames, every):
            if frame.time <= state.position.last_frame_time:
                yield DetectedFrame(frame, frame.time, None)
                continue
            rows = self.sequence.get_rows(frame.index)
            boxes = self.sequence.boxes[rows.start + np.flatnonzero(self._is_used[rows])]
            yield DetectedFrame(frame, frame.time, (self.blank_image, boxes))


@dataclass
class FramePipeline:
    """Feeds detected frames to `state` and to the writers, for one call of `watch`."""

    source: VideoSource
    state: WatchState
    outputs: OutputWriter
    watcher: Watcher
    video_writer: AnnotatedVideoWriter | None = None
    last_frame_index: int = -1
    is_in_gap: bool = False
    has_noted_unknown_weather: bool = False

    def run(
        self, frames: Iterable[DetectedFrame], max_seconds: float, stop: threading.Event
    ) -> WatchResult:
        """Process `frames` until they end, `max_seconds` of video have passed, or `stop` is set.

        Then write every output. Raise UnsavedError if a live watch can't.
        """
        with self.outputs.reserve_space():
            try:
                speed = self._process_frames(frames, max_seconds, stop)
            finally:
                if self.video_writer:
                    self.video_writer.close()
        if errors := self.outputs.write_all():
            raise UnsavedError(self._build_result(speed), *errors)
        return self._build_result(speed)

    def _process_frames(
        self, frames: Iterable[DetectedFrame], max_seconds: float, stop: threading.Event
    ) -> float:
        """Run the frame loop, and return the seconds of video that it processed per second."""
        state, position, wall_start = self.state, self.state.position, perf_counter()
        first_time, time = None, 0.0
        if self.source.is_live:
            state.mark_gap(position.end_time)
        for detected in () if position.is_finished else frames:
            time = detected.time
            if stop.is_set():
                break
            if time <= position.last_frame_time:  # processed before the run was resumed
                self.last_frame_index = detected.frame.index
                continue
            if time - (first_time := time if first_time is None else first_time) >= max_seconds:
                break
            self._process_frame(detected)
            self.outputs.write_due()
        else:  # a recording that ends in a gap may be complete at the next call
            position.is_finished |= not (self.is_in_gap or stop.is_set())
        if position.is_finished or self.source.is_live:
            state.mark_gap(position.end_time)
        return 0 if first_time is None else (time - first_time) / (perf_counter() - wall_start)

    def _process_frame(self, detected: DetectedFrame) -> None:
        """Update the state, the annotated video and the progress bar with one frame or gap."""
        frame, time, content = detected
        state, position = self.state, self.state.position
        if self.is_in_gap != frame.is_gap:
            self.is_in_gap = frame.is_gap
            self.watcher.note(self._describe_gap_boundary(time))
        if self.is_in_gap:
            state.mark_gap(time)
            return
        if self.source.is_live:
            position.skipped_count += frame.index - self.last_frame_index - bool(content)
        else:  # recomputed, since a resumed run reads the latest skipped frames again
            position.skipped_count = frame.index + 1 - position.frame_count - bool(content)
        self.last_frame_index, position.end_time = frame.index, max(position.end_time, time)
        if content:
            tracks = state.process_frame(*content, time)
            if state.weather.label == UNKNOWN_WEATHER and not self.has_noted_unknown_weather:
                self.watcher.note(f"{state.config.format_time(time)}: {UNKNOWN_WEATHER_ADVICE}")
                self.has_noted_unknown_weather = True
            if writer := self.video_writer:
                writer.write_frame(lambda: annotate_frame(content[0], tracks, state), time)
        done = position.frame_count + position.skipped_count * (not self.source.is_live)
        total = done * (self.source.duration or 0) / (time + self.source.period)
        self.watcher.progress("Watching", done, total, "frames")

    def _describe_gap_boundary(self, time: float) -> str:
        """Return the note for a gap that has just started or ended, at `time` seconds."""
        name, format_time = self.source.name, self.state.config.format_time
        if self.source.is_live:
            event = "dropped; trying again" if self.is_in_gap else "is back"
            return f"{format_time(time)}: {name} {event}"
        if not self.is_in_gap:
            return f"{name}: it can be read again from {format_time(time)}"
        last_time = format_time(self.state.position.last_frame_time)
        return f"{name}: it is unreadable after {last_time}; a gap follows"

    def _build_result(self, speed: float) -> WatchResult:
        """Return the result so far. `speed` is in seconds of video per second."""
        state, summary = self.state, self.outputs.summarize_counts()
        position, config, counts = state.position, state.config, summary.sum_counts()
        totals = sorted(
            Total(key.line, key.direction, config.class_names[key.label], count)
            for key, count in (counts or {}).items()
        )
        return WatchResult(
            frames=position.frame_count,
            skipped=position.skipped_count,
            seconds=position.end_time,
            live=self.source.is_live,
            finished=position.is_finished,
            speed=speed,
            crossings=[Crossing.from_event(*row, config) for row in state.store.read_crossings()],
            gaps=summary.gaps,
            weather=config.get_weather_name(state.weather.label),
            report=str(self.outputs.report_path),
            uncounted=summary.get_undersampled_ranges(),
            totals=None if counts is None else totals,
            tile=self.outputs.get_tile(),
        )
