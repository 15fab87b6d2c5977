"""The tracker's data: detections, tracks, kinds of road user, and box geometry (IoU, spatial hash).

Boxes are tuples of floats: for a frame's few objects they are faster than arrays.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Self

import numpy as np

from scratchnet.backends.types import Array
from scratchnet.tracking.kalman import KalmanFilter1D

type Box = Sequence[float]  # left, top, right and bottom, in pixels

SCORE_MOMENTUM = 0.7
MIN_SPEED = 0.5  # sizes a second: a slower object has no reliable direction
SIZE_MEMORY_TRAVEL, SIZE_MEMORY_SECONDS = 2, 4  # in sizes, and in time, to forget an old size
RIDER_SCORE_FRACTION = 0.15  # of a person's class scores: this much for a cycle makes a rider
MAX_DENSE_PAIRS = 4000  # up to this many pairs, testing all of them is faster than a grid


@dataclass(slots=True)
class Detection:
    """One box in one frame, with its confidence `score` and its class index `label`."""

    box: Box
    score: float
    label: int
    is_duplicate: bool = False  # half covered by a box of its class with a much higher score


@dataclass(slots=True)
class Track:
    """One object through many frames, with a Kalman filter for each axis.

    Lengths are in pixels and times in seconds.
    """

    track_id: int  # from 1
    x: KalmanFilter1D
    y: KalmanFilter1D
    box: Box  # as last detected
    score: float  # a moving average of its boxes' scores
    label: int
    start_time: float
    last_seen: float
    class_scores: dict[int, float] = field(default_factory=dict)  # summed over its boxes
    hit_count: int = 0  # its confident boxes, less a penalty while it is a part of another
    is_confirmed: bool = False
    is_visible: bool = True  # whether it has a box in the latest frame

    @classmethod
    def from_detection(cls, track_id: int, detection: Detection, time: float) -> Self:
        """Start a tentative track at `detection`, in the frame at `time`."""
        box, scale = detection.box, sum(get_size(detection.box)) / 2
        x, y = (KalmanFilter1D.from_edges(box[axis], box[axis + 2], scale) for axis in (0, 1))
        return cls(track_id, x, y, box, detection.score, detection.label, time, time)

    @property
    def scale(self) -> float:
        """The mean of the whole object's width and height."""
        return (self.x.size + self.y.size) / 2

    @property
    def speed(self) -> float:
        """The speed in units of `scale` per second."""
        return math.hypot(self.x.velocity, self.y.velocity) / self.scale

    def get_estimated_box(self, margin: float = 0) -> Box:
        """Return where the filter puts the whole object, plus `margin` sizes on each side."""
        x, y = self.x, self.y
        return make_box(x.position, y.position, (0.5 + margin) * x.size, (0.5 + margin) * y.size)

    def predict(self, dt: float) -> None:
        """Advance both Kalman filters by `dt` seconds."""
        scale = self.scale
        self.x.predict(dt, scale)
        self.y.predict(dt, scale)

    def correct(self, detection: Detection, time: float) -> None:
        """Update the Kalman filters, the size and the score with `detection`, seen at `time`."""
        left, top, right, bottom = self.box = detection.box
        dt = time - self.last_seen
        travel = dt * self.speed
        # Perspective shrinks both sides as an object travels. The rest is probably occlusion.
        if (ratio := max((right - left) / self.x.size, (bottom - top) / self.y.size)) < 1:
            ratio **= 1 - math.exp(-travel)
            self.x.size, self.y.size = ratio * self.x.size, ratio * self.y.size
        size_decay = math.exp(-travel / SIZE_MEMORY_TRAVEL - dt / SIZE_MEMORY_SECONDS)
        self.x.correct(left, right, size_decay)
        self.y.correct(top, bottom, size_decay)
        self.score += (1 - SCORE_MOMENTUM) * (detection.score - self.score)
        self.last_seen = time


class Kind(Enum):
    """The kind of road user that a class name denotes."""

    OTHER = 0
    PERSON = 1
    CYCLE = 2  # its rider is visible, and may get a box of their own
    VEHICLE = 3


# From COCO, VOC, VisDrone, KITTI, BDD100K and Cityscapes, and some translations.
_WORDS = {
    Kind.PERSON: "person people pedestrian ped human rider man woman "
    "pessoa pedestre persona peatón piéton fußgänger 人 行人",
    Kind.CYCLE: "bicycle bike ebike biker cycle cyclist bicyclist motorcycle motorbike "
    "motorcyclist motor moto moped scooter tricycle twowheeler wheeler "
    "bicicleta motocicleta vélo fahrrad motorrad 自行车 摩托车 电动车 三轮车",
    Kind.VEHICLE: "car van truck bus lorry coach minibus minivan pickup suv sedan taxi trailer "
    "tram vehicle carro coche voiture caminhao caminhão camión camion onibus ônibus autobús "
    "pkw lkw 汽车 轿车 卡车 货车 客车 公交车",
}
_KINDS = {word: kind for kind, words in _WORDS.items() for word in words.split()}


