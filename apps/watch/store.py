"""The configuration of a watch, and the SQLite store of its crossings, spans and state.

A kill loses only what came after the last commit. Times are in seconds from the start of the watch.
Classes and weathers are indices into the names in `StreamConfig`.
"""

import itertools
import json
import math
import sqlite3
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from scratchnet.errors import InputError
from scratchnet.schema import stored_as
from scratchnet.tracking import CrossingEvent, Line, Point, Trajectory

type Row = tuple[Any, ...]

DATABASE_NAME = "watch.sqlite"
MAX_TRAIL_COUNT = 400  # the latest are kept
UNKNOWN_WEATHER = -1  # instead of a class index: the frames are unlike the model's training set
UNKNOWN_WEATHER_ADVICE = (
    "The weather is unknown where the frames are blank, or unlike the weather model's training "
    "set. If the camera's image is normal there, add labeled frames like those to the data, "
    "and run `scratchnet weather train` again."
)
_SCHEMA = (
    "create table if not exists spans (start real primary key, stop real, weather int)",
    "create table if not exists crossings (time, line, label, direction, track, weather)",
    "create table if not exists trails (label, points)",
    "create table if not exists notes (name primary key, value)",
    "create table if not exists slow_spans (level, start, stop, primary key (level, start))",
    "create table if not exists sampled_tracks "
    "(track, start, stop, weight, sightings, primary key (track, start))",
    "create index if not exists crossings_by_time on crossings (time)",
    "create index if not exists crossings_by_track on crossings (track)",
    *(
        f"create temp trigger after_{event} after {event} on crossings "
        "begin select mark_changed(new.time); end"
        for event in ("insert", "update")
    ),
)
_PRAGMAS = """
pragma cache_spill = off;  -- nothing is written before a commit, so a full disk can't fail a query
pragma temp_store = memory;
pragma wal_autocheckpoint = 1;  -- the main file is complete after each commit, unless a reader lags
pragma journal_size_limit = 1000000;
"""


@stored_as(
    "Scene",
    frame_size="size",
    class_names="classes",
    weather_names="weathers",
    start_timestamp="began",
)
@dataclass(frozen=True)
class StreamConfig:
    """What stays constant throughout a watch. It is stored in `settings.json`."""

    frame_size: tuple[int, int]  # width and height of the first frame; any other is resized to it
    lines: tuple[Line, ...]
    class_names: tuple[str, ...]
    weather_names: tuple[str, ...]  # empty without a weather model
    start_timestamp: float | None  # the Unix time of a live stream's time 0; None for a recording

    @property
    def is_live(self) -> bool:
        return self.start_timestamp is not None

    def get_weather_name(self, label: int | None) -> str | None:
        """Return the name of a weather class index or `UNKNOWN_WEATHER`, or None for None."""
        if label is None:
            return None
        return "unknown" if label == UNKNOWN_WEATHER else self.weather_names[label]

    def format_clock(self, time: float) -> str | None:
        """Return the local date and time at `time` seconds, or None for a recording."""
        if self.start_timestamp is None:
            return None
        local_time = datetime.fromtimestamp(round(self.start_timestamp + time, 3)).astimezone()
        return local_time.isoformat(" ", "seconds")

    def format_time(self, time: float) -> str:
        """Return `time` seconds for display: the local date and time if live, else H:MM:SS.S."""
        minutes, seconds = divmod(round(time, 1), 60)
        elapsed = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:04.1f}"
        return self.format_clock(time) or elapsed


class Span(NamedTuple):
    """A time range that was watched without a gap, in one weather."""

    start: float
    stop: float
    weather: int | None


class SampledTrack(NamedTuple):
    """A track, or the part of it that was seen at a low frame rate."""

    track_id: int
    start: float
    stop: float
    weight: float  # 1 for a whole track, less if it is truncated, and 0 if it was stationary
    hit_count: int  # frames in which it was detected while moving


