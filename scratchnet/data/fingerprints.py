"""Fingerprints and sketches, by which a model recognizes its training data without storing it.

A fingerprint is a 64-bit hash, which matches exact pixels. A sketch is a 256-bit perceptual hash,
which also matches a resized or recompressed copy. Model files store both, so the way that they are
computed must never change.

A sketch's bit is the parity of a quantized random projection of the image's lowest frequencies
(Boufounos and Rane, "Secure binary embeddings for privacy preserving nearest neighbors", 2011). The
Hamming distance grows with the difference between two images until that passes the quantization
step, and is then random: a sketch says whether an image is a copy, and not how another differs.

Frames of a fixed camera may differ only in objects too small to move a bit. So where training
images resemble each other, their sketches also cover their annotations, which a copy must share,
and where they still do, the step is finer.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scratchnet.data import use_legacy_rules

if TYPE_CHECKING:  # Opening a model needs `SplitRecord`, and nothing that reads a data set.
    from scratchnet.data.dataset import ImageSet
    from scratchnet.data.images import DecodedImage

type _Codes = NDArray[np.uint64]  # [N, 4] sketches
type _Vectors = Sequence[NDArray[np.floating]]

SKETCH_WORDS = 4  # of 64 bits

_BIT_COUNT = 64 * SKETCH_WORDS
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])
_CONTRAST_FLOOR = 15  # gray levels: compression noise does not shrink with the contrast
_MAX_SMALL_SOURCE_SIDE = 64  # pixels: up to here, lossy compression reaches the lowest frequencies
_ANNOTATION_SIZE = 32
_BOX_WEIGHT, _MAX_UNSCALED_BOXES = 0.1, 25
_ROUND_COUNT, _WINDOW_RADIUS = 64, 2
_MAX_EXHAUSTIVE_PAIRS, _CHUNK_PAIRS = 2**23, 2**16


class _SketchLevel(NamedTuple):
    """One way to sketch an image. The distances are in bits."""

    step: float  # of the quantizer
    is_annotated: bool
    max_distance: int  # between an image and its copy
    max_degraded_distance: int  # likewise, if the copy is small and lossy
    neighbor_distance: int = 0  # A training image with another this near takes the next level.


class _SketchConfig(NamedTuple):
    """The features and the quantizer levels for images in one range of sizes."""

    frequency_count: int  # along each axis
    color_weight: float  # for each gray level of a channel's mean
    levels: tuple[_SketchLevel, ...]


_SMALL_LEVELS = _SketchLevel(0.5, False, 18, 44, 72), _SketchLevel(0.5, True, 18, 44)
_LARGE_LEVELS = (
    _SketchLevel(0.21, False, 56, 64, 88),
    _SketchLevel(0.21, True, 32, 64, 48),
    _SketchLevel(0.1, True, 32, 64),
)
_SMALL_CONFIG = _SketchConfig(6, 0.02, _SMALL_LEVELS)
_LARGE_CONFIG = _SketchConfig(16, 0.01, _LARGE_LEVELS)


def create_empty_fingerprints() -> NDArray[np.uint64]:
    """Return the fingerprints [0] of no images."""
    return np.empty(0, np.uint64)


def _create_empty_sketches() -> NDArray[np.uint64]:
    return np.empty((0, SKETCH_WORDS), np.uint64)


@dataclass(frozen=True, eq=False)
class SplitRecord:
    """What a model stores of its split, besides the fingerprints of its training images.

    `validation` and `test` [N] are the fingerprints of the held-out images. The sketches [M, 4]
    come from `Sketches.build_record`, and are empty in models of version 0.1.0.
    """

    validation: NDArray[np.uint64] = field(default_factory=create_empty_fingerprints)
    test: NDArray[np.uint64] = field(default_factory=create_empty_fingerprints)
    train_sketches: NDArray[np.uint64] = field(default_factory=_create_empty_sketches)
    validation_sketches: NDArray[np.uint64] = field(default_factory=_create_empty_sketches)
    test_sketches: NDArray[np.uint64] = field(default_factory=_create_empty_sketches)

    def __post_init__(self) -> None:
        for record in self.sketch_records:
            if record.dtype != np.uint64 or record.shape[1:] != (SKETCH_WORDS,):
                raise ValueError(f"expected uint64 sketches of shape [N, 4], got {record.shape}")

    @property
    def sketch_records(self) -> tuple[NDArray[np.uint64], ...]:
        """The sketches of the training, validation and test images."""
        return self.train_sketches, self.validation_sketches, self.test_sketches

    @classmethod
    def merge(cls, records: Sequence["SplitRecord"]) -> "SplitRecord":
        """Return the union of `records`. An image that any validated on is not a test image."""
        validation = merge_fingerprints(record.validation for record in records)
        test = np.setdiff1d(merge_fingerprints(record.test for record in records), validation)
        by_split = zip(*(record.sketch_records for record in records), strict=True)
        return cls(validation, test, *map(merge_fingerprints, by_split))


EMPTY_RECORD = SplitRecord()


def compute_fingerprint(content: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def fingerprint_images(images: "ImageSet") -> NDArray[np.uint64]:
    """Return the fingerprint [N] of each image's pixels."""
    return np.array([compute_fingerprint(image.tobytes()) for image in images.pixels], np.uint64)


