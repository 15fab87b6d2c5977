import numpy as np
import pytest

from scratchnet import Tensor, get_backend, nn
from scratchnet.data.augment import Augmentation
from scratchnet.data.batches import NO_CLASS, ImageBatches

LABELS = np.array([0, 1, 2, 3] * 2 + [0, 1] + [NO_CLASS] * 30)


def draw_batches(steps, size, seed=0, labels=LABELS, **settings):
    """Return the index of each sampled image, which is its gray level, and its target."""
    pixels = np.tile(np.arange(len(labels), dtype=np.uint8)[:, None, None, None], (1, 4, 4, 3))
    batches = ImageBatches(pixels, labels, 4, get_backend(), Augmentation(), **settings)
    pairs = [(x.numpy(), y.numpy()) for x, y in batches.draw(steps, size, [seed])]
    assert [len(x) for x, _ in pairs] == [size] * steps
    images, targets = map(np.concatenate, zip(*pairs, strict=True))
    return np.rint(images.mean((1, 2, 3)) * 255).astype(int), targets


@pytest.mark.parametrize(("steps", "size"), [(10, 3), (2, 15)])
def test_no_image_repeats_before_all_are_seen(steps, size):
    indices, _ = draw_batches(steps, size)
    assert np.sort(indices.reshape(3, 10)).tolist() == [list(range(10))] * 3


def test_the_order_depends_on_the_seed_alone():
    assert (
        draw_batches(2, 5)[0].tolist()
        == draw_batches(2, 5)[0].tolist()
        != draw_batches(2, 5, seed=1)[0].tolist()
    )


def test_targets_are_smoothed_and_a_negatives_target_is_uniform():
    indices, targets = draw_batches(5, 8, label_smoothing=0.2, negative_fraction=0.3)
    for label, target in zip(LABELS[indices], targets, strict=True):
        expected = [0.25 if label < 0 else 0.85 if c == label else 0.05 for c in range(4)]
        np.testing.assert_allclose(target, expected, rtol=1e-6)


def test_negatives_are_their_fraction_of_a_batch_however_many_there_are():
    indices, _ = draw_batches(40, 50, negative_fraction=0.1)
    assert (LABELS[indices] == NO_CLASS).mean() == pytest.approx(0.1, abs=0.02)


def test_an_empty_data_set_raises_instead_of_looping():
    with pytest.raises(ValueError, match="no images"):
        ImageBatches(np.zeros((0, 4, 4, 3), np.uint8), LABELS[:0], 4, get_backend(), Augmentation())


@pytest.mark.parametrize(
    ("shape", "classes", "message"),
    [
        ((39, 4, 4, 3), 4, "expected pixels"),
        ((40, 4, 5, 3), 4, "expected pixels"),
        ((40, 4, 4, 1), 4, "expected pixels"),
        ((40, 4, 4, 3), 3, "expected labels below num_classes=3"),
    ],
)
def test_data_that_a_kernel_would_read_out_of_bounds_is_refused(shape, classes, message):
    with pytest.raises(ValueError, match=message):
        ImageBatches(np.zeros(shape, np.uint8), LABELS, classes, get_backend(), Augmentation())


def test_a_crop_is_any_whole_pixel_shift_of_the_image_on_black(backend, rng):
    image = rng.integers(1, 256, size=(1, 3, 3, 3), dtype=np.uint8)
    crops = Augmentation(crop=1).apply(backend, image, np.zeros(80, int), rng)
    padded = np.pad(image[0], [(1, 1), (1, 1), (0, 0)])
    expected = {padded[y : y + 3, x : x + 3].tobytes() for y, x in np.ndindex(3, 3)}
    assert {x.tobytes() for x in np.rint(backend.to_host(crops) * 255).astype("B")} == expected


@pytest.mark.parametrize("transform", ["blur", "shade", "cover"])
def test_a_transform_affects_its_fraction_of_the_images(rng, transform):
    backend, image = get_backend(), rng.integers(1, 100, size=(1, 16, 16, 3), dtype=np.uint8)
    images = Augmentation(**{transform: 0.3}).apply(backend, image, np.zeros(2000, int), rng)
    is_changed = abs(backend.to_host(images) - image / 255).max((1, 2, 3)) > 1e-5
    assert is_changed.mean() == pytest.approx(0.3, abs=0.04)


def test_balance_repeats_a_rare_class_by_the_root_of_its_rarity():
    labels = np.repeat([0, 1, 2], [18, 2, 14])
    indices, _ = draw_batches(1, 38, labels=labels, balance=True)
    assert np.bincount(labels[indices]).tolist() == [18, 6, 14]


def test_a_window_of_the_outputs_size_is_an_exact_crop_or_its_mirror_image(backend, rng):
    image = rng.integers(256, size=(1, 8, 8, 3), dtype=np.uint8)
    augmentation = Augmentation(window=(0.75, 0.75), mirror=True)
    actual = augmentation.apply(
        backend, backend.store_dataset(image), np.zeros(200, int), rng, side=6
    )
    crops = [image[0, y : y + 6, x : x + 6] for y, x in np.ndindex(3, 3)]
    expected = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    assert {
        view.tobytes() for view in np.rint(backend.to_host(actual) * 255).astype("B")
    } == expected


def test_a_whole_image_is_sampled_as_a_network_resizes_it(backend, rng):
    images = rng.integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    actual = Augmentation().apply(
        backend, backend.store_dataset(images), np.arange(2), rng, side=11
    )
    expected = nn.Resize(11)(Tensor(images / np.float32(255))).numpy()
    np.testing.assert_allclose(backend.to_host(actual), expected, atol=1e-5)
