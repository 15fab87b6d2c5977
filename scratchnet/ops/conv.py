"""2D convolution: transposed, alone, and fused with batch norm, a residual and leaky ReLU."""

import math
import operator
from collections.abc import Callable, Sequence

from scratchnet.autograd import Function
from scratchnet.backends import Array, Shape, Window
from scratchnet.backends.types import (
    BatchNormParams,
    ConvNormParams,
    InferenceFn,
    Pair,
    PoolKind,
    evaluate_gradient,
)
from scratchnet.ops.activation import check_negative_slope
from scratchnet.ops.linear import check_bias
from scratchnet.ops.normalization import check_num_features

MAX_OUTPUT_POSITIONS = 2**31  # height · width of one image's feature map


class _Convolution(Function):
    """The base of operations with one convolution, whose `forward` saves its `weight`."""

    weight: Array

    def count_flops(self, output: Array) -> int:
        return int(2 * output.size * math.prod(self.weight.shape[:3]))


class Conv2d(_Convolution):
    """Cross-correlate x [N, H, W, C] with weight [height, width, C / groups, K]; add bias [K]."""

    autocasts = is_lazy = True

    def __init__(self, window: Window) -> None:
        self.window = window

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        _check_conv_shapes(x, weight, self.window)
        check_bias(bias, weight)
        self.x, self.weight = x, weight
        return self.backend.conv2d(x, weight, self.window, bias)

    def backward(self, grad: Array) -> tuple[Array | None, Array, Array]:
        grad = evaluate_gradient(grad)
        arguments = grad, self.x, self.weight, self.window, self.needs_input_grad[0]
        return *self.backend.conv2d_backward(*arguments), grad


class ConvTranspose2d(Function):
    """The adjoint of `Conv2d` over `window`, on x [N, H, W, C], plus bias [K].

    weight is [height, width, K / groups, C]. A strided convolution maps several sizes to H × W, and
    the output's size is the smallest of them plus `output_padding`.
    """

    autocasts = is_lazy = True

    def __init__(self, window: Window, output_padding: Pair) -> None:
        if not all(
            0 <= p < stride for p, stride in zip(output_padding, window.stride, strict=True)
        ):
            raise ValueError(f"expected 0 <= {output_padding=} < stride={window.stride}")
        self.window, self.output_padding = window, output_padding

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        check_images(x)
        window = self.window
        if weight.shape[3:] != x.shape[3:] or x.shape[3] % window.groups:
            raise ValueError(
                "expected images [N, H, W, C] and weight [height, width, K / groups, C], "
                f"got {x.shape} and {weight.shape} with groups={window.groups}"
            )
        if bias is not None and bias.shape != (shape := (weight.shape[2] * window.groups,)):
            raise ValueError(f"expected bias.shape == {shape}, got {bias.shape}")
        axes = x.shape[1:3], window.kernel_size, window.stride, window.padding, window.dilation
        rows, columns = map(operator.add, map(get_transposed_length, *axes), self.output_padding)
        if min(rows, columns) < 1 or rows * columns > MAX_OUTPUT_POSITIONS:
            raise ValueError(f"{window} transposed maps {x.shape[1:3]} to {(rows, columns)}")
        self.x, self.weight = x, weight
        return self.backend.conv_transpose2d(x, weight, window, (rows, columns), bias)

    def backward(self, grad: Array) -> tuple[Array | None, Array | None, Array]:
        """Run the convolution on `grad`. As its output's gradient, x gives the weight's."""
        backend, grad, grad_weight = self.backend, evaluate_gradient(grad), None
        if self.needs_input_grad[1]:
            _, grad_weight = backend.conv2d_backward(self.x, grad, self.weight, self.window, False)
        grad_x = (
            backend.conv2d(grad, self.weight, self.window) if self.needs_input_grad[0] else None
        )
        return grad_x, grad_weight, grad

    def count_flops(self, output: Array) -> int:
        return int(2 * self.x.size * math.prod(self.weight.shape[:3]))


def get_transposed_length(
    length: int, kernel_size: int, stride: int, padding: int, dilation: int
) -> int:
    """Return the smallest length that a convolution maps to `length`."""
    return (length - 1) * stride + (kernel_size - 1) * dilation + 1 - 2 * padding


