"""Implicit GEMM plans for a convolution's fprop, dgrad and wgrad: kernel, grid and split-K.

The kernel and the split along K, which determine the order of a sum, follow from shapes alone. The
tile affects only the speed, so the autotuner can choose it without changing a bit.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.types import SAME_3X3, Pair, Shape, Window

MAX_PITCH = compiler.get_constant("conv_halo.cuh", "MAX_PITCH")
MAX_PHASES = compiler.get_constant("conv_fprop.cu", "MAX_PHASES")
VECTOR_BYTES = 16
AFFINE_BYTES = 8  # an input norm's scale and shift for one channel
SM_COUNT = 132  # of a large GPU; a constant, so that split-K is the same on every GPU
MAX_HALO_OVERHEAD = 1.35  # positions for each pixel; a 7×7 map has 1.31
MAX_NORMALIZED_CHANNELS = 512  # whose coefficients a halo kernel has shared memory for
MAX_SPLITS = 64  # of an fprop GEMM, whose last block reads all the partial sums
MIN_SPLIT_TERMS = 256  # with fewer, storing the partial sums takes longer than computing them
MIN_SPLIT_PIXELS = 768  # likewise, in wgrad
SPLIT_ALIGNMENT = 128  # pixels: a multiple of every wgrad tile's K


class Tile(NamedTuple):
    """A thread block's part of a GEMM, `m` × `n` × `k`. See `GemmTile` in kernels/gemm.cuh."""

    warpgroups: int
    slabs: int  # of 64 rows, in a warpgroup
    n: int
    k: int
    stages: int
    wgmma: bool = False

    def __str__(self) -> str:
        return f"GemmTile<{', '.join(map(str, self)).lower()}>"

    @property
    def m(self) -> int:
        """The number of rows in the tile."""
        return 64 * self.warpgroups * self.slabs

    @property
    def threads(self) -> int:
        """The number of threads in a block."""
        return 128 * self.warpgroups


class Axis(NamedTuple):
    """A convolution's lengths along one spatial axis, in pixels."""

    input: int
    output: int
    kernel: int
    stride: int
    padding: int
    dilation: int


class ConvGeometry(NamedTuple):
    """A convolution's shapes, with channels in vectors. See kernels/conv_geometry.cuh."""

    batch: int
    height: Axis
    width: Axis
    input_vectors: int
    output_vectors: int

    @property
    def output_pixels(self) -> Shape:
        """The output's shape without its channels: (N, H, W)."""
        return self.batch, self.height.output, self.width.output


@functools.lru_cache(maxsize=1024)
def get_geometry(
    window: Window, shape: Shape, input_vectors: int, output_vectors: int
) -> ConvGeometry:
    """Return the geometry of `window` over images of `shape`, [N, H, W, C]."""
    batch, *size, _ = shape
    lengths = size, window.get_output_size(*size), window.kernel_size
    height, width = map(Axis, *lengths, window.stride, window.padding, window.dilation)
    return ConvGeometry(batch, height, width, input_vectors, output_vectors)


class HaloLayout(NamedTuple):
    """Images cut into padded strips, in which a 3×3 tap is a constant offset (conv_halo.cuh)."""

    batch: int
    height: int
    width: int
    strip_width: int
    pitch: int
    padded_height: int
    strips: int
    plane_size: int = 0

    @property
    def position_count(self) -> int:
        """The number of pixels in the batch, with padding and halo."""
        return self.batch * self.strips * self.padded_height * self.pitch

    def with_plane_size(self, rows: int, remainder: int) -> "HaloLayout":
        """Return the layout whose shared-memory planes hold `rows` positions and their halo.

        The plane size is `remainder` modulo 8, which avoids bank conflicts.
        """
        size = rows + 2 * (self.pitch + 1)
        return self._replace(plane_size=size + (remainder - size) % 8)


