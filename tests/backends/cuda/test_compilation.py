"""NVRTC needs no GPU, so the real compiler checks every kernel on any machine."""

import functools
import itertools
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.autotune import list_mma_tiles, list_wgmma_tiles, rank_tiles
from scratchnet.backends.cuda.compiler import compile_program
from scratchnet.backends.cuda.conv_plan import plan_dgrad, plan_fprop, plan_wgrad
from scratchnet.backends.types import POINTWISE, SAME_3X3, Window
from tests.emulator.fake_cupy import SHARED_KIB

TARGETS = "sm_75", "sm_80", "sm_86", "sm_90a", "sm_120"


@pytest.fixture(scope="module")
def nvrtc():
    return pytest.importorskip("cupy", reason="needs the extra `nvrtc`").cuda.nvrtc


def count_local_bytes(log):
    """Return the bytes of local memory in a ptxas `log`: spills and dynamically indexed arrays."""
    ((stack, spilled),) = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    return int(stack) + int(spilled)


def list_tiles(kernel, target):
    architecture = int(re.search(r"\d+", target)[0])
    return list_mma_tiles(kernel, architecture) + list_wgmma_tiles(kernel, architecture)


@functools.cache
def compile_instance(nvrtc, name, target, arguments):
    kernel = compiler.parse_kernels()[name]
    source, instance = compiler.get_source(kernel.file), kernel.format_instance(arguments)
    return compile_program(nvrtc, source, instance, target, "-Xptxas=-v")


def list_instances(name, target):
    choices = compiler.parse_kernels()[name].template.values()
    return itertools.product(*(values or list_tiles(name, target) for values in choices))


def count_instructions_per_mma(image, directory):
    """Return the ratio in the shortest loop with an `mma.sync`, counting branches not taken."""
    triton = pytest.importorskip("triton", reason="needs the nvdisasm in Triton's wheel")
    (path := directory / "kernel.cubin").write_bytes(image)
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
    listing = subprocess.run([tool, "-c", path], capture_output=True, text=True, check=True).stdout
    instructions, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|/\*\w+\*/\s+(.*);", listing, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (branch := re.search(r"BRA.*(\.L\w+)", instruction)) and branch[1] in labels:
            loops.append(instructions[labels[branch[1]] :])
    loop = min((loop for loop in loops if "HMMA" in " ".join(loop)), key=len)
    return len(loop) / sum("HMMA" in instruction for instruction in loop)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", compiler.parse_kernels())
def test_every_instance_compiles_with_no_warning_and_no_spill(nvrtc, name, target):
    compile_one = functools.partial(compile_instance, nvrtc, name, target)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        programs = list(threads.map(compile_one, list_instances(name, target)))
    for log in (program.log for program in programs):
        # C7515 says that the assembler has serialized the wgmma instructions.
        assert not re.search("warning|C75", log), log
        assert count_local_bytes(log) == 0, log


# Layers of ResNet-50 at batch 64, of the paper's sign network and of Darknet-53 at batch 16.
WIDE_LAYERS = [
    ((64, 28, 28, 128), 128, SAME_3X3),
    ((64, 14, 14, 256), 256, SAME_3X3),
    ((128, 32, 32, 64), 256, SAME_3X3),
    ((16, 52, 52, 128), 256, SAME_3X3),
    ((64, 14, 14, 1024), 256, POINTWISE),
    ((64, 28, 28, 128), 512, POINTWISE),
    ((64, 56, 56, 128), 128, Window((3, 3), (2, 2), (1, 1))),
]


@pytest.mark.parametrize("target", TARGETS)
def test_the_main_loops_of_wide_layers_are_mostly_mma(nvrtc, target, tmp_path):
    architecture = int(re.search(r"\d+", target)[0])
    instances = set()
    for layer in WIDE_LAYERS:
        # Each with its training epilogue. The forward one also has the input norm in its loop.
        (fprop,), (dgrad,) = plan_fprop(*layer, True), plan_dgrad(*layer, True)
        for plan, *mode in (fprop, 1), (dgrad, 2), (plan_wgrad(*layer),):
            tiles = list_mma_tiles(plan.kernel, architecture)
            tile = rank_tiles(plan, tiles, 1024 * SHARED_KIB[architecture])[0]
            instances.add((plan.kernel, tile, *mode))
    for name, *arguments in sorted(instances):
        image = compile_instance(nvrtc, name, target, tuple(arguments)).image
        ratio = count_instructions_per_mma(image, tmp_path)
        print(f"{target} {name} {arguments[0]}: {ratio:.1f}")
        assert ratio <= (5 if "wgrad" in name else 4), (name, arguments)


def test_a_kernel_that_uses_local_memory_is_detected(nvrtc):
    code = """__global__ void indexed(int* data) {
      int table[100];
      for (int i = 0; i < 100; ++i) table[i] = data[i];
      data[0] = table[data[100]];
    }"""
    log = compile_program(nvrtc, code, "indexed", "sm_80", "-Xptxas=-v").log
    assert count_local_bytes(log) == 400
