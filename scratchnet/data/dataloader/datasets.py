"""Map-style data sets, as in `torch.utils.data`: anything with a length and integer indexing."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from scratchnet.random import Generator, get_default_generator
from scratchnet.tensor import Tensor


class Indexable[T](Protocol):
    """What a `DataLoader` needs of a data set. A list qualifies."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> T: ...


class Dataset[T]:
    """The base class of data sets. A subclass implements `__getitem__` and `__len__`."""

    def __getitem__(self, index: int) -> T:
        raise NotImplementedError(f"{type(self).__name__} has no `__getitem__` method")

    def __add__(self: Any, other: Indexable[T]) -> "ConcatDataset[T]":
        return ConcatDataset([self, other])


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is a tuple of row i of each of `tensors`, which may be NumPy arrays."""

    def __init__(self, *tensors: Tensor | np.ndarray) -> None:
        self.tensors = tuple(x if isinstance(x, Tensor) else Tensor(x) for x in tensors)
        if len(set(lengths := [len(tensor) for tensor in self.tensors])) != 1:
            raise ValueError(f"TensorDataset: expected tensors of one length, got {lengths}")

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)


class Subset[T](Dataset[T]):
    """The samples of `dataset` at `indices`, in that order."""

    def __init__(self, dataset: Indexable[T], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> T:
        return self.dataset[int(self.indices[index])]


class ConcatDataset[T](Dataset[T]):
    """The samples of each of `datasets` in turn."""

    def __init__(self, datasets: Iterable[Indexable[T]]) -> None:
        self.datasets = list(datasets)
        self._offsets = [0, *itertools.accumulate(map(len, self.datasets))]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, index: int) -> T:
        index = range(len(self))[index]  # which checks it, and resolves a negative one
        part = bisect.bisect_right(self._offsets, index) - 1
        return self.datasets[part][index - self._offsets[part]]


def random_split[T](
    dataset: Indexable[T], lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[T]]:
    """Split `dataset` at random into disjoint subsets.

    `lengths` are sample counts that sum to its length, or fractions that sum to 1. Fractions are
    rounded down, and the first subsets get one each of the samples that remain.
    """
    total, counts = len(dataset), list(lengths)
    if math.isclose(sum(lengths), 1):
        counts = [math.floor(total * fraction) for fraction in lengths]
        for index in range(total - int(sum(counts))):
            counts[index % len(counts)] += 1
    if sum(counts) != total or any(count < 0 or count % 1 for count in counts):
        raise ValueError(f"random_split: lengths must sum to 1 or to {total}, got {lengths}")
    order = (generator or get_default_generator()).get_host_generator().permutation(total).tolist()
    bounds = itertools.pairwise([0, *itertools.accumulate(map(int, counts))])
    return [Subset(dataset, order[start:stop]) for start, stop in bounds]


def gather_batch(dataset: Any, indices: Sequence[int]) -> list[Tensor] | None:
    """Return the collated samples at `indices` by indexing each tensor once, if `dataset` allows.

    It does if it is a `TensorDataset` or a `Subset` of one, with no `__getitem__` of its own.
    """
    get_item = type(dataset).__getitem__
    if get_item is Subset.__getitem__:
        return gather_batch(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if get_item is TensorDataset.__getitem__:
        return list(dataset[np.array(indices, np.int64)])
    return None
