import math

import numpy as np
import pytest

import scratchnet as sn
from scratchnet import nn
from scratchnet.nn import init
from tests.backends.closeness import assert_close

# Each layer with the fan-in and fan-out that PyTorch computes for it.
FANS = {
    "linear": (lambda: nn.Linear(200, 50), 200, 50),
    "conv1d": (lambda: nn.Conv1d(80, 30, 5), 400, 150),
    "grouped": (lambda: nn.Conv2d(40, 120, 3, groups=4), 90, 1080),
    "transposed": (lambda: nn.ConvTranspose2d(100, 25, 2), 100, 400),
}


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
@pytest.mark.parametrize("name", FANS)
def test_deviations_follow_pytorchs_fans(name, distribution):
    create_layer, fan_in, fan_out = FANS[name]
    kaiming, xavier = (getattr(init, f"{kind}_{distribution}_") for kind in ("kaiming", "xavier"))
    with nn.seeded(0):
        weight = create_layer().weight
        deviations = [
            kaiming(weight, a=0.5).numpy().std(),
            kaiming(weight, mode="fan_out", nonlinearity="relu").numpy().std(),
            xavier(weight, init.calculate_gain("tanh")).numpy().std(),
        ]
    expected = np.sqrt([1.6 / fan_in, 2 / fan_out, 50 / 9 / (fan_in + fan_out)])
    assert deviations == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("low", "high"), [(-2, 2), (-1, math.inf), (0.1, 0.9), (6, math.inf)])
def test_truncated_normal_has_the_analytic_mean(low, high):
    with nn.seeded(0):
        tensor = init.trunc_normal_(sn.zeros(20_000), 1, 0.5, 1 + low / 2, 1 + high / 2)
    values = 2 * (tensor.numpy() - 1)
    mass = (math.erfc(low / 2**0.5) - math.erfc(high / 2**0.5)) / 2
    mean = (math.exp(-(low**2) / 2) - math.exp(-(high**2) / 2)) / (2 * math.pi) ** 0.5 / mass
    assert low - 1e-6 <= values.min() <= values.max() <= high + 1e-6
    assert abs(values.mean() - mean) < 4 * values.std() / len(values) ** 0.5


@pytest.mark.parametrize("shape", [(3, 3, 2, 5), (4, 9)])
def test_orthogonal_weights_have_equal_singular_values(shape):
    matrix = init.orthogonal_(sn.zeros(shape), gain=2).numpy().reshape(-1, shape[-1])
    assert_close(np.linalg.svdvals(matrix), np.full(min(matrix.shape), 2))


def test_constants_are_written_in_place_and_invalidate_a_graph(backend):
    layer = nn.Linear(2, 3).to(backend)
    data, loss = layer.weight.data, layer(sn.ones(1, 2, device=backend)).sum()
    assert init.eye_(layer.weight) is layer.weight and layer.weight.data is data
    assert layer.weight.tolist() == [[1, 0, 0], [0, 1, 0]]
    assert [fill(layer.bias).sum().item() for fill in (init.ones_, init.zeros_)] == [3, 0]
    with pytest.raises(RuntimeError, match="updated in place"):
        loss.backward()


def test_manual_seed_and_a_generator_each_reproduce_the_values():
    def draw(seed):
        sn.manual_seed(seed)
        layers = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), nn.Dropout())
        separate = init.uniform_(sn.zeros(3), generator=sn.Generator().manual_seed(5))
        return [x.tolist() for x in layers.state_dict().values()], separate.tolist()

    assert draw(0) == draw(0)
    assert draw(0)[0] != draw(1)[0] and draw(0)[1] == draw(1)[1]


def test_skip_init_skips_parameters_but_not_other_tensors():
    with init.skip_init():
        assert not nn.Embedding(3, 2).weight.numpy().any()
        assert init.ones_(sn.zeros(2)).tolist() == [1, 1]


def test_a_raw_array_is_refused():
    with pytest.raises(TypeError, match=r"without `\.data`"):
        init.normal_(nn.Linear(2, 2).weight.data)
