"""GEMM tiles and the autotuner: a cost model ranks them, and the best are checked and timed."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from scratchnet.backends.cuda import compiler, graphs
from scratchnet.backends.cuda.conv_plan import SM_COUNT, VECTOR_BYTES, HaloFprop, Plan, Tile
from scratchnet.backends.cuda.device import CudaDevice
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.types import Array, Shape

CANDIDATE_COUNT = 3
MIN_BLOCKS = 100  # a tile that leaves more of a large GPU idle is used only if all do
# The approximate throughput of one SM. These only rank tiles.
LOADED_BYTES_PER_CYCLE = 32
OPERAND_BYTES_PER_CYCLE = 128  # read from shared memory
MACS_PER_CYCLE = 2048
AMPERE = 80  # the first architecture with asynchronous copies

type TileTable = dict[str, list[tuple[int, int, int, int, int]]]

# Within 64 KB. The next step waits in registers, which leaves fewer for accumulators.
_TURING_TILES: TileTable = {
    "conv2d_fprop_halo": [
        (1, 1, 32, 16, 2), (1, 2, 32, 16, 2), (1, 2, 64, 16, 2), (2, 2, 64, 16, 2),
    ],
    "conv2d_fprop_gather": [(1, 1, 32, 64, 2), (1, 1, 64, 64, 2), (1, 2, 64, 64, 2)],
    "conv2d_wgrad_halo": [(3, 3, 32, 64, 2)],
    "conv2d_wgrad_gather": [(1, 1, 32, 64, 2), (1, 2, 64, 64, 2)],
}  # fmt: skip
# Within 99 KB, for every later GPU.
_MMA_TILES: TileTable = {
    "conv2d_fprop_halo": [
        (1, 1, 32, 16, 3), (1, 2, 32, 16, 3), (1, 2, 64, 16, 2), (2, 2, 64, 16, 3),
    ],
    "conv2d_fprop_gather": [
        (1, 1, 32, 64, 4), (1, 1, 64, 64, 3), (1, 2, 64, 64, 3), (2, 1, 128, 64, 3),
    ],
    "conv2d_wgrad_halo": [(3, 3, 32, 128, 2), (3, 3, 64, 128, 2)],
    "conv2d_wgrad_gather": [(1, 1, 32, 64, 4), (1, 2, 64, 64, 3), (2, 2, 64, 64, 2)],
}  # fmt: skip
_WGMMA_TILES: TileTable = {
    "conv2d_fprop_halo": [
        (1, 1, 32, 16, 5), (2, 1, 32, 16, 5), (2, 2, 32, 16, 3), (1, 1, 64, 16, 3),
        (2, 1, 64, 16, 3), (2, 2, 64, 16, 3), (2, 2, 128, 16, 4),
    ],
    "conv2d_fprop_gather": [
        (1, 1, 32, 64, 6), (2, 1, 32, 64, 3), (1, 1, 64, 64, 5), (2, 1, 64, 64, 3),
        (2, 1, 128, 64, 3), (2, 2, 128, 64, 4),
    ],
    "conv2d_wgrad_halo": [(3, 3, 32, 128, 4), (3, 3, 64, 128, 4)],
    "conv2d_wgrad_gather": [
        (1, 1, 32, 64, 6), (2, 1, 32, 64, 5), (1, 1, 64, 64, 6), (2, 1, 64, 64, 6),
        (2, 1, 128, 64, 6),
    ],
}  # fmt: skip


class Trial(NamedTuple):
    """A GEMM on operands whose sums are exact, and the arrays that it writes."""

    launch: Callable[[], None]
    outputs: Sequence[Array]


def list_mma_tiles(kernel: str, architecture: int) -> list[Tile]:
    """Return the `mma.sync` tiles of `kernel` for `architecture`, such as 86 for sm_86."""
    return [Tile(*row) for row in (_MMA_TILES if architecture >= AMPERE else _TURING_TILES)[kernel]]


def list_wgmma_tiles(kernel: str, architecture: int) -> list[Tile]:
    """Return the `wgmma` tiles of `kernel`, of which only Hopper has any."""
    return [
        Tile(*row, wgmma=True) for row in _WGMMA_TILES[kernel] if architecture == compiler.HOPPER
    ]


def estimate_cycles(plan: Plan, tile: Tile) -> float:
    """Return the cycles of the busiest SM, assuming that loads and MMAs overlap by half."""
    terms = tile.k * (9 if isinstance(plan, HaloFprop) else 1)
    operand_bytes = 2 * terms * tile.m // 64 * (64 + tile.n)
    mma_cycles = max(
        tile.m * tile.n * terms / MACS_PER_CYCLE, operand_bytes / OPERAND_BYTES_PER_CYCLE
    )
    load_cycles = VECTOR_BYTES * plan.get_stage_size(tile) / LOADED_BYTES_PER_CYCLE
    step = max(mma_cycles, load_cycles) + min(mma_cycles, load_cycles) / 2
    return ceil_div(math.prod(plan.get_grid(tile)), SM_COUNT) * plan.count_steps(tile) * step


def rank_tiles(plan: Plan, tiles: Sequence[Tile], max_shared_bytes: int) -> list[Tile]:
    """Return the `tiles` that suit `plan` and fit in shared memory, by ascending estimated time."""
    tiles = [tile for tile in tiles if plan.get_shared_bytes(tile) <= max_shared_bytes]
    tiles = [tile for tile in tiles if tile.n < 2 * max(plan.columns, 32)]
    large_grid_tiles = [tile for tile in tiles if math.prod(plan.get_grid(tile)) >= MIN_BLOCKS]
    return sorted(large_grid_tiles or tiles, key=lambda tile: estimate_cycles(plan, tile))


class Autotuner(CudaDevice):
    """Selects each GEMM's tile, and caches the choice in memory and on disk."""

    @functools.cached_property
    def _selected_tiles(self) -> dict[tuple[Plan, tuple[int, ...]], Tile]:
        return {}

    def select_tile(
        self, plan: Plan, template: tuple[int, ...], create_trial: Callable[[Tile], Trial]
    ) -> Tile:
        """Return the tile for `plan`. Without `tune`, it is the cost model's best `mma.sync` tile.

        `template` holds the kernel's other template arguments, and `create_trial` creates a launch
        with a given tile for checking and timing.
        """
        if (plan, template) in self._selected_tiles:
            return self._selected_tiles[plan, template]
        mma_tiles, wgmma_tiles = (
            rank_tiles(plan, list_tiles(plan.kernel, self.architecture), self.max_shared_bytes)
            for list_tiles in (list_mma_tiles, list_wgmma_tiles)
        )
        tile, candidates = mma_tiles[0], (wgmma_tiles or mma_tiles)[:CANDIDATE_COUNT]
        if self.tune and candidates != [tile]:
            if self.xp.cuda.get_current_stream().is_capturing():
                return tile
            kernel = compiler.parse_kernels()[plan.kernel]
            driver = self.xp.cuda.runtime.driverGetVersion()
            key = self.description, driver, compiler.get_source(kernel.file), plan, template
            by_name = {str(option).encode(): option for option in (tile, *candidates)}
            if (name := self.cache.read(key)) not in by_name:
                instances = [kernel.format_instance([t, *template]) for t in by_name.values()]
                self._compile_in_parallel(kernel.file, instances)
                name = str(self._find_fastest_tile(tile, candidates, create_trial)).encode()
                self.cache.write(key, name)
            tile = by_name[name]
        self._selected_tiles[plan, template] = tile
        return tile

    def create_ternary_array(self, shape: Shape) -> Array:
        """Return a float16 array of random -1, 0 and 1, whose sums of products are exact."""
        values = self.xp.empty(shape, np.float16)
        self.launch.for_each("fill_ternary", values.size, values=values)
        return values

    def _compile_in_parallel(self, file: str, instances: list[str]) -> None:
        build = functools.partial(self.launch.compiler.build_program, file)
        with ThreadPoolExecutor() as threads:
            list(threads.map(build, instances))

    def _find_fastest_tile(
        self, reference: Tile, candidates: list[Tile], create_trial: Callable[[Tile], Trial]
    ) -> Tile:
        """Return the fastest of the `candidates` that give exactly the results of `reference`."""
        expected, seconds = create_trial(reference), {}
        expected.launch()
        for tile in candidates:
            trial = create_trial(tile)
            trial.launch()
            if self._have_same_bits(trial.outputs, expected.outputs):
                seconds[tile] = graphs.measure_gpu_seconds(self.xp, trial.launch)
            else:
                message = f"{tile} disagrees with {reference} on this GPU, and is not used"
                logging.getLogger("scratchnet").warning(message)
        return min(seconds, key=seconds.__getitem__, default=reference)

    def _have_same_bits(self, arrays: Sequence[Array], others: Sequence[Array]) -> bool:
        """Return whether each of `arrays` equals its counterpart in `others` bit for bit."""
        differs = self.allocate_zeros((1,), np.int32)
        for pair in zip(arrays, others, strict=True):
            a, b = (array.view(np.uint16) for array in pair)
            self.launch.for_each("compare_bits", a.size, a=a, b=b, differs=differs)
        return not self.to_host(differs).item()
