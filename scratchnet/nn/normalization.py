"""Batch, layer, RMS, group and instance norm, and per-image standardization."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from scratchnet.backends import Array, Backend, Shape
from scratchnet.backends.types import BatchNormParams
from scratchnet.errors import reject_attributes
from scratchnet.nn import functional, init
from scratchnet.nn.functional.normalization import to_shape
from scratchnet.nn.module import Buffer, Module, Parameter
from scratchnet.ops import normalization
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, apply

__all__ = [
    "BatchNorm", "BatchNorm1d", "BatchNorm2d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d",
    "LayerNorm", "RMSNorm", "Standardize",
]  # fmt: skip


@stored_as(
    "BatchNorm",
    num_features="channels",
    eps="epsilon",
    weight="gain",
    running_var="running_variance",
)
@reject_attributes(gain="weight", epsilon="eps", running_variance="running_var")
class BatchNorm(Module):
    """Batch normalization of [..., num_features], for any number of axes.

    Args:
        num_features: The size of the last axis.
        momentum: The weight of each training batch in the running statistics.
        eps: Added to the variance. It follows `momentum`, unlike in `BatchNorm2d`.
    """

    def __init__(self, num_features: int, momentum: float = 0.1, eps: float = 1e-5) -> None:
        if len(self.built_from[0]) > 1 and 0 < momentum <= eps:
            raise ValueError(
                f"BatchNorm got momentum={momentum} and eps={eps}: their order is the "
                "reverse of PyTorch's, so pass them by keyword"
            )
        self.weight = Parameter(init.create_constant((num_features,), 1))
        self.bias = Parameter(init.create_constant((num_features,), 0))
        self.running_mean = Buffer(init.create_constant((num_features,), 0))
        self.running_var = Buffer(init.create_constant((num_features,), 1))
        self.momentum, self.eps = momentum, eps

    def get_backend_params(self) -> BatchNormParams:
        """Return the arrays and settings that a back end's primitives take."""
        arrays = self.weight.data, self.bias.data, self.running_mean.data, self.running_var.data
        return BatchNormParams(*arrays, self.training, self.momentum, self.eps)

    def forward(self, x: Tensor) -> Tensor:
        return apply(normalization.BatchNorm(self.get_backend_params()), x, self.weight, self.bias)


class _ChannelNorm(Module):
    """The arguments and the input check that batch norm and instance norm share."""

    input_axes: ClassVar[dict[int, str]]  # each accepted number of axes, with their names

    def __init__(
        self, num_features: int, eps: float, momentum: float, affine: bool, bias: bool
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine = affine
        self.weight = _create_parameter((num_features,), 1, affine)
        self.bias = _create_parameter((num_features,), 0, affine and bias)

    def _check_input(self, x: Tensor) -> None:
        """Raise ValueError unless `x` has this module's axes, with its channels last."""
        if x.ndim not in self.input_axes or x.shape[-1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__}: expected {' or '.join(self.input_axes.values())} with "
                f"C == num_features={self.num_features}, got {x.shape}"
            )


