"""Inference with a trained detector: `Finder` predicts the boxes in frames of any size.

It resizes or tiles each frame, runs the network with NMS, and merges the tiles' boxes. This module
also loads and validates detection models.
"""

import copy
import functools
import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from scratchnet import Tensor, nn
from scratchnet.backends import Backend
from scratchnet.backends.portable.resampling import SourceImages, create_pieces
from scratchnet.cuda_graph import GraphRunner
from scratchnet.data.boxes import Boxes
from scratchnet.data.classes import ImageClass
from scratchnet.data.images import read_image, read_in_parallel
from scratchnet.data.video import open_video, subsample_frames
from scratchnet.detection.detr_tiling import DetrTiling
from scratchnet.detection.scale_selection import (
    EVIDENCE_THRESHOLD,
    INFORMATIVE_FRAME_COUNT,
    ScaleSearch,
    SearchCallback,
    TrainingSizes,
)
from scratchnet.detection.tiling import Size, Tile, TileDetections, TilingConfig
from scratchnet.errors import InputError
from scratchnet.modelfile import DETECTION_TASK, Model, reraise_as_model_error
from scratchnet.models.detector import Detector
from scratchnet.models.detr import DETR_CONFIDENCE, Detr
from scratchnet.watcher import Watcher

type ImageOrError = Image.Image | InputError
type FileResult = tuple[Image.Image, Boxes, int] | InputError  # with the tile size

TASK = DETECTION_TASK  # stored as `Model.task`
DEFAULT_CONFIDENCE = 0.25
MAX_DETECTIONS_PER_VIEW = 300
MAX_GRAPHS = 16  # one for each tile size and batch size
MAX_BATCH_SIZE = 4  # frames
MAX_GROUPED_PIXELS = 1920 * 1200  # an image file with more is processed alone
MIN_SAMPLE_PERIOD, MAX_SAMPLE_PERIOD = 0.25, 4.0  # seconds; frames between samples are decoded too
MAX_SAMPLE_COUNT = 64  # of a video's frames, to choose its scale
MIN_INFORMATIVE_SAMPLES = 4  # for the samples alone to decide


def load_model(path: Path | str, backend: Backend | None = None) -> Model:
    """Load the detection model at `path`, as `Model.load` does, onto `backend` (default: the CPU).

    Raise `InputError` if the model is damaged, or is for another task.
    """
    model = Model.load(path, backend)
    if model.task != TASK:
        raise InputError(f"{path}: this model is for {model.task}; give one from `detect train`")
    with reraise_as_model_error(path):
        if isinstance(model.network, Detr):
            if len(model.network.class_names) != len(model.classes):
                raise ValueError("its head and its list of classes differ in class count")
            return model
        network, size = get_detector(model), get_tiling(model).size
        if max(size) != model.side or any(side < 1 or side % network.stride for side in size):
            raise ValueError(f"its input size {size} doesn't fit its side or its stride")
        if {head.classes for head in network.heads} != {len(model.classes)}:
            raise ValueError("its heads and its list of classes differ in class count")
        get_training_sizes(model)
    return model


def create_detection_model(
    network: Detector,
    classes: Iterable[ImageClass],
    tiling: TilingConfig,
    variant: str,
    training_sizes: TrainingSizes | None = None,
    **split_record: Any,
) -> Model:
    """Wrap `network` in a `Model` that can be saved and given to `Finder`.

    Args:
        network: The detector.
        classes: Its classes, in the order of their labels.
        tiling: How frames were resized or tiled in training.
        variant: The architecture's name.
        training_sizes: The sizes of the training frames and objects, for scale selection.
        split_record: `Model.seen` and `Model.held`, which identify the frames of each split.
    """
    details: dict[str, Any] = {"variant": variant, "framing": asdict(tiling)}
    if training_sizes:
        details["training_sizes"] = asdict(training_sizes)
    return Model(network, tuple(classes), max(tiling.size), TASK, details, **split_record)


def get_detector(model: Model) -> Detector:
    """Return `model.network`, or raise `ValueError` if that is not a `Detector`."""
    if not isinstance(model.network, Detector):
        raise ValueError("its network is not a detector")
    return model.network


