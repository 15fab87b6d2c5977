"""Run an exported model as `scratchnet predict` does, with only NumPy, Pillow and ONNX Runtime.

Copy it to where the model runs, or port it. Its constants come from the model's metadata.
"""

import argparse
import json
import re
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from onnxruntime import InferenceSession
from PIL import Image, ImageOps

type Metadata = dict[str, Any]
type Array = np.ndarray
type Detections = (
    np.ndarray
)  # [N, 6]: left, top, right, bottom, confidence, and an index into `classes`


def load_model(path: str) -> tuple[InferenceSession, Metadata]:
    """Open the ONNX file at `path`. Return its session and its decoded metadata."""
    session = InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    return session, {key: json.loads(value) for key, value in metadata.items()}


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Rotate `image` by its EXIF tag, and composite any transparency over white."""
    raw_mode = str(getattr(image, "tile", ""))  # Pillow opens 16-bit color as plain RGB
    if image.mode.startswith(("I", "F")) or re.search(";16[BLN]", raw_mode):
        raise ValueError("the image has more than 8 bits a channel; convert it to 8 bits first")
    image = ImageOps.exif_transpose(image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def classify(
    session: InferenceSession, metadata: Metadata, path: str
) -> tuple[Metadata, float, bool]:
    """Return the class entry for the image file `path`, its probability, and the unsure flag."""
    size = metadata["preprocessing"]["size"]
    with Image.open(path) as image:
        if draft := image.draft(None, (4 * size[0], 4 * size[1])):  # a JPEG, decoded smaller
            image = image.resize(size, Image.BILINEAR, draft[1])
        pixels = np.asarray(convert_to_rgb(image).resize(size, Image.BILINEAR))
    [probabilities], [unsure] = session.run(None, {"pixels": pixels[None]})
    return metadata["classes"][probabilities.argmax()], probabilities.max(), unsure


def find_whole(session: InferenceSession, metadata: Metadata, image: Image.Image) -> Detections:
    """Detect objects in the resized `image`, for a detector with no `tiling`.

    This needs none of the functions from `find_tiled` on.
    """
    size, frame_size = np.array(metadata["preprocessing"]["size"]), np.array(image.size)
    scale = (
        size / frame_size
        if metadata["preprocessing"]["resize"] == "stretch"
        else min(size / frame_size)
    )
    return clip_boxes(
        detect_in_view(
            session, metadata, image, compute_centered_origin(frame_size, scale, size), scale, size
        ),
        frame_size,
    )


def find_with_detr(session: InferenceSession, metadata: Metadata, image: Image.Image) -> Detections:
    """Detect objects in `image` with DETR, which sees it resized whole by its short side."""
    long_side, short_side = metadata["preprocessing"]["size"]
    if max(image.size) * short_side > long_side * min(image.size):
        size = [max(round(side * long_side / max(image.size)), 1) for side in image.size]
    else:
        size = [side * short_side // min(image.size) for side in image.size]
    [[boxes]] = session.run(None, {"pixels": np.asarray(image.resize(size, Image.BILINEAR))[None]})
    nms_config = metadata["suppression"]
    boxes = boxes[boxes[:, 4] >= nms_config["confidence"]] * [*image.size, *image.size, 1, 1]
    return clip_boxes(nms(boxes, nms_config["overlap"]), np.array(image.size))


def compute_centered_origin(frame_size: Array, scale: Array, size: Array) -> Array:
    """Return the frame coordinates of the origin of a `size` view centered on the scaled frame."""
    return -((size - frame_size * scale + 1e-6) // 2) / scale


def detect_in_view(
    session: InferenceSession,
    metadata: Metadata,
    image: Image.Image,
    start: Array,
    scale: Array,
    size: Array,
) -> Detections:
    """Detect in a view of `size` that shows `image` from `start` at `scale`, in frame pixels."""
    corners = np.array([start, start + size / scale])
    scale = size / (corners[1] - start)
    dest = np.rint((corners.clip(0, image.size) - start) * scale).astype(int)
    source_box = (dest / scale + start).clip(0, image.size).ravel().tolist()
    view = Image.new("RGB", size.tolist(), tuple(metadata["preprocessing"]["fill"]))
    if (dest_size := dest[1] - dest[0]).all():
        view.paste(image.resize(dest_size.tolist(), Image.BILINEAR, source_box), dest[0].tolist())

    [[boxes]] = session.run(None, {"pixels": np.asarray(view)[None]})
    nms_config = metadata["suppression"]
    view_count = np.ceil(size.prod() / max(metadata["preprocessing"]["size"]) ** 2)
    boxes = boxes[boxes[:, 4] >= nms_config["confidence"]]
    boxes = nms(boxes, nms_config["overlap"], nms_config["most"] * view_count).astype(float)
    boxes[:, :4] = boxes[:, :4] / np.tile(scale, 2) + np.tile(start, 2)
    return boxes


def nms(boxes: Detections, iou_threshold: float, max_detections: float = np.inf) -> Detections:
    """Apply per-class non-maximum suppression, and return the kept boxes by descending score."""
    boxes, kept = boxes[np.argsort(-boxes[:, 4], kind="stable")], []
    while len(boxes) and len(kept) < max_detections:
        kept.append(best := boxes[0])
        iou, _ = compute_overlaps(boxes := boxes[1:], best)
        boxes = boxes[(boxes[:, 5] != best[5]) | (iou <= iou_threshold)]
    return np.reshape(kept, (-1, 6))


def compute_overlaps(boxes: Detections, box: Array) -> tuple[Array, Array]:
    """Return the IoU of each of `boxes` with `box`, and the fraction of its area inside `box`."""
    sides = np.minimum(boxes[:, 2:4], box[2:4]) - np.maximum(boxes[:, :2], box[:2])
    shared, areas = sides.clip(0).prod(1), (boxes[:, 2:4] - boxes[:, :2]).prod(1) + 1e-12
    return shared / (areas + (box[2:4] - box[:2]).prod() - shared), shared / areas


def clip_boxes(boxes: Detections, frame_size: Array) -> Detections:
    """Clip `boxes` to the frame, in place, and return those that still have an area."""
    boxes[:, :4] = boxes[:, :4].clip(0, np.tile(frame_size, 2))
    return boxes[(boxes[:, 2:4] > boxes[:, :2]).all(1)]


def find_tiled(session: InferenceSession, metadata: Metadata, image: Image.Image) -> Detections:
    """Detect in tiles at the scale that suits `image`, then coarser until it fits the view."""
    scales = list_scales(metadata, image, metadata["tiling"]["scale"])
    search = metadata["tiling"].get("search")
    if search and not are_close(metadata["tiling"], max(image.size), search["long_side"]):
        scales = choose_scales(session, metadata, image, scales)
    return find_at_scales(session, metadata, image, scales)


def list_scales(metadata: Metadata, image: Image.Image, finest: float) -> list[float]:
    """Return the scales from `finest`, halving, to the one at which `image` fits the view."""
    fit = min(np.divide(metadata["preprocessing"]["size"], image.size))
    scales = [max(finest, min(fit, 1))]
    while scales[-1] * metadata["tiling"]["shrink"] > fit:
        scales.append(max(scales[-1] / 2, fit))
    return [*scales[:-1], min(scales[-1], fit)]


def are_close(tiling: Metadata, first: float, second: float) -> bool:
    """Return whether two sizes differ by less than the tiling's `shrink` ratio."""
    return tiling["shrink"] < first / second < 1 / tiling["shrink"]


