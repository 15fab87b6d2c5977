import pickle
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save, save_file

from scratchnet import Tensor, models, nn
from scratchnet.errors import InputError
from scratchnet.nn import init
from tests.models.samples import assert_same_logits, compute_logits, make_images, make_resnet_arrays


@pytest.fixture(scope="module")
def arrays():
    return make_resnet_arrays()


@pytest.fixture(scope="module")
def weights(arrays, tmp_path_factory):
    save_file(arrays, path := tmp_path_factory.mktemp("weights") / "custom.safetensors")
    yield models.find_weights("resnet18", path)
    path.unlink()


@pytest.fixture
def path(tmp_path):
    yield (path := tmp_path / "weights")
    path.unlink(missing_ok=True)  # pytest keeps its directories, and these files are large


def build_seeded(name):
    with nn.seeded(0):
        return models.build(name, 5)


def get_error_line(name, path):
    with pytest.raises(InputError) as caught:
        models.find_weights(name, path)
    (line,) = str(caught.value).splitlines()
    assert line.startswith(f"{path}: ")
    return line


def test_weights_are_transposed_from_pytorchs_layout(arrays, weights):
    message = models.load_pretrained(network := build_seeded("resnet18"), weights, head=True)
    assert message == "Loaded ResNet-18 from custom.safetensors."
    layer = network.stages[2].layers[0].branch[0]
    assert layer.weight.numpy()[0, 2, 5, 100] == arrays["layer2.0.conv1.weight"][100, 5, 0, 2]
    assert np.array_equal(layer.norm.running_var.numpy(), arrays["layer2.0.bn1.running_var"])
    assert np.array_equal(network.head.weight.numpy(), arrays["fc.weight"].T)


@pytest.mark.parametrize(
    ("name", "random", "suffix"),
    [
        ("resnet18", ("head.",), "; the head starts random."),
        ("mpn-cov-resnet18", ("pool.", "head."), "the covariance and the head start random."),
        (
            "drn-d-22",
            (
                *("stages.0.", "stages.1.layers.0.branch.0.", "stages.1.layers.0.shortcut."),
                *("stages.4.layers.2.", "stages.4.layers.3.", "head."),
            ),
            "the stem, the two layers that read it, the last two levels and the head start random.",
        ),
    ],
)
def test_the_message_names_exactly_the_layers_that_stay_random(weights, name, random, suffix):
    before = (network := build_seeded(name)).state_dict()
    assert models.load_pretrained(network, weights).endswith(suffix)
    for key, array in network.state_dict().items():
        kept = key.startswith((*random, "stages.0.layers.0."))  # the file has no input mean or std
        assert np.array_equal(array, before[key]) == kept, key


@pytest.mark.parametrize("name", ["se-resnet18", "cbam-resnet18"])
def test_new_gates_change_no_logit_and_yet_can_learn(weights, name):
    plain, gated, pixels = build_seeded("resnet18"), build_seeded(name), make_images(64)
    models.load_pretrained(plain, weights, head=True)
    assert "the gates are new" in models.load_pretrained(gated, weights, head=True)
    assert_same_logits(compute_logits(gated, pixels), compute_logits(plain, pixels))
    training = gated.train()(Tensor(pixels))
    assert_same_logits(training.numpy(), plain.train()(Tensor(pixels)).numpy())
    nn.cross_entropy(training, Tensor(np.array([0, 1]))).backward()
    for gate in (module for module in gated.modules() if isinstance(module, nn.SqueezeExcite)):
        assert np.asarray(gate.fc2.weight.grad).any()
        assert name == "se-resnet18" or np.asarray(gate.spatial.norm.weight.grad).any()


def test_float16_weights_are_loaded_as_float32(arrays, path):
    save_file({key: array.astype(np.float16) for key, array in arrays.items()}, path)
    models.load_pretrained(
        network := build_seeded("resnet18"), models.find_weights("resnet18", path)
    )
    expected = arrays["conv1.weight"].astype(np.float16).astype(np.float32).transpose(2, 3, 1, 0)
    np.testing.assert_array_equal(network.stages[0].layers[1].weight.numpy(), expected, strict=True)


def test_alexnet_has_no_published_weights():
    assert models.find_weights("alexnet") is None


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("resnet34", "they lack layer1.2.conv1.weight; give ResNet-34's"),
        ("se-resnet50", "has shape (64, 64, 3, 3) and not (64, 64, 1, 1); give ResNet-50's"),
        ("inception-v3", "give Inception-v3's"),
        ("alexnet", "they lack features.0.weight; give AlexNet's"),
    ],
)
def test_weights_of_another_network_are_refused(weights, name, cause):
    assert cause in get_error_line(name, weights.path)


def test_weights_of_a_deeper_resnet_are_refused_though_they_have_every_key(path):
    save_file(make_resnet_arrays(blocks=(3, 2, 2, 2)), path)
    assert "no layer for 'layer1.2." in get_error_line("resnet18", path)


def test_a_head_for_other_classes_is_refused_only_if_it_is_asked_for(weights):
    with init.skip_init():
        network = models.build("resnet18", 6)
    with pytest.raises(InputError, match=r"fc.weight has shape \(5, 512\) and not \(6, 512\)"):
        models.load_pretrained(network, weights, head=True)
    assert models.load_pretrained(network, weights).endswith("the head starts random.")


def test_a_pytorch_pickle_of_either_format_is_named_as_one(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    assert "PyTorch pickle" in get_error_line("resnet18", path)
    path.write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2))  # torch.save's magic number
    assert "PyTorch pickle" in get_error_line("resnet18", path)


def test_a_truncated_file_is_refused(arrays, path):
    content = save(arrays)
    for length in 0, 3, 8, 1000, 100_000, len(content) - 1:
        path.write_bytes(content[:length])
        assert "damaged" in get_error_line("resnet18", path)


def test_a_missing_file_and_a_directory_are_refused(tmp_path):
    assert "No such file" in get_error_line("resnet18", tmp_path / "nothing")
    assert "it can't be read" in get_error_line("resnet18", tmp_path)


def test_integer_weights_are_refused(arrays, path):
    save_file(arrays | {"conv1.weight": arrays["conv1.weight"].astype(np.int8)}, path)
    assert "conv1.weight is stored as I8" in get_error_line("resnet18", path)


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "not finite"), (-1, "below zero")])
def test_impossible_values_are_refused_and_change_nothing(arrays, path, value, cause):
    save_file(arrays | {"layer4.1.bn2.running_var": np.full(512, value, np.float32)}, path)
    with init.skip_init():
        network = models.build("resnet18", 5)
    with pytest.raises(InputError, match=f"layer4.1.bn2.running_var has .* {cause}"):
        models.load_pretrained(network, models.find_weights("resnet18", path))
    assert not any(parameter.numpy().any() for parameter in network.parameters())
