"""Resized and recompressed copies of training images are never validated or tested on."""

import hashlib

import numpy as np
import pytest
from PIL import Image

from scratchnet import nn
from scratchnet.data import fingerprints, use_legacy_rules
from scratchnet.data.dataset import read_catalog
from scratchnet.data.fingerprints import SplitRecord
from scratchnet.data.frames import held_out_frames, read_frames, split_frames
from scratchnet.data.splits import load_held_out, load_training_data, load_validation
from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from tests.data.samples import get_shared_data

CARS = [(0.113, 0.207, 0.291, 0.366), (0.52, 0.611, 0.743, 0.802)]


def draw_scene(seed):
    cells = np.random.default_rng(seed).integers(40, 216, (9, 12, 3), np.uint8)
    return Image.fromarray(cells).resize((240, 180), Image.Resampling.BICUBIC)


def save_image(image, path, scale=1, quality=95):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.resize([round(scale * length) for length in image.size]).save(path, quality=quality)


def save_scenes(directory, seeds, prefix="", **encoding):
    for seed in seeds:
        save_image(draw_scene(seed), directory / f"{seed % 2}/{prefix}{seed}.jpg", **encoding)


def save_frame(image, corners, path, scale=1, quality=95):
    """The corners are rounded to whole pixels, as labeling tools round them."""
    save_image(image, path, scale, quality)
    size = np.tile(image.size, 2) * scale
    start, end = np.hsplit((np.array(corners) * size).round() / size, 2)
    np.savetxt(path.with_suffix(".txt"), np.c_[(start + end) / 2, end - start], "0 %f %f %f %f")


def get_stems(paths):
    return sorted(path.rpartition("/")[2].removesuffix(".jpg") for path in paths)


@pytest.mark.parametrize("side", [32, 256])
@pytest.mark.parametrize(("scale", "quality"), [(0.5, 50), (2, 75)])
def test_copies_in_given_splits_are_excluded_and_counted(side, scale, quality, tmp_path):
    save_scenes(tmp_path / "train", range(4))
    for split, seeds in ("val", [4, 5, 6]), ("test", [7]):
        save_scenes(tmp_path / split, seeds)
        save_scenes(tmp_path / split, [0, 1], "copy", scale=scale, quality=quality)
    save_scenes(tmp_path / "test", [4], "copy", scale=scale, quality=quality)
    catalog = read_catalog(tmp_path)
    data = load_training_data(catalog, side)
    assert get_stems(data.validation.paths) == ["4", "5", "6"] and data.notes[-1].endswith(": 2")
    test = load_held_out(catalog, side, data.seen, held=data.held)
    assert get_stems(test.images.paths) == ["7"]
    assert [note[-3:] for note in test.notes] == [": 2", ": 1"]


@pytest.mark.parametrize("group_by", ["auto", "none"])
def test_a_sampled_split_has_no_copy_of_a_training_image(group_by, tmp_path):
    save_scenes(tmp_path, range(20))
    save_scenes(tmp_path, range(12), "copy", scale=0.5, quality=60)
    data = load_training_data(read_catalog(tmp_path), 32, validation=0.4, group_by=group_by)
    train, validation = (
        {stem.removeprefix("copy") for stem in get_stems(part.paths)}
        for part in (data.train, data.validation)
    )
    assert validation and train.isdisjoint(validation)


def test_a_model_file_keeps_its_split_in_a_recompressed_data_set(tmp_path):
    save_scenes(tmp_path / "original", range(20))
    save_scenes(tmp_path / "copy", range(20), scale=0.6, quality=70)
    original, copy = (read_catalog(tmp_path / name) for name in ("original", "copy"))
    data = load_training_data(original, 32, validation=0.2, test=0.2)
    Model(nn.Linear(3, 2), data.classes, 32, seen=data.seen, held=data.held).save(tmp_path / "m")
    model = Model.load(tmp_path / "m")
    expected = load_held_out(original, 32, data.seen, held=data.held).images.paths
    assert len(expected) == 4
    assert load_held_out(copy, 32, model.seen, held=model.held).images.paths == expected
    assert load_validation(copy, 32, model.seen, model.held).images.paths == data.validation.paths
    student = load_training_data(copy, 32, seed=3, previous=(model.seen, model.held))
    assert (student.train.paths, student.validation.paths) == (
        data.train.paths,
        data.validation.paths,
    )


def test_a_copy_is_excluded_under_another_label(tmp_path):
    save_scenes(tmp_path / "train", range(4))
    save_image(draw_scene(0), tmp_path / "test/1/copy.jpg", quality=70)
    data = load_training_data(catalog := read_catalog(tmp_path), 32, validation=0)
    with pytest.raises(InputError, match="all 1 images that could be scored repeat"):
        load_held_out(catalog, 32, data.seen, held=data.held)


