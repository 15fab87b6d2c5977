"""Scheduling: a graph's kernels as stages of lanes, with their buffers, and their replay."""

import itertools
import math
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from scratchnet.backends.cpu.parallel import parallel_for, parallel_rows
from scratchnet.backends.cpu.plan.conv import create_conv_kernel
from scratchnet.backends.cpu.plan.kernels import (
    MIN_SHARED_COST,
    TASK_SIZE,
    Batch,
    GlobalSumKernel,
    Kernel,
    PoolKernel,
    Task,
    UpsampleKernel,
)
from scratchnet.backends.cpu.plan.lane import Call, Lane, Workspace
from scratchnet.backends.cpu.plan.matrices import MAX_BLOCK_ROWS
from scratchnet.backends.cpu.plan.rewrite import VECTOR_LENGTH
from scratchnet.backends.graph import (
    Concat,
    Conv,
    GlobalSum,
    Graph,
    Input,
    Node,
    Pool,
    PreparedWeights,
    Upsample,
)
from scratchnet.backends.types import Array

type Stage = list[list[Call]]  # lanes, which may run concurrently

SPIN_COUNT = 30
_SPIN_VALUES = np.ones(24_000)  # whose square roots take about 35 µs
MAX_SPINNING_THREADS = 2  # each poll takes the GIL, so more would delay the threads that work

KERNELS: dict[type, type[Kernel]] = {
    Pool: PoolKernel,
    GlobalSum: GlobalSumKernel,
    Upsample: UpsampleKernel,
}


class Schedule:
    """The kernels of `graph` for one `batch`, by level, and each node's offset in an arena.

    A level holds the nodes that are at one depth in the graph, and so are independent.
    """

    def __init__(self, graph: Graph, batch: Batch, weights: PreparedWeights) -> None:
        self.graph, self.batch_size, self.nodes = graph, batch.size, graph.sort_nodes()
        self.depths: dict[Node, int] = {}
        for node in self.nodes:
            depth = max((self.depths[source] for source in node.list_dependencies()), default=0)
            self.depths[node] = depth + (not isinstance(node.operation, Input | Concat))
        kernels: dict[Node, Kernel] = {}

        def create_kernel(node: Node) -> None:
            if isinstance(node.operation, Conv):
                kernels[node] = create_conv_kernel(node, batch, weights)
            elif kernel_class := KERNELS.get(type(node.operation)):
                kernels[node] = kernel_class(node, batch)

        parallel_for(create_kernel, self.nodes)
        self.levels: list[list[Kernel]] = [[] for _ in range(max(self.depths.values()))]
        for node in filter(kernels.__contains__, self.nodes):
            self.levels[self.depths[node] - 1].append(kernels[node])
        self.offsets, self.arena_size = self._assign_offsets()

    def _compute_lifetimes(self) -> dict[Node, tuple[int, float]]:
        """Return the first and last level that use each node that isn't part of a concatenation."""
        first, last = dict(self.depths), dict.fromkeys(self.graph.outputs, math.inf)
        for node in self.nodes:
            for source in node.list_dependencies():
                last[source] = max(last.get(source, 0), self.depths[node])
            if isinstance(node.operation, Concat):
                first[node] = min([first.pop(source) for source in node.inputs])
        return {node: (level, last.get(node, level)) for node, level in first.items()}

    def _assign_offsets(self) -> tuple[dict[Node, int], int]:
        """Give each node the lowest offset that is free in its lifetime. Also return the total."""
        offsets, live, total = {}, list[tuple[int, int, float]](), 0
        lifetimes = self._compute_lifetimes()
        for node, (first, last) in sorted(lifetimes.items(), key=lambda item: item[1]):
            size, offset = self.batch_size * math.prod(node.shape), 0
            size += -size % VECTOR_LENGTH
            live = sorted(block for block in live if block[2] >= first)
            for start, end, _ in live:
                if offset + size <= start:
                    break
                offset = end
            live.append((offset, offset + size, last))
            # A GEMM rounds its rows up to whole blocks, so it may read past the end.
            offsets[node], total = (
                offset,
                max(total, offset + size + MAX_BLOCK_ROWS * node.shape[2]),
            )
        return offsets, total

    def create_views(self, arena: Array) -> dict[Node, Array]:
        """Return each node's array [N, H, W, C] in `arena`."""
        values: dict[Node, Array] = {}
        for node in reversed(self.nodes):
            if node in self.offsets:
                flat = arena[self.offsets[node] :][: self.batch_size * math.prod(node.shape)]
                values[node] = flat.reshape(self.batch_size, *node.shape)
            if isinstance(node.operation, Concat):
                ends = list(itertools.accumulate(source.shape[2] for source in node.inputs))
                values |= zip(node.inputs, np.split(values[node], ends[:-1], 3), strict=True)
        return values


