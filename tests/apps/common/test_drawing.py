import warnings

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from PIL import Image

from scratchnet.data.boxes import Boxes
from scratchnet_apps.common import drawing
from scratchnet_apps.common.drawing import draw_boxes, find_font_file, get_display_name, load_font
from scratchnet_apps.common.report import create_axes, format_legend_label, render_plot


@pytest.fixture
def chinese_font(tmp_path, monkeypatch):
    """Replace the system's fonts with a damaged one, and one that draws 雨 as a W."""
    font = TTFont(find_font_file(""))
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap[ord("雨")] = "W"
    font.save(tmp_path / "b.ttf")
    (tmp_path / "a.ttf").write_text("not a font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: map(str, tmp_path.iterdir()))
    caches = drawing._list_system_fonts, drawing._find_font_with
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def test_a_name_is_drawn_in_a_font_with_its_glyphs_or_else_as_its_label(chinese_font):
    assert [get_display_name(name, 3) for name in ("rain", "雨", "雪", "a\nb")] == [
        "rain", "雨", "class 3", "class 3",
    ]  # fmt: skip
    assert bytes(load_font(20, "雨").getmask("雨")) == bytes(load_font(20).getmask("W"))


def test_a_plot_draws_any_class_name_as_plain_text(chinese_font):
    axes, names = create_axes("", "", ""), ["雨", "雪", r"$\nonsense{$", r"\$^$", "_hidden"]
    labels = [*map(format_legend_label, range(5), names)]
    for label in labels:
        axes.plot([0, 1], label=label)
    axes.set_yticks(range(5), labels)
    with warnings.catch_warnings(action="error"):  # such as that of a missing glyph
        render_plot(axes)
    assert len(axes.get_legend().get_texts()) == 5


@pytest.mark.parametrize(
    ("size", "side", "line_width"),
    [((416, 416), 200, 1), ((4000, 1000), 200, 5), ((4000, 1000), 10, 1)],
)
def test_an_outline_scales_with_the_image_unless_its_objects_are_small(size, side, line_width):
    image, boxes = Image.new("RGB", size), Boxes.of([200, 200, 200 + side, 200 + side], 0, 0.5)
    pixels = np.array(draw_boxes(image, boxes, ["car"], color=(255, 0, 0)))
    assert not pixels[200:210, 200:210].any() and pixels[205, :200, 0].sum() == 255 * line_width
    assert image.getbbox() is None
