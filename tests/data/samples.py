"""Tiny classification data sets, and access to the real ones."""

import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


def write_images(root, *paths):
    """Write 8×8 noise that depends on the path, so that no two images are alike."""
    for path in paths:
        rng = np.random.default_rng(zlib.crc32(path.encode()))
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(root / path)


def make_track_paths(directory, tracks, frames=3):
    return [f"{directory}/{t:05d}_{f:05d}.png" for t in tracks for f in range(frames)]


def list_entries(catalog):
    return [(entry.path, entry.key, entry.split) for entry in catalog.entries]


def get_shared_data(name):
    directory = Path(__file__).resolve().parents[3] / "shared" / "data" / name
    if not directory.is_dir():
        pytest.skip(f"needs the real data in ../shared/data/{name}")
    return directory
