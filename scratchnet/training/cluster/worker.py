"""A cluster worker: a Ray actor that runs one job at a time, and reports to the driver.

This module is pickled by value, so that it can report a node where scratchnet is missing or has
another version. It therefore imports only the standard library until it has checked that.
"""

import hashlib
import importlib
import pickle
import socket
import threading
import traceback
from pathlib import Path
from queue import Queue
from typing import Any

PACKAGES = "scratchnet", "scratchnet_apps", "scratchnet_kernels"
POLL_SECONDS = 0.2
LARGE_EVENT_BYTES = 1 << 20


def hash_source() -> str:
    """Hash the installed source files, since two checkouts can share a version number."""
    digest = hashlib.sha256()
    for package in PACKAGES:
        directory = Path(next(iter(importlib.import_module(package).__path__)))
        for path in sorted(directory.rglob("[!.]*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_text("utf-8").encode())
    return digest.hexdigest()


class Worker:
    """The actor. Jobs, events and results cross to and from the driver as pickles."""

    def initialize(
        self, source_hash: str, device: str, thread_count: int, payload: tuple[Any, ...]
    ) -> str | None:
        """Check the node's source against `source_hash`, and create what the jobs share.

        `payload` holds the pool's `prepare` function. Return an error message, or None on success.
        """
        node, remedy = f"Ray's node {socket.gethostname()}", "install the driver's version there"
        try:
            if hash_source() != source_hash:
                return f"{node} has another version of scratchnet; {remedy}"
        except ImportError as error:
            return f"{node} can't import scratchnet ({error}); {remedy}"

        from threadpoolctl import threadpool_limits

        from scratchnet.backends import get_backend
        from scratchnet.errors import InputError
        from scratchnet.training.cluster.pool import load_from_object_store
        from scratchnet.training.jobs import Executor

        threadpool_limits(thread_count)  # the CPU back end takes as many as BLAS has
        try:
            self._executor = Executor[Any](get_backend(device), load_from_object_store(*payload))
        except (MemoryError, OSError) as error:
            return f"{node} has no room for the images ({error!r}); free some memory or disk there"
        except InputError as error:
            return f"{node}: {error}"
        return None

    def start_job(self, job: bytes) -> None:
        """Start the pickled `job` on a background thread."""
        self._events, self._result = Queue[bytes](), b""
        self._thread = threading.Thread(target=self._run_job, args=[job], daemon=True)
        self._thread.start()

    def poll_job(self) -> tuple[list[bytes], bytes | None]:
        """Return the events since the last poll, and the job's result or exception if it ended."""
        self._thread.join(POLL_SECONDS)
        result = None if self._thread.is_alive() else self._result
        events = [self._events.get() for _ in range(self._events.qsize())]
        for _ in events:
            self._events.task_done()
        return events, result

    def _run_job(self, job: bytes) -> None:
        """Run the pickled `job`, and store its pickled result or exception."""
        from scratchnet.errors import InputError

        try:
            self._result = pickle.dumps(self._executor.run_job(pickle.loads(job), self._on_step))
        except InputError as error:
            self._result = pickle.dumps(error)
        except BaseException:
            self._result = pickle.dumps(RuntimeError(f"On a worker:\n{traceback.format_exc()}"))

    def _on_step(self, job: object, *events: object) -> None:
        """Queue `events` for the next poll."""
        self._events.put(pickled := pickle.dumps(events))
        if len(pickled) > LARGE_EVENT_BYTES:  # or checkpoints pile up while the driver is busy
            self._events.join()
