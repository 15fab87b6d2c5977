import pytest

from scratchnet import nn
from scratchnet.errors import InputError
from scratchnet.modelfile import Model, read_tensors, write_tensors
from scratchnet.nn import init


def create_encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 2, batch_first=True), 2)


@pytest.mark.parametrize(
    ("create", "arguments", "cause"),
    [
        (lambda: nn.Upsample(scale_factor=2), {"factor": [1, 257]}, "limit is 256"),
        (lambda: nn.Upsample(scale_factor=2), {"scale_factor": 257}, "no stored arguments"),
        (lambda: nn.Upsample(size=2), {"output_size": 2049}, "limit is 2048"),
        (lambda: nn.AdaptiveMaxPool1d(2), {"output_size": 2049}, "limit is 2048"),
        (lambda: nn.Fold(2, 2), {"output_size": 2049}, "limit is 2048"),
        (lambda: nn.Unfold(2), {"size": 257}, "limit is 256"),
        (lambda: nn.CircularPad1d(2), {"padding": [0, 257]}, "limit is 256"),
        (lambda: nn.ConvTranspose1d(1, 1, 1), {"stride": 257}, "limit is 256"),
        (lambda: nn.MaxPool2d(2, ceil_mode=True), {"size": 999, "stride": 999}, "limit is 256"),
        (create_encoder, {"num_layers": 257}, "limit is 256"),
    ],
)
def test_an_oversized_argument_is_refused(create, arguments, cause, tmp_path):
    Model(nn.Sequential({"layer": create()}), (), 8).save(path := tmp_path / "model")
    arrays, header = read_tensors(path)
    header["architecture"]["arguments"]["layers"][0]["layer"]["arguments"].update(arguments)
    write_tensors(path, arrays, header)
    with pytest.raises(InputError, match=cause):
        Model.load(path)


def test_nested_transformer_stacks_are_refused(tmp_path):
    with pytest.raises(ValueError, match="the layer of another"):
        Model(nn.TransformerEncoder(create_encoder(), 2), (), 8).save(tmp_path / "model")


def test_a_copy_under_skip_init_keeps_only_the_tensors_that_no_file_restores():
    layer = nn.Linear(2, 2)
    layer.register_buffer("table", nn.Buffer([3.0]), persistent=False)
    assert (init.copy_module(layer).weight == layer.weight).all()
    with init.skip_init():
        copy = init.copy_module(layer)
    assert not copy.weight.data.any()
    assert copy.table.tolist() == [3]