def compute_legacy_fingerprint(path: Path, decoded: "DecodedImage", side: int) -> int | None:
    """Return version 0.1.0's fingerprint of `path` at `side`, or None if it is the current one."""
    if not decoded.is_windowed:
        return None
    from scratchnet.data.images import read_square

    with use_legacy_rules():
        return compute_fingerprint(read_square(path, side).tobytes())


def merge_fingerprints(arrays: Iterable[NDArray[np.uint64]]) -> NDArray[np.uint64]:
    """Return the sorted union of `arrays` of fingerprints [N], or of sketches [N, 4]."""
    return np.unique(np.concatenate([*arrays]), axis=0)


class Sketches(NamedTuple):
    """`codes` [L, N, 4] sketch N images at each of L `levels`. `degraded` is a mask [N]."""

    codes: NDArray[np.uint64]
    degraded: NDArray[np.bool_]
    levels: tuple[_SketchLevel, ...]

    def select(self, mask: NDArray[np.bool_]) -> "Sketches":
        """Return the sketches of the images in `mask` [N]."""
        return Sketches(self.codes[:, mask], self.degraded[mask], self.levels)

    def build_record(self) -> NDArray[np.uint64]:
        """Return [M, 4], sorted: each image's sketch at the first level with no neighbor."""
        indices = np.unique(self.codes[-1], axis=0, return_index=True)[1]
        parts = []
        for level, codes in zip(self.levels[:-1], self.codes, strict=False):
            radii = np.full(len(indices), level.neighbor_distance)
            has_neighbor = _match_codes(codes[indices], codes[indices], radii, skip_diagonal=True)
            parts.append(codes[indices[~has_neighbor]])
            indices = indices[has_neighbor]
        return merge_fingerprints([*parts, self.codes[-1, indices]])

    def match_record(self, record: NDArray[np.uint64]) -> NDArray[np.bool_]:
        """Return a mask [N] of the images that are copies of one in `record` [M, 4]."""
        radii = [
            np.where(self.degraded, level.max_degraded_distance, level.max_distance)
            for level in self.levels
        ]
        matches = _match_codes(np.concatenate(self.codes), record, np.concatenate(radii))
        return np.asarray(matches.reshape(self.codes.shape[:2]).any(0))


def sketch_images(images: "ImageSet", class_keys: Sequence[str]) -> Sketches:
    """Return the sketches of `images`, each of which has its class in `class_keys` [N]."""
    side = images.pixels.shape[1]
    step = 1 + 2**16 // side**2
    chunks = (images.pixels[start : start + step] for start in range(0, len(images), step))
    features = [row for chunk in chunks for row in compute_features(chunk)]
    annotations = {key: embed_class(key) for key in set(class_keys)}
    degraded = [path in images.degraded_paths for path in images.paths]
    return compute_sketches(features, [annotations[key] for key in class_keys], degraded, side)


