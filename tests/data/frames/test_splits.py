import shutil

import pytest
from PIL import Image, ImageOps

from scratchnet.data.fingerprints import SplitRecord, create_empty_fingerprints
from scratchnet.data.frames import held_out_frames, read_frames, split_frames
from scratchnet.errors import InputError
from tests.data.frames import samples
from tests.data.frames.samples import add_frame, draw_scene, write_file
from tests.data.samples import get_shared_data


def make_cars(i):
    return [("car", i % 50, 2, i % 50 + 9, 12), ("car", 60, 14 + i // 50, 70, 30)]


def add_frames(root, pattern, count):
    for i in range(count):
        add_frame(root, pattern.format(i), make_cars(i))


def add_recording(root, pattern, timesteps, camera="north"):
    """Write frames of one fixed camera, in which a 2×2 object moves."""
    for i in timesteps:
        image = draw_scene(camera)
        image.paste((255, 255, 255), (i % 70, 5 + i // 70, i % 70 + 2, 7 + i // 70))
        add_frame(root, pattern.format(i), make_cars(i), image)


def get_names(frames):
    return [frame.name for frame in frames]


def read_held_out(directory, split):
    return held_out_frames(read_frames(directory), split.seen, split.held)


def test_a_sampled_split_depends_on_its_seed_and_survives_moving_the_data(tmp_path):
    add_frames(tmp_path / "here", "{}", 40)
    data = read_frames(tmp_path / "here")
    split = split_frames(data, seed=1)
    assert (len(split.train), len(split.validation)) == (36, 4)
    assert split_frames(data, seed=2).digest != split.digest
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    assert split_frames(read_frames(moved), seed=1).digest == split.digest
    held = read_held_out(moved, split)
    assert (held.split, get_names(held.frames)) == ("validation", get_names(split.validation))
    add_frame(moved, "new", make_cars(45))
    held = read_held_out(moved, split)
    assert (held.split, len(held.frames)) == ("unseen", 5)


def test_digest_changes_with_a_box_a_class_or_the_pixels(tmp_path):
    changes = [
        lambda: add_frame(tmp_path, "0", make_cars(0)),
        lambda: add_frame(tmp_path, "0", make_cars(1)),
        lambda: add_frame(tmp_path, "0", make_cars(1), draw_scene("other")),
        lambda: write_file(tmp_path / "classes.txt", "van\nbus\n行人"),
    ]
    digests = {(change(), split_frames(read_frames(tmp_path)).digest)[1] for change in changes}
    assert len(digests) == len(changes)


@pytest.mark.parametrize(
    ("pattern", "group_by", "expected_note"),
    [
        ("g{0}_jpg.rf.{1}f3", "none", "copies of one source frame"),
        ("images/g{0}_/{1}", "auto", "subdirectories"),
        ("g{0}_{1}", "g([0-9]+)_", "matches of"),
    ],
)
def test_groups_stay_on_one_side(pattern, group_by, expected_note, tmp_path):
    for i in range(30):
        add_frame(tmp_path, pattern.format(i % 10, i), make_cars(i))
    split = split_frames(read_frames(tmp_path), group_by=group_by)
    assert len({frame.path.split("_")[0] for frame in split.validation}) == 1
    assert len(split.validation) == 3 and expected_note in str(split.notes)


def test_near_identical_frames_stay_on_one_side(tmp_path):
    for camera in range(10):
        add_recording(tmp_path, f"{camera}-{{}}", range(3), camera)
    split = split_frames(read_frames(tmp_path))
    assert (
        len(split.validation) == 3 and len({name[0] for name in get_names(split.validation)}) == 1
    )


@pytest.mark.parametrize("cameras", [1, 2])
def test_fixed_cameras_are_split_into_runs(cameras, tmp_path):
    for camera in range(cameras):
        add_recording(tmp_path, f"{camera}-{{}}", range(80 // cameras), camera)
    split = split_frames(read_frames(tmp_path))
    assert len(split.validation) == 8 and "runs of consecutive" in str(split.notes)
    assert get_names(read_held_out(tmp_path, split).frames) == get_names(split.validation)


@pytest.mark.parametrize(("speed", "minimum_gap"), [(0.5, 7), (1, 4), (17, 2)])
def test_the_neighbors_of_validation_frames_are_not_trained_on(speed, minimum_gap, tmp_path):
    """A box 10 px wide has an IoU under 0.5 once it has moved 3.34 px. Another one is parked."""
    for index in range(60):
        image, left = draw_scene("north"), index * speed % 67
        image.paste((255, 255, 255), (index, 5, index + 2, 7))
        boxes = [("car", left, 2, left + 10, 12), ("car", 60, 14, 70, 30)]
        add_frame(tmp_path, f"{index}", boxes, image)
    data = read_frames(tmp_path)
    for seed in range(4):
        first = split_frames(data, seed=seed)
        fine_tuning = split_frames(data, seed=9, previous=(first.seen, first.held))
        for split in (first, fine_tuning):
            gaps = [abs(int(a.name) - int(b.name)) for a in split.train for b in split.validation]
            assert min(gaps) >= minimum_gap and len(split.train) >= 24
            held_out = held_out_frames(data, split.seen, split.held)
            assert get_names(held_out.frames) == get_names(first.validation)


def test_data_with_a_directory_per_class_is_split(tmp_path):
    for i in range(20):
        class_name = samples.CLASS_NAMES[i % 2]
        add_frame(tmp_path, f"{class_name}/{i}", [(class_name, i, 1, 30, 30)])
    assert len(split_frames(read_frames(tmp_path)).validation) == 2


def test_a_rare_class_stays_in_training(tmp_path):
    add_frames(tmp_path, "{}", 5)
    add_frame(tmp_path, "rare", [*make_cars(9), ("bus", 1, 1, 9, 9)])
    data = read_frames(tmp_path)
    for seed in range(20):
        assert "rare" in get_names(split_frames(data, validation=0.5, seed=seed).train)


def test_a_single_frame_trains_without_validation_and_cannot_be_scored(tmp_path):
    add_frames(tmp_path, "{}", 1)
    split = split_frames(read_frames(tmp_path))
    assert len(split.train) == 1 and not split.validation and "No validation" in str(split.notes)
    with pytest.raises(InputError, match="were trained or validated on"):
        read_held_out(tmp_path, split)


@pytest.mark.parametrize(("text", "cause"), [("", "no training frame has a box"), ("7", "0.txt:1")])
def test_a_set_with_faults_or_no_boxes_is_refused(text, cause, tmp_path):
    add_frames(tmp_path, "{}", 1)
    write_file(tmp_path / "0.txt", text)
    with pytest.raises(InputError, match=cause):
        split_frames(read_frames(tmp_path))


def test_test_frames_are_scored_and_never_trained_on(tmp_path):
    for i, name in enumerate(["train/a", "valid/b", "test/c"]):
        add_frame(tmp_path, name, make_cars(i))
    add_frame(tmp_path, "test/b again", make_cars(1), draw_scene("valid/b"))
    data = read_frames(tmp_path)
    assert get_names(split_frames(data, validation=0).train) == ["a", "b"]
    held = read_held_out(tmp_path, split_frames(data))
    assert (held.split, get_names(held.frames)) == ("test", ["c"]) and "used to validate" in str(
        held.notes
    )
    assert len(held_out_frames(data, create_empty_fingerprints(), SplitRecord()).frames) == 2


def test_one_directory_given_for_both_splits_is_resampled(tmp_path):
    add_frames(tmp_path, "all/{}", 10)
    write_file(tmp_path / "data.yaml", "train: all\nval: all")
    split = split_frames(read_frames(tmp_path))
    assert (len(split.train), len(split.validation)) == (9, 1)
    assert get_names(read_held_out(tmp_path, split).frames) == get_names(split.validation)


def test_copies_of_training_frames_are_not_validated_on_or_scored(tmp_path):
    add_frames(tmp_path, "train/f{}_jpg.rf.aa", 4)
    image = [draw_scene(f"train/f{i}_jpg.rf.aa") for i in range(3)]
    mirrored = [(name, 80 - x1, y0, 80 - x0, y1) for name, x0, y0, x1, y1 in make_cars(1)]
    doubled = [(name, *(2 * corner for corner in corners)) for name, *corners in make_cars(2)]
    add_frame(tmp_path, "valid/relabeled", make_cars(20), image[0])
    add_frame(tmp_path, "valid/mirrored", mirrored, ImageOps.mirror(image[1]))
    add_frame(tmp_path, "valid/enlarged", doubled, image[2].resize((160, 80)), ".jpg")
    add_frame(tmp_path, "valid/f3_jpg.rf.bb", make_cars(21))
    add_frame(tmp_path, "valid/new", make_cars(22))
    split = split_frames(read_frames(tmp_path))
    assert (
        get_names(split.validation) == get_names(read_held_out(tmp_path, split).frames) == ["new"]
    )


def test_a_source_name_in_unrelated_data_is_not_a_training_frame(tmp_path):
    add_frame(tmp_path / "one", "frame_0001_jpg.rf.aa", make_cars(0))
    add_frame(tmp_path / "two", "frame_0001_jpg.rf.bb", make_cars(0))
    split = split_frames(read_frames(tmp_path / "one"))
    assert len(read_held_out(tmp_path / "two", split).frames) == 1


def test_other_frames_of_a_fixed_camera_are_scored_even_with_the_same_parked_cars(tmp_path):
    add_recording(tmp_path, "train/{}", range(4))
    add_recording(tmp_path, "valid/{}", range(4, 8))
    for label in tmp_path.glob("*/*.txt"):
        write_file(label, samples.make_yolo_text(make_cars(0)))
    assert len(read_held_out(tmp_path, split_frames(read_frames(tmp_path))).frames) == 4


def test_fine_tuning_keeps_the_previous_split(tmp_path):
    add_frames(tmp_path, "{}", 20)
    first = split_frames(read_frames(tmp_path))
    previous = first.seen, first.held
    again = split_frames(read_frames(tmp_path), seed=5, previous=previous)
    assert get_names(again.validation) == get_names(first.validation)
    add_frames(tmp_path, "new{}", 40)
    grown = split_frames(read_frames(tmp_path), previous=previous)
    assert len(grown.validation) == 6 and not {*get_names(grown.validation)} & {
        *get_names(first.train)
    }


def test_fingerprints_never_change(tmp_path):
    add_frame(tmp_path, "a", make_cars(0), Image.linear_gradient("L").resize((80, 40)))
    assert split_frames(read_frames(tmp_path)).seen.tolist() == [
        7700498181331950331,
        10743285612003000319,
    ]


@pytest.mark.parametrize(("name", "frames", "held"), [("highway", 626, 90), ("junctions", 236, 44)])
def test_all_real_validation_frames_are_scored(name, frames, held):
    data = read_frames(get_shared_data(name))
    split = split_frames(data)
    assert len(data.frames) == frames and len(split.validation) == held
    assert len(held_out_frames(data, split.seen, split.held).frames) == held
