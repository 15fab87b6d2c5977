"""Discovering the layout of a detection data set: its images, their splits, and label directories.

Splits come from a data.yaml, a Darknet .data file, list files such as VOC's, or directory names.
"""

import os
import re
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from scratchnet.data import is_legacy
from scratchnet.data.classes import Split, parse_split_name
from scratchnet.data.discovery import find_split_directories, locate_splits, read_data_yaml
from scratchnet.data.filesystem import (
    find_files,
    fold_name,
    has_signature,
    is_image,
    list_files,
    list_subdirectories,
    locate_path,
    make_absolute,
    read_text,
    walk_files,
)
from scratchnet.data.frames.annotations import Diagnostics, enumerate_lines
from scratchnet.errors import InputError

IMAGE_DIRECTORIES = ("images", "jpegimages", "image", "imgs", "img", "image_2")
LABEL_DIRECTORIES = (
    *("labels", "annotations", "label", "annotation", "xml", "xmls"),
    *("json", "jsons", "label_2"),
)
CONFIG_SUFFIXES = (".yaml", ".yml", ".data")

_GTSDB_ROW = re.compile(
    r'\.[a-z]\w{1,3}"?([;,\t] ?"?-?[0-9]+(\.[0-9]+)?"?){4}[;,\t][^;,\t\r\n]+[;,\t]*\s*$',
    re.IGNORECASE | re.MULTILINE,
)
_TEXT_SUFFIXES = (".txt", ".xml", ".json")
_DECORATION = re.compile(r"(19|20)[0-9]{2}|instances|coco|obj|\.", re.IGNORECASE)
_BENCHMARK_DECORATION = re.compile(r"visdrone|-det-|ijcnn|(?<=test)-(dev|challenge)", re.IGNORECASE)
_AUXILIARY = re.compile(r"segmentation\w*|\w*visuali[sz]ation|masks?|image_3|prev_[23]", re.I)
_MAX_LIST_MEGABYTES = 256
_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")  # After a name, in VOC's list for one class.
_CONFIG_SIGNATURE = re.compile(r"\b(names|train)\s*[:=]")


@dataclass
class FrameLayout:
    """The images of a detection data set, and where they were found.

    Attributes:
        root: The directory that the frames' paths start from.
        config_file: The data.yaml or Darknet .data file, if there is one.
        images: The images to read, each with its split, or None where the data gives none.
        directories: The directories that were scanned.
        nearby_images: All images in those directories, as an ordered set.
        label_files: The label files that the user or `config_file` named, with their splits.
        listed_in: The data.yaml or list file that names an image, where one does.
    """

    root: Path
    config_file: Path | None = None
    images: list[tuple[Path, Split | None]] = field(default_factory=list)
    directories: set[Path] = field(default_factory=set)
    nearby_images: dict[Path, None] = field(default_factory=dict)
    label_files: dict[Path, Split | None] = field(default_factory=dict)
    listed_in: dict[Path, Path] = field(default_factory=dict)
    _directory_splits: dict[Path, Split | None] = field(default_factory=dict)

    def scan_directory(self, directory: Path) -> list[Path]:
        """Return the images under `directory`, and add them to `nearby_images`."""
        self.directories.add(directory)
        self.nearby_images |= dict.fromkeys(images := _find_frame_images(directory))
        return images

    def infer_split(self, path: Path) -> Split | None:
        """Return the split that the directories between the root and the file `path` name."""
        directory = path.parent
        if len(directory.parts) <= len(self.root.parts):
            return None
        if directory not in self._directory_splits:
            siblings = list_subdirectories(directory.parent)
            family = [] if is_legacy() else find_split_directories(siblings)
            splits = {sibling: split for split, sibling in family}  # as `a_train` and `a_val`
            inherited = self.infer_split(directory)
            self._directory_splits |= {
                sibling: find_split_in_names([sibling.name]) or splits.get(sibling) or inherited
                for sibling in (directory, *siblings)
            }
        return self._directory_splits[directory]


