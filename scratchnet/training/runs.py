"""A run directory: its settings, its lock, its metrics and its checkpoint."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout

from scratchnet.errors import InputError
from scratchnet.files import write_atomically
from scratchnet.modelfile import (
    FORMAT_VERSION,
    MODEL_NAME,
    SETTINGS_NAME,
    check_format,
    read_tensors,
    write_tensors,
)
from scratchnet.schema import from_record, stored_as, to_record
from scratchnet.serialization import deserialize, serialize

METRICS_NAME = "metrics.jsonl"
CHECKPOINT_NAME = "checkpoint.safetensors"
REPORT_NAME = "report.html"
CANDIDATES_DIRECTORY = "candidates"
MEMBERS_DIRECTORY = "members"
REPEATS_DIRECTORY = "repeats"
NUMBER = int | float
_DIRECTORIES = CANDIDATES_DIRECTORY, MEMBERS_DIRECTORY, REPEATS_DIRECTORY
_RESERVED_NAMES = MODEL_NAME, METRICS_NAME, CHECKPOINT_NAME, REPORT_NAME, *_DIRECTORIES


class Checkpoint(NamedTuple):
    """A trainer's `state_dict`, and JSON metadata."""

    state: dict[str, np.ndarray]
    header: dict[str, Any]


@stored_as(data_digest="data", config="plan")
@dataclass(frozen=True)
class Run:
    """A run directory, with the contents of its `settings.json`.

    Attributes:
        directory: Where its files are.
        job: The command that started it, such as `signs train`.
        options: What the user chose.
        data_digest: A hash of its data.
        config: The serialized settings that `options` resolved to. A resumed run keeps them,
            whatever the defaults or the machine's speed are by then.
    """

    directory: Path
    job: str
    options: Mapping[str, Any]
    data_digest: str
    config: Any

    @classmethod
    def read(cls, directory: Path) -> "Run":
        """Read the run in `directory`. Raise InputError if there is none, or it is damaged."""
        path = directory / SETTINGS_NAME
        if not path.is_file():
            raise InputError(f"{directory}: not a run directory, as it has no {SETTINGS_NAME}")
        with _translate_parse_errors(path):
            settings = json.loads(path.read_bytes())
            check_format(path, settings.pop("format"))
            return from_record(cls, {"directory": directory, **settings})

    @property
    def is_finished(self) -> bool:
        """Whether the model file exists, which a run writes last."""
        return (self.directory / MODEL_NAME).exists()

    @property
    def options_summary(self) -> str:
        """The options that the user set, as one readable line."""
        options = ((name, value) for name, value in self.options.items() if value not in (None, {}))
        return ", ".join(
            f"{name.replace('_', '-')} {_format_option(value)}" for name, value in options
        )

    def load_config(self, types: Iterable[type]) -> Any:
        """Deserialize `config`, which may contain instances of `types`."""
        with _translate_parse_errors(self.directory / SETTINGS_NAME):
            return deserialize(self.config, types)

    def read_metrics(self, **types: type | UnionType) -> list[dict[str, Any]]:
        """Return the rows of `metrics.jsonl`, checking each key of `types` (None if absent)."""
        path, rows = self.directory / METRICS_NAME, []
        lines = path.read_bytes().splitlines() if path.exists() else []
        for line_number, line in enumerate(lines, 1):
            if line.strip():
                with _translate_parse_errors(f"{path}, line {line_number}"):
                    rows.append(row := dict(json.loads(line)))
                    for key, expected_type in types.items():
                        if not isinstance(row.get(key), expected_type):
                            raise TypeError(f"its `{key}` is missing, or has the wrong type")
        return rows

    def read_history(
        self, *optional_metrics: str, **types: type | UnionType
    ) -> list[dict[str, Any]]:
        """Return a training's rows, each with an epoch, a loss and perhaps `optional_metrics`."""
        optional_types = dict.fromkeys(optional_metrics, NUMBER | None)
        return self.read_metrics(epoch=int, loss=NUMBER, **optional_types, **types)

    def write_metrics(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Replace `metrics.jsonl` with `rows`, atomically."""
        text = "".join(json.dumps(row) + "\n" for row in rows)
        write_atomically(self.directory / METRICS_NAME, text.encode())

    def read_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint, or None if there is none."""
        path = self.directory / CHECKPOINT_NAME
        return Checkpoint(*read_tensors(path)) if path.exists() else None

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        write_tensors(self.directory / CHECKPOINT_NAME, *checkpoint)


@contextmanager
def _translate_parse_errors(path: Path | str) -> Iterator[None]:
    """Raise an InputError that names `path` for any error in parsing that file."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path}: damaged, or not scratchnet's ({error}); restore it or use another directory"
        ) from error


@contextmanager
def open_run(
    directory: Path,
    job: str,
    options: Mapping[str, Any],
    data_digest: str,
    create_config: Callable[[], Any],
    defaults: Mapping[str, Any] | None = None,
) -> Iterator[Run]:
    """Start a run in `directory`, or resume the same run, and lock it against other writers.

    Args:
        directory: The run directory, which is created if needed.
        job: The command's name.
        options: What the user chose. Resuming requires the same values.
        data_digest: A hash of the data. Resuming requires that it start with the stored one.
        create_config: Returns the settings to store. It is called only for a new run.
        defaults: What None stands for in `options`, so that a default may be given or omitted.

    Raises:
        InputError: If `directory` holds another run or files of the same names, or is locked.
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory}: this is a file; give a directory for the run")
    requested = Run(directory, job, serialize(dict(options)), data_digest, config=None)
    defaults, lock_path = serialize(dict(defaults or {})), directory / ".lock"
    if not lock_path.exists():
        _find_run(requested, defaults)  # so that a refused directory gets no lock file
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(blocking=False)  # released even if killed
    except Timeout as error:
        raise InputError(
            f"{directory}: another run is writing here; wait, or choose another directory"
        ) from error
    with lock:
        if not (run := _find_run(requested, defaults)):
            run = replace(requested, config=serialize(create_config()))
            settings = {"format": FORMAT_VERSION, **to_record(run)}
            del settings["directory"]
            text = json.dumps(settings, indent=2)
            write_atomically(directory / SETTINGS_NAME, f"{text}\n".encode())
        yield run


