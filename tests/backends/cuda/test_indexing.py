"""Sorting, scatter-add and resampling, against NumPy."""

import numpy as np
import pytest

from scratchnet.backends.portable.sampling import Taps
from tests.backends.cuda.reference import PORTABLE, assert_exact, draw_integers, draw_normal, upload
from tests.emulator import create_emulated_backend


@pytest.mark.parametrize("shape", [(1,), (2, 3, 50), (3, 129), (2, 700)], ids=str)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64, np.uint8, bool])
def test_argsort_is_stable_in_a_graph(gpu, rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        x = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, -1.5, 1e-7, -1e-7, 3], shape)
    else:
        x = rng.choice([-(2**62), 2**62 + 1, 2**62, -1, 0, 7], shape)
    gpu.argsort(array := gpu.asarray(x.astype(dtype))[..., ::-1])
    indices = gpu.capture_graph(lambda: gpu.argsort(array), [])()
    assert_exact(gpu, indices, x.astype(dtype)[..., ::-1].argsort(kind="stable"), np.int64)


@pytest.mark.parametrize(
    "counts", [(1,), (128, 128, 1), (3, 0, 700, 65, 256, 200), (513,)], ids=str
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_rows_are_added_however_frequent_their_index_is(gpu, rng, counts, dtype):
    indices = rng.permutation(np.arange(len(counts)).repeat(counts))
    rows, unwrapped = (
        draw_integers(rng, (len(indices), 3), dtype),
        indices + 7 * rng.integers(-1, 2, len(indices)),
    )
    total = gpu.scatter_add_rows(7, *upload(gpu, unwrapped, rows))
    assert_exact(gpu, total, PORTABLE.scatter_add_rows(7, indices, rows), np.float32)


def test_the_order_of_threads_changes_no_bit_of_a_scatter_add(rng):
    indices, rows = rng.integers(3, size=900), draw_normal(rng, (900, 2))
    gpus = [create_emulated_backend(seed=seed) for seed in (1, 2)]
    np.testing.assert_equal(
        *(g.to_host(g.scatter_add_rows(3, *upload(g, indices, rows))) for g in gpus)
    )


KEY_COUNT_BY_SUBSCRIPT = {
    "i": 5, "i, i": 5, "i[:, None], i": 25, ":, i": 15, ":, i, :": 15, "i, ...": 5, "i, None": 5,
    "..., i": 60, "..., i, :": 75, "None, 1, ::2, i": 10, "i, :, i": 20, "[2, 2]": 2,
    "[True, False, True], 1:": 6, "mask": 4, "mask, :": 4, "mask, 3": 4, "True": 1,
}  # fmt: skip


@pytest.mark.parametrize(("subscript", "key_count"), KEY_COUNT_BY_SUBSCRIPT.items())
def test_scatter_add_takes_any_subscript_and_sorts_a_key_for_each_row(
    gpu, rng, monkeypatch, subscript, key_count
):
    key_counts, sort_rows = [], gpu._sort_rows
    monkeypatch.setattr(gpu, "_sort_rows", lambda x: key_counts.append(x.size) or sort_rows(x))
    arrays = {"i": np.array([2, 0, -1, 2, 2]), "mask": np.arange(12).reshape(3, 4) % 3 == 0}
    index = eval(f"np.s_[{subscript}]", {"np": np}, arrays)
    device_index = eval(
        f"np.s_[{subscript}]", {"np": np}, {k: gpu.asarray(x) for k, x in arrays.items()}
    )
    values = draw_integers(rng, np.empty((3, 4, 5))[index].shape, np.float16)
    total = gpu.scatter_add((3, 4, 5), device_index, gpu.asarray(values))
    assert_exact(gpu, total, PORTABLE.scatter_add((3, 4, 5), index, values), np.float16)
    assert key_counts == [key_count]


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_resample_multiplies_by_its_taps(gpu, rng, axis, dtype):
    x = draw_integers(rng, (3, 5, 16), dtype)
    taps = Taps(
        rng.integers(x.shape[axis], size=(37, 3)), draw_integers(rng, (37, 3)), x.shape[axis]
    )
    assert_exact(
        gpu, gpu.resample(gpu.asarray(x), axis, taps), PORTABLE.resample(x, axis, taps), dtype
    )
