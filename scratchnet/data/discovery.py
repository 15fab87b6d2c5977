"""Discovering the layout of a classification data set: where each split is, and what labels it.

The layouts are a directory for each class (torchvision's ImageFolder), CSV tables, a data.yaml, and
GTSRB's archives. Detection data sets share the data.yaml reader and the split directories.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from scratchnet.data.classes import (
    Split,
    get_split_names,
    normalize_class_key,
    parse_split_name,
    tokenize_name,
)
from scratchnet.data.filesystem import (
    has_signature,
    is_image,
    list_directory,
    locate_path,
    read_text,
    walk_images,
)
from scratchnet.data.tables import IMAGE_NAME, TABLE_SUFFIXES, find_table_fault, read_table
from scratchnet.errors import InputError

NON_CLASS_NAMES = ("images", "unknown", "unlabelled", "unlabeled")

_LABEL_TABLE_STEM = re.compile("labels|annotations|gt", re.IGNORECASE)
_DATA_YAML_NAMES = "data.yaml", "data.yml"
_MAX_YAML_MEGABYTES = 1
_YAML_NULLS = ("", "~", "null", "None")


@dataclass(frozen=True)
class Source:
    """The images that `table` lists or, without one, those in the subdirectories of `directory`."""

    split: Split | None
    directory: Path
    table: Path | None = None


@dataclass(frozen=True)
class Layout:
    """The sources under `root`, with notes on what was skipped and display names by class key."""

    root: Path
    sources: Sequence[Source]
    notes: Sequence[str] = ()
    names: dict[str, str] = field(default_factory=dict)


class SplitLocations(NamedTuple):
    """The directories and files that a data.yaml gives for each split, and their `base_directory`.

    A missing test split is one of the `notes`, and any other missing path one of the `faults`.
    """

    base_directory: Path
    paths: list[tuple[Split, Path]]
    notes: list[str]
    faults: list[str]


class _Contents(NamedTuple):
    """A directory's subdirectories that contain images, its tables, and whether it has images."""

    subdirectories: list[Path]
    tables: list[Path]
    has_images: bool


def find_layout(path: Path) -> Layout:
    """Return the layout of the directory, table or data.yaml at the absolute `path`."""
    suffix = path.suffix.lower()
    if path.is_dir():
        files = [Path(i) for i in list_directory(path) if i.name.lower() in _DATA_YAML_NAMES]
        return _read_yaml_layout(files[0]) if files else _find_directory_layout(path)
    if not path.exists():
        raise InputError(f"{path}: no such file or directory; check the path")
    if suffix in (".yaml", ".yml"):
        return _read_yaml_layout(path)
    if suffix in (*TABLE_SUFFIXES, ".txt"):
        return Layout(path.parent, [Source(parse_split_name(path.stem), path.parent, path)])
    raise InputError(f"{path}: not a data set; give a directory (unpacked), a CSV or a data.yaml")


def _find_directory_layout(directory: Path) -> Layout:
    """Infer the layout of a `directory` that has no data.yaml."""
    if gtsrb_layout := _find_gtsrb_layout(directory):
        return gtsrb_layout
    subdirectories, tables, has_images = contents = _list_contents(directory)
    _check_label_tables(tables)
    sources = _find_split_sources(directory, subdirectories, tables)
    if not sources:
        split = parse_split_name(directory.name) if has_images else None
        sources = [_find_source(split, directory)]
        is_wrapper = len(subdirectories) == 1 and not has_images  # as unpacking often adds
        if is_wrapper and not _is_class_directory(subdirectories[0]) and not sources[0].table:
            return _find_directory_layout(subdirectories[0])
    return Layout(directory, sources, _describe_skipped(directory, contents, sources))


def _find_source(split: Split | None, directory: Path) -> Source:
    """Return how `directory` labels its images: by a table in or beside it, or by subdirectory."""
    subdirectories, tables, has_images = _list_contents(directory)
    _check_label_tables(tables)
    if split and len(subdirectories) == 1 and not (tables or has_images):
        nested = subdirectories[0]
        if nested.name.casefold() in (directory.name.casefold(), *NON_CLASS_NAMES):
            return _find_source(split, nested)  # such as `test/images`
    candidates = _filter_label_tables(tables)
    if len(subdirectories) < 2:  # Beside class directories, other tables are likely results.
        candidates += [*tables, directory.parent / f"{directory.name}.csv"]
    return Source(split, directory, next((t for t in candidates if not find_table_fault(t)), None))


