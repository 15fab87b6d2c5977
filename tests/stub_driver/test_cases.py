"""What the emulator's fake CuPy captures, the real one does too."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.conformance.test_cuda_graphs import NAMES


@pytest.mark.skipif(not find_spec("cupy"), reason="needs the extra `nvrtc`")
def test_every_conformance_case_captures_with_no_wait_free_or_host_copy():
    command = [sys.executable, "-m", "tests.stub_driver.capture_cases"]
    faults = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert faults == {name: [] for name in NAMES}
