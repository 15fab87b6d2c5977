"""What the apps share: options, console output, the task interface, output files and reports."""

import ast
import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def lazy_exports(package_name: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a `__getattr__` and a `__dir__` that import a package's exports on first use.

    The exports are the names that the package's `__init__.py` imports under `if TYPE_CHECKING:`.
    None may be named like a submodule, which would shadow the export once it is imported.
    """
    package = sys.modules[package_name]

    @functools.cache
    def find_exports() -> dict[str, str]:
        """Map each exported name to its module."""
        return {
            alias.name: "." * node.level + (node.module or "")
            for block in ast.parse(Path(str(package.__file__)).read_bytes()).body
            if isinstance(block, ast.If)
            for node in block.body
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }

    def import_export(name: str) -> Any:
        if (module_name := find_exports().get(name)) is None:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        return getattr(importlib.import_module(module_name, package_name), name)

    return import_export, lambda: sorted({*vars(package), *find_exports()})
