"""Exceptions for problems that the user can fix."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn


class InputError(Exception):
    """Invalid input. Each of `faults` is one line that names the file, the cause and the remedy."""

    def __init__(self, *faults: str) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


class TooLargeError(InputError, MemoryError):
    """Work that is known to exceed a memory or size limit, raised before anything is allocated."""


def reject_attributes[T: type](**replacements: str) -> Callable[[T], T]:
    """Return a class decorator under which each `name="replacement"` is an unusable attribute.

    Reading, assigning or overriding `name` raises AttributeError. Otherwise Python would accept
    `optimizer.decay = 0`, and the assignment would have no effect.
    """

    def raise_error(name: str, *_: object) -> NoReturn:
        raise AttributeError(f"`{name}` is not an attribute here: use {replacements[name]}")

    def decorate(cls: Any) -> Any:
        def check_subclass(subclass: Any, /, **kwargs: Any) -> None:
            super(cls, subclass).__init_subclass__(**kwargs)
            for name in replacements.keys() & vars(subclass).keys():
                raise_error(name)

        for name in replacements:
            setattr(cls, name, property(partial(raise_error, name), partial(raise_error, name)))
        cls.__init_subclass__ = classmethod(check_subclass)
        return cls

    return decorate
