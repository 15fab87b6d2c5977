"""The benchmark harness: time several implementations of one job, and compare their outputs.

Each contender runs in a process forked from this one. They run in short interleaved rounds, so that
changes in the machine's load affect all equally. The reported time is the median call of the best
round, since a whole round can be an outlier, as when a contender's threads share one core.
"""

import ctypes
import multiprocessing
import os
import platform
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

type Job = Callable[[], Any]  # returns its output, as anything that `np.asarray` takes
OURS = "scratchnet"
ROUND_SECONDS = 0.15
SLOW_PEER_FACTOR = 8  # a peer this much slower, and over a second, runs only one round
COMPARED_VALUE_COUNT = 997


class Contender(NamedTuple):
    """One implementation: `prepare` does the untimed setup and returns the job to time."""

    prepare: Callable[[], Job]
    tolerance: float = 1e-3  # of the output's L2 distance from ours, relative to our norm


class Measurement(NamedTuple):
    """A contender's seconds per call, peak memory, and whether its output agrees with ours."""

    seconds: float
    megabytes: float  # at the peak, above what the process started with
    agrees: bool


def disable_malloc_trimming() -> None:
    """Tune glibc's allocator, so that PyTorch stops paying for fresh pages at every call."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def call_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Return `function(*arguments)` from a forked process, so that this one starts no threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *arguments).result()


def _serve_contender(prepare: Callable[[], Job], connection: Connection) -> None:
    """Send a sample of the job's output, a median time for each round requested, then peak MB."""
    initial_mb, job = read_memory_mb("VmRSS"), prepare()
    output = np.asarray(job(), float).ravel()
    connection.send(output[np.linspace(0, len(output) - 1, COMPARED_VALUE_COUNT).astype(int)])
    while connection.recv():
        timestamps = [time.perf_counter()]
        while timestamps[-1] - timestamps[0] < ROUND_SECONDS:
            job()
            timestamps.append(time.perf_counter())
        time.sleep(0.03)  # for a peer's threads to stop spinning
        connection.send(np.median(np.diff(timestamps)))
    connection.send(read_memory_mb("VmHWM") - initial_mb)


def compare_contenders(
    contenders: Mapping[str, Contender], round_count: int
) -> dict[str, Measurement]:
    """Measure `contenders`, of which one is named `OURS`, over `round_count` rounds.

    This process must not have started a thread pool, which a fork would lose.
    """
    connections, outputs, times = {}, {}, {name: [] for name in contenders}
    for name, contender in contenders.items():
        connections[name], child_connection = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(
            target=_serve_contender, args=(contender.prepare, child_connection), daemon=True
        ).start()
        child_connection.close()
        outputs[name] = connections[name].recv()

    def send_request(name: str, should_run: bool) -> Any:
        connections[name].send(should_run)
        return connections[name].recv()

    for _ in range(round_count):
        for name, durations in times.items():
            if not (durations and min(durations) > max(SLOW_PEER_FACTOR * min(times[OURS]), 1)):
                durations.append(send_request(name, should_run=True))
    measurements = {}
    for name, contender in contenders.items():
        error = np.linalg.norm(outputs[name] - outputs[OURS]) / np.linalg.norm(outputs[OURS])
        agrees, peak_mb = bool(error <= contender.tolerance), send_request(name, should_run=False)
        measurements[name] = Measurement(min(times[name]), peak_mb, agrees)
    return measurements


def describe_machine() -> str:
    """Return the processor's name, widest SIMD extension and core count."""
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    simd = next((f", {flag}" for flag in ("avx512f", "avx2") if flag in text), "")
    return f"{name[1] if name else platform.processor()}{simd}, {os.cpu_count()} cores"


def read_memory_mb(field: str) -> float:
    """Return this process's resident memory on Linux: `VmRSS` is current, and `VmHWM` the peak."""
    match = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def get_benchmark_environment() -> dict[str, str]:
    """Return the environment without the OpenBLAS overrides that halve NumPy's GEMM speed."""
    overrides = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"
    return {name: value for name, value in os.environ.items() if name not in overrides}
