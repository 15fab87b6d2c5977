"""A detector's primitives on every back end, compared with loops over one prediction at a time."""

import functools

import numpy as np
import pytest

from tests.backends import detections
from tests.backends.closeness import assert_close
from tests.backends.detections import DARKNET, GIOU, create_priors, draw_raw

IOU_THRESHOLD = 0.45


def decode_reference(raw, objective):
    def decode_row(values, cell):
        scores = 1 / (1 + np.exp(-values.astype(float)))
        box = detections.decode_box(values.tolist(), *cell)
        return *box, scores[4] * scores[5:].max(), scores[5:].argmax()

    return np.array([[*map(decode_row, image, detections.list_cells(objective))] for image in raw])


def apply_reference_nms(rows, score_threshold, max_detections):
    kept = []
    for row in sorted(rows.tolist(), key=lambda row: -row[4]):
        ious = (detections.compute_iou(row, other) for other in kept if other[5] == row[5])
        if row[4] >= score_threshold and all(iou <= IOU_THRESHOLD for iou in ious):
            kept.append(row)
    return [*kept, *[[0] * 6] * max_detections][:max_detections]


@functools.cache
def create_nms_case(score_threshold, max_detections, multi_label):
    """Return raw predictions for three images, the second empty, and their expected detections."""
    raw = draw_raw(np.random.default_rng(0), 3)
    raw[1, :, 4] = -20
    boxes = decode_reference(raw, GIOU)
    if multi_label:
        boxes_by_label = [
            decode_reference(raw[..., [0, 1, 2, 3, 4, 5 + label]], GIOU) + np.eye(6)[5] * label
            for label in range(detections.CLASSES)
        ]
        boxes = np.hstack(boxes_by_label)
    return raw, [apply_reference_nms(rows, score_threshold, max_detections) for rows in boxes]


@functools.cache
def create_assignment_case(objective, seed):
    """Return raw predictions, targets, and the expected matched indices and objectness targets."""
    rng = np.random.default_rng(seed)
    raw, targets = draw_raw(rng, 3), detections.draw_targets(rng, (30, 0, 4), row_count=32)
    return raw, targets, *detections.assign_targets(raw, targets, objective)


@pytest.fixture(scope="module")
def tied_boxes():
    """Return 1,500 boxes with only four distinct scores, and the 300 that NMS keeps."""
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 60, (1500, 2))
    sizes, scores = rng.integers(8, 30, (1500, 2)), rng.integers(1, 5, 1500) / 4
    rows = np.column_stack([corners, corners + sizes + 0.25, scores, rng.integers(2, size=1500)])
    return rows, apply_reference_nms(rows, 0.5, 300)


@pytest.mark.parametrize("objective", [DARKNET, GIOU])
def test_boxes_are_decoded_as_darknet_does(backend, objective, rng):
    raw = draw_raw(rng)
    actual = backend.decode_boxes(backend.asarray(raw), create_priors(backend, objective))
    expected = decode_reference(raw, objective)
    np.testing.assert_allclose(backend.to_host(actual), expected, rtol=2e-6, atol=2e-5)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("threshold", "limit"), [(1e-3, 600), (0.3, 200), (0.3, 5), (1, 3)])
def test_detection_keeps_the_best_box_of_each_overlapping_group(
    backend, threshold, limit, multi_label
):
    raw, expected = create_nms_case(threshold, limit, multi_label)
    raw, priors = backend.asarray(raw), create_priors(backend, GIOU)
    actual = backend.detect_boxes([raw], priors, threshold, IOU_THRESHOLD, limit, multi_label)
    np.testing.assert_allclose(backend.to_host(actual), expected, rtol=2e-6, atol=2e-5)


def test_nms_keeps_the_first_of_many_boxes_with_equal_scores(backend, tied_boxes):
    rows, expected = tied_boxes
    actual = backend.nms(backend.asarray(rows[None], np.float32), 0.5, IOU_THRESHOLD, 300)
    np.testing.assert_array_equal(backend.to_host(actual)[0], expected)


def test_huge_logits_give_a_finite_box(backend):
    raw = backend.asarray(np.full((1, 168, 8), 500, np.float32))
    boxes = backend.detect_boxes([raw], create_priors(backend, GIOU), 0.5, IOU_THRESHOLD, 9)
    assert np.isfinite(backend.to_host(boxes)).all()
    assert backend.to_host(boxes)[0, 0, 4] == 1


@pytest.mark.parametrize(
    "objective", [DARKNET, DARKNET._replace(ignore=0.3), GIOU, GIOU._replace(anchors=3, cells=3)]
)
@pytest.mark.parametrize("seed", range(3))
def test_each_prediction_is_matched_to_the_best_fitting_target(backend, objective, seed):
    raw, targets, matched_indices, objectness = create_assignment_case(objective, seed)
    arrays = map(backend.asarray, (raw, targets))
    actual = backend.assign_targets(*arrays, create_priors(backend, objective), objective)
    assert (matched_indices >= 0).sum() >= 20
    assert (objectness < 0).any() or objective.ignore > 0.5
    np.testing.assert_array_equal(backend.to_host(actual[0]), matched_indices)
    assert_close(backend.to_host(actual[1]), objectness)


@pytest.mark.parametrize(("objective", "expected"), [(DARKNET, {0}), (GIOU, {0, 1})])
def test_two_targets_in_one_cell_are_both_matched_except_by_darknet(
    backend, objective, expected, rng
):
    targets = np.array([[[16, 17, 22, 24, 0], [19.5, 17, 25.5, 24, 1]]], np.float32)
    arrays = map(backend.asarray, (draw_raw(rng, 1), targets))
    indices, _ = backend.assign_targets(*arrays, create_priors(backend, objective), objective)
    assert set(backend.to_host(indices).flat) - {-1} == expected
