"""Epochs whose batches are loaded inside the step's graph."""

import itertools

import numpy as np
import pytest

from scratchnet import Tensor, nn, optim
from scratchnet.backends.cuda.graphs import MAX_QUEUED_STEPS
from scratchnet.data.loader import CapturableBatches, Loader
from scratchnet.training.trainer import Recipe, Trainer
from tests.backends.cuda.tiny_network import assert_same_bits
from tests.emulator import create_emulated_backend, streams


class TableLoader(Loader):
    capturable = True

    def __init__(self, backend, step_count, batch_size, is_streamed):
        self.backend, self.is_streamed = backend, is_streamed
        self.table = backend.xp.empty((step_count, batch_size, 3), np.float32)

    def start_epoch(self, seed):
        table = np.random.default_rng(seed).random(self.table.shape, np.float32)
        if self.is_streamed:
            return ([Tensor(rows, backend=self.backend)] for rows in table)
        self.backend.copy_from_host(self.table, table)
        return itertools.repeat((), len(table))

    def load_batch(self, step_index, *inputs):
        (rows,) = inputs or [Tensor(self.table[step_index][0], backend=self.backend)]
        return rows, rows.softmax()


class TableBatches(CapturableBatches):
    def __init__(self, backend, is_streamed=False):
        self.backend, self.is_streamed = backend, is_streamed

    def __len__(self):
        return 12

    def create_loader(self, step_count, batch_size):
        return TableLoader(self.backend, step_count, batch_size, self.is_streamed)


def create_trainer(backend, steps=None):
    with nn.seeded(0):
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.1)).to(backend)
    return Trainer(model, Recipe(3, optim.WarmCosine(0.1), batch_size=4, steps_per_epoch=steps))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_one_graph_serves_all_epochs_and_gives_the_bits_of_manual_steps(gpu, captures, is_streamed):
    batches, trainer, losses = TableBatches(gpu, is_streamed), create_trainer(gpu), []
    for epoch in range(3):
        losses.append(trainer.epoch(batches, epoch, 7))
        trainer.model.eval()
    assert len(captures) == 1

    expected = create_trainer(gpu)
    for epoch in range(3):
        step_losses = []
        for step, batch in enumerate(batches.draw(3, 4, [7, epoch])):
            expected.optimizer.set_lr(expected.recipe.schedule.get_lr(epoch + (step + 0.5) / 3, 3))
            step_losses.append(expected.step(*batch).item())
        assert losses[epoch] == float(sum(np.float32(step_losses))) / 3
    assert_same_bits(trainer.state_dict(), expected.state_dict())


def test_a_change_between_epochs_takes_effect(gpu, captures):
    def train():
        batches, trainer = TableBatches(gpu), create_trainer(gpu)
        trainer.epoch(batches, 0, 0)
        trainer.optimizer.momentum = 0.1
        trainer.epoch(batches, 1, 0)
        return trainer.state_dict()

    replayed = train()
    gpu.supports_graphs = False
    assert_same_bits(replayed, train())
    assert len(captures) == 2


def test_an_overridden_draw_is_used(gpu):
    class ZeroBatches(TableBatches):
        def draw(self, steps, size, seed):
            return ((x, y * 0) for x, y in super().draw(steps, size, seed))

    assert create_trainer(gpu).epoch(ZeroBatches(gpu), 0, 0) == 0


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_one_nonfinite_value_is_detected(gpu, value):
    arrays = [np.full(size, 3e38, np.float32) for size in (1, 300, 7)]
    assert gpu.are_finite([*map(gpu.asarray, arrays)])
    arrays[1][-1] = value
    assert not gpu.are_finite([*map(gpu.asarray, arrays)])


def test_the_host_stays_a_bounded_number_of_steps_ahead():
    gpu, stream = create_emulated_backend(), streams.get_current_stream()
    queued_counts, pending_counts = [], []

    def count_pending_steps():
        queued_counts.append(stream._queued)
        pending_counts.append(sum(count > stream._awaited for count in queued_counts))

    trainer = create_trainer(gpu, steps=3 * MAX_QUEUED_STEPS)
    trainer.epoch(TableBatches(gpu), 0, 0, count_pending_steps)
    assert MAX_QUEUED_STEPS // 2 <= max(pending_counts) <= MAX_QUEUED_STEPS
