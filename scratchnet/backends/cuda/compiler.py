"""Kernel sources: parsing their signatures, compiling them with NVRTC, and the disk cache.

Each template instance is compiled separately, on first use. NVRTC is called directly, because
`cupy.RawModule(code=...)` chooses the target itself and never sm_90a, which `wgmma` needs.
"""

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

HOPPER = 90
# Diagnostic 177 is for an unused constant, which another kernel of the file may use.
OPTIONS = "--std=c++17", "--ftz=true", "--diag-suppress=177"
DIGEST_LENGTH = 32  # hexadecimal digits

_KERNEL = re.compile(
    r"(?:template <(?P<template>[^>]*)>\s*)?__global__ void\s+"
    r"(?:__launch_bounds__\((?P<threads>[\w:]+)[^)]*\)\s+)?(?P<name>\w+)\((?P<parameters>[^)]*)\)"
)
_TEMPLATE_PARAMETER = re.compile(r"(?:CHOICES\(([^)]*)\) )?(typename|int|bool) (\w+)")
_PARAMETER = re.compile(
    r"(?P<optional>OPTIONAL )?(?:const )?"
    r"(?:AlignedArray<(?P<element>[\w ]+), (?P<vector_size>\w+)>|(?P<type>[\w ]+))"
    r"(?P<pointer>\*)? (?P<name>\w+)(?:\[(?P<length>\w+)\])?"
)
_COMMENT = re.compile(r"//.*")


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter or a struct's field, parsed from its C++ declaration."""

    name: str
    type: str  # of the value, or of the elements that it points to
    is_pointer: bool
    is_optional: bool
    vector_size: str  # how many elements move together: digits, or a template parameter
    length: str | None  # of a field that is an array: a constant's name


@dataclass(frozen=True, eq=False)
class Kernel:
    """The signature of a `__global__` function."""

    name: str
    file: str
    template: dict[str, tuple[object, ...]]  # each parameter's choices; none for a tile
    parameters: tuple[Parameter, ...]
    threads: int | None  # in a block; None if its tile decides

    def format_instance(self, arguments: Iterable[object]) -> str:
        """Return the C++ name for these template `arguments`, such as `upsample<Half, 8>`."""
        literals = (
            str(value).lower() if type(value) is bool else str(value) for value in arguments
        )
        return f"{self.name}<{', '.join(literals)}>"


@functools.cache
def _read_files() -> dict[str, str]:
    """Return the text of each .cu and .cuh file in `kernels/`, by file name."""
    entries = sorted(resources.files("scratchnet_kernels").iterdir(), key=lambda entry: entry.name)
    return {e.name: e.read_text("utf-8") for e in entries if e.name.endswith((".cu", ".cuh"))}


