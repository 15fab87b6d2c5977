"""The tensor: an array on a back end, whose operations are recorded for autograd.

`core` has the class and `apply`. Each other module defines one family of functions, which
`scratchnet` exports and `methods` binds to the class.
"""

import sys
from types import ModuleType

from scratchnet.tensor import creation, methods
from scratchnet.tensor.arguments import Axes, check_boolean
from scratchnet.tensor.conversion import promote_to_float, widen_to_float32
from scratchnet.tensor.core import Operand, Tensor, apply, observing, to_operand, to_python_scalar
from scratchnet.tensor.shape import concatenate

__all__ = [
    "Axes", "Operand", "Tensor", "apply", "check_boolean", "concatenate", "methods", "observing",
    "promote_to_float", "to_operand", "to_python_scalar", "widen_to_float32",
]  # fmt: skip


class _CallablePackage(ModuleType):
    """`scratchnet.tensor` names both this package and the function `creation.tensor`."""

    __call__ = staticmethod(creation.tensor)


sys.modules[__name__].__class__ = _CallablePackage
