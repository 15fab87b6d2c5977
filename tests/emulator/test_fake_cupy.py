import numpy as np
import pytest

from tests.emulator.fake_cupy import create_fake_cupy
from tests.emulator.streams import traffic

HOST = np.ones(3)
INVALID_CALLS = {
    "host on the right": lambda xp, x: x + HOST,
    "host on the left": lambda xp, x: HOST * x,
    "host in place": lambda xp, x: x.__iadd__(HOST),
    "gpu into host": lambda xp, x: HOST.copy().__iadd__(x),
    "host assigned": lambda xp, x: x.__setitem__(..., HOST),
    "list operand": lambda xp, x: x + [1, 2, 3],  # noqa: RUF005
    "host in a ufunc": lambda xp, x: xp.exp(HOST),
    "host in a list": lambda xp, x: xp.concatenate([x, HOST]),
    "host as out": lambda xp, x: xp.add(x, x, out=HOST.copy()),
    "implicit conversion": lambda xp, x: np.asarray(x),
    "gpu indexes host": lambda xp, x: HOST[x.astype(int)],
    "keyword of NumPy's": lambda xp, x: x.max(initial=0),
    "where in a ufunc": lambda xp, x: xp.add(x, x, where=x > 0),
    "strings": lambda xp, x: xp.asarray(["a"]),
}


@pytest.mark.parametrize("case", INVALID_CALLS)
def test_what_cupy_rejects_is_rejected(case):
    xp = create_fake_cupy()
    with pytest.raises((TypeError, ValueError, IndexError)):
        INVALID_CALLS[case](xp, xp.ones(3))


def test_results_stay_on_the_gpu_even_with_no_axes():
    xp = create_fake_cupy()
    x = xp.arange(3.0)
    for result in x.sum(), x[1], np.float32(2) * x, np.exp(x), np.sum(x):
        assert type(result) is xp.ndarray
    assert not isinstance(x, np.ndarray)


def test_views_share_memory_and_an_upload_does_not():
    xp, host = create_fake_cupy(), np.zeros((2, 2))
    x = xp.asarray(host)
    element = x.T[0, 1]
    element += 5
    assert x.tolist() == [[0, 0], [5, 0]]
    assert not host.any()


def test_empty_memory_is_nan():
    assert np.isnan(create_fake_cupy().empty(5, np.float16).get()).all()


def test_every_wait_for_the_gpu_is_counted():
    x = create_fake_cupy().ones(1)
    before = traffic.downloads
    assert [float(x[0]), bool(x), x.item(), x.get()[0], len(x[x > 0])] == [1] * 5
    assert traffic.downloads == before + 5
