import numpy as np
import pytest

from tests.backends.cuda.reference import PORTABLE, assert_close, draw_normal, to_float64, upload


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(1, 43), (9, 2), (300, 100)])
def test_cross_entropy_matches_the_portable_one_where_exp_would_overflow(gpu, shape, dtype):
    rng = np.random.default_rng(0)
    logits, targets = 3 * draw_normal(rng, shape, dtype) + 200, rng.random(shape, np.float32)
    actual = gpu.cross_entropy(*upload(gpu, logits, targets))
    for part, expected in zip(
        actual, PORTABLE.cross_entropy(*to_float64(logits, targets)), strict=True
    ):
        assert_close(gpu, part, np.asarray(expected), np.float32)


@pytest.mark.parametrize("label_smoothing", [0, 0.1])
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8, np.float32])
def test_labels_and_smoothing_give_the_loss_of_their_probabilities(
    gpu, rng, dtype, label_smoothing
):
    logits, labels = draw_normal(rng, (19, 43)), rng.integers(43, size=19)
    one_hot = np.eye(43)[labels]
    targets = (one_hot if dtype == np.float32 else labels).astype(dtype)
    actual = gpu.cross_entropy(*upload(gpu, logits, targets), label_smoothing)
    probabilities = one_hot * (1 - label_smoothing) + label_smoothing / 43
    expected = PORTABLE.cross_entropy(*to_float64(logits), probabilities)
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_close(gpu, actual_part, np.asarray(expected_part), np.float32)


@pytest.mark.parametrize(("dtype", "ignore_index"), [(np.int32, -100), (np.uint8, 0)])
def test_ignored_labels_give_the_loss_of_the_other_rows(gpu, rng, dtype, ignore_index):
    logits, is_kept = draw_normal(rng, (300, 5)), rng.random(300) < 0.7
    labels = np.where(is_kept, rng.integers(1, 5, size=300), ignore_index).astype(dtype)
    loss, grad = gpu.cross_entropy(*upload(gpu, logits, labels), 0.1, ignore_index)
    expected_grad = np.zeros(logits.shape)
    kept_rows = *to_float64(logits[is_kept]), labels[is_kept]
    expected_loss, expected_grad[is_kept] = PORTABLE.cross_entropy(*kept_rows, 0.1)
    assert_close(gpu, loss, np.asarray(expected_loss), np.float32)
    assert_close(gpu, grad, expected_grad, np.float32)


@pytest.mark.parametrize("label", [-1, 3, 2**32])
def test_a_label_outside_the_classes_gives_nan(gpu, label):
    loss, _ = gpu.cross_entropy(*upload(gpu, np.zeros((2, 3), np.float32), np.array([0, label])))
    assert np.isnan(float(loss))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(43,), (3, 7, 100)], ids=str)
def test_log_softmax_matches_the_portable_one_where_exp_would_overflow(gpu, rng, shape, dtype):
    x = 3 * draw_normal(rng, shape, dtype) + 200
    expected = PORTABLE.log_softmax(*to_float64(x), -1)
    assert_close(gpu, gpu.log_softmax(gpu.asarray(x), -1), expected, dtype)
