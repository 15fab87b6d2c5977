"""Captured steps and inference, against the same work launched from Python."""

import gc
import itertools

import numpy as np
import pytest

from scratchnet import Tensor, nn, optim
from scratchnet.backends.cuda import matmul
from scratchnet.backends.portable.base import BaseOps
from scratchnet.data.augment import Augmentation
from scratchnet.data.batches import ImageBatches
from scratchnet.training.scoring import Classifier, classify
from scratchnet.training.trainer import Recipe, Trainer
from tests.backends.cuda.tiny_network import (
    assert_same_bits,
    create_trainer,
    draw_batches,
    draw_images,
)

SMALL_GENOME = "4-6-0.3-0.7-0.3-8-8-0.7"


def run_with_and_without_graphs(gpu, run):
    """Return the results of `run` with CUDA graphs, and then eagerly."""
    replayed = run()
    gpu.supports_graphs = False
    return replayed, run()


@pytest.mark.parametrize("optimizer", ["nesterov", "adamw"])
def test_replayed_steps_give_the_eager_bits_on_new_batches_and_learning_rates(
    gpu, captures, optimizer
):
    def run():
        trainer, losses = create_trainer(gpu, optimizer, SMALL_GENOME), []
        for step, batch in enumerate(draw_batches(trainer, 5)):
            trainer.optimizer.set_lr(0.002 * (1 + step))
            losses.append(trainer.step(*batch))
            gc.collect(1)
        return trainer.state_dict() | {"losses": np.array([loss.item() for loss in losses])}

    replayed, eager = run_with_and_without_graphs(gpu, run)
    assert_same_bits(replayed, eager)
    assert (len(captures), len(set(eager["losses"]))) == (1, 5)


def reassign(owner, name, value):
    assert getattr(owner, name) != value  # a misspelled name would change nothing
    setattr(owner, name, value)


CHANGES = {
    "dropout": lambda trainer: reassign(trainer.model.layers[-2], "p", 0.5),
    "frozen norm": lambda trainer: trainer.model.layers[1].first.norm.eval(),
    "momentum": lambda trainer: reassign(trainer.optimizer, "momentum", 0.1),
    "frozen weight": lambda trainer: reassign(
        trainer.model.layers[-1].bias, "requires_grad", False
    ),
    "loss": lambda trainer: reassign(trainer, "loss_fn", lambda y, _: (y * y).mean()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_capture_takes_effect(gpu, captures, change):
    def run():
        trainer = create_trainer(gpu, genome=SMALL_GENOME)
        for step, batch in enumerate(draw_batches(trainer, 3)):
            if step == 2:
                CHANGES[change](trainer)
            trainer.step(*batch)
        return trainer.state_dict()

    assert_same_bits(*run_with_and_without_graphs(gpu, run))
    assert captures


def test_inference_is_replayed_and_takes_a_short_last_batch(gpu, captures):
    model = create_trainer(gpu, genome=SMALL_GENOME).model
    replayed, eager = run_with_and_without_graphs(
        gpu, lambda: classify(model, draw_images()[:11], batch_size=3)
    )
    assert np.array_equal(replayed, eager)
    assert (len(captures), len(np.unique(eager, axis=0))) == (1, 11)


def test_a_classifier_keeps_its_graph_and_reads_the_current_weights(gpu, captures):
    trainer, zooms = create_trainer(gpu, genome=SMALL_GENOME), (1, 1.2)
    pixels = gpu.store_dataset(draw_images()[:2])
    classifier = Classifier(trainer.model, zooms=zooms)
    before, _ = classifier(pixels), classifier(pixels)
    trainer.model.train()
    trainer.step(*next(draw_batches(trainer, 1)))
    after = classifier(pixels)
    assert np.array_equal(after, classify(trainer.model, pixels, zooms=zooms))
    assert len(captures) == 1 and not np.array_equal(after, before)


def test_a_classifier_takes_smaller_and_larger_batches_after_its_capture(gpu, rng):
    classifier = Classifier(nn.Sequential(nn.Flatten(), nn.BatchNorm(12)).to(gpu))
    for count in 3, 3, 1, 5, 2, 4:
        pixels = rng.integers(0, 256, (count, 2, 2, 3), np.uint8)
        exponentials = np.exp(pixels.reshape(count, -1) / 255)
        np.testing.assert_allclose(
            classifier(pixels), exponentials / exponentials.sum(1)[:, None], rtol=1e-4
        )


class StatefulModule(nn.Module):
    def __init__(self):
        self.factors = itertools.count(1)

    def forward(self, x):
        return x * next(self.factors)


class CapturableLambda(nn.Module):
    capturable = True

    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


def train_with_layer(gpu, layer):
    with nn.seeded(0):
        model = nn.Sequential(nn.Linear(3, 3), layer).to(gpu)
    trainer = Trainer(model, Recipe(1, optim.Steps(0.1)))
    trainer.optimizer.set_lr(0.1)
    x = Tensor(np.eye(3, dtype=np.float32), backend=gpu)
    return [trainer.step(x, x).item() for _ in range(4)]


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (StatefulModule, "set `capturable = True` on StatefulModule"),
        (lambda: CapturableLambda(lambda x: x * x.max().item()), "waits for the GPU"),
        (lambda: CapturableLambda(lambda x: x * np.arange(3, dtype=np.float32)), "H2D"),
        (lambda: CapturableLambda(lambda x: (x.double() @ x.double()).float()), "cuBLAS"),
    ],
)
def test_a_step_that_cannot_be_captured_runs_eagerly_and_logs_the_cause(
    gpu, captures, caplog, layer, cause
):
    replayed, eager = run_with_and_without_graphs(gpu, lambda: train_with_layer(gpu, layer()))
    assert replayed == eager
    (message,) = caplog.messages
    assert message.startswith("Running without a CUDA graph") and cause in message
    assert not captures and gc.isenabled()


