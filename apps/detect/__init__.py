"""Object detection of road users with YOLOv3."""

from typing import TYPE_CHECKING

from ..common import lazy_exports

if TYPE_CHECKING:
    from scratchnet.detection.darknet import import_darknet
    from scratchnet.detection.predictor import Finder, load_model

    from .evaluation import evaluate
    from .inference import predict
    from .inspection import check, find_anchors
    from .training import train
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "Finder",
    "check",
    "evaluate",
    "find_anchors",
    "import_darknet",
    "load_model",
    "predict",
    "train",
]
