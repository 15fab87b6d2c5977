"""A detector's choice of scale, on held-out frames at several resolutions and on panoramas.

A panorama is 4,000 pixels wide, and its frames lie edge to edge at random offsets. One of them is
enlarged until its largest object is longer than the network's view.
"""

import argparse
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from scratchnet.backends.portable.resampling import PADDING_COLOR
from scratchnet.data.boxes import Boxes
from scratchnet.data.frames import held_out_frames, read_frames
from scratchnet.data.images import read_image
from scratchnet.detection.metrics import COCO_MAX_DETECTIONS, compute_detection_metrics
from scratchnet.detection.predictor import Finder, get_tiling, load_model
from scratchnet.modelfile import Model
from scratchnet_apps.common.console import print_table
from scratchnet_apps.common.drawing import draw_boxes
from scratchnet_apps.detect.evaluation import SCORE_THRESHOLD

PANORAMA_WIDTH, FRAMES_PER_PANORAMA = 4000, 18
LARGE_OBJECT_FACTOR = 1.15  # the enlarged object's length over the tile's
ZOOMS = 0.5, 1, 2, 3
OTHER_TILE_FACTORS = 2 / 3, 3 / 2  # times the true tile: the other fixed tile sizes that are tried
HEADINGS = "the model's tile", "chosen", "the best fixed tile", "chosen tiles (images)"

type LabeledImage = tuple[Image.Image, Boxes]


def stitch_panoramas(
    frames: Sequence[LabeledImage], tile: float, rng: np.random.Generator
) -> Iterator[LabeledImage]:
    """Yield panoramas of `frames`, each with one object enlarged beyond `tile` pixels."""
    count = math.ceil(len(frames) / FRAMES_PER_PANORAMA)
    ranked = sorted(frames, key=lambda frame: -frame[1].sizes.max(initial=0))
    for (image, boxes), others in zip(
        ranked, np.array_split(rng.permutation(len(frames) - count), count), strict=False
    ):
        size = np.rint(
            np.multiply(image.size, LARGE_OBJECT_FACTOR * tile / boxes.sizes.max())
        ).astype(int)
        large = (
            image.resize(size.tolist(), Image.Resampling.BICUBIC),
            boxes.transform(size / image.size),
        )
        corner = rng.integers(0, tile, 2)
        placed, start = [(*large, corner)], corner[0] + size[0]
        (x, y), bottom = (start, rng.integers(tile)), 0
        for image, boxes in (ranked[count + i] for i in others):
            if x + image.width > PANORAMA_WIDTH:
                x, y = start + rng.integers(tile // 2), bottom
            placed.append((image, boxes, np.array([x, y])))
            x, bottom = x + image.width, max(bottom, y + image.height)
        panorama = Image.new(
            "RGB", (PANORAMA_WIDTH, int(max(bottom, corner[1] + size[1]))), PADDING_COLOR
        )
        for image, _, corner in placed:
            assert corner[0] + image.width <= PANORAMA_WIDTH, (
                "the objects are too small to enlarge so far"
            )
            panorama.paste(image, corner.tolist())
        yield (
            panorama,
            Boxes.concatenate([boxes.transform(shift=corner) for _, boxes, corner in placed]),
        )


def resize_frames(frames: Sequence[LabeledImage], zoom: float) -> list[LabeledImage]:
    resized = []
    for image, boxes in frames:
        size = np.rint(np.multiply(image.size, zoom)).astype(int)
        image_at_zoom = image.resize(size.tolist(), Image.Resampling.BICUBIC)
        resized.append((image_at_zoom, boxes.transform(size / image.size)))
    return resized


def measure_map50(
    model: Model, frames: Sequence[LabeledImage], tile: int | None
) -> tuple[float, str]:
    """Return mAP@0.5 at `tile`, or at each image's own choice for None, and the tiles used."""
    finder, (images, targets) = Finder(model, SCORE_THRESHOLD, tile), zip(*frames, strict=True)
    detections, tiles = zip(*map(finder.detect, images), strict=True)
    max_detections = [
        COCO_MAX_DETECTIONS * finder.count_views(image.size, used)
        for image, used in zip(images, tiles, strict=True)
    ]
    counts = ", ".join(f"{used} ({count})" for used, count in Counter(tiles).most_common())
    return compute_detection_metrics(
        targets, detections, len(model.classes), max_detections=max_detections
    ).map50, counts


def compare_scales(
    model: Model, frames: Sequence[LabeledImage], model_tile: int, true_tile: int
) -> list[str]:
    """Return the cells under `HEADINGS`. `true_tile` shows objects at their training sizes."""
    chosen, counts = measure_map50(model, frames, None)
    tiles = {model_tile, true_tile, *(round(true_tile * factor) for factor in OTHER_TILE_FACTORS)}
    fixed = {tile: measure_map50(model, frames, tile)[0] for tile in sorted(tiles)}
    best = max(fixed, key=fixed.__getitem__)
    return [f"{fixed[model_tile]:.3f}", f"{chosen:.3f}", f"{fixed[best]:.3f} at {best}", counts]


def print_comparison(
    model: Model, frames: Sequence[LabeledImage], seed: int, image_path: Path | None
) -> None:
    tile = get_tiling(model).get_tile_size(frames[0][0].size)
    panoramas = list(stitch_panoramas(frames, tile, np.random.default_rng(seed)))
    cases = [(f"frames at {zoom}×", resize_frames(frames, zoom), zoom) for zoom in ZOOMS]
    cases += [(f"panoramas at {zoom}×", resize_frames(panoramas, zoom), zoom) for zoom in (0.5, 1)]
    rows = (
        [name, *compare_scales(model, dataset, tile, round(tile * zoom))]
        for name, dataset, zoom in cases
    )
    print_table(rows, ["mAP@0.5", *HEADINGS])
    if image_path:
        image, names = panoramas[0][0], [c.name for c in model.classes]
        draw_boxes(image, Finder(model)(image), names).save(image_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", type=Path, help="trained on that data")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, help="draw the first panorama's boxes here")
    options = parser.parse_args()
    dataset, model = read_frames(options.data), load_model(options.model)
    held_out = held_out_frames(dataset, model.seen, model.held).frames
    frames = [(read_image(dataset.root / frame.path), frame.boxes) for frame in held_out]
    print_comparison(model, frames, options.seed, options.picture)


if __name__ == "__main__":
    main()
