"""The interface that the signs, weather and detect apps share, and the commands built on it.

No NumPy is imported here. `run_training` is in `training.py`, which `predict` never imports.
"""

import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from .console import TableFormat, print_predictions
from .options import open_device

if TYPE_CHECKING:
    from scratchnet.modelfile import Model

TASK_PACKAGES = {"signs": "signs", "weather": "weather", "detection": "detect"}  # by `Model.task`


class Task(Protocol):
    """The functions that each app's package exports. Each takes further options as keywords."""

    load_model: Callable[..., "Model"]  # (path, backend)
    train: Callable[..., Any]  # (data, out)
    evaluate: Callable[..., Any]  # (data, model, watcher)
    predict: Callable[..., Iterator[Any]]  # (inputs, model, watcher)


def get_task(name: str) -> Task:
    """Return the app for models whose `Model.task` is `name`. Its functions load on first use."""
    return cast(Task, importlib.import_module(f"scratchnet_apps.{TASK_PACKAGES[name]}"))


def run_with_progress[Result](function: Callable[..., Result], /, **arguments: Any) -> Result:
    """Call `function` with `arguments` and a `watcher` that shows progress on standard error."""
    from .progress import Progress

    with Progress() as watcher:
        return function(**arguments, watcher=watcher)


def run_evaluation(task_name: str, model: Path | None, device: str, **arguments: Any) -> Any:
    """Run an `eval` command: load `model` on `device`, and return the task's metrics for it."""
    task = get_task(task_name)
    loaded_model = task.load_model(model, open_device(device))
    return run_with_progress(task.evaluate, model=loaded_model, **arguments)


def run_prediction(
    task_name: str,
    table_format: TableFormat,
    *,
    inputs: tuple[Path, ...],
    model: Path | None,
    device: str,
    as_json: bool,
    csv_path: Path | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Run a `predict` command: load `model` on `device`, and print its predictions for `inputs`.

    `options` go to the task's `predict`, and the other arguments to `print_predictions`.
    """
    task = get_task(task_name)

    def predict(watcher: object) -> Iterator[Any]:
        return task.predict(inputs, task.load_model(model, open_device(device)), watcher, **options)

    print_predictions(predict, table_format, as_json, csv_path, overwrite)
