"""PyTorch's side of a comparison computes what ours does."""

import numpy as np
import pytest

from benches.gpu.workloads import create_workload
from scratchnet import Tensor, models, nn, no_grad
from scratchnet.backends.detection import Grid, Priors
from scratchnet_apps.detect.config import DEFAULT
from tests.backends.closeness import assert_close


def test_the_detectors_loss_and_its_gradient_are_ours(torch, rng):
    from benches.gpu.torch_detection import compute_yolo_loss

    grids = [Grid(16, ((30, 20), (25, 40)), 2.5), Grid(8, ((6, 9), (15, 11)), 2.5)]
    priors, torch_priors = (
        Priors.from_grids(grids, 64, 48, f) for f in (np.asarray, torch.from_numpy)
    )
    raw = rng.standard_normal((2, len(priors.table), 8), np.float32)
    corners, labels = rng.uniform(0, 30, (2, 9, 2)), rng.integers(-1, 3, (2, 9))
    targets = np.dstack([corners, corners + rng.uniform(4, 30, corners.shape), labels]).astype("f")
    ours, theirs = Tensor(raw, requires_grad=True), torch.tensor(raw, requires_grad=True)
    expected = models.YoloLoss(priors, DEFAULT.objective)(ours, Tensor(targets))
    actual = compute_yolo_loss(theirs, torch.tensor(targets), torch_priors, DEFAULT.objective)
    expected.backward()
    actual.backward()
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(theirs.grad, ours.grad.numpy(), atol=1e-5)


@pytest.mark.parametrize("name", ["signs-default", "train-lean", "fast-mpn-cov-resnet18"])
def test_a_network_has_our_outputs_and_our_frozen_layers(torch, rng, name):
    pytest.importorskip("torchvision")
    from benches.torch_reference import convert_to_torch

    network = create_workload(name, tiny=True).network
    trainable = [p for p in convert_to_torch(network, tuned=True).parameters() if p.requires_grad]
    expected_count = sum(p.data.size for p in network.parameters() if p.requires_grad)
    assert sum(parameter.numel() for parameter in trainable) == expected_count
    side = 32 if name.startswith("signs") else 64
    images = rng.random((2, side, side, 3), np.float32)
    with no_grad(), torch.no_grad():
        expected = network.eval()(Tensor(images)).numpy()
        actual = convert_to_torch(network, tuned=True)(
            torch.tensor(images).permute(0, 3, 1, 2)
        ).numpy()
    assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["train-vit", "dinov2-batch-32"])
def test_the_gpu_reports_transformers_match_ours(torch, rng, name):
    from benches.gpu import torch_transformer

    network = create_workload(name, tiny=True).network
    for parameter in network.parameters():
        parameter.data += rng.uniform(-0.2, 0.2, parameter.shape).astype(np.float32)
    if name == "train-vit":
        module, side = torch_transformer.convert_classifier(network), 32
    else:
        module, side = torch_transformer.TorchDinov2(nn.fold(network)), 28
    images = rng.random((2, side, side, 3), np.float32)
    actual = module(torch.tensor(images).permute(0, 3, 1, 2)).detach().numpy()
    assert_close(actual, network(Tensor(images)).numpy())
