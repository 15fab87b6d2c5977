"""Property tests: boxes survive a round trip, and a corrupt file gives a fault or valid boxes."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scratchnet.data.boxes import Boxes
from scratchnet.data.frames import read_frames
from scratchnet.data.frames.formats.yolo import format_yolo_labels
from scratchnet.errors import InputError
from tests.data.frames import samples
from tests.data.frames.samples import (
    CLASS_NAMES,
    IMAGE_SIZE,
    get_boxes,
    make_coco_record,
    make_voc_text,
    save_image,
    write_file,
)
from tests.support.properties import corrupt_bytes, deterministic


@st.composite
def draw_box(draw):
    ends = (
        st.lists(st.integers(0, side), min_size=2, max_size=2, unique=True) for side in IMAGE_SIZE
    )
    (left, right), (top, bottom) = (sorted(draw(pair)) for pair in ends)
    return draw(st.sampled_from(CLASS_NAMES)), left, top, right, bottom


def format_boxes(boxes):
    corners, labels = [b[1:] for b in boxes], [CLASS_NAMES.index(b[0]) for b in boxes]
    return format_yolo_labels(Boxes.of(corners, labels), IMAGE_SIZE)


WRITERS = {
    "ours": ("a.txt", format_boxes),
    "decimal commas": ("a.txt", lambda boxes: format_boxes(boxes).translate({32: ";", 46: ","})),
    "commas": ("a.txt", lambda boxes: samples.make_yolo_text(boxes).replace(" ", ",")),
    "voc": ("a.xml", make_voc_text),
    "labelme": ("a.json", samples.make_labelme_text),
    "kitti": ("a.txt", samples.make_kitti_text),
    "cvat": (
        "all.xml",
        lambda b: f"<annotations>{samples.make_cvat_image('a.png', b)}</annotations>",
    ),
    "coco": ("a.json", lambda boxes: json.dumps(make_coco_record({"a.png": boxes}), indent=1)),
}


@pytest.mark.parametrize(("name", "text"), WRITERS.values(), ids=WRITERS)
@settings(deterministic, max_examples=15)
@given(
    boxes=st.lists(draw_box(), max_size=4, unique=True), end=st.sampled_from(["\n", "\r\n", "\r"])
)
def test_boxes_are_read_as_they_were_written(tmp_path_factory, name, text, boxes, end):
    save_image((directory := tmp_path_factory.mktemp("boxes")) / "a.png")
    write_file(directory / "classes.txt", end.join(CLASS_NAMES))
    write_file(directory / name, text(boxes).replace("\n", end))
    data = read_frames(directory)
    assert not data.faults and get_boxes(data, *data.frames) == boxes


@pytest.fixture(scope="module", params=samples.DATASET_WRITERS)
def dataset_files(request, tmp_path_factory):
    """The path to read, and the text files that may be corrupted."""
    data_path = request.param(directory := tmp_path_factory.mktemp("form"))
    return data_path, sorted(
        f for f in directory.rglob("*") if f.is_file() and f.suffix.lower() != ".png"
    )


@settings(deterministic, max_examples=30)
@given(data=st.data())
def test_a_corrupt_file_gives_faults_or_valid_boxes(dataset_files, data):
    file = data.draw(st.sampled_from(dataset_files[1]))
    file.write_bytes(data.draw(corrupt_bytes(original := file.read_bytes())))
    try:
        result = read_frames(dataset_files[0])
    except InputError:
        return
    finally:
        file.write_bytes(original)
    for frame in result.frames:
        corners, labels = frame.boxes.xyxy, frame.boxes.labels
        assert (frame.boxes.sizes > 0).all() and (labels < len(result.classes)).all()
        assert (corners >= 0).all() and (corners <= np.tile(frame.size, 2)).all()
