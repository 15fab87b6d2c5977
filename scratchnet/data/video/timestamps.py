"""Repair timestamps that stick, repeat, step back, wrap or come in bursts, and time live streams.

The algorithm reads only numbers, so it can look ahead over compressed packets, and the same input
gives the same output. Increasing timestamps that a camera could have produced are returned
unchanged, whatever their gaps and changes of rate. All times are in seconds.
"""

import enum
import heapq
import itertools
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

MIN_PERIOD = 1 / 400  # no camera's frames are closer than this
MAX_BURST_PERIOD = 1 / 80  # frames this close are a burst only if they fit an adjacent gap
MAX_JITTER = 1.0  # a larger step back is a new clock origin
MAX_OUTLIER_COUNT = 8  # consecutive timestamps
MAX_REORDER_DEPTH = 16  # the limit of H.264 and HEVC
MAX_CLUSTER_SIZE = 512  # timestamps; with MAX_LATENCY, it bounds the lookahead
MAX_LATENCY = 2.0  # of arrival time
MIN_STUCK_COUNT = 4  # a smaller cluster is jitter, and leaves no permanent offset
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 5, 15  # of the frame period
MIN_RATE_RATIO = 1.5  # a smaller rise in the frame rate is taken for jitter
MAX_CLOCK_DRIFT = 30  # by which a live stream's clock may fall behind ours, or jump ahead
MAX_REPLAY = 60  # that a server may send again; an earlier timestamp means that it restarted
MIN_OUTAGE, MAX_OUTAGE = 0.5, 1  # bounds on the minimum step in time at a reconnection


class Fault(enum.Enum):
    """A kind of timestamp error. The value completes the note "its timestamps ..."."""

    BURST = "come in bursts"
    STUCK = "stick or repeat"
    STEP_BACK = "step back"


class Timestamp(NamedTuple):
    """The time of one packet or frame, in seconds."""

    time: float
    arrival: float = 0  # when it was received, or 0 throughout a recording
    fault: Fault | None = None  # why `time` differs from that of the stream


class UnknownPeriodError(ValueError):
    """The timestamps need repair, and nothing gives the frame period."""


def sort_by_presentation(
    packets: Iterable[tuple[Timestamp, float, int]],
) -> Iterator[tuple[int, Timestamp]]:
    """Undo B-frame reordering, without sorting across a step back.

    `packets` are in decoding order: (presentation timestamp, decoding time, reorder depth).
    Yield (index in `packets`, timestamp) in presentation order.
    """
    heap: list[tuple[float, int, Timestamp]] = []
    latest = -math.inf
    for index, (timestamp, decoding_time, depth) in enumerate(packets):
        if timestamp.time < latest:
            yield from (entry[1:] for entry in sorted(heap))
            heap, latest = [], -math.inf
        heapq.heappush(heap, (timestamp.time, index, timestamp))
        while len(heap) > (depth if heap and heap[0][0] <= decoding_time else MAX_REORDER_DEPTH):
            latest = heap[0][0]
            yield heapq.heappop(heap)[1:]
    yield from (entry[1:] for entry in sorted(heap))


def repair_timestamps(
    timestamps: Iterable[Timestamp], nominal_period: float | None = None
) -> Iterator[Timestamp]:
    """Yield one timestamp for each of `timestamps`, with strictly increasing times.

    `timestamps` are in presentation order. `nominal_period` is the frame period that the stream
    states, if any; the period measured around a fault takes precedence over it.
    Raise UnknownPeriodError if a repair needs a period and there is neither.
    """
    max_step = min(nominal_period / 3, 0.02) if nominal_period else 0.008
    clusters = _Lookahead(_find_clusters(_clamp_outliers(timestamps), max_step))
    estimator = _PeriodEstimator(clusters, nominal_period)
    previous, offset = -math.inf, 0.0
    old_offset = math.nan  # of the clock before the last step back
    is_ahead = is_stuck = False  # whether the last cluster overran its timestamps, and why
    for cluster in clusters:
        estimator.add_cluster(cluster)
        first, size = cluster.timestamps[0], len(cluster.timestamps)
        if offset > old_offset and first.time + offset - previous > MAX_JITTER:
            step = first.time + old_offset - previous
            if round(step / estimator.estimate_period()) == 1:  # that clock is back: no gap
                offset, old_offset = old_offset, math.nan
        is_valid = size == 1 and not cluster.is_continuation
        if is_valid and not (is_ahead or first.fault):
            previous = first.time + offset
            yield first._replace(time=previous) if offset else first
            continue
        period = estimator.estimate_period()
        delay = previous + period - (first.time + offset)  # that would keep the frame rate
        max_delay = period / 2 if is_stuck else max(MAX_JITTER, MAX_OUTLIER_COUNT * period)
        if first.fault or (is_valid and delay > max_delay):
            offset, old_offset = offset + delay, offset if first.fault else old_offset
        stated = [timestamp.time + offset for timestamp in cluster.timestamps]
        if is_valid:  # a smaller delay is jitter, and is made up at twice the frame rate
            times, fault = [max(stated[0], previous + period / 2)], Fault.STUCK
        else:
            end = cluster.next_time + offset
            times, fault = _space_cluster(stated, previous, end, period, cluster.is_partial)
        for timestamp, old, new in zip(cluster.timestamps, stated, times, strict=True):
            yield Timestamp(new, timestamp.arrival, timestamp.fault if new == old else fault)
        previous, is_ahead = times[-1], times[-1] > stated[-1]
        is_stuck = size >= MIN_STUCK_COUNT and estimator.is_steady(period)


