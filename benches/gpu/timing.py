"""Time one workload on our back end, then profile it by kernel.

PyTorch's profiler uses CUPTI, which records CuPy's graphs too.
"""

import csv
import fcntl
import functools
import json
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import Mock, patch

from benches.gpu import harness, workloads
from benches.gpu.harness import Callback, GpuLock, Row, Runner, print_row, report_row, run_rounds
from scratchnet.backends import Backend
from scratchnet.training.jobs import Executor, JobResult
from scratchnet.training.trainer import BatchSource, Trainer

LOCK_TIMEOUT_SECONDS = 90
PROFILED_STEP_COUNT = 3
GPU_CATEGORIES = "kernel", "gpu_memcpy", "gpu_memset"
MARGIN_SECONDS = 0.01  # the profiler drops events whose GPU timestamps fall outside its window


class Launch(NamedTuple):
    start_us: float
    duration_us: float
    stream: int
    grid: str
    block: str
    registers: int
    shared_bytes: int
    name: str


def record_launches(
    run: Runner, synchronize: Callback, lock: GpuLock, emulated: bool
) -> list[Launch]:
    """Return the launches of `PROFILED_STEP_COUNT` steady-state steps."""
    from torch.profiler import ProfilerActivity, profile, schedule

    def advance_profiler() -> None:
        synchronize()
        time.sleep(MARGIN_SECONDS)
        profiler.step()
        time.sleep(MARGIN_SECONDS)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler = profile(
            activities=[ProfilerActivity.CPU if emulated else ProfilerActivity.CUDA],
            schedule=schedule(wait=0, warmup=1, active=1, repeat=1),
            on_trace_ready=lambda finished: finished.export_chrome_trace(str(path)),
        )
        with profiler, lock:
            run_rounds(run, 1, PROFILED_STEP_COUNT, advance_profiler)
        return parse_trace(json.loads(path.read_text())["traceEvents"])


def parse_trace(events: Iterable[dict[str, Any]]) -> list[Launch]:
    """Return the GPU's events of a Chrome trace in order, timed from the first."""
    selected = sorted((e for e in events if e.get("cat") in GPU_CATEGORIES), key=lambda e: e["ts"])
    return [
        Launch(
            round(event["ts"] - selected[0]["ts"], 2),
            event["dur"],
            event["args"].get("stream", 0),
            *("x".join(map(str, event["args"].get(key, ()))) for key in ("grid", "block")),
            event["args"].get("registers per thread", 0),
            event["args"].get("shared memory", 0),
            re.sub(r"^void |(?<=[\w>])\(.*\)$", "", event["name"]),  # without the signature
        )
        for event in selected
    ]


def summarize_launches(launches: list[Launch]) -> list[Row]:
    """Return the total and a row for each kernel, slowest first. Figures are for one step."""
    durations = defaultdict(list, total=[launch.duration_us for launch in launches])
    for launch in launches:
        durations[launch.name].append(launch.duration_us)
    return [
        {
            "name": name,
            "launches": len(times) / PROFILED_STEP_COUNT,
            "µs": sum(times) / PROFILED_STEP_COUNT,
        }
        for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))
    ]


def append_timeline(path: Path, workload_name: str, launches: list[Launch]) -> None:
    """Append a CSV row for each launch to `path`, with a header if the file is new."""
    with path.open("a", newline="") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # every workload's process appends
        writer = csv.writer(file)
        if not file.seek(0, os.SEEK_END):
            writer.writerow(["workload", *Launch._fields])
        writer.writerows([workload_name, *launch] for launch in launches)


def compile_kernels(name: str, emulated: bool) -> None:
    """Fill the kernel cache by one step, while another process may have the GPU.

    The autotuner compiles its candidates, but times none and stores no choice.
    """
    workload = workloads.create_workload(name, emulated)
    parts = workload.candidates if isinstance(workload, workloads.Generation) else [workload]
    with (
        harness.open_timed_backend(emulated) as backend,
        patch.object(backend, "_find_fastest_tile", lambda reference, *_: reference),
        patch.object(backend, "cache", Mock(read=lambda key: None)),
    ):
        for part in parts:
            part.create_runner(backend)(1, lambda: None)


def time_generation(generation: workloads.Generation, backend: Backend, lock: GpuLock) -> Row:
    """Time one whole epoch of every candidate, after the steps that tune and capture."""
    first = generation.candidates[0]
    trainers = [candidate.create_trainer(backend) for candidate in generation.candidates]
    executor = Executor(backend, first.create_batches)

    def train(
        trainer: Trainer, step_count: int, batches: BatchSource, on_step: Callback
    ) -> JobResult:
        workloads.run_epoch(trainer, batches, step_count, on_step)
        return JobResult({}, {})

    def measure_seconds(step_count: int) -> float:
        start = time.perf_counter()
        jobs = [functools.partial(train, trainer, step_count) for trainer in trainers]
        if None in list(executor.run(jobs, lambda job: None)):
            raise MemoryError("a candidate does not fit in the GPU's memory")
        return time.perf_counter() - start

    step_count = first.recipe.count_steps(first.image_count)
    with lock:
        warmup_seconds = measure_seconds(harness.WARMUP_STEP_COUNT)
        return {"ms": 1e3 * measure_seconds(step_count) / step_count, "warm-up s": warmup_seconds}


def time_workload(name: str, backend: Backend, timeline: Path | None, emulated: bool) -> None:
    """Print the step time of workload `name`. Given `timeline`, a CSV path, also profile it."""
    lock = GpuLock(None if emulated else LOCK_TIMEOUT_SECONDS)
    workload = workloads.create_workload(name, emulated)
    if isinstance(workload, workloads.Generation):
        print_row({"name": name} | time_generation(workload, backend, lock))
        return
    run = workload.create_runner(backend)
    with lock:
        start = time.perf_counter()
        run(1, backend.synchronize)
        warmup_seconds = time.perf_counter() - start
        seconds = harness.measure_step_seconds(run, backend.synchronize, emulated)
    print_row({"name": name, "ms": 1e3 * seconds, "warm-up s": warmup_seconds})
    if timeline and find_spec("torch"):
        with report_row(name, "profiler:") as row:
            launches = record_launches(run, backend.synchronize, lock, emulated)
            append_timeline(timeline, name, launches)
            row["kernels"] = summarize_launches(launches)


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("workload", choices=workloads.FACTORIES, metavar="WORKLOAD")
    parser.add_argument("--timeline", type=Path, help="profile, and append each launch to this CSV")
    options = parser.parse_args()
    compile_kernels(options.workload, options.emulated)
    with harness.open_timed_backend(options.emulated) as backend:
        time_workload(options.workload, backend, options.timeline, options.emulated)


if __name__ == "__main__":
    main()
