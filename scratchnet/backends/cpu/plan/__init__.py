"""Inference plans: a graph compiled to flat lists of NumPy calls, with their arguments in place.

`rewrite` simplifies the graph, `kernels`, `conv` and `depthwise` split each node into tasks, and
`program` assigns those to threads and buffers. Tasks depend on shapes alone, so results are
bitwise equal on any number of threads.
"""

import math
from collections import deque

from scratchnet.backends.cpu.allocator import empty
from scratchnet.backends.cpu.gemm import has_small_gemm_kernels
from scratchnet.backends.cpu.parallel import count_available_threads, parallel_for, split_range
from scratchnet.backends.cpu.plan import rewrite
from scratchnet.backends.cpu.plan.kernels import Batch
from scratchnet.backends.cpu.plan.lane import Workspace
from scratchnet.backends.cpu.plan.program import Program, Schedule
from scratchnet.backends.graph import Conv, Graph, Node, PreparedWeights
from scratchnet.backends.types import Array

MAX_CACHED_WEIGHTS = 1 << 19  # once transformed, more don't stay in L3
MIN_MACS_PER_WEIGHT = 1200  # in a group of images, which amortizes reading the weights
CACHE_SPEEDUP = 3  # of L3 over memory
MIN_GROUP_MACS = 1 << 24  # for each layer, which amortizes its calls
MAX_GROUP_SIZE = 1 << 23  # elements in a group's largest feature map
MIN_UNEVEN_PARTS = 8  # an odd number of fewer parts leaves a thread idle for too long

_idle_workspaces: deque[Workspace] = deque()  # as many as there have been concurrent runs


class Plan:
    """Runs `graph` on batches of `batch_size` images.

    A large batch is split into groups, and each thread runs the whole graph on a group of its own.
    Otherwise the threads share the tasks of each layer.
    """

    def __init__(self, graph: Graph, batch_size: int, weights: PreparedWeights) -> None:
        self.output_shapes = [(batch_size, *node.shape) for node in graph.outputs]
        rewrite.reorder_operations(graph)
        if has_small_gemm_kernels():
            rewrite.pad_channels(graph)
        rewrite.fuse_epilogues(graph)
        nodes = graph.sort_nodes()
        weight_counts = {x: x.operation.weight.size for x in nodes if isinstance(x.operation, Conv)}
        are_cached = sum(weight_counts.values()) <= MAX_CACHED_WEIGHTS
        self.groups = _split_batch(batch_size, nodes, weight_counts, are_cached)
        # Threads can't balance a few groups, so they also share each one's layers.
        self.is_shared = len(self.groups) % 2 == 1 and len(self.groups) < MIN_UNEVEN_PARTS
        self.schedules = {
            size: Schedule(graph, Batch(size, self.is_shared, are_cached), weights)
            for size in {group.stop - group.start for group in self.groups}
        }
        self.programs: dict[tuple[Workspace, int, int], Program] = {}

    def __call__(self, *inputs: Array) -> list[Array]:
        """Return the graph's outputs for `inputs` [N, H, W, C], in new arrays."""
        outputs = [empty(shape) for shape in self.output_shapes]
        groups, thread_count = iter(self.groups), count_available_threads()

        def run_groups(lane_count: int) -> None:
            try:
                workspace = _idle_workspaces.pop()
            except IndexError:
                workspace = Workspace()
            for group in groups:
                program = self._get_program(workspace, group.stop - group.start, lane_count)
                program.run([x[group] for x in inputs], [y[group] for y in outputs])
            _idle_workspaces.append(workspace)  # not after an error, when a thread may still use it

        if self.is_shared or len(self.groups) < thread_count:
            run_groups(thread_count)
        else:
            parallel_for(run_groups, [1] * thread_count)
        return outputs

    def _get_program(self, workspace: Workspace, batch_size: int, lane_count: int) -> Program:
        """Return the cached program for these arguments."""
        if (key := (workspace, batch_size, lane_count)) not in self.programs:
            self.programs[key] = Program(self.schedules[batch_size], workspace, lane_count)
        return self.programs[key]


def _split_batch(
    batch_size: int, nodes: list[Node], weight_counts: dict[Node, int], are_cached: bool
) -> list[slice]:
    """Split a batch into groups that are just large enough to be efficient, the largest first."""
    macs = sum(count * math.prod(node.shape[:2]) for node, count in weight_counts.items())
    read_macs = MIN_MACS_PER_WEIGHT * sum(weight_counts.values())
    min_macs = max(read_macs // (CACHE_SPEEDUP if are_cached else 1), MIN_GROUP_MACS * len(nodes))
    size = -(-min_macs // max(macs, 1))
    if batch_size < 2 * size or (batch_size % 2 and batch_size < MIN_UNEVEN_PARTS):
        size = batch_size
    size = min(size, MAX_GROUP_SIZE // max(math.prod(node.shape) for node in nodes))
    groups = split_range(batch_size, size) if size < batch_size else [slice(0, batch_size)]
    return sorted(groups, key=lambda group: group.start - group.stop)