def find_frame_layout(data: Path, diagnostics: Diagnostics) -> FrameLayout:
    """Find the images of the directory, config file, list file or label file `data`."""
    path = make_absolute(data)
    if not path.exists():
        raise InputError(f"{data}: no such file or directory; check the path")
    if path.is_dir():
        path = _unwrap_directory(path)
        path = find_config_file(path) or path
    layout, suffix = FrameLayout(path if path.is_dir() else path.parent), path.suffix.lower()
    if path.is_dir():
        _add_all_images(layout, diagnostics)
    elif suffix in CONFIG_SUFFIXES:
        _add_configured_images(layout, path, diagnostics)
    elif suffix in (".json", ".xml") or (suffix in (".txt", ".csv") and is_gtsdb_file(path)):
        if layout.root.name.casefold() in LABEL_DIRECTORIES:
            layout.root = layout.root.parent
        layout.label_files[path] = find_split_in_names([path.stem])
        images = layout.scan_directory(layout.root)
        layout.images = [(image, layout.infer_split(image)) for image in images]
    elif suffix in (".txt", ".list"):
        layout.root = _get_list_root(path)
        _add_listed_images(layout, path, _get_list_split(path), diagnostics)
    else:
        raise InputError(
            f"{data}: not a data set; give a directory (unpacked), a data.yaml, a Darknet .data or "
            "list file, a COCO .json, a CVAT .xml or a GTSDB gt.txt"
        )
    return layout


def find_config_file(directory: Path) -> Path | None:
    """Return the data.yaml in `directory`, or else the only other config file there, or None."""
    files = list_files(directory, *CONFIG_SUFFIXES)
    matches = [file for file in files if file.stem.casefold() == "data"][:1]
    matches = matches or [file for file in files if _is_config_file(file)]
    if len(matches) > 1:
        names = " and ".join(file.name for file in matches)
        raise InputError(f"{directory}: {names} each describe a data set; give one of them as DATA")
    return matches[0] if matches else None


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings of a data.yaml, or of a Darknet .data file's `key = value` lines."""
    if path.suffix.lower() != ".data":
        return read_data_yaml(path)
    pairs = (line.partition("=") for _, line in enumerate_lines(read_text(path)))
    config = ((key.strip().casefold(), value.strip().strip('"')) for key, _, value in pairs)
    return {key: value for key, value in config if value}


def is_gtsdb_file(file: Path) -> bool:
    """Return whether a text `file` has rows of `file;left;top;right;bottom;class`."""
    return has_signature(file, _GTSDB_ROW)


def _is_config_file(file: Path) -> bool:
    """Return whether a YAML or .data `file` describes a data set."""
    try:
        return not {"names", "train"}.isdisjoint(read_config(file))
    except InputError:  # If it was meant as one, its fault must be reported.
        return has_signature(file, _CONFIG_SIGNATURE)


def _unwrap_directory(directory: Path) -> Path:
    """Descend into a sole subdirectory with a config file: an archive's, or Darknet's `data`."""
    subdirectories = list_subdirectories(directory)
    is_wrapper = len(subdirectories) == 1 and not list_files(directory, *CONFIG_SUFFIXES)
    return subdirectories[0] if is_wrapper and find_config_file(subdirectories[0]) else directory


def _add_configured_images(layout: FrameLayout, path: Path, diagnostics: Diagnostics) -> None:
    """Add the images and label files that the config file `path` gives for each split."""
    layout.config_file, config = path, read_config(path)
    locations = locate_splits(path, config)
    if locations.faults and path.suffix.lower() == ".data":  # Darknet runs from above its `cfg`.
        locations = locate_splits(path, config | {"path": ".."})
    diagnostics.faults += locations.faults
    diagnostics.notes += locations.notes
    for split, location in locations.paths:
        with diagnostics.collect_faults():
            if (location := make_absolute(location)).suffix.lower() == ".json":
                layout.label_files[location] = split
            elif not location.is_dir():
                _add_listed_images(layout, location, split, diagnostics)
            elif images := layout.scan_directory(location):
                layout.images += [(image, split) for image in images]
                layout.listed_in |= dict.fromkeys(images, path)
            else:
                diagnostics.notes.append(f"Skipped {location}: it contains no images")
    if layout.label_files or not (locations.paths or locations.faults):
        layout.root = make_absolute(locations.base_directory)
        _add_all_images(layout, diagnostics)


