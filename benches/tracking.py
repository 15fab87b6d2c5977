"""Counting error, HOTA, IDF1 and time on ground-truth tracks, beside ByteTrack and OC-SORT.

    python -m benches.tracking TRACKS [--split held-out|tuning|all] [--no-peers] [--rates] [--tune]

TRACKS has a directory for each scene, with `gt.txt` and perhaps `det.txt` in MOTChallenge's
columns. It prints Markdown. docs/tracking.md has the method and the results.
"""

import argparse
import functools
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scratchnet.data.boxes import Boxes
from scratchnet.data.mot import read_mot
from scratchnet.tracking import Line, LineCounter, Track, Tracker
from scratchnet.tracking.tracker import LOW_SCORE_FRACTION, SCORE_THRESHOLD

type Counts = Counter[tuple[int, str]]  # by line index and direction
type TrackedFrame = tuple[np.ndarray, np.ndarray]  # track ids [N] and xyxy boxes [N, 4]


class Scene(NamedTuple):
    name: str
    frame_size: tuple[int, int]
    fps: float
    frames: slice = slice(None)


PETS = Scene("pets09", (768, 576), 7)
TUD = Scene("tud-campus", (640, 480), 25)
SHERBROOKE = Scene("sherbrooke", (800, 600), 30)
STMARC = Scene("stmarc", (1280, 720), 30)
AICITY = Scene("aicity-c010", (1920, 1080), 10)
# PETS09 has nearly all of the detector's boxes, so each split has half of it.
SPLITS = {
    "tuning": (PETS._replace(frames=slice(400)), TUD, SHERBROOKE),
    "held-out": (PETS._replace(frames=slice(400, None)), STMARC, AICITY),
    "all": (PETS, TUD, SHERBROOKE, STMARC, AICITY),
}
INPUTS = "exact", "detector", "degraded"
LINE_COUNT = 10  # in each scene, for each seed
LINE_SEEDS = range(1, 21)  # the trackers were tuned on the lines of other seeds
DROP_FRACTION, JITTER = 0.1, 0.05  # the standard deviation of each edge, over the box's size
RATES = 5, 3, 2, 1  # frames a second

PEER_GRIDS: dict[str, dict[str, list[Any]]] = {
    "ByteTrack": {
        "minimum_iou_threshold": [0.02, 0.1],
        "minimum_consecutive_frames": [1, 3],
        "lost_track_buffer": [30, 60],
        "track_activation_threshold": [0.6, 0.7],
    },
    "OC-SORT": {
        "minimum_iou_threshold": [0.1, 0.3],
        "minimum_consecutive_frames": [1, 3],
        "lost_track_buffer": [30, 60],
        "high_conf_det_threshold": [0.45, 0.6],
    },
}
TUNED_PEERS: dict[str, dict[str, Any]] = {  # what --tune prints
    "ByteTrack": {
        "minimum_iou_threshold": 0.02,
        "minimum_consecutive_frames": 1,
        "lost_track_buffer": 60,
    },
    "OC-SORT": {"minimum_iou_threshold": 0.1, "high_conf_det_threshold": 0.45},
}


@dataclass(frozen=True)
class Sequence:
    """One scene's input boxes and ground truth, frame by frame."""

    scene: Scene
    lines: list[Line]  # `LINE_COUNT` for each seed in turn
    detections: list[Boxes]
    targets: list[TrackedFrame]
    stride: int = 1  # of `detections`; `targets` has every frame


class Result(NamedTuple):
    frames: list[TrackedFrame]
    cpu_seconds: float  # of tracking alone
    counts: Counts | None = None  # by the tracker's own counter


def load_sequence(
    directory: Path, scene: Scene, box_source: str, seeds: Iterable[int] = LINE_SEEDS
) -> Sequence | None:
    """Return `scene` with the input boxes of `box_source`, or None if it has no such boxes."""
    rows = np.loadtxt(directory / scene.name / "gt.txt", delimiter=",")  # also those flagged 0
    rows[:, 4:6] += rows[:, 2:4]
    rows = rows[rows[:, 2].argsort(kind="stable")]  # so that their order doesn't follow the ids
    numbers = range(int(rows[:, 0].min()), int(rows[:, 0].max()) + 1)[scene.frames]
    frames = (rows[rows[:, 0] == number] for number in numbers)
    targets = [(frame[:, 1].astype(int), frame[:, 2:6]) for frame in frames]
    detections = [Boxes.of(xyxy, 0) for _, xyxy in targets]
    if box_source == "detector":
        if not (path := directory / scene.name / "det.txt").exists():
            return None
        source = read_mot(path)
        detections = [source.boxes[source.get_rows(number - 1)] for number in numbers]
        detections = [d[d.confidences >= LOW_SCORE_FRACTION * SCORE_THRESHOLD] for d in detections]
    if box_source == "degraded":
        rng = np.random.default_rng(1)
        detections = [degrade_boxes(boxes, rng) for boxes in detections]
    lines = [line for seed in seeds for line in sample_lines(targets, scene, seed)]
    return Sequence(scene, lines, detections, targets)


