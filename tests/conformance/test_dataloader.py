"""Data sets and loaders: the same lines on `torch.utils.data` and on `scratchnet.data`."""

import collections

import numpy as np
import pytest

import scratchnet
from scratchnet.data import dataloader

Point = collections.namedtuple("Point", "x y")
SAMPLES = [
    {
        "image": np.full((2, 3), i, np.uint8),
        "label": i,
        "weight": i / 2,
        "name": f"{i}.png",
        "extra": (Point(np.float32(i), i % 2 == 0), [i, -i]),
    }
    for i in range(7)
]


def to_python(value):
    """Replace each tensor by its dtype and values, and each container by its type and items."""
    if hasattr(value, "numpy"):
        return str(value.numpy().dtype), value.tolist()
    if isinstance(value, dict):
        return {key: to_python(item) for key, item in value.items()}
    return (type(value), [*map(to_python, value)]) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize(
    "code",
    [
        "DataLoader(samples)",
        "DataLoader(samples, 3)",
        "DataLoader(pairs, batch_size=3)",
        "DataLoader(pairs, 3, drop_last=True)",
        "DataLoader(pairs, 2, sampler=[5, 0, 5])",
        "DataLoader(pairs, batch_sampler=[[1], [6, 2, 3]])",
        "DataLoader(pairs, batch_sampler=BatchSampler(SequentialSampler(pairs), 4, False))",
        "DataLoader(pairs, 4, collate_fn=lambda batch: batch[::-1])",
        "DataLoader(Subset(pairs, [4, 1, 2]), 2)",
        "DataLoader(pairs + Subset(pairs, []) + Subset(pairs, [0, 3]), 4, sampler=[8, -1, 6, 7])",
        "[len(part) for part in random_split(pairs, [0.5, 0.25, 0.25])]",
        "[len(part) for part in random_split(pairs, [2, 5])]",
    ],
)
def test_batches_match_pytorch(code, torch):
    results = []
    for library, module in (scratchnet, dataloader), (torch, torch.utils.data):
        pairs = module.TensorDataset(library.arange(14.0).reshape(7, 2), library.arange(7))
        loader = eval(code, vars(module) | {"samples": SAMPLES, "pairs": pairs})
        results.append((len(loader), to_python(list(loader))))
    assert results[0] == results[1]
