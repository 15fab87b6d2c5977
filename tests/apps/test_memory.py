"""A batch is checked against the memory of the device that trains, here an emulated GPU."""

import gc
import re
from unittest.mock import Mock

import numpy as np
import pytest

from scratchnet import Tensor, backends, get_backend, models, nn, optim
from scratchnet.errors import TooLargeError
from scratchnet.modelfile import Model
from scratchnet.nn import init
from scratchnet.training import fitting
from scratchnet.training.fitting import check_batch_fits, get_memory_limit
from scratchnet.training.jobs import Executor
from scratchnet.training.trainer import Recipe, Trainer
from scratchnet_apps.detect import config, planning
from scratchnet_apps.signs import genome
from scratchnet_apps.signs.config import PRESETS
from scratchnet_apps.signs.genome import build_network, check_genome_fits
from scratchnet_apps.weather import finetuning
from tests.emulator import compiler, create_emulated_backend
from tests.emulator.memory import budget

MB = 10**6
SIDE, CLASS_COUNT = 128, 3
DRIVER_ERRORS = [
    RuntimeError("cudaErrorMemoryAllocation: out of memory"),
    RuntimeError("CUDA_ERROR_OUT_OF_MEMORY: out of memory"),
]


@pytest.fixture
def open_gpu(monkeypatch):
    """Return an emulated GPU with `byte_count` free bytes, which `--device auto` then opens."""
    open_backend = backends._create_backend

    def open_gpu(byte_count, mixed=True):
        backend = create_emulated_backend(mixed)
        gc.collect()
        monkeypatch.setattr(budget, "capacity", budget.used + byte_count)
        monkeypatch.setattr(
            backends,
            "_create_backend",
            lambda name: backend if name == "auto" else open_backend(name),
        )
        return backend

    return open_gpu


def get_suggested_size(message):
    return int(re.search(r"at most ([\d,]+) fit", str(message))[1].replace(",", ""))


class SignWorkload:
    side, target_shape, loss = genome.IMAGE_SIZE, (CLASS_COUNT,), staticmethod(nn.cross_entropy)

    def __init__(self):
        self.genome = genome.parse_genome(PRESETS["default"].genome)
        self.network = build_network(self.genome, CLASS_COUNT, 0.1, True)

    def check(self, batch_size, backend):
        check_genome_fits(self.genome, CLASS_COUNT, batch_size, get_memory_limit(backend))


class WeatherWorkload:
    side, target_shape, loss = SIDE, (CLASS_COUNT,), staticmethod(nn.cross_entropy)

    def __init__(self):
        self.network = models.build("mpn-cov-resnet18-short", CLASS_COUNT)

    def check(self, batch_size, backend):
        activation_count = finetuning.count_activations(self.network, SIDE, products_only=True)
        parameter_count = self.network.count_parameters()
        check_batch_fits(parameter_count, activation_count, batch_size, get_memory_limit(backend))


class DetectorWorkload:
    side, target_shape = SIDE, (8, 5)

    def __init__(self):
        self.plan = config.PRESETS["default"]
        design = planning.resolve_design(self.plan, None, None)
        anchors = [(8 + index, 8 + index) for index in range(3 * design.scales)]
        self.network = planning.create_network(design, CLASS_COUNT, anchors, None, 0)

    @property
    def loss(self):
        return models.YoloLoss(self.network.priors(SIDE, SIDE), self.plan.objective)

    def check(self, batch_size, backend):
        planning.check_memory(self.network, SIDE, batch_size, backend)


