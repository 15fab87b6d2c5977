"""A detector's loss and decoding in PyTorch, with static shapes so that a CUDA graph holds them."""

import torch
from torch import Tensor
from torch.nn import functional

from scratchnet.backends.detection import MAX_LOG_SCALE, Objective, Priors


def decode_boxes(raw: Tensor, table: Tensor) -> Tensor:
    """Return [..., 4]: x1, y1, x2, y2 of predictions `raw`, given their rows of `Priors.table`."""
    centers = table[..., :2] + (raw[..., :2].sigmoid() - 0.5) * table[..., 4:5]
    half_sizes = table[..., 2:4] / 2 * raw[..., 2:4].clamp(max=MAX_LOG_SCALE).exp()
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def select_candidates(raw: Tensor, table: Tensor, count: int) -> Tensor:
    """Return the `count` best of one image's predictions `raw` [P, 5 + K]: box, score, class."""
    class_logits, labels = raw[:, 5:].float().max(1)
    scores, indices = (raw[:, 4].float().sigmoid() * class_logits.sigmoid()).topk(count)
    boxes = decode_boxes(raw[indices].float(), table[indices])
    return torch.cat([boxes, scores[:, None], labels[indices, None].float()], 1)


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]  # the gradient of `prod` synchronizes


def _compute_iou_and_giou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    (a_min, a_max), (b_min, b_max) = a.split(2, -1), b.split(2, -1)
    intersection = _compute_area((a_max.minimum(b_max) - a_min.maximum(b_min)).clamp(min=0))
    hull = _compute_area(a_max.maximum(b_max) - a_min.minimum(b_min)) + 1e-9
    union = _compute_area(a_max - a_min) + _compute_area(b_max - b_min) - intersection + 1e-9
    return intersection / union, intersection / union - 1 + union / hull


def match_targets(targets: Tensor, priors: Priors, objective: Objective) -> tuple[Tensor, Tensor]:
    """Return each target's candidate predictions [N, T, K], and which are matched."""
    centers = (targets[..., :2] + targets[..., 2:4]) / 2
    sizes, cells = (targets[..., 2:4] - targets[..., :2])[:, :, None], objective.cells
    intersections = _compute_area(sizes.minimum(priors.anchors))
    ious = intersections / (_compute_area(sizes) + _compute_area(priors.anchors) - intersections)
    ious, anchors = ious.topk(objective.anchors)
    layout = priors.anchor_layout[anchors][..., None, :]
    stride, columns, rows, first_index, anchor_count = layout.unbind(-1)
    x, y = (centers[..., axis, None, None] / stride for axis in range(2))
    offsets = torch.arange(cells**2, device=targets.device)
    column = (x - (cells - 1) / 2).floor() + offsets % cells
    row = (y - (cells - 1) / 2).floor() + offsets // cells
    is_valid = (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
    is_valid = is_valid & (targets[..., 4, None, None] >= 0)
    qualities = ious[..., None] / (1 + (column + 0.5 - x) ** 2 + (row + 0.5 - y) ** 2)
    indices = ((first_index + (row * columns + column).long() * anchor_count) * is_valid).flatten(1)
    qualities = torch.where(is_valid, qualities, -1).flatten(1)
    best = qualities.new_zeros(len(targets), len(priors.table))
    best = best.scatter_reduce(1, indices, qualities, "amax")
    shape = *targets.shape[:2], -1
    return indices.view(shape), (qualities == best.gather(1, indices)).view(shape)


def compute_yolo_loss(raw: Tensor, targets: Tensor, priors: Priors, objective: Objective) -> Tensor:
    """`YoloLoss` for the default objective: GIoU, objectness graded by IoU, and nothing ignored."""
    indices, is_matched = match_targets(targets, priors, objective)
    flat_indices = indices.flatten(1)
    matched = raw.gather(1, flat_indices[..., None].expand(-1, -1, raw.shape[2]))
    matched = matched.float().view(*indices.shape, -1)
    boxes = decode_boxes(matched, priors.table[indices])
    iou, giou = _compute_iou_and_giou(boxes, targets[:, :, None, :4])
    one_hot = targets[:, :, None, 4:] == torch.arange(raw.shape[2] - 5, device=raw.device)
    class_loss = functional.binary_cross_entropy_with_logits(
        matched[..., 5:], one_hot.float().expand_as(matched[..., 5:]), reduction="none"
    )
    # The objectness loss is softplus(logit) − logit · target, and only matches have a target.
    match_loss = class_loss.sum(-1) + objective.overlap_weight * (1 - giou)
    match_loss = match_loss - matched[..., 4] * iou.detach()
    total = functional.softplus(raw[..., 4].float()).sum() + (match_loss * is_matched).sum()
    return total / (len(raw) * objective.anchors * objective.cells**2)
