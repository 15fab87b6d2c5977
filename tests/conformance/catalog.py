"""Every conformance case, by a test id that starts with the name of its module in `cases/`."""

import importlib
from pathlib import Path

CASES = {
    f"{path.stem}-{index}-{case.layer or case.code}": case
    for path in sorted(Path(__file__).with_name("cases").glob("*.py"))
    for index, case in enumerate(importlib.import_module(f"{__package__}.cases.{path.stem}").CASES)
}
