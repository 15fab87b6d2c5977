"""A road user is one track with one class, however it is boxed, and two are two."""

import numpy as np
import pytest

from scratchnet.tracking import Line
from scratchnet.tracking.track import Kind, get_kind
from tests.tracking.support import CLASSES, count_classes, find_crossings, make_frames, make_row

# Boxes that travel together, as (dx, dy, width, height, class, score), and the expected counts.
CAR = 0, 0, 140, 60, "car", 0.9
BUS = 0, 0, 400, 130, "bus", 0.9
BICYCLE = 0, 0, 90, 55, "bicycle", 0.6
GROUPS = {
    "two cars abreast": ([CAR, (0, -28, 140, 60, "car", 0.85)], {"car": 2}),
    "a dim car abreast": ([CAR, (5, -28, 140, 60, "car", 0.6)], {"car": 2}),
    "three abreast": ([CAR, (0, -25, *CAR[2:]), (0, 25, *CAR[2:])], {"car": 3}),
    "nose to tail": ([CAR, (-142, 0, 140, 60, "car", 0.6)], {"car": 2}),
    "a motorbike beside a bus": (
        [BUS, (0, 40, 60, 50, "motorbike", 0.6)], {"bus": 1, "motorbike": 1}
    ),
    "a car beside a bus": ([BUS, (0, 35, *CAR[2:])], {"bus": 1, "car": 1}),
    "a pedestrian beside a car": ([CAR, (0, 5, 25, 70, "person", 0.7)], {"car": 1, "person": 1}),
    "a pedestrian ahead of a bicycle": (
        [BICYCLE, (50, -15, 30, 85, "person", 0.9)], {"bicycle": 1, "person": 1}
    ),
    "a pedestrian nearer than a bicycle": (
        [BICYCLE, (0, 5, 30, 85, "person", 0.9)], {"bicycle": 1, "person": 1}
    ),
    "a car that is also a truck": ([CAR, (2, 0, 144, 62, "truck", 0.85)], {"car": 1}),
    "a car that is loosely a truck": ([CAR, (10, -8, 170, 80, "truck", 0.85)], {"car": 1}),
    "a cab": ([(0, 0, 300, 110, "truck", 0.9), (100, 10, 100, 90, "car", 0.6)], {"truck": 1}),
    "a car's front": ([CAR, (42, 0, 56, 60, "car", 0.5)], {"car": 1}),
    "a front and a back": ([CAR, (58, 0, 140, 60, "car", 0.6)], {"car": 1}),
    "a driver": ([BUS, (150, -20, 30, 45, "person", 0.9)], {"bus": 1}),
    "a cyclist": ([BICYCLE, (-5, -30, 40, 85, "person", 0.9)], {"bicycle": 1}),
    "a rider and a passenger": (
        [(0, 0, 100, 60, "motorbike", 0.7), (5, -30, 40, 85, "person", 0.9),
         (-25, -32, 35, 80, "person", 0.8)],
        {"motorbike": 1},
    ),
}  # fmt: skip


@pytest.mark.parametrize("jitter", [0, 1])
@pytest.mark.parametrize("name", GROUPS)
def test_boxes_that_travel_together_count_as_their_road_users(name, jitter):
    (members, expected), rng = GROUPS[name], np.random.default_rng(0)

    def get_rows(time):
        origin = -250 + 300 * time, 400, 0, 0
        return [make_row(*rng.normal(origin, jitter) + m[:4], *m[4:]) for m in members]

    assert count_classes(get_rows, fps=12) == expected


@pytest.mark.parametrize("speed", [100, 300])
@pytest.mark.parametrize("pole_width", [10, 40])
@pytest.mark.parametrize("front_class", ["car", "person"])
def test_a_car_that_a_pole_cuts_in_two_is_one_track(speed, pole_width, front_class):
    def get_rows(time):
        left, right = 300 + speed * time, 440 + speed * time
        rear, front = (left, min(right, 640)), (max(left, 640 + pole_width), right)
        names = "car", front_class if right - front[0] < 50 else "car"
        pieces = zip([rear, front], names, strict=True)
        return [(a, 370, b, 430, name, 0.9) for (a, b), name in pieces if b - a > 20]

    lines = [Line(x, 0, x, 720) for x in (500, 610, 645, 700, 800)]
    crossings = find_crossings(make_frames(get_rows, 600 / speed), lines)
    assert [(c.line, CLASSES[c.label], c.track) for c in crossings] == [
        (line, "car", 1) for line in range(1, 6)
    ]


@pytest.mark.parametrize("period", [2, 4])
def test_a_rider_whose_bicycle_is_seldom_detected_counts_as_one_bicycle(period):
    def get_rows(time):
        rider, bicycle = (200 * time, 370, 40, 85, "person"), (200 * time, 400, *BICYCLE[2:])
        return [make_row(*rider)] + [make_row(*bicycle)] * (round(25 * time) % period == 0)

    assert count_classes(get_rows) == {"bicycle": 1}


def test_a_pedestrian_who_passes_a_parked_bicycle_stays_a_pedestrian():
    def get_rows(time):
        return [make_row(450 + 60 * time, 380, 30, 85, "person"), make_row(550, 400, *BICYCLE[2:])]

    assert count_classes(get_rows, seconds=4) == {"person": 1}


def test_a_track_has_its_final_class_at_every_line():
    def get_rows(time):
        return [make_row(200 * time, 400, 140, 60, "car" if time < 2 else "truck")]

    lines = [Line(x, 0, x, 720) for x in (200, 1000)]
    assert count_classes(get_rows, lines) == {"truck": 2}


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (Kind.PERSON, ["person", "Pedestrian", "people", "rider", "Person_sitting", "行人"]),
        (Kind.CYCLE, ["motor", "motorbike", "Bicycles", "awning-tricycle", "two_wheeler"]),
        (Kind.VEHICLE, ["car", "Buses", "motor vehicle", "pickup_truck", "4-wheeler"]),
        (Kind.OTHER, ["carrot", "cell phone", "object", "3", ""]),
    ],
)
def test_class_names_give_kinds(kind, names):
    assert {get_kind(name) for name in names} == {kind}
