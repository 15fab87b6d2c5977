import hashlib
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from scratchnet.data import use_legacy_rules
from scratchnet.data.dataset import read_catalog
from scratchnet.data.splits import load_held_out, load_training_data
from scratchnet.errors import InputError
from tests.data.samples import make_track_paths, write_images


def load_data(root, **options):
    return load_training_data(read_catalog(root), 8, **options)


def load_scored_images(root, data):
    return load_held_out(read_catalog(root), 8, data.seen)


def make_numbered_paths(directory, count):
    return [f"{directory}/{i}.png" for i in range(count)]


def collect_groups(data, get_group):
    return [{get_group(path) for path in side.paths} for side in (data.train, data.validation)]


@pytest.fixture
def tracks(tmp_path):
    write_images(
        tmp_path / "data", *make_track_paths("a", range(10)), *make_track_paths("b", range(20))
    )
    return tmp_path / "data"


def test_pixels_labels_and_paths_stay_aligned(tracks):
    steps = []
    data = load_data(tracks, progress=lambda *step: steps.append(step))
    assert steps[-1] == (90, 90)
    for images in (data.train, data.validation, data.train.subset([40, 2])):
        for pixels, label, path in zip(images.pixels, images.labels, images.paths, strict=True):
            with Image.open(tracks / path) as image:
                np.testing.assert_array_equal(pixels, image)
            assert data.classes[label].key == path[0]


