"""The CPU's fused residual block, compared with unfused layers on the portable back end."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scratchnet import get_backend, nn
from tests.nn.unfused import assert_matches_unfused

pytestmark = pytest.mark.usefixtures("one_blas_thread")

CPU = get_backend("cpu")
BLOCKS = {  # the input's shape, then the hidden and output channel counts, stride and pool
    "first block, many chunks": ((40, 32, 32, 3), 8, 16, 1, "max"),
    "identity, many chunks": ((70, 16, 16, 32), 32, 32, 1, None),
    "widening, many chunks": ((75, 16, 16, 16), 24, 32, 1, "average"),
    "wide": ((5, 4, 4, 96), 128, 160, 1, "max"),
    "too wide to fuse": ((2, 4, 4, 192), 192, 192, 1, "max"),
    "narrowing": ((3, 6, 6, 48), 9, 5, 1, "max"),
    "strided and odd": ((3, 11, 7, 9), 11, 13, 2, "average"),
    "pool of an odd map": ((2, 7, 5, 8), 8, 8, 1, "max"),
    "batch 1": ((1, 16, 16, 8), 8, 16, 1, "max"),
    "tall": ((2, 70, 4, 8), 8, 16, 1, "average"),
    "one pixel": ((24, 1, 1, 8), 8, 16, 1, None),
}


@pytest.mark.parametrize("mode", ["train", "train, x needs no gradient", "eval"])
@pytest.mark.parametrize("name", BLOCKS)
def test_block_matches_unfused(name, mode):
    shape, *arguments = BLOCKS[name]
    block = nn.ResidualBlock(shape[3], *arguments).train(mode != "eval")
    distinct_image_count = 2 if shape[0] >= 40 else None
    assert_matches_unfused(block, [shape], CPU, "no gradient" not in mode, distinct_image_count)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("in_channels", "pool"), [(3, "max"), (8, "average"), (12, None)])
def test_block_in_many_small_chunks_matches_unfused(in_channels, pool, training, tiny_chunks):
    block = nn.ResidualBlock(in_channels, 8, 12, pool=pool).train(training)
    assert_matches_unfused(block, [(11, 8, 8, in_channels)], CPU, needs_input_grad=in_channels > 3)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    batch=st.tuples(st.integers(1, 5), st.integers(6, 14), st.integers(6, 14)),
    channel_counts=st.tuples(*[st.sampled_from([3, 8, 13, 40])] * 3),
    stride=st.integers(1, 2),
    pool=st.sampled_from([None, "max", "average"]),
    training=st.booleans(),
    needs_input_grad=st.booleans(),
)
def test_block_of_any_shape_matches_unfused(
    batch, channel_counts, stride, pool, training, needs_input_grad
):
    block = nn.ResidualBlock(*channel_counts, stride, pool).train(training)
    assert_matches_unfused(block, [(*batch, channel_counts[0])], CPU, needs_input_grad)
