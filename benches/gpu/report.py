"""The GPU report: runs every check and timing, and writes the results as Markdown and JSON.

Each workload and section runs in a process with its own timeout, so a failure costs only its own
rows. The workloads' processes start first, and compile while the untimed sections have the GPU.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from benches.gpu import harness
from benches.gpu.harness import Row
from scratchnet.files import write_atomically

ROOT = Path(__file__).resolve().parents[2]
WORKLOADS = {
    "headline": (
        "signs-default", "signs-paper", "train-lean", "detect-darknet53", "detect-lean",
        "resnet50", "generation", "covariance",
    ),
    "transformers": ("train-vit", "dinov2-batch-1", "dinov2-batch-32"),
    "members": (
        "mpn-cov-resnet50-short", "mpn-cov-resnet18-short", "se-resnet18", "cbam-resnet18",
        "fast-mpn-cov-resnet18", "drn-d-22", "alexnet", "inception-v3",
    ),
}  # fmt: skip
TIMEOUT_SECONDS = {
    "headline": 240, "training": 90, "search": 240, "kernels": 120, "transformers": 180,
    "members": 240, "check": 120, "tests": 120, "memcheck": 120, "racecheck": 120,
}  # fmt: skip
UNTIMED_SECTIONS = "check", "tests", "memcheck", "racecheck"
TORCH_MODES = {"all": ["compiled", "uncompiled"], "uncompiled": ["uncompiled"], "none": []}
# Dozens of processes share the cores.
THREAD_LIMITS = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
REFERENCE_COLUMNS = "uncompiled ms", "compiled ms"
FIRST_COLUMNS = "name", "speedup", "ms", *REFERENCE_COLUMNS
PRINTED_KERNEL_COUNT = 8


class Results:
    """Rows by section and name. Rows of one name merge, since several processes contribute."""

    def __init__(self, output_directory: Path, title: str, sections: Iterable[str]) -> None:
        self.output_directory, self.title = output_directory, title
        self.sections: dict[str, dict[str, Row]] = {section: {} for section in sections}
        self._lock, self._start_time = threading.Lock(), time.monotonic()

    def add_row(self, section: str, update: Row) -> None:
        """Merge `update` into the row of its name, and rewrite the report's files.

        `update["kernels"]`, if present, holds the rows of a separate table.
        """
        update, name = dict(update), update["name"]
        with self._lock:
            row = self.sections[section].setdefault(name, {})
            if kernels := update.pop("kernels", None):
                self.sections[f"{name} by kernel"] = {kernel["name"]: kernel for kernel in kernels}
                for kernel in kernels[: 1 + PRINTED_KERNEL_COUNT]:
                    self._print_row(f"{name} by kernel", kernel)
            if "failed" in row and "failed" in update:
                update["failed"] = f"{row['failed']}; {update['failed']}"
            row |= update
            references = [row[column] for column in REFERENCE_COLUMNS if column in row]
            if references and "ms" in row:
                row["speedup"] = min(references) / row["ms"]
            if not kernels:
                self._print_row(section, row)
            self._write_files()

    def find_sections(self, column: str) -> list[str]:
        """Return the sections in which any row has `column`."""
        items = self.sections.items()
        return [section for section, rows in items if any(column in row for row in rows.values())]

    def format_section(self, section: str) -> str:
        """Return the rows of `section` as a Markdown table under a heading."""
        rows = self.sections[section].values()
        present = dict.fromkeys(column for row in rows for column in row)
        columns = list(dict.fromkeys([*(c for c in FIRST_COLUMNS if c in present), *present]))
        cells = [[format_value(row.get(column, "")) for column in columns] for row in rows]
        lines = (f"| {' | '.join(line)} |\n" for line in [columns, ["---"] * len(columns), *cells])
        return f"## {section}\n\n{''.join(lines)}"

    def _print_row(self, section: str, row: Row) -> None:
        cells = [f"{key}: {format_value(value)}" for key, value in row.items() if key != "name"]
        elapsed = f"{time.monotonic() - self._start_time:3.0f}s"
        print(elapsed, section, row["name"][:80], *cells, sep="  ", flush=True)

    def _write_files(self) -> None:
        sections = {name: list(rows.values()) for name, rows in self.sections.items() if rows}
        markdown = "\n".join([f"# {self.title}\n", *map(self.format_section, sections)])
        write_atomically(self.output_directory / "report.md", markdown.encode())
        content = json.dumps({"title": self.title, "sections": sections}, indent=1)
        write_atomically(self.output_directory / "report.json", content.encode())


def format_value(value: object) -> str:
    """Return `value` as one table cell, with floats rounded to four significant digits."""
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return " ".join(str(value).split()).replace("|", "/")


class Job:
    """A process group whose lines of JSON become rows of `section`, and whose output is logged."""

    def __init__(self, results: Results, section: str, name: str, command: Sequence[str]) -> None:
        self.results, self.section, self.name = results, section, name
        self._process = subprocess.Popen(
            command, cwd=ROOT, env=THREAD_LIMITS | dict(os.environ), stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, errors="replace", process_group=0,
        )  # fmt: skip
        self._last_line = ""
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def _read_output(self) -> None:
        """Log each line of the process's output, and add each JSON line as a row."""
        with self._process.stdout, (self.results.output_directory / "log.txt").open("a") as log:
            for line in self._process.stdout:
                print(f"[{self.name}]", line, end="", file=log, flush=True)
                try:
                    if line.startswith(harness.ROW_PREFIX):
                        self.results.add_row(self.section, json.loads(line))
                    elif line.strip():
                        self._last_line = line.strip()[:160]
                except json.JSONDecodeError:  # another thread's output is mixed into the row
                    self.results.add_row(self.section, {"name": self.name, "failed": line[:160]})

    def wait_until(self, deadline: float) -> None:
        """Wait for the process until `deadline` (of `time.monotonic`), and report a failure."""
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
            error = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            error = "timed out"
        self.kill()
        self._reader.join(5)
        if error:
            failure = f"{error}: {self._last_line}"
            self.results.add_row(self.section, {"name": self.name, "failed": failure})
        elif self.section in UNTIMED_SECTIONS and self._last_line:  # the tool's summary
            self.results.add_row(self.section, {"name": self.name, "result": self._last_line})

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Report:
    """Starts each section's processes, and collects their rows in `results`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.jobs = options, []
        sections = [section for section in TIMEOUT_SECONDS if section in options.sections]
        self.results = Results(options.out, describe_gpu(options.emulated), sections)

    def get_command(self, module: str, *arguments: object) -> list[str]:
        """Return the command line that runs `benches.gpu.<module>` with `arguments`."""
        command = [sys.executable, "-m", f"benches.gpu.{module}", *map(str, arguments)]
        return command + ["--emulated"] * self.options.emulated

    def list_commands(self, section: str) -> Iterable[tuple[str, list[str]]]:
        """Yield a name and a command for each of the section's processes."""
        options = self.options
        modes = TORCH_MODES[options.torch] if find_spec("torch") else []
        if section in WORKLOADS:
            timeline = [] if options.no_profile else ["--timeline", options.out / "timeline.csv"]
            names = (section == "headline" and options.workloads) or WORKLOADS[section]
            for name in names:
                yield name, self.get_command("timing", name, *timeline)
                if modes:
                    command = self.get_command("torch_reference", name, "--modes", *modes)
                    yield f"{name} in PyTorch", command
        elif section in ("training", "search"):
            yield section, self.get_command("training", section, options.data.absolute())
        elif section == "kernels":
            arguments = ["--filter", options.kernel_filter] + ["--no-torch"] * (not modes)
            yield section, self.get_command("kernels", *arguments)
        elif section == "check":
            yield section, self.get_command("check")
        elif section == "tests":
            yield section, get_test_command(options.emulated)
        elif shutil.which("compute-sanitizer") and not options.emulated:
            sanitizer = ["compute-sanitizer", f"--tool={section}", "--error-exitcode=1"]
            check = self.get_command("check", "--jobs=4")
            yield section, [*sanitizer, "--target-processes=all", *check]
        else:
            self.results.add_row(section, {"name": section, "skipped": "no compute-sanitizer"})

    def start_section(self, section: str) -> None:
        if section in self.options.sections:
            for name, command in self.list_commands(section):
                self.jobs.append(Job(self.results, section, name, command))

    def wait_for_section(self, section: str, start_time: float) -> None:
        deadline = start_time + (self.options.timeout or TIMEOUT_SECONDS[section])
        for job in [job for job in self.jobs if job.section == section]:
            job.wait_until(deadline)
            self.jobs.remove(job)

    def run_sections(self) -> None:
        with harness.GpuLock():
            start_time = time.monotonic()
            for section in "headline", *UNTIMED_SECTIONS:
                self.start_section(section)
            for section in UNTIMED_SECTIONS:
                self.wait_for_section(section, start_time)
        self.wait_for_section("headline", time.monotonic())
        for section in "training", "search", "kernels", "transformers", "members":
            self.start_section(section)
            self.wait_for_section(section, time.monotonic())


