"""Inference of a pre-norm transformer block, with two parallel loops and four GEMMs in each thread.

As in Megatron-LM (Shoeybi et al., 2019), a branch is split into *shards* of heads or hidden units.
A shard's activations stay in one core's cache, each weight is read once, and only the shards'
outputs are summed. In a batch each thread takes whole sequences instead.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scratchnet.backends.cpu.allocator import empty, get_scratch
from scratchnet.backends.cpu.attention import Attention
from scratchnet.backends.cpu.linear import apply_epilogue
from scratchnet.backends.cpu.normalization import normalize_rows
from scratchnet.backends.cpu.parallel import parallel_for, parallel_map, split_range
from scratchnet.backends.portable.transformer import AffineParams, EncoderBlockParams
from scratchnet.backends.types import Array

MAX_SHARD_HEADS = 6  # each further shard packs the tokens again, and adds an output to the sum
MAX_GROUP_TOKENS = 600  # of the sequences in one GEMM, which amortize packing its weight


class Shard(NamedTuple):
    """Part of a branch. The weights are column-major, from which BLAS packs them faster."""

    input_weight: Array  # [width + 1, units], whose last row is the bias
    output_weight: Array  # [units, width], or a third of the units in attention


def _create_shard(first: AffineParams, second: AffineParams, units: slice) -> Shard:
    """Return the `units` that `second` reads, with each projection of them that `first` has."""
    (weight, bias), unit_count = first, len(second[0])
    width, projection_count = len(weight), weight.shape[1] // unit_count
    columns = np.empty((projection_count, units.stop - units.start, width + 1), np.float32)
    columns[..., :width] = weight.T.reshape(-1, unit_count, width)[:, units]
    columns[..., width] = bias.reshape(-1, unit_count)[:, units]
    return Shard(columns.reshape(-1, width + 1).T, np.asfortranarray(second[0][units]))


class EncoderBlock:
    """The function of float32 tokens [N, L, width] that `Backend.fold_encoder_block` returns."""

    def __init__(self, params: EncoderBlockParams) -> None:
        self.params, self.head_size = params, len(params.qkv[0]) // params.head_count

    @functools.cached_property
    def shards(self) -> tuple[list[Shard], list[Shard]]:
        """Those of attention and those of the MLP, made on first use."""
        params, size, hidden_width = self.params, self.head_size, len(self.params.fc2[0])
        groups = split_range(params.head_count, MAX_SHARD_HEADS)
        channels = [slice(heads.start * size, heads.stop * size) for heads in groups]
        hidden_units = split_range(hidden_width, -(-hidden_width // len(groups)))
        return (
            parallel_map(functools.partial(_create_shard, params.qkv, params.projection), channels),
            parallel_map(functools.partial(_create_shard, params.fc1, params.fc2), hidden_units),
        )

    def __call__(self, x: Array) -> Array:
        params, (attention_shards, mlp_shards), y = self.params, self.shards, empty(x.shape)
        batch_size, length, width = x.shape
        attend = functools.partial(self._attend, length)

        def transform(sequences: slice) -> None:
            tokens, out = x[sequences].reshape(-1, width), y[sequences].reshape(-1, width)
            self._add_branch(tokens, attention_shards, attend, params.projection[1], out)
            self._add_branch(out, mlp_shards, self._activate, params.fc2[1], out)

        if even_count := batch_size - batch_size % 2:
            parallel_for(transform, split_range(even_count, MAX_GROUP_TOKENS // length))
        if even_count < batch_size:  # the only item of its loop, so its shards get the threads
            parallel_for(transform, [slice(even_count, batch_size)])
        return y

    def _add_branch(
        self,
        x: Array,
        shards: list[Shard],
        compute_units: Callable[[Array, Array], Array],
        bias: Array,
        out: Array,
    ) -> None:
        """Write `x` [R, width] plus a branch to `out`, which may be `x`.

        `compute_units(normalized, input_weight)` returns what a shard's `output_weight` multiplies.
        """
        row_count, width = x.shape
        normalized = get_scratch("normalized", (row_count, width + 1))
        normalize_rows(x, self.params.eps, normalized[:, :width])
        normalized[:, width] = 1
        terms = get_scratch("shard_outputs", (len(shards), row_count, width))

        def run_shard(index: int) -> None:
            input_weight, output_weight = shards[index]
            term = np.matmul(compute_units(normalized, input_weight), output_weight, terms[index])
            if index == 0:  # which starts first
                term += bias
                term += x

        parallel_for(run_shard, range(len(shards)))
        total = terms[0]
        for term in terms[1:]:
            total = np.add(total, term, out)
        if total is not out:
            np.copyto(out, total)

    def _attend(self, length: int, x: Array, weight: Array) -> Array:
        """Return self-attention [R, units] within each `length` rows of `x`."""
        qkv = np.matmul(x, weight, get_scratch("units", (len(x), weight.shape[1])))
        heads = qkv.reshape(len(x) // length, length, 3, -1, self.head_size)
        query, key, value = heads.transpose(2, 0, 3, 1, 4)
        y = Attention(query, key, value, None, False, self.head_size**-0.5, is_shard=True).forward()
        return y.swapaxes(1, 2).reshape(len(x), -1)

    def _activate(self, x: Array, weight: Array) -> Array:
        """Return the MLP's hidden units [R, units]."""
        hidden = np.matmul(x, weight, get_scratch("units", (len(x), weight.shape[1])))
        apply_epilogue(hidden, None, self.params.activation, None, hidden)
        return hidden
