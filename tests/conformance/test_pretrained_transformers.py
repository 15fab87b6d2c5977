"""DINOv2, SigLIP and DETR against transformers, with random and published weights, and in ONNX."""

import importlib
import os

import numpy as np
import pytest

from scratchnet import Tensor, models, nn, no_grad
from scratchnet.errors import InputError
from scratchnet.export import export
from scratchnet.models.hub import fetch_hub_file
from scratchnet_apps.export.exporter import export_model
from tests.backends.closeness import assert_close
from tests.models.checkpoints import MODEL_TYPES, read_photograph, write_checkpoint

TOLERANCE = 1e-4
DINOV2, SIGLIP, DETR = models.PRETRAINED_NAMES
TEXTS = [
    "a photo of a road in fog",
    "  Heavy\tRAIN,\nat night!!  ",
    "snow/ice <b>on</b> the_road; 50% (wet)",
    "Straße İstanbul ΟΔΟΣ naïve e\u0301 ﬁ ＡＢＣ ½",
    "雨天的道路 🌧 “quoted” — dash\u00a0space\u200b",
    "?!",
    "",
]
large = pytest.mark.skipif(not os.environ.get("LARGE_TESTS"), reason="1 GB: set LARGE_TESTS=1")


@pytest.fixture(scope="module")
def peer(torch, timm):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs transformers to compare with")
    return importlib.import_module("benches.transformers_reference")


@pytest.fixture(scope="module")
def load_tiny_pair(peer, tmp_path_factory):
    pairs = {}

    def load(model_type):
        if model_type not in pairs:
            directory = write_checkpoint(tmp_path_factory.mktemp(model_type), model_type)
            pairs[model_type] = models.from_pretrained(directory), peer.Reference(directory)
            assert not pairs[model_type][1].missing_keys
        return pairs[model_type]

    return load


def fetch_or_skip(repository, *filenames):
    """Return the directory of `repository` in the hub's cache, with `filenames` in it."""
    try:
        paths = [fetch_hub_file(repository, name, "the test needs it") for name in filenames]
    except InputError as error:
        pytest.skip(str(error))
    return paths[0].parent


def load_published_pair(peer, repository):
    directory = fetch_or_skip(
        repository, "config.json", "preprocessor_config.json", "model.safetensors"
    )
    return models.from_pretrained(repository), peer.Reference(directory)


@no_grad()
def assert_same_outputs(network, reference, x, min_score=0):
    """Compare what `Reference` returns, with DETR's boxes apart from its much larger logits.

    That second comparison is of the queries whose best class scores at least `min_score`.
    """
    is_dinov2 = isinstance(network, models.Dinov2)
    actual = (network.encode_tokens if is_dinov2 else network)(Tensor(x)).numpy()
    expected = reference(reference.normalize(x)).numpy()
    assert_close(actual, expected, TOLERANCE)
    if isinstance(network, models.Detr):
        is_kept = Tensor(expected[..., 4:]).softmax(-1).numpy()[..., :-1].max(-1) >= min_score
        assert_close(actual[is_kept, :4], expected[is_kept, :4], TOLERANCE, "boxes")
    return expected


def assert_same_preprocessing(network, reference, image):
    """Allow one level of 255: resizing only DINOv2's crop rounds a few pixels differently."""
    expected = reference.preprocess([image], do_normalize=False).permute(0, 2, 3, 1).numpy()
    differences = np.abs(network.preprocess([image]).numpy() - expected) * 255
    assert differences.max() < 1.01
    assert differences.mean() < 0.01
    return expected


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("size", [(512, 600), (600, 350), (500, 120)])
def test_preprocessing_equals_transformers(load_tiny_pair, model_type, size):
    assert_same_preprocessing(*load_tiny_pair(model_type), read_photograph().resize(size))


@pytest.mark.parametrize("prepare", [nn.Module.eval, nn.fold])
@pytest.mark.parametrize(
    ("model_type", "size"),
    [("dinov2", (20, 20)), ("dinov2", (16, 16)), ("dinov2", (13, 34)), ("siglip", (16, 16)),
     ("detr", (70, 99))],
)  # fmt: skip
def test_random_weights_give_transformers_outputs(load_tiny_pair, rng, model_type, size, prepare):
    network, reference = load_tiny_pair(model_type)
    assert_same_outputs(prepare(network), reference, rng.random((2, *size, 3), np.float32))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_checkpoint_that_transformers_saved_loads(load_tiny_pair, rng, tmp_path, model_type):
    reference = load_tiny_pair(model_type)[1]
    write_checkpoint(tmp_path, model_type)  # for the tokenizer
    reference.model.save_pretrained(tmp_path)
    reference.processor.save_pretrained(tmp_path)
    x = rng.random((1, 16, 16, 3), np.float32)
    assert_same_outputs(models.from_pretrained(tmp_path), reference, x)


