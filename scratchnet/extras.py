"""Optional dependencies (extras), and the error that says how to install a missing one."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from scratchnet.errors import InputError

# As in pyproject.toml. Errors name these, and never `scratchnet[extra]`: the package of that name
# on PyPI is unrelated, and a user who installed a wheel has no source directory.
REQUIREMENTS = {
    "cuda": "cupy-cuda12x[ctk]>=14.3",
    "onnx": "onnx>=1.24",
    "ray": "ray~=2.61.0",
    "video": "av>=19.2",
}


def get_install_command(extra: str) -> str:
    """Return a pip command for the running interpreter, whose `pip` may not be the one on PATH."""
    return shlex.join([sys.executable, "-m", "pip", "install", REQUIREMENTS[extra]])


@contextmanager
def require_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failed import in the block into an InputError: `feature` needs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = get_install_command(extra)
        raise InputError(f"{feature} needs the extra `{extra}`: run {command}") from error