def plan_halo(shape: Shape, out_channels: int, window: Window) -> HaloLayout | None:
    """Return the halo layout for images of `shape`, or None if the layer needs a gather kernel."""
    batch, height, width, in_channels = shape
    strips = 1 if width < MAX_PITCH else ceil_div(width, MAX_PITCH - 2)
    strip_width = ceil_div(width, strips)
    pitch = strip_width + min(strips, 2)
    layout = HaloLayout(batch, height, width, strip_width, pitch, height + 1, strips)
    is_dense = layout.position_count <= MAX_HALO_OVERHEAD * batch * height * width
    is_aligned = in_channels % 16 == 0 and out_channels % 8 == 0
    return layout if window == SAME_3X3 and is_aligned and is_dense else None


class PhaseAxis(NamedTuple):
    outputs: int
    first_output: int
    first_input: int
    first_tap: int
    taps: int


class Phase(NamedTuple):
    """The outputs that use the same taps. See kernels/conv_fprop.cu for it and its axes."""

    height: PhaseAxis
    width: PhaseAxis
    row_taps: int


class GatherAxis(NamedTuple):
    input_size: int
    output_size: int
    kernel_size: int
    stride: int
    dilation: int
    output_step: int
    tap_step: int


@dataclass(frozen=True)
class Plan:
    """One launch of a GEMM with M = `rows` and N = `columns`, in `split_count` splits along K."""

    rows: int
    columns: int
    split_count: int

    @property
    def kernel(self) -> str:
        """The name of the kernel."""
        raise NotImplementedError

    def get_grid(self, tile: Tile) -> tuple[int, int, int]:
        """Return the number of blocks along x, y and z."""
        raise NotImplementedError

    def count_steps(self, tile: Tile) -> int:
        """Return the number of iterations of a block's main loop."""
        raise NotImplementedError

    def get_stage_size(self, tile: Tile) -> int:
        """Return the number of 16-byte vectors that a block loads in one step."""
        raise NotImplementedError

    def get_arguments(self, tile: Tile) -> dict[str, Any]:
        """Return the kernel's arguments that describe the geometry."""
        raise NotImplementedError

    def get_shared_bytes(self, tile: Tile) -> int:
        """Return a block's dynamic shared memory, for all its pipeline stages."""
        return VECTOR_BYTES * min(tile.stages, self.count_steps(tile)) * self.get_stage_size(tile)


@dataclass(frozen=True)
class FpropPlan(Plan):
    split_steps: int

    def count_steps(self, tile: Tile) -> int:
        return self.split_steps

    def get_grid(self, tile: Tile) -> tuple[int, int, int]:
        return ceil_div(self.rows, tile.m) * ceil_div(self.columns, tile.n), self.split_count, 1


@dataclass(frozen=True)
class HaloFprop(FpropPlan):
    """fprop or dgrad of a 3×3 layer at stride 1, which loads each input once for all nine taps."""

    layout: HaloLayout
    in_channels: int
    kernel = "conv2d_fprop_halo"

    def get_shared_bytes(self, tile: Tile) -> int:
        table_bytes = AFFINE_BYTES * min(self.in_channels, MAX_NORMALIZED_CHANNELS)
        return super().get_shared_bytes(tile) + table_bytes

    def get_stage_size(self, tile: Tile) -> int:
        return 2 * (9 * tile.n + self.layout.with_plane_size(tile.m, 4).plane_size)

    def get_arguments(self, tile: Tile) -> dict[str, Any]:
        return {"layout": self.layout.with_plane_size(tile.m, 4)}


@dataclass(frozen=True)
class GatherFprop(FpropPlan):
    """fprop or dgrad with any window, which gathers the inputs of each tap."""

    batch: int
    height: GatherAxis
    width: GatherAxis
    phases: tuple[Phase, ...]
    kernel = "conv2d_fprop_gather"

    def get_grid(self, tile: Tile) -> tuple[int, int, int]:
        return *super().get_grid(tile)[:2], len(self.phases)

    def get_stage_size(self, tile: Tile) -> int:
        return 8 * (tile.n + tile.m + 1)

    def get_arguments(self, tile: Tile) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("batch", "height", "width", "phases")}