def get_tiling(model: Model) -> TilingConfig:
    """Return how frames were resized or tiled when `model` was trained."""
    if isinstance(model.network, Detr):
        return DetrTiling((model.network.max_side, model.network.side))
    stored = model.details["framing"]
    return TilingConfig(**stored | {"size": tuple(stored["size"])})


def get_training_sizes(model: Model) -> TrainingSizes | None:
    """Return the sizes that `model` was trained on, or None if it resizes frames whole.

    If it stores none, assume that its frames filled the view, and take its anchors as its objects.
    """
    if not (tiling := get_tiling(model)).scale:
        return None
    if stored := model.details.get("training_sizes"):
        return TrainingSizes(**stored)
    anchors = np.concatenate([head.grid.anchors for head in get_detector(model).heads])
    return TrainingSizes.from_sizes([np.divide(tiling.size, tiling.scale)], anchors)


def get_default_confidence(model: Model) -> float:
    """Return the minimum score of a box that `model` reports, unless the user gives another."""
    return DETR_CONFIDENCE if isinstance(model.network, Detr) else DEFAULT_CONFIDENCE


def check_confidence(confidence: float) -> float:
    """Return the threshold `confidence`, or raise `InputError` unless it is in (0, 1]."""
    if not 0 < confidence <= 1:
        raise InputError(f"A confidence is above 0 and at most 1, not {confidence}.")
    return confidence


class ScaledBoxes(NamedTuple):
    """A frame's boxes, and the `--tile` that gives them."""

    boxes: Boxes
    tile: int


