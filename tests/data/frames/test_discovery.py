import json

import pytest
from PIL import Image, ImageOps

from scratchnet.data.frames import read_frames
from scratchnet.errors import InputError
from tests.data.frames import samples
from tests.data.frames.samples import (
    CLASS_NAMES,
    GROUND_TRUTH,
    add_frame,
    get_boxes,
    make_coco_record,
    make_voc_text,
    save_image,
    write_file,
)

CAR = [("car", 8, 4, 40, 20)]


@pytest.mark.parametrize("write_dataset", samples.DATASET_WRITERS)
def test_every_layout_gives_the_same_boxes_classes_and_splits(write_dataset, tmp_path):
    data = read_frames(write_dataset(tmp_path))
    unlabelled_count = (
        len(GROUND_TRUTH) if write_dataset is samples.write_kitti_archives else 0
    )  # its test images
    assert not data.faults and sum(data.event_counts.values()) == unlabelled_count
    assert {f"{f.split[:5]}/{f.name}": get_boxes(data, f) for f in data.frames} == GROUND_TRUTH
    assert [c.key for c in data.classes] == (
        CLASS_NAMES if data.label_format in ("YOLO", "COCO") else sorted(CLASS_NAMES)
    )
    assert all((data.root / f.path).is_file() and f.size == (80, 40) for f in data.frames)


@pytest.mark.parametrize(
    ("write_dataset", "subpath"),
    [
        (samples.write_roboflow_yolo, "valid"),
        (samples.write_roboflow_yolo, "valid/images"),
        (samples.write_darknet_lists, "data/valid.txt"),
        (samples.write_voc_devkit, "VOCdevkit/VOC2007/ImageSets/Main/val.txt"),
        (samples.write_official_coco, "annotations/instances_valid2017.json"),
        (samples.write_roboflow_coco, "valid/_annotations.coco.json"),
        (samples.write_voc_devkit, "VOCdevkit/VOC2007/ImageSets/Main/car_val.txt"),
        (samples.write_gtsdb_splits, "validIJCNN2013/gt.txt"),
    ],
)
def test_one_split_is_read_alone_with_the_whole_sets_names(write_dataset, subpath, tmp_path):
    write_dataset(tmp_path)
    data = read_frames(tmp_path / subpath)
    assert [get_boxes(data, frame) for frame in data.frames] == [GROUND_TRUTH["valid/c"]]
    assert not data.faults and not data.event_counts["unlabelled"]


def test_classes_without_names_keep_their_numbers(tmp_path):
    save_image(tmp_path / "a.png")
    write_file(tmp_path / "a.txt", "2 .5 .5 .5 .5")
    data = read_frames(tmp_path)
    assert [c.key for c in data.classes] == ["0", "1", "2"]
    assert data.frames[0].boxes.labels.tolist() == [2]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0\t0.3\t0.3\t0.4\t0.4\r\n\r\n",
        "0.0, 0.3, 0.3, 0.4, 0.4",
        "0,0.3,0.3,0.4,0.4,",
        "0;0,3;0,3;0,4;0,4\n;;;;",
        "# a comment\n  0  3e-1 .3 .4 .4 0.87",
        "0 0.1 0.1 0.5 0.2 0.3 0.5",
    ],
)
def test_yolo_lines_are_read_however_they_were_saved(text, tmp_path):
    add_frame(tmp_path, "路口 1", [])
    write_file(tmp_path / "路口 1.txt", text)
    data = read_frames(tmp_path)
    assert get_boxes(data, data.frames[0]) == CAR and not data.faults


def test_repairs_and_omissions_are_counted_and_are_not_faults(tmp_path):
    add_frame(tmp_path, "over", [("car", -2, 4, 40, 42)])
    add_frame(tmp_path, "twice", [*CAR, *CAR, ("bus", 8, 4, 40, 20)])
    save_image(tmp_path / "bare.png")
    write_file(tmp_path / "lost.txt", "0 .5 .5 .1 .1")
    write_file(tmp_path / "README.roboflow.txt", "words")
    data = read_frames(tmp_path)
    assert [get_boxes(data, frame) for frame in data.frames] == [
        [("car", 0, 4, 40, 40)],
        [*CAR, ("bus", 8, 4, 40, 20)],
    ]
    counts = {event: count for event, count in data.event_counts.items() if count}
    assert counts == {"unlabelled": 1, "orphaned": 1, "clipped": 1, "merged": 1}
    assert not data.faults and "lost.txt" in str(data.notes) and "bare.png" in str(data.notes)


