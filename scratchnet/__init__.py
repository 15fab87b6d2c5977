"""Deep learning from scratch, on NumPy and CuPy."""

# ruff: noqa: F401, F403, F405
import importlib as _importlib
from math import e, inf, nan, pi
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from scratchnet import cuda, linalg
from scratchnet.autograd import Function as Function
from scratchnet.autograd import enable_grad as enable_grad
from scratchnet.autograd import inference_mode as inference_mode
from scratchnet.autograd import is_grad_enabled as is_grad_enabled
from scratchnet.autograd import no_grad as no_grad
from scratchnet.autograd import set_grad_enabled as set_grad_enabled
from scratchnet.backends import get_backend as get_backend
from scratchnet.gradcheck import gradcheck as gradcheck
from scratchnet.random import *
from scratchnet.tensor import Tensor as Tensor
from scratchnet.tensor import apply as apply
from scratchnet.tensor.activation import *
from scratchnet.tensor.arguments import resolve_device as device
from scratchnet.tensor.conversion import *
from scratchnet.tensor.creation import *
from scratchnet.tensor.dtypes import *
from scratchnet.tensor.indexing import *
from scratchnet.tensor.pointwise import *
from scratchnet.tensor.products import *
from scratchnet.tensor.reductions import *
from scratchnet.tensor.sampling import *
from scratchnet.tensor.shape import *
from scratchnet.tensor.sorting import *
from scratchnet.tensor.statistics import *

# A star import must not shadow `sum`, `float` or `math.exp`. A type checker sees every name.
if not _TYPE_CHECKING:
    __all__ = ["Function", "Tensor", "apply", "concatenate", "get_backend", "gradcheck", "no_grad"]

Size: type = tuple  # the type of `Tensor.shape`


def __getattr__(name: str) -> _Any:
    """Import `nn` or `optim` on first use, as in `sn.nn.Linear`."""
    if name not in ("nn", "optim"):
        raise AttributeError(f"module 'scratchnet' has no attribute {name!r}")
    return _importlib.import_module(f"scratchnet.{name}")
