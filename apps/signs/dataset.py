"""Sign data sets: recognizing and downloading GTSRB, negative images, and training batches.

GTSRB is the German Traffic Sign Recognition Benchmark.
"""

import hashlib
import http.client
import re
import shutil
import urllib.error
import urllib.request
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.random import Generator

from scratchnet import nn
from scratchnet.backends import Backend
from scratchnet.data.batches import NO_CLASS, ImageBatches
from scratchnet.data.classes import ImageClass
from scratchnet.data.dataset import Catalog, CatalogEntry, ImageSet, read_catalog
from scratchnet.data.splits import TrainingData
from scratchnet.errors import InputError
from scratchnet.files import DISK_FULL_ERRNOS
from scratchnet.modelfile import Model
from scratchnet.serialization import load_stored_state
from scratchnet.training.fitting import validate_classifier
from scratchnet.training.scoring import Classifier, Score

from .config import PRETRAINED_ORIGIN, SignsConfig
from .genome import IMAGE_SIZE, Genome, build_network, format_genome
from .inference import TASK

# By ClassId: what the sign means, and how many tracks of it the training set has.
_SIGNS = {
    "0": ("Speed limit 20", 7),
    "1": ("Speed limit 30", 74),
    "2": ("Speed limit 50", 75),
    "3": ("Speed limit 60", 47),
    "4": ("Speed limit 70", 66),
    "5": ("Speed limit 80", 62),
    "6": ("End of speed limit 80", 14),
    "7": ("Speed limit 100", 48),
    "8": ("Speed limit 120", 47),
    "9": ("No overtaking", 49),
    "10": ("No overtaking by trucks", 67),
    "11": ("Priority at next junction", 44),
    "12": ("Priority road", 70),
    "13": ("Yield", 72),
    "14": ("Stop", 26),
    "15": ("No vehicles", 21),
    "16": ("No trucks", 14),
    "17": ("No entry", 37),
    "18": ("General danger", 40),
    "19": ("Bend to the left", 7),
    "20": ("Bend to the right", 12),
    "21": ("Double bend", 11),
    "22": ("Uneven road", 13),
    "23": ("Slippery road", 17),
    "24": ("Road narrows on the right", 9),
    "25": ("Road works", 50),
    "26": ("Traffic signals", 20),
    "27": ("Pedestrians", 8),
    "28": ("Children", 18),
    "29": ("Cyclists", 9),
    "30": ("Snow or ice", 15),
    "31": ("Wild animals", 26),
    "32": ("End of all restrictions", 8),
    "33": ("Turn right ahead", 23),
    "34": ("Turn left ahead", 14),
    "35": ("Ahead only", 40),
    "36": ("Ahead or right", 13),
    "37": ("Ahead or left", 7),
    "38": ("Keep right", 69),
    "39": ("Keep left", 10),
    "40": ("Roundabout", 12),
    "41": ("End of no overtaking", 8),
    "42": ("End of no overtaking by trucks", 8),
}
GTSRB_CLASSES = tuple(ImageClass(key, name) for key, (name, _) in _SIGNS.items())

_SYMMETRIC_CLASSES = 11, 12, 13, 15, 17, 18, 22, 26, 30, 35
_MIRRORED_PAIRS = (19, 20), (34, 33), (37, 36), (39, 38)
_FRAMES_PER_TRACK = 30
_LEAKED_TRACK = ("14", 23)  # This stop sign is in the test set as well.
_TEST_IMAGE_PATTERN = re.compile(r"(.*/)?(Final_Test/Images|Test)/[0-9]{5}\.(ppm|png)")

OFFICIAL_URL = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/"
ARCHIVE_MD5S = {
    "GTSRB_Final_Training_Images.zip": "f33fd80ac59bff73c82d25ab499e03a3",
    "GTSRB_Final_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
    "GTSRB_Final_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
}
_TIMEOUT_SECONDS = 60
NEGATIVE_IMAGE_COUNT = 1500  # enough that they are not memorized

