"""Inspecting a detection data set before training: statistics, a contact sheet, and anchors."""

import io
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from scratchnet.data.boxes import Boxes
from scratchnet.data.frames import Frame, FrameSet, read_frames, split_frames
from scratchnet.data.frames.splits import match_frames, record_frames
from scratchnet.data.images import fit_longer_side, read_image
from scratchnet.detection.anchors import cluster_anchors, compute_mean_iou
from scratchnet.detection.mosaic import compute_box_sizes
from scratchnet.errors import InputError
from scratchnet.watcher import SILENT, Watcher

from ..common.console import escape_text
from ..common.drawing import draw_boxes, get_class_color, get_display_name, load_font
from ..common.outputs import check_report_path, save_file
from ..common.report import write_report
from ..common.training import create_loading_callback, get_preset
from . import planning
from .config import COCO_ANCHORS, DEFAULT_SIZE, PRESETS
from .report import build_anchor_section

MAX_LISTED_IMAGE_SIZES = 8
ANCHORS_TITLE = "Anchors"

MIN_SHEET_IMAGES, MAX_SHEET_IMAGES = 12, 120
SHEET_COLUMNS = 4
THUMBNAIL_SIDE, LINE_HEIGHT, FONT_SIZE, GAP = 480, 20, 13, 8  # pixels
MAX_CAPTIONED_BOXES = 12  # in an image; with more, captions would hide the objects
IGNORE_REGION_COLOR = 170, 170, 170
DEFAULT_SHEET_DIRECTORY = Path("runs")
SHEET_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG"}
_EXIF_SOFTWARE_TAG, _SHEET_SIGNATURE = 0x0131, "scratchnet detect check"  # marks our own sheets


@dataclass(frozen=True)
class BoxSizeStats:
    """One class's box sizes: the square roots of their areas, in image pixels."""

    images: int  # that have a box of the class
    smallest: float
    median: float
    largest: float


@dataclass(frozen=True)
class DatasetReport:
    """What `detect check` prints. `images` and `classes` count only usable images and boxes."""

    form: str  # the annotation format
    images: int
    splits: dict[str, int]
    image_sizes: dict[str, int]  # the most frequent
    classes: dict[str, int]  # box counts
    box_sizes: dict[str, BoxSizeStats]
    background: int
    unlabelled: int
    orphaned: int  # label files with no image
    clipped: int
    merged: int
    crowds: int  # boxes marked as a crowd, or as difficult
    ignore_regions: int
    repairs: dict[str, int]  # the count of every repair and omission, by its key in `EVENTS`
    repeated: list[str]  # held-out frames that duplicate one in an earlier split
    notes: list[str]
    faults: list[str]  # errors that would prevent training
    sheet: str | None  # the contact sheet's path


@dataclass(frozen=True)
class AnchorReport:
    """What `detect anchors` prints."""

    anchors: list[list[float]]  # width and height in network pixels, smallest first
    boxes: int
    mean_iou: float  # of each box with its nearest anchor
    stock_mean_iou: float  # the same with COCO's anchors
    plot: str | None


def check(
    data: Path | str, *, sheet: Path | str | None = None, watcher: Watcher = SILENT
) -> DatasetReport:
    """Read the data set at `data` as training would, and return its statistics and errors.

    Also draw a contact sheet of labeled frames at `sheet` (default: `runs/NAME-labels.jpg`).
    """
    data, sheet = Path(data), Path(sheet) if sheet else None
    if sheet:
        _check_sheet_path(sheet, [data])
    dataset = read_frames(data, create_loading_callback(watcher))
    frames, events = dataset.frames, dataset.event_counts
    notes, errors = dataset.notes, dataset.faults
    if not errors and dataset.get_split("train"):
        try:
            notes = split_frames(dataset).notes
        except InputError as error:
            errors = error.faults[:1]  # the rest repeat the notes
    boxes = Boxes.concatenate([frame.boxes for frame in frames])
    box_counts = np.bincount(boxes.labels, minlength=len(dataset.classes)).tolist()
    split_sizes = {name: len(dataset.get_split(name)) for name in ("train", "validation", "test")}
    image_sizes = Counter("{}×{}".format(*frame.size) for frame in frames)
    return DatasetReport(
        form=dataset.label_format,
        images=len(frames),
        splits={name: count for name, count in split_sizes.items() if count},
        image_sizes=dict(image_sizes.most_common(MAX_LISTED_IMAGE_SIZES)),
        classes={c.name: count for c, count in zip(dataset.classes, box_counts, strict=True)},
        box_sizes=_compute_box_size_stats(dataset, boxes),
        background=sum(not len(frame.boxes) for frame in frames),
        **{key: events[key] for key in ("unlabelled", "orphaned", "clipped", "merged")},
        crowds=int(boxes.crowd.sum()),
        ignore_regions=sum(len(frame.ignore_regions) for frame in frames),
        repairs=dict(events),
        repeated=_find_leaked_frames(dataset),
        notes=[*notes],
        faults=[*errors],
        sheet=str(_save_contact_sheet(dataset, data, sheet)) if frames else None,
    )


