"""Detecting the label format of a detection data set, and reading it with that format's parser.

The formats are YOLO, COCO, labelme, Pascal VOC, CVAT, KITTI, VisDrone and GTSDB.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from scratchnet.data import is_legacy
from scratchnet.data.classes import Split
from scratchnet.data.filesystem import find_files, has_signature
from scratchnet.data.frames.annotations import (
    Diagnostics,
    ImageAnnotations,
    ParsedLabels,
    collect_classes,
    create_entries,
)
from scratchnet.data.frames.discovery import (
    FrameLayout,
    LabelDirectories,
    find_label_directories,
    find_split_in_names,
)
from scratchnet.data.frames.formats.coco_labelme import (
    LABELME_SIGNATURE,
    load_coco_documents,
    pair_labelme_files,
    read_coco,
    read_labelme_file,
)
from scratchnet.data.frames.formats.kitti_visdrone_gtsdb import (
    KITTI_SIGNATURE,
    VISDRONE_CLASSES,
    VISDRONE_SIGNATURE,
    load_gtsdb_documents,
    read_gtsdb,
    read_kitti_file,
    read_visdrone_file,
)
from scratchnet.data.frames.formats.voc_cvat import load_cvat_documents, read_cvat, read_voc_file
from scratchnet.data.frames.formats.yolo import read_yolo

_SAMPLE_COUNT = 8  # of a directory's non-empty files, which decide its format
_LEGACY_FORMATS = ("COCO", "YOLO", "Pascal VOC")
_TEXT_SIGNATURES = {"KITTI": KITTI_SIGNATURE, "VisDrone": VISDRONE_SIGNATURE}
# YOLO is absent, as its files can't be parsed independently.
_FILE_READERS: dict[str, Callable[[ImageAnnotations, Diagnostics], None]] = {
    "Pascal VOC": read_voc_file,
    "labelme": read_labelme_file,
    "KITTI": read_kitti_file,
    "VisDrone": read_visdrone_file,
}
_MAX_INCIDENTAL_MISSING = 10  # Up to this many may be most of a small split by chance.
_OTHER_STEMS = re.compile(
    r"readme|licen[cs]e|(classes|labels|names|([0-9]+_)?(train|val|valid|test|trainval))$", re.I
)


class _Candidate(NamedTuple):
    """A format that labels `image_count` images. `faults` count only if it is selected."""

    name: str
    image_count: int
    read: Callable[[Diagnostics], ParsedLabels]
    faults: list[str]


def read_labels(layout: FrameLayout, diagnostics: Diagnostics) -> tuple[str, ParsedLabels]:
    """Return the name and the labels of the format that was named, or that labels most images."""
    search, images = _LabelSearch(layout), dict(layout.images)
    candidates = [*search.find_per_image_candidates()]
    if layout.label_files:
        candidates = [*search.find_document_candidates(), *candidates]
        selected = candidates[0]
    elif layout.config_file and candidates[0].image_count:
        selected = candidates[0]  # A data.yaml describes YOLO labels, if there are any.
    else:
        first, *others = search.find_document_candidates()
        candidates = [first, *candidates, *others]  # in the order that breaks a tie
        candidates = [c for c in candidates if c.name in _LEGACY_FORMATS or not is_legacy()]
        selected = max(candidates, key=lambda c: c.image_count)
        if not selected.image_count:  # A file that could not be loaded is then the cause.
            selected = next((c for c in candidates if c.faults), selected)
    diagnostics.notes += [
        f"Read as {selected.name}, skipping {name} labels for {count:,} images"
        for name, count, *_ in candidates
        if count and name != selected.name
    ]
    diagnostics.faults += selected.faults
    labels = selected.read(diagnostics)
    if selected.name in search.pairs and selected.image_count:
        labels.images.extend(search.validate_pairs(selected.name, diagnostics))
    elif not selected.image_count and not selected.faults:
        diagnostics.notes += search.describe_unread_files()
    labeled = {entry.image for entry in labels.images}
    directories = {image.parent for image in (labeled if layout.label_files else images)}
    diagnostics.events["unlabelled"] += [
        image for image in images if image not in labeled and image.parent in directories
    ]
    return selected.name, labels


class _LabelSearch:
    """Finds the label files of `layout` in every format.

    `pairs` has, for each format with a file for each image, those files by image.
    """

    def __init__(self, layout: FrameLayout) -> None:
        self.layout = layout
        directories = LabelDirectories(layout.nearby_images, layout.root)
        text_files, json_files = directories.filter_files(".txt"), directories.filter_files(".json")
        text_formats = {path: _detect_text_format(files) for path, files in text_files.items()}
        # A directory of empty files is in the format of the others.
        default = next(filter(None, text_formats.values()), "YOLO")
        files_by_format = {
            name: {d: text_files[d] for d in text_files if (text_formats[d] or default) == name}
            for name in ("YOLO", *_TEXT_SIGNATURES)
        }
        files_by_format["Pascal VOC"] = directories.filter_files(".xml")
        files_by_format["labelme"] = {
            directory: files
            for directory, files in json_files.items()
            if any(has_signature(file, LABELME_SIGNATURE) for file in _sample_files(files))
        }
        self.pairs = {name: directories.pair_files(f) for name, f in files_by_format.items()}
        self._labelme_diagnostics = Diagnostics()
        if not (layout.label_files or (layout.config_file and self.pairs["YOLO"])):
            by_path = pair_labelme_files(self._find_files(".json"), self._labelme_diagnostics)
            self.pairs["labelme"] = by_path | self.pairs["labelme"]

    @cached_property
    def _all_files(self) -> list[Path]:
        """Every file under the root whose suffix a label format uses."""
        return find_files(self.layout.root, ".json", ".xml", ".txt", ".csv")

    def find_per_image_candidates(self) -> Iterator[_Candidate]:
        """Yield every format with a file for each image, YOLO first."""
        images = dict(self.layout.images)
        for name in ("YOLO", *_FILE_READERS):
            faults = self._labelme_diagnostics.faults if name == "labelme" else []
            count = len(self.pairs[name].keys() & images)
            yield _Candidate(name, count, partial(self._read_paired_files, name), faults)

    def find_document_candidates(self) -> Iterator[_Candidate]:
        """Yield the formats with one file for many images: all, or those of the named files."""
        layout, is_explicit = self.layout, bool(self.layout.label_files)
        if (files := self._find_files(".json")) or not is_explicit:
            coco = load_coco_documents(files, log := Diagnostics(), is_explicit=is_explicit)
            count = sum(len(document.images) for document in coco)
            yield _Candidate("COCO", count, partial(read_coco, layout, coco), log.faults)
        if files := self._find_files(".xml"):
            cvat = load_cvat_documents(layout, files, log := Diagnostics())
            count = sum(len(document.images or document.frames) for document in cvat)
            yield _Candidate("CVAT", count, partial(read_cvat, layout, cvat), log.faults)
        if files := self._find_files(".txt", ".csv"):
            gtsdb = load_gtsdb_documents(files, log := Diagnostics(), is_explicit=is_explicit)
            count = sum(len(document.rows) for document in gtsdb)
            yield _Candidate("GTSDB", count, partial(read_gtsdb, layout, gtsdb), log.faults)

    def describe_unread_files(self) -> list[str]:
        """Return a note on the first file that may hold labels in a format that is not read."""
        files = filter(_is_label_file, self._find_files(".json", ".xml", ".csv"))
        cause = "it is in no format that is read, or has no image"
        return [f"Skipped {file}: {cause}" for file in islice(files, 1)]

    def validate_pairs(self, name: str, diagnostics: Diagnostics) -> Iterator[ImageAnnotations]:
        """Report the shared, orphaned and missing files of format `name`. Yield backgrounds."""
        layout, files, images = self.layout, self.pairs[name], dict(self.layout.images)
        images_by_file: dict[Path, Path] = {}
        for image, file in files.items():
            if (first := images_by_file.setdefault(file, image)) != image:
                fault = f"{file}: it matches both {first} and {image}; rename one of them"
                diagnostics.faults.append(fault)
        suffix = next(iter(images_by_file)).suffix.lower()
        directories = set().union(*find_label_directories(layout.directories, layout.root).values())
        unpaired = {file for path in directories for file in find_files(path, suffix)}
        unpaired -= {file for others in self.pairs.values() for file in others.values()}
        diagnostics.events["orphaned"] += sorted(filter(_is_label_file, unpaired))
        diagnostics.events["unlisted"] += [image for image in files if image not in images]
        if not is_legacy():
            yield from self._find_backgrounds(name, diagnostics)

    def _find_backgrounds(self, name: str, diagnostics: Diagnostics) -> Iterator[ImageAnnotations]:
        """Yield the listed images without a label file in any format, unless they are too many."""
        layout, pairs = self.layout, self.pairs
        labeled_counts = defaultdict[Split | None, int](int)
        missing = defaultdict[Split | None, list[Path]](list)
        for image, split in dict.fromkeys(layout.images):
            if image in pairs[name]:
                labeled_counts[split] += image in layout.listed_in
            elif image in layout.listed_in and all(image not in p for p in pairs.values()):
                missing[split].append(image)
        if not labeled_counts["test"]:  # Benchmarks withhold the labels of their test images.
            missing.pop("test", None)
        is_mostly_missing = sum(map(len, missing.values())) > sum(labeled_counts.values())
        for split, images in missing.items():
            count = labeled_counts[split]
            is_systematic = is_mostly_missing or not count or len(images) > _MAX_INCIDENTAL_MISSING
            if len(images) > count and is_systematic:
                diagnostics.faults.append(
                    f"{layout.listed_in[images[0]]}: {len(images):,} of its "
                    f"{len(images) + count:,} {split or 'listed'} images have no label file, such "
                    f"as {images[0]}; add the labels, or an empty file for each background"
                )
            else:
                diagnostics.events["implicit_backgrounds"] += images
                yield from (ImageAnnotations(p, split, layout.listed_in[p]) for p in images)

    def _read_paired_files(self, name: str, diagnostics: Diagnostics) -> ParsedLabels:
        """Read each image's label file in the format `name`.

        YOLO and VisDrone number their classes. The others' are in the order of their names.
        """
        if name == "YOLO":
            return read_yolo(self.layout, self.pairs[name], diagnostics)
        entries = create_entries(self.layout.images, self.pairs[name])
        for entry in entries:
            with diagnostics.collect_faults():
                _FILE_READERS[name](entry, diagnostics)
        classes = [*VISDRONE_CLASSES] if name == "VisDrone" else collect_classes(entries)
        return ParsedLabels(entries, classes)

    def _find_files(self, *suffixes: str) -> Mapping[Path, Split | None]:
        """Return the named files, or else those under the root that no image is paired with."""
        layout = self.layout
        if layout.label_files:
            return {f: s for f, s in layout.label_files.items() if f.suffix.lower() in suffixes}
        paired = {file for files in self.pairs.values() for file in files.values()}
        return {
            file: find_split_in_names([file.stem]) or layout.infer_split(file)
            for file in self._all_files
            if file.suffix.lower() in suffixes and file not in paired
        }


def _sample_files(files: list[Path]) -> list[Path]:
    """Return the first few of `files` that are readable, non-empty label files."""
    label_files = (file for file in files if _is_label_file(file) and os.access(file, os.R_OK))
    return [*islice((file for file in label_files if file.stat().st_size > 4), _SAMPLE_COUNT)]


def _detect_text_format(files: list[Path]) -> str | None:
    """Return the format of a directory's label `files`, or None if they are all empty."""
    samples = _sample_files(files)
    for name, signature in _TEXT_SIGNATURES.items():
        if any(has_signature(file, signature) for file in samples):
            return name
    return "YOLO" if samples else None


def _is_label_file(file: Path) -> bool:
    """Return whether `file` may hold labels, and is not a README, a list or a calibration."""
    directories = {name.casefold() for name in file.parts[-3:-1]}
    return not _OTHER_STEMS.match(file.stem) and directories.isdisjoint(("imagesets", "calib"))
