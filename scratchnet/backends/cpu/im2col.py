"""Convolution of any geometry as im2col + GEMM, and its gradients by col2im or by phases."""

import dataclasses
import functools
import operator

import numpy as np

from scratchnet.backends.cpu.allocator import allocate_padded, get_scratch
from scratchnet.backends.cpu.gemm import gemm, gemm_split_k, transpose_for_gemm
from scratchnet.backends.cpu.parallel import ALL_ROWS, Chunk, parallel_for
from scratchnet.backends.types import POINTWISE, SAME_3X3, Array, Shape, Window

HEIGHT_AXIS, WIDTH_AXIS = 1, 2
MAX_POLYPHASE_CHANNELS = 32  # with more, col2im is fast, and the phase kernels' zeros are costly
MAX_IMAGE_CHANNELS = 4  # with so few, copying the patches costs about as much as their GEMM
MIN_ROW_GEMM_WIDTH = 32  # pixels, for each row of outputs to be a GEMM of its own

type Tap = tuple[slice, slice]  # the outputs for which it reads inside the image, and those inputs


class Forward:
    """The forward pass: one GEMM of the input's patches with the weights."""

    def __init__(self, shape: Shape, weight: Array, window: Window) -> None:
        self.matrix, self.window = weight.reshape(-1, weight.shape[3]), window

    def __call__(self, chunk: Chunk, x: Array, y: Array) -> None:
        """Convolve the whole images `x`, and write the chunk's output rows to `y`."""
        patches = im2col(x, self.window, chunk.rows)
        gemm(patches, self.matrix, group_like(y, patches))


class Backward:
    """The backward pass, for inputs of `shape`.

    At stride 1, the gradient of x is itself a convolution, whose patches serve both gradients.
    Otherwise it comes from `PolyphaseGradient`, or from `col2im` of the patches' gradient.
    """

    def __init__(self, shape: Shape, weight: Array, window: Window, needs_input_grad: bool) -> None:
        in_channels, out_channels = weight.shape[2:]
        is_conv = needs_input_grad and out_channels <= 2 * in_channels and window != POINTWISE
        is_polyphase = needs_input_grad and _supports_polyphase(shape, window)
        self.window, self.transposed = window, transpose_window(window) if is_conv else None
        self.polyphase = PolyphaseGradient(weight, window) if is_polyphase else None
        if self.transposed:
            self.matrix = weight[::-1, ::-1].swapaxes(2, 3).copy().reshape(-1, in_channels)
        elif needs_input_grad:
            self.matrix = transpose_for_gemm(weight.reshape(-1, out_channels))

    def __call__(
        self, chunk: Chunk, grad: Array, x: Array, grad_x: Array | None, grad_weight: Array
    ) -> None:
        """Write the chunk's `grad_x`, unless it is None, and its term of `grad_weight`."""
        if self.transposed:
            patches = im2col(grad, self.transposed)
            gemm(patches, self.matrix, group_like(grad_x, patches))
            flipped = get_scratch("flipped", self.matrix.shape)
            gemm_split_k(patches, group_like(x, patches), flipped)
            flipped = flipped.reshape(*self.window.kernel_size, -1, x.shape[3])
            grad_weight[::-1, ::-1] = flipped.swapaxes(2, 3)
            return

        def compute_weight_grad() -> None:
            patches = im2col(x, self.window, chunk.rows)
            out = grad_weight.reshape(-1, grad.shape[3])
            gemm_split_k(patches, group_like(grad, patches), out)

        # The two gradients run concurrently if there is only one chunk.
        steps = [] if grad_x is None else [lambda: self._compute_input_grad(grad, grad_x)]
        parallel_for(operator.call, [compute_weight_grad, *steps])

    def _compute_input_grad(self, grad: Array, grad_x: Array) -> None:
        """Write the input's gradient to `grad_x`, given the output's `grad`."""
        if self.window == POINTWISE:
            gemm(flatten_pixels(grad), self.matrix, flatten_pixels(grad_x))
        elif self.polyphase:
            self.polyphase(grad, grad_x)
        else:
            grad = flatten_pixels(grad)
            patches = get_scratch("tiles", (*grad.shape[:2], self.matrix.shape[1]))
            col2im(gemm(grad, self.matrix, patches), self.window, grad_x)


