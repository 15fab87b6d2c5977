"""Progress on standard error: a progress bar in a terminal, and periodic lines in a log."""

import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from scratchnet.watcher import Watcher

from .console import escape_text, print_message

if TYPE_CHECKING:
    from rich.live import Live

BAR_INTERVAL_SECONDS = 0.1
LOG_INTERVAL_SECONDS = 15


class Progress(Watcher):
    """The command line's `Watcher`. As a context manager, it erases its bar on exit."""

    def __init__(self) -> None:
        self.is_terminal, self.task, self.done = sys.stderr.isatty(), "", 0.0
        self.bar: Live | None = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *exception: object) -> None:
        self.erase()

    def erase(self) -> None:
        """Remove the bar, so that other output can be printed. The next update redraws it."""
        if self.bar:
            self.bar.stop()
            self.bar = None

    def note(self, text: str) -> None:
        self.erase()
        print_message(text)

    def progress(self, task: str, done: float, total: float, unit: str) -> None:
        now = time.monotonic()
        if task != self.task or done < self.done:  # another task, or the same one restarted
            self.task, self.initial_done, self.start_time, self.update_time = task, done, now, now
        self.done = done
        interval = BAR_INTERVAL_SECONDS if self.is_terminal else LOG_INTERVAL_SECONDS
        if now - self.update_time < interval or done <= self.initial_done:
            return
        self.update_time, rate = now, (done - self.initial_done) / (now - self.start_time)
        fraction, speed = min(done / (total or 1), 1), f"{rate:,.0f} {unit}/s"
        eta = timedelta(seconds=round(max(total - done, 0) / rate))
        status = f"{fraction:.0%}, {speed}, {eta} left" if total else f"{done:,.0f} {unit}, {speed}"
        if self.is_terminal:
            self._draw_bar(task, fraction, status)
        else:
            print_message(f"{task}: {status}")

    def _draw_bar(self, task: str, fraction: float, status: str) -> None:
        """Draw `task`, a bar filled to `fraction`, and `status` over the previous line."""
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        if not self.bar:
            console = Console(stderr=True, markup=False, emoji=False, highlight=False)
            self.bar = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=False
            )
            self.bar.start()
        line = Table.grid(padding=(0, 1))
        line.add_row(escape_text(task), ProgressBar(1, fraction, width=24), status)
        self.bar.update(line, refresh=True)
