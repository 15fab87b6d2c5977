from dataclasses import replace

import numpy as np
import pytest

from scratchnet import get_backend
from scratchnet.backends.cuda import device, launcher
from scratchnet.data.augment import Augmentation
from scratchnet.data.batches import NO_CLASS, ImageBatches
from scratchnet.data.cache import PixelFile
from tests.backends.cuda.reference import PORTABLE

FULL_AUGMENTATION = Augmentation(
    2, 30, 0.3, 0.1, 0.1, 0.2, 0.9, 0.2, 0.7, 0.7, 0.7, 0.7, window=(0.6, 1), mirror=True
)
LABELS = np.array([2, 0, NO_CLASS, 1, 1])
TOLERANCE = 1e-4  # float32 coordinates are off by about 1e-5, and the color gains multiply that


def create_pixels(side):
    return np.random.default_rng(0).integers(0, 256, (len(LABELS), side, side, 3), np.uint8)


def draw_epoch(backend, pixels, batch_size, side=None, augmentation=FULL_AUGMENTATION, classes=3):
    batches = ImageBatches(pixels, LABELS, classes, backend, augmentation, 0.1, 0.2, side=side)
    pairs = [(x.numpy(), y.numpy()) for x, y in batches.draw(2, batch_size, [3])]
    return [np.stack(arrays) for arrays in zip(*pairs, strict=True)]


@pytest.mark.parametrize(
    ("batch_size", "stored_side", "side"),
    [(3, 1, 1), (1, 7, 7), (9, 2, 2), (11, 13, 13), (8, 32, 32), (3, 20, 33), (2, 80, 67)],
)
def test_both_devices_draw_the_same_batches(gpu, batch_size, stored_side, side):
    pixels = create_pixels(stored_side)
    images, targets = draw_epoch(gpu, pixels, batch_size, side)
    for reference in PORTABLE, get_backend("cpu"):
        expected_images, expected_targets = draw_epoch(reference, pixels, batch_size, side)
        np.testing.assert_allclose(images, expected_images, rtol=0, atol=TOLERANCE)
        assert np.array_equal(targets, expected_targets)


def test_a_window_whose_margin_is_an_integer_has_the_same_corners(gpu):
    augmentation = Augmentation(window=(0.6, 0.6))  # 10 * float32(0.6) is not 6
    images, expected = (
        draw_epoch(backend, create_pixels(10), 12, 6, augmentation)[0]
        for backend in (gpu, PORTABLE)
    )
    np.testing.assert_allclose(images, expected, rtol=0, atol=TOLERANCE)


def test_targets_may_have_more_classes_than_a_block_has_threads(gpu):
    targets, expected = (
        draw_epoch(backend, create_pixels(2), 3, classes=1100)[1] for backend in (gpu, PORTABLE)
    )
    assert np.array_equal(targets, expected)


@pytest.mark.parametrize("is_file", [False, True])
def test_streamed_images_give_the_bits_of_resident_ones(gpu, monkeypatch, is_file):
    pixels = array = create_pixels(9)
    if is_file:
        pixels = PixelFile(len(array), 9)
        for index, image in enumerate(array):
            pixels[index] = image
    monkeypatch.setattr(device, "UPLOAD_CHUNK_BYTES", 2 * array[0].nbytes)
    assert np.array_equal(gpu.store_dataset(pixels).get(), array)
    resident = draw_epoch(gpu, pixels, 6)
    monkeypatch.setattr(device, "MAX_DATASET_FRACTION", 0)
    assert gpu.store_dataset(pixels) is pixels
    assert all(map(np.array_equal, draw_epoch(gpu, pixels, 6), resident))


def test_a_data_set_may_exceed_the_launchers_element_limit(gpu, monkeypatch):
    pixels, augmentation = create_pixels(9), replace(FULL_AUGMENTATION, crop=0)
    expected = draw_epoch(gpu, pixels, 2, augmentation=augmentation)
    monkeypatch.setattr(launcher, "MAX_ELEMENT_COUNT", pixels.size // 2)
    assert all(map(np.array_equal, draw_epoch(gpu, pixels, 2, augmentation=augmentation), expected))


@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (3, 7, 5, 3), (2, 32, 32, 3)])
def test_zooming_matches_the_portable_primitive(gpu, rng, shape):
    pixels, zooms = rng.integers(0, 256, shape, np.uint8), (0.9, 1, 1.22)
    zoomed = gpu.to_host(gpu.zoom_images(gpu.asarray(pixels), zooms))
    np.testing.assert_allclose(zoomed, PORTABLE.zoom_images(pixels, zooms), rtol=0, atol=1e-5)
    assert np.array_equal(zoomed[len(pixels) : 2 * len(pixels)], pixels * np.float32(1 / 255))
