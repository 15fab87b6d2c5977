"""Sizes of kernels, strides and outputs, and 1-D signals as images of one row."""

from collections.abc import Sequence
from typing import Any

from scratchnet.tensor import Tensor

type Size = int | Sequence[int]  # one number for all spatial axes, or one for each


def repeat_for_axes(value: Any, axis_count: int) -> tuple[Any, ...]:
    """Return a sequence or array as a tuple of `axis_count` items, and repeat a scalar."""
    is_sequence = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
    values = tuple(value) if is_sequence else (value,) * axis_count
    if len(values) != axis_count:
        raise ValueError(f"expected a number or a sequence of length {axis_count}, got {value!r}")
    return values


def to_sizes(size: Size, axis_count: int) -> tuple[int, ...]:
    """Return `size` as `axis_count` integers. Raise ValueError for a fraction."""
    values = repeat_for_axes(size, axis_count)
    if (sizes := tuple(map(int, values))) != values:
        raise ValueError(f"expected an integer or a sequence of integers, got {size!r}")
    return sizes


def to_pair(size: Size) -> tuple[int, int]:
    """Return `size` as (height, width). Raise ValueError unless both are integers."""
    height, width = to_sizes(size, 2)
    return height, width


def to_row_pair(size: Size, height: int) -> tuple[int, int]:
    """Return (`height`, `size`): a size along a signal, for that signal as an image."""
    return height, to_sizes(size, 1)[0]


def view_as_images(signals: Tensor) -> Tensor:
    """View `signals` [N, L, C] as [N, 1, L, C]."""
    if signals.ndim != 3:
        raise ValueError(f"expected signals [N, L, C], got shape {signals.shape}")
    return signals.reshape(len(signals), 1, *signals.shape[1:])


def view_as_signals(images: Tensor) -> Tensor:
    """View `images` [N, 1, L, C] as [N, L, C]."""
    return images.reshape(len(images), *images.shape[2:])


def get_image_size(images: Tensor) -> tuple[int, int]:
    """Return (H, W) of `images` [N, H, W, C]. Raise ValueError for any other number of axes."""
    if images.ndim != 4:
        raise ValueError(f"expected images [N, H, W, C], got shape {images.shape}")
    return images.shape[1], images.shape[2]