class ConvNorm(_Convolution):
    """leaky_relu(batch_norm(conv2d(x, weight)) + residual), fused."""

    autocasts = is_lazy = True

    def __init__(self, window: Window, norm: BatchNormParams, negative_slope: float) -> None:
        check_negative_slope(negative_slope)
        self.window, self.norm, self.negative_slope = window, norm, negative_slope

    def forward(
        self, x: Array, weight: Array, norm_weight: Array, norm_bias: Array, residual: Array | None
    ) -> Array:
        _check_conv_shapes(x, weight, self.window, residual)
        check_num_features(weight.shape[3], norm_weight)
        self.weight, needs_grad = weight, self.needs_input_grad
        arguments = x, ConvNormParams(weight, self.window, self.norm), residual, self.negative_slope
        if not (self.norm.training or any(needs_grad)):
            return self.backend.conv_norm_inference(*arguments)
        y, self.backward_fn = self.backend.conv_norm(*arguments, needs_input_grad=needs_grad[0])
        return y

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        grads = self.backward_fn(grad)
        return grads.x, grads.weight, grads.norm_weight, grads.norm_bias, grads.residual


class FoldedConvNorm(_Convolution):
    """An inference-only `ConvNorm`. `Backend.fold_conv_norm` made `run` from the input `weight`."""

    def __init__(self, window: Window, run: InferenceFn) -> None:
        self.window, self.run = window, run

    def forward(self, x: Array, weight: Array, residual: Array | None) -> Array:
        _check_no_gradient(self.needs_input_grad)
        _check_conv_shapes(x, weight, self.window, residual)
        self.weight = weight
        return self.run(x, residual)


class ResidualBlock(Function):
    """pool(relu(second(relu(first(x))) + shortcut(x))), fused.

    The inputs after x are the weight, norm weight and norm bias of each of `layers`.
    """

    autocasts = is_lazy = True

    def __init__(self, layers: Sequence[ConvNormParams], pool: PoolKind) -> None:
        self.layers, self.pool = layers, pool

    def forward(self, x: Array, *parameters: Array) -> Array:
        layers, needs_grad = self.layers, self.needs_input_grad
        _check_conv_shapes(x, layers[0].weight, layers[0].window)
        self.input_shape = x.shape
        if not (any(layer.norm.training for layer in layers) or any(needs_grad)):
            return self.backend.residual_block_inference(x, layers, self.pool)
        y, self.backward_fn = self.backend.residual_block(x, layers, self.pool, needs_grad[0])
        return y

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        grad_x, layer_grads = self.backward_fn(grad)
        return grad_x, *(grad for grads in layer_grads for grad in grads)

    def count_flops(self, output: Array) -> int:
        return _count_block_flops(self.input_shape, self.layers)


class FoldedBlock(Function):
    """An inference-only `ResidualBlock`, whose `run` is from `Backend.fold_residual_block`.

    The input `weight` is that of the first layer.
    """

    def __init__(self, layers: Sequence[ConvNormParams], run: Callable[[Array], Array]) -> None:
        self.layers, self.run = layers, run

    def forward(self, x: Array, weight: Array) -> Array:
        _check_no_gradient(self.needs_input_grad)
        _check_conv_shapes(x, weight, self.layers[0].window)
        self.input_shape = x.shape
        return self.run(x)

    def count_flops(self, output: Array) -> int:
        return _count_block_flops(self.input_shape, self.layers)


def _count_block_flops(input_shape: Shape, layers: Sequence[ConvNormParams]) -> int:
    """Count the FLOPs of a residual block's convolutions, which all have one output size."""
    pixel_count = input_shape[0] * math.prod(layers[0].window.get_output_size(*input_shape[1:3]))
    return 2 * pixel_count * sum(int(layer.weight.size) for layer in layers)


def _check_no_gradient(needs_input_grad: Sequence[bool]) -> None:
    """Raise RuntimeError if any input of a folded operation requires a gradient."""
    if any(needs_input_grad):
        raise RuntimeError("a folded network has no gradients: use the original network")


def check_images(x: Array) -> None:
    """Raise ValueError unless `x` is a non-empty floating-point batch [N, H, W, C]."""
    if x.ndim != 4 or x.size == 0 or x.dtype.kind != "f":
        raise ValueError(f"expected float images [N, H, W, C], got {x.dtype} of shape {x.shape}")


def _check_conv_shapes(
    x: Array, weight: Array, window: Window, residual: Array | None = None
) -> None:
    """Raise ValueError unless `x` fits `weight` and `window`, and `residual` fits the output."""
    check_images(x)
    if x.shape[3] != weight.shape[2] * window.groups or weight.shape[3] % window.groups:
        raise ValueError(
            "expected images [N, H, W, C] and weight [height, width, C / groups, K], "
            f"got {x.shape} and {weight.shape} with groups={window.groups}"
        )
    if math.prod(size := window.get_output_size(*x.shape[1:3])) > MAX_OUTPUT_POSITIONS:
        raise ValueError(f"a feature map of {size} has over {MAX_OUTPUT_POSITIONS:,} positions")
    if residual is not None and residual.shape != (shape := (len(x), *size, weight.shape[3])):
        raise ValueError(f"expected residual.shape == {shape}, got {residual.shape}")
