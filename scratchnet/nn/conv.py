"""Convolutions and their transposes, and the fused conv + batch norm and residual blocks."""

import operator
from collections.abc import Callable, Sequence

from scratchnet.backends.types import ConvNormParams, PoolKind, Window
from scratchnet.errors import reject_attributes
from scratchnet.nn import functional, init
from scratchnet.nn.functional.conv import compute_padding
from scratchnet.nn.functional.sizes import Size, to_pair, to_sizes
from scratchnet.nn.module import Module, Parameter
from scratchnet.nn.normalization import BatchNorm
from scratchnet.ops import conv
from scratchnet.schema import omit_defaults, stored_as
from scratchnet.tensor import Tensor, apply

__all__ = [
    "Conv1d", "Conv2d", "ConvNorm", "ConvTranspose1d", "ConvTranspose2d", "Fold", "ResidualBlock",
    "Unfold",
]  # fmt: skip

_STORED_NAMES = {"in_channels": "inputs", "out_channels": "outputs"}
_PADDING_MODES = "zeros", "reflect", "replicate", "circular"


def _create_conv_weight(
    in_channels: int, out_channels: int, kernel_size: Sequence[int], groups: int
) -> Parameter:
    """Return a random weight [*kernel_size, in_channels / groups, out_channels]."""
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"channels {in_channels} and {out_channels} must be divisible by {groups=}"
        )
    return init.create_weight(*kernel_size, in_channels // groups, out_channels)


class _Conv(Module):
    """A convolution over `axis_count` spatial axes, by the function `convolve`."""

    axis_count: int
    convolve: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"expected padding_mode in {_PADDING_MODES}, got {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = (
            to_sizes(size, self.axis_count) for size in (kernel_size, stride, dilation)
        )
        self.padding = padding if isinstance(padding, str) else to_sizes(padding, self.axis_count)
        self.padding_mode = padding_mode
        self._compute_padding()  # which validates it
        self.weight = _create_conv_weight(in_channels, out_channels, self.kernel_size, groups)
        self.bias = Parameter(init.create_constant((out_channels,), 0)) if bias else None

    def _compute_padding(self) -> list[int]:
        return compute_padding(self.padding, self.kernel_size, self.stride, self.dilation)

    def forward(self, input: Tensor) -> Tensor:
        padding: Size | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = functional.pad(input, self._compute_padding(), self.padding_mode), 0
        geometry = self.stride, padding, self.dilation, self.groups
        return self.convolve(input, self.weight, self.bias, *geometry)


@stored_as("Conv2d", **_STORED_NAMES, kernel_size="size")
@omit_defaults("padding_mode")
class Conv2d(_Conv):
    """A 2D convolution from [N, H, W, in_channels] to [N, H', W', out_channels].

    `kernel_size`, `stride`, `padding` and `dilation` are each a number or (height, width).
    `padding` may also be "valid" for none, or "same" to keep the size at stride 1. `padding_mode`
    is "zeros", "reflect", "replicate" or "circular". `weight` is
    [height, width, in_channels / groups, out_channels].
    """

    axis_count, convolve = 2, staticmethod(functional.conv2d)


@stored_as("Conv1d")
class Conv1d(_Conv):
    """A 1D convolution from [N, L, in_channels] to [N, L', out_channels]. See `Conv2d`.

    `weight` is [kernel_size, in_channels / groups, out_channels].
    """

    axis_count, convolve = 1, staticmethod(functional.conv1d)


class _ConvTranspose(Module):
    """A transposed convolution over `axis_count` spatial axes, by the function `convolve`."""

    axis_count: int
    convolve: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
    ) -> None:
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.padding, self.output_padding, self.dilation = (
            to_sizes(size, self.axis_count)
            for size in (kernel_size, stride, padding, output_padding, dilation)
        )
        self.weight = _create_conv_weight(out_channels, in_channels, self.kernel_size, groups)
        self.bias = Parameter(init.create_constant((out_channels,), 0)) if bias else None

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """Apply the layer. `output_size`, a spatial size or a shape, overrides `output_padding`."""
        output_padding = self.output_padding
        if output_size is not None:
            size = output_size[1:-1] if len(output_size) == input.ndim else output_size
            axes = input.shape[1:-1], self.kernel_size, self.stride, self.padding, self.dilation
            smallest = map(conv.get_transposed_length, *axes)
            output_padding = tuple(map(operator.sub, to_sizes(size, self.axis_count), smallest))
        geometry = self.stride, self.padding, output_padding, self.groups, self.dilation
        return self.convolve(input, self.weight, self.bias, *geometry)


@stored_as("ConvTranspose2d")
class ConvTranspose2d(_ConvTranspose):
    """The adjoint of `Conv2d`, from [N, H, W, in_channels] to [N, H', W', out_channels].

    H' is (H − 1) · stride + (kernel_size − 1) · dilation + 1 − 2 · padding + output_padding, and
    `output_padding` is less than `stride`. `weight` is
    [height, width, out_channels / groups, in_channels].
    """

    axis_count, convolve = 2, staticmethod(functional.conv_transpose2d)


