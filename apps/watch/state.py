"""The resumable state of a watch: tracker, line counter, weather smoother and sampling monitor."""

import io
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from scratchnet.data.boxes import Boxes
from scratchnet.schema import from_record, stored_as, to_record
from scratchnet.tracking import LineCounter, Track, Tracker
from scratchnet.tracking.track import get_center, get_size
from scratchnet.tracking.tracker import dump_state, load_state

from .store import UNKNOWN_WEATHER, EventStore, SampledTrack, Span, StreamConfig

WEATHER_PERIOD = 2  # seconds between weather samples
WEATHER_TIME_CONSTANT = 20  # seconds, after which a sample has 1/e of its weight
WEATHER_MARGIN = 0.1  # hysteresis: the lead in probability that another weather needs
BLANK_RANGE = 4  # of 255: a blank frame's pixels are this close to their median, captions aside
CAPTION_PERCENT = 5  # of the pixels

# Seconds between frames. Above the first, an interval is counted unless its tracks are short. Above
# the second it never is: vehicles a second apart alias, and give long tracks that are wrong.
PERIOD_THRESHOLDS = 0.22, 0.55
HOLD_SECONDS = 2  # without a long frame period, after which a low frame rate has ended
MIN_TRAVEL = 0.5  # of a box's size: a smaller displacement may be the detector's jitter
MAX_HITS_PER_TRAVEL = 5  # so that waiting at a red light does not lengthen a track
MIN_STATIC_HITS = 3  # without travel: a parked object, which is no evidence either way


class WeatherSample(NamedTuple):
    """The weather model's output for one frame."""

    probabilities: np.ndarray  # [C]
    is_outlier: bool = False  # unlike the training set, so `probabilities` mean nothing
    is_blank: bool = False  # one color, as from a dead camera


type WeatherClassifier = Callable[[Image.Image], WeatherSample]


def is_blank_frame(pixels: np.ndarray) -> bool:
    """Return whether uint8 `pixels` [H, W, 3] are one color, apart from a clock or "No signal"."""
    deviations = np.abs(pixels - np.median(pixels, (0, 1))).max(2)
    return bool(np.percentile(deviations, 100 - CAPTION_PERCENT) <= BLANK_RANGE)


@stored_as(last_sample_time="looked")
@dataclass
class WeatherSmoother:
    """An exponential moving average of the weather, so a passing truck or glare can't change it."""

    evidence: list[float]  # for each class, the decayed sum of its probabilities
    last_sample_time: float = -math.inf
    label: int | None = None  # a class index, `UNKNOWN_WEATHER`, or None before the first sample
    unknown_evidence: float = 0  # the decayed count of outlier and blank samples

    def update(self, sample: WeatherSample, time: float) -> None:
        """Update `label` with the `sample` taken at `time` seconds.

        Unknown competes with all the classes together, so it wins no sooner when the model is
        split between them. A blank frame is not a passing occlusion: it is unknown at once.
        """
        decay = math.exp((self.last_sample_time - time) / WEATHER_TIME_CONSTANT)
        is_unknown = sample.is_outlier or sample.is_blank
        evidence = np.multiply(self.evidence, decay) + (0 if is_unknown else sample.probabilities)
        known, unknown = evidence.sum(), self.unknown_evidence * decay + is_unknown
        margin = WEATHER_MARGIN * (known + unknown)
        if sample.is_blank or unknown - known > margin:
            self.label = UNKNOWN_WEATHER
        elif self.label is None or self.label == UNKNOWN_WEATHER:
            if known - unknown > margin:
                self.label = int(evidence.argmax())
        elif evidence.max() - evidence[self.label] > WEATHER_MARGIN * known:
            self.label = int(evidence.argmax())
        self.evidence, self.unknown_evidence = evidence.tolist(), unknown
        self.last_sample_time = time


