"""Compare every kernel with its portable primitive, then train one epoch on GTSRB."""

import functools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from benches.gpu import harness
from benches.gpu.harness import Row, report_row
from scratchnet.backends import Backend
from scratchnet_apps.diagnostics import CASES, check_kernels
from scratchnet_apps.signs.training import train

MIN_ACCURACY = 0.5  # on validation after one epoch; chance is 0.02
MAX_JOB_COUNT = 12

open_backend = functools.cache(harness.create_backend)


def run_case(emulated: bool, name: str) -> Row:
    """Return the row of one of doctor's cases. Each worker process opens the GPU once."""
    try:
        backend = open_backend(emulated)
        # Without the memory pool, compute-sanitizer sees an access outside any one array.
        with backend.xp.cuda.using_allocator(None):
            (check,) = check_kernels(backend, [name])
    except Exception as error:
        traceback.print_exc()
        return {"name": name, "failed": harness.describe_error(error)}
    failure = {} if check.passed else {"failed": f"expected at most {check.tolerance}"}
    return {"name": name, "error": check.error} | failure


def compare_kernels(emulated: bool, job_count: int) -> Row:
    """Run the cases in parallel processes, since a cold start is mostly compilation."""
    rows, context = [], multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(job_count, context) as pool:
        for future in as_completed([pool.submit(run_case, emulated, name) for name in CASES]):
            rows.append(row := future.result())
            if "failed" in row:
                harness.print_row(row)
    if failures := [row["name"] for row in rows if "failed" in row]:
        return {"checks": len(rows), "failed": "; ".join(failures)}
    return {"checks": len(rows), "error": max(row["error"] for row in rows)}


def train_one_epoch(backend: Backend, data_directory: Path) -> Row:
    """Train the default sign network for an epoch on GTSRB, and return its row."""
    with tempfile.TemporaryDirectory() as output_directory:
        result = train(data_directory, output_directory, epochs=1, backend=backend)
    accuracy = result.validation_accuracy or 0
    failure = {} if accuracy >= MIN_ACCURACY else {"failed": f"accuracy under {MIN_ACCURACY}"}
    return {
        "GPU": backend.description,
        "validation accuracy": accuracy,
        "epoch s": result.seconds,
        **failure,
    }


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--data", type=Path, help="GTSRB's directory; without it, no training")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, MAX_JOB_COUNT))
    options, start = parser.parse_args(), time.perf_counter()
    with report_row("every kernel") as kernels:
        kernels |= compare_kernels(options.emulated, options.jobs)
        kernels["s"] = time.perf_counter() - start
    training: Row = {}
    if options.data:
        with report_row("one epoch of signs train") as training:
            training |= train_one_epoch(open_backend(options.emulated), options.data)
            training["s"] = time.perf_counter() - start
    sys.exit("failed" in kernels | training)


if __name__ == "__main__":
    main()
