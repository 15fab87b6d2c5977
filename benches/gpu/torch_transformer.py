"""Our vision transformer in PyTorch, with the same weights and PyTorch's fused attention."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benches.torch_reference import convert_to_torch
from scratchnet import nn
from scratchnet.models.dinov2 import Dinov2
from scratchnet.models.vit import TransformerBlock


def create_parameter(array: np.ndarray) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.tensor(array))


def convert_norm(norm: nn.LayerNorm, width: int) -> torch.nn.LayerNorm:
    """Return `norm` in PyTorch. After `nn.fold` it may have no weight and bias."""
    module = torch.nn.LayerNorm(width, norm.eps, elementwise_affine=False)
    if norm.weight is not None:
        module.weight, module.bias = (create_parameter(p.numpy()) for p in (norm.weight, norm.bias))
    return module


class TorchBlock(torch.nn.Module):
    """A `TransformerBlock` with GELU."""

    def __init__(self, block: TransformerBlock, width: int) -> None:
        super().__init__()
        layers = block.qkv, block.projection, block.mlp.fc1, block.mlp.fc2
        self.qkv, self.projection, self.fc1, self.fc2 = map(convert_to_torch, layers)
        self.norm1, self.norm2 = convert_norm(block.norm1, width), convert_norm(block.norm2, width)
        self.scales = torch.nn.ParameterList(create_parameter(s.numpy()) for s in block.scales)
        self.head_count = block.head_count

    def forward(self, x: Tensor, query_count: int | None = None) -> Tensor:
        """Return the first `query_count` new tokens, by default all."""
        heads = self.qkv(self.norm1(x)).unflatten(2, (3, self.head_count, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        if query_count:
            x, query = x[:, :query_count], query[:, :, :query_count]
        attended = functional.scaled_dot_product_attention(query, key, value)
        x = x + self._scale(0, self.projection(attended.transpose(1, 2).flatten(2)))
        return x + self._scale(1, self.fc2(functional.gelu(self.fc1(self.norm2(x)))))

    def _scale(self, index: int, x: Tensor) -> Tensor:
        return x * self.scales[index] if self.scales else x


class TorchDinov2(torch.nn.Module):
    """Images [N, 3, side, side] to class tokens. As in ours, the last block computes only those."""

    def __init__(self, model: Dinov2) -> None:
        super().__init__()
        embedding, encoder = model.embedding, model.encoder
        self.embedding = convert_to_torch(nn.Sequential(embedding.normalize, embedding.projection))
        positions = embedding.resized_positions
        positions = embedding.positions if positions is None else positions
        self.positions = create_parameter(positions.numpy().reshape(1, -1, model.width))
        self.class_token = create_parameter((model.class_token + model.class_position).numpy())
        self.blocks = torch.nn.ModuleList(TorchBlock(b, model.width) for b in encoder.blocks)
        self.norm = convert_norm(encoder.norm, model.width)

    def forward(self, x: Tensor) -> Tensor:
        patches = self.embedding(x).flatten(2).transpose(1, 2) + self.positions
        x = torch.cat([self.class_token.expand(len(x), 1, -1), patches], 1)
        for block in self.blocks[:-1]:
            x = block(x)
        return self.norm(self.blocks[-1](x, 1))[:, 0]


def convert_classifier(network: nn.Sequential) -> torch.nn.Module:
    """Return a `Dinov2` and its linear head in PyTorch."""
    backbone, head = network.layers
    return torch.nn.Sequential(TorchDinov2(backbone), convert_to_torch(head))
