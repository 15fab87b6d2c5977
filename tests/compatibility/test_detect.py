"""Detectors and a run's settings, as format 1 wrote them. The weights follow from their names."""

import json
from pathlib import Path

import numpy as np
import pytest

from scratchnet import Tensor
from scratchnet.backends.detection import Objective
from scratchnet.detection.predictor import get_tiling, load_model
from scratchnet.detection.tiling import TilingConfig
from scratchnet.training.runs import Run
from scratchnet_apps.detect.config import CONFIG_TYPES
from tests.compatibility.test_weather import write_model
from tests.models.samples import make_images

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1" / "detect"


def decode_predictions(model):
    """Some of the decoded predictions, from every scale."""
    raw = model.network(Tensor(make_images(64, 1)[:, :32])).data
    decoded = model.network.backend.decode_boxes(raw, model.network.priors(64, 32))[0]
    return decoded[:: len(decoded) // 16 + 1].tolist()


@pytest.mark.parametrize(
    ("name", "framing"),
    [
        ("trained", TilingConfig((64, 64), scale=0.5)),
        ("imported", TilingConfig((64, 32), "stretch")),
    ],
)
def test_a_detector_loads_and_gives_the_recorded_predictions(name, framing, tmp_path):
    saved = json.loads((FIXTURES / f"{name}.json").read_text())
    assert write_model(saved["header"], tmp_path / "model") == saved["tensors"]
    model = load_model(tmp_path / "model")
    assert get_tiling(model) == framing
    np.testing.assert_allclose(decode_predictions(model), saved["answers"], rtol=1e-3, atol=1e-3)


def test_a_stored_config_is_deserialized():
    plan = Run.read(FIXTURES).load_config(CONFIG_TYPES)
    assert plan.objective == Objective(anchors=3, cells=2, ignore=1, graded=True, overlap_weight=6)
    assert (plan.design.backbone, plan.tiling.size, len(plan.anchors)) == (
        "resnet18-short",
        (64, 64),
        12,
    )
