"""Each command as a whole process, and as a call from Python, on an input and on ten times that.

A call is timed in a process that has imported what it needs, and includes opening the model.
"""

import collections
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benches import samples
from benches.harness import call_in_subprocess
from scratchnet.detection import predictor
from scratchnet_apps.demo import synthetic as drawn_signs
from scratchnet_apps.demo import synthetic as roads
from scratchnet_apps.demo import synthetic as streets
from scratchnet_apps.describing import describe_model
from scratchnet_apps.detect import evaluation as detect_evaluation
from scratchnet_apps.detect import inference, inspection
from scratchnet_apps.detect import training as detect_training
from scratchnet_apps.export.exporter import export_model
from scratchnet_apps.signs import evaluation as signs_evaluation
from scratchnet_apps.signs import inference as signs
from scratchnet_apps.signs import search
from scratchnet_apps.signs import training as signs_training
from scratchnet_apps.watch import watch
from scratchnet_apps.weather import evaluation as weather_evaluation
from scratchnet_apps.weather import gradcam
from scratchnet_apps.weather import inference as weather
from scratchnet_apps.weather import training as weather_training

MEMBER = "resnet18-short"
SMALL_SEARCH = {"population": 2, "generations": 1, "budget": 2e12, "max_parameters": 30_000}
SMALL_DETECTOR = {"backbone": "patches", "width": 0.5, "size": 128, "epochs": 1}
RANDOM_MEMBER = {"members": [MEMBER], "weights": {MEMBER: "random"}, "size": 96, "epochs": 1}


class Command(NamedTuple):
    """A command line and its Python equivalent, run in a directory that `write_inputs` filled.

    A model that it writes to `out` is moved to `model_directory`, for later commands.
    """

    arguments: str
    call: Callable[[], object] | None
    input_size: str = ""  # of the smaller input, if there is a larger
    model_directory: str = ""


def _format_options(settings: dict[str, object]) -> str:
    return " ".join(f"--{key.replace('_', '-')} {value}" for key, value in settings.items())


COMMANDS = (
    Command("--help", None),
    Command("signs predict sign.png", lambda: signs.predict("sign.png", signs.load_model())),
    Command("info", describe_model),
    Command("export --out out", lambda: export_model(None, "out")),
    Command(
        f"signs search signs --out out {_format_options(SMALL_SEARCH)}",
        lambda: search("signs", "out", **SMALL_SEARCH),
        "288 images",
    ),
    Command(
        "signs train signs --out out --epochs 1",
        lambda: signs_training.train("signs", "out", epochs=1),
        "288 images",
        "../signs-model",
    ),
    Command(
        "signs eval signs --model ../signs-model",
        lambda: signs_evaluation.evaluate("signs", signs.load_model("../signs-model")),
        "96 images",
    ),
    Command(
        "signs predict signs/test",
        lambda: signs.predict("signs/test", signs.load_model()),
        "96 images",
    ),
    Command(
        f"weather train roads --out out --members {MEMBER} --weights {MEMBER}=random "
        "--size 96 --epochs 1",
        lambda: weather_training.train("roads", "out", **RANDOM_MEMBER),
        "40 images",
        "../weather-model",
    ),
    Command(
        "weather eval roads --model ../weather-model",
        lambda: weather_evaluation.evaluate("roads", weather.load_model("../weather-model")),
        "20 images",
    ),
    Command(
        "weather predict roads/test --model ../weather-model",
        lambda: weather.predict("roads/test", weather.load_model("../weather-model")),
        "20 images",
    ),
    Command(
        "weather explain roads/test/fog --model ../weather-model --out out",
        lambda: gradcam.explain("roads/test/fog", weather.load_model("../weather-model"), "out"),
        "5 images",
    ),
    Command("detect check streets", lambda: inspection.check("streets"), "90 frames"),
    Command(
        f"detect train streets --out out {_format_options(SMALL_DETECTOR)}",
        lambda: detect_training.train("streets", "out", **SMALL_DETECTOR),
        "50 frames",
        "../detector",
    ),
    Command(
        "detect eval streets --model ../detector",
        lambda: detect_evaluation.evaluate("streets", predictor.load_model("../detector")),
        "30 frames",
    ),
    Command(
        "detect predict streets/images/test --model ../detector",
        lambda: inference.predict("streets/images/test", predictor.load_model("../detector")),
        "30 frames",
    ),
    Command(
        "detect predict clip.mp4 --model ../detector",
        lambda: inference.predict("clip.mp4", predictor.load_model("../detector")),
        "40 frames",
    ),
    Command(
        "watch clip.mp4 --detector ../detector --line 128,0,128,128 --out out",
        lambda: watch(
            "clip.mp4", predictor.load_model("../detector"), "out", lines=["128,0,128,128"]
        ),
        "40 frames",
    ),
)


