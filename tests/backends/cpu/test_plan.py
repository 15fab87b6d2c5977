"""Compiled inference plans, against the portable back end in float64."""

import copy

import numpy as np
import pytest

from scratchnet import Tensor, nn, no_grad
from scratchnet.backends.cpu import plan
from scratchnet.backends.cpu.plan import conv, kernels, matrices, program, strategy
from scratchnet.models.inception import Branches
from scratchnet.models.resnet import Block
from tests.backends.closeness import assert_close
from tests.backends.cpu.test_parallel import use_thread_pool


@pytest.fixture(autouse=True, params=[True, False], ids=["small GEMMs", "packing BLAS"])
def blas_kind(request, monkeypatch):
    """Plan for either kind of BLAS, whichever this processor has."""
    for module in plan, conv, matrices, strategy:
        monkeypatch.setattr(module, "has_small_gemm_kernels", lambda: request.param)
    yield
    strategy.select_strategy.cache_clear()
    matrices.block_rows.cache_clear()


@pytest.fixture(params=[False, True], ids=["whole", "split"])
def task_size(request, monkeypatch):
    """Optionally split small layers as if they were large, and their weights too."""
    if request.param:
        for module in strategy, kernels, program:
            monkeypatch.setattr(module, "TASK_SIZE", 600)
            monkeypatch.setattr(module, "MIN_SHARED_COST", 1)
        monkeypatch.setattr(strategy, "MIN_TASK_ROWS", 2)
        monkeypatch.setattr(matrices, "SMALL_GEMM_MACS", 40_000)
        monkeypatch.setattr(matrices, "MAX_DEPTH", 100)


def randomize(network, rng):
    for name, tensor in network.named_tensors().items():
        if tensor.ndim == 1 or name.endswith("fc2.weight"):
            low = 0.5 if name.endswith("running_var") else -1
            tensor.data[...] = rng.uniform(low, 1.5, tensor.shape)
    return network.eval()


def assert_plan_matches_float64(network, shape, rng):
    folded = nn.fold(randomize(network, rng))
    reference = copy.deepcopy(network).to("cpu", np.float64)
    for x in rng.standard_normal((2, *shape)):
        with no_grad():
            expected = reference(Tensor(x)).numpy()
        assert_close(folded(Tensor(x.astype(np.float32))).numpy(), expected)


# Kernel size, stride, padding and dilation.
GEOMETRIES = [
    (3, 1, 1, 1),
    (3, 1, 0, 1),
    (3, 2, 1, 1),
    (3, 1, 2, 2),
    (3, 1, (1, 4), (3, 2)),
    (3, 1, 4, 1),
    ((1, 7), 1, (0, 3), 1),
    ((7, 1), 1, (3, 0), 1),
    ((1, 3), (2, 1), (1, 1), 1),
    (5, (1, 3), 2, 1),
    (2, 2, 0, 1),
]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("shape", [(1, 21, 50, 8), (3, 7, 6, 10)], ids=str)
def test_each_tile_size_matches_direct_convolution(geometry, shape, task_size, monkeypatch, rng):
    estimate = strategy._estimate
    for tiles in (), (3,), (2, 2), (4, 4):

        def prefer_tile(*arguments, tiles=tiles):
            axes = arguments[-1]
            distance = sum(abs(axis.tile - tile) for axis, tile in zip(axes, tiles, strict=False))
            distance += 99 * (len(axes) != len(tiles))
            return estimate(*arguments)._replace(cost=distance + 1)

        monkeypatch.setattr(strategy, "_estimate", prefer_tile)
        strategy.select_strategy.cache_clear()
        layer = nn.ConvNorm(shape[3], 12, *geometry, negative_slope=0.1)
        assert_plan_matches_float64(layer, shape, rng)


@pytest.mark.parametrize("geometry", [*GEOMETRIES, (5, 1, 2, 1), (1, 1, 2, 1)], ids=str)
def test_depthwise_convolution_matches_the_portable_one(geometry, task_size, rng):
    for shape in (1, 21, 9, 10), (3, 7, 5, 4):
        layer = nn.ConvNorm(shape[3], shape[3], *geometry, groups=shape[3])
        assert_plan_matches_float64(layer, shape, rng)


def build_inception_block():
    split = Branches(nn.ConvNorm(8, 6, (1, 3)), nn.ConvNorm(8, 5, (3, 1), negative_slope=0.2))
    return nn.Sequential(
        Branches(
            nn.Sequential(nn.ConvNorm(12, 8, 1), split),
            nn.Sequential(nn.AvgPool2d(3, 1, 1), nn.ConvNorm(12, 4, 1)),
            nn.Sequential(nn.ConvNorm(12, 12), nn.ConvNorm(12, 12, groups=12)),
            nn.MaxPool2d(5, 1, 2),
            nn.Sequential(),
        ),
        nn.Tanh(),
    )


