"""Check each primitive, then time it in a CUDA graph beside PyTorch's (cuDNN's or cuBLAS's).

The peaks are this GPU's rates on a large cuBLAS product and a large memcpy. A row's percentage is
of the one that limits it, counting inputs and output once. Small inputs stay in the L2 cache, so
it can exceed 100. Weights are packed beforehand, as they are once in a training step.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from benches.gpu import harness
from benches.gpu.harness import Callback, Row, report_row
from scratchnet.backends import Array, Backend, Shape
from scratchnet.backends.types import POOL_2X2, BatchNormParams, Window, evaluate_gradient

REPEAT_COUNT = 10  # in a graph
ROUND_SECONDS = 0.01
TOLERANCE = 2e-3  # relative; float16 keeps three digits
# batch size, side, input channels, output channels, kernel size, stride
CONVOLUTIONS = (
    (128, 32, 32, 32, 3, 1), (128, 32, 64, 64, 3, 1), (128, 32, 128, 128, 3, 1),
    (128, 32, 256, 256, 3, 1), (128, 16, 64, 64, 3, 1), (128, 16, 128, 128, 3, 1),
    (128, 16, 256, 256, 3, 1), (128, 8, 128, 128, 3, 1), (128, 8, 256, 256, 3, 1),
    (64, 56, 64, 64, 3, 1), (64, 28, 128, 128, 3, 1), (64, 14, 256, 256, 3, 1),
    (64, 7, 512, 512, 3, 1), (64, 56, 128, 128, 3, 2), (64, 56, 64, 256, 1, 1),
    (64, 14, 256, 1024, 1, 1), (64, 14, 1024, 256, 1, 1), (1, 52, 128, 256, 3, 1),
    (1, 26, 256, 512, 3, 1), (1, 13, 512, 1024, 3, 1),
)  # fmt: skip
# batch size, heads, tokens, head size: ViT-S/16, DINOv2-small at 518 pixels, and DETR's encoder
TRANSFORMERS = (64, 6, 197, 64), (4, 6, 1370, 64), (1, 8, 1050, 32)


@dataclass(frozen=True)
class Case:
    """`run` takes a back end and `reference` the torch module, then arrays of `shapes`."""

    name: str
    shapes: tuple[Shape, ...]
    run: Callable[..., Array]
    reference: Callable[..., Any]
    flops: int = 0
    dtype: type = np.float16
    weight_index: int | None = None  # of the array that is float32 on our side


def list_convolution_cases(
    batch_size: int, side: int, in_channels: int, out_channels: int, size: int, stride: int
) -> Iterator[Case]:
    """Yield the fprop case of one layer and, above batch size 1, its dgrad and wgrad cases."""
    padding, out_side = size // 2, (side - 1) // stride + 1
    window = Window((size, size), (stride, stride), (padding, padding))
    shapes = (
        (batch_size, side, side, in_channels),
        (size, size, in_channels, out_channels),
        (batch_size, out_side, out_side, out_channels),
    )
    name = f"{batch_size}x{side}x{side} {in_channels}-{out_channels} k{size}s{stride}"
    case = functools.partial(
        Case, flops=2 * math.prod(shapes[2]) * size**2 * in_channels, weight_index=1
    )

    def run_backward(index: int, backend: Backend, x: Array, weight: Array, grad: Array) -> Array:
        """On a GPU the gradients are lazy, so only the one at `index` is computed."""
        return evaluate_gradient(
            backend.conv2d_backward(grad, x, weight, window, index == 0)[index]
        )

    def run_torch_backward(index: int, torch: Any, x: Any, weight: Any, grad: Any) -> Any:
        return torch.ops.aten.convolution_backward(
            grad, x, weight, None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1,
            [index == 0, index == 1, False],
        )  # fmt: skip

    yield case(
        f"fprop {name}",
        shapes[:2],
        lambda backend, x, weight: backend.conv2d(x, weight, window),
        lambda torch, x, weight: torch.conv2d(x, weight, None, stride, padding),
    )
    for index, kind in enumerate(["dgrad", "wgrad"] if batch_size > 1 else []):
        functions = (functools.partial(f, index) for f in (run_backward, run_torch_backward))
        yield case(f"{kind} {name}", shapes, *functions)


def run_batch_norm(backend: Backend, x: Array, grad: Array) -> Array:
    """Run batch norm and ReLU forward and backward, and return the gradient of `x`."""
    norm = BatchNormParams(*backend.xp.ones((4, x.shape[3]), np.float32), training=True)
    return evaluate_gradient(backend.batch_norm(x, norm, None, 0)[1](grad).x)


def run_torch_batch_norm(torch: Any, x: Any, grad: Any) -> Any:
    mean, variance, *parameters = (torch.ones(x.shape[1], device=x.device) for _ in range(4))
    leaves = [leaf.detach().requires_grad_() for leaf in (x, *parameters)]
    y = torch.nn.functional.batch_norm(leaves[0], mean, variance, *leaves[1:], training=True)
    return torch.autograd.grad(y.relu_(), leaves, grad)


def run_pool(name: str, backend: Backend, x: Array) -> Array:
    """Run the 2×2 pool primitive `name` forward and backward, and return the gradient of `x`."""
    y, backward = getattr(backend, name)(x, POOL_2X2)
    return backward(y)


def run_torch_pool(name: str, torch: Any, x: Any) -> Any:
    y = getattr(torch.nn.functional, name)(x := x.detach().requires_grad_(), 2)
    return torch.autograd.grad(y, x, y)


def run_torch_cross_entropy(torch: Any, logits: Any, targets: Any) -> Any:
    loss = torch.nn.functional.cross_entropy(logits := logits.detach().requires_grad_(), targets)
    return torch.autograd.grad(loss, logits)


def list_transformer_cases(
    batch_size: int, head_count: int, length: int, head_size: int
) -> Iterator[Case]:
    """Yield the cases of a transformer block. Attention's arrays have 3 axes, unlike images."""
    width, heads = head_count * head_size, (batch_size, head_count, length, head_size)
    tokens, name = (batch_size * length, width), "x".join(map(str, heads))

    def run_attention(has_backward: bool, backend: Backend, *arrays: Array) -> Array:
        *operands, grad = (array.reshape(heads) for array in arrays)
        y, backward_fn = backend.attention(*operands, None, False, head_size**-0.5)
        return backward_fn(grad)[1] if has_backward else y

    def run_torch_attention(has_backward: bool, torch: Any, *tensors: Any) -> Any:
        *operands, grad = (tensor.detach().view(heads) for tensor in tensors)
        leaves = [operand.requires_grad_(has_backward) for operand in operands]
        y = torch.nn.functional.scaled_dot_product_attention(*leaves)
        return torch.autograd.grad(y, leaves, grad) if has_backward else y

    for has_backward in False, True:
        yield Case(
            f"attention {name}{', backward too' * has_backward}",
            4 * ((batch_size, head_count * length, head_size),),
            *(functools.partial(f, has_backward) for f in (run_attention, run_torch_attention)),
            (12 if has_backward else 4) * math.prod(heads) * length,
        )
    yield Case(
        f"linear + GELU {tokens[0]}x{width}-{4 * width}",
        (tokens, (width, 4 * width)),
        lambda backend, x, weight: backend.fused_linear(x, weight, None, "gelu", None),
        lambda torch, x, weight: torch.nn.functional.gelu(x @ weight),
        8 * math.prod(tokens) * width,
        weight_index=1,
    )
    yield Case(
        f"layer norm {tokens[0]}x{width}",
        (tokens,),
        lambda backend, x: backend.layer_norm(x, None, None, 1e-5)[0],
        lambda torch, x: torch.nn.functional.layer_norm(x, (width,)),
        dtype=np.float32,
    )
    yield Case(
        f"softmax {tokens[0]}x{width}",
        (tokens,),
        lambda backend, x: backend.softmax(x, 1),
        lambda torch, x: x.softmax(1),
    )


