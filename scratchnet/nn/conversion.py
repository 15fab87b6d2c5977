"""Loading a PyTorch state dict, whose keys and weight layouts differ from ours."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from scratchnet.nn.conv import Conv1d, Conv2d, ConvNorm, ConvTranspose1d, ConvTranspose2d
from scratchnet.nn.dense import Linear
from scratchnet.nn.module import Module
from scratchnet.nn.multihead_attention import MultiheadAttention
from scratchnet.nn.state import IncompatibleKeys, load_tensors
from scratchnet.tensor import Tensor

_CONVOLUTIONS = Conv1d, Conv2d, ConvNorm, ConvTranspose1d, ConvTranspose2d


def load_torch_state_dict(
    model: Module,
    state_dict: Mapping[str, Any],
    strict: bool = True,
    *,
    flattened_channels: Mapping[str, int] | None = None,
) -> IncompatibleKeys:
    """Copy the weights of the same network in PyTorch into `model`, transposing those of layers.

    A parameter or buffer of your own module is copied as it is.

    Args:
        model: The network, with the attribute names that it has in PyTorch.
        state_dict: PyTorch's tensors or NumPy arrays, in PyTorch's layouts and by its keys.
        strict: Whether an unmatched key raises, instead of being returned.
        flattened_channels: For each `Linear` that reads a flattened feature map, by PyTorch's name,
            the map's channel count. Its inputs are ordered by pixel here, and by channel there.

    Raises:
        ValueError: A shape or a key differs, or a `Linear` follows a convolution, has a multiple
            of its channels as inputs, and is not in `flattened_channels`. Nothing has changed.
    """
    arrays = {k: _to_array(x) for k, x in state_dict.items() if "num_batches_tracked" not in k}
    flattened, tensors, channels = dict(flattened_channels or {}), {}, 1
    for key, owner, tensor in _iterate_tensors(model, ""):
        tensors[key] = tensor
        if tensor.ndim < 2 or key not in arrays or arrays[key].ndim != tensor.ndim:
            continue
        if isinstance(owner, (*_CONVOLUTIONS, Linear, MultiheadAttention)):
            arrays[key] = arrays[key].transpose(*range(2, tensor.ndim), 1, 0)
        if isinstance(owner, Linear):
            name, rows = key.rpartition(".")[0], len(arrays[key])
            if name not in flattened and 1 < channels < rows and rows % channels == 0:
                raise ValueError(
                    f"{name} seems to read a flattened feature map, whose order differs: pass "
                    f"flattened_channels={{{name!r}: {channels}}}, or 1 if it does not"
                )
            by_channel = arrays[key].reshape(flattened.pop(name, 1), -1, arrays[key].shape[1])
            arrays[key] = by_channel.transpose(1, 0, 2).reshape(rows, -1)
        is_conv = isinstance(owner, _CONVOLUTIONS)
        channels = getattr(owner, "out_channels", tensor.shape[-1]) if is_conv else 1
    if flattened:
        raise ValueError(f"flattened_channels names {[*flattened]}, which are not loaded Linears")
    return load_tensors(tensors, arrays, strict)


def _iterate_tensors(module: Module, prefix: str) -> Iterator[tuple[str, Module, Tensor]]:
    """Yield PyTorch's key and the owner of each saved tensor, except dropout's random state."""
    for name, member in module._iterate_own_members():
        key = prefix + module._get_torch_name(name)
        if isinstance(member, Module):
            yield from _iterate_tensors(member, f"{key}.")
        elif member.dtype != np.uint32 and name not in module._non_persistent_buffers:
            yield key, module, member


def _to_array(value: Any) -> np.ndarray:
    """Convert an array, or a PyTorch tensor on any device, to a NumPy array."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    value = value.detach().cpu()
    return np.asarray((value.float() if "bfloat16" in str(value.dtype) else value).numpy())
