"""Dense, grouped and depthwise convolution and the linear layer, in mixed precision.

A dense layer is an implicit GEMM, and its gradients (dgrad and wgrad) are lazy, so that they can be
fused or overlapped. Grouped layers use kernels/grouped_conv.cu.
"""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.conv_plan import get_geometry, plan_dgrad, plan_fprop, plan_wgrad
from scratchnet.backends.cuda.device import CudaDevice, is_supported_array
from scratchnet.backends.cuda.gemm import (
    LINEAR_ACTIVATIONS,
    NO_NORM,
    BatchNorm,
    Epilogue,
    GemmMixin,
    Launch,
)
from scratchnet.backends.cuda.graphs import Branch, Graph
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.portable.transformer import FusedActivation
from scratchnet.backends.types import (
    POINTWISE,
    Array,
    LazyGradient,
    Pair,
    Window,
    allows_lazy_gradients,
    evaluate_gradient,
)

MAX_RUNNING_GRADIENTS = 4  # on side streams; each keeps its layer's activations allocated
MAX_DEFERRED_BYTES = 48 * 2**20  # of partial sums that wait to be summed in one launch

PIXELS_PER_THREAD = compiler.get_constant("grouped_conv.cu", "PIXELS_PER_THREAD")
WGRAD_TILES = compiler.get_constant("grouped_conv.cu", "WGRAD_TILES")
WGRAD_WARPS = compiler.get_constant("grouped_conv.cu", "WGRAD_WARPS")

# Grouped wgrad's split-K depends on shapes alone, and so do the bits of its result.
WGRAD_BLOCK_COUNT = 1024
MIN_SPLIT_PIXELS = 4 * WGRAD_WARPS * PIXELS_PER_THREAD


class DenseConvolution:
    """One layer's fprop, dgrad and wgrad. A linear layer's `x` [N, C] is N images of one pixel.

    Given `input_norm`, the layer's input is relu(input_norm(x)), which is never stored.
    `padded` is `pad_channels(x)`, if another layer has already computed it.
    """

    def __init__(
        self,
        backend: "ConvMixin",
        x: Array,
        weight: Array,
        window: Window,
        input_norm: BatchNorm = NO_NORM,
        padded: Array | None = None,
    ) -> None:
        self.backend, self.weight, self.input_norm = backend, weight, input_norm
        self.x = backend.pad_channels(x) if padded is None else padded
        self.x_shape, self.x_dtype = x.shape, x.dtype
        image_shape = x.shape if x.ndim == 4 else (len(x), 1, 1, x.shape[1])
        self.problem = image_shape, weight.shape[-1], window
        size = window.get_output_size(*x.shape[1:3]) if x.ndim == 4 else ()
        self.y_shape = len(x), *size, weight.shape[-1]

    def prepare_forward(
        self, epilogue: Epilogue, dtype: Any = np.float16, packed: Array | None = None
    ) -> tuple[Array, Launch]:
        """Allocate the output, and return it with the function that launches its computation."""
        backend = self.backend
        y = backend.xp.empty(self.y_shape, dtype)
        packed = backend.pack_weight(self.weight) if packed is None else packed
        plans = plan_fprop(*self.problem, _is_aligned(self.y_shape, dtype))
        epilogue = epilogue.with_output(y)
        return y, backend.prepare_fprop(plans, self.x, packed, epilogue, self.input_norm)

    def forward(
        self, epilogue: Epilogue, dtype: Any = np.float16, packed: Array | None = None
    ) -> Array:
        """Return the convolution after `epilogue`. `packed` is the weight, if already packed."""
        y, launch = self.prepare_forward(epilogue, dtype, packed)
        launch()
        return y

    def backward(self, grad: Array, needs_input_grad: bool) -> tuple[Array | None, Array]:
        """Return the gradients of `x` and `weight`: lazy ones, if the caller allows those."""
        grad = self.backend.pad_channels(grad)
        x_grad = InputGradient(self, grad) if needs_input_grad else None
        weight_grad = WeightGradient(self, grad)
        if allows_lazy_gradients.get():
            return x_grad, weight_grad
        return evaluate_gradient(x_grad), weight_grad.evaluate()


def _is_aligned(shape: tuple[int, ...], dtype: Any) -> bool:
    """Return whether an array of `shape` and `dtype` consists of whole vectors of 8 float16."""
    return bool(dtype == np.float16 and shape[-1] % 8 == 0)


