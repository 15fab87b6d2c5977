"""The two runs of `.ci/run` together run each test exactly once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CORE_TESTS = """
import importlib.util
import pytest

@pytest.mark.parametrize("name", ["a", "a b::c"] + ["ab"] * bool(importlib.util.find_spec("extra")))
def test_parametrized(name, log):
    log(name)

def test_skip(log):
    log("prefix")

def test_skipped_in_the_body(log):
    pytest.importorskip("extra")
    log("body")
"""
EXTRA_TESTS = """
import pytest

pytest.importorskip("extra")

def test_skipped_with_its_module(log):
    log("module")
"""
CONFTEST = """
import pytest

@pytest.fixture
def log():
    with open("log.txt", "a") as file:
        yield lambda name: file.write(name + "\\n")
"""


@pytest.mark.parametrize("worker_count", [0, 2])
def test_the_second_run_has_exactly_the_tests_that_the_first_did_not_run(worker_count, tmp_path):
    if worker_count:
        pytest.importorskip("xdist", reason="needs pytest-xdist")
    for name, source in ("test_core", CORE_TESTS), ("test_extra", EXTRA_TESTS):
        (tmp_path / f"{name}.py").write_text(source)
    (tmp_path / "conftest.py").write_text(CONFTEST)

    def run_pytest(option):
        command = [sys.executable, "-m", "pytest", "-p", "tests.support.selection", option]
        command += [f"--numprocesses={worker_count}"] if worker_count else []
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        names = (tmp_path / "log.txt").read_text().splitlines()
        (tmp_path / "log.txt").unlink()
        return sorted(names)

    assert run_pytest("--record-passed=passed.json") == ["a", "a b::c", "prefix"]
    (tmp_path / "extra.py").touch()
    assert run_pytest("--deselect-passed=passed.json") == ["ab", "body", "module"]
