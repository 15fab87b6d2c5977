"""Sparse box decoding, non-maximum suppression (NMS), and bilinear sampling for augmentation."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from scratchnet.backends.cpu.allocator import empty
from scratchnet.backends.cpu.parallel import for_each_chunk, plan_chunks
from scratchnet.backends.detection import Priors
from scratchnet.backends.portable import Backend
from scratchnet.backends.types import Array, Shape

LOGIT_MARGIN = 1e-3  # so that rounding never drops a prediction that `nms` would keep
NMS_PAIR_COUNT = 1 << 14  # pairs of boxes that are compared in one round


class Vision(Backend):
    """The CPU's overrides of the detection and augmentation primitives."""

    def detect_boxes(
        self,
        heads: Sequence[Array],
        priors: Priors,
        score_threshold: float,
        iou_threshold: float,
        max_detections: int,
        multi_label: bool = False,
    ) -> Array:
        """Decode only predictions whose objectness, which bounds the score, passes. Then `nms`."""
        odds = max(score_threshold, 1e-300) / max(1 - score_threshold, 1e-4)
        min_logit, detections = math.log(odds) - LOGIT_MARGIN, []
        for predictions in self.concatenate(heads, 1):
            indices = np.flatnonzero(predictions[:, 4] >= min_logit)
            rows = predictions[indices], priors.table[indices]
            if multi_label:
                boxes = self._decode_all_classes(*rows, score_threshold)
            else:
                boxes = self._decode_best_class(*rows)
            detections.append(self.nms(boxes[None], score_threshold, iou_threshold, max_detections))
        return np.concatenate(detections)

    def _decode_all_classes(self, raw: Array, prior_table: Array, score_threshold: float) -> Array:
        """Return those rows of one image's `decode_multi_label` that reach `score_threshold`."""
        scores = self.sigmoid(raw[:, 4:5]) * self.sigmoid(raw[:, 5:])
        labels, indices = np.nonzero(score_threshold <= scores.T)
        columns = self._decode_corners(raw, prior_table)[indices], scores[indices, labels], labels
        return np.column_stack(columns).astype(raw.dtype)

    def _keep_boxes(self, boxes: Array, iou_threshold: float, out: Array) -> None:
        """Write those of `boxes` [P, 6], sorted by score, that NMS keeps, until `out` is full.

        Sorted by left edge, the boxes that one can suppress form a short range. Each round
        compares the next remaining boxes with their ranges, all at once.
        """
        left, right, labels = (boxes[:, column].copy() for column in (0, 2, 5))
        order = left.argsort()
        max_width = (right - left) / max(iou_threshold, 1e-9)  # a wider box has too low an IoU
        starts = left[order].searchsorted(left - max_width)
        lengths = np.maximum(left[order].searchsorted(right, "right") - starts, 0)
        flags, position, kept_count = bytearray([True]) * len(boxes), 0, 0
        is_kept = np.frombuffer(flags, bool)  # Python reads single flags, and NumPy many
        while kept_count < len(out) and position < len(boxes):
            batch = position + np.flatnonzero(is_kept[position : position + NMS_PAIR_COUNT])
            batch = batch[: lengths[batch].cumsum().searchsorted(NMS_PAIR_COUNT) + 1]
            counts = lengths[batch]
            offsets = (starts[batch] - counts.cumsum() + counts).repeat(counts)
            a, b = batch.repeat(counts), order[offsets + np.arange(len(offsets))]
            pairs = np.flatnonzero((b > a) & (labels[b] == labels[a]) & is_kept[b])
            a, b = a[pairs], b[pairs]  # box a has the higher score, and may suppress box b
            overlaps = ~(self._compute_iou(boxes.take(a, 0), boxes.take(b, 0)) <= iou_threshold)
            for higher, lower in zip(a[overlaps].tolist(), b[overlaps].tolist(), strict=True):
                if flags[higher]:
                    flags[lower] = False
            position = int(batch[-1]) + 1 if len(batch) else position + NMS_PAIR_COUNT
            kept_count += int(is_kept[batch].sum())
        kept = boxes[is_kept][: len(out)]  # past these, the mask is not final
        out[: len(kept)] = kept

    def affine_sample(
        self, images: Array, indices: np.ndarray, affine: Array, color: Array, size: Shape = ()
    ) -> Array:
        size = size or images.shape[1:3]
        return _map_images(
            (len(indices), *size, 3),
            lambda part: _sample_bilinear(images[indices[part]], affine[part], color[part], size),
        )

    def degrade_images(self, x: Array, blur: Array, shade: Array, patch: Array) -> Array:
        degrade = super().degrade_images
        return _map_images(x.shape, lambda i: degrade(x[i], blur[i], shade[i], patch[i]))


def _map_images(shape: Shape, compute: Callable[[slice], Array]) -> Array:
    """Return a float32 batch of `shape`, filled in parallel by `compute(slice of images)`."""
    y = empty(shape)
    for_each_chunk(plan_chunks(shape), lambda c: np.copyto(c.select(y), compute(c.images)))
    return y


def _sample_bilinear(images: Array, affine: Array, color: Array, size: Shape) -> Array:
    """Compute `Backend.affine_sample` of all `images`, loading each RGB pixel as one integer."""
    count, height, width, _ = images.shape
    # Four bytes from each pixel's start. The extra one, and any read past an edge, get weight 0.
    raw = np.zeros(images.size + 3 * width + 4, np.uint8)
    raw[: images.size] = images.ravel()
    packed = np.ndarray(count * height * width + width + 1, "<u4", raw, strides=(3,)).copy()

    grid = np.ones((3, *size), np.float32)
    grid[:2] = np.indices(size, np.float32)
    y, x = affine.swapaxes(0, 1) @ grid.reshape(3, -1)
    top = np.floor(np.clip(y, 0, height - 1, out=y))
    left = np.floor(np.clip(x, 0, width - 1, out=x))
    dy, dx = (y - top)[:, None], (x - left)[:, None]
    corner = (top * width + left).astype(np.intp) + height * width * np.arange(count)[:, None]

    def gather_planes(offset: int) -> Array:
        """Return the pixels at `corner + offset` as planar [n, 3, H · W], for long inner loops."""
        pixels = packed[offset:].take(corner, mode="clip").view(np.int32)[:, None]
        return ((pixels >> np.array([[0], [8], [16]], np.int32)) & 255).astype(np.float32)

    def lerp(a: Array, b: Array, weight: Array) -> Array:
        """Return a + (b − a) · weight, overwriting both `a` and `b`."""
        b -= a
        b *= weight
        return np.add(a, b, out=a)

    upper = lerp(gather_planes(0), gather_planes(1), dx)
    sampled = lerp(upper, lerp(gather_planes(width), gather_planes(width + 1), dx), dy)
    out = (color[:, :3].swapaxes(1, 2) / 255) @ sampled
    out += color[:, 3, :, None]
    return np.clip(out, 0, 1, out=out).swapaxes(1, 2).reshape(count, *size, 3)
