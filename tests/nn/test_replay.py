"""When a folded network replays a trace on the CPU, and when it must not."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from scratchnet import Tensor, nn
from scratchnet.backends.cpu import CpuBackend
from scratchnet.nn import replay
from scratchnet.nn.summary import summarize
from tests.backends.closeness import assert_close


@pytest.fixture
def network():
    with nn.seeded(0):
        blocks = nn.Sequential(nn.ConvNorm(3, 8), nn.ResidualBlock(8, 8, 8, pool="max"))
        return nn.Sequential(blocks, nn.Conv2d(8, 8, 1), nn.GlobalAvgPool(), nn.Linear(8, 4)).eval()


@pytest.fixture
def plans(monkeypatch):
    """A weak reference to each plan that is compiled."""
    references, compile_graph = [], CpuBackend.compile_graph

    def compile_and_record(*arguments):
        references.append(weakref.ref(plan := compile_graph(*arguments)))
        return plan

    monkeypatch.setattr(CpuBackend, "compile_graph", compile_and_record)
    return references


def create_images(rng, side=8):
    return Tensor(rng.standard_normal((2, side, side, 3), np.float32))


def test_a_network_is_one_plan_that_its_first_call_already_runs(network, plans, rng):
    folded, x = nn.fold(network), create_images(rng)
    assert np.array_equal(folded(x).numpy(), folded(x).numpy())
    assert len(plans) == 1


def test_later_calls_change_neither_an_output_nor_an_input(network, rng):
    folded, x = nn.fold(network.layers[0]), create_images(rng)
    saved_input, y = x.numpy(), folded(x)
    saved_output = y.numpy()
    folded(create_images(rng))
    assert np.array_equal(y.data, saved_output) and np.array_equal(x.data, saved_input)


def test_threads_can_share_a_folded_network(network, rng):
    folded, images = nn.fold(network), [create_images(rng, 8 + i % 3) for i in range(24)]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(folded, images))
    for x, y in zip(images, outputs, strict=True):
        assert np.array_equal(y.data, folded(x).data)


def test_only_the_plans_of_recent_shapes_are_kept_and_only_with_their_network(network, plans, rng):
    folded = nn.fold(network)
    gc.disable()
    try:
        for side in range(4, 7 + replay.MAX_REPLAYS):
            folded(create_images(rng, side))
        assert [bool(plan()) for plan in plans] == [False] * 3 + [True] * replay.MAX_REPLAYS
        del folded
        assert not any(plan() for plan in plans)
    finally:
        gc.enable()


def test_a_users_module_may_branch_on_its_input(network, plans, rng):
    class Branching(nn.Module):
        def __init__(self):
            self.body = network

        def forward(self, x):
            return self.body(x if x.data.sum() > 0 else x * 2)

    original = nn.Sequential(Branching())
    folded, x = nn.fold(original), abs(create_images(rng))
    for images in x, -x, x:
        assert_close(folded(images).numpy(), original(images).numpy())
    assert len(plans) == 1


def test_a_hook_that_is_added_after_a_replay_runs_until_it_is_removed(network, rng):
    folded, x = nn.fold(network), create_images(rng)
    expected = folded(x).numpy()
    handle = folded.layers[0].layers[1].register_forward_hook(lambda module, args, y: y * 0)
    assert not folded(x).numpy().any()
    handle.remove()
    assert np.array_equal(folded(x).numpy(), expected)


def test_a_layer_that_has_a_hook_keeps_it_when_folded(network, rng):
    network.layers[0].layers[1].second.norm.register_forward_hook(lambda module, args, y: y + 1)
    x = create_images(rng)
    assert_close(nn.fold(network)(x).numpy(), network(x).numpy())


def test_a_replay_follows_a_replaced_layer(network, rng):
    folded, x = nn.fold(network), create_images(rng)
    folded(x)
    for module in folded, network:
        module.layers[0].layers = module.layers[0].layers[:1]
    assert_close(folded(x).numpy(), network(x).numpy())


@pytest.mark.parametrize(
    "update",
    [
        lambda layer: layer.load_state_dict({k: v + 1 for k, v in layer.state_dict().items()}),
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: nn.init.ones_(layer.weight),
    ],
)
def test_only_the_original_parameters_can_be_updated(update):
    folded = nn.fold(layer := nn.Linear(4, 64).requires_grad_(False))
    with pytest.raises(RuntimeError, match="parameters are read-only"):
        update(folded)
    assert np.array_equal(folded.weight.data, layer.weight.data)
    update(layer)
    assert not np.array_equal(folded.weight.data, layer.weight.data)


def test_a_folded_network_keeps_the_weights_that_it_was_folded_with(network, rng):
    folded, x = nn.fold(network), create_images(rng)
    expected = network(x).numpy()
    network.load_state_dict({name: values + 1 for name, values in network.state_dict().items()})
    assert_close(folded(x).numpy(), expected)


def test_flops_are_counted_after_a_replay(network, rng):
    folded = nn.fold(network)
    folded(Tensor(np.zeros((1, 8, 8, 3), np.float32)))
    actual, expected = ([row.flops for row in summarize(x, (8, 8, 3))] for x in (folded, network))
    assert actual == expected


def test_a_copy_of_a_folded_network_runs(network, rng):
    folded, x = nn.fold(network), create_images(rng)
    expected = folded(x).numpy()
    for other in copy.deepcopy(folded), nn.fold(folded):
        assert np.array_equal(other(x).numpy(), expected)


def test_a_strided_input_and_an_input_of_the_wrong_shape(network, rng):
    folded, x = nn.fold(network), create_images(rng, 16)[:, ::2, ::-2]
    assert_close(folded(x).numpy(), network(x).numpy())
    with pytest.raises(ValueError, match="expected images"):
        folded(x[..., :2])
