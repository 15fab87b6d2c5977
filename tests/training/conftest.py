import numpy as np
import pytest

from scratchnet import get_backend, nn, optim
from scratchnet.data.augment import Augmentation
from scratchnet.data.batches import ImageBatches
from scratchnet.training.trainer import Recipe, Trainer


@pytest.fixture
def create_trainer():
    """Return a factory of a tiny network's trainer and data: ten reddish or greenish images."""

    def create(backend=None, **overrides):
        backend, labels = backend or get_backend(), np.arange(10) % 2
        pixels = np.random.default_rng(0).integers(0, 128, (10, 4, 4, 3), np.uint8)
        pixels[np.arange(10), ..., labels] += 100
        with nn.seeded(0):
            layers = nn.ConvNorm(3, 8), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 2)
        recipe = Recipe(
            **{"epochs": 4, "schedule": optim.Steps(0.01), "batch_size": 4, **overrides}
        )
        batches = ImageBatches(pixels, labels, 2, backend, Augmentation(exposure=0.2))
        return Trainer(nn.Sequential(*layers).to(backend), recipe), batches

    return create
