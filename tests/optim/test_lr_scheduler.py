"""The conformance tests compare each scheduler's usual steps with PyTorch's."""

import pytest

from scratchnet import nn, optim
from scratchnet.optim import lr_scheduler


def test_warm_restarts_take_a_fractional_epoch():
    optimizer = optim.Adam([nn.Parameter([1.0])], 8)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=1, T_mult=3)
    for epoch, expected in (0.5, 4), (1, 8), (2, 6), (2.5, 4), (4, 8):
        scheduler.step(epoch)
        assert scheduler.get_last_lr() == pytest.approx([expected])


def test_a_plateau_reduces_the_lr_of_a_group_that_was_added_later():
    optimizer = optim.Adam([nn.Parameter([1.0])], 1)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    scheduler.step(1)
    optimizer.add_param_group({"params": nn.Parameter([1.0]), "lr": 4})
    scheduler.step(1)
    assert (scheduler.get_last_lr(), scheduler.last_epoch) == ([0.5, 2], 2)