# Receives an archive's name, the bytes received, and its size (0 if the server gives none).
type DownloadProgress = Callable[[str, int, int], None]


def open_signs(path: Path) -> Catalog:
    """Return the catalog at `path`. For GTSRB, name the classes and drop the one leaked track."""
    catalog = read_catalog(path)
    if not is_gtsrb(catalog):
        return catalog
    # Names from a data.yaml are kept.
    classes = tuple(GTSRB_CLASSES[int(c.key)] if c.name == c.key else c for c in catalog.classes)
    entries = tuple(e for e in catalog.entries if e.split == "test" or e.track_id != _LEAKED_TRACK)
    notes = catalog.notes
    if count := len(catalog.entries) - len(entries):
        notes += (f"GTSRB also tests on class 14's track 23, so training omits its {count} images",)
    return replace(catalog, classes=classes, entries=entries, notes=notes)


def mirror_alternate_images(images: ImageSet, classes: tuple[ImageClass, ...]) -> ImageSet:
    """Mirror and relabel every second one of the `images` whose mirror image is in `classes`."""
    pairs = [*zip(_SYMMETRIC_CLASSES, _SYMMETRIC_CLASSES, strict=True), *_MIRRORED_PAIRS]
    mirrored_labels = np.full(len(classes), -1)
    for left, right in ((GTSRB_CLASSES[a], GTSRB_CLASSES[b]) for a, b in pairs):
        if left in classes and right in classes:
            indices = [classes.index(left), classes.index(right)]
            mirrored_labels[indices] = indices[::-1]
    selected = np.flatnonzero(mirrored_labels[images.labels] >= 0)[1::2]
    pixels, labels = images.pixels[:].copy(), images.labels.copy()
    pixels[selected] = pixels[selected, :, ::-1]
    labels[selected] = mirrored_labels[labels[selected]]
    return replace(images, pixels=pixels, labels=labels)


def is_gtsrb(catalog: Catalog) -> bool:
    """Return whether most files have GTSRB's names, and span its classes or use its directories.

    Numbered classes and tracks alone prove nothing: other sign data sets have them too.
    """
    if any(image_class.key not in _SIGNS for image_class in catalog.classes):
        return False
    matches = [entry for entry in catalog.entries if _has_gtsrb_filename(entry)]
    return 2 * len(matches) > len(catalog.entries) and (
        len({entry.key for entry in matches}) == len(_SIGNS)
        or all("Final_Training/" in entry.path or "Final_Test/" in entry.path for entry in matches)
    )


def _has_gtsrb_filename(entry: CatalogEntry) -> bool:
    """Return whether `entry` is named like a GTSRB test image, or like a frame of a real track."""
    if not (numbers := entry.frame_id):
        return bool(_TEST_IMAGE_PATTERN.fullmatch(entry.path))
    key, track, frame = numbers
    return track < _SIGNS[key][1] and frame < _FRAMES_PER_TRACK


