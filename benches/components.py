"""Loading, augmentation, NMS, detection, mAP, tracking and decoding, each beside its peers."""

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import supervision
import torch
import torchvision
import trackers
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.transforms import v2

from benches import detectors, modes, samples
from benches.harness import OURS, Contender, Job
from benches.torch_reference import decode_and_suppress
from scratchnet import get_backend, models
from scratchnet.data.boxes import Boxes
from scratchnet.data.classes import ImageClass
from scratchnet.data.images import read_squares
from scratchnet.data.video import open_video
from scratchnet.detection.metrics import compute_detection_metrics
from scratchnet.detection.predictor import Finder, create_detection_model
from scratchnet.detection.tiling import TilingConfig, crop_and_resize, merge_detections
from scratchnet.models.detector import NMS_IOU_THRESHOLD
from scratchnet.tracking import Tracker
from scratchnet_apps.detect.config import DEFAULT_SIZE, VARIANTS
from scratchnet_apps.signs import config as signs
from scratchnet_apps.weather import config as weather

type Row = tuple[str, dict[str, Contender]]
FPS = 25


def create_rows(directory: Path) -> Iterator[Row]:
    yield _compare_loading(directory, 1000, (61, 57), ".png", 32)
    yield _compare_loading(directory, 40, (1920, 1080), ".jpg", weather.IMAGE_SIZE)
    yield from _compare_augmentation()
    yield from map(_compare_nms, (10, 100, 3000))
    yield _compare_detection("four-scales", (DEFAULT_SIZE, DEFAULT_SIZE), directory)
    yield from (_compare_detection("lean", size, directory) for size in ((640, 360), (3900, 650)))
    yield from map(_compare_map, (50, 500))
    yield from map(_compare_tracking, (10, 100))
    yield from (_compare_decoding(directory, size) for size in ((640, 360), (1920, 1080)))


def _create_row(name: str, tolerance: float, scratchnet_job: Job, peers: dict[str, Job]) -> Row:
    jobs = {OURS: scratchnet_job, **peers}
    return name, {key: Contender(lambda job=job: job, tolerance) for key, job in jobs.items()}


def _compare_loading(
    directory: Path, count: int, size: tuple[int, int], suffix: str, side: int
) -> Row:
    paths = [directory / f"{index}{suffix}" for index in range(count)]
    for index, path in enumerate(paths):
        samples.draw_street_image(size, index % 4).save(path)
    resize = v2.Resize((side, side))

    def load_with_pillow() -> list[np.ndarray]:
        return [np.asarray(resize(Image.open(path).convert("RGB"))) for path in paths]

    def load_with_torchvision() -> torch.Tensor:
        images = (resize(torchvision.io.decode_image(str(path))) for path in paths)
        return torch.stack([*images]).permute(0, 2, 3, 1)

    peers = {"torchvision with Pillow": load_with_pillow, "with tensors": load_with_torchvision}
    name = f"Loading {count:,} files of {size[0]}×{size[1]}"
    return _create_row(name, 0.03, lambda: read_squares(paths, side), peers)


def _compare_augmentation() -> Iterator[Row]:
    """Yield the augmentation rows. Outputs are random, so only their sizes are compared.

    The peer has no equivalent of our shadows.
    """
    sign_transforms = (
        v2.RandomAffine(12, (0.08, 0.08), (0.86, 1.16), 6, v2.InterpolationMode.BILINEAR),
        v2.ColorJitter(0.9, saturation=0.7),
        v2.RandomApply([v2.GaussianBlur(3)], 0.4),
        v2.RandomErasing(0.2),
    )
    weather_transforms = (
        v2.RandomResizedCrop(224, (0.36, 1)),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.15),
    )
    for preset, transforms, count, stored_side, side in (
        (signs.DEFAULT, sign_transforms, 128, 32, 32),
        (weather.DEFAULT, weather_transforms, 16, weather.IMAGE_SIZE, 224),
    ):
        rng = np.random.default_rng(0)
        pixels = rng.integers(256, size=(count, stored_side, stored_side, 3), dtype=np.uint8)
        transform = v2.Compose([*transforms, v2.ToDtype(torch.float32, scale=True)])

        def scratchnet_job(
            apply=preset.augmentation.apply, pixels=pixels, rng=rng, side=side
        ) -> int:
            return apply(get_backend(), pixels, np.arange(len(pixels)), rng, side).size

        def peer_job(transform=transform, pixels=pixels) -> int:
            return torch.stack(
                [*map(transform, torch.from_numpy(pixels).permute(0, 3, 1, 2))]
            ).numel()

        yield _create_row(
            f"Augmenting {count} images to {side}×{side}",
            0,
            scratchnet_job,
            {"torchvision": peer_job},
        )


