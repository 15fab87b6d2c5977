import numpy as np

from scratchnet import Tensor, nn
from tests.backends.closeness import assert_close


def test_batch_norm_tracks_the_mean_and_the_unbiased_variance_only_in_training(backend):
    norm = nn.BatchNorm(1, momentum=0.25).to(backend)
    x = Tensor([[2.0], [6.0]], backend=backend)
    assert_close(norm(x), [[-1], [1]])
    assert_close(norm.eval()(x), np.array([[1], [5]]) / np.sqrt(2.75))
    assert_close([norm.running_mean, norm.running_var], [[0.25 * 4], [0.75 + 0.25 * 8]])


def test_batch_norm_of_one_value_a_channel_gives_the_bias(backend):
    norm = nn.BatchNorm(2).to(backend)
    assert_close(norm(Tensor([[3.0, -4.0]], backend=backend)), [[0, 0]], 1e-3, floor=1)
    assert np.isfinite(norm.running_var.numpy()).all()


def test_standardize_undoes_exposure_and_contrast_and_leaves_a_flat_image_at_zero(rng):
    image = rng.standard_normal((8, 8, 3))
    y = nn.Standardize()(Tensor(np.stack([image, 5 * image + 3, 0 * image + 1]))).numpy()
    standard = (image - image.mean()) / image.std()
    assert_close(y, [standard, standard, 0 * image])
