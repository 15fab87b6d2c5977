"""A hook runs even on a layer that a fused block, a folded network or a replay would bypass."""

import numpy as np
import pytest

from scratchnet import Tensor, nn, no_grad
from scratchnet.nn.summary import summarize
from scratchnet.training.scoring import Classifier
from tests.backends.closeness import assert_close

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
IMAGES = Tensor(PIXELS.astype(np.float32) / 255)


def build_network():
    with nn.seeded(0):
        wiring = nn.Wiring([nn.ConvNorm(4, 4), nn.Sum()], [[-1], [0, -1]])
        return nn.Sequential(
            nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm(4), nn.ReLU()),
            wiring,
            nn.ResidualBlock(4, 4, 8, pool="max"),
            nn.GlobalAvgPool(),
            nn.Linear(8, 3),
        ).eval()


every_path = pytest.mark.parametrize("path", [path for path, _ in build_network().named_modules()])


def record_outputs(module):
    outputs = []
    return outputs, module.register_forward_hook(lambda _, args, y: outputs.append(y.numpy()))


@every_path
def test_a_hook_runs_in_the_network_in_its_folded_copy_and_in_a_summary(path):
    network = build_network()
    expected = network(IMAGES)
    outputs, _ = record_outputs(network.get_submodule(path))
    assert_close(network(IMAGES), expected)
    assert_close(nn.fold(network)(IMAGES), expected)
    summarize(network, IMAGES.shape[1:])
    assert len(outputs) == 3
    assert_close(outputs[1], outputs[0])


@every_path
def test_a_hook_added_between_repeated_predictions_runs_until_it_is_removed(path):
    classifier = Classifier(network := build_network())
    expected, *_ = [classifier(PIXELS) for _ in range(3)]
    outputs, handle = record_outputs(network.get_submodule(path))
    with handle:
        for _ in range(3):
            assert_close(classifier(PIXELS), expected)
    classifier(PIXELS)
    assert len(outputs) == 3


@no_grad()
def test_every_module_of_a_replayed_folded_network_runs_its_hook():
    folded, called = nn.fold(build_network()), []
    for module in folded.modules():
        for _ in range(3):
            folded(IMAGES)
        with module.register_forward_pre_hook(lambda module, _: called.append(module)):
            folded(IMAGES)
    assert called == folded.modules()


def test_a_hook_may_remove_itself():
    layer, calls = nn.Tanh(), []
    handle = layer.register_forward_pre_hook(lambda *_: handle.remove())
    layer.register_forward_hook(lambda *_: calls.append(None))
    layer(layer(IMAGES))
    handle.remove()
    assert len(calls) == 2
