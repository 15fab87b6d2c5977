"""Labels that parse without an error but need a repair to mean what their writer meant."""

import json
import math

import pytest
from PIL import Image, ImageOps

from scratchnet.data.frames import read_frames, split_frames
from scratchnet.errors import InputError
from tests.data.frames import samples
from tests.data.frames.samples import (
    add_frame,
    get_boxes,
    make_coco_record,
    make_labelme_text,
    make_voc_text,
    save_image,
    write_file,
)

CAR = [("car", 8, 4, 40, 20)]
CAR_ROW = "0 0.3 0.3 0.4 0.4"

# A 20×10 rectangle about (40, 20), rotated by the angle of a 3-4-5 triangle, is 22×20 overall.
RADIANS = math.atan2(3, 4)
DEGREES = math.degrees(RADIANS)
CORNERS = [(35, 10), (51, 22), (45, 30), (29, 18)]
UNROTATED, BOUNDS = [("car", 30, 15, 50, 25)], [("car", 29, 10, 51, 30)]


def create_coco(boxes, **fields):
    content = make_coco_record({"a.png": boxes})
    content["annotations"][0] |= fields
    return json.dumps(content)


def create_robndbox(**values):
    children = "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())
    item = f"<object><name>car</name><robndbox>{children}</robndbox></object>"
    return f"<annotation>{item}</annotation>"


def read_files(root, files):
    """Read `files`, text by name, beside an image for each of the stems `a` to `c` among them."""
    write_file(root / "classes.txt", "car\nbus")
    for name, text in files.items():
        if write_file(root / name, text).stem in "abc":
            save_image((root / name).with_suffix(".png"))
    save_image(root / "a.png")
    return read_frames(root)


@pytest.mark.parametrize("name", ["rotation", "angle"])
def test_a_coco_rotation_without_a_unit_is_a_fault(name, tmp_path):
    assert not read_files(tmp_path, {"all.json": create_coco(CAR, **{name: 0})}).faults
    (fault,) = read_files(tmp_path, {"all.json": create_coco(CAR, **{name: 1.2})}).faults
    assert f"its `{name}` has no standard unit" in fault


def test_one_split_of_a_keypoint_data_set_is_refused(tmp_path):
    write_file(tmp_path / "data.yaml", "names: [car]\nkpt_shape: [1, 2]")
    with pytest.raises(InputError, match=r"data\.yaml: it has keypoints"):
        read_files(tmp_path / "train", {"a.txt": f"{CAR_ROW} 0.3 0.3"})


ROTATION = f"<attribute><name>rotation</name><value>{DEGREES}</value></attribute>"
ROTATED_FILES = {
    "coco": ("all.json", create_coco(UNROTATED, attributes={"rotation": 360 - DEGREES})),
    "cvat": (
        "all.xml",
        f"<annotations>{samples.make_cvat_image('a.png', UNROTATED)}</annotations>".replace(
            "<box", f'<box rotation="{180 + DEGREES}"'
        ),
    ),
    "cvat voc": (
        "a.xml",
        make_voc_text(UNROTATED).replace(
            "<object>", f"<object><attributes>{ROTATION}</attributes>"
        ),
    ),
    "rolabelimg": ("a.xml", create_robndbox(cx=40, cy=20, w=20, h=10, angle=RADIANS)),
    "corners": (
        "a.xml",
        create_robndbox(
            **{f"{axis}{i}": p[j] for i, p in enumerate(CORNERS) for j, axis in enumerate("xy")}
        ),
    ),
    "labelme": (
        "a.json",
        make_labelme_text(
            [], shapes=[{"label": "car", "shape_type": "oriented_rectangle", "points": CORNERS}]
        ),
    ),
    "yolo": ("a.txt", "0 " + " ".join(f"{x / 80} {y / 40}" for x, y in CORNERS)),
}


@pytest.mark.parametrize(("name", "text"), ROTATED_FILES.values(), ids=ROTATED_FILES)
def test_a_rotated_box_becomes_its_bounds_and_is_counted(name, text, tmp_path):
    data = read_files(tmp_path, {name: text})
    assert get_boxes(data, *data.frames) == BOUNDS and not data.faults
    assert data.event_counts["polygons" if name == "a.txt" else "rotated"] == 1


def test_a_coco_masks_box_is_not_rotated_twice(tmp_path):
    text = create_coco(CAR, attributes={"rotation": 90}, segmentation={"counts": [1]})
    data = read_files(tmp_path, {"all.json": text})
    assert get_boxes(data, *data.frames) == CAR


