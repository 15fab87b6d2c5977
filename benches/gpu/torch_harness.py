"""Running PyTorch at its best: tuned cuDNN, `torch.compile` and CUDA graphs."""

import functools
from collections.abc import Callable
from typing import Any
from unittest.mock import create_autospec

import numpy as np
import torch
import torch._dynamo
import torch._functorch.config

from benches.gpu import harness
from benches.gpu.harness import Callback, GpuLock


def initialize_torch(emulated: bool) -> None:
    """With `emulated`, use the CPU, and mocks of `torch.cuda` that check only their arguments."""
    torch._dynamo.config.cache_size_limit = 100  # every genome recompiles the same function
    if emulated:
        for name in "CUDAGraph", "Stream", "graph", "synchronize":
            setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
        torch.cuda.stream = lambda stream: torch.cuda.StreamContext(None)
        torch.compile = functools.partial(torch.compile, backend="eager")
    else:  # load cuDNN and cuBLAS now, not while holding the lock
        x = torch.ones(8, 8, 1, 1, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        (torch.conv2d(x, x).flatten(1) @ x.flatten(1)).sum().backward()
    torch.backends.cudnn.benchmark = True


def release_while_compiling(lock: GpuLock) -> None:
    """Release `lock` during `torch.compile`, so that another process may use the GPU."""

    def call_unless_autotuning(action: Callback, arguments: Any = None) -> None:
        if "AUTOTUNING" not in str(getattr(arguments, "callback_trigger", "")):
            action()

    torch._dynamo.on_compile_start(functools.partial(call_unless_autotuning, lock.release))
    torch._dynamo.on_compile_end(functools.partial(call_unless_autotuning, lock.acquire))
    if hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):
        torch._functorch.config.force_non_lazy_backward_lowering = True  # one wait, not two


def get_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def to_device(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).to(get_device())


class CapturedGraph[Output]:
    """A function as a CUDA graph, warmed up and captured on a stream of its own."""

    def __init__(self, function: Callable[[], Output]) -> None:
        self.function = function  # it owns the tensors that the graph reads
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            for _ in range(harness.WARMUP_STEP_COUNT):
                function()
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph, stream=self.stream):  # cuBLAS's workspace is per stream
            self.output = function()

    def __call__(self) -> Output:
        """Replay on the current stream."""
        self.graph.replay()
        return self.output

    def replay_concurrently(self) -> None:
        """Replay on the graph's own stream."""
        with torch.cuda.stream(self.stream):
            self.graph.replay()


def measure_seconds(
    step: Callback, emulated: bool, round_seconds: float = harness.ROUND_SECONDS
) -> float:
    run = harness.create_runner(step)
    return harness.measure_step_seconds(run, torch.cuda.synchronize, emulated, round_seconds)
