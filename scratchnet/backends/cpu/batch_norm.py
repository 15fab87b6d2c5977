"""Batch norm, optionally fused with its convolution, as steps that each process one chunk.

The batch statistics, and their gradients, are sums over all chunks. So each direction is two passes
over the chunks, with a serial step between them. `fused.py` puts as much as it can in each pass.

    forward:   accumulate_stats   finalize_stats   apply_scale, then add `shift`
    backward:  accumulate_grads   finalize_grads   backpropagate, then get_gradients

`x` is a chunk of the layer's input, z is the norm's input, and `grad` is its output's gradient.
"""

import math

import numpy as np

from scratchnet.backends.cpu import conv, im2col
from scratchnet.backends.cpu.allocator import empty, get_scratch
from scratchnet.backends.cpu.elementwise import ChannelVector, get_constant_vector, get_run_length
from scratchnet.backends.cpu.gemm import gemm, gemm_split_k
from scratchnet.backends.cpu.im2col import flatten_pixels
from scratchnet.backends.cpu.parallel import Chunk, ChunkPlan, PartialSums
from scratchnet.backends.types import (
    POINTWISE,
    Array,
    BatchNormParams,
    ConvNormParams,
    ParameterGradients,
    Shape,
)

# Variance is computed as E[z²] − E[z]². If E[z²] is this many times larger, float32 cancels badly.
MAX_CANCELLATION = 200


class NormBase:
    """The algebra of batch norm on outputs of `shape`, with per-channel vectors in float64."""

    def __init__(self, norm: BatchNormParams, shape: Shape, plan: ChunkPlan) -> None:
        self.norm, self.shape, self.plan, self.count = norm, shape, plan, math.prod(shape[:3])

    def _set_stats(self, mean: Array, variance: Array) -> None:
        """Derive `scale` and `shift` from z's statistics, and update the running ones."""
        if self.norm.training:
            self.norm.update_running_stats(mean, variance, self.count)
        self.mean, self.std = mean, np.sqrt(variance + self.norm.eps)
        self.scale = self.norm.weight / self.std
        self.shift = self.norm.bias - mean * self.scale

    def _set_grad_sums(self, grad_sum: Array, centered_sum: Array) -> None:
        """Derive the gradients from `grad_sum` = Σ grad and `centered_sum` = Σ grad · (z − mean).

        z's gradient is then scale · (grad + z_factor · z + offset).
        """
        self.grad_bias, self.grad_norm_weight = grad_sum, centered_sum / self.std
        self.z_factor = -self.grad_norm_weight / (self.count * self.std)
        self.offset = -grad_sum / self.count - self.z_factor * self.mean

    def _finish_gradients(self, grad_weight: Array | None) -> ParameterGradients:
        """Return float32 gradients, given the convolution's `grad_weight` for a `scale` of 1."""
        if grad_weight is not None:
            grad_weight = grad_weight.astype(np.float32, copy=False)
            grad_weight *= self.scale.astype(np.float32)
        norm_weight, norm_bias = np.array([self.grad_norm_weight, self.grad_bias], np.float32)
        return ParameterGradients(grad_weight, norm_weight, norm_bias)

    def _scale_weight(self, weight: Array) -> Array:
        """Return the convolution's `weight` with the norm's `scale` folded in."""
        return weight * self.scale.astype(np.float32)


