"""Cross-entropy of many rows, such as one for each pixel or token, in cache-sized chunks."""

import numpy as np

from scratchnet.backends.cpu.allocator import empty
from scratchnet.backends.cpu.parallel import parallel_rows
from scratchnet.backends.portable import Backend
from scratchnet.backends.types import Array, are_float32

MIN_LOGIT_COUNT = 1 << 14
MAX_NARROW_CLASSES = 48  # with so few, the inner loops are faster along the rows


class Loss(Backend):
    """The CPU's override of cross-entropy against class indices."""

    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        label_smoothing: float = 0,
        ignore_index: int = -100,
        weight: Array | None = None,
    ) -> tuple[Array, Array]:
        is_large = logits.size >= MIN_LOGIT_COUNT and are_float32(logits, weight)
        if is_large and targets.ndim == 1 and (weight is None or not label_smoothing):
            is_kept = targets != np.int64(ignore_index)
            labels = targets.astype(np.intp) * is_kept
            if 0 <= labels.min() <= labels.max() < logits.shape[1]:
                shares = is_kept.astype(np.float32) if weight is None else weight[labels] * is_kept
                if total := shares.sum():
                    return _compute_cross_entropy(logits, labels, shares / total, label_smoothing)
        return super().cross_entropy(logits, targets, label_smoothing, ignore_index, weight)


def _compute_cross_entropy(
    logits: Array, labels: Array, shares: Array, smoothing: float
) -> tuple[Array, Array]:
    """Return the sum of the rows' losses, weighted by `shares` [N], and its gradient."""
    class_count, losses, grad = logits.shape[1], empty(labels.shape), empty(logits.shape)
    is_narrow = class_count <= MAX_NARROW_CLASSES

    def compute_rows(logits: Array, labels: Array, scale: Array, losses: Array, out: Array) -> None:
        z, rows = np.array(logits, order="F" if is_narrow else "C"), np.arange(len(labels))
        flat, offsets = (
            z.ravel("K"),
            labels * len(z) + rows if is_narrow else rows * class_count + labels,
        )
        z -= z.max(1, keepdims=True)
        expected = flat[offsets]  # the mean of the shifted logits, under the smoothed target
        if smoothing:
            expected = expected * (1 - smoothing) + z.mean(1) * smoothing
        totals = np.exp(z, out=z).sum(1)
        np.subtract(np.log(totals), expected, out=losses)
        z *= (scale / totals)[:, None]
        flat[offsets] -= scale * (1 - smoothing)
        if smoothing:
            z -= (scale * (smoothing / class_count))[:, None]
        out[...] = z

    parallel_rows(compute_rows, logits, labels, shares, losses, grad)
    return (np.where(shares, losses, 0) * shares).sum(), grad
