"""AlexNet, in the one-tower form of Krizhevsky (2014)."""

from scratchnet import nn
from scratchnet.models.backbone import Backbone, Normalize
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor


@stored_as("FlattenByChannel")
class FlattenByChannel(nn.Module):
    """[N, H, W, C] to [N, C·H·W], the order that weights from PyTorch expect."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 3, 1, 2).reshape(len(x), -1)


@stored_as("AlexNet")
class AlexNet(Backbone):
    """AlexNet with `classes` outputs. Its linear layers need images of 223 to 254 pixels a side."""

    def __init__(self, classes: int) -> None:
        self.stages = (
            nn.Sequential(Normalize(), nn.Conv2d(3, 64, 11, stride=4, padding=2), nn.ReLU()),
            nn.Sequential(nn.MaxPool2d(3, 2), nn.Conv2d(64, 192, 5, padding=2), nn.ReLU()),
            nn.Sequential(nn.MaxPool2d(3, 2), nn.Conv2d(192, 384, 3, padding=1), nn.ReLU()),
            nn.Sequential(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU()),
            nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU()),
        )
        self.pool = nn.Sequential(
            nn.MaxPool2d(3, 2), FlattenByChannel(),
            nn.Dropout(), nn.Linear(256 * 6 * 6, 4096), nn.ReLU(),
            nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(),
        )  # fmt: skip
        self.head = nn.Linear(4096, classes)
