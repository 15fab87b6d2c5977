"""`scratchnet demo`: every app on synthetic data in a few minutes, with a poster of the results."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from scratchnet.backends import Backend
from scratchnet.data.images import read_image
from scratchnet.files import attach_path_to_errors, replace_atomically
from scratchnet.modelfile import Model
from scratchnet.tracking.tracker import SCORE_THRESHOLD
from scratchnet.training.runs import REPORT_NAME
from scratchnet.watcher import Watcher

from .. import detect, signs, weather
from ..common.drawing import draw_boxes, load_font
from ..common.options import RANDOM_WEIGHTS
from ..common.prediction import FailedInput, Prediction
from ..watch import watch
from . import synthetic

SEARCH_BUDGET = 1.2e13  # FLOPs
SIGN_EPOCHS, WEATHER_EPOCHS, DETECTOR_EPOCHS = 15, 6, 15
WEATHER_MEMBERS = "resnet18-short", "se-resnet18-short", "cbam-resnet18-short"
IMAGES_PER_WEATHER = 32
STREET_COUNTS = {"train": 256, "val": 16}
PANORAMA_SIZE = 1024, 128
POSTER_SECOND = 16  # the time in the clip that the poster shows

BACKGROUND_COLOR, TEXT_COLOR, COMMAND_COLOR, LINE_COLOR = "#f6f8fa", "#1f2328", "#0550ae", "#ffe100"
PANEL_WIDTH, PANEL_MARGIN, HEADING_HEIGHT = 384, 18, 26  # pixels
THUMBNAIL_GAP, CAPTION_HEIGHT = 8, 20


class Panel(NamedTuple):
    """One app's part of the poster."""

    command: str
    description: str
    image: Image.Image


type StageResult = tuple[dict[str, Any], Panel]  # the metrics and paths to print, and a panel


def run_demo(out: Path, seed: int, backend: Backend, watcher: Watcher) -> dict[str, Any]:
    """Run or resume each app in a subdirectory of `out`, and return their metrics and paths."""
    stages = _run_signs, _run_weather, _run_detect, _run_watch
    results, panels = dict[str, Any](), []
    for name, run_stage in zip(("signs", "weather", "detect", "watch"), stages, strict=True):
        stage_results, panel = run_stage(out / name, seed, backend, watcher)
        results |= stage_results
        panels.append(panel)
    with replace_atomically(poster_path := out / "answers.png") as temporary_path:
        _draw_poster([panels[:2], panels[2:]]).save(temporary_path, "png")
    return results | {"picture": str(poster_path)}


def _run_signs(out: Path, seed: int, backend: Backend, watcher: Watcher) -> StageResult:
    """Search for a sign classifier's architecture, and then train and evaluate it."""
    data, search_directory, run_directory = (out / name for name in ("data", "search", "train"))
    shared: dict[str, Any] = {"seed": seed, "backend": backend, "watcher": watcher}
    shared["batch_size"] = 32

    watcher.note(f"[1/10] Drawing signs in {data}")
    _generate_if_missing(data, lambda directory: synthetic.write_sign_dataset(directory, seed=seed))

    watcher.note("[2/10] Evolving a network")
    limits: dict[str, Any] = {"budget": SEARCH_BUDGET, "max_parameters": 100_000, "generations": 2}
    genome = signs.search(data, search_directory, **limits, **shared).genome

    watcher.note(f"[3/10] Training {genome}")
    signs.train(data, run_directory, genome=genome, epochs=SIGN_EPOCHS, **shared)

    watcher.note("[4/10] Testing it")
    model = signs.load_model(run_directory, backend)
    metrics = signs.evaluate(data, model, watcher)
    predictions = signs.predict(_pick_image_per_class(data / "test")[::2], model)
    return {
        "genome": genome,
        "parameters": metrics.parameters,
        "test_accuracy": metrics.accuracy,
        "search_report": str(search_directory / REPORT_NAME),
        "training_report": str(run_directory / REPORT_NAME),
    }, Panel("signs", "an evolved network reads them", _draw_predictions(predictions))


