"""Samplers, which give the order of a data set's indices in an epoch."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from scratchnet.random import Generator, get_default_generator


class Sampler[T]:
    """The base class of samplers. A subclass implements `__iter__`, and usually `__len__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} has no `__iter__` method")


def _get_rng(generator: Generator | None) -> "np.random.Generator":
    return (generator or get_default_generator()).get_host_generator()


class SequentialSampler(Sampler[int]):
    """The indices of `data_source` in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class RandomSampler(Sampler[int]):
    """`num_samples` random indices of `data_source`, by default as many as it has samples.

    Without `replacement`, no index repeats until all have been used.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        if not (len(data_source) and len(self) > 0):
            raise ValueError(f"can't draw {len(self)} samples from {len(data_source)}")

    def __len__(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        rng, size = _get_rng(self.generator), len(self.data_source)
        if self.replacement:
            return iter(rng.integers(size, size=len(self)).tolist())
        permutations = [rng.permutation(size) for _ in range(math.ceil(len(self) / size))]
        return iter(np.concatenate(permutations)[: len(self)].tolist())


class SubsetRandomSampler(Sampler[int]):
    """`indices` in a random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        yield from _get_rng(self.generator).permutation(np.asarray(self.indices)).tolist()


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn with a probability in proportion to its `weights`."""

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        self.weights = np.asarray(weights, np.float64)
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        rng, probabilities = _get_rng(self.generator), self.weights / self.weights.sum()
        indices = rng.choice(len(probabilities), len(self), self.replacement, probabilities)
        return iter(indices.tolist())


class BatchSampler(Sampler[list[int]]):
    """Lists of `batch_size` indices from `sampler`. `drop_last` omits a shorter last one."""

    def __init__(self, sampler: Iterable[int], batch_size: int, drop_last: bool) -> None:
        if isinstance(batch_size, bool | None) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, got {batch_size}")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __len__(self) -> int:
        count, remainder = divmod(len(self.sampler), self.batch_size)  # type: ignore[arg-type]
        return count + bool(remainder and not self.drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        for batch in itertools.batched(self.sampler, self.batch_size):
            if len(batch) == self.batch_size or not self.drop_last:
                yield list(batch)
