import csv
import json
import sys
import time

import pytest

from benches.gpu import harness, timing
from benches.gpu.report import Job, Results


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path, "GPU", ["headline"])


def read_rows(directory):
    return json.loads((directory / "report.json").read_text())["sections"]["headline"]


def test_the_speedup_is_against_pytorchs_fastest_mode(results, tmp_path):
    for figures in {"compiled ms": 6.0}, {"ms": 2.0}, {"uncompiled ms": 5.0}:
        results.add_row("headline", {"name": "step"} | figures)
    assert "| step | 2.5 | 2 | 5 | 6 |" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("raise SystemExit(3)", "exit status 3"), ("import time; time.sleep(99)", "timed out")],
)
def test_a_process_that_fails_keeps_the_rows_that_it_printed(results, tmp_path, ending, expected):
    source = f"""print('{{"name": "step", "ms": 2.0}}', flush=True); {ending}"""
    job = Job(results, "headline", "step", [sys.executable, "-c", source])
    deadline = time.monotonic() + 60
    while not (tmp_path / "report.json").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    job.wait_until(0 if expected == "timed out" else deadline)
    (row,) = read_rows(tmp_path)
    assert row["ms"] == 2 and row["failed"].startswith(expected)


def test_rounds_exclude_the_warmup_steps():
    steps, boundaries = [], []
    run = harness.create_runner(lambda: steps.append(None))
    harness.run_rounds(run, 2, 10, lambda: boundaries.append(len(steps)))
    assert boundaries == [3, 13, 23]


def test_a_trace_gives_each_kernels_time_in_one_step_and_a_timeline(tmp_path):
    kernel = {
        "cat": "kernel", "name": "void scale<Half, 8>(Half const*, int)", "dur": 4,
        "args": {"grid": [132, 2, 1], "block": [256, 1, 1], "stream": 7},
    }  # fmt: skip
    memset = {"cat": "gpu_memset", "name": "Memset (Device)", "ts": 90, "dur": 3, "args": {}}
    events = [kernel | {"ts": 100 + 5 * index} for index in range(2 * timing.PROFILED_STEP_COUNT)]
    launches = timing.parse_trace([*events, memset, {"cat": "cuda_runtime", "ts": 0}, {}])
    assert timing.summarize_launches(launches) == [
        {"name": "total", "launches": pytest.approx(7 / 3), "µs": 9},
        {"name": "scale<Half, 8>", "launches": 2, "µs": 8},
        {"name": "Memset (Device)", "launches": pytest.approx(1 / 3), "µs": 1},
    ]
    for workload in "first", "second":
        timing.append_timeline(tmp_path / "timeline.csv", workload, launches)
    rows = list(csv.DictReader((tmp_path / "timeline.csv").read_text().splitlines()))
    assert [row["workload"] for row in rows] == 7 * ["first"] + 7 * ["second"]
    assert (rows[1]["start_us"], rows[1]["grid"], rows[1]["stream"]) == ("10", "132x2x1", "7")
