"""Padding, as a function."""

from collections.abc import Sequence

import numpy as np

from scratchnet.nn.functional.sizes import to_sizes
from scratchnet.ops import padding
from scratchnet.tensor import Tensor, apply

__all__ = ["pad"]


def pad(
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
    *,
    dims: Sequence[int] | None = None,
) -> Tensor:
    """Pad `input`, or crop it where a width is negative.

    Args:
        input: Any tensor.
        pad: A pair (before, after) for each padded axis: (left, right, top, bottom) for an image.
        mode: "constant", "reflect", "replicate" or "circular".
        value: The constant, by default 0.
        dims: The axis of each pair. By default, two pairs pad the width and height of images
            [N, H, W, C], and one pair in a mode other than "constant" pads signals [N, L, C]. Any
            other call on 3 or 4 axes needs `dims`, since PyTorch's last axis may be ours or the
            one before it. On other tensors the pairs go backward from the last axis.
    """
    if mode not in padding.MODES:
        raise ValueError(f"pad: expected a mode in {padding.MODES}, got {mode!r}")
    if value and mode != "constant":
        raise ValueError(f"pad: {mode=} takes no value, got {value}")
    pair_count, is_odd = divmod(len(pad := to_sizes(pad, len(pad))), 2)
    dims = _infer_dims(input.ndim, pair_count, mode) if dims is None else dims
    if is_odd or not len(dims) == pair_count <= input.ndim:
        raise ValueError(f"pad: expected a pair for each of {dims=} in {input.shape}, got {pad}")
    widths, crop = [(0, 0)] * input.ndim, [slice(None)] * input.ndim
    axes = np.lib.array_utils.normalize_axis_tuple(dims, input.ndim)
    for axis, before, after in zip(axes, pad[::2], pad[1::2], strict=True):
        _check_widths(input.shape[axis], before, after, mode)
        widths[axis] = max(before, 0), max(after, 0)
        crop[axis] = slice(max(-before, 0) or None, min(after, 0) or None)
    if min(pad, default=0) >= 0:
        return apply(padding.Pad(widths, mode, value or 0), input)
    if mode == "circular":  # which wraps around what remains, whereas the others crop last
        return apply(padding.Pad(widths, mode), input[tuple(crop)])
    return apply(padding.Pad(widths, mode, value or 0), input)[tuple(crop)]


def _infer_dims(ndim: int, pair_count: int, mode: str) -> tuple[int, ...]:
    """Return the axes that PyTorch's call means. Raise ValueError if that depends on the layout."""
    last_axes = tuple(range(-1, -1 - pair_count, -1))
    if ndim not in (3, 4) or not pair_count:
        return last_axes
    spatial_axes = (-2, -3, -1, -4)[:pair_count] if ndim == 4 else (-2, -1, -3)[:pair_count]
    if pair_count == ndim - 2 and (ndim == 4 or mode != "constant"):
        return spatial_axes
    raise ValueError(
        f"pad: {2 * pair_count} numbers on {ndim} axes are ambiguous, since channels come last "
        f"here; pass dims={spatial_axes} if the tensor has channels second in PyTorch, or "
        f"dims={last_axes} if it has the same shape there"
    )


def _check_widths(length: int, before: int, after: int, mode: str) -> None:
    """Raise ValueError if an axis of `length` has too few elements to crop or to copy."""
    remaining = length + min(before, 0) + min(after, 0)
    limit = {"reflect": length - 1, "circular": remaining}.get(mode, max(before, after))
    if remaining < 0 or max(before, after) > limit:
        raise ValueError(f"pad: can't pad a length of {length} by {(before, after)} in {mode=}")