def _compare_nms(object_count: int) -> Row:
    detections = samples.generate_detections(
        samples.generate_targets(object_count), count_per_target=6
    )
    rows = np.column_stack([detections.xyxy, detections.confidences, detections.labels]).astype(
        np.float32
    )

    def scratchnet_job() -> float:
        return get_backend().nms(rows[None], 0, NMS_IOU_THRESHOLD, len(rows))[0, :, 4].sum()

    def peer_job() -> float:
        inputs = torch.from_numpy(rows)
        return inputs[
            torchvision.ops.batched_nms(inputs[:, :4], *inputs.T[4:], NMS_IOU_THRESHOLD), 4
        ].sum()

    return _create_row(
        f"NMS of {len(rows):,} boxes", 1e-3, scratchnet_job, {"torchvision": peer_job}
    )


def _compare_detection(variant: str, size: tuple[int, int], directory: Path) -> Row:
    """Time a decoded frame to its boxes. The peers use our tiles and our merging of them."""
    frame = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype="u1")
    )
    tiling = TilingConfig((DEFAULT_SIZE, DEFAULT_SIZE), scale=0.65 if variant == "lean" else 1)

    def build() -> models.Detector:
        view = crop_and_resize(
            frame, *(getattr(tiling.compute_tiles(size, 32)[0], part) for part in ("box", "size"))
        )
        return detectors.build_calibrated_detector(
            VARIANTS[variant].design, np.asarray(view)[None] / np.float32(255)
        )

    def scratchnet_job() -> Job:
        classes = (ImageClass(str(key), str(key)) for key in range(detectors.CLASS_COUNT))
        model = create_detection_model(build(), classes, tiling, variant)
        finder = Finder(model, detectors.SCORE_THRESHOLD, tiling.get_tile_size(size))
        return lambda: len(finder(frame))

    def peer_job(mode: modes.Mode | None) -> Job:
        tiles = tiling.compute_tiles(size, (network := build()).stride)
        if mode:
            forwards = [modes.convert_for_mode(network, mode)[1]] * len(tiles)
        else:
            forwards = [
                modes.create_onnx_session(network, torch.zeros(1, 3, *t.size[::-1])) for t in tiles
            ]

        def detect_tile(tile, forward: Callable[..., torch.Tensor]) -> Boxes:
            view = np.asarray(crop_and_resize(frame, tile.box, tile.size))[None] / np.float32(255)
            raw = forward(modes.to_torch(view, bool(mode and mode.channels_last)))
            table = torch.from_numpy(network.priors(*tile.size).table)
            return Boxes.from_rows(
                decode_and_suppress(raw, table, detectors.SCORE_THRESHOLD).numpy()
            )

        return torch.no_grad()(
            lambda: len(merge_detections(tiles, [*map(detect_tile, tiles, forwards)], size))
        )

    def prepare_opencv() -> Job:
        files = directory / "net.cfg", directory / "net.weights"
        detectors.write_darknet(build(), DEFAULT_SIZE, *files)
        (model := cv2.dnn_DetectionModel(*map(str, files))).setInputParams(1 / 255, size)
        return lambda: len(
            model.detect(np.asarray(frame), detectors.SCORE_THRESHOLD, NMS_IOU_THRESHOLD)[0]
        )

    peers = {
        f"PyTorch, {name}": partial(peer_job, modes.MODES[name]) for name in ("eager", "tuned")
    }
    peers[modes.ONNX_RUNTIME] = partial(peer_job, None)
    if variant != "lean":
        peers["OpenCV"] = prepare_opencv
    tile_count = len(tiling.compute_tiles(size, 32))
    name = f"Boxes in {size[0]}×{size[1]} by `{variant}`, {tile_count} tile(s)"
    return name, {
        key: Contender(prepare, 0.05) for key, prepare in {OURS: scratchnet_job, **peers}.items()
    }


