"""The output files of a watch: scheduled saves, tables and reports, and the annotated video."""

import contextlib
import gc
import io
import itertools
import math
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from PIL import Image, ImageDraw

from scratchnet.data.boxes import Boxes
from scratchnet.data.video import VideoSource
from scratchnet.files import read_output_header
from scratchnet.tracking import Track
from scratchnet.training.runs import REPORT_NAME
from scratchnet.watcher import Watcher

from ..common.drawing import draw_boxes, get_class_color, get_display_name, load_font
from ..common.report import write_report
from .counts import COUNTS_NAME, CountSummary, CrossingsFile, choose_interval, write_count_tables
from .report import TITLE, build_sections
from .state import WatchState
from .store import DATABASE_NAME, StreamConfig

SAVE_SECONDS = 1
RETRY_SECONDS = 2  # at least, after a failed write
REPORT_SECONDS = 60  # at least
MAX_TIME_FRACTION = 0.02  # for reports, and for retries, however long the watch has grown
MAX_REWRITTEN_ROWS_PER_SECOND = 1000  # of crossings.csv, on average
MAX_WAL_BYTES = 64 * 10**6  # a reader keeps the WAL growing; past this, commits are a minute apart
RESERVED_BYTES = 8 * 10**6  # held on disk for a live watch's last save
MAX_FIRST_IMAGE_SIZE = 1600, 1600  # pixels, of the frame that the report draws the tracks on

PART_SECONDS = 3600  # of a live stream, at most, in one part of the annotated video
PART_FRACTION = 0.1  # of the size limit, at most, in one part of a live stream
MIN_FREE_BYTES, MIN_FREE_FRACTION = 10**9, 0.05  # the lesser of these stays free on the disk
SPACE_CHECK_SECONDS = 1  # of video, between two checks of the disk space
VIDEO_RETRY_SECONDS = 30  # of video, between a failure and the next part
LINE_COLOR = 255, 225, 0
ARROWS = {"up": "↑", "down": "↓", "left": "←", "right": "→"}
_PART_NAME = re.compile(r"annotated(?:-([0-9]+))?\.mp4")


@dataclass
class _Output:
    """A file that is written on its own schedule, so that its failure delays no other."""

    path: Path
    write: Callable[[], float]  # returns the seconds until it is next due
    due_time: float = 0
    error: str | None = None  # of the latest attempt


