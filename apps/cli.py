"""The `scratchnet` command. Each subcommand imports its code when it runs, for a fast startup."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from .common import options
from .common.console import print_json, print_message, print_result, print_table
from .common.options import PATH
from .common.task import run_with_progress
from .detect.commands import detect
from .signs.commands import signs
from .watch.commands import watch
from .weather.commands import weather

MAX_PRINTED_FAULTS = 200
STARTUP_OBJECT_COUNT = 100_000  # a prediction creates about 70,000, mostly in its imports


@click.group(
    commands=[signs, weather, detect, watch],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="scratchnet")
def scratchnet() -> None:
    """Deep learning from scratch, for traffic cameras."""


@scratchnet.command()
@click.argument("model", type=PATH, required=False)
@options.output("FILE.onnx", "The file to write.")
@click.option("--member", metavar="NAME", help="One member of a weather model, not the ensemble.")
@click.option(
    "--tile",
    type=int,
    metavar="PX",
    help="As in `detect predict`. With 0, frames are resized whole, and the input has one size.",
)
@options.as_json
def export(as_json: bool, **arguments: Any) -> None:
    """Export a model to ONNX. With no MODEL, the bundled one."""
    from .export.exporter import export_model

    print_result(export_model(**arguments), as_json)


@scratchnet.command()
@click.argument("model", type=PATH, required=False)
@options.as_json
def info(model: Path | None, as_json: bool) -> None:
    """Show a model's layers, size and classes. With no MODEL, the bundled one's."""
    from .describing import describe_model

    description = describe_model(model)
    print_result(description, as_json, layers=None, classes=None)
    if as_json:
        return
    click.echo()
    rows = (
        (x["name"], "×".join(map(str, x["shape"])), f"{x['parameters']:,}", f"{x['flops']:,}")
        for x in description["layers"]
    )
    print_table(rows, ["layer", "output", "parameters", "FLOPs"])
    if description["classes"]:
        click.echo()
        print_table(((c["key"], c["name"]) for c in description["classes"]), ["class", "name"])


@scratchnet.command()
@options.device
@options.as_json
def doctor(device: str, as_json: bool) -> None:
    """Show versions and devices, and check each kernel on this machine."""
    from .diagnostics import run_diagnostics

    environment, checks = run_diagnostics(device)
    if as_json:
        print_json({**environment, "checks": [{**asdict(c), "passed": c.passed} for c in checks]})
    else:
        print_table(environment.items())
        click.echo()
        rows = (
            (c.device, c.name, f"{c.error:.0e}", "ok" if c.passed else "FAILED") for c in checks
        )
        print_table(rows, ["device", "kernel", "error", "result"])
    if failed_names := [check.name for check in checks if not check.passed]:
        raise click.ClickException(
            f"Wrong results from {', '.join(failed_names)}; don't train with this installation"
        )


@scratchnet.command()
@options.with_default("--out", PATH, "DIR", "runs/demo", "The output directory.")
@options.seed
@options.device
@options.as_json
def demo(device: str, as_json: bool, **arguments: Any) -> None:
    """Train, test and use a model for each app, on synthetic images."""
    from .demo.pipeline import run_demo

    backend = options.open_device(device)
    print_result(run_with_progress(run_demo, **arguments, backend=backend), as_json)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit. An error that the user can fix gets a line, and no traceback."""
    if arguments is None:
        _configure_process()
    try:
        sys.exit(scratchnet.main(arguments, "scratchnet", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as request:
        request.show()
        sys.exit(request.exit_code)
    except click.Abort:
        print_message("Interrupted. Saved files are kept, and a run resumes with the same command.")
        sys.exit(130)
    except Exception as error:
        faults, arguments = _list_faults(error), sys.argv[1:] if arguments is None else arguments
        for fault in faults[:MAX_PRINTED_FAULTS]:
            print_message(f"Error: {_redact_addresses(fault, arguments)}")
        if len(faults) > MAX_PRINTED_FAULTS:
            print_message(f"Error: and {len(faults) - MAX_PRINTED_FAULTS:,} more faults")
        sys.exit(getattr(error, "exit_code", 1))


def _configure_process() -> None:
    """Shorten the startup and the exit of a process that runs only this command."""
    # By default, OpenBLAS's idle threads spin for 0.1 s after NumPy's import, which slows ours.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "12")  # 2¹² cycles
    # Imports allocate many objects and no garbage, so the first collection can wait for them.
    thresholds = gc.get_threshold()
    gc.set_threshold(STARTUP_OBJECT_COUNT)
    gc.callbacks.append(lambda *_: gc.set_threshold(*thresholds))
    atexit.register(gc.freeze)  # or the interpreter searches every module for cycles


def _redact_addresses(message: str, arguments: Sequence[str]) -> str:
    """Remove from `message` the credentials of any stream URL among the command's `arguments`."""
    from scratchnet.data.video.source import is_address, redact_address

    for argument in arguments:
        value = argument.partition("=")[2] if argument.startswith("--") else argument
        if is_address(value):
            for spelling in value, str(Path(value)), repr(value)[1:-1]:
                message = message.replace(" ".join(spelling.split()), redact_address(value))
    return message


def _list_faults(error: Exception) -> Sequence[str]:
    """Return the lines to print for an `error` that the user can fix. Reraise any other."""
    from scratchnet.backends.types import is_gpu_out_of_memory
    from scratchnet.errors import InputError
    from scratchnet.files import DISK_FULL_ERRNOS

    if isinstance(error, InputError):
        return error.faults
    if isinstance(error, click.ClickException):
        return [" ".join(error.format_message().split())]
    if is_gpu_out_of_memory(error):
        return [
            "Out of GPU memory; stop any other program that uses the GPU and run again, or use a "
            "smaller --batch-size or a smaller network"
        ]
    if isinstance(error, MemoryError):
        return ["Out of memory; use a smaller --batch-size or a smaller network"]
    if isinstance(error, OSError):
        is_disk_full = error.errno in DISK_FULL_ERRNOS
        remedy = "free some space and run again" if is_disk_full else "check the path"
        return [f"{error.filename or 'A file'}: {error.strerror or error}; {remedy}"]
    raise error
