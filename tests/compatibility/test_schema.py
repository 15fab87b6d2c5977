"""The classes' stored names equal those in `schema.json`, whatever their Python names are."""

import inspect
import json
from pathlib import Path

import pytest

import scratchnet_apps.detect.training
import scratchnet_apps.signs.architecture_search
import scratchnet_apps.watch.runner
import scratchnet_apps.weather.training  # noqa: F401
from scratchnet import models, nn, schema
from scratchnet.models.detector import Head
from scratchnet.models.outliers import MahalanobisDistance, OutlierDetector
from scratchnet.nn.init import skip_init
from scratchnet.serialization import get_stored_tensors

EXPECTED = json.loads(Path(__file__).with_name("schema.json").read_text())


def get_stored_arguments(cls):
    names = schema.get_member_names(cls)
    if cls.__init__ is object.__init__:  # a named tuple, or a module with no arguments
        arguments = getattr(cls, "_fields", ())
    else:
        arguments = list(inspect.signature(cls.__init__).parameters)[1:]
    return [names.get(name, name) for name in arguments]


def test_the_schema_has_each_expected_type_once():
    assert {*schema._TYPE_NAMES.values()} == EXPECTED["arguments"].keys()


@pytest.mark.parametrize("type_name", EXPECTED["arguments"])
def test_arguments_keep_their_stored_names_and_order(type_name):
    classes = [cls for cls, name in schema._TYPE_NAMES.items() if name == type_name]
    assert sorted(map(get_stored_arguments, classes)) == EXPECTED["arguments"][type_name]


def test_tensors_and_submodules_keep_their_stored_names():
    backbones = "alexnet", "inception-v3", "cbam-resnet50", "se-resnet18", "mpn-cov-resnet18"
    with skip_init():
        distance = MahalanobisDistance(4, 2)
        network = nn.Sequential(
            *(models.build(name, 2) for name in (*backbones, "drn-d-22")),
            nn.ResidualBlock(3, 4, 8),
            OutlierDetector(distance, distance),
            models.Detector([Head(4, 2, 8, ((1, 1),))], [(-1,)]),
        )
    actual = {}
    for module in network.modules():
        for path in get_stored_tensors(module):
            actual.setdefault(schema.get_type_name(type(module)), set()).add(path.split(".")[0])
    assert {name: sorted(members) for name, members in actual.items()} == EXPECTED["tensors"]
