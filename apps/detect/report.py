"""The sections of a detector's report: metrics, precision–recall curves, errors and anchors."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageEnhance

from scratchnet.data.boxes import Boxes
from scratchnet.data.images import read_image
from scratchnet.detection.anchors import (
    cluster_anchors,
    compute_mean_iou,
    filter_valid_sizes,
    sample_sizes,
)
from scratchnet.detection.metrics import (
    AREA_RANGES,
    MIN_IOU,
    RECALLS,
    DetectionMetrics,
    MatchTable,
    classify_detections,
)
from scratchnet.errors import InputError

from ..common.report import (
    Block,
    ColorLegend,
    Group,
    Section,
    Table,
    create_axes,
    embed_image,
    extract_curve,
    format_legend_label,
    format_percent,
    render_plot,
    tabulate_confusions,
)

type FrameResult = tuple[Path, Boxes, Boxes]  # an image, its targets and its detections
type Outcomes = dict[str, Boxes]  # one frame's boxes, by the keys of `OUTCOME_COLORS`
type Window = tuple[int, int, int, int]  # left, top, right and bottom in frame pixels

MAX_NAMED_CURVES = 10  # the length of Matplotlib's color cycle
MAX_PLOTTED_BOXES = 3_000
MAX_PLOTTED_ANCHOR_COUNT = 18  # unless the model has more
MAX_WORST_FRAMES = 6
MAX_CAPTIONS = 10  # of one outcome in one image; more would hide it
MAX_CLOSE_UP_CANDIDATES = 500
HALF_PAGE_WIDTH, PAGE_WIDTH, SCREEN_HEIGHT = 570, 1150, 800  # pixels
CLOSE_UP_SIZE = HALF_PAGE_WIDTH, 380
DIMMING_FACTOR = 0.7  # of an image's saturation and brightness, so that the boxes stand out

# In drawing order. The colors are distinguishable with color blindness.
OUTCOME_COLORS = {
    "crowd": (170, 170, 170),
    "detected": (0, 200, 255),
    "missed": (255, 225, 0),
    "wrong class": (255, 255, 255),
    "false positive": (255, 40, 90),
}
ERROR_OUTCOMES = "missed", "wrong class", "false positive"


def build_history_sections(history: Sequence[Mapping[str, float]]) -> list[Section]:
    """Return plots of the loss and the validation mAP by epoch, unless `history` is empty."""
    labels_by_title = {
        "Training loss": {"loss": ""},
        "Validation": {"validation_map50": "mAP50", "validation_map": "mAP"},
    }
    plots = []
    for title, labels in labels_by_title.items():
        if keys := [key for key in labels if extract_curve(history, key)[0]]:
            axes = create_axes(title, "epoch", "")
            for key in keys:
                axes.plot(*extract_curve(history, key), ".-", label=labels[key])
            axes.set_ylim(bottom=0)
            plots.append(render_plot(axes))
    return [Section("Training", plots)] if history else []


def build_metrics_sections(
    metrics: DetectionMetrics | None, frames: Sequence[FrameResult], class_names: Sequence[str]
) -> list[Section]:
    """Return the sections that show `metrics`, which were computed on `frames` in this order."""
    if metrics is None:
        return [Section("", ["There were no validation images, so the detector has no metrics."])]
    return [
        Section("Metrics", [_tabulate_summary(metrics)]),
        Section("By class", [*_tabulate_classes(metrics, class_names)]),
        Section("By size", [_tabulate_sizes(metrics)]),
        Section("Precision and recall", [*_plot_precision_recall(metrics, class_names)]),
        Section("Confusion matrix", [*_tabulate_confusions(metrics, class_names)]),
        Section("The worst frames", [*_show_worst_frames(metrics, frames, class_names)]),
    ]


def build_anchor_section(sizes: ArrayLike, anchors: ArrayLike, seed: int = 0) -> Section:
    """Plot the k-means objective against K, and `anchors` [K, 2] among boxes of `sizes` [N, 2]."""
    sample = sample_sizes(sizes, MAX_PLOTTED_BOXES, np.random.default_rng(seed))
    anchors = filter_valid_sizes(anchors)
    counts = range(1, max(MAX_PLOTTED_ANCHOR_COUNT, len(anchors)) + 1)
    distances = [1 - compute_mean_iou(sample, cluster_anchors(sample, k, seed)) for k in counts]
    title = "Distance from a box to its nearest anchor"
    elbow = create_axes(title, "anchors (K)", "mean of 1 − IoU")
    elbow.plot(counts, distances, ".-", label="k-means")
    label = f"these {len(anchors)}, with mean IoU {compute_mean_iou(sizes, anchors):.3f}"
    distance = 1 - compute_mean_iou(sample, anchors)
    elbow.plot(len(anchors), distance, "o", color="crimson", label=label)
    elbow.set_ylim(bottom=0)

    shapes = create_axes("Boxes and anchors", "width (pixels)", "height (pixels)")
    shapes.scatter(sample[:, 0], sample[:, 1], 6, alpha=0.3, linewidths=0, label="boxes")
    shapes.plot(*anchors.T, "X", color="crimson", markeredgecolor="white", ms=9, label="anchors")
    shapes.loglog(base=2)  # IoU depends on ratios
    for axis in shapes.xaxis, shapes.yaxis:
        axis.set_major_formatter("{x:g}")
    return Section("Anchors", [render_plot(elbow), render_plot(shapes)])


def _format_thresholds(metrics: DetectionMetrics) -> str:
    return f"at IoU {MIN_IOU} and confidence {metrics.min_confidence}"


def _tabulate_summary(metrics: DetectionMetrics) -> Table:
    """Return each overall metric with its definition."""
    values = metrics.map50, metrics.map75, metrics.map, metrics.mean_precision, metrics.recall
    thresholds = _format_thresholds(metrics)
    definitions = {
        "mAP50": "The area under the precision–recall curve at IoU 0.5, averaged over classes.",
        "mAP75": "The same at IoU 0.75, which requires tighter boxes.",
        "mAP": "The same averaged over IoU 0.5, 0.55 … 0.95: COCO's main metric.",
        "Mean precision": f"The fraction of a class's detections that are correct {thresholds}"
        ", averaged over classes. Kong and Song's paper calls this mAP.",
        "Recall": f"The fraction of all objects detected {thresholds}.",
    }
    rows = zip(definitions, map(format_percent, values), definitions.values(), strict=True)
    return Table([*rows], bold_column=1)


def _tabulate_classes(metrics: DetectionMetrics, class_names: Sequence[str]) -> Iterator[Block]:
    """Yield a table of each class's AP, precision and recall."""
    rows = []
    for name, each in zip(class_names, metrics.by_class, strict=True):
        values = each.map50, each.map, each.precision, each.recall
        rows.append((name, f"{each.target_count:,}", *map(format_percent, values)))
    yield Table(rows, ["Class", "Objects", "AP50", "AP", "Precision", "Recall"])
    if not all(each.target_count for each in metrics.by_class):
        yield "A class without objects is left out of the means."


