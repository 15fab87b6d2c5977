import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from scratchnet import nn
from scratchnet.data.classes import ImageClass
from scratchnet.errors import InputError
from scratchnet.modelfile import Model, read_tensors, write_tensors
from scratchnet.serialization import get_stored_state
from scratchnet.tensor import Tensor
from scratchnet.training.scoring import classify
from tests.support.properties import corrupt_bytes, deterministic

CLASSES = ImageClass("14", "Stop"), ImageClass("让", "让行")
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)


class Gated(nn.Module):
    def __init__(self, body, strength=1.0):
        self.body, self.strength = body, strength
        self.gate = nn.Parameter(np.zeros(2, np.float32))
        self.table = Tensor(np.zeros((1, 1), np.uint32))

    def forward(self, x):
        return self.body(x) * self.gate * self.strength


@pytest.fixture
def model():
    with nn.seeded(0):
        block = nn.ResidualBlock(3, 4, 6, pool="max")
        network = nn.Sequential(block, nn.Flatten(), nn.Dropout(0.2), nn.Linear(96, 2))
    network(Tensor(PIXELS.astype(np.float32) / 255))  # updates the running statistics
    return Model(network, CLASSES, 8, "signs", {"genome": "4-6"}, np.array([1, 2**63], np.uint64))


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def get_load_error(path):
    with pytest.raises(InputError) as raised:
        Model.load(path)
    (line,) = str(raised.value).splitlines()
    assert line.startswith(str(path))
    return line


def test_a_model_round_trips_through_its_file_or_directory(model, path):
    for loaded in Model.load(path), Model.load(str(path.parent)):
        assert not any(module.training for module in loaded.network.modules())
        assert (loaded.classes, loaded.side, loaded.task) == (CLASSES, 8, "signs")
        assert (loaded.details, loaded.seen.tolist()) == ({"genome": "4-6"}, [1, 2**63])
        assert np.array_equal(classify(loaded.network, PIXELS), classify(model.network, PIXELS))
    loaded.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_a_model_keeps_its_zooms(model, path):
    assert Model.load(path).zooms == (1,)
    Model(model.network, CLASSES, 8, zooms=(1, 1.25)).save(path)
    assert Model.load(path).zooms == (1, 1.25)


def test_half_precision_rounds_kernels_and_matrices_alone(model, path):
    model.save(path, half=True)
    stored, loaded = safetensors.numpy.load_file(path), get_stored_state(Model.load(path).network)
    for name, array in get_stored_state(model.network).items():
        expected = array.astype(np.float16) if name.endswith(".weight") else array
        assert (stored[name].dtype, loaded[name].dtype) == (expected.dtype, array.dtype)
        assert np.array_equal(loaded[name], expected)


def test_half_precision_keeps_integer_tensors(path):
    network = Gated(nn.Flatten())
    network.table.data[...] = 2049  # the smallest integer that float16 can't represent
    Model(network, CLASSES, 8).save(path, half=True)
    assert Model.load(path).network.table.item() == 2049


def test_a_user_module_round_trips(model, path):
    network = Gated(model.network, strength=3.0)
    network.gate.data[...] = 0.5, -2
    Model(network, CLASSES, 8).save(path)
    loaded = Model.load(path).network
    assert type(loaded) is Gated
    assert np.array_equal(classify(loaded, PIXELS), classify(network, PIXELS))


def test_a_class_name_that_is_not_utf8_is_saved(model, path):
    name = "停".encode("gbk").decode("ascii", "surrogateescape")
    Model(model.network, (ImageClass(name, name), CLASSES[0]), 8).save(path)
    assert Model.load(path).classes[0].name == name


def test_a_truncated_file_is_refused(path):
    content = path.read_bytes()
    for length in 0, 4, 8, 100, *range(500, len(content), 500), len(content) - 1:
        path.write_bytes(content[:length])
        assert "damaged" in get_load_error(path)


