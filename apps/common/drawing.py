"""Drawing bounding boxes and text on images, with font fallback for class names in any script.

Importing this module imports Matplotlib, which supplies the default font.
"""

import colorsys
import re
import statistics
import string
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from matplotlib import get_data_path
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from scratchnet.data.boxes import Boxes

type Color = tuple[int, ...]  # RGB in 0..255

MAX_NAME_LENGTH = 24  # characters

_DEFAULT_FONT = Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf")  # it lacks Chinese, for example
_CAPTION_CHARACTERS = frozenset(f"{string.ascii_letters}{string.digits} .:%·…")  # beside a name
_STYLED_FONT = re.compile("bold|black|light|thin|italic|oblique|serif|mono", re.IGNORECASE)
_GOLDEN_RATIO = 0.618034  # steps of this fraction of the color wheel never repeat a hue


def draw_boxes(
    image: Image.Image,
    boxes: Boxes,
    class_names: Sequence[str],
    *,
    color: Color | None = None,
    captions: bool = True,
) -> Image.Image:
    """Return an RGB copy of `image` with `boxes` outlined.

    Args:
        image: The image, which is left unchanged.
        boxes: Boxes in its pixels.
        class_names: The name of each label.
        color: One color for all boxes (default: a color for each class).
        captions: Whether to write each box's class, and its confidence if that is below 1.
    """
    draw = ImageDraw.Draw(image := image.convert("RGB"))
    extent = sum(image.size) / 2
    boxes = boxes.clip(0, 0, *image.size)
    if len(boxes):  # otherwise captions would hide a panorama's small objects
        extent = min(extent, 20 * statistics.median(boxes.areas**0.5))
    line_width, font_size = max(1, round(extent / 500)), max(10, round(extent / 70))
    boxes = boxes[boxes.confidences.argsort(kind="stable")]  # the most confident is drawn on top
    labels, corners = boxes.labels.tolist(), boxes.xyxy.round().astype(int).tolist()
    colors = [color or get_class_color(label) for label in labels]
    for i, (left, top, _, bottom) in enumerate(corners if captions else []):
        text = get_display_name(class_names[labels[i]], labels[i])
        font = load_font(font_size, text)
        text += f" {boxes.confidences[i]:.2f}" if boxes.confidences[i] < 1 else ""
        width, height = round(font.getlength(text)) + 2 * line_width, sum(font.getmetrics())
        x = max(0, min(left - line_width, image.width - width))
        y = top - height if top >= height else min(bottom, image.height - height)
        draw.rectangle((x, y, x + width, y + height - 1), colors[i])
        draw.text((x + line_width, y), text, _choose_text_color(colors[i]), font)
    # Outlines are drawn last, so that no caption hides one, and just outside their boxes.
    for (left, top, right, bottom), box_color in zip(corners, colors, strict=True):
        right, bottom = min(right + line_width, image.width), min(bottom + line_width, image.height)
        outline = [max(x, 0) for x in (left - line_width, top - line_width, right - 1, bottom - 1)]
        draw.rectangle(outline, outline=box_color, width=line_width)
    return image


def get_class_color(label: int) -> Color:
    """Return a saturated color for `label`, far in hue from those of nearby labels."""
    channels = colorsys.hsv_to_rgb((0.33 + label * _GOLDEN_RATIO) % 1, 0.85, 1)
    return tuple(round(255 * channel) for channel in channels)


def _choose_text_color(background: Color) -> str:
    """Return black or white, whichever contrasts more with `background`."""
    red, green, blue = background[:3]
    return "black" if 0.3 * red + 0.59 * green + 0.11 * blue > 125 else "white"


def get_display_name(class_name: str, label: int) -> str:
    """Return `class_name`, truncated if long, or "class `label`" if no font can draw it."""
    if len(class_name) > MAX_NAME_LENGTH:
        class_name = f"{class_name[: MAX_NAME_LENGTH - 1]}…"
    if class_name.isprintable() and _find_font_with(_CAPTION_CHARACTERS.union(class_name)):
        return class_name
    return f"class {label}"


def find_font_file(text: str) -> Path:
    """Return the file of a font that can draw `text`, or the default font if there is none."""
    return _find_font_with(_CAPTION_CHARACTERS.union(text.replace("\n", ""))) or _DEFAULT_FONT


def load_font(size: int, text: str = "") -> ImageFont.FreeTypeFont:
    """Return a cached Pillow font of `size` pixels that can draw `text`."""
    return _load_truetype(find_font_file(text), size)


_load_truetype = cache(ImageFont.truetype)


@cache
def _find_font_with(characters: frozenset[str]) -> Path | None:
    """Return the first font file that has all `characters`, trying the default font first."""
    if characters <= _read_characters(_DEFAULT_FONT):
        return _DEFAULT_FONT
    return next((f for f in _list_system_fonts() if characters <= _read_characters(f)), None)


@cache
def _list_system_fonts() -> list[Path]:
    """Return the installed font files, regular styles first."""
    from matplotlib.font_manager import findSystemFonts

    # A last-resort font has every character, but only as a box.
    files = (Path(name) for name in findSystemFonts() if "LastResort" not in name)
    return sorted(files, key=lambda file: (bool(_STYLED_FONT.search(file.name)), file))


@cache
def _read_characters(font_file: Path) -> frozenset[str]:
    """Return the characters that a font has glyphs for: none if it is damaged or not scalable."""
    try:
        font = FT2Font(str(font_file))
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(map(chr, font.get_charmap() if font.scalable else ()))
