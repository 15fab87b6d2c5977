"""The example ONNX client gives the same boxes on exported detectors as `predict`."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from scratchnet.detection.predictor import Finder, load_model
from scratchnet.detection.tiling import TilingConfig
from scratchnet_apps.demo.synthetic import draw_frame
from scratchnet_apps.export.exporter import export_model
from tests.conformance.onnx_runtime import predict_onnx


def generate_frames(rng):
    """Small, odd and panoramic, and at higher and lower resolutions than in training."""
    sizes = (128, 128), (91, 77), (141, 103), (333, 200), (901, 470)
    yield from (draw_frame(rng, size)[0] for size in sizes)
    yield draw_frame(rng, (200, 160))[0].resize((700, 560))
    yield draw_frame(rng)[0].resize((384, 384))
    yield draw_frame(rng)[0].resize((64, 64))
    yield draw_frame(rng, (600, 200))[0].resize((300, 100))


@pytest.mark.parametrize(
    ("tiling", "tile"),
    [
        (TilingConfig((128, 128), scale=1), None),
        (TilingConfig((128, 128), scale=1), 0),
        (TilingConfig((160, 96), "stretch"), None),
        (TilingConfig((160, 96), "stretch"), 203),
    ],
    ids=["tiled", "letterboxed", "stretched", "tiled on request"],
)
def test_an_exported_detector_matches_predict(tiling, tile, detector, rng, tmp_path):
    model = load_model(detector)
    model = replace(model, side=max(tiling.size), details={"framing": asdict(tiling)})
    model.save(tmp_path / "model")
    export_model(tmp_path / "model", tmp_path / "a.onnx", tile=tile)
    session, metadata = predict_onnx.load_model(tmp_path / "a.onnx")
    find = predict_onnx.find_tiled if metadata["tiling"] else predict_onnx.find_whole
    metadata["suppression"]["confidence"] = 0.05  # so that more boxes meet every rule
    finder, count = Finder(model, 0.05, tile), 0
    for image in generate_frames(rng):
        actual, expected = find(session, metadata, image), finder(image)
        assert len(actual) == len(expected)
        for box, confidence, label in zip(
            expected.xyxy, expected.confidences, expected.labels, strict=True
        ):
            match = actual[np.abs(actual[:, :4] - box).sum(1).argmin()]
            assert match[:4] == pytest.approx(box, abs=0.01)
            assert match[4:] == pytest.approx([confidence, label], abs=1e-4)
        count += len(actual)
    assert count > 20
