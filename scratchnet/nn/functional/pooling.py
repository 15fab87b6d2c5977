"""Max, average and adaptive pooling, as functions."""

from collections.abc import Sequence

from scratchnet.backends import Window
from scratchnet.nn.functional.sizes import (
    Size,
    get_image_size,
    repeat_for_axes,
    to_pair,
    to_row_pair,
    view_as_images,
    view_as_signals,
)
from scratchnet.ops import interpolation, pooling
from scratchnet.tensor import Tensor, apply, promote_to_float

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d",
]  # fmt: skip

type OutputSize = int | Sequence[int | None]  # None keeps the input's size


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Take the maximum of each window of input [N, H, W, C].

    `stride` defaults to `kernel_size`. With `ceil_mode`, the last window may overhang the padding.
    """
    window = _create_window(kernel_size, stride, padding, dilation)
    return apply(pooling.Pool2d(window, is_max=True, ceil_mode=ceil_mode), input)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Average each window of input [N, H, W, C]. See `max_pool2d`.

    A window's sum is divided by `divisor_override`, or else by its number of pixels, which includes
    the zero padding if `count_include_pad`.
    """
    if divisor_override == 0:
        raise ValueError("avg_pool2d: divisor_override can't be 0")
    operation = pooling.Pool2d(
        _create_window(kernel_size, stride, padding), is_max=False, ceil_mode=ceil_mode,
        count_include_pad=count_include_pad, divisor=divisor_override,
    )  # fmt: skip
    return apply(operation, input)


def _create_window(
    kernel_size: Size, stride: Size | None, padding: Size, dilation: Size = 1
) -> Window:
    """Return a pooling window, whose stride is `kernel_size` if `stride` is None."""
    stride = kernel_size if stride is None else stride
    return Window(to_pair(kernel_size), to_pair(stride), to_pair(padding), to_pair(dilation))


def max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Take the maximum of each window of input [N, L, C]. See `max_pool2d`."""
    geometry = *_to_row_geometry(kernel_size, stride, padding), to_row_pair(dilation, 1)
    return view_as_signals(max_pool2d(view_as_images(input), *geometry, ceil_mode))


def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Average each window of input [N, L, C]. See `avg_pool2d`."""
    images, geometry = view_as_images(input), _to_row_geometry(kernel_size, stride, padding)
    return view_as_signals(avg_pool2d(images, *geometry, ceil_mode, count_include_pad))


def _to_row_geometry(
    kernel_size: Size, stride: Size | None, padding: Size
) -> tuple[Size, Size, Size]:
    """Return the arguments of a 1-D pool, for images of one row."""
    stride = kernel_size if stride is None else stride
    return to_row_pair(kernel_size, 1), to_row_pair(stride, 1), to_row_pair(padding, 0)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Average input [N, H, W, C] over a grid of `output_size` windows, which may overlap.

    Along an axis, window i covers floor(i · H / size) to ceil((i + 1) · H / size).
    """
    (height, width), (rows, columns) = get_image_size(input), _resolve_size(input, output_size)
    if rows == columns == 1:
        return input.mean((1, 2), keepdim=True)
    taps = map(interpolation.compute_area_taps, (height, width), (rows, columns))
    return apply(interpolation.Resample(*taps), promote_to_float(input))


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Take the maximum of input [N, H, W, C] over the windows of `adaptive_avg_pool2d`."""
    (height, width), (rows, columns) = get_image_size(input), _resolve_size(input, output_size)
    if rows == columns == 1:
        return input.max((1, 2), keepdim=True)
    if height % rows or width % columns:
        taps = map(interpolation.compute_window_taps, (height, width), (rows, columns))
        input = apply(interpolation.Resample(*taps), input)
    return max_pool2d(input, (input.shape[1] // rows, input.shape[2] // columns))


def _resolve_size(images: Tensor, output_size: OutputSize) -> tuple[int, int]:
    """Return `output_size` as (height, width), with the size of `images` for None."""
    pairs = zip(repeat_for_axes(output_size, 2), get_image_size(images), strict=True)
    size = to_pair([length if requested is None else requested for requested, length in pairs])
    if min(size) < 1:
        raise ValueError(f"output_size must be positive, got {output_size}")
    return size


def adaptive_avg_pool1d(input: Tensor, output_size: Size) -> Tensor:
    """Average input [N, L, C] over `output_size` windows. See `adaptive_avg_pool2d`."""
    return view_as_signals(adaptive_avg_pool2d(view_as_images(input), to_row_pair(output_size, 1)))


def adaptive_max_pool1d(input: Tensor, output_size: Size) -> Tensor:
    """Take the maximum of input [N, L, C] over `output_size` windows."""
    return view_as_signals(adaptive_max_pool2d(view_as_images(input), to_row_pair(output_size, 1)))