def _add_all_images(layout: FrameLayout, diagnostics: Diagnostics) -> None:
    """Add the images under the root, split by the list files there, or else by directory."""
    images = layout.scan_directory(layout.root)
    names = {image.with_suffix("") for image in images}
    lists = [
        file
        for file in find_files(layout.root, ".txt")
        if (_get_list_split(file) or _get_list_name(file) == "trainval")
        and file.parent.name.casefold() not in ("layout", "segmentation", "action", "labels")
        and file.with_suffix("") not in names
    ]
    # VOC's lists for one class repeat the plain ones, so they count only where there are none.
    plain_lists = {file for file in lists if _get_list_name(file) == file.stem.casefold()}
    directories = {file.parent for file in plain_lists}
    for file in lists:
        with diagnostics.collect_faults():
            if (file in plain_lists or file.parent not in directories) and not is_gtsdb_file(file):
                _add_listed_images(layout, file, _get_list_split(file), diagnostics)
    layout.images = [*dict.fromkeys(layout.images)]
    # What VOC's trainval.txt adds to the other lists is for training.
    listed = {image for image, split in layout.images if split}
    kept = [(image, split) for image, split in layout.images if split or image not in listed]
    layout.images = [(image, split or "train") for image, split in kept]
    listed = {image for image, _ in kept}
    layout.images += [(image, layout.infer_split(image)) for image in images if image not in listed]


def _get_list_name(file: Path) -> str:
    """Return a list's stem, without the class in a name such as VOC's `car_train.txt`."""
    stem = file.stem.casefold()
    is_voc_list = _get_list_root(file) != file.parent and not is_legacy()
    return stem.rpartition("_")[2] if is_voc_list and not find_split_in_names([stem]) else stem


def _get_list_split(file: Path) -> Split | None:
    """Return the split that the name of a list `file` gives, if any."""
    return find_split_in_names([_get_list_name(file)])


def _get_list_root(file: Path) -> Path:
    """Return the directory that a list `file` describes. VOC keeps its lists in ImageSets/Main."""
    roots = (parent.parent for parent in file.parents[:2] if parent.name.casefold() == "imagesets")
    return next(roots, file.parent)


def _add_listed_images(
    layout: FrameLayout, file: Path, split: Split | None, diagnostics: Diagnostics
) -> None:
    """Add the image on each line of `file`: a path as in Darknet, or a bare name as in VOC."""
    list_root = _get_list_root(file)
    lines = enumerate_lines(read_text(file, _MAX_LIST_MEGABYTES))
    if list_root != file.parent and all(_CLASS_FLAG.search(line) for _, line in lines):
        lines = [(number, _CLASS_FLAG.sub("", line)) for number, line in lines]
    by_name = defaultdict(list)
    if not all("/" in line or "\\" in line for _, line in lines):
        for image in layout.scan_directory(list_root):
            for name in {image.stem, image.name}:
                by_name[fold_name(name)].append(image)

    def locate_image(text: str) -> list[Path]:
        """Return the images that the line `text` may mean."""
        if matches := by_name.get(fold_name(text)):
            # KITTI numbers its test images from 0 again, and validates on `training`.
            splits = {image: layout.infer_split(image) for image in matches}
            in_split = [image for image in matches if splits[image] == split]
            return in_split or [image for image in matches if splits[image] != "test"] or matches
        path = locate_path(text, [list_root, layout.root]) or locate_path(text, [list_root.parent])
        return [make_absolute(path)] if path and path.is_file() else []

    results, faults = [locate_image(line.strip('"')) for _, line in lines], diagnostics.faults
    if lines and not any(results):
        raise InputError(
            f"{file}:{lines[0][0]}: neither `{lines[0][1]:.200}` nor any other image that it lists "
            "exists; list one image per line, by its path from the list's own directory"
        )
    for (number, line), images in zip(lines, results, strict=True):
        if len(images) == 1:
            layout.images.append((images[0], split))
            layout.listed_in[images[0]] = file
        elif images:
            faults.append(f"{file}:{number}: several images are `{line}`; give its path")
        else:
            faults.append(f"{file}:{number}: no image at `{line:.200}`; correct or remove the line")
    for directory in dict.fromkeys(images[0].parent for images in results if images):
        if layout.directories.isdisjoint((directory, *directory.parents)):
            layout.scan_directory(directory)