def _tabulate_sizes(metrics: DetectionMetrics) -> Table:
    """Return the mAP of small, medium and large objects."""
    rows = []
    for name, values in metrics.by_size.items():
        low, high = np.sqrt(AREA_RANGES[name])
        bounds = [f"from {low:.0f}²"] * bool(low) + [f"up to {high:.0f}²"] * bool(high < np.inf)
        cells = (format_percent(values[key] if values else None) for key in ("map50", "map"))
        rows.append((name.title(), " ".join(bounds), *cells))
    return Table(rows, ["Size", "Area in pixels", "mAP50", "mAP"])


def _plot_precision_recall(
    metrics: DetectionMetrics, class_names: Sequence[str]
) -> Iterator[Block]:
    """Yield a plot with a curve for each class that has targets, and their mean."""
    labels = [label for label, each in enumerate(metrics.by_class) if each.target_count]
    if not labels:
        yield "There are no objects to detect."
        return
    named = sorted(labels, key=lambda i: -metrics.by_class[i].target_count)[:MAX_NAMED_CURVES]
    axes, curves = create_axes(f"At IoU {MIN_IOU}", "recall", "precision"), metrics.precision_curves
    for label in labels:
        if label in named:
            axes.plot(RECALLS, curves[label], label=format_legend_label(label, class_names[label]))
        else:
            axes.plot(RECALLS, curves[label], color="0.85", linewidth=0.6, zorder=1)
    if len(labels) > 1:
        axes.plot(RECALLS, curves[labels].mean(0), "k--", label="mean")
    axes.set(xticks=np.linspace(0, 1, 6), xlim=(0, 1), ylim=(0, 1.02))
    yield render_plot(axes, legend_outside=True)
    if len(labels) > len(named):
        yield f"The {len(named)} most frequent classes are named, and the rest are gray."


def _tabulate_confusions(metrics: DetectionMetrics, class_names: Sequence[str]) -> Iterator[Block]:
    """Yield the confusion matrix, with background as its last class."""
    yield (
        f"Boxes {_format_thresholds(metrics)}. An object predicted as background was missed. "
        "Background predicted as an object is a false positive, as is a second box on one object."
    )
    matrix = metrics.confusion_matrix
    counts = Counter({(i, j): int(matrix[i, j]) for i, j in np.argwhere(matrix).tolist()})
    yield tabulate_confusions(counts, [*class_names, "(background)"], "Boxes")


