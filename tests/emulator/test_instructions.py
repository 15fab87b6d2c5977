import numpy as np

from scratchnet.backends.cuda import compiler
from tests.emulator.fake_cupy import create_fake_cupy

CODE = f"""{compiler.get_source("common.cuh")}
template <typename From, typename To>
__global__ void convert(const From* from, To* to) {{
  to[get_thread_index()] = To(from[get_thread_index()]);
}}"""
NAMES = "convert<Half, float>", "convert<float, Half>"
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


def convert(name, values, dtype):
    cupy = create_fake_cupy()
    result = cupy.empty(len(values), dtype)
    launch = cupy.RawModule(CODE, name_expressions=NAMES).get_function(name)
    launch((len(values) // 256,), (256,), (cupy.asarray(values), result))
    return result.get()


def test_every_half_widens_as_in_numpy():
    actual = convert(NAMES[0], EVERY_HALF, np.float32)
    with np.errstate(invalid="ignore"):  # some are signaling NaNs
        np.testing.assert_array_equal(actual, EVERY_HALF.astype(np.float32))


def test_floats_round_as_in_numpy_at_every_half_and_on_both_sides_of_every_tie():
    with np.errstate(all="ignore"):
        exact = EVERY_HALF.astype(np.float32).view(np.uint32)
        tie = 2**12  # half of a float16's ULP, in ULPs of a float32
        small_ties = (np.arange(1024, dtype=np.float32) + 0.5) * 2**-24
        near = [exact + step for step in (0, tie - 1, tie, tie + 1)]
        values = np.concatenate([*(bits.view(np.float32) for bits in near), small_ties])
        expected = values.astype(np.float16)
    np.testing.assert_array_equal(convert(NAMES[1], values, np.float16), expected)