def choose_scales(
    session: InferenceSession, metadata: Metadata, image: Image.Image, scales: list[float]
) -> list[float]:
    """Return the scales to detect at, from the evidence at `scales` and at up to three others.

    Candidates are keyed by tile size, which is the frame pixels that the network's view spans.
    """
    tiling, view = metadata["tiling"], max(metadata["preprocessing"]["size"])
    search, nms_config = tiling["search"], metadata["suppression"]
    metadata = metadata | {"suppression": nms_config | {"confidence": search["confidence"]}}
    candidates = {round(view / scale): scales[index:] for index, scale in enumerate(scales)}
    zooms = max(image.size) / search["long_side"], min(image.size) / search["short_side"]
    same_view = [max(round(view / tiling["scale"] * z), search["min_tile"]) for z in zooms]
    min_tile = max(search["min_tile"], np.sqrt(np.prod(image.size) / search["max_extra_views"]))
    default = min(candidates)

    def can_add_tile(tile: int) -> bool:
        return tile >= min_tile and not any(are_close(tiling, tile, other) for other in candidates)

    for tile in same_view:
        if can_add_tile(tile):
            candidates[tile] = list_scales(metadata, image, view / tile)
    detections = {
        tile: find_at_scales(session, metadata, image, x[:1]) for tile, x in candidates.items()
    }

    def compute_evidence(tile: int) -> float:
        if not len(boxes := detections[tile]):
            return 0
        coarser = [box for other in detections if other > tile for box in detections[other]]
        contradiction = compute_part_probabilities(metadata, boxes, coarser, same_class=False)
        for box in (box for other in detections if other < tile for box in detections[other]):
            is_rival = compute_overlaps(boxes, box)[0] >= nms_config["overlap"]
            is_rival &= boxes[:, 5] != box[5]
            contradiction = np.maximum(contradiction, is_rival * box[4])
        contradiction *= contradiction > boxes[:, 4] - search["rival_margin"]
        discounted = boxes.copy()
        discounted[:, 4] *= 1 - contradiction
        if not (support := discounted[:, 4] ** 2 @ compute_sides(boxes)):
            return 0
        agreement = np.sum(discounted[:, 4] ** 2) / np.sum(boxes[:, 4] ** 2)
        log_ratio, variance = compare_sizes(search, discounted, view / tile)
        is_same_view = any(are_close(tiling, tile, other) for other in same_view)
        weight = search["same_view_weight"] if is_same_view else 1
        weight *= search["default_weight"] if tile == default else 1
        return weight * support * agreement**2 * np.exp(-(log_ratio**2) / (2 * variance))

    if len(detections[default]) and can_add_tile(finer := default // 2):
        log_ratio, _ = compare_sizes(search, detections[default], view / default)
        if log_ratio < np.log(search["small_object_ratio"]):
            candidates[finer] = list_scales(metadata, image, view / finer)
            detections[finer] = find_at_scales(session, metadata, image, candidates[finer][:1])
    return candidates[max(detections, key=compute_evidence)]


def compute_sides(boxes: Detections) -> Array:
    """Return the geometric mean of each box's width and height."""
    return np.sqrt((boxes[:, 2:4] - boxes[:, :2]).prod(1))


def compare_sizes(search: Metadata, boxes: Detections, scale: float) -> tuple[float, float]:
    """Return the mean log ratio of the boxes' sides to the training objects', and its variance."""
    weights = boxes[:, 4] ** 2 / np.sum(boxes[:, 4] ** 2)
    log_ratio = weights @ np.log(compute_sides(boxes) * scale) - search["object_log_mean"]
    object_variance = max(search["object_log_std"], search["min_log_std"]) ** 2
    return log_ratio, object_variance * (search["scene_std_ratio"] ** 2 + weights @ weights)


def compute_part_probabilities(
    metadata: Metadata, boxes: Detections, enclosing_boxes: list[Array], same_class: bool
) -> Array:
    """Return the probability that each of `boxes` is only a part of one of `enclosing_boxes`."""
    probabilities = np.zeros(len(boxes))
    for box in enclosing_boxes:
        iou, inside = compute_overlaps(boxes, box)
        is_part = inside > metadata["tiling"]["within"]
        is_part &= iou < metadata["suppression"]["overlap"]
        is_part &= (boxes[:, 5] == box[5]) | (not same_class)
        probabilities = np.maximum(probabilities, is_part * box[4])
    return probabilities


def find_at_scales(
    session: InferenceSession, metadata: Metadata, image: Image.Image, scales: list[float]
) -> Detections:
    """Detect in tiles at each of `scales`, finest first, and merge the boxes."""
    tiling, nms_config = metadata["tiling"], metadata["suppression"]
    view, frame_size = np.array(metadata["preprocessing"]["size"]), np.array(image.size)
    detections, finer = np.zeros((0, 6)), ([], [])
    for scale in scales:
        axes = [[*generate_tile_spans(tiling, frame_size[i], scale, view[i])] for i in (0, 1)]
        scale_boxes = []
        for tile in product(*axes):
            start, size = (np.array([span[key] for span in tile]) for key in ("start", "pixels"))
            boxes = detect_in_view(session, metadata, image, start, scale, size)
            is_owned, is_left_to_finer = np.ones((2, len(boxes)), bool)
            for i in 0, 1:
                low, high = boxes[:, i], boxes[:, i + 2]
                is_owned &= is_owned_by_span(tiling, tile[i], low, high, 0)
                fits = [
                    is_owned_by_span(tiling, span, low, high, tiling["doubt"])
                    & ((high - low) * span["scale"] < tiling["roomy"] * max(view))
                    for span in finer[i]
                ]
                is_left_to_finer &= np.any(fits, 0)
            scale_boxes.extend(boxes[is_owned & ~is_left_to_finer])
        p_part = compute_part_probabilities(metadata, detections, scale_boxes, same_class=True)
        detections[:, 4] *= 1 - p_part
        detections, finer = np.vstack([detections, *scale_boxes]), axes
    detections = nms(detections, nms_config["overlap"])
    return clip_boxes(detections[detections[:, 4] >= nms_config["confidence"]], frame_size)


def generate_tile_spans(tiling: Metadata, side: int, scale: float, view: int) -> Iterator[Metadata]:
    """Yield the tiles along an axis of `side` pixels, each with its cut edges and its core."""
    scaled_side, shared, stride = side * scale, tiling["shared"] * view, tiling["stride"]
    longest = min(max(tiling["longest"], 2 * view), 3 * view)
    count = max(int(np.ceil((scaled_side - shared) / (longest - shared))), 1)
    min_length = (scaled_side + (count - 1) * shared) / count
    pixels = max(int(np.ceil(min_length / stride - 1e-6)), 1) * stride
    length = pixels / scale
    last = side - length if count > 1 else compute_centered_origin(side, scale, pixels)
    starts = [-np.inf, *np.linspace(0, last, count)[:-1].round(), last, np.inf]
    for before, start, after in zip(starts, starts[1:], starts[2:], strict=False):
        cuts = start if before > -np.inf else before, start + length if after < np.inf else after
        core = (before + length + start) / 2, (start + length + after) / 2
        yield {"start": start, "pixels": pixels, "scale": scale, "cuts": cuts, "core": core}


def is_owned_by_span(
    tiling: Metadata, span: Metadata, low: Array, high: Array, scale_tolerance: float
) -> Array:
    """Return which boxes `low`..`high` are centered in the core of `span`, and not cut by it.

    Each box is first lengthened by the fraction `scale_tolerance`.
    """
    edge_tolerance, center, size = tiling["slack"] / span["scale"], (low + high) / 2, high - low
    margin = np.maximum(tiling["near"] * size, edge_tolerance)
    margin += scale_tolerance * (size + edge_tolerance)
    is_whole = (low - margin > span["cuts"][0]) & (high + margin < span["cuts"][1])
    (start, stop), padding = span["core"], 0 if scale_tolerance else edge_tolerance
    return is_whole & (center >= start - padding) & (center < stop + padding)


def main() -> None:
    """Print the class of each image on the command line, or the objects in it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a file from `scratchnet export`")
    parser.add_argument("images", nargs="+")
    arguments = parser.parse_args()
    session, metadata = load_model(arguments.model)
    if metadata["task"] == "embedding":
        parser.error("this model gives embeddings, and no classes or boxes")
    for path in arguments.images:
        if metadata["task"] != "detection":
            entry, confidence, unsure = classify(session, metadata, path)
            print(f"{path}: {entry['name']} {confidence:.0%}{', unsure' if unsure else ''}")
            continue
        find = find_tiled if metadata.get("tiling") else find_whole
        if metadata["preprocessing"]["resize"] == "short-side":
            find = find_with_detr
        with Image.open(path) as image:
            for *corners, confidence, class_index in find(session, metadata, convert_to_rgb(image)):
                name = metadata["classes"][int(class_index)]["name"]
                print(f"{path}: {name} {confidence:.0%} at", *map(round, corners))


if __name__ == "__main__":
    main()
