"""The state of random number generation, which `manual_seed` resets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

import numpy as np

from scratchnet.backends import Array, Backend

__all__ = ["Generator", "initial_seed", "manual_seed"]


class Generator:
    """A stream of random numbers, seeded by the operating system until `manual_seed`.

    It serves every device, so `device` changes nothing. Each device has its own draw counter, and
    draws the same numbers from the same seed.
    """

    def __init__(self, device: Backend | str = "cpu") -> None:
        self._rng_states: dict[Backend, Array] = {}
        self.manual_seed(int.from_bytes(os.urandom(8)))

    def manual_seed(self, seed: int) -> Self:
        """Restart from `seed`, and return this generator."""
        self._seed = int(seed) % 2**64
        self._host_generator: np.random.Generator | None = None
        for backend, rng_state in self._rng_states.items():  # in place, since graphs hold them
            backend.copy_from_host(rng_state, self._create_rng_state())
        return self

    def initial_seed(self) -> int:
        """Return the seed."""
        return self._seed

    def get_host_generator(self) -> "np.random.Generator":
        """Return the NumPy generator for draws on the host, such as initial weights."""
        self._host_generator = self._host_generator or np.random.default_rng(self._seed)
        return self._host_generator

    def get_rng_state(self, backend: Backend) -> Array:
        """Return the uint32 [seed, counter] on `backend`, which each draw advances in place."""
        if backend not in self._rng_states:
            self._rng_states[backend] = backend.create_constant(self._create_rng_state())
        return self._rng_states[backend]

    def _create_rng_state(self) -> np.ndarray:
        key = np.random.SeedSequence(self._seed).generate_state(1)[0]
        return np.array([key, 0], np.uint32)


default_generator = Generator()
_override: ContextVar[Generator | None] = ContextVar("generator_override", default=None)


def get_default_generator() -> Generator:
    """Return the generator that a draw uses if it is given none."""
    return _override.get() or default_generator


@contextmanager
def use_generator(generator: Generator) -> Iterator[None]:
    """Make `generator` the default within the block, in this thread only."""
    token = _override.set(generator)
    try:
        yield
    finally:
        _override.reset(token)


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, which random tensors and new layers use, and return it."""
    return get_default_generator().manual_seed(seed)


def initial_seed() -> int:
    """Return the seed of the default generator."""
    return get_default_generator().initial_seed()


def get_generator() -> "np.random.Generator":
    """Return the default generator's NumPy generator. `manual_seed` replaces it."""
    return get_default_generator().get_host_generator()


def get_rng_state(backend: Backend) -> Array:
    """Return the default generator's uint32 [seed, counter] on `backend`."""
    return get_default_generator().get_rng_state(backend)