@pytest.mark.parametrize(
    ("workload_class", "megabytes", "mixed"),
    [
        (SignWorkload, 100, True),
        (SignWorkload, 30, False),
        (WeatherWorkload, 280, True),
        (DetectorWorkload, 330, True),
    ],
)
def test_the_suggested_batch_fits_and_the_estimate_is_within_a_factor_of_five(
    workload_class, megabytes, mixed, open_gpu, monkeypatch, caplog
):
    def run_steps(batch_size):
        """Eager, captured and replayed."""
        shapes = (workload.side, workload.side, 3), workload.target_shape
        for _ in range(3):
            arrays = (np.zeros((batch_size, *shape), np.float32) for shape in shapes)
            trainer.step(*(Tensor(array, backend=backend) for array in arrays))

    with init.skip_init():
        workload = workload_class()
    backend = open_gpu(megabytes * MB, mixed)
    with pytest.raises(TooLargeError) as refusal:
        workload.check(10**6, backend)
    suggested_size = get_suggested_size(refusal.value)
    assert suggested_size > 1

    # The dataset's fraction is taken, and kernels are skipped: only the allocations matter.
    monkeypatch.setattr(budget, "capacity", budget.capacity - megabytes * MB // 4)
    monkeypatch.setattr(compiler, "launch", lambda *arguments, **keywords: None)
    network = workload.network.to(backend).train()
    recipe = Recipe(1, optim.Steps(0), suggested_size, "adamw", ema_decay=0.5)
    trainer = Trainer(network, recipe, workload.loss)
    with np.errstate(all="ignore"):
        run_steps(suggested_size)
        assert "Out of memory" not in caplog.text  # which would abandon the capture
        with pytest.raises(MemoryError):
            run_steps(5 * suggested_size)


@pytest.mark.parametrize(
    "command_line",
    [
        "signs train {signs}",
        "signs search {signs}",
        "weather train {signs} --members mpn-cov-resnet18-short --size 96",
        "detect train {streets} --backbone patches --width 0.25",
    ],
)
def test_a_batch_that_exceeds_the_gpus_memory_is_rejected_though_the_host_has_room(
    command_line, run_command, signs, streets, open_gpu, monkeypatch, tmp_path
):
    monkeypatch.setattr(fitting, "get_host_memory", lambda: 2**50)
    open_gpu(400 * MB)
    arguments = [argument.format(signs=signs, streets=streets) for argument in command_line.split()]
    [error] = run_command(*arguments, "--batch-size", 5000, "--out", tmp_path / "run").errors
    assert "A batch of 5,000 images doesn't fit in the memory of cuda:0" in error
    assert 0 < get_suggested_size(error) < 5000
    assert not (tmp_path / "run").exists()


def test_the_hosts_memory_does_not_limit_a_gpu(open_gpu, monkeypatch):
    monkeypatch.setattr(fitting, "get_host_memory", lambda: 50 * MB)
    check_batch_fits(0, MB, 10, get_memory_limit(open_gpu(100 * MB)))
    with pytest.raises(TooLargeError, match="memory of cpu; at most 5 fit"):
        check_batch_fits(0, MB, 10, get_memory_limit(get_backend("cpu")))


def test_other_programs_change_the_suggested_size_but_not_what_is_rejected(open_gpu, monkeypatch):
    backend = open_gpu(100 * MB)

    def get_limit(free_bytes):
        monkeypatch.setattr(backend.xp.cuda.runtime, "memGetInfo", lambda: (free_bytes, 800 * MB))
        return get_memory_limit(backend)

    for free_bytes, remedy in (800 * MB, "most 75 fit"), (320 * MB, "most 30"), (0, "stop any"):
        check_batch_fits(0, MB, 200, get_limit(free_bytes))
        with pytest.raises(TooLargeError, match=remedy):
            check_batch_fits(0, MB, 201, get_limit(free_bytes))
    with pytest.raises(TooLargeError, match="choose a smaller network"):
        check_batch_fits(20 * MB, MB, 1, get_limit(800 * MB))


def test_the_pools_idle_blocks_count_as_free(open_gpu, monkeypatch):
    backend = open_gpu(100 * MB)
    monkeypatch.setattr(backend.xp.get_default_memory_pool(), "free_bytes", lambda: 7 * MB)
    assert backend.get_available_memory() == (107 * MB, budget.capacity)


def test_a_cluster_is_limited_by_its_nodes_and_never_by_the_drivers_gpu(open_gpu):
    backend = open_gpu(10 * MB)
    limit = get_memory_limit(backend, Mock(uses_gpus=False, max_node_bytes=200 * MB))
    with pytest.raises(TooLargeError, match="memory of any node; at most 20 fit"):
        check_batch_fits(0, MB, 21, limit)
    assert get_memory_limit(backend, Mock(uses_gpus=True, max_node_bytes=200 * MB)) is None


def test_a_training_on_a_full_gpu_ends_in_one_line_and_resumes_once_it_is_free(
    run_command, signs, tiny_signs, open_gpu, tmp_path
):
    backend = open_gpu(100 * MB)
    arguments = "signs", "train", signs, "--epochs", 1, "--out", tmp_path
    ballast = backend.xp.empty(100 * MB - 20_000, np.uint8)
    [error] = run_command(*arguments).errors
    assert error.startswith("Error: Out of GPU memory; stop any other program")
    del ballast
    assert run_command(*arguments).code == 0


@pytest.mark.parametrize("error", DRIVER_ERRORS, ids=["runtime", "driver"])
def test_a_failed_allocation_outside_the_pool_is_out_of_memory_too(error, run_command, monkeypatch):
    monkeypatch.setattr(Model, "load", Mock(side_effect=error))
    [line] = run_command("info", "model").errors
    assert line.startswith("Error: Out of GPU memory")
    executor = Executor(get_backend(), lambda backend: None)
    assert executor.run_job(Mock(side_effect=error), Mock()) is None
    with pytest.raises(RuntimeError, match="IllegalAddress"):
        executor.run_job(Mock(side_effect=RuntimeError("cudaErrorIllegalAddress")), Mock())
