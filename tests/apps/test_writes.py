"""After a full disk, Ctrl-C or a kill at any write, a command resumes to the same files."""

import builtins
import errno
import io
import os
import shutil
from pathlib import Path

import pytest

from scratchnet_apps.demo import synthetic
from scratchnet_apps.demo.synthetic import write_weather_dataset
from scratchnet_apps.signs import dataset
from scratchnet_apps.watch import outputs, runner
from tests.apps.conftest import skip_detection_plots
from tests.apps.detect.test_darknet import files  # noqa: F401
from tests.apps.signs.test_dataset import server  # noqa: F401
from tests.apps.watch.conftest import untrained_detector  # noqa: F401
from tests.apps.watch.support import LINE, SCRIPTS, BlockFinder
from tests.apps.weather.tiny import shrink_weather_presets
from tests.support.clips import read_video, write_video

FAULTS = "full", "interrupt", "kill"
WEATHER = "--members=resnet18 --weights=resnet18=random --epochs=1"
COMMANDS = {
    "signs train": "signs train {signs} --out {out} --epochs=2",
    "signs search": "signs search {signs} --out {out} --budget=1e12 --generations=1",
    "signs predict": "signs predict {signs}/test --model {signs_run} --csv {out}/a.csv",
    "signs download": "signs download {out}",
    "weather train": f"weather train {{roads}} --out {{out}} {WEATHER}",
    "weather vote": "weather vote {weather} --data {roads} --out {out}",
    "weather explain": "weather explain {roads}/val --model {weather} --out {out}",
    "detect train": "detect train {boxes} --out {out} --backbone=patches --width=0.25 --size=64 "
    "--epochs=1 --batch-size=2",
    "detect check": "detect check {boxes} --sheet {out}/a.jpg",
    "detect predict": "detect predict {boxes}/images/val {clip} --model {finder} --every=1 "
    "--draw {out}/drawn --save-labels {out}/labels",
    "detect import": "detect import-darknet {darknet[0]} {darknet[1]} --out {out}",
    "export": "export {signs_run} --out {out}/a.onnx",
    "watch": f"watch {{clip}} --detector {{finder}} --line {LINE} --out {{out}}",
}


