"""Class keys, and split names in both kinds of data set."""

import pytest

from scratchnet.data.classes import ImageClass, match_classes, sort_classes
from scratchnet.data.dataset import read_catalog
from scratchnet.data.frames import read_frames
from scratchnet.errors import InputError
from tests.data.samples import write_images


def make_classes(*keys):
    return [ImageClass(key, key) for key in keys]


@pytest.mark.parametrize(
    ("label", "key"),
    [
        ("00014", "14"),
        ("000", "0"),
        ("14.0", "14"),
        ("１４", "14"),
        ("1.5", "1.5"),
        ("stop\0", "stop"),
        ("007a", "007a"),
        (" no\u00a0 entry ", "no entry"),
        ("arre\u0302t", "arr\u00eat"),
    ],
)
def test_a_key_has_one_spelling(label, key):
    assert ImageClass(label, "name").key == key


def test_numeric_keys_sort_as_numbers():
    assert [c.key for c in sort_classes(make_classes("stop", "10", "2"))] == ["2", "10", "stop"]


def test_classes_match_by_key_and_not_by_index():
    assert match_classes(make_classes("00014", "2"), make_classes("2", "7", "14")) == [2, 0]


def test_unknown_classes_are_all_named():
    with pytest.raises(InputError, match=r"lacks \(cat, dog\).*\(stop\)"):
        match_classes(make_classes("cat", "stop", "dog"), make_classes("stop"))


SPLITS = ["train", "validation", "test"]
SPLIT_NAMES = [
    ("训练集", "验证集", "测试集"),
    ("训练", "验证", "测试"),
    ("訓練資料", "驗證資料", "測試資料"),
    ("天气_训练数据", "天气_验证数据", "天气_测试数据"),
    ("TrainSet", "ValSet", "TestSet"),
]


@pytest.mark.parametrize("names", SPLIT_NAMES)
def test_directories_of_classes_are_split_by_name(names, tmp_path):
    write_images(tmp_path, *(f"{name}/{key}/a.png" for name in names for key in "晴雨"))
    entries = read_catalog(tmp_path).entries
    assert {entry.key for entry in entries} == {"晴", "雨"}
    assert {e.path.split("/")[0]: e.split for e in entries} == dict(zip(names, SPLITS, strict=True))


def test_table_cells_are_split_by_name(tmp_path):
    write_images(tmp_path, "0.png", "1.png", "2.png")
    rows = "".join(f"{index}.png,晴,{name}\n" for index, name in enumerate(SPLIT_NAMES[0]))
    (tmp_path / "labels.csv").write_text("path,label,split\n" + rows, "gbk")
    assert [entry.split for entry in read_catalog(tmp_path).entries] == SPLITS


def test_directories_of_frames_are_split_by_name(tmp_path):
    for name in SPLIT_NAMES[0]:
        write_images(tmp_path, f"{name}/a.png")
        (tmp_path / name / "a.txt").write_text("0 .5 .5 .5 .5")
    splits = {frame.path.split("/")[0]: frame.split for frame in read_frames(tmp_path).frames}
    assert splits == dict(zip(SPLIT_NAMES[0], SPLITS, strict=True))
