"""Scaled dot-product attention in float32, on blocks of queries whose scores stay in cache.

The scores are never stored whole: as in FlashAttention, the backward pass recomputes them. They
take as few passes as possible: the scale is folded into the queries, the row sums are a GEMV, and
the output is normalized instead of the weights.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scratchnet.backends.cpu.activation import select_exponential, split_equally, split_if_longer
from scratchnet.backends.cpu.allocator import CACHE_LINE_BYTES, empty, get_scratch
from scratchnet.backends.cpu.elementwise import clamp_min, get_constant_vector
from scratchnet.backends.cpu.linear import gemm_rows
from scratchnet.backends.cpu.parallel import parallel_for, split_range
from scratchnet.backends.types import Array

type Heads = tuple[slice, slice]  # of the batch, and of each example's heads

# Scores in one task. Fewer would stay in L2, but threads would lose more by waiting for the GIL.
GROUP_SCORES = 1 << 18  # of several heads, or of a causal block, which skips its hidden keys
BLOCK_SCORES = 1 << 20  # of one head
MIN_PARALLEL_SCORES = 1 << 17
MIN_BLOCK_QUERIES = 48
MIN_PADDED_LENGTH = 128
MAX_UNSHIFTED_SCORE = 40.0  # e^±40 leaves a factor of 1e20 of float32's range for values and sums
MIN_SHIFTED_SCORE = -60.0  # a lower one is negligible, and could give a slow subnormal weight


def compute_row_maxima(x: Array) -> Array:
    """Return the maxima [..., 1] of contiguous `x`. `max` has more overhead for each row."""
    starts = np.arange(0, x.size, x.shape[-1])
    return np.maximum.reduceat(x.reshape(-1), starts).reshape(*x.shape[:-1], 1)


def sum_rows(x: Array) -> Array:
    """Return the sums [..., 1] along the last axis of `x`, whose rows are evenly spaced."""
    sums = x.reshape(-1, x.shape[-1]) @ get_constant_vector(x.shape[-1], 1)
    return sums.reshape(*x.shape[:-1], 1)


def exponentiate_scores(
    scores: Array, exp: Callable[..., Array], unit: float, is_masked: bool
) -> None:
    """Overwrite contiguous `scores` with weights that are proportional to each row's softmax.

    `exp(unit · x)` is eˣ, and `scores` are multiplied by `unit` already. If `is_masked`, a score of
    −∞ gives exactly 0. Rows are shifted by their maxima only if some score requires it.
    """
    limit, floor = MAX_UNSHIFTED_SCORE * unit, MIN_SHIFTED_SCORE * unit
    if not is_masked and scores.max() <= limit and scores.min() >= -limit:
        exp(scores, scores)
        return
    maxima = compute_row_maxima(scores)
    if is_masked:
        maxima[maxima == -math.inf] = 0
    scores -= maxima
    exp(clamp_min(scores, floor, scores), scores)
    if is_masked:
        scores -= exp(np.full(1, floor, np.float32))


class Attention(NamedTuple):
    """One call's arguments, as in `Backend.attention`, except that `mask` is additive."""

    query: Array
    key: Array
    value: Array
    mask: Array | None  # [B, H, L, S], usually a broadcast view
    is_causal: bool
    scale: float
    is_shard: bool = False  # whether other threads are busy, so that only the cache limits a task

    def forward(self) -> Array:
        """Return the output, as a view [B, H, L, V] of [B, L, H, V]."""
        y = _allocate_heads((*self.query.shape[:3], self.value.shape[3]))

        def attend(heads: Heads) -> None:
            keys = _transpose_padded("transposed_keys", self.key[heads])
            values = _copy_to("values", self.value[heads])

            def attend_block(rows: slice) -> None:
                weights, key_count, inverse_sums = self._compute_weights(heads, rows, keys)
                out = y[*heads, rows]
                product = get_scratch("product", out.shape)
                gemm_rows(weights[..., :key_count], values[:, :, :key_count], product)
                np.multiply(product, inverse_sums, out)

            parallel_for(attend_block, self._split_queries())

        parallel_for(attend, self._split_heads())
        return y

    def backward(self, y: Array, grad: Array) -> tuple[Array, Array, Array]:
        """Return the gradients of the query, key and value, given the output `y` and its `grad`."""
        grad_query, grad_key, grad_value = (_allocate_heads(x.shape) for x in self[:3])

        def backpropagate(heads: Heads) -> None:
            keys = _copy_to("keys", self.key[heads])
            transposed_keys = _transpose_padded("transposed_keys", keys)
            transposed_values = _transpose_padded("values", self.value[heads])
            transposed_values *= self.scale
            for rows in reversed(self._split_queries()):  # the last block sees the most keys
                block, is_first = (*heads, rows), rows.stop == y.shape[2]
                weights, key_count, inverse_sums = self._compute_weights(
                    heads, rows, transposed_keys
                )
                grad_product = _copy_to("product", grad[block], inverse_sums)
                _add_product(weights[..., :key_count], grad_product, grad_value[heads], is_first)
                grad_scores = get_scratch("grad_scores", weights.shape)
                gemm_rows(grad_product, transposed_values[..., : weights.shape[3]], grad_scores)
                grad_scores -= np.vecdot(grad_product, y[block])[..., None] * self.scale
                grad_scores *= weights
                grad_scores = grad_scores[..., :key_count]
                gemm_rows(grad_scores, keys[:, :, :key_count], grad_query[block])
                queries = _copy_to("product", self.query[block])
                _add_product(grad_scores, queries, grad_key[heads], is_first)

        parallel_for(backpropagate, self._split_heads())
        return grad_query, grad_key, grad_value

    def _split_heads(self) -> list[Heads]:
        """Return groups of heads that have about `GROUP_SCORES` scores, or one head each."""
        batch_size, head_count, query_count, _ = self.query.shape
        head_scores, everything = query_count * self.key.shape[2], slice(None)
        max_unsplit_scores = GROUP_SCORES if self.is_shard else MIN_PARALLEL_SCORES
        if batch_size * head_count * head_scores < max_unsplit_scores:
            return [(everything, everything)]
        group_size = GROUP_SCORES // head_scores
        if group_size >= head_count and batch_size > 1:
            return [
                (part, everything) for part in split_range(batch_size, group_size // head_count)
            ]
        groups = split_equally(head_count, group_size)
        return [(slice(index, index + 1), part) for index in range(batch_size) for part in groups]

    def _split_queries(self) -> list[slice]:
        """Return blocks of a head's queries whose scores fit in cache."""
        score_count = GROUP_SCORES if self.is_causal else BLOCK_SCORES
        size = max(score_count // self.key.shape[2], MIN_BLOCK_QUERIES)
        return split_if_longer(self.query.shape[2], size)

    def _compute_weights(self, heads: Heads, rows: slice, keys: Array) -> tuple[Array, int, Array]:
        """Compute the unnormalized weights of the queries `rows`, for `keys` [..., E, padded S].

        Return them with padded rows, the number of keys, and the inverses of the rows' sums. The
        keys that causality hides from all of `rows` are omitted.
        """
        key_count = min(self.key.shape[2], rows.stop) if self.is_causal else self.key.shape[2]
        keys = keys[..., : _pad_length(key_count)]
        exp, unit = select_exponential() if self.mask is None else (np.exp, 1.0)
        queries = _copy_to("product", self.query[*heads, rows], self.scale * unit)
        padded = get_scratch("scores", (*queries.shape[:3], keys.shape[3]))
        scores = gemm_rows(queries, keys, padded)[..., :key_count]
        if is_masked := self.mask is not None or self.is_causal:
            padded[..., key_count:] = -math.inf
        if self.mask is not None:
            scores += self.mask[*heads, rows, :key_count]
        if self.is_causal:
            diagonal = scores[..., rows.start :]
            np.copyto(diagonal, -math.inf, where=~np.tri(*diagonal.shape[2:], dtype=np.bool))
        exponentiate_scores(padded, exp, unit, is_masked)
        sums = sum_rows(scores)
        return padded, key_count, 1 / (np.where(sums == 0, math.inf, sums) if is_masked else sums)


def _pad_length(length: int) -> int:
    """Round a long row up to whole cache lines, which GEMM reads and writes a third faster."""
    return length if length < MIN_PADDED_LENGTH else length + -length % (CACHE_LINE_BYTES // 4)


def _transpose_padded(slot: str, x: Array) -> Array:
    """Return `x` [B, H, S, E] as [B, H, E, padded S] in the scratch buffer `slot`.

    The padding repeats the first key, so it doesn't change the range of any row's scores.
    """
    length = x.shape[2]
    padded = get_scratch(slot, (*x.shape[:2], x.shape[3], _pad_length(length)))
    padded[..., :length] = x.swapaxes(2, 3)
    padded[..., length:] = x[:, :, 0, :, None]
    return padded


def _allocate_heads(shape: tuple[int, ...]) -> Array:
    """Return an uninitialized view of `shape` [B, H, L, E] that is contiguous as [B, L, H, E]."""
    batch_size, head_count, length, size = shape
    return empty((batch_size, length, head_count, size)).swapaxes(1, 2)


def _copy_to(slot: str, x: Array, factor: Array | float | None = None) -> Array:
    """Return `x`, times `factor` if given, in the contiguous scratch buffer `slot`."""
    copy = get_scratch(slot, x.shape)
    np.copyto(copy, x)
    if factor is not None:
        copy *= factor
    return copy


def _add_product(a: Array, b: Array, total: Array, is_first: bool) -> None:
    """Add `a`ᵀ @ `b` to the first rows of `total` [B, H, S, E], which is zero if `is_first`."""
    rows = total[:, :, : a.shape[3]]
    if is_first:
        gemm_rows(a.swapaxes(2, 3), b, rows)
        total[:, :, a.shape[3] :] = 0
    else:
        rows += gemm_rows(a.swapaxes(2, 3), b, get_scratch("temp", rows.shape))
