"""Runs each manual page's examples in order, in their own directory, except those in NOT_RUN."""

import importlib.util
import itertools
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import click
import numpy as np
import pytest

from scratchnet import nn
from scratchnet.backends.cuda import compiler
from scratchnet_apps.cli import scratchnet
from scratchnet_apps.demo.synthetic import draw_frame
from tests.emulator import create_emulated_backend
from tests.support.manual import PAGES, ROOT, list_code_blocks

# Command prefixes, with the reason. These commands are parsed instead.
NOT_RUN = {
    "scratchnet signs download": "needs the internet",
    "scratchnet signs search gtsrb --out runs/search --ray local": "test_cluster.py runs it",
    "scratchnet weather train my-frames --out runs/weather --ray 10.": "needs a second machine",
    "ray ": "needs a second machine",
    "make demo": "installs packages; .ci/check-install runs the demo",
    "make test": "is this suite",
    "pytest ": "is this suite",
    "make gpu-": "needs a GPU; .ci/rehearse-gpu-report runs it on the emulator",
    "make bench": "takes an hour",
    "python -m benches.": "takes minutes to hours, and real data",
    "pip install": "needs the internet",
}
NON_EXECUTABLE_LANGUAGES = {"text", "json", "yaml", "csv", "cuda"}  # cuda has its own test
OUTPUT_OPTIONS = {"--out", "--csv", "--draw", "--plot", "--report", "--save-labels", "--sheet"}

# The runs that a page uses but doesn't make, and the fixtures that make them.
REQUIRED_RUNS = {
    "weather.md": {"runs/other": "narrow_weather_run"},
    "watch.md": {"runs/detect": "detector", "runs/weather": "example_weather_run"},
    "export.md": {"runs/detect": "detector", "runs/weather": "example_weather_run"},
}


def split_commands(block):
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [arguments for arguments in lines if arguments]


def find_skipped_prefix(arguments):
    return next((start for start in NOT_RUN if " ".join(arguments).startswith(start)), None)


SKIPPED_COMMANDS = [
    arguments
    for path in PAGES.values()
    for language, block in list_code_blocks(path)
    if language == "sh"
    for arguments in split_commands(block)
    if find_skipped_prefix(arguments)
]


@pytest.fixture
def run(run_command, narrow_networks, capsys, monkeypatch):
    def run(arguments):
        match arguments:
            case ["scratchnet", *rest]:
                with narrow_networks() if rest[0] == "weather" else nullcontext():
                    result = run_command(*rest)
                assert result.code == 0 and result.out, (arguments, result.err)
            case ["python", script, *rest]:
                monkeypatch.setattr(sys, "argv", [script, *rest])
                runpy.run_path(script, run_name="__main__")
                assert capsys.readouterr().out, arguments
            case _:
                pytest.fail(f"{arguments} is neither run nor in NOT_RUN")
        for option, target in itertools.pairwise(arguments):
            assert option not in OUTPUT_OPTIONS or Path(target).exists(), arguments

    return run


def run_page_examples(page, run, names):
    for language, block in list_code_blocks(PAGES[page]):
        if language == "python":
            exec(compile(block, page, "exec"), names)
        elif language == "sh":
            for arguments in itertools.filterfalse(find_skipped_prefix, split_commands(block)):
                run(arguments)
        else:
            assert language in NON_EXECUTABLE_LANGUAGES, f"give this block a language:\n{block}"


@pytest.mark.parametrize("page", [page for page in PAGES if page != "cuda-kernels.md"])
def test_a_pages_examples_run(
    page, workspace, run, narrow_networks, rng, request, tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "workspace"))
    examples = "".join(block for _, block in list_code_blocks(PAGES[page]))
    for module in ("onnx", "onnxruntime") if ".onnx" in examples else ():
        pytest.importorskip(module, reason="needs the extra `peers`")
    for name in re.findall(r"[\w-]+\.mp4", examples):
        from tests.support.clips import write_video  # which skips the page if there is no PyAV

        street, _ = draw_frame(rng, (768, 224))
        write_video(name, [(0, street), (0.1, street)])
    for directory, fixture in REQUIRED_RUNS.get(page, {}).items():
        shutil.copytree(request.getfixturevalue(fixture), directory)
    with narrow_networks() if page == "weather.md" else nullcontext():  # also its Python blocks
        run_page_examples(page, run, {})


def test_the_kernel_that_the_manual_adds_runs_on_the_emulator(run, monkeypatch):
    (kernel,) = (
        block
        for language, block in list_code_blocks(PAGES["cuda-kernels.md"])
        if language == "cuda"
    )
    monkeypatch.setitem(compiler._read_files(), "scale.cu", kernel)
    monkeypatch.setattr(compiler, "parse_kernels", compiler.parse_kernels.__wrapped__)
    backend = create_emulated_backend()
    names = {"nn": nn, "self": backend, "x": backend.xp.arange(300, dtype=np.float32)}
    run_page_examples("cuda-kernels.md", run, names)
    assert np.array_equal(backend.to_host(names["y"]), np.arange(300) / 2)


@pytest.mark.parametrize(
    "arguments",
    [arguments for arguments in SKIPPED_COMMANDS if arguments[0] != "ray"],
    ids=" ".join,
)
def test_a_skipped_command_still_parses(arguments):
    match arguments:
        case ["scratchnet", *rest]:
            command = scratchnet
            while isinstance(command, click.Group):
                command = command.get_command(click.Context(command), rest.pop(0))
            command.make_context("scratchnet", rest)
        case ["make", *rest]:
            subprocess.run(["make", "--dry-run", *rest], cwd=ROOT, check=True)
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module)
        case ["pytest", *paths]:
            assert all((ROOT / path).exists() for path in paths)
        case ["pip", "install", *packages]:
            project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
            assert all(f'"{package}' in project for package in packages)
        case _:
            pytest.fail("nothing here can parse it")


def test_the_ray_commands_parse():
    """In another process, since Ray reads its settings once, when it is imported."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the extra `ray`")
    lines = [arguments[1:] for arguments in SKIPPED_COMMANDS if arguments[0] == "ray"]
    script = f"""
from ray.scripts.scripts import cli
for name, *arguments in {lines}:
    print(cli.commands[name].make_context(name, arguments).info_name)
"""
    parsed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert lines and parsed.split() == [name for name, *_ in lines]
