"""What is particular to each label format."""

import json

import pytest

from scratchnet.data.frames import read_frames
from scratchnet.errors import InputError
from tests.data.frames import samples
from tests.data.frames.samples import (
    get_boxes,
    make_labelme_text,
    make_voc_text,
    save_image,
    write_file,
)

CAR = [("car", 8, 4, 40, 20)]


def read_single_image(root, name, text):
    save_image(root / "a.png")
    write_file(root / name, text)
    return read_frames(root)


def get_counts(data):
    return {event: count for event, count in data.event_counts.items() if count}


@pytest.mark.parametrize("subpath", ["", "VOCdevkit", "VOCdevkit/VOC2007"])
@pytest.mark.parametrize("has_plain_lists", [True, False])
def test_the_voc_challenges_masks_and_class_lists_are_ignored(subpath, has_plain_lists, tmp_path):
    year_directory = samples.write_voc_devkit(tmp_path) / "VOCdevkit/VOC2007"
    (
        save_image(year_directory / "SegmentationClass/a.png"),
        save_image(year_directory / "SegmentationObject/c.png"),
    )
    for name in ("car", "train"):
        write_file(year_directory / f"ImageSets/Main/{name}_train.txt", "a  1\nb -1\nempty  0\n")
        write_file(
            year_directory / f"ImageSets/Main/{name}_trainval.txt", "a  1\nb -1\nc  1\nempty  0\n"
        )
        write_file(year_directory / f"ImageSets/Main/{name}_val.txt", "c -1\n")
    for name in () if has_plain_lists else ("trainval", "val"):
        (year_directory / f"ImageSets/Main/{name}.txt").unlink()
    data = read_frames(tmp_path / subpath)
    assert {
        f"{f.split[:5]}/{f.name}": get_boxes(data, f) for f in data.frames
    } == samples.GROUND_TRUTH
    assert not data.faults and not get_counts(data)


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("GBK", "行人"), ("UTF-16", "行人"), ("utf8", "行人"), ("windows-1252", "vélo")],
)
def test_xml_is_read_in_its_declared_encoding(encoding, name, tmp_path):
    boxes = [(name, 8, 4, 40, 20)]
    text = f'<?xml version="1.0" encoding="{encoding}"?>{make_voc_text(boxes)}'
    data = read_single_image(tmp_path, "a.xml", text.encode(encoding))
    assert get_boxes(data, *data.frames) == boxes


def test_labelme_shapes_become_their_bounds(tmp_path):
    shapes = [
        ("car", "circle", [[20, 20], [23, 24]], None),
        ("bus", "polygon", [[1, 2], [9, 3], [5, 8]], 1),
        ("bus", "polygon", [[30, 5], [40, 6], [35, 12]], 1),
        ("bus", "rectangle", [[50, 5], [60, 9]], 1),
        ("lane", "linestrip", [[0, 0], [50, 30]], None),
        ("__ignore__", "rectangle", [[60, 0], [80, 40]], None),
    ]
    keys = "label", "shape_type", "points", "group_id"
    text = make_labelme_text([], shapes=[dict(zip(keys, shape, strict=True)) for shape in shapes])
    data = read_single_image(tmp_path, "a.json", text)
    expected = [("car", 15, 15, 25, 25), ("bus", 1, 2, 40, 12), ("bus", 50, 5, 60, 9)]
    assert get_boxes(data, *data.frames) == expected
    assert data.frames[0].ignore_regions.tolist() == [[60, 0, 80, 40]]
    assert get_counts(data) == {"polygons": 3, "skipped_shapes": 1}


def test_a_labelme_file_elsewhere_finds_its_image_by_its_path(tmp_path):
    data = read_single_image(
        tmp_path, "output/first.json", make_labelme_text(CAR, imagePath="..\\a.png")
    )
    assert (data.label_format, get_boxes(data, *data.frames)) == ("labelme", CAR)


