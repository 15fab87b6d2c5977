import errno
import re

import pytest
from PIL import Image

from scratchnet.errors import InputError
from scratchnet_apps.common.outputs import (
    WriteErrors,
    encode_csv,
    save_annotated_image,
    save_file,
    write_csv,
)

RED, GREEN, BLUE = (Image.new("RGB", (4, 4), color) for color in ("red", "green", "blue"))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_an_annotated_image_replaces_only_one_with_the_same_source(name, tmp_path):
    save_annotated_image(GREEN, RED, path := tmp_path / name)
    save_annotated_image(BLUE, RED, path)
    with Image.open(path) as itself:
        assert itself.getpixel((0, 0))[2] > 250
        for other in GREEN, itself:
            with pytest.raises(InputError, match="another image"):
                save_annotated_image(GREEN, other, path)


def test_a_write_error_is_collected_but_a_full_disk_is_raised(tmp_path):
    with (refusals := WriteErrors()).collect():
        save_file(tmp_path / ("a" * 300), b"")
    assert str(refusals).startswith(str(tmp_path / "aaa"))
    with pytest.raises(OSError, match="full"), refusals.collect():
        raise OSError(errno.ENOSPC, "full")


def test_a_csv_is_marked_as_utf8_and_leaves_numbers_and_plain_names_alone(tmp_path):
    write_csv(tmp_path / "out", "ab", [{"a": "speed-30; a=b", "b": -1}, {"a": '-停,"'}])
    written = (tmp_path / "out").read_bytes().decode()
    assert written == '\ufeffa,b\r\nspeed-30; a=b,-1\r\n"\'-停,""",\r\n'


@pytest.mark.parametrize("before", ["", " ", "\t", "\r", "a;", "a\t", "a\n", 'a;"'])
@pytest.mark.parametrize("sign", "=+-@\uff1d")
def test_no_cell_is_a_formula_wherever_a_spreadsheet_splits_them(before, sign):
    cells = re.split("[,;\t\r\n]", encode_csv([["a.jpg", f"{before}{sign}A1"]]).decode())
    (cell,) = (cell for cell in cells if sign in cell)
    assert cell.lstrip('" ').startswith("'")
