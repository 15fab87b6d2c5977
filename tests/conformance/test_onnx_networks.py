"""Complete networks with fewer channels, at a batch size that neither trace has."""

import copy
import itertools

import numpy as np
import pytest

from scratchnet import Tensor, models, nn
from scratchnet.export import Free, export
from scratchnet.export.layer_rules import decode_boxes
from scratchnet.models.ensemble import RULES
from scratchnet_apps.detect.config import VARIANTS
from scratchnet_apps.detect.planning import create_network
from tests.conformance.onnx_runtime import count_node_types, run_in_opencv, run_onnx
from tests.models.samples import assert_same_logits, compute_logits, make_images
from tests.models.test_saving import SIDES, randomize_vectors
from tests.support.narrow import patch_narrow_layers

BACKBONES = SIDES | {  # with last maps of several positions, for the norms to be fitted on
    "inception-v3": 171,
    "cbam-resnet18": 80,
    "se-resnet50-short": 80,
    "mpn-cov-512-resnet18-short": 160,
}
DESIGNS = {name: variant.design for name, variant in VARIANTS.items()} | {
    "patches": models.Design("patches", scales=4, spread=2.5)
}


@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_gives_its_logits_in_both_runtimes(name, rng, tmp_path, monkeypatch):
    patch_narrow_layers(monkeypatch)
    with nn.seeded(0):
        network = models.build(name, 5)
    for gate in (part for part in network.modules() if isinstance(part, nn.SqueezeExcite)):
        gate.fc2.weight.data[...] = rng.uniform(-1, 1, gate.fc2.weight.shape)
    pixels = make_images(BACKBONES[name], 5)
    if name == "alexnet":  # which has no norms to keep its signal from fading
        for weight in network.parameters():
            weight.data *= 2
    randomize_vectors(network, pixels, rng)
    export(network, pixels.shape[1:], path := tmp_path / "a")
    expected = compute_logits(network, pixels)
    assert_same_logits(run_onnx(path, pixels)["output"], expected)
    assert_same_logits(run_in_opencv(path, pixels, "output")[0], expected)
    if "mpn-cov" not in name:  # the image is transposed, and each CBAM's two rows, but no map
        gates = sum(isinstance(part, nn.CBAM) for part in network.modules())
        assert count_node_types(path)["Transpose"] == 1 + gates


@pytest.mark.parametrize("shape", [(14, 14, 256), (7, 7, 64), (16, 16, 24)], ids=str)
def test_the_covariance_root_converges_at_any_rank_and_scale(shape, rng, tmp_path):
    positions, channels = shape[0] * shape[1], shape[2]
    full = rng.standard_normal((positions, channels))
    maps = [
        full,
        full * 0,
        full * 0 + 3,
        full * 1e-6,
        full * 1e4,
        full[:, :1] * full[0],  # of rank one
        full[:, :5] @ full[:5] + 10,
        full * (np.arange(channels) % 3 == 0),  # dead channels
        full * np.geomspace(1, 1e-8, channels),
    ]
    x = np.float32(maps).reshape(-1, *shape)
    export(nn.CovariancePool(), shape, tmp_path / "a")
    actual = run_onnx(tmp_path / "a", x)["output"]
    native_roots = compute_logits(nn.CovariancePool(), x)
    for image, root, native in zip(np.float64(x), actual, native_roots, strict=True):
        rows = image.reshape(positions, channels)
        _, s, v = np.linalg.svd((rows - rows.mean(0)) / positions**0.5, full_matrices=False)
        exact = (v.T * s @ v)[np.triu_indices(channels)]
        rounding = 1e-6 * np.abs(image).max()
        assert np.abs(root - exact).max() <= 1e-4 * np.abs(exact).max() + rounding
        assert np.abs(root - native).max() <= 1e-3 * np.abs(exact).max() + rounding


@pytest.mark.parametrize("rule", RULES)
def test_an_exported_vote_matches_on_every_split_of_four_members(rule, rng, tmp_path):
    choices = np.array([*itertools.product(range(3), repeat=4)])
    scores = np.float32(rng.random((len(choices), 4, 3)) + 2 * np.eye(3)[choices])
    scores[::7] *= 60  # so confident that the other classes underflow
    vote = models.Vote(rule, [0.25] * 4 if rule == "A" else [0.4, 0.3, 0.2, 0.1], temperature=1.7)

    def function(x):
        return vote(*(x[:, member].softmax() for member in range(4))).exp()

    export(vote, (4, 3), tmp_path / "a", run=function)
    actual = run_onnx(tmp_path / "a", scores)["output"]
    np.testing.assert_allclose(actual, function(Tensor(scores)).numpy(), atol=1e-6)


@pytest.mark.parametrize("name", DESIGNS)
def test_a_detector_decodes_its_boxes_at_any_size(name, rng, tmp_path, monkeypatch):
    patch_narrow_layers(monkeypatch)
    design, pixels = DESIGNS[name], make_images(128, 3)[:, :96]
    with nn.seeded(0):
        network = create_network(design, 3, rng.uniform(5, 90, (3 * design.scales, 2)), None, 0)
    for head in network.heads:
        head.get_anchor_parameters()[1].data[...] = 0
    randomize_vectors(network, pixels, rng)
    exact = copy.deepcopy(network).to("portable", np.float64)
    raw = compute_logits(exact, np.float64(pixels))
    expected = exact.backend.decode_boxes(raw, exact.priors(128, 96))
    assert len(np.unique(expected[..., 5])) == 3

    free = Free("height", 32), Free("width", 32), 3
    for path, shape in (tmp_path / "free", free), (tmp_path / "fixed", (96, 128, 3)):
        export(network, shape, path, run=lambda x: decode_boxes(network, x))
        assert_same_boxes(run_onnx(path, pixels)["output"], expected, raw)
        assert count_node_types(path)["Transpose"] == 1 + design.scales
    assert_same_boxes(run_in_opencv(tmp_path / "fixed", pixels, "output")[0], expected, raw)


def assert_same_boxes(actual, expected, raw):
    """Corners as fractions of the image, or of a larger box, and classes unless two all but tie."""
    scale = np.maximum(np.ptp(expected[..., :4], -1, keepdims=True), 128)
    assert np.abs((actual - expected)[..., :4] / scale).max() <= 1e-4
    assert np.abs(actual - expected)[..., 4].max() <= 1e-4
    chosen = np.take_along_axis(raw[..., 5:], actual[..., 5:].astype(int), -1)[..., 0]
    assert (raw[..., 5:].max(-1) - chosen).max() <= 1e-4
