"""`--ray`, on a real cluster of two nodes that use only the loopback interface."""

import heapq
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from scratchnet.errors import InputError
from scratchnet.training.cluster import open_cluster
from scratchnet.training.trainer import DivergenceError
from scratchnet.watcher import SILENT
from scratchnet_apps.demo.synthetic import write_weather_dataset
from scratchnet_apps.signs import architecture_search, config
from scratchnet_apps.signs.architecture_search import estimate_speedup, scale_to_budget, search
from scratchnet_apps.signs.evolution import sample_genomes
from scratchnet_apps.signs.genome import estimate_image_cost
from scratchnet_apps.weather import finetuning
from scratchnet_apps.weather.training import train
from tests.apps import cluster_jobs
from tests.apps.conftest import SEARCH, TRAINING
from tests.apps.weather import tiny as weather
from tests.apps.weather.test_training import RecordingWatcher

SMALL_SEARCH = "--budget 5e11 --max-parameters 20000 --population 2 --generations 1 --batch-size 8"


@pytest.fixture(scope="module")
def ray():
    """Ray, with its own token, and a directory whose path is short enough for a Unix socket."""
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", directory)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        module = pytest.importorskip("ray", reason="needs the extra `ray`")
        # Where no bytecode is kept, each of Ray's many processes would compile all of it again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        subprocess.run([sys.executable, "-c", "import ray"], check=True)
        yield module


@pytest.fixture(scope="module")
def shadow_directory(tmp_path_factory):
    """A directory that comes first on the workers' import path."""
    return tmp_path_factory.mktemp("shadow_directory")


@pytest.fixture(scope="module")
def nodes(ray, shadow_directory):
    """A cluster of two nodes with one core each."""
    from ray.cluster_utils import Cluster

    from scratchnet.training.cluster.connection import NO_TPUS, restrict_to_loopback

    def add_node():
        with restrict_to_loopback(), pytest.MonkeyPatch.context() as patch:
            paths = f"{shadow_directory}{os.pathsep}{Path(__file__).parents[2]}"
            patch.setenv("PYTHONPATH", paths, prepend=os.pathsep)
            return cluster.add_node(include_dashboard=False, resources=NO_TPUS)

    cluster = Cluster()
    try:
        add_node(), add_node()
        cluster.replace_node = lambda node: (cluster.remove_node(node), add_node())
        yield cluster
    finally:
        cluster.shutdown()


def test_a_search_gives_the_bytes_of_a_local_one_though_a_worker_is_killed(
    nodes, signs, tmp_path, read_files, tiny_signs, monkeypatch
):
    preset = replace(SEARCH, population=4, training=replace(TRAINING, negative_fraction=0))
    monkeypatch.setitem(config.SEARCH_PRESETS, "default", preset)
    monkeypatch.setattr(architecture_search, "MIN_TRIAL_STEPS", 4)
    expected = search(signs, tmp_path / "local", budget=1e12)

    injector = cluster_jobs.FaultInjector(
        architecture_search.SignTrainingData, tmp_path / "killed", 26, os.getpid()
    )
    monkeypatch.setattr(architecture_search, "SignTrainingData", injector)
    listener = RecordingWatcher()
    actual = search(signs, tmp_path / "cluster", budget=1e12, ray=nodes.address, watcher=listener)
    assert "Ray: 2 worker(s), each with 1 core(s)" in listener.notes
    assert sum(note.startswith("A worker was lost") for note in listener.notes) == 1
    assert (actual, actual.generations) == (expected, 2)
    assert read_files(tmp_path / "cluster") == read_files(tmp_path / "local")


def test_throughput_is_measured_on_every_worker(nodes, signs, tmp_path, tiny_signs, monkeypatch):
    worker_counts = []
    monkeypatch.setattr(
        architecture_search,
        "estimate_speedup",
        lambda search, worker_count: worker_counts.append(worker_count) or 1,
    )
    result = search(signs, tmp_path, minutes=0.002, generations=1, ray=nodes.address)
    assert worker_counts == [2] and result.budget > 0


