import pytest

from scratchnet import cuda_graph
from scratchnet.backends import get_backend
from scratchnet.backends.cuda import CudaBackend
from tests.emulator import create_emulated_backend

GPU_FACTORIES = [pytest.param(create_emulated_backend, id="emulated")]
if isinstance(get_backend("auto"), CudaBackend):
    GPU_FACTORIES.append(pytest.param(CudaBackend, id="gpu", marks=pytest.mark.gpu))


@pytest.fixture(params=GPU_FACTORIES)
def create_gpu(request):
    """A factory with the keywords of `CudaBackend`: for the emulator, and for any real GPU."""
    return request.param


@pytest.fixture
def gpu(create_gpu):
    backend = create_gpu()
    if not backend.mixed:
        pytest.skip("needs tensor cores")
    return backend


@pytest.fixture
def captures(gpu, monkeypatch):
    """A list that grows with each graph that `gpu` captures."""
    entries, capture = [], gpu.capture_graph

    def count_capture(*arguments):
        graph = capture(*arguments)
        entries.append(None)
        return graph

    monkeypatch.setattr(gpu, "capture_graph", count_capture)
    cuda_graph._warn_once.cache_clear()
    return entries
