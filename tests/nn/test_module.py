import copy

import numpy as np
import pytest

from scratchnet import Tensor, get_backend, nn, optim
from scratchnet.nn.init import skip_init
from tests.backends.closeness import assert_close

IMAGES = np.random.default_rng(0).standard_normal((2, 4, 4, 3), np.float32)


def build_network():
    return nn.Sequential(nn.ConvNorm(3, 4), nn.GlobalAvgPool(), nn.Dropout(), nn.Linear(4, 2))


def build_seeded_network(seed=0):
    with nn.seeded(seed):
        return build_network()


def are_states_equal(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def test_state_holds_every_parameter_and_buffer_by_its_path():
    assert {path: x.shape for path, x in build_seeded_network().state_dict().items()} == {
        "layers.0.weight": (3, 3, 3, 4),
        "layers.0.norm.weight": (4,),
        "layers.0.norm.bias": (4,),
        "layers.0.norm.running_mean": (4,),
        "layers.0.norm.running_var": (4,),
        "layers.2.stream": (2,),
        "layers.3.weight": (4, 2),
        "layers.3.bias": (2,),
    }


def test_parameters_leave_out_buffers_and_count_a_shared_layer_once():
    shared = nn.Linear(3, 3)
    assert build_seeded_network().count_parameters() == 108 + 4 + 4 + 8 + 2
    assert nn.Sequential(shared, shared).parameters() == [shared.weight, shared.bias]


def test_loaded_state_makes_another_model_train_and_predict_alike(backend):
    first, second = build_seeded_network(0).to(backend), build_seeded_network(1).to(backend)
    x = Tensor(IMAGES, backend=backend)
    first(x)
    second.load_state_dict(first.state_dict())
    assert np.array_equal(first(x), second(x))
    assert np.array_equal(first.eval()(x), second.eval()(x))


def test_state_shares_no_memory_with_the_model_either_way(backend):
    model = build_seeded_network().to(backend)
    saved, loaded = model.state_dict(), build_seeded_network().state_dict()
    model.load_state_dict(loaded)
    model(Tensor(IMAGES, backend=backend))
    assert are_states_equal(saved, build_seeded_network().state_dict())
    assert are_states_equal(loaded, saved)
    assert not are_states_equal(model.state_dict(), saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers.3.bias": None}, r"layers.3.bias has shape \(2,\) in the model and None in"),
        ({"extra": np.ones(1)}, r"extra has shape None in the model and \(1,\) in"),
        ({"layers.3.bias": np.ones(1)}, r"layers.3.bias has shape \(2,\) in the model and \(1,\)"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    model = build_seeded_network(0)
    state = {
        path: x
        for path, x in (build_seeded_network(1).state_dict() | change).items()
        if x is not None
    }
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    assert are_states_equal(model.state_dict(), build_seeded_network(0).state_dict())


def test_moved_model_gives_the_same_outputs_and_learns_there(backend):
    model = build_seeded_network()
    expected = copy.deepcopy(model)(Tensor(IMAGES))
    assert model.to(backend) is model and model.backend is backend
    y = model(Tensor(IMAGES, backend=backend))
    y.sum().backward()
    assert_close(y, expected)
    assert {parameter.grad.backend for parameter in model.parameters()} == {backend}


def test_to_changes_only_floats_and_keeps_frozen_parameters_frozen():
    model, portable = build_seeded_network(), get_backend("portable")
    model.layers[0].weight.requires_grad = False
    model.to(portable, np.float64)(Tensor(IMAGES, backend=portable)).sum().backward()
    types = {path: x.dtype for path, x in model.state_dict().items()}
    assert types.pop("layers.2.stream") == np.uint32 and set(types.values()) == {np.dtype(float)}
    assert model.layers[0].weight.grad is None and model.layers[3].weight.grad.dtype == np.float64


def test_train_and_eval_reach_every_layer_of_one_model_only():
    model, other = build_seeded_network(), build_seeded_network()
    assert {module.training for module in model.eval().modules()} == {False}
    assert not model.layers[0].norm.training and other.layers[0].norm.training
    assert {module.training for module in model.train().modules()} == {True}


def test_seeded_determines_the_initialization_only_within_its_block():
    assert are_states_equal(
        build_seeded_network(3).state_dict(), build_seeded_network(3).state_dict()
    )
    assert not are_states_equal(
        build_seeded_network(3).state_dict(), build_seeded_network(4).state_dict()
    )
    after = []
    for _ in range(2):
        with nn.seeded(3):
            assert not np.array_equal(nn.Linear(4, 4).weight, nn.Linear(4, 4).weight)
        after.append(build_network().state_dict())
    assert not are_states_equal(*after)


def test_skip_init_leaves_zeros():
    with skip_init():
        assert not any(x.any() for x in build_network().state_dict().values())


def test_a_frozen_part_keeps_its_weights_and_statistics_while_the_rest_learns(backend, rng):
    network = nn.Sequential(nn.ConvNorm(3, 4).freeze(), nn.ConvNorm(4, 4)).to(backend).train()
    before, optimizer = network.state_dict(), optim.SGD(network.parameters(), 0.1, 0.9)
    network(Tensor(rng.random((2, 5, 5, 3), np.float32), backend=backend)).sum().backward()
    optimizer.step()
    kept = {path for path, now in network.state_dict().items() if (now == before[path]).all()}
    assert kept == {path for path in before if path.startswith("layers.0.")}


def test_unfreeze_restores_gradients_and_training_mode():
    model = build_seeded_network().freeze()
    model[0].unfreeze()
    assert [parameter.requires_grad for parameter in model.parameters()] == [True] * 3 + [False] * 2
    assert [layer.training for layer in model.train()] == [True, False, False, False]


def test_train_calls_the_override_of_a_submodule():
    class AlwaysEval(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    assert not nn.Sequential(AlwaysEval()).train()[0].training


def test_a_parameter_copies_a_tensor_on_its_back_end(backend):
    source = Tensor([1.0], backend=backend).expand(2)
    parameter = nn.Parameter(source, requires_grad=False)
    parameter += 1
    assert (parameter.tolist(), source.tolist(), parameter.backend) == ([2, 2], [1, 1], backend)


def test_repr_shows_the_current_non_default_settings_and_the_children():
    model = nn.Sequential(nn.ConvNorm(3, 4, stride=2), nn.Dropout(), nn.ParameterList([[1.0]]))
    model[1].p = 0.25
    assert repr(model).splitlines() == [
        "Sequential(",
        "  (0): ConvNorm(",
        "    in_channels=3, out_channels=4, stride=2",
        "    (norm): BatchNorm(num_features=4)",
        "  )",
        "  (1): Dropout(p=0.25)",
        "  (2): ParameterList((0): Parameter(1,))",
        ")",
    ]
