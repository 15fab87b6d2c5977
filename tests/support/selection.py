"""A pytest plugin (`-p tests.support.selection`) that splits the suite between two environments.

The first run records the tests that passed, and the second deselects them. Recording passes
instead of skips also covers the tests that the first run never collected.
"""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--record-passed", type=Path, help="write the passed node IDs to this file")
    parser.addoption("--deselect-passed", type=Path, help="deselect the node IDs in this file")


def pytest_terminal_summary(terminalreporter, config):
    """Under pytest-xdist only the controller calls this, with every worker's reports."""
    if path := config.getoption("record_passed"):
        reports = terminalreporter.stats.get("passed", [])
        path.write_text(json.dumps([report.nodeid for report in reports]), encoding="utf-8")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if path := config.getoption("deselect_passed"):
        passed = set(json.loads(path.read_text(encoding="utf-8")))
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]
