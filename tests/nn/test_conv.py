import numpy as np
import pytest

from scratchnet import Tensor, nn
from tests.nn.unfused import assert_matches_unfused

in_both_modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


@in_both_modes
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("negative_slope", [0, 0.1, 1])
def test_conv_norm_matches_the_unfused_layers(negative_slope, with_residual, training, backend):
    shapes = [(2, 5, 6, 8), (2, 5, 6, 16)][: 1 + with_residual]
    assert_matches_unfused(
        nn.ConvNorm(8, 16, negative_slope=negative_slope).train(training), shapes, backend
    )


@in_both_modes
@pytest.mark.parametrize(
    "geometry",
    [{"kernel_size": 1}, {"stride": 2}, {"kernel_size": (1, 5)}, {"dilation": 2}, {"groups": 2}],
    ids=str,
)
def test_conv_norm_of_any_geometry_matches_the_unfused_layers(geometry, training, backend):
    assert_matches_unfused(nn.ConvNorm(4, 6, **geometry).train(training), [(2, 5, 6, 4)], backend)


@in_both_modes
@pytest.mark.parametrize("pool", [None, "max", "average"])
@pytest.mark.parametrize(("in_channels", "stride"), [(8, 1), (3, 1), (8, 2)])
def test_residual_block_matches_the_unfused_layers(in_channels, stride, pool, training, backend):
    block = nn.ResidualBlock(in_channels, 8, 8, stride, pool).train(training)
    assert_matches_unfused(block, [(2, 4, 8, in_channels)], backend)


@pytest.mark.parametrize("frozen", ["first", "second", "shortcut"])
def test_one_norm_of_a_block_can_be_frozen(frozen, backend):
    block = nn.ResidualBlock(3, 8, 8)
    getattr(block, frozen).eval()
    assert_matches_unfused(block, [(2, 4, 4, 3)], backend)


@pytest.mark.parametrize(("kernel_size", "dilation"), [(1, 1), (3, 1), (5, 2), ((1, 7), (3, 1))])
def test_odd_kernel_keeps_the_size_of_the_map(kernel_size, dilation):
    x = Tensor(np.ones((1, 5, 6, 2), np.float32))
    assert nn.ConvNorm(2, 3, kernel_size, dilation=dilation)(x).shape == (1, 5, 6, 3)


def test_shortcut_has_parameters_only_where_the_shape_changes():
    main = 9 * 4 * 6 + 2 * 6 + 9 * 6 * 4 + 2 * 4
    assert nn.ResidualBlock(4, 6, 4).count_parameters() == main
    assert nn.ResidualBlock(4, 6, 4, stride=2).count_parameters() == main + 4 * 4 + 2 * 4