def degrade_boxes(boxes: Boxes, rng: np.random.Generator) -> Boxes:
    boxes = boxes[rng.random(len(boxes)) >= DROP_FRACTION]
    noise = rng.normal(0, JITTER, (len(boxes), 4)) * np.tile(boxes.sizes, 2)
    return replace(boxes, xyxy=boxes.xyxy + noise)


def sample_lines(targets: list[TrackedFrame], scene: Scene, seed: int) -> list[Line]:
    """Each is a frame's width long, at a random angle, near a random point of a random track."""
    rng, tracks, lines = np.random.default_rng(seed), [*group_by_track(targets).values()], []
    for _ in range(LINE_COUNT):
        box, angle = rng.choice(tracks[rng.integers(len(tracks))]), rng.uniform(0, np.pi)
        center = (box[:2] + box[2:]) / 2 + rng.normal(0, scene.frame_size[0] / 20, 2)
        half = scene.frame_size[0] / 2 * np.array([np.cos(angle), np.sin(angle)])
        lines.append(Line(*np.concatenate([center - half, center + half]).round().tolist()))
    return lines


def group_by_track(frames: Iterable[TrackedFrame]) -> dict[int, np.ndarray]:
    tracks = defaultdict(list)
    for track_ids, boxes in frames:
        for track_id, box in zip(track_ids.tolist(), boxes, strict=True):
            tracks[track_id].append(box)
    return {track_id: np.array(boxes) for track_id, boxes in sorted(tracks.items())}


def count_crossings(frames: list[TrackedFrame], lines: list[Line], is_raw: bool = False) -> Counts:
    """Count whole tracks offline. This defines the ground truth, and shares no code with ours.

    A track has a side in its first and last frames, and wherever its box doesn't touch the line.
    Each change of side is one crossing, if the center last passed between the line's ends.
    With `is_raw` it has a side in every frame, so that each jitter of the center counts.
    """
    counts: Counts = Counter()
    for boxes, (index, line) in itertools.product(
        group_by_track(frames).values(), enumerate(lines)
    ):
        start, end = np.array(line[:2]), np.array(line[2:])
        normal = (end - start)[::-1] * (-1, 1)
        axis = np.abs(normal).argmax()
        normal *= np.sign(normal[axis])
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2 - start
        distances = centers @ normal
        is_clear = np.abs(distances) > (boxes[:, 2:] - boxes[:, :2]) @ np.abs(normal) / 2
        is_clear[[0, -1]] = True
        decided, sides = np.flatnonzero(is_clear | is_raw), distances > 0
        for frame in decided[1:][np.diff(sides[decided])]:
            before = np.flatnonzero(sides[:frame] != sides[frame])[-1]
            fraction = distances[before] / (distances[before] - distances[before + 1])
            point = centers[before] + fraction * (centers[before + 1] - centers[before])
            if 0 <= point @ (end - start) <= (end - start) @ (end - start):
                counts[index, (("left", "right"), ("up", "down"))[axis][int(sides[frame])]] += 1
    return counts


def run_ours(sequence: Sequence) -> Result:
    period = sequence.stride / sequence.scene.fps
    tracker = Tracker(["object"], sequence.scene.frame_size, max_age=max(2, 3 * period))
    counters = [*map(LineCounter, itertools.batched(sequence.lines, LINE_COUNT))]
    counts: Counts = Counter()
    frames, seconds = [], 0.0

    def update_counts(tracks: list[Track]) -> None:
        for index, counter in enumerate(counters):
            for crossing in counter.update(tracks).crossings:
                counts[index * LINE_COUNT + crossing.line - 1, crossing.direction] += 1

    for index, boxes in enumerate(sequence.detections):
        start = time.process_time()
        tracks = tracker.update(boxes, index * period)
        seconds += time.process_time() - start
        update_counts(tracks)
        shown = [track for track in tracks if track.is_visible and track.is_confirmed]
        track_ids = np.array([track.track_id for track in shown], int)
        frames.append((track_ids, np.reshape([track.box for track in shown], (-1, 4))))
    update_counts(tracker.reset())
    return Result(frames, seconds, counts)


