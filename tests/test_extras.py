import shlex
import sys
import tomllib
from pathlib import Path

import pytest

from scratchnet.errors import InputError
from scratchnet.extras import REQUIREMENTS, require_extra

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))


@pytest.mark.parametrize("extra", REQUIREMENTS)
def test_a_missing_extra_gets_a_command_that_installs_it_for_this_python(extra, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my projects/bin/python")
    with pytest.raises(InputError) as caught, require_extra(extra, "This"):
        __import__("no_such_package")
    cause, _, command = str(caught.value).partition(": run ")
    expected = PROJECT["project"]["optional-dependencies"][extra]
    assert cause == f"This needs the extra `{extra}`"
    assert shlex.split(command) == ["/my projects/bin/python", "-m", "pip", "install", *expected]