@stored_as("ConvTranspose1d")
class ConvTranspose1d(_ConvTranspose):
    """The adjoint of `Conv1d`, on [N, L, in_channels]. See `ConvTranspose2d`.

    `weight` is [kernel_size, out_channels / groups, in_channels].
    """

    axis_count, convolve = 1, staticmethod(functional.conv_transpose1d)


@stored_as("Unfold", kernel_size="size")
class Unfold(Module):
    """Images [N, H, W, C] to patches [N, L, C · height · width]. See `functional.unfold`."""

    def __init__(
        self, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
    ) -> None:
        self.kernel_size, self.dilation = kernel_size, dilation
        self.padding, self.stride = padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return functional.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


@stored_as("Fold", kernel_size="size")
class Fold(Module):
    """Sum the patches of `Unfold` into images [N, *output_size, C]. See `functional.fold`."""

    def __init__(
        self,
        output_size: Size,
        kernel_size: Size,
        dilation: Size = 1,
        padding: Size = 0,
        stride: Size = 1,
    ) -> None:
        self.output_size, self.kernel_size = output_size, kernel_size
        self.dilation, self.padding, self.stride = dilation, padding, stride

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.kernel_size, self.dilation, self.padding, self.stride
        return functional.fold(input, self.output_size, *geometry)


@stored_as("ConvNorm", **_STORED_NAMES, kernel_size="size", negative_slope="slope")
@reject_attributes(slope="negative_slope")
class ConvNorm(Module):
    """leaky_relu(batch_norm(conv2d(x)) + residual), fused into one operation.

    The arguments are those of `Conv2d`, but the default `padding` keeps the feature map's size for
    an odd kernel at stride 1. `negative_slope` is 0 for ReLU, and 1 for no activation.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size | None = None,
        dilation: Size = 1,
        groups: int = 1,
        negative_slope: float = 0,
    ) -> None:
        kernel_size, dilation = to_pair(kernel_size), to_pair(dilation)
        if padding is None:
            padding = [d * (k - 1) // 2 for k, d in zip(kernel_size, dilation, strict=True)]
        self.window = Window(kernel_size, to_pair(stride), to_pair(padding), dilation, groups)
        self.weight = _create_conv_weight(in_channels, out_channels, kernel_size, groups)
        self.norm = BatchNorm(out_channels)
        self.negative_slope = negative_slope

    def get_backend_params(self) -> ConvNormParams:
        """Return the arrays and settings that a back end's primitives take."""
        return ConvNormParams(self.weight.data, self.window, self.norm.get_backend_params())

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Apply the layer to x [N, H, W, in_channels]. `residual` has the output's shape."""
        if self.norm.has_hooks:
            y = self.norm(apply(conv.Conv2d(self.window), x, self.weight, None))
            return (y if residual is None else y + residual).relu(self.negative_slope)
        fused = conv.ConvNorm(self.window, self.norm.get_backend_params(), self.negative_slope)
        return apply(fused, x, self.weight, self.norm.weight, self.norm.bias, residual)


@stored_as("ResidualBlock", **_STORED_NAMES)
class ResidualBlock(Module):
    """Two 3×3 `ConvNorm`s and a shortcut, then an optional pool, fused into one operation.

    Args:
        in_channels: The input's channels.
        middle: The channels between the two convolutions.
        out_channels: The output's channels.
        stride: That of the first convolution. If the shape changes, the shortcut is a 1×1
            `ConvNorm`, and otherwise the identity.
        pool: "max" or "average" for a final 2×2 pool at stride 2.
    """

    def __init__(
        self,
        in_channels: int,
        middle: int,
        out_channels: int,
        stride: int = 1,
        pool: PoolKind = None,
    ) -> None:
        if pool not in ("max", "average", None):
            raise ValueError(f'pool must be "max", "average" or None, got {pool!r}')
        self.first = ConvNorm(in_channels, middle, stride=stride)
        self.second = ConvNorm(middle, out_channels)
        self.shortcut = create_shortcut(in_channels, out_channels, stride)
        self.pool = pool

    def list_conv_norms(self) -> list[ConvNorm]:
        """Return the two convolutions, and the shortcut's if there is one."""
        return [layer for layer in (self.first, self.second, self.shortcut) if layer]

    def forward(self, x: Tensor) -> Tensor:
        layers = self.list_conv_norms()
        if any(layer.has_hooks or layer.norm.has_hooks for layer in layers):
            y = self.second(self.first(x), self.shortcut(x) if self.shortcut else x)
            pool = functional.max_pool2d if self.pool == "max" else functional.avg_pool2d
            return pool(y, 2) if self.pool else y
        fused = conv.ResidualBlock([layer.get_backend_params() for layer in layers], self.pool)
        tensors = ((layer.weight, layer.norm.weight, layer.norm.bias) for layer in layers)
        return apply(fused, x, *(tensor for triple in tensors for tensor in triple))


def create_shortcut(in_channels: int, out_channels: int, stride: int) -> ConvNorm | None:
    """Return a residual block's 1×1 projection shortcut, or None if the identity fits."""
    if in_channels == out_channels and stride == 1:
        return None
    return ConvNorm(in_channels, out_channels, 1, stride, negative_slope=1)
