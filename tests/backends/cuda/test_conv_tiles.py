"""Every tile of every tensor-core kernel, on shapes that fill none of them evenly."""

import numpy as np
import pytest

from scratchnet.backends.cuda.autotune import list_mma_tiles, list_wgmma_tiles
from scratchnet.backends.types import SAME_3X3, Window
from tests.backends.cuda.test_conv import check_convolution
from tests.emulator import create_emulated_backend

STRIDED = Window((3, 2), (2, 1), (1, 1))
SHAPES = {
    "conv2d_fprop_halo": ((2, 9, 14, 80), 48, SAME_3X3),
    "conv2d_fprop_gather": ((2, 13, 10, 72), 40, STRIDED),
    "conv2d_wgrad_halo": ((5, 10, 12, 80), 40, SAME_3X3),
    "conv2d_wgrad_gather": ((7, 13, 10, 24), 72, STRIDED),
}


def list_tiles(architecture):
    return [
        pytest.param(architecture, kernel, tile, id=f"sm_{architecture}-{kernel}-{tile}")
        for kernel in SHAPES
        for tile in (list_wgmma_tiles if architecture == 90 else list_mma_tiles)(
            kernel, architecture
        )
    ]


def force_tile(gpu, kernel, tile):
    """Return a list that grows with each GEMM that uses the tile."""
    select_tile, uses = gpu.select_tile, []

    def select(plan, *arguments):
        if plan.kernel != kernel:
            return select_tile(plan, *arguments)
        uses.append(plan)
        return tile

    gpu.tune, gpu.select_tile = False, select
    return uses


@pytest.mark.parametrize(
    ("architecture", "kernel", "tile"), [*list_tiles(75), *list_tiles(86), *list_tiles(90)]
)
def test_every_tile_is_exact(create_gpu, architecture, kernel, tile):
    if create_gpu is create_emulated_backend:
        gpu = create_gpu(architecture=architecture)
    elif (gpu := create_gpu()).architecture < architecture or (
        tile.wgmma and gpu.architecture != 90
    ):
        pytest.skip("the tile is for another architecture")
    uses = force_tile(gpu, kernel, tile)
    check_convolution(gpu, *SHAPES[kernel], np.float16)
    assert uses