@stored_as(hits_since_anchor="sightings_since_anchor", hit_count="sighting_count")
@dataclass
class _TrackHistory:
    """How often one track was detected at a low frame rate. A hit is a frame with its box."""

    track_id: int
    start: float
    stop: float
    saw_entry: bool  # false if it was already there when the low rate began
    anchor: Sequence[float]  # its box's center when it last completed `MIN_TRAVEL`
    hits_since_anchor: int = 0
    hit_count: int = 1  # while moving

    def add_hit(self, box: Sequence[float], time: float) -> None:
        """Record a detection at `time`. Hits count once the box has moved by `MIN_TRAVEL`."""
        axes = zip(center := get_center(box), self.anchor, get_size(box), strict=True)
        travel = max(abs(position - anchor) / max(size, 1) for position, anchor, size in axes)
        self.hits_since_anchor += 1
        if travel >= MIN_TRAVEL:
            self.hit_count += min(self.hits_since_anchor, MAX_HITS_PER_TRAVEL)
            self.anchor, self.hits_since_anchor = center, 0
        self.stop = time

    def to_sampled_track(self, saw_exit: bool) -> SampledTrack:
        """Return the row to store. A track whose entry or exit was not seen has half the weight."""
        has_moved = self.hit_count > 1
        is_static = not has_moved and self.hits_since_anchor + 1 >= MIN_STATIC_HITS
        weight = 0 if is_static else max(self.saw_entry + saw_exit, has_moved) / 2
        hit_count = self.hit_count * has_moved
        return SampledTrack(self.track_id, self.start, self.stop, weight, hit_count)


class SamplingMonitor:
    """Records in `store` the spans of low frame rate, and the tracks that were seen in them.

    Between 2 and 5 frames a second, pedestrians can be tracked and fast cars can't. What tells them
    apart is how often each moving object is detected, so each interval is judged on its tracks.
    """

    def __init__(self, store: EventStore, frame_count: int) -> None:
        """Resume from the state in `store`, whose run has processed `frame_count` frames."""
        self.store = store
        state = json.loads(store.read_value("sampling") or "{}")
        self._time: float | None = state.get("time")  # of the previous frame; None after a gap
        self._open_spans: list[list[float]] = state.get("spans", [[] for _ in PERIOD_THRESHOLDS])
        histories = (from_record(_TrackHistory, record) for record in state.get("tracks", []))
        self._histories = {history.track_id: history for history in histories}
        if frame_count and not state:
            self._mark_unmonitored_spans(frame_count)

    def _mark_unmonitored_spans(self, frame_count: int) -> None:
        """Mark a run that stored no sampling state as too slow, if its mean frame rate is low."""
        spans = self.store.read_spans()
        if sum(span.stop - span.start for span in spans) > PERIOD_THRESHOLDS[0] * frame_count:
            for span in spans:
                self.store.write_slow_span(len(PERIOD_THRESHOLDS) - 1, span.start, span.stop)

    def update(self, tracks: Sequence[Track], time: float) -> None:
        """Record the frame at `time` seconds, with the tracker's `tracks` after it."""
        if self._time is not None:
            self._extend_slow_spans(self._time, time)
            if self._open_spans[0] and time - self._open_spans[0][1] <= HOLD_SECONDS:
                self._update_histories(tracks, time)
            elif self._histories:
                self.end_histories()
        self._time = time

    def _extend_slow_spans(self, previous_time: float, time: float) -> None:
        """Extend or start the span of each threshold that this frame period exceeds."""
        for level, span in enumerate(self._open_spans):
            if time - previous_time > PERIOD_THRESHOLDS[level]:
                is_continued = span and previous_time - span[1] <= (0 if level else HOLD_SECONDS)
                span[:] = span[0] if is_continued else previous_time, time
                self.store.write_slow_span(level, *span)

    def _update_histories(self, tracks: Sequence[Track], time: float) -> None:
        """Store the histories of tracks that have ended, and add a hit to each visible track's."""
        for track_id in sorted(self._histories.keys() - {track.track_id for track in tracks}):
            ended = self._histories.pop(track_id)
            self.store.write_sampled_track(ended.to_sampled_track(saw_exit=True))
        for track in (track for track in tracks if track.is_visible):
            if history := self._histories.get(track_id := track.track_id):
                history.add_hit(track.box, time)
            else:
                saw_entry, center = track.start_time == time, get_center(track.box)
                self._histories[track_id] = _TrackHistory(track_id, time, time, saw_entry, center)

    def _store_open_histories(self) -> None:
        """Write the row of each track whose history has not ended."""
        for history in self._histories.values():
            saw_exit = history.stop != self._time
            self.store.write_sampled_track(history.to_sampled_track(saw_exit))

    def end_histories(self) -> None:
        """Store and discard the history of every track, as at a gap."""
        self._store_open_histories()
        self._time, self._histories = None, {}

    def save(self) -> None:
        """Write the state to the store, for its next commit."""
        self._store_open_histories()
        tracks = [*map(to_record, self._histories.values())]
        state = {"time": self._time, "spans": self._open_spans, "tracks": tracks}
        self.store.write_value("sampling", json.dumps(state))


