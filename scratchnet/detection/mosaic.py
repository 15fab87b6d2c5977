"""Mosaic augmentation: a detector's training images are random crops, alone or four to an image.

Crops are taken from an image pyramid: each training frame at every scale that tiling uses for its
objects, cached on disk. The back end samples and renders them.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from scratchnet import Tensor
from scratchnet.backends import Array, Backend, get_backend
from scratchnet.backends.portable import resampling
from scratchnet.backends.portable.resampling import PADDING_COLOR, MosaicParams, MosaicTables
from scratchnet.data.augment import Augmentation
from scratchnet.data.boxes import Boxes
from scratchnet.data.cache import RowFile
from scratchnet.data.frames import Frame
from scratchnet.data.images import MAX_READER_THREADS, read_image, read_in_parallel
from scratchnet.data.loader import CapturableBatches, Loader
from scratchnet.detection.tiling import MAX_OBJECT_FRACTION, Size, TilingConfig
from scratchnet.errors import InputError
from scratchnet.schema import stored_as
from scratchnet.watcher import Watcher

MIN_VISIBLE_FRACTION = 0.3  # of a box's area, for it to be a target
MIN_TARGET_SIDE = 2  # pixels
WIDE_ZOOM = 1.5  # limits the logarithm of the zoom, as `MosaicConfig.zoom` does
PREFETCHED_BATCHES = 2


@stored_as(
    "Variety",
    mosaic_fraction="mosaic",
    wide_zoom_fraction="far",
    object_fraction="focus",
    color="colour",
)
@dataclass(frozen=True)
class MosaicConfig:
    """The augmentation of a detector's training images. A *piece* is one crop in an image.

    Attributes:
        mosaic_fraction: The fraction of images that are made of four pieces instead of one.
        zoom: The maximum absolute logarithm of a piece's random scale.
        stretch: The same for its random change of aspect ratio.
        wide_zoom_fraction: The fraction of pieces whose limit is `WIDE_ZOOM` instead of `zoom`,
            since tiles at other scales show objects at such sizes.
        object_fraction: The fraction of pieces that are sampled around an object, not by area.
        balance: An object of an n times rarer class and size is sampled n^balance times as often.
        color: The color jitter: its exposure, tint and saturation.
    """

    mosaic_fraction: float = 0
    zoom: float = 0
    stretch: float = 0
    wide_zoom_fraction: float = 0
    object_fraction: float = 0
    balance: float = 0
    color: Augmentation = field(default_factory=Augmentation)


class PyramidLevel(NamedTuple):
    """A frame's size and non-crowd boxes at one scale. Each box is a subject of one level."""

    size: Size
    boxes: Boxes
    subject_indices: NDArray[np.intp]  # of the boxes whose finest fitting scale this is


class ImagePyramidCache:
    """The pixels of every level of `frames` under `root`, concatenated in the temporary `file`."""

    def __init__(
        self, root: Path, frames: Sequence[Frame], tiling: TilingConfig, watcher: Watcher
    ) -> None:
        self.levels: list[PyramidLevel] = []
        self.file = RowFile()
        self._offsets: list[int] = []
        paths = (root / frame.path for frame in frames)
        images = read_in_parallel(read_image, paths, MAX_READER_THREADS)
        for count, (frame, image) in enumerate(zip(frames, images, strict=True), 1):
            if isinstance(image, InputError):
                raise image
            image = _mask_crowds(image, frame.get_targets(class_count=1))
            for level in compute_levels(frame, tiling):
                image = image.resize(level.size, Image.Resampling.BILINEAR)
                self.levels.append(level)
                self._offsets.append(self.file.append(np.asarray(image)))
            watcher.progress("Loading", count, len(frames), "images")

    def read_crop(self, level_index: int, box: Sequence[int]) -> NDArray[np.uint8]:
        """Return the pixels [H, W, 3] of a level within `box`: left, top, right and bottom."""
        (width, height), (left, top, right, bottom) = self.levels[level_index].size, box
        rows = self.file.read(self._offsets[level_index], width, top, min(bottom, height))
        return rows[:, left:right].copy()  # a view would keep the whole rows in memory