class InputGradient(LazyGradient):
    """A lazy dgrad plus `addend`. Its consumer may fuse a norm's sums into its epilogue."""

    def __init__(self, layer: DenseConvolution, grad: Array, addend: Array | None = None) -> None:
        self.layer, self.grad, self.addend = layer, grad, addend
        self._result: Array | None = None
        self._branch = Branch()

    @property
    def is_fusable(self) -> bool:
        """Whether it is not yet launched, and its layout allows a fused epilogue."""
        return self._result is None and _is_aligned(self.layer.x_shape, self.layer.x_dtype)

    def start(self) -> None:
        """Launch the dgrad with no epilogue, on a side stream if in a graph."""
        if self._result is None:
            self._result, launch = self._prepare_dgrad(Epilogue())
            self._branch = self.layer.backend.fork_stream(launch)

    def evaluate(self) -> Array:
        """Return the gradient, launching or joining its computation as necessary."""
        if self._result is None:
            self._result = self.evaluate_with(Epilogue())
        self._branch.join()
        return self._result

    def evaluate_with(self, epilogue: Epilogue) -> Array:
        """Compute the gradient on the current stream, with `epilogue` fused into it."""
        result, launch = self._prepare_dgrad(epilogue)
        launch()
        return result

    def _prepare_dgrad(self, epilogue: Epilogue) -> tuple[Array, Launch]:
        """Allocate the gradient, and return it with the function that launches its computation."""
        layer, backend = self.layer, self.layer.backend
        result = backend.xp.empty(layer.x_shape, layer.x_dtype)
        plans = plan_dgrad(*layer.problem, _is_aligned(layer.x_shape, layer.x_dtype))
        packed = backend.pack_weight(layer.weight, is_transposed=True)
        epilogue = epilogue._replace(addend=self.addend).with_output(result)
        return result, backend.prepare_fprop(plans, self.grad, packed, epilogue)


class _GradientQueue(threading.local):
    """This thread's weight gradients that are launched but not finished."""

    def __init__(self) -> None:
        self.running: deque[Branch] = deque()
        self.unsummed: list[tuple[Array, Array]] = []  # partial sums, and their total


class WeightGradient(LazyGradient):
    """A lazy wgrad. In a graph it runs on a side stream, since only the optimizer waits for it."""

    def __init__(self, layer: DenseConvolution, grad: Array) -> None:
        self.backend = layer.backend
        self._result: Array = None
        self._prepare: Callable[[], tuple[Launch, Array]] | None = functools.partial(
            self.backend.prepare_wgrad, plan_wgrad(*layer.problem), layer.x, grad,
            layer.weight.shape, layer.input_norm,
        )  # fmt: skip

    def start(self) -> None:
        """Queue the wgrad launch, unless that is already done."""
        if self._prepare:
            self._result, self._prepare = self.backend.queue_gradient(*self._prepare()), None

    def evaluate(self) -> Array:
        """Finish all queued weight gradients, and return this one."""
        self.start()
        self.backend.finish_gradients()
        return self._result


class GroupShape(NamedTuple):
    input_vectors: int
    output_vectors: int


def grouped_conv2d(
    backend: CudaDevice, x: Array, weight: Array, window: Window, bias: Array | None = None
) -> Array:
    """Convolve `x` [N, H, W, C] with `weight` [height, width, C / groups, K], into float16."""
    arguments = _get_grouped_arguments(x, weight, window)
    y = backend.xp.empty((*arguments["geometry"].output_pixels, weight.shape[3]), np.float16)
    bias = None if bias is None else backend.make_contiguous(bias, np.float32)
    _launch_grouped_conv(backend, x, weight, y, bias=bias, DGRAD=False, **arguments)
    return y


