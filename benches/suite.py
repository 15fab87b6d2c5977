"""The tables of `python -m benches`."""

import argparse
import math
import re
import sys
import tempfile
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

from benches import commands, components, harness, networks
from benches.harness import OURS, Measurement, compare_contenders
from benches.modes import EAGER, MODES, ONNX_RUNTIME, Case

TABLES = "training", "inference", "tasks", "commands"
GROUP_TITLES = {
    "networks": "the networks",
    "held-out": "the held-out networks",
    "layers": "the layers",
}


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def format_number(value: float) -> str:
    """Format `value` to about three significant digits."""
    return f"{value:,.{min(max(2 - math.floor(math.log10(value)), 0), 2)}f}"


def format_speedup(peer_result: Measurement, baseline: Measurement) -> str:
    return format_number(peer_result.seconds / baseline.seconds) + " (its output differs)" * (
        not peer_result.agrees
    )


def print_network_table(table: str, options: argparse.Namespace) -> None:
    """Print each peer's time divided by ours, for each group of rows in `options.groups`."""
    is_inference = table == "inference"
    peers = [peer for peer in (*MODES, *[ONNX_RUNTIME] * is_inference) if peer in options.peers]
    print_header(table.title(), "ms", *peers, "MB, ours / eager")
    all_rows: list[dict[str, float]] = []
    for group in options.groups:
        rows = [
            _measure_case(case, peers, options.turns)
            for case in networks.CASE_GROUPS[group]()
            if (case.workload == "prediction") == is_inference
            and re.search(options.only, case.name)
        ]
        _print_geometric_means(GROUP_TITLES[group], rows, peers)
        all_rows += rows
    _print_geometric_means("all", all_rows, peers)


def _measure_case(case: Case, peers: Sequence[str], round_count: int) -> dict[str, float]:
    """Print the row of `case`, and return each peer's time divided by ours."""
    contenders = {
        name: entry for name, entry in case.create_contenders().items() if name in (OURS, *peers)
    }
    measurements = compare_contenders(contenders, round_count)
    baseline = measurements.pop(OURS)
    ratios = {
        peer: peer_result.seconds / baseline.seconds for peer, peer_result in measurements.items()
    }
    cells = (
        format_speedup(measurements[peer], baseline) if peer in measurements else ""
        for peer in peers
    )
    memory = " / ".join(
        f"{entry.megabytes:,.0f}" for entry in (baseline, measurements.get(EAGER)) if entry
    )
    print_row(case.name, format_number(1e3 * baseline.seconds), *cells, memory)
    return ratios


def _print_geometric_means(
    name: str, rows: Sequence[dict[str, float]], peers: Sequence[str]
) -> None:
    columns = ([row[peer] for row in rows if peer in row] for peer in peers)
    means = (f"**{format_number(geometric_mean(column))}**" if column else "" for column in columns)
    print_row(f"**Geometric mean of {name}**", "", *means, "")


def print_component_table(directory: Path, options: argparse.Namespace) -> None:
    print_header("Task", "ms", "A peer's time over ours")
    for name, contenders in components.create_rows(directory):
        if re.search(options.only, name):
            measurements = compare_contenders(contenders, options.turns)
            baseline = measurements.pop(OURS)
            ratios = (f"{peer} {format_speedup(x, baseline)}" for peer, x in measurements.items())
            print_row(name, format_number(1e3 * baseline.seconds), "; ".join(ratios))


def print_command_table(program: str, directory: Path) -> None:
    print_header("Command", "Input", "Process, s", "From Python, s", "Peak MB")
    for command, measurements in commands.measure_commands(program, directory):
        name = command.arguments.partition(" --")[0]
        columns = (
            " → ".join(map(format_number, filter(None, values)))
            for values in zip(*measurements, strict=True)
        )
        print_row(f"`{name}`", command.input_size, *columns)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benches", description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, help="by default, all")
    parser.add_argument("--only", default="", help="a pattern that a row's name must hold")
    parser.add_argument(
        "--peers", nargs="+", choices=(all_peers := [*MODES, ONNX_RUNTIME]), default=all_peers
    )
    parser.add_argument(
        "--groups", nargs="+", choices=GROUP_TITLES, default=GROUP_TITLES,
        help="the rows of the training and inference tables; by default, all",
    )  # fmt: skip
    parser.add_argument("--turns", type=int, default=4)
    default_program = str(Path(sys.executable).with_name("scratchnet"))
    parser.add_argument("--program", default=default_program, help="the installed command to time")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    names = "numpy", "torch", "onnxruntime"
    print(harness.describe_machine(), *(f"{name} {version(name)}" for name in names), sep="; ")
    for table in options.tables or TABLES:
        with tempfile.TemporaryDirectory() as directory:
            if table == "commands":
                print_command_table(options.program, Path(directory))
            elif table == "tasks":
                print_component_table(Path(directory), options)
            else:
                print_network_table(table, options)
