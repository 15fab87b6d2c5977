"""Scale selection: choosing the tile size of new frames from their detections, without labels.

A frame larger than the training frames may be a panorama, or the same view at a higher resolution.
Tiling already detects at the training scale and at each half of it, so those scales are the
candidates, and the one with the most evidence becomes the finest. A scale is identified by its tile
size: the frame pixels that the network's view spans, as in `--tile`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scratchnet.data.boxes import Boxes
from scratchnet.detection.tiling import (
    MAX_TILE_SIZE,
    MAX_VIEWS,
    MIN_CONTAINED_FRACTION,
    MIN_TILE_SIZE,
    SCALE_SNAP_RATIO,
    Size,
    TileDetections,
    TilingConfig,
    compute_part_probabilities,
    find_top_confidences,
)
from scratchnet.models.detector import NMS_IOU_THRESHOLD

type SearchCallback = Callable[[ScaleSearch], None]

EVIDENCE_THRESHOLD = 0.25  # the minimum confidence of a box that counts as evidence
RIVAL_MARGIN = 0.2  # by which a box may be less confident than another, and still contradict it
SCENE_STD_RATIO = 0.5  # the std of a scene's mean log side, over that of the training objects
MIN_LOG_STD = 0.1  # for training objects that are all of one size
DEFAULT_WEIGHT = 1.25  # the factor by which another scale's evidence must exceed the model's own
SAME_VIEW_WEIGHT = 2  # the prior odds that a frame shows the same view as the training frames
SMALL_OBJECT_RATIO = 0.8  # of the training objects' side; below it, a finer scale is tried
MAX_EXTRA_VIEWS = MAX_VIEWS // 4  # that a frame may fill at an added scale, without overlaps
INFORMATIVE_THRESHOLD = 0.5  # the minimum confidence of a box that makes a frame informative
INFORMATIVE_BOX_COUNT = 64  # the most confident in a frame, which alone are examined for that
NEW_OBJECT_IOU = 0.7  # the maximum with an earlier box
INFORMATIVE_FRAME_COUNT = 16  # after which a video's scale is final
MAX_LISTED_TILES = 3  # in a note


@dataclass(frozen=True)
class TrainingSizes:
    """The sizes that a model was trained on. An object's side is the square root of its area."""

    long_side: float  # the maximum over the frames, in frame pixels
    short_side: float
    object_log_mean: float  # of the objects' sides, in network pixels
    object_log_std: float

    def __post_init__(self) -> None:
        if min(self.long_side, self.short_side) <= 0 or not np.isfinite(astuple(self)).all():
            raise ValueError(f"expected finite sizes and positive sides, got {self}")

    @classmethod
    def from_sizes(cls, frame_sizes: ArrayLike, object_sizes: NDArray[np.float64]) -> Self:
        """Summarize widths and heights [N, 2]: frames' in their pixels, objects' in the view's."""
        short_side, long_side = np.sort(frame_sizes, 1).max(0).tolist()
        log_sides = np.log(object_sizes.prod(1)) / 2
        return cls(long_side, short_side, float(log_sides.mean()), float(log_sides.std()))

    def matches_frame(self, size: Size) -> bool:
        """Return whether a frame of `size` has about the resolution of the training frames."""
        return _is_same_scale(max(size), self.long_side)

    def compare_boxes(self, boxes: Boxes, scale: float) -> tuple[float, float]:
        """Return the mean log ratio of the sides of `boxes` to the training objects' sides.

        `scale` converts them to network pixels. The second value is the variance that the ratio has
        at the right scale, which is larger with fewer boxes.
        """
        weights = boxes.confidences**2 / np.sum(boxes.confidences**2)
        log_ratio = weights @ np.log(np.sqrt(boxes.areas) * scale) - self.object_log_mean
        object_variance = max(self.object_log_std, MIN_LOG_STD) ** 2
        return log_ratio, object_variance * (SCENE_STD_RATIO**2 + weights @ weights)


