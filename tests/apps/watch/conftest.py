from types import SimpleNamespace

import pytest

from scratchnet import models
from scratchnet.data.classes import ImageClass
from scratchnet.detection.predictor import create_detection_model
from scratchnet.detection.tiling import TilingConfig
from scratchnet_apps.watch import outputs, runner
from tests.apps.watch.support import BlockFinder


@pytest.fixture(scope="session")
def untrained_detector():
    network = models.build_yolo(models.Design("tiny", 0.05, 2), 2, [(9, 9)] * 6)
    classes = ImageClass("bus", "=bus"), ImageClass("car", "<car>")
    return create_detection_model(network, classes, TilingConfig((64, 64)), "tiny")


@pytest.fixture
def block_detector(untrained_detector, monkeypatch):
    """A detector whose boxes are those of `find_blocks`."""
    monkeypatch.setattr(runner, "Finder", BlockFinder)
    return untrained_detector


@pytest.fixture
def no_report(monkeypatch):
    """Skip the report, and the garbage collection of its plots. Both are slow."""
    monkeypatch.setattr(outputs, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(outputs, "write_report", lambda *_: None)