TRIANGLE_ROW, TRIANGLE = "0 0.5 0.5 0.2 0.4 0.8 1", [("car", 16, 16, 64, 40)]
QUAD_ROW = "0 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([f"{CAR_ROW} 17"], CAR),
        ([f"{CAR_ROW} -1"], CAR),
        ([f"{CAR_ROW} 0.91 17"], CAR),
        ([f"{CAR_ROW} 17 0.91"], CAR),
        ([f"{CAR_ROW} 0.91 1"], CAR),
        ([f"{CAR_ROW} 0.91 1.0", f"{CAR_ROW} 0.91 2.0"], CAR),
        ([f"{QUAD_ROW} 0.91"], CAR),
        ([f"{QUAD_ROW} 0.91 1", f"{QUAD_ROW} 0.91 2"], CAR),
        ([f"{QUAD_ROW} 0.3 0.3 0.91 5", f"{QUAD_ROW} 0.91 5\n{QUAD_ROW} 0.91"], CAR),
        ([TRIANGLE_ROW, QUAD_ROW], TRIANGLE),
        ([f"{TRIANGLE_ROW}.000000"], TRIANGLE),
        (["0 0.2 0.4 0.8 0.4 0.5 1", f"{CAR_ROW} 0.91 2"], TRIANGLE),  # no box is so far left
    ],
)
def test_tracker_columns_are_distinguished_from_polygons(rows, expected, tmp_path):
    data = read_files(tmp_path, dict(zip(["a.txt", "b.txt"], rows, strict=False)))
    assert get_boxes(data, data.frames[0]) == expected and not data.faults
    assert data.event_counts["extra_columns"] or expected == TRIANGLE


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([f"{CAR_ROW} 1.57"], "a.txt:1: the sixth value, 1.57"),
        ([f"{CAR_ROW} 90\n0 .5 .5 .1 .1 90"], "a.txt:2: the sixth value, 90"),
        ([TRIANGLE_ROW, QUAD_ROW, f"{CAR_ROW} 0.91 2"], "a.txt:1: the last two values may be"),
        ([CAR_ROW + " 0.3 0.3 0.9" * 17], "has 56 values"),  # keypoints, as are the next
        ([CAR_ROW + " 0.3 0.3 2" * 2], "2 looks like pixels"),
    ],
)
def test_extra_columns_that_may_mean_something_else_are_faults(rows, cause, tmp_path):
    files = dict(zip(["a.txt", "b.txt", "c.txt"], rows, strict=False))
    (fault,) = read_files(tmp_path, files).faults
    assert cause in fault


@pytest.mark.parametrize(
    ("names", "numbers", "settings", "expected"),
    [
        ("car\n\nbus\nvan", [0, 2, 3], "", ["car", "bus", "van"]),
        ("car\n\nbus\nvan", [0, 1, 2], "", ["car", "bus", "van"]),
        ("car\r\r\nbus\r\r\n", [1], "", ["bus"]),
        ("\ncar\nbus", [2], "", ["bus"]),
        ("# vehicles\ncar\nbus\n\nvan\n\n", [1], "", ["bus"]),
        ("car\n\nbus\nvan", [2], "nc: 4", ["bus"]),
        ("car\n\nbus\nvan", [2], "nc: 3", ["van"]),
        ("car\n\nbus\nvan", [0, 2], "", None),
        ("car\n\nbus\nvan", [1, 3], "", None),
    ],
)
def test_a_blank_line_among_names_is_numbered_as_the_labels_show(
    names, numbers, settings, expected, tmp_path
):
    files = {"classes.txt": names, "a.txt": "\n".join(f"{n} .5 .5 .1 .1" for n in numbers)}
    files |= {"data.yaml": f"names: classes.txt\n{settings}"} if settings else {}
    data = read_files(tmp_path, files)
    if expected:
        assert [box[0] for box in get_boxes(data, *data.frames)] == expected and not data.faults
    else:
        assert "classes.txt:2: the labels do not show" in data.faults[0]


FRACTIONS = [("car", 0.1, 0.1, 0.5, 0.5)]


@pytest.mark.parametrize(
    ("name", "text", "area"),
    [
        ("all.json", create_coco(FRACTIONS, area=0.125), 400),
        ("all.json", create_coco(FRACTIONS, area=400), 400),
        ("a.xml", make_voc_text(FRACTIONS), 512),
    ],
)
def test_boxes_in_fractions_become_pixels(name, text, area, tmp_path):
    data = read_files(tmp_path, {name: text})
    assert get_boxes(data, *data.frames) == CAR and data.event_counts["normalized"] == 1
    assert data.frames[0].boxes.object_areas == pytest.approx([area])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (create_coco([*FRACTIONS, *CAR]), "others in the file are in pixels"),
        (create_coco(CAR, bbox=[0.8, 0.5, 0.28, 0.2]), "only if x and y are the center"),
    ],
)
def test_fractions_that_are_not_cocos_corners_throughout_are_faults(text, cause, tmp_path):
    assert cause in read_files(tmp_path, {"all.json": text}).faults[0]


