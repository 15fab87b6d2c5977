"""DETR (Carion et al., 2020): a ResNet, and a transformer whose queries each predict one box."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from scratchnet import nn
from scratchnet.autograd import no_grad
from scratchnet.models import vit
from scratchnet.models.detector import NMS_IOU_THRESHOLD
from scratchnet.models.resnet import ResNet
from scratchnet.nn.transformer import apply_linear
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, concatenate
from scratchnet.tensor.creation import arange

DETR_CONFIDENCE = 0.9  # the default threshold: most wrong boxes score above a YOLO's
MAX_WAVELENGTH = 10_000  # of the position encodings, in sides of the feature map


def get_resized_size(size: tuple[int, int], short_side: int, max_side: int) -> tuple[int, int]:
    """Scale `size` to a short side of `short_side`, or less if the other would pass `max_side`."""
    short, long = sorted(size)
    if long * short_side > max_side * short:
        short, long = max(round(max_side * short / long), 1), max_side
    else:
        short, long = short_side, long * short_side // short
    return (long, short) if size[0] >= size[1] else (short, long)


def encode_positions(features: Tensor) -> Tensor:
    """Return the sine encodings [1, H · W, C] of the cells of `features` [N, H, W, C].

    The first half of the channels encodes the row and the second the column, as sine–cosine pairs.
    """
    (_, rows, columns, width), device = features.shape, features.backend
    channels = arange(width // 2, dtype=np.float32, device=device)
    phases = channels % 2
    frequencies = ((channels - phases) * (-2 * math.log(MAX_WAVELENGTH) / width)).exp()

    def encode_axis(length: int) -> Tensor:
        numbers = arange(length, dtype=np.float32, device=device)[:, None] + 1
        angles = numbers / numbers.amax() * (2 * math.pi)  # an export can't divide by `length`
        return (angles * frequencies + phases * (math.pi / 2)).sin()

    halves = encode_axis(rows)[:, None], encode_axis(columns)[None]
    encodings = concatenate([half.expand(rows, columns, width // 2) for half in halves], 2)
    return encodings.reshape(1, -1, width).astype(features.dtype)


@stored_as("DetrAttention")
class DetrAttention(nn.Module):
    """norm(x + attention(query, key, value)), for x and `query` [N, L, C] and the rest [N, S, C].

    Queries and keys have position encodings added and values don't, so each has its own projection.
    """

    def __init__(self, width: int, head_count: int) -> None:
        self.head_count = head_count
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.projection, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key = apply_linear(self.query, query), apply_linear(self.key, key)
        attended = vit.attend(query, key, apply_linear(self.value, value), self.head_count)
        return self.norm(apply_linear(self.projection, attended, residual=x))


@stored_as("DetrLayer")
class DetrLayer(nn.Module):
    """A post-norm layer of self-attention, cross-attention if `is_decoder`, and an MLP."""

    def __init__(self, width: int, head_count: int, mlp_width: int, is_decoder: bool) -> None:
        self.self_attention = DetrAttention(width, head_count)
        self.cross_attention = DetrAttention(width, head_count) if is_decoder else None
        self.mlp, self.norm = vit.Mlp(width, mlp_width, "relu"), nn.LayerNorm(width)

    def forward(self, x: Tensor, positions: Tensor, *memory: Tensor) -> Tensor:
        """Transform x [N, L, C] at `positions`. A decoder's `memory` is its keys and its values."""
        query = x + positions
        x = self.self_attention(x, query, query, x)
        if self.cross_attention:
            x = x.expand(len(memory[0]), *x.shape[1:])
            x = self.cross_attention(x, x + positions, *memory)
        return self.norm(self.mlp(x, x))


@stored_as("DetrTransformer")
class DetrTransformer(nn.Module):
    """A feature map [N, H, W, width] to the decoded queries [N, queries, width]."""

    def __init__(
        self,
        width: int,
        head_count: int,
        mlp_width: int,
        encoder_depth: int,
        decoder_depth: int,
        query_count: int,
    ) -> None:
        vit.check_sizes(width, head_count, encoder_depth, decoder_depth)
        if width % 4:
            raise ValueError(f"{width=} must be divisible by 4, for the position encodings")
        self.encoder = [
            DetrLayer(width, head_count, mlp_width, False) for _ in range(encoder_depth)
        ]
        self.decoder = [DetrLayer(width, head_count, mlp_width, True) for _ in range(decoder_depth)]
        self.queries, self.norm = vit.create_embedding(1, query_count, width), nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        positions = encode_positions(features)
        memory = features.reshape(len(features), -1, features.shape[3])
        for layer in self.encoder:
            memory = layer(memory, positions)
        # The first self-attention is independent of the image, so it runs once for the batch.
        keys, x = memory + positions, self.queries.detach() * 0
        for layer in self.decoder:
            x = layer(x, self.queries, keys, memory)
        return self.norm(x)


