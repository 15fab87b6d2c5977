"""The genome of a sign network: its text form, its size, its network and weight inheritance.

A genome is a sequence of residual blocks and pools, written like `64-256-0.3-128-128-0.6`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from scratchnet import nn
from scratchnet.backends.types import PoolKind
from scratchnet.errors import InputError
from scratchnet.training.fitting import MemoryLimit, check_batch_fits

IMAGE_SIZE = 32  # the height and width of the input, in pixels
MAX_POOL_COUNT = 5  # which reduce the input to one pixel
MAX_UNIT_COUNT = 64
MAX_WIDTH = 1024


@dataclass(frozen=True)
class Block:
    """A residual block, given by the output channels of its two convolutions."""

    mid_channels: int
    out_channels: int
    # In a search, the trial number and stage index of the block whose weights this one inherits.
    origin: tuple[int, int] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.mid_channels}-{self.out_channels}"


@dataclass(frozen=True)
class Pool:
    """A 2×2 max or average pool at stride 2."""

    is_max: bool

    def __str__(self) -> str:
        return "0.1" if self.is_max else "0.9"


type Unit = Block | Pool
type Genome = tuple[Unit, ...]


def format_genome(genome: Genome) -> str:
    """Return the text that `parse_genome` reads as `genome`."""
    return "-".join(map(str, genome))


def parse_genome(text: str) -> Genome:
    """Parse numbers separated by dashes, or raise InputError.

    Integers above 1 are widths, and each pair of them is a block. A number from 0 to 1 is a pool:
    max below 0.5, and otherwise average.
    """

    def create_error(cause: str) -> InputError:
        excerpt = text if len(text) <= 60 else f"{text[:57]}..."
        return InputError(f"Genome {excerpt!r}: {cause}. An example is 32-32-0.1-64-64-0.9.")

    units: list[Unit] = []
    widths: list[int] = []
    for token in re.split(r"\s*[-–]\s*", text.strip()):
        if re.fullmatch(r"[01]|0?\.[0-9]+|1\.0+", token):
            if widths:
                break
            units.append(Pool(is_max=float(token) < 0.5))
        elif re.fullmatch(r"[1-9][0-9]{0,3}", token) and int(token) <= MAX_WIDTH:
            widths.append(int(token))
            if len(widths) == 2:
                units.append(Block(widths.pop(0), widths.pop()))
        else:
            raise create_error(
                f"{token[:20]!r} is neither a width from 2 to {MAX_WIDTH} nor a pool from 0 to 1"
            )
    if widths:
        raise create_error(f"a block has two widths, and {widths[0]} stands alone")
    if cause := find_genome_error(tuple(units)):
        raise create_error(cause)
    return tuple(units)


def find_genome_error(genome: Genome) -> str | None:
    """Return the reason that `genome` is not a valid network, or None if it is one."""
    if not genome or isinstance(genome[0], Pool):
        return "it must start with a block"
    if count_pools(genome) > MAX_POOL_COUNT:
        return f"images of {IMAGE_SIZE}×{IMAGE_SIZE} have room for at most {MAX_POOL_COUNT} pools"
    if len(genome) > MAX_UNIT_COUNT:
        return f"it has {len(genome)} blocks and pools, and the limit is {MAX_UNIT_COUNT}"
    return None


def count_pools(genome: Genome) -> int:
    return sum(isinstance(unit, Pool) for unit in genome)


class Stage(NamedTuple):
    """A block with its input's height and channel count, and the pools that follow it."""

    input_size: int
    in_channels: int
    block: Block
    pools: tuple[Pool, ...]

    @property
    def output_pixel_count(self) -> int:
        return (self.input_size >> len(self.pools)) ** 2

    @property
    def out_features(self) -> int:
        """The length of its flattened output."""
        return self.output_pixel_count * self.block.out_channels


def split_into_stages(genome: Genome) -> list[Stage]:
    """Return one stage for each block of `genome`, in order."""
    stages: list[Stage] = []
    input_size, in_channels = IMAGE_SIZE, 3
    for unit in genome:
        if isinstance(unit, Block):
            stages.append(Stage(input_size, in_channels, unit, ()))
            in_channels = unit.out_channels
        else:
            stages[-1] = stages[-1]._replace(pools=(*stages[-1].pools, unit))
            input_size //= 2
    return stages


def build_network(
    genome: Genome, class_count: int, dropout: float = 0, standardize: bool = True
) -> nn.Sequential:
    """Return a new network that maps images [N, 32, 32, 3] in 0..1 to logits [N, class_count].

    `dropout` is the probability before the linear head. `standardize` normalizes each input image.
    """
    stages = split_into_stages(genome)
    layers: list[nn.Module] = [nn.Standardize(focus=0.16, limit=3)] if standardize else []
    for _, in_channels, block, pools in stages:
        fused_pool: PoolKind = None if not pools else "max" if pools[0].is_max else "average"
        channels = in_channels, block.mid_channels, block.out_channels
        layers.append(nn.ResidualBlock(*channels, pool=fused_pool))
        layers += [nn.MaxPool2d(2) if pool.is_max else nn.AvgPool2d(2) for pool in pools[1:]]
    head = nn.Linear(stages[-1].out_features, class_count)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), head)


