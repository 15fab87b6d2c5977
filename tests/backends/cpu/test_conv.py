"""The CPU's convolutions, alone and fused, compared with the portable back end in float64."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from scratchnet import get_backend
from scratchnet.backends.cpu import channel_blocks, conv, winograd
from scratchnet.backends.types import BatchNormParams, ConvNormParams, Window
from tests.backends.closeness import FLOAT32, assert_close

pytestmark = pytest.mark.usefixtures("one_blas_thread")

CPU, PORTABLE = get_backend("cpu"), get_backend("portable")
EPSILON = np.finfo(np.float32).eps
SAME = Window((3, 3), padding=(1, 1))
MODES = "train", "eval", "infer"


class Layer(NamedTuple):
    shape: tuple
    out_channels: int
    window: Window = SAME


LAYERS = {
    "winograd, one tile": Layer((2, 4, 4, 8), 8),
    "winograd, less than a tile": Layer((3, 3, 3, 8), 5),
    "winograd, whole images": Layer((4, 16, 16, 16), 24),
    "winograd, many chunks": Layer((21, 32, 32, 24), 24),
    "winograd, ragged": Layer((3, 13, 18, 9), 7),
    "winograd, a prime number of tiles": Layer((2, 27, 52, 8), 3),
    "winograd, batch 1": Layer((1, 12, 12, 16), 16),
    "too few pixels for winograd": Layer((1, 8, 8, 16), 16),
    "winograd, one output": Layer((2, 9, 8, 11), 1),
    "winograd, wide layer": Layer((2, 8, 8, 96), 131),
    "winograd, strips of a tall image": Layer((2, 77, 5, 8), 9),
    "winograd, last strip of one row": Layer((2, 65, 12, 8), 8),
    "winograd, strips of a large image": Layer((1, 90, 130, 16), 24),
    "winograd, strips one tile high": Layer((1, 9, 1030, 24), 24),
    "winograd, tall with no padding": Layer((3, 71, 9, 8), 9, Window((3, 3))),
    "winograd, a halved last image": Layer((3, 36, 30, 8), 8),
    "winograd, groups of rows with no padding": Layer((2, 41, 70, 8), 8, Window((3, 3))),
    "first layer": Layer((5, 32, 32, 3), 16),
    "first layer, many chunks": Layer((11, 64, 64, 3), 16),
    "too flat for winograd": Layer((3, 1, 9, 8), 8),
    "stem": Layer((2, 33, 30, 3), 8, Window((7, 7), (2, 2), (3, 3))),
    "no padding": Layer((2, 7, 8, 8), 8, Window((3, 3))),
    "stride 2": Layer((3, 16, 15, 8), 16, Window((3, 3), (2, 2), (1, 1))),
    "stride past the kernel": Layer((2, 11, 11, 4), 5, Window((2, 2), (3, 4))),
    "dilation": Layer((2, 9, 10, 8), 8, Window((3, 3), (1, 1), (2, 2), (2, 2))),
    "rectangular": Layer((2, 9, 10, 5), 7, Window((1, 7), (1, 1), (0, 3))),
    "padding past the kernel": Layer((2, 3, 4, 5), 6, Window((2, 1), (1, 1), (3, 2))),
    "kernel as large as the image": Layer((9, 4, 5, 6), 7, Window((4, 5))),
    "1x1": Layer((3, 7, 9, 13), 17, Window((1, 1))),
    "1x1, narrowing": Layer((3, 7, 9, 48), 5, Window((1, 1))),
    "1x1, many chunks": Layer((43, 32, 32, 16), 32, Window((1, 1))),
    "1x1, split by rows": Layer((3, 23, 19, 64), 72, Window((1, 1))),
    "1x1, stride 2": Layer((3, 8, 7, 8), 16, Window((1, 1), (2, 2))),
    "5x5, narrowing": Layer((2, 9, 12, 2), 1, Window((5, 5), (1, 1), (2, 2))),
    "strips of a large stem": Layer((2, 150, 97, 3), 24, Window((7, 7), (2, 2), (3, 3))),
    "strips of a halved last image": Layer((3, 64, 66, 32), 64, Window((3, 3), (2, 2), (1, 1))),
    "strips of an unpadded first layer": Layer((1, 150, 290, 3), 32, Window((3, 3), (2, 1))),
    "strips of a single 1x1": Layer((1, 50, 29, 96), 128, Window((1, 1))),
    "strips with no padding": Layer((1, 61, 64, 32), 64, Window((3, 3), (2, 2))),
    "wide": Layer((9, 7, 7, 192), 176),
    "wide, batch 1": Layer((1, 7, 7, 176), 192),
    "wide, one row": Layer((33, 1, 2, 192), 176),
    "wide, stride 2": Layer((6, 14, 13, 192), 192, Window((3, 3), (2, 2), (1, 1))),
    "wide, dilation": Layer((3, 14, 9, 192), 192, Window((3, 3), (1, 1), (2, 2), (2, 2))),
    "wide, 1x1": Layer((2, 5, 7, 530), 290, Window((1, 1))),
    "wide, 1x1, widening": Layer((3, 7, 5, 150), 550, Window((1, 1))),
    "wide, 1x1, stride 2": Layer((2, 9, 8, 260), 300, Window((1, 1), (2, 2))),
    "wide, 7x1": Layer((3, 17, 5, 100), 130, Window((7, 1), (1, 1), (3, 0))),
    "toom-cook, 1x7": Layer((3, 5, 17, 160), 192, Window((1, 7), (1, 1), (0, 3))),
    "toom-cook, many tiles": Layer((40, 20, 20, 7), 7, Window((7, 7), (1, 1), (3, 3))),
    "toom-cook, 5x5": Layer((5, 11, 12, 48), 50, Window((5, 5), (1, 1), (2, 2))),
    "groups": Layer((2, 6, 6, 16), 8, Window((3, 3), padding=(1, 1), groups=2)),
    "groups, strided": Layer((3, 9, 7, 24), 15, Window((3, 3), (2, 2), (1, 1), groups=3)),
    "groups, narrow": Layer((2, 6, 6, 6), 4, Window((3, 3), groups=2)),
    "polyphase, odd sides": Layer((2, 15, 13, 8), 16, Window((5, 5), (2, 2), (2, 2))),
    "toom-cook, a single image that threads share": Layer((1, 30, 28, 192), 176),
    "polyphase, 3x3": Layer((3, 16, 12, 8), 16, Window((3, 3), (2, 2), (1, 1))),
    "polyphase, 7x4": Layer((2, 8, 9, 5), 7, Window((7, 4), (2, 3), (3, 1))),
    "polyphase, along one axis": Layer((2, 6, 5, 4), 3, Window((3, 3), (2, 1), (1, 1))),
    "polyphase, no overlap": Layer((3, 8, 12, 40), 9, Window.create_non_overlapping(4)),
    "depthwise": Layer((3, 9, 8, 6), 6, Window((5, 5), padding=(2, 2), groups=6)),
    "depthwise, many chunks": Layer((9, 40, 41, 24), 24, Window((3, 3), (2, 2), (1, 1), groups=24)),
    "depthwise, asymmetric": Layer((2, 11, 9, 3), 3, Window((2, 3), (3, 1), (3, 0), (2, 3), 3)),
}
STRIPS = [name for name in LAYERS if name.startswith("strips")]
EACH_ALGORITHM = [
    "winograd, ragged",
    "winograd, strips of a tall image",
    "stride 2",
    "1x1",
    "wide",
    "wide, 1x1",
    "toom-cook, 5x5",
]


def as_contiguous(x):
    return x


def as_column_major(x):
    return np.asfortranarray(x)


def with_channel_gaps(x):
    return np.repeat(x, 2, axis=-1)[..., ::2]


def with_reversed_rows(x):
    return x[:, ::-1]


def with_broadcast_rows(x):
    return np.broadcast_to(x[:, :1], x.shape)


def to_float64(*arrays):
    return [None if x is None else x.astype(np.float64) for x in arrays]


class Case(NamedTuple):
    x: np.ndarray
    weight: np.ndarray
    residual: np.ndarray | None
    grad: np.ndarray
    window: Window
    z: np.ndarray | None = None  # the reference convolution of `x` with `weight`

    def with_inputs(self, x, weight):
        z = PORTABLE.conv2d(*to_float64(x, weight), self.window)
        return self._replace(x=x, weight=weight, z=z)


@functools.lru_cache(len(EACH_ALGORITHM))
def create_case(layer, layout=as_contiguous):
    """Return random arrays for `layer`. They are read-only, so that any write is an error."""
    rng, (batch_size, height, width, in_channels) = np.random.default_rng(0), layer.shape
    window, out_channels = layer.window, layer.out_channels
    weight_shape = *window.kernel_size, in_channels // window.groups, out_channels
    output_shape = batch_size, *window.get_output_size(height, width), out_channels
    shapes = layer.shape, weight_shape, output_shape, output_shape
    arrays = [layout(rng.standard_normal(shape, np.float32)) for shape in shapes]
    for array in arrays:
        array.flags.writeable = False
    return Case(*arrays, window).with_inputs(*arrays[:2])


def create_norm(channels, training):
    rng = np.random.default_rng(1)
    weight, bias, mean = rng.standard_normal((3, channels), np.float32)
    variance = rng.uniform(20, 80, channels).astype(np.float32)
    return BatchNormParams(weight, bias, mean, variance, training)


def compute_reference_norm(case, norm):
    """Return a float64 copy of `norm`, its pre-activation output for `case`, and its backward."""
    norm = BatchNormParams(*to_float64(*norm[:4]), *norm[4:])
    return norm, *PORTABLE.batch_norm(case.z, norm, *to_float64(case.residual), 1)


def check_convolution(layer, layout=as_contiguous, needs_input_grad=True):
    x, weight, _, grad, window, expected_y = create_case(layer, layout)
    y = CPU.conv2d(x, weight, window)
    grad_x, grad_weight = CPU.conv2d_backward(grad, x, weight, window, needs_input_grad)
    expected = PORTABLE.conv2d_backward(*to_float64(grad, x, weight), window, needs_input_grad)
    assert_close(y, expected_y, what="y")
    assert_close(grad_weight, expected[1], what="weight")
    if needs_input_grad:
        assert_close(grad_x, expected[0], what="x")
    else:
        assert grad_x is None
    assert y.dtype == grad_weight.dtype == np.float32


def check_conv_norm(case, norm, slope, needs_input_grad=True, ratio=0):
    """Compare the output, the running statistics and every gradient with the reference.

    `ratio` is x's mean over its standard deviation. Storing z in float32 loses that factor of
    precision. The weight's gradient multiplies that error by x, and so loses the factor twice.
    """
    (x, weight, residual, grad, window, _), tolerance = case, FLOAT32 + 10 * ratio * EPSILON
    expected_norm, linear, norm_backward = compute_reference_norm(case, norm)
    params = ConvNormParams(weight, window, norm)
    y, backward_fn = CPU.conv_norm(x, params, residual, slope, needs_input_grad)
    assert_close(y, np.maximum(linear, slope * linear), tolerance, "y", abs(linear).max())
    assert_close(norm.running_mean, expected_norm.running_mean, what="running mean")
    assert_close(norm.running_var, expected_norm.running_var, what="running variance")

    # Rounding puts a few values on the other side of zero, so both sides take the CPU's mask.
    grads, expected_grads = backward_fn(grad), norm_backward(grad * np.where(y > 0, 1.0, slope))
    grad_x, grad_weight = PORTABLE.conv2d_backward(
        expected_grads.x, *to_float64(x, weight), window, needs_input_grad
    )
    for name, expected in expected_grads._replace(x=grad_x, weight=grad_weight)._asdict().items():
        actual = getattr(grads, name)
        if expected is None:
            assert actual is None, name
        else:
            floor = np.sqrt(y.size / y.shape[3]) if name in ("norm_weight", "norm_bias") else 0
            extra_tolerance = ratio**2 * EPSILON if name == "weight" else 0
            assert_close(actual, expected, tolerance + extra_tolerance, name, floor)
            assert actual.dtype == y.dtype == np.float32


def check_inference(case, norm, slope):
    _, linear, _ = compute_reference_norm(case, norm)
    params = ConvNormParams(case.weight, case.window, norm)
    y = CPU.conv_norm_inference(case.x, params, case.residual, slope)
    assert_close(y, np.maximum(linear, slope * linear), floor=abs(linear).max())
    assert y.dtype == np.float32


def check_fused(
    layer, mode, slope=0, with_residual=True, layout=as_contiguous, needs_input_grad=True
):
    case, norm = create_case(layer, layout), create_norm(layer.out_channels, mode == "train")
    case = case if with_residual else case._replace(residual=None)
    if mode == "infer":
        check_inference(case, norm, slope)
    else:
        check_conv_norm(case, norm, slope, needs_input_grad)


@pytest.mark.parametrize("name", LAYERS)
def test_convolution_matches_portable_alone_and_fused(name):
    check_convolution(LAYERS[name])
    for mode in MODES:
        check_fused(LAYERS[name], mode)


@pytest.mark.parametrize("name", [name for name in LAYERS if name.startswith("winograd")])
def test_winograd_matches_portable_with_each_2d_transform(name, each_2d_transform):
    check_convolution(LAYERS[name])
    check_fused(LAYERS[name], "train")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("slope", [0, 0.1, 1])
@pytest.mark.parametrize("name", EACH_ALGORITHM)
def test_every_epilogue_matches_portable(name, slope, with_residual, mode):
    check_fused(LAYERS[name], mode, slope, with_residual)


@pytest.mark.parametrize("name", ["first layer", "stem", *STRIPS, *EACH_ALGORITHM])
def test_weights_get_their_gradient_when_the_input_needs_none(name):
    check_convolution(LAYERS[name], needs_input_grad=False)
    check_fused(LAYERS[name], "train", needs_input_grad=False)


@pytest.mark.parametrize("needs_input_grad", [True, False])
@pytest.mark.parametrize("name", ["first layer", *EACH_ALGORITHM])
def test_many_small_chunks_match_portable(name, needs_input_grad, tiny_chunks):
    layer = LAYERS[name]._replace(shape=(11, *LAYERS[name].shape[1:]))
    check_convolution(layer, needs_input_grad=needs_input_grad)
    check_fused(layer, "train", needs_input_grad=needs_input_grad)


@pytest.mark.parametrize(
    "layout", [as_column_major, with_channel_gaps, with_reversed_rows, with_broadcast_rows]
)
@pytest.mark.parametrize("name", EACH_ALGORITHM)
def test_arrays_may_have_any_strides(name, layout):
    check_convolution(LAYERS[name], layout)
    for mode in MODES:
        check_fused(LAYERS[name], mode, layout=layout)


@pytest.mark.parametrize("window", [Window((1, 1)), Window((1, 1), (2, 2))])
@pytest.mark.parametrize("ratio", [9, 13, 100, 1000])
def test_large_mean_loses_no_more_precision_than_float32_storage(ratio, window):
    """A variance from Σz² − (Σz)² would lose the ratio squared, in every result."""
    case = create_case(Layer((16, 16, 16, 8), 8, window))
    case = case.with_inputs(case.x + ratio, np.eye(8, dtype=np.float32)[None, None])
    check_conv_norm(case, create_norm(8, training=True), 0, ratio=ratio)


@pytest.mark.parametrize("contrast", [0.3, 0.05])
def test_first_layer_is_accurate_on_bright_smooth_uncentered_images(contrast):
    """Neighboring pixels are nearly equal, so an edge detector's output is a small difference."""
    case = create_case(Layer((16, 32, 32, 3), 16, Window((3, 3))))._replace(residual=None)
    x = 0.5 + contrast * (case.x[:, :1, :1, :1] + case.x / 20)
    case = case.with_inputs(x, case.weight - case.weight.mean((0, 1)))
    norm = create_norm(16, training=True)
    check_conv_norm(case, norm, 0, needs_input_grad=False, ratio=10 / contrast)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("slope", [0, 0.1])
