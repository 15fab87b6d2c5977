import numpy as np
import pytest

from scratchnet.backends import Window
from scratchnet.backends.cuda import batch_norm
from scratchnet.backends.types import SAME_3X3, BatchNormParams, ConvNormParams
from tests.backends.cuda.reference import (
    PORTABLE,
    assert_close,
    draw_integers,
    draw_normal,
    to_float64,
    upload,
)


def draw_norm_arrays(rng, channels):
    weight, bias, mean, std = draw_normal(rng, (4, channels))
    return weight, bias, mean, std**2 + 0.5


def check_batch_norm(gpu, x, *, training=True, negative_slope=0, residual_dtype=None):
    rng = np.random.default_rng(1)
    arrays, grad = draw_norm_arrays(rng, x.shape[-1]), draw_normal(rng, x.shape, x.dtype)
    residual = residual_dtype and draw_normal(rng, x.shape, np.float16).astype(residual_dtype)
    norm, reference_norm = (
        BatchNormParams(*fields, training, 0.2)
        for fields in (upload(gpu, *arrays), to_float64(*arrays))
    )

    expected, reference_backward_fn = PORTABLE.batch_norm(
        *to_float64(x), reference_norm, *to_float64(residual), negative_slope
    )
    y, backward_fn = gpu.batch_norm(*upload(gpu, x), norm, *upload(gpu, residual), negative_slope)
    assert_close(gpu, y, expected, x.dtype)
    assert_close(gpu, norm.running_mean, reference_norm.running_mean, np.float32)
    assert_close(gpu, norm.running_var, reference_norm.running_var, np.float32)

    expected_grads, actual = (
        reference_backward_fn(*to_float64(grad)),
        backward_fn(*upload(gpu, grad)),
    )
    assert_close(gpu, actual.x, expected_grads.x, x.dtype)
    assert_close(gpu, actual.norm_weight, expected_grads.norm_weight, np.float32)
    assert_close(gpu, actual.norm_bias, expected_grads.norm_bias, np.float32)
    if residual is None:
        assert actual.residual is None
    else:
        assert_close(gpu, actual.residual, expected_grads.residual, residual_dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "shape", [(3, 5, 7, 3), (1, 9, 9, 43), (4, 16, 16, 24), (2, 3, 3, 264), (2500, 1), (6, 8)]
)
def test_batch_norm_and_its_gradients_match_the_portable_ones(gpu, shape, dtype):
    check_batch_norm(
        gpu, 2 * draw_normal(np.random.default_rng(0), shape, dtype) + 1, residual_dtype=dtype
    )


@pytest.mark.parametrize("residual_dtype", [None, np.float16, np.float32])
@pytest.mark.parametrize("negative_slope", [0, 0.125, 1])
@pytest.mark.parametrize("training", [True, False])
def test_every_mode_activation_and_residual_matches(gpu, training, negative_slope, residual_dtype):
    x = draw_normal(np.random.default_rng(0), (2, 5, 5, 16), np.float16)
    check_batch_norm(
        gpu, x, training=training, negative_slope=negative_slope, residual_dtype=residual_dtype
    )


def test_blocks_take_more_rows_once_the_grid_is_full(gpu, monkeypatch):
    monkeypatch.setattr(batch_norm, "MAX_BLOCKS", 3)
    check_batch_norm(gpu, draw_normal(np.random.default_rng(0), (700, 43)))


def test_variance_survives_a_mean_far_larger_than_the_deviation(gpu):
    x = draw_normal(np.random.default_rng(0), (1000, 8)) + 3000
    norm = BatchNormParams(*upload(gpu, *np.ones((4, 8), np.float32)), training=True, momentum=1)
    gpu.batch_norm(gpu.asarray(x), norm, None, 1)
    assert_close(gpu, norm.running_var, x.var(0, np.float64, ddof=1), np.float32)


def test_an_infinite_input_is_not_hidden_by_relu(gpu):
    x = np.ones((4, 8), np.float16)
    x[2, 5] = np.inf
    norm = BatchNormParams(*upload(gpu, *np.ones((4, 8), np.float32)), training=True)
    y = gpu.to_host(gpu.batch_norm(gpu.asarray(x), norm, None, 0)[0])
    assert np.isnan(y).sum(0).tolist() == [0, 0, 0, 0, 0, 4, 0, 0]


