import numpy as np
import pytest
from PIL import Image

from scratchnet import get_backend
from scratchnet.data.boxes import Boxes
from scratchnet.data.frames import Frame
from scratchnet.detection.mosaic import (
    ImagePyramidCache,
    MosaicConfig,
    MosaicLoader,
    compute_box_sizes,
)
from scratchnet.detection.tiling import TilingConfig
from scratchnet.watcher import SILENT

CONFIG = MosaicConfig(mosaic_fraction=0.5, zoom=0.4, stretch=0.2, object_fraction=0.7)


def create_batches(directory, size, targets, tiling, config=CONFIG):
    """Return a loader of one black frame, in which a box of class k is 255 in channel k."""
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for (left, top, right, bottom), label in zip(
        targets.xyxy.astype(int), targets.labels, strict=True
    ):
        pixels[top:bottom, left:right, label] = 255
    Image.fromarray(pixels).save(directory / "a.png")
    pyramid = ImagePyramidCache(directory, [Frame("a.png", size, targets, "train")], tiling, SILENT)
    return MosaicLoader(pyramid, config, tiling.size[0], 1, get_backend())


@pytest.mark.parametrize(
    "tiling",
    [
        TilingConfig((96, 96), scale=0.3),
        TilingConfig((96, 96), scale=1),
        TilingConfig((96, 96), "stretch"),
    ],
)
def test_each_target_covers_its_object_after_augmentation(tiling, tmp_path):
    targets = Boxes.of([[20, 30, 70, 90], [200, 100, 260, 140], [100, 10, 130, 190]], [0, 1, 2])
    checked_count = 0
    for images, rows in create_batches(tmp_path, (320, 200), targets, tiling).draw(20, 4, [0]):
        for image, image_rows in zip(images.numpy(), rows.numpy(), strict=True):
            for *corners, label in image_rows[image_rows[:, 4] >= 0]:
                left, top, right, bottom = np.add(np.rint(corners), (2, 2, -2, -2)).astype(int)
                inside = image[top:bottom, left:right, int(label)]
                assert inside.size == 0 or inside.min() > 0.95
                checked_count += inside.size > 0
    assert checked_count > 60


def test_an_object_larger_than_a_tile_is_learned_whole_at_a_coarser_scale(tmp_path):
    targets = Boxes.of([[100, 20, 500, 120], [700, 50, 710, 60]], [0, 1])
    tiling = TilingConfig((96, 96), scale=1)
    sizes = compute_box_sizes([Frame("a.png", (768, 160), targets, "train")], tiling)
    np.testing.assert_allclose(sizes, [[10, 10], [50, 12.5]])
    batches = create_batches(tmp_path, (768, 160), targets, tiling, MosaicConfig(object_fraction=1))
    rows = next(batches.draw(1, 16, [0]))[1].numpy()
    large = rows[rows[..., 4] == 0]
    assert len(large) > 3
    np.testing.assert_allclose(large[:, 2] - large[:, 0], 50, rtol=1e-5)


def test_an_object_larger_than_an_image_is_shrunk_into_it(tmp_path):
    targets = Boxes.of([[20, 30, 220, 130]], 0)
    pyramid = create_batches(tmp_path, (256, 256), targets, TilingConfig((256, 256))).pyramid
    batches = MosaicLoader(pyramid, MosaicConfig(object_fraction=1), 96, 1, get_backend())
    rows = next(batches.draw(1, 9, [0]))[1].numpy()
    widths, heights = (rows[:, 0, 2:4] - rows[:, 0, :2]).T
    np.testing.assert_allclose(widths / heights, 2, rtol=1e-5)


def test_a_crowd_is_neither_a_target_nor_background(tmp_path):
    targets = Boxes.of([[0, 0, 96, 48], [32, 8, 64, 24]], [0, 1], crowd=[True, False])
    batches = create_batches(tmp_path, (96, 96), targets, TilingConfig((96, 96)), MosaicConfig())
    image, rows = (tensor.numpy()[0] for tensor in next(batches.draw(1, 1, [0])))
    assert rows[:, 4].tolist() == [1]
    assert (255 * image[[16, 40, 60], 48]).tolist() == [[255, 255, 0], [128] * 3, [0, 0, 0]]


def test_no_target_is_dropped_from_a_crowded_frame(tmp_path):
    corners = np.indices((15, 15)).reshape(2, -1).T * 6
    targets = Boxes.of(np.hstack([corners, corners + 4]), 0)
    batches = create_batches(tmp_path, (96, 96), targets, TilingConfig((96, 96)), MosaicConfig())
    assert (next(batches.draw(1, 1, [0]))[1].numpy()[..., 4] == 0).sum() == 225


def test_balance_oversamples_a_rare_class(tmp_path):
    starts = np.arange(17) * 200
    targets = Boxes.of(
        np.column_stack([starts, starts * 0, starts + 20, starts * 0 + 20]), [1] + [0] * 16
    )

    def measure_fraction(balance):
        config = MosaicConfig(object_fraction=1, balance=balance)
        batches = create_batches(
            tmp_path, (3400, 64), targets, TilingConfig((64, 64), scale=1), config
        )
        labels = next(batches.draw(1, 600, [0]))[1].numpy()[..., 4]
        return (labels == 1).sum() / (labels >= 0).sum()

    assert (measure_fraction(0), measure_fraction(0.5)) == pytest.approx((1 / 17, 1 / 5), abs=0.04)