def build_pyramid():
    """A map with several readers, a sum of one with itself, and one concatenated twice."""
    layers = (
        nn.ConvNorm(12, 8, stride=2),
        nn.Sum(),
        nn.Upsample(scale_factor=3),
        nn.MaxPool2d(2, 1),
        nn.Join(),
    )
    head = nn.Conv2d(16, 8, 1), nn.Mish(), nn.Sum()
    return nn.Wiring([*layers, *head], [[-1], [0, 0], [1], [2], [3, 3], [4], [5], [3, 6]])


def build_separate_layers():
    return nn.Sequential(
        *(nn.BatchNorm(12), nn.Conv2d(12, 20, 3, padding=1), nn.BatchNorm(20), nn.ReLU()),
        *(nn.MaxPool2d(3, 2, 1), nn.BatchNorm(20), nn.Sigmoid(), nn.Conv2d(20, 20, 3, 2, 1, 1, 20)),
        *(nn.SiLU(), nn.Conv2d(20, 4, 1, bias=False), nn.AvgPool2d(2), nn.Flatten()),
    )


def build_unsupported_layers():
    return nn.Sequential(
        *(nn.ConvNorm(12, 16), nn.ConvNorm(16, 16, groups=2), Block(16, 16, 16, 1, 1, "cbam")),
        *(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
        *(nn.Conv2d(16, 4, 3, padding=1, padding_mode="reflect"), nn.GlobalAvgPool()),
    )


NETWORKS = {
    "blocks": lambda: nn.Sequential(
        nn.ResidualBlock(12, 20, 12, pool="max"), nn.ResidualBlock(12, 8, 28, pool="average")
    ),
    "gated blocks": lambda: nn.Sequential(
        Block(12, 24, 24, 2, 1, "se"), Block(24, 8, 32, 1, 1, None)
    ),
    "wide": lambda: nn.Sequential(
        nn.ConvNorm(12, 160, stride=3), Block(160, 64, 330, 2, 1, None), nn.ConvNorm(330, 256, 2)
    ),
    "inception": build_inception_block,
    "pyramid": build_pyramid,
    "separate layers": build_separate_layers,
    "unsupported layers": build_unsupported_layers,
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_plan_matches_its_network(name, batch_size, task_size, rng):
    assert_plan_matches_float64(NETWORKS[name](), (batch_size, 14, 11, 12), rng)


@pytest.mark.parametrize("geometry", [(3, 1), (3, 2), (1, 1)], ids=str)
def test_tasks_may_split_the_output_channels(geometry, monkeypatch, rng):
    estimate = strategy._estimate
    monkeypatch.setattr(
        strategy,
        "_estimate",
        lambda *arguments: estimate(*arguments)._replace(part_count=1, slice_count=2),
    )
    first, second = (nn.ConvNorm(200, 200, *geometry, negative_slope=0.1) for _ in range(2))
    network = nn.Wiring([first, second, nn.Sum()], [[-1], [-1], [0, 1]])
    assert_plan_matches_float64(network, (1, 8, 9, 200), rng)


@pytest.mark.parametrize(("batch_size", "group_macs"), [(1, 1), (3, 1 << 30), (11, 1)])
def test_a_plan_is_bitwise_equal_on_any_number_of_threads(
    batch_size, group_macs, task_size, monkeypatch, rng
):
    monkeypatch.setattr(plan, "MIN_GROUP_MACS", group_macs)
    monkeypatch.setattr(plan, "MIN_MACS_PER_WEIGHT", 300)
    layers = NETWORKS["blocks"]().layers[0], build_inception_block(), nn.ConvNorm(51, 256)
    network = randomize(nn.Sequential(*layers), rng)
    x, outputs = Tensor(rng.standard_normal((batch_size, 18, 16, 12), np.float32)), []
    for thread_count in 1, 2, 5:
        with use_thread_pool(thread_count):
            outputs.append(nn.fold(network)(x).numpy())
    assert_close(outputs[0], network(x).numpy())
    assert len({y.tobytes() for y in outputs}) == 1


def test_non_finite_values_reach_neither_another_image_nor_a_later_call(task_size, rng):
    folded = nn.fold(randomize(NETWORKS["blocks"](), rng))
    x = rng.standard_normal((3, 13, 10, 12), np.float32)
    expected, corrupt = folded(Tensor(x)).numpy(), x.copy()
    corrupt[1] = np.nan
    y = folded(Tensor(corrupt)).numpy()
    assert np.isnan(y[1]).all() and np.array_equal(y[::2], expected[::2])
    assert np.array_equal(folded(Tensor(x)).numpy(), expected)


def test_an_error_in_one_lane_stops_every_thread():
    calls = []
    stages = [[[int], [lambda: 1 / 0], [int]], [[lambda: calls.append(1)]]]
    with use_thread_pool(3), pytest.raises(ZeroDivisionError):
        program._run_stages(stages, 3)
    assert not calls