class OutputWriter:
    """Writes the store, the CSV files and the report of a watch, each on its own schedule.

    A live watch continues after a failed write. A recording raises, and can be resumed.

    Args:
        interval: Seconds in each row of counts.csv, or None to choose by the source's duration.
        first_image: The frame that the report draws the tracks on.
    """

    def __init__(
        self,
        directory: Path,
        source: VideoSource,
        state: WatchState,
        interval: float | None,
        first_image: Image.Image,
        watcher: Watcher,
    ) -> None:
        self.directory, self.source_name, self.state = directory, source.name, state
        self.interval = interval or choose_interval(source.duration)
        self.watcher, self.report_path = watcher, directory / REPORT_NAME
        self.crossings = CrossingsFile(directory, state.store, state.config)
        self.get_tile: Callable[[], int | None] = lambda: None  # the detector's scale, if known
        self._has_noted_undersampling = False
        first_report_time = time.monotonic() + REPORT_SECONDS / 6
        self._outputs = [
            _Output(directory / DATABASE_NAME, self._save_state),
            _Output(self.crossings.path, self._write_crossings),
            _Output(directory / COUNTS_NAME, self._write_summaries, first_report_time),
        ]
        (thumbnail := first_image.copy()).thumbnail(MAX_FIRST_IMAGE_SIZE)
        thumbnail.save(jpeg := io.BytesIO(), "JPEG", quality=90)
        state.store.write_value("backdrop", jpeg.getvalue())

    @contextlib.contextmanager
    def reserve_space(self) -> Iterator[None]:
        """While a live watch runs, hold disk space in a temporary file, for `write_all` to use."""
        with contextlib.ExitStack() as stack:
            if self.state.config.is_live:
                with contextlib.suppress(OSError):
                    file = stack.enter_context(TemporaryFile(buffering=0, dir=self.directory))
                    file.write(os.urandom(RESERVED_BYTES))  # zeros could be compressed away
            yield

    def write_due(self) -> None:
        """Write the files that are due. Call it between frames."""
        for output in self._outputs:
            if time.monotonic() >= output.due_time:
                had_failed = output.error is not None
                # On Windows, a spreadsheet program locks the file that it shows.
                self._write_output(output, tolerated=(PermissionError,))
                if output.error and not had_failed:
                    self.watcher.note(f"{output.error}; counting continues, and it will catch up")
                elif had_failed and not output.error:
                    self.watcher.note(f"{output.path}: it has caught up")

    def write_all(self) -> list[str]:
        """Write every file. Return an error message for each that a live watch could not write."""
        for output in self._outputs:
            self._write_output(output)
        store, *views = self._outputs
        if store.error:
            return [f"{store.error}; the crossings since its last save are only in this result"]
        return [f"{view.error}; it is rewritten by the next run" for view in views if view.error]

    def _write_output(self, output: _Output, tolerated: tuple[type[Exception], ...] = ()) -> None:
        """Write and reschedule `output`. Only a live watch survives an error not `tolerated`."""
        start_time = time.monotonic()
        try:
            delay, output.error = output.write(), None
        except (OSError, sqlite3.OperationalError) as error:
            if not (self.state.config.is_live or isinstance(error, tolerated)):
                raise
            path = getattr(error, "filename", None) or output.path
            output.error = f"{path}: {getattr(error, 'strerror', None) or error}"
            delay = max(RETRY_SECONDS, (time.monotonic() - start_time) / MAX_TIME_FRACTION)
        output.due_time = time.monotonic() + delay

    def _save_state(self) -> float:
        """Commit the state to the store. Return the seconds until that is next due."""
        self.state.save()
        is_wal_large = _get_file_size(self.directory / f"{DATABASE_NAME}-wal") > MAX_WAL_BYTES
        return REPORT_SECONDS if is_wal_large else SAVE_SECONDS

    def _write_crossings(self) -> float:
        """Update crossings.csv. Return the seconds until that is next due."""
        return SAVE_SECONDS * max(1, self.crossings.update() / MAX_REWRITTEN_ROWS_PER_SECOND)

    def summarize_counts(self) -> CountSummary:
        """Return the counts so far, by interval."""
        store, config, position = self.state.store, self.state.config, self.state.position
        return CountSummary.from_store(store, config, self.interval, position.end_time)

    def _write_summaries(self) -> float:
        """Write counts.csv, gaps.csv and the report. Return the seconds until they are next due."""
        start_time, summary = time.monotonic(), self.summarize_counts()
        config, position = self.state.config, self.state.position
        write_count_tables(self.directory, summary, config)
        end_time, gap_seconds = position.end_time, sum(gap.end - gap.start for gap in summary.gaps)
        facts = {
            "source": self.source_name,
            "time": f"{config.format_time(0)} to {config.format_time(end_time)}",
            "watched": f"{end_time - gap_seconds:,.1f} of {end_time:,.1f} seconds",
            "frames": f"{position.frame_count:,} processed, {position.skipped_count:,} skipped",
            "interval": f"{self.interval:,g} seconds",
        }
        if (tile := self.get_tile()) is not None:
            facts["detector's scale"] = f"--tile {tile}"
        if uncounted_count := sum(interval.is_undersampled for interval in summary.intervals):
            facts["not counted"] = message = (
                f"{uncounted_count:,} of {len(summary.intervals):,} intervals have no count: "
                "too few frames were processed for the speed of their traffic. "
                "5 frames a second are enough: lower --every, or use a faster camera or detector."
            )
            if not self._has_noted_undersampling:
                self.watcher.note(message)
            self._has_noted_undersampling = True
        write_report(self.report_path, TITLE, build_sections(facts, summary, self.state))
        gc.collect()  # a plot has reference cycles, but too few objects to trigger a collection
        return max(REPORT_SECONDS, (time.monotonic() - start_time) / MAX_TIME_FRACTION)