def test_siglip_resizes_its_positions_as_transformers_does(load_tiny_pair, rng):
    network, reference = load_tiny_pair("siglip")
    x = rng.random((1, 12, 28, 3), np.float32)
    expected = reference.model.vision_model(reference.normalize(x), interpolate_pos_encoding=True)
    tokens = network.image_encoder.encode_tokens(Tensor(x))
    assert_close(tokens.numpy(), expected.last_hidden_state, TOLERANCE)


@no_grad()
def assert_same_zero_shot_logits(torch, network, reference, x, prompts):
    ids = network.text_encoder.tokenize(prompts).numpy()
    expected = reference.model(torch.from_numpy(ids), reference.normalize(x))
    logits = network.create_classifier(prompts)(Tensor(x)).numpy()
    assert_close(logits, expected.logits_per_image, TOLERANCE)
    return logits


def test_zero_shot_logits_equal_transformers(torch, load_tiny_pair, rng):
    x, prompts = rng.random((2, 16, 16, 3), np.float32), ["a photo of rain", "snow", "a road"]
    assert_same_zero_shot_logits(torch, *load_tiny_pair("siglip"), x, prompts)


@large
def test_published_dinov2_equals_transformers(peer):
    network, reference = load_published_pair(peer, DINOV2)
    x = assert_same_preprocessing(network, reference, read_photograph())
    assert_same_outputs(network, reference, x)
    wide = np.asarray(read_photograph().resize((300, 130)), np.float32)[None] / 255
    assert_same_outputs(nn.fold(network), reference, wide)


@large
def test_published_siglip_equals_transformers(torch, peer):
    network, reference = load_published_pair(peer, SIGLIP)
    x = assert_same_preprocessing(network, reference, read_photograph())
    assert_same_outputs(nn.fold(network.image_encoder), reference, x)
    prompts = ["a photo of a road in fog", "a portrait of a woman in a navy uniform"]
    assert assert_same_zero_shot_logits(torch, network, reference, x, prompts).argmax() == 1


@large
def test_published_siglip_tokenizes_as_transformers_does(peer):
    pytest.importorskip("sentencepiece", reason="transformers' tokenizer needs it")
    directory = fetch_or_skip(SIGLIP, "tokenizer.json", "tokenizer_config.json", "spiece.model")
    tokenizer = peer.import_transformers().AutoTokenizer.from_pretrained(directory)
    with nn.init.skip_init():
        encoder = models.siglip.SiglipTextEncoder()
    encoder.tokenizer_json = nn.Buffer(np.fromfile(directory / "tokenizer.json", np.uint8))
    assert encoder.tokenize(TEXTS).tolist() == tokenizer(TEXTS, padding="max_length").input_ids


@large
def test_published_detr_equals_transformers_and_finds_the_person(peer):
    network, reference = load_published_pair(peer, DETR)
    x = assert_same_preprocessing(network, reference, read_photograph())
    # Over all queries, transformers' own float32 boxes are 1e-4 from its float64 ones.
    predictions = assert_same_outputs(nn.fold(network), reference, x, min_score=0.9)
    boxes = network.decode_boxes(Tensor(predictions)).numpy()[0]
    assert len(network.class_names) == 80
    assert network.class_names[int(boxes[boxes[:, 4].argmax(), 5])] in ("person", "tie")


@pytest.mark.parametrize("model_type", ["dinov2", "siglip"])
def test_an_exported_image_encoder_gives_the_same_embeddings(rng, tmp_path, model_type):
    from tests.conformance.onnx_runtime import run_onnx

    directory = write_checkpoint(tmp_path / model_type, model_type)
    export_model(directory, path := tmp_path / "encoder.onnx")
    pixels = rng.integers(0, 256, (2, 16, 16, 3), np.uint8)
    expected = models.from_pretrained(directory)(Tensor(pixels / np.float32(255)))
    assert_close(run_onnx(path, pixels)["embedding"], expected.numpy(), TOLERANCE)


def test_siglips_text_encoder_and_classifier_export(rng, tmp_path):
    from tests.conformance.onnx_runtime import run_onnx

    siglip = models.from_pretrained(write_checkpoint(tmp_path / "siglip", "siglip"))
    ids = siglip.text_encoder.tokenize(prompts := ["a photo of rain", "snow"]).numpy()
    images = rng.random((2, 16, 16, 3), np.float32)
    for network, x in (siglip.text_encoder, ids), (siglip.create_classifier(prompts), images):
        export(network, x.shape[1:], path := tmp_path / "network.onnx", dtype=x.dtype)
        assert_close(run_onnx(path, x)["output"], network(Tensor(x)).numpy(), TOLERANCE)