def test_cvat_shapes_become_their_bounds(tmp_path):
    shapes = """
        <ellipse label="car" cx="20" cy="20" rx="10" ry="4" rotation="90"/>
        <polygon label="bus" points="1,2;9,3;5,8" group_id="2"/>
        <mask label="bus" rle="0, 70" left="30" top="5" width="10" height="7" group_id="2"/>
        <polyline label="lane" points="0,0;50,30"/> <tag label="day"/>
    """
    text = f'<annotations><image name="a">{shapes}</image></annotations>'
    read_single_image(tmp_path, "annotations.xml", text)
    data = read_frames(tmp_path / "annotations.xml")
    assert get_boxes(data, *data.frames) == [("car", 16, 10, 24, 30), ("bus", 1, 2, 40, 12)]
    assert get_counts(data) == {"polygons": 3, "skipped_shapes": 2}


def write_cvat_video(root, names):
    """Six frames: a car moves right on frames 0 to 2, is outside on 3 and 4, and returns on 5."""
    boxes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="{x}" ytl="4" xbr="{x + 9}" ybr="20"/>'
        for frame, outside, x in [(0, 0, 10), (2, 0, 30), (3, 1, 30), (5, 0, 50)]
    )
    meta = "<meta><task><size>6</size><start_frame>0</start_frame></task></meta>"
    text = f'<annotations>{meta}<track label="car">{boxes}</track></annotations>'
    for name in names:
        save_image(root / "images" / name)
    return write_file(root / "annotations.xml", text).parent


@pytest.mark.parametrize(
    "names",
    [
        [f"frame_{index:06}.PNG" for index in range(6)],
        [f"frame_{index:06}.png" for index in range(1, 7)],  # as ffmpeg numbers them
        [f"{letter}.png" for letter in "abcdef"],
    ],
)
def test_a_cvat_track_has_a_box_on_each_frame_until_it_is_outside(names, tmp_path):
    data = read_frames(write_cvat_video(tmp_path, names))
    lefts = [frame.boxes.xyxy[:, 0].tolist() for frame in data.frames]
    assert lefts == [[10], [20], [30], [], [], [50]] and get_counts(data) == {"interpolated": 1}


def test_a_cvat_track_keeps_its_frame_numbers_when_frames_are_deleted(tmp_path):
    data = read_frames(write_cvat_video(tmp_path, ["frame_000002.png", "frame_000004.png"]))
    assert [frame.boxes.xyxy[:, 0].tolist() for frame in data.frames] == [[30], []]
    assert get_counts(data) == {"missing_frames": 2}


@pytest.mark.parametrize("names", [[], ["a.png"], [f"{n}.png" for n in range(7, 13)]])
def test_cvat_tracks_are_refused_where_the_frames_cannot_be_numbered(names, tmp_path):
    with pytest.raises(InputError, match=r"annotations\.xml: its tracks need the video's frames"):
        read_frames(write_cvat_video(tmp_path, names))


def test_kittis_dont_care_is_an_ignore_region_and_no_class(tmp_path):
    region = "DontCare -1 -1 -10 50.00 5.00 70.00 15.00 -1 -1 -1 -1000 -1000 -1000 -10\n"
    data = read_single_image(tmp_path, "a.txt", region + samples.make_kitti_text(CAR))
    assert (data.label_format, len(data.classes), get_boxes(data, *data.frames)) == (
        "KITTI",
        1,
        CAR,
    )
    assert data.frames[0].ignore_regions.tolist() == [[50, 5, 70, 15]]


def test_a_polygon_of_kittis_length_is_yolo_even_after_a_byte_order_mark(tmp_path):
    data = read_single_image(tmp_path, "a.txt", "\ufeff0 0.1 0.1" + " 0.5 0.5" * 6)
    assert (data.label_format, get_boxes(data, *data.frames)) == ("YOLO", [("0", 8, 4, 40, 20)])


VISDRONE_ROWS = "8,4,32,16,1,4,0,1,\n1,1,5,5,0,9,0,0\n50,0,90,9,0,0,0,0\n2,30,4,4,0,11,0,0\n"


