"""Synthetic images, videos and boxes, so that benchmarks download nothing."""

import contextlib
import functools
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops

from benches.detectors import CLASS_COUNT
from scratchnet.data.boxes import Boxes
from scratchnet.data.video.writer import VideoWriter
from scratchnet_apps.demo.synthetic import draw_frame


@functools.cache
def draw_street_image(size: tuple[int, int], seed: int = 0) -> Image.Image:
    """Draw a street of `size` (width, height), with sensor noise: flat colors decode too fast."""
    image = draw_frame(rng := np.random.default_rng(seed), (384, 216))[0].resize(size)
    return Image.fromarray(np.clip(rng.normal(image, 4), 0, 255).astype(np.uint8))


def write_sample_video(path: Path, size: tuple[int, int], frame_count: int) -> None:
    """Write a panning street of `size` (width, height) at 25 frames per second."""
    with contextlib.closing(VideoWriter(path)) as writer:
        for index in range(frame_count):
            writer.write(ImageChops.offset(draw_street_image(size), 3 * index, 0), index / 25)


def generate_targets(count: int, seed: int = 0) -> Boxes:
    """Return `count` ground-truth boxes in a panorama whose width keeps their density constant."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, (40 * count, 600), (count, 2))
    xyxy = np.hstack([corners, corners + rng.uniform(15, 90, (count, 2))])
    return Boxes.of(xyxy, rng.integers(CLASS_COUNT, size=count))


def generate_detections(targets: Boxes, count_per_target: int) -> Boxes:
    """Return `count_per_target` jittered copies of each target, with random scores."""
    rng, copies = (
        np.random.default_rng(0),
        targets[np.arange(len(targets)).repeat(count_per_target)],
    )
    errors = rng.normal(0, 0.08, (len(copies), 4)) * np.tile(copies.sizes, 2)
    return Boxes.of(copies.xyxy + errors, copies.labels, rng.uniform(0.1, 1, len(copies)))
