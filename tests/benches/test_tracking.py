"""The tracking benchmark's ground truth, on paths whose crossings are known."""

import numpy as np
import pytest

from benches.tracking import count_crossings, count_errors
from scratchnet.tracking import Line


@pytest.mark.parametrize("line", [Line(100, 0, 100, 90), Line(100, 90, 100, 0)])
@pytest.mark.parametrize(
    ("xs", "y", "expected", "raw_expected"),
    [
        ([50, 98, 102, 98, 102, 150], 50, (1, 0), (2, 1)),
        ([50, 105, 50], 50, (0, 0), (1, 1)),
        ([50, 115, 50], 50, (1, 1), (1, 1)),
        ([150, 98], 50, (0, 1), (0, 1)),
        ([50, 150], 95, (0, 0), (0, 0)),
    ],
)
def test_true_crossings_by_each_rule(xs, y, expected, raw_expected, line):
    frames = [(np.array([7]), np.array([[x - 10, y - 10, x + 10, y + 10]])) for x in xs]
    counts, raw_counts = (count_crossings(frames, [line], is_raw) for is_raw in (False, True))
    assert (counts[0, "right"], counts[0, "left"]) == expected
    assert (raw_counts[0, "right"], raw_counts[0, "left"]) == raw_expected
    assert count_errors(counts, raw_counts) == sum(raw_expected) - sum(expected)
