"""What the `predict` functions share: reading images and videos, and batched classification."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from scratchnet.backends import Backend
from scratchnet.data.classes import ImageClass
from scratchnet.data.filesystem import find_images
from scratchnet.data.images import read_squares, resize_to_square
from scratchnet.data.video import source as video
from scratchnet.errors import InputError
from scratchnet.extras import require_extra
from scratchnet.modelfile import Model, reraise_as_model_error
from scratchnet.training.scoring import classify
from scratchnet.watcher import Watcher

type Inputs = Path | str | Iterable[Path | str]  # images, directories of them, or videos
type PendingResult = Callable[[], tuple[np.ndarray, np.ndarray]]

PLACEHOLDER_FPS = 25  # to read or write a video with no frame rate; no reported time comes from it


@dataclass(frozen=True)
class FailedInput:
    """What `predict` yields for a file that it can't read, or whose outputs it can't write."""

    path: str
    error: str


@dataclass(frozen=True)
class FramePosition:
    """The fields that a prediction for a video frame has in addition to those for an image."""

    frame: int  # the index, from 0
    time: float | None  # in seconds, or None if the video has no frame rate

    def get_playback_time(self) -> float:
        """Return `time`, or else the frame's time at `PLACEHOLDER_FPS`."""
        return self.frame / PLACEHOLDER_FPS if self.time is None else self.time


@dataclass(frozen=True)
class Prediction:
    """An image's top-1 class and its probability, which are given even if `unsure`."""

    path: str
    class_id: int
    label: str
    confidence: float
    unsure: bool


@dataclass(frozen=True)
class FramePrediction(FramePosition, Prediction):
    """The `Prediction` for one frame of a video."""


def to_paths(inputs: Inputs) -> list[Path]:
    """Return one or several `inputs` as a list of paths. Raise `InputError` for a stream URL."""
    paths = [*map(Path, [inputs] if isinstance(inputs, Path | str) else inputs)]
    for url in map(video.redact_address, filter(video.is_address, paths)):
        raise InputError(f"{url}: give a file; `scratchnet watch` takes streams")
    return paths


def read_video_frames(
    path: Path, every: float, watcher: Watcher, fps: float | None = None
) -> Iterator[tuple[FramePosition, Image.Image]]:
    """Yield one frame per `every` seconds, or all frames for 0. `fps` overrides the timestamps.

    If part of the video is unreadable, raise `InputError` after yielding the other frames.
    """
    with require_extra("video", f"{path}: this is no image, and reading it as a video"):
        import av  # noqa: F401
    try:
        source, has_times = video.open_video(path, fps, watcher), True
    except video.MissingFrameRateError:
        if every:
            raise
        watcher.note(f"{path}: it has no frame rate, so its predictions have no time; give --fps")
        source, has_times = video.open_video(path, PLACEHOLDER_FPS, watcher), False
    frame_count, location, first_gap = (source.duration or 0) / source.period, "", ""
    with closing(source.frames):
        for index, time, get_image in video.subsample_frames(source.frames, every):
            if not get_image:
                first_gap = first_gap or location
                continue
            location = f"{time:,.1f} seconds" if has_times else f"frame {index:,}"
            watcher.progress(path.name, time / source.period, frame_count, "frames")
            yield FramePosition(index, time if has_times else None), get_image()
    if first_gap:
        raise InputError(f"{path}: it is truncated or damaged after {first_gap}; copy it again")


def load_classifier(path: Path | str, task: str, backend: Backend | None) -> Model:
    """Load a model, and check that it is for `task` and has one output for each class."""
    model = Model.load(path, backend)
    if model.task != task:
        raise InputError(f"{path}: this is a {model.task} model; give one from `scratchnet {task}`")
    with reraise_as_model_error(path):
        shape = classify(model.network, np.zeros((1, model.side, model.side, 3), np.uint8)).shape
    if shape != (1, len(model.classes)):
        raise InputError(f"{path}: its outputs don't match its list of classes; restore it")
    return model


def is_low_confidence(probabilities: np.ndarray) -> np.ndarray:
    """Return a mask [N] of the rows of [N, K] whose maximum is below the midpoint of 1/K and 1."""
    return np.asarray(~(probabilities.max(1) >= (1 / probabilities.shape[1] + 1) / 2))


def get_class_ids(classes: Sequence[ImageClass]) -> list[int]:
    """Return the keys of `classes` if all are integers, and otherwise their indices."""
    has_numeric_keys = all(c.key.isascii() and c.key.isdigit() for c in classes)
    return [int(c.key) if has_numeric_keys else index for index, c in enumerate(classes)]


def classify_inputs(
    inputs: Inputs,
    model: Model,
    submit: Callable[[np.ndarray], PendingResult],
    batch_size: int,
    watcher: Watcher,
    every: float | None = None,
    fps: float | None = None,
) -> Iterator[Prediction | FailedInput]:
    """Yield a prediction for each image and sampled video frame of `inputs`, in order.

    Args:
        inputs: Images, directories of them, or videos.
        model: Gives the input size S and the K classes.
        submit: Queues the work for uint8 images [N, S, S, 3]. It returns a function that waits for
            their probabilities [N, K] and a mask [N] of the unsure predictions.
        batch_size: The largest N.
        watcher: Receives progress and notes.
        every: The seconds between sampled frames, 0 for all frames, or None to read no videos.
        fps: Overrides the timestamps of videos.
    """
    video.check_every(every or 0)
    video.check_fps(fps)
    paths, class_ids = find_images(to_paths(inputs)), get_class_ids(model.classes)
    placeholder = np.zeros((model.side, model.side, 3), np.uint8)
    images = _read_resized_images(paths, model.side, batch_size, every, fps, watcher)
    batches = itertools.batched(images, batch_size)
    next_batch = next(batches, ())
    while batch := next_batch:
        pixels = np.stack([placeholder if isinstance(x, InputError) else x for *_, x in batch])
        wait_for_result = submit(pixels)
        next_batch = next(batches, ())  # decoded while a GPU works on `batch`
        for (path, position, image), row, is_unsure in zip(batch, *wait_for_result(), strict=True):
            if isinstance(image, InputError):
                yield FailedInput(str(path), str(image))
                continue
            top = int(row.argmax())
            label, confidence = model.classes[top].name, float(row[top])
            fields = str(path), class_ids[top], label, confidence, bool(is_unsure)
            yield FramePrediction(*fields, **vars(position)) if position else Prediction(*fields)


def _read_resized_images(
    paths: Sequence[Path],
    side: int,
    batch_size: int,
    every: float | None,
    fps: float | None,
    watcher: Watcher,
) -> Iterator[tuple[Path, FramePosition | None, np.ndarray | InputError]]:
    """Yield each image and sampled video frame as uint8 [side, side, 3], or its error."""
    for start in range(0, len(paths), batch_size):
        watcher.progress("Classifying", start, len(paths), "images")
        batch = paths[start : start + batch_size]
        for path, pixels in zip(batch, read_squares(batch, side), strict=True):
            if every is None or not video.is_video(path):
                yield path, None, pixels
                continue
            try:
                for position, image in read_video_frames(path, every, watcher, fps):
                    yield path, position, resize_to_square(image, side)
            except InputError as error:
                yield path, None, error
