"""Scripted detections, and a tracker and a counter to run them through."""

from collections import Counter

from scratchnet.data.boxes import Boxes
from scratchnet.tracking import Line, LineCounter, Tracker

CLASSES = "car", "truck", "bus", "motorbike", "bicycle", "person"
FRAME_SIZE = 1280, 720
MIDDLE = Line(640, 0, 640, 720)


def make_row(x, y, width, height, name="car", score=0.9):
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2, name, score


def make_frames(get_rows, seconds=6, fps=25):
    """Return (time, boxes) for each frame. `get_rows(time)` gives rows, which are clipped."""
    frames = []
    for time in (index / fps for index in range(round(seconds * fps))):
        rows = get_rows(time)
        labels = [CLASSES.index(row[4]) for row in rows]
        boxes = Boxes.of([row[:4] for row in rows], labels, [row[5] for row in rows])
        boxes = boxes.clip(0, 0, *FRAME_SIZE)
        frames.append((time, boxes[boxes.sizes.min(1) > 8]))
    return frames


def find_crossings(frames, lines=(MIDDLE,), tracker=None):
    tracker, counter, crossings = tracker or Tracker(CLASSES, FRAME_SIZE), LineCounter(lines), []
    for frame in *frames, None:
        update = counter.update(tracker.update(frame[1], frame[0]) if frame else tracker.reset())
        crossings = [c._replace(label=update.relabeled.get(c.track, c.label)) for c in crossings]
        crossings += update.crossings
    return crossings


def count_classes(get_rows, lines=(MIDDLE,), **options):
    return Counter(
        CLASSES[c.label] for c in find_crossings(make_frames(get_rows, **options), lines)
    )