@pytest.mark.parametrize("worker_count", [1, 2, 4, 8, 50])
def test_the_estimated_speedup_matches_simulated_successive_halving(worker_count, rng):
    preset = scale_to_budget(replace(config.SEARCH_PRESETS["default"], budget=10**14), 35_000, 43)
    costs = [
        estimate_image_cost(genome, 43) for genome in sample_genomes(100, preset.space, 43, rng)
    ]
    serial_time = parallel_time = 0
    for trial_count, duration in [(8, 1), (4, 2), (2, 4)] * 200:
        end_times, trial_costs = [0] * worker_count, duration * rng.choice(costs, trial_count)
        for cost in trial_costs:
            heapq.heapreplace(end_times, end_times[0] + cost)
        serial_time += np.sum(trial_costs)
        parallel_time += max(end_times)
    expected = serial_time / parallel_time
    assert estimate_speedup(preset, worker_count) == pytest.approx(expected, rel=0.1)


def test_a_pool_relays_events_results_and_errors_and_fails_a_job_that_always_kills_it(nodes):
    def record_event(job, *event):
        events.append((job, *event))

    events, listener = [], RecordingWatcher()
    with (
        open_cluster(nodes.address, watcher=listener) as cluster,
        cluster.crew(1, cluster_jobs.describe_backend) as pool,
    ):
        failing_jobs = cluster_jobs.raise_memory_error, cluster_jobs.raise_divergence
        results = pool.run([cluster_jobs.emit_event, *failing_jobs], record_event)
        assert next(results).metrics == {"shared": "1 thread(s)"}
        assert events == [(cluster_jobs.emit_event, "event", 1)]
        assert next(results) is None
        with pytest.raises(DivergenceError):
            next(results)
        with pytest.raises(RuntimeError, match=r"(?s)in divide_by_zero.*ZeroDivisionError"):
            next(pool.run([cluster_jobs.divide_by_zero], record_event))
        with pytest.raises(InputError, match=r"kill_worker.* lost its worker 3 times"):
            next(pool.run([cluster_jobs.kill_worker], record_event))
    assert len(listener.notes) == 2


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "has another version of scratchnet"),
        ("raise ModuleNotFoundError('none')", "can't import scratchnet (none)"),
    ],
)
def test_a_node_with_missing_or_different_source_is_named(nodes, shadow_directory, source, cause):
    (package := shadow_directory / "scratchnet").mkdir()
    (package / "__init__.py").write_text(source)
    try:
        with (
            pytest.raises(InputError) as caught,
            open_cluster(nodes.address) as cluster,
            cluster.crew(1, cluster_jobs.describe_backend) as pool,
        ):
            next(pool.run([cluster_jobs.emit_event], print))
    finally:
        package.rename(shadow_directory / secrets.token_hex())
    assert f"{socket.gethostname()} {cause}" in str(caught.value)


def test_members_give_the_bytes_of_a_local_run_though_a_node_is_killed(
    nodes, tmp_path, read_files, monkeypatch
):
    from scratchnet.training.cluster import pool

    weather.shrink_weather_presets(monkeypatch)
    monkeypatch.setattr(pool, "CHUNK_BYTES", 1 << 20)
    write_weather_dataset(roads := tmp_path / "roads", dict.fromkeys(["fog", "sun"], 10))
    options = {"weights": weather.RANDOM_WEIGHTS, "epochs": 6}
    train(roads, tmp_path / "local", **options)
    with pytest.raises(KeyboardInterrupt):  # a run that starts without Ray resumes with it
        train(roads, tmp_path / "cluster", **options, watcher=RecordingWatcher("Epoch"))

    [node] = nodes.worker_nodes
    raylet = node.all_processes["raylet"][0].process.pid
    injector = cluster_jobs.FaultInjector(
        cluster_jobs.create_fine_tune_context, tmp_path / "killed", 8, os.getpid(), raylet
    )
    monkeypatch.setattr(finetuning, "FineTuneContext", injector)
    listener = RecordingWatcher()
    try:
        train(roads, tmp_path / "cluster", **options, ray=nodes.address, watcher=listener)
    finally:
        nodes.replace_node(node)
    assert "resnet18: Resuming after epoch 1" in listener.notes
    assert sum(note.startswith("A worker was lost") for note in listener.notes) == 1
    assert read_files(tmp_path / "cluster") == read_files(tmp_path / "local")