def test_copied_frames_are_excluded_when_mirrored_or_relabeled(tmp_path):
    for seed in range(3):
        save_frame(draw_scene(seed), CARS, tmp_path / f"train/{seed}.jpg")
    mirrored = draw_scene(1).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    save_frame(draw_scene(0), CARS, tmp_path / "val/resized.jpg", 0.5, 50)
    save_frame(mirrored, [(1 - r, t, 1 - x, b) for x, t, r, b in CARS], tmp_path / "val/m.jpg", 2)
    save_frame(draw_scene(2), CARS[:1], tmp_path / "val/relabeled.jpg", quality=70)
    save_frame(draw_scene(3), CARS, tmp_path / "val/new.jpg")
    split = split_frames(read_frames(tmp_path))
    assert [frame.name for frame in split.validation] == ["new"]
    assert "excluded because they repeat a training frame: 3" in str(split.notes)
    scored = held_out_frames(read_frames(tmp_path / "val"), split.seen, split.held)
    assert [frame.name for frame in scored.frames] == ["new"]


def test_a_validation_split_of_copies_is_replaced_by_originals(tmp_path):
    for seed in range(10):
        save_frame(draw_scene(seed), CARS, tmp_path / f"train/{seed}.jpg")
        save_frame(draw_scene(seed), CARS, tmp_path / f"val/{seed}.jpg", quality=70)
    split = split_frames(read_frames(tmp_path))
    (frame,) = split.validation
    assert frame.split == "train" and frame.name not in {other.name for other in split.train}


def test_a_fixed_cameras_frames_are_distinguished_by_tiny_objects(tmp_path):
    def save_timestep(index, name, **encoding):
        image, left = draw_scene(0), 20 + 30 * index
        image.paste("white", (left, 90, left + 2, 92))
        corners = np.array([(left, 90, left + 2, 92)]) / np.tile(image.size, 2)
        save_frame(image, corners, tmp_path / f"{name}.jpg", **encoding)

    for index in range(6):
        save_timestep(index, f"{'val' if index % 2 else 'train'}/{index}")
    save_timestep(2, "val/copy", scale=1.5, quality=70)
    assert [frame.name for frame in split_frames(read_frames(tmp_path)).validation] == [*"135"]


def test_a_model_without_sketches_recognizes_its_narrow_16_bit_images(tmp_path):
    for seed in range(8):
        values = np.asarray(draw_scene(seed).convert("L"), np.uint16) * 8 + 7000
        save_image(Image.fromarray(values), tmp_path / f"{seed % 2}/{seed}.png")
    catalog = read_catalog(tmp_path)
    with use_legacy_rules():
        data = load_training_data(catalog, 32, validation=0.25)
    scored = load_held_out(catalog, 32, data.seen, held=SplitRecord(data.held.validation))
    assert (scored.split, scored.images.paths) == ("validation", data.validation.paths)
    assert np.ptp(data.validation.pixels) < 10 < 200 < np.ptp(scored.images.pixels)


def sketch_features(features, side=32):
    count = len(features)
    return fingerprints.compute_sketches(features, np.zeros((count, 32)), [False] * count, side)


def test_the_indexed_search_matches_the_exhaustive_one(rng, monkeypatch):
    features = rng.normal(0, 0.1, (2000, 40))
    record = sketch_features(features).build_record()
    queries = sketch_features(features + rng.normal(0, 0.007, features.shape))
    expected = queries.match_record(record)
    assert 0.2 < expected.mean() < 0.8
    monkeypatch.setattr(fingerprints, "_MAX_EXHAUSTIVE_PAIRS", 0)
    assert np.array_equal(queries.match_record(record), expected)


def test_a_sketch_has_no_linear_trace_of_its_image(rng):
    features = rng.normal(0, 0.1, (4000, 40))
    bits = np.unpackbits(sketch_features(features).codes[0].view(np.uint8), axis=1)
    assert np.abs(np.corrcoef(bits.T, features.T)[:256, 256:]).max() < 0.08


@pytest.mark.parametrize(("side", "expected"), [(32, "538f4c6f6123"), (64, "cbe20822bcb4")])
def test_sketches_never_change(side, expected):
    pixels = (np.arange(side * side * 3) ** 2 // 97 % 251).astype(np.uint8).reshape(1, side, -1, 3)
    annotations = [fingerprints.embed_class("晴"), fingerprints.embed_boxes(np.array(CARS))]
    features = fingerprints.compute_features(pixels).repeat(2, axis=0)
    codes = fingerprints.compute_sketches(features, annotations, [False] * 2, side).codes
    assert hashlib.sha256(codes.tobytes()).hexdigest()[:12] == expected


def test_malformed_sketches_are_refused():
    with pytest.raises(ValueError, match=r"shape \[N, 4\]"):
        SplitRecord(train_sketches=np.zeros(8, np.uint64))


def test_a_real_test_set_without_copies_keeps_every_image():
    catalog = read_catalog(get_shared_data("weather"))
    data = load_training_data(catalog, 32)
    test = load_held_out(catalog, 32, data.seen, held=data.held)
    assert (len(data.validation), len(test.images)) == (272, 270)
