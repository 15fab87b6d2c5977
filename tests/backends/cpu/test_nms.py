import numpy as np
import pytest

from scratchnet import get_backend
from scratchnet.backends.cpu import vision


@pytest.mark.parametrize("seed", range(12))
def test_nms_in_rounds_matches_portable(seed, monkeypatch):
    rng, count = np.random.default_rng(seed), [0, 1, 40, 700][seed % 4]
    corners = rng.uniform(0, [60, 600, 6000][seed % 3], (2, count, 2)) * [1, 0.1]
    sizes, scores = rng.uniform(0, 60, corners.shape), rng.random((2, count)).round(2)
    boxes = np.dstack([corners, corners + sizes, scores, rng.integers(2, size=scores.shape)])
    arguments = boxes.astype(np.float32), 0.1, rng.choice([0, 0.45, 0.9]), rng.choice([5, 1000])
    expected = get_backend("portable").nms(*arguments)
    for pair_count in 1, 50, vision.NMS_PAIR_COUNT:
        monkeypatch.setattr(vision, "NMS_PAIR_COUNT", pair_count)
        np.testing.assert_array_equal(get_backend("cpu").nms(*arguments), expected)
