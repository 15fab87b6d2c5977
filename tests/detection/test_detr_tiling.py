"""The inputs that DETR gets for frames of each shape."""

import numpy as np
import pytest

from scratchnet.data.boxes import Boxes
from scratchnet.detection.detr_tiling import DetrTiling
from scratchnet.detection.tiling import merge_detections
from scratchnet.errors import InputError

TILING = DetrTiling((1333, 800))


@pytest.mark.parametrize(
    ("frame_size", "tile_size", "input_size"),
    [
        ((640, 480), None, (1066, 800)),
        ((1920, 1080), None, (1333, 750)),
        ((1080, 1920), None, (750, 1333)),
        ((1242, 375), None, (1333, 402)),
        ((1, 1), None, (800, 800)),
        ((8000, 1000), 0, (1333, 167)),
        ((9000, 1), 0, (1333, 1)),
        ((640, 360), 800, (640, 360)),
    ],
)
def test_a_frame_is_resized_whole_without_padding(frame_size, tile_size, input_size):
    tiling = TILING.with_tile_size(tile_size)
    [tile] = tiling.compute_tiles(frame_size, 1)
    assert tile.size == input_size
    assert tile.box == pytest.approx((0, 0, *frame_size))
    assert tiling.get_tile_size(frame_size) == (tile_size or 0)


@pytest.mark.parametrize(
    ("frame_size", "tile_size"), [((8000, 1000), None), ((700, 4000), None), ((1920, 1080), 500)]
)
def test_tiles_fit_the_training_size_and_give_each_object_one_box(rng, frame_size, tile_size):
    tiles = TILING.with_tile_size(tile_size).compute_tiles(frame_size, 1)
    assert len(tiles) > 2
    assert all(min(tile.size) <= 800 and max(tile.size) <= 1333 for tile in tiles)
    for side in np.geomspace(20, 0.95 * min(frame_size), 40):
        corner = rng.uniform(0, np.subtract(frame_size, side))
        target = Boxes.from_rows(np.array([[*corner, *(corner + side), 1, 0]]))
        detections = []
        for tile in tiles:  # a perfect detector, which boxes whatever part the tile shows
            scales = np.array([span.scale for span in tile.spans])
            part = target.transform(scales, -scales * tile.box[:2]).clip(0, 0, *tile.size)
            detections.append(part[part.sizes.min(1) > 0])
        merged = merge_detections(tiles, detections, frame_size)
        assert merged.xyxy[merged.confidences > 0.5] == pytest.approx(target.xyxy, abs=0.01)


def test_a_tile_size_beyond_the_limits_is_refused():
    with pytest.raises(InputError, match="at least 32"):
        TILING.with_tile_size(5)
