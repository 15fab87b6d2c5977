"""Runs the CUDA back end with no GPU: its own launch code, and its own kernels built with g++.

`fake_cupy` and `arrays` replace CuPy, `memory` guards the arrays, `streams` orders and
records the work, `compiler` builds the kernels against `cuda.h`, and `runtime.cpp` runs their
threads as fibers.
"""

import sys

import pytest

from scratchnet.backends.cuda import CudaBackend
from scratchnet.backends.cuda import compiler as cuda_compiler
from tests.emulator.compiler import CACHE_DIRECTORY
from tests.emulator.fake_cupy import create_fake_cupy

_loaded_kernels = set()


def create_emulated_backend(
    mixed=True, *, architecture=80, seed=0, tune=False, cache_directory=None
):
    """Return a real CudaBackend on an emulated GPU. Skip the test if there is no C++ compiler."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", create_fake_cupy(architecture, seed))
        backend = CudaBackend(
            mixed=mixed, tune=tune, cache_directory=cache_directory or CACHE_DIRECTORY / "cache"
        )
    if cache_directory is None:
        share_loaded_kernels(backend.launch.compiler)
    return backend


def share_loaded_kernels(compiler):
    """Make `compiler` skip its disk cache and temporary file for a kernel that any has loaded."""
    load_function, create_module = compiler.load_function, compiler.cupy.RawModule

    def load_shared_function(file, instance):
        source = cuda_compiler.get_source(file)
        if (source, instance) in _loaded_kernels:
            return create_module(source, name_expressions=(instance,)).get_function(instance)
        _loaded_kernels.add((source, instance))
        return load_function(file, instance)

    compiler.load_function = load_shared_function


def inject_fault(monkeypatch, file, original, replacement):
    """Replace `original` in the source of `file`, for back ends that are created afterwards."""
    get_source = cuda_compiler.get_source
    assert original in get_source(file)
    edited = get_source(file).replace(original, replacement)
    monkeypatch.setattr(
        cuda_compiler, "get_source", lambda name: edited if name == file else get_source(name)
    )
