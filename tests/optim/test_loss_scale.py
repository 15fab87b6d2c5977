import functools

import numpy as np
import pytest

from scratchnet import nn, optim

MomentumSGD = functools.partial(optim.SGD, momentum=0.9)
pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


@pytest.fixture
def scaling_backend(backend, monkeypatch):
    """A back end that asks for loss scaling, as one in mixed precision does."""
    monkeypatch.setattr(backend, "initial_loss_scale", 1024.0)
    return backend


class ScaledTrainer:
    def __init__(self, backend, cls=MomentumSGD, scale=True):
        self.weight = nn.Parameter([[1.0, 2.0]], backend=backend)
        self.optimizer = cls([self.weight], 0.1, weight_decay=0.1)
        self.scaling = optim.LossScale(backend, growth_interval=3) if scale else None

    def step(self, coefficient):
        self.optimizer.zero_grad()
        loss = (self.weight**2 * [1, coefficient]).sum()
        loss.backward(self.scaling.scale if self.scaling else None)
        self.optimizer.step(self.scaling)

    def state(self):
        tensors = self.weight, *self.optimizer.named_tensors().values()
        return [tensor.numpy().tolist() for tensor in tensors]


@pytest.mark.parametrize("cls", [MomentumSGD, optim.AdamW], ids=["SGD", "AdamW"])
def test_scaled_training_equals_plain_training_without_the_steps_that_overflow(
    cls, scaling_backend
):
    trainer, plain = (
        ScaledTrainer(scaling_backend, cls),
        ScaledTrainer(scaling_backend, cls, scale=False),
    )
    for coefficient in np.inf, 1, 2, 3, 1, np.nan, -np.inf, 2:
        trainer.step(coefficient)
        if np.isfinite(coefficient):
            plain.step(coefficient)
        assert trainer.state() == plain.state()


def test_scale_halves_on_overflow_and_doubles_after_the_growth_interval(scaling_backend):
    trainer, scales = ScaledTrainer(scaling_backend), []
    for coefficient in 1, 1, np.inf, 1, 1, 1, 1, 1, 1, np.nan:
        trainer.step(coefficient)
        scales.append(trainer.scaling.scale.item())
    assert scales == [1024, 1024, 512, 512, 512, 1024, 1024, 1024, 2048, 1024]
    assert set(trainer.scaling.named_tensors()) == {"scale", "growth_tracker"}


def test_float32_has_no_scaling_no_state_and_no_skipped_steps(backend):
    trainer = ScaledTrainer(backend)
    for coefficient in 1, 1, 1, 1, np.nan:
        trainer.step(coefficient)
    assert trainer.scaling.scale.item() == 1 and trainer.scaling.named_tensors() == {}
    assert np.isnan(trainer.weight.numpy()).any()
