"""The stored schema: the names that classes, arguments, fields and tensors have in files.

Stored names never change, whereas Python names may. `tests/compatibility/schema.json` lists those
of modules and configs, and a test compares the classes with it.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

_TYPE_NAMES: dict[type, str] = {}
_MEMBER_NAMES: dict[type, Mapping[str, str]] = {}
_OMITTED_DEFAULTS: dict[type, tuple[str, ...]] = {}


def stored_as[T: type](type_name: str | None = None, /, **member_names: str) -> Callable[[T], T]:
    """Return a class decorator that adds the class to the stored schema.

    Args:
        type_name: The class's name in model files and `settings.json`. None for a record whose
            fields are stored without its type.
        member_names: The stored name of each constructor argument, field or attribute whose
            Python name differs, as `python_name="stored_name"`. Subclasses inherit these.
    """

    def register(cls: T) -> T:
        if type_name is not None:
            _TYPE_NAMES[cls] = type_name
        _MEMBER_NAMES[cls] = member_names
        return cls

    return register


def omit_defaults[T: type](*argument_names: str) -> Callable[[T], T]:
    """Return a class decorator under which these arguments are stored only if not at their default.

    It is for arguments that were added to a stored class, whose defaults then may never change.
    A network that doesn't use them keeps its bytes and its hash, by which runs resume.
    """

    def register(cls: T) -> T:
        _OMITTED_DEFAULTS[cls] = argument_names
        return cls

    return register


def get_omitted_defaults(cls: type) -> set[str]:
    """Return the names that `omit_defaults` lists for the constructor that `cls` uses."""
    names: set[str] = set()
    for base in cls.__mro__:
        names.update(_OMITTED_DEFAULTS.get(base, ()))
        if "__init__" in vars(base):
            break
    return names


def is_scratchnet_code(code: Any) -> bool:
    """Return whether a class or function is defined by scratchnet, as opposed to its user."""
    return code.__module__.partition(".")[0] in ("scratchnet", "scratchnet_apps")


def get_type_name(cls: type) -> str | None:
    """Return the stored name of `cls`, or None for a scratchnet class that is never stored.

    A user's class has the prefix `user.`, so that it can't be taken for a built-in one.
    """
    return _TYPE_NAMES.get(cls) if is_scratchnet_code(cls) else f"user.{cls.__name__}"


def get_member_names(cls: type) -> dict[str, str]:
    """Map each Python name in `cls` and its bases that is stored differently to its stored name."""
    return {
        name: stored_name
        for base in reversed(cls.__mro__)
        for name, stored_name in _MEMBER_NAMES.get(base, {}).items()
    }


def rename_keys[V](values: Mapping[str, V], names: Mapping[str, str]) -> dict[str, V]:
    """Return `values`, in order, with each key that is in `names` replaced by `names[key]`."""
    return {names.get(key, key): value for key, value in values.items()}


def invert_names(names: Mapping[str, str]) -> dict[str, str]:
    """Turn a map from Python names to stored names into the reverse map."""
    return {stored_name: name for name, stored_name in names.items()}


def to_record(value: Any) -> Any:
    """Return `value` with each dataclass in it, at any depth, as a dict keyed by stored names."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return to_record(rename_keys(fields, get_member_names(type(value))))
    if isinstance(value, dict):
        return {key: to_record(item) for key, item in value.items()}
    return type(value)(map(to_record, value)) if type(value) in (list, tuple) else value


def from_record[T](cls: type[T], record: Mapping[str, Any]) -> T:
    """Construct `cls` from a dict keyed by stored names. Nested records stay dicts."""
    return cls(**rename_keys(record, invert_names(get_member_names(cls))))