def _mask_crowds(image: Image.Image, boxes: Boxes) -> Image.Image:
    """Fill crowds with gray, or they would be learned as background. Single objects remain."""
    if not boxes.crowd.any():
        return image
    masked, corners = image.copy(), boxes.xyxy.round().astype(int)
    for box in corners[boxes.crowd].tolist():
        masked.paste(PADDING_COLOR, box)
    for box in corners[~boxes.crowd].tolist():
        masked.paste(image.crop(box), box)
    return masked


def compute_levels(frame: Frame, tiling: TilingConfig) -> list[PyramidLevel]:
    """Return a frame's pyramid levels, from the finest until every non-crowd box fits the view."""
    targets, levels = frame.boxes[~frame.boxes.crowd], []
    is_unassigned, scales = np.ones(len(targets), bool), tiling.get_scales(frame.size)
    for scale in scales:
        width, height = (max(round(side), 1) for side in np.multiply(frame.size, scale).tolist())
        boxes = targets.transform(np.divide((width, height), frame.size))
        fits = (boxes.sizes <= np.multiply(tiling.size, MAX_OBJECT_FRACTION)).all(1)
        fits |= scale == scales[-1]
        levels.append(PyramidLevel((width, height), boxes, np.flatnonzero(is_unassigned & fits)))
        if not (is_unassigned := is_unassigned & ~fits).any():
            break
    return levels


def count_crops(frames: Sequence[Frame], tiling: TilingConfig, crop_side: int) -> int:
    """Return how many squares of `crop_side` the levels would fill: the images in an epoch."""
    sizes = (level.size for frame in frames for level in compute_levels(frame, tiling))
    return round(sum(max(math.prod(size) / crop_side**2, 1) for size in sizes))


def compute_box_sizes(frames: Sequence[Frame], tiling: TilingConfig) -> NDArray[np.float64]:
    """Return [N, 2]: each box's width and height in network pixels, which anchors must fit."""
    levels = (level for frame in frames for level in compute_levels(frame, tiling))
    return np.concatenate([level.boxes.sizes[level.subject_indices] for level in levels])


class MosaicLoader(CapturableBatches):
    """Batches of images [N, side, side, 3] and targets [N, T, 5], `image_count` per epoch.

    A target is left, top, right, bottom and label, and padding rows have a negative label.
    T is enough for every box of the fullest level in each piece, so none is ever dropped. The
    pyramid is held on a GPU if it fits, and is otherwise read a batch at a time. The batches have
    the same bits either way, and on the CPU they differ only by the rounding of pixels.
    """

    def __init__(
        self,
        pyramid: ImagePyramidCache,
        config: MosaicConfig,
        side: int,
        image_count: int,
        backend: Backend,
    ) -> None:
        self.pyramid, self.image_count, self.backend = pyramid, image_count, backend
        self.tables = tables = _build_tables(pyramid.levels, side, config.balance)
        max_box_count, color = max(len(level.boxes) for level in pyramid.levels), config.color
        piece_count = resampling.PIECE_COUNT if config.mosaic_fraction else 1
        max_targets = max(max_box_count, 1) * piece_count
        object_fraction = config.object_fraction if len(tables.subjects) else 0
        self.params = MosaicParams(
            side, max_targets, config.mosaic_fraction, object_fraction, config.wide_zoom_fraction,
            config.zoom, WIDE_ZOOM, config.stretch, color.exposure, color.tint, color.saturation,
            MIN_VISIBLE_FRACTION, MIN_TARGET_SIDE,
        )  # fmt: skip
        self.sources = backend.store_sources(pyramid.file, tables.sources[:, :2])

    def __len__(self) -> int:
        return self.image_count

    def create_loader(self, step_count: int, batch_size: int) -> Loader:
        """Return a loader that reads from GPU memory if the pyramid fits, or else from disk."""
        return (_ResidentLoader if self.sources else _StreamingLoader)(self, step_count, batch_size)


