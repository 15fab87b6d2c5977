import json

import numpy as np
import pytest

from scratchnet.backends.cpu import CpuBackend
from scratchnet.backends.cuda import compiler
from scratchnet_apps.diagnostics import check_kernels
from tests.emulator import create_emulated_backend
from tests.emulator.dry_run import dry_run


def test_doctor_passes_on_this_machine(run_command):
    result = run_command("doctor", "--json")
    metadata = json.loads(result.out)
    assert (result.code, metadata["numpy"]) == (0, np.__version__)
    assert {check["passed"] for check in metadata["checks"]} == {True}


@pytest.mark.parametrize("mixed", [True, False])
def test_doctor_passes_on_an_emulated_gpu(mixed):
    assert {check.passed for check in check_kernels(create_emulated_backend(mixed))} == {True}


def test_doctor_launches_every_kernel():
    """Except the autotuner's own, since tuning needs results and a dry run has none."""
    with dry_run() as (backend, launches):
        list(check_kernels(backend))
    launched = {launch.name.partition("<")[0] for launch in launches}
    kernels = compiler.parse_kernels().values()
    assert {kernel.name for kernel in kernels if kernel.file != "autotune.cu"} - launched == set()


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_doctor_names_a_wrong_kernel(run_command, monkeypatch, factor):
    def wrong(backend, *args, original=CpuBackend.affine_sample):
        return original(backend, *args) * np.float32(factor)

    monkeypatch.setattr(CpuBackend, "affine_sample", wrong)
    result = run_command("doctor", "--device", "cpu")
    assert (result.code, result.out.count("FAILED")) == (1, 1)
    assert "Wrong results from augmentation;" in result.err
