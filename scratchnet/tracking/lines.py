"""Line-crossing counting: count the tracks that cross line segments, by direction.

A track crosses when the center of its box passes through the segment. The crossing is reported
once the whole box is clear of the line. This hysteresis makes an object that waits on the line
count once, and one that backs off not at all.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scratchnet.errors import InputError
from scratchnet.schema import stored_as
from scratchnet.tracking.track import (
    MIN_SPEED,
    Track,
    find_intersecting_pairs,
    get_center,
    get_size,
    make_box,
)

type Point = Sequence[float]

MAX_STOP_SECONDS = 120  # for which a track that stopped on a line is remembered: a red light
MAX_TRAIL_POINTS = 48
MIN_VISIBLE_FRACTION = 0.7  # of an object's width or height: a box with less is only a part
NEAR_FRACTION = 1 / 3  # of a box's shorter side: two points this close are the same position


@stored_as("Line")
class Line(NamedTuple):
    """A counting line: a segment in pixels of the upright frame, from its top left corner."""

    x1: float
    y1: float
    x2: float
    y2: float

    @classmethod
    def parse(cls, value: str | Sequence[float]) -> "Line":
        """Return the line for "X1,Y1,X2,Y2" or four numbers, or raise InputError."""
        try:
            line = cls(*map(float, value.split(",") if isinstance(value, str) else value))
        except (TypeError, ValueError):
            message = f"Expected a line as four numbers X1,Y1,X2,Y2, got {value!r}."
            raise InputError(message) from None
        if not (max(map(abs, line)) < 1e7 and line.length > 1.5):
            raise InputError(f"The line {line} has no length; give two points, in pixels.")
        return line

    def __str__(self) -> str:
        return ",".join(f"{value:g}" for value in self)

    @property
    def length(self) -> float:
        return math.dist(self[:2], self[2:])

    @property
    def directions(self) -> tuple[str, str]:
        """The directions toward negative and positive signed distance, for either end order."""
        is_horizontal = abs(self.x2 - self.x1) >= abs(self.y2 - self.y1)
        return ("up", "down") if is_horizontal else ("left", "right")

    @property
    def normal(self) -> tuple[float, float]:
        """The unit normal that points toward `directions[1]`: down or right."""
        x, y = (self.y1 - self.y2) / self.length, (self.x2 - self.x1) / self.length
        return (x, y) if (y if self.directions[0] == "up" else x) > 0 else (-x, -y)

    @property
    def coefficients(self) -> tuple[float, float, float]:
        """(a, b, c), such that a point's signed distance is a * x + b * y + c."""
        return *self.normal, self.get_signed_distance((0, 0))

    def get_signed_distance(self, point: Point) -> float:
        """Return the distance of `point` from the infinite line in pixels, along `normal`."""
        x, y = self.normal
        return x * (point[0] - self.x1) + y * (point[1] - self.y1)

    def is_alongside(self, point: Point) -> bool:
        """Return whether `point` projects onto the segment, and not beyond either end."""
        dx, dy = self.x2 - self.x1, self.y2 - self.y1
        return 0 <= (point[0] - self.x1) * dx + (point[1] - self.y1) * dy <= self.length**2

    def check_in_frame(self, frame_size: tuple[int, int]) -> None:
        """Raise InputError unless a frame of `frame_size` shows both sides of the segment."""
        width, height = frame_size
        distances = [self.get_signed_distance((x, y)) for x in (0, width) for y in (0, height)]
        axes = (self[::2], width), (self[1::2], height)
        overlaps_frame = all(max(ends) > 0 and min(ends) < size for ends, size in axes)
        if not (min(distances) < 0 < max(distances) and overlaps_frame):
            raise InputError(
                f"The line {self} doesn't pass through the {width}×{height} frame; "
                "run without --line, and read one off the report."
            )