def test_all_faults_are_collected_with_their_file_and_line(tmp_path):
    lines = {
        "0 40 20 10 10": "looks like pixels",
        "0 nan .5 .1 .1": "not a finite number",
        "3 .5 .5 .1 .1": "no class `3`",
        "-1 .5 .5 .1 .1": "no class `-1`",
        "0 .5 .5 -.1 .1": "negative",
        "0 .5 .5 .1": "has 4 values",
        "0 1.3 .5 .1 .1": "outside the 80×40 image",
    }
    add_frame(tmp_path, "a", [])
    write_file(tmp_path / "a.txt", "\n".join(["0 .3 .3 .4 .4", *lines]))
    add_frame(tmp_path, "cut", CAR, samples.draw_scene(0, (900, 600)), ".jpg")
    write_file(tmp_path / "cut.jpg", (tmp_path / "cut.jpg").read_bytes()[:5000])
    data = read_frames(tmp_path)
    assert len(data.faults) == len(lines) + 1
    assert any("cut.jpg: the image is damaged" in fault for fault in data.faults)
    for number, cause in enumerate(lines.values(), 2):
        assert any(f"a.txt:{number}: " in fault and cause in fault for fault in data.faults)
    assert [get_boxes(data, frame) for frame in data.frames] == [CAR]


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("data.yaml", "nc: 2\nnames: [car, bus, van]", "counts 2 classes but names 3"),
        ("data.yaml", "names: [car, car]", "0 and 1 are both `car`"),
        ("data.yaml", "names: {car: 0}", "must be numbered"),
        ("data.yaml", "train: .\nval: gone", "`val: gone` does not exist"),
        ("train.txt", "a.png\nb.png", "train.txt:2: no image at `b.png`"),
        ("obj.names", "bus\ncar", "numbers the classes differently"),
        ("a.jpg", "", "it matches both"),
        ("a.txt", b"0 .5 .5 .1 .1 \x81 ", "not UTF-8"),
    ],
)
def test_a_set_that_contradicts_itself_has_a_fault(file, text, cause, tmp_path):
    add_frame(tmp_path, "a", CAR)
    write_file(tmp_path / file, text)
    assert cause in read_frames(tmp_path).faults[0]


@pytest.mark.parametrize(
    ("name", "cause"), [("", "no labeled images"), ("a.png", "not a data set"), ("b", "no such")]
)
def test_nothing_to_read_is_an_error(name, cause, tmp_path):
    save_image(tmp_path / "a.png")
    with pytest.raises(InputError, match=cause):
        read_frames(tmp_path / name)


