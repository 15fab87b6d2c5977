"""Winograd convolution F(4×4, 3×3): 3×3 at stride 1, padded by 1 or 0, with a quarter of the MACs.

A 4×4 tile of output is Aᵀ [(G w Gᵀ) ∘ (Bᵀ x B)] A, where x is the 6×6 input patch under it: 36
multiplications instead of 144. Transformed, a chunk would overflow a core's cache, so it is
convolved in smaller *groups* of images or of rows.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scratchnet.backends.cpu.allocator import (
    allocate_padded,
    cache_scratch_views,
    empty,
    get_scratch,
)
from scratchnet.backends.cpu.gemm import gemm_wide, prepare_gemm
from scratchnet.backends.cpu.parallel import Chunk, parallel_for, split_range
from scratchnet.backends.cpu.winograd_rows import RowSteps
from scratchnet.backends.cpu.winograd_transforms import G, Transforms, get_transforms
from scratchnet.backends.types import SAME_3X3, Array, Pair, Shape, Window

G_2D = np.kron(G, G).astype(np.float32)  # [36, 9]: both sides of G w Gᵀ at once
G_2D_T_FLIPPED = G_2D.T[::-1].copy()  # from 6×6 back to a 3×3 kernel, rotated by 180°
MIN_PARALLEL_KERNELS = 128 * 128  # fewer are too few to wake a thread for
MAX_ROW_CHANNELS = 72  # input and output channels together, for `RowSteps`

type StepsClass = type[TileSteps | RowSteps]


def _select_steps(weight: Array, window: Window) -> StepsClass:
    """Return the faster of F(4×4, 3×3) and F(4, 3) along y alone."""
    is_narrow = window == SAME_3X3 and sum(weight.shape[2:]) <= MAX_ROW_CHANNELS
    return RowSteps if is_narrow else TileSteps


class Forward:
    """The forward pass, with the weights transformed once."""

    def __init__(self, shape: Shape, weight: Array, window: Window) -> None:
        self.steps_class = _select_steps(weight, window)
        self.kernels = self.steps_class.transform_weight(weight)

    def __call__(self, chunk: Chunk, x: Array, y: Array) -> None:
        """Convolve `x`, which covers the chunk's `halo_rows`, and write its `rows` to `y`."""
        for source, target, steps in _get_groups(self.steps_class, chunk, x, y):
            steps.to_tiles(x[source])
            steps.multiply(self.kernels)
            steps.from_tiles(y[target])


class Backward:
    """The backward pass. x's gradient is the output's, convolved with the flipped kernels.

    Differentiating that convolution by its kernels gives the weights' gradient, so one transform
    of the output's gradient serves both.
    """

    def __init__(self, shape: Shape, weight: Array, window: Window, needs_input_grad: bool) -> None:
        self.steps_class, flipped = _select_steps(weight, window), weight[::-1, ::-1].swapaxes(2, 3)
        self.kernels = self.steps_class.transform_weight(flipped) if needs_input_grad else None

    def __call__(
        self, chunk: Chunk, grad: Array, x: Array, grad_x: Array | None, grad_weight: Array
    ) -> None:
        """Write `grad_x`, unless it is None, and the chunk's term of `grad_weight`.

        `grad` covers the chunk's `halo_rows`, and `x` its `rows`.
        """
        groups, terms = _get_groups(self.steps_class, chunk, grad, x), grad_weight[None]
        if len(groups) > 1:
            terms = get_scratch("kernels", (len(groups), *grad_weight.shape))
        for (source, target, steps), term in zip(groups, terms, strict=True):
            steps.to_tiles(grad[source])
            steps.compute_weight_grad(x[target], term)
            if grad_x is not None:
                steps.multiply(self.kernels)
                steps.from_tiles(grad_x[target])
        if len(groups) > 1:
            np.add.reduce(terms, 0, out=grad_weight)