def get_kind(class_name: str) -> Kind:
    """Return the kind of the last known word in `class_name`: "motor vehicle" is a vehicle."""
    name = re.sub(r"(4|four)[\W_]*wheeler", "vehicle", class_name.casefold())
    words = reversed(re.findall(r"[^\W\d_]+", name))
    singulars = (word.removesuffix(plural) for word in words for plural in ("", "s", "es"))
    return next((_KINDS[word] for word in singulars if word in _KINDS), Kind.OTHER)


def select_label(class_scores: Mapping[int, float], kinds: Sequence[Kind]) -> int:
    """Return a track's class, from the sum of its boxes' scores by class.

    A detector finds a rider more often than the cycle, so a minority of votes names the cycle.
    """
    labels = sorted(class_scores, key=lambda label: (-class_scores[label], label))
    if kinds[labels[0]] is Kind.PERSON:
        cycles = [label for label in labels if kinds[label] is Kind.CYCLE]
        cycle_score = sum(class_scores[label] for label in cycles)
        if cycle_score > RIDER_SCORE_FRACTION * sum(class_scores[label] for label in labels):
            return cycles[0]
    return labels[0]


def get_area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def get_center(box: Box) -> tuple[float, float]:
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def get_size(box: Box) -> tuple[float, float]:
    """Return the width and the height."""
    return box[2] - box[0], box[3] - box[1]


def make_box(x: float, y: float, half_width: float, half_height: float) -> Box:
    """Return the box that is centered on (`x`, `y`)."""
    return x - half_width, y - half_height, x + half_width, y + half_height


def enclose_boxes(a: Box, b: Box) -> Box:
    """Return the smallest box that contains `a` and `b`."""
    return min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3])


def compute_intersection(a: Box, b: Box) -> float:
    """Return the area of the intersection of `a` and `b`."""
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    return width * height if width > 0 and height > 0 else 0


def compute_iou(a: Box, b: Box) -> float:
    """Return the intersection over union of `a` and `b`."""
    intersection = compute_intersection(a, b)
    return intersection / (get_area(a) + get_area(b) - intersection)


def compute_overlap(a: Box, b: Box) -> float:
    """Return the intersection over the smaller area."""
    return compute_intersection(a, b) / min(get_area(a), get_area(b))


def find_intersecting_pairs(a: Sequence[Box], b: Sequence[Box]) -> list[tuple[int, int]]:
    """Return each pair of an index into `a` and one into `b` whose boxes touch, in order.

    A uniform grid makes the time linear in the number of boxes.
    """
    if len(a) * len(b) <= MAX_DENSE_PAIRS:
        return [
            (row, column)
            for row, (left, top, right, bottom) in enumerate(a)
            for column, box in enumerate(b)
            if left <= box[2] and box[0] <= right and top <= box[3] and box[1] <= bottom
        ]
    a_array, b_array = np.array(a), np.array(b)
    rows, columns = np.divmod(_find_pairs_sharing_a_cell(a_array, b_array), len(b))
    first, second = a_array[rows], b_array[columns]
    intersects = ((first[:, :2] <= second[:, 2:]) & (second[:, :2] <= first[:, 2:])).all(1)
    return list(zip(rows[intersects].tolist(), columns[intersects].tolist(), strict=True))


def _find_pairs_sharing_a_cell(a: Array, b: Array) -> Array:
    """Return the pairs of boxes, from `a` [N, 4] and `b` [M, 4], that touch a common grid cell.

    Each pair is row * M + column. The mean box covers about four cells.
    """
    boxes = np.concatenate([a, b])
    cell_size = max(np.sqrt(np.mean((boxes[:, 2:] - boxes[:, :2]).max(1) ** 2)), 1)
    left, top, right, bottom = ((boxes - boxes.min()) // cell_size).astype(int).T
    box_indices, offsets = _expand_ranges((right - left + 1) * (bottom - top + 1))
    dy, dx = np.divmod(offsets, (right - left + 1)[box_indices])
    cells = (top[box_indices] + dy) * (right.max() + 1) + left[box_indices] + dx

    split = np.searchsorted(box_indices, len(a))
    b_entries = split + cells[split:].argsort()
    start = np.searchsorted(cells[b_entries], cells[:split], "left")
    stop = np.searchsorted(cells[b_entries], cells[:split], "right")
    a_entries, offsets = _expand_ranges(stop - start)
    columns = box_indices[b_entries[start[a_entries] + offsets]] - len(a)
    return np.unique(box_indices[a_entries] * len(b) + columns)


def _expand_ranges(counts: Array) -> tuple[Array, Array]:
    """Return each index i repeated counts[i] times, and beside it range(counts[i])."""
    indices = np.arange(len(counts)).repeat(counts)
    return indices, np.arange(len(indices)) - (counts.cumsum() - counts)[indices]