class EventStore:
    """The database of a watch. Only queries and `commit` access it, and queries see pending writes.

    Writes are buffered as statements until a commit succeeds. SQLite rolls a transaction back when
    the disk is full, so the buffer is what lets a later commit save the same events.

    `earliest_change` is the minimum time of the crossings that were added or relabeled since the
    caller last reset it to infinity.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self.earliest_change = math.inf
        self._database = database
        # In execution order. A statement replaces an earlier one with the same key.
        self._pending: dict[Hashable, tuple[str, Sequence[Any]]] = {s: (s, ()) for s in _SCHEMA}
        self._is_applied = False  # whether the open transaction holds exactly `_pending`
        self._crossing_keys = itertools.count()
        self._trail_keys = itertools.cycle(range(MAX_TRAIL_COUNT))
        database.executescript(_PRAGMAS)
        database.create_function("mark_changed", 1, self._mark_changed)
        last_row = self._run_query("select * from spans order by start desc limit 1").fetchone()
        self._last_span = Span(*last_row) if last_row else None

    def _mark_changed(self, time: float) -> None:
        """Lower `earliest_change` to `time`. The triggers on the crossings table call this."""
        self.earliest_change = min(self.earliest_change, time)

    def _queue_write(self, key: Hashable, statement: str, parameters: Sequence[Any] = ()) -> None:
        """Buffer `statement` for the next commit, replacing any earlier one with this `key`."""
        self._pending.pop(key, None)
        self._pending[key], self._is_applied = (statement, parameters), False

    def _apply_pending(self) -> None:
        """Execute the buffered writes in a new transaction, unless the open one holds them."""
        if not self._pending or (self._is_applied and self._database.in_transaction):
            return
        self._is_applied = False
        self._database.rollback()
        with suppress(sqlite3.OperationalError):  # a reader may prevent the switch for now
            self._database.execute("pragma journal_mode = wal")  # readers never block a commit
        self._database.execute("begin immediate")
        for statement, parameters in self._pending.values():
            self._database.execute(statement, parameters)
        self._is_applied = True

    def _run_query(self, statement: str, parameters: Any = ()) -> sqlite3.Cursor:
        """Execute a select `statement` after applying the buffered writes."""
        self._apply_pending()
        return self._database.execute(statement, parameters)

    def commit(self) -> None:
        """Save the buffered writes. After an `sqlite3.OperationalError`, they stay buffered."""
        try:
            self._apply_pending()
            self._database.commit()
        finally:
            self._database.rollback()  # releases the locks of a failed commit
        self._pending.clear()

    def read_value(self, name: str) -> Any:
        """Return the value of `name` in the key-value table `notes`, or None."""
        rows = self._run_query("select value from notes where name = ?", [name]).fetchall()
        return rows[0][0] if rows else None

    def write_value(self, name: str, value: str | bytes) -> None:
        """Set the value of `name` in the key-value table `notes`."""
        self._queue_write(("note", name), "replace into notes values (?, ?)", [name, value])

    def add_span(self, span: Span) -> None:
        """Add `span`, merged with the previous one if that is adjacent and has the same weather."""
        last = self._last_span
        if last and (last.stop, last.weather) == (span.start, span.weather):
            span = last._replace(stop=span.stop)
        # Updated in place: it must precede the crossings that take their weather from it.
        self._pending["span", span.start] = "replace into spans values (?, ?, ?)", span
        self._last_span, self._is_applied = span, False

    def add_crossing(self, event: CrossingEvent) -> None:
        """Add a crossing, with the weather at `event.time`, which may precede the latest span."""
        weather = "select weather from spans where start <= ? order by start desc limit 1"
        statement = f"insert into crossings values (?, ?, ?, ?, ?, ({weather}))"
        self._queue_write(("crossing", next(self._crossing_keys)), statement, [*event, event.time])

    def set_track_label(self, track_id: int, label: int) -> None:
        """Set the class index of every crossing that was added for `track_id`."""
        statement = "update crossings set label = ? where track = ? and label != ?"
        self._queue_write(("label", track_id), statement, [int(label), int(track_id), int(label)])

    def add_trail(self, trajectory: Trajectory) -> None:
        """Add a finished track's path for the report, keeping the latest `MAX_TRAIL_COUNT`."""
        row = trajectory.label, json.dumps(trajectory.path)
        insert = "insert into trails values (?, ?)"
        self._queue_write(("trail", next(self._trail_keys)), insert, row)
        prune = "delete from trails where rowid <= (select max(rowid) from trails) - ?"
        self._queue_write("prune trails", prune, [MAX_TRAIL_COUNT])

    def write_slow_span(self, level: int, start: float, stop: float) -> None:
        """Add or extend a span whose frame period exceeds the threshold with index `level`."""
        statement = "replace into slow_spans values (?, ?, ?)"
        self._queue_write(("slow span", level, start), statement, [level, start, stop])

    def write_sampled_track(self, track: SampledTrack) -> None:
        """Add `track`, or replace the row with the same id and start."""
        statement = "replace into sampled_tracks values (?, ?, ?, ?, ?)"
        self._queue_write(("sampled track", track.track_id, track.start), statement, track)

    def read_slow_spans(self) -> list[tuple[int, float, float]]:
        """Return rows of level, start and stop."""
        return self._run_query("select * from slow_spans order by level, start").fetchall()

    def sum_sampled_tracks(self, interval: float, offset: float) -> list[Row]:
        """Return rows of first interval index, last interval index, total weight and total hits.

        Intervals last `interval` seconds, and time 0 is `offset` seconds into the first.
        """
        query = (
            "select cast((start + :offset) / :interval as int), "
            "cast((stop + :offset) / :interval as int), sum(weight), sum(sightings) "
            "from sampled_tracks group by 1, 2"
        )
        return self._run_query(query, {"offset": offset, "interval": float(interval)}).fetchall()

    def read_spans(self) -> list[Span]:
        """Return the watched time ranges, in time order."""
        return [Span(*row) for row in self._run_query("select * from spans order by start")]

    def read_crossings(
        self, start_time: float = -math.inf
    ) -> Iterator[tuple[CrossingEvent, int | None]]:
        """Yield each crossing at or after `start_time` with its weather, in time order."""
        query = "select * from crossings where time >= ? order by time, rowid"
        for *event, weather in self._run_query(query, [start_time]):
            yield CrossingEvent(*event), weather

    def count_crossings(self, interval: float, offset: float) -> list[Row]:
        """Return rows of interval index, weather, line, label, direction and count.

        Intervals last `interval` seconds, and time 0 is `offset` seconds into the first.
        """
        query = (
            "select cast((time + ?) / ? as int), weather, line, label, direction, count(*) "
            "from crossings group by 1, 2, 3, 4, 5"
        )
        return self._run_query(query, [offset, interval]).fetchall()

    def read_trails(self) -> list[tuple[int, list[Point]]]:
        """Return the class index and the path, in pixels, of each of the latest tracks."""
        rows = self._run_query("select * from trails")
        return [(label, json.loads(points)) for label, points in rows]


@contextmanager
def open_store(directory: Path, is_live: bool = False) -> Iterator[EventStore]:
    """Open or create the store in `directory`. Uncommitted writes are dropped on exit.

    With `is_live`, a lock is not waited for, and the database stays in WAL mode so that a reader
    can't block the next run either. Otherwise it leaves WAL mode, to open on read-only media too.
    """
    path = directory / DATABASE_NAME
    try:
        with closing(sqlite3.connect(path, timeout=0.1 if is_live else 5)) as database:
            yield EventStore(database)
            if not is_live:
                database.rollback()
                with suppress(sqlite3.OperationalError):  # another process has it open
                    database.executescript("pragma busy_timeout = 0; pragma journal_mode = delete")
    except sqlite3.DatabaseError as error:
        remedy = "restore it, or choose another directory"
        if isinstance(error, sqlite3.OperationalError):
            remedy = "check for free disk space and for a process that locks it, and run again"
        raise InputError(f"{path}: {error}; {remedy}") from error
