"""Tiled inference: cutting a frame into overlapping tiles, and merging their boxes with NMS.

A *view* is the input size that the network was trained on. The network is fully convolutional, so a
tile may be several views wide. Tiles overlap enough that any object that fits a view is whole in
one. For larger objects, the frame is tiled again at half the scale, until it fits in one view.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scratchnet import get_backend
from scratchnet.backends.portable.resampling import create_pieces, render_piece
from scratchnet.data.boxes import Boxes
from scratchnet.errors import InputError
from scratchnet.models.detector import NMS_IOU_THRESHOLD
from scratchnet.schema import stored_as

if TYPE_CHECKING:  # Inference must not import the readers of data sets.
    from scratchnet.data.frames import Frame

type Size = tuple[int, int]  # width and height
type Resize = Literal["letterbox", "stretch"]

MAX_INPUT_SIDE = 1536  # network pixels in a tile's side, to bound memory; clamped to 2 to 3 views
MIN_TILE_OVERLAP = 0.8  # as a fraction of a view
SCALE_SNAP_RATIO = 0.85  # two scales whose ratio is at least this count as one
MIN_TILE_SIZE, MAX_TILE_SIZE = 32, 100_000  # frame pixels that a view spans
MAX_VIEWS = 4096  # in a frame
MIN_OBJECT_SIDE = 6  # network pixels, below which objects are missed
TARGET_OBJECT_SIDE = 12  # network pixels, which are enough to detect an object
EDGE_TOLERANCE = 4  # network pixels by which two detections of an object may disagree
SEAM_MARGIN = 0.08  # of a box's side: this near to a seam, its object may be truncated
SCALE_TOLERANCE = 0.15  # of a box's side: how much it may differ from one scale to the next
MAX_OBJECT_FRACTION = 0.6  # of the view: a longer object is left to a coarser scale
MIN_CONTAINED_FRACTION = 0.5  # of a box's area, for it to count as a part of another box
_CHUNK_SIZE = 64  # boxes that are compared with all the others at once


class TileSpan(NamedTuple):
    """A tile's extent along one axis. `start`, `seams` and `core` are in frame pixels."""

    start: float
    input_length: int  # in network pixels
    scale: float  # network pixels per frame pixel
    seams: tuple[float, float] = (-math.inf, math.inf)  # its ends, where the frame continues
    core: tuple[float, float] = (-math.inf, math.inf)  # where no other tile's center is nearer

    def owns_boxes(self, ends: NDArray[np.float64], tolerance: float = 0) -> NDArray[np.bool_]:
        """Return [N]: whether each box of `ends` [N, 2] is clear of the seams and in the core.

        That must still hold if a box were longer at each end by the fraction `tolerance`.
        """
        (low, high), slack = ends.T, EDGE_TOLERANCE / self.scale
        margin = np.maximum(SEAM_MARGIN * (high - low), slack) + tolerance * (high - low + slack)
        is_whole = (low - margin > self.seams[0]) & (high + margin < self.seams[1])
        center, slack = (low + high) / 2, 0 if tolerance else slack
        is_in_core = (center >= self.core[0] - slack) & (center < self.core[1] + slack)
        return np.asarray(is_whole & is_in_core)


class Tile(NamedTuple):
    """The region of a frame that one forward pass covers. It may extend past the frame."""

    spans: tuple[TileSpan, TileSpan]  # along x and y
    view_side: int  # in network pixels
    finer_spans: tuple[Sequence[TileSpan], Sequence[TileSpan]] = ((), ())  # of the previous scale

    @property
    def box(self) -> tuple[float, float, float, float]:
        """The tile's left, top, right and bottom in frame pixels."""
        right, bottom = (span.start + span.input_length / span.scale for span in self.spans)
        return self.spans[0].start, self.spans[1].start, right, bottom

    @property
    def size(self) -> Size:
        """The width and height of the network's input."""
        return self.spans[0].input_length, self.spans[1].input_length

    @property
    def view_count(self) -> int:
        """The input's area in views, rounded up."""
        return math.ceil(math.prod(self.size) / self.view_side**2)

    def select_owned_boxes(self, detections: Boxes) -> Boxes:
        """Map `detections` from tile to frame pixels, and drop those that other tiles own."""
        boxes = detections.transform([1 / span.scale for span in self.spans], self.box[:2])
        is_owned, fits_finer = np.ones((2, len(boxes)), bool)
        max_length = MAX_OBJECT_FRACTION * self.view_side
        for axis, (span, finer_spans) in enumerate(zip(self.spans, self.finer_spans, strict=True)):
            ends, lengths = boxes.xyxy[:, axis::2], boxes.sizes[:, axis]
            is_owned &= span.owns_boxes(ends)
            fits = [
                finer.owns_boxes(ends, SCALE_TOLERANCE) & (lengths * finer.scale < max_length)
                for finer in finer_spans
            ]
            fits_finer &= np.any(fits, 0)
        return boxes[is_owned & ~fits_finer]


