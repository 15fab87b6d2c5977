"""A sign network, through the real trainer and the real launch code."""

import numpy as np
import pytest

from scratchnet import get_backend
from scratchnet.training.scoring import classify
from tests.backends.cuda.tiny_network import (
    GENOME,
    assert_same_bits,
    create_batches,
    create_trainer,
    draw_batches,
    draw_images,
)
from tests.emulator import create_emulated_backend


# Float16 keeps three digits and float32 seven, and ten steps lose some. The pools are averages:
# a rounding that changes a max pool's argmax sends a gradient elsewhere, and then even two float32
# back ends drift apart.
@pytest.mark.parametrize(("mixed", "tolerance"), [(True, 1e-2), (False, 1e-4)])
def test_training_matches_the_cpu(create_gpu, mixed, tolerance):
    def run(backend):
        trainer = create_trainer(backend, genome=GENOME.replace("0.3", "0.7"))
        trainer.optimizer.set_lr(0.004)
        losses = [trainer.step(*batch).item() for batch in draw_batches(trainer, 10)]
        return losses, classify(trainer.result, draw_images())

    (losses, probabilities), (cpu_losses, cpu_probabilities) = (
        run(create_gpu(mixed=mixed)),
        run(get_backend()),
    )
    assert cpu_losses[-1] < 0.7 * cpu_losses[0]
    np.testing.assert_allclose(losses, cpu_losses, rtol=tolerance, equal_nan=False)
    np.testing.assert_allclose(probabilities, cpu_probabilities, rtol=tolerance, equal_nan=False)


def test_an_overflow_skips_the_step_and_lowers_the_scale_until_training_continues(gpu):
    trainer = create_trainer(gpu, "adamw")
    (batch,) = draw_batches(trainer, 1)

    def get_optimizer_state():
        state = {name: t.numpy() for name, t in trainer.optimizer.named_tensors().items()}
        return state | {"weights": gpu.to_host(trainer.optimizer.weights)}

    # A gradient of the logits near 1/6, times this, is over twice float16's largest value.
    trainer.scaler.scale.data.fill(2.0**20)
    before = get_optimizer_state()
    assert np.isfinite(trainer.step(*batch).item())
    assert trainer.scaler.scale.item() == 2**19
    assert_same_bits(get_optimizer_state(), before)

    for _ in range(5):
        trainer.step(*batch)
    after = get_optimizer_state()
    assert after["steps"] == 5 - np.log2(2**19 / trainer.scaler.scale.item()) > 0
    assert np.isfinite(after["weights"]).all()
    assert (after["weights"] != before["weights"]).mean() > 0.9


def test_a_resumed_run_ends_with_the_same_bits(gpu):
    uninterrupted, resumed, data = create_trainer(gpu), create_trainer(gpu), create_batches(gpu)
    uninterrupted.epoch(data, done=0, seed=0)
    resumed.load_state_dict(uninterrupted.state_dict())
    for trainer in uninterrupted, resumed:
        trainer.epoch(data, done=1, seed=0)
    assert_same_bits(resumed.state_dict(), uninterrupted.state_dict())


def test_no_bit_depends_on_the_order_in_which_threads_run():
    trainers = [create_trainer(create_emulated_backend(seed=seed)) for seed in (1, 2)]
    for trainer in trainers:
        trainer.step(*next(draw_batches(trainer, 1)))
    assert_same_bits(*(trainer.state_dict() for trainer in trainers))
