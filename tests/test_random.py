import numpy as np
import pytest

import scratchnet as sn

COUNT = 20_000
WEIGHTS = sn.tensor([1.0, 0, 3]).expand(COUNT, 3)
STANDARD_ERROR = COUNT**-0.5


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda: sn.rand(COUNT), 1 / 2, 1 / 12),
        (lambda: sn.rand(COUNT, dtype=sn.half), 1 / 2, 1 / 12),
        (lambda: sn.randn(COUNT), 0, 1),
        (lambda: sn.empty(COUNT).normal_(3, 2), 3, 4),
        (lambda: sn.empty(COUNT).uniform_(-1, 5), 2, 3),
        (lambda: sn.empty(COUNT).bernoulli_(0.2), 0.2, 0.16),
        (lambda: sn.randint(-1, 2, (COUNT,)), 0, 2 / 3),
        (lambda: WEIGHTS.multinomial(1), 1.5, 0.75),
        (lambda: WEIGHTS[0].multinomial(COUNT, replacement=True), 1.5, 0.75),
    ],
)
def test_samples_have_their_distributions_moments(draw, mean, variance):
    sn.manual_seed(0)
    samples = draw().numpy().astype(np.float64)
    assert samples.mean() == pytest.approx(mean, abs=4 * STANDARD_ERROR * variance**0.5)
    assert samples.var() == pytest.approx(variance, rel=8 * STANDARD_ERROR)


def draw_values(**options):
    return sn.rand(3, **options).tolist(), sn.randperm(9, **options).tolist()


def test_a_seed_gives_the_same_values_on_every_device(backend):
    sn.manual_seed(7)
    first, second = draw_values(device=backend), draw_values(device=backend)
    sn.manual_seed(7)
    assert first == draw_values() != second
    assert sn.initial_seed() == 7


def test_a_generator_does_not_advance_the_default_one():
    sn.manual_seed(7)
    assert draw_values(generator=sn.Generator().manual_seed(7)) == draw_values()
