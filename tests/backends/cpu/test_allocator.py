import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from scratchnet import Tensor, nn
from scratchnet.backends.cpu.allocator import (
    MAX_SCRATCH_BYTES,
    CachingAllocator,
    cache_scratch_views,
    get_scratch,
)

SHAPE = (64, 1024)
VIEWS = {
    "itself": lambda x: x,
    "slice": lambda x: x[3:5, ::2],
    "view of a view": lambda x: x.T[1:].T.reshape(2, 32, -1)[1],
    "other dtype": lambda x: x.view(np.int32),
    "broadcast": lambda x: np.broadcast_to(x[:1], (5, 1024)),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, axis=0),
    "buffer": lambda x: np.ndarray((4,), np.float32, x),
    "memoryview": memoryview,
}


@pytest.fixture
def get_traced_bytes():
    """Yield a function that returns the bytes allocated now, as `tracemalloc` counts them."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


@pytest.mark.parametrize("name", VIEWS)
def test_block_is_reused_only_after_its_last_view_is_gone(name):
    allocator = CachingAllocator()
    array = allocator.empty(SHAPE)
    address, view = array.ctypes.data, VIEWS[name](array)
    del array
    other = allocator.empty(SHAPE)
    assert not np.shares_memory(other, view)
    del view
    unrelated = np.empty(SHAPE, np.float32)  # takes the address, if the block was freed
    assert allocator.empty(SHAPE).ctypes.data == address != unrelated.ctypes.data


@pytest.mark.parametrize("dtype", [bool, np.float32, np.float64])
def test_cached_array_is_an_ordinary_array_aligned_to_a_cache_line(dtype):
    array = CachingAllocator().empty((7, 101, 103), dtype)
    assert (array.shape, array.dtype, array.ctypes.data % 64) == ((7, 101, 103), dtype, 0)
    assert array.flags.c_contiguous and array.flags.writeable


def test_allocator_holds_at_most_a_quarter_more_than_peak_usage(rng, get_traced_bytes):
    """`rng` comes first, so that the import of `numpy.random` is not traced."""
    allocator, arrays, max_bytes = CachingAllocator(), [None] * 6, 0
    for _ in range(500):
        index = rng.integers(len(arrays))
        arrays[index] = None
        arrays[index] = allocator.empty((int(2 ** rng.uniform(16, 21)),))
        max_bytes = max(max_bytes, sum(array.nbytes for array in arrays if array is not None))
        # A block may itself be a quarter larger than the array that it backs.
        assert get_traced_bytes() <= 1.25 * 1.25 * max_bytes + 100_000
    assert get_traced_bytes() <= 1.25 * allocator.peak_bytes + 100_000


def test_threads_never_hold_the_same_block():
    allocator = CachingAllocator()

    def is_undisturbed(value):
        array = allocator.empty(SHAPE)
        array.fill(value)
        return all((array == value).all() for _ in range(3))

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(is_undisturbed, range(400)))


def test_scratch_is_reused_but_not_across_slots_or_threads():
    first = get_scratch("one", SHAPE)
    assert np.shares_memory(first, get_scratch("one", (10,), np.int32))
    assert not np.shares_memory(first, get_scratch("another", SHAPE))
    with ThreadPoolExecutor(1) as other:
        assert not np.shares_memory(first, other.submit(get_scratch, "one", SHAPE).result())


def test_cached_views_follow_their_threads_scratch():
    get_view = cache_scratch_views(lambda length: get_scratch("viewed", (length,)))
    get_scratch("viewed", (8,))
    view = get_view(4)
    assert get_view(4) is view
    with ThreadPoolExecutor(1) as other:
        assert not np.shares_memory(view, other.submit(get_view, 4).result())
    larger = get_scratch("viewed", (1000,))
    assert np.shares_memory(get_view(4), larger)


def test_huge_scratch_is_not_kept(get_traced_bytes):
    assert get_scratch("one", (MAX_SCRATCH_BYTES + 1,), np.uint8).nbytes > MAX_SCRATCH_BYTES
    assert get_traced_bytes() < 100_000


def test_outputs_and_gradients_outlive_later_steps(rng):
    with nn.seeded(0):
        model = nn.Sequential(nn.ResidualBlock(16, 16, 16), nn.MaxPool2d(2))

    def run_step():
        x = Tensor(rng.standard_normal((8, 32, 32, 16), np.float32), requires_grad=True)
        y = model(x)
        y.backward(rng.standard_normal(y.shape))
        return [y.data[1:], x.grad.data.T, *(p.grad.data for p in model.parameters())]

    results = run_step()
    copies = [array.copy() for array in results]
    run_step(), run_step()
    assert all(map(np.array_equal, results, copies))


def test_releasing_an_array_runs_no_python_code_that_could_discard_ctrl_c():
    allocator, events = CachingAllocator(), []
    array = allocator.empty((1 << 16,))
    address = array.ctypes.data
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del array
    sys.setprofile(None)
    assert "call" not in events
    assert allocator.empty((1 << 16,)).ctypes.data == address
