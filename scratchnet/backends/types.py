"""Argument and result types that the primitives of every back end share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

type Array = Any  # of NumPy or of CuPy
type Shape = tuple[int, ...]
type Pair = tuple[int, int]
type InferenceFn = Callable[[Array, Array | None], Array]  # (input, residual) to a layer's output
type WeightCache = Callable[[], AbstractContextManager[None]]


def are_float32(*arrays: Array | None) -> bool:
    """Return whether every array that is not None is float32."""
    return all(array is None or array.dtype == np.float32 for array in arrays)


class DeviceMemory(NamedTuple):
    """A GPU's memory. `free_bytes` is what this process could allocate now."""

    free_bytes: int
    total_bytes: int


def is_gpu_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation in CuPy's pool, the CUDA runtime or the driver.

    Only the first is a MemoryError. Names are compared so that CuPy needn't be imported.
    """
    if isinstance(error, MemoryError):
        return type(error).__name__ == "OutOfMemoryError"
    statuses = "cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY"
    return isinstance(error, RuntimeError) and str(error).startswith(statuses)


class LazyGradient:
    """A gradient that is not computed yet, so that a back end can fuse or overlap it."""

    is_from_backend = True  # otherwise the engine evaluates it before any `backward` receives it

    def start(self) -> None:
        """Allow the computation to start in the background: nothing more will be fused into it."""

    def try_accumulate(self, other: Array) -> bool:
        """Add the gradient `other` to this one if that is cheaper than their sum, and say if so."""
        return False

    def evaluate(self) -> Array:
        """Finish the computation, and return the gradient."""
        raise NotImplementedError


# A primitive returns a `LazyGradient` instead of an array only while this is set.
allows_lazy_gradients = ContextVar("allows_lazy_gradients", default=False)

# Set during the eager calls of a function that a graph may replay. A primitive then launches the
# kernels that a capture would, which loads them and gives the replay's bits.
expects_capture = ContextVar("expects_capture", default=False)


def start_gradient(grad: Array) -> None:
    """Start computing `grad` in the background, if it is a `LazyGradient`."""
    if isinstance(grad, LazyGradient):
        grad.start()


def evaluate_gradient(grad: Array) -> Array:
    """Return `grad` as an array, computing it if it is a `LazyGradient`."""
    return grad.evaluate() if isinstance(grad, LazyGradient) else grad


class CaptureError(Exception):
    """A function can't be captured as a CUDA graph. The message gives the reason."""


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or pool. Each pair is (height, width), in pixels."""

    kernel_size: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def __post_init__(self) -> None:
        positive = *self.kernel_size, *self.stride, *self.dilation, self.groups
        if min(positive) < 1 or min(self.padding) < 0:
            raise ValueError(f"{self}: padding can't be negative, and the rest must be positive")

    @classmethod
    def create_non_overlapping(cls, side: int) -> "Window":
        """Return a `side` × `side` window whose stride is `side`."""
        return cls((side, side), stride=(side, side))

    def get_output_size(self, height: int, width: int) -> Pair:
        """Return the output's (height, width) for this input size. Raise ValueError if empty."""
        axes = (height, width), self.kernel_size, self.stride, self.padding, self.dilation
        rows, columns = (
            (side + 2 * padding - dilation * (size - 1) - 1) // stride + 1
            for side, size, stride, padding, dilation in zip(*axes, strict=True)
        )
        if min(rows, columns) < 1:
            raise ValueError(f"{self} doesn't fit in a map of {height}×{width}")
        return rows, columns


POINTWISE = Window((1, 1))
SAME_3X3 = Window((3, 3), padding=(1, 1))
POOL_2X2 = Window.create_non_overlapping(2)
type PoolKind = Literal["max", "average"] | None  # over `POOL_2X2`


class BatchNormParams(NamedTuple):
    """A batch norm's arrays, each [C], and its settings.

    If `training`, the batch's statistics are used, and the running ones are updated in place.
    """

    weight: Array
    bias: Array
    running_mean: Array
    running_var: Array
    training: bool
    momentum: float = 0.1
    eps: float = 1e-5

    def update_running_stats(self, mean: Array, variance: Array, count: int) -> None:
        """Blend in the `mean` and biased `variance` of a batch with `count` values per channel."""
        unbiased = variance * (count / max(count - 1, 1))
        for running, value in (self.running_mean, mean), (self.running_var, unbiased):
            running += self.momentum * (value - running)


class ConvNormParams(NamedTuple):
    """A convolution's `weight` [kH, kW, C / groups, K] and geometry, and its batch norm."""

    weight: Array
    window: Window
    norm: BatchNormParams


class ParameterGradients(NamedTuple):
    """The gradients of the learned arrays in a `ConvNormParams`."""

    weight: Array
    norm_weight: Array
    norm_bias: Array


class NormGradients(NamedTuple):
    """The gradients of `batch_norm` or `conv_norm`. `weight` is the convolution's, if any."""

    x: Array | None
    norm_weight: Array
    norm_bias: Array
    residual: Array | None
    weight: Array | None = None


# Back ends differ in what they save for the backward pass. So some primitives return a backward
# function with their output: a closure from the output's gradient to the inputs' gradients.
type BackwardFn = Callable[[Array], Array]
type GateBackwardFn = Callable[[Array], tuple[Array, Array, Array]]  # x, logits, residual
type NormBackwardFn = Callable[[Array], NormGradients]
type BlockBackwardFn = Callable[[Array], tuple[Array | None, list[ParameterGradients]]]
