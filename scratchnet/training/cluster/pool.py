"""A fault-tolerant pool of Ray workers, and the allocation of a cluster's cores and GPUs to it."""

import io
import itertools
import math
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from scratchnet.backends import Backend
from scratchnet.data.cache import PixelFile
from scratchnet.errors import InputError
from scratchnet.training.cluster import worker
from scratchnet.training.jobs import Job, JobResult
from scratchnet.watcher import Watcher

MAX_ATTEMPTS = 3  # a job that loses this many workers is assumed to be the cause
WAIT_NOTICE_SECONDS = 30  # without a reply from any worker, before the user is told
CHUNK_BYTES = 16 << 20  # of images in one object of Ray's store

ray.cloudpickle.register_pickle_by_value(worker)

type _Coroutine = Generator[Any, Any, None]  # yields remote calls, and is sent their return values


class WorkerResources(NamedTuple):
    """The resources that one worker reserves."""

    core_count: int
    gpu_count: int

    def __str__(self) -> str:
        return "a GPU" if self.gpu_count else f"{self.core_count} core(s)"


@dataclass(eq=False)
class _Submission[J]:
    """A job that the pool has accepted, with its future result."""

    job: J
    attempt_count: int = 0
    future: Future[JobResult | None] = field(default_factory=Future)