@dataclass(frozen=True)
class WgradPlan(Plan):
    split_size: int  # pixels or positions

    def count_steps(self, tile: Tile) -> int:
        return self.split_size // tile.k

    def get_grid(self, tile: Tile) -> tuple[int, int, int]:
        return ceil_div(self.rows, tile.m), ceil_div(self.columns, tile.n), self.split_count


@dataclass(frozen=True)
class HaloWgrad(WgradPlan):
    """wgrad of a 3×3 layer at stride 1."""

    layout: HaloLayout
    kernel = "conv2d_wgrad_halo"

    def get_stage_size(self, tile: Tile) -> int:
        return tile.n // 8 * (tile.k + 2) + 8 * self.layout.with_plane_size(tile.k, 2).plane_size

    def get_shared_bytes(self, tile: Tile) -> int:
        return super().get_shared_bytes(tile) + AFFINE_BYTES * 64

    def get_arguments(self, tile: Tile) -> dict[str, Any]:
        layout = self.layout.with_plane_size(tile.k, 2)
        return {"layout": layout, "position_count": layout.position_count}


@dataclass(frozen=True)
class GatherWgrad(WgradPlan):
    """wgrad with any window."""

    geometry: tuple[Any, ...]
    kernel = "conv2d_wgrad_gather"

    def get_stage_size(self, tile: Tile) -> int:
        return (tile.n + tile.m) // 8 * (tile.k + 1)

    def get_arguments(self, tile: Tile) -> dict[str, Any]:
        return {"geometry": self.geometry}


@functools.lru_cache(maxsize=4096)
def plan_fprop(
    shape: Shape, out_channels: int, window: Window, is_aligned: bool
) -> tuple[FpropPlan, ...]:
    """Plan the launches that convolve images of `shape`, [N, H, W, C].

    `is_aligned` says that the output is float16 with a multiple of 8 channels.
    """
    if is_aligned and (layout := plan_halo(shape, out_channels, window)):
        return (_plan_halo_fprop(layout, shape[3], out_channels),)
    axes = [
        (
            GatherAxis(size, outputs, taps, stride, dilation, 1, 1),
            [PhaseAxis(outputs, 0, -padding, 0, taps)],
        )
        for size, outputs, taps, stride, padding, dilation in _zip_axes(shape, window)
    ]  # fmt: skip
    return _plan_gather_fprop(shape[0], shape[3], out_channels, *axes)


@functools.lru_cache(maxsize=4096)
def plan_dgrad(
    shape: Shape, out_channels: int, window: Window, is_aligned: bool
) -> tuple[FpropPlan, ...]:
    """Plan the gradient of input images of `shape`, as a convolution of the output's gradient."""
    if is_aligned and (layout := plan_halo((*shape[:3], out_channels), shape[3], window)):
        return (_plan_halo_fprop(layout, out_channels, shape[3]),)
    axes = itertools.starmap(_split_into_phases, _zip_axes(shape, window))
    return _plan_gather_fprop(shape[0], out_channels, shape[3], *axes)


