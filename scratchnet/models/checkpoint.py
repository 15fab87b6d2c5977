"""Reading other libraries' checkpoints: safetensors files, and transformers' JSON configs."""

import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from scratchnet.errors import InputError

WEIGHTS_FILENAME = "model.safetensors"
MAX_CONFIG_SIZE = 2**19  # of any count in a config: twice the largest published vocabulary

_PICKLE_MAGIC_NUMBERS = b"PK\x03\x04", b"\x80\x02\x8a\x0a"  # torch.save's zip, and its older format
_COPY_BLOCK_ROWS = 64  # so that a transposing copy reads from the cache


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    """Yield the opened safetensors file at `path`. Raise InputError if it can't be read."""
    remedy = "give a complete safetensors file"
    try:
        with path.open("rb") as raw:
            magic = raw.read(4)
        # A memory map would stay resident beside the arrays, which doubles the peak memory.
        with safetensors.safe_open(path, "numpy", backend="pread") as file:
            yield file
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"{path}: it can't be read: {cause}; {remedy}") from error
    except safetensors.SafetensorError as error:
        if magic in _PICKLE_MAGIC_NUMBERS:
            raise InputError(
                f"{path}: this is a PyTorch pickle, which can run code when it is read; "
                "convert it with safetensors.torch.save_file"
            ) from error
        raise InputError(f"{path}: not a safetensors file, or a damaged one; {remedy}") from error


def read_array(file: Any, key: str, path: Path) -> np.ndarray:
    """Read `key` from the open `file`. Raise InputError for a wrong dtype or invalid values."""
    if (dtype := file.get_slice(key).get_dtype()) not in ("F16", "F32"):
        raise InputError(f"{path}: {key} is stored as {dtype}; save it as float32 or float16")
    array: np.ndarray = file.get_tensor(key)
    if not np.isfinite(array).all():
        raise InputError(f"{path}: {key} has values that are not finite; get another copy")
    if key.endswith(".running_var") and array.min() < 0:
        raise InputError(f"{path}: {key} has variances below zero; get another copy")
    return array


def load_arrays(
    path: Path, destinations: Mapping[str, np.ndarray], is_ignored: Callable[[str], bool]
) -> None:
    """Copy each tensor of the safetensors file at `path` into the array of its key, one at a time.

    Raises:
        InputError: A key is missing, has another shape, or is unknown and not `is_ignored`.
    """
    with open_safetensors(path) as file:
        keys = filter(lambda key: not is_ignored(key), file.keys())
        shapes = {key: tuple(file.get_slice(key).get_shape()) for key in keys}
        if mismatch := next(_find_mismatches(shapes, destinations), None):
            raise InputError(
                f"{path}: these weights don't fit their config.json, as {mismatch}; "
                "take both files from one checkpoint"
            )
        for key, destination in destinations.items():
            source = read_array(file, key, path)
            for start in range(0, len(source), _COPY_BLOCK_ROWS):
                rows = slice(start, start + _COPY_BLOCK_ROWS)
                destination[rows] = source[rows]


def _find_mismatches(
    shapes: Mapping[str, tuple[int, ...]], destinations: Mapping[str, np.ndarray]
) -> Iterator[str]:
    """Describe each missing, misshapen or unexpected key among a file's `shapes`."""
    for key, destination in destinations.items():
        if key not in shapes:
            yield f"they lack {key}"
        elif shapes[key] != destination.shape:
            yield f"{key} has shape {shapes[key]} and not {destination.shape}"
    yield from (f"it has no layer for {key!r}" for key in shapes if key not in destinations)


@dataclass(frozen=True)
class Config:
    """A JSON object from the file at `path`. Each getter raises InputError for an invalid value.

    A getter's `default` is that of transformers, which omits such values from its files.
    """

    path: Path
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Config":
        """Parse the file at `path`."""
        try:
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"{path}: it can't be read: {error.strerror}; restore it") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not valid JSON: {error}; correct it") from error
        if not isinstance(values, dict):
            raise InputError(f"{path}: not a JSON object; get another copy")
        return cls(path, values)

    def get(self, key: str, default: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
        """Return the value of `key`, which must pass `is_valid`, as `expected` describes."""
        value = default if self.values.get(key) is None else self.values[key]
        if not is_valid(value):
            actual = json.dumps(self.values[key])[:80] if key in self.values else "missing"
            raise InputError(
                f"{self.path}: {key} is {actual}, and only {expected} is supported; "
                "correct it, or give another checkpoint"
            )
        return value

    def get_choice[T](self, key: str, default: T, choices: Collection[T] = ()) -> T:
        """Return the value of `key`, which is one of `choices` or, with none, the default."""
        options = [*choices] or [default]
        value: T = self.get(
            key, default, options.__contains__, " or ".join(map(json.dumps, options))
        )
        return value

    def get_count(self, key: str, default: int | None = None, limit: int = MAX_CONFIG_SIZE) -> int:
        """Return the value of `key`, an integer from 1 to `limit`."""
        expected = f"an integer from 1 to {limit:,}"
        return int(self.get(key, default, lambda x: type(x) is int and 0 < x <= limit, expected))

    def get_positive_float(self, key: str, default: float) -> float:
        """Return the value of `key`, a positive number."""
        return float(self.get(key, default, _is_positive, "a positive number"))

    def get_channel_values(self, key: str, *, is_positive: bool) -> list[float]:
        """Return the value of `key`: a finite number for each of red, green and blue."""
        is_allowed, kind = (_is_positive, "positive") if is_positive else (_is_finite, "finite")

        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and len(value) == 3 and all(map(is_allowed, value))

        return [*self.get(key, None, is_valid, f"a list of 3 {kind} numbers")]

    def get_section(self, key: str) -> "Config":
        """Return the nested object `key`, which is empty if it is absent."""
        return Config(self.path, self.get(key, {}, lambda x: isinstance(x, dict), "an object"))


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _is_positive(value: Any) -> bool:
    return _is_finite(value) and value > 0
