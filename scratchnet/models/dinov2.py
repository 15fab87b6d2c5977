"""DINOv2 (Oquab et al., 2023), a vision transformer that was trained without labels."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from scratchnet import nn
from scratchnet.models import vit
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, concatenate


@stored_as("Dinov2")
class Dinov2(nn.Module):
    """RGB images [N, H, W, 3] in 0..1, of any size, to their class tokens [N, width].

    The defaults are those of DINOv2-small.

    Args:
        width: A token's channels.
        depth: The number of blocks.
        head_count: The number of attention heads.
        mlp_width: The hidden units of a block's MLP.
        patch_size: A patch's side, in pixels.
        grid_side: The side of the learned position embeddings, in patches.
        side: The side of the square that `preprocess` crops, in pixels.
        resize_side: The short side to which `preprocess` first resizes an image.
        eps: That of the layer norms.
    """

    def __init__(
        self,
        width: int = 384,
        depth: int = 12,
        head_count: int = 6,
        mlp_width: int = 1536,
        patch_size: int = 14,
        grid_side: int = 37,
        side: int = 224,
        resize_side: int = 256,
        eps: float = 1e-6,
    ) -> None:
        vit.check_image_sides(side, resize_side)
        self.width, self.side, self.resize_side = width, side, resize_side
        self.embedding = vit.PatchEmbedding(width, patch_size, grid_side, side)
        self.class_token = vit.create_embedding(1, 1, width)
        self.class_position = vit.create_embedding(1, 1, width)
        self.encoder = vit.TransformerStack(width, depth, head_count, mlp_width, "gelu", eps, True)

    def preprocess(self, images: Iterable[Image.Image]) -> Tensor:
        """Resize Pillow `images`, and return their centers [N, side, side, 3] in 0..1."""
        return vit.stack_images([*map(self._crop_center, images)], self.backend)

    def _crop_center(self, image: Image.Image) -> Image.Image:
        """Resize the short side of `image` to `resize_side`, and crop the central square."""
        size = np.multiply(image.size, self.resize_side) // min(image.size)
        corner = (size - self.side) // 2
        box = (np.array([corner, corner + self.side]) * image.size / size).ravel().tolist()
        return image.convert("RGB").resize((self.side, self.side), Image.Resampling.BICUBIC, box)

    def _embed_tokens(self, x: Tensor) -> Tensor:
        patches = self.embedding(x)
        class_tokens = (self.class_token + self.class_position).expand(len(x), 1, self.width)
        return concatenate([class_tokens.astype(patches.dtype), patches], 1)

    def encode_tokens(self, x: Tensor) -> Tensor:
        """Return [N, 1 + P, width] for images `x`: the class token, then the patches row by row."""
        return self.encoder(self._embed_tokens(x))

    def pool(self, tokens: Tensor) -> Tensor:
        """Return the result of `forward`, given that of `encode_tokens`."""
        return tokens[:, 0]

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.encoder(self._embed_tokens(x), slice(0, 1)))