@functools.lru_cache(maxsize=4096)
def plan_wgrad(shape: Shape, out_channels: int, window: Window) -> WgradPlan:
    """Plan the weight gradient of a convolution of images of `shape`, [N, H, W, C]."""
    in_channels = shape[3]
    if layout := plan_halo(shape, out_channels, window):
        rows = 9 * 64 * ceil_div(in_channels, 64)
        tile_count = ceil_div(in_channels, 64) * ceil_div(out_channels, 64)
        count, size = _plan_wgrad_split_k(layout.position_count, SM_COUNT // tile_count)
        return HaloWgrad(rows, out_channels, count, size, layout)
    geometry = get_geometry(window, shape, ceil_div(in_channels, 8), ceil_div(out_channels, 8))
    rows = math.prod(window.kernel_size) * 8 * geometry.input_vectors
    tile_count = ceil_div(rows, 128) * ceil_div(out_channels, 128)
    count, size = _plan_wgrad_split_k(math.prod(geometry.output_pixels), SM_COUNT // tile_count)
    return GatherWgrad(rows, out_channels, count, size, geometry)


def _zip_axes(shape: Shape, window: Window) -> list[tuple[int, ...]]:
    """Return each axis's input size, output size, taps, stride, padding and dilation."""
    sizes: tuple[Shape, Pair] = shape[1:3], window.get_output_size(*shape[1:3])
    return [
        *zip(
            *sizes, window.kernel_size, window.stride, window.padding, window.dilation, strict=True
        )
    ]


def _split_into_phases(
    size: int, outputs: int, taps: int, stride: int, padding: int, dilation: int
) -> tuple[GatherAxis, list[PhaseAxis]]:
    """Decompose one axis of dgrad into a phase for each remainder modulo the stride.

    Flipped tap t gives input y the gradient of output (y - offset + t * dilation) / stride. Which
    taps make that an integer depends only on y modulo the stride.
    """
    offset, divisor = dilation * (taps - 1) - padding, math.gcd(stride, dilation)
    phases = []
    for first in range(min(stride, size)):
        matching_taps = [
            tap for tap in range(taps) if (first - offset + tap * dilation) % stride == 0
        ]
        tap = min(matching_taps, default=0)
        first_input = (first - offset + tap * dilation) // stride
        phases.append(
            PhaseAxis(ceil_div(size - first, stride), first, first_input, tap, len(matching_taps))
        )
    axis = GatherAxis(outputs, size, taps, 1, dilation // divisor, stride, stride // divisor)
    return axis, phases


def _plan_halo_fprop(layout: HaloLayout, in_channels: int, out_channels: int) -> HaloFprop:
    rows = layout.position_count
    count, steps = _plan_fprop_split_k(rows, out_channels, in_channels // 16, 9 * 16)
    return HaloFprop(rows, out_channels, count, steps, layout, in_channels)


def _plan_gather_fprop(
    batch: int,
    in_channels: int,
    out_channels: int,
    height: tuple[GatherAxis, list[PhaseAxis]],
    width: tuple[GatherAxis, list[PhaseAxis]],
) -> tuple[GatherFprop, ...]:
    """Plan a launch for every `MAX_PHASES` combinations of a `height` and a `width` phase."""
    all_phases = [Phase(y, x, max(x.taps, 1)) for y in height[1] for x in width[1]]
    all_phases.sort(key=lambda phase: -phase.height.taps * phase.width.taps)  # longest first
    plans = []
    for phases in itertools.batched(all_phases, MAX_PHASES):
        rows = batch * max(phase.height.outputs * phase.width.outputs for phase in phases)
        vectors = phases[0].height.taps * phases[0].width.taps * ceil_div(in_channels, 8)
        split = 1, max(ceil_div(vectors, 8), 1)
        if len(phases) == 1:
            split = _plan_fprop_split_k(rows, out_channels, split[1], 64)
        plans.append(GatherFprop(rows, out_channels, *split, batch, height[0], width[0], phases))
    return tuple(plans)


def _plan_fprop_split_k(rows: int, columns: int, step_count: int, step_terms: int) -> Pair:
    """Return the number of splits along K that fills a GPU with blocks, and the steps in each."""
    tile_count = ceil_div(rows, 64) * ceil_div(columns, 64)
    count = 1 if tile_count >= SM_COUNT else ceil_div(2 * SM_COUNT, tile_count)
    steps = max(ceil_div(step_count, min(count, MAX_SPLITS)), ceil_div(MIN_SPLIT_TERMS, step_terms))
    return ceil_div(step_count, steps), min(steps, step_count)


def _plan_wgrad_split_k(pixel_count: int, max_count: int) -> Pair:
    """Return the number of splits of the pixels, at most `max_count`, and the pixels in each."""
    size = min(max(ceil_div(pixel_count, max(max_count, 1)), MIN_SPLIT_PIXELS), pixel_count)
    size = ceil_div(size, SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT
    return ceil_div(pixel_count, size), size