def grouped_conv2d_backward(
    backend: CudaDevice,
    grad: Array,
    x: Array,
    weight: Array,
    window: Window,
    needs_input_grad: bool,
) -> tuple[Array | None, Array]:
    """Return the gradients of `x`, in its dtype or None if not needed, and `weight`, in float32."""
    arguments, grad = (
        _get_grouped_arguments(x, weight, window),
        backend.make_contiguous(grad, np.float16),
    )
    x_grad = None
    if needs_input_grad:
        x_grad = backend.xp.empty(x.shape, np.float16)
        _launch_grouped_conv(backend, grad, weight, x_grad, bias=None, DGRAD=True, **arguments)
        x_grad = backend.make_contiguous(x_grad, x.dtype)

    tile_count = weight.size // arguments["VECTOR_SIZE"] ** (1 if arguments["DEPTHWISE"] else 2)
    block_count = ceil_div(tile_count, WGRAD_TILES)
    max_split_count = ceil_div(math.prod(grad.shape[:3]), MIN_SPLIT_PIXELS)
    split_count = min(ceil_div(WGRAD_BLOCK_COUNT, block_count), max_split_count)
    partial_sums = backend.xp.empty((split_count, *weight.shape), np.float32)
    backend.launch(
        "grouped_conv_wgrad", (block_count, split_count), x=backend.make_contiguous(x, np.float16),
        grad=grad, partial_sums=partial_sums, tile_count=tile_count, **arguments,
    )  # fmt: skip
    return x_grad, partial_sums[0] if split_count == 1 else backend.sum_partials(partial_sums)


