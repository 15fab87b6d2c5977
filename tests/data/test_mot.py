"""Reading boxes in MOTChallenge's text format."""

import numpy as np
import pytest

from scratchnet.data.mot import normalize_scores, read_mot
from scratchnet.errors import InputError

ROWS = "1,7,10.5,20,30,40,0.9,-1,-1,-1\n3,8,-5,60,20,10,0.25,-1,-1,-1\n"
HEADER = "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "det.txt").write_bytes(text.encode(encoding))
        return read_mot(path)

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (ROWS, "utf-8"),
        ("\r\n\r\n".join(ROWS.splitlines()[::-1]), "utf-8-sig"),
        (f"Junction 4\n\n{HEADER.upper()}{ROWS}", "utf-8"),
        (f"# {(HEADER + ROWS).replace(',', '  ')}", "utf-8"),
        ((HEADER + ROWS).replace(",", ";").replace(".", ","), "cp1252"),
        ((HEADER + ROWS).replace(",", "\t"), "utf-16"),
        (f"帧,编号,左,上,宽,高,置信度,x,y,z\n{ROWS}", "gbk"),
        ("0,7,10.5,20,30,40,0.9\n2.0e+00,8,-5,60,20,10,0.25,,,\n", "utf-8"),
        ("Score,x2,y2,x1,y1,Frame\n0.9,40.5,60,10.5,20,1\n0.25,15,70,-5,60,3\n", "utf-8"),
        ("1,,10.5,20,30,40,0.9,-3.7,7.1,0\n3,,-5,60,20,10,0.25,2,1,0\n", "utf-8"),
    ],
)
def test_every_form_gives_the_same_boxes(read, text, encoding):
    sequence = read(text, encoding)
    assert sequence.frame_indices.tolist() == [0, 2] and sequence.frame_count == 3
    assert sequence.boxes.xyxy.tolist() == [[10.5, 20, 40.5, 60], [-5, 60, 15, 70]]
    assert sequence.boxes.confidences.tolist() == [0.9, 0.25]
    assert sequence.class_names == ("object",)
    assert [len(sequence.boxes[sequence.get_rows(index)]) for index in range(4)] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.9, 0.2, -1], [0.9, 0.2, 1]),
        ([-1, -1], [1, 1]),
        ([0, 0], [1, 1]),
        ([1, 0], [1, 0.25]),
        ([-0.5, 25, *[100] * 40, 140], [0, 0.5, *[1] * 41]),
        ([-0.5, 0.75, *[3] * 40], [0, 0.5, *[1] * 40]),
    ],
)
def test_scores_become_confidences(scores, expected):
    assert normalize_scores(np.array(scores, float)).tolist() == pytest.approx(expected)


def test_ignored_and_empty_boxes_are_counted_and_still_extend_the_sequence(read):
    sequence = read("1,4,10,20,30,40,0.9\n1,5,50,20,0,40,1\n9,6,10,20,30,40,0\n")
    assert sequence.track_ids.tolist() == [4]
    assert (sequence.ignored_count, sequence.frame_count) == (2, 9)


def test_the_eighth_column_is_a_class_that_a_labels_file_may_name(read, tmp_path):
    def read_names(text):
        sequence = read(text)
        return [sequence.class_names[label] for label in sequence.boxes.labels]

    text = "1,1,10,20,30,40,1,3,0.5\n2,2,10,20,30,40,1,1,1\n"
    assert read_names(text) == ["3", "1"]
    assert read_names("1,1,10,20,30,40,1,van\n2,2,10,20,30,40,1,bus\n") == ["van", "bus"]
    assert read_names("1,1,10,20,30,40,1,3,14,0\n2,2,10,20,30,40,1,4,15,0\n") == ["object"] * 2
    (tmp_path / "labels.txt").write_text("person\n\ncar\n")
    assert read_names(text) == ["car", "person"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", ":1: found no boxes"),
        (f"{ROWS}4,1,10,20", ":3: expected a number for `width`"),
        (f"{ROWS}4,1,nan,20,30,40,1", ":3: expected a number for `left`"),
        (f"{ROWS}4.5,1,10,20,30,40,1", ":3: expected a whole frame number"),
        (f"{ROWS}1700000000,1,10,20,30,40,1", ":3: expected a whole frame number"),
        (f"{ROWS}4,1,10,20,-30,40,1", ":3: expected a width"),
        (f'{ROWS}"1,000",1,10,20,30,40,1', ":3: the comma in '1,000'"),
        (f"frame,id,cx,cy,w,h,conf\n{ROWS}", ":1: the header does not name"),
        ("1,1,0.5,0.5,0.1,0.2,1", "fractions of the frame"),
        ("1,1,10,20,30,40,-0.2", "no score is above 0"),
        ("1,1,10,20,40,60,1\n2,1,110,25,140,65,1", "look like right and bottom"),
    ],
)
def test_a_faulty_or_ambiguous_file_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_spellings_of_one_class_are_merged_under_the_most_frequent(tmp_path):
    names = "VÉLO", "vélo", "ve\u0301lo", "vélo", "bus"
    rows = (f"{number},-1,10,10,40,24,0.9,{name}\n" for number, name in enumerate(names, 1))
    (path := tmp_path / "det.txt").write_text("".join(rows), encoding="utf-8")
    sequence = read_mot(path)
    assert sequence.class_names == ("bus", "vélo")
    assert sequence.boxes.labels.tolist() == [1, 1, 1, 1, 0]