def _compare_map(frame_count: int) -> Row:
    targets = [samples.generate_targets(20, seed) for seed in range(frame_count)]
    detections = [samples.generate_detections(boxes, count_per_target=4) for boxes in targets]

    def convert_to_coco(parts: list[Boxes]) -> COCO:
        rows = (
            {"image_id": frame, "category_id": label, "bbox": [*xyxy[:2], *size], "score": score}
            | {"area": size.prod(), "iscrowd": 0}
            for frame, frame_boxes in enumerate(parts)
            for xyxy, size, label, score in zip(
                frame_boxes.xyxy,
                frame_boxes.sizes,
                frame_boxes.labels,
                frame_boxes.confidences,
                strict=True,
            )
        )
        (coco := COCO()).dataset = {
            "images": [{"id": frame} for frame in range(frame_count)],
            "categories": [{"id": label} for label in range(detectors.CLASS_COUNT)],
            "annotations": [row | {"id": index} for index, row in enumerate(rows, 1)],
        }
        coco.createIndex()
        return coco

    def peer_job() -> Job:
        silence = partial(contextlib.redirect_stdout, io.StringIO())
        with silence():
            inputs = convert_to_coco(targets), convert_to_coco(detections)

        def evaluate() -> float:
            with silence():
                evaluation = COCOeval(*inputs, "bbox")
                evaluation.params.maxDets = [100]
                evaluation.evaluate()
                evaluation.accumulate()
            precision = evaluation.eval["precision"][..., 0, 0]
            return precision[precision >= 0].mean()

        return evaluate

    scratchnet_job = Contender(
        lambda: lambda: compute_detection_metrics(targets, detections, detectors.CLASS_COUNT).map
    )
    return f"mAP of {frame_count} frames", {
        OURS: scratchnet_job,
        "pycocotools": Contender(peer_job, 1e-9),
    }


def _compare_tracking(object_count: int) -> Row:
    """Time 100 frames of tracking. The output is the number of tracks in the last frame."""
    first = samples.generate_targets(object_count)
    frames = [first.transform(shift=(2 * step, step)) for step in range(100)]

    def scratchnet_job() -> int:
        tracker = Tracker([*map(str, range(detectors.CLASS_COUNT))], (10**5, 10**5))
        return [len(tracker.update(x, n / FPS)) for n, x in enumerate(frames)][-1]

    def peer_job() -> int:
        tracker = trackers.ByteTrackTracker(frame_rate=FPS)
        inputs = (supervision.Detections(x.xyxy, None, x.confidences, x.labels) for x in frames)
        return [(tracker.update(x).tracker_id >= 0).sum() for x in inputs][-1]

    return _create_row(
        f"Tracking {object_count} objects for 100 frames",
        0.1,
        scratchnet_job,
        {"ByteTrack": peer_job},
    )


def _compare_decoding(directory: Path, size: tuple[int, int]) -> Row:
    path = directory / f"{size[0]}.mp4"

    def scratchnet_job() -> Job:
        samples.write_sample_video(path, size, 50)  # here, since the encoder starts threads
        return lambda: sum(frame.load_image().height for frame in open_video(path).frames)

    def peer_job() -> int:
        capture, rows = cv2.VideoCapture(str(path)), 0
        while (frame := capture.read()[1]) is not None:
            rows += len(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        return rows

    contenders = {OURS: Contender(scratchnet_job), "OpenCV": Contender(lambda: peer_job, 0)}
    return f"Decoding 50 frames of {size[0]}×{size[1]}", contenders