@stored_as("Framing")
@dataclass(frozen=True)
class TilingConfig:
    """How frames are resized and tiled for a network.

    Attributes:
        size: The width and height of the network's view.
        resize: Whether a frame that is resized whole keeps its aspect ratio.
        scale: Network pixels per frame pixel, as in training. With None, frames are resized
            whole, as in Darknet.
    """

    size: Size
    resize: Resize = "letterbox"
    scale: float | None = None

    def __post_init__(self) -> None:
        valid = len(self.size) == 2 and (self.scale is None or 1e-6 < self.scale <= max(self.size))
        if not valid or self.resize not in ("letterbox", "stretch"):
            raise ValueError(f"invalid size, resize or scale in {self}")

    @classmethod
    def from_dataset(
        cls, view_side: int, frame_sizes: Sequence[Size], boxes: Sequence[Boxes]
    ) -> "TilingConfig":
        """Choose the scale for frames of `frame_sizes`, each with its ground truth in `boxes`.

        Frames fit the view whole, unless over a tenth of the objects would be too small to detect.
        """
        fit_scales = [view_side / max(size) for size in frame_sizes]
        sides = [np.sqrt(frame_boxes.areas) for frame_boxes in boxes]
        scaled_sides = [side * scale for side, scale in zip(sides, fit_scales, strict=True)]
        scale = min(fit_scales)
        if np.quantile(np.concatenate(scaled_sides), 0.1) < MIN_OBJECT_SIDE:
            small_side = np.quantile(np.concatenate(sides), 0.1)
            scale = max(min(TARGET_OBJECT_SIDE / small_side, 1), scale)
        return cls((view_side, view_side), scale=float(scale))

    def with_tile_size(self, tile_size: int | None) -> "TilingConfig":
        """Return a config whose view spans `tile_size` frame pixels, as `--tile` specifies.

        0 resizes frames whole, and None changes nothing.
        """
        if tile_size is None:
            return self
        if tile_size == 0:
            return TilingConfig(self.size, self.resize)
        return TilingConfig(self.size, "letterbox", max(self.size) / check_tile_size(tile_size))

    def get_tile_size(self, frame_size: Size) -> int:
        """Return the `--tile` that gives a frame of `frame_size` the same scales."""
        return round(max(self.size) / self.get_scales(frame_size)[0][0]) if self.scale else 0

    def describe(self, frame_size: Size) -> str:
        """Return a phrase that completes "Frames are …" for frames of `frame_size`."""
        if len(self.get_scales(frame_size)) == 1:
            return f"resized whole, to at most {max(self.size)} pixels"
        return f"tiled, with {self.get_tile_size(frame_size):,} of their pixels to a view"

    def get_scales(self, frame_size: Size) -> list[tuple[float, float]]:
        """Return the x and y scale of each level of a frame's image pyramid, finest first."""
        x_scale, y_scale = (view / side for view, side in zip(self.size, frame_size, strict=True))
        fit_scale = min(x_scale, y_scale)
        if self.scale is None:
            return [(x_scale, y_scale) if self.resize == "stretch" else (fit_scale, fit_scale)]
        return list_pyramid_scales(max(self.scale, min(fit_scale, 1)), fit_scale)

    def check_frames(self, root: Path, frames: Iterable["Frame"], stride: int) -> None:
        """Raise an `InputError` that names every frame under `root` that exceeds `MAX_VIEWS`."""
        messages = []
        for frame in frames:
            try:
                self.compute_tiles(frame.size, stride)
            except InputError as error:
                messages.append(f"{root / frame.path}: {error}")
        if messages:
            raise InputError(*messages)

    def compute_tiles(self, frame_size: Size, stride: int) -> list[Tile]:
        """Return a frame's tiles, finest scale first. Their sides are multiples of `stride`."""
        tiles: list[Tile] = []
        finer_spans: tuple[Sequence[TileSpan], Sequence[TileSpan]] = (), ()
        for scales in self.get_scales(frame_size):
            x_spans, y_spans = self._split_frame(frame_size, scales, stride)
            grid = product(y_spans, x_spans)
            tiles += (Tile((x, y), self.view_side, finer_spans) for y, x in grid)
            finer_spans = x_spans, y_spans
            if sum(tile.view_count for tile in tiles) > MAX_VIEWS:
                raise InputError(
                    f"a frame of {frame_size[0]}×{frame_size[1]} fills the network's view over "
                    f"{MAX_VIEWS:,} times; scale it down, or give a larger --tile"
                )
        return tiles

    @property
    def view_side(self) -> int:
        """The length, in network pixels, by which tiles' overlap and largest objects are set."""
        return max(self.size)

    def _split_frame(
        self, frame_size: Size, scales: Sequence[float], stride: int
    ) -> list[list[TileSpan]]:
        """Return the spans along x and y at one level of the pyramid."""
        axes = zip(frame_size, scales, self.size, strict=True)
        return [split_axis(*axis, stride if self.scale else None) for axis in axes]


