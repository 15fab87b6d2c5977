"""Compiles CUDA source for the CPU with g++, caches the libraries, and launches their kernels."""

import ctypes
import functools
import hashlib
import itertools
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = SOURCE_DIRECTORY.parents[1] / "build" / "emulator"
COMPILER = os.environ.get("CXX", "g++")

# A fortified longjmp refuses to change stacks, and so does a shadow stack.
COMMON_FLAGS = (
    "-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE",
    "-fcf-protection=none", "-fno-exceptions", "-Wno-narrowing",
)  # fmt: skip
# Arm's baseline already has vectors and FMA, and not every compiler for it takes -march=native.
RUNTIME_FLAGS = "-O3", *["-march=native"] * (platform.machine() == "x86_64")
KERNEL_FLAGS = (
    "-fno-math-errno", "-fno-asynchronous-unwind-tables", "-fvisibility-inlines-hidden",
    # A CPU allows what a GPU doesn't, such as a misaligned load, so the compiler adds checks.
    "-fsanitize=alignment,bounds,integer-divide-by-zero", "-fsanitize-undefined-trap-on-error",
)  # fmt: skip
# Kernels refer to the loaded runtime by name, so that they don't depend on its build or its path.
if sys.platform == "darwin":
    RUNTIME_FLAGS += "-D_XOPEN_SOURCE=600", "-D_DARWIN_C_SOURCE"  # for <ucontext.h> and MAP_ANON
    RUNTIME_FLAGS += "-Wno-deprecated-declarations", "-Wl,-install_name,@rpath/libemulator.so"
else:
    COMMON_FLAGS += "-fno-semantic-interposition", "-fno-plt"
    RUNTIME_FLAGS += ("-Wl,-soname,libemulator.so,-Bsymbolic",)
    # Linking the standard libraries takes longer than compiling most kernels. The runtime has them.
    KERNEL_FLAGS += "-nostdlib", "-lgcc"
SHARED_DECLARATION = re.compile(r"__shared__ (?P<type>[^;\[]+) (?P<name>\w+)(?P<extents>\[[^;]*)?;")
# A list of tasks takes up to 4 KB, and every thread would copy it.
LIST_PARAMETER = re.compile(r"(__global__ void \w+\()(\w+List) ")
# One step of `run_pipeline` in gemm.cuh.
GEMM_STEP = re.compile(r"^ +multiply\(base .*\);$", re.MULTILINE)
WGMMA_TILE = re.compile(r"GemmTile<[^>]*true>")


class KernelFault(RuntimeError):
    """A kernel did something that on a GPU would crash, hang or give undefined results."""


class LaunchRequest(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("seed", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("argument_count", ctypes.c_int),
        ("arguments", ctypes.POINTER(ctypes.c_char_p)),
        ("argument_sizes", ctypes.POINTER(ctypes.c_int)),
    )


def require_compiler():
    if shutil.which(COMPILER) is None:
        pytest.skip(f"the CUDA emulator needs a C++ compiler, and {COMPILER} isn't installed")


@functools.cache
def read_sources(pattern):
    return "".join(path.read_text() for path in sorted(SOURCE_DIRECTORY.glob(pattern)))


@functools.cache
def describe_target(flags):
    """Return the macros that `flags` predefine: the compiler's version and each instruction set."""
    target_flags = [flag for flag in flags if flag.startswith("-m")]
    command = COMPILER, *target_flags, "-dM", "-E", "-xc++", os.devnull
    return sorted(subprocess.check_output(command, text=True).splitlines())


def build_library(source, flags, dependencies=()):
    """Return the path of a shared library, compiling it unless it is cached for this target."""
    key = repr((source, read_sources("*.h"), COMMON_FLAGS, flags, describe_target(flags)))
    library = CACHE_DIRECTORY / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.so"
    if not library.exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
            source_path, output_path = Path(directory, "source.cpp"), Path(directory, library.name)
            source_path.write_text(source)
            command = COMPILER, *COMMON_FLAGS, f"-I{SOURCE_DIRECTORY}", source_path, *dependencies
            subprocess.run([*command, *flags, "-o", output_path], check=True)
            output_path.replace(library)
    return library


@functools.cache
def load_runtime():
    """Build the scheduler and the instructions for this CPU, load them and return their path."""
    path = build_library(read_sources("*.cpp"), RUNTIME_FLAGS)
    ctypes.CDLL(str(path))
    return path


def select_architecture(code, names, architecture):
    """Return the first of 75, 80 and 90 for which the kernels `names` compile to the same code."""
    if set(re.findall(r"__CUDA_ARCH__(.*)", code)) - {" >= 800", " < 800"}:
        return architecture
    if architecture == 90 and ("GemmTile" not in str(names) or WGMMA_TILE.search(str(names))):
        return 90
    return 75 if architecture < 80 else 80


@functools.cache
def compile_kernels(code, names, architecture):
    """Map each name, such as "scale<float>", to a C function that launches that kernel."""
    indices = itertools.count()

    def rewrite_declaration(match):
        type_name = match["type"] + (match["extents"] or "")
        return f"auto& {match['name']} = emulator::get_shared<{type_name}>({next(indices)});"

    exports = "".join(f"\nEXPORT_KERNEL(kernel_{i}, {name})" for i, name in enumerate(names))
    # ptx.cuh is empty on the emulator, so most kernels are the same for every architecture.
    code = re.sub(r"#ifndef EMULATOR\n.*?#endif  // EMULATOR", "", code, flags=re.DOTALL)
    code = LIST_PARAMETER.sub(r"\1const \2& ", code)
    if "GemmTile" in str(names):  # attention reads its products within a step
        code = GEMM_STEP.sub(r"emulator::begin_batch(); \g<0> emulator::end_batch();", code)
    definition, optimization = "", "-O1"
    if "__CUDA_ARCH__" in code:
        architecture = select_architecture(code, names, architecture)
        definition = f"#define __CUDA_ARCH__ {architecture}0\n"
        # Tests run these GEMMs on small inputs, so optimizing would cost more than it saves.
        optimization = "-O1" if architecture == 80 else "-O0"
    source = f'{definition}#include "cuda.h"\n{SHARED_DECLARATION.sub(rewrite_declaration, code)}'
    path = build_library(source + exports, (optimization, *KERNEL_FLAGS), [load_runtime()])
    library = ctypes.PyDLL(str(path))  # keeps the GIL, so one launch runs at a time
    return {name: library[f"kernel_{i}"] for i, name in enumerate(names)}


def launch(load_function, grid, block, arguments, seed, shared_bytes):
    """Compile a kernel if necessary, and run it. Each of `arguments` is a `bytes`."""
    count, function = len(arguments), load_function()
    request = LaunchRequest(
        (*grid, 1, 1)[:3],
        (*block, 1, 1)[:3],
        seed,
        shared_bytes,
        count,
        (ctypes.c_char_p * count)(*arguments),
        (ctypes.c_int * count)(*map(len, arguments)),
    )
    function.restype = ctypes.c_char_p
    if message := function(ctypes.byref(request)):
        raise KernelFault(message.decode())
