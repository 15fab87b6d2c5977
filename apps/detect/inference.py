"""Detecting objects in image and video files, and writing annotated copies and YOLO labels."""

import io
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from scratchnet.data.boxes import Boxes
from scratchnet.data.filesystem import find_images
from scratchnet.data.video.source import check_every, check_fps, is_video
from scratchnet.detection.predictor import Finder, choose_video_scale
from scratchnet.detection.scale_selection import describe_scale, describe_tile_counts
from scratchnet.errors import InputError
from scratchnet.extras import require_extra
from scratchnet.files import read_output_header, replace_atomically
from scratchnet.modelfile import Model
from scratchnet.watcher import SILENT, Watcher

from ..common import prediction
from ..common.options import hash_file
from ..common.outputs import OutputMirror, WriteErrors, save_annotated_image, save_file
from ..common.prediction import PLACEHOLDER_FPS, FailedInput, FramePosition, Inputs, to_paths

type VideoFrame = tuple[FramePosition, Image.Image]

CLASS_LIST_NAME = "classes.txt"


@dataclass(frozen=True)
class Box:
    """One detection. `xyxy` is its left, top, right and bottom, in the upright image's pixels."""

    label: str
    confidence: float
    xyxy: list[float]


@dataclass(frozen=True)
class Detections:
    """An image's boxes, in order of descending confidence."""

    path: str
    boxes: list[Box]
    tile: int  # the `--tile` that gives these boxes, whether it was given or chosen


@dataclass(frozen=True)
class FrameDetections(FramePosition, Detections):
    """The `Detections` in one frame of a video."""


@dataclass(frozen=True)
class UnsavedDetections(FailedInput, Detections):
    """An image's boxes, with the error that kept its annotated copy or labels from being saved."""


def predict(
    inputs: Inputs,
    model: Model,
    watcher: Watcher = SILENT,
    *,
    confidence: float | None = None,
    tile: int | None = None,
    draw: Path | str | None = None,
    save_labels: Path | str | None = None,
    every: float = 0,
    fps: float | None = None,
) -> Iterator[Detections | FailedInput]:
    """Yield the detections in each image and sampled video frame of `inputs`, in order.

    Args:
        inputs: Images, directories of them, or videos.
        model: A detector from `load_model`.
        watcher: Receives progress and notes.
        confidence: The minimum score of a box, by default as for `Finder`.
        tile: As for `Finder`.
        draw: A directory for copies of the inputs with their boxes drawn.
        save_labels: A directory for YOLO labels. A label file that differs is never replaced.
        every: The seconds between sampled video frames, or 0 for all frames.
        fps: Overrides the timestamps of videos.
    """
    check_every(every)
    check_fps(fps)
    input_paths, names = to_paths(inputs), [image_class.name for image_class in model.classes]
    drawings = OutputMirror(input_paths, draw).check_outside_inputs() if draw else None
    labels = LabelWriter(OutputMirror(input_paths, save_labels), names) if save_labels else None
    finder, paths = Finder(model, confidence, tile), find_images(input_paths)
    video_paths = {*filter(is_video, paths)}
    image_results = finder.detect_files(path for path in paths if path not in video_paths)
    chosen_tiles = Counter[int]()

    def detect_image(path: Path) -> Detections:
        if isinstance(result := next(image_results), InputError):
            raise result
        (image, boxes, tile), errors = result, WriteErrors()
        if finder.needs_search(image.size):
            chosen_tiles[tile] += 1
        if drawings:
            with errors.collect():
                write_annotated_image(image, boxes, names, drawings.get_image_path(path))
        if labels:
            with errors.collect():
                labels.write_image_labels(path, boxes, image.size)
        fields = str(path), _round_boxes(boxes, names), tile
        return UnsavedDetections(*fields, str(errors)) if errors else Detections(*fields)

    def detect_video(path: Path, errors: WriteErrors) -> Iterator[Detections]:
        with ExitStack() as stack:
            write_frame = None
            if drawings:
                with errors.collect():
                    output = open_annotated_video(path, names, drawings.get_output_path(path))
                    write_frame = stack.enter_context(output)
            first_frame = next(frames := prediction.read_video_frames(path, every, watcher, fps))
            video_finder = _create_video_finder(finder, path, first_frame, fps, watcher)
            batches = _batch_frames(itertools.chain([first_frame], frames), video_finder)
            for batch, results in video_finder.detect_batches(batches, _get_images):
                for (position, image), (boxes, tile) in zip(batch, results, strict=True):
                    if write_frame:
                        write_frame(image, boxes, position.get_playback_time())
                    if labels:
                        with errors.collect():
                            labels.write_video_frame(path, position.frame, image, boxes)
                    rounded = _round_boxes(boxes, names)
                    yield FrameDetections(str(path), rounded, tile, **vars(position))

    for index, path in enumerate(paths):
        watcher.progress("Detecting", index, len(paths), "images")
        errors = WriteErrors()
        try:
            yield from detect_video(path, errors) if path in video_paths else [detect_image(path)]
        except InputError as error:
            errors.append(str(error))
        if errors:
            yield FailedInput(str(path), str(errors))
    if chosen_tiles:
        watcher.note(describe_tile_counts(chosen_tiles))


