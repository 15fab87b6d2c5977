"""Tiles cut on the GPU against Pillow's, and prediction through them."""

import numpy as np
import pytest
from PIL import Image

from scratchnet import get_backend, models, nn
from scratchnet.backends.portable.resampling import create_pieces
from scratchnet.data.classes import ImageClass
from scratchnet.detection.predictor import Finder, create_detection_model
from scratchnet.detection.tiling import TilingConfig
from scratchnet.errors import InputError
from tests.backends.cuda.reference import PORTABLE

WINDOWS = {
    "copy": ((5, 3, 42, 22), (37, 19)),
    "shrink": ((0, 0, 211, 97), (45, 21)),
    "shrink to one pixel": ((0, 0, 211, 97), (1, 1)),
    "enlarge": ((190.3, 80.6, 211, 97), (67, 41)),
    "letterbox": ((0, -57, 211, 154), (33, 33)),
    "stretch past a corner": ((-20.5, -7.25, 60, 30), (30, 50)),
    "outside": ((300, 0, 340, 40), (9, 9)),
}


def render_levels(backend, images, pieces, size):
    rendered = backend.render_pieces(backend.load_sources(images), backend.asarray(pieces), size)
    return 255 * backend.to_host(rendered)


@pytest.mark.parametrize("name", WINDOWS)
def test_a_tile_matches_pillow_to_within_rounding(gpu, name, rng):
    window, size = WINDOWS[name]
    images = [*map(Image.fromarray, rng.integers(0, 256, (2, 97, 211, 3), np.uint8))]
    pieces = create_pieces([[1], [0]], (211, 97), window, (0, 0, *size))
    actual, expected = (render_levels(b, images, pieces, size) for b in (gpu, PORTABLE))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1.001, strict=True)
    assert abs((actual - expected).mean()) < 0.02  # the rounding has no bias


def test_a_source_that_is_not_rgb_is_rejected(gpu):
    with pytest.raises(ValueError, match=r"expected uint8 \[H, W, 3\], got uint8 \(4, 5\)"):
        gpu.load_sources([Image.new("L", (5, 4))])


def create_finder(backend, framing, tile=None):
    design = models.Design("patches", 1 / 4, 2, neck=(32,) * 3, depths=(2, 2))
    with nn.seeded(0):
        network = models.build_yolo(design, 2, [(4 + i, 5 + i) for i in range(6)])
    classes = [ImageClass(name, name) for name in ("car", "bus")]
    return Finder(create_detection_model(network.to(backend), classes, framing, "test"), 1e-4, tile)


def create_frame(rng, size):
    return Image.fromarray(rng.integers(0, 256, (*size[::-1], 3), np.uint8))


def test_one_graph_detects_in_frames_of_any_size(gpu, monkeypatch, caplog, rng):
    graphs, capture = [], gpu.capture_graph
    monkeypatch.setattr(
        gpu, "capture_graph", lambda *args: graphs.append(capture(*args)) or graphs[-1]
    )
    finder = create_finder(gpu, TilingConfig((64, 64)))
    for size in (90, 50), (40, 77), (130, 131), (90, 50):
        frame = create_frame(rng, size)
        actual, eager = finder(frame), create_finder(gpu, TilingConfig((64, 64)))(frame)
        assert len(actual) > 5
        np.testing.assert_array_equal(actual.xyxy, eager.xyxy)
    assert len(graphs) == 1 and "without a CUDA graph" not in caplog.text


def test_files_are_predicted_in_order_with_the_cpus_boxes(create_gpu, tmp_path, rng):
    paths = [tmp_path / f"{index}.png" for index in range(6)]
    for path in paths[:2] + paths[3:]:
        create_frame(rng, (230, 30)).save(path)  # two tiles, then two coarser scales
    backends = create_gpu(mixed=False), get_backend()
    finders = [create_finder(backend, TilingConfig((64, 64)), tile=64) for backend in backends]
    actual, expected = (list(finder.detect_files(paths)) for finder in finders)
    assert isinstance(actual.pop(2), InputError) and isinstance(expected.pop(2), InputError)
    for (image, boxes, _), (cpu_image, cpu_boxes, _) in zip(actual, expected, strict=True):
        assert image == cpu_image and len(cpu_boxes) > 5
        assert (
            boxes.compute_iou(cpu_boxes).max(0) > 0.99
        ).mean() > 0.9  # near ties may go either way


@pytest.mark.parametrize("failing_stage", [None, "produce", "submit"])
def test_the_pipeline_reads_one_item_ahead_and_loses_no_result(gpu, failing_stage):
    events = []

    def record(stage, item):
        if (stage, item) == (failing_stage, 2):
            raise InputError("failed")
        events.append(f"{stage} {item}")
        return item

    def submit(item):
        record("submit", item)
        return lambda: record("collect", item)

    results = gpu.map_pipelined((record("produce", item) for item in range(3)), submit)
    assert next(results) == 0
    assert events == ["produce 0", "submit 0", "produce 1", "collect 0", "submit 1"]
    assert next(results) == 1
    if failing_stage:
        with pytest.raises(InputError):
            next(results)
    else:
        assert list(results) == [2]
