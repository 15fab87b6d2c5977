import functools

import numpy as np
import pytest

from scratchnet.data.boxes import Boxes
from scratchnet.tracking import Tracker, association
from scratchnet.tracking.association import solve_assignment
from scratchnet.tracking.track import find_intersecting_pairs


def search_exhaustively(costs):
    @functools.cache
    def compute_min_cost(row, used_columns):
        if row == len(costs):
            return 0
        totals = [
            cost + compute_min_cost(row + 1, used_columns | {column})
            for column, cost in enumerate(costs[row])
            if column not in used_columns
        ]
        return min([compute_min_cost(row + 1, used_columns), *totals])

    return compute_min_cost(0, frozenset())


@pytest.mark.parametrize("density", [0.3, 1])
@pytest.mark.parametrize("has_ties", [False, True])
def test_the_total_cost_is_that_of_an_exhaustive_search(density, has_ties, rng):
    for _ in range(100):
        costs = rng.uniform(-5, 1, rng.integers(0, 7, 2)).round(0 if has_ties else 6)
        costs[rng.random(costs.shape) > density] = np.inf
        matches = solve_assignment((*index, cost) for index, cost in np.ndenumerate(costs))
        assert len(set(matches.values())) == len(matches)
        assert sum(costs[pair] for pair in matches.items()) == pytest.approx(
            search_exhaustively(costs.tolist())
        )


def make_boxes(centers, half_sizes):
    return np.hstack([centers - half_sizes, centers + half_sizes])


@pytest.mark.parametrize("counts", [(0, 5), (5, 0), (9, 7), (1, 5000), (150, 200)])
@pytest.mark.parametrize("sigma", [0, 0.3, 2])
def test_the_pairs_are_those_that_testing_all_finds(counts, sigma, rng):
    a, b = (
        make_boxes(rng.integers(-99, 99, (n, 2)), rng.lognormal(1, sigma, (n, 2)).round())
        for n in counts
    )
    is_apart = ((a[:, None, :2] > b[:, 2:]) | (a[:, None, 2:] < b[:, :2])).any(2)
    expected = [*map(tuple, np.argwhere(~is_apart).tolist())]
    assert find_intersecting_pairs(a.tolist(), b.tolist()) == expected


def test_ten_times_the_crowd_takes_about_ten_times_the_comparisons(rng, monkeypatch):
    solve_assignment, edge_counts = association.solve_assignment, []

    def count_edges(edges):
        edge_counts.append(len(edges := [*edges]))
        return solve_assignment(edges)

    def count_comparisons(object_count):
        edge_counts.clear()
        side = round(90 * object_count**0.5)
        tracker, centers = Tracker(["car"], (side, side)), rng.uniform(0, side, (object_count, 2))
        for frame in range(6):
            tracks = tracker.update(Boxes.of(make_boxes(centers + 2 * frame, 10), 0), frame / 10)
        assert sum(track.is_confirmed for track in tracks) > 0.95 * object_count
        return sum(edge_counts)

    monkeypatch.setattr(association, "solve_assignment", count_edges)
    assert count_comparisons(2000) < 12 * count_comparisons(200)