class _BatchNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        if momentum is None:
            raise NotImplementedError("momentum=None, a cumulative average, is not supported")
        super().__init__(num_features, eps, momentum, affine, bias)
        self.track_running_stats = track_running_stats
        self.running_mean, self.running_var = (
            Buffer(init.create_constant((num_features,), value)) if track_running_stats else None
            for value in (0, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        self._check_input(x)
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        uses_batch = self.training or self.running_mean is None
        return functional.batch_norm(x, *tensors, uses_batch, self.momentum, self.eps)


@stored_as("BatchNorm1d")
class BatchNorm1d(_BatchNorm):
    """Batch normalization of [N, C] or [N, L, C], with the arguments of `BatchNorm2d`."""

    input_axes: ClassVar = {2: "[N, C]", 3: "[N, L, C]"}


@stored_as("BatchNorm2d")
class BatchNorm2d(_BatchNorm):
    """Batch normalization of [N, H, W, C], with PyTorch's arguments.

    Args:
        num_features: C.
        eps: Added to the variance.
        momentum: The weight of each training batch in the running statistics.
        affine: Whether it has a `weight` and, if `bias`, a `bias`.
        track_running_stats: Whether eval mode uses running statistics, and not the batch's.
    """

    input_axes: ClassVar = {4: "[N, H, W, C]"}


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        if track_running_stats:
            raise NotImplementedError("instance norm doesn't support track_running_stats")
        super().__init__(num_features, eps, momentum, affine, bias)

    def forward(self, x: Tensor) -> Tensor:
        self._check_input(x)
        return functional.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)


@stored_as("InstanceNorm1d")
class InstanceNorm1d(_InstanceNorm):
    """Normalize each channel of each signal in [N, L, C]. It has no running statistics."""

    input_axes: ClassVar = {3: "[N, L, C]"}


@stored_as("InstanceNorm2d")
class InstanceNorm2d(_InstanceNorm):
    """Normalize each channel of each image in [N, H, W, C]. It has no running statistics."""

    input_axes: ClassVar = {4: "[N, H, W, C]"}


@stored_as("GroupNorm")
class GroupNorm(Module):
    """Normalize each example of [N, ..., num_channels] in `num_groups` groups of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels=} must be divisible by {num_groups=}")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.weight = _create_parameter((num_channels,), 1, affine)
        self.bias = _create_parameter((num_channels,), 0, affine and bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.num_channels,):
            raise ValueError(f"GroupNorm: expected [N, ..., {self.num_channels}], got {x.shape}")
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


@stored_as("LayerNorm")
class LayerNorm(Module):
    """Normalize over the last axes, whose sizes are `normalized_shape`, then scale and shift.

    `weight` and `bias` have that shape. Neither exists without `elementwise_affine`.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = shape = to_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = _create_parameter(shape, 1, elementwise_affine)
        self.bias = _create_parameter(shape, 0, elementwise_affine and bias)

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


@stored_as("RMSNorm")
class RMSNorm(Module):
    """`LayerNorm` without centering or a bias. The default `eps` is the machine epsilon."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        self.normalized_shape = to_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = _create_parameter(self.normalized_shape, 1, elementwise_affine)

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


def _create_parameter(shape: Shape, value: float, is_enabled: bool) -> Parameter | None:
    """Return a parameter filled with `value`, or None unless `is_enabled`."""
    return Parameter(init.create_constant(shape, value)) if is_enabled else None


@stored_as("Standardize")
class Standardize(Module):
    """Give each image zero mean and unit variance, which removes exposure and contrast.

    Args:
        floor: A lower bound on the standard deviation, which keeps a flat image's noise small.
        focus: If given, weight the statistics by a centered Gaussian whose standard deviation is
            this fraction of the side, so that a bright sky doesn't flatten a dark subject.
        limit: If given, soft-clip each result z to limit · tanh(z / limit).
    """

    def __init__(
        self, floor: float = 0.004, focus: float | None = None, limit: float | None = None
    ) -> None:
        self.floor, self.focus, self.limit = floor, focus, limit

    def forward(self, x: Tensor) -> Tensor:
        dtype = np.result_type(x.dtype, np.float32)
        weights = _get_pixel_weights(x.backend, x.shape[1:], self.focus, dtype)
        standardize = normalization.Standardize(weights, self.floor, self.limit)
        return apply(standardize, x.reshape(len(x), -1)).reshape(x.shape)


@functools.cache  # never evicted, since a CUDA graph may hold the array's address
def _get_pixel_weights(
    backend: Backend, shape: Shape, focus: float | None, dtype: np.dtype
) -> Array:
    """Return flat weights that sum to 1 for an image of `shape`: Gaussian if `focus`, or equal."""
    weights = np.ones(shape)
    if focus:
        y, x = ((np.arange(side) + 0.5) / side - 0.5 for side in shape[:2])
        weights *= np.exp(-(y[:, None] ** 2 + x**2) / (2 * focus**2))[..., None]
    return backend.create_constant((weights / weights.sum()).ravel().astype(dtype))