def run_peer(name: str, settings: dict[str, Any], sequence: Sequence) -> Result:
    import supervision
    import trackers

    create = {"ByteTrack": trackers.ByteTrackTracker, "OC-SORT": trackers.OCSORTTracker}[name]
    tracker = create(frame_rate=sequence.scene.fps / sequence.stride, **settings)
    frames, seconds = [], 0.0
    for boxes in sequence.detections:
        detections = supervision.Detections(boxes.xyxy, None, boxes.confidences, boxes.labels)
        start = time.process_time()
        tracked = tracker.update(detections)
        seconds += time.process_time() - start
        is_tracked = tracked.tracker_id >= 0
        frames.append((tracked.tracker_id[is_tracked], tracked.xyxy[is_tracked]))
    return Result(frames, seconds)


def count_with_line_zone(frames: list[TrackedFrame], lines: list[Line]) -> Counts:
    """Count with supervision's `LineZone`, at its defaults."""
    from supervision import Detections, LineZone, Point

    zones = [LineZone(Point(*line[:2]), Point(*line[2:])) for line in lines]
    for track_ids, boxes in frames:
        detections = Detections(boxes, tracker_id=track_ids)
        for zone in zones:
            zone.trigger(detections)
    counts: Counts = Counter()
    for index, (line, zone) in enumerate(zip(lines, zones, strict=True)):
        # "In" is toward the left of the line's vector, with y pointing down.
        left = line.x1 + line.y2 - line.y1, line.y1 - line.x2 + line.x1
        is_positive = line.get_signed_distance(left) > 0
        counts[index, line.directions[is_positive]] = zone.in_count
        counts[index, line.directions[not is_positive]] = zone.out_count
    return counts


def count_errors(counted: Counts, expected: Counts) -> int:
    return (counted - expected).total() + (expected - counted).total()


