"""The linear layer and batched matrix products, split into tiles for the threads.

A thread applies the bias, activation and residual to a tile while it is still in cache. Where BLAS
has small-matrix kernels (see `gemm`), the weight is stored as *panels* of 64 columns, which those
kernels read directly: neither operand is packed again, so tiles can be small at no cost.
"""

import functools
import math
from weakref import WeakValueDictionary

import numpy as np

from scratchnet.backends.cpu import activation as activations
from scratchnet.backends.cpu.activation import split_equally, split_if_longer
from scratchnet.backends.cpu.allocator import copy_aligned, empty, get_scratch
from scratchnet.backends.cpu.elementwise import leaky_relu
from scratchnet.backends.cpu.gemm import SMALL_GEMM_MACS, has_small_gemm_kernels
from scratchnet.backends.cpu.parallel import parallel_for, split_range
from scratchnet.backends.portable import Backend
from scratchnet.backends.portable.transformer import GELU_APPROXIMATIONS, FusedActivation
from scratchnet.backends.types import Array, are_float32

type Tile = tuple[slice, slice]  # rows and columns of a product

MIN_PARALLEL_MACS = 1 << 23  # a smaller product takes less time than waking a thread
MAX_SERIAL_BLAS_MACS = 4096  # BLAS uses one thread for these, so its threads needn't be limited
MAX_TILE_SIDE = 1024
KERNEL_ROWS, PANEL_WIDTH = 6, 64  # the block that a small-matrix kernel keeps in registers
MAX_PANEL_DEPTH = 512  # terms in each partial sum, so that both operands stay in L2
MAX_PANEL_TILE_ROWS = 288
PANEL_TILE_SIZE = 160_000  # elements
MAX_SMALL_OPERAND_SIZE = 8192  # elements that stay in L1, and so need no panels
MIN_PREPARED_ROWS = 12  # fewer rows gain nothing from panels that are made once
MIN_UNPREPARED_ROWS = 512  # nor these from panels that are made for each product


def gemm_rows(a: Array, b: Array, out: Array) -> Array:
    """Write `a` [..., M, K] @ `b` [..., K, N] to `out` as small GEMMs, and return it.

    Unlike in `gemm`, M needn't have a suitable divisor: the remaining rows get a second call.
    """
    row_count, height = a.shape[-2], SMALL_GEMM_MACS // (b.shape[-2] * b.shape[-1])
    if not (KERNEL_ROWS <= height < row_count and has_small_gemm_kernels()):
        return np.matmul(a, b, out=out)
    height -= height % KERNEL_ROWS
    end = row_count - row_count % height
    a_blocks, out_blocks = (
        x[..., :end, :].reshape(*x.shape[:-2], -1, height, x.shape[-1]) for x in (a, out)
    )
    np.matmul(a_blocks, b[..., None, :, :], out=out_blocks)
    if end < row_count:
        np.matmul(a[..., end:, :], b, out=out[..., end:, :])
    return out


def _view_as_panels(x: Array) -> Array:
    """View the matrix `x` as [panels, rows, PANEL_WIDTH]."""
    return x.reshape(len(x), -1, PANEL_WIDTH).swapaxes(0, 1)


def _can_use_panels(weight: Array) -> bool:
    is_divisible = weight.ndim == 2 and weight.size and not weight.shape[1] % PANEL_WIDTH
    return bool(is_divisible) and are_float32(weight) and has_small_gemm_kernels()


