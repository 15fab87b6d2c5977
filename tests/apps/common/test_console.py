import errno
import io
import re
import sys
from types import SimpleNamespace

import pytest

from scratchnet_apps.common import progress
from scratchnet_apps.common.console import escape_text, print_result, print_table


def test_a_name_cannot_move_the_cursor_or_fail_to_print():
    assert escape_text("停\n\x1b[2J\x9b\udcff") == "停\\x0a\\x1b[2J\\x9b\\udcff"


def test_columns_line_up_under_wide_and_accented_letters(capsys):
    print_table([("停车", 1), ("a\u0308", 22)], ["sign", "n"])
    assert capsys.readouterr().out == "sign  n\n停车  1\na\u0308     22\n"


def test_figures_are_show_progress_as_people_read_them(capsys):
    print_result({"test_accuracy": 0.9941, "n": 12630, "flops": 25 * 10**12, "no": None}, False)
    assert capsys.readouterr().out.split() == [
        "test", "accuracy", "99.41%", "n", "12,630", "flops", "2.5e+13",
    ]  # fmt: skip


def test_output_to_a_full_disk_is_named_and_not_tried_again_at_exit(monkeypatch):
    class FullStream(io.BytesIO):
        def write(self, content):
            if content:
                raise OSError(errno.ENOSPC, "No space left on device")
            return 0

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(FullStream(), "utf-8"))
    with pytest.raises(OSError, match="Standard output"):
        print_result({"n": 1}, as_json=True)
    assert sys.stdout.closed


@pytest.fixture
def show_progress(monkeypatch, capsys):
    def show_progress(is_terminal, seconds):
        """Ten images a second, on a job of 1,000 that resumed at 400."""
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter(seconds).__next__))
        with progress.Progress() as watcher:
            watcher.is_terminal = is_terminal
            for second in seconds:
                watcher.progress("Training", 400 + 10 * second, 1000, "images")
        return capsys.readouterr()

    return show_progress


def test_a_log_gets_periodic_plain_lines(show_progress):
    assert show_progress(False, range(20)) == ("", "Training: 55%, 10 images/s, 0:00:45 left\n")


def test_a_terminal_gets_a_bar_that_is_then_erased(show_progress, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    out, err = show_progress(True, [0, 0.01, 10])
    assert re.search("Training .*━.* 50%, 10 images/s, 0:00:50 left", err)
    assert out == "" and err.endswith("\x1b[2K")


def test_a_restarted_task_resets_its_timer(monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 9, 99, 119]).__next__))
    watcher = progress.Progress()
    for done in 0, 90, 0, 500:
        watcher.progress("Loading", done, 1000, "images")
    assert capsys.readouterr().err == "Loading: 50%, 25 images/s, 0:00:20 left\n"
