"""Convolutions, transposed convolutions and patch extraction, as functions."""

import math
from collections.abc import Sequence

from scratchnet.backends import Window
from scratchnet.nn.functional.padding import pad
from scratchnet.nn.functional.sizes import (
    Size,
    to_pair,
    to_row_pair,
    view_as_images,
    view_as_signals,
)
from scratchnet.ops import conv, patches
from scratchnet.tensor import Tensor, apply

__all__ = ["conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "fold", "unfold"]


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve input [N, H, W, C] with weight [height, width, C / groups, K], and add bias [K].

    The other arguments are those of `Conv2d`.
    """
    kernel_size, stride, dilation = to_pair(weight.shape[:2]), to_pair(stride), to_pair(dilation)
    if isinstance(padding, str):
        left, right, top, bottom = compute_padding(padding, kernel_size, stride, dilation)
        if (left, top) != (right, bottom):
            input = pad(input, (0, right - left, 0, bottom - top), dims=(2, 1))
        padding = top, left
    window = Window(kernel_size, stride, to_pair(padding), dilation, groups)
    return apply(conv.Conv2d(window), input, weight, bias)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve input [N, L, C] with weight [kernel_size, C / groups, K]. See `conv2d`."""
    if input.ndim == weight.ndim == 3 and input.shape[2] != weight.shape[1] * groups:
        raise ValueError(
            f"conv1d: expected signals [N, L, {weight.shape[1] * groups}], with channels last, got "
            f"{input.shape}"
        )
    padding = padding if isinstance(padding, str) else to_row_pair(padding, 0)
    geometry = to_row_pair(stride, 1), padding, to_row_pair(dilation, 1), groups
    return view_as_signals(conv2d(view_as_images(input), _view_as_2d(weight), bias, *geometry))


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """Apply the adjoint of `conv2d` to input [N, H, W, C], and add bias [K].

    `weight` is [height, width, K / groups, C]. The other arguments are those of `ConvTranspose2d`.
    """
    kernel_size = to_pair(weight.shape[:2])
    window = Window(kernel_size, to_pair(stride), to_pair(padding), to_pair(dilation), groups)
    return apply(conv.ConvTranspose2d(window, to_pair(output_padding)), input, weight, bias)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """Apply the adjoint of `conv1d` to input [N, L, C], with weight [size, K / groups, C]."""
    images = conv_transpose2d(
        view_as_images(input), _view_as_2d(weight), bias, to_row_pair(stride, 1),
        to_row_pair(padding, 0), to_row_pair(output_padding, 0), groups, to_row_pair(dilation, 1),
    )  # fmt: skip
    return view_as_signals(images)


def _view_as_2d(weight: Tensor) -> Tensor:
    """View a 1-D convolution's `weight` as a kernel of one row."""
    if weight.ndim != 3:
        raise ValueError(f"expected a 1-D convolution's weight with 3 axes, got {weight.shape}")
    return weight.reshape(1, *weight.shape)


def unfold(
    input: Tensor, kernel_size: Size, dilation: Size = 1, padding: Size = 0, stride: Size = 1
) -> Tensor:
    """Return the L patches that a convolution reads in input [N, H, W, C], as [N, L, C · area].

    A patch is ordered by channel, then row, then column, as in PyTorch.
    """
    window = Window(to_pair(kernel_size), to_pair(stride), to_pair(padding), to_pair(dilation))
    return apply(patches.Unfold(window), input)


def fold(
    input: Tensor,
    output_size: Size,
    kernel_size: Size,
    dilation: Size = 1,
    padding: Size = 0,
    stride: Size = 1,
) -> Tensor:
    """Sum patches [N, L, C · area] into images [N, *output_size, C]: the adjoint of `unfold`."""
    window = Window(to_pair(kernel_size), to_pair(stride), to_pair(padding), to_pair(dilation))
    size, area = to_pair(output_size), math.prod(window.kernel_size)
    count = math.prod(window.get_output_size(*size))
    if input.ndim != 3 or input.shape[1] != count or input.shape[2] % area:
        raise ValueError(f"fold: expected patches [N, {count}, C · {area}], got {input.shape}")
    return apply(patches.Fold(window, size), input)


def compute_padding(
    padding: Sequence[int] | str,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """Return a convolution's `padding`, which may be "same" or "valid", as `pad` takes it."""
    if not isinstance(padding, str):
        totals = [2 * width for width in padding]
    elif padding == "valid":
        totals = [0] * len(kernel_size)
    elif padding != "same":
        raise ValueError(f'padding must be "same", "valid" or integers, got {padding!r}')
    elif max(stride) > 1:
        raise ValueError(f'padding="same" needs a stride of 1, got {stride}')
    else:
        totals = [(size - 1) * step for size, step in zip(kernel_size, dilation, strict=True)]
    return [width for total in reversed(totals) for width in (total // 2, total - total // 2)]