class CommandCost(NamedTuple):
    process_seconds: float  # seconds
    call_seconds: float | None
    megabytes: float  # of the process, at its peak


def write_inputs(directory: Path, scale: int) -> None:
    """Write every command's synthetic input, at `scale` times the base size."""
    drawn_signs.write_sign_dataset(directory / "signs", track_count=6 * scale)
    shutil.copy(next((directory / "signs").rglob("*.png")), directory / "sign.png")
    for seed, (split, count) in enumerate([("train", 10), ("test", 5)]):
        counts = dict.fromkeys(roads.WEATHERS, count * scale)
        roads.write_weather_dataset(directory / "roads" / split, counts, seed)
    counts = {"train": 50 * scale, "val": 10 * scale, "test": 30 * scale}
    streets.write_street_dataset(directory / "streets", counts)
    samples.write_sample_video(directory / "clip.mp4", (256, 128), 40 * scale)


def _time_call(command_index: int, directory: Path) -> float:
    """Return the seconds of the Python call of `COMMANDS[command_index]`, run in `directory`."""
    os.chdir(directory)
    start = time.perf_counter()
    if isinstance(result := COMMANDS[command_index].call(), Iterator):
        collections.deque(result, 0)
    return time.perf_counter() - start


def _time_process(program: str, arguments: str, directory: Path) -> tuple[float, float]:
    """Return seconds and peak MB, through a small process: a child inherits its parent's peak."""
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(time.perf_counter() - start, resource.getrusage(-1).ru_maxrss / 1024)"
    )
    command = sys.executable, "-c", script, program, *arguments.split()
    completed = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert not completed.returncode, completed.stderr
    seconds, megabytes = map(float, completed.stdout.split())
    return seconds, megabytes


def _remove_output(out: Path, model_directory: Path | None = None) -> None:
    """Delete `out`, or move it to `model_directory` if that is given and doesn't exist yet."""
    if model_directory and not model_directory.exists():
        out.rename(model_directory)
    elif out.exists():
        shutil.rmtree(out) if out.is_dir() else out.unlink()


def measure_commands(program: str, directory: Path) -> Iterator[tuple[Command, list[CommandCost]]]:
    """Yield each command's cost on each input. With one input, it is the median of seven runs."""
    directories = [directory / "small", directory / "large"]
    for input_directory, scale in zip(directories, (1, 10), strict=True):
        call_in_subprocess(write_inputs, input_directory, scale)
    for command_index, command in enumerate(COMMANDS):
        costs = []
        for input_directory in directories if command.input_size else directories[:1]:
            runs = []
            for _ in range(1 if command.input_size else 7):
                runs.append(_time_process(program, command.arguments, input_directory))
                _remove_output(
                    input_directory / "out",
                    command.model_directory and input_directory / command.model_directory,
                )
            call = command.call and call_in_subprocess(_time_call, command_index, input_directory)
            _remove_output(input_directory / "out")
            seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
            costs.append(CommandCost(seconds, call, megabytes))
        yield command, costs
