"""`DataLoader`, which batches a user's own data set, with the classes of `torch.utils.data`."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from scratchnet.data.dataloader.collation import default_collate
from scratchnet.data.dataloader.datasets import (
    ConcatDataset,
    Dataset,
    Indexable,
    Subset,
    TensorDataset,
    gather_batch,
    random_split,
)
from scratchnet.data.dataloader.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from scratchnet.random import Generator, get_default_generator, use_generator

__all__ = [
    "BatchSampler", "ConcatDataset", "DataLoader", "Dataset", "RandomSampler", "Sampler",
    "SequentialSampler", "Subset", "SubsetRandomSampler", "TensorDataset", "WeightedRandomSampler",
    "default_collate", "random_split",
]  # fmt: skip


class DataLoader[T]:
    """An iterable over the batches of `dataset`. Each iteration is one epoch.

    While a batch loads, scratchnet's default generator is seeded for that batch alone. So the
    batches don't depend on `num_workers`, unless the data set draws from another generator.

    Args:
        dataset: Anything with a length and integer indexing.
        batch_size: Samples in each batch.
        shuffle: Whether each epoch has a new random order.
        sampler: The indices of an epoch, in place of `shuffle`.
        batch_sampler: The list of indices of each batch, in place of the three arguments above.
        num_workers: The number of threads that load batches in advance. They share `dataset`.
        collate_fn: Turns a list of samples into a batch. The default is `default_collate`.
        pin_memory: Changes nothing, since the CUDA back end stages its own uploads.
        drop_last: Whether to omit a last batch that is smaller than `batch_size`.
        generator: The source of each epoch's seed. By default, `manual_seed` seeds it.
        prefetch_factor: The number of batches loaded in advance for each worker, by default 2.
        persistent_workers: Changes nothing, since threads start at once.
    """

    def __init__(
        self,
        dataset: Indexable[T],
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[T]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        *,
        generator: Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        prefetch_factor = 2 if prefetch_factor is None else prefetch_factor
        if num_workers < 0 or prefetch_factor < 1:
            raise ValueError(f"expected {num_workers=} >= 0 and {prefetch_factor=} >= 1")
        if shuffle and sampler is not None:
            raise ValueError("give either shuffle=True or a sampler")
        has_batch_options = batch_size != 1 or shuffle or drop_last or sampler is not None
        if batch_sampler is not None and has_batch_options:
            raise ValueError("a batch_sampler excludes batch_size, shuffle, sampler and drop_last")
        if sampler is None:
            sampler = RandomSampler(dataset) if shuffle else SequentialSampler(dataset)
        if batch_sampler is None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.num_workers, self.prefetch_factor = num_workers, prefetch_factor
        self.collate_fn, self.generator = collate_fn or default_collate, generator

    @property
    def batch_size(self) -> int | None:
        """The samples in a full batch, or None if `batch_sampler` doesn't say."""
        return getattr(self.batch_sampler, "batch_size", None)

    def __len__(self) -> int:
        return len(self.batch_sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        rng = (self.generator or get_default_generator()).get_host_generator()
        return self.iterate_epoch(int(rng.integers(2**63)))

    def iterate_epoch(self, seed: int) -> Iterator[Any]:
        """Yield the batches of the epoch that `seed` determines."""
        tasks = zip(self._sample_indices(seed), itertools.count(seed + 1))
        if not self.num_workers:
            yield from itertools.starmap(self._load_batch, tasks)
            return
        executor = ThreadPoolExecutor(self.num_workers, "DataLoader")
        try:
            futures = (executor.submit(self._load_batch, *task) for task in tasks)
            depth = self.num_workers * self.prefetch_factor
            pending = collections.deque(itertools.islice(futures, depth))
            while pending:
                batch = pending.popleft().result()
                pending.extend(itertools.islice(futures, 1))
                yield batch
        finally:  # also when the caller stops early
            executor.shutdown(wait=False, cancel_futures=True)

    def _sample_indices(self, seed: int) -> Iterator[Sequence[int]]:
        """Yield each batch's indices, with the sampler's random draws seeded by `seed`."""
        generator = Generator().manual_seed(seed)
        with use_generator(generator):
            batches = iter(self.batch_sampler)
        while True:
            with use_generator(generator):  # it must not stay set during a `yield`
                indices = next(batches, None)
            if indices is None:
                return
            yield indices

    def _load_batch(self, indices: Sequence[int], seed: int) -> Any:
        """Return the collated samples at `indices`, with their random draws seeded by `seed`."""
        if self.collate_fn is default_collate and (batch := gather_batch(self.dataset, indices)):
            return batch
        with use_generator(Generator().manual_seed(seed)):
            return self.collate_fn([self.dataset[index] for index in indices])
