"""Launches of the tensor-core implicit GEMM kernels, and the packing of their float16 operands.

The named tuples mirror the structs in kernels/conv_*.cu, batch_norm.cuh and packing.cu. Each
`prepare_` method allocates what its kernel needs, and returns a function that only launches it, on
whichever stream is then current.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from scratchnet.backends.cuda import compiler
from scratchnet.backends.cuda.autotune import Autotuner, Trial
from scratchnet.backends.cuda.conv_plan import (
    FpropPlan,
    HaloFprop,
    HaloWgrad,
    Plan,
    Tile,
    WgradPlan,
)
from scratchnet.backends.cuda.device import THREADS, is_supported_array
from scratchnet.backends.cuda.graphs import Branch
from scratchnet.backends.cuda.launcher import ceil_div
from scratchnet.backends.types import Array, Shape, WeightCache

MAX_PACKING_TASKS = compiler.get_constant("packing.cu", "MAX_PACKING_TASKS")
LINEAR_ACTIVATIONS = None, "relu", "gelu", "gelu_tanh"

type Launch = Callable[[], None]


class BatchNorm(NamedTuple):
    """A batch norm as kernels take it. See kernels/batch_norm.cuh."""

    coefficients: Array = None  # [4, channels]: scale, shift, mean and 1 / standard deviation
    sums: Array = None
    origins: Array = None
    weight: Array = None
    bias: Array = None
    running_mean: Array = None
    running_var: Array = None
    inverse_count: float = 0
    bessel_correction: float = 1
    momentum: float = 0
    eps: float = 0
    channels: int = 0


NO_NORM = BatchNorm()


class EpilogueMode(enum.IntEnum):
    """What an epilogue computes. See kernels/conv_epilogue.cuh."""

    AFFINE = 0
    STATISTICS = 1
    NORM_BACKWARD = 2
    UNALIGNED = 3
    LINEAR = 4


class Epilogue(NamedTuple):
    """The operations that are fused into a GEMM's store. See kernels/conv_epilogue.cuh."""

    output: Array | None = None
    float_output: Array | None = None
    scale: Array | None = None
    shift: Array | None = None
    mean: Array | None = None
    addend: Array | None = None
    float_addend: Array | None = None
    norm_input: Array | None = None
    norm_output: Array | None = None
    sums: Array | None = None
    negative_slope: float = 1
    activates_first: bool = False
    activation: int = 0  # an index into LINEAR_ACTIVATIONS
    channels: int = 0

    def with_output(self, output: Array) -> "Epilogue":
        """Return a copy that writes to `output`, which is float16 or float32."""
        field = "output" if output.dtype == np.float16 else "float_output"
        return self._replace(**{field: output, "channels": output.shape[-1]})

    @property
    def mode(self) -> EpilogueMode:
        """The kernel variant that these fields need."""
        if self.channels % 8:
            return EpilogueMode.UNALIGNED
        if self.output is None or self.activation:
            return EpilogueMode.LINEAR
        if self.sums is None:
            return EpilogueMode.AFFINE
        return EpilogueMode.STATISTICS if self.norm_input is None else EpilogueMode.NORM_BACKWARD


class PackedWeight(NamedTuple):
    data: Array
    vectors: int
    columns: int


class SplitK(NamedTuple):
    partial_sums: Array | None
    counters: Array | None
    steps: int


class WgradOutput(NamedTuple):
    partial_sums: Array
    taps: int
    in_channels: int
    out_channels: int
    split_size: int


class PackingTask(NamedTuple):
    weight: Array
    packed: Array
    taps: int
    in_channels: int
    out_channels: int
    is_transposed: bool
    first_block: int = 0


