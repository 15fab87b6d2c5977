"""The parts of a vision transformer (Dosovitskiy et al., 2021), which DINOv2 and SigLIP share."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from scratchnet import nn
from scratchnet.autograd import grad_enabled
from scratchnet.backends import Array, Backend
from scratchnet.backends.portable.transformer import EncoderBlockParams, FusedActivation
from scratchnet.models.backbone import Normalize
from scratchnet.nn import functional as F
from scratchnet.nn import init
from scratchnet.nn.tracing import active_trace
from scratchnet.nn.transformer import apply_linear
from scratchnet.nn.upsampling import MAX_IMAGE_SIDE
from scratchnet.ops.transformer import FoldedEncoderBlock
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, apply
from scratchnet.tensor.core import is_observed

MAX_DEPTH = 64  # blocks in a transformer


def check_sizes(width: int, head_count: int, *depths: int) -> None:
    """Raise ValueError unless a transformer of these sizes can be built."""
    if head_count < 1 or width % head_count:
        raise ValueError(f"{width=} must be divisible by {head_count=}")
    if not all(1 <= depth <= MAX_DEPTH for depth in depths):
        raise ValueError(f"expected 1 to {MAX_DEPTH} layers, got {', '.join(map(str, depths))}")


def check_image_sides(smaller: int, larger: int) -> None:
    """Raise ValueError unless two sides that a model's preprocessing uses are in this order."""
    if not 1 <= smaller <= larger <= MAX_IMAGE_SIDE:
        raise ValueError(f"expected image sides 1 <= {smaller} <= {larger} <= {MAX_IMAGE_SIDE}")


def create_embedding(*shape: int) -> nn.Parameter:
    """Return a learned token or a table of position embeddings, initially small."""
    return init.normal_(nn.Parameter(np.zeros(shape, np.float32)), std=0.02)


def stack_images(images: Sequence[Image.Image], backend: Backend) -> Tensor:
    """Convert RGB `images` of one size to [N, H, W, 3] in 0..1."""
    return Tensor(np.stack([*map(np.asarray, images)]) / np.float32(255), backend=backend)


