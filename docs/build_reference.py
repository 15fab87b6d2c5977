"""Build the API reference from the docstrings, in build/api. A pdoc warning is an error."""

import importlib
import pkgutil
import warnings
from pathlib import Path

import pdoc

import scratchnet

APPS = [f"scratchnet_apps.{name}" for name in ("signs", "weather", "detect", "watch")]

for package in map(importlib.import_module, APPS):  # pdoc doesn't see lazy exports
    vars(package).update({name: getattr(package, name) for name in package.__all__})

# pdoc skips the submodules that a package's `__all__` omits, so each one is listed.
modules = [module.name for module in pkgutil.walk_packages(scratchnet.__path__, "scratchnet.")]

warnings.filterwarnings("error", category=UserWarning, module="pdoc")
warnings.filterwarnings("ignore", "The module specification")  # one that it also found itself
warnings.filterwarnings("ignore", "Error parsing type annotation")  # it shows that one as written
pdoc.render.configure(docformat="google")
pdoc.pdoc("scratchnet", *modules, *APPS, output_directory=Path(__file__).parents[1] / "build/api")