@pytest.mark.parametrize(
    ("name", "create_text"),
    [("a.txt", samples.make_yolo_text), ("a.xml", make_voc_text), ("all.json", create_coco)],
)
def test_a_zero_area_box_is_dropped_and_counted(name, create_text, tmp_path):
    boxes = [("car", 10, 10, 10, 30), *CAR, ("car", 80, 10, 82, 30)]
    data = read_files(tmp_path, {name: create_text(boxes)})
    assert get_boxes(data, *data.frames) == CAR and not data.faults
    assert (data.event_counts["zero_area"], data.event_counts["clipped"]) == (2, 0)


@pytest.mark.parametrize(
    "write_dataset",
    [samples.write_roboflow_yolo, samples.write_darknet_lists, samples.write_voc_devkit],
)
def test_a_listed_image_without_a_label_file_is_a_background(write_dataset, tmp_path):
    root = write_dataset(tmp_path)
    next(file for file in root.rglob("empty.*") if file.suffix != ".png").unlink()
    data = read_frames(root)
    assert {
        f"{f.split[:5]}/{f.name}": get_boxes(data, f) for f in data.frames
    } == samples.GROUND_TRUTH
    assert (data.event_counts["implicit_backgrounds"], data.event_counts["unlabelled"]) == (1, 0)


@pytest.mark.parametrize(
    ("directory", "image_count", "cause"),
    [("train", 5, "5 of its 8 train images"), ("other", 1, "1 of its 1 validation images")],
)
def test_mostly_missing_label_files_are_a_fault(directory, image_count, cause, tmp_path):
    samples.write_roboflow_yolo(tmp_path)
    for index in range(image_count):
        save_image(tmp_path / f"{directory}/images/{index}.png")
    validation = "other" if directory == "other" else "valid"
    write_file(tmp_path / "data.yaml", f"train: train/images\nval: {validation}/images")
    (fault,) = read_frames(tmp_path).faults
    assert f"data.yaml: {cause} have no label file" in fault


def test_withheld_test_labels_and_labels_in_another_format_make_no_backgrounds(tmp_path):
    samples.write_roboflow_yolo(tmp_path)
    for index in range(6):
        save_image(tmp_path / f"test/images/{index}.png")
    save_image(tmp_path / "train/images/d.png")
    write_file(tmp_path / "train/images/d.xml", make_voc_text(CAR))
    data = read_frames(tmp_path)
    assert (len(data.frames), data.event_counts["unlabelled"], data.faults) == (4, 7, ())


@pytest.mark.parametrize(
    "names", [("训练集", "验证集", "测试集"), ("roads_train", "roads_val", "roads_test")]
)
def test_split_directories_are_recognized(names, tmp_path):
    for name in names:
        add_frame(tmp_path, f"{name}/camera/a", CAR)
    expected = dict(zip(names, ["train", "validation", "test"], strict=True))
    assert {f.path.split("/")[0]: f.split for f in read_frames(tmp_path).frames} == expected


@pytest.mark.parametrize(
    ("name", "text", "flag"),
    [
        ("all.json", create_coco(CAR, iscrowd=1), "`iscrowd` 1"),
        (
            "a.xml",
            make_voc_text(CAR).replace("<name>", "<difficult>1</difficult><name>"),
            "`difficult`",
        ),
    ],
)
def test_data_with_only_crowds_names_the_flag(name, text, flag, tmp_path):
    with pytest.raises(InputError, match=f"every training box has {flag}.*clear the flag"):
        split_frames(read_files(tmp_path, {name: text}))


def add_exif_frame(root, name, size, orientation, stated_size):
    """Write an image whose stored pixels show `CAR`, and return the car's upright corners."""
    stored, exif = Image.new("L", size), Image.Exif()
    stored.paste(255, CAR[0][1:])
    exif[0x0112] = orientation
    save_image(root / f"{name}.png", stored, exif=exif)
    write_file(root / f"{name}.xml", make_voc_text(CAR, stated_size))
    with Image.open(root / f"{name}.png") as image:
        return ImageOps.exif_transpose(image).getbbox()


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotations_that_keep_the_size_follow_those_that_swap_it(orientation, tmp_path):
    upright = add_exif_frame(tmp_path, "a", (60, 60), orientation, (60, 60))
    for stated_size, expected in [((80, 50), upright), ((50, 80), CAR[0][1:])]:
        add_exif_frame(tmp_path, "b", (80, 50), 6, stated_size)
        assert tuple(read_frames(tmp_path).frames[0].boxes.xyxy[0]) == expected
    add_exif_frame(tmp_path, "c", (80, 50), 6, (80, 50))
    (fault,) = read_frames(tmp_path).faults
    assert "a.png may be from before or after its EXIF rotation" in fault


def test_a_list_finds_its_images_in_any_letter_case(tmp_path):
    samples.write_ground_truth(tmp_path, "images/{1}.png", "labels/{1}.TXT")
    write_file(tmp_path / "train.txt", "Images/A.PNG\nC:\\data\\images\\b.Png\nEMPTY.png")
    data = read_frames(tmp_path)
    assert [frame.name for frame in data.frames] == ["a", "b", "empty"] and not data.faults
