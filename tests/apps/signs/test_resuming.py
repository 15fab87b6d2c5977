"""A search or a training that is interrupted at any point ends like an uninterrupted one."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from scratchnet.errors import InputError
from scratchnet.training.runs import open_run
from scratchnet_apps.signs.architecture_search import search
from scratchnet_apps.signs.config import SEARCH_PRESETS, SearchSpace
from scratchnet_apps.signs.training import train

JOBS = {
    "train": train,
    "search": partial(search, budget=1e12),
    "paper": partial(search, preset="paper", epochs=1, batch_size=8, population=2, generations=3),
}

# The real command, which sends itself SIGKILL at the given call of `step` or of `fsync`.
KILL_SCRIPT = """
import itertools, os, signal, sys
from scratchnet.training import fitting, trainer
from scratchnet_apps.cli import main
from scratchnet_apps.signs import architecture_search, dataset

_, name, last, *arguments = sys.argv
owner = trainer.Trainer if name == "step" else os
real, calls = getattr(owner, name), itertools.count(1)

def kill_or_call(*args):
    if next(calls) == int(last):
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*args)

setattr(owner, name, kill_or_call)
fitting.CHECKPOINT_SECONDS = -1
dataset.NEGATIVE_IMAGE_COUNT = 32
architecture_search.MIN_TRIAL_STEPS, architecture_search.TARGET_GENERATION_COUNT = 3, 10**6
main(arguments)
"""
# The timeout stops idle BLAS threads from spinning on cores that other tests need.
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_THREAD_TIMEOUT": "4"}
COMMANDS = {
    "train": "--genome 4-4-0.1-0.9-8-8-0.1 --epochs 4",
    "search": "--budget 2e12 --max-parameters 20000 --population 2 --generations 2",
}
KILL_POINTS = {
    "train": [("step", 5), ("fsync", 2), ("fsync", 6)],
    "search": [("step", 5), ("fsync", 8), ("fsync", 5)],
}


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
@pytest.mark.parametrize("job", COMMANDS)
def test_a_run_killed_three_times_on_two_threads_equals_an_uninterrupted_run_on_one(
    job, signs, tmp_path, read_files
):
    def run(out, threads, name="step", last=0):
        arguments = ["signs", job, signs, "--out", tmp_path / out, *COMMANDS[job].split()]
        return subprocess.run(
            [sys.executable, "-c", KILL_SCRIPT, name, str(last), *arguments, "--batch-size=8"],
            env=os.environ | ENVIRONMENT | {"OPENBLAS_NUM_THREADS": threads},
            capture_output=True,
            text=True,
        )

    assert run("expected", "1").returncode == 0
    assert [run("killed", "2", *kill_point).returncode for kill_point in KILL_POINTS[job]] == [
        -signal.SIGKILL
    ] * 3
    last_result = run("killed", "2")
    assert (last_result.returncode, "Resuming after" in last_result.stderr) == (0, True)
    expected = read_files(tmp_path / "expected")
    assert {"model.safetensors", "metrics.jsonl", "report.html"} <= expected.keys()
    assert b'class="plot"' in expected["report.html"]
    assert read_files(tmp_path / "killed") == expected


@pytest.fixture
def narrow_paper(tiny_signs, monkeypatch):
    narrow = replace(SEARCH_PRESETS["paper"], space=SearchSpace((2, 4), (1, 2), (2, 2)))
    monkeypatch.setitem(SEARCH_PRESETS, "paper", narrow)


@pytest.mark.parametrize("job", JOBS)
def test_a_kill_before_or_after_any_write_or_deletion_changes_nothing(
    job, signs, tmp_path, read_files, narrow_paper, monkeypatch
):
    expected, states = tmp_path / "expected", []

    def record_states(change):
        """Wrap `change` to record the files that a kill would leave before and after it."""

        def call(*args, **kwargs):
            states.append(read_files(expected))
            result = change(*args, **kwargs)
            states.append(read_files(expected))
            return result

        return call

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", record_states(Path.replace))
        patch.setattr(Path, "unlink", record_states(Path.unlink))
        JOBS[job](signs, expected)
    distinct = [state for i, state in enumerate(states) if state not in states[:i]]
    assert len(distinct) >= 18
    for index, state in enumerate(distinct):
        directory = tmp_path / str(index)
        for name, content in state.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content[:9] if name.endswith(".part") else content)
        JOBS[job](signs, directory)
        assert read_files(directory) == read_files(expected), sorted(state)


@pytest.mark.parametrize("job", ["train", "search"])
class TestRunDirectory:
    @pytest.fixture
    def run(self, job, signs, tmp_path, tiny_signs):
        """A run that was stopped just before it wrote its model."""
        JOBS[job](signs, tmp_path / "run")
        (tmp_path / "run/model.safetensors").rename(tmp_path / "model")
        return tmp_path / "run"

    @pytest.fixture
    def get_error(self, job, read_files):
        def get_error(data, directory, **changes):
            before = read_files(directory)
            with pytest.raises(InputError) as caught:
                JOBS[job](data, directory, **changes)
            assert read_files(directory) == before
            (line,) = caught.value.faults
            return line

        return get_error

    def test_resumes_with_itself_and_the_data_moved(self, job, run, signs, tmp_path):
        JOBS[job](shutil.copytree(signs, tmp_path / "新 data"), run.rename(tmp_path / "new"))
        model = (tmp_path / "new/model.safetensors").read_bytes()
        assert model == (tmp_path / "model").read_bytes()

    def test_resumes_with_a_default_given_explicitly(self, job, run, signs, tmp_path):
        JOBS[job](signs, run, batch_size=8)
        assert (run / "model.safetensors").read_bytes() == (tmp_path / "model").read_bytes()

    def test_rejects_changed_settings(self, run, signs, get_error):
        assert "seed was 0 and is now 1" in get_error(signs, run, seed=1)
        assert "batch-size was the default and is now 4" in get_error(signs, run, batch_size=4)

    def test_rejects_one_changed_image(self, run, signs, tmp_path, get_error):
        data = shutil.copytree(signs, tmp_path / "data")
        shutil.copy(data / "test/stop/00004_00000.png", data / "train/stop/00000_00000.png")
        assert "other images" in get_error(data, run)

    def test_rejects_a_second_writer(self, signs, tmp_path, tiny_signs, get_error):
        with open_run(tmp_path, "first", {}, "", dict):
            assert "another run is writing" in get_error(signs, tmp_path)

    def test_rejects_someone_elses_model(self, signs, signs_run, tmp_path, tiny_signs, get_error):
        shutil.copy(signs_run / "model.safetensors", tmp_path)
        assert "model.safetensors would be overwritten" in get_error(signs, tmp_path)

    def test_names_the_settings_file_when_its_config_is_damaged(self, run, signs, get_error):
        path = run / "settings.json"
        path.write_text(path.read_text().replace('"schedule"', '"timetable"'))
        assert "settings.json: damaged" in get_error(signs, run)
