"""The tracker and the counter, on exact boxes and on boxes as faulty as a detector's."""

import io
import itertools
import json
from collections import Counter

import numpy as np
import pytest

from scratchnet.data.boxes import Boxes
from scratchnet.tracking import Line, LineCounter, Tracker
from scratchnet.tracking.tracker import dump_state, load_state
from tests.tracking.support import (
    CLASSES,
    FRAME_SIZE,
    count_classes,
    find_crossings,
    make_frames,
    make_row,
)

HORIZONTAL_LINE = Line(0, 260, 640, 260)


def make_highway_tracker():
    return Tracker(["car", "bus"], (640, 480), score_threshold=0.25)


def simulate_highway(rng, fps):
    """A minute of four lanes in perspective, with jitter, misses, wrong classes, false boxes."""
    cars = []  # the time at which it is 20 m away, m/s toward the camera, m to the side, class
    for offset in -5.5, -2, 2, 5.5:
        speed = rng.uniform(8, 14) * np.sign(offset)
        times = 4 + np.cumsum(rng.uniform(1.2, 4, 40))
        cars += [(time, speed, offset, rng.integers(2)) for time in times[times < 56]]
    times, speeds, offsets, labels = np.transpose(cars)
    frames = []
    for time in np.arange(60 * fps) / fps:
        distances = 20 - (time - times) * speeds
        is_shown = (distances > 9) & (distances < 45) & (rng.random(len(cars)) > 0.15)
        scale, count = 500 / distances[is_shown, None], is_shown.sum()
        centers = (320, 60) + scale * np.column_stack([offsets[is_shown], np.full(count, 8)])
        xyxy = np.hstack([centers - scale, centers + scale]) + scale * rng.normal(
            0, 0.1, (count, 4)
        )
        noisy_labels = (labels[is_shown] + (rng.random(count) < 0.1)) % 2
        corners = rng.uniform(0, 440, (rng.poisson(2 / fps), 2))
        true_boxes = Boxes.of(xyxy, noisy_labels, rng.uniform(0.15, 0.95, count))
        false_boxes = Boxes.of(np.hstack([corners, corners + 35]), 0, 0.3)
        frames.append((float(time), Boxes.concatenate([true_boxes, false_boxes])))
    directions = np.where(speeds > 0, "down", "up").tolist()
    return frames, Counter(zip(labels.astype(int).tolist(), directions, strict=True))


@pytest.mark.parametrize("fps", [12, 25])
@pytest.mark.parametrize("seed", range(2))
def test_a_busy_road_is_counted_exactly_from_faulty_boxes(seed, fps):
    frames, expected = simulate_highway(np.random.default_rng(seed), fps)
    crossings = find_crossings(frames, [HORIZONTAL_LINE], make_highway_tracker())
    assert expected.total() > 70
    assert Counter((c.label, c.direction) for c in crossings) == expected


def test_state_that_is_stored_and_loaded_at_every_frame_gives_the_same_crossings():
    frames, _ = simulate_highway(np.random.default_rng(0), 8)
    reference = make_highway_tracker(), LineCounter([HORIZONTAL_LINE])
    tracker, counter, crossing_count = make_highway_tracker(), LineCounter([HORIZONTAL_LINE]), 0
    for time, boxes in frames[:200]:
        update = counter.update(tracker.update(boxes, time))
        assert update[:2] == reference[1].update(reference[0].update(boxes, time))[:2]
        assert tracker.tracks == reference[0].tracks
        crossing_count += len(update.crossings)
        state, stored_tracks = dump_state(tracker, counter)
        np.save(file := io.BytesIO(), stored_tracks)
        file.seek(0)
        tracker, counter = make_highway_tracker(), LineCounter([HORIZONTAL_LINE])
        load_state(tracker, counter, json.loads(json.dumps(state)), np.load(file), time)
    assert crossing_count > 20