@pytest.mark.parametrize("needs_input_grad", [True, False])
def test_fused_convolution_and_norm_equal_their_parts(gpu, needs_input_grad):
    # Over 128 pixels, integers have exact statistics in whatever order they are summed.
    rng, window = np.random.default_rng(0), Window((3, 3), padding=(1, 1))
    x, weight = upload(gpu, draw_integers(rng, (2, 8, 8, 3)), draw_integers(rng, (3, 3, 3, 24)))
    residual, grad = upload(gpu, *draw_normal(rng, (2, 2, 8, 8, 24), np.float16))
    norm = BatchNormParams(*upload(gpu, *draw_norm_arrays(rng, 24)), training=True)

    layer = ConvNormParams(weight, window, norm)
    y, backward_fn = gpu.conv_norm(x, layer, residual, 0, needs_input_grad)
    expected, norm_backward_fn = gpu.batch_norm(gpu.conv2d(x, weight, window), norm, residual, 0)
    inner = norm_backward_fn(grad)
    x_grad, weight_grad = gpu.conv2d_backward(inner.x, x, weight, window, needs_input_grad)
    parts = expected, *inner._replace(x=x_grad, weight=weight_grad)
    assert (x_grad is not None) == needs_input_grad
    for fused, part in zip((y, *backward_fn(grad)), parts, strict=True):
        assert (fused is part is None) or gpu.to_host(fused == part).all()


RAGGED_LAYERS = [
    ((1, 5, 7, 3), 43),
    ((3, 9, 9, 43), 3),
    ((5, 7, 7, 8), 136),
    ((1, 1, 1, 8), 8),
    ((3, 9, 11, 16), 40),
]


@pytest.mark.parametrize(("shape", "out_channels"), RAGGED_LAYERS)
def test_the_epilogue_computes_the_statistics_of_ragged_maps(gpu, shape, out_channels):
    rng, window = np.random.default_rng(0), Window((3, 3), padding=(1, 1))
    x, weight = draw_integers(rng, shape) + 1, draw_integers(rng, (3, 3, shape[3], out_channels))
    arrays = draw_norm_arrays(rng, out_channels)
    norm, reference_norm = (
        BatchNormParams(*fields, True, 1) for fields in (upload(gpu, *arrays), to_float64(*arrays))
    )
    gpu_x, gpu_weight = upload(gpu, x, weight)
    gpu.conv_norm(gpu_x, ConvNormParams(gpu_weight, window, norm), None, 0, False)
    x, weight = to_float64(x, weight)
    PORTABLE.conv_norm(x, ConvNormParams(weight, window, reference_norm), None, 0, False)
    assert_close(gpu, norm.running_mean, reference_norm.running_mean, np.float32)
    assert_close(gpu, norm.running_var, reference_norm.running_var, np.float32)


@pytest.mark.parametrize(("negative_slope", "has_residual"), [(0, True), (0.125, False), (1, True)])
@pytest.mark.parametrize(("shape", "out_channels"), RAGGED_LAYERS)
def test_inference_folds_norm_residual_and_activation_into_the_epilogue(
    gpu, shape, out_channels, negative_slope, has_residual
):
    rng, window = np.random.default_rng(0), Window((3, 3), padding=(1, 1))
    x, weight = draw_integers(rng, shape), draw_integers(rng, (3, 3, shape[3], out_channels))
    residual = draw_normal(rng, (*shape[:3], out_channels), np.float16) if has_residual else None

    def infer(backend, convert):
        norm = BatchNormParams(
            *convert(*draw_norm_arrays(np.random.default_rng(1), out_channels)), training=False
        )
        inputs, kernel, skip = convert(x, weight, residual)
        layer = ConvNormParams(kernel, window, norm)
        return backend.conv_norm_inference(inputs, layer, skip, negative_slope)

    actual = infer(gpu, lambda *arrays: upload(gpu, *arrays))
    assert_close(gpu, actual, infer(PORTABLE, to_float64), np.float16)


@pytest.mark.parametrize("out_channels", [24, 20])
def test_a_folded_layer_adds_a_skip_after_its_activation(gpu, out_channels):
    rng = np.random.default_rng(0)
    x, weight = draw_integers(rng, (2, 7, 9, 16)), draw_integers(rng, (3, 3, 16, out_channels))
    skip, ones = (
        draw_integers(rng, (2, 7, 9, out_channels), np.float16),
        np.ones(out_channels, np.float32),
    )

    def infer(backend, convert):
        norm = BatchNormParams(*convert(ones, ones, ones, ones), training=False, eps=3)
        run = backend.fold_conv_norm_with_skip(
            ConvNormParams(*convert(weight), SAME_3X3, norm), negative_slope=0.25
        )
        return run(*convert(x, skip))

    actual = infer(gpu, lambda *arrays: upload(gpu, *arrays))
    assert_close(gpu, actual, infer(PORTABLE, to_float64), np.float16)
