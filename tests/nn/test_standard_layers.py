"""What the conformance cases can't show: channels-last guards, errors, dtypes and model files."""

import numpy as np
import pytest

import scratchnet as sn
import scratchnet.nn.functional as F
from scratchnet import nn
from scratchnet.modelfile import Model
from scratchnet.serialization import serialize
from tests.backends.closeness import assert_close
from tests.conformance.catalog import CASES

IMAGES, SIGNALS = sn.ones(2, 5, 6, 4), sn.ones(2, 5, 4)
LAYER_CASES = {
    name: case for name, case in CASES.items() if name.startswith("layers") and case.layer
}

INVALID_CALLS = {
    r"dims=\(-2,\) if .* dims=\(-1,\)": lambda: F.pad(SIGNALS, (1, 0)),
    r"dims=\(-2, -3, -1\) if .* dims=\(-1, -2, -3\)": lambda: F.pad(IMAGES, (0, 0, 0, 1, 0, 1)),
    "2 numbers on 4 axes": lambda: F.pad(IMAGES, (1, 1), "reflect"),
    "a pair for each": lambda: F.pad(sn.ones(3), (1, 1, 1)),
    "length of 6 by .6, 0. in mode='reflect'": lambda: F.pad(IMAGES, (6, 0, 0, 0), "reflect"),
    "takes no value": lambda: F.pad(IMAGES, (1, 1, 1, 1), "circular", 2),
    "ZeroPad2d: expected 4 axes": lambda: nn.ZeroPad2d(1)(SIGNALS),
    r"Flatten\(1, 2\) merges height and width": lambda: nn.Flatten(2)(IMAGES),
    r"looks like \[N, C, H, W\]": lambda: F.affine_grid(sn.ones(1, 2, 3), (1, 3, 8, 8)),
    r"grid \[2, H, W, 2\]": lambda: F.grid_sample(IMAGES, IMAGES),
    "expected 4 axes, with channels last": lambda: F.dropout2d(SIGNALS),
    "needs a stride of 1": lambda: nn.Conv2d(1, 1, 3, 2, "same"),
    "expected padding_mode": lambda: nn.Conv1d(1, 1, 3, padding_mode="constant"),
    r"signals \[N, L, C\]": lambda: nn.Conv1d(4, 1, 3)(IMAGES),
    "output_padding": lambda: nn.ConvTranspose2d(4, 1, 3, 2)(IMAGES, output_size=(13, 13)),
    r"K / groups, C\], got": lambda: nn.ConvTranspose2d(5, 4, 2)(IMAGES),
    "give size or scale_factor": lambda: F.interpolate(IMAGES, 3, 2),
    "expected a mode": lambda: F.interpolate(IMAGES, 3, mode="linear"),
    "align_corners doesn't apply": lambda: F.interpolate(IMAGES, 3, align_corners=False),
    "sizes must be positive": lambda: F.interpolate(IMAGES, scale_factor=0.1),
    "4 channels don't fit": lambda: F.pixel_shuffle(IMAGES, 3),
    "return_indices": lambda: nn.MaxPool2d(2, return_indices=True),
    "outside a table of 3": lambda: nn.Embedding(3, 2, padding_idx=3),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_an_ambiguous_or_invalid_call_raises(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()


def test_a_lone_number_is_neither_a_size_nor_a_scale_factor():
    with pytest.raises(TypeError, match="size= or scale_factor="):
        nn.Upsample(2)
    assert nn.Upsample()(IMAGES).shape == (2, 10, 12, 4)


def test_dims_select_the_padded_axes(rng):
    x = rng.random((2, 3, 4))
    actual = F.pad(sn.tensor(x), (1, 0, 0, 2), dims=(1, -3))
    assert np.array_equal(actual.numpy(), np.pad(x, [(0, 2), (1, 0), (0, 0)]))


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_raises_on_the_cpu(index):
    for lookup in nn.Embedding(3, 2), lambda indices: F.one_hot(indices, 3):
        with pytest.raises(IndexError, match="from 0 to 2"):
            lookup(sn.tensor([0, index]))


def test_the_padding_row_is_zero_and_gets_no_gradient(backend):
    layer = nn.Embedding(3, 2, padding_idx=-2).to(backend)
    layer(sn.tensor([[2, 1], [1, 2]], device=backend)).sum().backward()
    assert layer.weight.tolist()[1] == [0, 0]
    assert layer.weight.grad.tolist() == [[0, 0], [0, 0], [2, 2]]


def test_pretrained_embeddings_are_frozen():
    output = nn.Embedding.from_pretrained(sn.eye(2))(sn.tensor([1]))
    assert output.tolist() == [[0, 1]] and not output.requires_grad


@pytest.mark.filterwarnings("ignore:invalid value")
def test_positions_far_outside_give_zeros_and_nan_gives_nan(backend):
    grid = sn.tensor([[[[1e30, 0], [0, -np.inf], [np.nan, 0], [0, 0]]]], device=backend)
    actual = F.grid_sample(sn.ones(1, 3, 3, 1, device=backend), grid).numpy().ravel()
    assert np.array_equal(actual, [0, 0, np.nan, 1], equal_nan=True)


def test_an_empty_grid_gives_an_empty_result():
    assert F.grid_sample(IMAGES, sn.zeros(2, 0, 3, 2)).shape == (2, 0, 3, 4)


def test_a_constant_image_gives_the_grid_no_gradient_on_its_border():
    grid = sn.tensor([[[[-1.0, 1], [1, -1]]]], requires_grad=True)
    F.grid_sample(IMAGES[:1], grid, padding_mode="border", align_corners=True).sum().backward()
    assert not grid.grad.numpy().any()


def test_arguments_at_their_defaults_are_stored_as_before_they_existed():
    layers = nn.Flatten(), nn.Dropout(), nn.MaxPool2d(2), nn.Upsample(scale_factor=2)
    assert [serialize(layer)["arguments"] for layer in layers] == [
        {}, {"rate": 0.5}, {"size": 2, "stride": None, "padding": 0}, {"factor": 2},
    ]  # fmt: skip
    assert serialize(nn.Upsample()) == serialize(layers[3])
    assert serialize(nn.AvgPool2d(2))["arguments"] == serialize(layers[2])["arguments"]
    assert [*serialize(nn.Conv2d(1, 1, 1))["arguments"]][-1] == "bias"


@pytest.mark.parametrize("name", LAYER_CASES)
def test_a_layer_computes_the_same_after_saving_and_loading(name, tmp_path):
    case, backend = LAYER_CASES[name], sn.get_backend()
    layer, tensors = (
        case.create_layer(backend),
        case.create_tensors(case.generate_arrays(), backend),
    )
    Model(layer, (), 8).save(tmp_path / "model")
    outputs = (
        case.run(sn, network, tensors)
        for network in (layer, Model.load(tmp_path / "model").network)
    )
    for expected, actual in zip(*outputs, strict=True):
        assert np.array_equal(actual.numpy(), expected.numpy())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.pad(x, (1, 2, 0, 1), "replicate"),
        lambda x: F.interpolate(x, 9, mode="bicubic"),
        lambda x: F.adaptive_max_pool2d(x, 4),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.grid_sample(x, sn.linspace(-1, 1, 24).reshape(2, 2, 3, 2)),
        lambda x: F.grid_sample(x, sn.linspace(-1, 1, 24).reshape(2, 2, 3, 2), "bicubic"),
        lambda x: F.normalize(x * (x > 1)),
    ],
)
def test_float16_activations_stay_float16(function, rng):
    values = rng.standard_normal(IMAGES.shape).astype(np.float16)
    actual = function(x := sn.Tensor(values, requires_grad=True))
    assert actual.dtype == np.float16
    assert_close(actual, function(x.float()), tolerance=4 * np.finfo(np.float16).eps)


def test_conv1d_names_the_expected_layout():
    with pytest.raises(ValueError, match=r"signals \[N, L, 3\].* got \(2, 3, 8\)"):
        nn.Conv1d(3, 5, 3)(sn.ones(2, 3, 8))
