import json
import tracemalloc

import numpy as np
import pytest

from scratchnet.data.boxes import Boxes
from scratchnet.detection.metrics import ClassMetrics, compute_detection_metrics

NO_BOXES = Boxes.of([], [])
CLASS_COUNT = 5


def create_squares(*lefts, labels=0, confidences=1, crowd=0):
    return Boxes.of([(left, 0, left + 10, 10) for left in lefts], labels, confidences, crowd)


def sample_frame(rng):
    """Return targets, which lack class 3, and detections, which lack class 4.

    On a coarse grid, IoUs tie and equal the thresholds, and areas equal the ranges' bounds.
    """
    grid = rng.choice([8, 1, 1 / 64])

    def snap_to_grid(values):
        return np.round(values / grid) * grid

    def sample_boxes(count):
        corners = snap_to_grid(rng.uniform(0, rng.choice([24, 200]), (count, 2)))
        sides = rng.choice([8, 16, 32, 32, 40, 64, 96, 96, 144], (count, 1))
        return np.hstack([corners, corners + sides * rng.choice([1, 1, 1, 0.5, 2], (count, 2))])

    count, background_count = rng.choice([0, 1, 6, 25]), rng.choice([0, 0, 4, 30, 500])
    targets = Boxes.of(
        sample_boxes(count), rng.choice([0, 1, 2, 4], count), 1, rng.random(count) < 0.15
    )
    copies = targets[np.repeat(np.arange(count), rng.integers(0, 4, count))]
    noise = rng.normal(0, 0.08, (len(copies), 4)) * np.tile(copies.sizes, 2)
    labels = np.where(rng.random(len(copies)) < 0.15, 1, copies.labels % 4)
    xyxy = np.vstack([copies.xyxy + snap_to_grid(noise), sample_boxes(background_count)])
    labels = np.append(labels, rng.choice([0, 0, 0, 1, 2, 3], background_count))
    detections = Boxes.of(
        xyxy, labels, rng.random(len(labels)).round(rng.choice([1, 6]))
    ).transform()
    return targets, detections[rng.permutation(len(detections))]


def run_pycocotools(targets, detections, max_count):
    """Return precision [thresholds, recalls, classes, sizes], and −1 where there are no targets."""
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")

    def create_dataset(frames):
        rows = [
            {
                "image_id": frame,
                "category_id": int(boxes.labels[i]),
                "bbox": [*boxes.xyxy[i, :2], *size],
                "area": size[0] * size[1],
                "iscrowd": int(boxes.crowd[i]),
                "score": boxes.confidences[i],
            }
            for frame, boxes in enumerate(frames)
            for i, size in enumerate(boxes.sizes)
        ]
        dataset = coco.COCO()
        dataset.dataset = {
            "images": [{"id": frame} for frame in range(len(frames))],
            "categories": [{"id": label} for label in range(CLASS_COUNT)],
            "annotations": [
                row | {"id": annotation_id} for annotation_id, row in enumerate(rows, 1)
            ],
        }
        dataset.createIndex()
        return dataset

    evaluation = cocoeval.COCOeval(create_dataset(targets), create_dataset(detections), "bbox")
    evaluation.params.maxDets = [max_count]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., 0]


def approx_mean(precision, default=None):
    valid = precision[precision >= 0]
    return pytest.approx(valid.mean(), abs=1e-12) if len(valid) else default


@pytest.mark.parametrize("seed", range(40))
def test_average_precision_equals_pycocotools(seed):
    rng = np.random.default_rng(seed)
    targets, detections = zip(*(sample_frame(rng) for _ in range(rng.integers(1, 12))), strict=True)
    max_count = [100, 100, 3, 1000][seed % 4]
    expected = run_pycocotools(targets, detections, max_count)
    metrics = compute_detection_metrics(
        targets,
        detections,
        CLASS_COUNT,
        max_detections=None if max_count == 100 else [max_count] * len(detections),
    )

    assert metrics.map == approx_mean(expected[..., 0], default=0)
    assert metrics.map50 == approx_mean(expected[0, ..., 0], default=0)
    assert metrics.map75 == approx_mean(expected[5, ..., 0], default=0)
    for size, name in enumerate(["small", "medium", "large"], 1):
        subset = expected[..., size]
        means = {"map50": approx_mean(subset[0]), "map": approx_mean(subset)}
        assert metrics.by_size[name] == (means if subset.max() >= 0 else None)
    for label, each in enumerate(metrics.by_class):
        subset = expected[:, :, label, 0]
        assert (each.map50, each.map) == (approx_mean(subset[0]), approx_mean(subset))
        assert metrics.precision_curves[label] == pytest.approx(subset[0].clip(min=0), abs=1e-12)


def test_average_precision_is_the_best_precision_beyond_each_of_101_recalls():
    # True, false, true: precision is 1 up to recall 0.5, which is 51 points, and then 2/3.
    metrics = compute_detection_metrics(
        [create_squares(0, 20)], [create_squares(0, 50, 20, confidences=[0.9, 0.8, 0.7])], 1
    )
    assert metrics.map == pytest.approx((51 + 50 * 2 / 3) / 101)


