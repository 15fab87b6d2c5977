import copy

import numpy as np
import pytest

from scratchnet import get_backend
from scratchnet.errors import InputError
from scratchnet.optim import Steps, WarmCosine
from scratchnet.training.trainer import DivergenceError, Recipe
from tests.emulator import create_emulated_backend


def get_state_bytes(trainer):
    return {path: array.tobytes() for path, array in trainer.state_dict().items()}


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov", "adamw"])
def test_training_lowers_the_loss_and_resumes_bit_for_bit(create_trainer, optimizer):
    (original, batches), (resumed, _) = (
        create_trainer(optimizer=optimizer, ema_decay=0.9) for _ in range(2)
    )
    losses = [original.epoch(batches, index, 0) for index in range(3)]
    resumed.load_state_dict(original.state_dict())
    assert original.epoch(batches, 3, 0) == resumed.epoch(batches, 3, 0) < losses[0] / 2
    assert get_state_bytes(original) == get_state_bytes(resumed)


def test_the_schedule_is_evaluated_at_the_middle_of_each_step(create_trainer):
    calls = []

    class Schedule:
        def get_lr(self, epoch, epochs):
            calls.append((epoch, epochs))
            return 0

    trainer, batches = create_trainer(schedule=Schedule())
    before = trainer.optimizer.weights.copy()
    trainer.epoch(batches, 2, 0)
    np.testing.assert_allclose(calls, [(2 + 1 / 6, 4), (2.5, 4), (2 + 5 / 6, 4)])
    assert np.array_equal(trainer.optimizer.weights, before)


@pytest.mark.parametrize("to_gpu", [True, False])
def test_a_state_dict_moves_between_cpu_and_gpu(create_trainer, to_gpu):
    backends = get_backend(), create_emulated_backend()
    (source, source_batches), (target, target_batches) = map(
        create_trainer, backends if to_gpu else backends[::-1]
    )
    source.epoch(source_batches, 0, 0)
    target.load_state_dict(source.state_dict())
    differing = {
        path for path, _ in get_state_bytes(source).items() ^ get_state_bytes(target).items()
    }
    assert differing == {"scaling.scale", "scaling.calm"}
    assert target.epoch(target_batches, 1, 0) == pytest.approx(
        source.epoch(source_batches, 1, 0), rel=1e-2
    )


def test_overflowing_running_statistics_raise_though_the_loss_is_finite(create_trainer):
    trainer, batches = create_trainer()
    trainer.model.layers[0].norm.running_var.data[0] = np.inf
    with pytest.raises(DivergenceError, match="epoch 1"):
        trainer.epoch(batches, 0, 0)


@pytest.mark.parametrize("field", ["epochs", "batch_size"])
def test_zero_epochs_or_batch_size_is_refused(create_trainer, field):
    with pytest.raises(InputError, match="Can't train"):
        create_trainer(**{field: 0})


@pytest.mark.parametrize(
    ("optimizer", "batch_size", "peak"),
    [("nesterov", 32, 0.1), ("adamw", 32, 0.2), ("nesterov", 512, 0.4), ("nesterov", None, 0.4)],
)
def test_smaller_batches_lower_the_peak_learning_rate(optimizer, batch_size, peak):
    recipe = Recipe(1, WarmCosine(0.4), 128, optimizer).with_batch_size(batch_size)
    assert (recipe.batch_size, recipe.schedule.peak) == (batch_size or 128, pytest.approx(peak))


def test_a_step_schedule_is_independent_of_the_batch_size():
    assert Recipe(1, Steps(0.1)).with_batch_size(8) == Recipe(1, Steps(0.1), batch_size=8)


def test_an_unknown_optimizer_is_refused():
    with pytest.raises(InputError, match="no optimizer 'adam'; give sgd, nesterov, adamw"):
        Recipe(1, Steps(0.1), optimizer="adam")


@pytest.mark.parametrize("create_backend", [get_backend, create_emulated_backend])
def test_a_deep_copy_trains_as_the_original_does(create_trainer, create_backend):
    trainer, batches = create_trainer(create_backend(), ema_decay=0.9)
    trainer.epoch(batches, 0, 0)
    copied = copy.deepcopy(trainer)
    assert copied.epoch(batches, 1, 0) == trainer.epoch(batches, 1, 0)
    assert get_state_bytes(copied) == get_state_bytes(trainer)


@pytest.mark.parametrize("create_backend", [get_backend, create_emulated_backend])
def test_a_layer_frozen_between_epochs_stops_changing(create_trainer, create_backend):
    trainer, batches = create_trainer(create_backend())
    trainer.epoch(batches, 0, 0)
    trainer.model.layers[0].freeze()
    before = trainer.model.state_dict()
    trainer.epoch(batches, 1, 0)
    after = trainer.model.state_dict()
    changed_layers = {path.split(".")[1] for path in before if (before[path] != after[path]).any()}
    assert changed_layers == {"2", "3"}


def test_a_replayed_step_invalidates_a_pending_autograd_graph(create_trainer):
    trainer, batches = create_trainer(create_emulated_backend())
    trainer.epoch(batches, 0, 0)
    loss = (trainer.model.layers[3].weight ** 2).sum()
    trainer.epoch(batches, 1, 0)
    with pytest.raises(RuntimeError, match="updated in place"):
        loss.backward()
