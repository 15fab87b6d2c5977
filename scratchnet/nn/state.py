"""Loading a state dict into tensors, after checking its names and shapes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from scratchnet.tensor import Tensor

_CONVERSION_HINT = "load PyTorch's weights with `nn.utils.load_torch_state_dict`"


class IncompatibleKeys(NamedTuple):
    """The paths that only the model has, and those that only the state dict has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_tensors(
    tensors: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool = True
) -> IncompatibleKeys:
    """Copy each array or tensor of `state` into the tensor of its name, in place.

    Raises:
        ValueError: A shape differs, or a name differs and `strict` is set. No tensor has changed.
        TypeError: `state` has PyTorch's matrices or kernels. Their axes are in another order,
            which the shape of a square one does not reveal.
    """
    for path, value in state.items():
        if type(value).__module__.partition(".")[0] == "torch" and value.ndim > 1:
            raise TypeError(f"{path} is a torch.Tensor, whose layout differs: {_CONVERSION_HINT}")
    for path in {**tensors, **state}:
        expected, actual = (tuple(x[path].shape) if path in x else None for x in (tensors, state))
        is_shared = expected is not None and actual is not None
        if expected != actual and (strict or is_shared):
            is_permuted = is_shared and sorted(expected or ()) == sorted(actual or ())
            raise ValueError(
                f"{path} has shape {expected} in the model and {actual} in the weights"
                + (f": {_CONVERSION_HINT}" if is_permuted else "")
            )
    for path in tensors.keys() & state.keys():
        tensors[path].version.check_writable()
    for path, tensor in tensors.items():
        if path in state:
            value = state[path].numpy() if isinstance(state[path], Tensor) else state[path]
            tensor.data[...] = tensor.backend.asarray(value, tensor.dtype)
            tensor.increment_version()
    missing_keys = [path for path in tensors if path not in state]
    return IncompatibleKeys(missing_keys, [path for path in state if path not in tensors])
