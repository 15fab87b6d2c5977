import numpy as np
import pytest

from scratchnet import Tensor, nn
from scratchnet.gradcheck import gradcheck


@pytest.mark.parametrize(("side", "positions"), [(4, [2, 3, 4, 5]), (2, [2.5, 4.5])])
def test_resize_crops_the_center(side, positions):
    ramps = np.float32(np.indices((8, 8))).transpose(1, 2, 0)[None]
    actual = nn.Resize(side, share=0.5)(Tensor(ramps)).numpy()[0]
    assert actual[:, 0, 0].tolist() == actual[0, :, 1].tolist() == positions


def test_resize_repeats_the_edge_outside_the_image():
    ramps = np.float32(np.indices((4, 4))).transpose(1, 2, 0)[None]
    actual = nn.Resize(8, share=2)(Tensor(ramps)).numpy()[0]
    assert actual[:, 0, 0].tolist() == actual[0, :, 1].tolist() == [0, 0, 0, 1, 2, 3, 3, 3]


def test_resize_gradient_matches_finite_differences(rng):
    assert gradcheck(nn.Resize(3, share=1.4), rng.random((2, 4, 5, 2))) < 1e-6
