"""The host's time for a step, on the real CuPy with a stubbed driver. It needs no GPU.

The time is the CPU time of a whole epoch in all threads, divided by its steps. The stub's Python
replaces the driver's own time, which is a few microseconds for a graph launch.
"""

import argparse
import time
from collections import Counter

from benches.gpu import harness, workloads
from benches.gpu.harness import Row, Runner
from scratchnet.backends.cuda import compiler
from tests.stub_driver import StubDriver, open_stubbed_backend

DEFAULT_WORKLOADS = "signs-default", "signs-paper", "train-lean", "detect-lean"
EPOCH_STEP_COUNT = 276  # GTSRB's, at batch 128


def inspect_step(run: Runner, driver: StubDriver) -> Row:
    """Return the driver calls of a steady-state step by kind, and what its graph holds."""
    bounds: list[int] = []
    harness.run_rounds(run, 1, 1, lambda: bounds.append(len(driver.log)))
    operations = driver.log[slice(*bounds)]
    nodes = [node for operation in operations for node in operation.nodes]
    kernels = (node.name.partition("<")[0] for node in nodes if node.kind == "kernel")
    return {
        "calls": Counter(operation.kind for operation in operations),
        "graph nodes": len(nodes),
        "CuPy's kernels": Counter(name for name in kernels if name not in compiler.parse_kernels()),
    }


def measure_host_seconds(run: Runner) -> float:
    """Return the CPU seconds per step, in the fastest of four epochs."""

    def measure_epoch() -> float:
        start = time.process_time()
        run(EPOCH_STEP_COUNT, lambda: None)
        return time.process_time() - start

    return min(measure_epoch() for _ in range(4)) / EPOCH_STEP_COUNT  # the first one captures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--tiny", action="store_true", help="use narrow networks and small batches")
    parser.add_argument("--no-timing", action="store_true", help="only inspect each step")
    parser.add_argument("--tune", action="store_true", help="run the autotuner's host code too")
    options = parser.parse_args()
    with open_stubbed_backend(options.tune) as (backend, driver):
        for name in options.workloads:
            with harness.report_row(name) as row:
                workload = workloads.create_workload(name, options.tiny, skip_init=True)
                run = workload.create_runner(backend)
                row |= inspect_step(run, driver)
                if not options.no_timing:
                    row["host ms"] = round(1e3 * measure_host_seconds(run), 3)
                if errors := sorted(set(driver.errors)):
                    row["failed"] = "; ".join(errors)
            driver.errors.clear()
            driver.log.clear()


if __name__ == "__main__":
    main()
