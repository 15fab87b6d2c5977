"""Layers whose ONNX form depends on the image's size export with that size dynamic."""

import numpy as np
import pytest

import scratchnet as sn
import scratchnet.nn.functional as F
from scratchnet import nn
from scratchnet.errors import InputError
from scratchnet.export import Free, export
from tests.backends.closeness import assert_close
from tests.conformance.onnx_runtime import run_onnx

SHAPE = Free("height"), Free("width"), 4

FUNCTIONS = {
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "to a size": lambda x: F.interpolate(x, (5, 20), mode="bilinear", align_corners=True),
    "to the input's size": lambda x: F.interpolate(
        F.max_pool2d(x, 3), x.shape[1:3], mode="bilinear"
    ),
    "bicubic": lambda x: F.interpolate(x, scale_factor=0.75, mode="bicubic"),
    "nearest": lambda x: F.interpolate(x, scale_factor=(0.5, 3)),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=0.5, mode="nearest-exact"),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "average pool": lambda x: F.avg_pool2d(x, 3, 3, 1, ceil_mode=True),
    "global pool": lambda x: F.adaptive_avg_pool2d(x, 1),
    "padding": lambda x: F.pad(F.pad(x, (1, 2, 3, -1), "reflect"), (2, 0, 1, 1), "circular"),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_export_runs_at_sizes_that_were_not_traced(name, rng, tmp_path):
    export(nn.Identity(), SHAPE, tmp_path / "model.onnx", run=FUNCTIONS[name])
    x = rng.random((2, 11, 14, 4), np.float32)
    actual = run_onnx(tmp_path / "model.onnx", x)["output"]
    assert_close(actual, FUNCTIONS[name](sn.tensor(x)))


def test_an_adaptive_pool_of_a_dynamic_size_is_refused(tmp_path):
    with pytest.raises(InputError, match="Can't export Resample"):
        export(nn.AdaptiveAvgPool2d(3), SHAPE, tmp_path / "model.onnx")


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_warp_runs_at_any_batch_size(mode, rng, tmp_path):
    def warp(x):
        return F.grid_sample(x, F.affine_grid(x[:, :2, :3, 0], x.shape), mode)

    export(nn.Identity(), (5, 6, 4), tmp_path / "model.onnx", run=warp)
    x = rng.random((2, 5, 6, 4), np.float32)
    assert_close(run_onnx(tmp_path / "model.onnx", x)["output"], warp(sn.tensor(x)))
