"""What the GPU benchmarks share: a back end, exclusive use of the GPU, a timer and result rows."""

import argparse
import faulthandler
import fcntl
import itertools
import json
import math
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scratchnet.backends.cuda import CudaBackend

ROW_PREFIX = '{"name"'
WARMUP_STEP_COUNT = 3  # an eager step, a capture and a replay
ROUND_COUNT, ROUND_SECONDS, MAX_ROUND_STEP_COUNT = 5, 0.05, 200
LOCK_PATH = Path(tempfile.gettempdir(), "scratchnet-gpu-benchmark.lock")

type Row = dict[str, Any]
type Callback = Callable[[], object]
type Runner = Callable[[int, Callback], object]
"""`run(step_count, on_step)` enqueues that many steps, and calls `on_step` after each."""


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser with the `--emulated` option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--emulated", action="store_true", help="rehearse on the emulator, at tiny sizes"
    )
    return parser


def create_backend(emulated: bool) -> CudaBackend:
    if not emulated:
        return CudaBackend()
    from tests.emulator import create_emulated_backend

    return create_emulated_backend()


@contextmanager
def open_timed_backend(emulated: bool) -> Iterator[CudaBackend]:
    """Yield a back end to time. On the emulator no kernel runs, since no result is needed."""
    if emulated:
        from tests.emulator.dry_run import dry_run

        with dry_run() as (backend, _):
            yield backend
    else:
        yield CudaBackend()


class GpuLock:
    """A lock between processes, so that they compile in parallel but tune and time one at a time.

    A process that holds it for `timeout_seconds` prints its stack and exits, so that a hung kernel
    does not block the others. Both methods are idempotent.
    """

    def __init__(self, timeout_seconds: float | None = None) -> None:
        self.timeout_seconds, self._file = timeout_seconds, LOCK_PATH.open("a")

    def acquire(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        if self.timeout_seconds:
            faulthandler.dump_traceback_later(self.timeout_seconds, exit=True)

    def release(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        fcntl.flock(self._file, fcntl.LOCK_UN)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()


def create_runner(step: Callback) -> Runner:
    """Return a `Runner` that calls `step` once for each step."""

    def run(step_count: int, on_step: Callback) -> None:
        for _ in range(step_count):
            step()
            on_step()

    return run


def run_rounds(run: Runner, round_count: int, step_count: int, on_boundary: Callback) -> None:
    """Warm up, then run rounds of `step_count` steps, with `on_boundary` before and after each.

    All are one call of `run`, so what it does before its first step or after its last is excluded.
    """
    indices = itertools.count(1 - WARMUP_STEP_COUNT)

    def on_step() -> None:
        if (index := next(indices)) >= 0 and index % step_count == 0:
            on_boundary()

    run(WARMUP_STEP_COUNT + round_count * step_count, on_step)


def measure_step_seconds(
    run: Runner, synchronize: Callback, emulated: bool, round_seconds: float = ROUND_SECONDS
) -> float:
    """Return the median wall time of a step. The host waits for the GPU only between rounds."""

    def measure(round_count: int, step_count: int) -> float:
        times: list[float] = []
        run_rounds(
            run, round_count, step_count, lambda: (synchronize(), times.append(time.perf_counter()))
        )
        durations = (end - start for start, end in itertools.pairwise(times))
        return statistics.median(durations) / step_count

    estimate = measure(1, 1)
    step_count = min(math.ceil(round_seconds / estimate), MAX_ROUND_STEP_COUNT)
    return estimate if emulated else measure(ROUND_COUNT, step_count)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


def print_row(row: Row) -> None:
    print(json.dumps(row), flush=True)


@contextmanager
def report_row(name: str, label: str = "") -> Iterator[Row]:
    """Yield a row to fill in, then print it as JSON. An exception is reported in it, not raised."""
    row: Row = {"name": name}
    try:
        yield row
    except Exception as error:
        traceback.print_exc()
        row["failed"] = f"{label} {describe_error(error)}".strip()
    print_row(row)
