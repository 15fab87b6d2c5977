"""The thread pool, and bitwise reproducibility on any number of threads."""

import functools
import hashlib
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from scratchnet import Tensor, get_backend, nn, no_grad, optim
from scratchnet.backends.cpu.parallel import get_thread_pool, parallel_for, split_range


def get_blas_thread_counts():
    return [info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"]


pytestmark = pytest.mark.skipif(
    not get_blas_thread_counts(), reason="this BLAS's threads can't be set"
)


def compute_training_digest(seed):
    """Return a hash of every weight, statistic and prediction after steps on each fast path."""
    rng = np.random.default_rng(seed)
    with nn.seeded(rng):
        model = nn.Sequential(
            nn.ConvNorm(3, 16), nn.ResidualBlock(16, 16, 16), nn.MaxPool2d(2),
            nn.ResidualBlock(16, 32, 80, pool="max"), nn.ConvNorm(80, 80, negative_slope=0.1),
            nn.AvgPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(5 * 5 * 80, 43),
        )  # fmt: skip
        backbone = nn.Sequential(
            nn.ConvNorm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), SkipCBAM(64), nn.AvgPool2d(3, 1, 1),
            nn.ConvNorm(64, 192, stride=2), nn.ConvNorm(192, 192), nn.ConvNorm(192, 64, (1, 7)),
            nn.CovariancePool(), nn.Linear(64 * 65 // 2, 43),
        )  # fmt: skip
    arrays = [
        *train_and_predict(model, optim.SGD(model.parameters(), 0.01, 0.9), (19, 40, 40, 3), rng),
        *train_and_predict(backbone, optim.AdamW(backbone.parameters()), (5, 130, 60, 3), rng),
    ]
    assert all(np.isfinite(array).all() for array in arrays)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def train_and_predict(model, optimizer, shape, rng):
    x = Tensor(rng.standard_normal(shape, np.float32))
    for _ in range(2):
        optimizer.zero_grad()
        nn.cross_entropy(model(x), rng.integers(43, size=len(x))).backward()
        optimizer.step()
    with no_grad():
        return [*model.state_dict().values(), model.eval()(x).numpy(), model(x[:1]).numpy()]


class SkipCBAM(nn.CBAM):
    def forward(self, x):
        return super().forward(x, x)


@contextmanager
def use_thread_pool(size):
    get_thread_pool.cache_clear()
    with threadpool_limits(size):
        assert f"{size} thread" in get_backend("cpu").description  # this creates the pool
    try:
        yield
    finally:
        get_thread_pool.cache_clear()


@pytest.fixture
def three_threads():
    with use_thread_pool(3):
        yield


@functools.cache
def compute_single_thread_digest(seed):
    with use_thread_pool(1), threadpool_limits(1):
        return compute_training_digest(seed)


@pytest.mark.parametrize("thread_count", [2, 3])
def test_training_is_bitwise_equal_on_any_number_of_threads(thread_count):
    expected = compute_single_thread_digest(0)
    with use_thread_pool(thread_count), threadpool_limits(thread_count):
        assert compute_training_digest(0) == expected


def test_parallel_map_is_bitwise_equal_to_a_serial_map(three_threads, rng):
    model = nn.fold(nn.Sequential(nn.ConvNorm(3, 48), nn.ConvNorm(48, 192), nn.ConvNorm(192, 192)))
    images = [rng.random((1, side, 36, 3), np.float32) for side in (36, 90, 36, 12, 90, 36)]

    def predict(image):
        return model(Tensor(image)).numpy().tobytes()

    assert get_backend("cpu").parallel_map(predict, images) == [*map(predict, images)]
    assert get_backend("cpu").parallel_map(predict, []) == []


def test_concurrent_training_is_bitwise_equal_to_serial_training():
    expected, before = (
        [compute_single_thread_digest(seed) for seed in range(3)],
        get_blas_thread_counts(),
    )
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(compute_training_digest, range(3))) == expected
    assert len(set(expected)) == 3 and get_blas_thread_counts() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_gets_its_own_thread_pool():
    script = (
        "import os, signal\n"
        "from scratchnet.backends.cpu.parallel import parallel_for\n"
        "parallel_for(abs, range(9))\n"
        "if os.fork():\n"
        "    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))\n"
        "signal.alarm(20)\n"
        "parallel_for(abs, range(9))\n"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


@pytest.mark.parametrize("count", [0, 1, 2, 1000])
def test_every_item_is_processed_once(count, three_threads):
    processed = []
    parallel_for(processed.append, range(count))
    assert sorted(processed) == list(range(count))


def test_all_threads_run_concurrently(three_threads):
    barrier, thread_ids = threading.Barrier(3, timeout=20), set()
    parallel_for(lambda _: (barrier.wait(), thread_ids.add(threading.get_ident())), range(3))
    assert len(thread_ids) == 3


def test_inner_loop_gets_the_threads_only_if_the_outer_loop_has_a_single_item(three_threads):
    barrier, ran_elsewhere = threading.Barrier(3, timeout=20), []
    parallel_for(lambda _: parallel_for(lambda _: barrier.wait(), range(3)), [0])

    def run_inner_loop(_):
        thread_id = threading.get_ident()
        parallel_for(lambda _: ran_elsewhere.append(threading.get_ident() != thread_id), range(5))

    parallel_for(run_inner_loop, range(4))
    assert ran_elsewhere == [False] * 20


def test_blas_and_numpy_settings_are_restored(three_threads):
    counts, before = [], (np.geterr(), np.getbufsize())
    with threadpool_limits(2):
        parallel_for(lambda _: counts.extend(get_blas_thread_counts()), range(3))
        assert (set(counts), set(get_blas_thread_counts())) == ({1}, {2})
    assert (np.geterr(), np.getbufsize()) == before


def test_blas_is_limited_to_one_thread_whichever_thread_calls(three_threads):
    counts = []

    def record_counts():
        parallel_for(lambda _: counts.extend(get_blas_thread_counts()), range(3))

    with ThreadPoolExecutor(1) as other:
        record_counts()
        other.submit(record_counts).result()
        record_counts()
    assert set(counts) == {1}


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("in_caller", [True, False])
def test_error_on_any_thread_reaches_the_caller_and_the_pool_survives(
    in_caller, error, three_threads
):
    barrier, caller, before = (
        threading.Barrier(3, timeout=20),
        threading.get_ident(),
        get_blas_thread_counts(),
    )

    def fail(_):
        barrier.wait()
        if (threading.get_ident() == caller) == in_caller:
            raise error

    with pytest.raises(error):
        parallel_for(fail, range(3))
    processed = []
    parallel_for(processed.append, range(50))
    assert (len(processed), get_blas_thread_counts()) == (50, before)


def test_split_range_covers_the_range_in_near_equal_parts_within_the_limit():
    for count in range(1, 60):
        for max_size in range(1, 20):
            parts = [range(count)[span] for span in split_range(count, max_size)]
            sizes = [len(part) for part in parts]
            assert [i for part in parts for i in part] == list(range(count))
            assert max(1, max(sizes) - 1) <= min(sizes) and max(sizes) <= max_size
