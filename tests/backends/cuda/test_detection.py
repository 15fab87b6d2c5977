"""The decoding, NMS and YOLO loss kernels, against the portable primitives."""

import numpy as np
import pytest

from scratchnet.backends.detection import Grid, Priors
from tests.backends import detections
from tests.backends.cuda.reference import PORTABLE, assert_close, assert_exact, draw_normal
from tests.backends.detections import DARKNET, GIOU

SCORES = {
    "uniform": lambda rng, shape: rng.random(shape),
    "tied": lambda rng, shape: np.full(shape, 0.5),
    "clustered": lambda rng, shape: np.where(
        rng.random(shape) < 0.01, 1, 0.001 + rng.random(shape) * 1e-8
    ),
    "signed": lambda rng, shape: rng.choice([-2, -0.5, -0.0, 0.0, 0.5, np.nan], shape),
}


def create_decoded(rng, scores, extent):
    corners = rng.uniform(0, extent, (*scores.shape, 2))
    sizes, labels = rng.uniform(10, 30, corners.shape), rng.integers(2, size=scores.shape)
    return np.dstack([corners, corners + sizes, scores, labels]).astype(np.float32)


def assert_nms_is_exact(gpu, decoded, *arguments):
    expected = PORTABLE.nms(decoded, *arguments)
    assert_exact(gpu, gpu.nms(gpu.asarray(decoded), *arguments), expected, np.float32)
    return expected


@pytest.mark.parametrize("count", [1, 2, 31, 33, 100, 1024, 1025])
def test_nms_is_exact_for_any_candidate_count(gpu, count, rng):
    decoded = create_decoded(rng, rng.random((2, count)), 80)
    decoded[1, :, 4] -= 1  # an image with no candidates
    assert assert_nms_is_exact(gpu, decoded, 0, 0.45, 1100)[0, 0].any()


@pytest.mark.parametrize("distribution", SCORES)
@pytest.mark.parametrize(("extent", "max_detections"), [(60, 500), (2000, 1300)])
def test_nms_is_exact_over_several_chunks(gpu, distribution, extent, max_detections, rng):
    decoded = create_decoded(rng, SCORES[distribution](rng, (1, 3300)), extent)
    expected = assert_nms_is_exact(gpu, decoded, -1, 0.45, max_detections)
    assert expected[0, -1].any() == (
        extent == 2000
    )  # one case fills the output, the other does not


def test_a_suppressed_box_suppresses_nothing_along_a_chain(gpu):
    index = np.arange(70)
    rows = np.broadcast_arrays(3 * index, 0, 3 * index + 10, 10, 1 - index / 100, 0)
    decoded = np.column_stack(rows).astype(np.float32)[None]
    np.testing.assert_array_equal(assert_nms_is_exact(gpu, decoded, 0, 0.45, 35), decoded[:, ::2])


@pytest.mark.parametrize("head_count", [1, 3, 9])
def test_separate_heads_give_the_detections_of_their_concatenation(gpu, head_count, rng):
    grids = [Grid(4 * (1 + i % 3), ((5 + i, 7), (9, 6 + i))) for i in range(head_count)]
    counts = [2 * (60 // grid.stride) * (36 // grid.stride) for grid in grids]
    heads = [
        draw_normal(rng, (2, n, 7), (np.float16, np.float32)[i % 2]) for i, n in enumerate(counts)
    ]
    raw = np.concatenate(heads, 1, dtype=np.float32)
    priors = Priors.from_grids(grids, 60, 36, gpu.create_constant)
    decoded = gpu.decode_boxes(gpu.asarray(raw), priors)
    expected = PORTABLE.decode_boxes(
        raw.astype(np.float64), Priors.from_grids(grids, 60, 36, np.asarray)
    )
    assert_close(gpu, decoded, expected, np.float32)
    actual = gpu.detect_boxes([*map(gpu.asarray, heads)], priors, 0.3, 0.45, 150)
    assert_exact(gpu, actual, PORTABLE.nms(gpu.to_host(decoded), 0.3, 0.45, 150), np.float32)


def test_multi_label_candidates_span_several_chunks_and_heads(gpu, rng):
    grids = [Grid(8, ((9, 7),)), Grid(4, ((5, 6),))]
    heads = [draw_normal(rng, (2, 28, 25), np.float16), draw_normal(rng, (2, 135, 25), np.float32)]
    for head in heads:
        head[..., 4:] = 40 * rng.choice([-1, 1, 1, 0], head[..., 4:].shape)  # scores are exact
    raw = np.concatenate(heads, 1, dtype=np.float64)
    priors = Priors.from_grids(grids, 60, 36, np.asarray)
    expected = PORTABLE.detect_boxes([raw], priors, 0.25, 0.45, 1500, multi_label=True)
    assert expected[:, 1200, 4].all()
    priors = Priors.from_grids(grids, 60, 36, gpu.create_constant)
    actual = gpu.detect_boxes([*map(gpu.asarray, heads)], priors, 0.25, 0.45, 1500, True)
    assert_close(gpu, actual, expected, np.float32)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("objective", [DARKNET._replace(ignore=0.3), GIOU])
def test_the_loss_and_its_scaled_gradient_match_the_reference(gpu, objective, dtype, rng):
    # 3 × 402 rows of 7 values fill no whole block or vector, and 300 targets take two passes.
    grids = [Grid(16, ((30, 22),), 2.5), Grid(5, ((6, 7), (13, 9), (8, 16)), 2.5)]
    raw = draw_normal(rng, (3, 402, 7), dtype)
    targets = detections.draw_targets(rng, (40, 0, 3), row_count=300)
    targets[..., 4] = targets[..., 4].clip(max=1)

    def compute_loss(backend, raw):
        priors = Priors.from_grids(grids, 66, 51, backend.create_constant)
        inputs = backend.asarray(raw), backend.asarray(targets)
        matches = backend.assign_targets(*inputs, priors, objective)
        loss, backward_fn = backend.detection_loss(*inputs, *matches, priors, objective, 6)
        return matches[0], loss, backward_fn(backend.asarray(np.float32(128)))

    actual, expected = compute_loss(gpu, raw), compute_loss(PORTABLE, raw.astype(np.float64))
    assert expected[0].max() >= 256
    assert_exact(gpu, actual[0], expected[0], np.int32)
    assert_close(gpu, actual[1], expected[1], np.float32)
    assert_close(gpu, actual[2], expected[2], dtype)
