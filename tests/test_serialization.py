"""Modules, configs, tied weights and changed attributes round-trip under their stored names."""

import json

import numpy as np
import pytest

from scratchnet import Tensor, nn, optim
from scratchnet.data.classes import ImageClass
from scratchnet.errors import InputError
from scratchnet.modelfile import Model, read_tensors, write_tensors
from scratchnet.serialization import deserialize, serialize
from scratchnet.training.trainer import Recipe


class Variadic(nn.Module):
    def __init__(self, first, *rest, scale=2, **more):
        self.arguments = first, rest, scale, more


def test_serialization_names_every_argument_and_fills_in_defaults():
    linear = {"type": "Linear", "arguments": {"inputs": 3, "outputs": 2, "bias": True}}
    flatten = {"type": "Flatten", "arguments": {}}
    network = nn.Sequential(nn.Flatten(), nn.Linear(np.int64(3), out_features=2))
    serialized = json.loads(json.dumps(serialize(network)))
    assert serialized == {"type": "Sequential", "arguments": {"layers": [flatten, linear]}}


def test_a_config_round_trips_through_json():
    recipe = Recipe(3, optim.Steps(0.1, ((1, 0.2), (2, 0.3))), ema_decay=0.9)
    assert deserialize(json.loads(json.dumps(serialize(recipe))), [Recipe, optim.Steps]) == recipe


def test_variadic_and_keyword_arguments_round_trip():
    rebuilt = deserialize(serialize(Variadic(1, 2, 3, extra={"a": (4, 5)})), [Variadic])
    assert rebuilt.arguments == (1, (2, 3), 2, {"extra": {"a": (4, 5)}})


def test_only_the_classes_given_are_built():
    with pytest.raises(ValueError, match="'Flatten'"):
        deserialize(serialize(nn.Sequential(nn.Flatten())), [nn.Sequential])


def test_a_user_class_is_distinct_from_the_built_in_of_the_same_name():
    class Flatten(nn.Module):
        pass

    classes = [nn.Flatten, Flatten]
    assert [type(deserialize(serialize(cls()), classes)) for cls in classes] == classes


class TwoBranches(nn.Module):
    def __init__(self, is_tied=False):
        self.branches = {"left": [nn.Linear(3, 3)], "right": nn.Linear(3, 3)}
        self.temperature, self.order, self.mask = 1.0, [0, 1, 2], np.ones(3, np.float32)
        self.activation, self.rng = lambda x: x, np.random.default_rng()
        self.offset = Tensor(np.zeros(3, np.float32))
        if is_tied:
            self.branches["right"].weight = self.branches["left"][0].weight

    def forward(self, x):
        y = self.branches["left"][0](x) + self.branches["right"](x)
        return y[:, self.order] * self.mask / self.temperature


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def save_and_load(network, path):
    Model(network, (ImageClass("a", "a"),), side=8).save(path)
    return Model.load(path).network


def test_a_layer_used_twice_loads_as_one(path):
    shared = nn.Linear(3, 3)
    loaded = save_and_load(nn.Sequential(shared, nn.ReLU(), nn.Sequential(shared)), path)
    assert loaded.layers[0] is loaded.layers[2].layers[0]
    assert loaded.count_parameters() == 12
    assert np.array_equal(loaded.layers[0].weight, shared.weight)
    assert save_and_load(loaded, path).count_parameters() == 12


@pytest.mark.parametrize("is_tied_by_constructor", [False, True])
def test_a_tied_parameter_loads_as_one(path, is_tied_by_constructor):
    network = TwoBranches(is_tied_by_constructor)
    network.branches["right"].weight = network.branches["left"][0].weight
    loaded = save_and_load(network, path)
    assert loaded.branches["right"].weight is loaded.branches["left"][0].weight
    assert loaded.count_parameters() == 15


def test_a_parameter_that_was_untied_is_refused(path):
    network = TwoBranches(is_tied=True)
    network.branches["right"].weight = nn.Parameter(np.ones((3, 3), np.float32))
    with pytest.raises(ValueError, match=r"ties branches\.right\.weight to branches\.left\.0"):
        save_and_load(network, path)