def _compute_box_size_stats(dataset: FrameSet, boxes: Boxes) -> dict[str, BoxSizeStats]:
    """Return statistics by class name, given all the `boxes` of `dataset`."""
    image_counts = Counter(i for frame in dataset.frames for i in set(frame.boxes.labels.tolist()))
    sides, stats = np.sqrt(boxes.areas), {}
    for label, image_count in sorted(image_counts.items()):
        quantiles = np.quantile(sides[boxes.labels == label], [0, 0.5, 1]).round(1).tolist()
        stats[dataset.classes[label].name] = BoxSizeStats(image_count, *quantiles)
    return stats


def _find_leaked_frames(dataset: FrameSet) -> list[str]:
    """Return the paths of validation and test frames that duplicate one in an earlier split."""
    earlier, paths = dataset.get_split("train"), []
    for frames in dataset.get_split("validation"), dataset.get_split("test"):
        is_duplicate = match_frames(dataset, frames, *record_frames(dataset, earlier))
        paths += [frames[i].path for i in np.flatnonzero(is_duplicate)]
        earlier += frames
    return paths


def choose_sheet_frames(dataset: FrameSet) -> list[Frame]:
    """Return the frames for a contact sheet, on which every class should appear.

    For each class not yet shown, rarest first, take the frame with the most of its boxes. Then add
    evenly spaced frames, up to `MIN_SHEET_IMAGES`.
    """
    frames, class_count = dataset.frames, len(dataset.classes)
    totals, max_counts, best_indices = np.zeros((3, class_count), int)
    for index, frame in enumerate(frames):
        counts = np.bincount(frame.boxes.labels, minlength=class_count)
        best_indices[counts > max_counts] = index
        totals, max_counts = totals + counts, np.maximum(max_counts, counts)
    chosen, shown_labels = [], set[int]()
    for label in totals.argsort(kind="stable"):
        if totals[label] and label not in shown_labels:
            chosen.append(frames[best_indices[label]])
            shown_labels.update(chosen[-1].boxes.labels.tolist())
    others = [frame for frame in frames if frame not in chosen]
    extra_count = min(max(MIN_SHEET_IMAGES - len(chosen), 0), len(others))
    chosen += [others[i] for i in np.linspace(0, len(others) - 1, extra_count).astype(int)]
    return chosen[:MAX_SHEET_IMAGES]


