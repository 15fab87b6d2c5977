"""YOLO's box decoding, non-maximum suppression (NMS), target assignment and loss.

`backends/detection.py` gives the layouts of `raw`, `targets` and `priors`.
"""

from collections.abc import Sequence

from scratchnet.backends.detection import IGNORED, MAX_LOG_SCALE, UNMATCHED, Objective, Priors
from scratchnet.backends.portable.base import BaseOps
from scratchnet.backends.types import Array, BackwardFn


class DetectionOps(BaseOps):
    """Primitives on raw predictions [N, P, 5 + K]. Box coordinates are in pixels."""

    def decode_boxes(self, raw: Array, priors: Priors) -> Array:
        """Return [N, P, 6]: x1, y1, x2, y2, the score of the most probable class, and its index."""
        return self._decode_best_class(raw, priors.table)

    def _decode_best_class(self, raw: Array, prior_table: Array) -> Array:
        """Return `decode_boxes` of predictions whose priors are the rows of `prior_table`."""
        xp, class_logits = self.xp, raw[..., 5:]
        scores = self.sigmoid(raw[..., 4]) * self.sigmoid(class_logits.max(-1))
        best = xp.stack([scores, class_logits.argmax(-1).astype(raw.dtype)], -1)
        return xp.concatenate([self._decode_corners(raw, prior_table), best], -1)

    def decode_multi_label(self, raw: Array, priors: Priors) -> Array:
        """Return [N, K · P, 6]: the rows of `decode_boxes` for each class, with its scores."""
        xp, (image_count, prediction_count, field_count) = self.xp, raw.shape
        scores = self.sigmoid(raw[..., 4:5]) * self.sigmoid(raw[..., 5:])
        rows = xp.empty((image_count, field_count - 5, prediction_count, 6), raw.dtype)
        rows[..., :4] = self._decode_corners(raw, priors.table)[:, None]
        rows[..., 4] = scores.transpose(0, 2, 1)
        rows[..., 5] = xp.arange(field_count - 5)[:, None]
        return rows.reshape(image_count, -1, 6)

    def _decode_corners(self, raw: Array, prior_table: Array) -> Array:
        """Return x1, y1, x2, y2 of predictions whose priors are the rows of `prior_table`."""
        xp = self.xp
        center = prior_table[..., :2] + (self.sigmoid(raw[..., :2]) - 0.5) * prior_table[..., 4:5]
        half_size = prior_table[..., 2:4] / 2 * xp.exp(xp.minimum(raw[..., 2:4], MAX_LOG_SCALE))
        return xp.concatenate([center - half_size, center + half_size], -1)

    def _compute_iou(self, a: Array, b: Array) -> Array:
        """Return the elementwise IoU of boxes whose first four columns are x1, y1, x2, y2."""
        minimum, maximum = self.xp.minimum, self.xp.maximum
        width = maximum(minimum(a[..., 2], b[..., 2]) - maximum(a[..., 0], b[..., 0]), 0)
        height = maximum(minimum(a[..., 3], b[..., 3]) - maximum(a[..., 1], b[..., 1]), 0)
        intersection = width * height
        return intersection / maximum(_compute_area(a) + _compute_area(b) - intersection, 1e-12)

    def nms(
        self, boxes: Array, score_threshold: float, iou_threshold: float, max_detections: int
    ) -> Array:
        """Apply per-class non-maximum suppression to `boxes` [N, P, 6], as from `decode_boxes`.

        Drop a box below `score_threshold`, or whose IoU with a kept box exceeds `iou_threshold`.
        Return [N, max_detections, 6], sorted by descending score and padded with zeros.
        """
        detections = self.xp.zeros((len(boxes), max_detections, 6), boxes.dtype)
        for rows, out in zip(boxes, detections, strict=True):
            rows = rows[rows[:, 4] >= score_threshold]
            self._keep_boxes(rows[self.xp.argsort(-rows[:, 4], kind="stable")], iou_threshold, out)
        return detections

    def _keep_boxes(self, boxes: Array, iou_threshold: float, out: Array) -> None:
        """Write those of `boxes` [P, 6], sorted by score, that NMS keeps, until `out` is full."""
        for index in range(len(out)):
            if not len(boxes):
                break
            best, rest = boxes[0], boxes[1:]
            out[index] = best
            boxes = rest[(rest[:, 5] != best[5]) | (self._compute_iou(best, rest) <= iou_threshold)]

    def detect_boxes(
        self,
        heads: Sequence[Array],
        priors: Priors,
        score_threshold: float,
        iou_threshold: float,
        max_detections: int,
        multi_label: bool = False,
    ) -> Array:
        """Decode the raw predictions `heads`, concatenated along axis 1, and apply `nms`.

        They are decoded by `decode_boxes` or, with `multi_label`, by `decode_multi_label`.
        """
        decode = self.decode_multi_label if multi_label else self.decode_boxes
        boxes = decode(self.concatenate(heads, 1), priors)
        return self.nms(boxes, score_threshold, iou_threshold, max_detections)

    def assign_targets(
        self, raw: Array, targets: Array, priors: Priors, objective: Objective
    ) -> tuple[Array, Array]:
        """Match predictions to `targets` [N, T, 5]. A contested one goes to the best fit.

        Returns:
            `matched_indices`, int32 [N, P]: each prediction's row of `targets`, or `UNMATCHED`.
            `objectness_targets` [N, P]: a value in 0..1, or `IGNORED`.
        """
        xp = self.xp
        matched_indices = xp.full(raw.shape[:2], UNMATCHED, "int32")
        objectness = xp.zeros(raw.shape[:2], raw.dtype)
        for image, rows in enumerate(targets):
            valid = xp.flatnonzero(rows[:, 4] >= 0)
            if objective.ignore < 1:
                boxes = xp.asfortranarray(self._decode_corners(raw[image], priors.table))
                for target in rows[valid]:
                    objectness[image, self._compute_iou(boxes, target) > objective.ignore] = IGNORED
            sources, candidates, scores = self._list_candidates(rows[valid], priors, objective)
            order = xp.argsort(-scores, kind="stable")
            indices, firsts = xp.unique(candidates[order], return_index=True)
            matched_indices[image, indices] = matches = valid[sources[order[firsts]]]
            boxes = self._decode_corners(raw[image, indices], priors.table[indices])
            ious = self._compute_iou(boxes, rows[matches]) if objective.graded else 1
            objectness[image, indices] = ious
        return matched_indices, objectness

    def _list_candidates(
        self, targets: Array, priors: Priors, objective: Objective
    ) -> tuple[Array, Array, Array]:
        """Return the target index, prediction index and score of each candidate match.

        The score is the IoU of the target's shape with the anchor, over 1 + the squared distance
        in cells from the target's center to the cell's.
        """
        xp, cells = self.xp, objective.cells
        centers, sizes = _compute_centers_and_sizes(targets)
        intersections = xp.minimum(sizes[:, None], priors.anchors).prod(2)
        ious = intersections / (sizes.prod(1)[:, None] + priors.anchors.prod(1) - intersections)
        ranked = xp.argsort(-ious, 1, kind="stable")[:, : objective.anchors]
        target, rank, dy, dx = xp.indices((*ranked.shape, cells, cells)).reshape(4, -1)
        anchor = ranked[target, rank]
        stride, columns, rows, first, step = priors.anchor_layout[anchor].T
        x, y = centers[target].T / stride.astype(targets.dtype)
        column, row = xp.floor(x - (cells - 1) / 2) + dx, xp.floor(y - (cells - 1) / 2) + dy
        scores = ious[target, anchor] / (1 + (column + 0.5 - x) ** 2 + (row + 0.5 - y) ** 2)
        prediction = first + (row * columns + column).astype("int64") * step
        is_inside = (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
        return target[is_inside], prediction[is_inside], scores[is_inside]

    def detection_loss(
        self,
        raw: Array,
        targets: Array,
        matched_indices: Array,
        objectness_targets: Array,
        priors: Priors,
        objective: Objective,
        divisor: int = 1,
    ) -> tuple[Array, BackwardFn]:
        """Return the summed objectness, class and box losses over `divisor`, and its backward.

        `matched_indices` and `objectness_targets` are the results of `assign_targets`.
        """
        xp, is_trained = self.xp, objectness_targets != IGNORED
        grad, logits = xp.zeros(raw.shape, raw.dtype), xp.ascontiguousarray(raw[..., 4])
        objectness_loss, objectness_grad = self._compute_bce(logits, objectness_targets)
        grad[..., 4] = objectness_grad * is_trained

        image, index = xp.nonzero(matched_indices != UNMATCHED)
        matched, prior = raw[image, index], priors.table[index]
        target = targets[image, matched_indices[image, index]]
        one_hot = (target[:, 4:] == xp.arange(raw.shape[2] - 5)).astype(raw.dtype)
        class_loss, grad[image, index, 5:] = self._compute_bce(matched[:, 5:], one_hot)
        if objective.overlap_weight:
            box_loss, box_grad = self._compute_giou_loss(matched, target, prior)
            weight = objective.overlap_weight
        else:
            box_loss, box_grad = self._compute_coordinate_loss(matched, target, prior)
            weight = 2 - _compute_area(target)[:, None] / priors.image_area  # favors small boxes
        grad[image, index, :4] = box_grad * weight
        loss = (objectness_loss * is_trained).sum() + class_loss.sum() + (box_loss * weight).sum()
        return loss / divisor, lambda grad_loss: grad_loss / divisor * grad

    def _compute_bce(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        """Return the binary cross-entropy of σ(logits) against `targets`, and its gradient."""
        softplus = self.xp.maximum(logits, 0) + self.xp.log1p(self.xp.exp(-abs(logits)))
        return softplus - logits * targets, self.xp.exp(logits - softplus) - targets

    def _compute_coordinate_loss(
        self, raw: Array, target: Array, prior: Array
    ) -> tuple[Array, Array]:
        """Return Darknet's box loss [M, 2] for M matches, and its gradient [M, 4].

        It is the binary cross-entropy of the center, plus half the squared error of the log size.
        """
        xp, (center, size) = self.xp, _compute_centers_and_sizes(target)
        offset = (center - prior[:, :2]) / prior[:, 4:5] + 0.5
        center_loss, grad_center = self._compute_bce(raw[:, :2], offset)
        error = raw[:, 2:4] - xp.log(size / prior[:, 2:4])
        return center_loss + error**2 / 2, xp.concatenate([grad_center, error], 1)

    def _compute_giou_loss(self, raw: Array, target: Array, prior: Array) -> tuple[Array, Array]:
        """Return 1 − GIoU [M, 1] for M matches, and its gradient [M, 4].

        It is 2 − intersection / union − union / hull, where the hull is the enclosing box's area.
        """
        xp, box = self.xp, self._decode_corners(raw, prior)
        low, high, target_low, target_high = box[:, :2], box[:, 2:], target[:, :2], target[:, 2:4]
        size = high - low
        inner = xp.maximum(xp.minimum(high, target_high) - xp.maximum(low, target_low), 0)
        outer = xp.maximum(high, target_high) - xp.minimum(low, target_low)
        area, intersection, hull = (sides.prod(1, keepdims=True) for sides in (size, inner, outer))
        union = area + _compute_area(target)[:, None] - intersection

        # Moving an edge outward grows the box, and either the intersection or the hull.
        grad_union = intersection / union**2 - 1 / hull
        grad_inside = (-1 / union - grad_union) * inner[:, ::-1] * (inner > 0)
        grad_outside = union / hull**2 * outer[:, ::-1]
        grad_high, grad_low = (
            grad_union * size[:, ::-1] + xp.where(is_inside, grad_inside, grad_outside)
            for is_inside in (high < target_high, low > target_low)
        )
        sigmoid = self.sigmoid(raw[:, :2])
        grad_center = (grad_high - grad_low) * sigmoid * (1 - sigmoid) * prior[:, 4:5]
        grad_size = (grad_high + grad_low) * size / 2 * (raw[:, 2:4] < MAX_LOG_SCALE)
        return 2 - intersection / union - union / hull, xp.concatenate([grad_center, grad_size], 1)


def _compute_area(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _compute_centers_and_sizes(boxes: Array) -> tuple[Array, Array]:
    return (boxes[:, :2] + boxes[:, 2:4]) / 2, boxes[:, 2:4] - boxes[:, :2]
