"""Synthetic datasets, small presets, and trained runs that the apps' tests share."""

import os
import shutil
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
from filelock import FileLock

from scratchnet.data.augment import Augmentation
from scratchnet.optim import WarmCosine
from scratchnet.training import fitting
from scratchnet.training.trainer import Recipe
from scratchnet_apps.cli import main
from scratchnet_apps.common.report import Section
from scratchnet_apps.demo.synthetic import write_sign_dataset, write_street_dataset
from scratchnet_apps.detect import training
from scratchnet_apps.signs import architecture_search as search
from scratchnet_apps.signs import config, dataset, report
from scratchnet_apps.signs.training import train

TRAINING = config.SignsConfig(
    "4-4-0.1-0.9-8-8-0.1",
    Recipe(epochs=3, schedule=WarmCosine(0.03), batch_size=8, ema_decay=0.5),
    Augmentation(rotation=10, exposure=0.2),
    dropout=0.1,
    standardize=True,
    negative_fraction=0.1,
)
SPACE = config.SearchSpace((2, 4, 6), (1, 2), (1, 2), widening=True, max_parameters=20_000)
SEARCH = config.SearchConfig("evolve", SPACE, TRAINING, population=2, generations=2)


class FakeAxes(list):
    """Records calls in place of Matplotlib's `Axes`, which is slow to draw."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.append((name, args, kwargs))


def shrink_signs_presets(patch):
    """Shrink the sign presets, so that a whole run takes a fraction of a second."""
    patch.setitem(config.PRESETS, "default", TRAINING)
    patch.setitem(config.SEARCH_PRESETS, "default", SEARCH)
    patch.setitem(config.SEARCH_PRESETS, "random", replace(SEARCH, strategy="random"))
    patch.setattr(dataset, "NEGATIVE_IMAGE_COUNT", 4)
    patch.setattr(search, "MIN_TRIAL_STEPS", 1)
    patch.setattr(search, "TARGET_GENERATION_COUNT", 10**6)  # every trial gets the minimum steps
    patch.setattr(fitting, "CHECKPOINT_SECONDS", -1)
    skip_signs_plots(patch)


def skip_signs_plots(patch):
    """Replace the plots of the sign reports, which are slow to draw."""
    patch.setattr(report, "create_axes", lambda *labels: FakeAxes(labels))
    patch.setattr(report, "render_plot", str)


def skip_detection_plots(patch):
    """Leave the slow sections out of the report of `detect train`."""
    patch.setattr(training, "build_anchor_section", lambda *_: Section("Anchors", []))
    patch.setattr(training, "build_history_sections", lambda *_: [])
    patch.setattr(training.DetectionEvaluator, "build_sections", lambda *_: [])


def build_once(tmp_path_factory, name, build):
    """Return a directory that `build` has filled, once for all pytest-xdist workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    directory, done_marker = root / name, root / f"{name}.done"
    with FileLock(root / f"{name}.lock"):
        if not done_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            build(directory)
            done_marker.touch()
    return directory


@pytest.fixture
def tiny_signs(monkeypatch):
    shrink_signs_presets(monkeypatch)


@pytest.fixture(scope="session")
def signs(tmp_path_factory):
    """speed-30, stop and yield: each has four training tracks of two frames, and one test track."""
    write = partial(write_sign_dataset, class_count=3, track_count=4, frame_count=2)
    return build_once(tmp_path_factory, "signs", write)


@pytest.fixture(scope="session")
def signs_run(signs, tmp_path_factory):
    """The run directory of a training on `signs`."""
    with pytest.MonkeyPatch.context() as patch:
        shrink_signs_presets(patch)
        return build_once(tmp_path_factory, "signs-run", partial(train, signs, epochs=15))


@pytest.fixture(scope="session")
def streets(tmp_path_factory):
    """A detection dataset of buses, cars and pedestrians."""
    counts = {"train": 96, "val": 12, "test": 24}
    return build_once(tmp_path_factory, "streets", lambda path: write_street_dataset(path, counts))


@pytest.fixture(scope="session")
def detector(streets, tmp_path_factory):
    """The run directory of a small detector that has converged on `streets`."""
    options = {"backbone": "patches", "width": 0.5, "size": 128, "epochs": 30, "batch_size": 8}
    return build_once(tmp_path_factory, "detect-run", partial(training.train, streets, **options))


@pytest.fixture(scope="session")
def read_files():
    """Return a function that reads every file under a directory, by its relative path."""

    def read(directory):
        files = (path for path in directory.rglob("*") if path.is_file())
        return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}

    return read


class CommandResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def errors(self):
        """The error lines of a command that failed and printed no result."""
        assert self.code and not self.out
        return [line for line in self.err.splitlines() if line.startswith("Error: ")]


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a `scratchnet` command in this process."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run
