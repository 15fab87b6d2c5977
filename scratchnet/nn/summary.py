"""A model summary: each layer's output shape, parameter count and FLOPs, from one forward pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from scratchnet.autograd import no_grad
from scratchnet.backends import Shape
from scratchnet.nn.container import Sequential, Wiring
from scratchnet.nn.module import Module
from scratchnet.tensor import Tensor, observing


@dataclass(frozen=True)
class LayerSummary:
    """One layer's class name, first output's shape, parameter count and FLOPs, for one input."""

    name: str
    shape: Shape
    parameters: int
    flops: int


@runtime_checkable
class LayerChain(Protocol):
    """A module whose `forward` only runs `list_layers()` in order, so each can have a row."""

    def list_layers(self) -> Iterable[Module]: ...


@no_grad()
def summarize(network: Module, shape: Shape) -> list[LayerSummary]:
    """Run `network` on one input of `shape`, and summarize each layer. It is left in eval mode."""
    x, rows = Tensor(np.zeros((1, *shape), np.float32), backend=network.backend), []
    counts: list[int] = []
    with observing(lambda function, _, y: counts.append(function.count_flops(y.data))):
        for layer, y in _iterate_outputs(network.eval(), x):
            name, first = type(layer).__name__, y[0] if isinstance(y, tuple | list) else y
            rows.append(LayerSummary(name, first.shape[1:], layer.count_parameters(), sum(counts)))
            counts.clear()
    return rows


def _iterate_outputs(network: Module, x: Tensor) -> Iterator[tuple[Module, Tensor]]:
    """Run `network` on `x`, and yield each layer with its output."""
    if isinstance(network, Wiring) and not network.has_hooks:
        yield from network.iterate_outputs(x)
        return
    for layer in _flatten_layers(network):
        yield layer, (x := layer(x))


def _flatten_layers(module: Module) -> list[Module]:
    """Return the layers of nested `Sequential`s and `LayerChain`s, in execution order."""
    if module.has_hooks:
        return [module]
    if isinstance(module, LayerChain):
        return [layer for child in module.list_layers() for layer in _flatten_layers(child)]
    if type(module) is Sequential:
        return [layer for child in module.layers for layer in _flatten_layers(child)]
    return [module]