class BatchNorm(NormBase):
    """A batch norm of `z`, with no convolution."""

    def __init__(self, norm: BatchNormParams, z: Array, plan: ChunkPlan) -> None:
        super().__init__(norm, z.shape, plan)
        self.z, self.sums = z, PartialSums(plan, (2, get_run_length(self.shape)))

    def _accumulate_sums(self, chunk: Chunk, values: Array) -> None:
        """Add the chunk's Σ values and Σ values · z, at each position of a run, to `sums`."""
        term = self.sums.get_term(chunk)
        runs = values.reshape(-1, term.shape[1])
        np.matmul(get_constant_vector(len(runs), 1), runs, out=term[0])
        np.einsum("ij,ij->j", runs, chunk.select(self.z).reshape(runs.shape), out=term[1])
        self.sums.accumulate(chunk, term)

    def _compute_channel_sums(self) -> Array:
        """Return the two totals of `_accumulate_sums` for each channel, as float64 [2, C]."""
        return self.sums.compute_total().reshape(2, -1, self.shape[3]).sum(1, np.float64)

    def accumulate_stats(self, chunk: Chunk, x: Array) -> None:
        """Add the chunk's terms to the sums for the batch's mean and variance."""
        if self.norm.training:
            self._accumulate_sums(chunk, chunk.select(self.z))

    def finalize_stats(self) -> None:
        """Compute `scale` and `shift`, from the batch's statistics or else the running ones."""
        if self.norm.training:
            mean, mean_square = self._compute_channel_sums() / self.count
            variance = mean_square - mean**2
            if (mean_square > MAX_CANCELLATION * (variance + self.norm.eps)).any():
                variance = self.z.var((0, 1, 2), np.float64)
        else:
            mean, variance = np.array([self.norm.running_mean, self.norm.running_var], float)
        self._set_stats(mean, variance)
        self._scale = ChannelVector(self.scale, self.shape)

    def apply_scale(self, chunk: Chunk, x: Array, out: Array) -> Array:
        """Write the chunk's z · scale to `out`, and return it. The caller adds `shift`."""
        return self._scale.multiply(chunk.select(self.z), out)

    def accumulate_grads(self, chunk: Chunk, grad: Array, x: Array) -> None:
        """Add the chunk's terms to the sums for the gradients of the norm's weight and bias."""
        self._accumulate_sums(chunk, grad)

    def finalize_grads(self, plan: ChunkPlan, needs_input_grad: bool) -> None:
        """Compute the coefficients of z's gradient, for `backpropagate` on the chunks of `plan`."""
        grad_sum, product_sum = self._compute_channel_sums()
        self._set_grad_sums(grad_sum, product_sum - self.mean * grad_sum)
        self._z_factor = ChannelVector(self.z_factor, self.shape)
        self._offset = ChannelVector(self.offset, self.shape)

    def _compute_unscaled_grad(self, chunk: Chunk, grad: Array) -> Array:
        """Return z's gradient divided by `scale`. `grad` covers the chunk's `halo_rows`."""
        if not self.norm.training:
            return grad
        out = get_scratch("operand", grad.shape)
        self._z_factor.multiply(chunk.select_with_halo(self.z), out)
        return np.add(self._offset.add_to(out), grad, out=out)

    def backpropagate(self, chunk: Chunk, grad: Array, x: Array, grad_x: Array | None) -> None:
        """Write the gradient of the chunk's input to `grad_x`."""
        self._scale.multiply(self._compute_unscaled_grad(chunk, grad), grad_x)

    def get_gradients(self) -> ParameterGradients:
        """Return the parameters' gradients, after `backpropagate` of every chunk."""
        return self._finish_gradients(None)


class StoredConvNorm(BatchNorm):
    """A convolution and its norm, which stores the convolution's output z for the statistics."""

    def __init__(self, layer: ConvNormParams, input_shape: Shape, plan: ChunkPlan) -> None:
        self.weight, self.window, norm = layer
        z = empty(conv.get_output_shape(input_shape, self.weight, self.window))
        super().__init__(norm, z, plan)
        self.input_shape = input_shape
        self.conv_forward = conv.create_forward(input_shape, self.weight, self.window)

    def accumulate_stats(self, chunk: Chunk, x: Array) -> None:
        """Convolve the chunk's input `x` into z, and add its terms to the batch statistics."""
        self.conv_forward(chunk, x, chunk.select(self.z))
        super().accumulate_stats(chunk, x)

    def finalize_stats(self) -> None:
        """Free the transformed weights, which are large, and compute `scale` and `shift`."""
        del self.conv_forward
        super().finalize_stats()

    def finalize_grads(self, plan: ChunkPlan, needs_input_grad: bool) -> None:
        """Compute the coefficients of z's gradient, and set up the convolution's backward pass."""
        super().finalize_grads(plan, needs_input_grad)
        # Scaling the weights is a pass over far fewer values than scaling the gradient.
        self.conv_backward = conv.ChunkedBackward(
            self.input_shape, self._scale_weight(self.weight), self.window, plan, needs_input_grad
        )

    def backpropagate(self, chunk: Chunk, grad: Array, x: Array, grad_x: Array | None) -> None:
        """Write the chunk's `grad_x`, unless it is None, and add to the weight's gradient."""
        self.conv_backward(chunk, self._compute_unscaled_grad(chunk, grad), x, grad_x)

    def get_gradients(self) -> ParameterGradients:
        """Return the parameters' gradients, after `backpropagate` of every chunk."""
        return self._finish_gradients(self.conv_backward.grad_weight.compute_total())


