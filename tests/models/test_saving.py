import importlib
import json
import os
import pkgutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import scratchnet
import scratchnet_apps
from scratchnet import models, nn
from scratchnet.data.classes import ImageClass
from scratchnet.errors import InputError
from scratchnet.modelfile import Model, _find_subclasses, read_tensors, write_tensors
from scratchnet.nn import init
from scratchnet.schema import is_scratchnet_code
from scratchnet.serialization import reconstruct_network
from scratchnet_apps.cli import main
from tests.models.samples import compute_logits, make_images
from tests.support.narrow import patch_narrow_layers

SIDES = {
    "alexnet": 224,
    "inception-v3": 75,
    "drn-d-22": 32,
    "resnet18": 32,
    "se-resnet18": 32,
    "cbam-resnet18": 32,
    "mpn-cov-resnet18": 48,
    "fast-mpn-cov-512-resnet18": 48,
}
LOADER = """
import sys, types
import numpy as np
from scratchnet.modelfile import Model
from scratchnet import Tensor, no_grad  # which that has imported already
assert "huggingface_hub" not in sys.modules
from tests.support.narrow import patch_narrow_layers
patch_narrow_layers(types.SimpleNamespace(setattr=setattr))
for path in sys.argv[1:]:
    network = Model.load(path).network
    pixels = Tensor(np.load(f"{path}.in.npy"), backend=network.backend)
    with no_grad():
        np.save(f"{path}.out.npy", network(pixels).numpy())
"""


def make_classes(count):
    return tuple(ImageClass(str(number), f"class {number}") for number in range(count))


@scratchnet.no_grad()
def randomize_vectors(network, pixels, rng):
    """Perturb each 1-D parameter, and fit the norms to `pixels`, so that logits depend on them."""
    for parameter in network.parameters():
        if parameter.ndim == 1:
            parameter.data += rng.uniform(0, 0.1, parameter.shape).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm)):
            patch.setattr(norm, "momentum", 1)
        network(scratchnet.Tensor(pixels))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A file for a narrowed backbone of each family, with its parameter count and its logits."""
    directory, rng, entries = tmp_path_factory.mktemp("backbones"), np.random.default_rng(0), {}
    for name, side in SIDES.items():
        with nn.seeded(rng), pytest.MonkeyPatch.context() as patch:
            patch_narrow_layers(patch)
            network = models.build(name, 3)
            randomize_vectors(network, make_images(side), rng)
            Model(network, make_classes(3), side).save(directory / name)
        expected = compute_logits(network.to(scratchnet.get_backend()), make_images(side))
        entries[name] = directory / name, network.count_parameters(), expected
    yield entries
    for path, _, _ in entries.values():
        path.unlink()


def test_each_backbone_gives_the_same_logits_in_a_process_that_imports_only_modelfile(saved):
    for name, (path, _, _) in saved.items():
        np.save(f"{path}.in.npy", make_images(SIDES[name]))
    subprocess.run(
        [sys.executable, "-c", LOADER, *(p for p, _, _ in saved.values())],
        check=True,
        cwd=Path(__file__).parents[2],
    )
    for name, (path, _, expected) in saved.items():
        assert np.abs(expected[0] - expected[1]).max() > 1e-5, name
        assert np.array_equal(np.load(f"{path}.out.npy"), expected), name


@pytest.mark.parametrize("name", SIDES)
def test_info_accounts_for_every_parameter_layer_by_layer(saved, name, capsys, monkeypatch):
    patch_narrow_layers(monkeypatch)
    path, parameters, _ = saved[name]
    with pytest.raises(SystemExit) as exit_info:
        main(["info", str(path), "--json"])
    assert not exit_info.value.code
    info = json.loads(capsys.readouterr().out)
    first, *_, last = info["layers"]
    assert (first["name"], last["name"], last["shape"]) == ("Normalize", "Linear", [3])
    assert info["parameters"] == sum(row["parameters"] for row in info["layers"]) == parameters


def test_every_backbone_is_rebuilt_from_its_serialized_form():
    for name in models.NAMES:
        with init.skip_init():
            network = models.build(name, 1000)
        reconstruct_network(network, [])
    network.head = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="its constructor makes"):
        reconstruct_network(network, [])


@pytest.mark.skipif(not os.environ.get("LARGE_TESTS"), reason="takes 3 GB: set LARGE_TESTS=1")
def test_the_largest_backbone_is_not_too_large_to_load(tmp_path):
    with init.skip_init():
        network = models.build("mpn-cov-512-resnet101", 1000)
    network.head.weight.data[-1, -1] = 7
    Model(network, make_classes(1000), 224).save(path := tmp_path / "largest")
    loaded = Model.load(path, scratchnet.get_backend("cpu")).network
    path.unlink()
    assert (loaded.count_parameters(), loaded.head.weight.data[-1, -1]) == (174_878_760, 7)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"depth": 10**6}, "depth must be one of"),
        ({"channels": 10**6}, "1 to 1024 channels"),
        ({"classes": 10**15}, "can't be rebuilt"),
    ],
    ids=str,
)
def test_a_file_that_declares_an_oversized_backbone_is_refused(saved, tmp_path, change, cause):
    arrays, header = read_tensors(saved["mpn-cov-resnet18"][0])
    header["architecture"]["arguments"] |= change
    write_tensors(tmp_path / "absurd", {"#seen": arrays["#seen"]}, header)
    with pytest.raises(InputError, match=cause):
        Model.load(tmp_path / "absurd")


def test_no_two_of_our_modules_share_the_name_by_which_a_file_knows_them():
    # These import PyAV or Ray. They define no layer, since loading a model needs no extra.
    excluded = (
        "scratchnet.data.video.",
        "scratchnet.training.cluster.",
    )
    for package in scratchnet, scratchnet_apps:
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.endswith("__main__") and not module.name.startswith(excluded):
                importlib.import_module(module.name)
    names = Counter(
        cls.__name__ for cls in set(_find_subclasses(nn.Module)) if is_scratchnet_code(cls)
    )
    assert [name for name, count in names.items() if count > 1] == []
