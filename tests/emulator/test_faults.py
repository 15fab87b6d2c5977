"""The emulator detects the faults that would crash a GPU or corrupt its results."""

import numpy as np
import pytest

from scratchnet.backends import Backend
from scratchnet.backends.cuda import compiler, conv, conv_plan
from scratchnet.backends.cuda.conv_plan import Tile
from scratchnet.backends.types import SAME_3X3
from tests.emulator import create_emulated_backend, inject_fault
from tests.emulator.compiler import KernelFault
from tests.emulator.fake_cupy import create_fake_cupy

# Each kernel takes `data`, 67 floats, and `index`. `i` is the thread's index.
BODIES = {
    "copy": "if (i == 0) data[0] = data[index];",
    "write": "if (i == 0) data[index] = 1;",
    "load_x4": "if (!i) data[0] = (*reinterpret_cast<AlignedArray<float, 4>*>(data + index))[0];",
    "write_shared": "__shared__ float table[64]; volatile float* p = table; p[index] = 1;",
    "index_shared": "__shared__ float table[2][32]; table[1][index] = 1;",
    "stale_shared": "__shared__ float table[64]; data[i] = table[i]; table[i] = 1;",
    "reverse": """__shared__ float table[64];
        table[i] = data[i];
        if (index) __syncthreads();
        data[i] = table[63 - i];""",
    "partial_barrier": "if (i < index) __syncthreads();",
    "two_barriers": "if (i < index) __syncthreads();\n else __syncthreads();",
    "partial_shuffle": "if (i < index) data[i] = __shfl_xor_sync(~0u, data[i], 1);",
    "last_wins": "data[0] = blockIdx.x * 64 + i;",
    "matrix_from_global": "unsigned to[4]; ldmatrix(to, get_shared_address(data));",
}
CODE = compiler.get_source("common.cuh") + "".join(
    f"__global__ void {name}(float* data, int index) {{ const int i = threadIdx.x; {body} }}\n"
    for name, body in BODIES.items()
)


def get_kernel(cupy, name):
    return cupy.RawModule(CODE, name_expressions=tuple(BODIES)).get_function(name)


def run_kernel(name, index, blocks=1, seed=0):
    cupy = create_fake_cupy(seed=seed)
    data = cupy.arange(67, dtype=np.float32)
    get_kernel(cupy, name)((blocks,), (64,), (data, np.int32(index)))
    return data.get()


@pytest.mark.parametrize(
    ("name", "valid_index", "invalid_index", "message"),
    [
        ("copy", 66, 68, "illegal address"),
        ("write", 66, 68, "illegal address"),
        ("write", 66, 67, "just outside an array"),
        ("write", 0, -1, "just outside an array"),
        ("write", 0, -16400, "illegal address"),
        ("load_x4", 4, 2, "misaligned"),
        ("write_shared", 63, 64, "illegal address"),
        ("index_shared", 0, -1, "out of bounds"),
        ("partial_barrier", 64, 32, "part of a block"),
        ("two_barriers", 64, 32, "part of a block"),
        ("partial_shuffle", 32, 40, "part of a warp"),
    ],
)
def test_a_fault_stops_the_kernel_and_the_next_launch_succeeds(
    name, valid_index, invalid_index, message
):
    with pytest.raises(KernelFault, match=message):
        run_kernel(name, invalid_index)
    run_kernel(name, valid_index)


@pytest.mark.parametrize("index", [-1, 67])
def test_a_read_just_outside_an_array_gives_nan(index):
    assert np.isnan(run_kernel("copy", index)[0])


def test_shared_memory_is_nan_at_the_start_of_every_block():
    assert np.isnan(run_kernel("stale_shared", 0, blocks=2)[:64]).all()


def test_a_missing_barrier_corrupts_the_result():
    assert run_kernel("reverse", 1)[:64].tolist() == list(range(63, -1, -1))
    assert np.isnan(run_kernel("reverse", 0)).any()


def test_the_seed_shuffles_blocks_warps_and_lanes():
    last_writers = np.array(
        [run_kernel("last_wins", 0, blocks=4, seed=seed)[0] for seed in range(12)], int
    )
    assert all(len(set(part)) > 1 for part in np.unravel_index(last_writers, (4, 2, 32)))


def test_ldmatrix_reads_only_shared_memory():
    with pytest.raises(KernelFault, match="outside shared memory"):
        run_kernel("matrix_from_global", 0)


@pytest.mark.parametrize(
    ("block", "extra", "message"),
    [
        (64, (0,), "wrong width"),
        (64, (), "wrong number"),
        (2048, (np.int32(0),), "invalid launch"),
    ],
)
def test_a_launch_that_does_not_fit_the_kernel_is_rejected(block, extra, message):
    cupy = create_fake_cupy()
    with pytest.raises(KernelFault, match=message):
        get_kernel(cupy, "copy")((1,), (block,), (cupy.zeros(1, np.float32), *extra))


MMA, WGMMA = Tile(2, 1, 32, 16, 3), Tile(2, 1, 32, 16, 5, wgmma=True)
# The tile, a piece of the source, what replaces it, and the error. With no error, results differ.
INJECTED_FAULTS = {
    "no barrier": (MMA, "__syncthreads();\n      start_copies", "start_copies", None),
    "copy not awaited": (MMA, "wait_group<LOADING - 1>", "wait_group<LOADING>", None),
    "read past the batch": (MMA, " && strip.quotient < layout.batch", "", "illegal address"),
    "no barrier before wgmma": (WGMMA, "__syncthreads();\n      wgmma", "wgmma", "proxy fence"),
    "copy not awaited by wgmma": (WGMMA, "group<LOADING - 1>", "group<LOADING>", "proxy fence"),
    "no proxy fence": (WGMMA, "  fence_proxy_async();", "", "proxy fence"),
    "no wgmma fence": (WGMMA, "  wgmma_fence();", "", "no wgmma.fence"),
    "no commit": (WGMMA, "  wgmma_commit_group();", "", "operand of a running wgmma"),
    "stage reused early": (WGMMA, "group<RUNNING>", "group<RUNNING + 1>", "running wgmma"),
    "no final wait": (WGMMA, "wgmma_wait_group<0>();", "", None),
    "wrong descriptor": (WGMMA, "(outer_stride) << 32", "(0) << 32", None),
}


def is_convolution_exact(tile):
    gpu, rng = create_emulated_backend(architecture=90), np.random.default_rng(0)
    gpu.select_tile = lambda *arguments: tile
    x, weight = (rng.integers(-1, 2, s).astype("e") for s in [(1, 7, 9, 112), (3, 3, 112, 8)])
    y = gpu.conv2d(gpu.asarray(x), gpu.asarray(weight), SAME_3X3)
    return np.array_equal(y.get(), Backend().conv2d(x, weight, SAME_3X3))


@pytest.mark.parametrize("fault", INJECTED_FAULTS)
def test_a_fault_injected_into_the_real_convolution_is_detected(monkeypatch, fault):
    tile, original, replacement, message = INJECTED_FAULTS[fault]
    monkeypatch.setattr(conv_plan, "MAX_SPLITS", 1)  # so that the stages are reused
    monkeypatch.setattr(conv, "plan_fprop", conv_plan.plan_fprop.__wrapped__)
    assert is_convolution_exact(tile)
    inject_fault(monkeypatch, "conv_fprop.cu", original, replacement)
    if message is None:
        assert not is_convolution_exact(tile)
    else:
        with pytest.raises(KernelFault, match=message):
            is_convolution_exact(tile)
