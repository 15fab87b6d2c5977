"""Attention gates for residual blocks: squeeze-and-excitation (SE) and CBAM.

`gate(x, residual)` is relu(x · attention + residual). A new gate multiplies every value by
`initial_share`, whatever its input, so it can be inserted into a trained network.
"""

from scratchnet.errors import reject_attributes
from scratchnet.nn import init
from scratchnet.nn.conv import ConvNorm
from scratchnet.nn.dense import Linear
from scratchnet.nn.module import Module
from scratchnet.ops.activation import SigmoidGate
from scratchnet.ops.pooling import GlobalPool
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, apply

__all__ = ["CBAM", "SqueezeExcite"]


@stored_as("SqueezeExcite", fc1="narrow", fc2="widen")
@reject_attributes(narrow="fc1", widen="fc2")
class SqueezeExcite(Module):
    """Channel attention from channel means, by an MLP of `channels / reduction` hidden units."""

    initial_share = 0.5

    def __init__(self, channels: int, reduction: int = 16) -> None:
        self.fc1 = Linear(channels, max(channels // reduction, 1))
        self.fc2 = Linear(max(channels // reduction, 1), channels)
        self.fc2.weight.data = init.create_constant(self.fc2.weight.shape, 0)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        """Return relu(x · attention + residual). Both inputs are [N, H, W, channels]."""
        return _apply_gate(x, self._compute_channel_logits(x, with_maximum=False), residual)

    def _compute_channel_logits(self, x: Tensor, *, with_maximum: bool) -> Tensor:
        """Return the MLP's output [N, 1, C] for the channel means, plus that for the maxima."""
        pooled = apply(GlobalPool(with_maximum=with_maximum), x.reshape(len(x), -1, x.shape[3]))
        return self.fc2(self.fc1(pooled).relu()).sum(1, keepdim=True)


@stored_as("CBAM")
class CBAM(SqueezeExcite):
    """Channel attention from channel means and maxima, then spatial attention by a 7×7 conv."""

    initial_share = 0.25

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__(channels, reduction)
        self.spatial = ConvNorm(2, 1, 7, negative_slope=1)
        self.spatial.norm.weight.data[...] = 0

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        x = _apply_gate(x, self._compute_channel_logits(x, with_maximum=True), None)
        pooled = apply(GlobalPool(with_maximum=True), x.reshape(-1, x.shape[3], 1))
        logits = self.spatial(pooled.reshape(*x.shape[:3], 2))
        return _apply_gate(x, logits.reshape(-1, 1, 1), residual)


def _apply_gate(x: Tensor, logits: Tensor, residual: Tensor | None) -> Tensor:
    """Return x · sigmoid(logits [outer, 1, inner]), or relu(that + residual), in x's shape."""
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"expected residual.shape == {x.shape}, got {residual.shape}")
    shape = len(logits), -1, logits.shape[2]
    residual = None if residual is None else residual.reshape(shape)
    return apply(SigmoidGate(), x.reshape(shape), logits, residual).reshape(x.shape)
