from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scratchnet import Tensor, nn
from scratchnet.errors import InputError
from scratchnet.nn.summary import summarize
from scratchnet_apps.signs.genome import (
    Block,
    Pool,
    build_network,
    count_activations,
    count_flops,
    count_parameters,
    format_genome,
    inherit_weights,
    parse_genome,
    tag_origins,
)
from tests.support.properties import deterministic


def genomes(max_width):
    blocks = st.builds(Block, st.integers(2, max_width), st.integers(2, max_width))
    rest = st.lists(blocks | st.builds(Pool, st.booleans()), max_size=5)
    return st.builds(lambda first, rest: (first, *rest), blocks, rest)


def test_the_papers_example_parses_to_three_blocks_and_two_pools():
    expected = Block(64, 256), Pool(True), Block(128, 128), Pool(False), Block(128, 256)
    assert parse_genome("64-256-0.3-128-128-0.6-128-256") == expected
    assert parse_genome(" 64 – 256 - .3-128-128-1-128-256\n") == expected


def test_a_pool_is_max_below_one_half():
    pools = parse_genome("8-8-0-0.499-0.5-1.0")[1:]
    assert pools == (Pool(is_max=True),) * 2 + (Pool(is_max=False),) * 2


@deterministic
@given(genomes(1024))
def test_parsing_inverts_formatting(genome):
    assert parse_genome(format_genome(genome)) == genome


@settings(deterministic, max_examples=150)
@given(st.lists(st.sampled_from(["8", "16", "0.3", "1"]) | st.text(max_size=3)).map("-".join))
def test_any_text_parses_without_dropping_a_token_or_raises_a_one_line_error(text):
    try:
        genome = parse_genome(text)
    except InputError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert format_genome(genome).count("-") == text.count("-")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "neither a width"),
        ("8-8-1.5", "'1.5' is neither"),
        ("8-8-nan", "'nan' is neither"),
        ("8-1025", "'1025' is neither"),
        pytest.param("8-" + "9" * 5000, "is neither", id="huge-width"),
        ("8-8-16", "16 stands alone"),
        ("8-0.3-8", "8 stands alone"),
        ("0.3-8-8", "start with a block"),
        ("8-8" + "-0.3" * 6, "at most 5 pools"),
        pytest.param("8-8" + "-8-8" * 64, "the limit is 64", id="too-many-units"),
    ],
)
def test_an_invalid_genome_raises_a_short_error_with_the_cause(text, cause):
    with pytest.raises(InputError, match=cause) as caught:
        parse_genome(text)
    assert len(str(caught.value)) < 220


def test_counts_match_a_manual_calculation():
    genome = parse_genome("4-8-0.1-6-8-0.9-0.9")
    first, second, head = 108 + 288 + 24, 432 + 432, 4 * 4 * 8 * 10
    assert count_parameters(genome, 10) == first + second + 2 * (20 + 14) + head + 10
    assert count_flops(genome, 10) == 2 * (1024 * first + 256 * second + head)
    assert count_activations(genome) == 1024 * 20 + 256 * 14


@deterministic
@given(genomes(5))
def test_counts_match_the_built_network(genome):
    network = build_network(genome, 7)
    assert count_parameters(genome, 7) == network.count_parameters()
    assert count_flops(genome, 7) == sum(row.flops for row in summarize(network, (32, 32, 3)))


IMAGES = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)
PARENT = tag_origins(
    parse_genome("4-6-0.1-5-8-0.9-7-8-0.1"), 7
)  # the last block's shortcut is the identity


def build_seeded_network(genome, seed):
    with nn.seeded(seed):
        return build_network(genome, 5)


def build_perturbed_network(genome, seed):
    """Return a network whose batch norms and biases are random, as after training."""
    network, rng = build_seeded_network(genome, seed), np.random.default_rng(seed)
    for path, tensor in network.named_tensors().items():
        if ".norm." in path or path.endswith("bias"):
            tensor.data += rng.uniform(-0.3, 0.3, tensor.shape).astype(np.float32)
    return network


def replace_widths(index, **widths):
    return (*PARENT[:index], replace(PARENT[index], **widths), *PARENT[index + 1 :])


def assert_matches_parent(genome, training):
    parent, child = build_perturbed_network(PARENT, 0), build_seeded_network(genome, 1)
    inherit_weights(child, genome, {7: (PARENT, parent)})
    actual, expected = (n.train(training)(Tensor(IMAGES)).numpy() for n in (child, parent))
    np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max(), equal_nan=False)


CHILDREN = {
    "unchanged": PARENT,
    "wider middle": replace_widths(2, mid_channels=9),
    "wider outputs": replace_widths(0, mid_channels=5, out_channels=7),
    "wider into the head": (
        *replace_widths(2, out_channels=12)[:4],
        *replace_widths(4, out_channels=12)[4:],
    ),
    "block before a pool": (PARENT[0], Block(6, 6), *PARENT[1:]),
    "block after a pool": (*PARENT[:2], Block(6, 6), *PARENT[2:]),
    "block at the end": (*PARENT, Block(8, 8)),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("genome", CHILDREN.values(), ids=CHILDREN)
def test_a_child_that_only_grows_preserves_its_parents_function(genome, training):
    assert_matches_parent(genome, training)


@pytest.mark.parametrize(
    "genome", [replace_widths(4, out_channels=12), replace_widths(2, out_channels=12)]
)
def test_a_shortcut_that_widening_turns_into_a_convolution_starts_as_the_identity(genome):
    # In training mode, the new batch norm rescales each channel by the batch's statistics.
    assert_matches_parent(genome, training=False)


def test_new_channels_receive_gradients():
    genome = replace_widths(2, mid_channels=9)
    child = build_seeded_network(genome, 1)
    inherit_weights(child, genome, {7: (PARENT, build_perturbed_network(PARENT, 0))})
    nn.cross_entropy(child(Tensor(IMAGES)), np.arange(4)).backward()
    (next_weight,) = (p for p in child.parameters() if p.shape == (3, 3, 9, 8))
    assert abs(next_weight.grad.numpy()[:, :, 5:]).max((0, 1, 3)).min() > 0


def test_after_crossover_each_block_inherits_from_its_own_parent():
    other = tag_origins(PARENT, 8)
    genome = PARENT[:2] + other[2:]
    child, first, second = (
        build_seeded_network(genome, 2),
        build_perturbed_network(PARENT, 0),
        build_perturbed_network(other, 1),
    )
    inherit_weights(child, genome, {7: (PARENT, first), 8: (other, second)})
    expected = first.parameters()[:9] + second.parameters()[9:]  # a block with a shortcut has nine
    np.testing.assert_equal([p.numpy() for p in child.parameters()], [p.numpy() for p in expected])


def test_a_network_without_parents_keeps_its_random_initialization():
    genome = parse_genome("4-6-6-6-0.1")
    network = build_seeded_network(genome, 0)
    inherit_weights(network, genome, {})
    np.testing.assert_equal(network.state_dict(), build_seeded_network(genome, 0).state_dict())