def test_max_detections_is_per_frame_and_limits_only_average_precision():
    frames = [create_squares(0, 20), create_squares(0, 20, 40, 60, 80, 100)]
    metrics = compute_detection_metrics(frames, frames, 1, max_detections=[1, 5])
    assert metrics.map50 == pytest.approx(76 / 101)  # 6 of 8
    assert metrics.recall == 1


def test_precision_and_recall_count_misclassifications_false_positives_and_misses():
    targets = [
        create_squares(0, 20, 40, 60, labels=[0, 0, 1, 2]),
        NO_BOXES,
        create_squares(0, labels=1),
    ]
    detections = [
        # A match, its duplicate, a match, a 1 predicted as 0, and a 2 below the threshold.
        create_squares(
            0, 1, 20, 40, 60, labels=[0, 0, 0, 0, 2], confidences=[0.9, 0.8, 0.25, 0.6, 0.24]
        ),
        create_squares(0, labels=3),
        create_squares(0, labels=1),
    ]
    metrics = compute_detection_metrics(targets, detections, 4)
    assert metrics.confusion_matrix.tolist() == [
        [2, 0, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [0, 0, 0, 0, 1],
        [0, 0, 0, 0, 0],
        [1, 0, 0, 1, 0],
    ]
    by_class = [(each.target_count, each.precision, each.recall) for each in metrics.by_class]
    assert by_class == [(2, 0.5, 1), (2, 1, 0.5), (1, None, 0), (0, 0, None)]
    assert metrics.mean_precision == pytest.approx((0.5 + 1 + 0) / 3)
    assert metrics.recall == pytest.approx(3 / 5)
    assert metrics.error_counts.tolist() == [3, 1, 0]


def test_a_wrong_label_does_not_take_a_target_from_a_less_confident_right_one():
    metrics = compute_detection_metrics(
        [create_squares(0)], [create_squares(0, 0, labels=[1, 0], confidences=[0.9, 0.3])], 2
    )
    assert metrics.confusion_matrix.tolist() == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(("height", "recall"), [(5, 1), (4.99, 0)])
def test_a_true_positive_needs_an_iou_of_a_half(height, recall):
    assert (
        compute_detection_metrics([create_squares(0)], [Boxes.of([0, 0, 10, height], 0)], 1).recall
        == recall
    )


def test_detections_in_a_crowd_of_their_class_are_ignored_and_it_is_never_missed():
    targets = Boxes.concatenate(
        [Boxes.of([[0, 0, 99, 99], [200, 0, 299, 99]], 0, crowd=1), create_squares(0)]
    )
    metrics = compute_detection_metrics(
        [targets], [create_squares(0, 20, 40, 60, labels=[0, 0, 0, 1])], 2
    )
    assert metrics.confusion_matrix.tolist() == [[1, 0, 0], [0, 0, 0], [0, 1, 0]]
    assert (metrics.map, metrics.mean_precision, metrics.recall) == (1, 1, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("targets", "detections"),
    [
        ([], []),
        ([NO_BOXES], [NO_BOXES]),
        ([NO_BOXES], [create_squares(0)]),
        ([create_squares(0)], [NO_BOXES]),
        ([create_squares(0, crowd=1)], [create_squares(0)]),
        ([Boxes.of([5, 5, 5, 5], 0)], [Boxes.of([[5, 5, 5, 5], [0, 0, 9, 9]], 0)]),
        ([create_squares(0)], [create_squares(np.nan)]),
    ],
)
def test_metrics_without_true_positives_are_zero_and_valid_json(targets, detections):
    metrics = compute_detection_metrics(targets, detections, 2)
    json.dumps([metrics.by_size, *map(vars, metrics.by_class)], allow_nan=False)
    assert [metrics.map50, metrics.map75, metrics.map, metrics.mean_precision, metrics.recall] == [
        0
    ] * 5
    assert metrics.by_class[1] == ClassMetrics(0, None, None, None, None)
    assert len(metrics.error_counts) == len(targets)


def test_a_panorama_of_thousands_is_scored_in_little_memory():
    targets = create_squares(*range(0, 40_000, 20))
    detections = Boxes.concatenate(
        [targets.transform(shift=(1, 0)), targets.transform(shift=(0, 50))]
    )
    tracemalloc.start()
    metrics = compute_detection_metrics([targets], [detections], 1, max_detections=[4000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert metrics.map == pytest.approx(0.7)  # IoU 9/11 passes seven thresholds
    assert (metrics.mean_precision, metrics.recall) == (0.5, 1)
    assert peak < 2000 * 4000 * 8 / 2  # half of one full table of IoUs


def test_mismatched_lengths_and_out_of_range_labels_are_rejected():
    with pytest.raises(ValueError, match="one entry per frame"):
        compute_detection_metrics([NO_BOXES], [NO_BOXES], 1, max_detections=[1, 1])
    with pytest.raises(ValueError, match="label 2 is out of range for class_count=2"):
        compute_detection_metrics([NO_BOXES], [create_squares(0, labels=2)], 2)