def _copy_to_panels(weight: Array) -> Array:
    """Return a contiguous copy of the panels of `weight`."""
    source = _view_as_panels(weight)
    panels = empty(source.shape)
    parts = split_if_longer(len(weight), 2 * activations.BLOCK_SIZE // weight.shape[1])
    parallel_for(lambda rows: np.copyto(panels[:, rows], source[:, rows]), parts)
    return panels


class PreparedWeight:
    """A constant weight, whose panels are made on first use and kept."""

    def __init__(self, weight: Array) -> None:
        self.weight = weight  # referenced so that its id is not reused

    @functools.cached_property
    def panels(self) -> Array:
        return copy_aligned(_view_as_panels(self.weight))


_prepared_weights: WeakValueDictionary[int, PreparedWeight] = WeakValueDictionary()


def _select_panels(a: Array, b: Array) -> Array | None:
    """Return the panels of `b` if they make `a` @ `b` faster, and otherwise None."""
    if len(a) < MIN_PREPARED_ROWS or a.strides[1] != a.itemsize:
        return None
    if prepared := _prepared_weights.get(id(b)):
        return prepared.panels
    is_large = len(a) >= MIN_UNPREPARED_ROWS and b.size > MAX_SMALL_OPERAND_SIZE
    return _copy_to_panels(b) if is_large and _can_use_panels(b) else None


@functools.lru_cache(maxsize=256)
def plan_tiles(row_count: int, inner_size: int, column_count: int, has_panels: bool) -> list[Tile]:
    """Split a product. Without panels BLAS packs both operands for each tile, so there are few."""
    rows, columns = slice(0, row_count), slice(0, column_count)
    if row_count * inner_size * column_count < MIN_PARALLEL_MACS:
        return [(rows, columns)]
    if has_panels:
        max_rows = max(MAX_PANEL_TILE_ROWS, min(PANEL_TILE_SIZE // column_count, row_count // 2))
        row_parts = split_if_longer(row_count, max_rows)
        max_panels = PANEL_TILE_SIZE // (row_parts[0].stop * PANEL_WIDTH)
        split = split_if_longer if len(row_parts) > 1 else split_equally
        groups = split(column_count // PANEL_WIDTH, max_panels)
        return [
            (part, slice(group.start * PANEL_WIDTH, group.stop * PANEL_WIDTH))
            for group in groups
            for part in row_parts
        ]
    if row_count >= column_count:
        return [(part, columns) for part in split_range(row_count, MAX_TILE_SIDE)]
    return [(rows, part) for part in split_range(column_count, MAX_TILE_SIDE)]


def _multiply_panels(a: Array, panels: Array, out: Array) -> None:
    """Write `a` [M, K] times the matrix of `panels` [P, K, PANEL_WIDTH] to `out`."""
    first, *others = split_if_longer(a.shape[1], MAX_PANEL_DEPTH)
    gemm_rows(a[:, first], panels[:, first], _view_as_panels(out))
    for terms in others:
        partial_sum = get_scratch("temp", out.shape)
        gemm_rows(a[:, terms], panels[:, terms], _view_as_panels(partial_sum))
        out += partial_sum


def multiply_matrices(
    a: Array,
    b: Array,
    bias: Array | None = None,
    activation: FusedActivation = None,
    residual: Array | None = None,
) -> Array:
    """Return activation(`a` @ `b` + `bias`) + `residual` for float32 matrices, in parallel."""
    if a.shape[1] != len(b):  # or slicing the panels would hide it
        raise ValueError(f"can't multiply matrices of shapes {a.shape} and {b.shape}")
    y, panels = empty((len(a), b.shape[1])), _select_panels(a, b)
    is_small = panels is None and b.size <= MAX_SMALL_OPERAND_SIZE < a.size
    b = np.ascontiguousarray(b) if is_small else b
    has_epilogue = activation or bias is not None or residual is not None

    def compute_tile(tile: Tile) -> None:
        (rows, columns), out = tile, y[tile]
        is_in_place = out.flags.c_contiguous or not has_epilogue
        product = out if is_in_place else get_scratch("product", out.shape)
        if is_small:
            gemm_rows(a[rows], b[:, columns], product)
        elif panels is None:
            np.matmul(a[rows], b[:, columns], out=product)
        else:
            group = panels[columns.start // PANEL_WIDTH : columns.stop // PANEL_WIDTH]
            _multiply_panels(a[rows], group, product)
        if has_epilogue:
            tile_bias = None if bias is None else bias[columns]
            tile_residual = None if residual is None else residual[tile]
            apply_epilogue(product, tile_bias, activation, tile_residual, out)

    if y.size:
        parallel_for(compute_tile, plan_tiles(*a.shape, b.shape[1], panels is not None))
    return y


def apply_epilogue(
    product: Array,
    bias: Array | None,
    activation: FusedActivation,
    residual: Array | None,
    out: Array,
) -> None:
    """Write activation(`product` + `bias`) + `residual` to `out`, which may be `product`.

    Each pass but the last overwrites `product`, since it is contiguous and `out` may not be.
    """
    for rows in activations.split_blocks(*product.shape):
        block = product[rows]
        target = block if out is product else out[rows]
        if bias is not None:
            np.add(block, bias, block if activation or residual is not None else target)
        if activation == "relu":
            leaky_relu(block)
            if residual is None and target is not block:
                np.copyto(target, block)
        elif activation:
            approximate = GELU_APPROXIMATIONS[activation]
            activations.gelu(block, target if residual is None else block, approximate)
        if residual is not None:
            np.add(block, residual[rows], target)


class Linear(Backend):
    """The CPU's overrides of the matrix products."""

    def prepare_weight(self, weight: Array) -> object:
        if not _can_use_panels(weight):
            return super().prepare_weight(weight)
        return _prepared_weights.setdefault(id(weight), PreparedWeight(weight))

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        if not are_float32(x, weight, bias):
            return super().linear(x, weight, bias)
        return multiply_matrices(x, weight, bias)

    def fused_linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: FusedActivation,
        residual: Array | None,
    ) -> Array:
        if not are_float32(x, weight, bias, residual):
            return super().fused_linear(x, weight, bias, activation, residual)
        return multiply_matrices(x, weight, bias, activation, residual)

    def linear_backward(self, grad: Array, x: Array, weight: Array) -> tuple[Array, Array]:
        if not are_float32(grad, x, weight):
            return super().linear_backward(grad, x, weight)
        return multiply_matrices(grad, weight.T), multiply_matrices(x.T, grad)

    def matmul(self, a: Array, b: Array) -> Array:
        # Each bound is the count of multiplications unless that operand is broadcast.
        is_tiny = max(a.size * b.shape[-1], b.size * a.shape[-2]) <= MAX_SERIAL_BLAS_MACS
        if is_tiny or not (are_float32(a, b) and a.size and b.size):
            return super().matmul(a, b)
        if b.ndim == 2:
            rows = a.reshape(-1, a.shape[-1])
            return multiply_matrices(rows, b).reshape(*a.shape[:-1], b.shape[1])
        batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = *batch_shape, a.shape[-2], b.shape[-1]
        if math.prod(batch_shape) == 1:
            return multiply_matrices(*(x.reshape(x.shape[-2:]) for x in (a, b))).reshape(shape)
        y, axis = empty(shape), next(i for i, size in enumerate(batch_shape) if size > 1)
        a, b = (np.broadcast_to(x, (*batch_shape, *x.shape[-2:])) for x in (a, b))
        macs_per_index = y.size // shape[axis] * a.shape[-1]
        parts = split_if_longer(shape[axis], MIN_PARALLEL_MACS // macs_per_index)
        indices = [(0,) * axis + (part,) for part in parts]
        parallel_for(lambda index: np.matmul(a[index], b[index], out=y[index]), indices)
        return y
