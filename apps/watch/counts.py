"""Traffic counts by interval and weather, and crossings.csv, counts.csv and gaps.csv."""

import bisect
import codecs
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from datetime import datetime
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

from scratchnet.files import append_atomically, attach_path_to_errors, write_atomically
from scratchnet.tracking import CrossingEvent

from ..common.outputs import encode_csv, write_csv
from .state import PERIOD_THRESHOLDS
from .store import EventStore, Span, StreamConfig

CROSSINGS_NAME, COUNTS_NAME, GAPS_NAME = CSV_NAMES = "crossings.csv", "counts.csv", "gaps.csv"
DEFAULT_INTERVALS = 900, 300, 60, 30, 10, 5  # seconds
MIN_INTERVAL_COUNT = 6  # in a recording, for a default interval to be chosen
MAX_SLOW_FRACTION = 0.05  # of an interval's watched time: up to this, a low frame rate is ignored
MIN_MEAN_HITS = 25  # frames in which a moving object is detected, on average

type SecondsByWeather = dict[int | None, float]


class CountKey(NamedTuple):
    """What one count is of: a line (from 1), a class index and a direction."""

    line: int
    label: int
    direction: str


@dataclass(frozen=True)
class Gap:
    """A time range that was not watched or not counted, in seconds from the first frame."""

    start: float
    end: float


@dataclass(frozen=True)
class Interval:
    """The counts from `start` to `end` seconds, by weather. Both dicts are empty if unwatched."""

    start: float
    end: float
    watched_seconds: SecondsByWeather
    counts: dict[int | None, Counter[CountKey]]
    is_undersampled: bool  # too few frames for its traffic, so `counts` are too low to report

    @property
    def is_counted(self) -> bool:
        return bool(self.watched_seconds) and not self.is_undersampled

    def get_count(self, line: int, direction: str) -> int:
        """Return the crossings of `line` (from 1) in `direction`, in all classes and weathers."""
        items = (item for counts in self.counts.values() for item in counts.items())
        return sum(count for key, count in items if (key.line, key.direction) == (line, direction))


@dataclass(frozen=True)
class CountSummary:
    """The counts of a whole watch by interval, with its watched spans and its gaps."""

    intervals: list[Interval]
    spans: list[Span]
    gaps: list[Gap]
    keys: list[CountKey]  # every line and direction, for each class that ever crossed

    @classmethod
    def from_store(
        cls, store: EventStore, config: StreamConfig, interval: float, end_time: float
    ) -> Self:
        """Sum the crossings in `store` over intervals of `interval` seconds, up to `end_time`."""
        offset, spans = _compute_clock_offset(config, interval), store.read_spans()
        watched: dict[int, SecondsByWeather] = defaultdict(dict)
        counts: dict[int, dict[int | None, Counter[CountKey]]] = defaultdict(dict)
        last_index = max(math.ceil((end_time + offset) / interval) - 1, 0)
        for span in spans:
            for index, seconds in _split_range(span.start + offset, span.stop + offset, interval):
                watched[index][span.weather] = watched[index].get(span.weather, 0) + seconds
        rows = store.count_crossings(interval, offset)
        for index, weather, line_number, label, direction, count in rows:
            watched[index := min(index, last_index)].setdefault(weather, 0)
            key = CountKey(line_number, label, direction)
            counts[index].setdefault(weather, Counter())[key] += count
        edges = [0, *(index * interval - offset for index in range(1, last_index + 1)), end_time]
        undersampled = _find_undersampled(store, watched, interval, offset) if config.lines else ()
        intervals = [
            Interval(start, end, watched[index], counts[index], index in undersampled)
            for index, (start, end) in enumerate(pairwise(edges))
        ]
        starts, ends = [0, *(s.stop for s in spans)], [*(s.start for s in spans), end_time]
        gaps = [Gap(start, end) for start, end in zip(starts, ends, strict=True) if end > start]
        labels = sorted({label for *_, label, _, _ in rows})
        keys = [
            CountKey(number, label, direction)
            for number, line in enumerate(config.lines, 1)
            for label in labels
            for direction in line.directions
        ]
        return cls(intervals, spans, gaps, keys)

    def get_undersampled_ranges(self) -> list[Gap]:
        """Return the undersampled intervals, with adjacent ones merged."""
        groups = groupby(self.intervals, lambda interval: interval.is_undersampled)
        runs = ([*group] for is_undersampled, group in groups if is_undersampled)
        return [Gap(run[0].start, run[-1].end) for run in runs]

    def sum_counts(self) -> Counter[CountKey] | None:
        """Return the totals of the counted intervals, or None if there are none."""
        counted, totals = [each for each in self.intervals if each.is_counted], Counter[CountKey]()
        for interval in counted:
            for counts in interval.counts.values():
                totals.update(counts)
        return totals if counted else None


