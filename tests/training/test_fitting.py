import numpy as np
import pytest

from scratchnet import optim
from scratchnet.errors import InputError
from scratchnet.modelfile import read_tensors, write_tensors
from scratchnet.training import fitting
from scratchnet.training.runs import Run
from scratchnet.training.trainer import DivergenceError
from scratchnet.watcher import SILENT


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", -1)
    return Run(tmp_path, "test", {}, "", None)


def fit(trainer_and_batches, run):
    return fitting.fit(*trainer_and_batches, lambda network: {"score": 7}, run, 0, SILENT)


def test_fit_writes_a_row_per_epoch_and_a_second_call_trains_nothing(create_trainer, run):
    first, second = fit(create_trainer(), run), fit(create_trainer(), run)
    assert [(row["epoch"], row["score"]) for row in first.history] == [(n, 7) for n in (1, 2, 3, 4)]
    assert first.history == second.history == run.read_metrics()
    assert (first.image_count, second.image_count) == (4 * 3 * 4, 0)


def test_divergence_keeps_the_last_finite_checkpoint(create_trainer, run):
    with pytest.raises(DivergenceError, match="epoch 3"):
        fit(create_trainer(schedule=optim.Steps(0.01, ((2, 1e30),))), run)
    reference, batches = create_trainer()
    losses = [reference.epoch(batches, index, 0) for index in range(2)]
    state, _ = read_tensors(run.directory / "checkpoint.safetensors")
    np.testing.assert_equal(state, reference.state_dict())
    assert [row["loss"] for row in run.read_metrics()] == losses


def test_another_networks_checkpoint_is_refused_and_kept(create_trainer, run):
    path = run.directory / "checkpoint.safetensors"
    write_tensors(path, {"weight": np.ones(2)}, {"history": []})
    before = path.read_bytes()
    with pytest.raises(InputError, match="from another run"):
        fit(create_trainer(), run)
    assert path.read_bytes() == before