@stored_as("DetrHead")
class DetrHead(nn.Module):
    """Queries [N, Q, width] to their boxes and logits, [N, Q, 4 + logit_count]."""

    def __init__(self, width: int, logit_count: int) -> None:
        self.box_layers = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 4)
        self.classifier = nn.Linear(width, logit_count)

    def forward(self, x: Tensor) -> Tensor:
        first, second, last = self.box_layers
        boxes = last(apply_linear(second, apply_linear(first, x, "relu"), "relu")).sigmoid()
        return concatenate([boxes, self.classifier(x)], 2)


@stored_as("Detr")
class Detr(nn.Module):
    """RGB images [N, H, W, 3] in 0..1, of any size, to predictions [N, Q, 4 + len(labels) + 1].

    A query's row holds its box's center and size as fractions of the image (x, y, width, height),
    a logit for each label, and one for no object. The defaults are those of DETR-ResNet-50.

    Args:
        labels: The name of each logit's class, or None for one that is never reported.
        backbone_depth: The ResNet's: 18, 34, 50 or 101.
        width: The transformer's channels.
        head_count: The number of attention heads.
        mlp_width: The hidden units of a layer's MLP.
        encoder_depth, decoder_depth: The numbers of layers.
        query_count: Q, the maximum number of objects in an image.
        side, max_side: The short side to which images are resized, and the limit on the long one.

    Attributes:
        class_names: The `labels` that are not None. `detect` returns indices into these.
    """

    stride = 1  # an image's sides are multiples of it, as for a `Detector`

    def __init__(
        self,
        labels: Sequence[str | None],
        backbone_depth: int = 50,
        width: int = 256,
        head_count: int = 8,
        mlp_width: int = 2048,
        encoder_depth: int = 6,
        decoder_depth: int = 6,
        query_count: int = 100,
        side: int = 800,
        max_side: int = 1333,
    ) -> None:
        vit.check_image_sides(side, max_side)
        self.side, self.max_side = side, max_side
        self.class_names = tuple(label for label in labels if label is not None)
        if not self.class_names:
            raise ValueError("expected at least one label that is not None")
        self.logit_indices = nn.Buffer(np.flatnonzero([label is not None for label in labels]))
        resnet = ResNet(1, backbone_depth)
        self.backbone = nn.Sequential(*resnet.stages)
        self.projection = nn.Conv2d(resnet.head.in_features, width, 1)
        self.transformer = DetrTransformer(
            width, head_count, mlp_width, encoder_depth, decoder_depth, query_count
        )
        self.head = DetrHead(width, len(labels) + 1)

    def preprocess(self, images: Iterable[Image.Image]) -> Tensor:
        """Resize Pillow `images`, which have one aspect ratio, and return [N, H, W, 3] in 0..1."""
        resized = []
        for image in images:
            size = get_resized_size(image.size, self.side, self.max_side)
            resized.append(image.convert("RGB").resize(size, Image.Resampling.BILINEAR))
        if len(sizes := {image.size for image in resized}) > 1:
            raise ValueError(f"the images of a batch must resize to one size, got {sorted(sizes)}")
        return vit.stack_images(resized, self.backend)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.transformer(self.projection(self.backbone(x))))

    def list_layers(self) -> tuple[nn.Module, ...]:
        """Return the modules that `forward` runs, in order, for `nn.summary`."""
        return self.backbone, self.projection, self.transformer, self.head

    def decode_boxes(self, predictions: Tensor) -> Tensor:
        """Return [N, Q, 6] for the result of `forward`: left, top, right, bottom, score and class.

        The corners are fractions of the image, and the class is an index into `class_names`.
        """
        predictions = predictions.astype(np.float32)
        centers, half_sizes = predictions[..., :2], predictions[..., 2:4] / 2
        probabilities = predictions[..., 4:].softmax(-1).index_select(2, self.logit_indices)
        scores = probabilities.amax(2, keepdim=True)
        classes = probabilities.argmax(2, keepdim=True).astype(np.float32)
        return concatenate([centers - half_sizes, centers + half_sizes, scores, classes], 2)

    @no_grad()
    def detect(
        self, x: Tensor, confidence: float = DETR_CONFIDENCE, max_detections: int = 100
    ) -> Tensor:
        """Return the boxes in images `x`, in pixels and after NMS, as `Detector.detect` does."""
        boxes, (height, width) = self.decode_boxes(self(x)), x.shape[1:3]
        corners = [boxes[..., i : i + 1] * side for i, side in enumerate([width, height] * 2)]
        rows = concatenate([*corners, boxes[..., 4:]], 2).data
        return Tensor(
            x.backend.nms(rows, confidence, NMS_IOU_THRESHOLD, max_detections), backend=x.backend
        )