def flatten_pixels(x: Array) -> Array:
    """Reshape `x` [n, H, W, C] to [n, H · W, C]."""
    return x.reshape(len(x), -1, x.shape[3])


def group_like(x: Array, patches: Array) -> Array:
    """Reshape `x` [n, H, W, C] to matrices with the same rows as those of `patches`."""
    return x.reshape(*patches.shape[:2], x.shape[3])


def im2col(x: Array, window: Window, rows: slice = ALL_ROWS, out: Array | None = None) -> Array:
    """Return the patches [n, pixels, kH · kW · C] of `x` [n, H, W, C] for the output's `rows`.

    A single image with few channels gives [rows, W, kH · kW · C] instead: see `group_like`.
    They are a view of `x` or of a scratch buffer. Any window but a pointwise one can write them to
    contiguous `out` instead.
    """
    if window == POINTWISE:
        return flatten_pixels(x[:, rows])
    if x.shape[3] <= MAX_IMAGE_CHANNELS and window == SAME_3X3 and rows == ALL_ROWS and out is None:
        return _im2col_planar(x).swapaxes(1, 2)
    height, width = window.get_output_size(*x.shape[1:3])
    (stride_y, stride_x), (dilation_y, dilation_x) = window.stride, window.dilation
    out_rows, (kernel_height, kernel_width) = range(height)[rows], window.kernel_size
    top = out_rows[0] * stride_y - window.padding[0]
    bottom = top + (len(out_rows) - 1) * stride_y + (kernel_height - 1) * dilation_y + 1
    if any(window.padding):
        x, top = pad_rows(x, top, bottom, window.padding[1]), 0
    if out is None and len(x) == 1 and _has_short_runs(x.shape[3], width, window):
        return _im2col_by_columns(x[0, top:], window, len(out_rows), width)
    image, row, column, _ = x.strides
    # A run of adjacent taps is copied as one item, since each of NumPy's inner loops has overhead.
    run_taps = kernel_width if dilation_x == 1 else 1
    run = np.dtype((np.void, run_taps * x.shape[3] * x.itemsize))
    shape = len(x), len(out_rows), width, kernel_height, kernel_width // run_taps
    strides = image, stride_y * row, stride_x * column, dilation_y * row, dilation_x * column
    patches = get_scratch("tiles", shape, run) if out is None else np.ndarray(shape, run, out)
    view = np.ndarray(shape, run, x, top * row, strides)
    # With short runs, copying one kernel row at a time makes the inner loop go along the image.
    for part in range(kernel_height) if run.itemsize < 128 else [ALL_ROWS]:
        patches[:, :, :, part] = view[:, :, :, part]
    return patches.view(x.dtype).reshape(len(x), len(out_rows) * width, -1)


def _has_short_runs(channels: int, width: int, window: Window) -> bool:
    """Return whether `_im2col_by_columns` is valid and faster, for outputs of `width` pixels."""
    overlaps = window.kernel_size[0] > window.stride[0] and window.dilation == (1, 1)
    return overlaps and channels <= MAX_IMAGE_CHANNELS and width >= MIN_ROW_GEMM_WIDTH