class _WorkerHandle[J]:
    """The driver's state for one worker, which is idle when it has no `pending_call`."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.pending_call: Any = None
        self.submission: _Submission[J] | None = None

    def start_coroutine(self, coroutine: _Coroutine, submission: _Submission[J] | None) -> None:
        """Issue the first remote call of `coroutine`, which runs `submission` if there is one."""
        self._coroutine, self.submission = coroutine, submission
        self.resume_coroutine(None)

    def resume_coroutine(self, reply: Any) -> None:
        """Deliver the `reply` to the pending call, and issue the next call or become idle."""
        try:
            self.pending_call = self._coroutine.send(reply)
        except StopIteration:
            self.pending_call = self.submission = None


@dataclass(eq=False)
class WorkerPool[J: Job]:
    """An `Executor` whose jobs run in worker processes on a cluster, one job in each.

    `prepare` and the jobs are sent as pickles, and `on_step` is called on the driver.

    Args:
        worker_count: The number of workers. They start when the first job is run.
        resources: What each worker reserves.
        prepare: Called once on each worker, to create what its jobs share.
        refresh_job: Maps a job whose worker was lost to the job to run in its place.
        watcher: Is told when workers are lost or unavailable.
    """

    worker_count: int
    resources: WorkerResources
    prepare: Callable[[Backend], Any]
    refresh_job: Callable[[J], J]
    watcher: Watcher
    device_name = "a worker"

    def __post_init__(self) -> None:
        self._payload, self._source_hash = put_in_object_store(self.prepare), worker.hash_source()
        core_count, gpu_count = self.resources
        self._actor_class = ray.remote(worker.Worker).options(
            num_cpus=core_count, num_gpus=gpu_count, scheduling_strategy="SPREAD"
        )
        self._handles: list[_WorkerHandle[J]] = []
        self._queue: deque[_Submission[J]] = deque()  # submissions without a worker
        self._failed_start_count = 0

    def __str__(self) -> str:
        return f"{self.worker_count} worker(s), each with {self.resources}"

    def close(self) -> None:
        """Kill all workers."""
        self._kill_workers(self._handles)

    def run(
        self, jobs: Iterable[J], on_step: Callable[..., object]
    ) -> Generator[JobResult | None, None, None]:
        """Yield the results of `jobs` in order, as `Executor.run` does."""
        jobs, pending = iter(jobs), deque[_Submission[J]]()
        try:
            while True:
                idle = [handle for handle in self._handles if handle.pending_call is None]
                free_count = max(len(idle) - len(self._queue), not pending)
                for submission in map(_Submission, itertools.islice(jobs, free_count)):
                    pending.append(submission)
                    self._queue.append(submission)
                if not pending:
                    return
                for handle in idle[: len(self._queue)]:
                    submission = self._queue.popleft()
                    coroutine = self._run_submission(handle.actor, submission, on_step)
                    handle.start_coroutine(coroutine, submission)
                if pending[0].future.done():
                    yield pending.popleft().future.result()
                else:
                    self._start_missing_workers()
                    self._process_replies()
        finally:
            self._queue.clear()
            self._kill_workers(handle for handle in self._handles if handle.submission)

    def _start_missing_workers(self) -> None:
        while len(self._handles) < self.worker_count:
            self._handles.append(handle := _WorkerHandle[J](self._actor_class.remote()))
            handle.start_coroutine(self._initialize_worker(handle.actor), None)

    def _kill_workers(self, handles: Iterable[_WorkerHandle[J]]) -> None:
        for handle in list(handles):
            ray.kill(handle.actor)
            self._handles.remove(handle)

    def _initialize_worker(self, actor: Any) -> _Coroutine:
        """Have `actor` check its node and call `prepare`. Raise InputError if it can't."""
        device = "cuda" if self.resources.gpu_count else "cpu"
        arguments = self._source_hash, device, self.resources.core_count, self._payload
        if error_message := (yield actor.initialize.remote(*arguments)):
            raise InputError(error_message)
        self._failed_start_count = 0

    def _run_submission(
        self, actor: Any, submission: _Submission[J], on_step: Callable[..., object]
    ) -> _Coroutine:
        """Run the job on `actor`, pass its events to `on_step`, and complete its future."""
        yield actor.__ray_ready__.remote()  # a worker that died while idle costs no attempt
        submission.attempt_count += 1
        yield actor.start_job.remote(pickle.dumps(submission.job))
        pickled_result = None
        while pickled_result is None:
            events, pickled_result = yield actor.poll_job.remote()
            for event in events:
                on_step(submission.job, *pickle.loads(event))
        if isinstance(result := pickle.loads(pickled_result), Exception):
            submission.future.set_exception(result)
        else:
            submission.future.set_result(result)

    def _process_replies(self) -> None:
        """Wait for any pending call to return, and resume every worker whose call has."""
        calls = {h.pending_call: h for h in self._handles if h.pending_call is not None}
        if not ray.wait([*calls], timeout=WAIT_NOTICE_SECONDS)[0]:
            self.watcher.note(f"Waiting for a worker with {self.resources}; see `ray status`")
            ray.wait([*calls])
        for call in ray.wait([*calls], num_returns=len(calls), timeout=0)[0]:
            try:
                reply = ray.get(call)
            except RayTaskError:
                raise
            except RayError as error:
                self._handle_lost_worker(calls[call], error)
            else:
                calls[call].resume_coroutine(reply)

    def _handle_lost_worker(self, handle: _WorkerHandle[J], error: RayError) -> None:
        """Requeue the worker's job, or fail it after `MAX_ATTEMPTS`.

        If Ray killed the worker for lack of memory, the pool shrinks and no attempt is counted.
        """
        self._kill_workers([handle])
        if is_shrinking := isinstance(error, OutOfMemoryError) and self.worker_count > 1:
            self.worker_count -= 1
            self.watcher.note(f"A node ran out of memory, so the run continues with {self}")
        if (submission := handle.submission) is None:
            self._failed_start_count += 1
            if self._failed_start_count >= MAX_ATTEMPTS * self.worker_count and not is_shrinking:
                raise InputError(
                    "Ray's workers die as they start; check that they have memory for the images, "
                    "and read the logs in /tmp/ray on their nodes."
                ) from error
            return
        submission.attempt_count -= is_shrinking
        if submission.attempt_count >= MAX_ATTEMPTS:
            message = (
                f"{submission.job} lost its worker {MAX_ATTEMPTS} times, perhaps for lack of "
                "memory. What was saved is kept; resume on larger nodes or without --ray, or "
                "start another run with a smaller batch."
            )
            submission.future.set_exception(InputError(message))
            return
        self.watcher.note(f"A worker was lost, so {submission.job} goes to another")
        submission.job = self.refresh_job(submission.job)
        self._queue.appendleft(submission)


