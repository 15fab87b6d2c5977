"""Decoding the text files that editors and spreadsheets save."""

import pytest

from scratchnet.data.filesystem import read_text
from scratchnet.errors import InputError

WESTERN = ["Fußgänger", "Überholverbot", "vélo", "São", "señal", "André", "30°links"]
CHINESE = ["晴", "雨", "雾", "晴天", "自行车", "停车让行"]
TEMPLATES = ["{0}\n", "car\n{0}\nbus", "path;label\n" + "a.jpg;{0}\n" * 300, "a,b\n" * 900 + "{0}"]


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", WESTERN),
        ("gbk", CHINESE),
        *((e, [*WESTERN, *CHINESE, "雪", "¤§±", "🚗"]) for e in ("utf-8", "utf-8-sig", "utf-16")),
    ],
)
def test_a_file_with_one_non_ascii_name_is_decoded(encoding, names, tmp_path):
    for text in (template.format(name) for template in TEMPLATES for name in names):
        (tmp_path / "a.csv").write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert read_text(tmp_path / "a.csv") == text


@pytest.mark.parametrize("name", ["größe", "proibição", "créée"])
def test_western_text_that_is_also_valid_gb2312_is_decoded(name, tmp_path):
    for text in (template.format(name) for template in TEMPLATES[:3]):
        (tmp_path / "a.csv").write_text(text, "cp1252")
        assert read_text(tmp_path / "a.csv") == text


def test_a_declared_encoding_does_not_override_valid_utf8(tmp_path):
    (tmp_path / "a.txt").write_text(text := "# coding: gbk\n晴天\n", "utf-8")
    assert read_text(tmp_path / "a.txt") == text


def test_bytes_in_no_supported_encoding_are_refused(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"path,label\n\x81,\x8d\n")
    with pytest.raises(InputError, match=r"a\.csv: the text is not UTF-8, UTF-16"):
        read_text(tmp_path / "a.csv")


def test_gbk_characters_outside_gb2312_are_decoded(tmp_path):
    (tmp_path / "a.csv").write_text(text := "path,label\n浐灞大道/1.jpg,停車讓行\n", "gbk")
    assert read_text(tmp_path / "a.csv") == text
