"""The queries of `torch.cuda` that choose and wait for a device. `backends.cuda` runs on it."""

from scratchnet.backends import Backend, get_backend


def is_available() -> bool:
    """Return whether a GPU works."""
    return get_backend("auto").type == "cuda"


def synchronize(device: Backend | str = "cuda") -> None:
    """Wait until the work that this thread has queued on `device` is done."""
    (get_backend(device) if isinstance(device, str) else device).synchronize()
