"""Classification data sets: a `Catalog` lists the labeled images, and an `ImageSet` has pixels."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from scratchnet.data.cache import PixelFile, Pixels, get_host_memory
from scratchnet.data.classes import (
    ImageClass,
    Split,
    abridge_names,
    index_classes,
    normalize_class_key,
    parse_split_name,
    sort_classes,
)
from scratchnet.data.discovery import NON_CLASS_NAMES, Source, find_layout
from scratchnet.data.filesystem import (
    get_natural_sort_key,
    is_image,
    list_directory,
    locate_path,
    make_absolute,
    make_relative,
    walk_images,
)
from scratchnet.data.fingerprints import compute_legacy_fingerprint, is_degraded
from scratchnet.data.images import (
    decode_image,
    find_decoding_faults,
    read_in_parallel,
    resize_to_square,
)
from scratchnet.data.tables import TableRow, read_table
from scratchnet.errors import InputError

ProgressCallback = Callable[[int, int], None]  # takes the completed count and the total

# `00023_00007.ppm` or, with the class in front, `00014_00023_00007.png`.
_TRACK_AND_FRAME = re.compile(r"(?:[0-9]{5}_)?([0-9]{5})_([0-9]{5})\.\w+")
_FORMULA_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])|NaN|nan|N/A|n/a")
_LABELING_HINT = "put each class's images in a directory of its own, or list them in a labels.csv"


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    """An image: its POSIX path from the root, its class key, its split, and its camera if known."""

    path: str
    key: str
    split: Split
    camera: str = ""

    @property
    def frame_id(self) -> tuple[str, int, int] | None:
        """The class key, track and frame number of a GTSRB name such as `00023_00007.ppm`."""
        match = _TRACK_AND_FRAME.fullmatch(self.path.rpartition("/")[2])
        return (self.key, int(match[1]), int(match[2])) if match else None

    @property
    def track_id(self) -> tuple[str, int] | None:
        """The class key and track number, as each class numbers its own tracks."""
        return frame_id[:2] if (frame_id := self.frame_id) else None


@dataclass(frozen=True)
class Catalog:
    """The labeled images under `root`, and `notes` on what was skipped.

    The entries of a data set without splits are all in `train`.
    """

    root: Path
    classes: tuple[ImageClass, ...]
    entries: tuple[CatalogEntry, ...] = field(repr=False)
    notes: tuple[str, ...] = ()

    def get_split(self, name: Split) -> list[CatalogEntry]:
        """Return the entries that the data set itself puts in the split `name`."""
        return [entry for entry in self.entries if entry.split == name]


@dataclass(frozen=True, eq=False)
class ImageSet:
    """N labeled images, decoded to one size.

    Attributes:
        pixels: uint8 [N, side, side, 3], in memory or on disk.
        labels: [N] class indices.
        paths: The POSIX paths from the data set's root.
        degraded_paths: The paths for which `is_degraded` holds.
        legacy_fingerprints: The results of `compute_legacy_fingerprint` by path, where not None.
    """

    pixels: Pixels
    labels: NDArray[np.int64]
    paths: tuple[str, ...]
    degraded_paths: frozenset[str] = field(default=frozenset(), repr=False)
    legacy_fingerprints: Mapping[str, int] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, index: ArrayLike | slice) -> "ImageSet":
        """Return the images selected by an array of indices, a mask or a slice."""
        indices = np.arange(len(self))[index]  # type: ignore[index]
        paths = tuple(self.paths[i] for i in indices)
        source = self.pixels
        pixels = source.subset(indices) if isinstance(source, PixelFile) else source[indices]
        return replace(self, pixels=pixels, labels=self.labels[indices], paths=paths)


def read_catalog(path: Path) -> Catalog:
    """List the labeled images of a directory, a table or a data.yaml, without decoding them.

    Raises:
        InputError: With all the faults of the data set.
    """
    layout = find_layout(make_absolute(path))
    builder = _CatalogBuilder(layout.root, notes=list(layout.notes))
    for source in layout.sources:
        builder.add_source(source)
    keys, names = {entry.key for entry in builder.entries.values()}, layout.names
    if not keys or (len(keys) == 1 and min(keys).casefold() in NON_CLASS_NAMES):
        faults = builder.faults or [f"{path}: no labeled images; {_LABELING_HINT}"]
        raise InputError(*faults, *builder.notes)  # What was skipped is the likely cause.
    classes = sort_classes(ImageClass(key, names.get(key) or key) for key in keys)
    unnamed = [c.key for c in classes if c.key.isdigit() and c.key not in names]
    if unnamed and names and not keys <= set(map(normalize_class_key, names.values())):
        builder.faults.append(
            f"{path}: `names` has no name for class {abridge_names(unnamed)}; a list counts "
            "from 0, so add to it, or write `names: {1: stop, 2: yield}`"
        )
    if builder.faults:
        paths = dict.fromkeys(layout.root / entry.path for entry in builder.entries.values())
        raise InputError(*builder.faults, *find_decoding_faults(paths))
    entries = sorted(builder.entries.values(), key=lambda entry: get_natural_sort_key(entry.path))
    return Catalog(layout.root, classes, tuple(entries), tuple(builder.format_notes()))


def decode_images(
    catalog: Catalog,
    entries: Sequence[CatalogEntry],
    side: int,
    progress: ProgressCallback | None = None,
    on_disk: bool = False,
) -> ImageSet:
    """Decode `entries` of `catalog` at side × side. The labels index `catalog.classes`.

    With `on_disk`, the pixels go to a temporary file. `progress` is called after each image.

    Raises:
        InputError: With every unreadable image, or if the pixels don't fit in memory.
    """
    count = len(entries)
    max_count = get_host_memory() // 2 // (side * side * 3)  # half, as splitting copies the pixels
    if count > max_count and not on_disk:
        raise InputError(
            f"{catalog.root}: {count:,} images at {side}×{side} don't fit in memory; "
            f"use at most {max_count:,} images, or a smaller size"
        )
    pixels = PixelFile(count, side) if on_disk else np.empty((count, side, side, 3), np.uint8)
    faults: list[str] = []
    degraded_paths, legacy_fingerprints = set(), {}

    def read_file(path: Path) -> tuple[NDArray[np.uint8], bool, int | None]:
        decoded = decode_image(path, side)
        square = resize_to_square(decoded.image, side)
        return square, is_degraded(decoded), compute_legacy_fingerprint(path, decoded, side)

    paths = tuple(entry.path for entry in entries)
    for index, result in enumerate(read_in_parallel(read_file, (catalog.root / p for p in paths))):
        if isinstance(result, InputError):
            faults += result.faults
        else:
            pixels[index], degraded, legacy_fingerprint = result
            if degraded:
                degraded_paths.add(paths[index])
            if legacy_fingerprint is not None:
                legacy_fingerprints[paths[index]] = legacy_fingerprint
        if progress:
            progress(index + 1, count)
    if faults:
        raise InputError(*faults)
    class_indices = index_classes(catalog.classes)
    labels = np.array([class_indices[entry.key] for entry in entries], np.int64)
    return ImageSet(pixels, labels, paths, frozenset(degraded_paths), legacy_fingerprints)


@dataclass
class _CatalogBuilder:
    """Collects the entries of each source, and its faults, so that all can be reported at once."""

    root: Path
    entries: dict[tuple[str, Split], CatalogEntry] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    table_directories: set[str] = field(default_factory=set)  # where each table's images are
    duplicate_count: int = 0

    def add_source(self, source: Source) -> None:
        """Add the images of `source`, or its faults."""
        try:
            if source.table:
                self._add_table(source, source.table)
            else:
                self._add_class_directories(source)
        except InputError as error:
            self.faults += error.faults

    def format_notes(self) -> Iterator[str]:
        """Yield the notes so far, and those on duplicates, unlisted images, cameras and classes."""
        yield from self.notes
        if self.duplicate_count:
            yield f"Images listed more than once, and used once: {self.duplicate_count:,}"
        nearby_paths = {
            posixpath.join(directory, name)
            for directory in self.table_directories
            for name in walk_images(self.root / directory)
        }
        if unlisted := sorted(nearby_paths - {entry.path for entry in self.entries.values()}):
            yield f"Images excluded because no table labels them: {abridge_names(unlisted, 3)}"
        cameras = sorted({entry.camera for entry in self.entries.values()} - {""})
        if len(cameras) > 1:
            yield f"Subdirectories of the classes, treated as cameras: {abridge_names(cameras, 4)}"
        keys = sorted({entry.key for entry in self.entries.values()})
        letters = {key: "".join(filter(str.isalnum, key.casefold())) for key in keys}
        counts = Counter(letters.values())
        if similar := [key for key in keys if counts[letters[key]] > 1]:
            yield f"Classes that differ only in case or punctuation: {abridge_names(similar)}"

    def _add_class_directories(self, source: Source) -> None:
        """Add the images under each subdirectory of `source`, whose name is their class."""
        items, previous_count = list_directory(source.directory), len(self.entries)
        for directory in (Path(item) for item in items if item.is_dir()):
            key, prefix = normalize_class_key(directory.name), make_relative(directory, self.root)
            if not (names := list(walk_images(directory))):
                self.notes.append(f"Skipped {directory}: it contains no images")
            for name in names:
                camera = name.partition("/")[0] if "/" in name else ""
                entry = CatalogEntry(f"{prefix}/{name}", key, source.split or "train", camera)
                self._add_entry(entry, directory)
        if count := sum(map(is_image, items)):
            if len(self.entries) == previous_count and source.split != "test":
                raise InputError(f"{source.directory}: the images have no labels; {_LABELING_HINT}")
            note = f"Images excluded because they are unlabeled in {source.directory}: {count:,}"
            self.notes.append(note)

    def _add_table(self, source: Source, table: Path) -> None:
        """Locate the image of each row of `table`, and add the rows."""
        rows = read_table(table)
        if source.split == "test" and not any(row.label for row in rows):
            self.notes.append(f"Skipped {table}: it gives no labels")
            return
        bases = [table.parent, source.directory, self.root, table.parent / "images"]
        paths = [""] * len(rows)
        for index, row in enumerate(rows):
            try:
                if file := locate_path(row.path, bases, infer_suffix=True):
                    paths[index] = make_relative(file, self.root)
            except InputError as error:
                rows[index] = replace(row, fault=str(error))
        if rows and rows[0].path and not rows[0].fault and not any(paths):
            raise InputError(
                f"{table}:{rows[0].line}: neither `{rows[0].path}` nor any other image that it "
                "lists exists; give the paths from the table's own directory"
            )
        for row, path in zip(rows, paths, strict=True):
            self._add_row(row, path, source.split, f"{table}:{row.line}")
        if parents := {posixpath.dirname(p) for p in paths if p and not p.startswith("../")}:
            self.table_directories.add(posixpath.commonpath(parents))

    def _add_row(self, row: TableRow, path: str, split: Split | None, location: str) -> None:
        """Add `row`, or its fault. `path` is its image's, or empty, and `split` its table's."""
        key = normalize_class_key(row.label)
        directories = [name for name in path.split("/")[:-1] if normalize_class_key(name) != key]
        implied_split = split or next(filter(None, map(parse_split_name, directories)), "train")
        split = parse_split_name(row.split) if row.split else implied_split
        if row.fault:
            self.faults.append(f"{location}: {row.fault}")
        elif not row.path:
            self.faults.append(f"{location}: the row has no path; add one or remove the row")
        elif not path:
            self.faults.append(f"{location}: no image at `{row.path}`; correct or remove the row")
        elif not split:
            self.faults.append(f"{location}: `{row.split}` is not a split; use train, val or test")
        elif _FORMULA_ERROR.fullmatch(key):
            self.faults.append(f"{location}: `{key}` is a formula's error or a gap; give a label")
        elif key:
            camera = row.camera or "/".join(directories)
            self._add_entry(CatalogEntry(path, key, split, camera), location)
        elif split != "test":  # An unlabeled test image is noted with the unlisted ones.
            self.faults.append(f"{location}: `{row.path}` has no label; add one or remove the row")

    def _add_entry(self, entry: CatalogEntry, location: Path | str) -> None:
        """Add `entry`, unless it is a duplicate. A second label is a fault at `location`."""
        first = self.entries.setdefault((entry.path, entry.split), entry)
        if first.key != entry.key:
            labels = f"`{first.key}` and `{entry.key}`"
            self.faults.append(f"{location}: {entry.path} is labeled both {labels}; keep one")
        self.duplicate_count += first is not entry