def _find_run(requested: Run, defaults: Mapping[str, Any]) -> Run | None:
    """Return the run to resume in `requested.directory`, or None if that is free for a new one."""
    if ((directory := requested.directory) / SETTINGS_NAME).exists():
        run = Run.read(directory)
        with _translate_parse_errors(directory / SETTINGS_NAME):
            _check_resumable(run, requested, defaults)
        return run
    if existing := [name for name in _RESERVED_NAMES if (directory / name).exists()]:
        raise InputError(
            f"{directory}: its {existing[0]} would be overwritten; choose another directory"
        )
    return None


def _check_resumable(run: Run, requested: Run, defaults: Mapping[str, Any]) -> None:
    """Raise InputError unless `run` has the job, options and data of `requested`."""
    stored_options, new_options = (
        {**defaults, **{name: value for name, value in side.options.items() if value is not None}}
        for side in (run, requested)
    )
    changed = [
        f"{name.replace('_', '-')} was {_format_option(run.options.get(name))} "
        f"and is now {_format_option(value)}"
        for name, value in requested.options.items()
        if stored_options.get(name) != new_options.get(name)
    ]
    if run.job != requested.job:
        cause = f"it holds a `{run.job}` run"
    elif changed:
        cause = f"its run has other settings ({'; '.join(changed)})"
    elif not requested.data_digest.startswith(run.data_digest):  # older digests have fewer parts
        cause = "its run was on other images, or they have changed"
    else:
        return
    raise InputError(
        f"{run.directory}: {cause}; repeat that run to resume, or choose another directory"
    )


def _format_option(value: object) -> str:
    """Format an option's value as it is typed on the command line."""
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()] or None
    if isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, float) and abs(value) >= 1e6:
        return np.format_float_scientific(value, trim="-")
    return "the default" if value is None else str(value)
