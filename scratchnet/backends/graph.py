"""Inference graphs: what a back end compiles, in place of running a folded network's operations.

Every operation treats each image on its own, so a graph has no batch size.
"""

from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from scratchnet.backends.types import Array, Shape, Window

type GraphFn = Callable[..., list[Array]]  # from the inputs [N, H, W, C] to newly allocated outputs
type PreparedWeights = MutableMapping[Hashable, Any]


class Operation:
    """The base class of what a `Node` computes."""


class Elementwise(Operation):
    """An operation whose output has the shape of its first input, and may overwrite that."""


class Input(Operation):
    """An argument of the graph."""


@dataclass(eq=False)
class Conv(Operation):
    """A dense or depthwise convolution, by `weight` [kH, kW, C / groups, K] · `scale` [K]."""

    weight: Array
    window: Window
    scale: Array


@dataclass(eq=False)
class Pool(Operation):
    """The maximum (if `is_max`) or the sum of each `window`."""

    window: Window
    is_max: bool


class GlobalSum(Operation):
    """The sum of all pixels, as [1, 1, C]."""


@dataclass(eq=False)
class Upsample(Operation):
    """Repeat each pixel `factor` times along both axes. A factor of 1 is a copy."""

    factor: int


class Concat(Operation):
    """Concatenate the inputs' channels."""


@dataclass(eq=False)
class Bias(Elementwise):
    """Add `values` [C]."""

    values: Array


@dataclass(eq=False)
class Scale(Elementwise):
    """Multiply by `values` [C]."""

    values: Array


class Add(Elementwise):
    """Add two inputs of one shape."""


class Gate(Elementwise):
    """Multiply the first input by the second, which is [1, 1, C]."""


@dataclass(eq=False)
class LeakyReLU(Elementwise):
    """max(x, negative_slope · x)."""

    negative_slope: float


@dataclass(eq=False)
class Map(Elementwise):
    """Apply `function`, which returns a new array, to each element."""

    function: Callable[[Array], Array]


class FusedOperation(NamedTuple):
    """An entry of a node's epilogue. `operand` is the second input, if `operation` has one."""

    operation: Operation
    operand: "Node | None"


@dataclass(eq=False, repr=False)
class Node:
    """A float32 feature map of `shape` [H, W, C]: `operation` of `inputs`, and then `epilogue`."""

    operation: Operation
    inputs: list["Node"]
    shape: Shape
    epilogue: list[FusedOperation] = field(default_factory=list)

    def apply(self, operation: Elementwise, *operands: "Node") -> "Node":
        """Return a new node for `operation` of this one and `operands`."""
        return Node(operation, [self, *operands], self.shape)

    def list_dependencies(self) -> list["Node"]:
        """Return the nodes that this one reads, once for each use."""
        return [*self.inputs, *(operand for _, operand in self.epilogue if operand)]


@dataclass
class Graph:
    """The nodes between `inputs` and `outputs`."""

    inputs: Sequence[Node]
    outputs: Sequence[Node]

    def sort_nodes(self) -> list[Node]:
        """Return every node, each after its dependencies, in an order that is repeatable."""
        order: dict[Node, None] = {}
        stack = [(node, False) for node in reversed([*self.inputs, *self.outputs])]
        while stack:  # iterative, so that depth is unlimited
            node, is_expanded = stack.pop()
            if is_expanded:
                order[node] = None
            elif node not in order:
                stack += (node, True), *[(source, False) for source in node.list_dependencies()]
        return list(order)


@runtime_checkable
class GraphCompiler(Protocol):
    """A back end that compiles inference graphs."""

    def compile_graph(self, graph: Graph, batch_size: int, weights: PreparedWeights) -> GraphFn:
        """Return a thread-safe function that runs `graph`, which it consumes, on `batch_size`.

        `weights` holds transformed weights weakly, so that the graphs of one network share them.
        """
        ...
