"""Concurrent jobs on one GPU, each on a stream of its own."""

import threading

import numpy as np
import pytest

from scratchnet.training.jobs import Executor, JobResult
from tests.backends.cuda.tiny_network import assert_same_bits, create_batches, create_trainer
from tests.emulator import create_emulated_backend, memory


def create_training_job(genome):
    def job(data, on_step):
        trainer = create_trainer(data.backend, genome=genome)
        losses = [trainer.epoch(data, epoch, 0, on_step) for epoch in range(2)]
        return JobResult({"loss": losses[-1]}, trainer.state_dict())

    return job


def test_concurrent_jobs_end_with_the_bits_of_sequential_ones(gpu):
    jobs = [create_training_job(f"{width}-4-0.3-0.7-0.3") for width in (2, 4, 8)]
    streams = set()

    def record_stream(job):
        streams.add(gpu.xp.cuda.get_current_stream())

    results = list(Executor(gpu, create_batches).run(jobs, record_stream))
    assert gpu.xp.cuda.get_current_stream() not in streams
    gpu.stream_count = 1
    for actual, expected in zip(
        results, Executor(gpu, create_batches).run(jobs, record_stream), strict=True
    ):
        assert actual.metrics == expected.metrics
        assert_same_bits(actual.weights, expected.weights)


def step_until(condition, gpu, on_step):
    for _ in range(10**6):
        if condition():
            return
        gpu.limit_queued_steps()
        on_step()
    raise AssertionError("the other job never ran")


def test_a_job_lets_the_others_run_while_it_waits(gpu):
    streams = []

    def job(shared, on_step):
        streams.append(gpu.xp.cuda.get_current_stream())
        step_until(lambda: len(streams) == 3, gpu, on_step)
        return "done"

    assert list(Executor(gpu, id).run([job] * 3, id)) == ["done"] * 3
    assert len(set(map(id, streams))) == 3


def test_only_a_job_that_does_not_fit_alone_is_abandoned(monkeypatch):
    gpu, attempts = create_emulated_backend(), []
    monkeypatch.setattr(memory.budget, "capacity", memory.budget.used + 10**6)

    def create_allocating_job(size):
        def job(shared, on_step):
            attempts.append(size)
            array = gpu.xp.empty(size, np.uint8)
            step_until(lambda: len(attempts) >= 3, gpu, on_step)
            return array.size

        return job

    results = Executor(gpu, id).run(map(create_allocating_job, [600_000, 2 * 10**6, 600_001]), id)
    assert list(results) == [600_000, None, 600_001]
    assert len(attempts) == 5


def test_a_failure_stops_the_other_jobs(gpu):
    def raise_error(shared, on_step):
        raise ValueError("this one")

    def run_forever(shared, on_step):
        step_until(lambda: False, gpu, on_step)

    thread_count = threading.active_count()
    with pytest.raises(ValueError, match="this one"):
        list(Executor(gpu, id).run([raise_error, *[run_forever] * 20], id))
    assert threading.active_count() == thread_count