class _PackedWeightCache:
    """The packed float16 copies of those of a model's `weights` that its step has used."""

    def __init__(self, backend: "GemmMixin", weights: Sequence[Array]) -> None:
        self.backend, self.weights = backend, {id(weight): weight for weight in weights}
        self.tasks: dict[tuple[int, bool], PackingTask] = {}
        self.packing_branch = Branch()

    @contextmanager
    def refresh(self) -> Iterator[None]:
        """Repack all cached weights on a side stream, and use the copies within this context."""
        self.packing_branch = self.backend.fork_stream(
            lambda: self.backend.launch_packing([*self.tasks.values()])
        )
        token = _active_cache.set(self)
        try:
            yield
        finally:
            _active_cache.reset(token)
        self.packing_branch.join()


_active_cache: ContextVar[_PackedWeightCache | None] = ContextVar("active_cache", default=None)


@dataclass
class _PreparedWeight:
    weight: Array  # referenced so that its id is not reused
    packed: Array


class GemmMixin(Autotuner):
    """Packs operands, and binds the fprop, dgrad and wgrad kernels to their tiles."""

    @functools.cached_property
    def _prepared_weights(self) -> WeakValueDictionary[int, _PreparedWeight]:
        return WeakValueDictionary()

    def prepare_weight(self, weight: Array) -> object:
        """Pack the constant `weight` once. The copy is used while the result is referenced."""
        if not (self.mixed and is_supported_array(weight)):
            return None
        prepared = _PreparedWeight(weight, self.pack_weight(weight))
        self._prepared_weights[id(weight)] = prepared
        return prepared

    def create_weight_cache(self, weights: Sequence[Array]) -> WeightCache:
        """Return a context factory for a training step, which repacks `weights` on entry."""
        return _PackedWeightCache(self, weights).refresh

    def pack_weight(self, weight: Array, *, is_transposed: bool = False) -> Array:
        """Return `weight` [..., in_channels, out_channels] as float16 [taps, vectors, columns, 8].

        With `is_transposed`, the channel axes are swapped and the taps flipped, for dgrad.
        """
        if not is_transposed and (prepared := self._prepared_weights.get(id(weight))):
            return prepared.packed
        cache, key = _active_cache.get(), (id(weight), is_transposed)
        if cache and key in cache.tasks:
            cache.packing_branch.join()
            return cache.tasks[key].packed
        *_, in_channels, out_channels = weight.shape
        taps = weight.size // (in_channels * out_channels)
        k, n = (out_channels, in_channels) if is_transposed else (in_channels, out_channels)
        packed = self.xp.empty((taps, ceil_div(k, 8), 32 * ceil_div(n, 32), 8), np.float16)
        is_readable = weight.dtype == np.float32 and weight.flags.c_contiguous
        source = weight if is_readable else self.make_contiguous(weight, np.float32)
        task = PackingTask(source, packed, taps, in_channels, out_channels, is_transposed)
        self.launch_packing([task])
        if cache and id(source) in cache.weights:
            cache.tasks[key] = task
        return packed

    def launch_packing(self, tasks: Sequence[PackingTask]) -> None:
        """Launch kernel `pack_weights` on `tasks`, up to `MAX_PACKING_TASKS` at a time."""
        for batch in itertools.batched(tasks, MAX_PACKING_TASKS):
            block_counts = [ceil_div(task.packed.size, 8 * THREADS) for task in batch]
            self.launch_tasks("pack_weights", batch, block_counts)

    def pad_channels(self, x: Array) -> Array:
        """Return `x` as contiguous float16, with its last axis zero-padded to a multiple of 8."""
        *outer, channels = x.shape
        if channels % 8 == 0:
            return self.make_contiguous(x, np.float16)
        x, vectors = self.make_contiguous(x), ceil_div(channels, 8)
        padded = self.xp.empty((*outer, 8 * vectors), np.float16)
        self.launch.for_each(
            "pad_channels", padded.size // 8, x=x, padded=padded, channels=channels, vectors=vectors
        )
        return padded

    def prepare_fprop(
        self,
        plans: Sequence[FpropPlan],
        x: Array,
        packed: Array,
        epilogue: Epilogue,
        input_norm: BatchNorm = NO_NORM,
    ) -> Launch:
        """Return a function that launches the fprop or dgrad GEMMs of `plans`.

        Args:
            x: The input, from `pad_channels`.
            packed: The weight, from `pack_weight`.
            epilogue: The output array, and the operations fused into its store.
            input_norm: A batch norm that is applied to `x` as it loads, followed by ReLU.
        """

        def create_trial(plan: FpropPlan, tile: Tile) -> Trial:
            outputs = {
                name: self.xp.zeros(array.shape, array.dtype)
                for name in ("output", "float_output", "sums")
                if (array := getattr(epilogue, name)) is not None
            }
            operands = self.create_ternary_array(x.shape), self.create_ternary_array(packed.shape)
            launch = self._bind_fprop(plan, tile, *operands, epilogue._replace(**outputs), NO_NORM)
            return Trial(launch, [*outputs.values()])

        launches, template = [], (int(epilogue.mode),)
        for plan in plans:
            tile = self.select_tile(plan, template, functools.partial(create_trial, plan))
            launches.append(self._bind_fprop(plan, tile, x, packed, epilogue, input_norm))

        def launch_all() -> None:
            for launch in launches:
                launch()

        return launch_all

    def prepare_wgrad(
        self, plan: WgradPlan, x: Array, grad: Array, shape: Shape, input_norm: BatchNorm
    ) -> tuple[Launch, Array]:
        """Return a function that launches the wgrad GEMM, and its partial sums [splits, *shape].

        `x` and `grad` are from `pad_channels`, and `shape` is the weight's.
        """
        taps = math.prod(shape[:-2])

        def bind_wgrad(tile: Tile, x: Array, grad: Array, sums: Array, norm: BatchNorm) -> Launch:
            result = WgradOutput(sums, taps, shape[-2], shape[-1], plan.split_size)
            extra = {"input_coefficients": norm.coefficients} if isinstance(plan, HaloWgrad) else {}
            return self._bind_launch(plan, tile, x=x, grad=grad, result=result, **extra)

        def create_trial(tile: Tile) -> Trial:
            sums = self.xp.zeros((plan.split_count, *shape), np.float32)
            operands = self.create_ternary_array(x.shape), self.create_ternary_array(grad.shape)
            return Trial(bind_wgrad(tile, *operands, sums, NO_NORM), [sums])

        tile = self.select_tile(plan, (), create_trial)
        partial_sums = self.xp.empty((plan.split_count, *shape), np.float32)
        return bind_wgrad(tile, x, grad, partial_sums, input_norm), partial_sums

    def _bind_fprop(
        self,
        plan: FpropPlan,
        tile: Tile,
        x: Array,
        packed: Array,
        epilogue: Epilogue,
        input_norm: BatchNorm,
    ) -> Launch:
        """Allocate the split-K workspace, and return the launch of one fprop `plan` with `tile`."""
        split = SplitK(None, None, plan.split_steps)
        if plan.split_count > 1:
            tile_count = plan.get_grid(tile)[0]
            shape = tile_count, plan.split_count, tile.m * tile.n
            partial_sums = self.xp.empty(shape, np.float32)
            split = SplitK(partial_sums, self.allocate_zeros((tile_count,), np.int32), split.steps)
        extra = {"input_norm": input_norm} if isinstance(plan, HaloFprop) else {}
        return self._bind_launch(
            plan, tile, x=x, weight=PackedWeight(packed, *packed.shape[1:3]),
            column_tiles=ceil_div(plan.columns, tile.n), split=split, epilogue=epilogue,
            MODE=int(epilogue.mode), **extra,
        )  # fmt: skip

    def _bind_launch(self, plan: Plan, tile: Tile, **arguments: Any) -> Launch:
        """Return a function that launches the kernel of `plan` with `tile` and `arguments`."""
        return functools.partial(
            self.launch, plan.kernel, plan.get_grid(tile), plan.get_shared_bytes(tile),
            Tile=tile, **plan.get_arguments(tile), **arguments,
        )  # fmt: skip
