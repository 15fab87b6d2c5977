"""`Embedding`, a trainable lookup table."""

import numpy as np

from scratchnet.nn import functional, init
from scratchnet.nn.functional.dense import resolve_padding_index
from scratchnet.nn.module import Module, Parameter
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor

__all__ = ["Embedding"]


@stored_as("Embedding")
class Embedding(Module):
    """Map integers [...] to their rows [..., embedding_dim] of `weight`, initially standard normal.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The length of a row.
        padding_idx: A row that starts as zeros and gets no gradient.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = resolve_padding_index(padding_idx, num_embeddings)
        self.weight = init.normal_(Parameter(np.zeros((num_embeddings, embedding_dim), np.float32)))
        if padding_idx is not None and not init.is_skipped():
            self.weight.data[padding_idx] = 0

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None
    ) -> "Embedding":
        """Return a layer with a copy of `embeddings` [num_embeddings, embedding_dim]."""
        row_count, row_length = embeddings.shape
        with init.skip_init():
            layer = cls(row_count, row_length, padding_idx)
        layer.weight = Parameter(embeddings.data.copy(), backend=embeddings.backend)
        layer.weight.requires_grad = not freeze
        return layer

    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding(input, self.weight, self.padding_idx)