def _draw_contact_sheet(dataset: FrameSet) -> Image.Image:
    """Return a legend of class colors above a grid of frames with their boxes, splits and names."""
    frames = choose_sheet_frames(dataset)
    class_names = [image_class.name for image_class in dataset.classes]
    thumbnails = [_draw_thumbnail(dataset.root, frame, class_names) for frame in frames]
    labels = sorted({label for frame in frames for label in frame.boxes.labels.tolist()})
    columns = min(len(frames), SHEET_COLUMNS)
    cell_width = THUMBNAIL_SIDE + GAP
    cell_height = max(thumbnail.height for thumbnail in thumbnails) + LINE_HEIGHT + GAP
    legend_height = 2 * GAP + -(-len(labels) // (2 * columns)) * LINE_HEIGHT
    size = GAP + columns * cell_width, legend_height + -(-len(frames) // columns) * cell_height
    draw = ImageDraw.Draw(sheet := Image.new("RGB", size, "white"))
    for index, label in enumerate(labels):
        row, column = divmod(index, 2 * columns)
        left, top = GAP + column * cell_width // 2, GAP + row * LINE_HEIGHT
        draw.rectangle((left, top, left + 14, top + 14), get_class_color(label))
        text = f"{label} · {get_display_name(class_names[label], label)}"
        draw.text((left + LINE_HEIGHT, top), text, "black", load_font(FONT_SIZE, text))
    for index, (frame, thumbnail) in enumerate(zip(frames, thumbnails, strict=True)):
        row, column = divmod(index, columns)
        left, top = GAP + column * cell_width, legend_height + row * cell_height
        sheet.paste(thumbnail, (left, top))
        text = escape_text(f"{frame.split}: {frame.path.rpartition('/')[2]}")
        text = text if len(text) <= 56 else f"{text[:55]}…"
        draw.text((left, top + thumbnail.height + 2), text, "black", load_font(FONT_SIZE, text))
    return sheet


def _draw_thumbnail(root: Path, frame: Frame, class_names: list[str]) -> Image.Image:
    """Return `frame` resized to fit `THUMBNAIL_SIDE`, with its boxes and ignore regions."""
    size = fit_longer_side(frame.size, THUMBNAIL_SIDE)
    image = read_image(root / frame.path, THUMBNAIL_SIDE).resize(size)
    boxes = frame.boxes.transform(scale := np.divide(size, frame.size))
    if len(regions := Boxes.of(frame.ignore_regions, 0).transform(scale)):
        image = draw_boxes(image, regions, [""], color=IGNORE_REGION_COLOR, captions=False)
    return draw_boxes(image, boxes, class_names, captions=len(boxes) <= MAX_CAPTIONED_BOXES)


def _save_contact_sheet(dataset: FrameSet, data: Path, path: Path | None) -> Path:
    """Save a sheet at `path`, else in `runs`, else in a temporary directory; return its path."""
    sheet, root = _draw_contact_sheet(dataset), dataset.root
    data_directories = {data, root, *((root / frame.path).parent for frame in dataset.frames)}
    if path:
        return _write_sheet(sheet, path, data_directories)
    name = f"{root.name}-labels.jpg"
    try:
        return _write_sheet(sheet, DEFAULT_SHEET_DIRECTORY / name, data_directories)
    except (InputError, OSError):
        return _write_sheet(sheet, Path(tempfile.mkdtemp(prefix="scratchnet-"), name), [])


def _write_sheet(sheet: Image.Image, path: Path, data_directories: Iterable[Path]) -> Path:
    """Validate `path`, write `sheet` there with our EXIF signature, and return `path`."""
    _check_sheet_path(path, data_directories)
    exif = Image.Exif()
    exif[_EXIF_SOFTWARE_TAG] = _SHEET_SIGNATURE
    image_format = SHEET_FORMATS[path.suffix.lower()]
    sheet.save(buffer := io.BytesIO(), image_format, exif=exif, quality=90, subsampling=0)
    save_file(path, buffer.getvalue())
    return path


def _check_sheet_path(path: Path, data_directories: Iterable[Path]) -> None:
    """Raise unless `path` is an image name outside the data, and is unused or an earlier sheet."""
    if path.suffix.lower() not in SHEET_FORMATS:
        raise InputError(f"{path}: a sheet is an image; give a name that ends in .jpg or .png")
    if any(path.resolve().is_relative_to(directory.resolve()) for directory in data_directories):
        raise InputError(f"{path}: the sheet would become part of the data; put it elsewhere")
    if path.exists() and not _has_sheet_signature(path):
        raise InputError(f"{path}: this file would be overwritten; give another name")


def _has_sheet_signature(path: Path) -> bool:
    """Return whether `path` is an image that `_write_sheet` wrote."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
        return bool(image.getexif().get(_EXIF_SOFTWARE_TAG) == _SHEET_SIGNATURE)
    return False


def find_anchors(
    data: Path | str,
    count: int = 12,
    *,
    preset: str = "default",
    size: int = DEFAULT_SIZE,
    tile: int | None = None,
    plot: Path | str | None = None,
    seed: int = 0,
    watcher: Watcher = SILENT,
) -> AnchorReport:
    """Return the anchors that training on `data` would choose.

    Args:
        data: The data set.
        count: The number of anchors, of which each scale takes three.
        preset: The training preset, which decides whether frames are stretched.
        size: The side of the network's view, in pixels.
        tile: The frame pixels that the view spans (default: chosen from the boxes).
        plot: An HTML file to write, with plots of the k-means objective and of the anchors.
        seed: Seeds the validation split and k-means.
        watcher: Receives progress.
    """
    config, side = get_preset(PRESETS, preset), planning.check_input_size(size)
    if plot:
        check_report_path(Path(plot), ANCHORS_TITLE)
    dataset = read_frames(Path(data), create_loading_callback(watcher))
    frames = split_frames(dataset, seed=seed).train
    sizes = compute_box_sizes(frames, planning.choose_tiling(config, frames, side, tile))
    anchors = cluster_anchors(sizes, count, seed)
    if plot:
        section = replace(build_anchor_section(sizes, anchors, seed), title="")
        write_report(Path(plot), ANCHORS_TITLE, [section])
    return AnchorReport(
        anchors=anchors.round(2).tolist(),
        boxes=len(sizes),
        mean_iou=compute_mean_iou(sizes, anchors),
        stock_mean_iou=compute_mean_iou(sizes * DEFAULT_SIZE / side, COCO_ANCHORS),
        plot=str(plot) if plot else None,
    )