def test_a_low_score_continues_a_track_but_starts_none():
    def get_rows(time, first_score):
        return [make_row(300 * time, 400, 140, 60, score=first_score if time < 0.5 else 0.12)]

    assert count_classes(lambda time: get_rows(time, 0.9)) == {"car": 1}
    assert not count_classes(lambda time: get_rows(time, 0.4))


@pytest.mark.parametrize("fps", [5, 2])
def test_fast_cars_are_counted_at_a_low_frame_rate(fps):
    def get_rows(time):
        return [make_row(-80 + 434 * (time - 1.07 * index), 400, 140, 60) for index in range(20)]

    crossings = find_crossings(make_frames(get_rows, 26, fps))
    assert [crossing.direction for crossing in crossings] == ["right"] * 20


@pytest.mark.parametrize(("stop", "restart"), [*itertools.product([638, 642], repeat=2)])
def test_an_object_that_is_lost_while_it_stands_on_the_line_counts_once(stop, restart):
    def get_rows(time):
        x = np.interp(time, [0, 2, 3, 8, 9, 11], [100, stop, stop, restart, restart, 1200])
        return [] if 3 < time < 8 else [make_row(x, 400, 140, 60)]

    assert count_classes(get_rows, seconds=11, fps=10) == {"car": 1}


def test_a_track_that_ends_just_over_a_line_counts_unless_it_is_parked():
    def get_rows(time, speed):
        return [make_row(635 + 2 * time, 100 + speed * time, 60, 100)]

    assert count_classes(lambda time: get_rows(time, 80)) == {"car": 1}
    assert not count_classes(lambda time: get_rows(time, 0))


def test_a_track_keeps_its_id_through_an_occlusion():
    def get_rows(time):
        return [] if 1.6 < time < 2.8 else [make_row(300 * time, 400, 140, 60)]

    lines = [Line(x, 0, x, 720) for x in (300, 640, 1100)]
    assert [c.track for c in find_crossings(make_frames(get_rows), lines)] == [1, 1, 1]


@pytest.mark.parametrize("lost_seconds", [0.2, 0.4, 1.5])
def test_a_track_survives_frames_that_the_camera_dropped_without_a_trace(lost_seconds):
    def get_rows(time):
        return [make_row(300 + 180 * (time + lost_seconds * (time > 1.7)), 400, 100, 40)]

    assert count_classes(get_rows, seconds=4, fps=10) == {"car": 1}


def test_a_vehicle_that_emerges_where_another_vanished_is_another_track():
    def get_rows(time):
        outbound = [make_row(400 + 200 * time, 400, 100, 40)] * (time <= 2)
        return outbound + [make_row(785 - 200 * (time - 2.2), 400, 70, 40, "truck")] * (time >= 2.2)

    assert count_classes(get_rows, seconds=4, fps=10) == {"car": 1, "truck": 1}


def test_a_vehicle_that_emerges_on_the_line_does_not_undo_one_that_vanished_there():
    def get_rows(time):
        x = np.interp(time, [0, 2, 9, 11], [240, 645, 635, 240])
        return [] if 2 < time < 9 else [make_row(x, 400, 100, 60)]

    crossings = find_crossings(make_frames(get_rows, seconds=11, fps=10))
    assert [crossing.direction for crossing in crossings] == ["right"]


def test_boxes_with_no_area_or_no_score_are_ignored():
    xyxy = [[5, 5, 5, 9], [9, 9, 5, 5], [0, 0, np.nan, 9], [0, 0, np.inf, 9], [0, 0, 9, 9]]
    tracker = Tracker(CLASSES, FRAME_SIZE, score_threshold=0)
    assert not tracker.update(Boxes.of(xyxy, 0, [1, 1, 1, 1, 0]), 0)


def test_time_must_not_run_backward():
    tracker, boxes = Tracker(CLASSES, FRAME_SIZE), Boxes.of([0, 0, 9, 9], 0)
    tracker.update(boxes, 1)
    with pytest.raises(ValueError, match="expected time >= 1"):
        tracker.update(boxes, 0.5)