class CrossingEvent(NamedTuple):
    """One track's crossing of one line."""

    time: float  # seconds, interpolated between frames
    line: int  # from 1
    label: int  # the class index
    direction: str
    track: int  # its id


@stored_as(max_distance="farthest", crossing_time="passed")
@dataclass(slots=True)
class LineState:
    """The state of one track relative to one line."""

    side: bool  # the side that it was last counted on: True where the signed distance is positive
    max_distance: float = 0  # pixels, that it has reached on that side
    crossing_time: float | None = None  # when its center last crossed; None if beyond an end


@stored_as(
    track_id="number",
    line_states="approaches",
    is_confirmed="believed",
    has_crossed="crossed",
    is_moving="moving",
)
@dataclass(slots=True)
class Trajectory:
    """What the counter remembers of one track. `point` is its box's center at `time`."""

    track_id: int
    point: Point
    time: float
    line_states: list[LineState]
    trail: list[Point]  # a subsample of its earlier points, for drawing
    size: Point = (0, 0)
    label: int = 0
    is_confirmed: bool = False
    has_crossed: bool = False
    is_moving: bool = False

    @property
    def path(self) -> list[Point]:
        """The trail and the current point, in pixels."""
        return [*self.trail, self.point]

    @property
    def near_radius(self) -> float:
        """The distance in pixels within which another point is the same position."""
        return min(self.size) * NEAR_FRACTION


class CounterUpdate(NamedTuple):
    """The result of `LineCounter.update` for one frame."""

    crossings: list[CrossingEvent]
    relabeled: dict[int, int]  # track id -> new label, of tracks that have crossed before
    ended: list[Trajectory]  # of confirmed tracks


