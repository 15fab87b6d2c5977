import gc

import numpy as np
from PIL import Image

from scratchnet import Tensor, models
from scratchnet.detection.predictor import Finder, create_detection_model
from scratchnet.detection.tiling import TilingConfig
from tests.emulator import create_emulated_backend


def build_detector():
    anchors = [(4 + 3 * index, 5 + 2 * index) for index in range(6)]
    return models.build_yolo(models.Design("tiny", 1 / 16, 2, depths=(2, 1)), 2, anchors).eval()


def test_a_finder_keeps_its_priors_when_their_cache_drops_them(rng, caplog):
    network = build_detector().to(create_emulated_backend())
    finder = Finder(create_detection_model(network, [], TilingConfig((32, 32)), "tiny"), 1e-4)
    image = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8))
    expected = finder(image).xyxy
    assert len(expected)
    for _ in range(2):
        for index in range(16):
            network.priors(64 + 32 * index, 32)
        gc.collect()
        network.priors(32, 32)
        for _ in range(2):
            np.testing.assert_array_equal(finder(image).xyxy, expected)
    assert not caplog.messages


def test_detect_calls_the_forward_of_a_subclass(rng):
    class Inverted(models.Detector):
        def forward(self, x):
            return super().forward(1 - x)

    network, x = build_detector(), Tensor(rng.random((1, 32, 32, 3), np.float32))
    inverted = Inverted(network.layers, network.sources)
    expected = network.detect(1 - x, 1e-4).numpy()
    assert not np.array_equal(network.detect(x, 1e-4).numpy(), expected)
    np.testing.assert_array_equal(inverted.detect(x, 1e-4).numpy(), expected)