@pytest.mark.parametrize("name", EACH_ALGORITHM)
def test_zero_norm_weights_and_zero_kernels_still_get_gradients(name, slope, training):
    case, out_channels = create_case(LAYERS[name]), LAYERS[name].out_channels
    norm = create_norm(out_channels, training)
    norm.weight[::2] = norm.bias[::4] = 0
    case = case.with_inputs(case.x, case.weight * (np.arange(out_channels) != 2))
    for residual in case.residual, None:
        check_conv_norm(case._replace(residual=residual), norm, slope)


@pytest.mark.parametrize("name", EACH_ALGORITHM)
def test_nan_reaches_the_output_and_does_not_leak_into_the_next_call(name):
    layer = LAYERS[name]
    case, norm = create_case(layer), create_norm(layer.out_channels, training=True)
    params = ConvNormParams(case.weight, case.window, norm)
    y, backward_fn = CPU.conv_norm(case.x * np.nan, params, None, 0, True)
    assert np.isnan(y).all() and np.isnan(backward_fn(case.grad).weight).all()
    del y, backward_fn
    check_fused(layer, "train")


def test_float64_is_not_rounded_by_a_fast_path():
    case = create_case(LAYERS["winograd, ragged"])
    assert_close(CPU.conv2d(*to_float64(case.x, case.weight), SAME), case.z, 1e-14)