@pytest.mark.parametrize(
    "content",
    [
        b"just some text",
        b"\xff" * 64,
        pickle.dumps({"weight": [1.0]}),
        safetensors.numpy.save({"weight": np.ones(2)}),
        *(
            safetensors.numpy.save({"weight": np.ones(2)}, {"scratchnet": header})
            for header in ("{", "[]", "{}", "[" * 100_000)
        ),
    ],
    ids=["text", "huge header", "pickle", "foreign", "bad json", "list", "no format", "deep"],
)
def test_a_foreign_file_is_refused(path, content):
    path.write_bytes(content)
    assert "not a scratchnet file" in get_load_error(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    path.write_bytes(safetensors.numpy.save({}, {"scratchnet": json.dumps({"format": 2})}))
    assert "format is 2" in get_load_error(path)
    assert "upgrade" in get_load_error(path)


def test_a_missing_model_is_named(tmp_path):
    assert "no such model" in get_load_error(tmp_path)
    assert "no such model" in get_load_error(tmp_path / "nothing")


def get_layer(header, index):
    return header["architecture"]["arguments"]["layers"][index]


CORRUPTIONS = {
    "unknown class": (lambda a, h: get_layer(h, 1).update(type="user.Lost"), "user.Lost"),
    "not a module": (lambda a, h: get_layer(h, 1).update(type="Path"), "'Path'"),
    "unknown argument": (lambda a, h: get_layer(h, 3)["arguments"].update(color=1), "color"),
    "wide": (lambda a, h: get_layer(h, 3)["arguments"].update(outputs=10**6), "(96, 1000000)"),
    "too large to allocate": (
        lambda a, h: get_layer(h, 3)["arguments"].update(outputs=10**15),
        "can't be rebuilt",
    ),
    "negative": (lambda a, h: get_layer(h, 0)["arguments"].update(middle=-4), "can't be rebuilt"),
    "large side": (lambda a, h: h["preprocessing"].update(side=8000), "side 8000"),
    "no side": (lambda a, h: h["preprocessing"].update(side=0), "side 0"),
    "no zooms": (lambda a, h: h["preprocessing"].update(zooms=[]), "1 to 8 zooms"),
    "zoom of 0": (lambda a, h: h["preprocessing"].update(zooms=[0]), "from 0.5 to 2"),
    "wide padding": (lambda a, h: h["architecture"]["arguments"].update(padding=[1, 999]), "256"),
    "nan": (lambda a, h: get_layer(h, 2)["arguments"].update(rate=np.nan), "not a number"),
    "no name": (lambda a, h: h["classes"][0].update(name=None), "should be text"),
    "no classes": (lambda a, h: h.pop("classes"), "no 'classes'"),
    "missing weight": (lambda a, h: a.pop("layers.3.bias"), "layers.3.bias"),
    "unexpected weight": (lambda a, h: a.update(extra=np.ones(1)), "extra"),
    "not a number": (lambda a, h: a["layers.3.bias"].fill(np.nan), "not finite"),
}


@pytest.mark.parametrize(("corrupt", "cause"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_an_invalid_model_is_refused_with_the_cause(path, corrupt, cause):
    arrays, header = read_tensors(path)
    corrupt(arrays, header)
    write_tensors(path, arrays, header)
    assert cause in get_load_error(path)


def test_layers_that_were_replaced_in_a_sequence_are_the_ones_saved(model, tmp_path):
    model.network.layers = (*model.network.layers[:-1], nn.Tanh(), nn.Linear(96, 2, bias=False))
    model.save(tmp_path / "tuned")
    loaded = Model.load(tmp_path / "tuned").network
    assert np.array_equal(classify(loaded, PIXELS), classify(model.network, PIXELS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda gated: setattr(gated, "body", nn.Tanh()), "Tanh where its constructor makes ReLU"),
        (lambda gated: setattr(gated, "gate", nn.Parameter([0.0])), r"gate of shape \(1,\)"),
        (lambda gated: setattr(gated.body, "negative_slope", 0.1), "ReLU.negative_slope = 0.1"),
    ],
)
def test_a_network_that_would_load_differently_is_not_saved(change, cause, tmp_path):
    change(network := Gated(nn.ReLU()))
    with pytest.raises(ValueError, match=cause):
        Model(network, CLASSES, 8).save(tmp_path / "changed")
    assert not list(tmp_path.iterdir())


def test_a_folded_network_is_not_saved(tmp_path):
    network = nn.fold(nn.Sequential(nn.ConvNorm(3, 4, 3)).eval())
    with pytest.raises(ValueError, match="a folded network can't be stored"):
        Model(network, CLASSES, 8).save(tmp_path / "folded")


def test_a_changed_tuple_of_settings_is_not_lost(tmp_path):
    pool = nn.MaxPool2d(2)
    pool.kernel_size = 3, 2
    with pytest.raises(ValueError, match=r"kernel_size = \[3, 2\]"):
        Model(pool, CLASSES, 8).save(tmp_path / "changed")


def test_a_checkpoint_and_a_missing_file_are_named_as_such(tmp_path):
    write_tensors(tmp_path / "checkpoint", {"weight": np.zeros(1)}, {"history": []})
    with pytest.raises(InputError, match="this is a run's checkpoint"):
        Model.load(tmp_path / "checkpoint")
    with pytest.raises(InputError, match="gone: the file is missing"):
        read_tensors(tmp_path / "gone")


WITH_FIXTURES = settings(deterministic, suppress_health_check=[HealthCheck.function_scoped_fixture])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(WITH_FIXTURES, max_examples=20)
@given(st.text(), st.text(), JSON, st.lists(st.floats(0.5, 2), min_size=1, max_size=8).map(tuple))
def test_any_names_details_and_zooms_round_trip(path, task, name, detail, zooms):
    classes = ImageClass(name, name), CLASSES[0]
    Model(nn.Flatten(), classes, 8, task, {"detail": detail}, zooms=zooms).save(path)
    loaded = Model.load(path)
    assert (loaded.task, loaded.classes, loaded.zooms) == (task, classes, zooms)
    assert loaded.details == {"detail": detail}


@settings(WITH_FIXTURES, max_examples=100)
@given(data=st.data())
def test_a_corrupted_file_is_refused_or_loads_unchanged(path, data):
    content, copy = path.read_bytes(), path.with_name("copy")
    flipped = bytearray(content)
    flipped[data.draw(st.randoms(use_true_random=True)).randrange(len(content))] ^= 1
    copy.write_bytes(data.draw(st.just(flipped) | corrupt_bytes(content)))
    try:
        Model.load(copy).save(copy)
    except InputError as error:
        assert str(error).startswith(str(copy))
    else:
        assert copy.read_bytes() == content


def iterate_entries(value):
    """Yield each list or dict in `value` with each of its indices or keys."""
    if isinstance(value, list | dict):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_entries(value[key])


@settings(WITH_FIXTURES, max_examples=100)
@given(st.data(), JSON)
def test_any_value_anywhere_in_the_header_is_refused_or_gives_a_model(path, data, value):
    arrays, header = read_tensors(path)
    container, key = data.draw(st.sampled_from([*iterate_entries(header)]))
    container[key] = value
    write_tensors(copy := path.with_name("copy"), arrays, header)
    try:
        model = Model.load(copy)
    except InputError as error:
        assert str(error).startswith(str(copy))
    else:
        assert get_stored_state(model.network).keys() == {name for name in arrays if name[0] != "#"}


def test_a_pool_over_a_whole_large_map_is_saved_and_opened(tmp_path):
    network = nn.Sequential(nn.AvgPool2d(299), nn.Flatten(), nn.Linear(3, 2))
    Model(network, (), 299).save(tmp_path / "model")
    assert Model.load(tmp_path / "model").network.layers[0].kernel_size == 299