def _show_worst_frames(
    metrics: DetectionMetrics, frames: Sequence[FrameResult], class_names: Sequence[str]
) -> Iterator[Block]:
    """Yield the frames with the most errors, with their boxes colored by outcome."""
    count = np.count_nonzero(metrics.error_counts)
    yield f"{count:,} of {len(frames):,} have an error at confidence {metrics.min_confidence}."
    if count:
        yield ColorLegend(OUTCOME_COLORS)
    for index in np.argsort(-metrics.error_counts, kind="stable")[: min(count, MAX_WORST_FRAMES)]:
        path, targets, detections = frames[index]
        outcomes = _group_by_outcome(targets, detections, metrics.min_confidence)
        try:
            yield _show_frame(path, outcomes, class_names)
        except InputError as error:  # a file that was deleted meanwhile must not fail the report
            yield str(error)


def _group_by_outcome(targets: Boxes, detections: Boxes, min_confidence: float) -> Outcomes:
    """Return one frame's boxes under the keys of `OUTCOME_COLORS`."""
    table = MatchTable.from_frames([targets], [detections])
    outcomes = classify_detections(table, min_confidence)
    return {
        "crowd": targets[targets.crowd],
        "detected": table.detections[outcomes.true_positives],
        "missed": targets[outcomes.missed],
        "wrong class": table.detections[outcomes.misclassified],
        "false positive": table.detections[outcomes.false_positives],
    }


def _show_frame(path: Path, outcomes: Outcomes, class_names: Sequence[str]) -> Block:
    """Return the frame at page width, or half if it is small, with close-ups if that shrinks it."""
    image = read_image(path)
    scale = min(PAGE_WIDTH / image.width, SCREEN_HEIGHT / image.height)
    if 1.5 * max(image.size) < HALF_PAGE_WIDTH:
        scale = HALF_PAGE_WIDTH / max(image.size)
    counts = ", ".join(f"{len(outcomes[name]):,} {name}" for name in ("detected", *ERROR_OUTCOMES))
    annotated = _draw_outcomes(image, (0, 0, *image.size), scale, outcomes, class_names)
    overview = embed_image(annotated, path.name, counts, full_size=True, tooltip=str(path))
    if scale >= 1:
        return overview
    errors, close_ups = Boxes.concatenate([outcomes[name] for name in ERROR_OUTCOMES]), []
    for window in _choose_close_ups(errors, image.size, count=2):
        crop = _draw_outcomes(image, window, 1, outcomes, class_names)
        close_ups.append(embed_image(crop, f"Close-up at {window[0]}, {window[1]}", full_size=True))
    return Group([overview, Group(close_ups)])


def _choose_close_ups(errors: Boxes, frame_size: tuple[int, int], count: int) -> Iterator[Window]:
    """Yield up to `count` windows of `CLOSE_UP_SIZE`, each around the most remaining `errors`."""
    extent = np.minimum(CLOSE_UP_SIZE, frame_size)
    centers = np.nan_to_num(errors.centers).clip(0, frame_size)
    for _ in range(count):
        if not len(centers):
            return
        candidates = centers[:: 1 + len(centers) // MAX_CLOSE_UP_CANDIDATES]
        corners = (candidates - extent / 2).clip(0, frame_size - extent).astype(int)
        inside = ((centers >= corners[:, None]) & (centers <= (corners + extent)[:, None])).all(2)
        best = inside.sum(1).argmax()
        left, top = corners[best].tolist()
        yield left, top, left + int(extent[0]), top + int(extent[1])
        centers = centers[~inside[best]]


def _draw_outcomes(
    image: Image.Image, window: Window, scale: float, outcomes: Outcomes, class_names: Sequence[str]
) -> Image.Image:
    """Crop `image` to `window`, scale it, and only then draw the boxes, so that lines stay thin."""
    from ..common.drawing import draw_boxes  # it imports Matplotlib

    region = Boxes.of(window, 0)
    width, height = (max(1, round(side * scale)) for side in region.sizes[0])
    image = image.resize((width, height), box=window)
    for enhancer in ImageEnhance.Color, ImageEnhance.Brightness:
        image = enhancer(image).enhance(DIMMING_FACTOR)
    for name, boxes in outcomes.items():
        visible = boxes[boxes.compute_intersections(region)[:, 0] > 0]
        visible = visible.transform(scale, -scale * region.xyxy[0, :2])
        captions = name in ERROR_OUTCOMES and len(visible) <= MAX_CAPTIONS and scale >= 1
        color = OUTCOME_COLORS[name]
        image = draw_boxes(image, visible, class_names, color=color, captions=captions)
    return image
