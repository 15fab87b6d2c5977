"""The base class of image classifiers (stages, a pool and a head), and input normalization."""

from collections.abc import Sequence

from scratchnet import nn
from scratchnet.errors import reject_attributes
from scratchnet.nn.replay import replayable
from scratchnet.ops import normalization
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, apply


@stored_as("Normalize", std="deviation")
@reject_attributes(deviation="std")
class Normalize(nn.Module):
    """(x − mean) / std for each RGB channel of [N, H, W, 3], by default with ImageNet's values."""

    def __init__(
        self,
        mean: Sequence[float] = (0.485, 0.456, 0.406),
        std: Sequence[float] = (0.229, 0.224, 0.225),
    ) -> None:
        self.mean, self.std = Tensor(mean), Tensor(std)

    def forward(self, x: Tensor) -> Tensor:
        return apply(normalization.Normalize(), x, self.mean, self.std)


@stored_as("Backbone")
class Backbone(nn.Module):
    """A classifier from RGB images [N, H, W, 3] in 0..1 to logits [N, classes]."""

    side = 224  # pixels, of the images that it was designed for
    stages: tuple[nn.Module, ...]  # a stem, which normalizes the input, and three or four more
    pool: nn.Module  # the last feature map to [N, F]
    head: nn.Linear

    @replayable
    def features(self, x: Tensor) -> Tensor:
        """Run the stages on images `x`, and return the last feature map [N, h, w, C]."""
        for stage in self.stages:
            x = stage(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.pool(self.features(x)))

    def list_layers(self) -> tuple[nn.Module, ...]:
        """Return the modules that `forward` runs, in order, for `nn.summary`."""
        return *self.stages, self.pool, self.head