def _iterate_conv_sizes(genome: Genome) -> Iterator[tuple[int, int, int]]:
    """Yield the output pixels, the weight count and the output channels of each convolution.

    This measures a network without building it, so that an oversized one is cheap to refuse.
    """
    for size, in_channels, block, _ in split_into_stages(genome):
        yield size**2, 9 * in_channels * block.mid_channels, block.mid_channels
        yield size**2, 9 * block.mid_channels * block.out_channels, block.out_channels
        if in_channels != block.out_channels:
            yield size**2, in_channels * block.out_channels, block.out_channels


def count_parameters(genome: Genome, class_count: int) -> int:
    """Count the parameters of the convolutions, the batch norms and the head."""
    head = (split_into_stages(genome)[-1].out_features + 1) * class_count
    return head + sum(count + 2 * channels for _, count, channels in _iterate_conv_sizes(genome))


def count_flops(genome: Genome, class_count: int) -> int:
    """Count the FLOPs of one image's forward pass, at two per multiply-add."""
    head = split_into_stages(genome)[-1].out_features * class_count
    return 2 * (head + sum(pixels * count for pixels, count, _ in _iterate_conv_sizes(genome)))


def count_activations(genome: Genome) -> int:
    """Count the values that the convolutions output for one image."""
    return sum(pixels * channels for pixels, _, channels in _iterate_conv_sizes(genome))


def estimate_image_cost(genome: Genome, class_count: int) -> int:
    """Return the FLOPs charged for one image's forward pass. A training step costs three times it.

    Narrow networks are limited by memory bandwidth, not arithmetic, so each activation and the
    image itself are charged the FLOPs that would take as long.
    """
    return count_flops(genome, class_count) + 1000 * count_activations(genome) + 40_000_000


def check_genome_fits(
    genome: Genome, class_count: int, batch_size: int, limit: MemoryLimit | None
) -> None:
    """Raise TooLargeError if a training step of `genome` at `batch_size` exceeds `limit`."""
    parameter_count = count_parameters(genome, class_count)
    check_batch_fits(parameter_count, count_activations(genome), batch_size, limit)


def tag_origins(genome: Genome, trial_number: int) -> Genome:
    """Return `genome` with each block's `origin` set to the same block of trial `trial_number`.

    The origins survive `crossover` and `mutate`, which are in `evolution.py`.
    """
    indices = iter(range(len(genome)))
    return tuple(
        replace(unit, origin=(trial_number, next(indices))) if isinstance(unit, Block) else unit
        for unit in genome
    )


def inherit_weights(
    network: nn.Sequential, genome: Genome, parents: Mapping[int, tuple[Genome, nn.Sequential]]
) -> None:
    """Initialize `network` from its parents, so that it starts close to their function.

    Each block copies the channels that it shares with its `origin`, and so does the head if its
    input comes from a parent's last block at the same resolution.

    Args:
        network: A new network built from `genome`, which is modified in place.
        genome: The child's genome.
        parents: The genome and the trained network of each origin, by trial number.
    """
    stages = split_into_stages(genome)
    for stage, block in zip(stages, _list_blocks(network), strict=True):
        if stage.block.origin:
            trial_number, index = stage.block.origin
            _inherit_block(block, _list_blocks(parents[trial_number][1])[index].state_dict())
        elif parents and block.shortcut is None:
            block.second.norm.weight.data.fill(0)  # a new block starts as the identity

    if origins := [stage.block.origin for stage in stages if stage.block.origin]:
        trial_number, index = origins[-1]
        parent_genome, parent = parents[trial_number]
        parent_stages, pixel_count = split_into_stages(parent_genome), stages[-1].output_pixel_count
        if index == len(parent_stages) - 1 and pixel_count == parent_stages[-1].output_pixel_count:
            _inherit_head(network.layers[-1], parent.layers[-1].state_dict(), pixel_count)


def _list_blocks(network: nn.Sequential) -> list[nn.ResidualBlock]:
    return [layer for layer in network.layers if isinstance(layer, nn.ResidualBlock)]


def _inherit_block(block: nn.Module, parent: Mapping[str, np.ndarray]) -> None:
    """Load into `block` the channels that it shares with the state dict `parent`."""
    state = block.state_dict()
    for path in state.keys() & parent.keys():
        _copy_shared_channels(state[path], parent[path])
    if "shortcut.weight" in state.keys() - parent.keys():  # the parent's was the identity
        identity = np.eye(len(parent["second.norm.weight"]))
        _copy_shared_channels(state["shortcut.weight"][0, 0], identity)
    block.load_state_dict(state)


def _inherit_head(head: nn.Module, parent: Mapping[str, np.ndarray], pixel_count: int) -> None:
    """Load into the linear `head` the channels that it shares with `parent`, at every pixel."""
    state = head.state_dict()
    weights = (s["weight"].reshape(pixel_count, -1, len(s["bias"])) for s in (state, parent))
    _copy_shared_channels(*weights)
    head.load_state_dict({**state, "bias": parent["bias"]})


def _copy_shared_channels(target: np.ndarray, source: np.ndarray) -> None:
    """Copy the region that both arrays have, and zero the copied outputs' other input weights."""
    shared = tuple(slice(min(sizes)) for sizes in zip(target.shape, source.shape, strict=True))
    target[..., shared[-1]] = 0
    target[shared] = source[shared]
