"""Time the near-duplicate searches on 10,000 and 100,000 images, and measure their recall.

Run `python -m benches.duplicates`. The images are synthetic, with the 1/f spectrum of photographs:
a third are unrelated, a third are tracks of 30 drifting frames, and a third come from four fixed
cameras, with passing vehicles and changing light.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from scratchnet.data import fingerprints, grouping

SIDE, TRACK_LENGTH, CAMERA_COUNT = 32, 30, 4
COUNTS = 10_000, 100_000


def draw_scenes(count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return [count, SIDE, SIDE] with a 1/f spectrum and a standard deviation of about 1."""
    frequencies = np.hypot(*np.ix_(np.fft.fftfreq(SIDE), np.fft.rfftfreq(SIDE)))
    gains = (1 / np.maximum(frequencies, 1 / SIDE)).astype(np.float32)
    scenes = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((count, SIDE, SIDE), "f")) * gains)
    return np.asarray(scenes / scenes.std(), np.float32)


def draw_camera_frames(count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Return [count, SIDE, SIDE]: one background, slowly changing shadows and up to 8 vehicles."""
    background, shadows = draw_scenes(2, rng)
    frames = background + np.sin(np.arange(count, dtype="f") / 300)[:, None, None] * shadows / 4
    traffic = rng.integers(0, 9, count)
    for vehicle in range(8):
        indices = np.flatnonzero(traffic > vehicle)
        rows, columns = rng.integers((SIDE // 2, 0), SIDE - 2, (len(indices), 2)).T
        shades = rng.normal(0, 1.2, len(indices))
        for down, across in np.ndindex(2, 3):
            frames[indices, rows + down, columns + across] = shades
    return np.asarray(frames, np.float32)


def draw_images(count: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return [count, SIDE, SIDE, 3], shuffled."""
    track_count = count // 3 // TRACK_LENGTH
    steps = draw_scenes(track_count * TRACK_LENGTH, rng).reshape(track_count, -1, SIDE, SIDE)
    steps[:, 1:] *= rng.uniform(0.05, 0.2, (track_count, TRACK_LENGTH - 1, 1, 1))
    parts = [steps.cumsum(1).reshape(-1, SIDE, SIDE)]
    parts += [draw_camera_frames(count // 3 // CAMERA_COUNT, rng) for _ in range(CAMERA_COUNT)]
    parts.append(draw_scenes(count - sum(map(len, parts)), rng))
    gray = np.concatenate([(128 + 40 * part).clip(0, 255).astype(np.uint8) for part in parts])
    return rng.permutation(gray)[..., None].repeat(3, axis=3)


def map_chunks(
    function: Callable[[NDArray[np.uint8]], NDArray[np.float32]], pixels: NDArray[np.uint8]
) -> NDArray[np.float32]:
    """Apply `function` to `pixels` [N, SIDE, SIDE, 3], a few images at a time."""
    return np.concatenate([function(part) for part in np.array_split(pixels, len(pixels) // 256)])


def measure_pair_recall(thumbnails: NDArray[np.float32], clusters: NDArray[np.int64]) -> float:
    """Return the fraction of near-identical pairs that share a cluster, by brute force."""
    pair_count = found_count = 0
    for start in range(0, len(thumbnails), 512):
        correlations = thumbnails[start : start + 512] @ thumbnails[start:].T
        pairs = np.flatnonzero(correlations > grouping.MIN_CORRELATION)
        rows, columns = np.add(np.divmod(pairs, correlations.shape[1]), start)
        pair_count += np.sum(rows < columns)
        found_count += np.sum((rows < columns) & (clusters[rows] == clusters[columns]))
    return found_count / pair_count


def search_copies(
    queries: fingerprints.Sketches, training: fingerprints.Sketches
) -> NDArray[np.bool_]:
    """Return a mask [N] of the `queries` that are copies of `training` images."""
    return queries.match_record(training.build_record())


def sketch_pixels(pixels: NDArray[np.uint8]) -> fingerprints.Sketches:
    """Sketch `pixels` [N, SIDE, SIDE, 3] as lossless images of one class."""
    annotations = [fingerprints.embed_class("0")] * len(pixels)
    features = map_chunks(fingerprints.compute_features, pixels)
    return fingerprints.compute_sketches(features, annotations, [False] * len(pixels), SIDE)


def measure_seconds(functions: list[Callable[[], object]]) -> list[float]:
    """Return the least CPU time of each of `functions` over five interleaved calls."""

    def time_call(function: Callable[[], object]) -> float:
        start = time.process_time()
        function()
        return time.process_time() - start

    return list(np.min([[*map(time_call, functions)] for _ in range(5)], axis=0))


def main() -> None:
    rng = np.random.default_rng(0)
    searches: dict[str, list[Callable[[], object]]] = {"Grouping": [], "Copies": []}
    recalls: dict[str, list[float]] = {name: [] for name in searches}
    for count in COUNTS:
        pixels = draw_images(count, rng)
        thumbnails = map_chunks(grouping.make_thumbnails, pixels)
        searches["Grouping"].append(partial(grouping.cluster_thumbnails, thumbnails))
        clusters = grouping.cluster_thumbnails(thumbnails)
        recalls["Grouping"].append(measure_pair_recall(thumbnails, clusters))
        originals = pixels[: count // 10]
        copies = (originals + rng.normal(0, 4, originals.shape)).round().clip(0, 255)
        pair = sketch_pixels(copies.astype(np.uint8)), sketch_pixels(pixels)
        searches["Copies"].append(partial(search_copies, *pair))
        recalls["Copies"].append(search_copies(*pair).mean())
    print(f"| Search | {COUNTS[0]:,} images | {COUNTS[1]:,} images | Ratio | Recall |")
    print("|---|---|---|---|---|")
    for name, functions in searches.items():
        small, large = measure_seconds(functions)
        recall = " and ".join(f"{value:.3%}" for value in recalls[name])
        print(f"| {name} | {small:.2f} s | {large:.2f} s | {large / small:.1f} | {recall} |")


if __name__ == "__main__":
    main()
