"""Label tables and data.yaml files: their dialects, their column headings, and their faults."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scratchnet.data import use_legacy_rules
from scratchnet.data.dataset import read_catalog
from scratchnet.data.fingerprints import SplitRecord
from scratchnet.data.splits import load_held_out, load_training_data
from scratchnet.data.tables import read_table
from scratchnet.errors import InputError
from tests.data.samples import list_entries, write_images
from tests.data.test_dataset import read_faults
from tests.support.properties import corrupt_bytes, deterministic

TABLE = "path,label\nimages/north/a.png,停车\nimages/south/b.png,7\n"
CELLS = st.text("ab 7é停,;|\t\"'", min_size=1, max_size=6).map(str.strip).filter(bool)


@deterministic
@given(
    st.lists(st.tuples(CELLS.map("{}.png".format), CELLS), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_is_read_as_it_was_written(
    tmp_path_factory, rows, delimiter, quotes, line_ending, encoding
):
    writer = csv.writer(
        text := io.StringIO(), delimiter=delimiter, quoting=quotes, lineterminator=line_ending
    )
    writer.writerows([("Path", "LABEL"), *rows])
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_bytes(
        text.getvalue().encode(encoding)
    )
    assert [(row.path, row.label, row.fault) for row in read_table(path)] == [
        (*r, "") for r in rows
    ]


@pytest.mark.parametrize(
    "text",
    [
        "a.png,7,\nb.png,8,\n",
        "sep=;\na.png;7\nb.png;8\n",
        "My signs,\n,\na.png,7\nb.png,8\n",
    ],
)
def test_a_table_with_no_header_may_have_what_a_spreadsheet_adds(tmp_path, text):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_text(text)
    assert list_entries(read_catalog(tmp_path)) == [
        ("a.png", "7", "train"),
        ("b.png", "8", "train"),
    ]


def test_a_formula_escape_is_removed_from_a_cell(tmp_path):
    write_images(tmp_path, "-1.png")
    (tmp_path / "labels.csv").write_text("path,label\n'-1.png,'+30\n")
    assert list_entries(read_catalog(tmp_path)) == [("-1.png", "+30", "train")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a.png,speed limit, 30", "more than 2 cells"),
        ('a.png,"stop', "close its quote"),
        ("a.png,n/a", "give a label"),
    ],
)
def test_a_row_that_would_give_a_wrong_label_is_a_fault(tmp_path, row, cause):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_text(f"path,label\n{row}\nb.png,yield\n")
    (fault,) = read_faults(tmp_path)
    assert "labels.csv:2: " in fault and cause in fault


@pytest.mark.parametrize("name", ["labels.csv", "train.csv", "images/_annotations.csv"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TABLE.encode() + b"\x81 ", ": the text is not UTF-8"),
        (TABLE.replace("label", "remark").encode(), ":1: no header"),
    ],
    ids=["encoding", "heading"],
)
def test_an_unreadable_label_table_does_not_turn_cameras_into_classes(
    tmp_path, name, content, cause
):
    write_images(tmp_path, "images/north/a.png", "images/south/b.png")
    (tmp_path / name).write_bytes(content)
    (fault,) = read_faults(tmp_path)
    assert fault.startswith(f"{tmp_path / name}{cause}")


def test_a_single_images_directory_is_not_a_class(tmp_path):
    write_images(tmp_path, "images/a.png")
    assert "no labeled images" in read_faults(tmp_path)[0]


def test_corrupt_images_are_listed_with_the_other_faults(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png", "val/c/1.png")
    (tmp_path / "train/a/1.png").write_text("junk")
    with pytest.raises(InputError, match=r"`c` has no training images.*\n.*1.png: not an image"):
        load_training_data(read_catalog(tmp_path), 8)
    (tmp_path / "val.csv").write_text("path,label\nval/c/1.png,a\nval/c/2.png,a")
    missing, junk = read_faults(tmp_path)
    assert "val.csv:3: no image" in missing and "1.png: not an image" in junk


def test_a_class_with_an_empty_name_is_named_by_its_key(tmp_path):
    write_images(tmp_path, "0/a.png", "1/a.png")
    (tmp_path / "Data.YAML").write_text("names:\n  0:\n  1: stop")
    assert [c.name for c in read_catalog(tmp_path).classes] == ["0", "stop"]


@pytest.fixture(scope="module")
def yaml_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("described")
    write_images(directory, "images/north/a.png", "images/south/b.png", "val/7/c.png")
    return directory


@pytest.mark.parametrize("corrupted_name", ["rows.csv", "data.yaml"])
@settings(deterministic, max_examples=100)
@given(data=st.data())
def test_a_corrupt_file_gives_a_fault_or_images_that_exist(yaml_dataset, corrupted_name, data):
    files = {"rows.csv": TABLE, "data.yaml": "train: rows.csv\nval: [val]\nnames: {7: stop}"}
    for name, text in files.items():
        content = text.encode()
        (yaml_dataset / name).write_bytes(
            data.draw(corrupt_bytes(content)) if name == corrupted_name else content
        )
    try:
        catalog = read_catalog(yaml_dataset)
    except InputError as error:
        assert str(yaml_dataset) in error.faults[0]
    else:
        assert all((catalog.root / entry.path).exists() and entry.key for entry in catalog.entries)


ALL_TRAIN, WITH_TEST = ["train"] * 3, ["train", "train", "test"]


def read_entries(root, header, rows):
    write_images(root, "0.png", "1.png", "2.png")
    (root / "labels.csv").write_text("\n".join([header, *rows]), "utf-8")
    return read_catalog(root).entries


def read_columns(root, headings, cells):
    rows = [f"{index}.png,stop,{cell}" for index, cell in enumerate(cells.split())]
    return read_entries(root, f"path,label,{headings}", rows)


@pytest.mark.parametrize(
    ("headings", "cells", "expected"),
    [
        *((h, "train train test", WITH_TEST) for h in ("Partition", "fold", "phase", "anything")),
        ("Usage", "Training Validation Testing", ["train", "validation", "test"]),
        ("用途", "训练 训练 测试", WITH_TEST),
        ("held,remark", ",a ,b test,c", WITH_TEST),
        ("is_valid", "False False True", ["train", "train", "validation"]),
        ("is_val,is_test", "0,0 1,0 0,1", ["train", "validation", "test"]),
        ("is_training_image", "1 1 0", WITH_TEST),
        *((h, "0 0 1", WITH_TEST) for h in ("holdout", "in_test", "is_eval")),
        ("use_for_training", "yes yes no", WITH_TEST),
        ("is_test", "False nan True", WITH_TEST),
        *((h, "train train test", WITH_TEST) for h in ("group", "location")),
        ("fold,usage", "0,train 1,train 2,test", WITH_TEST),
        ("split,fold", "train,0 train,1 test,2", WITH_TEST),
        ("phase", "red green red", ALL_TRAIN),
        ("dataset", "gtsrb btsd gtsrb", ALL_TRAIN),
        ("vehicle", "train bus train", ALL_TRAIN),
        ("status", "valid valid valid", ALL_TRAIN),
        ("folder", "a b c", ALL_TRAIN),
        ("invalid", "0 0 1", ALL_TRAIN),
    ],
)
def test_a_split_column_is_found_by_its_heading_or_values(headings, cells, expected, tmp_path):
    assert [entry.split for entry in read_columns(tmp_path, headings, cells)] == expected


@pytest.mark.parametrize(
    ("headings", "cells", "cause"),
    [
        ("fold", "0 1 2", ":2: `fold` does not name the held-out rows"),
        ("partition", "a b a", ":2: `partition` does not name"),
        ("is_valid", "1 1 0", ":2: `is_valid` is true in most rows"),
        ("is_test", "0 #ref! 1", ":2: `is_test` has `#ref!`, which is neither"),
        ("mode", "train train eval", ":4: `eval` is not a split"),
        ("type", "train hold-out train", ":3: `hold-out` is not a split"),
        ("Train/Test", "0 0 1", ":2: `Train/Test` does not name"),
        ("usage", "train train PublicTest", ":4: `PublicTest` is not a split"),
        ("phase,usage", "train,train val,test test,test", ":3: `phase` says validation and"),
    ],
)
def test_an_ambiguous_split_column_is_refused(headings, cells, cause, tmp_path):
    with pytest.raises(InputError, match=f"labels.csv{cause}"):
        read_columns(tmp_path, headings, cells)
    with use_legacy_rules():
        assert [entry.split for entry in read_catalog(tmp_path).entries] == ALL_TRAIN


@pytest.mark.parametrize("heading", ["cam", "Camera ID", "site", "摄像头", "cctv_id", "video_name"])
def test_a_camera_column_is_found_under_other_headings(heading, tmp_path):
    assert [entry.camera for entry in read_columns(tmp_path, heading, "a a b")] == [*"aab"]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image_id,label", "1.png,fog"),
        ("image_id,label", "1,fog"),
        ("filename,weather", "1.PNG,fog"),
        ("id,snapshot,天气", "7,1.png,fog"),
        ("image_id,url,label", "0,1.png,fog"),
        ("filename,condition,sign", "1.png,worn,fog"),
        ("image_id,weather,path,label", "0,rain,1.png,fog"),
    ],
)
def test_paths_and_labels_are_found_under_other_headings(header, row, tmp_path):
    assert [(e.path, e.key) for e in read_entries(tmp_path, header, [row])] == [("1.png", "fog")]


def test_a_sign_and_the_weather_cannot_both_be_the_label(tmp_path):
    with pytest.raises(InputError, match=r"labels.csv:1: `Sign` and `weather` may each be"):
        read_entries(tmp_path, "filename,weather,Sign", ["1.png,fog,stop"])


def test_a_legacy_model_is_scored_on_its_own_split(tmp_path):
    write_images(tmp_path, *(f"{index}.png" for index in range(40)))
    rows = [f"{i}.png,{'ab'[i % 2]},{'train' if i < 24 else 'test'}" for i in range(40)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,partition", *rows]))
    with use_legacy_rules():
        data = load_training_data(read_catalog(tmp_path), 8, validation=0.2)
    for held in (data.held, SplitRecord(data.held.validation)):  # Version 0.1.0 stored no sketches.
        scored = load_held_out(read_catalog(tmp_path), 8, data.seen, held=held)
        assert (scored.split, scored.images.paths) == ("validation", data.validation.paths)


def test_letter_case_is_ignored_in_directories_too(tmp_path):
    write_images(tmp_path, "North/Frame.png", "frame.png")
    (entry,) = read_entries(tmp_path, "path,label", [r"C:\Data\NORTH\frame.PNG,fog"])
    assert entry.path == "North/Frame.png"


def test_a_name_that_matches_two_files_is_refused(tmp_path):
    write_images(tmp_path, "ab.png", "AB.png")
    if (tmp_path / "Ab.png").exists():
        pytest.skip("needs a case-sensitive file system")
    assert read_entries(tmp_path, "path,label", ["AB.png,fog"])[0].path == "AB.png"
    with pytest.raises(InputError, match=r"labels.csv:2: `Ab.png` matches both .*AB.png and"):
        read_entries(tmp_path, "path,label", ["Ab.png,fog"])
