"""Data sources whose sampling and augmentation run inside the training step's CUDA graph."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from scratchnet.backends import Array, Backend
from scratchnet.tensor import Tensor


class Loader(ABC):
    """One trainer's epoch state, for a fixed step count and batch size.

    One graph serves all epochs, and it knows arrays only by address. So a loader allocates its
    device arrays once and overwrites them with `backend.copy_from_host`. Rebinding any attribute
    in `start_epoch` causes a new capture.
    """

    owners: Sequence[Any] = ()  # modules and other objects that `load_batch` depends on

    @abstractmethod
    def start_epoch(self, seed: list[int]) -> Iterable[Sequence[Tensor]]:
        """Upload the epoch's state, and return each step's `inputs` for `load_batch`.

        The inputs are empty when all data is on the device. Otherwise they are streamed from the
        host, and a change of their shapes causes a new capture. This must not be a generator
        function, which would defer the upload, but it may return a generator.
        """

    @abstractmethod
    def load_batch(self, step_index: Array, /, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images and targets of step `step_index`, an int32 [1] on the device.

        This is captured: it must not copy to or from the host, or keep state in Python.
        """


class CapturableBatches(ABC):
    """Data that any number of trainers can share, each through a `Loader` of its own.

    A subclass that overrides `draw` is read through `draw`, outside the graph.
    """

    backend: Backend

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of samples in an epoch."""

    @abstractmethod
    def create_loader(self, step_count: int, batch_size: int) -> Loader:
        """Return a new loader for epochs of `step_count` batches of `batch_size`."""

    def draw(self, steps: int, size: int, seed: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `steps` batches of `size` images and targets, which depend on `seed` alone."""
        loader = self.create_loader(steps, size)
        for step_index, inputs in enumerate(loader.start_epoch(seed)):
            yield loader.load_batch(self.backend.asarray(np.array([step_index], np.int32)), *inputs)
