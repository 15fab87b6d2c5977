"""The model zoo: backbones, ensembles, YOLO detectors and pretrained transformers."""

from scratchnet.models.alexnet import AlexNet
from scratchnet.models.backbone import Backbone
from scratchnet.models.detector import Detector, YoloLoss
from scratchnet.models.detr import Detr
from scratchnet.models.dinov2 import Dinov2
from scratchnet.models.ensemble import Ensemble, Vote
from scratchnet.models.huggingface import PRETRAINED_NAMES, from_pretrained
from scratchnet.models.inception import InceptionV3
from scratchnet.models.outliers import OutlierAwareClassifier
from scratchnet.models.pretrained import Weights, find_weights, load_pretrained
from scratchnet.models.registry import NAMES, build, check_name
from scratchnet.models.resnet import DRN, ResNet
from scratchnet.models.siglip import Siglip
from scratchnet.models.yolo import Design, build_yolo

__all__ = [
    "DRN", "NAMES", "PRETRAINED_NAMES", "AlexNet", "Backbone", "Design", "Detector", "Detr",
    "Dinov2", "Ensemble", "InceptionV3", "OutlierAwareClassifier", "ResNet", "Siglip", "Vote",
    "Weights", "YoloLoss", "build", "build_yolo", "check_name", "find_weights", "from_pretrained",
    "load_pretrained",
]  # fmt: skip