class Finder:
    """A detector's predictor: call it on a Pillow image to get its `Boxes`.

    Create it once and reuse it, since it folds batch norms and transforms the weights.

    Args:
        model: A model from `load_model`.
        confidence: The minimum confidence of a box. The default is 0.25, or 0.9 for DETR.
        tile: The image pixels that the network's view spans, or 0 to resize images whole. By
            default, the scale is chosen for each image from the boxes detected in it.
    """

    def __init__(
        self, model: Model, confidence: float | None = None, tile: int | None = None
    ) -> None:
        confidence = get_default_confidence(model) if confidence is None else confidence
        network = model.network if isinstance(model.network, Detr) else get_detector(model)
        self.confidence, self.network = check_confidence(confidence), nn.fold(network)
        self.tiling = get_tiling(model).with_tile_size(tile)
        self.training_sizes = get_training_sizes(model) if tile is None else None
        self.search: ScaleSearch | None = None  # shared by all frames; see `share_scale`
        # The choice of scale must not depend on `confidence`.
        self._score_threshold = min(confidence, EVIDENCE_THRESHOLD if self.training_sizes else 1)
        # Not bound methods, whose reference cycle would keep the graphs' memory after its last use.
        cache = functools.lru_cache(MAX_GRAPHS)
        self._get_tiles = cache(functools.partial(_create_tiles, self.network))
        self._get_graph_runner = cache(lambda tile_size, frame_count: GraphRunner())

    def share_scale(self, size: Size, on_final: SearchCallback | None = None) -> "Finder":
        """Return a finder that chooses one scale for all frames of `size`; others choose their own.

        `on_final` is called with its `search` once that has made a choice.
        """
        finder = copy.copy(self)
        if self.training_sizes:
            finder.search = ScaleSearch(self.tiling, self.training_sizes, size, on_final)
        return finder

    def needs_search(self, size: Size) -> bool:
        """Return whether the scale of a frame of `size` is chosen from its detections."""
        return self.training_sizes is not None and not self.training_sizes.matches_frame(size)

    def get_final_tile_size(self, size: Size) -> int | None:
        """Return the `--tile` of all frames of `size`, or None if that depends on their content."""
        if self.search and self.search.size == size:
            return self.search.tile if self.search.is_final else None
        return None if self.needs_search(size) else self.tiling.get_tile_size(size)

    def count_views(self, size: Size, tile: int | None = None) -> int:
        """Return how many network views a frame of `size` takes at `tile`, or else by default."""
        tiling = self._resolve_tiling(size, tile or self.get_final_tile_size(size))
        return sum(tile.view_count for tile in tiling.compute_tiles(size, self.network.stride))

    def __call__(self, image: Image.Image) -> Boxes:
        """Return the boxes of `image` in its pixels, by descending confidence."""
        return self.detect(image).boxes

    def detect(self, image: Image.Image) -> ScaledBoxes:
        """Return the boxes of `image`, with the tile size that was given or chosen."""
        return self._submit([image])()[0]

    def detect_files(self, paths: Iterable[Path]) -> Iterator[FileResult]:
        """Yield each file's image, boxes and tile size, or its `InputError`, in order.

        Small images run concurrently, and get exactly the boxes that `detect` gives them.
        """
        backend = self.network.backend

        def submit_image(image: ImageOrError) -> Callable[[], FileResult]:
            """Start detection in `image`, and return a function that waits for its result."""
            if isinstance(image, InputError):
                return lambda: image
            try:
                collect = self._submit([image])
            except InputError as error:
                return submit_image(error)
            return lambda: (image, *collect()[0])

        def submit_group(group: Sequence[ImageOrError]) -> Callable[[], list[FileResult]]:
            collectors = backend.parallel_map(submit_image, group)
            return lambda: [collect() for collect in collectors]

        chunk_size = min(backend.stream_count, MAX_BATCH_SIZE)
        groups = _group_small_images(read_in_parallel(read_image, paths, chunk_size))
        return itertools.chain.from_iterable(backend.map_pipelined(groups, submit_group))

    def get_batch_size(self, size: Size) -> int:
        """Return how many frames of `size` are best given to `detect_batch` at once."""
        return min(max(2 * MAX_BATCH_SIZE // self.count_views(size), 1), MAX_BATCH_SIZE)

    def detect_batch(self, frames: Sequence[Image.Image]) -> list[ScaledBoxes]:
        """Return the boxes and tile size of each of `frames`, which are of one size, in a batch."""
        return self._submit(frames)()

    def detect_batches[Batch](
        self, batches: Iterable[Batch], get_frames: Callable[[Batch], Sequence[Image.Image]]
    ) -> Iterator[tuple[Batch, list[ScaledBoxes]]]:
        """Yield each batch with the result of `detect_batch(get_frames(batch))`.

        A GPU works on one batch while the next is decoded.
        """

        def submit_batch(batch: Batch) -> Callable[[], tuple[Batch, list[ScaledBoxes]]]:
            collect = self._submit(get_frames(batch))
            return lambda: (batch, collect())

        return self.network.backend.map_pipelined(batches, submit_batch)

    def _resolve_tiling(self, size: Size, tile: int | None) -> TilingConfig:
        """Return the tiling for `tile`. The default keeps its exact scale, which `tile` rounds."""
        is_default = tile == self.tiling.get_tile_size(size)
        return self.tiling if is_default else self.tiling.with_tile_size(tile)

    def _submit(self, frames: Sequence[Image.Image]) -> Callable[[], list[ScaledBoxes]]:
        """Start detection in `frames`, and return a function that waits for their boxes."""
        if not frames:
            return list
        (size,) = {frame.size for frame in frames}
        final_tile = self.get_final_tile_size(size)
        collect = self._submit_tiles(frames, final_tile)

        def merge(frame: Image.Image, detections: TileDetections) -> ScaledBoxes:
            """Merge the tiles' boxes, after updating the scale search if it is still open."""
            if final_tile is not None:
                return ScaledBoxes(detections.merge(self.confidence), final_tile)
            assert self.training_sizes
            if not (search := self.search) or search.size != size:
                search = ScaleSearch(self.tiling, self.training_sizes, size)
            chosen = search.update(detections, lambda tile: self._submit_tiles([frame], tile)()[0])
            return ScaledBoxes(chosen.merge(self.confidence), search.tile)

        return lambda: [*map(merge, frames, collect())]

    def _submit_tiles(
        self, frames: Sequence[Image.Image], tile: int | None
    ) -> Callable[[], list[TileDetections]]:
        """Start the network on each tile of `frames`, and return a function that waits."""
        size = frames[0].size
        tiles, pieces = self._get_tiles(self._resolve_tiling(size, tile), size, len(frames))
        rgb_frames = [frame if frame.mode == "RGB" else frame.convert("RGB") for frame in frames]
        sources = self.network.backend.load_sources(rgb_frames)
        outputs = [self._detect_tile(sources, *pair) for pair in zip(tiles, pieces, strict=True)]

        def collect() -> list[TileDetections]:
            by_tile = (map(Boxes.from_rows, output.numpy()) for output in outputs)
            return [TileDetections(tiles, boxes, size) for boxes in zip(*by_tile, strict=True)]

        return collect

    def _detect_tile(self, sources: SourceImages, tile: Tile, pieces: Tensor) -> Tensor:
        """Crop `tile` from each frame, and return its rows [N, max_detections, 6] after NMS.

        The captured graph's inputs only describe the frames, so it serves frames of any size.
        """
        backend = self.network.backend

        def detect(table: Tensor, pieces: Tensor) -> Tensor:
            x = backend.render_pieces(sources._replace(table=table.data), pieces.data, tile.size)
            max_count = MAX_DETECTIONS_PER_VIEW * tile.view_count
            return self.network.detect(Tensor(x, backend=backend), self._score_threshold, max_count)

        runner = self._get_graph_runner(tile.size, len(pieces))
        priors = self.network.priors(*tile.size) if isinstance(self.network, Detector) else None
        if not any(owner is priors for owner in runner.owners):  # their cache may have dropped them
            runner.set_owners([self.network, priors])
        return runner.run(backend, detect, Tensor(sources.table, backend=backend), pieces)


def _create_tiles(
    network: Detector | Detr, tiling: TilingConfig, size: Size, frame_count: int
) -> tuple[list[Tile], list[Tensor]]:
    """Return the tiles of a frame of `size`, and each one's crops in `frame_count` frames."""
    tiles, indices = tiling.compute_tiles(size, network.stride), np.arange(frame_count)[:, None]
    pieces = (create_pieces(indices, size, tile.box, (0, 0, *tile.size)) for tile in tiles)
    return tiles, [Tensor(array, backend=network.backend) for array in pieces]


def _group_small_images(images: Iterable[ImageOrError]) -> Iterator[Sequence[ImageOrError]]:
    """Yield up to `MAX_BATCH_SIZE` small images at a time, and each large one alone."""

    def is_large(image: ImageOrError) -> bool:
        return isinstance(image, Image.Image) and math.prod(image.size) > MAX_GROUPED_PIXELS

    for are_large, run in itertools.groupby(images, is_large):
        yield from itertools.batched(run, 1 if are_large else MAX_BATCH_SIZE)


def choose_video_scale(
    finder: Finder,
    source: Path | str,
    fps: float | None,
    watcher: Watcher,
    stop: threading.Event | None = None,
) -> None:
    """Choose the scale of `finder`, from `share_scale`, on frames sampled across `source`.

    If they hold too few objects, or `source` can be read only once, as a stream can, the search
    stays open: `finder` then detects at every candidate scale until it has seen enough.
    """
    if not (search := finder.search) or search.is_final:
        return
    if Path(source).is_file() or Path(source).is_dir():
        with closing(_sample_frames(source, fps)) as samples:
            for index, image in enumerate(itertools.islice(samples, MAX_SAMPLE_COUNT)):
                watcher.progress("Choosing the scale", index, 0, "frames")
                finder(image.resize(search.size, Image.Resampling.BILINEAR))
                if search.is_final or (stop and stop.is_set()):
                    return
    if search.informative_count >= MIN_INFORMATIVE_SAMPLES:
        search.finalize(search.tile)
    else:
        watcher.note("Detecting at several scales, until enough objects show which is right")


def _sample_frames(source: Path | str, fps: float | None) -> Generator[Image.Image, None, None]:
    """Yield evenly spaced frames. Unreadable ones are left for the full pass to report."""
    video = open_video(source, fps)
    period = (video.duration or 0) / INFORMATIVE_FRAME_COUNT or MAX_SAMPLE_PERIOD
    period = min(max(period, MIN_SAMPLE_PERIOD), MAX_SAMPLE_PERIOD)
    with closing(video.frames):
        for frame in subsample_frames(video.frames, period):
            with suppress(InputError):
                if frame.load_image:
                    yield frame.load_image()
