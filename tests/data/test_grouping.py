import numpy as np
import pytest

from benches.duplicates import draw_images, map_chunks, measure_pair_recall
from scratchnet.data import grouping


def draw_random_walks(rng, count, step):
    """Return shuffled unit vectors, each a `step` from the previous one or a new start."""
    vectors = rng.normal(size=(count, 16))
    for i in range(1, count):
        if rng.random() < 0.9:
            vectors[i] = vectors[i - 1] / np.linalg.norm(vectors[i - 1]) + step * vectors[i]
    return rng.permutation(vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("f")


@pytest.mark.parametrize("step", [0.005, 0.035, 1])
def test_clusters_equal_those_of_a_brute_force_search(step, rng, monkeypatch):
    monkeypatch.setattr(grouping, "_BLOCK_ROWS", 8)
    monkeypatch.setattr(grouping, "_BLOCK_COLUMNS", 20)
    thumbnails = draw_random_walks(rng, 200, step)
    reachable = (thumbnails @ thumbnails.T > 0.99).astype("f")
    for _ in range(8):
        reachable = np.sign(reachable @ reachable)
    assert grouping.cluster_thumbnails(thumbnails).tolist() == reachable.argmax(1).tolist()


def test_hashing_finds_the_clusters_of_the_exhaustive_search(rng):
    thumbnails = map_chunks(grouping.make_thumbnails, draw_images(3001, rng))
    expected = grouping.cluster_exhaustively(thumbnails)
    clusters = grouping.cluster_by_hashing(thumbnails)
    assert len(np.unique(expected)) < 2500
    assert np.array_equal(expected[clusters], expected)  # No link is false.
    assert measure_pair_recall(thumbnails, clusters) > 0.995


def test_hashing_joins_thousands_of_identical_thumbnails(rng):
    thumbnails = np.tile(draw_random_walks(rng, 1, 0), (5000, 1))
    thumbnails[::2] *= -1
    assert grouping.cluster_by_hashing(thumbnails).tolist() == [0, 1] * 2500