class AnnotatedVideoWriter:
    """Writes annotated.mp4, then annotated-2.mp4 and so on, and never raises for a failed write.

    When the parts total `max_bytes`, or the disk is down to its reserve, a live stream's oldest
    parts are deleted. For a recording, or if `max_bytes` is infinite, the video pauses instead.
    Each part's header names its run and its file, so no other file is ever counted or deleted.
    """

    def __init__(
        self, directory: Path, config: StreamConfig, max_bytes: float, watcher: Watcher
    ) -> None:
        import av  # an extra, which a watch with no annotated video may lack

        from scratchnet.data.video.writer import VideoWriter

        self._open_writer, self._write_errors = VideoWriter, (OSError, av.FFmpegError)
        self.directory, self.config, self.watcher = directory, config, watcher
        self.max_bytes, self.is_live = max_bytes, config.is_live
        self._writer: VideoWriter | None = None
        self._part_number = 0
        self._closed_bytes = math.inf  # in the finished parts; infinite until they are measured
        self._next_check_time = -math.inf
        self._notes: set[str] = set()

    def write_frame(self, render_frame: Callable[[], Image.Image], time: float) -> None:
        """Append the frame at `time` seconds. While paused, `render_frame` is not called."""
        try:
            if time >= self._next_check_time:
                self._next_check_time = time + SPACE_CHECK_SECONDS
                self._check_space(time)
            if self._writer:
                self._writer.write(render_frame(), time)
        except FileNotFoundError:  # the part was moved away, so the next frame starts another
            self.close()
            self._next_check_time = time
        except self._write_errors as error:
            self.close()
            self._next_check_time = time + VIDEO_RETRY_SECONDS
            self._note_failure(error.strerror)

    def close(self) -> None:
        """Finish the current part."""
        writer, self._writer = self._writer, None
        if writer:
            self._closed_bytes = math.inf
            try:
                writer.close()
            except FileNotFoundError:
                pass
            except self._write_errors as error:
                self._note_failure(error.strerror)

    def _check_space(self, time: float) -> None:
        """Leave a part open if, and only if, there is space for it."""
        if self.is_live and self._writer:
            is_full = _get_file_size(self._writer.path) >= PART_FRACTION * self.max_bytes
            if is_full or time - self._writer.start_time >= PART_SECONDS:
                self.close()
        if self._find_shortage() and (shortage := self._free_space()):
            self.close()
            self._next_check_time = time + VIDEO_RETRY_SECONDS
            self._note_once(f"The annotated video is paused, as {shortage}; counting continues.")
        elif not self._writer:
            numbers = (number for number, _ in self._list_parts())
            self._part_number = number = max([self._part_number, *numbers]) + 1
            path = self.directory / f"annotated{f'-{number}' * (number > 1)}.mp4"
            self._writer = self._open_writer(path, self._get_signature(path))

    def _find_shortage(self) -> str | None:
        """Return the reason that there is no space for more video, or None if there is."""
        disk = shutil.disk_usage(self.directory)
        if disk.free < min(MIN_FREE_BYTES, MIN_FREE_FRACTION * disk.total):
            return "the disk is nearly full"
        open_bytes = _get_file_size(self._writer.path) if self._writer else 0
        if self._closed_bytes + open_bytes >= self.max_bytes:
            return f"it has reached --mp4-limit ({self.max_bytes / 1e9:g} GB)"
        return None

    def _free_space(self) -> str | None:
        """Delete the oldest parts, where that is allowed. Return the shortage that remains."""
        open_path = self._writer and self._writer.path
        paths = [p for _, p in self._list_parts() if p != open_path and self._is_own_part(p)]
        self._closed_bytes = sum(map(_get_file_size, paths))
        for path in paths if self.is_live and self.max_bytes < math.inf else ():
            if not (shortage := self._find_shortage()):
                break
            self._note_once(f"Deleting the oldest parts of the annotated video, as {shortage}.")
            size = _get_file_size(path)
            with contextlib.suppress(OSError):  # on Windows, a player locks it
                path.unlink()
                self._closed_bytes -= size
        return self._find_shortage()

    def _list_parts(self) -> list[tuple[int, Path]]:
        """Return the number and the path of every file named like a part, the oldest first."""
        matches = ((_PART_NAME.fullmatch(p.name.lower()), p) for p in self.directory.iterdir())
        return sorted((int(match[1] or 1), path) for match, path in matches if match)

    def _get_signature(self, path: Path) -> str:
        """Return the MP4 comment that marks `path` as a part that this run wrote."""
        return f"scratchnet watch, run {self.config.start_timestamp or 0:.3f}, part {path.name}"

    def _is_own_part(self, path: Path) -> bool:
        """Return whether `path` is a regular file with this run's signature in its header."""
        is_regular = path.is_file() and not path.is_symlink()
        return is_regular and self._get_signature(path).encode() in read_output_header(path)

    def _note_failure(self, cause: str | None) -> None:
        """Report a failed write to the watcher, once for each `cause`."""
        self._note_once(f"The annotated video is interrupted ({cause}); counting continues.")

    def _note_once(self, text: str) -> None:
        """Send `text` to the watcher, unless it was sent before."""
        if text not in self._notes:
            self._notes.add(text)
            self.watcher.note(text)


def _get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 if it is missing."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def annotate_frame(image: Image.Image, tracks: list[Track], state: WatchState) -> Image.Image:
    """Return `image` with the confirmed `tracks`, the lines and totals, the time and weather."""
    config, tracks = state.config, [track for track in tracks if track.is_confirmed]
    boxes = Boxes.of([track.box for track in tracks], [track.label for track in tracks])
    draw = ImageDraw.Draw(annotated := draw_boxes(image, boxes, config.class_names))
    width, font_size = max(sum(image.size) // 600, 1), max(sum(image.size) // 80, 10)

    def draw_caption(text: str, origin: np.ndarray, color: tuple[int, ...]) -> None:
        """Draw `text` on black with its top left corner at `origin`, moved to fit the image."""
        font = load_font(font_size, text)
        size = np.array([font.getlength(text) + 4 * width, sum(font.getmetrics())])
        corner = np.minimum(origin, image.size - size).clip(min=0)
        draw.rectangle([*corner, *corner + size], "black")
        draw.text((corner[0] + 2 * width, corner[1]), text, color, font)

    for trajectory in (state.counter.trajectories[track.track_id] for track in tracks):
        draw.line([*itertools.chain(*trajectory.path)], get_class_color(trajectory.label), width)
    for number, line in enumerate(config.lines, 1):
        draw.line(line, LINE_COLOR, width)
        totals = "  ".join(f"{ARROWS[d]} {state.totals[number, d]}" for d in line.directions)
        draw_caption(f"Line {number}:  {totals}", np.add(line[:2], 2 * width), LINE_COLOR)
    caption = config.format_time(state.position.last_frame_time)
    if (label := state.weather.label) is not None:
        caption += f"  {get_display_name(str(config.get_weather_name(label)), label)}"
    draw_caption(caption, np.zeros(2), (255, 255, 255))
    return annotated
