import json
import os
import sys

import numpy as np
import pytest

from scratchnet import Tensor, nn
from scratchnet.errors import InputError
from scratchnet.export import Free, converter, export
from tests.conformance.onnx_runtime import count_node_types, onnx, run_onnx

SHAPE = 6, 6, 3


def build_network():
    with nn.seeded(0):
        return nn.Sequential(
            nn.ResidualBlock(3, 4, 4), nn.GlobalAvgPool(), nn.Dropout(), nn.Linear(4, 2)
        )


def test_every_device_writes_the_same_bytes_and_keeps_its_modes(backend, tmp_path):
    network = build_network().to(backend)
    network.layers[1].eval()
    modes = [module.training for module in network.modules()]
    export(network, SHAPE, tmp_path / "a")
    export(build_network().eval(), SHAPE, tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert [module.training for module in network.modules()] == modes


def test_norms_are_folded_and_the_map_is_transposed_once(tmp_path):
    export(build_network(), SHAPE, tmp_path / "a")
    assert count_node_types(tmp_path / "a") == {
        "Transpose": 1, "Conv": 3, "Relu": 2, "Add": 1, "GlobalAveragePool": 1, "Reshape": 1,
        "Gemm": 1, "Identity": 1,
    }  # fmt: skip


def test_names_free_axes_and_metadata_are_kept(rng, tmp_path):
    network, x = build_network().eval(), rng.random((3, 9, 6, 3), np.float32)
    exported = export(
        network,
        (Free("rows"), 6, 3),
        tmp_path / "a",
        run=lambda x: {"logits": network(x), "half": x[:, ::2]},
        name="photo",
        metadata={"classes": ["雨", "晴"]},
    )
    assert exported.inputs == {"photo": "float32 [batch, rows, 6, 3]"}
    assert exported.outputs == {
        "logits": "float32 [batch, 2]",
        "half": "float32 [batch, half_1, 6, 3]",
    }
    actual = run_onnx(tmp_path / "a", x)
    np.testing.assert_allclose(actual["logits"], network(Tensor(x)).numpy(), atol=1e-6)
    assert np.array_equal(actual["half"], x[:, ::2])
    (entry,) = onnx.load(tmp_path / "a").metadata_props
    assert (entry.key, json.loads(entry.value)) == ("classes", ["雨", "晴"])


def test_a_tuples_outputs_are_numbered(tmp_path):
    export(build_network(), (), tmp_path / "a", run=lambda x: (x, -x))
    assert run_onnx(tmp_path / "a", np.float32([2])) == {"output_0": [2], "output_1": [-2]}


def test_only_an_earlier_export_is_replaced(tmp_path):
    path = tmp_path / "a.onnx"
    export(build_network(), SHAPE, path)
    export(nn.ReLU(), SHAPE, path)
    assert count_node_types(path) == {"Relu": 1, "Identity": 1}

    foreign_model = onnx.load(path)
    foreign_model.producer_name = "scratchnet-quantizer"
    for content in foreign_model.SerializeToString(), b"notes", b"\n":
        path.write_bytes(content)
        with pytest.raises(InputError, match="would be written over"):
            export(build_network(), SHAPE, path)
        assert path.read_bytes() == content
    for path in tmp_path, tmp_path / "missing" / "a.onnx":
        with pytest.raises(InputError, match="in a directory that exists"):
            export(build_network(), SHAPE, path)


def test_a_full_disk_leaves_the_earlier_export(tmp_path, monkeypatch):
    def fail(file):
        raise OSError("No space")

    export(nn.ReLU(), SHAPE, path := tmp_path / "a")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        export(build_network(), SHAPE, path)
    assert [*tmp_path.iterdir()] == [path]
    assert "Conv" not in count_node_types(path)


def test_weights_past_the_formats_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(converter, "MAX_CONSTANT_BYTES", 1000)
    with pytest.raises(InputError, match="export a smaller network"):
        export(build_network(), SHAPE, tmp_path / "a")


def test_without_onnx_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match="extra `onnx`"):
        export(build_network(), SHAPE, tmp_path / "a")
