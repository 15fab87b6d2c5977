"""Graph rewrites that save passes over memory: reordering, channel padding and epilogue fusion."""

from collections import Counter
from dataclasses import replace

import numpy as np

from scratchnet.backends.graph import (
    Add,
    Bias,
    Concat,
    Conv,
    Elementwise,
    FusedOperation,
    Graph,
    Input,
    LeakyReLU,
    Node,
    Pool,
    Scale,
    Upsample,
)
from scratchnet.backends.types import POINTWISE, Array

VECTOR_LENGTH = 16  # float32 values in a cache line, and in an AVX-512 register


def count_uses(graph: Graph) -> Counter[Node]:
    """Count the readers of each node, of which the caller is one if it is an output."""
    uses = Counter(source for node in graph.sort_nodes() for source in node.list_dependencies())
    return uses + Counter(graph.outputs)


def reorder_operations(graph: Graph) -> None:
    """Fold scales into convolutions, merge biases, and move work to where the maps are smaller."""
    uses = count_uses(graph)

    def rewrite(node: Node) -> None:
        for index, source in enumerate(node.inputs):
            if uses[source] == 1 and _merge(node, source):
                return rewrite(node)
            if uses[source] == 1 and _commute(node, index):
                rewrite(source)
                return rewrite(node)

    for node in graph.sort_nodes():
        rewrite(node)


def _merge(node: Node, source: Node) -> bool:
    """Make `node` compute its input `source` too, if one operation can. Return whether it does."""
    match node.operation, source.operation:
        case Bias(second), Bias(first):
            node.operation = Bias(first + second)
        case Scale(values), Conv() as conv:
            node.operation = replace(conv, scale=conv.scale * values)
        case Conv() as conv, Scale(values) if (values == values[0]).all():
            node.operation = replace(conv, scale=conv.scale * values[0])
        case _:
            return False
    node.inputs = source.inputs
    return True


def _commute(node: Node, index: int) -> bool:
    """Exchange the operations of `node` and of its input `index`, if that is valid and cheaper."""
    source, shape = node.inputs[index], node.shape
    match node.operation, source.operation:
        case (Add(), Bias()) | (Pool(is_max=True), Bias() | LeakyReLU()):
            pass
        case Scale(), Pool(is_max=False) if isinstance(source.inputs[0].operation, Conv):
            shape = source.inputs[0].shape
        case Scale(scale), Bias(bias):
            source.operation = Bias(bias * scale)
        case Conv(window=window), Pool(is_max=False) if (
            window == POINTWISE and shape[:2] == source.inputs[0].shape[:2]
        ) and shape[2] < source.shape[2]:
            pass
        case _:
            return False
    node.operation, source.operation = source.operation, node.operation
    source.inputs = [*node.inputs[:index], *source.inputs, *node.inputs[index + 1 :]]
    node.inputs, source.shape = [source], shape
    return True


def pad_channels(graph: Graph) -> None:
    """Round channel counts up to whole vectors, which aligns every pixel.

    The extra channels have finite values, and zero weights. A concatenation would interleave them
    with the real ones, so the nodes that share its channels are left as they are.
    """
    nodes = graph.sort_nodes()
    linked = {node: {node} for node in nodes}  # with no dense convolution between them
    for node in nodes:
        if not (isinstance(node.operation, Conv) and node.operation.window.groups == 1):
            group = linked[node].union(*(linked[source] for source in node.inputs))
            linked |= dict.fromkeys(group, group)
    fixed = {x for node in nodes if isinstance(node.operation, Concat) for x in linked[node]}
    for node in nodes:
        *size, channels = node.shape
        if channels > VECTOR_LENGTH // 2 and node not in fixed:
            node.shape = *size, channels + -channels % VECTOR_LENGTH
        if isinstance(operation := node.operation, Bias | Scale):
            node.operation = replace(operation, values=pad_to(operation.values, node.shape[2:]))


def pad_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Return `x` with zeros appended to its last axes, so that those have `shape`."""
    if x.shape[-len(shape) :] == shape:
        return x
    padded = np.zeros((*x.shape[: -len(shape)], *shape), x.dtype)
    padded[tuple(map(slice, x.shape))] = x
    return padded


def fuse_epilogues(graph: Graph) -> None:
    """Run each elementwise operation on its input's chunks while those are in cache.

    Afterward no node is elementwise, and each input of a concatenation has no other reader, so it
    can be written in place. Copies are inserted where that needs them.
    """
    uses = count_uses(graph)

    def is_exclusive(node: Node) -> bool:
        return uses[node] == 1 and not isinstance(node.operation, Input)

    for node in graph.sort_nodes():
        if isinstance(operation := node.operation, Concat):
            node.inputs = [x if is_exclusive(x) else _create_copy(x) for x in node.inputs]
        elif isinstance(operation, Elementwise):
            source, *operands = node.inputs
            if isinstance(operation, Add) and not is_exclusive(source):
                *operands, source = node.inputs
            if not is_exclusive(source) or isinstance(source.operation, Concat):
                source = _create_copy(source)
            node.operation, node.inputs = source.operation, source.inputs
            node.epilogue = [*source.epilogue, FusedOperation(operation, [*operands, None][0])]


def _create_copy(node: Node) -> Node:
    return Node(Upsample(1), [node], node.shape)
