"""Running jobs on a Ray cluster. Ray is imported only when a cluster is opened."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from scratchnet.extras import require_extra
from scratchnet.watcher import SILENT, Watcher

if TYPE_CHECKING:
    from scratchnet.training.cluster.pool import Cluster


def open_cluster(
    address: str | None, device: str = "auto", watcher: Watcher = SILENT
) -> AbstractContextManager["Cluster | None"]:
    """Return a context manager that connects to Ray, and disconnects on exit.

    Args:
        address: `HOST:PORT` joins a cluster, and `local` starts one. With None, the context
            manager yields None.
        device: The workers' device: `cpu`, `cuda`, or `auto` for the cluster's GPUs if it has any.
        watcher: Is told when workers are lost or unavailable.
    """
    if address is None:
        return nullcontext()
    with require_extra("ray", "--ray, which runs on Python 3.14 but not on 3.15,"):
        from scratchnet.training.cluster.connection import connect
    return connect(address, device, watcher)
