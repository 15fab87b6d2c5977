import numpy as np
import pytest

from scratchnet import get_backend
from tests.backends.closeness import assert_close

IDENTITY_AFFINE, IDENTITY_COLOR = np.eye(2, 3), np.eye(4, 3)


@pytest.fixture(params=["portable", "cpu"])
def backend(request):
    """The host back ends. A GPU's `augment_batch` and `zoom_images` are tested against them."""
    return get_backend(request.param)


@pytest.fixture
def images(rng):
    return rng.integers(256, size=(4, 6, 9, 3), dtype=np.uint8)


def sample_images(backend, images, indices, affine=IDENTITY_AFFINE, color=IDENTITY_COLOR):
    matrices = (
        backend.asarray(np.broadcast_to(x, (len(indices), *np.shape(x)[-2:])).copy(), np.float32)
        for x in (affine, color)
    )
    batch = backend.to_host(
        backend.affine_sample(backend.store_dataset(images), np.array(indices), *matrices)
    )
    assert batch.dtype == np.float32
    return batch


def test_identity_matrices_give_the_indexed_images(backend, images):
    assert_close(sample_images(backend, images, [3, 0, 3]), images[[3, 0, 3]] / 255)


def test_affine_matrix_can_mirror(backend, images):
    assert_close(
        sample_images(backend, images, [1], [[1, 0, 0], [0, -1, 8]]), images[[1], :, ::-1] / 255
    )


def test_edge_repeats_past_the_border(backend, images):
    expected = np.pad(images, ((0, 0), (2, 0), (0, 3), (0, 0)), "edge")[:, :6, 3:] / 255
    assert_close(sample_images(backend, images, range(4), [[1, 0, -2], [0, 1, 3]]), expected)


def test_colors_are_mixed_shifted_and_clipped(backend, images):
    red, green, blue = np.moveaxis(images[[2]] / 255, 3, 0)
    color = [[0, 2, 0], [0, 0, 1], [1, 0, 0], [0, 0, -0.5]]
    expected = np.stack([blue, np.minimum(2 * red, 1), np.maximum(green - 0.5, 0)], 3)
    assert_close(sample_images(backend, images, [2], color=color), expected)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 6, 9), (5, 11, 2), (70, 32, 32)])
def test_random_matrices_match_a_sum_of_tent_functions(shape, backend, rng):
    count, height, width = shape
    images = rng.integers(256, size=(*shape, 3), dtype=np.uint8)
    indices = rng.integers(count, size=count + 1)
    affine = np.float32(IDENTITY_AFFINE + rng.normal(0, (0.3, 0.3, 2), (count + 1, 2, 3)))
    color = np.float32(IDENTITY_COLOR + rng.normal(0, 0.2, (count + 1, 4, 3)))
    grid = np.vstack([np.indices((height, width)).reshape(2, -1), np.ones(height * width)])

    def compute_tent_weights(positions, size):
        return np.maximum(1 - abs(positions.clip(0, size - 1)[:, None] - np.arange(size)), 0)

    def compute_expected(index, affine, color):
        rows, columns = affine @ grid
        lines = np.tensordot(compute_tent_weights(rows, height), images[index] / 255, 1)
        pixels = np.einsum("pw,pwc->pc", compute_tent_weights(columns, width), lines)
        return (pixels @ color[:3] + color[3]).clip(0, 1).reshape(height, width, 3)

    batch = sample_images(backend, images, indices, affine, color)
    assert_close(batch, list(map(compute_expected, indices, affine, color)))
