"""Matrix products. All of them run as `MatMul`, so they are captured and exported alike."""

import math
import string
from collections.abc import Sequence

import numpy as np

from scratchnet.ops.linear import MatMul
from scratchnet.tensor.arguments import to_operands
from scratchnet.tensor.core import Operand, Tensor, apply

__all__ = ["bmm", "cdist", "dot", "einsum", "matmul", "mm", "outer"]

type Term = tuple[Tensor, list[str]]  # an operand of `einsum`, and the label of each axis


def matmul(input: Operand, other: Operand) -> Tensor:
    """Return [..., M, K] @ [..., K, N]. Batch axes broadcast, and either operand may be 1-D."""
    a, b = to_operands(input, other)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul: expected [..., M, K] @ [..., K, N], got {a.shape} @ {b.shape}")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if a.ndim == 1:
        return matmul(a[None], b)[..., 0, :]
    return apply(MatMul(), a, b)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """Return [M, K] @ [K, N]."""
    _check_ndim("mm", 2, input, mat2)
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """Return [B, M, K] @ [B, K, N]."""
    _check_ndim("bmm", 3, input, mat2)
    return matmul(input, mat2)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """Return the inner product of two 1-D tensors."""
    _check_ndim("dot", 1, input, tensor)
    return matmul(input, tensor)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """Return the outer product [M, N] of [M] and [N]."""
    _check_ndim("outer", 1, input, vec2)
    return input[:, None] * vec2


def _check_ndim(caller: str, ndim: int, a: Tensor, b: Tensor) -> None:
    if a.ndim != ndim or b.ndim != ndim:
        raise ValueError(f"{caller}: expected two {ndim}-D tensors, got {a.shape} and {b.shape}")


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """Return the `p`-norm distances [..., M, N] between rows of [..., M, C] and [..., N, C].

    It forms the differences [..., M, N, C], which is exact but takes that much memory.
    """
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Evaluate an Einstein summation such as "bqd,bkd->bqk", contracting from left to right.

    `...` stands for any other axes. Without "->", the output has those, and then the labels that
    appear once, in alphabetical order.
    """
    tensors = [x for item in operands for x in ([item] if isinstance(item, Tensor) else item)]
    input_labels, output_labels = _parse_equation(equation, tensors)
    terms = [_take_diagonals(*term) for term in zip(tensors, input_labels, strict=True)]
    term, *terms = terms
    while terms:
        other, *terms = terms
        needed = {*output_labels, *(label for _, labels in terms for label in labels)}
        term = _contract(term, other, needed)
    return _arrange_axes(_sum_unneeded(term, set(output_labels)), output_labels)


def _parse_equation(equation: str, tensors: Sequence[Tensor]) -> tuple[list[list[str]], list[str]]:
    """Return the labels of each tensor's axes, and of the output's. Those of `...` are numbers."""
    inputs, arrow, output = equation.replace(" ", "").replace("...", "…").partition("->")
    subscripts = inputs.split(",")
    if len(subscripts) != len(tensors):
        raise ValueError(f"einsum: {equation!r} has {len(subscripts)} operands, got {len(tensors)}")
    if invalid := set("".join(subscripts) + output) - {*string.ascii_letters, "…"}:
        raise ValueError(f"einsum: labels must be letters, got {sorted(invalid)} in {equation!r}")

    def expand_ellipsis(subscript: str, axis_count: int) -> list[str]:
        before, ellipsis, after = subscript.partition("…")
        return [*before, *(map(str, range(-axis_count, 0)) if ellipsis else ()), *after]

    input_labels, ellipsis_ndim = [], 0
    for subscript, x in zip(subscripts, tensors, strict=True):
        axis_count = x.ndim - len(subscript.replace("…", ""))
        input_labels.append(expand_ellipsis(subscript, axis_count))
        if len(input_labels[-1]) != x.ndim:
            raise ValueError(f"einsum: subscript {subscript!r} doesn't fit the shape {x.shape}")
        ellipsis_ndim = max(ellipsis_ndim, axis_count)
    if not arrow:
        output = "…" + "".join(c for c in sorted(inputs) if c.isalpha() and inputs.count(c) == 1)
    if len(set(output)) < len(output) or set(output) - {*inputs, "…"}:
        raise ValueError(f"einsum: output labels must be distinct input labels, got {equation!r}")
    return input_labels, expand_ellipsis(output, ellipsis_ndim)


def _take_diagonals(x: Tensor, labels: list[str]) -> Term:
    """Merge the axes that have the same label."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if x.shape[first] != x.shape[second]:
                raise ValueError(f"einsum: label {label!r} has two sizes in the shape {x.shape}")
            x = x.diagonal(0, first, second)
            labels = [*(c for i, c in enumerate(labels) if i not in (first, second)), label]
    return x, labels


def _sum_unneeded(term: Term, needed: set[str]) -> Term:
    """Sum over the axes whose labels are not in `needed`."""
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.sum(axes) if axes else x, [label for label in labels if label in needed]


def _arrange_axes(term: Term, order: Sequence[str]) -> Tensor:
    """Return the tensor of `term` with its axes in `order`."""
    x, labels = term
    return x.permute([labels.index(label) for label in order])


def _contract(left: Term, right: Term, needed: set[str]) -> Term:
    """Multiply two terms, and sum over the labels that are not in `needed`."""
    left, right = (
        _sum_unneeded(left, {*needed, *right[1]}),
        _sum_unneeded(right, {*needed, *left[1]}),
    )
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = [c for c in shared if c in needed], [c for c in shared if c not in needed]
    rows, columns = ([c for c in labels if c not in shared] for _, labels in (left, right))
    a, b = _arrange_axes(left, batch + rows + inner), _arrange_axes(right, batch + inner + columns)
    row_start, row_stop, inner_stop = len(batch), len(batch + rows), len(batch + inner)
    row_shape, column_shape = a.shape[row_start:row_stop], b.shape[inner_stop:]
    if a.shape[row_stop:] != b.shape[row_start:inner_stop]:  # a contracted axis broadcasts
        sizes = np.broadcast_shapes(a.shape[row_stop:], b.shape[row_start:inner_stop])
        a = a.expand(*a.shape[:row_stop], *sizes)
        b = b.expand(*b.shape[:row_start], *sizes, *column_shape)
    inner_size = math.prod(a.shape[row_stop:])
    a = a.reshape(*a.shape[:row_start], math.prod(row_shape), inner_size)
    b = b.reshape(*b.shape[:row_start], inner_size, math.prod(column_shape))
    product = matmul(a, b) if inner else a * b
    return product.reshape(*product.shape[:-2], *row_shape, *column_shape), batch + rows + columns