def get_test_command(emulated: bool) -> list[str]:
    """Return the pytest command line for the tests that need a GPU."""
    command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short"]
    if emulated:
        return [*command, "tests/backends/cuda/test_losses.py"]
    workers = ["--numprocesses=6"] if find_spec("xdist") else []
    # The kernels' own tests come first, in case the timeout stops the rest.
    others = [path for path in (ROOT / "tests").iterdir() if path.name != "backends"]
    paths = [path for path in others if path.match("test_*.py") or any(path.glob("**/test_*.py"))]
    return [*command, *workers, "-m", "gpu", "tests/backends", *map(str, sorted(paths))]


def describe_gpu(emulated: bool) -> str:
    if emulated:
        return "Rehearsal on the emulator: no figure is a measurement"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
        return subprocess.check_output(query, text=True, timeout=10).strip()
    return "Unknown GPU"


def parse_options() -> argparse.Namespace:
    parser = harness.create_parser(__doc__)
    add = parser.add_argument
    add("sections", nargs="*", help=f"by default all: {', '.join(TIMEOUT_SECONDS)}")
    add("--workloads", nargs="+", help=f"of `headline`: {', '.join(WORKLOADS['headline'])}, ...")
    add("--torch", choices=TORCH_MODES, default="all", help="PyTorch's modes to compare with")
    add("--no-profile", action="store_true", help="omit each workload's time by kernel")
    add("--kernel-filter", default="", help="a regular expression for the rows of `kernels`")
    add("--timeout", type=float, help="seconds for each section, in place of its default")
    add("--data", type=Path, default="gtsrb", help="GTSRB's directory")
    add("--out", type=Path, default="runs/gpu-report", help="the output directory")
    options = parser.parse_args()
    if unknown := sorted(set(options.sections) - TIMEOUT_SECONDS.keys()):
        parser.error(f"unknown sections {unknown}; expected any of {', '.join(TIMEOUT_SECONDS)}")
    options.sections = options.sections or list(TIMEOUT_SECONDS)
    if options.workloads and "headline" not in options.sections:
        parser.error(f"--workloads needs the section headline, got {options.sections}")
    options.out = options.out.absolute()
    return options


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in "log.txt", "timeline.csv":
        (options.out / name).unlink(missing_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))
    report = Report(options)
    results = report.results
    try:
        report.run_sections()
    finally:
        for job in report.jobs:
            job.kill()
        print(f"\n# {results.title}\n")
        if results.sections.get("headline"):
            print(results.format_section("headline"))
        print(f"The report is in {options.out}")
    if skipped := results.find_sections("skipped"):
        print(f"Skipped, in whole or part: {', '.join(skipped)}")
    if failed := results.find_sections("failed"):
        sys.exit(f"Failed: {', '.join(failed)}; see log.txt")


if __name__ == "__main__":
    main()