def _get_grouped_arguments(x: Array, weight: Array, window: Window) -> dict[str, Any]:
    """Return the arguments that the grouped kernels share, for the widest vector that fits."""
    in_channels, out_channels = x.shape[3], weight.shape[3]
    is_depthwise = in_channels == out_channels == window.groups
    group_count = 1 if is_depthwise else window.groups
    common_divisor = math.gcd(in_channels, out_channels) // group_count
    vector_size = next(size for size in (8, 4, 1) if common_divisor % size == 0)
    vectors = in_channels // vector_size, out_channels // vector_size
    return {
        "geometry": get_geometry(window, x.shape, *vectors),
        "group": GroupShape(*(1 if is_depthwise else count // group_count for count in vectors)),
        "VECTOR_SIZE": vector_size,
        "DEPTHWISE": is_depthwise,
    }


def _launch_grouped_conv(
    backend: CudaDevice, source: Array, weight: Array, target: Array, **arguments: Any
) -> None:
    """Launch grouped fprop or dgrad, which reads `source` and writes `target`."""
    vector_count = target.shape[3] // arguments["VECTOR_SIZE"]
    backend.launch.for_each(
        "grouped_conv", ceil_div(math.prod(target.shape[:3]), PIXELS_PER_THREAD) * vector_count,
        source=backend.make_contiguous(source, np.float16),
        weight=backend.make_contiguous(weight, np.float32), target=target, **arguments,
    )  # fmt: skip


class ConvMixin(GemmMixin):
    """Convolution and linear primitives, and the queue of their weight gradients."""

    @functools.cached_property
    def _queue(self) -> _GradientQueue:
        """The calling thread's unfinished weight gradients."""
        return _GradientQueue()

    def uses_mixed_precision(self, x: Array, weight: Array) -> bool:
        """Return whether a layer with these operands runs on our float16 kernels."""
        return self.mixed and is_supported_array(x) and is_supported_array(weight)

    def conv2d(self, x: Array, weight: Array, window: Window, bias: Array | None = None) -> Array:
        if not self.uses_mixed_precision(x, weight):
            return super().conv2d(x, weight, window, bias)
        if window.groups > 1:
            return grouped_conv2d(self, x, weight, window, bias)
        return DenseConvolution(self, x, weight, window).forward(self._create_bias_epilogue(bias))

    def conv2d_backward(
        self, grad: Array, x: Array, weight: Array, window: Window, needs_input_grad: bool
    ) -> tuple[Array | None, Array]:
        if not (self.uses_mixed_precision(x, weight) and is_supported_array(grad)):
            return super().conv2d_backward(grad, x, weight, window, needs_input_grad)
        if window.groups > 1:
            return grouped_conv2d_backward(self, grad, x, weight, window, needs_input_grad)
        return DenseConvolution(self, x, weight, window).backward(grad, needs_input_grad)

    def conv_transpose2d(
        self, x: Array, weight: Array, window: Window, size: Pair, bias: Array | None = None
    ) -> Array:
        """Return the dgrad of the convolution that `weight` and `window` describe, plus `bias`."""
        if window.groups > 1 or not self.uses_mixed_precision(x, weight):
            return super().conv_transpose2d(x, weight, window, size, bias)
        y = self.xp.empty((len(x), *size, weight.shape[2]), np.float16)
        plans = plan_dgrad(y.shape, x.shape[3], window, _is_aligned(y.shape, y.dtype))
        packed, epilogue = (
            self.pack_weight(weight, is_transposed=True),
            self._create_bias_epilogue(bias),
        )
        self.prepare_fprop(plans, self.pad_channels(x), packed, epilogue.with_output(y))()
        return y

    def linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        if not self.uses_mixed_precision(x, weight):
            return super().linear(x, weight, bias)
        epilogue = self._create_bias_epilogue(bias)
        return DenseConvolution(self, x, weight, POINTWISE).forward(epilogue, np.float32)

    def token_linear(self, x: Array, weight: Array, bias: Array | None) -> Array:
        if not self.uses_mixed_precision(x, weight):
            return super().token_linear(x, weight, bias)
        return self.fused_linear(x, weight, bias, None, None)

    def fused_linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: FusedActivation,
        residual: Array | None,
    ) -> Array:
        """Return activation(x @ weight + bias) + residual, from one GEMM.

        A layer that widens its input returns float16, which halves a transformer's largest arrays.
        The others return float32, and so keep the residual stream in it.
        """
        in_features, out_features = weight.shape
        has_kernel = residual is None or is_supported_array(residual)
        if out_features % 8 or not (has_kernel and self.uses_mixed_precision(x, weight)):
            return super().fused_linear(x, weight, bias, activation, residual)
        epilogue = self._create_bias_epilogue(bias)._replace(
            activation=LINEAR_ACTIVATIONS.index(activation),
            float_addend=None if residual is None else self.make_contiguous(residual, np.float32),
        )
        dtype = np.float16 if residual is None and out_features > in_features else np.float32
        return DenseConvolution(self, x, weight, POINTWISE).forward(epilogue, dtype)

    def linear_backward(self, grad: Array, x: Array, weight: Array) -> tuple[Array, Array]:
        if not (self.uses_mixed_precision(x, weight) and is_supported_array(grad)):
            return super().linear_backward(grad, x, weight)
        return DenseConvolution(self, x, weight, POINTWISE).backward(grad, needs_input_grad=True)

    def add_gradients(self, a: Array, b: Array) -> Array:
        """Return `a + b`. If either is a lazy dgrad, the addition is fused into its epilogue."""
        for lazy, other in (b, a), (a, b):
            if isinstance(lazy, InputGradient) and lazy.is_fusable and lazy.addend is None:
                addend = self.make_contiguous(evaluate_gradient(other), np.float16)
                return InputGradient(lazy.layer, lazy.grad, addend)
        return super().add_gradients(a, b)

    def queue_gradient(self, launch: Launch, partial_sums: Array) -> Array:
        """Call `launch`, which writes `partial_sums` [splits, ...], on a side stream.

        Return the array that holds their total after `finish_gradients`.
        """
        queue, work = self._queue, launch
        is_split = len(partial_sums) > 1
        total = self.xp.empty(partial_sums.shape[1:], np.float32) if is_split else partial_sums[0]
        deferred_bytes = sum(array.nbytes for array, _ in queue.unsummed) + partial_sums.nbytes
        if is_split and deferred_bytes <= MAX_DEFERRED_BYTES:
            queue.unsummed.append((partial_sums, total))
        elif is_split:

            def work() -> None:
                launch()
                self.sum_partials_into([(partial_sums, total)])

        queue.running.append(self.fork_stream(work))
        if len(queue.running) > MAX_RUNNING_GRADIENTS:
            queue.running.popleft().join()
        return total

    def finish_gradients(self) -> None:
        """Join the queued weight gradients, and reduce their split-K partial sums."""
        queue = self._queue
        while queue.running:
            queue.running.popleft().join()
        pairs, queue.unsummed = queue.unsummed, []
        self.sum_partials_into(pairs)

    def capture_graph(self, function: Callable[..., Array], inputs: Sequence[Array]) -> Graph:
        """Capture `function(*inputs)` as a CUDA graph, with a gradient queue of its own."""
        with self._isolate_queue():
            return super().capture_graph(function, inputs)

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Give this thread its own CUDA stream and gradient queue within this context."""
        with super().use_stream(), self._isolate_queue():
            yield

    @contextmanager
    def _isolate_queue(self) -> Iterator[None]:
        """Use an empty gradient queue within this context.

        A backward pass that raises leaves gradients queued, and no other stream may sum them.
        """
        queue = self._queue
        outer, (queue.running, queue.unsummed) = (queue.running, queue.unsummed), (deque(), [])
        try:
            yield
        finally:
            queue.running, queue.unsummed = outer

    def _create_bias_epilogue(self, bias: Array | None) -> Epilogue:
        return Epilogue(shift=None if bias is None else self.make_contiguous(bias, np.float32))
