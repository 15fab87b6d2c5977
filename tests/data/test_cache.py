import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from scratchnet import get_backend
from scratchnet.data.augment import Augmentation
from scratchnet.data.batches import ImageBatches
from scratchnet.data.cache import PixelFile
from scratchnet.data.dataset import read_catalog
from scratchnet.data.splits import load_training_data
from scratchnet.errors import InputError
from tests.data.samples import write_images


@pytest.fixture
def array_and_file(rng):
    array, file = rng.integers(256, size=(7, 5, 5, 3), dtype=np.uint8), PixelFile(7, 5)
    for index in rng.permutation(7):
        file[index] = array[index]
    return array, file


@pytest.mark.parametrize("index", [3, -1, slice(2, 99), slice(0), [5, 0, 5], np.arange(7) % 2 == 0])
def test_a_pixel_file_is_indexed_like_an_array(array_and_file, index):
    array, file = array_and_file
    np.testing.assert_array_equal(file[index], array[index], strict=True)


def test_a_nested_subset_keeps_the_file_open(rng):
    file = PixelFile(4, 2)
    for index in range(4):
        file[index] = np.full((2, 2, 3), index, np.uint8)
    file = file.subset(np.array([3, 1, 2])).subset(np.array([2, 0]))
    assert ([image.max() for image in file], file.shape) == ([2, 3], (2, 2, 2, 3))


def test_batches_from_a_file_are_those_from_an_array(array_and_file, backend):
    augmentation = Augmentation(crop=1, window=(0.5, 1), mirror=True)
    sources = (
        ImageBatches(pixels, np.arange(7), 7, backend, augmentation, side=4)
        for pixels in array_and_file
    )
    for expected, actual in zip(*(batches.draw(3, 4, [0]) for batches in sources), strict=True):
        assert all(map(np.array_equal, actual, expected))


def test_data_on_disk_is_split_alike_and_takes_no_memory(tmp_path):
    write_images(tmp_path, *[f"{name}/{i}.png" for name in "ab" for i in range(400)])
    catalog = read_catalog(tmp_path)
    tracemalloc.start()
    on_disk = load_training_data(catalog, 128, on_disk=True)
    batches = ImageBatches(
        on_disk.train.pixels, on_disk.train.labels, 2, get_backend(), Augmentation()
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert on_disk.digest == load_training_data(catalog, 128).digest
    assert peak < 0.5 * len(batches) * 128 * 128 * 3


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_temporary_directory_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(InputError, match=r"No space left.*set TMPDIR"):
        PixelFile(1, 2)[0] = np.zeros((2, 2, 3), np.uint8)


def test_threads_report_every_unreadable_file_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("scratchnet.data.images.MIN_THREADED_BYTES", 0)
    write_images(tmp_path, *[f"{name}/{i}.png" for name in "ab" for i in range(3)])
    for name in "a/1.png", "b/2.png":
        (tmp_path / name).write_text("not an image")
    with pytest.raises(InputError) as raised:
        load_training_data(read_catalog(tmp_path), 128, on_disk=True)
    assert [fault.partition(":")[0][-7:] for fault in raised.value.faults] == ["a/1.png", "b/2.png"]
