"""A weather model and a run's settings, as format 1 wrote them.

The real file takes 250 MB. The fixture has its header, a digest of its tensors' names and shapes,
and its answers; the weights follow from their names.
"""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from scratchnet.modelfile import _find_subclasses
from scratchnet.nn import Module, init
from scratchnet.serialization import deserialize, get_stored_tensors
from scratchnet.training.runs import Run
from scratchnet_apps.weather.config import CONFIG_TYPES
from scratchnet_apps.weather.inference import combine_probabilities, load_model
from tests.apps.weather.reference import classify_with_each_member
from tests.models.samples import make_images

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1" / "weather"


def generate_weights(name, shape):
    if name.endswith("stream"):
        return np.zeros(shape, np.uint32)
    draws = np.random.PCG64(zlib.crc32(name.encode())).random_raw(1009) / 2**64
    values = np.resize(np.float32(2 * draws - 1), shape)
    if len(shape) > 1:
        return np.float16(values * np.float32(np.sqrt(2 / np.prod(shape[:-1]))))
    return values / 10 + name.endswith(("gain", "variance"))


def write_model(header, path):
    """Write a model with generated weights, and return a digest of their names and shapes."""
    with init.skip_init():
        network = deserialize(header["architecture"], _find_subclasses(Module))
    shapes = {name: tensor.shape for name, tensor in get_stored_tensors(network).items()}
    arrays = {name: generate_weights(name, shape) for name, shape in shapes.items()}
    fingerprints = {"#seen": np.uint64([1]), "#validation": np.uint64([2]), "#test": np.uint64([3])}
    safetensors.numpy.save_file(arrays | fingerprints, path, {"scratchnet": json.dumps(header)})
    return hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()


def compute_probabilities(model):
    member_probabilities = classify_with_each_member(
        model.network, np.rint(255 * make_images(256, 1)).astype(np.uint8)
    )
    return [
        *member_probabilities[:, 0].tolist(),
        combine_probabilities(model.network.vote, member_probabilities)[0].tolist(),
    ]


def test_an_ensemble_of_every_backbone_loads_and_gives_the_recorded_predictions(tmp_path):
    saved = json.loads((FIXTURES / "model.json").read_text())
    assert write_model(saved["header"], tmp_path / "model") == saved["tensors"]
    model = load_model(tmp_path / "model")
    assert [
        fingerprints.tolist()
        for fingerprints in (model.seen, model.held.validation, model.held.test)
    ] == [
        [1],
        [2],
        [3],
    ]
    np.testing.assert_allclose(compute_probabilities(model), saved["answers"], atol=1e-4)
    (tmp_path / "model").unlink()


def test_a_stored_config_is_deserialized():
    plan = Run.read(FIXTURES).load_config(CONFIG_TYPES)
    assert (plan.members[2], plan.recipe.schedule.peak, plan.frozen_stages) == (
        "se-resnet18",
        1.5e-3,
        3,
    )
    assert (plan.augmentation.window, plan.augmentation.mirror) == ((0.6, 1), True)