@pytest.mark.parametrize(
    ("is_declared", "reads_on_host", "capture_count", "cublas_call_count"),
    [(True, False, 1, 0), (True, True, 0, 0), (False, False, 0, 12)],
)
def test_a_step_uses_cublas_at_every_call_or_at_none(
    gpu, captures, monkeypatch, is_declared, reads_on_host, capture_count, cublas_call_count
):
    layer = CapturableLambda(lambda x: x @ x * (x.max().item() if reads_on_host else 1))
    layer.capturable, cublas_calls = is_declared, record_cublas_calls(monkeypatch)
    monkeypatch.setattr(matmul, "MIN_CUBLAS_MACS", 1)
    train_with_layer(gpu, layer)
    assert (len(captures), len(cublas_calls)) == (capture_count, cublas_call_count)


def test_a_large_product_uses_cublas_except_in_a_capture(gpu, monkeypatch):
    monkeypatch.setattr(matmul, "MIN_CUBLAS_MACS", 2 * 3**3)
    cublas_calls, x = record_cublas_calls(monkeypatch), np.arange(18, dtype="f").reshape(2, 3, 3)
    large = gpu.asarray(x)
    small_product, product = gpu.matmul(large[0], large[0]), gpu.matmul(large, large)
    replayed_product = gpu.capture_graph(lambda: gpu.matmul(large, large), [])()
    assert cublas_calls == [x.shape]
    np.testing.assert_array_equal(gpu.to_host(small_product), x[0] @ x[0])
    np.testing.assert_array_equal([*map(gpu.to_host, (product, replayed_product))], [x @ x] * 2)


def record_cublas_calls(monkeypatch):
    """Return a list that grows with the first operand's shape in each portable `matmul`."""
    shapes = []
    monkeypatch.setattr(BaseOps, "matmul", lambda _, a, b: shapes.append(a.shape) or a @ b)
    return shapes


def test_a_module_marked_capturable_is_captured(gpu, captures):
    replayed, eager = run_with_and_without_graphs(
        gpu, lambda: train_with_layer(gpu, CapturableLambda(Tensor.tanh))
    )
    assert (replayed, len(captures)) == (eager, 1)


@pytest.mark.parametrize(
    "function", [Tensor.tanh, lambda x: x @ x], ids=["captured", "uncapturable"]
)
def test_a_graphs_memory_is_freed_with_its_trainer(gpu, function):
    def measure_bytes_after_training():
        train_with_layer(gpu, CapturableLambda(function))
        gc.collect()
        return gpu.xp.get_default_memory_pool().used_bytes()

    assert measure_bytes_after_training() == measure_bytes_after_training()


def test_a_graph_reuses_its_own_memory_and_shares_it_with_no_other_array(gpu):
    def double_ten_times(x):
        for _ in range(10):
            x = x + x
        return x

    pool, x = gpu.xp.get_default_memory_pool(), gpu.asarray(np.ones(1024, np.float32))
    double_ten_times(x)
    gc.collect()
    before = pool.used_bytes()
    graph = gpu.capture_graph(double_ten_times, [x])
    assert pool.used_bytes() - before == 3 * x.nbytes  # its input, and two that alternate
    others = [x * 7 for _ in range(4)]
    assert (graph(x) == 1024).all() and all((other == 7).all() for other in others)


def test_an_epoch_does_not_replay_a_graph_that_was_captured_in_eval_mode(gpu):
    model = nn.Sequential(nn.Flatten(), norm := nn.BatchNorm(12), nn.Linear(12, 3)).to(gpu)
    pixels = np.random.default_rng(0).integers(0, 256, (16, 2, 2, 3), np.uint8)
    batches = ImageBatches(pixels, np.arange(16) % 3, 3, gpu, Augmentation())
    trainer = Trainer(model, Recipe(2, optim.Steps(0.01), 4))
    trainer.epoch(batches, 0, 0, on_step=model.eval)
    before = norm.running_mean.numpy()
    trainer.epoch(batches, 1, 0)
    assert (norm.running_mean.numpy() != before).all()


def test_an_epoch_calls_the_step_of_a_subclass(gpu):
    class RecordingTrainer(Trainer):
        def step(self, inputs, targets):
            losses.append(super().step(inputs, targets))
            return losses[-1]

    losses, model = [], nn.Sequential(nn.Flatten(), nn.Linear(12, 3)).to(gpu)
    batches = ImageBatches(
        np.zeros((8, 2, 2, 3), np.uint8), np.arange(8) % 3, 3, gpu, Augmentation()
    )
    RecordingTrainer(model, Recipe(1, optim.Steps(0.01), 4)).epoch(batches, 0, 0)
    assert len(losses) == 2
