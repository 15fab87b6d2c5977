"""The evidence for a scale. `tests/apps/detect` tests the choice with a trained detector."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from scratchnet.data.boxes import Boxes
from scratchnet.detection.scale_selection import (
    ScaleSearch,
    TrainingSizes,
    compute_evidence,
)
from scratchnet.detection.tiling import TilingConfig


def test_evidence_discounts_contradicted_boxes_and_unfamiliar_sizes():
    sizes, no_boxes = TrainingSizes(128, 128, math.log(20), 0.2), Boxes.concatenate([])
    box, whole = Boxes.of([0, 0, 20, 20], 0, 0.5), Boxes.of([0, 0, 60, 60], 1, 0.5)
    assert compute_evidence(box, no_boxes, no_boxes, 1, sizes) == pytest.approx(20 / 4)
    assert compute_evidence(box, no_boxes, whole, 1, sizes) == pytest.approx(20 / 256)
    assert compute_evidence(box, no_boxes, box, 1, sizes) == pytest.approx(20 / 4)
    rival = replace(box, labels=np.array([1]))
    assert compute_evidence(box, rival, no_boxes, 1, sizes) == pytest.approx(20 / 256)
    one_std = math.hypot(0.2, 0.1)  # of one object and of its scene
    one_std_larger = compute_evidence(box, no_boxes, no_boxes, math.exp(one_std), sizes)
    assert one_std_larger == pytest.approx(20 / 4 * math.exp(-0.5))


def test_a_low_confidence_box_does_not_contradict_a_confident_one():
    sizes, no_boxes = TrainingSizes(128, 128, math.log(20), 0), Boxes.concatenate([])
    box, whole = Boxes.of([0, 0, 20, 20], 0, 0.8), Boxes.of([0, 0, 60, 60], 1, 0.4)
    assert compute_evidence(box, no_boxes, whole, 1, sizes) == pytest.approx(20 * 0.8**2)


def test_parts_of_a_large_object_hardly_move_the_mean_size():
    sizes, no_boxes = TrainingSizes(128, 128, math.log(20), 0.15), Boxes.concatenate([])
    objects = Boxes.of([[32 * index, 0, 32 * index + 20, 20] for index in range(32)], 0, 0.8)
    parts = Boxes.of([[64 * index, 100, 64 * index + 60, 160] for index in range(8)], 0, 0.8)
    whole = Boxes.of([0, 100, 512, 400], 0, 0.9)
    evidence = compute_evidence(Boxes.concatenate([objects, parts]), no_boxes, whole, 1, sizes)
    assert evidence > compute_evidence(objects, no_boxes, no_boxes, 1, sizes) / 2


def choose_tile(side, confidences):
    """Return the choice for a 512×96 panorama of 16 objects, given each tile size's confidence."""
    xyxy = [[32 * index, 0, 32 * index + side, side] for index in range(16)]

    def detect(tile):
        boxes = Boxes.of(xyxy if tile in confidences else [], 0, confidences.get(tile, 1))
        return SimpleNamespace(merge_finest=lambda score_threshold: boxes)

    sizes = TrainingSizes(128, 128, math.log(20), 0.15)
    search = ScaleSearch(TilingConfig((128, 128), scale=1), sizes, (512, 96))
    by_tile = {tile: detect(tile) for tile in (128, 256, 512)}
    search.update(SimpleNamespace(split_by_tile_size=lambda: by_tile), detect)
    return search.tile


def test_uniform_training_sizes_outweigh_confidence():
    assert choose_tile(20, {96: 0.6, 128: 0.45, 256: 0.9}) == 128


def test_a_finer_scale_is_tried_for_small_boxes_whichever_scale_leads():
    assert choose_tile(10, {64: 0.5, 96: 0.5, 128: 0.5}) == 64
