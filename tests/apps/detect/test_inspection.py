import json
import tempfile
from pathlib import Path

import pytest

from scratchnet.data.frames import read_frames
from scratchnet_apps.detect.inspection import check, choose_sheet_frames
from tests.data.frames.samples import (
    add_frame,
    draw_scene,
    save_image,
    write_file,
    write_roboflow_yolo,
)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return write_roboflow_yolo(tmp_path / "roads")


def test_check_counts_the_images_and_boxes_without_changing_the_data(data, run_command, read_files):
    save_image(data / "valid/images/copy.png", draw_scene("train/empty"))
    write_file(data / "valid/labels/copy.txt", "")
    before = read_files(data)
    reply = run_command("detect", "check", data, "--json")
    report = json.loads(reply.out)
    assert (reply.code, report["images"], report["faults"], report["background"]) == (0, 5, [], 2)
    assert report["classes"] == {"car": 2, "bus": 1, "行人": 1}
    assert report["splits"] == {"train": 3, "validation": 2}
    assert report["box_sizes"]["bus"]["median"] == round((80 * 40) ** 0.5, 1)
    assert report["repeated"] == ["valid/images/copy.png"]
    assert Path(report["sheet"]) == Path("runs/roads-labels.jpg") and read_files(data) == before


def test_label_errors_are_printed_after_the_result_and_fail_the_command(data, run_command):
    write_file(data / "train/labels/a.txt", "9 .5 .5 .1 .1\n0 50 50 9 9")
    reply = run_command("detect", "check", data)
    assert reply.code and "bus" in reply.out
    assert "a.txt:1: " in reply.err and "a.txt:2: " in reply.err


@pytest.mark.parametrize("name", ["sheet.png", "sheet.jpg"])
def test_a_sheet_replaces_only_an_earlier_sheet(name, data, run_command):
    for _ in range(2):
        assert not run_command("detect", "check", data, "--sheet", name).code
    save_image(Path(name))
    assert "overwritten" in run_command("detect", "check", data, "--sheet", name).errors[0]


def test_a_sheet_is_never_written_inside_the_dataset(data, run_command, read_files, monkeypatch):
    before = read_files(data)
    reply = run_command("detect", "check", data / "data.yaml", "--sheet", data / "sheet.jpg")
    assert "part of the data" in reply.errors[0]
    monkeypatch.chdir(data)
    assert Path(check(Path()).sheet).is_file() and read_files(data) == before


def test_the_sheet_shows_a_class_that_has_one_box(tmp_path):
    for i in range(40):
        add_frame(tmp_path, str(i), [("bus" if i == 17 else "car", 1, 1, 9, 9)])
    chosen = choose_sheet_frames(read_frames(tmp_path))
    assert len(set(chosen)) == 12 and chosen[0].name == "17"
