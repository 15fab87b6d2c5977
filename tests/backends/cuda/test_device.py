import sys

import numpy as np
import pytest

from scratchnet.backends import Window
from scratchnet.backends.cuda import CudaBackend
from scratchnet.errors import InputError
from tests.backends.cuda.reference import PORTABLE, assert_exact, draw_integers, upload
from tests.emulator import create_emulated_backend
from tests.emulator.fake_cupy import create_fake_cupy


def test_a_gpu_is_named_and_described_and_the_fake_cupy_is_not_left_imported():
    before = sys.modules.get("cupy")
    gpu = create_emulated_backend()
    assert (gpu.name, gpu.description) == ("cuda:0", "Emulated sm_80")
    assert sys.modules.get("cupy") is before


def test_without_cupy_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(InputError, match=r"^cuda:0 doesn't work .* pip install 'cupy-cuda12x.*$"):
        CudaBackend()


def test_a_gpu_that_does_not_exist_is_rejected(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", create_fake_cupy())
    with pytest.raises(InputError, match=r"cuda:3 doesn't work .*invalid device ordinal"):
        CudaBackend(3)


def test_a_cupy_that_imports_but_cannot_compile_is_rejected_in_one_line(monkeypatch):
    def raise_missing_nvrtc(**options):
        raise OSError("libnvrtc.so.12:\n  cannot open shared object file")

    cupy = create_fake_cupy()
    cupy.RawModule = raise_missing_nvrtc
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(InputError, match=r"libnvrtc\.so\.12: cannot open"):
        CudaBackend()


def test_a_gpu_without_tensor_cores_works_in_float32_with_no_loss_scale():
    gpu = create_emulated_backend(architecture=61)
    x = gpu.xp.ones((1, 1, 1, 1), np.float32)
    assert gpu.conv2d(x, x, Window((1, 1))).dtype == np.float32
    assert gpu.initial_loss_scale is None


@pytest.mark.parametrize("shape", [(1, 5), (9, 300), (100, 3, 7), (700,)])
def test_partial_sums_are_added_exactly(gpu, shape):
    partial_sums = draw_integers(np.random.default_rng(0), shape)
    assert_exact(
        gpu, gpu.sum_partials(gpu.asarray(partial_sums)), np.array(partial_sums.sum(0)), np.float32
    )


def test_float64_stays_float64(gpu):
    rng, window = np.random.default_rng(0), Window((2, 2))
    x, weight = (
        draw_integers(rng, shape, float) + 2**-20 for shape in [(1, 4, 4, 8), (2, 2, 8, 8)]
    )
    expected, _ = PORTABLE.max_pool2d(PORTABLE.conv2d(x, weight, window), window)
    actual, _ = gpu.max_pool2d(gpu.conv2d(*upload(gpu, x, weight), window), window)
    assert_exact(gpu, actual, expected, np.float64)