def _check_label_tables(tables: list[Path]) -> None:
    """Raise InputError if a table that is named like labels and lists images is unreadable.

    If it were skipped, camera directories could be mistaken for classes.
    """
    for table in tables:
        split = parse_split_name(table.stem)
        has_generic_name = not tokenize_name(table.stem) and _LABEL_TABLE_STEM.search(table.stem)
        # A test split may withhold its labels.
        if (split or has_generic_name) and has_signature(table, IMAGE_NAME) and split != "test":
            read_table(table)


def _find_split_sources(root: Path, directories: list[Path], tables: list[Path]) -> list[Source]:
    """Return a source for each table or directory named for a split. A table takes precedence."""
    pairs = find_split_directories(directories)
    directory_by_split = dict(pairs)
    sources = [
        Source(split, directory_by_split.get(split, root), table)
        for table in tables
        if (split := parse_split_name(table.stem)) and not find_table_fault(table)
    ]
    if not sources and all(_is_class_directory(directory) for _, directory in pairs):
        if shared := [t for t in _filter_label_tables(tables) if not find_table_fault(t)]:
            return [Source(None, directory_by_split.get("train", root), shared[0])]
        if len(pairs) == 1 < len(directories) and "test" not in directory_by_split:
            return []  # `train` beside `bus` is a class, and so is `valid` beside `invalid`.
    table_splits = {source.split for source in sources}
    return sources + [_find_source(*pair) for pair in pairs if pair[0] not in table_splits]


def find_split_directories(directories: list[Path]) -> list[tuple[Split, Path]]:
    """Return the `directories` that are named for a split, each after its split.

    Without plain names such as `train`, these are the ones whose names differ only in the split,
    such as `seg_train` and `seg_test`.
    """
    split_names = get_split_names()
    families: dict[tuple[str, ...], list[tuple[Split, Path]]] = {}
    for directory in directories:
        words = tokenize_name(directory.name)
        if len(splits := [split_names[word] for word in words if word in split_names]) == 1:
            other_words = tuple(word for word in words if word not in split_names)
            families.setdefault(other_words, []).append((splits[0], directory))
    return families.get(()) or next((f for f in families.values() if len(dict(f)) > 1), [])


def _describe_skipped(directory: Path, contents: _Contents, sources: list[Source]) -> list[str]:
    """Return a note on each part of the `contents` of `directory` that `sources` don't use."""
    notes = [
        f"Skipped {find_table_fault(table) or f'{table}: to use it, give it as the data'}"
        for table in contents.tables
        if all(table != source.table for source in sources)
    ]
    if all(source.directory != directory for source in sources):
        used = [path for _, path in find_split_directories(contents.subdirectories)]
        unused = [path for path in contents.subdirectories if path not in used]
        notes += [f"Skipped {path}: it is not named train, val or test" for path in unused]
        if contents.has_images:
            notes.append(f"Skipped the images directly in {directory}: they are in no split")
    return notes


def _find_gtsrb_layout(directory: Path) -> Layout | None:
    """Find GTSRB's official archives, unpacked together or apart, from any level of them."""
    for level in (directory, *directory.parents[:2]):
        is_archive = level.name in ("Final_Training", "Final_Test")
        if is_archive and directory.name in (level.name, "Images"):
            directory = level.parent
    roots = [directory, directory / "GTSRB", *sorted(directory.glob("GTSRB_Final_*/GTSRB"))]
    trains = [*(root / "Final_Training/Images" for root in roots), directory / "GTSRB/Training"]
    tests = [root / "Final_Test/Images" for root in roots]
    train, test = (next(filter(Path.is_dir, paths), None) for paths in (trains, tests))
    sources = [Source("train", train)] if train else []
    if test:
        parents = (test, *test.parents[:3], directory, directory / "GTSRB_Final_Test_GT")
        tables = (parent / "GT-final_test.csv" for parent in parents)
        sources.append(Source("test", test, next(filter(Path.is_file, tables), None)))
    if not sources:
        return None
    return Layout(Path(os.path.commonpath([s.directory.parents[1] for s in sources])), sources)