@pytest.mark.parametrize("seed", range(3))
def test_each_class_gives_its_fraction_in_whole_tracks(tracks, seed):
    data = load_data(tracks, validation=0.2, seed=seed)
    assert np.bincount(data.validation.labels).tolist() == [6, 12]
    assert set.isdisjoint(*collect_groups(data, lambda path: path[:7]))
    assert "keeping tracks on one side" in data.notes[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_camera_stays_on_one_side_in_every_class(tmp_path, seed):
    for directory in (f"{key}/cam{camera}" for key in "ab" for camera in range(5)):
        write_images(tmp_path, *make_numbered_paths(directory, 2))
    train, validation = collect_groups(
        load_data(tmp_path, validation=0.2, seed=seed), lambda path: path[2:6]
    )
    assert (len(train), len(validation)) == (4, 1)


def test_a_subdirectory_with_a_whole_class_is_not_a_camera(tmp_path):
    write_images(
        tmp_path, *make_numbered_paths("a/images", 10), *make_numbered_paths("b/images", 10)
    )
    assert load_data(tmp_path).validation.labels.tolist() == [0, 1]


@pytest.mark.parametrize(("brightness", "group_by"), [(1, "none"), (0.8, "auto")])
def test_copies_stay_on_one_side(tmp_path, brightness, group_by):
    paths = make_numbered_paths("a", 10) + make_numbered_paths("b", 10)
    write_images(tmp_path, *paths)
    for path in paths:
        with Image.open(tmp_path / path) as image:
            ImageEnhance.Brightness(image).enhance(brightness).save(tmp_path / f"{path}.bmp")
    train, validation = collect_groups(
        load_data(tmp_path, validation=0.5, group_by=group_by), lambda p: p[:3]
    )
    assert (len(train), len(validation)) == (10, 10)


def test_classes_of_nothing_but_near_duplicates_are_refused(tmp_path):
    write_images(tmp_path, "a/0.png", "b/0.png")
    for key in "ab":
        with Image.open(tmp_path / key / "0.png") as image:
            ImageEnhance.Brightness(image).enhance(0.9).save(tmp_path / key / "1.png")
    with pytest.raises(InputError, match="--group-by that doesn't keep near-duplicate images"):
        load_data(tmp_path)
    with use_legacy_rules():
        assert len(load_data(tmp_path).validation) == 2


def test_a_pattern_picks_the_groups(tracks):
    data = load_data(tracks, validation=0.3, group_by=r"_(\d+)\.png")
    assert [len(side) for side in collect_groups(data, lambda path: path[-9:])] == [2, 1]


def test_a_class_too_small_to_split_is_trained_on_and_named(tracks):
    write_images(tracks, *make_track_paths("rare", [0]))
    data = load_data(tracks)
    assert (data.train.labels == 2).sum() == 3
    assert data.notes[-1].endswith("not validated: rare")


def test_a_given_validation_split_is_used_unless_the_fraction_is_zero(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png", "val/a/1.png", "test/a/1.png")
    assert load_data(tmp_path, validation=0.9).validation.paths == ("val/a/1.png",)
    data = load_data(tmp_path, validation=0)
    assert (len(data.train), data.validation.pixels.shape) == (3, (0, 8, 8, 3))


def test_the_digest_depends_on_the_data_and_not_on_its_path(tracks, tmp_path):
    digest = load_data(tracks).digest
    moved = tracks.rename(tmp_path / "moved")
    assert load_data(moved).digest == digest
    assert load_data(moved, seed=1).digest != digest
    Image.new("RGB", (8, 8)).save(moved / "a/00000_00000.png")
    assert load_data(moved).digest != digest


def test_renaming_the_tracks_away_changes_the_digest_even_with_no_split(tracks):
    digest = load_data(tracks, validation=0).digest
    for path in [*tracks.rglob("*.png")]:
        path.rename(path.with_name(f"sign {path.name}"))
    assert not load_data(tracks, validation=0).digest.startswith(digest)


def test_one_image_under_two_labels_gets_a_note(tracks):
    shutil.copy(tracks / "a/00000_00000.png", tracks / "b/copy.png")
    assert load_data(tracks).notes[0].endswith("a/00000_00000.png = b/copy.png")


@pytest.mark.parametrize(
    ("paths", "options", "cause"),
    [
        (make_numbered_paths("train/a", 2), {}, "`a` is the only class"),
        (["test/a/1.png"], {}, "no training images; put their class directories"),
        (["train/a/1.png", "train/b/1.png", "test/c/1.png"], {}, "`c` has no training images"),
        (["a/1.png", "b/1.png"], {}, "no class has images to spare"),
        (
            make_track_paths("a", [0]) + make_track_paths("b", [0]),
            {},
            "doesn't keep tracks together",
        ),
        (["a/1.png", "b/1.png"], {"validation": 1.0}, "can't validate on 1.0"),
        (["a/1.png", "b/1.png"], {"group_by": "tracks"}, "choose from auto"),
        (["a/1.png", "b/1.png"], {"group_by": "(cam"}, "choose from auto"),
        (["a/1.png", "b/1.png"], {"group_by": "(cam)"}, "matches no path"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(tmp_path, paths, options, cause):
    write_images(tmp_path, *paths)
    with pytest.raises(InputError, match=cause):
        load_data(tmp_path, **options)


def test_every_unreadable_image_is_reported_at_once(tracks):
    for name in ("a/x.png", "b/y.heic"):
        (tracks / name).touch()
    with pytest.raises(InputError, match=r"x\.png: .*\n.*y\.heic: "):
        load_data(tracks)


def test_data_too_large_for_memory_is_refused_with_what_would_fit(tracks):
    with pytest.raises(InputError, match="don't fit in memory; use at most 0 images"):
        load_training_data(read_catalog(tracks), 1_000_000)


@pytest.mark.parametrize("group_by", ["auto", "none"])
def test_unsplit_data_is_scored_on_unseen_images_even_after_resizing(tracks, group_by):
    data = load_data(tracks, group_by=group_by)
    for path in tracks.rglob("*.png"):
        with Image.open(path) as image:
            image.resize((13, 11)).save(path)
    held = load_scored_images(tracks, data)
    assert (held.split, held.images.paths) == ("unseen", data.validation.paths)
    assert held.notes[0].endswith(": 81")


@pytest.mark.parametrize(("directory", "split"), [("test", "test"), ("val", "validation")])
def test_training_images_and_tracks_are_never_scored(tmp_path, directory, split):
    write_images(tmp_path, *make_track_paths("train/a", [0]), *make_track_paths("train/b", [1]))
    data = load_data(tmp_path, validation=0)
    write_images(tmp_path / directory, "a/00000_00009.png", "b/00000_00009.png")
    shutil.copy(tmp_path / "train/a/00000_00000.png", tmp_path / directory / "a/renamed.png")
    held = load_scored_images(tmp_path, data)
    assert (held.split, held.images.paths) == (split, (f"{directory}/b/00000_00009.png",))


def test_nothing_left_to_score_is_an_error(tracks):
    with pytest.raises(InputError, match="all 90 images that could be scored repeat"):
        load_scored_images(tracks, load_data(tracks, validation=0))


def test_fingerprints_keep_the_values_that_model_files_store(tmp_path):
    for key, gray in (("a", 0), ("b", 255)):
        (tmp_path / key).mkdir()
        Image.new("L", (1, 1), gray).save(tmp_path / key / "00007_00000.png")
    contents = (bytes(192), b"\xff" * 192, b"a/7", b"b/7")
    expected = [int.from_bytes(hashlib.sha256(c).digest()[:8], "little") for c in contents]
    assert load_data(tmp_path, validation=0).seen.tolist() == sorted(expected)


def test_an_unreadable_table_is_named_when_it_leaves_one_class(tmp_path):
    write_images(tmp_path, "images/1.png", "images/2.png")
    (tmp_path / "labels.csv").write_bytes(b"path,label\n1.png,\x81 ")
    with pytest.raises(InputError, match=r"labels\.csv: the text is not UTF-8"):
        load_data(tmp_path)


@pytest.mark.parametrize("test", ["TEST/c.png", "test/stop/c.png"])
@pytest.mark.parametrize("prefix", ["", "DATA/"])
def test_a_test_directory_is_never_trained_on_as_a_class(tmp_path, prefix, test):
    write_images(tmp_path, f"{prefix}stop/a.png", f"{prefix}yield/b.png", test)
    with pytest.raises(InputError) as raised:
        load_data(tmp_path, validation=0)
    assert any("is not named train, val or test" in fault for fault in raised.value.faults)


def test_a_corrupt_test_image_is_found_before_training(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/2.png", "test/a/3.png")
    (tmp_path / "test/a/3.png").write_text("junk")
    with pytest.raises(InputError, match=r"3\.png"):
        load_data(tmp_path, validation=0)


def test_a_validation_split_of_training_tracks_is_resampled(tmp_path):
    for key in "ab":
        write_images(tmp_path, *make_track_paths(f"train/{key}", range(5)))
        write_images(tmp_path, *(f"val/{key}/{track:05}_00009.png" for track in range(5)))
    data = load_data(tmp_path)
    trained, held = (
        {path.split("/", 1)[1][:7] for path in part.paths} for part in (data.train, data.validation)
    )
    assert (len(trained), len(held), len(trained | held)) == (8, 2, 10)
    assert "split again" in " ".join(data.notes)


def test_a_validation_image_that_repeats_a_training_one_is_excluded(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/2.png", "val/a/3.png", "val/b/4.png")
    shutil.copy(tmp_path / "train/a/1.png", tmp_path / "val/a/copy.png")
    data = load_data(tmp_path)
    assert (len(data.train), data.validation.paths) == (2, ("val/a/3.png", "val/b/4.png"))
    assert "Validation images excluded" in data.notes[-1]