class FaultyDisk:
    """Intercepts writes under `out`, and injects each of `faults` once into each write."""

    def __init__(self, out, read_files, faults):
        self.out, self.read_files, self.faults = out, read_files, faults
        self.injected, self.states, self.fault = set(), [], None

    def open(self, path, mode="r", *args, original=io.open, **kwargs):
        file = original(path, mode, *args, **kwargs)
        if mode[0] in "wa" and not isinstance(path, int) and Path(path).is_relative_to(self.out):
            file.write = lambda content, write=file.write: self.write(file, write, content)
        return file

    def write(self, file, write, content):
        self.states.append(self.read_files(self.out))
        name = Path(file.name).relative_to(self.out).as_posix()
        write_key = ("video", file.mode) if "annotated" in name else (name, bytes(content))
        if self.fault or not (
            pending_faults := [f for f in self.faults if (write_key, f) not in self.injected]
        ):
            return write(content)
        self.fault = pending_faults[0]
        self.injected.add((write_key, self.fault))
        if self.fault == "full" or file.mode == "wb":  # no signal splits one short append
            write(content[: len(content) // 2])
            file.flush()
        self.files_at_fault = self.read_files(self.out)
        if self.fault == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        raise KeyboardInterrupt

    def undo_cleanup(self):
        """Restore the files as they were at the fault, since a killed process can't clean up."""
        shutil.rmtree(self.out)
        self.out.mkdir()
        for name, content in self.files_at_fault.items():
            (self.out / name).parent.mkdir(parents=True, exist_ok=True)
            (self.out / name).write_bytes(content)


class Placeholders(dict):
    """The values of the placeholders in `COMMANDS`, each created on first use."""

    def __init__(self, request, directory):
        self.fixture, self.directory = request.getfixturevalue, directory

    def __missing__(self, name):
        create = getattr(self, f"create_{name}", None)
        return self.setdefault(
            name, create(self.directory / name) if create else self.fixture(name)
        )

    def create_roads(self, path):
        for seed, (split, count) in enumerate({"train": 2, "val": 1}.items()):
            write_weather_dataset(path / split, {"fog": count, "sun": count}, seed)
        return path

    def create_weather(self, path):
        self.fixture("run_command")(
            "weather", "train", self["roads"], "--out", path, *WEATHER.split()
        )
        return path

    def create_boxes(self, path):
        synthetic.write_street_dataset(path, {"train": 3, "val": 2})
        return path

    def create_finder(self, path):
        self.fixture("untrained_detector").save(path)
        return path

    def create_darknet(self, path):
        return self.fixture("files")

    def create_clip(self, path):
        pytest.importorskip("av", reason="needs PyAV for video")
        return write_video(path.with_suffix(".mp4"), SCRIPTS["fast"].render_frames())


@pytest.fixture
def arguments(job, request, tiny_signs, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "SAVE_SECONDS", 0)
    monkeypatch.setattr(runner, "Finder", BlockFinder)
    skip_detection_plots(monkeypatch)
    monkeypatch.setattr(outputs, "build_sections", lambda *_: [])
    if job.startswith("weather"):
        shrink_weather_presets(monkeypatch)
    if job == "export":
        pytest.importorskip("onnx", reason="needs ONNX to export")
    if job == "signs download":
        address = f"http://127.0.0.1:{request.getfixturevalue('server').server_port}"
        monkeypatch.setitem(dataset.download_gtsrb.__kwdefaults__, "base_url", address)
    (args := Placeholders(request, tmp_path))["out"] = tmp_path / "out"
    return [argument.format_map(args) for argument in COMMANDS[job].split()]


def select_final_files(actual):
    """Drop temporary files, and the database and videos of `watch`, which vary between runs."""
    excluded = "watch.sqlite", "annotated"
    return {n: c for n, c in actual.items() if "/." not in f"/{n}" and not n.startswith(excluded)}


@pytest.mark.parametrize("job", COMMANDS)
def test_no_interrupted_write_loses_or_corrupts_a_file(
    arguments, run_command, read_files, tmp_path, monkeypatch
):
    def attempt(disk):
        disk.fault = None
        with monkeypatch.context() as patch:
            for module in io, builtins:
                patch.setattr(module, "open", disk.open)
            return run_command(*arguments)

    (out := tmp_path / "out").mkdir()
    clean_disk = FaultyDisk(out, read_files, faults=())
    assert attempt(clean_disk).code == 0
    expected = read_files(out)
    versions = {
        entry
        for state in (*clean_disk.states, expected)
        for entry in select_final_files(state).items()
    }
    shutil.rmtree(out)
    out.mkdir()

    disk, saved = FaultyDisk(out, read_files, FAULTS), set()
    while (result := attempt(disk)).code or disk.fault:
        if not result.code:  # `watch` keeps counting without its video
            assert disk.fault == "full" and "annotated video is interrupted" in result.err
        elif disk.fault == "full":
            (line,) = (line for line in result.err.splitlines() if line.startswith("Error"))
            assert line.startswith(f"Error: {out}") and "No space" in line and ".part" not in line
        else:
            assert result.code == 130, result.err
        if disk.fault == "kill":
            disk.undo_cleanup()
        remaining = select_final_files(read_files(out))
        assert [name for name in remaining if (name, remaining[name]) not in versions] == []
        assert saved & expected.keys() <= remaining.keys()
        saved = {*remaining}
        assert all(map(read_video, out.glob("annotated*.mp4")))
    assert (
        not disk.fault and len(disk.injected) >= len(FAULTS) * len(select_final_files(expected)) > 0
    )
    assert select_final_files(read_files(out)) == select_final_files(expected)
    assert [name for name in read_files(out) if ".part" in name or ".unpacking" in name] == []