def _list_contents(directory: Path) -> _Contents:
    """Sort the entries of `directory` into image subdirectories, tables and image files."""
    items = list_directory(directory)
    subdirectories = [Path(i) for i in items if i.is_dir() and any(walk_images(Path(i)))]
    tables = [Path(item) for item in items if item.name.lower().endswith(TABLE_SUFFIXES)]
    return _Contents(subdirectories, tables, any(map(is_image, items)))


def _is_class_directory(directory: Path) -> bool:
    """Return whether `directory` has images, but no label table or classes of its own."""
    subdirectories, tables, has_images = _list_contents(directory)
    return has_images and len(subdirectories) < 2 and all(map(find_table_fault, tables))


def _filter_label_tables(tables: list[Path]) -> list[Path]:
    """Return the `tables` with a generic name, such as `labels.csv` or `annotations.csv`."""
    return [table for table in tables if not tokenize_name(table.stem)]


def _read_yaml_layout(path: Path) -> Layout:
    """Return the layout that the data.yaml at `path` describes."""
    config = read_data_yaml(path)
    root, paths, notes, faults = locate_splits(path, config)
    if faults:
        raise InputError(*faults)
    sources = [_find_source(s, p) if p.is_dir() else Source(s, p.parent, p) for s, p in paths]
    layout = Layout(path.parent, sources, notes) if paths else _find_directory_layout(root)
    return replace(layout, names=parse_class_names(path, config.get("names", [])))


def read_data_yaml(path: Path) -> dict[str, Any]:
    """Return the non-null settings of a data.yaml by case-folded key, with scalars as strings."""
    try:
        # This loader leaves every value as text, so a class called `no` or `010` stays that.
        config = yaml.load(read_text(path, _MAX_YAML_MEGABYTES), yaml.BaseLoader)
    except RecursionError as error:
        raise InputError(f"{path}: its lists are nested too deeply; flatten them") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}:{mark.line + 1}" if mark else path
        problem = getattr(error, "problem", "a character that is not allowed")
        raise InputError(f"{location}: not valid YAML ({problem}); correct it") from error
    if not isinstance(config, dict):
        raise InputError(f"{path}: no settings found; write lines such as `train: images/train`")
    _check_alias_expansion(path, config)
    return {key.casefold(): value for key, value in config.items() if value not in _YAML_NULLS}


def _check_alias_expansion(path: Path, config: dict[str, Any]) -> None:
    """Raise InputError if nested YAML aliases expand beyond the size limit (billion laughs)."""
    pending: list[Any] = [config]
    size, limit = 0, _MAX_YAML_MEGABYTES
    while pending:
        if (size := size + len(value := pending.pop())) > limit * 2**20:
            raise InputError(f"{path}: its aliases expand to over {limit} MB; remove them")
        if not isinstance(value, str):
            pending += value.values() if isinstance(value, dict) else value


def locate_splits(path: Path, config: dict[str, Any]) -> SplitLocations:
    """Find each split of the `config` read from `path`, whose paths may be another machine's."""
    base_directory = locate_path(str(config.get("path", ".")), [path.parent]) or path.parent
    locations = SplitLocations(base_directory, [], [], [])
    for key, value in config.items():
        if not (split := parse_split_name(key)):
            continue
        for text in value if isinstance(value, list) else [value]:
            if location := locate_path(str(text), [path.parent, base_directory]):
                locations.paths.append((split, location))
            else:
                # Exporters name a test directory even when they write none.
                messages = locations.notes if split == "test" else locations.faults
                messages.append(f"{path}: `{key}: {text}` does not exist; correct or remove it")
    return locations


def parse_class_names(path: Path, names: object) -> dict[str, str]:
    """Return display names by class key, from the list or mapping `names` of the file at `path`."""
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise InputError(f"{path}: `names` is not a list of names; write `names: [stop, yield]`")
    return {normalize_class_key(str(key)): name for key, name in names.items()}