def _find_undersampled(
    store: EventStore, watched: dict[int, SecondsByWeather], interval: float, offset: float
) -> set[int]:
    """Return the indices of the intervals that had too few frames for their traffic to be counted.

    `watched` has the seconds that were watched in each interval, by index.
    """
    slow_seconds: dict[int, list[float]] = defaultdict(lambda: [0] * len(PERIOD_THRESHOLDS))
    for level, start, stop in store.read_slow_spans():
        for index, seconds in _split_range(start + offset, stop + offset, interval):
            slow_seconds[index][level] += seconds
    track_counts: dict[int, float] = defaultdict(float)
    hit_counts: dict[int, float] = defaultdict(float)
    for first, last, weight, hit_count in store.sum_sampled_tracks(interval, offset):
        for index in (indices := range(first, last + 1)):  # a track is split among its intervals
            track_counts[index] += weight / len(indices)
            hit_counts[index] += hit_count / len(indices)

    def is_undersampled(index: int) -> bool:
        max_slow_seconds = MAX_SLOW_FRACTION * sum(watched[index].values())
        is_slow, is_too_slow = (seconds > max_slow_seconds for seconds in slow_seconds[index])
        return is_too_slow or (is_slow and hit_counts[index] < MIN_MEAN_HITS * track_counts[index])

    return {index for index in slow_seconds if watched[index] and is_undersampled(index)}


def choose_interval(duration: float | None) -> int:
    """Return the default count interval in seconds, for a video of `duration` seconds if known."""
    fitting = (s for s in DEFAULT_INTERVALS if not duration or duration >= MIN_INTERVAL_COUNT * s)
    return next(fitting, DEFAULT_INTERVALS[-1])


def _compute_clock_offset(config: StreamConfig, interval: float) -> float:
    """Return how far time 0 is into its interval, so that live ones align with the local clock."""
    if config.start_timestamp is None:
        return 0
    utc_offset = datetime.fromtimestamp(config.start_timestamp).astimezone().utcoffset()
    assert utc_offset is not None
    return (config.start_timestamp + utc_offset.total_seconds()) % interval


def _split_range(start: float, stop: float, interval: float) -> Iterator[tuple[int, float]]:
    """Yield the index of each interval that a time range overlaps, and the overlap in seconds."""
    for index in range(int(start / interval), math.ceil(stop / interval)):
        yield index, min(stop, (index + 1) * interval) - max(start, index * interval)


@dataclass(frozen=True, slots=True)
class Crossing:
    """One object's crossing of one line: a row of crossings.csv."""

    time: float  # seconds from the first frame
    clock: str | None  # the local date and time, for a live stream
    line: int  # from 1
    label: str
    direction: str
    weather: str | None
    track: int

    @classmethod
    def from_event(cls, event: CrossingEvent, weather: int | None, config: StreamConfig) -> Self:
        """Return `event` and `weather` with their indices replaced by the names in `config`."""
        time, line, label, direction, track = event
        clock, class_name = config.format_clock(time), config.class_names[label]
        weather_name = config.get_weather_name(weather)
        return cls(round(time, 3), clock, line, class_name, direction, weather_name, track)