def _distribute(kernels: Sequence[Kernel], lane_count: int) -> list[list[tuple[Kernel, Task]]]:
    """Divide the tasks of `kernels` among at most `lane_count` lanes, by their costs.

    A lane gets consecutive tasks of a kernel, which are likely those whose inputs it computed.
    """
    costs = [kernel.cost for kernel in kernels]
    lane_count = min(lane_count, max(int(2 * sum(costs) / MIN_SHARED_COST), 1))
    lanes: list[list[tuple[Kernel, Task]]] = [[] for _ in range(lane_count)]
    loads = [0.0] * lane_count
    for kernel in sorted(kernels, key=lambda kernel: -kernel.cost / len(kernel.tasks)):
        counts = [0] * lane_count
        for _ in kernel.tasks:
            index = loads.index(min(loads))
            counts[index] += 1
            loads[index] += kernel.cost / len(kernel.tasks)
        tasks = iter(kernel.tasks)
        for lane, count in zip(lanes, counts, strict=True):
            lane += ((kernel, task) for task in itertools.islice(tasks, count))
    return [lane for lane in lanes if lane]


class Program:
    """A `schedule` as NumPy calls on the buffers of `workspace`, for up to `lane_count` threads."""

    def __init__(self, schedule: Schedule, workspace: Workspace, lane_count: int) -> None:
        values = schedule.create_views(workspace.get_buffer("arena", schedule.arena_size))
        self.inputs = [values[node] for node in schedule.graph.inputs]
        self.outputs = [values[node] for node in schedule.graph.outputs]
        self.stages: list[Stage] = []
        for kernels in schedule.levels:
            stage = []
            for index, tasks in enumerate(_distribute(kernels, lane_count)):
                lane = Lane(workspace, index, values)
                for kernel, task in tasks:
                    kernel.emit_task(lane, task)
                stage.append(lane.calls)
            if self.stages and len(stage) == len(self.stages[-1]) == 1:
                self.stages[-1][0] += stage[0]
            else:
                self.stages.append(stage)
        self.lane_count = max(map(len, self.stages))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Compute `outputs` from `inputs`. Neither has the graph's padding channels."""
        for x, buffer in zip(inputs, self.inputs, strict=True):
            buffer[..., x.shape[3] :] = 0
            _copy(x, buffer[..., : x.shape[3]])
        _run_stages(self.stages, self.lane_count)
        for y, buffer in zip(outputs, self.outputs, strict=True):
            _copy(buffer[..., : y.shape[3]], y)


def _copy(source: Array, target: Array) -> None:
    """Copy the images `source` to `target`, in parallel if they are large."""
    if source.size > 2 * TASK_SIZE:
        axis = int(len(source) == 1)
        parallel_rows(np.copyto, target.swapaxes(0, axis), source.swapaxes(0, axis))
    else:
        target[...] = source


def _spin_until_ready(queue: SimpleQueue[Any]) -> None:
    """Wait for an item in `queue` for about 1 ms without sleeping, since a core is slow to wake."""
    for _ in range(SPIN_COUNT):
        if not queue.empty():
            return
        np.sqrt(_SPIN_VALUES, _SPIN_VALUES)  # which releases the GIL


def _run_stages(stages: Sequence[Stage], thread_count: int) -> None:
    """Run `stages` in order, on up to `thread_count` threads, of which any may start late or never.

    The thread that finishes a stage last starts the next. So a stage costs one wake-up, where a
    parallel loop would cost two.
    """
    ready: SimpleQueue[tuple[int, int, Iterator[int]] | None] = SimpleQueue()

    def start_stage(index: int, own_lane: int) -> tuple[int, int, Iterator[int]] | None:
        """Queue the lanes of stage `index`, but for the one that it returns."""
        if index == len(stages):
            return None
        lane_count = len(stages[index])
        own_lane, countdown = min(own_lane, lane_count - 1), iter(range(lane_count)[::-1])
        for lane in range(lane_count):
            if lane != own_lane:
                ready.put((index, lane, countdown))
        return index, own_lane, countdown

    def run_lanes(is_first: bool) -> None:
        try:
            job = start_stage(0, 0) if is_first else ready.get()
            while job:
                index, lane, countdown = job
                for call in stages[index][lane]:
                    call()
                is_last = not next(countdown)
                if not is_last and thread_count <= MAX_SPINNING_THREADS:
                    _spin_until_ready(ready)
                job = start_stage(index + 1, lane) if is_last else ready.get()
        finally:
            ready.put(None)  # which each thread passes on to the next

    parallel_for(run_lanes, [True] + [False] * (thread_count - 1))