def _create_video_finder(
    finder: Finder, path: Path, first_frame: VideoFrame, fps: float | None, watcher: Watcher
) -> Finder:
    """Return a finder that uses one scale for the whole video at `path`."""
    position, image = first_frame
    finder = finder.share_scale(
        image.size, lambda search: watcher.note(f"{path}: {describe_scale(search)}")
    )
    choose_video_scale(finder, path, PLACEHOLDER_FPS if position.time is None else fps, watcher)
    return finder


def _batch_frames(frames: Iterable[VideoFrame], finder: Finder) -> Iterator[list[VideoFrame]]:
    """Yield batches of consecutive frames of one size. An `InputError` follows the last batch."""
    batch: list[VideoFrame] = []
    try:
        for position, image in frames:
            size = image.size
            if batch and (size != batch[0][1].size or len(batch) == finder.get_batch_size(size)):
                yield batch
                batch = []
            batch.append((position, image))
    except InputError:
        yield from filter(None, [batch])
        raise
    yield from filter(None, [batch])


def _get_images(frames: list[VideoFrame]) -> list[Image.Image]:
    return [image for _, image in frames]


def _round_boxes(boxes: Boxes, class_names: Sequence[str]) -> list[Box]:
    """Convert `boxes` to the records that are printed, with rounded scores and coordinates."""
    rows = zip(boxes.labels, boxes.confidences.round(4), boxes.xyxy.round(2), strict=True)
    return [Box(class_names[label], float(score), xyxy.tolist()) for label, score, xyxy in rows]


def write_annotated_image(
    image: Image.Image, boxes: Boxes, class_names: Sequence[str], path: Path
) -> None:
    """Save `image` with `boxes` drawn on it. `.jpg` is appended unless `path` is a PNG or JPEG."""
    from ..common.drawing import draw_boxes  # its font is matplotlib's, which is slow to import

    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        path = path.with_name(f"{path.name}.jpg")
    save_annotated_image(draw_boxes(image, boxes, class_names), image, path)


@contextmanager
def open_annotated_video(
    source: Path, class_names: Sequence[str], path: Path
) -> Iterator[Callable[[Image.Image, Boxes, float], None]]:
    """Yield a function that draws boxes on a frame, and appends it at a given time to an MP4 file.

    The file at `path` is replaced only at the end, and only if it was drawn on the same `source`.
    """
    from ..common.drawing import draw_boxes

    with require_extra("video", f"{source}: this is no image, and drawing on it as a video"):
        from scratchnet.data.video.writer import VideoWriter
    if path.suffix.lower() != ".mp4":
        path = path.with_name(f"{path.name}.mp4")
    comment = f"Drawn by scratchnet on {hash_file(source)}"
    if path.exists() and comment.encode() not in read_output_header(path):
        raise InputError(f"{path}: this video would be overwritten; choose another directory")
    path.parent.mkdir(parents=True, exist_ok=True)
    read_error = None
    with replace_atomically(path) as temp_path, closing(VideoWriter(temp_path, comment)) as writer:
        try:
            yield lambda image, boxes, t: writer.write(draw_boxes(image, boxes, class_names), t)
        except InputError as error:
            if not writer.stream:
                raise
            read_error = error  # the source is truncated: keep the frames that were drawn
    if read_error:
        raise read_error


class LabelWriter:
    """Writes YOLO label files. It replaces none, since someone may have corrected them."""

    def __init__(self, mirror: OutputMirror, class_names: Sequence[str]) -> None:
        from scratchnet.data.frames.formats.yolo import find_enclosing_names

        self.mirror = mirror
        existing, description_path = find_enclosing_names(mirror.directory)
        if existing and [existing.get(i) for i in range(len(class_names))] != [*class_names]:
            raise InputError(
                f"{description_path}: it numbers the classes unlike the model, so labels in "
                f"{mirror.directory} would be misread; give a directory outside that dataset"
            )
        self.sources: dict[Path, Path] = {}  # the input that each written file is for
        class_list = "".join(f"{name}\n" for name in class_names).encode(errors="replace")
        self._save_new_file(mirror.directory / CLASS_LIST_NAME, class_list, Path(CLASS_LIST_NAME))

    def write_image_labels(self, source: Path, boxes: Boxes, size: tuple[int, int]) -> None:
        """Write the label file for the image at `source`, whose width and height are `size`."""
        from scratchnet.data.frames.formats.yolo import format_yolo_labels

        path = self.mirror.get_output_path(source).with_suffix(".txt")
        self._save_new_file(path, format_yolo_labels(boxes, size).encode(), source)

    def write_video_frame(self, video: Path, index: int, image: Image.Image, boxes: Boxes) -> None:
        """Write a frame's label file, and the frame as a JPEG, which a labeling tool needs too."""
        source = video.with_name(f"{video.name}-frames") / f"{index:06}.jpg"
        self.write_image_labels(source, boxes, image.size)
        image.save(jpeg := io.BytesIO(), "JPEG", quality=95)
        self._save_new_file(self.mirror.get_output_path(source), jpeg.getvalue(), source)

    def _save_new_file(self, path: Path, content: bytes, source: Path) -> None:
        """Write `content`. Raise `InputError` if `path` has other content or another `source`."""
        if (earlier := self.sources.setdefault(path, source)) != source:
            raise InputError(f"{source}: its labels would replace those of {earlier}; rename it")
        if not path.exists():
            save_file(path, content)
        elif path.read_bytes() != content:
            raise InputError(f"{path}: these labels would be overwritten; give another directory")