class CrossingsFile:
    """crossings.csv, kept equal to the store's crossings in time order.

    A crossing is confirmed, and may be relabeled, after later ones were written. So an update
    rewrites the file from the earliest changed row, at a cost independent of the rows before it.
    """

    COLUMNS = tuple(field.name for field in fields(Crossing))
    HEADER = codecs.BOM_UTF8 + encode_csv([COLUMNS])

    def __init__(self, directory: Path, store: EventStore, config: StreamConfig) -> None:
        self.path, self.store, self.config = directory / CROSSINGS_NAME, store, config
        self._times = array("d")  # of each row
        self._offsets = array("q", [len(self.HEADER)])  # of each row, and of the end, in bytes
        self._signature: tuple[int, int] | None = None  # of the file as last written

    def update(self) -> int:
        """Apply the store's changes. Return the number of existing rows rewritten.

        The first call writes the whole file, and so does one after it was moved or edited.
        """
        is_intact = self._signature is not None and self._signature == self._read_signature()
        start_time = self.store.earliest_change if is_intact else -math.inf
        if start_time == math.inf:
            return 0
        index = bisect.bisect_left(self._times, start_time)
        offset, rewritten_count = self._offsets[index], len(self._times) - index
        times, offsets, content = array("d"), array("q"), bytearray()
        for event, weather in self.store.read_crossings(start_time):
            crossing = Crossing.from_event(event, weather, self.config)
            content += encode_csv([[getattr(crossing, column) for column in self.COLUMNS]])
            times.append(event.time)
            offsets.append(offset + len(content))
        if not is_intact:
            write_atomically(self.path, self.HEADER + content)
        elif rewritten_count:
            _replace_tail(self.path, offset, bytes(content))
        else:
            append_atomically(self.path, bytes(content))
        self._times[index:], self._offsets[index + 1 :] = times, offsets
        self._signature, self.store.earliest_change = self._read_signature(), math.inf
        return rewritten_count

    def _read_signature(self) -> tuple[int, int] | None:
        """Return the file's size and modification time, or None if it is missing."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


def _replace_tail(path: Path, offset: int, content: bytes) -> None:
    """Replace the bytes from `offset` on. If the disk is full, the file is left unchanged."""
    # The file grows first: overwriting allocated bytes needs no free space.
    append_atomically(path, content[path.stat().st_size - offset :])
    with attach_path_to_errors(path), path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
        file.truncate()


def write_count_tables(directory: Path, summary: CountSummary, config: StreamConfig) -> None:
    """Write counts.csv and gaps.csv to `directory`."""

    def format_range(start: float, end: float) -> dict[str, Any]:
        """Return the cells `start`, `end` and `clock` of a time range in seconds."""
        return {"start": round(start, 3), "end": round(end, 3), "clock": config.format_clock(start)}

    count_rows = (
        format_range(interval.start, interval.end) | row
        for interval in summary.intervals
        for row in _generate_count_rows(interval, summary.keys, config)
    )
    time_columns = ["start", "end", "clock"]
    count_columns = ["weather", "seconds_watched", "line", "label", "direction", "count"]
    write_csv(directory / COUNTS_NAME, time_columns + count_columns, count_rows)
    gap_rows = (format_range(gap.start, gap.end) for gap in summary.gaps)
    write_csv(directory / GAPS_NAME, time_columns, gap_rows)


def _generate_count_rows(
    interval: Interval, keys: list[CountKey], config: StreamConfig
) -> Iterator[dict[str, Any]]:
    """Yield a row for each weather and key. If `interval` is not counted, `count` is left empty."""
    if not interval.watched_seconds:
        yield {"seconds_watched": 0}
    for weather, seconds in interval.watched_seconds.items():
        shared = {"weather": config.get_weather_name(weather), "seconds_watched": round(seconds, 3)}
        if not keys:
            yield shared | ({"count": 0} if config.lines and interval.is_counted else {})
        for key in keys:
            count = interval.counts[weather][key] if weather in interval.counts else 0
            row = shared | key._asdict() | {"label": config.class_names[key.label]}
            yield row | ({"count": count} if interval.is_counted else {})