def _run_weather(out: Path, seed: int, backend: Backend, watcher: Watcher) -> StageResult:
    """Train and evaluate a weather ensemble from random weights."""

    def write_dataset(directory: Path) -> None:
        image_counts = {"train": IMAGES_PER_WEATHER, "test": IMAGES_PER_WEATHER // 4}
        for index, (split, count) in enumerate(image_counts.items()):
            counts = dict.fromkeys(synthetic.WEATHERS, count)
            synthetic.write_weather_dataset(directory / split, counts, 2 * seed + index)

    watcher.note(f"[5/10] Drawing roads in {out / 'data'}")
    _generate_if_missing(data := out / "data", write_dataset)

    watcher.note("[6/10] Training three networks to vote, with nothing downloaded")
    result = weather.train(
        data, out / "train", weights=dict.fromkeys(WEATHER_MEMBERS, RANDOM_WEIGHTS), size=80,
        members=WEATHER_MEMBERS, epochs=WEATHER_EPOCHS, seed=seed, backend=backend, watcher=watcher,
    )  # fmt: skip
    assert result.test
    model = weather.load_model(result.model, backend)
    predictions = weather.predict(_pick_image_per_class(data / "test"), model)
    results = {"weather_accuracy": result.test.accuracy, "weather_report": result.report}
    return results, Panel("weather", "three networks vote on it", _draw_predictions(predictions))


def _run_detect(out: Path, seed: int, backend: Backend, watcher: Watcher) -> StageResult:
    """Train a detector on small frames, and evaluate it on tiled panoramas."""
    data, run_directory, annotated = (out / name for name in ("data", "train", "found"))

    def write_dataset(directory: Path) -> None:
        synthetic.write_street_dataset(directory, {"test": 4}, PANORAMA_SIZE, seed)
        synthetic.write_street_dataset(directory, STREET_COUNTS | {"test": 0}, seed=seed)

    watcher.note(f"[7/10] Drawing streets in {data}")
    _generate_if_missing(data, write_dataset)

    watcher.note("[8/10] Training a detector")
    design: dict[str, Any] = {"backbone": "patches", "width": 0.5, "size": 128}
    shared: dict[str, Any] = {"seed": seed, "backend": backend, "watcher": watcher}
    result = detect.train(data, run_directory, epochs=DETECTOR_EPOCHS, **design, **shared)

    watcher.note("[9/10] Testing it on panoramas, in tiles")
    model = detect.load_model(run_directory, backend)
    metrics = detect.evaluate(data, model, watcher)
    list(detect.predict(data / "images" / "test", model, watcher, draw=annotated))
    frame, _ = synthetic.draw_frame(np.random.default_rng(seed), synthetic.CLIP_SIZE)
    return {
        "panorama_map50": metrics.map50,
        "panoramas": str(annotated),
        "detector_report": result.report,
    }, Panel("detect", "a YOLO finds vehicles and people", _draw_detections(frame, model))


def _run_watch(out: Path, seed: int, backend: Backend, watcher: Watcher) -> StageResult:
    """Count the line crossings in a synthetic clip, with the detector of `_run_detect`."""
    watcher.note("[10/10] Counting the traffic in a clip")
    trips, clip = synthetic.sample_trips(seed), out / "frames"
    line, fps = synthetic.COUNTING_LINE, synthetic.CLIP_FPS
    _generate_if_missing(clip, lambda path: synthetic.write_clip_frames(path, trips, seed))
    model = detect.load_model(out.parent / "detect" / "train", backend)
    result = watch(clip, model, out / "count", lines=[line], fps=fps, mp4=False, watcher=watcher)
    frame = read_image(clip / f"{POSTER_SECOND * fps}.png")
    counts = Counter(each.direction for each in result.crossings if each.time < POSTER_SECOND)
    image = _draw_detections(frame, model)
    _draw_counting_line(image, line[0] / frame.width, counts)
    return {
        "vehicles_drawn": len(trips),
        "vehicles_counted": len(result.crossings),
        "count_report": result.report,
    }, Panel("watch", "a tracker counts what crosses the line", image)


def _pick_image_per_class(split_directory: Path) -> list[Path]:
    """Return the last file of each class's subdirectory."""
    return [max(path.iterdir()) for path in sorted(split_directory.iterdir()) if path.is_dir()]


def _generate_if_missing(directory: Path, write_data: Callable[[Path], None]) -> None:
    """Create `directory` atomically with `write_data`, unless it exists."""
    if not directory.exists():
        temporary = directory.with_name(f".{directory.name}.part")
        shutil.rmtree(temporary, ignore_errors=True)
        with attach_path_to_errors(directory):
            write_data(temporary)
        temporary.rename(directory)


def _draw_predictions(results: Iterable[Prediction | FailedInput]) -> Image.Image:
    """Return a row of thumbnails, each above its predicted class and confidence."""
    predictions = [result for result in results if isinstance(result, Prediction)]
    step = (PANEL_WIDTH + THUMBNAIL_GAP) // len(predictions)
    side = step - THUMBNAIL_GAP
    row = Image.new("RGB", (PANEL_WIDTH, side + CAPTION_HEIGHT), BACKGROUND_COLOR)
    draw = ImageDraw.Draw(row)
    for index, prediction in enumerate(predictions):
        row.paste(ImageOps.fit(read_image(Path(prediction.path)), (side, side)), (index * step, 0))
        caption = f"{prediction.label} {prediction.confidence:.0%}"
        draw.text((index * step + side / 2, side + 4), caption, TEXT_COLOR, load_font(12), "ma")
    return row


def _draw_detections(frame: Image.Image, model: Model) -> Image.Image:
    """Return `frame` at a panel's width, with the boxes confident enough to start a track."""
    boxes, scale = detect.Finder(model, SCORE_THRESHOLD)(frame), PANEL_WIDTH / frame.width
    class_names = [image_class.name for image_class in model.classes]
    return draw_boxes(ImageOps.scale(frame, scale), boxes.transform(scale), class_names)


def _draw_counting_line(image: Image.Image, x_fraction: float, counts: Counter[str]) -> None:
    """Draw a vertical line at `x_fraction` of the width, with its `counts` by direction."""
    draw, x = ImageDraw.Draw(image), x_fraction * image.width
    draw.line((x, 0, x, image.height), LINE_COLOR, 2)
    draw.rectangle((x - 50, 0, x + 50, 21), "black")
    caption = f"← {counts['left']}    {counts['right']} →"
    draw.text((x, 11), caption, LINE_COLOR, load_font(14), "mm")


def _draw_poster(rows: Sequence[Sequence[Panel]]) -> Image.Image:
    """Return a grid of panels, each under its command and description."""
    heights = [HEADING_HEIGHT + max(p.image.height for p in row) + PANEL_MARGIN for row in rows]
    step = PANEL_WIDTH + PANEL_MARGIN
    size = PANEL_MARGIN + step * max(map(len, rows)), PANEL_MARGIN + sum(heights)
    draw, font = ImageDraw.Draw(poster := Image.new("RGB", size, BACKGROUND_COLOR)), load_font(15)
    for row_index, row in enumerate(rows):
        for column, (command, description, image) in enumerate(row):
            x, y = PANEL_MARGIN + step * column, PANEL_MARGIN + sum(heights[:row_index])
            draw.text((x, y), command, COMMAND_COLOR, font)
            draw.text((x + font.getlength(f"{command}  "), y), description, TEXT_COLOR, font)
            poster.paste(image, (x, y + HEADING_HEIGHT))
    return poster