class Cluster:
    """The usable nodes of a connected Ray cluster.

    Args:
        nodes: As `ray.nodes` returns them. If workers use GPUs, only nodes with one count.
        device: `cpu`, `cuda`, or `auto` for GPUs if any node has one.
        watcher: Passed to each `WorkerPool`.
    """

    def __init__(self, nodes: Iterable[Mapping[str, Any]], device: str, watcher: Watcher) -> None:
        live_nodes = [node["Resources"] for node in nodes if node["Alive"]]
        cpu_nodes = [node for node in live_nodes if node.get("CPU", 0) >= 1]
        gpu_nodes = [node for node in cpu_nodes if node.get("GPU", 0) >= 1]
        self.uses_gpus = device == "cuda" or (device == "auto" and bool(gpu_nodes))
        self.nodes: Sequence[Mapping[str, float]] = gpu_nodes if self.uses_gpus else cpu_nodes
        self.watcher = watcher
        if not self.nodes:
            cause = "GPU; add a node, or use --device cpu" if self.uses_gpus else "CPU; add a node"
            raise InputError(f"The Ray cluster has no {cause}.")

    @property
    def max_node_bytes(self) -> int:
        """The memory of its largest node."""
        return int(max(node["memory"] + node["object_store_memory"] for node in self.nodes))

    def allocate_workers(self, job_count: int) -> tuple[int, WorkerResources]:
        """Return the number of workers for `job_count` concurrent jobs, and each one's resources.

        Each gets one GPU, or else as many cores as still leave room for all of them.
        """
        if self.uses_gpus:
            gpu_count = sum(int(min(node["GPU"], node["CPU"])) for node in self.nodes)
            return min(job_count, gpu_count), WorkerResources(1, 1)

        def count_workers(core_count: int) -> int:
            return sum(int(node["CPU"] // core_count) for node in self.nodes)

        core_count = 1
        while count_workers(core_count + 1) >= job_count:
            core_count += 1
        return min(job_count, count_workers(core_count)), WorkerResources(core_count, 0)

    def crew[J: Job](
        self,
        job_count: int,
        prepare: Callable[[Backend], Any],
        refresh_job: Callable[[J], J] = lambda job: job,
    ) -> "closing[WorkerPool[J]]":
        """Return a context manager of a `WorkerPool` for up to `job_count` concurrent jobs."""
        allocation = self.allocate_workers(job_count)
        return closing(WorkerPool(*allocation, prepare, refresh_job, self.watcher))


def put_in_object_store(value: object) -> tuple[Any, list[Any]]:
    """Pickle `value` into Ray's object store, from which any number of workers can load it.

    A `PixelFile` in it is sent in chunks, and is on disk again at the other end.
    Return the arguments of `load_from_object_store`.
    """
    pickler = _ChunkingPickler(buffer := io.BytesIO())
    pickler.dump(value)
    return ray.put(buffer.getvalue()), pickler.chunk_refs


def load_from_object_store(pickle_ref: Any, chunk_refs: Sequence[Any]) -> Any:
    """Return the value that `put_in_object_store` stored."""
    return _ChunkingUnpickler(ray.get(pickle_ref), chunk_refs).load()


class _ChunkingPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.chunk_refs: list[Any] = []

    def persistent_id(self, value: Any) -> Any:
        """Store a `PixelFile` in chunks, and return its size and its slice of `chunk_refs`."""
        if not isinstance(value, PixelFile):
            return None
        first, step = len(self.chunk_refs), math.ceil(CHUNK_BYTES / math.prod(value.shape[1:]))
        self.chunk_refs += [ray.put(value[i : i + step]) for i in range(0, len(value), step)]
        return value.shape[:2], slice(first, len(self.chunk_refs))


class _ChunkingUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, chunk_refs: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self.chunk_refs = chunk_refs

    def persistent_load(self, persistent_id: Any) -> PixelFile:
        """Rebuild a `PixelFile` from its chunks, holding one chunk in memory at a time."""
        size, chunk_slice = persistent_id
        images = (image for ref in self.chunk_refs[chunk_slice] for image in ray.get(ref))
        pixels = PixelFile(*size)
        for index, image in enumerate(images):
            pixels[index] = image
        return pixels