def _im2col_by_columns(x: Array, window: Window, height: int, width: int) -> Array:
    """Return the patches [height, width, kH · kW · C] of the padded image `x` [H, W, C].

    Each output column gets a copy of the kW input columns under it. Its patches overlap in that
    copy, so a 7×7 window at stride 2 copies 2 rows for each patch, not 7.
    """
    (kernel_height, kernel_width), (stride_y, stride_x) = window.kernel_size, window.stride
    run_length, row_count = kernel_width * x.shape[2], (height - 1) * stride_y + kernel_height
    run = np.dtype((np.void, run_length * x.itemsize))
    columns = get_scratch("tiles", (width, row_count), run)
    columns[...] = np.ndarray(columns.shape, run, x, 0, (stride_x * x.strides[1], x.strides[0]))
    strides = stride_y * run.itemsize, columns.strides[0], x.itemsize
    return np.ndarray((height, width, kernel_height * run_length), x.dtype, columns, 0, strides)


def _im2col_planar(x: Array) -> Array:
    """Return the padded 3×3 patches of images with few channels, transposed: [n, 9 · C, H · W].

    With each channel as one flat plane, a tap is that plane at an offset, copied in one run.
    """
    count, height, width, channels = x.shape
    area, margin = height * width, width + 1
    planes = get_scratch("temp", (count, channels, area + 2 * margin))
    planes[..., :margin] = planes[..., -margin:] = 0
    planes[..., margin:-margin] = flatten_pixels(x).swapaxes(1, 2)
    image, plane, item = planes.strides
    shape = count, 3, 3, channels, area
    patches = allocate_padded(lambda shape: get_scratch("tiles", shape), shape)
    patches[...] = np.ndarray(shape, x.dtype, planes, 0, (image, width * item, item, plane, item))
    patches[:, :, 0, :, ::width] = patches[:, :, 2, :, width - 1 :: width] = 0  # wrapped around
    return patches.reshape(count, -1, area)


def col2im(patches: Array, window: Window, out: Array) -> None:
    """Overwrite `out` [n, H, W, C] with the sum of overlapping `patches`: `im2col`'s adjoint."""
    size = window.get_output_size(*out.shape[1:3])
    patches = patches.reshape(len(out), *size, *window.kernel_size, -1)
    out.fill(0)
    for i, (rows, input_rows) in enumerate(get_taps(window, out.shape, HEIGHT_AXIS)):
        for j, (columns, input_columns) in enumerate(get_taps(window, out.shape, WIDTH_AXIS)):
            out[:, input_rows, input_columns] += patches[:, rows, columns, i, j]


