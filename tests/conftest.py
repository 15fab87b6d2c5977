"""Fixtures that let a test be written once for every back end."""

import gc

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from scratchnet import get_backend
from scratchnet.backends.cpu.parallel import get_thread_pool, limit_blas_threads
from scratchnet.backends.cuda import CudaBackend
from scratchnet.errors import InputError
from tests.emulator import create_emulated_backend

BACKENDS = "portable", "cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_configure(config):
    """Limit BLAS to one thread in a pytest-xdist worker: its idle threads spin on shared cores."""
    if hasattr(config, "workerinput"):
        get_thread_pool()  # sized first, so it must be created first
        threadpool_limits(1)


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    """Each back end in turn, with mixed precision off so that float32's tolerances hold."""
    if request.param == "emulated":
        return create_emulated_backend(mixed=False)
    if request.param != "cuda":
        return get_backend(request.param)
    try:
        return CudaBackend(mixed=False)
    except InputError:
        pytest.skip("needs an NVIDIA GPU and CuPy")


@pytest.fixture(scope="module")
def one_blas_thread():
    """For large portable references: on a busy machine, BLAS's threads spin for each other."""
    with limit_blas_threads():
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def torch():
    peer = pytest.importorskip("torch", reason="needs PyTorch to compare with")
    peer.set_num_threads(1)  # the cases are too small to share
    return peer


@pytest.fixture(scope="module", autouse=True)
def freeze_long_lived_objects():
    """Keep the imported modules and collected tests out of every later garbage collection."""
    gc.collect()
    gc.freeze()
