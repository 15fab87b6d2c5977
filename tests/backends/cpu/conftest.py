import pytest

from scratchnet.backends.cpu import parallel, winograd
from scratchnet.backends.cpu.winograd_transforms import STRIDED, TRANSPOSING


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Split a small batch as if it were huge, with several chunks in each partition."""
    monkeypatch.setattr(parallel, "CHUNK_SIZE", 1)
    monkeypatch.setattr(parallel, "MAX_PARTITIONS", 2)
    parallel.plan_chunks.cache_clear()
    yield
    parallel.plan_chunks.cache_clear()


@pytest.fixture(params=[STRIDED, TRANSPOSING], ids=["strided", "transposing"])
def each_2d_transform(request, monkeypatch):
    """Use F(4×4, 3×3) however few the channels, with each form of its transforms."""
    monkeypatch.setattr(winograd, "MAX_ROW_CHANNELS", 0)
    monkeypatch.setattr(winograd, "get_transforms", lambda: request.param)