def integer_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def random_layers(height, width, in_channels, windows):
    shapes = st.tuples(st.integers(1, 5), height, width, in_channels)
    return st.builds(Layer, shapes, st.integers(1, 20), windows)


deterministic = settings(max_examples=120, derandomize=True, deadline=None, database=None)
epilogues = st.tuples(st.sampled_from(MODES), st.sampled_from([0, 0.1, 1]), st.booleans())
windows = st.builds(
    Window, integer_pairs(1, 5), integer_pairs(1, 3), integer_pairs(0, 3), integer_pairs(1, 3)
)


@deterministic
@given(
    random_layers(st.integers(3, 90), st.integers(3, 45), st.integers(8, 20), st.just(SAME)),
    epilogues,
    st.sampled_from([0, winograd.MAX_ROW_CHANNELS]),
)
def test_winograd_matches_portable_at_any_size(layer, epilogue, max_row_channels):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "MAX_ROW_CHANNELS", max_row_channels)
        check_convolution(layer)
        check_fused(layer, *epilogue)


@deterministic
@given(
    random_layers(*[st.integers(5, 30)] * 2, st.integers(8, 12), st.just(Window((3, 3)))), epilogues
)
def test_winograd_without_padding_matches_portable_at_any_size(layer, epilogue):
    check_convolution(layer)
    check_fused(layer, *epilogue)