def compute_evidence(
    boxes: Boxes, finer: Boxes, coarser: Boxes, scale: float, sizes: TrainingSizes
) -> float:
    """Return how strongly `boxes`, which were detected at `scale`, support that scale.

    `finer` and `coarser` are the boxes of the other scales, and all are in frame pixels. Confidence
    alone misleads: too fine a scale takes parts of objects for objects, and too coarse a scale
    takes a bus for a car. So a box counts by its side, and less if another scale contradicts it in
    either way with similar confidence. All count less if many are contradicted, or if the sizes of
    the others are unlike `sizes`.
    """
    if not len(boxes):
        return 0

    def is_relabeled_by(chunk: Boxes) -> NDArray[np.bool_]:
        """Return [len(boxes), len(chunk)]: whether two boxes overlap and differ in class."""
        is_other_class: NDArray[np.bool_] = boxes.labels[:, None] != chunk.labels
        return is_other_class & (boxes.compute_iou(chunk) >= NMS_IOU_THRESHOLD)

    contradiction = np.maximum(
        compute_part_probabilities(boxes, coarser, same_class=False),
        find_top_confidences(len(boxes), finer, is_relabeled_by),
    )
    contradiction *= contradiction > boxes.confidences - RIVAL_MARGIN
    discounted = replace(boxes, confidences=boxes.confidences * (1 - contradiction))
    if not (support := discounted.confidences**2 @ np.sqrt(boxes.areas)):
        return 0
    agreement = np.sum(discounted.confidences**2) / np.sum(boxes.confidences**2)
    log_ratio, variance = sizes.compare_boxes(discounted, scale)
    return float(support * agreement**2 * math.exp(-(log_ratio**2) / (2 * variance)))


