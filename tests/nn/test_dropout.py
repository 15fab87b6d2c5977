import numpy as np
import pytest

from scratchnet import get_backend, manual_seed, nn
from tests.backends.closeness import assert_close
from tests.nn.test_layers import make_ones


def make_dropout(p, backend=None, seed=0):
    with nn.seeded(seed):
        return nn.Dropout(p).to(backend or get_backend("portable"))


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_zeroes_the_fraction_p_and_rescales_the_rest(p, backend):
    y = make_dropout(p, backend)(make_ones(200, 200, backend=backend)).numpy()
    assert abs((y == 0).mean() - p) < 4 * np.sqrt(p * (1 - p) / y.size)
    assert_close(np.unique(y), [0, 1 / (1 - p)])


def test_dropout_is_independent_across_elements_calls_and_layers():
    x, first, second = (
        make_ones(100_000, backend=get_backend("portable")),
        make_dropout(0.5),
        make_dropout(0.5, seed=1),
    )
    masks = [layer(x).numpy() for layer in (first, first, first, second, second)]
    masks += [np.roll(masks[0], lag) for lag in (1, 2, 3, 64, 1024)]
    correlations = np.corrcoef(masks) - np.eye(len(masks))
    assert abs(correlations).max() < 4 / np.sqrt(len(x))


def test_dropout_resumes_from_its_state_with_the_same_draws_on_any_back_end(backend):
    first, x = make_dropout(0.3), make_ones(7, 9, backend=get_backend("portable"))
    first(x)
    resumed = make_dropout(0.3, backend, seed=1)
    resumed.load_state_dict(first.state_dict())
    for _ in range(2):
        assert np.array_equal(resumed(make_ones(7, 9, backend=backend)), first(x))


def test_dropout_is_the_identity_in_eval_or_at_p_zero():
    x = make_ones(9)
    assert nn.Dropout(0.5).eval()(x) is x and nn.Dropout(0)(x) is x


@pytest.mark.parametrize(
    ("cls", "shape"), [(nn.Dropout1d, (50, 3, 40)), (nn.Dropout2d, (50, 2, 3, 40))]
)
def test_channel_dropout_draws_once_for_each_channel_of_each_sample(cls, shape, backend):
    with nn.seeded(0):
        y = cls(0.25).to(backend)(make_ones(*shape, backend=backend)).numpy().reshape(50, -1, 40)
    assert (y == y[:, :1]).all() and len(np.unique(y[:, 0], axis=0)) == 50
    assert_close(np.unique(y), [0, 4 / 3])
    assert abs((y == 0).mean() - 0.25) < 4 * np.sqrt(0.25 * 0.75 / 2000)


def test_functional_dropout_draws_new_masks_from_the_manual_seed(backend):
    def draw_masks():
        manual_seed(3)
        return [nn.functional.dropout(make_ones(64, backend=backend)).tolist() for _ in range(2)]

    first, second = draw_masks()
    assert first != second and draw_masks() == [first, second]
