import numpy as np
import pytest

from scratchnet import Tensor
from tests.backends.cuda.reference import (
    PORTABLE,
    assert_close,
    assert_exact,
    draw_normal,
    to_float64,
    upload,
)

DTYPES = pytest.mark.parametrize("dtype", [np.float16, np.float32])
SHAPES = pytest.mark.parametrize("shape", [(), (3, 7, 51), (33, 80)], ids=str)
VIEWS = {
    "contiguous": lambda x: x,
    "aligned channels": lambda x: x[..., 8:16],
    "misaligned channels": lambda x: x[..., 3:11],
    "every other channel": lambda x: x[..., ::2],
    "cropped": lambda x: x[:, 1:, 1::2],
    "permuted": lambda x: x.transpose(0, 3, 1, 2),
    "one element": lambda x: x[1, 2, 3, 4, ...],
    "reversed": lambda x: x[:, ::-1],
    "five strided axes": lambda x: x.reshape(3, 5, 7, 4, 8).transpose(4, 3, 2, 1, 0),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS)
@DTYPES
@pytest.mark.parametrize("output_dtype", [np.float16, np.float32])
def test_make_contiguous_copies_and_casts_any_view(gpu, rng, view, dtype, output_dtype):
    x = draw_normal(rng, (3, 5, 7, 32), dtype)
    y = gpu.make_contiguous(VIEWS[view](gpu.asarray(x)), output_dtype)
    assert y.flags.c_contiguous and y.data.ptr % 16 == 0
    assert_exact(gpu, y, VIEWS[view](x), output_dtype)


@pytest.mark.parametrize("view", VIEWS)
def test_copy_into_writes_only_the_elements_of_a_view(gpu, rng, view):
    expected = draw_normal(rng, (3, 5, 7, 32), np.float16)
    destination, source = gpu.asarray(expected), draw_normal(rng, VIEWS[view](expected).shape)
    gpu.copy_into(VIEWS[view](destination), gpu.asarray(source))
    VIEWS[view](expected)[...] = source
    assert_exact(gpu, destination, expected, np.float16)


@pytest.mark.parametrize("operation", ["add", "subtract", "multiply", "divide"])
@pytest.mark.parametrize("dtypes", ["ee", "ef", "fe", "ff", "fd", "ei"])
@pytest.mark.parametrize(
    "shapes",
    [[(33, 80), (33, 80)], [(2, 5, 16), (16,)], [(3, 1, 1), (3, 5, 8)], [(9, 1, 3), (41, 1)]],
    ids=str,
)
def test_arithmetic_broadcasts_and_promotes_exactly_as_numpy_does(
    gpu, rng, operation, dtypes, shapes
):
    a, b = (rng.uniform(1, 9, s).astype(dtype) for s, dtype in zip(shapes, dtypes, strict=True))
    expected = getattr(np, operation)(a, b)
    assert_exact(gpu, getattr(gpu, operation)(*upload(gpu, a, b)), expected, expected.dtype)


@DTYPES
@pytest.mark.parametrize("view", ["contiguous", "permuted", "reversed", "empty"])
def test_a_python_number_is_an_operand_on_either_side(gpu, rng, dtype, view):
    x = rng.uniform(1, 2, (2, 3, 4, 8)).astype(dtype)
    tensor = Tensor(VIEWS[view](gpu.asarray(x)), backend=gpu)
    for formula in lambda x: 0.1 - x, lambda x: 3 / x, lambda x: x * 0.3, lambda x: x > 1.5:
        np.testing.assert_array_equal(formula(tensor).numpy(), formula(VIEWS[view](x)), strict=True)


@SHAPES
@DTYPES
@pytest.mark.parametrize(
    ("operation", "input_count", "constants"),
    [
        ("exp", 1, ()),
        ("tanh", 1, ()),
        ("tanh_backward", 2, ()),
        ("sigmoid", 1, ()),
        ("sigmoid_backward", 2, ()),
        ("silu", 1, ()),
        ("silu_backward", 2, ()),
        ("mish", 1, ()),
        ("mish_backward", 2, ()),
        ("log_sigmoid", 1, ()),
        ("log_sigmoid_backward", 2, ()),
        ("leaky_relu", 1, (0,)),
        ("leaky_relu", 1, (0.1,)),
        ("leaky_relu_backward", 2, (0,)),
        ("leaky_relu_backward", 2, (0.1,)),
        ("power", 1, (3,)),
    ],
)
def test_functions_match_the_portable_ones(
    gpu, rng, shape, dtype, operation, input_count, constants
):
    inputs = [np.asarray(draw_normal(rng, shape, dtype)) for _ in range(input_count)]
    expected = np.asarray(getattr(PORTABLE, operation)(*to_float64(*inputs), *constants))
    assert_close(gpu, getattr(gpu, operation)(*upload(gpu, *inputs), *constants), expected, dtype)


def test_log_root_and_normalize_match_the_portable_ones(gpu, rng):
    x, mean, std = (rng.uniform(0.1, 3, shape).astype("f") for shape in [(2, 19, 11, 3), 3, 3])
    assert_close(gpu, gpu.log(gpu.asarray(x)), np.log(*to_float64(x)), np.float32)
    assert_close(gpu, gpu.power(gpu.asarray(x), 0.5), np.sqrt(*to_float64(x)), np.float32)
    assert_exact(gpu, gpu.normalize(*upload(gpu, x, mean, std)), (x - mean) / std, np.float32)


def test_activations_saturate_and_propagate_nan(gpu):
    x = gpu.asarray([-np.inf, np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(gpu.to_host(gpu.leaky_relu(x, 0)), [0, np.inf, np.nan])
    np.testing.assert_array_equal(gpu.to_host(gpu.sigmoid(x)), [0, 1, np.nan])
    np.testing.assert_array_equal(gpu.to_host(gpu.tanh(x)), [-1, 1, np.nan])


@pytest.mark.parametrize("sizes", [(8, 40, 16), (3, 50), (1,) * 19, (8, 0)], ids=str)
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtypes", ["e", "ef"])
def test_concatenation_matches_numpy(gpu, rng, sizes, axis, dtypes):
    arrays = []
    for index, size in enumerate(sizes):
        shape = [5, 13, 8]
        shape[axis] = size
        arrays.append(draw_normal(rng, shape, dtypes[index % len(dtypes)]))
    expected = np.concatenate(arrays, axis)
    assert_exact(gpu, gpu.concatenate(upload(gpu, *arrays), axis), expected, expected.dtype)


def test_shapes_that_do_not_match_are_rejected(gpu):
    a, b = gpu.xp.ones((2, 3), np.float32), gpu.xp.ones((1, 4), np.float32)
    for call in gpu.add, gpu.copy_into, lambda *arrays: gpu.concatenate(arrays, 0):
        with pytest.raises(ValueError, match=r"(?i)shape|dimension"):
            call(a, b)


def test_splitting_the_last_axis_of_a_slice_copies_nothing(gpu):
    host = np.arange(96, dtype=np.float32).reshape(2, 4, 12)
    part = gpu.asarray(host)[..., 4:8]
    for shape, is_view in ((2, 4, 2, 2), True), ((8, -1), False), ((2, 16), False):
        y = gpu.reshape(part, shape)
        np.testing.assert_array_equal(gpu.to_host(y), host[..., 4:8].reshape(shape))
        assert (y.data.ptr == part.data.ptr) == is_view
