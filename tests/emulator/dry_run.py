"""An emulated GPU that logs its launches and runs none, so that full-size networks are cheap."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from tests.emulator import create_emulated_backend, memory, streams

GENERIC = "(CuPy)"  # the name of an array operation that is not one of our kernels
CAPACITY_BYTES = 80 * 2**30


class Launch(NamedTuple):
    name: str
    grid: tuple[int, ...]  # empty for `GENERIC`
    byte_count: int  # of all its operands


@contextmanager
def dry_run(architecture=90):
    """Yield a back end and a list that gets a `Launch` for each launch, in a graph's replay too.

    Nothing is written to device memory, so it reads as zeros and occupies no pages.
    """
    backend, log, submit = create_emulated_backend(architecture=architecture), [], streams.submit

    def submit_log_entry(work, operands, launches=1, *rest):
        if not isinstance(work, _LogEntry):  # a replay submits it again
            name, grid = getattr(work, "kernel_name", GENERIC), getattr(work, "grid", ())
            launch = Launch(name, grid, sum(operand.nbytes for operand in operands))
            work = _LogEntry(log, [launch] * launches)
        submit(work, operands, launches, *rest)

    with (
        patch.object(streams, "submit", submit_log_entry),
        patch.object(memory.Allocation, "is_poisoned", False),
        patch.object(memory.budget, "capacity", CAPACITY_BYTES),
    ):
        yield backend, log


class _LogEntry(NamedTuple):
    log: list[Launch]
    launches: list[Launch]

    def __call__(self):
        self.log.extend(self.launches)
