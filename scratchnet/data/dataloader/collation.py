"""Collation: a list of samples to one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from scratchnet.tensor import Tensor
from scratchnet.tensor.shape import stack


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack the samples in `batch` along a new first axis, field by field.

    Tensors, arrays and numbers become tensors; as in PyTorch, Python's floats become float64.
    Dicts and named tuples keep their form, other sequences become lists, and strings are left.
    """
    first = batch[0]
    if isinstance(first, (str, bytes)):
        return batch
    if isinstance(first, (Tensor, np.ndarray)):
        if len(shapes := {getattr(sample, "shape", ()) for sample in batch}) > 1:
            raise ValueError(
                f"can't stack samples of shapes {sorted(shapes)}: resize them, or pass a collate_fn"
            )
        if isinstance(first, Tensor):
            return _stack_tensors(batch)
    if isinstance(first, (np.ndarray, np.generic, int, float)):
        if (array := np.array(batch)).dtype.kind not in "biuf":
            raise TypeError(f"can't collate values of dtype {array.dtype}")
        return Tensor(array)
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, Sequence):
        if len(lengths := {len(sample) for sample in batch}) > 1:
            raise ValueError(
                f"can't collate samples of lengths {sorted(lengths)}: pass a collate_fn"
            )
        fields = [default_collate(field) for field in zip(*batch, strict=True)]
        return first._make(fields) if hasattr(first, "_make") else fields
    raise TypeError(
        f"can't collate a {type(first).__name__}: return an array, or pass a collate_fn"
    )


def _stack_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Return `stack(tensors)`, in one call on the arrays if no gradient is needed."""
    if any(tensor.requires_grad for tensor in tensors):
        return stack(tensors)
    backend = tensors[0].backend
    flat = backend.flatten_arrays([tensor.data for tensor in tensors])
    return Tensor(flat.reshape(len(tensors), *tensors[0].shape), backend=backend)