@dataclass
class LineCounter:
    """Turns tracks into crossings of `lines`.

    Its whole state is `trajectories`, by track id, and `stopped`.
    """

    lines: Sequence[Line]
    trajectories: dict[int, Trajectory] = field(default_factory=dict)
    stopped: list[Trajectory] = field(default_factory=list)  # lost while standing on a line

    def __post_init__(self) -> None:
        self._coefficients = [line.coefficients for line in self.lines]

    def update(self, tracks: Sequence[Track]) -> CounterUpdate:
        """Advance to `tracks`, the result of `Tracker.update` or `Tracker.reset`."""
        result = CounterUpdate([], {}, [])
        if new_tracks := [track for track in tracks if track.track_id not in self.trajectories]:
            self._start_trajectories(new_tracks)
        for track in tracks:
            if track.is_visible:
                trajectory = self.trajectories[track.track_id]
                if trajectory.has_crossed and track.label != trajectory.label:
                    result.relabeled[track.track_id] = track.label
                trajectory.size, trajectory.label = _get_extent(track), track.label
                trajectory.is_confirmed = track.is_confirmed
                trajectory.is_moving = track.speed > MIN_SPEED
                if self._move_trajectory(trajectory, get_center(track.box), track.last_seen):
                    result.crossings.extend(self._commit_crossings(trajectory))
        if len(self.trajectories) > len(tracks):
            for track_id in sorted(self.trajectories.keys() - {t.track_id for t in tracks}):
                self._end_trajectory(self.trajectories.pop(track_id), result)
        return result

    def _move_trajectory(self, trajectory: Trajectory, point: Point, time: float) -> bool:
        """Move to `point`, and return whether it is across any line from where it was counted."""
        (old_x, old_y), (x, y), is_pending = trajectory.point, point, False
        lines = zip(self.lines, self._coefficients, trajectory.line_states, strict=True)
        for line, (a, b, c), state in lines:
            distance = a * x + b * y + c
            if (distance > 0) == state.side:
                if abs(distance) > state.max_distance:
                    state.max_distance = abs(distance)
                continue
            is_pending, old_distance = True, a * old_x + b * old_y + c
            if (old_distance > 0) == state.side:
                fraction = old_distance / (old_distance - distance)
                intersection = old_x + fraction * (x - old_x), old_y + fraction * (y - old_y)
                crossing_time = trajectory.time + fraction * (time - trajectory.time)
                state.crossing_time = crossing_time if line.is_alongside(intersection) else None
        trail = trajectory.trail
        if math.dist(point, trail[-1]) > trajectory.near_radius:
            trajectory.trail = [*trail[:: 2 if len(trail) >= MAX_TRAIL_POINTS else 1], point]
        trajectory.point, trajectory.time = point, time
        return is_pending

    def _commit_crossings(
        self, trajectory: Trajectory, has_ended: bool = False
    ) -> Iterator[CrossingEvent]:
        """Yield the crossing of each line that the box has cleared, and switch its side.

        For a track that `has_ended` on a line the side of its center decides, unless it is parked.
        """
        if not trajectory.is_confirmed:
            return
        (x, y), (width, height) = trajectory.point, trajectory.size
        has_departed = has_ended and math.dist(trajectory.trail[0], (x, y)) > min(width, height)
        for index, (a, b, c) in enumerate(self._coefficients):
            state, distance = trajectory.line_states[index], a * x + b * y + c
            if (distance > 0) == state.side:
                continue
            margin = (abs(a) * width + abs(b) * height) / 2  # from the center to the box's edge
            # A track that has ended also counts the distance that it had on the old side.
            travel = abs(distance) + (state.max_distance if has_ended else 0)
            if has_departed or travel > margin:
                trajectory.line_states[index] = LineState(not state.side, abs(distance))
                if state.crossing_time is not None:
                    trajectory.has_crossed = True
                    direction = self.lines[index].directions[distance > 0]
                    label, track_id = trajectory.label, trajectory.track_id
                    yield CrossingEvent(state.crossing_time, index + 1, label, direction, track_id)

    def _start_trajectories(self, tracks: Sequence[Track]) -> None:
        """Add new `tracks`. One that starts where another stood on a line inherits its sides."""
        points, time = [get_center(track.box) for track in tracks], tracks[0].last_seen
        stopped = dict(enumerate(t for t in self.stopped if time - t.time < MAX_STOP_SECONDS))
        regions = [make_box(t.point[0], t.point[1], *[t.near_radius] * 2) for t in stopped.values()]
        predecessors: dict[int, Trajectory] = {}
        for row, column in find_intersecting_pairs([(*p, *p) for p in points], regions):
            old = None if row in predecessors else stopped.get(column)
            if old and math.dist(old.point, points[row]) < old.near_radius:
                predecessors[row] = stopped.pop(column)
        self.stopped = [*stopped.values()]
        for row, (track, (x, y)) in enumerate(zip(tracks, points, strict=True)):
            if predecessor := predecessors.get(row):
                point, states = predecessor.point, predecessor.line_states
            else:
                point = x, y
                states = [LineState(a * x + b * y + c > 0) for a, b, c in self._coefficients]
            trajectory = Trajectory(track.track_id, point, time, states, [(x, y)])
            self.trajectories[track.track_id] = trajectory

    def _end_trajectory(self, trajectory: Trajectory, result: CounterUpdate) -> None:
        """Add a finished track's last crossings to `result`. Keep it if it stood on a line."""
        result.crossings.extend(self._commit_crossings(trajectory, has_ended=True))
        if trajectory.is_confirmed:
            result.ended.append(trajectory)
        x, y = trajectory.point
        distances = (abs(a * x + b * y + c) for a, b, c in self._coefficients)
        if not trajectory.is_moving and min(distances, default=math.inf) < trajectory.near_radius:
            self.stopped.append(trajectory)


def _get_extent(track: Track) -> Point:
    """Return the width and height that must clear a line: the box's, unless it is only a part."""
    width, height = get_size(track.box)
    return (
        width if width > MIN_VISIBLE_FRACTION * track.x.size else track.x.size,
        height if height > MIN_VISIBLE_FRACTION * track.y.size else track.y.size,
    )
