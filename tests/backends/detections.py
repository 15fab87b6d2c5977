"""Random YOLO predictions and targets on small grids, and a scalar reference for the loss."""

import math

import numpy as np

from scratchnet.backends.detection import Grid, Objective, Priors

WIDTH, HEIGHT, CLASSES = 64, 48, 3
DARKNET = Objective()
GIOU = Objective(anchors=2, cells=2, ignore=1, graded=True, overlap_weight=3)


def create_grids(objective):
    spread = 2.5 if objective.cells > 1 else 1
    return Grid(16, ((30, 22), (14, 33)), spread), Grid(8, ((6, 7), (13, 9), (8, 16)), spread)


def create_priors(backend, objective):
    return Priors.from_grids(create_grids(objective), WIDTH, HEIGHT, backend.create_constant)


def draw_raw(rng, image_count=2):
    return rng.standard_normal((image_count, 12 * 2 + 48 * 3, 5 + CLASSES)).astype(np.float32)


def draw_targets(rng, counts=(9, 0), row_count=12):
    """Return targets that compete for predictions, touch the edges, and are mixed with padding."""
    padded = np.full((len(counts), row_count, 5), -1, np.float32)
    for rows, count in zip(padded, counts, strict=True):
        centers = rng.uniform(0, 1, (count, 2)) * (WIDTH, HEIGHT)
        halves = rng.uniform(2, 16, (count, 2))
        corners = np.hstack([centers - halves, centers + halves]).clip(0, (WIDTH, HEIGHT) * 2)
        boxes = np.column_stack([corners, rng.integers(CLASSES, size=count)])
        rows[rng.permutation(row_count)[:count]] = boxes
    return padded


def list_cells(objective):
    """Return each prediction's grid, row, column and anchor."""
    return [
        (grid, row, column, anchor)
        for grid in create_grids(objective)
        for row in range(HEIGHT // grid.stride)
        for column in range(WIDTH // grid.stride)
        for anchor in grid.anchors
    ]


def decode_box(values, grid, row, column, anchor, exp=math.exp):
    """Return one prediction's x1, y1, x2, y2 by Darknet's formula, with its `scale_x_y`."""
    x, y = (
        (cell + grid.spread / (1 + exp(-t)) - (grid.spread - 1) / 2) * grid.stride
        for cell, t in zip((column, row), values[:2], strict=True)
    )
    width, height = anchor[0] * exp(values[2]), anchor[1] * exp(values[3])
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def compute_area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def compute_intersection_and_union(a, b):
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    intersection = max(width, 0) * max(height, 0)
    return intersection, compute_area(a) + compute_area(b) - intersection


def compute_iou(a, b):
    intersection, union = compute_intersection_and_union(a, b)
    return intersection / union


def compute_giou(a, b):
    intersection, union = compute_intersection_and_union(a, b)
    hull = math.prod(max(a[i + 2], b[i + 2]) - min(a[i], b[i]) for i in range(2))
    return intersection / union - (hull - union) / hull


def compute_cell_offsets(target, grid, row, column):
    """Return the x and y of `target`'s center from the cell's top left corner, in cells."""
    return [(target[i] + target[i + 2]) / 2 / grid.stride - (column, row)[i] for i in range(2)]


def select_anchors(target, objective):
    """Map each of the anchors that are closest to `target` in shape to its IoU with that shape."""
    shape = 0, 0, target[2] - target[0], target[3] - target[1]
    anchors = (anchor for grid in create_grids(objective) for anchor in grid.anchors)
    ious = {anchor: compute_iou(shape, (0, 0, *anchor)) for anchor in anchors}
    return {a: ious[a] for a in sorted(ious, key=ious.get, reverse=True)[: objective.anchors]}


def assign_targets(raw, targets, objective):
    """Return `Backend.assign_targets`, computed one prediction at a time."""
    matched_indices, objectness = np.full(raw.shape[:2], -1), np.zeros(raw.shape[:2])
    for image, rows in enumerate(targets.tolist()):
        anchor_ious = {i: select_anchors(t, objective) for i, t in enumerate(rows) if t[4] >= 0}
        for index, (*cell, anchor) in enumerate(list_cells(objective)):
            box, scores = decode_box(raw[image, index].tolist(), *cell, anchor), {}
            for i, ious in anchor_ious.items():
                if compute_iou(box, rows[i]) > objective.ignore:
                    objectness[image, index] = -1
                if anchor in ious:
                    gaps = [offset - 0.5 for offset in compute_cell_offsets(rows[i], *cell)]
                    if all(-objective.cells / 2 <= gap < objective.cells / 2 for gap in gaps):
                        scores[i] = ious[anchor] / (1 + math.hypot(*gaps) ** 2)
            if scores:
                matched_indices[image, index] = best = max(scores, key=scores.get)
                objectness[image, index] = compute_iou(box, rows[best]) if objective.graded else 1
    return matched_indices, objectness


def compute_loss(torch, raw, targets, matched_indices, objectness, objective):
    """Return `Backend.detection_loss` of the PyTorch tensor `raw`, computed one match at a time."""

    def compute_bce(logits, labels):
        labels = torch.as_tensor(labels, dtype=raw.dtype)
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")

    total = compute_bce(raw[..., 4][objectness >= 0], objectness[objectness >= 0])
    cells = list_cells(objective)
    for image, index in np.argwhere(matched_indices >= 0):
        values, target = raw[image, index], targets[image, matched_indices[image, index]].tolist()
        *cell, anchor = cells[index]
        total = total + compute_bce(values[5:], np.arange(CLASSES) == target[4])
        if objective.overlap_weight:
            box = decode_box(values, *cell, anchor, exp=torch.exp)
            total = total + objective.overlap_weight * (1 - compute_giou(box, target))
            continue
        center_loss = compute_bce(values[:2], compute_cell_offsets(target, *cell))
        log_sizes = (math.log((target[i + 2] - target[i]) / anchor[i]) for i in range(2))
        error = sum((values[2 + i] - log_size) ** 2 for i, log_size in enumerate(log_sizes))
        total = total + (2 - compute_area(target) / (WIDTH * HEIGHT)) * (center_loss + error / 2)
    return total