@stored_as(
    frame_count="frames",
    skipped_count="skipped",
    last_frame_time="seen",
    end_time="until",
    is_contiguous="unbroken",
    is_finished="finished",
)
@dataclass
class StreamPosition:
    """How far a watch has come. Times are in seconds from its start."""

    frame_count: int = 0  # processed frames
    skipped_count: int = 0
    last_frame_time: float = -math.inf  # of the last processed frame
    end_time: float = 0  # the latest known time, including skipped frames and gaps
    is_contiguous: bool = False  # whether the next frame follows the last with no gap
    is_finished: bool = False


class WatchState:
    """Turns each frame's detections into tracks, crossings and weather spans in `store`."""

    def __init__(
        self,
        config: StreamConfig,
        store: EventStore,
        classify_weather: WeatherClassifier | None,
        tracker: Tracker,
    ) -> None:
        """Resume from the state that is saved in `store`, if any."""
        self.config, self.store, self.classify_weather = config, store, classify_weather
        self.tracker, self.counter = tracker, LineCounter(config.lines)
        self.position = StreamPosition()
        self.weather = WeatherSmoother([0] * len(config.weather_names))
        self.totals = Counter((event.line, event.direction) for event, _ in store.read_crossings())
        if saved := store.read_value("state"):
            state = json.loads(saved)
            self.position = from_record(StreamPosition, state["position"])
            self.weather = from_record(WeatherSmoother, state["sky"])
            stored_tracks = np.load(io.BytesIO(store.read_value("tracks")))
            load_state(tracker, self.counter, state, stored_tracks, self.position.last_frame_time)
        self.sampling = SamplingMonitor(store, self.position.frame_count)

    def save(self) -> None:
        """Commit the state and all pending events, in one transaction.

        "sky" is the stored name of `weather`.
        """
        self.sampling.save()
        tracking_state, stored_tracks = dump_state(self.tracker, self.counter)
        state = to_record({"position": self.position, "sky": self.weather}) | tracking_state
        np.save(buffer := io.BytesIO(), stored_tracks)
        self.store.write_value("state", json.dumps(state))
        self.store.write_value("tracks", buffer.getvalue())
        self.store.commit()

    def process_frame(self, image: Image.Image, boxes: Boxes, time: float) -> list[Track]:
        """Track and count the `boxes` of the frame at `time` seconds. Return the visible tracks."""
        position = self.position
        if time - position.last_frame_time > self.tracker.max_age:  # an object could pass unseen
            self.mark_gap(time)
        if self.classify_weather and time - self.weather.last_sample_time >= WEATHER_PERIOD:
            self.weather.update(self.classify_weather(image), time)
        if position.is_contiguous:
            self.store.add_span(Span(position.last_frame_time, time, self.weather.label))
        tracks = self.tracker.update(boxes, time)
        self._record_crossings(tracks)
        self.sampling.update(tracks, time)
        position.frame_count += 1
        position.last_frame_time, position.is_contiguous = time, True
        return [track for track in tracks if track.is_visible]

    def mark_gap(self, time: float) -> None:
        """Record a gap from the last frame to `time` seconds, and end every track."""
        position = self.position
        position.end_time, position.is_contiguous = max(position.end_time, time), False
        self.sampling.end_histories()
        self._record_crossings(self.tracker.reset())

    def _record_crossings(self, tracks: list[Track]) -> None:
        """Update the line counter, and store its crossings, class changes and finished trails."""
        update = self.counter.update(tracks)
        for track_id, label in update.relabeled.items():
            self.store.set_track_label(track_id, label)
        for crossing in update.crossings:
            self.store.add_crossing(crossing)
            self.totals[crossing.line, crossing.direction] += 1
        for trajectory in update.ended:
            if len(trajectory.trail) > 1:
                self.store.add_trail(trajectory)
