"""Clips of colored blocks on scripted paths, and a fake detector that finds them by color."""

import csv
import itertools
from typing import NamedTuple

import numpy as np
from PIL import Image

from scratchnet.data.boxes import Boxes

SIZE = 240, 240
LINE = "40,120,200,120"
ROAD_COLOR, OCCLUDER_COLOR = (110, 110, 110), (140, 140, 140)
COLORS = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (255, 0, 255), (0, 255, 255)
BUS, CAR = 0, 1  # the last color is for a bus


class Script(NamedTuple):
    """A clip. Each of `paths` is rows of seconds, x and y, and occludes the paths before it."""

    paths: list
    crossings: list  # seconds and direction
    occluders: list = ()  # boxes that are drawn over every block
    size: tuple = (24, 36)

    def render_frame(self, time):
        image = Image.new("RGB", SIZE, ROAD_COLOR)
        for color, path in zip(COLORS, self.paths, strict=False):
            times, *coordinates = np.transpose(path)
            center, half = (
                np.array([np.interp(time, times, p) for p in coordinates]),
                np.divide(self.size, 2),
            )
            image.paste(color, np.rint([*center - half, *center + half]).astype(int).tolist())
        for occluder in self.occluders:
            image.paste(OCCLUDER_COLOR, occluder)
        return image

    def render_frames(self, times=None):
        last = max(path[-1][0] for path in self.paths)
        times = np.arange(0, last + 0.5, 0.1) if times is None else times[times < last + 0.5]
        return [(time, self.render_frame(time)) for time in times.round(3).tolist()]


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def find_blocks(image):
    """Return the bounding box of each of `COLORS` that is in `image`."""
    bright, boxes = np.asarray(image) > 180, []
    dark = np.asarray(image) < 70
    for color in COLORS:
        mask = np.logical_and.reduce(
            [(bright if on else dark)[..., c] for c, on in enumerate(color)]
        )
        (xs,), (ys,) = np.nonzero(mask.sum(0) > 2), np.nonzero(mask.sum(1) > 2)
        if min(len(xs), len(ys)) > 4:
            label = BUS if color == COLORS[-1] else CAR
            boxes.append(Boxes.of([xs[0], ys[0], xs[-1] + 1, ys[-1] + 1], label, 0.9))
    return Boxes.concatenate(boxes)


class BlockFinder:
    """A fake `Finder`, whose detections are those of `find_blocks`."""

    search = None

    def __init__(self, *_):
        pass

    def share_scale(self, *_):
        return self

    def get_final_tile_size(self, size):
        return 0

    def get_batch_size(self, size):
        return 4

    def detect_batch(self, frames):
        return [(find_blocks(frame), 0) for frame in frames]

    def detect_batches(self, batches, get_frames):
        """Read one batch ahead, as a GPU does."""
        for batch, _ in itertools.pairwise(itertools.chain(batches, [None])):
            yield batch, self.detect_batch(get_frames(batch))


def move_down(x, start=0, seconds=3):
    return [(start, x, -30), (start + seconds, x, 270)]


def move_up(x, start=0, seconds=3):
    return [(start, x, 270), (start + seconds, x, -30)]


JITTER = [(1.5 + step / 4, 100, 120 + (-8, 8)[step % 2]) for step in range(16)]
SCRIPTS = {
    "side by side": Script(
        [move_down(90), move_up(120), move_down(150, 0.5)],
        [(1.5, "down"), (1.5, "up"), (2, "down")],
    ),
    "nose to tail": Script(
        [move_down(100, start / 2) for start in range(5)], [(1.5 + s / 2, "down") for s in range(5)]
    ),
    "fast": Script([move_down(100, 0, 0.8), move_up(140, 0.3, 0.8)], [(0.4, "down"), (0.7, "up")]),
    "hidden over the line": Script(
        [move_down(100), move_up(135, 0.3), move_down(100, 1)],
        [(1.5, "down"), (1.8, "up"), (2.5, "down")],
        occluders=[(0, 75, 240, 165)],
    ),
    "hidden by another": Script([move_down(120), [(0, -30, 106), (3, 270, 110)]], [(1.5, "down")]),
    "stopping on the line": Script([[(0, 100, -30), *JITTER, (7, 100, 270)]], [(5.125, "down")]),
    "stopping on the line for good": Script(
        [[(0, 100, -30), (1.55, 100, 125), (4, 100, 125)]], [(1.5, "down")]
    ),
    "stopping under a bridge": Script(
        [[(0, 100, -30), (1.4, 100, 110), (2.2, 100, 110), (3.8, 100, 270)]],
        [(2.3, "down")],
        occluders=[(0, 85, 240, 135)],
    ),
    "backing off the line": Script([[(0, 100, -30), (1.6, 100, 130), (3.2, 100, -30)]], []),
    "turning back beyond it": Script(
        [[(0, 100, -30), (2, 100, 170), (4, 100, -30)]], [(1.5, "down"), (2.5, "up")]
    ),
    "passing beyond its ends": Script(
        [move_down(32), move_up(208), move_down(48, 1)], [(2.5, "down")]
    ),
    "returning round its end": Script(
        [[(0, 170, -30), (2, 170, 170), (2.5, 220, 170), (4.5, 220, -30)]], [(1.5, "down")]
    ),
    "parked on it": Script([[(0, 100, 120), *JITTER]], []),
}