def test_changed_attributes_are_restored(path):
    network, x = TwoBranches(), Tensor([[1.0, 2, 3]])
    network.temperature, network.order, network.note = np.float32(4), [2, 0, 1], {"epoch": 3}
    loaded = save_and_load(nn.Sequential(network), path).layers[0]
    assert (loaded.temperature, loaded.order, loaded.note) == (4, [2, 0, 1], {"epoch": 3})
    assert np.array_equal(loaded(x), network(x))


@pytest.mark.parametrize("name", ["temperature", "order", "mask", "added"])
@pytest.mark.parametrize(
    "value",
    [[0, 2], (0, 2), {"a": [(1,)], 2: {3, 4}}, True, np.array([[1, -np.inf]], np.float32).T,
     [np.array([True]), np.array(3)]],
)  # fmt: skip
def test_an_attribute_loads_with_its_types(path, name, value):
    setattr(network := TwoBranches(), name, value)
    assert repr(getattr(save_and_load(network, path), name)) == repr(value)


def test_a_replaced_function_is_refused(path):
    (network := TwoBranches()).activation = Tensor.tanh
    with pytest.raises(ValueError, match=r"TwoBranches\.activation differs"):
        save_and_load(network, path)


def test_a_plain_tensor_tied_to_a_parameter_loads_as_one(path):
    network = TwoBranches()
    network.offset = network.branches["right"].bias
    loaded = save_and_load(network, path)
    assert loaded.offset is loaded.branches["right"].bias


def test_an_unchanged_network_stores_no_overrides(path):
    activation = nn.ReLU()
    save_and_load(nn.Sequential(activation, TwoBranches(), activation), path)
    assert not {"tied", "attributes"} & read_tensors(path)[1].keys()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"attributes": {"layers.1": {"slope": 1}}}, "built-in ReLU"),
        ({"tied": {"layers.1": "layers.0"}}, "another type"),
        ({"tied": {"layers.0.bias": "layers.0.weight"}}, "shape"),
    ],
)
def test_invalid_overrides_are_refused(path, overrides, cause):
    save_and_load(nn.Sequential(nn.Linear(3, 3), nn.ReLU()), path)
    arrays, header = read_tensors(path)
    write_tensors(path, arrays, header | overrides)
    with pytest.raises(InputError, match=cause):
        Model.load(path)


def test_a_relu_stored_with_a_slope_of_true_is_still_the_identity(path):
    save_and_load(nn.Sequential(nn.ReLU()), path)
    arrays, header = read_tensors(path)
    header["architecture"]["arguments"]["layers"][0]["arguments"]["slope"] = True
    write_tensors(path, arrays, header)
    assert Model.load(path).network(Tensor([-2.0])).item() == -2


class ForwardingConv(nn.Conv2d):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class OwnArgumentsConv(nn.Conv2d):
    def __init__(self, in_channels, size):
        super().__init__(in_channels, 4, size)


class PlainDropout(nn.Dropout):
    pass


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: PlainDropout(0.25), {"rate": 0.25}),
        (lambda: ForwardingConv(3, 4, kernel_size=5), {"args": [3, 4], "size": 5}),
        (lambda: OwnArgumentsConv(3, 5), {"in_channels": 3, "size": 5}),
    ],
)
def test_a_user_subclass_inherits_stored_names_except_for_its_own_arguments(build, expected, path):
    assert serialize(module := build())["arguments"] == expected
    assert serialize(save_and_load(module, path)) == serialize(module)


def test_an_inherited_attribute_is_stored_under_its_stored_name(path):
    (module := PlainDropout(0.25)).p = 0.5
    assert save_and_load(module, path).p == 0.5
    assert read_tensors(path)[1]["attributes"] == {"": {"rate": 0.5}}


def test_tensors_and_ties_are_stored_under_their_stored_paths(path):
    network = nn.Sequential(nn.BatchNorm(2), nn.BatchNorm(2))
    network.layers[1].weight = network.layers[0].weight
    loaded = save_and_load(network, path)
    arrays, header = read_tensors(path)
    assert "layers.0.gain" in arrays and "layers.0.weight" in loaded.state_dict()
    assert header["tied"] == {"layers.1.gain": "layers.0.gain"}
    assert loaded.layers[1].weight is loaded.layers[0].weight