def is_degraded(decoded: "DecodedImage") -> bool:
    """Return whether a file is so small and lossy that it may be far from its original."""
    return decoded.is_lossy and min(decoded.size) <= _MAX_SMALL_SOURCE_SIDE


def compute_features(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return features [N, D] of `pixels` [N, side, side, 3] that survive resizing and compression.

    They are the lowest DCT coefficients of the luma over their norm, that norm, and the mean color.
    """
    count, side = pixels.shape[:2]
    config = _get_sketch_config(side)
    frequencies = np.arange(config.frequency_count)
    basis = np.cos(np.pi * np.outer(frequencies, np.arange(side) + 0.5) / side) * 2**0.5 / side
    basis[0] /= 2**0.5
    rows = (basis @ pixels.reshape(count, side, side * 3)).reshape(count, -1, side, 3)
    coefficients = rows @ _LUMA_WEIGHTS @ basis.T
    # Natural spectra fall steeply, and the lowest frequencies are the least distinctive.
    coefficients *= np.hypot(*np.ix_(frequencies, frequencies)) ** 0.5
    coefficients = coefficients.reshape(count, -1)
    contrast = np.linalg.norm(coefficients, axis=1, keepdims=True) + _CONTRAST_FLOOR
    color = basis[0] @ rows[:, 0] * config.color_weight
    return np.concatenate([coefficients / contrast, np.log(contrast), color], 1, dtype=np.float32)


def mirror_features(features: NDArray[np.float32], side: int) -> NDArray[np.float32]:
    """Return the `features` [D] that an image of `side` pixels has when flipped horizontally."""
    mirrored = features.copy()
    mirrored[1 : _get_sketch_config(side).frequency_count ** 2 : 2] *= -1
    return mirrored


def embed_class(key: str) -> NDArray[np.float64]:
    """Return the annotation [32] of an image of class `key`, far from that of any other class."""
    return generate_constants(f"class {key!a}", _ANNOTATION_SIZE)


def embed_boxes(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the annotation [32] of boxes [K, 4], as x1, y1, x2, y2 in fractions of the image.

    It is a sum of random Fourier features: rounding the corners hardly changes it, but adding a
    box, or moving one by a fortieth of the image, does.
    """
    frequencies, offsets = _get_box_projection()
    phases = corners @ frequencies + offsets
    weight = _BOX_WEIGHT / max(len(corners) / _MAX_UNSCALED_BOXES, 1) ** 0.5
    return np.asarray(np.cos(phases).sum(0) * weight * (2 / _ANNOTATION_SIZE) ** 0.5)


def compute_sketches(
    features: _Vectors, annotations: _Vectors, degraded: ArrayLike, side: int
) -> Sketches:
    """Sketch images of `side` pixels from their `features` [N, D] and `annotations` [N, 32].

    `degraded` [N] is `is_degraded` of each image's file.
    """
    levels = _get_sketch_config(side).levels
    codes = np.empty((len(levels), len(features), _BIT_COUNT // 8), np.uint8)
    dithers = 2 * generate_constants("dither", len(levels), _BIT_COUNT)
    for start in range(0, len(features), 256):
        chunk = slice(start, start + 256)
        plain = _project_randomly(np.asarray(features[chunk]), "image")
        annotated = plain + _project_randomly(np.asarray(annotations[chunk]), "annotation")
        for index, (level, dither) in enumerate(zip(levels, dithers, strict=True)):
            steps = (annotated if level.is_annotated else plain) / level.step + dither
            codes[index, chunk] = np.packbits(np.floor(steps).astype(np.int32) & 1, axis=1)
    return Sketches(codes.view("<u8"), np.asarray(degraded, bool), levels)


def _get_sketch_config(side: int) -> _SketchConfig:
    """Return the sketch parameters for images of `side` pixels."""
    return _SMALL_CONFIG if side < 64 else _LARGE_CONFIG


def _project_randomly(vectors: NDArray[np.floating], name: str) -> NDArray[np.float64]:
    """Return `vectors` [N, D] times the fixed Gaussian matrix [D, 256] that `name` seeds."""
    return np.asarray(vectors @ _get_projection(name, vectors.shape[1]))


@cache
def _get_projection(name: str, size: int) -> NDArray[np.float64]:
    """Return [size, 256] of standard normal values, by the Box-Muller transform."""
    radii, angles = generate_constants(name, 2, size, _BIT_COUNT)
    magnitudes: NDArray[np.float64] = np.sqrt(-2 * np.log1p(-radii))
    cosines: NDArray[np.float64] = np.cos(2 * np.pi * angles)
    return magnitudes * cosines


@cache
def _get_box_projection() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the frequencies [4, 32] and phase offsets [32] of the boxes' Fourier features."""
    frequencies = (generate_constants("frequencies", 4, _ANNOTATION_SIZE) - 0.5) * 12**0.5 / 0.08
    return frequencies, generate_constants("phases", _ANNOTATION_SIZE) * 2 * np.pi


def _match_codes(
    queries: _Codes, codes: _Codes, max_distances: NDArray[np.int64], skip_diagonal: bool = False
) -> NDArray[np.bool_]:
    """Return a mask [N] of the `queries` [N, 4] within `max_distances` [N] of one of `codes`.

    With `skip_diagonal`, a query is not compared with the code that has its own index.
    """
    matched = np.zeros(len(queries), bool)
    if not len(queries) or not len(codes):
        return matched
    for rows, candidates in _iterate_candidates(queries, codes, matched):
        counts = np.bitwise_count(codes.take(candidates, axis=0) ^ queries[rows, None])
        distances = sum(counts[..., word].astype(np.int16) for word in range(SKETCH_WORDS))
        is_near = distances <= max_distances[rows, None]
        if skip_diagonal:
            is_near &= candidates != rows[:, None]
        matched[rows] = is_near.any(1)
    return matched


def _iterate_candidates(
    queries: _Codes, codes: _Codes, matched: NDArray[np.bool_]
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield the indices [R] of queries not yet `matched`, and of the codes [R, C] to try on each.

    Beyond a few codes, these are a query's neighbors in the order of each of several keys.
    """
    if len(queries) * len(codes) <= _MAX_EXHAUSTIVE_PAIRS:
        chunk_count = 1 + len(queries) * len(codes) // _CHUNK_PAIRS
        for rows in np.array_split(np.arange(len(queries)), chunk_count):
            yield rows, np.arange(len(codes))[None]
        return
    all_bytes = np.concatenate([codes, queries]).view(np.uint8)
    window = np.arange(-_WINDOW_RADIUS, _WINDOW_RADIUS + 1)
    for keys in iterate_sort_keys(all_bytes, _ROUND_COUNT):
        code_keys, query_keys = np.split(keys, [len(codes)])
        order, rows = np.argsort(code_keys), np.flatnonzero(~matched)
        rows = rows[np.argsort(query_keys[rows])]  # Sorted keys are found several times faster.
        positions = np.searchsorted(code_keys[order], query_keys[rows])
        yield rows, order.take(positions[:, None] + window, mode="clip")


def iterate_sort_keys(codes: NDArray[np.uint8], round_count: int) -> Iterator[NDArray[np.uint64]]:
    """Yield `round_count` keys [N], each of 8 pseudo-randomly chosen bytes of `codes` [N, B].

    Codes at a small Hamming distance are likely to be close in the order of at least one key.
    """
    byte_count = codes.shape[1]
    for index, ranks in enumerate(generate_constants("key bytes", round_count, byte_count)):
        ranks[index % byte_count] = 1  # Each byte is the most significant in its turn.
        yield codes.take(np.argsort(ranks)[-8:], axis=1).view("<u8")[:, 0]


def generate_constants(name: str, *shape: int) -> NDArray[np.float64]:
    """Return uniform values in [0, 1) that depend on `name` alone, whatever NumPy's version."""
    content = hashlib.shake_256(name.encode()).digest(4 * int(np.prod(shape)))
    return np.frombuffer(content, "<u4").reshape(shape).astype(np.float64) / 2**32
