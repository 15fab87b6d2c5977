"""Batch norm, fused with its convolution, residual, activation and pool (kernels/batch_norm.cu)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda.conv import ConvMixin, DenseConvolution, InputGradient
from scratchnet.backends.cuda.conv_plan import MAX_NORMALIZED_CHANNELS, plan_halo
from scratchnet.backends.cuda.device import (
    THREADS,
    get_vector_size,
    is_supported_array,
    next_power_of_two,
)
from scratchnet.backends.cuda.gemm import NO_NORM, BatchNorm, Epilogue, Launch
from scratchnet.backends.cuda.graphs import Branch
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.types import (
    Array,
    BatchNormParams,
    BlockBackwardFn,
    ConvNormParams,
    InferenceFn,
    NormBackwardFn,
    NormGradients,
    ParameterGradients,
    PoolKind,
    are_float32,
    evaluate_gradient,
    start_gradient,
)

MAX_BLOCKS = 528  # four for each SM of a large GPU; each recomputes the statistics


class ChannelReduceLayout(NamedTuple):
    """How blocks cover [rows, vectors]: each takes `lanes` vectors of channels from its rows."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def from_size(cls, size: int, channels: int) -> "ChannelReduceLayout":
        """Return the layout of an array of `size` elements whose last axis has `channels`."""
        vector_size = get_vector_size(channels)
        vectors = channels // vector_size
        lanes = min(next_power_of_two(vectors), 32 if vector_size == 1 else 16)
        return cls(size // channels, vectors, lanes)

    def get_grid(self, rows_per_thread: int) -> tuple[int, int]:
        """Return the number of blocks along the channels and along the rows."""
        columns = ceil_div(self.vectors, self.lanes)
        row_blocks = ceil_div(self.rows, rows_per_thread * THREADS // self.lanes)
        return columns, min(row_blocks, max(MAX_BLOCKS // columns, 1))


class Activation(NamedTuple):
    negative_slope: float
    is_max_pool: bool
    pooled_width: int


class SavedNorm(NamedTuple):
    coefficients: Array = None
    weight_grad: Array = None
    bias_grad: Array = None
    inverse_count: float = 0


class NormOperation(NamedTuple):
    """The operands of y = pool(leaky_relu(norm(x) + residual_norm(residual)))."""

    x: Array
    norm: BatchNorm
    negative_slope: float
    residual: Array | None = None
    residual_norm: BatchNorm = NO_NORM
    pool: PoolKind = None

    @property
    def y_shape(self) -> tuple[int, ...]:
        """The shape of the output, after any 2×2 pool."""
        shape: tuple[int, ...] = self.x.shape
        return (shape[0], shape[1] // 2, shape[2] // 2, shape[3]) if self.pool else shape


class _PreparedLayer(NamedTuple):
    """A convolution that is ready to `launch`. It writes `output` and the sums of `norm`."""

    convolution: DenseConvolution
    output: Array
    norm: BatchNorm
    launch: Launch


class BatchNormMixin(ConvMixin):
    """Batch norm primitives: alone, after a convolution, and in a residual block."""

    def batch_norm(
        self, x: Array, norm: BatchNormParams, residual: Array | None, negative_slope: float
    ) -> tuple[Array, NormBackwardFn]:
        if not (is_supported_array(x) and are_float32(*norm[:4])):
            y, backward_fn = super().batch_norm(x, norm, residual, negative_slope)
            return y, lambda grad: backward_fn(evaluate_gradient(grad))
        x, channels = self.make_contiguous(x), x.shape[-1]
        arguments = self._bind_norm(norm, x.size // channels)
        if norm.training:
            arguments = arguments._replace(origins=self.xp.empty(channels, np.float32))
            layout = ChannelReduceLayout.from_size(x.size, channels)
            self.launch(
                "batch_norm_statistics", layout.get_grid(4), x=x, sums=arguments.sums,
                origins=arguments.origins, layout=layout, VECTOR_SIZE=get_vector_size(channels),
            )  # fmt: skip
        return self._run_norm(x, arguments, residual, negative_slope)

    def _bind_norm(self, norm: BatchNormParams, count: int) -> BatchNorm:
        """Return the kernel argument for `norm` over `count` values a channel, with zeroed sums."""
        channels = len(norm.weight)
        weight, bias = (x if x.flags.c_contiguous else self.make_contiguous(x) for x in norm[:2])
        return BatchNorm(
            coefficients=self.xp.empty((4, channels), np.float32),
            sums=self.allocate_zeros((2, channels), np.float64) if norm.training else None,
            weight=weight, bias=bias, running_mean=norm.running_mean,
            running_var=norm.running_var, inverse_count=1 / count if norm.training else 0,
            bessel_correction=count / max(count - 1, 1), momentum=norm.momentum, eps=norm.eps,
            channels=channels,
        )  # fmt: skip

    def _run_norm(
        self, x: Array, norm: BatchNorm, residual: Array | None, negative_slope: float
    ) -> tuple[Array, NormBackwardFn]:
        """Return leaky_relu(norm(x) + residual) and a backward function, given the norm's sums."""
        residual_dtype = None if residual is None else residual.dtype
        residual = None if residual is None else self.make_contiguous(residual, x.dtype)
        y = self._apply_norm(operation := NormOperation(x, norm, negative_slope, residual))
        saved_output = None if residual is None else y

        def backward_fn(grad: Array) -> NormGradients:
            grads, _ = self._apply_norm_backward(operation, grad, saved_output)
            if residual_dtype is None:
                return grads
            return grads._replace(residual=self.make_contiguous(grads.residual, residual_dtype))

        return y, backward_fn

    def _apply_norm(self, operation: NormOperation) -> Array:
        """Launch the forward pass of `operation`, and return its output."""
        y = self.xp.empty(operation.y_shape, operation.x.dtype)
        norms = {"norm": operation.norm, "residual_norm": operation.residual_norm}
        self._launch_norm("batch_norm_forward", operation, y=y, **norms)
        return y

    def _apply_norm_backward(
        self, operation: NormOperation, grad: Array, y: Array | None
    ) -> tuple[NormGradients, SavedNorm]:
        """Return the gradients of `operation`, and those of its residual norm's parameters.

        `y`, the forward output, is needed only with a residual.
        """
        x, norm = operation.x, operation.norm
        saved, residual_saved = map(self._allocate_gradients, (norm, operation.residual_norm))
        sums = self.allocate_zeros((3, norm.channels), np.float64)
        arguments = {"norm": saved, "residual_norm": residual_saved, "sums": sums}
        is_plain = operation.pool is None and operation.residual_norm is NO_NORM
        is_fused = is_plain and isinstance(grad, InputGradient) and grad.is_fusable
        if is_fused:
            scale, shift, mean, _ = norm.coefficients
            grad = grad.evaluate_with(
                Epilogue(
                    scale=scale, shift=shift, mean=mean, norm_input=x, norm_output=y, sums=sums,
                    negative_slope=operation.negative_slope,
                )
            )  # fmt: skip
            # That is the gradient from before the activation, and so also the residual's.
            residual_grad = None if operation.residual is None else grad
            operation = NormOperation(x, norm, negative_slope=1)
        else:
            grad = self.make_contiguous(evaluate_gradient(grad), x.dtype)
            self._launch_norm("batch_norm_backward_sums", operation, grad=grad, **arguments)
            residual_grad = None if operation.residual is None else self.xp.empty(x.shape, x.dtype)
        x_grad = self.xp.empty(x.shape, x.dtype)
        self._launch_norm(
            "batch_norm_backward", operation, grad=grad, x_grad=x_grad,
            residual_grad=None if is_fused else residual_grad, **arguments,
        )  # fmt: skip
        grads = NormGradients(x_grad, saved.weight_grad, saved.bias_grad, residual_grad)
        return grads, residual_saved

    def _allocate_gradients(self, norm: BatchNorm) -> SavedNorm:
        """Allocate the weight and bias gradients of `norm`, as the backward kernels take them."""
        if norm is NO_NORM:
            return SavedNorm()
        weight_grad, bias_grad = self.xp.empty((2, norm.channels), np.float32)
        return SavedNorm(norm.coefficients, weight_grad, bias_grad, norm.inverse_count)

    def _launch_norm(self, kernel: str, operation: NormOperation, /, **arguments: Any) -> None:
        """Launch the forward or backward batch norm `kernel` on the operands of `operation`."""
        x, channels, has_pool = operation.x, operation.norm.channels, operation.pool is not None
        has_residual = operation.residual is not None
        layout = ChannelReduceLayout.from_size(x.size // (4 if has_pool else 1), channels)
        pooled_width = x.shape[2] // 2 if has_pool else 1
        self.launch(
            kernel, layout.get_grid(1 if has_pool else 2 if has_residual else 4), x=x,
            residual=operation.residual, layout=layout,
            activation=Activation(operation.negative_slope, operation.pool == "max", pooled_width),
            VECTOR_SIZE=get_vector_size(channels), HAS_RESIDUAL=has_residual, HAS_POOL=has_pool,
            **arguments,
        )  # fmt: skip

    def conv_norm(
        self,
        x: Array,
        layer: ConvNormParams,
        residual: Array | None,
        negative_slope: float,
        needs_input_grad: bool,
    ) -> tuple[Array, NormBackwardFn]:
        """Convolve, normalize and activate. The convolution's epilogue sums the statistics."""
        if not self._can_fuse(x, layer):
            return super().conv_norm(x, layer, residual, negative_slope, needs_input_grad)
        convolution, output, arguments, launch = self._prepare_layer(x, layer)
        launch()
        y, norm_backward_fn = self._run_norm(output, arguments, residual, negative_slope)

        def backward_fn(grad: Array) -> NormGradients:
            grads = norm_backward_fn(grad)
            x_grad, weight_grad = convolution.backward(grads.x, needs_input_grad)
            return grads._replace(x=x_grad, weight=weight_grad)

        return y, backward_fn

    def residual_block(
        self, x: Array, layers: Sequence[ConvNormParams], pool: PoolKind, needs_input_grad: bool
    ) -> tuple[Array, BlockBackwardFn]:
        """Run a residual block with one launch for each convolution, and one for the rest."""
        size = layers[0].window.get_output_size(*x.shape[1:3])
        is_poolable = pool is None or size[0] % 2 == size[1] % 2 == 0
        if not (is_poolable and all(self._can_fuse(x, layer) for layer in layers)):
            y, unfused_backward_fn = super().residual_block(x, layers, pool, needs_input_grad)
            return y, lambda grad: unfused_backward_fn(evaluate_gradient(grad))

        first = self._prepare_layer(x, layers[0])
        padded, shortcut, branch = first.convolution.x, None, Branch()
        if len(layers) == 3:
            shortcut = self._prepare_layer(x, layers[2], padded=padded)
            branch = self.fork_stream(shortcut.launch)
        first.launch()
        hidden = NormOperation(first.output, first.norm, negative_slope=0)
        if _can_normalize_on_load(hidden, layers[1]):
            second = self._prepare_layer(first.output, layers[1], first.norm)
        else:
            second = self._prepare_layer(self._apply_norm(hidden), layers[1])
        second.launch()
        branch.join()
        residual = (shortcut.output, shortcut.norm) if shortcut else (padded, NO_NORM)
        tail = NormOperation(second.output, second.norm, 0, *residual, pool)
        y = self._apply_norm(tail)
        convolutions = [part.convolution for part in (first, second, shortcut) if part]

        def backpropagate(index: int, grads: NormGradients, needs_dgrad: bool) -> NormGradients:
            input_grad, weight_grad = convolutions[index].backward(grads.x, needs_dgrad)
            if not needs_input_grad:  # no earlier layer's backward pass is left for it to overlap
                start_gradient(weight_grad)
            return grads._replace(x=input_grad, weight=weight_grad)

        def backward_fn(grad: Array) -> tuple[Array | None, list[ParameterGradients]]:
            tail_grads, shortcut_norm = self._apply_norm_backward(tail, grad, y)
            parts, skip_grad = [backpropagate(1, tail_grads, True)], tail_grads.residual
            if len(convolutions) == 3:
                norm_grads = shortcut_norm.weight_grad, shortcut_norm.bias_grad
                grads = NormGradients(skip_grad, *norm_grads, None)
                parts.append(backpropagate(2, grads, needs_input_grad))
                start_gradient(skip_grad := parts[1].x)
            hidden_grads, _ = self._apply_norm_backward(hidden, parts[0].x, None)
            parts.insert(0, backpropagate(0, hidden_grads, needs_input_grad))
            x_grad = self.add_gradients(skip_grad, parts[0].x) if needs_input_grad else None
            return x_grad, [ParameterGradients(g.weight, g.norm_weight, g.norm_bias) for g in parts]

        return y, backward_fn

    def conv_norm_inference(
        self, x: Array, layer: ConvNormParams, residual: Array | None, negative_slope: float
    ) -> Array:
        """Convolve, normalize, add `residual` and activate in one launch, with no gradient."""
        if not self._can_fuse(x, layer):
            return super().conv_norm_inference(x, layer, residual, negative_slope)
        return self.fold_conv_norm(layer, negative_slope)(x, residual)

    def fold_conv_norm(self, layer: ConvNormParams, negative_slope: float) -> InferenceFn:
        """Return `layer` as an inference function that adds its residual before the activation."""
        unfused = super().fold_conv_norm(layer, negative_slope)
        return self._fold_into_epilogue(layer, Epilogue(negative_slope=negative_slope), unfused)

    def fold_conv_norm_with_skip(self, layer: ConvNormParams, negative_slope: float) -> InferenceFn:
        """Return `layer` as an inference function that adds its residual after the activation."""
        epilogue = Epilogue(negative_slope=negative_slope, activates_first=True)
        unfused = self._with_skip(super().fold_conv_norm(layer, negative_slope))
        return self._fold_into_epilogue(layer, epilogue, unfused)

    def _fold_into_epilogue(
        self, layer: ConvNormParams, activation: Epilogue, unfused: InferenceFn
    ) -> InferenceFn:
        """Return `layer` for inference, with its norm, residual and `activation` as an epilogue.

        `unfused` serves the layers and inputs that the kernels don't support.
        """
        weight, window, norm = layer
        if not self._can_fuse(weight, layer):
            return unfused
        arguments, packed = self._bind_norm(norm, count=1), self.pack_weight(weight)
        self.launch.for_each("batch_norm_coefficients", arguments.channels, norm=arguments)
        scale, shift, *_ = arguments.coefficients

        def run_folded(x: Array, residual: Array | None) -> Array:
            if not is_supported_array(x):
                return unfused(x, residual)
            addend = None if residual is None else self.make_contiguous(residual, np.float16)
            epilogue = activation._replace(scale=scale, shift=shift, addend=addend)
            return DenseConvolution(self, x, weight, window).forward(epilogue, packed=packed)

        return run_folded

    def _can_fuse(self, x: Array, layer: ConvNormParams) -> bool:
        """Return whether `layer` is dense, mixed-precision and has whole vectors of channels."""
        is_dense = layer.window.groups == 1 and layer.weight.shape[3] % 8 == 0
        return (
            is_dense and self.uses_mixed_precision(x, layer.weight) and are_float32(*layer.norm[:4])
        )

    def _prepare_layer(
        self,
        x: Array,
        layer: ConvNormParams,
        input_norm: BatchNorm = NO_NORM,
        padded: Array | None = None,
    ) -> _PreparedLayer:
        """Allocate the output and sums of `layer`. See `DenseConvolution` for the arguments."""
        convolution = DenseConvolution(self, x, layer.weight, layer.window, input_norm, padded)
        norm = self._bind_norm(layer.norm, math.prod(convolution.y_shape[:3]))
        output, launch = convolution.prepare_forward(Epilogue(sums=norm.sums))
        return _PreparedLayer(convolution, output, norm, launch)


def _can_normalize_on_load(hidden: NormOperation, layer: ConvNormParams) -> bool:
    """Return whether `layer` can apply `hidden`, the previous norm and ReLU, as it loads its input.

    Only the halo kernels load each input once, and only in training do they apply a norm.
    """
    is_halo = plan_halo(hidden.x.shape, layer.weight.shape[3], layer.window) is not None
    return is_halo and layer.norm.training and hidden.norm.channels <= MAX_NORMALIZED_CHANNELS
