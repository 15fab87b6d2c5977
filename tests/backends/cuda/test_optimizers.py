import numpy as np
import pytest

from scratchnet.backends.cuda import optimizers
from tests.backends.cuda.reference import (
    PORTABLE,
    assert_close,
    assert_exact,
    draw_normal,
    to_float64,
    upload,
)

SIZE = 3103
DECAY = {"weight_decay": 0.1, "decayed_count": 301}
OPTIMIZERS = {
    "sgd": ("sgd_update", [SIZE], {"momentum": 0.9, "nesterov": False}),
    "nesterov": ("sgd_update", [SIZE], {"momentum": 0.9, "nesterov": True}),
    "adamw": ("adamw_update", [SIZE, SIZE, ()], {"betas": (0.9, 0.999), "eps": 1e-3}),
    "adam": (
        "adamw_update",
        [SIZE, SIZE, ()],
        {"betas": (0.9, 0.999), "eps": 1e-3, "is_decoupled": False},
    ),
    "rmsprop": ("rmsprop_update", [SIZE, SIZE], {"alpha": 0.9, "eps": 1e-3, "momentum": 0.5}),
    "no momentum": ("adamw_update", [SIZE, SIZE, ()], {"betas": (0, 0.99), "eps": 1e-8}),
}


@pytest.mark.parametrize("inv_scales", [[None] * 3, [0.25, 0, 0.5, 0.5]], ids=["plain", "scaled"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_steps_match_the_portable_ones_and_an_overflow_is_skipped(
    gpu, optimizer, inv_scales, monkeypatch
):
    monkeypatch.setattr(optimizers, "MAX_UPDATE_BLOCKS", 2)  # so that a thread loops
    (update, shapes, options), rng = OPTIMIZERS[optimizer], np.random.default_rng(0)
    start = [draw_normal(rng, SIZE), *(np.zeros(shape, np.float32) for shape in shapes)]
    actual, expected = upload(gpu, *start), to_float64(*start)
    for inv_scale in inv_scales:
        grads = np.full(SIZE, np.nan, np.float32) if inv_scale == 0 else draw_normal(rng, SIZE)
        scalars = [None if n is None else np.array(n, np.float32) for n in (0.1, inv_scale)]
        for backend, (weights, *state) in (gpu, actual), (PORTABLE, expected):
            device_grads, *rest = upload(backend, grads, *scalars)
            getattr(backend, update)(weights, device_grads, *state, *rest, **options, **DECAY)
    for array, expected_array in zip(actual, expected, strict=True):
        assert_close(gpu, array, expected_array, np.float32)


def create_arrays(rng, count):
    """Aligned arrays, one of several chunks among them, and then ragged and empty ones."""
    shapes = [(4, 2300), (2, 6), (3, 1501)][:count]
    shapes += [(rng.integers(1, 4), rng.integers(44)) for _ in range(count - len(shapes))]
    return [draw_normal(rng, shape) for shape in shapes]


@pytest.mark.parametrize("nonfinite", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(("count", "overflow_index"), [(3, 2), (optimizers.MAX_SEGMENTS + 9, 0)])
def test_loss_scale_halves_on_overflow_and_doubles_after_its_interval(
    gpu, rng, nonfinite, count, overflow_index
):
    scale, growth_tracker = upload(gpu, np.float32(8), np.float32(0))
    grads, history = upload(gpu, *create_arrays(rng, count)), []
    for value in 3e38, nonfinite, 1, 1, 1, 1:
        grads[overflow_index][-1, -2:] = value
        _, inv_scale = gpu.flatten_scaled_gradients(grads, scale, growth_tracker, growth_interval=2)
        history.append((float(inv_scale), float(scale)))
    assert history == [(1 / 8, 8), (0, 4), (1 / 4, 4), (1 / 4, 8), (1 / 8, 8), (1 / 8, 16)]


COUNTS = pytest.mark.parametrize("count", [1, 9, optimizers.MAX_SEGMENTS + 9])


@COUNTS
def test_any_number_of_arrays_are_flattened(gpu, rng, count):
    arrays = create_arrays(rng, count)
    actual = gpu.flatten_arrays([gpu.asarray(arrays[0]).T, *upload(gpu, *arrays[1:])])
    assert_exact(gpu, actual, PORTABLE.flatten_arrays([arrays[0].T, *arrays[1:]]), np.float32)


@COUNTS
def test_averages_match_the_portable_ones(gpu, rng, count):
    initial = [np.array(6, np.float32), *create_arrays(rng, count)]
    actual, expected = upload(gpu, *initial), to_float64(*initial)
    for _ in range(3):  # the warm-up ends after the second
        values = [draw_normal(rng, array.shape) for array in initial[1:]]
        gpu.update_averages(actual[1:], upload(gpu, *values), actual[0], decay=0.45)
        PORTABLE.update_averages(expected[1:], values, expected[0], decay=0.45)
    assert float(actual[0]) == 9
    assert_close(gpu, gpu.flatten_arrays(actual), PORTABLE.flatten_arrays(expected), np.float32)
