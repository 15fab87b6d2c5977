import numpy as np
import pytest

from scratchnet.backends.cuda import compiler
from tests.emulator import nvrtc


@pytest.fixture
def compiled_instances(monkeypatch):
    """The kernel instances that NVRTC has been asked for."""
    instances, compile_program = [], compiler.compile_program

    def record_instance(api, source, instance, target):
        instances.append(instance)
        return compile_program(api, source, instance, target)

    monkeypatch.setattr(compiler, "compile_program", record_instance)
    return instances


def upsample_ones(gpu):
    y = gpu.upsample(gpu.asarray(np.ones((1, 1, 1, 8), np.float16)), 2)
    assert gpu.to_host(y).sum() == 32


def test_only_the_instances_that_run_are_compiled_and_only_once(
    create_gpu, compiled_instances, tmp_path
):
    for _ in range(2):
        upsample_ones(create_gpu(cache_directory=tmp_path))
    assert (
        len(compiled_instances) == 2 and compiled_instances[1] == "upsample<Half, 8>"
    )  # after the test kernel


@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b[100:]])
def test_a_corrupt_cache_is_rebuilt(create_gpu, compiled_instances, tmp_path, corrupt):
    create_gpu(cache_directory=tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    for _ in range(2):
        create_gpu(cache_directory=tmp_path)
    assert len(compiled_instances) == 2


def test_kernels_run_where_the_cache_cannot_be_written(create_gpu, tmp_path):
    (tmp_path / "file").touch()
    upsample_ones(create_gpu(cache_directory=tmp_path / "file" / "cache"))


@pytest.mark.parametrize(
    ("architecture", "expected"), [(86, "sm_86"), (90, "sm_90a"), (130, "compute_120")]
)
def test_a_gpu_newer_than_nvrtc_gets_ptx(architecture, expected):
    assert compiler.select_target(nvrtc.API, architecture) == expected