def test_voc_challenge_counts_from_one_and_its_difficult_boxes_are_crowds(tmp_path):
    text = make_voc_text(
        [("car", 1, 1, 80, 40)], extra="<source><annotation>PASCAL VOC2007</annotation></source>"
    )
    part = "<part><name>wheel</name><bndbox><xmin>9</xmin></bndbox></part><difficult>1</difficult>"
    write_file(tmp_path / "a.xml", text.replace("<object>", f"<object>{part}"))
    save_image(tmp_path / "a.png")
    data = read_frames(tmp_path)
    assert get_boxes(data, data.frames[0]) == [("car", 0, 0, 80, 40)]
    assert data.frames[0].boxes.crowd.all()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "a.xml:1: it declares"),
        ("<annotation>\n<object></annotation>", "a.xml:2: not valid XML"),
        ("<annotations/>", "not a VOC"),
        (make_voc_text([*CAR, ("car", 9, 9, "", 20)]), "a.xml:3: the object needs"),
        (make_voc_text([("car", 30, 9, 9, 20)]), "a.xml:2: the box's width or height"),
        (make_voc_text(CAR, (160, 80)), "are for a 160×80 image, but a.png is 80×40"),
        (make_voc_text(CAR, (40, 80)), "are for a 40×80 image"),
    ],
)
def test_bad_voc_files_are_faults(text, cause, tmp_path):
    save_image(tmp_path / "a.png")
    write_file(tmp_path / "a.xml", text)
    (fault,) = read_frames(tmp_path).faults
    assert cause in fault


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("annotations", {"image_id": 1}, "no image has the id 1"),
        ("annotations", {"category_id": 6}, "of a.png: no category has the id 6"),
        ("annotations", {"bbox": [1, 2]}, "not four numbers"),
        ("annotations", {"bbox": [1, 2, float("inf"), 4]}, "not a finite number"),
        ("images", {"file_name": "gone.png"}, "no image at `gone.png`"),
        ("images", {"width": 81}, "are for a 81×40 image"),
    ],
)
def test_bad_coco_records_are_faults(section, change, cause, tmp_path):
    content = make_coco_record({"a.png": CAR, "b.png": CAR})
    content[section][0] |= change
    content["annotations"][1]["iscrowd"] = 1
    write_file(tmp_path / "labels.json", json.dumps(content))
    save_image(tmp_path / "a.png"), save_image(tmp_path / "b.png")
    data = read_frames(tmp_path)
    assert len(data.faults) == 1 and cause in data.faults[0]
    assert data.frames[-1].boxes.crowd.tolist() == [True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        (json.dumps(make_coco_record({"a.png": CAR})).replace('"car"', "null"), "5 has no name"),
    ],
)
def test_an_invalid_coco_file_of_one_split_is_a_fault(text, cause, tmp_path):
    write_file(samples.write_roboflow_coco(tmp_path) / "train/_annotations.coco.json", text)
    assert cause in read_frames(tmp_path).faults[0]


def test_coco_image_is_never_taken_from_another_split(tmp_path):
    samples.write_official_coco(tmp_path)
    (tmp_path / "train2017/a.png").rename(tmp_path / "valid2017/a.png")
    assert "no image at `a.png`" in read_frames(tmp_path).faults[0]


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_the_stored_pixels_follow_the_exif_rotation(orientation, suffix, tmp_path):
    stored, exif = Image.new("L", (601, 401)), Image.Exif()
    stored.paste(255, (16, 48, 160, 96))
    exif[0x0112] = orientation
    save_image(path := tmp_path / f"a{suffix}", stored, exif=exif)
    write_file(tmp_path / "a.xml", make_voc_text([("car", 16, 48, 160, 96)], stored.size))
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).point(lambda gray: 255 * (gray > 127))
    (frame,) = read_frames(tmp_path).frames
    assert frame.size == (401, 601) and tuple(frame.boxes.xyxy[0]) == upright.getbbox()


def test_each_coco_file_finds_the_nearest_image_of_a_repeated_name(tmp_path):
    for video, name in enumerate(CLASS_NAMES):
        save_image(tmp_path / f"video{video}/images/1.png")
        content = make_coco_record({"1.png": [(name, 1, 2, 30, 20)]})
        write_file(tmp_path / f"video{video}/annotations/all.json", json.dumps(content))
    data = read_frames(tmp_path)
    actual = [(frame.path, get_boxes(data, frame)[0][0]) for frame in data.frames]
    assert actual == [
        (f"video{video}/images/1.png", name) for video, name in enumerate(CLASS_NAMES)
    ]


def test_darknets_paths_may_be_quoted(tmp_path):
    config_file = samples.write_darknet_data(tmp_path)
    write_file(config_file, 'train = "data/train.txt"\nnames = "data/obj.names"')
    data = read_frames(config_file)
    assert ([c.name for c in data.classes], len(data.frames), data.faults) == (CLASS_NAMES, 3, ())


def test_keypoints_are_not_read_as_polygons(tmp_path):
    save_image(tmp_path / "a.png")
    write_file(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.2 0.45 0.45")
    write_file(tmp_path / "data.yaml", "names: [car]\nkpt_shape: [1, 2]")
    with pytest.raises(InputError, match="it has keypoints"):
        read_frames(tmp_path)


def test_an_unreadable_config_file_is_a_fault_whatever_its_name(tmp_path):
    config_file = samples.write_ultralytics(tmp_path)
    write_file(config_file, config_file.read_bytes() + b"\x81 ")
    with pytest.raises(InputError, match=r"roads.yaml: the text is not UTF-8"):
        read_frames(tmp_path)