def test_visdrone_has_its_own_classes_splits_and_ignore_regions(tmp_path):
    for split in ("train", "val", "test-dev", "test-challenge"):
        save_image(tmp_path / f"VisDrone2019-DET-{split}/images/a.jpg")
        if split != "test-challenge":
            write_file(tmp_path / f"VisDrone2019-DET-{split}/annotations/a.txt", VISDRONE_ROWS)
    data = read_frames(tmp_path)
    assert [frame.split for frame in data.frames] == ["test", "train", "validation"]
    frame = data.frames[0]
    assert get_boxes(data, frame) == [*CAR, ("bus", 1, 1, 6, 6)] and not data.faults
    assert (frame.boxes.labels.tolist(), frame.boxes.crowd.tolist()) == ([3, 8], [False, True])
    assert frame.ignore_regions.tolist() == [[50, 0, 80, 9], [2, 30, 6, 34]]


def test_yolo_labels_that_were_converted_from_visdrone_take_precedence(tmp_path):
    samples.write_roboflow_yolo(tmp_path)
    write_file(tmp_path / "train/annotations/a.txt", VISDRONE_ROWS)
    data = read_frames(tmp_path)
    assert (data.label_format, data.faults, get_counts(data)) == ("YOLO", (), {})


@pytest.mark.parametrize(("scene_count", "expected_count"), [(4, 4), (30, 3)])
def test_gtsdb_scenes_without_a_row_are_backgrounds(scene_count, expected_count, tmp_path):
    """Its cropped signs are not, and nor is a long run of scenes after the last row."""
    for index in range(scene_count):
        save_image(tmp_path / f"{index:05}.ppm")
    save_image(tmp_path / "14/00000.ppm")
    write_file(tmp_path / "gt.txt", "00000.ppm;8;4;39;19;14\n00002.ppm;0;0;79;39;02\n")
    write_file(tmp_path / "ex.txt", "00001.ppm;8;4;39;19;14\n")
    data = read_frames(tmp_path)
    expected = [[("14", 8, 4, 40, 20)], [], [("2", 0, 0, 80, 40)], []][:expected_count]
    assert [get_boxes(data, frame) for frame in data.frames] == expected
    assert get_counts(data) == {"unlabelled": 1 + scene_count - expected_count}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", samples.make_kitti_text(CAR) + "car 0 0", "a.txt:2: the line has 3 values"),
        ("a.txt", "8,4,32,16,1,12,0,0", "a.txt:1: VisDrone has no category 12"),
        ("a.txt", "8,4,3,1,1,2,0,0\n#N/A,4,3,1,1,2,0,0", "a.txt:2: `#N/A` is not a finite"),
        ("gt.txt", "a.png;1;1;9;9;0\na.png;1;1;9", "gt.txt:2: expected `file;left"),
        ("gt.txt", "a.png;1;1;9;9;0\nb.png;1;1;9;9;0", "gt.txt:2: no image at `b.png`"),
        ("a.json", make_labelme_text(CAR, (160, 80)), "are for a 160×80 image"),
        ("a.json", make_labelme_text(CAR).replace("rectangle", "star"), "shape 1: a `star`"),
        ("a.xml", make_voc_text([("行人", 1, 1, 9, 9)]).encode("gbk"), "a.xml:2: not valid XML"),
        ("a.xml", '<?xml version="1.0" encoding="none"?><annotation/>', "declared encoding, none"),
        (
            "all.xml",
            '<annotations><image name="a.png">\n<box label="car"/></image></annotations>',
            "all.xml:2: the <box> has no `xtl`",
        ),
    ],
)
def test_a_fault_names_its_location_and_cause(name, text, cause, tmp_path):
    (fault,) = read_single_image(tmp_path, name, text).faults
    assert cause in fault


def test_a_label_file_in_an_unknown_format_is_named(tmp_path):
    with pytest.raises(InputError, match=r"export\.json: it is in no format that is read"):
        read_single_image(tmp_path, "export.json", json.dumps([{"name": "a.png", "labels": []}]))
