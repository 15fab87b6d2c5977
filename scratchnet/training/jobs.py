"""Independent training jobs, and the executor that runs them in turn or on CUDA streams."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Protocol

import numpy as np

from scratchnet.backends import Backend
from scratchnet.backends.types import is_gpu_out_of_memory


class JobResult(NamedTuple):
    """What a job returns: picklable metrics, and weights on the host."""

    metrics: dict[str, Any]
    weights: dict[str, np.ndarray]


class Job(Protocol):
    """A function of its settings, seed and initial weights. It does no file I/O, so runs anywhere.

    It receives what the executor's `prepare` returned as `shared`, and calls `on_step` often, with
    any events for its caller. On a GPU, other jobs run while it waits for the device, as a
    `Trainer` does every few steps.
    """

    def __call__(self, shared: Any, on_step: Callable[..., object], /) -> JobResult: ...


class Executor[J: Job]:
    """Runs jobs on one device: sequentially, or concurrently on its CUDA streams.

    `prepare(backend)` creates what all jobs share, such as the data on that device. A result
    depends on its job alone, never on where or when the job ran.
    """

    def __init__(self, backend: Backend, prepare: Callable[[Backend], Any]) -> None:
        self.backend, self.device_name, self.shared = backend, backend.name, prepare(backend)
        backend.synchronize()

    def run(
        self, jobs: Iterable[J], on_step: Callable[..., object]
    ) -> Generator[JobResult | None, None, None]:
        """Yield the results of `jobs` in order. Closing the generator cancels the remaining jobs.

        The result is None for a job that runs out of memory even when alone. `jobs` is consumed
        lazily, as streams become free. `on_step` receives the job, followed by its events.
        """
        if self.backend.stream_count == 1:
            yield from (self.run_job(job, on_step) for job in jobs)
            return
        cancelled, jobs = threading.Event(), iter(jobs)

        def step_unless_cancelled(job: J, *events: object) -> None:
            if cancelled.is_set():
                raise CancelledError
            on_step(job, *events)

        def submit(job: J) -> Future[JobResult | None]:
            return threads.submit(self.run_job, job, step_unless_cancelled)

        threads = ThreadPoolExecutor(self.backend.stream_count)
        pending: deque[tuple[J, Future[JobResult | None]]] = deque()
        try:
            while True:
                # Twice as many as can run, so that a slow job at the head leaves no stream idle.
                free_count = 2 * self.backend.stream_count - len(pending)
                pending += [(job, submit(job)) for job in itertools.islice(jobs, free_count)]
                if not pending:
                    return
                job, future = pending.popleft()
                if (result := future.result()) is None:  # out of memory, so retry it alone
                    wait([other for _, other in pending])
                    result = submit(job).result()
                yield result
        finally:
            cancelled.set()
            threads.shutdown(cancel_futures=True)

    def run_job(self, job: J, on_step: Callable[..., object]) -> JobResult | None:
        """Run `job` on this thread, and return its result, or None if it runs out of memory."""
        with self.backend.use_stream():
            try:
                return job(self.shared, functools.partial(on_step, job))
            except Exception as error:
                if isinstance(error, MemoryError) or is_gpu_out_of_memory(error):
                    return None
                raise
