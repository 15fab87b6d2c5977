"""Runs the real CuPy's host code with no GPU, on a stub of the CUDA runtime and driver.

No kernel is compiled or run, and every download reads zeros. The stub replaces functions that
CuPy binds as it is imported, so it needs a process in which CuPy has not been imported.
"""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from scratchnet.backends.cuda import CudaBackend, compiler
from tests.stub_driver.cython_exports import replace_functions
from tests.stub_driver.driver import StubDriver


@contextmanager
def open_stubbed_backend(tune=False):
    """Yield a CudaBackend on the real CuPy, and the `StubDriver` under it. Once per process."""
    if "cupy" in sys.modules:
        raise RuntimeError("expected a process that has not imported CuPy")
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB calls the real runtime itself
    from cupy_backends.cuda.api import driver, runtime

    stub = StubDriver()
    replace_functions(runtime, stub.get_runtime_functions())
    replace_functions(driver, stub.get_driver_functions())
    import cupy

    def load_empty_module(source, *arguments, **options):
        module = cupy.cuda.function.Module()
        module.load(b"\0")
        return module

    def create_empty_program(nvrtc, source, instance, *options):
        return compiler.Program(instance, b"\0")

    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(cupy.cuda.compiler, "_compile_module_with_cache", load_empty_module),
        patch("cuda.pathfinder.find_nvidia_header_directory", return_value=directory),
        patch.object(compiler, "compile_program", create_empty_program),
        patch.object(CudaBackend, "_run_test_kernel"),
    ):
        yield CudaBackend(tune=tune, cache_directory=Path(directory)), stub
