import numpy as np
import pytest

from scratchnet import Tensor, nn, no_grad
from scratchnet.models.resnet import Block
from scratchnet.nn.folding import FoldedSum
from tests.backends.closeness import assert_close


@pytest.fixture
def network(backend, rng):
    """A first layer, Winograd with a residual, a wide layer and a grouped one."""
    with nn.seeded(0):
        layers = nn.ConvNorm(3, 16, 3, 2, negative_slope=0.1), Block(16, 16, 16, 1, 1, None)
        wide = nn.ConvNorm(16, 192, 1), nn.ConvNorm(192, 192), nn.ConvNorm(192, 192, groups=192)
    network = nn.Sequential(*layers, *wide).to(backend)
    with no_grad():
        network(Tensor(rng.random((2, 12, 12, 3), np.float32), backend=backend))
    return network


def test_a_folded_network_matches_eval_mode_across_input_shapes(network, backend, rng):
    folded = nn.fold(network)
    assert network.training and all(p.requires_grad for p in network.parameters())
    for shape in (1, 26, 26, 3), (3, 8, 14, 3), (1, 26, 26, 3), (1, 26, 26, 3):
        x = Tensor(rng.random(shape, np.float32), backend=backend)
        assert_close(folded(x).numpy(), network.eval()(x).numpy())


@pytest.mark.parametrize(("out_channels", "pool"), [(8, None), (16, "max"), (8, "average")])
def test_a_folded_residual_block_matches_eval_mode(out_channels, pool, backend, rng):
    block = nn.ResidualBlock(8, 8, out_channels, pool=pool).to(backend)
    x = Tensor(rng.standard_normal((2, 8, 8, 8), np.float32), backend=backend)
    with no_grad():
        block(x)
        assert_close(nn.fold(block)(x).numpy(), block.eval()(x).numpy())


def test_a_subclass_of_the_residual_block_still_works_once_folded(backend, rng):
    class Doubled(nn.ResidualBlock):
        def forward(self, x):
            return super().forward(x) * 2

    block = Doubled(8, 8, 16).to(backend).eval()
    x = Tensor(rng.standard_normal((2, 8, 8, 8), np.float32), backend=backend)
    with no_grad():
        assert_close(nn.fold(block)(x).numpy(), block(x).numpy())


def test_a_folded_network_refuses_to_give_gradients(network, backend):
    with pytest.raises(RuntimeError, match="no gradients"):
        nn.fold(network)(Tensor(np.ones((1, 8, 8, 3), np.float32), True, backend))


@pytest.mark.parametrize(
    ("sources", "is_fused"),
    [
        ([[-1], [0], [1], [2, 0], [3]], True),
        ([[-1], [0], [1], [2, -1], [3]], True),  # it broadcasts the input's one channel
        ([[-1], [0], [1], [2, 0], [3, 2]], False),  # the branch has a second reader
    ],
)
def test_a_sum_after_a_layer_is_folded_into_it(backend, rng, sources, is_fused):
    layers = nn.ConvNorm(1, 8), nn.ConvNorm(8, 4, 1), nn.ConvNorm(4, 8, negative_slope=0.1)
    network = nn.Wiring([*layers, nn.Sum(), nn.Sum()], sources).to(backend).eval()
    x = Tensor(rng.standard_normal((2, 6, 5, 1), np.float32), backend=backend)
    folded = nn.fold(network)
    assert isinstance(folded.layers[3], FoldedSum) == is_fused
    assert_close(folded(x).numpy(), network(x).numpy())


def test_a_subclass_of_wiring_sees_each_layers_output_once_folded(backend, rng):
    class FirstOutput(nn.Wiring):
        def forward(self, x):
            return next(self.iterate_outputs(x))[1]

    network = FirstOutput([nn.ConvNorm(3, 3), nn.Sum()], [[-1], [0, -1]]).to(backend).eval()
    x = Tensor(rng.standard_normal((1, 4, 4, 3), np.float32), backend=backend)
    assert_close(nn.fold(network)(x).numpy(), network(x).numpy())