def list_cases(tiny: bool) -> Iterator[Case]:
    """Yield every case. Small kernels, such as the optimizers', are in the workloads' profiles."""
    for sizes in [(2, 4, 8, 8, 3, 2)] if tiny else CONVOLUTIONS:
        yield from list_convolution_cases(*sizes)
    for sizes in [(1, 2, 5, 8)] if tiny else TRANSFORMERS:
        yield from list_transformer_cases(*sizes)
    batch_size, side = (2, 4) if tiny else (128, 32)
    in_features, maps = 2 * side**2, (batch_size, side, side, 2 * side)
    yield Case(
        f"linear {in_features}-43",
        ((batch_size, in_features), (in_features, 43)),
        lambda backend, x, weight: backend.linear(x, weight, None),
        lambda torch, x, weight: x @ weight,
        2 * batch_size * in_features * 43,
        weight_index=1,
    )
    yield Case(
        "batch norm + ReLU, backward too", (maps, maps), run_batch_norm, run_torch_batch_norm
    )
    for name in "max_pool2d", "avg_pool2d":
        run = functools.partial(run_pool, name)
        yield Case(f"{name}, backward too", (maps,), run, functools.partial(run_torch_pool, name))
    yield Case(
        "cross-entropy, backward too",
        ((batch_size, 43), (batch_size, 43)),
        lambda backend, *arrays: backend.cross_entropy(*arrays)[1],
        run_torch_cross_entropy,
        dtype=np.float32,
    )


def repeat_calls(function: Callback) -> None:
    for _ in range(REPEAT_COUNT):
        function()


