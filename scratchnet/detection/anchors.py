"""Anchor boxes for a data set: k-means on box shapes, with the distance 1 − IoU."""

import itertools

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

type Sizes = NDArray[np.float64]  # [N, 2]: width and height

MAX_SAMPLE_SIZE = 10_000  # boxes
RESTART_COUNT, MAX_ITERATIONS = 4, 50
DUPLICATE_IOU = 0.98  # from which two shapes count as one
PADDING_SCALE_STEP = 1.25  # between an anchor and the copies that `_pad_anchors` makes of it


def cluster_anchors(sizes: ArrayLike, anchor_count: int, seed: int = 0) -> Sizes:
    """Return distinct anchors [anchor_count, 2] for boxes of `sizes` [N, 2], by ascending area.

    Both are widths and heights in one unit. Boxes without a finite, positive area are ignored.
    """
    if anchor_count < 1:
        raise ValueError(f"expected anchor_count >= 1, got {anchor_count}")
    rng = np.random.default_rng(seed)
    sample = sample_sizes(sizes, MAX_SAMPLE_SIZE, rng)
    starts = (_init_kmeans_plus_plus(sample, anchor_count, rng) for _ in range(RESTART_COUNT))
    runs = (_run_kmeans(sample, start) for start in starts)
    best = max(runs, key=lambda anchors: compute_mean_iou(sample, anchors))
    return np.array(sorted(_pad_anchors(best, anchor_count), key=np.prod))


def compute_mean_iou(sizes: ArrayLike, anchors: ArrayLike) -> float:
    """Return the mean IoU of boxes of `sizes` [N, 2] with their nearest of `anchors` [K, 2]."""
    sizes = filter_valid_sizes(sizes)
    best_ious = np.zeros(len(sizes))
    for anchor in filter_valid_sizes(anchors):  # one at a time, as there may be millions of boxes
        np.maximum(best_ious, _compute_shape_ious(sizes, anchor[None])[0], out=best_ious)
    return float(best_ious.mean())


def filter_valid_sizes(sizes: ArrayLike) -> Sizes:
    """Return the `sizes` whose width and height are finite and positive. Raise if none is."""
    sizes = np.asarray(sizes, np.float64).reshape(-1, 2)
    if not len(valid := sizes[((sizes > 0) & (sizes < np.inf)).all(1)]):
        raise ValueError("anchors need at least one box with a positive width and height")
    return valid


def sample_sizes(sizes: ArrayLike, max_count: int, rng: Generator) -> Sizes:
    """Return up to `max_count` of the valid `sizes`, sampled without replacement."""
    sizes = filter_valid_sizes(sizes)
    return rng.choice(sizes, max_count, replace=False) if len(sizes) > max_count else sizes


def _compute_shape_ious(sizes: Sizes, anchors: Sizes) -> NDArray[np.float64]:
    """Return IoUs [anchors, sizes], as if all boxes had the same center."""
    (widths, heights), (anchor_widths, anchor_heights) = sizes.T, anchors.T[..., None]
    overlaps = np.minimum(widths, anchor_widths) * np.minimum(heights, anchor_heights)
    return np.asarray(overlaps / (widths * heights + anchor_widths * anchor_heights - overlaps))


def _init_kmeans_plus_plus(sizes: Sizes, anchor_count: int, rng: Generator) -> Sizes:
    """Sample initial anchors that are far apart: fewer than asked if no distinct shape is left."""
    anchors: list[Sizes] = []
    ious = np.zeros(len(sizes))  # with the nearest anchor so far
    while len(anchors) < anchor_count and (odds := (1 - ious) ** 2 * (ious < DUPLICATE_IOU)).any():
        anchors.append(rng.choice(sizes, p=odds / odds.sum()))
        ious = np.maximum(ious, _compute_shape_ious(sizes, anchors[-1][None])[0])
    return np.array(anchors)


def _run_kmeans(sizes: Sizes, anchors: Sizes) -> Sizes:
    """Move each anchor to the median of its nearest boxes, until the mean IoU stops improving.

    The median suits 1 − IoU, which grows like a distance and not like its square.
    """
    best, best_mean_iou = anchors, 0.0
    for _ in range(MAX_ITERATIONS):
        ious = _compute_shape_ious(sizes, anchors)
        if (mean_iou := ious.max(0).mean()) <= best_mean_iou:
            break
        best, best_mean_iou, nearest = anchors, mean_iou, ious.argmax(0)
        anchors = np.array([np.median(sizes[nearest == i], 0) for i in np.unique(nearest)])
    return best


def _pad_anchors(anchors: Sizes, anchor_count: int) -> Sizes:
    """Add larger and smaller copies of `anchors` until there are `anchor_count` distinct ones."""
    scales = (PADDING_SCALE_STEP ** (sign * n) for n in itertools.count(1) for sign in (1, -1))
    copies = (anchor * scale for scale in scales for anchor in anchors)
    padded = anchors
    while len(padded) < anchor_count:
        if _compute_shape_ious(padded, candidate := next(copies)[None]).max() < DUPLICATE_IOU:
            padded = np.concatenate([padded, candidate])
    return padded
