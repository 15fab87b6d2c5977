import numpy as np
import pytest
import yaml
from PIL import Image

from scratchnet.data.splits import load_held_out, load_training_data
from scratchnet.errors import InputError
from scratchnet_apps.demo import synthetic
from scratchnet_apps.demo.synthetic import (
    STREET_CLASSES,
    draw_frame,
    write_sign_dataset,
    write_street_dataset,
)
from scratchnet_apps.signs.dataset import open_signs


def test_signs_are_learnable_and_share_no_track_with_their_test_split(tmp_path):
    write_sign_dataset(tmp_path, class_count=4, track_count=9, frame_count=3)
    catalog = open_signs(tmp_path)
    data = load_training_data(catalog, 16, validation=0)
    test = load_held_out(catalog, 16, data.seen).images
    assert (len(data.train), len(test)) == (4 * 9 * 3, 4 * 3 * 3)

    def standardize_centers(images):
        centers = images.pixels[:, 4:12, 4:12].reshape(len(images), -1).astype(float)
        return (centers - centers.mean(1, keepdims=True)) / centers.std(1, keepdims=True)

    nearest = np.argmax(standardize_centers(test) @ standardize_centers(data.train).T, axis=1)
    assert np.mean(data.train.labels[nearest] == test.labels) > 0.9


def test_the_seed_determines_the_sign_images(tmp_path):
    def write_and_read(name, seed):
        write_sign_dataset(tmp_path / name, class_count=12, track_count=1, frame_count=1, seed=seed)
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.png"))]

    assert write_and_read("first", 0) == write_and_read("again", 0) != write_and_read("other", 1)


def test_too_many_classes_are_rejected(tmp_path):
    with pytest.raises(InputError, match="1 to 12"):
        write_sign_dataset(tmp_path, class_count=13)


def draw_frames(count, size=(128, 128)):
    return [draw_frame(np.random.default_rng(seed), size) for seed in range(count)]


def count_covering_boxes(size, xyxy):
    mask = np.zeros(size[::-1], int)
    for left, top, right, bottom in xyxy.round().astype(int):
        mask[top:bottom, left:right] += 1
    return mask


@pytest.fixture
def black_streets(monkeypatch):
    monkeypatch.setattr(synthetic, "draw_empty_street", lambda size, _: (Image.new("RGB", size), 0))


def test_objects_of_every_class_are_disjoint_and_inside_the_frame():
    frames = draw_frames(30, (160, 96))
    for image, boxes in frames:
        assert (image.size, image.mode) == ((160, 96), "RGB")
        assert 8 <= boxes.sizes.min() <= boxes.sizes.max() <= 60
        assert np.count_nonzero(count_covering_boxes(image.size, boxes.xyxy)) == boxes.areas.sum()
    assert {label for _, boxes in frames for label in boxes.labels} == {0, 1, 2}


def test_a_box_is_tight_around_its_object(black_streets):
    for image, boxes in draw_frames(10):
        is_drawn = np.asarray(image).any(2)
        assert not is_drawn[count_covering_boxes(image.size, boxes.xyxy) == 0].any()
        for corners in boxes.xyxy.tolist():
            crop = image.crop(corners)
            assert crop.getbbox() == (0, 0, *crop.size)


def test_nine_times_the_area_holds_about_nine_times_the_objects():
    small, large = (sum(len(boxes) for _, boxes in draw_frames(20, (s, s))) for s in (128, 384))
    assert 7 < large / small < 11


def test_a_frame_too_small_for_any_object_is_empty():
    assert not any(len(boxes) for _, boxes in draw_frames(5, (6, 6)))


def test_a_street_dataset_is_in_yolo_format(tmp_path, black_streets):
    write_street_dataset(tmp_path, {"train": 3, "val": 2}, size=(160, 96))
    config = yaml.safe_load((tmp_path / "data.yaml").read_text())
    assert config == {"train": "images/train", "val": "images/val", "names": [*STREET_CLASSES]}
    paths = sorted(tmp_path.glob("images/*/*"))
    assert len({path.read_bytes() for path in paths}) == 5
    for path in paths:
        rows = np.loadtxt(tmp_path / "labels" / path.parent.name / f"{path.stem}.txt", ndmin=2)
        centers, half_sizes = rows[:, 1:3] * (160, 96), rows[:, 3:] * (80, 48)
        extent = *(centers - half_sizes).min(0), *(centers + half_sizes).max(0)
        with Image.open(path) as image:
            assert extent == pytest.approx(image.getbbox(), abs=0.01)


def test_the_seed_determines_the_street_images(tmp_path):
    files = []
    for index, seed in enumerate([0, 0, 1]):
        write_street_dataset(directory := tmp_path / str(index), {"train": 1}, seed=seed)
        files.append((directory / "images/train/0.png").read_bytes())
    assert files[0] == files[1] != files[2]