@pytest.mark.skipif(sys.platform != "linux", reason="lists other processes' sockets")
def test_a_local_cluster_uses_only_loopback_and_leaves_no_process_after_ctrl_c(
    ray, signs, tmp_path, run_command
):
    import psutil  # Ray brings it

    arguments = "signs", "search", signs, "--out", tmp_path, *SMALL_SEARCH.split()
    arguments += ("--generations=2",)
    ray_options = "--json", "--device=cpu", "--ray=local"
    with subprocess.Popen(
        [sys.executable, "-m", "scratchnet_apps", *arguments, *ray_options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A suite that was started in the background ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as driver:
        try:
            next(line for line in driver.stderr if line.startswith("Generation 1"))
            driver.send_signal(signal.SIGSTOP)  # so that it can't finish meanwhile
            children = psutil.Process(driver.pid).children(recursive=True)
            names = " ".join(argument for process in children for argument in process.cmdline()[:3])
            processes = psutil.Process(driver.pid), *children
            sockets = [item for process in processes for item in process.net_connections()]
        finally:
            os.killpg(driver.pid, signal.SIGINT)
            driver.send_signal(signal.SIGCONT)
        out, err = driver.communicate()
    assert "gcs_server" in names and "ray::Worker" in names and "dashboard.py" not in names
    assert sum(item.status == psutil.CONN_LISTEN for item in sockets) >= 4
    hosts = {end.ip for item in sockets for end in (item.laddr, item.raddr) if end}
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert (driver.returncode, out, err.split()[0]) == (130, "", "Interrupted.")
    survivors = psutil.wait_procs(children, timeout=30)[1]
    assert [process for process in survivors if process.status() != psutil.STATUS_ZOMBIE] == []
    assert "Resuming after" in run_command(*arguments).err


def test_without_the_option_ray_is_never_imported(ray, signs, tmp_path):
    script = f"""
import sys
from scratchnet_apps.cli import scratchnet
import scratchnet_apps.weather.training
scratchnet([*sys.argv[1:], *{SMALL_SEARCH.split()}], standalone_mode=False)
sys.exit("ray" in sys.modules)
"""
    subprocess.run(
        [sys.executable, "-c", script, "signs", "search", signs, "--out", tmp_path], check=True
    )


@pytest.fixture
def get_error_line(run_command, signs, tmp_path):
    def get_error_line(*arguments, job="signs search"):
        (line,) = run_command(*job.split(), signs, "--out", tmp_path / "run", *arguments).errors
        assert not (tmp_path / "run").exists()
        return line

    return get_error_line


@pytest.mark.parametrize("job", ["signs search", "weather train"])
def test_an_address_where_nothing_listens_is_refused(ray, get_error_line, job):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"{address}: no Ray cluster answers" in get_error_line("--ray", address, job=job)


@pytest.mark.parametrize("address", ["", "localhost", "localhost:x", "ray://localhost:1"])
def test_a_malformed_address_is_refused(ray, get_error_line, address):
    assert "give HOST:PORT or local" in get_error_line("--ray", address)


def test_a_device_that_workers_cannot_have_is_refused(nodes, get_error_line):
    assert "has no GPU" in get_error_line("--ray", nodes.address, "--device", "cuda")
    assert "CUDA_VISIBLE_DEVICES" in get_error_line("--ray", nodes.address, "--device", "cuda:1")


def test_without_ray_the_error_names_the_extra_and_its_python(get_error_line, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "scratchnet.training.cluster.connection", raising=False)
    line = get_error_line("--ray", "local")
    assert "Python 3.14" in line and "pip install 'ray~=" in line


@pytest.mark.parametrize(
    ("device", "job_count", "worker_count", "core_count", "gpu_count"),
    [
        ("auto", 8, 2, 1, 1),
        ("cuda", 1, 1, 1, 1),
        ("cpu", 1, 1, 16, 0),
        ("cpu", 3, 3, 6, 0),
        ("cpu", 8, 8, 2, 0),
        ("cpu", 100, 22, 1, 0),
    ],
)
def test_workers_get_one_gpu_each_or_equal_numbers_of_cores(
    ray, device, job_count, worker_count, core_count, gpu_count
):
    from scratchnet.training.cluster.pool import Cluster

    node_resources = {"CPU": 16}, {"CPU": 6, "GPU": 2}, {"GPU": 1}
    nodes = [{"Alive": True, "Resources": resources} for resources in node_resources]
    nodes.append({"Alive": False, "Resources": {"CPU": 64, "GPU": 8}})
    allocation = Cluster(nodes, device, SILENT).allocate_workers(job_count)
    assert allocation == (worker_count, (core_count, gpu_count))
