import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

from scratchnet.data.classes import ImageClass
from scratchnet.data.dataset import ImageSet
from scratchnet_apps.common.report import (
    BulletList,
    ColorLegend,
    ConfusionMatrix,
    Figure,
    Group,
    Plot,
    Section,
    Table,
    build_error_sections,
    write_report,
)

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 5, 3), np.uint8)
MARKUP, ESCAPED = "<&\"'>{{ 1 }}", "&lt;&amp;&#34;&#39;&gt;{{ 1 }}"


@pytest.fixture
def render(tmp_path):
    def render_sections(*sections, title=""):
        write_report(tmp_path / "report.html", title, sections)
        return (tmp_path / "report.html").read_text("utf-8")

    return render_sections


@pytest.mark.parametrize(
    ("block", "expected_count"),
    [
        (MARKUP, 1),
        (Table([[MARKUP, MARKUP]], [MARKUP, ""], bold_column=1), 3),
        (BulletList([MARKUP]), 1),
        (Plot("data:", MARKUP, is_wide=False), 1),
        (Figure("data:", [MARKUP], "photo", tooltip=MARKUP), 2),
        (Group([Group([MARKUP])], summary=MARKUP), 2),
        (ColorLegend({MARKUP: (0, 0, 0)}), 1),
        (ConfusionMatrix([[1]], [MARKUP]), 4),
    ],
    ids=lambda value: type(value).__name__,
)
def test_text_and_attributes_are_escaped_once(block, expected_count, render):
    page = render(Section(MARKUP, [block]), title=MARKUP)
    assert page.count(ESCAPED) == page.count("{{ 1 }}") == 3 + expected_count  # with the titles


def test_a_name_that_is_not_utf8_is_written_with_a_replacement(render):
    assert "<h1>停?</h1>" in render(title="停\udcff")


def test_columns_are_styled_by_their_content(render):
    page = render(Section("", [Table([("a", "1,000", "x" * 32), ("b", "2 of 3", "")])]))
    assert '<tr><td>b</td><td class="numeric">2 of 3</td><td class="long"></td></tr>' in page
    assert "<h2>" not in page


def test_a_table_without_rows_keeps_its_headings(render):
    assert "<tr><th>a</th></tr>" in render(Section("", [Table([], ["a"])]))


def build_errors(class_count):
    """Of four images, the second and third are misclassified, the third more confidently."""
    images = ImageSet(PIXELS, np.array([0, 0, 0, 1]), ("a", "<b>.png", "<c>.png", "d"))
    probabilities = np.zeros((4, class_count))
    probabilities[:, :2] = [[0.9, 0.1], [0.4, 0.6], [0.2, 0.8], [0.3, 0.7]]
    classes = [ImageClass(str(label), f"<{label}>") for label in range(class_count)]
    return build_error_sections(images, probabilities, classes)


def test_the_confusion_matrix_has_a_row_for_each_true_class(render):
    page = render(*build_errors(2))
    assert re.findall(r"<td[^>]*>(\d*)</td>", page) == ["1", "2", "", "1"]
    assert "<0>" not in page


def test_misclassified_images_are_embedded_with_the_most_confident_first(render):
    page = render(*build_errors(2))
    assert re.findall(r"&lt;(\w)&gt;\.png", page) == ["c", "b"]
    pngs = [io.BytesIO(base64.b64decode(text)) for text in re.findall(r'base64,([^"]*)', page)]
    assert np.array_equal([np.asarray(Image.open(png)) for png in pngs], PIXELS[[2, 1]])


def test_many_classes_get_a_list_of_confusions_instead_of_a_matrix(render):
    cells = re.findall(r"<td[^>]*>(.*?)</td>", render(*build_errors(101)))
    assert cells == ["&lt;0&gt;", "&lt;1&gt;", "2"]
