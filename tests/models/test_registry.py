import numpy as np
import pytest

from scratchnet import Tensor, models, nn
from scratchnet.errors import InputError
from scratchnet.nn import init
from scratchnet.nn.summary import summarize
from tests.models.samples import make_images

PARAMETERS = {  # as published, or for CBAM and MPN-COV worked out from the papers
    "alexnet": 61_100_840,
    "inception-v3": 27_161_264 - 3_326_696,  # less the auxiliary head
    "resnet18": 11_689_512,
    "resnet34": 21_797_672,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "resnet18-short": 11_689_512 - 8_393_728 - 256 * 1000,  # less a stage, and half of the head
    "se-resnet101": 49_326_872,
    "cbam-resnet101": 49_330_172,
    "drn-d-105": 54_801_304,
    "mpn-cov-resnet101": 75_921_960,
    "mpn-cov-512-resnet101": 174_878_760,
    "fast-mpn-cov-resnet101": 75_921_960,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_backbone_has_its_published_parameter_count(name):
    with init.skip_init():
        assert models.build(name, 1000).count_parameters() == PARAMETERS[name]


@pytest.mark.parametrize(
    ("name", "side", "expected"),
    [
        ("alexnet", 224, (13, 13, 256)),
        ("inception-v3", 75, (1, 1, 2048)),
        ("resnet50", 64, (2, 2, 2048)),
        ("drn-d-22", 64, (8, 8, 512)),
        ("mpn-cov-resnet18", 64, (4, 4, 512)),
    ],
)
def test_five_stages_lead_to_the_last_map(name, side, expected):
    with init.skip_init():
        network = models.build(name, 2).eval()
    assert len(network.stages) == 5
    assert network.features(Tensor(make_images(side, 1))).shape == (1, *expected)


@pytest.mark.parametrize(
    "name", ["inception-v3", "drn-d-22", "resnet18", "mpn-cov-resnet18", "fast-mpn-cov-resnet18"]
)
def test_the_loss_reaches_every_parameter(name):
    with nn.seeded(0):
        network = models.build(name, 2)
    pixels = Tensor(make_images(75 if name == "inception-v3" else 40, 3))
    nn.cross_entropy(network(pixels), Tensor(np.array([0, 1, 1]))).backward()
    for path, tensor in network.named_tensors().items():
        if isinstance(tensor, nn.Parameter):
            assert 0 < np.abs(np.asarray(tensor.grad)).max() < np.inf, path


def test_a_summary_has_a_row_for_each_block_and_resnet18s_published_cost():
    with init.skip_init():
        rows = summarize(models.build("resnet18", 1000), (224, 224, 3))
    stem, ending = ["Normalize", "ConvNorm", "MaxPool2d"], ["GlobalAvgPool", "Linear"]
    assert [row.name for row in rows] == stem + ["Block"] * 8 + ending
    assert round(sum(row.flops for row in rows) / 2e9, 2) == 1.81  # billions of multiply-adds


def test_an_unknown_name_raises_with_the_valid_names():
    with pytest.raises(InputError, match=r"'resnet19': no such network.*alexnet.*se-resnetN.*101"):
        models.build("resnet19", 2)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"depth": 152}, "depth must be one of 18, 34, 50, 101, got 152"),
        ({"attention": "eca"}, "attention must be one of"),
        ({"pooling": "max"}, "pooling must be one of"),
        ({"pooling": "eigen", "channels": 1025}, "1 to 1024 channels"),
    ],
)
def test_a_resnet_that_does_not_exist_is_refused(setting, cause):
    with pytest.raises(ValueError, match=cause):
        models.ResNet(2, **{"depth": 18} | setting)
