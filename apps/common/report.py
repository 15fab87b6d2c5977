"""Self-contained HTML reports: sections of tables, plots, images and confusion matrices.

A report is plain data until `write_report` renders it with the Jinja2 templates in `templates/`.
They escape every value, so class names and paths are never interpreted as markup.
"""

import base64
import functools
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from scratchnet.data.classes import ImageClass
from scratchnet.data.dataset import ImageSet
from scratchnet.files import write_atomically

if TYPE_CHECKING:
    from jinja2 import Template
    from matplotlib.axes import Axes

MAX_MATRIX_CLASSES = 100  # with more, the most frequent confusions are listed instead
MAX_MISCLASSIFIED_IMAGES = 96
MAX_PIXELATED_HEIGHT = 96  # pixels
LONG_CELL_LENGTH = 32  # characters, from which a cell may wrap within a word

_NUMERIC_CELL = re.compile(r"([\d,.%/ –]|of)+")

# A string is a paragraph. Each class has a macro of its name in `templates/blocks.html`.
type Block = str | Table | BulletList | Plot | Figure | Group | ColorLegend | ConfusionMatrix


@dataclass(frozen=True)
class Section:
    """A part of a report. With an empty `title`, it has no heading."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Table:
    """Rows of equal length. Columns that hold only numbers are right-aligned."""

    rows: Sequence[Sequence[object]]
    headings: Sequence[str] = ()
    bold_column: int | None = None

    def get_column_classes(self) -> list[str]:
        """Return each column's CSS class: "numeric", "long" or an empty string."""

        def classify_column(cells: Sequence[str]) -> str:
            if all(map(_NUMERIC_CELL.fullmatch, cells)):
                return "numeric"
            return "long" if max(map(len, cells)) >= LONG_CELL_LENGTH else ""

        columns = zip(*self.rows, strict=True)
        return [classify_column([*map(str, cells)]) for cells in columns]


@dataclass(frozen=True)
class BulletList:
    """An unordered list."""

    items: Sequence[str]


@dataclass(frozen=True)
class Plot:
    """A rendered Matplotlib figure, from `render_plot`."""

    data_url: str
    title: str
    is_wide: bool


@dataclass(frozen=True)
class Figure:
    """An image above its caption lines, from `embed_image` or `embed_pixels`."""

    data_url: str
    captions: Sequence[str]
    css_class: str
    tooltip: str = ""


@dataclass(frozen=True)
class Group:
    """Blocks that start a new row. With a `summary`, they are collapsed under it."""

    blocks: Sequence[Block]
    summary: str = ""


@dataclass(frozen=True)
class ColorLegend:
    """A swatch for each name's RGB color."""

    colors: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class ConfusionMatrix:
    """`counts[i][j]` samples of class `i` were predicted as class `j`."""

    counts: Sequence[Sequence[int]]
    class_names: Sequence[str]


def write_report(path: Path, title: str, sections: Iterable[Section]) -> None:
    """Atomically write `sections` as one HTML file, which has no scripts and fetches nothing."""
    page = _load_template().render(title=title, sections=sections)
    write_atomically(path, page.encode(errors="replace"))  # a file name may not be valid UTF-8


@functools.cache
def _load_template() -> "Template":
    """Return the Jinja2 template of a page, which escapes every value."""
    import jinja2  # only commands that write a report pay for the import

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("page.html")