@functools.lru_cache(maxsize=1024)
def get_taps(window: Window, shape: Shape, axis: int) -> list[Tap]:
    """Return (output slice, input slice) for each kernel position along `axis` of `shape`.

    The slices omit reads outside the image, so that it needs no padding.
    """
    pairs = window.kernel_size, window.stride, window.padding, window.dilation
    size, stride, padding, dilation = (pair[axis - 1] for pair in pairs)
    output_count, taps = window.get_output_size(*shape[1:3])[axis - 1], []
    for offset in range(-padding, size * dilation - padding, dilation):
        first = max(-(offset // stride), 0)
        count = max(min(output_count, (shape[axis] - 1 - offset) // stride + 1) - first, 0)
        start = first * stride + offset
        taps.append((slice(first, first + count), slice(start, start + count * stride, stride)))
    return taps


def transpose_window(window: Window) -> Window | None:
    """Return the window that convolves the output's gradient to the input's, if there is one."""
    geometry = zip(window.kernel_size, window.padding, window.dilation, strict=True)
    top, left = ((size - 1) * dilation - padding for size, padding, dilation in geometry)
    if window.stride != (1, 1) or min(top, left) < 0:
        return None
    return dataclasses.replace(window, padding=(top, left))


def pad_rows(x: Array, top: int, bottom: int, padding: int) -> Array:
    """Copy rows `top` to `bottom` of `x` to scratch, with `padding` zero columns on each side.

    Rows outside the images are zeros too.
    """
    count, _, width, channels = x.shape
    out = get_scratch("temp", (count, bottom - top, width + 2 * padding, channels))
    inside = x[:, max(top, 0) : max(bottom, 0)]
    first = max(-top, 0)
    last = first + inside.shape[1]
    out[:, :first] = out[:, last:] = out[:, :, :padding] = out[:, :, padding + width :] = 0
    out[:, first:last, padding : padding + width] = inside
    return out


def _supports_polyphase(shape: Shape, window: Window) -> bool:
    """Return whether `PolyphaseGradient` is valid for inputs of `shape`, and beats `col2im`."""
    kernel_size, stride = window.kernel_size, window.stride
    return (
        window.get_output_size(*shape[1:3]) == tuple(-(-np.array(shape[1:3]) // stride))
        and all(map(operator.ge, kernel_size, stride))
        and stride != (1, 1)
        and window.dilation == (1, 1)
        and (shape[3] <= MAX_POLYPHASE_CHANNELS or kernel_size == stride)
    )


class PolyphaseGradient:
    """The input gradient of a strided convolution, written directly rather than scattered.

    The input pixels of one phase, such as those in even rows and odd columns, all meet the same
    taps. So their gradient is a stride-1 convolution of the output's, with a smaller kernel. The
    phases of one row are adjacent in memory, and share one GEMM.
    """

    def __init__(self, weight: Array, window: Window) -> None:
        geometry = window.kernel_size, window.stride, window.padding
        (taps_y, top), (taps_x, left) = map(_get_phase_taps, *geometry)
        padding = max(top, taps_y.shape[1] - 1 - top), max(left, taps_x.shape[1] - 1 - left)
        self.window = Window((taps_y.shape[1], taps_x.shape[1]), padding=padding)
        self.origin, self.stride = (padding[0] - top, padding[1] - left), window.stride
        # Tap −1 selects the zeros. Then [row phase, patch row, patch column · K, column phase · C].
        kernels = np.pad(weight, [(0, 1), (0, 1), (0, 0), (0, 0)])[taps_y][:, :, taps_x]
        kernels = kernels.transpose(0, 1, 3, 5, 2, 4)
        self.rows = [slice(used[0], used[-1] + 1) for used in map(np.flatnonzero, taps_y >= 0)]
        self.matrices = [
            kernel[rows].reshape(-1, len(taps_x) * weight.shape[2])
            for kernel, rows in zip(kernels, self.rows, strict=True)
        ]

    def __call__(self, grad: Array, grad_x: Array) -> None:
        """Write the input's gradient to `grad_x`, given the output's `grad`."""
        (count, height, width, _), (top, left) = grad.shape, self.origin
        size = self.window.get_output_size(height, width)
        patches = im2col(grad, self.window).reshape(count, *size, self.window.kernel_size[0], -1)
        patches = patches[:, top : top + height, left : left + width]
        padded_shape = count, height * self.stride[0], width * self.stride[1], grad_x.shape[3]
        padded = grad_x if grad_x.shape == padded_shape else get_scratch("temp", padded_shape)
        out = padded.reshape(count, height, len(self.rows), width, -1)
        for phase, (rows, matrix) in enumerate(zip(self.rows, self.matrices, strict=True)):
            phase_patches = patches[:, :, :, rows].reshape(count, height, width, -1)
            np.matmul(phase_patches, matrix, out=out[:, :, phase])
        if padded is not grad_x:
            grad_x[...] = padded[:, : grad_x.shape[1], : grad_x.shape[2]]


def _get_phase_taps(size: int, stride: int, padding: int) -> tuple[Array, int]:
    """Return the tap that links each phase to each nearby output, or −1, as [phases, offsets].

    Also return how many of those outputs precede the phases' own.
    """
    before, after = (size - 1 - padding) // stride, (stride - 1 + padding) // stride
    taps = np.arange(stride)[:, None] + padding - stride * np.arange(-before, after + 1)
    return np.where((taps >= 0) & (taps < size), taps, -1), before