class ScaleSearch:
    """The choice of a tile size for one image, or for all the frames of one video.

    `tile` is the latest choice, and it no longer changes once `is_final` is true. `on_final` is
    called at that moment, unless frames of `size` match the training frames and need no search.
    """

    def __init__(
        self,
        tiling: TilingConfig,
        sizes: TrainingSizes,
        size: Size,
        on_final: SearchCallback | None = None,
    ) -> None:
        assert tiling.scale
        self.size, self._training_sizes, self._on_final = size, sizes, on_final
        self.tile = self.default_tile = tiling.get_tile_size(size)
        self.is_final = sizes.matches_frame(size)
        self.informative_count = 0
        self._evidence = dict[int, float]()  # of the informative frames, by tile size
        self._objects = Boxes.concatenate([])  # the boxes that made those frames informative
        self._view_side = max(tiling.size)
        # A camera with another aspect ratio may keep either side of the training frames' view.
        zooms = max(size) / sizes.long_side, min(size) / sizes.short_side
        same_view = (round(self._view_side / tiling.scale * zoom) for zoom in zooms)
        self._same_view_tiles = [min(max(tile, MIN_TILE_SIZE), MAX_TILE_SIZE) for tile in same_view]
        self._extra_tiles: list[int] = []
        tiles = [self._view_side / scale for scale, _ in tiling.get_scales(size)]
        for tile in self._same_view_tiles:
            if self._can_add_tile(tile, (*tiles, *self._extra_tiles)):
                self._extra_tiles.append(tile)

    def finalize(self, tile: int) -> None:
        """End the search with `tile` as its choice."""
        self.tile, self.is_final = tile, True
        if self._on_final:
            self._on_final(self)

    def update(
        self, detections: TileDetections, detect: Callable[[int], TileDetections]
    ) -> TileDetections:
        """Update `tile` with one more frame, and return that frame's detections at `tile`.

        `detections` are the frame's at `default_tile`, and `detect` gives them at another size.
        """
        candidates = detections.split_by_tile_size()
        if self.is_final:
            return candidates.get(self.tile) or detect(self.tile)
        candidates |= {tile: detect(tile) for tile in self._extra_tiles}
        boxes = {tile: each.merge_finest(EVIDENCE_THRESHOLD) for tile, each in candidates.items()}
        if self._needs_finer_scale(boxes):
            self._extra_tiles.append(finer := self.default_tile // 2)
            # Earlier frames favor neither of the two.
            self._evidence[finer] = self._evidence.get(self.default_tile, 0)
            candidates[finer] = detect(finer)
            boxes[finer] = candidates[finer].merge_finest(EVIDENCE_THRESHOLD)
        evidence = self._choose_tile(boxes)
        if self._record_new_objects(boxes):
            self._evidence, self.informative_count = evidence, self.informative_count + 1
            if self.informative_count == INFORMATIVE_FRAME_COUNT:
                self.finalize(self.tile)
        return candidates[self.tile]

    def _choose_tile(self, boxes: Mapping[int, Boxes]) -> dict[int, float]:
        """Set `tile`, and return the evidence so far plus that of `boxes`, by tile size."""
        totals = {}
        for tile, tile_boxes in boxes.items():
            coarser = Boxes.concatenate([boxes[other] for other in boxes if other > tile])
            finer = Boxes.concatenate([boxes[other] for other in boxes if other < tile])
            scale = self._view_side / tile
            evidence = compute_evidence(tile_boxes, finer, coarser, scale, self._training_sizes)
            is_same_view = any(_is_same_scale(tile, other) for other in self._same_view_tiles)
            weight = SAME_VIEW_WEIGHT if is_same_view else 1.0
            weight *= DEFAULT_WEIGHT if tile == self.default_tile else 1
            totals[tile] = self._evidence.get(tile, 0) + weight * evidence
        self.tile = max(totals, key=totals.__getitem__)  # with no evidence, the first: the default
        return totals

    def _can_add_tile(self, tile: int, candidates: Iterable[float]) -> bool:
        """Return whether `tile` is within the limits, and close to none of `candidates`."""
        is_allowed = tile >= MIN_TILE_SIZE and math.prod(self.size) / tile**2 <= MAX_EXTRA_VIEWS
        return is_allowed and not any(_is_same_scale(tile, other) for other in candidates)

    def _needs_finer_scale(self, boxes: Mapping[int, Boxes]) -> bool:
        """Return whether the boxes at the model's scale are small, and twice that scale is new."""
        default = self.default_tile
        if not (len(boxes[default]) and self._can_add_tile(default // 2, boxes)):
            return False
        log_ratio, _ = self._training_sizes.compare_boxes(boxes[default], self._view_side / default)
        return log_ratio < math.log(SMALL_OBJECT_RATIO)

    def _record_new_objects(self, boxes: Mapping[int, Boxes]) -> bool:
        """Return whether the frame is informative: it has a confident box in a new position.

        Another scale must detect that object too, or a part of it. So neither an empty road nor a
        parked car can make the choice final, however long it lasts.
        """
        best = boxes[self.tile][:INFORMATIVE_BOX_COUNT]
        others = Boxes.concatenate([boxes[tile] for tile in boxes if tile != self.tile])
        is_new = best.confidences >= INFORMATIVE_THRESHOLD
        overlaps = best.compute_intersections(others)
        is_new &= (overlaps > MIN_CONTAINED_FRACTION * others.areas).any(1)
        is_new &= (best.compute_iou(self._objects) <= NEW_OBJECT_IOU).all(1)
        self._objects = Boxes.concatenate([self._objects, best[is_new]])
        return bool(is_new.any())


def _is_same_scale(first: float, second: float) -> bool:
    """Return whether two lengths are similar enough to count as the same scale."""
    return SCALE_SNAP_RATIO < first / second < 1 / SCALE_SNAP_RATIO


def describe_scale(search: ScaleSearch) -> str:
    """Return a note that names a video's scale as the `--tile` that fixes it."""
    (width, height), default = search.size, search.default_tile
    comparison = "the model's own" if search.tile == default else f"not the model's {default}"
    return f"Scale chosen for {width}×{height} frames: --tile {search.tile}, {comparison}"


def describe_tile_counts(image_counts: Counter[int]) -> str:
    """Return a note that names the most frequent scales, given the image count by tile size."""
    top = image_counts.most_common(MAX_LISTED_TILES)
    parts = [f"--tile {tile} for {count:,} image{'s' * (count > 1)}" for tile, count in top]
    if other_count := image_counts.total() - sum(count for _, count in top):
        parts.append(f"others for {other_count:,}")
    return f"Scale chosen: {', '.join(parts)}"