class TileSteps:
    """The steps of a convolution from images of shape `source` to `target`, on one thread.

    `origin` is the source pixel under the center of the first output's window. A convolution is
    `to_tiles(source images)`, `multiply(transformed weights)` and `from_tiles(target images)`.
    """

    def __init__(self, source: Shape, target: Shape, origin: Pair) -> None:
        transforms, size = get_transforms(), (target[1], target[2])
        self.to_tiles, self.tiles = transforms.prepare_to_tiles(source, 1, origin, size, "tiles")
        products = get_scratch("temp", (6, self.tiles.shape[2], 6, target[3]))
        self.multiply = prepare_gemm(self.tiles, products.transpose(transforms.point_axes))
        self.from_tiles = transforms.prepare_from_tiles(products, target)
        self.to_target_tiles, tiles = transforms.prepare_to_tiles(target, 0, (0, 0), size, "target")
        shape = 36, target[3] * source[3]
        self.grad_kernels = allocate_padded(functools.partial(get_scratch, "temp"), shape)
        grad_kernels = self.grad_kernels.reshape(6, 6, target[3], source[3])
        self.multiply_target = prepare_gemm(tiles.swapaxes(2, 3), grad_kernels)

    @staticmethod
    def transform_weight(weight: Array) -> Array:
        """Return G w Gᵀ [6, 6, C, K] of `weight` [3, 3, C, K]."""
        in_channels, out_channels = weight.shape[2:]
        kernels = allocate_padded(empty, (36, in_channels * out_channels))
        kernels = kernels.reshape(6, 6, in_channels, out_channels)

        def transform_channels(part: slice) -> None:
            gemm_wide(G_2D, weight[:, :, part].reshape(9, -1), kernels[:, :, part].reshape(36, -1))

        if in_channels * out_channels < MIN_PARALLEL_KERNELS:
            transform_channels(slice(0, in_channels))
        else:
            parts = split_range(in_channels, MIN_PARALLEL_KERNELS // out_channels)
            parallel_for(transform_channels, parts)
        return kernels

    def compute_weight_grad(self, x: Array, out: Array) -> None:
        """Write the weight's gradient to `out` [3, 3, C, K], if the source is the output's."""
        self.to_target_tiles(x)
        self.multiply_target(self.tiles)
        gemm_wide(G_2D_T_FLIPPED, self.grad_kernels, out.reshape(9, -1))


class Group(NamedTuple):
    """The images and rows of a chunk's `source` from which those of its `target` are computed."""

    source: tuple[slice, slice]
    target: tuple[slice, slice]
    steps: TileSteps | RowSteps


def _get_groups(steps_class: StepsClass, chunk: Chunk, source: Array, target: Array) -> list[Group]:
    """Return the groups of a convolution of `source`, which covers the chunk's `halo_rows`."""
    top = chunk.rows.start - chunk.halo_rows.start
    return _plan_groups(steps_class, get_transforms(), source.shape, target.shape, top)


@cache_scratch_views
def _plan_groups(
    steps_class: StepsClass, transforms: Transforms, source: Shape, target: Shape, top: int
) -> list[Group]:
    """Split a convolution into groups. The source has `top` more rows above the target's."""
    count, height, width, _ = target
    inset = (source[2] - width) // 2  # without padding, one is inset by a pixel
    tiles_y, tiles_x = -(-height // 4), -(-width // 4)
    # Every group reads all the weights, so many channels need more tiles.
    channels = source[3], target[3]
    group_size = RowSteps.group_size if steps_class is RowSteps else transforms.group_size
    tile_count = max(group_size / sum(channels), 3 * math.prod(channels) / sum(channels))
    image_parts = _split_evenly(count, tile_count / (tiles_y * tiles_x))
    create_steps: Callable[..., TileSteps | RowSteps] = functools.cache(
        lambda *geometry: steps_class(*geometry)
    )
    groups = []
    for images in image_parts:
        image_count = images.stop - images.start
        for strip in _split_evenly(tiles_y, tile_count / tiles_x if image_count == 1 else tiles_y):
            start, stop = 4 * strip.start, min(4 * strip.stop, height)
            first = max(start + top + inset - 1, 0)
            last = min(stop + top + inset + 1, source[1])
            steps = create_steps(
                (image_count, last - first, *source[2:]),
                (image_count, stop - start, *target[2:]),
                (start + top + inset - first, inset),
            )
            groups.append(Group((images, slice(first, last)), (images, slice(start, stop)), steps))
    return groups


def _split_evenly(count: int, size: float) -> list[slice]:
    """Split `range(count)` into near-equal slices of about `size`."""
    parts = min(max(round(count / size), 1), count)
    return [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
