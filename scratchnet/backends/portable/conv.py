"""Reference CNN layers: convolution, pooling, batch norm, residual blocks and attention gates.

A tap is one position in the kernel. The input pixels that it reads form a strided view, so a
convolution is a sum of matrix products over the taps, and a pool is a reduction over them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from scratchnet.backends.portable.base import BaseOps
from scratchnet.backends.types import (
    POOL_2X2,
    Array,
    BackwardFn,
    BatchNormParams,
    BlockBackwardFn,
    ConvNormParams,
    GateBackwardFn,
    InferenceFn,
    NormBackwardFn,
    NormGradients,
    Pair,
    ParameterGradients,
    PoolKind,
    Shape,
    Window,
)


class ConvOps(BaseOps):
    """Layers on images [N, H, W, C]. A returned function is the layer's backward function."""

    def _gather_taps(self, x: Array, window: Window, pad_value: float = 0) -> list[Array]:
        """Return the view [N, H_out, W_out, C] that each tap reads, in row-major order."""
        padded = x
        if any(window.padding):
            padded = self.xp.full(_get_padded_shape(x.shape, window), pad_value, x.dtype)
            padded[_get_interior_slices(x.shape, window)] = x
        return [padded[index] for index in _iterate_tap_slices(x.shape, window)]

    def _scatter_taps(
        self, taps: Iterable[Array], shape: Shape, window: Window, like: Array
    ) -> Array:
        """Add `taps` into zeros of `shape` and `like`'s dtype: the adjoint of `_gather_taps`."""
        padded = self.xp.zeros(_get_padded_shape(shape, window), like.dtype)
        for index, tap in zip(_iterate_tap_slices(shape, window), taps, strict=True):
            padded[index] += tap
        return self.xp.ascontiguousarray(padded[_get_interior_slices(shape, window)])

    def extract_patches(self, x: Array, window: Window) -> Array:
        """Return the patches [N, H_out · W_out, C · kH · kW] of `x`, padded with zeros."""
        taps = self._gather_taps(x, window)
        patches = self.xp.empty((*taps[0].shape, len(taps)), x.dtype)
        for index, tap in enumerate(taps):
            self.copy_into(patches[..., index], tap)
        return patches.reshape(len(x), -1, x.shape[3] * len(taps))

    def sum_patches(self, patches: Array, window: Window, size: Pair) -> Array:
        """Add `patches` into images of `size`: the adjoint of `extract_patches`."""
        area, batch_size = math.prod(window.kernel_size), len(patches)
        patches = patches.reshape(batch_size, *window.get_output_size(*size), -1, area)
        taps = (patches[..., index] for index in range(area))
        return self._scatter_taps(taps, (batch_size, *size, patches.shape[3]), window, patches)

    def conv2d(self, x: Array, weight: Array, window: Window, bias: Array | None = None) -> Array:
        """Convolve `x` [N, H, W, C] with `weight` [kH, kW, C / groups, K], and add `bias` [K]."""
        taps, groups = self._gather_taps(x, window), window.groups
        y = sum(
            _split_groups(tap, groups) @ _split_groups(matrix, groups)
            for tap, matrix in zip(taps, weight.reshape(-1, *weight.shape[2:]), strict=True)
        )
        y = _merge_groups(y).reshape(*taps[0].shape[:3], weight.shape[3])
        return y if bias is None else y + bias

    def conv2d_backward(
        self, grad: Array, x: Array, weight: Array, window: Window, needs_input_grad: bool
    ) -> tuple[Array | None, Array]:
        """Return the gradients of `x` (None unless `needs_input_grad`) and `weight`."""
        taps, groups = self._gather_taps(x, window), window.groups
        grad = _split_groups(grad, groups)
        grad_weight = self.xp.stack(
            [_merge_groups(_split_groups(tap, groups).swapaxes(1, 2) @ grad) for tap in taps]
        ).reshape(weight.shape)
        if not needs_input_grad:
            return None, grad_weight
        matrices = (_split_groups(w, groups) for w in weight.reshape(-1, *weight.shape[2:]))
        grads = (_merge_groups(grad @ w.swapaxes(1, 2)).reshape(taps[0].shape) for w in matrices)
        return self._scatter_taps(grads, x.shape, window, like=x), grad_weight

    def conv_transpose2d(
        self, x: Array, weight: Array, window: Window, size: Pair, bias: Array | None = None
    ) -> Array:
        """Apply the adjoint of `conv2d` to `x` [N, H, W, C], and add `bias` [K].

        `weight` is [kH, kW, K / groups, C], and `size` the output's (height, width).

        The output pixels of one *phase*, such as those in even rows and odd columns, all meet the
        same taps. So one `conv2d` at stride 1 computes each phase as more channels, which are then
        interleaved (sub-pixel convolution).
        """
        geometry = window.kernel_size, window.stride, window.padding, window.dilation
        rows, columns = map(_split_phases, x.shape[1:3], size, *geometry)
        phase_window = Window(
            (rows.tap_count, columns.tap_count), (1, 1), (rows.padding, columns.padding),
            (rows.dilation, columns.dilation), window.groups,
        )  # fmt: skip
        # The taps are padded to whole strides, flipped, and regrouped by phase.
        height, width = rows.tap_count * window.stride[0], columns.tap_count * window.stride[1]
        kernel = self.xp.zeros((height, width, *weight.shape[2:]), weight.dtype)
        self.copy_into(kernel[rows.taps, columns.taps], weight)
        kernel = kernel.reshape(
            rows.tap_count, window.stride[0], columns.tap_count, window.stride[1], weight.shape[2],
            window.groups, -1,
        )[::-1, :, ::-1].transpose(0, 2, 6, 5, 1, 3, 4)  # fmt: skip
        kernel = self.xp.ascontiguousarray(kernel).reshape(*kernel.shape[:3], -1)
        phases = self.conv2d(x, kernel, phase_window)
        phases = phases.reshape(*phases.shape[:3], window.groups, *window.stride, -1)
        return self.interleave_phases(phases, (rows.start, columns.start), size, bias)

    def interleave_phases(
        self, phases: Array, start: Pair, size: Pair, bias: Array | None
    ) -> Array:
        """Arrange `phases` [N, H, W, groups, sH, sW, K / groups] as [N, H · sH, W · sW, K].

        Return the crop of `size` at `start`, plus `bias` [K].
        """
        batch_size, height, width, _, stride_y, stride_x, _ = phases.shape
        shape = batch_size, height * stride_y, width * stride_x, -1
        y = self.reshape(phases.transpose(0, 1, 4, 2, 5, 3, 6), shape)
        y = y[:, start[0] : start[0] + size[0], start[1] : start[1] + size[1]]
        return y if bias is None else self.add(y, self.cast(bias, y.dtype))

    def max_pool2d(self, x: Array, window: Window) -> tuple[Array, BackwardFn]:
        """Max-pool `x`, padded with −∞. Of equal maxima, the first tap gets the gradient."""
        taps = self._gather_taps(x, window, pad_value=-math.inf)
        y = functools.reduce(self.xp.maximum, taps)

        def backward_fn(grad: Array) -> Array:
            grad_taps = []
            for tap in taps:
                grad_taps.append(grad * (tap == y))
                grad = grad * (tap != y)
            return self._scatter_taps(grad_taps, x.shape, window, like=grad)

        return y, backward_fn

    def avg_pool2d(self, x: Array, window: Window) -> tuple[Array, BackwardFn]:
        """Average-pool `x`. Zero padding is included in each average."""
        area, shape = math.prod(window.kernel_size), x.shape

        def backward_fn(grad: Array) -> Array:
            return self._scatter_taps([grad / area] * area, shape, window, like=grad)

        return functools.reduce(self.xp.add, self._gather_taps(x, window)) / area, backward_fn

    def upsample(self, x: Array, factor: int) -> Array:
        """Enlarge `x` by `factor` in height and width, with nearest-neighbor interpolation."""
        return x.repeat(factor, 1).repeat(factor, 2)

    def upsample_backward(self, grad: Array, factor: int) -> Array:
        """Return the gradient of `upsample`'s input: sums of `factor` × `factor` blocks."""
        return self.avg_pool2d(grad, Window.create_non_overlapping(factor))[0] * factor**2

    def batch_norm(
        self, x: Array, norm: BatchNormParams, residual: Array | None, negative_slope: float
    ) -> tuple[Array, NormBackwardFn]:
        """Compute leaky_relu(weight · (x − mean) / std + bias + residual) for `x` [..., C].

        If `norm.training`, its running statistics are updated in place.
        """
        axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
        if norm.training:
            mean, variance = x.mean(axes), x.var(axes)
            norm.update_running_stats(mean, variance, count)
        else:
            mean, variance = norm.running_mean, norm.running_var
        std = self.xp.sqrt(variance + norm.eps)
        x_hat = (x - mean) / std
        y = x_hat * norm.weight + norm.bias
        y = self.leaky_relu(y if residual is None else y + residual, negative_slope)
        has_residual = residual is not None

        def backward_fn(grad: Array) -> NormGradients:
            grad = self.leaky_relu_backward(grad, y, negative_slope)
            grad_weight, grad_bias = (grad * x_hat).sum(axes), grad.sum(axes)
            # In training, the gradient also flows through the batch's mean and variance.
            total = grad - (grad_bias + x_hat * grad_weight) / count if norm.training else grad
            grad_x = total * (norm.weight / std)
            return NormGradients(grad_x, grad_weight, grad_bias, grad if has_residual else None)

        return y, backward_fn

    def conv_norm(
        self,
        x: Array,
        layer: ConvNormParams,
        residual: Array | None,
        negative_slope: float,
        needs_input_grad: bool,
    ) -> tuple[Array, NormBackwardFn]:
        """Apply `conv2d`, then `batch_norm`. `x`'s gradient is None unless `needs_input_grad`."""
        weight, window, norm = layer
        z = self.conv2d(x, weight, window)
        y, norm_backward = self.batch_norm(z, norm, residual, negative_slope)

        def backward_fn(grad: Array) -> NormGradients:
            grads = norm_backward(grad)
            grad_x, grad_weight = self.conv2d_backward(grads.x, x, weight, window, needs_input_grad)
            return grads._replace(x=grad_x, weight=grad_weight)

        return y, backward_fn

    def conv_norm_inference(
        self, x: Array, layer: ConvNormParams, residual: Array | None, negative_slope: float
    ) -> Array:
        """Return `conv_norm`'s output if `layer.norm` is not training, and so may be folded."""
        return self.conv_norm(x, layer, residual, negative_slope, False)[0]

    def fold_conv_norm(self, layer: ConvNormParams, negative_slope: float) -> InferenceFn:
        """Return `conv_norm_inference` for constant weights, which may be transformed once."""
        return self._bind_conv_norm(layer, negative_slope)

    def fold_conv_norm_with_skip(self, layer: ConvNormParams, negative_slope: float) -> InferenceFn:
        """Like `fold_conv_norm`, but add the residual after the activation, as Darknet does."""
        return self._with_skip(self.fold_conv_norm(layer, negative_slope))

    def _with_skip(self, run: InferenceFn) -> InferenceFn:
        """Return a function of (x, skip) that adds `skip`, if any, to `run`'s output."""
        return lambda x, skip: run(x, None) if skip is None else self.add(run(x, None), skip)

    def _bind_conv_norm(self, layer: ConvNormParams, negative_slope: float) -> InferenceFn:
        """Return `conv_norm_inference` of `layer`, as a function of (x, residual)."""
        return lambda x, residual: self.conv_norm_inference(x, layer, residual, negative_slope)

    def residual_block(
        self, x: Array, layers: Sequence[ConvNormParams], pool: PoolKind, needs_input_grad: bool
    ) -> tuple[Array, BlockBackwardFn]:
        """Compute pool(relu(second(relu(first(x))) + shortcut(x))).

        `layers` are the first, the second and, unless it is the identity, the shortcut. The
        backward function returns `x`'s gradient (None unless `needs_input_grad`) and each layer's.
        """
        hidden, first_backward = self.conv_norm(x, layers[0], None, 0, needs_input_grad)
        skip, shortcut_backward = x, None
        if len(layers) == 3:
            skip, shortcut_backward = self.conv_norm(x, layers[2], None, 1, needs_input_grad)
        y, second_backward = self.conv_norm(hidden, layers[1], skip, 0, needs_input_grad=True)
        y, pool_backward = self._pool_2x2(y, pool)

        def backward_fn(grad: Array) -> tuple[Array | None, list[ParameterGradients]]:
            second = second_backward(pool_backward(grad))
            grads, grad_skip = [first_backward(second.x), second], second.residual
            if shortcut_backward:
                grads.append(shortcut_backward(second.residual))
                grad_skip = grads[2].x
            grad_x = self.add_gradients(grads[0].x, grad_skip) if needs_input_grad else None
            return grad_x, [ParameterGradients(g.weight, g.norm_weight, g.norm_bias) for g in grads]

        return y, backward_fn

    def residual_block_inference(
        self, x: Array, layers: Sequence[ConvNormParams], pool: PoolKind
    ) -> Array:
        """Return `residual_block`'s output for norms that are not training."""
        return self._compose_block(layers, pool, self._bind_conv_norm)(x)

    def fold_residual_block(
        self, layers: Sequence[ConvNormParams], pool: PoolKind
    ) -> Callable[[Array], Array]:
        """Return `residual_block_inference` for constant weights, which may be transformed once."""
        return self._compose_block(layers, pool, self.fold_conv_norm)

    def _compose_block(
        self, layers: Sequence[ConvNormParams], pool: PoolKind, prepare: Callable[..., InferenceFn]
    ) -> Callable[[Array], Array]:
        """Return a residual block's inference, built from `prepare(layer, negative_slope)`."""
        first, second, *shortcut = map(prepare, layers, (0, 0, 1))

        def run_block(x: Array) -> Array:
            hidden, skip = first(x, None), shortcut[0](x, None) if shortcut else x
            return self._pool_2x2(second(hidden, skip), pool)[0]

        return run_block

    def _pool_2x2(self, x: Array, pool: PoolKind) -> tuple[Array, BackwardFn]:
        """Apply a 2×2 pool at stride 2, or the identity if `pool` is None."""
        if pool is None:
            return x, lambda grad: grad
        return (self.max_pool2d if pool == "max" else self.avg_pool2d)(x, POOL_2X2)

    def global_pool(self, x: Array, with_maximum: bool) -> tuple[Array, BackwardFn]:
        """Reduce `x` [outer, length, inner] over `length`: the squeeze of squeeze-and-excitation.

        Return means [outer, 1, inner] or, `with_maximum`, means and maxima [outer, 2, inner].
        Channel attention passes [N, H · W, C], and spatial attention [N · H · W, C, 1].
        """
        shape, mean = x.shape, x.mean(1, keepdims=True)
        if not with_maximum:
            return mean, lambda grad: self.xp.broadcast_to(grad / shape[1], shape)
        maximum = x.max(1, keepdims=True)

        def backward_fn(grad: Array) -> Array:
            grad_x = (x == maximum).astype(grad.dtype)  # equal maxima split the gradient
            grad_x *= grad[:, 1:] / grad_x.sum(1, keepdims=True)
            return grad_x + grad[:, :1] / shape[1]

        return self.xp.concatenate([mean, maximum], 1), backward_fn

    def sigmoid_gate(
        self, x: Array, logits: Array, residual: Array | None
    ) -> tuple[Array, GateBackwardFn]:
        """Scale `x` [outer, length, inner] by the sigmoid of `logits` [outer, 1, inner].

        With a `residual`, add it and apply ReLU.
        """
        gate, negative_slope = self.sigmoid(logits), 1 if residual is None else 0
        y = self.leaky_relu(x * gate if residual is None else x * gate + residual, negative_slope)

        def backward_fn(grad: Array) -> tuple[Array, Array, Array]:
            grad = self.leaky_relu_backward(grad, y, negative_slope)
            derivative = gate * self.sigmoid(-logits)  # 1 − gate loses its precision near 1
            return grad * gate, (grad * x).sum(1, keepdims=True) * derivative, grad

        return y, backward_fn


