"""`scratchnet detect`: each command parses its options, calls a function and prints the result."""

from collections.abc import Iterator
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

import click

from ..common import options
from ..common.console import Record, TableFormat, print_message, print_result, print_table
from ..common.options import COUNT, PATH, open_device
from ..common.task import run_evaluation, run_prediction, run_with_progress

if TYPE_CHECKING:
    from .inspection import DatasetReport

CORNER_COLUMNS = "left", "top", "right", "bottom"
# The labels of repairs that `check` lists only if they occurred.
RARE_REPAIRS = {
    "implicit_backgrounds": "backgrounds with no label file",
    "unlisted": "images in no split",
    "relisted": "images listed in two splits",
    "turned": "images turned upright",
    "zero_area": "zero-area boxes dropped",
    "rotated": "rotated boxes bounded",
    "polygons": "polygons bounded",
    "normalized": "boxes in fractions",
    "interpolated": "boxes interpolated",
    "missing_frames": "boxes with no frame",
    "extra_columns": "lines with extra columns",
    "skipped_shapes": "points, lines and tags",
}

preset_option = options.preset("paper", help="Our recipe, or Darknet's, which needs a GPU.")
model_option = click.option(
    "--model",
    type=PATH,
    required=True,
    help="A model file, a run directory, or facebook/detr-resnet-50.",
)
tile_option = click.option(
    "--tile",
    type=int,
    metavar="PX",
    help="Tile large frames, with this many of their pixels to the network's input side; 0 resizes "
    "them whole.  [default: chosen from the frames]",
)


@click.group()
def detect() -> None:
    """Train and use a detector of vehicles and people."""


@detect.command()
@options.data
@click.option(
    "--sheet",
    type=PATH,
    metavar="FILE",
    help="Draw sample images with their boxes here.  [default: runs/NAME-labels.jpg]",
)
@options.as_json
def check(as_json: bool, **arguments: Any) -> None:
    """Count the images and boxes in DATA, and list all its faults."""
    from scratchnet.errors import InputError

    from . import check

    report = run_with_progress(check, **arguments)
    for note in report.notes:
        print_message(note)
    if as_json:
        print_result(report, as_json)
    else:
        _print_dataset_report(report)
    if report.faults:
        raise InputError(*report.faults)


def _print_dataset_report(report: "DatasetReport") -> None:
    """Print the counts of images, repairs and faults, and then each class's box sizes."""

    def format_counts(counts: dict[str, int]) -> str:
        return ", ".join(f"{name}: {count:,}" for name, count in counts.items())

    rare_counts = {label: report.repairs[key] for key, label in RARE_REPAIRS.items()}
    rare_counts["ignore regions"] = report.ignore_regions
    counts = {
        "background images": report.background,
        "unlabeled images": report.unlabelled,
        "labels with no image": report.orphaned,
        "frames in two splits": len(report.repeated),
        "boxes clipped": report.clipped,
        "boxes merged": report.merged,
        "crowd or difficult boxes": report.crowds,
        **{label: count for label, count in rare_counts.items() if count},
        "faults": len(report.faults),
    }
    summary = {
        "format": report.form,
        "images": f"{report.images:,} ({format_counts(report.splits)})",
        "image sizes": format_counts(report.image_sizes),
    }
    print_result(summary | counts | {"sheet": report.sheet or "none"}, as_json=False)
    click.echo()
    sizes = {name: astuple(stats) for name, stats in report.box_sizes.items()}
    rows = (
        (name, *(f"{value:,.0f}" for value in (box_count, *sizes.get(name, [0] * 4))))
        for name, box_count in report.classes.items()
    )
    print_table(rows, ["class", "boxes", "images", "smallest (px)", "median", "largest"])


@detect.command()
@options.data
@options.with_default("--count", click.IntRange(1, 60), "K", 12, "Three for each scale.")
@options.with_default("--size", int, "PX", 416, "The network's input size.")
@tile_option
@preset_option
@options.with_default("--plot", PATH, "FILE", "anchors.html", "The HTML report.")
@options.seed
@options.as_json
def anchors(as_json: bool, **arguments: Any) -> None:
    """Cluster the boxes in DATA into anchors. Training does this by itself."""
    from . import find_anchors

    report = run_with_progress(find_anchors, **arguments)
    print_result(report, as_json, anchors=", ".join(f"{w:.0f}×{h:.0f}" for w, h in report.anchors))