def download_gtsrb(
    directory: Path, *, base_url: str = OFFICIAL_URL, progress: DownloadProgress | None = None
) -> None:
    """Download, verify and extract GTSRB's three archives in `directory`.

    Running it again resumes an interrupted download, and restores missing files. The archives stay
    in `directory`, and one that is already there, from any source, is not downloaded again.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".download.lock", blocking=False):
            for name, expected_md5 in ARCHIVE_MD5S.items():
                archive, url = directory / name, f"{base_url.rstrip('/')}/{name}"
                if not archive.exists():
                    _download_archive(url, archive, expected_md5, progress)
                elif _compute_md5(archive) != expected_md5:
                    raise InputError(f"{archive}: not GTSRB's archive (wrong MD5); move it away")
                _extract_archive(archive, directory)
    except Timeout as error:
        raise InputError(f"{directory}: another download is writing here; wait for it") from error
    except OSError as error:
        is_full = error.errno in DISK_FULL_ERRNOS
        remedy = "free 1 GB and run again" if is_full else "choose a writable directory"
        raise InputError(f"{directory}: {error.strerror}; {remedy}") from error


def _download_archive(
    url: str, archive: Path, expected_md5: str, progress: DownloadProgress | None
) -> None:
    """Download `url` to a partial file, and rename that to `archive` if its MD5 matches."""
    partial = archive.with_name(f".{archive.name}.part")
    partial.touch()
    if _compute_md5(partial) != expected_md5:
        try:
            _resume_download(url, partial, archive.name, progress)
        except (OSError, ValueError, http.client.HTTPException) as error:
            if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
                raise
            raise InputError(
                f"{url}: the download failed ({error}); run the command again to resume, "
                f"or fetch the file yourself and put it in {archive.parent}"
            ) from error
        if _compute_md5(partial) != expected_md5:
            partial.unlink()
            raise InputError(f"{url}: the download is damaged (wrong MD5); run the command again")
    partial.replace(archive)


def _resume_download(url: str, partial: Path, name: str, progress: DownloadProgress | None) -> None:
    """Append the bytes that the file `partial` lacks, or restart if the server has no ranges."""
    # Requesting the last byte again keeps the range valid when the file is already complete.
    start = max(0, partial.stat().st_size - 1)
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # The local file is too long, and fails its MD5 check.
        raise
    with response, partial.open("ab") as file:
        is_resumed = response.status == http.HTTPStatus.PARTIAL_CONTENT
        byte_count = file.truncate(start if is_resumed else 0)
        total_bytes = byte_count + response.length if response.length else 0
        while chunk := response.read(1 << 18):
            byte_count += file.write(chunk)
            if progress:
                progress(name, byte_count, total_bytes)
    if byte_count < total_bytes:
        raise ConnectionError(f"connection closed after {byte_count:,} of {total_bytes:,} bytes")


def _extract_archive(archive: Path, target: Path) -> None:
    """Extract the files that `target` lacks. A new directory appears complete or not at all."""
    root = target.resolve()
    if (staging := root / ".unpacking").exists():
        shutil.rmtree(staging)
    staging.mkdir()
    try:
        with zipfile.ZipFile(archive) as zip_file:
            for name in zip_file.namelist():
                if not (path := (root / name).resolve()).is_relative_to(root):
                    raise InputError(
                        f"{archive}: `{name}` would be extracted outside {target}; "
                        "choose an empty directory"
                    )
                if not path.exists():
                    zip_file.extract(name, staging)
        _merge_directory(staging, root)
    finally:
        shutil.rmtree(staging)


def _merge_directory(source: Path, directory: Path) -> None:
    """Move the contents of `source` into `directory`, merging subdirectories that both have."""
    for entry in [*source.iterdir()]:
        if (target := directory / entry.name).exists():
            _merge_directory(entry, target)
        else:
            entry.replace(target)


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def generate_negative_images(count: int, rng: Generator) -> np.ndarray:
    """Return uint8 images [count, 32, 32, 3] that show no sign, to train for low confidence.

    They have a photograph's statistics and none of its content: overlapping shapes of all sizes,
    a horizon, and noise whose amplitude falls with its frequency.
    """
    rows, columns = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE].astype(np.float32) / IMAGE_SIZE

    def uniform(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1, 1)).astype(np.float32)

    saturation, shape_counts = uniform(0.1, 1) ** 1.5, uniform(0, 4) ** 2

    def sample_colors() -> np.ndarray:
        colors = uniform(0, 1) + saturation * rng.uniform(-0.6, 0.6, (count, 1, 3))
        return np.asarray(colors, np.float32)

    palette = [sample_colors(), sample_colors()]
    line = uniform(0.1, 1.2) + uniform(-0.3, 0.3) * columns
    horizon = line + 0.03 * _generate_noise(count, 1, rng)[:, 0]
    color_indices = (rows > horizon).astype(np.intp)
    for shape_index in range(16):
        y, x = rows - uniform(0, 1), columns - uniform(0, 1)
        angle = uniform(0, 2 * np.pi) * (uniform(0, 1) < 0.6)
        u = abs(y * np.cos(angle) + x * np.sin(angle)) / np.exp(uniform(-3.5, -0.5))
        v = abs(x * np.cos(angle) - y * np.sin(angle)) / np.exp(uniform(-3.5, -0.5))
        distance = np.maximum(u, v) if shape_index % 2 else u**2 + v**2
        color_indices[(distance < 1) & (shape_index < shape_counts)] = len(palette)
        palette.append(sample_colors())
    images = np.concatenate(palette, axis=1)[np.arange(count)[:, None, None], color_indices]

    texture = _generate_noise(count, 4, rng)
    texture = (texture[:, :1] + saturation[..., None] * texture[:, 1:]).transpose(0, 2, 3, 1)
    images = images * uniform(0.3, 1)[..., None] + texture * (uniform(0, 0.5) ** 2)[..., None]
    return np.asarray(np.clip(images, 0, 1) * 255, np.uint8)


def _generate_noise(count: int, channel_count: int, rng: Generator) -> np.ndarray:
    """Return [count, channel_count, 32, 32] of unit standard deviation and a power-law spectrum."""
    radius = np.hypot(np.fft.fftfreq(IMAGE_SIZE)[:, None], np.fft.rfftfreq(IMAGE_SIZE))
    frequency = radius + 1 / IMAGE_SIZE
    falloff = (frequency ** -rng.uniform(0.5, 3, (count, 1, 1, 1))).astype(np.float32)
    noise = rng.standard_normal((count, channel_count, IMAGE_SIZE, IMAGE_SIZE), np.float32)
    texture = np.fft.irfft2(np.fft.rfft2(noise) * falloff)
    return np.asarray(texture / texture.std((2, 3), keepdims=True))


class SignTrainingData:
    """`data` on `backend`, for any number of trainings. `seed` determines the negative images."""

    def __init__(
        self, data: TrainingData, config: SignsConfig, backend: Backend, seed: int
    ) -> None:
        self.data, self.config, self.backend = data, config, backend
        self.class_count = len(data.classes)
        images = mirror_alternate_images(data.train, data.classes) if config.mirror else data.train
        pixels, labels = images.pixels[:], images.labels
        if config.negative_fraction:
            negatives = generate_negative_images(NEGATIVE_IMAGE_COUNT, np.random.default_rng(seed))
            pixels = np.concatenate([pixels, negatives])
            labels = np.concatenate([labels, np.full(len(negatives), NO_CLASS)])
        options = config.augmentation, config.label_smoothing, config.negative_fraction
        self.batches = ImageBatches(pixels, labels, self.class_count, backend, *options)
        self.validation_pixels = backend.store_dataset(data.validation.pixels)

    def create_network(self, genome: Genome, seed: int | np.random.Generator) -> nn.Sequential:
        """Return a randomly initialized network for these classes, on the host."""
        with nn.seeded(seed):
            config = self.config
            return build_network(genome, self.class_count, config.dropout, config.standardize)

    def restore_network(self, genome: Genome, weights: Mapping[str, np.ndarray]) -> nn.Sequential:
        """Return the network of `genome` on the host, with a trial's stored `weights` loaded."""
        network = self.create_network(genome, 0)
        load_stored_state(network, weights)
        return network

    def create_validator(self, network: nn.Module) -> Callable[[], Score]:
        """Return a function that scores `network` as it is at each call, with one CUDA graph."""
        classifier = Classifier(network, self.config.recipe.batch_size, self.config.zooms)
        labels = self.data.validation.labels
        return lambda: validate_classifier(classifier, self.validation_pixels, labels)

    def create_model(self, network: nn.Module, genome: Genome) -> Model:
        """Return `network` as a `Model`, with these classes and the record of this split."""
        data, details = self.data, {"genome": format_genome(genome)}
        if self.config.pretrained:
            details["pretrained"] = PRETRAINED_ORIGIN
        zooms = self.config.zooms
        return Model(network, data.classes, IMAGE_SIZE, TASK, details, data.seen, zooms, data.held)
