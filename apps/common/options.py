"""Click options that commands share. No NumPy is imported here, which keeps `--help` fast."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .console import print_message

if TYPE_CHECKING:
    from scratchnet.backends import Backend

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

RANDOM_WEIGHTS = "random"  # the value of `--weights` that asks for random initialization
PATH = click.Path(path_type=Path, readable=False)  # the code that opens it reports the error
COUNT = click.IntRange(min=1)


def with_default(name: str, value_type: Any, metavar: str, default: Any, help: str) -> Decorator:
    """Return an option that takes a `value_type`, and whose help shows its `default`."""
    return click.option(
        name, type=value_type, metavar=metavar, default=default, show_default=True, help=help
    )


def output(metavar: str, help: str) -> Decorator:
    """Return the required `--out` option."""
    return click.option("--out", type=PATH, required=True, metavar=metavar, help=help)


data = click.argument("data", type=PATH)
inputs = click.argument("inputs", type=PATH, nargs=-1, required=True, metavar="INPUT...")
model = click.option("--model", type=PATH, required=True, help="A model file or run directory.")
csv = click.option(
    "--csv", "csv_path", type=PATH, metavar="FILE", help="Also write the predictions here."
)
overwrite = click.option(
    "--overwrite", is_flag=True, help="Let --csv replace an earlier table of predictions."
)
every = click.option(
    "--every",
    type=float,
    default=0,
    metavar="SECONDS",
    help="Sample one video frame in each such interval.  [default: all frames]",
)
fps = click.option(
    "--fps", type=float, metavar="N", help="A video's frame rate, which replaces its timestamps."
)
out = output("DIR", "The run directory. Repeat a run to resume it.")
device = with_default("--device", str, "auto|cpu|cuda[:N]", "auto", "The device to compute on.")
ray = click.option(
    "--ray",
    metavar="ADDRESS|local",
    help="Train on the Ray cluster at HOST:PORT, or on a private one on this machine.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
seed = with_default("--seed", click.IntRange(min=0), "N", 0, "Equal seeds give equal results.")
group_by = with_default(
    "--group-by",
    str,
    "HOW",
    "auto",
    "Which images stay in the same split: auto, track, folder, similar, none, or a regular "
    "expression whose group is searched for in each path.",
)
epochs = click.option("--epochs", type=COUNT, metavar="N", help="Passes over the training set.")


def batch_size(default: int) -> Decorator:
    """Return the `--batch-size` option, whose help shows `default`."""
    help_text = f"Images per training step.  [default: {default}]"
    return click.option("--batch-size", type=COUNT, metavar="N", help=help_text)


def validation(purpose: str) -> Decorator:
    """Return the `--validation` option. `purpose` starts its help, which then shows the default."""
    help_text = f"{purpose}  [default: 0.1]"
    return click.option("--validation", type=float, metavar="FRACTION", help=help_text)


def preset(*names: str, help: str) -> Decorator:
    """Return the `--preset` option, which takes `default` or one of `names`."""
    choices = click.Choice(["default", *names])
    return click.option("--preset", type=choices, default="default", help=help)


def prediction_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options that every `predict` command ends with."""
    for option in reversed([every, fps, csv, overwrite, device, as_json]):
        command = option(command)
    return command


def open_device(name: str) -> "Backend":
    """Return the back end for `--device name`. For `auto`, print which one was chosen."""
    from scratchnet.backends import get_backend

    backend = get_backend(name)
    if name == "auto":
        print_message(f"Device: {backend.name}, {backend.description}")
    return backend


def open_devices(device: str, ray: str | None) -> dict[str, Any]:
    """Return the `backend`, `ray` and `ray_device` arguments for `--device` and `--ray`.

    With Ray, `device` applies to the workers, so the driver needs no GPU.
    """
    if ray is None:
        return {"backend": open_device(device)}
    driver_device = "auto" if device.startswith("cuda") else device
    return {"backend": open_device(driver_device), "ray": ray, "ray_device": device}


def hash_file(file: Path | str) -> str:
    """Return 16 hex digits of the SHA-256 of `file`, or `RANDOM_WEIGHTS` if `file` is that.

    Runs store this in place of a path, so that they resume if the file moves but not if it changes.
    """
    if file == RANDOM_WEIGHTS:
        return RANDOM_WEIGHTS
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
