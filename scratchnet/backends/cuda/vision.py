"""Image primitives: augmentation, resizing, mosaics, box decoding, NMS and the YOLO loss.

See kernels/augment.cu, interpolate.cu, resample.cu, mosaic.cu, nms.cu and yolo_loss.cu.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.device import THREADS, CudaDevice, is_supported_array
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.detection import Objective, Priors
from scratchnet.backends.portable.augment import AugmentParams
from scratchnet.backends.portable.resampling import (
    PIECE_FIELDS,
    MosaicParams,
    MosaicTables,
    SourceImages,
)
from scratchnet.backends.types import Array

TILE_SIDE = compiler.get_constant("augment.cu", "TILE_SIDE")
BLOCK_WIDTH = compiler.get_constant("resample.cu", "BLOCK_WIDTH")
BLOCK_HEIGHT = compiler.get_constant("resample.cu", "BLOCK_HEIGHT")
PIECE_COUNT = compiler.get_constant("mosaic.cu", "PIECE_COUNT")
MAX_HEADS = compiler.get_constant("nms.cu", "MAX_HEADS")


class AugmentMixin(CudaDevice):
    def augment_batch(
        self,
        images: Array,
        target_table: Array,
        samples: Array,
        step_index: Array,
        params: AugmentParams,
        side: int,
    ) -> tuple[Array, Array]:
        """Sample and augment one step's images [N, side, side, 3] and targets, in one launch."""
        batch_size, class_count = samples.shape[1], target_table.shape[1]
        output = self.xp.empty((batch_size, side, side, 3), np.float32)
        targets = self.xp.empty((batch_size, class_count), np.float32)
        tile_count = ceil_div(side, TILE_SIDE)
        # The launcher rejects an array that 32 bits can't index. This kernel uses 64-bit offsets,
        # so it is given the address by a view, of the size that it reads.
        first_images = self.make_contiguous(images)[:batch_size]
        self.launch(
            "augment_batch", (batch_size, tile_count, tile_count), images=first_images,
            target_table=target_table, samples=samples, step_index=step_index, params=params,
            output=output, targets=targets, image_side=images.shape[1], side=side,
            class_count=class_count,
        )  # fmt: skip
        return output, targets

    def zoom_images(self, pixels: Array, zooms: tuple[float, ...]) -> Array:
        """Return uint8 `pixels` as float32 in 0..1, magnified about their centers by each zoom."""
        count, height, width, channels = pixels.shape
        if channels != 3 or pixels.dtype != np.uint8:
            return super().zoom_images(pixels, zooms)
        pixels = self.make_contiguous(pixels)
        output = self.xp.empty((len(zooms), *pixels.shape), np.float32)
        for index, zoom in enumerate(zooms):
            self.launch.for_each(
                "zoom_images", count * height * width, pixels=pixels, stride=1 / zoom,
                output=output[index], height=height, width=width,
            )  # fmt: skip
        return output.reshape(len(zooms) * count, height, width, 3)

    def load_sources(self, images: Sequence[Any]) -> SourceImages:
        """Upload RGB `images` of any sizes for `render_pieces`, with a table of their addresses."""
        arrays = [self.asarray(np.ascontiguousarray(image)) for image in images]
        for array in arrays:  # the kernel reads them by address, so the launcher can't check them
            if array.dtype != np.uint8 or array.shape[2:] != (3,):
                raise ValueError(f"expected uint8 [H, W, 3], got {array.dtype} {array.shape}")
        table = [(array.data.ptr, array.shape[1], array.shape[0]) for array in arrays]
        return SourceImages(arrays, self.asarray(np.array(table, np.int64)))

    def store_sources(self, pixels: Any, sizes: np.ndarray) -> SourceImages | None:
        """Upload a data set's `pixels` for `render_pieces`, or return None if they don't fit."""
        stored = self.store_dataset(pixels)
        if not isinstance(stored, self.xp.ndarray):
            return None
        byte_counts = 3 * sizes.prod(1, np.int64)
        addresses = stored.data.ptr + byte_counts.cumsum() - byte_counts
        return SourceImages(stored, self.create_constant(np.column_stack([addresses, sizes])))

    def render_pieces(self, sources: SourceImages, pieces: Array, size: tuple[int, int]) -> Array:
        """Resample `pieces` of `sources` into float32 images of `size`, (width, height)."""
        (image_count, piece_count, _), (width, height) = pieces.shape, size
        images = self.xp.empty((image_count, height, width, 3), np.float32)
        grid = ceil_div(width, BLOCK_WIDTH), ceil_div(height, BLOCK_HEIGHT), image_count
        self.launch(
            "render_pieces", grid, sources=sources.table, pieces=pieces, images=images,
            piece_count=piece_count, width=width, height=height,
        )  # fmt: skip
        return images

    def sample_mosaics(
        self,
        tables: MosaicTables,
        params: MosaicParams,
        epoch_key: Array,
        step_index: Array,
        batch_size: int,
    ) -> tuple[Array, Array]:
        """Draw one step's mosaic pieces and their padded targets, on the device."""
        pieces = self.xp.empty((batch_size, PIECE_COUNT, PIECE_FIELDS), np.float32)
        targets = self.xp.empty((batch_size, params.max_targets, 5), np.float32)
        self.launch(
            "sample_mosaics", (batch_size,), tables=tables, params=params, epoch_key=epoch_key,
            step_index=step_index, pieces=pieces, targets=targets,
            source_count=len(tables.sources), subject_count=len(tables.subjects),
        )  # fmt: skip
        return pieces, targets


