import subprocess
import sys

import numpy as np
import pytest

from scratchnet.detection.anchors import cluster_anchors, compute_mean_iou

SHAPES = np.array([(10, 20), (33, 19), (31, 46), (93, 42), (260, 121)])


def sample_sizes_near_shapes(count):
    rng = np.random.default_rng(0)
    return rng.choice(SHAPES, count, p=[0.5, 0.2, 0.15, 0.1, 0.05]) * rng.normal(
        1, 0.04, (count, 2)
    )


def test_mean_iou_takes_each_boxs_best_anchor():
    sizes, anchors = [(10, 10), (20, 10), (10, 40)], [(10, 10), (20, 20)]
    assert compute_mean_iou(sizes, anchors) == pytest.approx((1 + 1 / 2 + 1 / 3) / 3)


@pytest.mark.parametrize("count", [1_000, 1_000_000])
def test_clustering_finds_planted_shapes_in_order_of_area(count):
    assert cluster_anchors(sample_sizes_near_shapes(count), 5) == pytest.approx(SHAPES, rel=0.02)


def test_clusters_are_separated_by_size_ratio_not_by_pixels():
    sizes = [(4, 4), (12, 12), (200, 200), (210, 210), (220, 220)] * 10
    assert cluster_anchors(sizes, 3).tolist() == [[4, 4], [12, 12], [210, 210]]


def test_the_seed_determines_the_anchors():
    sizes = np.random.default_rng(0).uniform(5, 200, (500, 2))
    assert np.array_equal(cluster_anchors(sizes, 9, seed=1), cluster_anchors(sizes, 9, seed=1))
    assert not np.array_equal(cluster_anchors(sizes, 9, seed=1), cluster_anchors(sizes, 9, seed=2))


@pytest.mark.parametrize(
    "sizes",
    [
        [(20, 30)],
        [(16, 16), (20, 20), (25, 25)] * 9,
        [(20, 30), (20, 30.0001), (0, 9), (np.nan, 1)],
    ],
)
def test_too_few_shapes_still_give_enough_different_anchors(sizes):
    anchors = cluster_anchors(sizes, 12)
    assert len(np.unique(anchors.round(1), axis=0)) == 12
    assert (anchors > 0).all()
    assert (np.diff(anchors.prod(1)) >= 0).all()
    assert compute_mean_iou(sizes, anchors) == pytest.approx(1, abs=1e-4)


def test_no_boxes_or_no_anchors_are_rejected():
    with pytest.raises(ValueError, match="at least one box"):
        cluster_anchors([(0, 5)], 3)
    with pytest.raises(ValueError, match="anchor_count >= 1, got 0"):
        cluster_anchors(SHAPES, 0)


def test_clustering_does_not_load_matplotlib():
    code = "import sys, scratchnet.detection.anchors; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