def check_tile_size(tile_size: int) -> int:
    """Return `tile_size`, or raise `InputError` if it is beyond the limits."""
    if not MIN_TILE_SIZE <= tile_size <= MAX_TILE_SIZE:
        raise InputError(
            f"A tile is at least {MIN_TILE_SIZE} and at most {MAX_TILE_SIZE:,} pixels, "
            f"or 0 for none, not {tile_size}."
        )
    return tile_size


def list_pyramid_scales(finest_scale: float, fit_scale: float) -> list[tuple[float, float]]:
    """Return x and y scales that halve from `finest_scale` to `fit_scale`, which fits a frame."""
    scales = [finest_scale]
    while scales[-1] * SCALE_SNAP_RATIO > fit_scale:
        scales.append(max(scales[-1] / 2, fit_scale))
    scales[-1] = min(scales[-1], fit_scale)
    return [(scale, scale) for scale in scales]


def split_axis(
    side: int, scale: float, view_side: int, stride: int | None, max_length: int | None = None
) -> list[TileSpan]:
    """Cover `side` frame pixels with the fewest and shortest equal spans that overlap enough.

    Without a `stride`, a span is one view long. `max_length` is in network pixels.
    """
    scaled_side, overlap = side * scale, MIN_TILE_OVERLAP * view_side
    max_length = max_length or min(max(MAX_INPUT_SIDE, 2 * view_side), 3 * view_side)
    count = max(math.ceil((scaled_side - overlap) / (max_length - overlap)), 1)
    min_length = (scaled_side + (count - 1) * overlap) / count
    input_length = max(math.ceil(min_length / stride - 1e-6), 1) * stride if stride else view_side
    if count == 1:
        start = -((input_length - scaled_side + 1e-6) // 2) / scale
        return [TileSpan(start, input_length, scale)]
    length = input_length / scale
    # Starting on whole pixels keeps a frame at scale 1 sharp.
    starts = [*np.linspace(0, side - length, count)[:-1].round().tolist(), side - length]
    borders = [-math.inf, *((a + length + b) / 2 for a, b in pairwise(starts)), math.inf]
    low_seams, high_seams = [-math.inf, *starts[1:]], [*(x + length for x in starts[:-1]), math.inf]
    spans = zip(starts, low_seams, high_seams, pairwise(borders), strict=True)
    return [TileSpan(x, input_length, scale, (low, high), core) for x, low, high, core in spans]


def crop_and_resize(image: Image.Image, box: Sequence[float], size: Size) -> Image.Image:
    """Resize the region `box` (left, top, right, bottom) to `size`, padding outside `image`."""
    return render_piece(image, create_pieces(0, image.size, box, (0, 0, *size)))


@dataclass(frozen=True)
class TileDetections:
    """One frame's boxes before they are merged: `boxes[i]` is in the pixels of `tiles[i]`."""

    tiles: Sequence[Tile]  # finest first
    boxes: Sequence[Boxes]
    frame_size: Size

    def merge(self, score_threshold: float) -> Boxes:
        """Return the boxes of at least `score_threshold` in frame pixels, by descending score."""

        def filter_boxes(boxes: Boxes) -> Boxes:
            """Return those of `boxes` whose confidence reaches `score_threshold`."""
            return boxes[boxes.confidences >= np.float32(score_threshold)]

        boxes = [*map(filter_boxes, self.boxes)]
        return filter_boxes(merge_detections(self.tiles, boxes, self.frame_size))

    def merge_finest(self, score_threshold: float) -> Boxes:
        """Return what `merge` would if there were no scale but the finest."""
        count = sum(tile.finer_spans == self.tiles[0].finer_spans for tile in self.tiles)
        finest = TileDetections(self.tiles[:count], self.boxes[:count], self.frame_size)
        return finest.merge(score_threshold)

    def split_by_tile_size(self) -> dict[int, "TileDetections"]:
        """Return, for each scale's `--tile`, the detections without the scales finer than it."""
        by_size, start = {}, 0
        for _, group in groupby(self.tiles, lambda tile: tile.finer_spans):
            finest = [tile._replace(finer_spans=((), ())) for tile in group]
            tiles = [*finest, *self.tiles[start + len(finest) :]]
            tile_size = round(finest[0].view_side / finest[0].spans[0].scale)
            by_size[tile_size] = TileDetections(tiles, self.boxes[start:], self.frame_size)
            start += len(finest)
        return by_size


def merge_detections(tiles: Sequence[Tile], detections: Sequence[Boxes], frame_size: Size) -> Boxes:
    """Merge the `detections` of `tiles`, each in its tile's pixels, into one box per object.

    Return boxes in frame pixels, clipped to the frame and sorted by descending confidence.
    """
    boxes = Boxes.concatenate([])
    for _, level in groupby(zip(tiles, detections, strict=True), lambda pair: pair[0].finer_spans):
        coarser = Boxes.concatenate([tile.select_owned_boxes(raw) for tile, raw in level])
        is_whole = 1 - compute_part_probabilities(boxes, coarser, same_class=True)
        finer = replace(boxes, confidences=boxes.confidences * is_whole)
        boxes = Boxes.concatenate([finer, coarser])
    if len(tiles) > 1:  # two tiles, or two scales, may both own an object
        rows = np.column_stack([boxes.xyxy, boxes.confidences, boxes.labels])
        boxes = Boxes.from_rows(get_backend().nms(rows[None], 0, NMS_IOU_THRESHOLD, len(rows))[0])
    boxes = boxes.clip(0, 0, *frame_size)
    return boxes[boxes.sizes.min(1) > 0]


def compute_part_probabilities(
    boxes: Boxes, containers: Boxes, same_class: bool
) -> NDArray[np.float64]:
    """Return [len(boxes)]: the top confidence of the much larger `containers` around each box.

    A fine scale may mistake a part of a large bus for a small one. With `same_class`, only
    `containers` of a box's own class count.
    """

    def is_part_of(chunk: Boxes) -> NDArray[np.bool_]:
        """Return [len(boxes), len(chunk)]: whether a box lies mostly in a much larger one."""
        is_part = boxes.compute_intersections(chunk) > MIN_CONTAINED_FRACTION * boxes.areas[:, None]
        is_part &= boxes.compute_iou(chunk) < NMS_IOU_THRESHOLD
        return is_part & (boxes.labels[:, None] == chunk.labels) if same_class else is_part

    return find_top_confidences(len(boxes), containers, is_part_of)


def find_top_confidences(
    box_count: int, others: Boxes, match: Callable[[Boxes], NDArray[np.bool_]]
) -> NDArray[np.float64]:
    """Return [box_count]: the top confidence among the `others` that match each box, or 0.

    `match` maps a chunk of M `others` to a mask [box_count, M]. Chunks bound the memory.
    """
    confidences = np.zeros(box_count)
    for start in range(0, len(others) if box_count else 0, _CHUNK_SIZE):
        chunk = others[start : start + _CHUNK_SIZE]
        confidences = np.maximum(confidences, (match(chunk) * chunk.confidences).max(1))
    return confidences
