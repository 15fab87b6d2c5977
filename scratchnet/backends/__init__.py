"""Back ends: array primitives, with no Tensor and no autograd.

`portable` is the reference. It defines every primitive once, for NumPy and CuPy arrays alike.
`cpu` and `cuda` subclass it, and override the primitives that dominate the run time.
"""

import copyreg
import functools
import re
import sys
from importlib.util import find_spec

from scratchnet.backends.portable import Backend
from scratchnet.backends.types import Array, Shape, Window
from scratchnet.errors import InputError

__all__ = ["Array", "Backend", "Shape", "Window", "get_backend"]


def get_backend(device: str = "cpu") -> Backend:
    """Return the back end of `device`, which is the same object on every call.

    Args:
        device: `cpu`, `cuda`, `cuda:N`, `portable`, or `auto`: a GPU if one works, else the CPU.

    Raises:
        InputError: If `device` is unknown, or is a GPU that can't be used.
    """
    backend = _create_backend(device)
    # A model that is sent to another process is on the device of the same name there.
    copyreg.pickle(type(backend), lambda instance: (get_backend, (instance.name,)))
    return backend


@functools.cache  # one object for each device, since tensors compare back ends by identity
def _create_backend(device: str) -> Backend:
    if device == "auto":
        try:  # the CUDA modules are slow to import
            return get_backend("cuda" if "cupy" in sys.modules or find_spec("cupy") else "cpu")
        except InputError:
            return get_backend("cpu")
    if device == "cuda":
        return get_backend("cuda:0")
    if device == "portable":
        return Backend()
    if device == "cpu":
        from scratchnet.backends.cpu import CpuBackend

        return CpuBackend()
    if match := re.fullmatch(r"cuda:(\d+)", device):
        from scratchnet.backends.cuda import CudaBackend

        return CudaBackend(int(match[1]))
    raise InputError(f"There is no device {device!r}: choose auto, cpu, cuda or cuda:N.")
