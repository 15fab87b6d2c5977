"""Starting or joining Ray without side effects. Only this module uses Ray's private API."""

import logging
import os
import socket
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants, services, worker

from scratchnet.backends import get_backend
from scratchnet.backends.cpu.parallel import get_thread_pool
from scratchnet.errors import InputError
from scratchnet.training.cluster.pool import Cluster
from scratchnet.watcher import Watcher

LOCAL = "local"
CONNECT_TIMEOUT_SECONDS = 5
NO_TPUS = {"TPU": 0}  # otherwise Ray queries a cloud metadata server to detect TPUs


@contextmanager
def connect(address: str, device: str, watcher: Watcher) -> Iterator[Cluster]:
    """Connect to Ray for the duration of the context. See `open_cluster` for the arguments."""
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f"Ray's workers can't use the device {device!r}: choose auto, cpu or cuda. "
            "To give Ray only some GPUs, set CUDA_VISIBLE_DEVICES where it starts."
        )
    if ray.is_initialized():
        raise InputError("This program is connected to Ray already; call ray.shutdown() first.")
    with restrict_to_loopback(), tempfile.TemporaryDirectory() as empty_directory:
        try:
            with chdir(empty_directory):  # workers import from the working directory
                _start_local_cluster(device) if address == LOCAL else _join_cluster(address)
            yield Cluster(ray.nodes(), device, watcher)
        finally:
            ray.shutdown(wait_for_processes=True)


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make nodes that start within the context use only loopback, and silence Ray.

    Ray has no public switch for most of this. By default it finds this machine's address by
    connecting a socket to 8.8.8.8, and listens on every interface. With its dashboard and its usage
    reports both off, it still starts the dashboard's process, which asks three clouds' metadata
    servers where it is. Under `uv run` it uploads the current directory. And it prints the
    cluster's errors on standard output.
    """
    environment = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        patch.object(node.Node, "start_api_server"),
        patch.object(worker, "print_to_stdstream"),
    ):
        yield


def _start_local_cluster(device: str) -> None:
    """Start a one-node cluster with the cores and device type that this process would use."""
    cpus, gpus = get_thread_pool().size, None if get_backend(device).is_accelerator else 0
    try:
        _init_ray(LOCAL, num_cpus=cpus, num_gpus=gpus, resources=NO_TPUS, include_dashboard=False)
    except Exception as error:  # which is the class that Ray raises when it times out
        raise InputError(
            f"Ray didn't start ({_shorten_message(error)}); try again, or leave out --ray"
        ) from error


def _join_cluster(address: str) -> None:
    """Connect to the cluster at `address`. Check it first, since Ray would retry for minutes."""
    _check_listening(address)
    if not services.find_node_ids():
        raise InputError(
            f"{address}: this machine is not a node of a Ray cluster; first run "
            f"ray start --address {address}, with --num-cpus 0 if it should do no training"
        )
    try:
        with patch.object(ray_constants, "NUM_REDIS_GET_RETRIES", 1):
            _init_ray(address)
    except ray.exceptions.AuthenticationError as error:
        raise InputError(
            f"{address}: the cluster and this machine don't have the same token; copy the head's "
            "~/.ray/auth_token here, or set RAY_AUTH_MODE as the cluster has it"
        ) from error
    except (ConnectionError, RuntimeError) as error:
        raise InputError(
            f"{address}: can't join ({_shorten_message(error)}); give the address that "
            "`ray start --head` printed, and use the same Ray and Python on every node"
        ) from error


def _check_listening(address: str) -> None:
    """Raise InputError unless `address` is a HOST:PORT that accepts TCP connections."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port and parts.netloc == address):
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), CONNECT_TIMEOUT_SECONDS).close()
    except ValueError as error:
        raise InputError(f"{address!r} is invalid for --ray; give HOST:PORT or local.") from error
    except OSError as error:
        raise InputError(
            f"{address}: no Ray cluster answers there ({error.strerror or error}); "
            "start one with `ray start --head`, or use --ray local"
        ) from error


def _shorten_message(error: Exception) -> str:
    return textwrap.shorten(str(error), 300)


def _init_ray(address: str, **options: Any) -> None:
    """Call `ray.init` with its logging turned off."""
    ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL, **options)