def attend(query: Tensor, key: Tensor, value: Tensor, head_count: int) -> Tensor:
    """Apply multi-head attention from `query` [N, L, C] to `key` and `value` [N, S, C]."""
    query, key, value = (
        x.reshape(*x.shape[:2], head_count, x.shape[2] // head_count).permute(0, 2, 1, 3)
        for x in (query, key, value)
    )
    y = F.scaled_dot_product_attention(query, key, value).permute(0, 2, 1, 3)
    return y.reshape(*y.shape[:2], head_count * y.shape[3])


@stored_as("TransformerMlp")
class Mlp(nn.Module):
    """fc2(activation(fc1(x))) + residual, for x [..., width]."""

    def __init__(self, width: int, hidden_width: int, activation: FusedActivation) -> None:
        self.fc1, self.fc2 = nn.Linear(width, hidden_width), nn.Linear(hidden_width, width)
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return apply_linear(self.fc2, apply_linear(self.fc1, x, self.activation), None, residual)


@stored_as("TransformerBlock")
class TransformerBlock(nn.Module):
    """A pre-norm block of self-attention and an MLP, on tokens [N, L, width].

    With `layer_scale`, each branch is multiplied by a learned vector (Touvron et al., 2021).
    """

    _fused: "_FusedBlock | None" = None  # only in a folded copy

    def __init__(
        self,
        width: int,
        head_count: int,
        mlp_width: int,
        activation: FusedActivation,
        eps: float,
        layer_scale: bool = False,
    ) -> None:
        self.head_count = head_count
        self.norm1, self.qkv = nn.LayerNorm(width, eps), nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.norm2, self.mlp = nn.LayerNorm(width, eps), Mlp(width, mlp_width, activation)
        scale_count = 2 if layer_scale else 0
        self.scales = [nn.Parameter(init.create_constant((width,), 1)) for _ in range(scale_count)]

    def forward(self, x: Tensor, positions: slice | None = None) -> Tensor:
        """Return the new tokens. With `positions`, only those are computed."""
        if self._fused and not positions and self._fused.can_replace(self, x):
            return apply(FoldedEncoderBlock(self._fused.run), x)
        query, key, value = apply_linear(self.qkv, self.norm1(x)).chunk(3, -1)
        if positions:
            x, query = x[:, positions], query[:, positions]
        attended = attend(query, key, value, self.head_count)
        if self.scales:
            x = x + self.scales[0] * apply_linear(self.projection, attended)
            return x + self.scales[1] * self.mlp(self.norm2(x))
        x = apply_linear(self.projection, attended, residual=x)
        return self.mlp(self.norm2(x), x)

    def fold_constants(self) -> None:
        """Merge the layer scales and the norms' weights and biases into the linear layers.

        `nn.fold` calls this on its copy. It does nothing if a hook would see other values. The
        back end may then run the whole block as one function.
        """
        norms = self.norm1, self.norm2
        layers = self.qkv, self.projection, self.mlp.fc1, self.mlp.fc2
        if (
            any(module.has_hooks for module in self.modules()[1:])
            or any(type(norm) is not nn.LayerNorm for norm in norms)
            or any(type(layer) is not nn.Linear or layer.bias is None for layer in layers)
        ):
            return
        qkv, projection, fc1, fc2 = (
            (layer.weight.data, layer.bias.data) for layer in layers if layer.bias is not None
        )
        _fold_norm(self.norm1, *qkv)
        _fold_norm(self.norm2, *fc1)
        for scale, (weight, bias) in zip(self.scales, (projection, fc2), strict=False):
            weight *= scale.data
            bias *= scale.data
        self.scales = []
        if type(self.mlp) is Mlp and self.norm1.eps == self.norm2.eps:
            settings = self.head_count, self.mlp.activation, self.norm1.eps
            params = EncoderBlockParams(qkv, projection, fc1, fc2, *settings)
            if run := self.backend.fold_encoder_block(params):
                self._fused = _FusedBlock(self, run)


class _FusedBlock:
    """The back end's function `run` for a whole folded `block`, and the state that it assumes."""

    def __init__(self, block: TransformerBlock, run: Callable[[Array], Array]) -> None:
        self.run, self.layers = run, block.modules()[1:]
        self.weights = [weight.data for weight in block.parameters()]

    def can_replace(self, block: TransformerBlock, x: Tensor) -> bool:
        """Return whether `block` is unchanged, and no gradient, hook or export needs its layers."""
        layers, weights = block.modules()[1:], block.parameters()
        return (
            layers == self.layers
            and [id(weight.data) for weight in weights] == [*map(id, self.weights)]
            and x.backend is block.backend
            and x.dtype == np.float32
            and x.shape[2:] == (block.qkv.in_features,)
            and 0 not in x.shape
            and not (grad_enabled.get() and any(t.requires_grad for t in (x, *weights)))
            and not any(module.has_hooks for module in layers)
            and not (is_observed() and active_trace.get() is None)
        )


def _fold_norm(norm: nn.LayerNorm, weight: Array, bias: Array) -> None:
    """Move the parameters of `norm` into those of the linear layer that reads its output."""
    if norm.bias is not None:
        bias += (norm.bias.data[:, None] * weight).sum(0)
    if norm.weight is not None:
        weight *= norm.weight.data[:, None]
    norm.weight = norm.bias = None


@stored_as("TransformerStack")
class TransformerStack(nn.Module):
    """`depth` `TransformerBlock`s, whose arguments it takes, and a final layer norm."""

    def __init__(
        self,
        width: int,
        depth: int,
        head_count: int,
        mlp_width: int,
        activation: FusedActivation,
        eps: float,
        layer_scale: bool = False,
    ) -> None:
        check_sizes(width, head_count, depth)
        arguments = width, head_count, mlp_width, activation, eps, layer_scale
        self.blocks = [TransformerBlock(*arguments) for _ in range(depth)]
        self.norm = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor, positions: slice | None = None) -> Tensor:
        """Transform tokens [N, L, width]. With `positions`, the last block computes only those."""
        for block in self.blocks[:-1]:
            x = block(x)
        return self.norm(self.blocks[-1](x, positions))


@stored_as("PatchEmbedding")
class PatchEmbedding(nn.Module):
    """RGB images [N, H, W, 3] in 0..1 to a token for each whole patch, [N, P, width], row by row.

    Args:
        width: A token's channels.
        patch_size: A patch's side, in pixels.
        grid_side: That of the learned position embeddings, which are resized to other grids.
        side: That of the usual input, in pixels. `nn.fold` resizes the embeddings for it once.
    """

    def __init__(self, width: int, patch_size: int, grid_side: int, side: int) -> None:
        check_image_sides(patch_size, side)
        self.patch_size, self.side = patch_size, side
        self.normalize = Normalize()
        self.projection = nn.Conv2d(3, width, patch_size, patch_size)
        self.positions = create_embedding(1, grid_side, grid_side, width)
        self.resized_positions: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[3] != 3 or min(x.shape[1:3]) < self.patch_size:
            raise ValueError(
                f"expected images [N, H, W, 3] with H, W >= {self.patch_size}, got {x.shape}"
            )
        patches = self.projection(self.normalize(x))
        tokens = patches + self._get_positions(patches.shape[1:3])
        return tokens.reshape(len(x), -1, tokens.shape[3])

    def _get_positions(self, grid_size: tuple[int, ...]) -> Tensor:
        """Return the position embeddings [1, rows, columns, width] for `grid_size`."""
        for positions in self.positions, self.resized_positions:
            if positions is not None and positions.shape[1:3] == grid_size:
                return positions
        return F.interpolate(self.positions, grid_size, mode="bicubic")

    def fold_constants(self) -> None:
        """Resize the position embeddings for `side`. `nn.fold` calls this on its copy."""
        self.resized_positions = self._get_positions((self.side // self.patch_size,) * 2).detach()