@detect.command()
@options.data
@options.out
@click.option(
    "--variant",
    metavar="NAME",
    help="lean, which is ours, or the paper's yolov3, clustered, spp, tiny, four-scales or "
    "five-scales.",
)
@click.option("--backbone", metavar="NAME", help="darknet53, tiny, patches, or such as resnet34.")
@click.option("--width", type=float, metavar="X", help="Multiplies all channels but a ResNet's.")
@click.option(
    "--weights", metavar="FILE", help="A ResNet's safetensors file, not the hub's; or `random`."
)
@click.option("--from", "start", type=PATH, metavar="MODEL", help="Fine-tune this detector.")
@preset_option
@click.option("--size", type=COUNT, metavar="PX", help="The network's input size.  [default: 416]")
@tile_option
@options.epochs
@options.batch_size(8)
@options.validation("To hold out if DATA has no such split; 0 trains on all but test.")
@options.group_by
@options.seed
@options.device
@options.as_json
def train(device: str, as_json: bool, **arguments: Any) -> None:
    """Train a detector on the labeled frames in DATA."""
    from . import train

    print_result(run_with_progress(train, **arguments, backend=open_device(device)), as_json)


@detect.command("eval")
@options.data
@model_option
@tile_option
@click.option("--report", type=PATH, metavar="FILE", help="Write an HTML report here.")
@options.device
@options.as_json
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Evaluate a model on the frames in DATA that it was not trained on."""
    metrics = run_evaluation("detection", **arguments)
    print_result(metrics, as_json, classes=None, sizes=None, tiles=None)
    if as_json:
        return
    for heading, groups in ("class", metrics.classes), ("size", metrics.sizes):
        present = {name: values for name, values in groups.items() if values}
        click.echo()
        rows = ([name, *map(_format_metric, values.values())] for name, values in present.items())
        print_table(rows, [heading, *next(iter(present.values()), ())])


def _format_metric(value: float | None) -> str:
    """Format a table cell: a metric to three decimals, a count with separators, None as empty."""
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else f"{value:,}"


@detect.command()
@options.inputs
@model_option
@click.option(
    "--confidence",
    type=float,
    metavar="C",
    help="The minimum score for a box to be shown.  [default: 0.25, or 0.9 for DETR]",
)
@tile_option
@click.option("--draw", type=PATH, metavar="DIR", help="Write the images here, with their boxes.")
@click.option("--save-labels", type=PATH, metavar="DIR", help="Write YOLO labels here, to correct.")
@options.prediction_options
def predict(**arguments: Any) -> None:
    """Detect the objects in each INPUT: an image, a directory of them, or a video."""
    columns = "path", "label", "confidence", *CORNER_COLUMNS, "error"
    table_format = TableFormat(("object", "confidence", "box"), columns, _split_boxes, _format_box)
    run_prediction("detection", table_format, **arguments)


def _split_boxes(prediction: Record) -> Iterator[Record]:
    """Yield a table row for each box, or one for an image with none."""
    for box in prediction.get("boxes") or [{}]:
        yield prediction | box | dict(zip(CORNER_COLUMNS, box.get("xyxy", ()), strict=False))


def _format_box(row: Record) -> tuple[str, ...]:
    """Return the label, the confidence and the corners of a row from `_split_boxes`."""
    if "label" not in row:
        return "nothing", "", ""
    return row["label"], f"{row['confidence']:.0%}", " ".join(f"{x:.0f}" for x in row["xyxy"])


@detect.command("import-darknet")
@click.argument("cfg", type=PATH)
@click.argument("weights", type=PATH)
@options.output("DIR", "The model's directory.")
@click.option("--names", type=PATH, metavar="FILE", help="The class names, one per line.")
@click.option(
    "--resize",
    type=click.Choice(["stretch", "letterbox"]),
    help="How its images were resized.  [default: stretch, unless the cfg says letter_box=1]",
)
@options.as_json
def import_darknet(as_json: bool, **arguments: Any) -> None:
    """Convert Darknet's CFG and WEIGHTS to a model."""
    from . import import_darknet

    print_result(import_darknet(**arguments), as_json)
