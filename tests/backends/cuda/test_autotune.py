import numpy as np
import pytest

from scratchnet.backends.cuda import autotune, graphs
from scratchnet.backends.cuda.autotune import list_mma_tiles, list_wgmma_tiles
from scratchnet.backends.cuda.conv import DenseConvolution
from scratchnet.backends.cuda.conv_plan import plan_dgrad, plan_fprop, plan_wgrad
from scratchnet.backends.cuda.gemm import Epilogue
from scratchnet.backends.types import SAME_3X3, Window
from tests.backends.cuda.test_conv import check_convolution
from tests.backends.cuda.test_fused import build_case, run_step
from tests.emulator import create_emulated_backend, inject_fault
from tests.emulator.fake_cupy import SHARED_KIB

LAYER = (1, 7, 7, 48), 48, SAME_3X3


@pytest.mark.parametrize("list_tiles", [list_mma_tiles, list_wgmma_tiles])
def test_the_tile_changes_no_bit_of_a_step(create_gpu, list_tiles):
    def run_with_tile(index):
        gpu = create_gpu(architecture=90) if create_gpu is create_emulated_backend else create_gpu()
        if not list_tiles("conv2d_fprop_halo", gpu.architecture):
            pytest.skip("needs a Hopper GPU")
        gpu.select_tile = lambda plan, *_: list_tiles(plan.kernel, gpu.architecture)[index]
        network, x = build_case("identity, then a layer", (2, 9, 14, 16))
        results = run_step(network.to(gpu), gpu, x)
        assert all(np.isfinite(array).all() for array in results.values())
        return {path: array.tobytes() for path, array in results.items()}

    assert run_with_tile(0) == run_with_tile(-1)


@pytest.mark.parametrize("architecture", [75, 80, 86, 90, 120])
@pytest.mark.parametrize("width", [7, 62, 244])
@pytest.mark.parametrize("window", [SAME_3X3, Window((7, 7), (2, 2), (3, 3))])
@pytest.mark.parametrize("channels", [16, 2048])
def test_every_gemm_has_a_tile_that_fits_in_shared_memory(architecture, width, window, channels):
    layer = (8, 64, width, channels), channels, window
    for plan in *plan_fprop(*layer, True), *plan_dgrad(*layer, True), plan_wgrad(*layer):
        tiles = list_mma_tiles(plan.kernel, architecture)
        assert autotune.rank_tiles(plan, tiles, 1024 * SHARED_KIB[architecture])


def test_real_timing_finds_a_tile_for_each_gemm(create_gpu, tmp_path, caplog):
    check_convolution(gpu := create_gpu(tune=True, cache_directory=tmp_path), *LAYER, np.float16)
    assert len(gpu._selected_tiles) == 2  # dgrad has the shape of fprop
    assert not caplog.messages


@pytest.fixture
def timed_tiles(monkeypatch):
    """The tiles that have been timed, on a GPU where the one with most rows is the fastest."""
    tiles = []

    def time_trial(cupy, launch):
        tiles.append(launch.keywords["Tile"])
        return 1 / tiles[-1].m

    monkeypatch.setattr(graphs, "measure_gpu_seconds", time_trial)
    return tiles


def tune_layer(cache_directory):
    gpu = create_emulated_backend(architecture=90, tune=True, cache_directory=cache_directory)
    check_convolution(gpu, *LAYER, np.float16)
    return {plan.kernel: tile for (plan, _), tile in gpu._selected_tiles.items()}


def test_the_fastest_tile_is_kept_on_disk_and_a_corrupt_entry_is_timed_again(timed_tiles, tmp_path):
    selected = tune_layer(tmp_path)
    timing_count = len(timed_tiles)
    assert (
        selected["conv2d_fprop_halo"]
        == max(timed_tiles[:3], key=lambda tile: tile.m)
        != timed_tiles[0]
    )
    assert all(tile.wgmma for tile in selected.values())
    assert (tune_layer(tmp_path), len(timed_tiles)) == (selected, timing_count)

    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes().replace(b"true", b"false"))
    assert (tune_layer(tmp_path), len(timed_tiles)) == (selected, 2 * timing_count)


def test_wgmma_is_not_used_if_it_fails_its_exact_check(timed_tiles, tmp_path, monkeypatch, caplog):
    inject_fault(monkeypatch, "conv_fprop.cu", "(outer_stride) << 32", "(0) << 32")
    selected = tune_layer(tmp_path)
    assert not selected["conv2d_fprop_halo"].wgmma and selected["conv2d_wgrad_halo"].wgmma
    assert "true> disagrees with GemmTile" in caplog.text


def test_a_split_k_gemm_is_reduced_at_every_launch_that_is_timed(gpu):
    x, weight = gpu.create_ternary_array((1, 7, 7, 64)), gpu.create_ternary_array((3, 3, 64, 48))
    layer = DenseConvolution(gpu, x, weight, SAME_3X3)
    assert plan_fprop(*layer.problem, True)[0].split_count > 1
    y, launch = layer.prepare_forward(Epilogue())
    launch()
    expected = gpu.to_host(y)
    y.fill(np.nan)
    launch()
    np.testing.assert_array_equal(gpu.to_host(y), expected)
