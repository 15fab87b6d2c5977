"""Losses, as functions. Classes are on the last axis, and every loss is float32 or wider.

`reduction` is "mean", "sum" or "none".
"""

import math
import warnings

import numpy as np

from scratchnet.nn.functional.dense import cosine_similarity, pairwise_distance
from scratchnet.ops import activation, loss
from scratchnet.tensor import Tensor, apply, promote_to_float, to_python_scalar, widen_to_float32
from scratchnet.tensor.conversion import cast_if_needed
from scratchnet.tensor.indexing import where

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss",
    "cross_entropy", "huber_loss", "kl_div", "l1_loss", "margin_ranking_loss", "mse_loss",
    "nll_loss", "smooth_l1_loss", "triplet_margin_loss",
]  # fmt: skip

type Target = Tensor | np.ndarray


def cross_entropy(
    input: Tensor,
    target: Target,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the softmax cross-entropy loss.

    Args:
        input: Logits [..., K], such as [N, K] or [N, H, W, K].
        target: Class indices [...] or probabilities [..., K]. An index outside 0..K−1 gives a loss
            of NaN, because checking it would synchronize a GPU.
        weight: A factor [K] for each class. The mean is then weighted by the indices' classes.
        ignore_index: An index that adds nothing to the loss, and doesn't count in the mean.
        reduction: "mean", "sum", or "none" for losses [...].
        label_smoothing: The weight, from 0 to 1, of a uniform distribution mixed into `target`.
    """
    target, smoothing = _to_tensor(target, input), to_python_scalar(label_smoothing)
    are_labels = _check_class_shapes(input, target, weight)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {smoothing}")
    if ignore_index >= 0 and not are_labels:
        raise ValueError(f"{ignore_index=} needs class indices, got {target.dtype} probabilities")
    class_count = input.shape[-1]
    if reduction == "mean" and (weight is None or not weight.requires_grad):
        input = promote_to_float(input) if weight is None else widen_to_float32(input)
        weight = weight if weight is None else cast_if_needed(weight, input.dtype)
        if input.ndim != 2:
            input = input.reshape(-1, class_count)
            target = target.reshape(-1 if are_labels else input.shape)
        return apply(loss.CrossEntropy(smoothing, ignore_index), input, target, weight)
    log_probs = widen_to_float32(input).log_softmax(-1)
    if are_labels:
        return _compute_nll(log_probs, target, weight, ignore_index, reduction, smoothing)
    target = target * (1 - smoothing) + smoothing / class_count
    terms = _multiply(where(target == 0, 0.0, log_probs) * target, weight)  # a masked logit is −∞
    return _reduce(-terms.sum(-1), reduction)


def nll_loss(
    input: Tensor,
    target: Target,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Return −input[target] for log-probabilities [..., K]. See `cross_entropy`."""
    if not _check_class_shapes(input, target := _to_tensor(target, input), weight):
        raise ValueError(f"nll_loss: expected integer targets, got {target.dtype}")
    return _compute_nll(widen_to_float32(input), target, weight, ignore_index, reduction)


def _check_class_shapes(input: Tensor, target: Tensor, weight: object) -> bool:
    """Validate the arguments of a classification loss. Return whether `target` holds indices."""
    are_labels = target.dtype.kind in "iu"
    if not input.ndim or target.shape != (input.shape[:-1] if are_labels else input.shape):
        raise ValueError(
            "expected input [N, ..., K], with classes last, and integer targets [N, ...] or "
            f"probabilities [N, ..., K], got {input.shape} with {target.dtype} of shape "
            f"{target.shape}"
        )
    if not isinstance(weight, Tensor | None):
        raise TypeError(
            f"weight must be a tensor [K], got {weight!r}; pass label_smoothing by its keyword"
        )
    if weight is not None and weight.shape != input.shape[-1:]:
        raise ValueError(f"expected weight.shape == {input.shape[-1:]}, got {weight.shape}")
    return are_labels


def _compute_nll(
    log_probs: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0,
) -> Tensor:
    """Return the reduced negative log-likelihood of `labels`, with label smoothing."""
    class_count, labels = log_probs.shape[-1], cast_if_needed(labels, np.int64)
    indices, is_kept = labels.clamp(0, class_count - 1), labels != ignore_index
    factors = _multiply(
        is_kept.astype(log_probs.dtype), weight if weight is None else weight[indices]
    )
    factors = factors.masked_fill(is_kept & (indices != labels), math.nan)
    losses = log_probs.gather(-1, indices.unsqueeze(-1)).squeeze(-1) * factors
    if smoothing:
        uniform = _multiply(log_probs, weight).sum(-1)
        losses = losses * (1 - smoothing) + uniform * (smoothing / class_count)
    losses = where(is_kept, -losses, 0.0)
    return losses.sum() / factors.sum() if reduction == "mean" else _reduce(losses, reduction)


def binary_cross_entropy(
    input: Tensor, target: Target, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Return −weight · (t · log p + (1 − t) · log(1 − p)), for probabilities p = `input`.

    Each logarithm is at least −100, and a probability outside [0, 1] gives NaN.
    """
    losses = apply(loss.BinaryCrossEntropy(), *_match_binary(input, target))
    return _reduce(_multiply(losses, weight), reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Target,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Return `binary_cross_entropy` of sigmoid(`input`), without overflow.

    `pos_weight` multiplies the positive term. It and `weight` broadcast, so [K] is for each class.
    """
    logits, target = _match_binary(input, target)
    factor = None if pos_weight is None else (pos_weight - 1) * target + 1
    losses = (1 - target) * logits - _multiply(apply(activation.LogSigmoid(), logits), factor)
    return _reduce(_multiply(losses, weight), reduction)


def _match_binary(input: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    """Return both in one float dtype. Raise ValueError unless they have one shape."""
    input, target = widen_to_float32(input), _to_tensor(target, input)
    if input.shape != target.shape:
        raise ValueError(f"expected target.shape == {input.shape}, got {target.shape}")
    return input, cast_if_needed(target, input.dtype)


def kl_div(
    input: Tensor, target: Target, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """Return target · (log target − input), for log-probabilities `input`.

    The reduction "batchmean", which divides the sum by N, gives the Kullback–Leibler divergence.
    With `log_target`, `target` holds logarithms too.
    """
    input, target = widen_to_float32(input), widen_to_float32(_to_tensor(target, input))
    if log_target:
        losses = target.exp() * (target - input)
    else:
        losses = target * (target.masked_fill(target == 0, 1).log() - input)
    if reduction == "batchmean":
        return losses.mean(0).sum() if losses.ndim else losses
    return _reduce(losses, reduction)


def mse_loss(
    input: Tensor, target: Target, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """Return (input − target)². `weight`, of the same shape, makes the mean a weighted one."""
    errors = _subtract(input, target)
    return _reduce_weighted(errors * errors, weight, reduction)


def l1_loss(
    input: Tensor, target: Target, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """Return |input − target|. See `mse_loss`."""
    return _reduce_weighted(_subtract(input, target).abs(), weight, reduction)


def huber_loss(
    input: Tensor, target: Target, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Return e² / 2 for errors e up to `delta`, and delta · (|e| − delta / 2) beyond."""
    if delta <= 0:
        raise ValueError(f"huber_loss: delta must be positive, got {delta}")
    return _reduce(_compute_huber(_subtract(input, target), delta), reduction)


def smooth_l1_loss(
    input: Tensor, target: Target, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """Return `huber_loss` at `beta`, divided by `beta`. At 0 it is `l1_loss`."""
    if beta < 0:
        raise ValueError(f"smooth_l1_loss: beta can't be negative, got {beta}")
    errors = _subtract(input, target)
    return _reduce(_compute_huber(errors, beta) / beta if beta else errors.abs(), reduction)


def _compute_huber(errors: Tensor, delta: float) -> Tensor:
    slopes = errors.clamp(-delta, delta)
    return slopes * (errors - slopes * 0.5)


def _subtract(input: Tensor, target: Target) -> Tensor:
    """Return input − target, with a warning if it broadcasts, which is usually a mistake."""
    input, target = widen_to_float32(input), _to_tensor(target, input)
    if input.shape != target.shape:
        message = f"a target of shape {target.shape} broadcasts against an input of {input.shape}"
        warnings.warn(message, stacklevel=3)
    return input - cast_if_needed(target, input.dtype)


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Target, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """Return max(0, margin − target · (input1 − input2)), for a `target` of 1 or −1."""
    differences = widen_to_float32(input1) - input2
    signs = cast_if_needed(_to_tensor(target, input1), differences.dtype)
    return _reduce((margin - signs * differences).clamp(min=0), reduction)


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Target, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """Return 1 − cos where `target` [N] is 1, and max(0, cos − margin) where it is −1.

    cos is the cosine similarity of the rows of the inputs [N, D].
    """
    cosines, target = (
        cosine_similarity(widen_to_float32(input1), input2),
        _to_tensor(target, input1),
    )
    if target.shape != cosines.shape:
        raise ValueError(f"expected target.shape == {cosines.shape}, got {target.shape}")
    negatives = where(target == -1, (cosines - margin).clamp(min=0), 0.0)
    return _reduce(where(target == 1, 1 - cosines, negatives), reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Return max(0, d(anchor, positive) − d(anchor, negative) + margin), for rows [N, D].

    d is `pairwise_distance`. With `swap`, d(positive, negative) is used where it is smaller.
    """
    anchor = widen_to_float32(anchor)
    near, far = (pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    far = far.minimum(pairwise_distance(positive, negative, p, eps)) if swap else far
    return _reduce((near - far + margin).clamp(min=0), reduction)


def _to_tensor(target: Target, input: Tensor) -> Tensor:
    return target if isinstance(target, Tensor) else Tensor(target, backend=input.backend)


def _multiply(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * cast_if_needed(weight, x.dtype)


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _reduce_weighted(losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    """Reduce weight · losses, and divide a mean by that of `weight`."""
    if weight is not None and weight.shape != losses.shape:
        raise ValueError(f"expected weight.shape == {losses.shape}, got {weight.shape}")
    result = _reduce(_multiply(losses, weight), reduction)
    return result / weight.mean() if weight is not None and reduction == "mean" else result
