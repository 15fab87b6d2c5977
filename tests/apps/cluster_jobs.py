"""The jobs that the cluster tests send to workers, which import them from here."""

import itertools
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from scratchnet.training import fitting
from scratchnet.training.jobs import JobResult
from scratchnet.training.trainer import DivergenceError, Trainer


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class FaultInjector:
    """Wraps `prepare`, and kills the first worker that reaches training step `fatal_step`.

    With `raylet_pid`, only that node's worker is killed, and the node with it.
    """

    prepare: Callable
    marker_path: Path
    fatal_step: int
    driver_pid: int
    raylet_pid: int | None = None

    def __call__(self, *args, **kwargs):
        if os.getpid() != self.driver_pid:
            fitting.CHECKPOINT_SECONDS = -1
            if self.raylet_pid in (None, os.getppid()):
                self._patch_trainer_step()
        return self.prepare(*args, **kwargs)

    def _patch_trainer_step(self):
        original_step, step_numbers = Trainer.step, itertools.count(1)

        def step(*args):
            if next(step_numbers) == self.fatal_step:
                with suppress(FileExistsError):
                    self.marker_path.touch(exist_ok=False)
                    if self.raylet_pid:
                        os.kill(self.raylet_pid, signal.SIGKILL)
                    kill_process()
            return original_step(*args)

        Trainer.step = step


def create_fine_tune_context(*args, **kwargs):
    """Call `FineTuneContext`, which can't be pickled itself while the driver has it patched."""
    from scratchnet_apps.weather.finetuning import FineTuneContext

    return FineTuneContext(*args, **kwargs)


def describe_backend(backend):
    return backend.description


def emit_event(shared, on_step):
    on_step("event", 1)
    return JobResult({"shared": shared}, {})


def raise_memory_error(shared, on_step):
    raise MemoryError


def raise_divergence(shared, on_step):
    raise DivergenceError("The loss stopped being finite.")


def divide_by_zero(shared, on_step):
    return 1 / 0


def kill_worker(shared, on_step):
    kill_process()
