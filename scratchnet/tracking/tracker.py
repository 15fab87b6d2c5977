"""Multi-object tracking by detection, through short occlusions, and the tracker's stored state.

A track starts as tentative, and is confirmed after enough hits: boxes that duplicate no other.
As in ByteTrack (Zhang et al., 2022), a low-scoring box may continue a track, but never starts one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from scratchnet.backends.types import Array
from scratchnet.data.boxes import Boxes
from scratchnet.schema import from_record, to_record
from scratchnet.tracking import association
from scratchnet.tracking.kalman import KalmanFilter1D
from scratchnet.tracking.lines import LineCounter, LineState, Trajectory
from scratchnet.tracking.track import Detection, Track, get_kind, select_label

SCORE_THRESHOLD = 0.5  # to start a track: an object has many frames in which to reach it
LOW_SCORE_FRACTION = 0.2  # of the threshold: the lowest score that is worth passing to a tracker
MIN_HITS, MIN_SECONDS = 3, 0.25  # to confirm a track
DUPLICATE_SECONDS = 1  # a true duplicate is brief, so those of an older track count as hits
SPARSE_SECONDS = 0.3  # between frames: beyond this, confirmation takes one hit fewer
ACTIVE_SECONDS = 0.4  # without a box, after which a track is lost: no single box can resume it
MIN_SIDE = 1e-3  # pixels


class Tracker:
    """A multi-object tracker. Its whole state is `tracks`, `last_track_id` and `time`.

    Args:
        class_names: The names that the boxes' labels index. They tell riders from their cycles.
        frame_size: (width, height) in pixels.
        score_threshold: The lowest score of a box that starts a track, or helps to confirm one.
        max_age: Seconds without a box, after which a confirmed track ends.
    """

    def __init__(
        self,
        class_names: Sequence[str],
        frame_size: tuple[int, int],
        score_threshold: float = SCORE_THRESHOLD,
        max_age: float = 2,
    ) -> None:
        self.kinds, self.frame_size = [*map(get_kind, class_names)], frame_size
        self.score_threshold, self.max_age = score_threshold, max_age
        self.tracks: list[Track] = []
        self.last_track_id = 0
        self.time = -math.inf

    def update(self, boxes: Boxes, time: float) -> list[Track]:
        """Advance to the frame at `time`, in seconds, whose detections are `boxes`, in any order.

        Return every live track; the next call modifies them. Those to display are both
        `is_visible` and `is_confirmed`.
        """
        if self.tracks and not time >= self.time:
            raise ValueError(f"Tracker.update: expected time >= {self.time}, got {time}")
        dt = time - self.time if self.tracks else 0
        for track in self.tracks:
            track.predict(dt)
        self.tracks = [track for track in self.tracks if track.is_visible or self._is_alive(track)]
        earliest = self.time - max(ACTIVE_SECONDS, 1.5 * dt)  # one missed frame loses no track
        active = [track for track in self.tracks if track.last_seen >= earliest]
        detections = association.merge_detections(_list_detections(boxes), active, self.kinds)
        matches, unmatched = self._match_detections(active, detections)

        self.time = time
        for track in self.tracks:
            track.is_visible = False
        for track, detection in matches:
            track.correct(detection, time)
            self._record_hit(track, detection)
        for detection in unmatched:
            if detection.score >= self.score_threshold:
                self.last_track_id += 1
                track = Track.from_detection(self.last_track_id, detection, time)
                self.tracks.append(track)
                self._record_hit(track, detection)
        self._confirm_tracks(dt)
        return self.tracks

    def reset(self) -> list[Track]:
        """End every track, as at a gap in the video, and return the empty list of tracks."""
        self.tracks = []
        return self.tracks

    def _is_alive(self, track: Track) -> bool:
        """Return whether a track that had no box in the previous frame may still get one."""
        tentative_age = ACTIVE_SECONDS * max(track.hit_count, 1) / MIN_HITS
        max_age = self.max_age if track.is_confirmed else tentative_age
        width, height = self.frame_size
        is_in_frame = 0 <= track.x.position <= width and 0 <= track.y.position <= height
        return is_in_frame and self.time - track.last_seen <= max_age

    def _match_detections(
        self, tracks: list[Track], detections: list[Detection]
    ) -> tuple[list[tuple[Track, Detection]], list[Detection]]:
        """Return each matched track with its detection, and the detections that are left.

        A confirmed track takes the fragments of its object, also from a tentative track.
        """
        columns = association.match_detections(tracks, detections, self.kinds)
        tracks_by_column = {column: tracks[row] for row, column in columns.items()}
        matches, remaining = [], []
        for column, detection in enumerate(detections):
            if (track := tracks_by_column.get(column)) and track.is_confirmed:
                matches.append((track, detection))
            else:
                remaining.append((track, detection))
        if remaining:
            fragments = association.merge_fragments(matches, [d for _, d in remaining])
            remaining = [pair for index, pair in enumerate(remaining) if index not in fragments]
        matches += [(track, detection) for track, detection in remaining if track]
        return matches, [detection for track, detection in remaining if not track]

    def _record_hit(self, track: Track, detection: Detection) -> None:
        """Mark `track` visible, and add `detection` to its hit count and its class vote."""
        label, score = detection.label, detection.score
        track.is_visible = True
        if not detection.is_duplicate or self.time - track.start_time >= DUPLICATE_SECONDS:
            track.hit_count += score >= self.score_threshold
        track.class_scores[label] = track.class_scores.get(label, 0) + score
        if len(track.class_scores) > 1:
            track.label = select_label(track.class_scores, self.kinds)

    def _confirm_tracks(self, dt: float) -> None:
        """Confirm the tracks that have enough hits. One may be a lost track, and takes its id."""
        tentative = [track for track in self.tracks if track.is_visible and not track.is_confirmed]
        if not tentative:
            return
        # A frame in which a track looks like a part of another object counts against it.
        hosts = [track for track in self.tracks if self.time - track.last_seen <= ACTIVE_SECONDS]
        max_deficit = round(ACTIVE_SECONDS / dt) if dt else 0  # how far below 0 a count may fall
        for index in association.find_parts(tentative, hosts, self.kinds):
            tentative[index].hit_count = max(tentative[index].hit_count - 2, -max_deficit)
        required_hits = MIN_HITS - 1 if dt > SPARSE_SECONDS else MIN_HITS
        old_enough = (track for track in tentative if self.time - track.start_time >= MIN_SECONDS)
        new = [track for track in old_enough if track.hit_count >= required_hits]
        if not new:
            return
        lost = [track for track in self.tracks if track.is_confirmed and not track.is_visible]
        rejoined_ids = set()
        for row, column in association.match_lost_tracks(lost, new, self.kinds, dt).items():
            track = new[column]
            track.track_id = lost[row].track_id
            rejoined_ids.add(track.track_id)
            for label, score in lost[row].class_scores.items():
                track.class_scores[label] = track.class_scores.get(label, 0) + score
            track.label = select_label(track.class_scores, self.kinds)
        for track in new:
            track.is_confirmed = True
        self.tracks = [t for t in self.tracks if t.is_visible or t.track_id not in rejoined_ids]


def _list_detections(boxes: Boxes) -> list[Detection]:
    """Return the boxes that have a finite area and a score above 0, by descending score."""
    rows = zip(boxes.xyxy.tolist(), boxes.confidences.tolist(), boxes.labels.tolist(), strict=True)
    detections = [
        Detection(box, score, label)
        for box, score, label in rows
        if MIN_SIDE < box[2] - box[0] < math.inf
        and MIN_SIDE < box[3] - box[1] < math.inf
        and score > 0
    ]
    return sorted(detections, key=lambda detection: -detection.score)


def dump_state(tracker: Tracker, counter: LineCounter) -> tuple[dict[str, Any], Array]:
    """Return the state of both, as a dictionary for JSON and a structured array of tracks.

    Their keys are stored names of format 1, and never change: "journeys" are the trajectories,
    "resting" the stopped ones, "believed" is `is_confirmed`, and "born" is `start_time`.
    """
    state = {
        "journeys": to_record([*counter.trajectories.values()]),
        "resting": to_record(counter.stopped),
        "started": tracker.last_track_id,
    }
    stored_tracks = np.zeros(len(tracker.tracks), _make_track_dtype(len(tracker.kinds)))
    for track, stored in zip(tracker.tracks, stored_tracks, strict=True):
        _dump_track(track, stored)
    return state, stored_tracks


def load_state(
    tracker: Tracker, counter: LineCounter, state: dict[str, Any], stored_tracks: Array, time: float
) -> None:
    """Restore both from what `dump_state` returned after the frame at `time`."""
    tracker.last_track_id, tracker.time = state["started"], time
    tracker.tracks = [_load_track(stored, tracker) for stored in stored_tracks]
    counter.trajectories = {t.track_id: t for t in map(_load_trajectory, state["journeys"])}
    counter.stopped = [*map(_load_trajectory, state["resting"])]


def _make_track_dtype(class_count: int) -> np.dtype[Any]:
    """Return the structured dtype of a stored track."""
    return np.dtype([
        ("number", int),
        ("state", float, 4),  # x and y, and their velocities
        ("covariance", float, (4, 4)),  # terms between x and y are ignored
        ("size", float, 2),
        ("box", float, 4),
        ("seen", float),
        ("born", float),
        ("sightings", int),
        ("believed", bool),
        ("votes", float, class_count),
        ("score", float),  # optional
    ])  # fmt: skip


def _dump_track(track: Track, stored: np.void) -> None:
    """Write `track` into `stored`, a row of the structured array."""
    for axis, state in enumerate([track.x, track.y]):
        stored["state"][axis::2] = state.position, state.velocity
        stored["size"][axis] = state.size
        stored["covariance"][axis::2, axis::2] = [
            [state.position_variance, state.covariance],
            [state.covariance, state.velocity_variance],
        ]
    stored["number"], stored["box"], stored["score"] = track.track_id, track.box, track.score
    stored["seen"], stored["born"] = track.last_seen, track.start_time
    stored["sightings"], stored["believed"] = track.hit_count, track.is_confirmed
    stored["votes"][[*track.class_scores]] = [*track.class_scores.values()]


def _load_track(stored: np.void, tracker: Tracker) -> Track:
    """Return the track in `stored`, a row of the structured array."""
    fields = {key: stored[key].tolist() for key in stored.dtype.names or ()}

    def load_filter(axis: int) -> KalmanFilter1D:
        """Return the Kalman filter of `axis`: 0 for x, and 1 for y."""
        (position, velocity), size = fields["state"][axis::2], fields["size"][axis]
        (variance, cross), (_, velocity_variance) = stored["covariance"][axis::2, axis::2].tolist()
        return KalmanFilter1D(position, velocity, variance, cross, velocity_variance, size)

    class_scores = {label: score for label, score in enumerate(fields["votes"]) if score}
    return Track(
        track_id=fields["number"],
        x=load_filter(0),
        y=load_filter(1),
        box=fields["box"],
        score=fields.get("score", tracker.score_threshold),
        label=select_label(class_scores, tracker.kinds),
        start_time=fields["born"],
        last_seen=fields["seen"],
        class_scores=class_scores,
        hit_count=fields["sightings"],
        is_confirmed=fields["believed"],
        is_visible=fields["seen"] == tracker.time,
    )


def _load_trajectory(record: dict[str, Any]) -> Trajectory:
    """Return the trajectory in a stored `record`, which may lack "crossed" and "moving"."""
    trajectory = from_record(Trajectory, {"crossed": True} | record)
    trajectory.line_states = [from_record(LineState, state) for state in record["approaches"]]
    return trajectory