def sum_by_seed(counts: Iterable[Counts]) -> np.ndarray:
    """Return the total of each seed's lines, over all scenes."""
    totals = np.zeros(len(LINE_SEEDS), int)
    for (line_index, _), count in sum(counts, Counter()).items():
        totals[line_index // LINE_COUNT] += count
    return totals


def format_error(
    counted: Iterable[Counts], expected: list[Counts], seed_count: int | None = None
) -> str:
    """Return the mean and the range of the error over the first `seed_count` seeds."""
    errors = ((a - b) + (b - a) for a, b in zip(counted, expected, strict=True))
    rates = 100 * (sum_by_seed(errors) / sum_by_seed(expected))[:seed_count]
    return f"{rates.mean():.1f}% ({rates.min():.1f}–{rates.max():.1f})"


def compute_identity_scores(sequences: list[Sequence], results: list[Result]) -> list[str]:
    """Return HOTA and IDF1 over all sequences, by the `trackers` package's evaluation."""
    from trackers.eval import hota, identity

    hota_metrics, identity_metrics = [], []
    for sequence, result in zip(sequences, results, strict=True):
        pairs = zip(sequence.targets, result.frames, strict=True)
        ious = [Boxes.of(a, 0).compute_iou(Boxes.of(b, 0)) for (_, a), (_, b) in pairs]
        arguments = [i for i, _ in sequence.targets], [i for i, _ in result.frames], ious
        hota_metrics.append(hota.compute_hota_metrics(*arguments))
        identity_metrics.append(identity.compute_identity_metrics(*arguments))
    return [
        f"{100 * hota.aggregate_hota_metrics(hota_metrics)['HOTA']:.1f}",
        f"{100 * identity.aggregate_identity_metrics(identity_metrics)['IDF1']:.1f}",
    ]


def list_trackers(with_peers: bool) -> Iterator[tuple[str, Callable[[Sequence], Result]]]:
    yield "scratchnet", run_ours
    for name in PEER_GRIDS if with_peers else ():
        yield name, functools.partial(run_peer, name, {})
        yield f"{name}, tuned", functools.partial(run_peer, name, TUNED_PEERS[name])


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def report_accuracy(box_source: str, sequences: list[Sequence], with_peers: bool) -> None:
    expected = [count_crossings(s.targets, s.lines) for s in sequences]
    raw_expected = [count_crossings(s.targets, s.lines, is_raw=True) for s in sequences]
    totals = [round(sum_by_seed(counts).mean()) for counts in (expected, raw_expected)]
    print(f"\n{box_source} boxes: {totals[0]} true crossings a seed, {totals[1]} by the raw rule\n")
    print_header("Tracker", "Counter", "Error", "Against raw", "HOTA", "IDF1", "µs a frame")
    for name, run in list_trackers(with_peers):
        results = [*map(run, sequences)]
        microseconds = 1e6 * sum(r.cpu_seconds for r in results)
        frame_count = sum(len(r.frames) for r in results)
        scores = *compute_identity_scores(sequences, results), round(microseconds / frame_count)
        pairs = [(r.frames, s.lines) for r, s in zip(results, sequences, strict=True)]
        if results[0].counts is not None:
            counters = {"LineCounter": [r.counts for r in results]}
        else:
            counters = {
                "raw center": [count_crossings(*pair, is_raw=True) for pair in pairs],
                "LineZone": [count_with_line_zone(f, lines[:LINE_COUNT]) for f, lines in pairs],
                "the truth's rule": [count_crossings(*pair) for pair in pairs],
            }
        for counter, counts in counters.items():
            seed_count = 1 if counter == "LineZone" else None  # it is too slow for more
            errors = (format_error(counts, each, seed_count) for each in (expected, raw_expected))
            print_row(name, counter, *errors, *scores)


def report_rates(box_source: str, sequences: list[Sequence], with_peers: bool) -> None:
    """Thin each sequence to the nearest stride. The truth still comes from every frame."""
    expected = [count_crossings(s.targets, s.lines) for s in sequences]
    print(f"\n{box_source} boxes, thinned\n")
    print_header("Tracker", *(f"{rate} fps" for rate in RATES))
    for name, run in *list_trackers(with_peers), ("the true tracks", get_true_tracks):
        errors = []
        for rate in RATES:
            thinned = [thin_sequence(sequence, rate) for sequence in sequences]
            errors.append(format_error([count_result(run(s), s) for s in thinned], expected))
        print_row(name, *errors)


def get_true_tracks(sequence: Sequence) -> Result:
    """Return what a perfect tracker would give for the frames at `sequence.stride`."""
    return Result(sequence.targets[:: sequence.stride], 0)


def thin_sequence(sequence: Sequence, rate: float) -> Sequence:
    stride = round(sequence.scene.fps / rate)
    return replace(sequence, detections=sequence.detections[::stride], stride=stride)


def count_result(result: Result, sequence: Sequence) -> Counts:
    """A peer's tracks are counted by the truth's own rule, which suits them best."""
    if result.counts is None:
        return count_crossings(result.frames, sequence.lines)
    return result.counts


def tune_peer(name: str, sequences: list[Sequence]) -> dict[str, Any]:
    """Return the settings in its grid with the fewest errors over `sequences`."""
    expected = [count_crossings(s.targets, s.lines) for s in sequences]

    def compute_error(settings: dict[str, Any]) -> int:
        counted = (count_result(run_peer(name, settings, s), s) for s in sequences)
        return sum(map(count_errors, counted, expected))

    grid = PEER_GRIDS[name]
    candidates = (dict(zip(grid, v, strict=True)) for v in itertools.product(*grid.values()))
    return min(candidates, key=compute_error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracks", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="held-out")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--rates", action="store_true", help="Report low frame rates.")
    parser.add_argument("--tune", action="store_true", help="Tune the peers on the tuning split.")
    options = parser.parse_args()
    scenes, seeds = (SPLITS["tuning"], [0]) if options.tune else (SPLITS[options.split], LINE_SEEDS)
    inputs = {
        box_source: [
            *filter(None, (load_sequence(options.tracks, s, box_source, seeds) for s in scenes))
        ]
        for box_source in INPUTS
    }
    if options.tune:
        for name in PEER_GRIDS:
            print(name, tune_peer(name, inputs["detector"] + inputs["degraded"]), flush=True)
        return
    for box_source, sequences in inputs.items():
        (report_rates if options.rates else report_accuracy)(
            box_source, sequences, not options.no_peers
        )


if __name__ == "__main__":
    main()