def build_summary(fields: Mapping[str, object], notes: Sequence[str] = ()) -> Section:
    """Return the untitled section that opens a report: a row for each field, and then `notes`."""
    table = Table([(name.capitalize(), value) for name, value in fields.items()])
    return Section("", [table, BulletList(notes)] if notes else [table])


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with two decimals, and None as a dash."""
    return "–" if fraction is None else f"{fraction:.2%}"


def embed_image(
    image: Image.Image, *captions: str, full_size: bool = False, tooltip: str = ""
) -> Figure:
    """Encode `image` as a JPEG thumbnail or, if `full_size`, with chroma sharp enough for lines."""
    css_class, subsampling = ("scene", "4:4:4") if full_size else ("photo", "4:2:0")
    image.save(buffer := io.BytesIO(), "JPEG", quality=85, subsampling=subsampling)
    return Figure(_to_data_url(buffer, "jpeg"), captions, css_class, tooltip)


def embed_pixels(pixels: np.ndarray, *captions: str) -> Figure:
    """Encode uint8 `pixels` [H, W, 3] as a thumbnail, which is lossless if they are small."""
    image = Image.fromarray(pixels)
    if image.height > MAX_PIXELATED_HEIGHT:
        return embed_image(image, *captions)
    image.save(buffer := io.BytesIO(), "PNG")
    return Figure(_to_data_url(buffer, "png"), captions, "pixelated")


def _to_data_url(buffer: io.BytesIO, image_format: str) -> str:
    """Return the encoded image in `buffer` as a base64 data URL."""
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def create_axes(
    title: str, xlabel: str, ylabel: str, *, figsize: tuple[float, float] = (5.2, 3.4)
) -> "Axes":
    """Return Matplotlib axes in the reports' style, on a new figure of `figsize` inches."""
    from matplotlib import figure  # 0.3 s, which only a report should pay

    axes = figure.Figure(figsize=figsize, layout="constrained").subplots()
    axes.set(title=title, xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    return axes


def extract_curve(
    history: Iterable[Mapping[str, Any]], key: str, scale: float = 1
) -> list[list[float]]:
    """Return the epochs in `history` that have the metric `key`, and its values times `scale`."""
    rows = [row for row in history if row.get(key) is not None]
    return [[row["epoch"] for row in rows], [scale * row[key] for row in rows]]


def format_legend_label(label: int, class_name: str) -> str:
    """Return "label · name" in a form that Matplotlib can draw and won't parse as mathtext."""
    from .drawing import get_display_name  # it imports Matplotlib

    return f"{label} · {get_display_name(class_name, label)}".replace("$", r"\$")


def render_plot(axes: "Axes", *, legend_outside: bool = False) -> Plot:
    """Render the figure of `axes` as a PNG, with a legend if any artist has a label."""
    from .drawing import find_font_file

    texts = axes.get_yticklabels()
    if axes.get_legend_handles_labels()[0]:
        # Inside the axes it needs a frame, or its markers would be mistaken for data.
        legend = axes.legend(frameon=not legend_outside, fontsize="small")
        texts += legend.get_texts()
        if legend_outside:
            legend.set(loc="upper left", bbox_to_anchor=(1, 1))
    for text in texts:
        text.get_fontproperties().set_file(find_font_file(text.get_text()))
    axes.figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)  # type: ignore[union-attr]
    is_wide = axes.figure.bbox.width > 6 * axes.figure.dpi
    return Plot(_to_data_url(buffer, "png"), axes.get_title(), is_wide)


def build_error_sections(
    images: ImageSet, probabilities: np.ndarray, classes: Sequence[ImageClass]
) -> list[Section]:
    """Return a confusion matrix and the misclassified `images`, given `probabilities` [N, C]."""
    predictions = probabilities.argmax(1)
    errors = np.flatnonzero(predictions != images.labels)
    figures = [
        embed_pixels(
            images.pixels[i],
            f"True: {classes[images.labels[i]].name}",
            f"Predicted: {classes[predictions[i]].name} ({probabilities[i].max():.0%})",
            images.paths[i],
        )
        for i in sorted(errors, key=lambda i: -probabilities[i].max())[:MAX_MISCLASSIFIED_IMAGES]
    ]
    order_note = " The most confident come first." if figures else ""
    summary = f"{len(errors):,} of {len(images):,}.{order_note}"
    return [
        Section("Confusion matrix", [tabulate_predictions(images.labels, probabilities, classes)]),
        Section("Misclassified images", [summary, *figures]),
    ]


def tabulate_predictions(
    labels: np.ndarray, probabilities: np.ndarray, classes: Sequence[ImageClass]
) -> Block:
    """Return a classifier's confusion matrix, from `labels` [N] and `probabilities` [N, C]."""
    counts = Counter(zip(labels.tolist(), probabilities.argmax(1).tolist(), strict=True))
    return tabulate_confusions(counts, [image_class.name for image_class in classes], "Images")


def tabulate_confusions(
    counts: Counter[tuple[int, int]], class_names: Sequence[str], unit: str
) -> Block:
    """Return `counts` of (true, predicted) labels as a confusion matrix.

    With too many classes, list the most frequent confusions, with `unit` as the counts' heading.
    """
    if len(class_names) <= MAX_MATRIX_CLASSES:
        labels = range(len(class_names))
        return ConfusionMatrix([[counts[i, j] for j in labels] for i in labels], class_names)
    rows = [(class_names[i], class_names[j], n) for (i, j), n in counts.most_common() if i != j]
    return Table(rows[:MAX_MATRIX_CLASSES], ["True", "Predicted", unit])
