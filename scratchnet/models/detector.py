"""The YOLO detector: its heads, its decoding with NMS, and its loss."""

import functools
import math
from collections.abc import Sequence
from typing import ClassVar

from scratchnet import nn
from scratchnet.autograd import no_grad
from scratchnet.backends import Backend
from scratchnet.backends.detection import Grid, Objective, Priors
from scratchnet.nn.replay import replayable
from scratchnet.ops.loss import DetectionLoss
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, apply, concatenate

BOX_FIELD_COUNT = 5  # x, y, width, height and objectness, before the classes
NMS_IOU_THRESHOLD = 0.45  # above it, NMS drops the lower-scoring of two boxes of a class
OBJECTNESS_BIAS = -6  # the initial objectness logit, since most cells hold no object


@stored_as("Head", in_channels="inputs")
class Head(nn.Module):
    """A YOLO head: a feature map [N, H, W, C] to raw predictions [N, H · W · anchors, 5 + classes].

    Args:
        in_channels: The feature map's channels.
        classes: The number of classes.
        stride: Image pixels per cell of the feature map.
        anchors: The width and height of each anchor, in pixels.
        spread: The range of a box's center, in cells (Darknet's `scale_x_y`).
    """

    def __init__(
        self,
        in_channels: int,
        classes: int,
        stride: int,
        anchors: Sequence[Sequence[float]],
        spread: float = 1,
    ) -> None:
        shapes = tuple((float(width), float(height)) for width, height in anchors)
        if not all(0 < value < math.inf for value in (stride, spread, *sum(shapes, ()))):
            raise ValueError(f"a head's stride, spread and anchors must be positive, got {shapes}")
        self.grid, self.classes = Grid(stride, shapes, spread), classes
        self.convolution = nn.Conv2d(in_channels, len(shapes) * (BOX_FIELD_COUNT + classes), 1)

    def get_anchor_parameters(self) -> tuple[Tensor, Tensor]:
        """Return views of the weight [C, anchors, 5 + classes] and bias [anchors, 5 + classes]."""
        weight, bias = self.convolution.weight, self.convolution.bias
        assert bias is not None
        shape = len(self.grid.anchors), BOX_FIELD_COUNT + self.classes
        return weight.detach().reshape(-1, *shape), bias.detach().reshape(shape)

    def init_weights(self) -> "Head":
        """Initialize to boxes near the anchors and low objectness, which stabilizes early steps."""
        weight, bias = self.get_anchor_parameters()
        weight.data[..., :4] *= 0.1
        bias.data[:, 4] = OBJECTNESS_BIAS
        bias.data[:, BOX_FIELD_COUNT:] = -math.log(max(self.classes - 1, 0.1))
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.convolution(x).reshape(len(x), -1, BOX_FIELD_COUNT + self.classes)


@stored_as("BoundedHead")
class BoundedHead(Head):
    """A head whose box sizes are anchor · (2 σ(t))², as with Darknet's `new_coords=1`.

    It returns the logarithm of that factor, so decoding and the loss are those of any `Head`.
    """

    def forward(self, x: Tensor) -> Tensor:
        # Height and width stay on separate axes for now: an export can't split two dynamic sizes.
        raw = self.convolution(x).reshape(*x.shape[:2], -1, BOX_FIELD_COUNT + self.classes)
        log_sizes = 2 * nn.LogSigmoid()(raw[..., 2:4]) + math.log(4)
        raw = concatenate([raw[..., :2], log_sizes, raw[..., 4:]], -1)
        return raw.reshape(len(x), -1, BOX_FIELD_COUNT + self.classes)


@stored_as("Detector")
class Detector(nn.Wiring):
    """RGB images [N, H, W, 3] in 0..1 to the raw predictions of its heads, [N, P, 5 + classes].

    H and W are multiples of `stride`.
    """

    multi_label: ClassVar[bool] = False  # whether a box may be detected as several classes

    @property
    def heads(self) -> list[Head]:
        """The `Head` of each scale, in layer order."""
        return [layer for layer in self.layers if isinstance(layer, Head)]

    @property
    def stride(self) -> int:
        """The largest stride of a head, in pixels."""
        return max(head.grid.stride for head in self.heads)

    def forward(self, x: Tensor) -> Tensor:
        return concatenate(self._run_heads(x), 1)

    @replayable
    def _run_heads(self, x: Tensor) -> list[Tensor]:
        """Run the network on images `x`, and return each head's raw predictions."""
        if x.shape[1] % self.stride or x.shape[2] % self.stride:
            raise ValueError(f"the sides of {x.shape} are not multiples of {self.stride}")
        return [y for layer, y in self.iterate_outputs(x) if isinstance(layer, Head)]

    def priors(self, width: int, height: int) -> Priors:
        """Return each prediction's anchor and cell, for images of `width` × `height` pixels.

        A CUDA graph holds only their addresses, so code that captures one must keep a reference.
        """
        return _get_priors(self.backend, tuple(head.grid for head in self.heads), width, height)

    @no_grad()
    def detect(self, x: Tensor, confidence: float = 0.25, max_detections: int = 300) -> Tensor:
        """Detect objects in images `x` [N, H, W, 3], with per-class NMS.

        Return [N, max_detections, 6]: left, top, right, bottom (in pixels), score and class. Boxes
        score at least `confidence`, are sorted by descending score, and are padded with zeros.
        """
        # Reading each head in place saves a copy, unless a subclass has its own `forward`.
        outputs = self._run_heads(x) if type(self).forward is Detector.forward else [self(x)]
        heads, priors = [y.data for y in outputs], self.priors(x.shape[2], x.shape[1])
        detections = x.backend.detect_boxes(
            heads, priors, confidence, NMS_IOU_THRESHOLD, max_detections, self.multi_label
        )
        return Tensor(detections, backend=x.backend)


@stored_as("MultiLabelDetector")
class MultiLabelDetector(Detector):
    """A detector that reports every class of a box that reaches the threshold, as Darknet does."""

    multi_label = True


@functools.lru_cache(maxsize=16)
def _get_priors(backend: Backend, grids: tuple[Grid, ...], width: int, height: int) -> Priors:
    """Return the cached priors of `grids` on `backend`, for images of `width` × `height`."""
    return Priors.from_grids(grids, width, height, backend.create_constant)


class YoloLoss:
    """The YOLO loss for images with the given `priors`, under `objective`.

    It is the sum over an image's predictions, averaged over the batch, and divided by the number of
    predictions that one ground-truth box may be matched to.
    """

    def __init__(self, priors: Priors, objective: Objective) -> None:
        self.priors, self.objective = priors, objective

    def __call__(self, raw: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of `raw` predictions [N, P, 5 + classes] against `targets` [N, T, 5].

        A target is left, top, right, bottom and class. Rows of class −1 are padding.
        """
        if raw.shape[:2] != (len(targets), len(self.priors.table)) or targets.shape[2:] != (5,):
            raise ValueError(
                f"expected raw [N, {len(self.priors.table)}, 5 + classes] and targets [N, T, 5], "
                f"got {raw.shape} and {targets.shape}"
            )
        arguments = self.priors, self.objective
        assignment = targets.data, *raw.backend.assign_targets(raw.data, targets.data, *arguments)
        divisor = len(raw) * self.objective.anchors * self.objective.cells**2
        return apply(DetectionLoss(assignment, *arguments, divisor), raw)
