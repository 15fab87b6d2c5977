"""Max, average and covariance pooling.

2×2 pools at stride 2 have their own classes, which also run inside a fused block. Any other window
is separable: a pass along the height, then one along the width. Nothing is padded, since each tap
reads only the pixels that lie inside the image.
"""

import math
from contextlib import suppress
from operator import attrgetter

import numpy as np

from scratchnet.backends.cpu.allocator import empty, get_scratch
from scratchnet.backends.cpu.im2col import HEIGHT_AXIS, WIDTH_AXIS, Tap, get_taps
from scratchnet.backends.cpu.parallel import Chunk, for_each_chunk, plan_chunks, split_range
from scratchnet.backends.portable import Backend
from scratchnet.backends.portable.covariance import CovarianceOps
from scratchnet.backends.types import POOL_2X2, Array, BackwardFn, Shape, Window, are_float32

MAX_TAPS = 255  # so that the rank of a maximum's tap fits in a byte
COVARIANCE_CHUNK_SIZE = 1 << 16  # output elements, so that all the temporaries stay in cache


def _view_2x2_blocks(x: Array) -> Array:
    """View `x` [n, H, W, C] as [n, H/2, 2, W/2, 2, C]."""
    count, height, width, channels = x.shape
    return x.reshape(count, height // 2, 2, width // 2, 2, channels)


def _reduce_2x2_blocks(ufunc: np.ufunc, x: Array, y: Array) -> Array:
    """Reduce each 2×2 block of `x` by `ufunc` into `y`, and return it."""
    top, bottom = _view_2x2_blocks(x).transpose(2, 0, 1, 3, 4, 5)
    rows = ufunc(top, bottom, out=get_scratch("tiles", top.shape))
    return ufunc(rows[..., 0, :], rows[..., 1, :], out=y)


def get_pooled_shape(shape: Shape) -> Shape:
    """Return `shape` [N, H, W, C] with its height and width halved."""
    return shape[0], shape[1] // 2, shape[2] // 2, shape[3]


class MaxPool2x2:
    """2×2 max pooling by columns and then by rows, so the first maximum in row-major order wins."""

    def __init__(self, shape: Shape | None) -> None:
        """Allocate the argmax masks for inputs of `shape`. With None, there is no `backward`."""
        self.is_left = self.is_top = None
        if shape:
            count, rows, columns, channels = get_pooled_shape(shape)
            self.is_left = empty((count, rows, 2, columns, channels), bool)
            self.is_top = empty((count, rows, columns, channels), bool)

    def forward(self, chunk: Chunk, x: Array, y: Array) -> Array:
        """Pool the chunk's input `x` into `y`, and return it."""
        if self.is_left is None:
            return _reduce_2x2_blocks(np.maximum, x, y)
        is_left = chunk.select(self.is_left)
        left, right = pairs = get_scratch("tiles", (2, *is_left.shape))
        pairs[...] = _view_2x2_blocks(x).transpose(4, 0, 1, 2, 3, 5)
        np.greater_equal(left, right, out=is_left)
        maxima = np.maximum(left, right, out=left)
        np.greater_equal(maxima[:, :, 0], maxima[:, :, 1], out=chunk.select(self.is_top))
        return np.maximum(maxima[:, :, 0], maxima[:, :, 1], out=y)

    def backward(self, chunk: Chunk, grad: Array, grad_x: Array) -> None:
        """Write the chunk's `grad` to `grad_x` at each maximum, with zeros elsewhere."""
        is_left = chunk.select(self.is_left)
        left, right = pairs = get_scratch("tiles", (2, *is_left.shape))
        top = np.multiply(grad, chunk.select(self.is_top), out=right[:, :, 0])
        np.subtract(grad, top, out=right[:, :, 1])
        right -= np.multiply(right, is_left, out=left)
        _view_2x2_blocks(grad_x)[...] = pairs.transpose(1, 2, 3, 4, 0, 5)


class AvgPool2x2:
    """2×2 average pooling, with the interface of `MaxPool2x2`."""

    def __init__(self, shape: Shape | None) -> None:
        """Ignore `shape`: nothing is saved for `backward`."""

    def forward(self, chunk: Chunk, x: Array, y: Array) -> Array:
        """Pool the chunk's input `x` into `y`, and return it."""
        return np.multiply(_reduce_2x2_blocks(np.add, x, y), 0.25, out=y)

    def backward(self, chunk: Chunk, grad: Array, grad_x: Array) -> None:
        """Write a quarter of the chunk's `grad` to each pixel of its block in `grad_x`."""
        quarter = np.multiply(grad, 0.25, out=get_scratch("tiles", grad.shape))
        _view_2x2_blocks(grad_x)[...] = quarter[:, :, None, :, None]


def _can_pool_2x2(x: Array, window: Window) -> bool:
    """Return whether `window` is 2×2 at stride 2, and `x` is float32 of even height and width."""
    return window == POOL_2X2 and are_float32(x) and x.shape[1] % 2 == x.shape[2] % 2 == 0


def _pool_2x2(x: Array, pool_class: type[MaxPool2x2 | AvgPool2x2]) -> tuple[Array, BackwardFn]:
    """Pool float32 `x`, of even height and width. Also return the backward function."""
    x, shape = np.ascontiguousarray(x), x.shape
    plan, pool, y = plan_chunks(shape), pool_class(shape), empty(get_pooled_shape(shape))
    for_each_chunk(plan, lambda chunk: pool.forward(chunk, chunk.select(x), chunk.select(y)))

    def backward_fn(grad: Array) -> Array:
        grad_x = empty(shape)
        for_each_chunk(plan, lambda c: pool.backward(c, c.select(grad), c.select(grad_x)))
        return grad_x

    return y, backward_fn


def _reduce_taps(ufunc: np.ufunc, x: Array, taps: list[Tap], axis: int, y: Array) -> None:
    """Overwrite `y` with `ufunc`'s reduction over `taps`: (slice of y, slice of x) along `axis`."""
    prefix = (slice(None),) * axis
    parts = [(y[(*prefix, target)], x[(*prefix, source)]) for target, source in taps]
    parts.sort(key=lambda part: -part[0].size)
    complete = [source for target, source in parts[:2] if target.size == y.size]
    if len(complete) == 2:
        ufunc(*complete, out=y)
    else:
        y[...] = complete[0] if complete else 0 if ufunc is np.add else -np.inf
    for target, source in parts[len(complete) :]:
        ufunc(target, source, out=target)


def _pool(ufunc: np.ufunc, x: Array, window: Window, scale: float = 1) -> Array:
    """Return `scale` times `ufunc`'s reduction of each window of `x`."""
    y = empty((len(x), *window.get_output_size(*x.shape[1:3]), x.shape[3]))

    def pool_chunk(chunk: Chunk) -> None:
        out = chunk.select(y)
        temp = get_scratch("temp", (*out.shape[:2], *x.shape[2:]))
        _reduce_taps(ufunc, chunk.select(x), taps_y, HEIGHT_AXIS, temp)
        _reduce_taps(ufunc, temp, taps_x, WIDTH_AXIS, out)
        if scale != 1:
            out *= scale

    taps_y, taps_x = get_taps(window, x.shape, HEIGHT_AXIS), get_taps(window, x.shape, WIDTH_AXIS)
    for_each_chunk(plan_chunks(x.shape), pool_chunk)
    return y


def _find_argmax_ranks(x: Array, y: Array, window: Window) -> Array:
    """Return the uint8 rank of the first tap of `x` that equals each maximum in `y`, or 0.

    Ranks count back from the last tap, which is 1.
    """
    ranks, is_equal = get_scratch("temp", (2, *y.shape), np.uint8)
    ranks.fill(0)
    rank, tap = math.prod(window.kernel_size), get_scratch("tiles", y.shape)
    for rows, input_rows in get_taps(window, x.shape, HEIGHT_AXIS):
        for columns, input_columns in get_taps(window, x.shape, WIDTH_AXIS):
            # NumPy vectorizes a comparison only over long runs, which is worth a copy.
            tap[:, : rows.start] = tap[:, rows.stop :] = np.nan
            tap[:, :, : columns.start] = tap[:, :, columns.stop :] = np.nan
            tap[:, rows, columns] = x[:, input_rows, input_columns]
            np.equal(tap, y, out=is_equal.view(bool))
            is_equal *= rank
            np.maximum(ranks, is_equal, out=ranks)
            rank -= 1
    return ranks


def _get_flat_indices(window: Window, image_shape: Shape) -> tuple[Array, Array]:
    """Return the flat index of each output's window in an image, and each rank's offset from it."""
    height, width, channels = image_shape

    def index_grid(counts: Shape, steps: Shape) -> Array:
        rows, columns = (np.arange(count) * step for count, step in zip(counts, steps, strict=True))
        return (rows[:, None] * width + columns) * channels

    padding = (window.padding[0] * width + window.padding[1]) * channels
    origins = index_grid(window.get_output_size(height, width), window.stride) - padding
    offsets = np.append(0, index_grid(window.kernel_size, window.dilation).ravel()[::-1])
    return origins[..., None] + np.arange(channels), offsets


class _SerialCovariance(CovarianceOps):
    """The portable covariance root for one thread, with LAPACK in float32."""

    def compute_eigenvectors(self, gram: Array) -> Array:
        """Return the eigenvectors of `gram` from NumPy's float32 solver, or else from `eigh`.

        `np.linalg.eigh` widens to float64, which takes twice as long and gains no precision. The
        ufunc under it doesn't, but it is private, so it may be missing.
        """
        with suppress(AttributeError, TypeError):
            solve = attrgetter("_umath_linalg.eigh_lo")(np.linalg)
            values, vectors = solve(gram, signature="f->ff")
            if np.isfinite(values).all():
                return vectors
        return super().compute_eigenvectors(gram)


class Pooling(Backend):
    """The CPU's overrides of the pooling primitives."""

    def avg_pool2d(self, x: Array, window: Window) -> tuple[Array, BackwardFn]:
        if _can_pool_2x2(x, window):
            return _pool_2x2(x, AvgPool2x2)
        if not are_float32(x):
            return super().avg_pool2d(x, window)
        shape, scale = x.shape, 1 / math.prod(window.kernel_size)
        y = _pool(np.add, x, window, scale)

        def backward_fn(grad: Array) -> Array:
            grad_x, axes = empty(shape), (HEIGHT_AXIS, WIDTH_AXIS)
            taps_y, taps_x = ([tap[::-1] for tap in get_taps(window, shape, axis)] for axis in axes)

            def backpropagate(chunk: Chunk) -> None:
                grad_y = chunk.select(grad)
                temp = get_scratch("temp", (*grad_y.shape[:2], *shape[2:]))
                _reduce_taps(np.add, grad_y, taps_x, WIDTH_AXIS, temp)
                temp *= scale
                _reduce_taps(np.add, temp, taps_y, HEIGHT_AXIS, chunk.select(grad_x))

            for_each_chunk(plan_chunks(grad_x.shape), backpropagate)
            return grad_x

        return y, backward_fn

    def max_pool2d(self, x: Array, window: Window) -> tuple[Array, BackwardFn]:
        """Max-pool `x`. The argmax is left to the backward pass, so that inference skips it."""
        if _can_pool_2x2(x, window):
            return _pool_2x2(x, MaxPool2x2)
        if not are_float32(x) or math.prod(window.kernel_size) > MAX_TAPS:
            return super().max_pool2d(x, window)
        y = _pool(np.maximum, x, window)

        def backward_fn(grad: Array) -> Array:
            grad_x, (origins, offsets) = empty(x.shape), _get_flat_indices(window, x.shape[1:])

            def backpropagate(chunk: Chunk) -> None:
                ranks = _find_argmax_ranks(chunk.select(x), chunk.select(y), window)
                indices = get_scratch("tiles", ranks.shape, np.intp)
                offsets.take(ranks, out=indices, mode="wrap")  # the default mode works on a copy
                indices += origins
                indices[1:] += x[0].size * np.arange(1, len(indices)).reshape(-1, 1, 1, 1)
                has_argmax = ... if ranks.all() else ranks > 0  # nothing equals a NaN
                out = chunk.select(grad_x).reshape(-1)
                out.fill(0)
                np.add.at(out, indices[has_argmax].ravel(), chunk.select(grad)[has_argmax].ravel())

            for_each_chunk(plan_chunks(grad_x.shape), backpropagate)
            return grad_x

        return y, backward_fn

    def covariance_sqrt(self, x: Array) -> tuple[Array, BackwardFn]:
        """Compute the covariance roots of a few images at a time on each thread."""
        if not are_float32(x):
            return super().covariance_sqrt(x)
        count, _, channels = shape = x.shape
        y = empty((count, channels, channels))
        parts = split_range(count, COVARIANCE_CHUNK_SIZE // channels**2)
        backward_fns: dict[int, BackwardFn] = {}

        def compute_roots(part: slice) -> None:
            y[part], backward_fns[part.start] = _SerialCovariance().covariance_sqrt(x[part])

        def backward_fn(grad: Array) -> Array:
            grad_x = empty(shape)
            self.parallel_map(lambda i: np.copyto(grad_x[i], backward_fns[i.start](grad[i])), parts)
            return grad_x

        self.parallel_map(compute_roots, parts)
        return y, backward_fn