@deterministic
@given(
    random_layers(st.integers(13, 24), st.integers(13, 24), st.integers(2, 9), windows), epilogues
)
def test_any_geometry_matches_portable(layer, epilogue):
    check_convolution(layer)
    # With a few values per channel, a norm's gradient cancels to nothing but rounding.
    assume(layer.shape[0] * np.prod(layer.window.get_output_size(*layer.shape[1:3])) >= 8)
    check_fused(layer, *epilogue)


@deterministic
@given(
    shape=st.tuples(st.sampled_from([1, 4, 40]), *[st.integers(13, 20)] * 2, st.integers(6, 9)),
    window=st.builds(Window, integer_pairs(1, 7), integer_pairs(1, 3), integer_pairs(0, 3))
    | st.builds(
        Window, integer_pairs(1, 4), st.just((1, 1)), integer_pairs(0, 4), integer_pairs(1, 4)
    ),
    chunk_size=st.sampled_from([20_000, 1 << 23]),
    max_cost=st.sampled_from([0, 100, 100]),
)
def test_wide_layer_matches_portable_at_any_geometry(shape, window, chunk_size, max_cost):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conv, "is_wide_layer", lambda *layer: True)
        patch.setattr(conv, "WIDE_CHUNK_SIZE", chunk_size)  # or the batch is one chunk
        patch.setattr(channel_blocks, "MAX_TOOM_COOK_COST", max_cost)
        check_convolution(Layer(shape, 7, window))
        if shape[0] == 4:
            check_fused(Layer(shape, 7, window), "train")
