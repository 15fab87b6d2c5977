import errno
import json
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
from PIL import Image

from scratchnet import models, nn
from scratchnet.data.classes import ImageClass
from scratchnet.errors import InputError
from scratchnet.modelfile import Model, read_tensors, write_tensors
from scratchnet_apps.common.task import TASK_PACKAGES, Task, get_task


def test_help_imports_no_numpy():
    script = """
import contextlib, sys
from scratchnet_apps.cli import main
top_level = "", "info", "doctor", "demo", "detect", "watch", "export"
for name in *top_level, "signs train", "detect check", "weather train":
    with contextlib.suppress(SystemExit):
        main([*name.split(), "--help"])
sys.exit("numpy" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("Usage: scratchnet")) == (0, 10)


def test_predict_imports_no_training_code(detector, tmp_path):
    member = nn.Sequential(nn.GlobalAvgPool(), nn.Linear(3, 2))
    ensemble = models.Ensemble({"a": member}, models.Vote("A", [1]))
    classes = ImageClass("fog", "fog"), ImageClass("sun", "sun")
    Model(ensemble, classes, 256, "weather", {"starts": {"a": ""}}).save(tmp_path / "weather")
    Image.new("RGB", (128, 128)).save(tmp_path / "a.png")
    script = f"""
import json, sys
from scratchnet_apps.cli import scratchnet
detect = "detect", {f"--model={detector}"!r}
for app, *options in ["signs"], ["weather", "--model=weather"], detect:
    scratchnet.main([app, "predict", "a.png", "--device=cpu", *options], standalone_mode=False)
print(json.dumps([*sys.modules]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.count("a.png") == 3
    forbidden = (
        r"scratchnet\.(optim|training\.(?!scoring)|detection\.mosaic|data\.(discovery|splits))"
        r"|scratchnet_apps\..*\.(config|training|evaluation|report)|matplotlib|jinja2"
    )
    modules = json.loads(output.splitlines()[-1])
    assert [name for name in modules if re.match(forbidden, name)] == []


@pytest.mark.parametrize("app", ["signs", "weather", "detect", "watch"])
def test_each_export_of_an_app_loads_and_no_submodule_can_shadow_it(app):
    package = import_module(f"scratchnet_apps.{app}")
    for name in package.__all__:
        assert callable(getattr(package, name)) and name in dir(package)
        assert find_spec(f"{package.__name__}.{name}") is None
    assert not hasattr(package, "absent")


@pytest.mark.parametrize("task_name", TASK_PACKAGES)
def test_each_task_has_the_functions_of_the_protocol(task_name):
    assert {*Task.__annotations__} <= {*dir(get_task(task_name))}


def test_no_command_shows_the_help_and_an_unknown_one_gets_a_line(run_command):
    assert "Commands:" in run_command().err
    (line,) = run_command("sings").errors
    assert "sings" in line


@pytest.fixture
def model(tmp_path):
    network = nn.Sequential(nn.ConvNorm(3, 4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 2))
    classes = ImageClass("14", "Stop"), ImageClass("13", "Yield")
    Model(network, classes, 8, "signs").save(tmp_path / "model")
    return tmp_path / "model"


def test_info_shows_layers_sizes_and_classes(run_command, model):
    metadata = json.loads(run_command("info", model, "--json").out)
    assert (metadata["parameters"], metadata["flops"]) == (108 + 8 + 130, 2 * (64 * 108 + 128))
    assert [layer["shape"] for layer in metadata["layers"]] == [[8, 8, 4], [4, 4, 4], [64], [2]]
    lines = [line.split() for line in run_command("info", model).out.splitlines()]
    assert ["ConvNorm", "8×8×4", "116", "13,824"] in lines
    assert lines[-2:] == [["14", "Stop"], ["13", "Yield"]]


@pytest.mark.parametrize(
    "change", [{"stride": 2}, {"stride": 0}, {"padding": 10**8}, {"slope": "steep"}], ids=str
)
def test_a_model_whose_layers_cannot_run_gets_one_line_that_names_it(run_command, model, change):
    arrays, header = read_tensors(model)
    header["architecture"]["arguments"]["layers"][0]["arguments"] |= change
    write_tensors(model, arrays, header)
    for arguments in ["info"], ["signs", "predict", "photo.jpg", "--model"]:
        (line,) = run_command(*arguments, model).errors
        assert line.startswith(f"Error: {model}: ")


@pytest.mark.parametrize(
    ("error", "code", "last"),
    [
        (KeyboardInterrupt(), 130, "resumes with the same command"),
        (MemoryError(), 1, "smaller --batch-size"),
        (OSError(errno.ENOSPC, "No space", "run/model"), 1, "run/model: No space; free some"),
        (InputError(*["fault"] * 205), 1, "and 5 more faults"),
    ],
)
def test_a_user_error_prints_no_traceback(run_command, monkeypatch, error, code, last):
    def fail(path):
        raise error

    monkeypatch.setattr(Model, "load", fail)
    result = run_command("info", "model")
    assert result.code == code
    assert last in result.err.splitlines()[-1]