@functools.cache
def get_source(file: str) -> str:
    """Return `file` with its headers inlined, and with every kernel as a template.

    NVRTC then compiles only the kernel that it is asked for.
    """
    included = set()

    def expand_includes(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        text = _read_files()[name].replace("#pragma once\n", "")
        return re.sub(r'#include "(.+)"', lambda match: expand_includes(match[1]), text)

    def make_template(kernel: re.Match[str]) -> str:
        return kernel[0] if kernel["template"] else f"template <int = 0> {kernel[0]}"

    return _KERNEL.sub(make_template, expand_includes(file))


@functools.cache
def get_constant(file: str, name: str) -> int:
    """Return the value of `constexpr int name` in the kernel source `file` or its headers."""
    (value,) = re.findall(rf"^constexpr int {name} = (\d+);", get_source(file), re.MULTILINE)
    return int(value)


@functools.cache
def parse_struct(file: str, name: str) -> tuple[Parameter, ...]:
    """Return the fields of C++ struct `name`, which has no methods and one field a declaration."""
    (body,) = re.findall(rf"struct {name} {{([^}}]*)}};", _COMMENT.sub("", get_source(file)))
    return tuple(map(_parse_parameter, body.split(";")[:-1]))


@functools.cache
def parse_kernels() -> dict[str, Kernel]:
    """Return the signature of every kernel in `kernels/`, by name."""
    return {
        match["name"]: _parse_kernel(file, match)
        for file, text in _read_files().items()
        for match in _KERNEL.finditer(text)
    }


def _parse_kernel(file: str, match: re.Match[str]) -> Kernel:
    """Return the signature that `match`, a match of `_KERNEL` in `file`, declares."""
    parameters = tuple(map(_parse_parameter, re.split(r",(?![^<]*>)", match["parameters"])))
    template: dict[str, tuple[object, ...]] = {}
    for choices, kind, name in _TEMPLATE_PARAMETER.findall(match["template"] or ""):
        if kind == "int":
            template[name] = tuple(map(int, (choices or "1, 8").split(",")))
        elif kind == "bool":
            template[name] = False, True
        else:
            template[name] = ("Half", "float") if any(p.type == name for p in parameters) else ()
    bound = match["threads"] or "THREADS"
    threads = None if "::" in bound else get_constant(file, bound)
    return Kernel(match["name"], file, template, parameters, threads)


def _parse_parameter(text: str) -> Parameter:
    """Parse one C++ declaration, such as `OPTIONAL const float* bias`."""
    match = _PARAMETER.fullmatch(" ".join(text.split()))
    if match is None:
        raise SyntaxError(f"the launcher can't parse the declaration {text.strip()!r}")
    return Parameter(
        match["name"], match["element"] or match["type"], bool(match["pointer"]),
        bool(match["optional"]), match["vector_size"] or "1", match["length"],
    )  # fmt: skip


def get_default_cache_directory() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(root, "scratchnet", "cuda")


def compute_digest(content: bytes) -> str:
    """Return the first `DIGEST_LENGTH` hexadecimal digits of the SHA-256 of `content`."""
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


class DiskCache:
    """Maps a key to bytes. An entry starts with its checksum, so a corrupt one is a cache miss."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def read(self, key: object) -> bytes | None:
        """Return the content stored under `key`, or None if it is missing or corrupt."""
        try:
            entry = self._get_path(key).read_bytes()
        except OSError:
            return None
        digest, content = entry[:DIGEST_LENGTH], entry[DIGEST_LENGTH:]
        return content if digest == compute_digest(content).encode() else None

    def write(self, key: object, content: bytes) -> None:
        """Store `content` under `key`, ignoring errors such as a read-only or full disk.

        Processes that write one key concurrently can at worst leave a corrupt entry.
        """
        with contextlib.suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
            self._get_path(key).write_bytes(compute_digest(content).encode() + content)

    def _get_path(self, key: object) -> Path:
        """Return the path of the entry for `key`, which is identified by its `repr`."""
        return self.directory / compute_digest(repr(key).encode())


class Program(NamedTuple):
    symbol: str  # the kernel's mangled name
    image: bytes  # a cubin, or PTX
    log: str = ""


def select_target(nvrtc: Any, architecture: int) -> str:
    """Return NVRTC's target for `architecture` (86 is sm_86), or PTX if NVRTC is too old for it."""
    newest = max(supported for supported in nvrtc.getSupportedArchs() if supported <= architecture)
    if newest < architecture:
        return f"compute_{newest}"
    return "sm_90a" if architecture == HOPPER else f"sm_{architecture}"


def compile_program(nvrtc: Any, source: str, instance: str, target: str, *options: str) -> Program:
    """Compile the kernel `instance` of `source` for `target`, such as "sm_86".

    Raises:
        RuntimeError: Compilation failed. The message holds NVRTC's log.
    """
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.addNameExpression(program, instance)
        try:
            nvrtc.compileProgram(program, [*OPTIONS, f"--gpu-architecture={target}", *options])
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"{instance}: {nvrtc.getProgramLog(program)}") from error
        image = nvrtc.getCUBIN(program) if target.startswith("sm_") else nvrtc.getPTX(program)
        symbol = nvrtc.getLoweredName(program, instance)
        # CuPy drops an image's last byte, which is zero.
        return Program(symbol, image + b"\0", nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


class Compiler:
    """Compiles kernel instances for one GPU architecture, and caches them in memory and on disk."""

    def __init__(self, cupy: Any, architecture: int, cache: DiskCache) -> None:
        self.cupy, self.nvrtc, self.cache = cupy, cupy.cuda.nvrtc, cache
        self.target = select_target(self.nvrtc, architecture)
        self._programs: dict[str, Program] = {}

    def build_program(self, file: str, instance: str) -> Program:
        """Compile the kernel `instance` in `file` unless it is cached. It is thread-safe."""
        if instance not in self._programs:
            source = get_source(file)
            key = source, instance, self.target, OPTIONS, self.nvrtc.getVersion()
            if entry := self.cache.read(key):
                symbol, _, image = entry.partition(b"\n")
                program = Program(symbol.decode(), image)
            else:
                program = compile_program(self.nvrtc, source, instance, self.target)
                self.cache.write(key, program.symbol.encode() + b"\n" + program.image)
            self._programs[instance] = program
        return self._programs[instance]

    def load_function(self, file: str, instance: str) -> Any:
        """Compile the kernel `instance` in `file`, and load it as a `cupy.RawKernel`."""
        program = self.build_program(file, instance)
        with tempfile.TemporaryDirectory() as directory:  # CuPy loads an image only by its path
            path = Path(directory, "kernel.cubin")
            path.write_bytes(program.image)
            return self.cupy.RawModule(path=str(path)).get_function(program.symbol)
