"""Tiling, tested with a simulated detector that boxes whatever part of an object is in a tile."""

import numpy as np
import pytest
from PIL import Image

from scratchnet.backends.portable.resampling import PADDING_COLOR
from scratchnet.data.boxes import Boxes
from scratchnet.detection.tiling import TilingConfig, crop_and_resize, merge_detections
from scratchnet.errors import InputError


def simulate_detections(tile, targets, rng):
    """Return boxes in tile pixels, truncated objects included, with each edge off by up to 1."""
    corner, end = np.reshape(tile.box, (2, 2))
    scale = tile.size / (end - corner)
    visible = targets.transform(scale, -corner * scale).clip(0, 0, *tile.size)
    visible = visible[visible.sizes.min(1) >= 3]
    xyxy = visible.xyxy + rng.uniform(-1, 1, visible.xyxy.shape)
    return Boxes.of(xyxy, visible.labels, rng.uniform(0.5, 1, len(visible)))


@pytest.mark.parametrize("seed", range(40))
def test_each_object_is_detected_once_and_whole_wherever_the_seams_fall(seed):
    rng = np.random.default_rng(seed)
    frame_size, scale = (
        (int(rng.integers(500, 9000)), int(rng.integers(300, 3000))),
        rng.uniform(0.4, 1),
    )
    longest = np.exp(rng.uniform(np.log(40), np.log(2500), (150, 1)))
    sizes = np.minimum(longest * rng.uniform(0.5, 1, (150, 2)), frame_size)
    corners = rng.random((150, 2)) * (frame_size - sizes)
    targets = Boxes.of(np.hstack([corners, corners + sizes]), np.arange(150))
    tiles = TilingConfig((416, 416), scale=scale).compute_tiles(frame_size, 32)
    merged = merge_detections(
        tiles, [simulate_detections(tile, targets, rng) for tile in tiles], frame_size
    )
    assert sorted(merged.labels) == list(range(150))
    overlaps = merged.compute_intersections(targets)[np.arange(150), merged.labels]
    assert (overlaps / (merged.areas + targets.areas[merged.labels] - overlaps)).min() > 0.7


@pytest.mark.parametrize(
    ("tiling", "frame_size", "box", "size"),
    [
        (TilingConfig((416, 416), "stretch"), (800, 200), (0, 0, 800, 200), (416, 416)),
        (TilingConfig((416, 416)), (832, 416), (0, -208, 832, 624), (416, 416)),
        (TilingConfig((416, 416), scale=0.5), (832, 400), (0, -24, 832, 424), (416, 224)),
        (TilingConfig((416, 416), scale=1), (460, 460), (0, 0, 460, 460), (416, 416)),
        (TilingConfig((416, 416), scale=0.1), (64, 64), (0, 0, 64, 64), (64, 64)),
    ],
)
def test_a_frame_that_fits_is_one_tile(tiling, frame_size, box, size):
    [tile] = tiling.compute_tiles(frame_size, 32)
    assert (tile.box, tile.size) == (pytest.approx(box), size)


def test_the_tile_option_is_how_many_pixels_a_view_spans():
    tiles = TilingConfig((320, 320), "stretch").with_tile_size(640).compute_tiles((1280, 1280), 32)
    assert [(t.box, t.size) for t in tiles] == [((0, 0, 1280, 1280), (x, x)) for x in (640, 320)]


@pytest.mark.parametrize(("side", "scale"), [(10, 1), (24, 0.5), (100, 0.104)])
def test_frames_are_tiled_only_if_their_objects_would_be_too_small(side, scale):
    boxes = Boxes.of([[0, 0, side, side]] * 3 + [[0, 0, 900, 900]], 0)
    assert TilingConfig.from_dataset(416, [(4000, 1000)], [boxes]).scale == pytest.approx(scale)


def test_a_box_inside_a_larger_one_loses_confidence_only_if_it_has_the_same_class():
    tiles = TilingConfig((100, 100), scale=1).compute_tiles((200, 200), 4)
    fine = Boxes.of([[40, 40, 60, 60], [80, 40, 90, 60], [170, 170, 190, 190]], [0, 1, 0], 0.9)
    merged = merge_detections(tiles, [fine, Boxes.of([10, 10, 80, 40], 0, 0.8)], (200, 200))
    assert merged.labels.tolist() == [1, 0, 0, 0]
    assert merged.confidences == pytest.approx([0.9, 0.9, 0.8, 0.9 * 0.2])


def test_too_many_tiles_are_rejected():
    with pytest.raises(InputError, match="over 4,096 times"):
        TilingConfig((416, 416)).with_tile_size(32).compute_tiles((10_000, 10_000), 32)


def test_crop_and_resize_copies_the_box_and_pads_outside_the_image(rng):
    pixels = rng.integers(256, size=(20, 30, 3), dtype=np.uint8)
    view = np.asarray(crop_and_resize(Image.fromarray(pixels), (10, -4, 42, 28), (32, 32)))
    expected = np.full((32, 32, 3), PADDING_COLOR, np.uint8)
    expected[4:24, :20] = pixels[:, 10:]
    np.testing.assert_array_equal(view, expected)