def _build_tables(levels: Sequence[PyramidLevel], side: int, balance: float) -> MosaicTables:
    """Return the arrays from which a back end samples levels by area, and subjects by rarity."""
    sizes = np.array([level.size for level in levels])
    counts = np.array([len(level.boxes) for level in levels])
    offsets, boxes = counts.cumsum() - counts, Boxes.concatenate([level.boxes for level in levels])
    level_indices = np.arange(len(levels)).repeat([len(level.subject_indices) for level in levels])
    rows = offsets[level_indices] + np.concatenate([level.subject_indices for level in levels])
    # Subjects are grouped by class and by octave of size, with all the small ones together.
    octaves = np.log2(boxes.sizes[rows].max(1) / side).clip(min=-3).astype(int)
    _, groups, group_sizes = np.unique(
        [boxes.labels[rows], octaves], axis=1, return_inverse=True, return_counts=True
    )
    return MosaicTables(
        sources=np.column_stack([sizes, offsets, counts]).astype(np.int32),
        boxes=np.column_stack([boxes.xyxy, boxes.labels]),
        subjects=np.column_stack([level_indices, rows]).astype(np.int32),
        source_cdf=sizes.prod(1).cumsum(dtype=np.float64),
        subject_cdf=(group_sizes[groups] ** -float(balance)).cumsum(),
    )


def _derive_epoch_key(seed: list[int]) -> np.ndarray:
    """Return uint32 [1]: the key of the counter-based random numbers for the epoch of `seed`."""
    return np.random.SeedSequence(seed).generate_state(1)


class _ResidentLoader(Loader):
    """Samples and renders inside the step's graph, from a pyramid that is on the GPU."""

    def __init__(self, batches: MosaicLoader, step_count: int, batch_size: int) -> None:
        self.batches, self.step_count, self.batch_size = batches, step_count, batch_size
        self.tables = MosaicTables(*map(batches.backend.create_constant, batches.tables))
        self.epoch_key = batches.backend.xp.empty(1, np.uint32)

    def start_epoch(self, seed: list[int]) -> Iterable[Sequence[Tensor]]:
        self.batches.backend.copy_from_host(self.epoch_key, _derive_epoch_key(seed))
        return itertools.repeat((), self.step_count)

    def load_batch(self, step_index: Array, /, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        backend, params, sources = self.batches.backend, self.batches.params, self.batches.sources
        assert sources
        pieces, targets = backend.sample_mosaics(
            self.tables, params, self.epoch_key, step_index, self.batch_size
        )
        images = backend.render_pieces(sources, pieces, (params.side, params.side))
        return Tensor(images, backend=backend), Tensor(targets, backend=backend)


class _StreamingLoader(Loader):
    """Samples on the host, and reads from disk only the pixels that each batch shows."""

    def __init__(self, batches: MosaicLoader, step_count: int, batch_size: int) -> None:
        self.batches, self.step_count, self.batch_size = batches, step_count, batch_size

    def start_epoch(self, seed: list[int]) -> Iterator[Sequence[Tensor]]:
        backend, side = self.batches.backend, self.batches.params.side
        key, step_indices = _derive_epoch_key(seed), np.arange(self.step_count, dtype=np.int32)
        with ThreadPoolExecutor(1) as reader:
            futures = (reader.submit(self._read_batch, key, row) for row in step_indices[:, None])
            queue = deque(itertools.islice(futures, PREFETCHED_BATCHES))
            while queue:
                crops, pieces, targets = queue.popleft().result()
                queue.extend(itertools.islice(futures, 1))
                sources = backend.load_sources(crops)
                images = backend.render_pieces(sources, backend.asarray(pieces), (side, side))
                yield Tensor(images, backend=backend), Tensor(targets, backend=backend)

    def load_batch(self, step_index: Array, /, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return inputs[0], inputs[1]  # the images and the targets, from `start_epoch`

    def _read_batch(
        self, epoch_key: np.ndarray, step_index: np.ndarray
    ) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """Return crops of the pyramid, pieces whose sources are those crops, and the targets."""
        batches, crops = self.batches, list[np.ndarray]()
        pieces, targets = get_backend().sample_mosaics(
            batches.tables, batches.params, epoch_key, step_index, self.batch_size
        )
        for piece in pieces.reshape(-1, resampling.PIECE_FIELDS):
            content_size = np.diff(piece[resampling.CONTENT].reshape(2, 2), axis=0)[0]
            if not content_size.all():  # unused, or only padding
                continue
            box = piece[resampling.SOURCE_BOX].reshape(2, 2)
            margin = (box[1] - box[0]) / content_size + 2  # beyond the filter's radius
            start, end = (box[0] - margin).clip(min=0).astype(int), (box[1] + margin).astype(int)
            level_index = int(piece[resampling.SOURCE_INDEX])
            box -= start
            piece[resampling.SOURCE_INDEX] = len(crops)
            crops.append(batches.pyramid.read_crop(level_index, [*start, *end]))
        return crops, pieces, targets
