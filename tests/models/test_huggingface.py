"""Loading, saving, folding and training DINOv2, SigLIP and DETR, on tiny random checkpoints."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from scratchnet import Tensor, models, nn, no_grad
from scratchnet.cuda_graph import GraphRunner
from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from scratchnet.models import huggingface
from scratchnet.models.vit import TransformerBlock
from tests.backends.closeness import assert_close
from tests.emulator import create_emulated_backend
from tests.models.checkpoints import MODEL_TYPES, narrow_resnets, write_checkpoint


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    with narrow_resnets():
        root = tmp_path_factory.mktemp("checkpoints")
        yield {name: write_checkpoint(root / name, name) for name in MODEL_TYPES}


@pytest.fixture
def copy_checkpoint(checkpoints, tmp_path):
    return lambda model_type: shutil.copytree(checkpoints[model_type], tmp_path / model_type)


@pytest.fixture
def images(rng):
    return rng.random((2, 24, 36, 3), np.float32)


def get_refusal(source):
    with pytest.raises(InputError) as caught:
        models.from_pretrained(source)
    (line,) = str(caught.value).splitlines()
    return line


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_saved_model_loads_with_the_same_outputs(checkpoints, images, tmp_path, model_type):
    model = Model.load(checkpoints[model_type])
    model.save(tmp_path / "model.safetensors")
    shutil.copy(checkpoints[model_type] / "config.json", tmp_path)  # which must not mislead `load`
    loaded = Model.load(tmp_path)
    assert (loaded.task, loaded.classes, loaded.side) == (model.task, model.classes, model.side)
    assert np.array_equal(*(m.network(Tensor(images)).numpy() for m in (model, loaded)))
    if model_type == "siglip":
        assert loaded.network.text_encoder.tokenize(["Rain!"]).tolist() == [[5] + [0] * 7]


def test_a_hub_name_fetches_the_files_but_a_path_of_that_name_wins(
    checkpoints, monkeypatch, tmp_path
):
    requests, name = [], "facebook/dinov2-small"

    def fetch_file(repository, filename, remedy):
        requests.append((repository, filename))
        return checkpoints["dinov2"] / filename

    monkeypatch.setattr(huggingface, "fetch_hub_file", fetch_file)
    monkeypatch.chdir(tmp_path)
    assert Model.load(name).task == "embedding"
    files = "config.json", "preprocessor_config.json", "model.safetensors"
    assert requests == [(name, filename) for filename in files]
    shutil.copytree(checkpoints["detr"], name)
    assert Model.load(name).task == "detection"
    assert "no such pretrained model; give facebook/dinov2-small" in get_refusal("runs/detcet")
    assert len(requests) == len(files)


def test_loading_draws_no_random_numbers_and_makes_no_second_copy(checkpoints, monkeypatch):
    monkeypatch.setattr(np.random, "default_rng", None)
    tracemalloc.start()
    network = models.from_pretrained(checkpoints["detr"])
    peak_size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_size < 1.8 * 4 * network.count_parameters()


@pytest.mark.parametrize(
    ("model_type", "filename", "changes", "message"),
    [
        ("dinov2", "config", {"model_type": "vit"}, 'model_type is "vit", and only "dinov2" or'),
        ("dinov2", "config", {"use_swiglu_ffn": True}, "use_swiglu_ffn is true"),
        ("dinov2", "config", {"hidden_size": "24"}, "an integer from 1 to"),
        ("dinov2", "config", {"num_attention_heads": 5}, "must be divisible by head_count=5"),
        ("dinov2", "config", {"num_hidden_layers": 99_999}, "expected 1 to 64 layers"),
        ("dinov2", "config", {"num_hidden_layers": 3}, "they lack encoder.layer.2."),
        ("dinov2", "config", {"num_hidden_layers": 1}, "it has no layer for 'encoder.layer.1."),
        ("dinov2", "config", {"mlp_ratio": 3}, "has shape (48, 24) and not (72, 24)"),
        ("dinov2", "preprocessor_config", {"image_std": [1, 0, 1]}, "3 positive numbers"),
        ("dinov2", "preprocessor_config", {"size": {"shortest_edge": 8}}, "image sides"),
        ("siglip", "config", {"vision_config": []}, "only an object is supported"),
        ("siglip", "preprocessor_config", {"resample": 2}, "resample is 2, and only 3"),
        ("siglip", "preprocessor_config", {"size": {"height": 8, "width": 8}}, "image_size is 16"),
        ("siglip", "tokenizer", {"model": 1}, "not SigLIP's tokenizer"),
        ("detr", "config", {"dilation": True}, "dilation is true"),
        ("detr", "config", {"backbone": "convnext_tiny"}, 'only "resnet18" or'),
        ("detr", "config", {"decoder_attention_heads": 4}, "only the encoder's value"),
        ("detr", "config", {"id2label": {"1": "car"}}, "a class name"),
    ],
)
def test_an_unsupported_config_is_refused(copy_checkpoint, model_type, filename, changes, message):
    path = copy_checkpoint(model_type) / f"{filename}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert message in get_refusal(path.parent)


@pytest.mark.parametrize(
    "filename", ["config.json", "preprocessor_config.json", "tokenizer.json", "model.safetensors"]
)
def test_a_truncated_or_missing_file_is_refused_by_name(copy_checkpoint, filename):
    path = copy_checkpoint("siglip") / filename
    path.write_bytes(path.read_bytes()[:-9])
    assert get_refusal(path.parent).startswith(f"{path}: not ")
    path.unlink()
    assert get_refusal(path.parent).startswith(f"{path}: the file is missing")


def test_a_json_error_names_its_line_and_a_missing_key_is_called_missing(copy_checkpoint):
    path = copy_checkpoint("dinov2") / "config.json"
    path.write_text('{\n"model_type": dinov2\n}')
    assert "line 2 column 15" in get_refusal(path.parent)
    path.write_text("{}")
    assert "model_type is missing" in get_refusal(path.parent)


def test_a_processors_nested_config_takes_precedence_and_its_mean_may_be_zero(copy_checkpoint):
    directory = copy_checkpoint("siglip")
    values = json.loads((directory / "preprocessor_config.json").read_text())
    path = directory / "processor_config.json"
    nested = {"image_processor": values | {"image_mean": [0, 0, 0]}}
    for content, expected in ({}, values["image_mean"]), (nested, [0, 0, 0]):
        path.write_text(json.dumps(content))
        tensors = models.from_pretrained(directory).named_tensors()
        [mean] = (tensor for name, tensor in tensors.items() if name.endswith(".mean"))
        assert mean.tolist() == pytest.approx(expected)
    (directory / "preprocessor_config.json").unlink()
    assert isinstance(models.from_pretrained(directory), models.Siglip)


def test_weights_may_be_float16_but_not_integers_or_infinite(copy_checkpoint):
    arrays = load_file(path := copy_checkpoint("dinov2") / "model.safetensors")
    bias = arrays["layernorm.bias"].astype(np.float16)
    save_file(arrays | {"layernorm.bias": bias}, path)
    assert np.array_equal(models.from_pretrained(path.parent).encoder.norm.bias.numpy(), bias)
    for damaged, cause in (bias.astype(np.int8), "stored as I8"), (bias + np.inf, "not finite"):
        save_file(arrays | {"layernorm.bias": damaged}, path)
        assert cause in get_refusal(path.parent)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_folding_keeps_the_outputs_and_the_original(checkpoints, images, model_type):
    network = models.from_pretrained(checkpoints[model_type])
    expected, folded = network(Tensor(images)).numpy(), nn.fold(network)
    assert_close(folded(Tensor(images)).numpy(), expected)
    assert np.array_equal(network(Tensor(images)).numpy(), expected)
    for block in (module for module in folded.modules() if isinstance(module, TransformerBlock)):
        assert not block.scales and block.norm1.weight is None


def test_hooks_see_the_same_values_after_folding(checkpoints, images):
    network, outputs = models.from_pretrained(checkpoints["dinov2"]), []
    layer = network.encoder.blocks[0].mlp.fc2
    layer.register_forward_hook(lambda module, inputs, y: outputs.append(y.numpy()))
    network(Tensor(images))
    nn.fold(network)(Tensor(images))
    assert_close(*outputs)


@pytest.mark.parametrize("model_type", ["dinov2", "siglip"])
def test_the_embedding_is_the_pooled_tokens(checkpoints, images, model_type):
    network = models.from_pretrained(checkpoints[model_type])
    encoder, x = getattr(network, "image_encoder", network), Tensor(images)
    assert_close(network(x).numpy(), encoder.pool(encoder.encode_tokens(x)).numpy())
    with pytest.raises(ValueError, match="H, W >= 4"):
        network(x[:, :3])


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_parameter_gets_a_gradient(checkpoints, images, model_type):
    network = models.from_pretrained(checkpoints[model_type])
    network = getattr(network, "image_encoder", network)
    (network(Tensor(images)) ** 3).sum().backward()
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


def test_a_class_with_several_prompts_gets_their_mean_direction(checkpoints, images, tmp_path):
    siglip = models.from_pretrained(checkpoints["siglip"])
    classifier = siglip.create_classifier(["rain", "snow", ["rain", "snow"]])
    rain, snow, both = classifier[-1].weight.numpy().T
    assert_close(both, (rain + snow) * np.linalg.norm(rain) / np.linalg.norm(rain + snow))
    Model(classifier, (), siglip.side).save(path := tmp_path / "classifier.safetensors")
    x = Tensor(images)
    assert np.array_equal(Model.load(path).network(x).numpy(), classifier(x).numpy())


@pytest.mark.parametrize(
    ("prompts", "message"),
    [("rain", "a list"), ([], "a list"), (["rain", []], "a list"), (["a " * 8], "has 9 tokens")],
)
def test_invalid_prompts_are_refused(checkpoints, prompts, message):
    with pytest.raises(ValueError, match=message):
        models.from_pretrained(checkpoints["siglip"]).create_classifier(prompts)


def test_detr_decodes_only_labeled_classes_but_normalizes_over_all(checkpoints):
    network = models.from_pretrained(checkpoints["detr"])
    probabilities = [0.4, 0.05, 0.1, 0.2, 0.15, 0.1]  # N/A, car, N/A, bus, person, no object
    boxes = network.decode_boxes(Tensor([[[0.5, 0.4, 0.2, 0.6, *np.log(probabilities)]]]))
    assert network.class_names == ("car", "bus", "person")
    assert_close(boxes.numpy(), [[[0.4, 0.1, 0.6, 0.7, 0.2, 1]]])
    with pytest.raises(ValueError, match="must resize to one size"):
        network.preprocess([Image.new("L", (20, 30)), Image.new("L", (30, 20))])


@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 1e-4), (True, 2e-2)])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
@no_grad()
def test_the_emulator_gives_the_cpus_outputs(checkpoints, rng, model_type, mixed, tolerance):
    gpu, runner = create_emulated_backend(mixed=mixed), GraphRunner()
    pair = [models.from_pretrained(checkpoints[model_type], backend) for backend in (None, gpu)]
    if model_type == "siglip":
        pair = [siglip.create_classifier(["a road", "snow"]) for siglip in pair]
    network, folded = pair[0], nn.fold(pair[1])
    for _ in "eager", "captured":
        x = rng.random((1, 12, 36, 3), np.float32)
        y = runner(folded, Tensor(x, backend=gpu), owners=[folded])
        assert_close(y.numpy(), network(Tensor(x)).numpy(), tolerance)
    assert runner._graph or not mixed  # float32 products use cuBLAS, which no graph captures