def _space_cluster(
    stated: list[float], previous: float, end: float, period: float, is_partial: bool
) -> tuple[list[float], Fault]:
    """Return the times of a cluster that lies between the frames at `previous` and `end`.

    A burst was delayed, so it fills the gap before it. Timestamps that stuck fill the gap after
    them. Either way, a gap too long for the cluster stays a gap. `end` is NaN if it is unknown.
    """
    size = len(stated)
    mean_step = (stated[-1] - stated[0]) / max(size - 1, 1)
    is_burst = stated[0] - previous > 1.5 * period
    is_behind = stated[0] - previous < MIN_PERIOD
    start = previous + period if is_burst or is_behind else stated[0]
    spacing = (stated[-1] - previous if is_burst else end - start) / size
    if previous == -math.inf:
        fits_gap = end - stated[-1] > 1.5 * period
    else:
        fits_gap = period / 1.5 <= spacing <= 1.5 * period
    is_plausible = mean_step >= (MAX_BURST_PERIOD if fits_gap else MIN_PERIOD)
    if is_plausible and stated[0] > previous and all(a < b for a, b in itertools.pairwise(stated)):
        return stated, Fault.BURST
    if not 0.499 * period <= spacing <= 2 * period or is_partial:
        if is_burst and spacing > period and (previous == -math.inf or not is_partial):
            start = stated[-1] - (size - 1) * period
        spacing = period
    elif is_burst:
        start = previous + spacing
    fault = Fault.BURST if is_burst and mean_step > 0 else Fault.STUCK
    return [start + index * spacing for index in range(size)], fault