class _PhaseAxis(NamedTuple):
    """One axis of the stride-1 convolution that computes the phases of a transposed one."""

    tap_count: int
    padding: int
    dilation: int
    taps: slice  # the original taps, among the `tap_count` · stride of all phases
    start: int  # of the result, among the interleaved phases


def _split_phases(
    length: int, output_length: int, kernel_size: int, stride: int, padding: int, dilation: int
) -> _PhaseAxis:
    """Return the phases' geometry for a transposed convolution from `length` to `output_length`."""
    spacing, dilation = (dilation, 1) if stride > 1 else (1, dilation)
    span = (kernel_size - 1) * spacing + 1
    tap_count = -(-span // stride)
    reach = (tap_count - 1) * dilation  # the padding that would give every output of every tap
    first, last = padding // stride, (padding + output_length - 1) // stride
    phase_padding = max(reach - first, last + 1 - length, 0)
    start = padding - (reach - phase_padding) * stride
    return _PhaseAxis(tap_count, phase_padding, dilation, slice(0, span, spacing), start)


def _get_padded_shape(shape: Shape, window: Window) -> Shape:
    batch_size, height, width, channels = shape
    return batch_size, height + 2 * window.padding[0], width + 2 * window.padding[1], channels


def _get_interior_slices(shape: Shape, window: Window) -> tuple[slice, ...]:
    """Return the index of images of `shape` within their padded copy."""
    top, left = window.padding
    return slice(None), slice(top, top + shape[1]), slice(left, left + shape[2])


def _iterate_tap_slices(shape: Shape, window: Window) -> Iterator[tuple[slice, ...]]:
    """Yield each tap's index into the padded copy of images of `shape`, in row-major order."""
    axes = window.get_output_size(*shape[1:3]), window.kernel_size, window.stride, window.dilation
    slices = (
        [slice(i * dilation, i * dilation + (count - 1) * stride + 1, stride) for i in range(size)]
        for count, size, stride, dilation in zip(*axes, strict=True)
    )
    return itertools.product([slice(None)], *slices)


def _split_groups(x: Array, groups: int) -> Array:
    """View `x` [..., C] as [groups, rows, C / groups]."""
    return x.reshape(-1, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _merge_groups(x: Array) -> Array:
    """Reshape `x` [groups, rows, C / groups] to [rows, C]."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1)
