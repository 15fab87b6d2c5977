"""Every kind of weather member, through the real trainer and the real launch code."""

import numpy as np
import pytest

from scratchnet import Tensor, get_backend, models, nn, optim
from scratchnet.training.trainer import Recipe, Trainer
from tests.backends.cuda.reference import randomize_norms
from tests.models.samples import make_images
from tests.support.narrow import patch_narrow_layers

SIDES = {
    "alexnet": 223,
    "inception-v3": 107,
    "resnet18": 64,
    "resnet50": 48,
    "se-resnet18": 64,
    "cbam-resnet18": 48,
    "drn-d-22": 24,
    "mpn-cov-resnet18": 48,
    "mpn-cov-512-resnet18": 32,
    "fast-mpn-cov-resnet18": 32,
}


def run_three_steps(name, backend):
    """Return the losses of an eager, a captured and a replayed step, and the flat weight update."""
    with nn.seeded(0):
        network = models.build(name, 3)
    randomize_norms(network)
    trainer = Trainer(network.to(backend), Recipe(1, optim.Steps(0), 3, "sgd", weight_decay=0))
    trainer.optimizer.set_lr(0.001)
    batch = (
        Tensor(make_images(SIDES[name], 3), backend=backend),
        Tensor(np.arange(3), backend=backend),
    )
    before = [parameter.numpy() for parameter in network.parameters()]
    losses = np.array([trainer.step(*batch).item() for _ in range(3)])
    pairs = zip(network.parameters(), before, strict=True)
    return losses, np.concatenate([(parameter.numpy() - old).ravel() for parameter, old in pairs])


@pytest.mark.parametrize("name", SIDES)
def test_training_matches_the_cpu(gpu, name, monkeypatch, caplog):
    patch_narrow_layers(monkeypatch)
    losses, update = run_three_steps(name, gpu)
    cpu_losses, cpu_update = run_three_steps(name, get_backend("cpu"))
    assert "without a CUDA graph" not in caplog.text
    np.testing.assert_allclose(losses, cpu_losses, rtol=2e-3)
    # Float16 moves a few values across a ReLU, or changes a pool's argmax.
    assert np.linalg.norm(update - cpu_update) < 0.1 * np.linalg.norm(cpu_update)