def find_split_in_names(names: Iterable[str]) -> Split | None:
    """Return the last split among `names` such as `valid`, `train2017` or `instances_val`."""
    if not is_legacy():
        names = (_BENCHMARK_DECORATION.sub("_", name) for name in names)
    splits = [parse_split_name(_DECORATION.sub("_", name)) for name in names]
    return next(filter(None, reversed(splits)), None)


def is_structural_directory(name: str) -> bool:
    """Return whether `name` is a role, as `images`, `labels` and `train` are, and not a camera."""
    is_split = find_split_in_names([name]) is not None
    return is_split or name.casefold() in (*IMAGE_DIRECTORIES, *LABEL_DIRECTORIES)


def _find_frame_images(directory: Path) -> list[Path]:
    """Return the images under `directory`, without masks and auxiliary views."""

    def is_frame_image(item: os.DirEntry[str]) -> bool:
        return not item.name.lower().endswith(_TEXT_SUFFIXES) and is_image(item)

    images = [directory / name for name in walk_files(directory, is_frame_image)]
    is_auxiliary = cache(lambda parent: _is_auxiliary(parent, directory))
    return [image for image in images if not is_auxiliary(image.parent)]


def _is_auxiliary(directory: Path, root: Path) -> bool:
    """Return whether `directory` holds masks or other views of the images in a sibling."""
    if directory == root or is_legacy() or not _AUXILIARY.fullmatch(directory.name):
        return False
    return bool(_list_named_subdirectories(directory.parent, IMAGE_DIRECTORIES))


def _list_named_subdirectories(parent: Path, names: Collection[str]) -> list[Path]:
    """Return the subdirectories of `parent` whose case-folded name is one of `names`."""
    return [path for path in list_subdirectories(parent) if path.name.casefold() in names]


def find_label_directories(directories: Iterable[Path], root: Path) -> dict[Path, list[Path]]:
    """Return, for each of the image `directories`, where its labels may be, the likeliest first."""
    # A thousand videos' directories may share a parent.
    list_label_directories = cache(partial(_list_named_subdirectories, names=LABEL_DIRECTORIES))

    def iterate_candidates(directory: Path) -> Iterator[Path]:
        """Yield the directories that may have the labels of the images in `directory`."""
        for level in (directory, *directory.parents):
            is_below_root = level == directory != root and level.is_relative_to(root)
            if level.name.casefold() in IMAGE_DIRECTORIES or is_below_root:
                siblings = list_label_directories(level.parent)
                tail = directory.relative_to(level)
                yield from filter(Path.is_dir, (sibling / tail for sibling in siblings))
        if directory.name == "image_2":  # KITTI's two archives may be unpacked side by side.
            archive = directory.parent.parent.parent / "data_object_label_2"
            yield from filter(Path.is_dir, [archive / directory.parent.name / "label_2"])
        yield directory
        yield from list_label_directories(directory)

    return {directory: [*iterate_candidates(directory)] for directory in dict.fromkeys(directories)}


class LabelDirectories:
    """The directories that may hold the label files of `images`, each listed once."""

    def __init__(self, images: Collection[Path], root: Path) -> None:
        self._images = defaultdict(list)
        for image in images:
            self._images[image.parent].append(image)
        self._candidates = find_label_directories(self._images, root)
        directories = dict.fromkeys(chain.from_iterable(self._candidates.values()))
        self._files = {path: list_files(path, *_TEXT_SUFFIXES) for path in directories}

    def filter_files(self, suffix: str) -> dict[Path, list[Path]]:
        """Return each directory's files that have `suffix`."""
        return {
            directory: [file for file in files if file.suffix.lower() == suffix]
            for directory, files in self._files.items()
        }

    def pair_files(self, files: Mapping[Path, list[Path]]) -> dict[Path, Path]:
        """Pair each image with the nearest of `files`, by directory, that has its stem or name."""
        by_stem = {
            directory: {fold_name(file.stem): file for file in listed}
            for directory, listed in files.items()
        }
        pairs = {}
        for directory, images in self._images.items():
            nearby = ChainMap(*(by_stem.get(other, {}) for other in self._candidates[directory]))
            for image in images if nearby else ():
                if file := nearby.get(fold_name(image.stem)) or nearby.get(fold_name(image.name)):
                    pairs[image] = file
        return pairs
