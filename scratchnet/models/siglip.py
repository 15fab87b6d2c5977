"""SigLIP (Zhai et al., 2023), which embeds images and texts in one space."""

import functools
import json
import string
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from scratchnet import nn
from scratchnet.autograd import no_grad
from scratchnet.models import vit
from scratchnet.nn import init
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor

END_TOKEN = "</s>"  # which also pads
_PUNCTUATION = str.maketrans("", "", string.punctuation)


@stored_as("AttentionPool")
class AttentionPool(nn.Module):
    """Tokens [N, L, width] to [N, width], by one learned query's attention and an MLP.

    Each head has one query, so that query is mapped back through the key weights, and the tokens
    are averaged before the value weights. No token is projected, and the key bias, which shifts
    all of a head's scores alike, has no effect.
    """

    def __init__(self, width: int, head_count: int, mlp_width: int, eps: float) -> None:
        self.head_count, self.probe = head_count, vit.create_embedding(1, width)
        self.query = nn.Linear(width, width)
        self.key_weight = init.create_weight(head_count, width // head_count, width)
        self.value_weight = init.create_weight(head_count, width, width // head_count)
        self.value_bias = nn.Parameter(init.create_constant((width,), 0))
        self.projection = nn.Linear(width, width)
        self.norm, self.mlp = nn.LayerNorm(width, eps), vit.Mlp(width, mlp_width, "gelu_tanh")

    def forward(self, tokens: Tensor) -> Tensor:
        width = tokens.shape[2]
        query = self.query(self.probe).reshape(self.head_count, 1, -1)
        directions = (query * query.shape[2] ** -0.5 @ self.key_weight).reshape(-1, width)
        weights = (directions @ tokens.permute(0, 2, 1)).softmax(-1)  # [N, heads, L]
        averages = (weights @ tokens).permute(1, 0, 2)  # [heads, N, width]
        values = averages @ self.value_weight
        x = self.projection(values.permute(1, 0, 2).reshape(len(tokens), width) + self.value_bias)
        return self.mlp(self.norm(x), x)


@stored_as("SiglipImageEncoder")
class SiglipImageEncoder(nn.Module):
    """RGB images [N, H, W, 3] in 0..1 to embeddings [N, width].

    The arguments are those of `Dinov2`, and the defaults those of SigLIP-base.
    """

    def __init__(
        self,
        width: int = 768,
        depth: int = 12,
        head_count: int = 12,
        mlp_width: int = 3072,
        patch_size: int = 16,
        side: int = 224,
        eps: float = 1e-6,
    ) -> None:
        self.width, self.side = width, side
        self.embedding = vit.PatchEmbedding(width, patch_size, side // patch_size, side)
        self.encoder = vit.TransformerStack(width, depth, head_count, mlp_width, "gelu_tanh", eps)
        self.pool = AttentionPool(width, head_count, mlp_width, eps)

    def preprocess(self, images: Iterable[Image.Image]) -> Tensor:
        """Stretch Pillow `images` to squares, and return [N, side, side, 3] in 0..1."""
        size = self.side, self.side
        resized = [image.convert("RGB").resize(size, Image.Resampling.BICUBIC) for image in images]
        return vit.stack_images(resized, self.backend)

    def encode_tokens(self, x: Tensor) -> Tensor:
        """Return a token for each patch of images `x`, row by row: [N, P, width]."""
        return self.encoder(self.embedding(x))

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.encode_tokens(x))

    def list_layers(self) -> tuple[nn.Module, ...]:
        """Return the modules that `forward` runs, in order, for `nn.summary`."""
        return self.embedding, *self.encoder.blocks, self.encoder.norm, self.pool


@stored_as("SiglipTextEncoder")
class SiglipTextEncoder(nn.Module):
    """Token ids [N, length] to embeddings [N, out_features], which come from the last position.

    Args:
        vocabulary_size: The number of token ids.
        length: The number of tokens that `tokenize` pads a text to.
        width, depth, head_count, mlp_width, eps: As for `Dinov2`.
        out_features: An embedding's channels.
        tokenizer_size: The length of the buffer `tokenizer_json`, which holds the bytes of a
            `tokenizer.json` so that a model file is complete.
    """

    def __init__(
        self,
        vocabulary_size: int = 32000,
        length: int = 64,
        width: int = 768,
        depth: int = 12,
        head_count: int = 12,
        mlp_width: int = 3072,
        out_features: int = 768,
        eps: float = 1e-6,
        tokenizer_size: int = 0,
    ) -> None:
        self.length = length
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.positions = vit.create_embedding(length, width)
        self.encoder = vit.TransformerStack(width, depth, head_count, mlp_width, "gelu_tanh", eps)
        self.head = nn.Linear(width, out_features)
        self.tokenizer_json = nn.Buffer(np.zeros(tokenizer_size, np.uint8))

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Return the token ids [N, length] of `texts`, without letter case and punctuation.

        Raises:
            ValueError: A text has more than `length` tokens.
        """
        if isinstance(texts, str):
            raise TypeError(f"expected a sequence of texts, got the string {texts!r}")
        tokenizer = parse_tokenizer(self.tokenizer_json.numpy().tobytes())
        ids = np.full((len(texts), self.length), tokenizer.token_to_id(END_TOKEN), np.int64)
        for row, text in zip(ids, texts, strict=True):
            # The file's own normalizer keeps "/", "<" and ">", which SigLIP never saw in training.
            encoded = tokenizer.encode(" ".join(text.lower().translate(_PUNCTUATION).split())).ids
            if len(encoded) > self.length:
                raise ValueError(
                    f"{text[:40]!r}… has {len(encoded)} tokens, and the limit is {self.length}"
                )
            row[: len(encoded)] = encoded
        return Tensor(ids, backend=self.backend)

    def forward(self, ids: Tensor) -> Tensor:
        if ids.shape[1:] != (self.length,):
            raise ValueError(f"expected token ids [N, {self.length}], got {ids.shape}")
        last_token = self.encoder(self.embedding(ids) + self.positions, slice(-1, None))
        return self.head(last_token[:, 0])


@functools.lru_cache(maxsize=1)
def parse_tokenizer(content: bytes) -> Any:
    """Return the tokenizer whose `tokenizer.json` is `content`, or raise ValueError."""
    from tokenizers import Tokenizer

    try:
        config = json.loads(content) | {"padding": None, "truncation": None}
        if normalizer := config.get("normalizer"):  # which can end a text in a space
            strip = {"type": "Strip", "strip_left": True, "strip_right": True}
            config["normalizer"] = {"type": "Sequence", "normalizers": [normalizer, strip]}
        tokenizer = Tokenizer.from_str(json.dumps(config))
        if hasattr(tokenizer, "compile"):  # from version 1, which transformers doesn't allow yet
            tokenizer = tokenizer.compile()
    except Exception as error:  # the library's errors have no narrower class
        raise ValueError(str(error)) from error
    if tokenizer.token_to_id(END_TOKEN) is None:
        raise ValueError(f"the tokenizer has no token {END_TOKEN}")
    return tokenizer


@stored_as("Siglip")
class Siglip(nn.Module):
    """Both encoders. Calling it returns the image encoder's embeddings [N, width].

    The logit that a text describes an image is exp(`logit_scale`) · cosine + `logit_bias`.
    """

    def __init__(self, image_encoder: SiglipImageEncoder, text_encoder: SiglipTextEncoder) -> None:
        if image_encoder.width != text_encoder.head.out_features:
            raise ValueError("the image and text embeddings differ in size")
        self.image_encoder, self.text_encoder = image_encoder, text_encoder
        self.side = image_encoder.side
        self.logit_scale = nn.Parameter(init.create_constant((1,), float(np.log(10))))
        self.logit_bias = nn.Parameter(init.create_constant((1,), -10))

    def preprocess(self, images: Iterable[Image.Image]) -> Tensor:
        """Stretch Pillow `images` to squares, and return [N, side, side, 3] in 0..1."""
        return self.image_encoder.preprocess(images)

    def forward(self, x: Tensor) -> Tensor:
        return self.image_encoder(x)

    def list_layers(self) -> tuple[nn.Module, ...]:
        """Return the modules that `forward` runs, in order, for `nn.summary`."""
        return (self.image_encoder,)

    @no_grad()
    def create_classifier(self, prompts: Sequence[str | Sequence[str]]) -> nn.Sequential:
        """Return a zero-shot classifier from images [N, H, W, 3] to logits [N, len(prompts)].

        A class has one prompt, or several whose embeddings are averaged. The classifier shares
        the image encoder, and needs no text encoder.
        """
        groups = [[prompt] if isinstance(prompt, str) else [*prompt] for prompt in prompts]
        if isinstance(prompts, str) or not (groups and all(groups)):
            raise ValueError(f"expected a list with prompts for each class, got {prompts!r}")
        ids = self.text_encoder.tokenize([text for group in groups for text in group])
        normalize = L2Normalize()
        embeddings = normalize(self.text_encoder(ids)).split([*map(len, groups)])
        directions = np.stack([normalize(group.mean(0)).numpy() for group in embeddings], 1)
        with init.skip_init():
            head = nn.Linear(*directions.shape)
        weight, bias = directions * np.exp(self.logit_scale.numpy()), self.logit_bias.numpy()
        head.load_state_dict({"weight": weight, "bias": bias.repeat(len(groups))})
        return nn.Sequential(self.image_encoder, normalize, head.to(self.backend)).eval()


@stored_as("L2Normalize")
class L2Normalize(nn.Module):
    """Scale each vector of [..., C] to unit length."""

    def forward(self, x: Tensor) -> Tensor:
        return x / x.norm(dim=-1, keepdim=True)