class _Lookahead[Item]:
    """An iterator whose next items can be read without consuming them."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.items = iter(items)
        self.buffer: deque[Item] = deque()

    def __iter__(self) -> Iterator[Item]:
        while self.buffer or next(self.peek_items(), None) is not None:
            yield self.buffer.popleft()

    def peek_items(self) -> Iterator[Item]:
        """Yield the remaining items without consuming them."""
        yield from self.buffer
        for item in self.items:
            self.buffer.append(item)
            yield item


def _clamp_outliers(timestamps: Iterable[Timestamp]) -> Iterator[Timestamp]:
    """Turn outliers and small steps back into repeats, and mark the other steps back."""
    remaining, latest = _Lookahead(timestamps), math.nan
    for timestamp in remaining:
        step = timestamp.time - latest
        is_outlier = -MAX_JITTER <= step < 0
        if abs(step) > MAX_JITTER:
            limit = timestamp.time - MAX_JITTER if step > 0 else math.inf
            for later in itertools.islice(remaining.peek_items(), MAX_OUTLIER_COUNT):
                is_outlier = latest <= later.time < limit
                if is_outlier or later.arrival - timestamp.arrival > MAX_LATENCY:
                    break
        if is_outlier:
            yield timestamp._replace(time=latest)
        else:
            latest = timestamp.time
            yield timestamp._replace(fault=Fault.STEP_BACK) if step < 0 else timestamp


@dataclass(slots=True)
class _Cluster:
    """Consecutive timestamps that are too close together. A valid one is a cluster by itself."""

    timestamps: list[Timestamp]
    next_time: float = math.nan  # of the timestamp after it, if that is on the same clock
    is_continuation: bool = False  # of the cluster before it
    is_partial: bool = False  # the next cluster continues it


def _find_clusters(timestamps: Iterable[Timestamp], max_step: float) -> Iterator[_Cluster]:
    """Group consecutive `timestamps` that are less than `max_step` seconds apart."""
    cluster = _Cluster([])
    for timestamp in timestamps:
        if members := cluster.timestamps:
            is_close = not timestamp.fault and timestamp.time - members[-1].time < max_step
            is_late = timestamp.arrival - members[0].arrival > MAX_LATENCY
            if not is_close or is_late or len(members) == MAX_CLUSTER_SIZE:
                cluster.next_time = math.nan if timestamp.fault else timestamp.time
                cluster.is_partial = is_close
                yield cluster
                cluster = _Cluster([], is_continuation=is_close)
        cluster.timestamps.append(timestamp)
    if cluster.timestamps:
        yield cluster


class _PeriodEstimator:
    """The median, over recent clusters, of the time from one's end to the next's per frame."""

    def __init__(self, upcoming: _Lookahead[_Cluster], nominal_period: float | None) -> None:
        self.upcoming, self.nominal_period = upcoming, nominal_period
        self.samples: deque[float] = deque(maxlen=MAX_SAMPLE_COUNT)
        self.current: list[Timestamp] = []

    def add_cluster(self, cluster: _Cluster) -> None:
        """Make `cluster` the current one, and sample the period since the previous one."""
        if self.current:
            self.samples += _sample_period(self.current, cluster.timestamps)
        self.current = cluster.timestamps

    def is_steady(self, period: float) -> bool:
        """Return whether most recent frames were `period` apart, unlike those timed on arrival."""
        match_count = sum(math.isclose(sample, period, rel_tol=0.05) for sample in self.samples)
        return match_count >= 2 / 3 * len(self.samples)

    def estimate_period(self) -> float:
        """Return the frame period at the current cluster, or raise UnknownPeriodError."""
        if len(self.samples) >= MIN_SAMPLE_COUNT:
            limit = statistics.median_low(self.samples) / MIN_RATE_RATIO
            if len(self.current) > 1 and self.samples[-1] < limit:  # the rate may have risen
                upcoming = self._sample_upcoming(MIN_SAMPLE_COUNT)[0]
                if len(upcoming) == MIN_SAMPLE_COUNT and max(upcoming) < limit:
                    self.samples = deque(upcoming, MAX_SAMPLE_COUNT)
            return statistics.median_low(self.samples)
        upcoming, last, count = self._sample_upcoming(MIN_SAMPLE_COUNT - len(self.samples))
        if samples := [*self.samples, *upcoming]:
            return statistics.median_low(samples)
        first, step_count = self.current[0], max(len(self.current) + count - 1, 1)
        by_time = (last.time - first.time) / step_count  # a high frame rate is one long cluster
        by_arrival = (last.arrival - first.arrival) / step_count
        for period in by_time, self.nominal_period or 0, by_arrival:
            if period >= MIN_PERIOD:
                return period
        raise UnknownPeriodError

    def _sample_upcoming(self, sample_count: int) -> tuple[list[float], Timestamp, int]:
        """Return up to `sample_count` periods, the last timestamp read, and the number read."""
        samples: list[float] = []
        latest, count = self.current, 0
        for cluster in self.upcoming.peek_items():
            samples += _sample_period(latest, cluster.timestamps)
            latest, count = cluster.timestamps, count + len(cluster.timestamps)
            is_late = latest[-1].arrival - self.current[-1].arrival > MAX_LATENCY
            if len(samples) == sample_count or count >= MAX_CLUSTER_SIZE or is_late:
                break
        return samples, latest[-1], count


def _sample_period(earlier: list[Timestamp], later: list[Timestamp]) -> list[float]:
    """Return the period per frame from one cluster's end to the next's, or [] if implausible."""
    period = (later[-1].time - earlier[-1].time) / len(later)
    return [period] if period >= MIN_PERIOD else []


class StreamClock:
    """Maps a live stream's timestamps to Unix time, across reconnections.

    The timestamps space the frames best, but only the local clock knows the absolute time.
    """

    def __init__(self) -> None:
        self.unix_time = self.arrival = self.stream_time = -math.inf  # of the latest frame
        self.first_timestamp = -math.inf  # of the current connection

    def synchronize(
        self, first_timestamp: float | None, start_time: float, open_time: float, arrival: float
    ) -> None:
        """Start a new connection. Frames that it replays get their old times, and so are skipped.

        Args:
            first_timestamp: That of its first packet, or None if it has no timestamps.
            start_time: The latest Unix time at which its first frame can have been captured.
            open_time: The Unix time at which it was opened.
            arrival: The Unix time at which reading from it starts.
        """
        first = -math.inf if first_timestamp is None else first_timestamp
        if max(1, self.stream_time - MAX_REPLAY) < first - self.first_timestamp <= self.stream_time:
            self.unix_time -= self.first_timestamp + self.stream_time - first
        else:
            outage = min(max(open_time - self.arrival, MIN_OUTAGE), MAX_OUTAGE)
            self.unix_time = max(start_time, self.unix_time + outage)
        self.first_timestamp, self.stream_time, self.arrival = first, 0, arrival

    def to_unix_time(self, stream_time: float, arrival: float) -> float:
        """Advance to a frame `stream_time` seconds into the connection, and return its time."""
        step, elapsed = stream_time - self.stream_time, max(arrival - self.arrival, 1e-3)
        if step > elapsed + MAX_CLOCK_DRIFT:
            step = elapsed
        slew = 0.999 if self.unix_time > arrival + 1 else 1  # a camera's clock may run fast
        self.unix_time = max(self.unix_time + slew * step, arrival - MAX_CLOCK_DRIFT)
        self.stream_time, self.arrival = stream_time, arrival
        return self.unix_time