class KernelBenchmark:
    """Measures the GPU's peak FLOP/s and bandwidth, then checks and times cases against them."""

    def __init__(self, emulated: bool, use_torch: bool) -> None:
        self.emulated, self.use_torch = emulated, use_torch
        self.backend, self.portable = harness.create_backend(emulated), Backend()
        self.portable.xp = self.backend.xp
        side = 8 if emulated else 8192
        matrix = self.create_array((side, side), np.float16, 0)
        self.peak_flops = 2 * side**3 / self.measure_seconds(lambda: matrix @ matrix)
        source = self.backend.xp.zeros(8 * side**2, np.uint8)
        target = self.backend.xp.empty_like(source)
        # CuPy copies between contiguous arrays of one dtype with a memcpy.
        seconds = self.measure_seconds(lambda: self.backend.xp.copyto(target, source))
        self.peak_bandwidth = 2 * source.nbytes / seconds

    def create_array(self, shape: Shape, dtype: type, seed: int) -> Array:
        """Return periodic normal values, gathered on the device because NumPy is slow."""
        xp, rng = self.backend.xp, np.random.default_rng(seed)
        period = self.backend.asarray(rng.standard_normal(100_003).astype(dtype))
        return period.take(xp.arange(math.prod(shape)) % len(period)).reshape(shape)

    def measure_seconds(self, function: Callback) -> float:
        run = harness.create_runner(function)
        return harness.measure_step_seconds(
            run, self.backend.synchronize, self.emulated, ROUND_SECONDS
        )

    def time_backend(self, case: Case, arrays: list[Array]) -> Row:
        """Return our time for `case` and its fraction of the peak, after checking its result."""
        arrays = [a.astype("f") if i == case.weight_index else a for i, a in enumerate(arrays)]
        expected = case.run(self.portable, *(array.astype(np.float32) for array in arrays))
        function = functools.partial(case.run, self.backend, *arrays)
        with self.backend.create_weight_cache(arrays)():
            actual = function()
            graph = self.backend.capture_graph(functools.partial(repeat_calls, function), [])
            seconds = self.measure_seconds(graph.launch) / REPEAT_COUNT
        expected, actual_values = (
            self.backend.to_host(array.ravel()[:: array.size // 2**18 | 1]).astype(np.float64)
            for array in (expected, actual)
        )
        error = np.linalg.norm(actual_values - expected) / np.linalg.norm(expected)
        byte_count = sum(array.nbytes for array in (*arrays[:2], actual))
        bound = max(case.flops / self.peak_flops, byte_count / self.peak_bandwidth)
        failure = {} if error <= TOLERANCE else {"failed": f"relative error of {error:.1e}"}
        return {"µs": 1e6 * seconds, "% peak": round(100 * bound / seconds)} | failure

    def time_torch(self, case: Case, arrays: list[Array]) -> float:
        """Return PyTorch's seconds for `case`, in a CUDA graph with channels-last tensors."""
        import torch

        from benches.gpu import torch_harness

        def convert(index: int, array: Array) -> torch.Tensor:
            tensor = torch_harness.to_device(self.backend.to_host(array))
            if array.ndim != 4:
                return tensor
            tensor = tensor.permute((3, 2, 0, 1) if index == case.weight_index else (0, 3, 1, 2))
            return tensor.contiguous(memory_format=torch.channels_last)

        tensors = [convert(*item) for item in enumerate(arrays)]
        function = functools.partial(case.reference, torch, *tensors)
        graph = torch_harness.CapturedGraph(functools.partial(repeat_calls, function))
        return torch_harness.measure_seconds(graph, self.emulated, ROUND_SECONDS) / REPEAT_COUNT

    def run_case(self, case: Case) -> None:
        with report_row(case.name) as row:
            arrays = [
                self.create_array(shape, case.dtype, i) for i, shape in enumerate(case.shapes)
            ]
            row |= self.time_backend(case, arrays)
            if self.use_torch:
                row["PyTorch µs"] = 1e6 * self.time_torch(case, arrays)
                row["speedup"] = round(row["PyTorch µs"] / row["µs"], 2)


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("--filter", default="", help="a regular expression for the rows' names")
    parser.add_argument("--no-torch", action="store_true", help="time only our side")
    options = parser.parse_args()
    if use_torch := bool(find_spec("torch") and not options.no_torch):
        from benches.gpu.torch_harness import initialize_torch

        initialize_torch(options.emulated)
    benchmark = KernelBenchmark(options.emulated, use_torch)
    peaks = {"TFLOP/s": benchmark.peak_flops / 1e12, "TB/s": benchmark.peak_bandwidth / 1e12}
    harness.print_row({"name": "peak"} | peaks)
    for case in list_cases(options.emulated):
        if re.search(options.filter, case.name):
            benchmark.run_case(case)


if __name__ == "__main__":
    main()
