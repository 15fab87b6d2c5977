"""A tiny sign network, its data and its trainer."""

import dataclasses

import numpy as np

from scratchnet import nn, optim
from scratchnet.data.augment import Augmentation
from scratchnet.data.batches import ImageBatches
from scratchnet.nn import init
from scratchnet.training.trainer import Recipe, Trainer
from scratchnet_apps.signs.genome import build_network, parse_genome

# Whole and partial vectors, both pools, and a shortcut of each kind.
GENOME = "8-12-0.3-0.7-16-12-0.7-20-16-0.3"
CLASS_COUNT = 43
IMAGE_SIZE = 16  # half of a sign's, which still splits the first layers' weight gradients along K
RECIPE = Recipe(epochs=1, schedule=optim.Steps(0.01), batch_size=6, ema_decay=0.9)
LABELS = np.array([0, 14, 42] * 4)


def draw_images():
    """Return a noisy checkerboard pattern for each label."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, 200, (CLASS_COUNT, 4, 4, 3)).repeat(4, 1).repeat(4, 2)
    noise = rng.integers(0, 56, (len(LABELS), IMAGE_SIZE, IMAGE_SIZE, 3))
    return (patterns[LABELS] + noise).astype(np.uint8)


def create_trainer(backend, optimizer="nesterov", genome=GENOME):
    with init.seeded(0):
        *layers, head = build_network(parse_genome(genome), CLASS_COUNT, dropout=0.1).layers
        model = nn.Sequential(*layers, nn.Linear(head.weight.shape[0] // 4, CLASS_COUNT)).to(
            backend
        )
    trainer = Trainer(model, dataclasses.replace(RECIPE, optimizer=optimizer))
    trainer.optimizer.set_lr(0.002)
    return trainer


def create_batches(backend):
    augmentation = Augmentation(rotation=10, exposure=0.2, blur=0.5, shade=0.5, cover=0.5)
    return ImageBatches(
        draw_images(), LABELS, CLASS_COUNT, backend, augmentation, label_smoothing=0.05
    )


def draw_batches(trainer, step_count):
    return create_batches(trainer.model.backend).draw(step_count, RECIPE.batch_size, [0])


def assert_same_bits(state, other):
    assert state.keys() == other.keys()
    assert [path for path in state if state[path].tobytes() != other[path].tobytes()] == []