class Head(NamedTuple):
    half_values: Array | None
    float_values: Array | None
    first_prediction: int
    prediction_count: int


class Candidates(NamedTuple):
    keys: Array | None = None
    counts: Array | None = None
    labels_per_prediction: int = 1


class LossInputs(NamedTuple):
    targets: Array
    matched_indices: Array
    objectness_targets: Array
    priors: Array
    objective: Objective
    prediction_count: int
    class_count: int
    target_count: int
    image_area: float
    divisor: float


class DetectionMixin(CudaDevice):
    """Detection primitives. Results are float32, except that a gradient has the dtype of `raw`."""

    def decode_boxes(self, raw: Array, priors: Priors) -> Array:
        """Return x1, y1, x2, y2, score and class [N, P, 6] of the predictions `raw`."""
        return self._decode_heads([raw], priors, Candidates(), 0)

    def nms(
        self, boxes: Array, score_threshold: float, iou_threshold: float, max_detections: int
    ) -> Array:
        """Apply per-class NMS to `boxes` [N, P, 6]. Return [N, max_detections, 6], zero-padded."""
        boxes = self.make_contiguous(boxes, np.float32)
        image_count, prediction_count, _ = boxes.shape
        candidates = self._allocate_candidates(image_count, prediction_count)
        self.launch(
            "list_candidates", (ceil_div(prediction_count, THREADS) or 1, image_count),
            decoded=boxes, candidates=candidates, prediction_count=prediction_count,
            score_threshold=score_threshold,
        )  # fmt: skip
        return self._run_nms(boxes, candidates, score_threshold, iou_threshold, max_detections)

    def detect_boxes(
        self,
        heads: Sequence[Array],
        priors: Priors,
        score_threshold: float,
        iou_threshold: float,
        max_detections: int,
        multi_label: bool = False,
    ) -> Array:
        """Decode each head's raw predictions and apply NMS, without concatenating the heads."""
        image_count, _, field_count = heads[0].shape
        label_count = field_count - 5 if multi_label else 1
        candidates = self._allocate_candidates(image_count, len(priors.table), label_count)
        decoded = self._decode_heads(heads, priors, candidates, score_threshold)
        return self._run_nms(decoded, candidates, score_threshold, iou_threshold, max_detections)

    def _allocate_candidates(
        self, image_count: int, prediction_count: int, labels_per_prediction: int = 1
    ) -> Candidates:
        """Allocate each image's empty list of NMS candidates."""
        keys = self.xp.empty((image_count, labels_per_prediction * prediction_count), np.int64)
        counts = self.allocate_zeros((image_count,), np.int32)
        return Candidates(keys, counts, labels_per_prediction)

    def _decode_heads(
        self, heads: Sequence[Array], priors: Priors, candidates: Candidates, score_threshold: float
    ) -> Array:
        """Return boxes [N, P, 6], and list those that reach `score_threshold` in `candidates`."""
        arguments, prediction_count = [], 0
        for raw in map(self._make_raw_contiguous, heads):
            half_values, float_values = (raw, None) if raw.dtype == np.float16 else (None, raw)
            arguments.append(Head(half_values, float_values, prediction_count, raw.shape[1]))
            prediction_count += raw.shape[1]
        if prediction_count != len(priors.table):
            raise ValueError(f"expected {len(priors.table)} predictions, got {prediction_count}")
        image_count, _, field_count = heads[0].shape
        decoded = self.xp.empty((image_count, prediction_count, 6), np.float32)
        for start in range(0, len(arguments), MAX_HEADS):
            group = arguments[start : start + MAX_HEADS]
            block_count = ceil_div(max(head.prediction_count for head in group), THREADS)
            self.launch(
                "decode_boxes", (block_count, image_count, len(group)), heads=group,
                priors=priors.table, decoded=decoded, candidates=candidates,
                prediction_count=prediction_count, class_count=field_count - 5,
                score_threshold=score_threshold,
            )  # fmt: skip
        return decoded

    def _run_nms(
        self,
        decoded: Array,
        candidates: Candidates,
        score_threshold: float,
        iou_threshold: float,
        max_detections: int,
    ) -> Array:
        """Return the `candidates` among `decoded` that survive NMS, as [N, max_detections, 6]."""
        detections = self.xp.empty((len(decoded), max_detections, 6), np.float32)
        self.launch(
            "nms", (len(decoded),), decoded=decoded, candidates=candidates, detections=detections,
            prediction_count=decoded.shape[1], score_threshold=score_threshold,
            iou_threshold=iou_threshold, max_detections=max_detections,
        )  # fmt: skip
        return detections

    def assign_targets(
        self, raw: Array, targets: Array, priors: Priors, objective: Objective
    ) -> tuple[Array, Array]:
        """Return each prediction's matched target index and objectness target, both [N, P]."""
        image_count, prediction_count, field_count = raw.shape
        matched_indices = self.xp.empty(raw.shape[:2], np.int32)
        objectness_targets = self.xp.empty(raw.shape[:2], np.float32)
        self.launch(
            "assign_targets", (ceil_div(prediction_count, THREADS), image_count),
            raw=self._make_raw_contiguous(raw), targets=self.make_contiguous(targets, np.float32),
            priors=priors.table, anchors=priors.anchors, matched_indices=matched_indices,
            objectness_targets=objectness_targets, objective=objective,
            prediction_count=prediction_count, class_count=field_count - 5,
            target_count=targets.shape[1], anchor_count=len(priors.anchors),
        )  # fmt: skip
        return matched_indices, objectness_targets

    def detection_loss(
        self,
        raw: Array,
        targets: Array,
        matched_indices: Array,
        objectness_targets: Array,
        priors: Priors,
        objective: Objective,
        divisor: int = 1,
    ) -> tuple[Array, Callable[[Array], Array]]:
        """Return the YOLO loss of predictions `raw`, over `divisor`, and a backward function."""
        raw, count = self._make_raw_contiguous(raw), matched_indices.size
        inputs = LossInputs(
            self.make_contiguous(targets, np.float32), matched_indices,
            self.make_contiguous(objectness_targets, np.float32), priors.table, objective,
            raw.shape[1], raw.shape[2] - 5, targets.shape[1], priors.image_area, divisor,
        )  # fmt: skip
        loss = self.xp.empty((), np.float32)
        self.launch.for_each(
            "yolo_loss_forward", count, raw=raw, inputs=inputs, loss=loss,
            partial_sums=self.xp.empty(ceil_div(count, THREADS), np.float32),
            finished_count=self.allocate_zeros((1,), np.int32),
        )  # fmt: skip

        def backward_fn(grad_loss: Array) -> Array:
            grad_raw = self.xp.empty(raw.shape, raw.dtype)
            self.launch.for_each(
                "yolo_loss_backward", count, raw=raw, inputs=inputs, grad_raw=grad_raw,
                grad_loss=grad_loss.astype(np.float32, copy=False),
            )  # fmt: skip
            return grad_raw

        return loss, backward_fn

    def _make_raw_contiguous(self, raw: Array) -> Array:
        """Return the predictions `raw` contiguous, as float32 unless they are float16."""
        return self.make_contiguous(raw, None if is_supported_array(raw) else np.float32)
