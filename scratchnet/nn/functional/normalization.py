"""Normalization, as functions. Channels are the last axis."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from scratchnet.backends import Shape
from scratchnet.backends.types import BatchNormParams
from scratchnet.ops import normalization
from scratchnet.tensor import Tensor, apply, promote_to_float, widen_to_float32

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Return (x − mean) / √(variance + eps) · weight + bias, with statistics over the last axes.

    `normalized_shape` is the sizes of those axes, and the shape of `weight` and `bias`.
    """
    shape = to_shape(normalized_shape)
    _check_trailing_shape("layer_norm", input, shape, weight=weight, bias=bias)
    x = promote_to_float(input)
    if len(shape) == 1:
        return apply(normalization.LayerNorm(eps), x, weight, bias)
    x = x.reshape(*x.shape[: -len(shape)], math.prod(shape))
    weight, bias = (None if p is None else p.reshape(-1) for p in (weight, bias))
    return apply(normalization.LayerNorm(eps), x, weight, bias).reshape(input.shape)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Return x / √(mean(x²) + eps) · weight, over the same axes as `layer_norm`.

    The default `eps` is the machine epsilon of float32, or of float64 for such an input.
    """
    shape = to_shape(normalized_shape)
    _check_trailing_shape("rms_norm", input, shape, weight=weight)
    x = promote_to_float(input)
    wide = widen_to_float32(x)  # float16's squares overflow
    eps = float(np.finfo(wide.dtype).eps) if eps is None else eps
    y = wide * ((wide * wide).mean(range(-len(shape), 0), keepdim=True) + eps).rsqrt()
    return (y if weight is None else y * weight).to(x.dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each example of `input` [N, ..., C] in `num_groups` groups of adjacent channels.

    `weight` and `bias` are [C].
    """
    if input.ndim < 2 or num_groups < 1 or input.shape[-1] % num_groups:
        raise ValueError(
            f"group_norm: expected input [N, ..., C] with C divisible by {num_groups=}, "
            f"got {input.shape}"
        )
    _check_trailing_shape("group_norm", input, input.shape[-1:], weight=weight, bias=bias)
    return apply(normalization.GroupNorm(num_groups, eps), promote_to_float(input), weight, bias)


def instance_norm(
    input: Tensor,
    running_mean: None = None,
    running_var: None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each example in `input` [N, ..., C]. `weight` and `bias` are [C].

    Running statistics are not supported.
    """
    if running_mean is not None or running_var is not None or not use_input_stats:
        raise NotImplementedError("instance_norm has no running statistics")
    if input.ndim < 3:
        raise ValueError(f"instance_norm: expected [N, L, C] or [N, H, W, C], got {input.shape}")
    return group_norm(input, input.shape[-1], weight, bias, eps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of `input` [N, ..., C]. The other tensors are [C].

    If `training`, use the batch's statistics, and blend them into any running ones in place, with
    the weight `momentum`. Otherwise use the running ones.
    """
    shape, x = input.shape[-1:], promote_to_float(input)
    statistics = {"running_mean": running_mean, "running_var": running_var}
    _check_trailing_shape("batch_norm", x, shape, weight=weight, bias=bias, **statistics)
    if training and math.prod(x.shape[:-1]) == 1:
        raise ValueError(f"batch_norm: training needs several values per channel, got {x.shape}")
    if running_mean is None or running_var is None:
        if not (training and running_mean is running_var):
            raise ValueError("batch_norm needs running_mean and running_var, or training=True")
        return group_norm(x[None], shape[0], weight, bias, eps)[0]
    weight = running_mean.new_ones(shape) if weight is None else weight
    bias = running_mean.new_zeros(shape) if bias is None else bias
    arrays = weight.data, bias.data, running_mean.data, running_var.data
    norm = BatchNormParams(*arrays, training, momentum, eps)
    return apply(normalization.BatchNorm(norm), x, weight, bias)


def to_shape(sizes: int | Sequence[int]) -> Shape:
    """Return one size, or a sequence of them, as a tuple."""
    return tuple(map(operator.index, sizes if isinstance(sizes, Sequence) else [sizes]))


def _check_trailing_shape(
    caller: str, input: Tensor, shape: Shape, **parameters: Tensor | None
) -> None:
    """Raise ValueError unless `input` ends in `shape`, and all `parameters` have that shape."""
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(f"{caller}: expected input.shape to end in {shape}, got {input.shape}")
    for name, parameter in parameters.items():
        if parameter is not None and parameter.shape != shape:
            raise ValueError(f"{caller}: expected {name}.shape == {shape}, got {parameter.shape}")
