"""The real CuPy's host code, on a stubbed driver."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benches.gpu.workloads import FACTORIES

pytestmark = pytest.mark.skipif(not find_spec("cupy"), reason="needs the extra `nvrtc`")

NAMES = [name for name in FACTORIES if name != "generation"]
TRAINING_NAMES = [
    name for name in NAMES if not name.startswith(("detect-", "dinov2-", "covariance"))
]


def inspect_workloads(*arguments):
    command = [sys.executable, "-m", "benches.gpu.host", "--no-timing", *arguments]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    return {row["name"]: row for row in map(json.loads, output.splitlines())}


@pytest.fixture(scope="module")
def rows():
    return inspect_workloads("--tiny", *NAMES)


def test_the_autotuner_runs_at_full_size_and_its_tiles_can_be_launched():
    rows = inspect_workloads("--tune", "signs-default", "detect-lean")
    assert [(row.get("failed"), row["calls"]["graph"]) for row in rows.values()] == 2 * [(None, 1)]


@pytest.mark.parametrize("name", NAMES)
def test_every_built_in_model_captures_with_no_wait_free_or_host_copy(rows, name):
    assert rows[name].get("failed") is None
    assert rows[name]["calls"].get("graph") == 1


@pytest.mark.parametrize("name", TRAINING_NAMES)
def test_a_training_step_is_one_graph_launch_and_nothing_else(rows, name):
    calls = rows[name]["calls"]
    calls.pop("wait", None)  # every few steps, to bound the queue
    assert calls == {"graph": 1}
