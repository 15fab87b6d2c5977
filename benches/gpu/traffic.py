"""Launches and bytes of a steady-state step, counted on an emulated sm_90. It needs no GPU.

A launch counts each of its operands once: what it would move if the cache kept nothing between
launches and everything within one. The data set holds one batch, so the kernel that samples from
it counts only a batch of images. The launches by CuPy include memsets and copies.
"""

import argparse
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from benches.gpu import harness, workloads
from scratchnet import Tensor, nn
from scratchnet_apps.common.console import print_table
from tests.emulator.dry_run import GENERIC, Launch, dry_run

DEFAULT_WORKLOADS = (
    "signs-default", "signs-bundled", "signs-paper", "resnet50", "train-lean", "train-darknet53",
    "detect-lean", "detect-darknet53", "train-vit", "dinov2-batch-1",
)  # fmt: skip


def record_step(workload: workloads.Workload) -> list[Launch]:
    """Return the launches of one steady-state step of `workload`, without running any kernel."""
    if isinstance(workload, workloads.Training):
        workload.image_count = workload.recipe.batch_size
    with dry_run() as (backend, log):
        bounds: list[int] = []
        harness.run_rounds(workload.create_runner(backend), 1, 1, lambda: bounds.append(len(log)))
    return log[slice(*bounds)]


def record_3x3_convolutions(workload: workloads.Detection) -> list[Launch]:
    """Return the convolution launches of the folded network's 3×3 layers."""
    launches: list[Launch] = []

    def record_layer(forward: Callable[..., Tensor], *inputs: object, **options: object) -> Tensor:
        start = len(log)
        output = forward(*inputs, **options)
        launches.extend(launch for launch in log[start:] if launch.name.startswith("conv"))
        return output

    with dry_run() as (backend, log):
        network = nn.fold(workload.network.to(backend))
        for layer in network.modules():
            if hasattr(layer, "weight") and layer.weight.shape[:2] == (3, 3):
                layer.forward = functools.partial(record_layer, layer.forward)
        network(Tensor(workload.image, backend=backend))
    return launches


def count_megabytes(launches: Iterable[Launch]) -> float:
    return sum(launch.byte_count for launch in launches) / 1e6


def describe_smallest(launches: Iterable[Launch], prefix: str = "") -> str:
    """Return the grid and name of the kernel with the fewest blocks whose name has `prefix`."""
    kernels = [launch for launch in launches if launch.grid and launch.name.startswith(prefix)]
    if not kernels:
        return ""
    name, grid, _ = min(kernels, key=lambda launch: math.prod(launch.grid))
    return f"{'×'.join(map(str, grid))} {name.partition('<')[0]}"


def show_kernels(launches: Iterable[Launch]) -> None:
    groups = defaultdict(list)
    for launch in launches:
        groups[launch.name].append(launch)
    rows = (
        (name, len(group), f"{count_megabytes(group):,.1f}", describe_smallest(group).split(" ")[0])
        for name, group in sorted(groups.items(), key=lambda item: -count_megabytes(item[1]))
    )
    print_table(rows, ["kernel", "launches", "MB", "smallest grid"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--by-kernel", action="store_true", help="add a table for each workload")
    options = parser.parse_args()
    if unknown := set(options.workloads) - (known := workloads.FACTORIES.keys() - {"generation"}):
        parser.error(f"unknown workloads {sorted(unknown)}; expected any of {sorted(known)}")
    rows, notes = [], []
    for name in options.workloads:
        launches = record_step(workload := workloads.create_workload(name, skip_init=True))
        generic_count = sum(launch.name == GENERIC for launch in launches)
        totals = len(launches), generic_count, f"{count_megabytes(launches):,.0f}"
        rows.append((name, *totals, describe_smallest(launches, "conv")))
        if isinstance(workload, workloads.Detection):
            blocks = min(math.prod(launch.grid) for launch in record_3x3_convolutions(workload))
            notes.append(f"{name}: the smallest 3×3 convolution has {blocks} blocks")
        if options.by_kernel:
            print(f"\n{name}")
            show_kernels(launches)
    print_table(rows, ["workload", "launches", "by CuPy", "MB", "smallest convolution grid"])
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
