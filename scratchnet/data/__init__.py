"""Data sets for classification and detection: discovery, decoding, splitting and batching.

A classification data set reaches the trainer in four steps:

1. `dataset.read_catalog` lists the images and their labels, in the layout that `discovery` finds.
2. `dataset.decode_images` decodes them, with `images`, into memory or a `cache` file.
3. `splits.load_training_data` holds out whole groups (`grouping`, `sampling`), and records the
   `fingerprints` by which the model later recognizes its training images.
4. `batches.ImageBatches` shuffles and augments them.

A detection data set is read by `frames`, and split by the same code as in step 3.

A user's own data set goes through `DataLoader`, whose names this package exports.

This module has the switch for the reading and splitting rules of version 0.1.0. A run stores a
digest of its images, labels and split, and resumes only on that digest. Where the current rules
treat the same files differently, `use_legacy_rules` reproduces the data of such a run.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scratchnet.data.dataloader import *  # noqa: F403

_IS_LEGACY = ContextVar("is_legacy", default=False)


def __getattr__(name: str) -> Any:
    """Import `dataloader` on first use, since a prediction doesn't need it."""
    if not (name[0].isupper() or name in ("default_collate", "random_split")):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("scratchnet.data.dataloader"), name)


def is_legacy() -> bool:
    """Return whether the caller is within `use_legacy_rules`."""
    return _IS_LEGACY.get()


@contextmanager
def use_legacy_rules() -> Iterator[None]:
    """Read and split data sets as version 0.1.0 did, within the block."""
    token = _IS_LEGACY.set(True)
    try:
        yield
    finally:
        _IS_LEGACY.reset(token)