class FoldedConvNorm(NormBase):
    """A convolution and its norm that train without computing z, for layers with short patches.

    Those are first layers and 1×1 shortcuts. With patches X, z = X W. So z's mean and variance
    follow from X's mean and covariance, the norm folds into W before the GEMM, and the gradients
    need only Xᵀ grad.
    """

    def __init__(self, layer: ConvNormParams, x: Array, plan: ChunkPlan) -> None:
        self.weight, self.window, norm = layer
        super().__init__(norm, conv.get_output_shape(x.shape, self.weight, self.window), plan)
        self.x, self.matrix = x, self.weight.reshape(-1, self.shape[3]).astype(np.float64)
        patch_size, out_channels = self.matrix.shape
        self.moments = PartialSums(plan, (patch_size + 1, patch_size))
        self.grad_sums = PartialSums(plan, (patch_size + 1, out_channels))

    def _accumulate_sums(self, sums: PartialSums, chunk: Chunk, a: Array, b: Array) -> None:
        """Add aᵀ b to `sums`, and `b`'s column sums as one more row. Both are [n, rows, *]."""
        term = sums.get_term(chunk)
        gemm_split_k(a, b, term[:-1])
        np.matmul(get_constant_vector(b.shape[1], 1), b).sum(0, out=term[-1])
        sums.accumulate(chunk, term)

    def accumulate_stats(self, chunk: Chunk, x: Array) -> None:
        """Add the chunk's terms to the first and second moments of the patches."""
        patches = im2col.im2col(x, self.window, chunk.rows)
        self._accumulate_sums(self.moments, chunk, patches, patches)

    def finalize_stats(self) -> None:
        """Compute z's statistics from the patches' moments, and fold `scale` into the weights."""
        moments = self.moments.compute_total().astype(np.float64) / self.count
        self.patch_mean = mean = moments[-1]
        self.covariance = (moments[:-1] - np.outer(mean, mean)) @ self.matrix  # of X with z
        variance = (self.matrix * self.covariance).sum(0)
        if (mean**2 @ self.matrix**2 > MAX_CANCELLATION * (variance + self.norm.eps)).any():
            patches = (im2col.im2col(image[None], self.window) for image in self.x)
            centered = (rows.reshape(-1, len(mean)) - mean for rows in patches)
            self.covariance = sum(rows.T @ rows for rows in centered) / self.count @ self.matrix
            variance = (self.matrix * self.covariance).sum(0)
        self._set_stats(mean @ self.matrix, np.maximum(variance, 0))
        self.forward = im2col.Forward(self.x.shape, self._scale_weight(self.weight), self.window)

    def apply_scale(self, chunk: Chunk, x: Array, out: Array) -> Array:
        """Convolve `x` with the scaled weights into `out`, and return it."""
        self.forward(chunk, x, out)
        return out

    def accumulate_grads(self, chunk: Chunk, grad: Array, x: Array) -> None:
        """Add the chunk's terms to Xᵀ grad and Σ grad."""
        patches = im2col.im2col(x, self.window, chunk.rows)
        self._accumulate_sums(self.grad_sums, chunk, patches, im2col.group_like(grad, patches))

    def finalize_grads(self, plan: ChunkPlan, needs_input_grad: bool) -> None:
        """Compute the norm's gradients and, if `needs_input_grad`, the matrices that give x's."""
        sums = self.grad_sums.compute_total().astype(np.float64)
        self.centered_sums = sums[:-1] - np.outer(self.patch_mean, sums[-1])
        self._set_grad_sums(sums[-1], (self.matrix * self.centered_sums).sum(0))
        if needs_input_grad:  # x's gradient is z's times Wᵀ, and z = x W again
            transposed = (self.matrix * self.scale).T
            self.grad_matrix = np.ascontiguousarray(transposed, np.float32)
            self.x_matrix = (self.matrix * self.z_factor).astype(np.float32) @ self.grad_matrix
            self.constant = ChannelVector(self.offset @ transposed, self.x.shape)

    def backpropagate(self, chunk: Chunk, grad: Array, x: Array, grad_x: Array | None) -> None:
        """Write the chunk's `grad_x`, which must be None unless the convolution is 1×1."""
        if grad_x is not None:
            out = gemm(flatten_pixels(grad), self.grad_matrix, flatten_pixels(grad_x))
            out += gemm(flatten_pixels(x), self.x_matrix, get_scratch("temp", out.shape))
            self.constant.add_to(out)

    def get_gradients(self) -> ParameterGradients:
        """Return the parameters' gradients, after `finalize_grads`."""
        grad_matrix = self.centered_sums + self.count * self.z_factor * self.covariance
        return self._finish_gradients(grad_matrix.reshape(self.weight.shape))


def create_conv_norm(
    layer: ConvNormParams, x: Array, plan: ChunkPlan, needs_input_grad: bool
) -> StoredConvNorm | FoldedConvNorm:
    """Return the faster differentiable implementation of `layer`, for the batch `x`."""
    weight, window, norm = layer
    patch_size = math.prod(weight.shape[:3])
    can_fold = norm.training and (window == POINTWISE or not needs_input_grad)
    is_short = patch_size <= max(weight.shape[3], 32)
    # Folding costs patch_size² · out_channels in float64 on one thread, whatever the batch size.
    is_amortized = patch_size <= 64 or x.size >= 256 * patch_size**2
    is_im2col = conv.select_algorithm(x.shape, weight, window) is im2col
    if can_fold and is_short and is_amortized and is_im2col:
        return FoldedConvNorm(layer, x, plan)
    return StoredConvNorm(layer, x.shape, plan)
