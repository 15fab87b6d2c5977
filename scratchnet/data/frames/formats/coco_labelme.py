"""The JSON label formats, COCO and labelme.

COCO has one file for many images, and links boxes to them by id. labelme has a file for each image,
with a list of labeled shapes. Both are in pixels.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scratchnet.data import is_legacy
from scratchnet.data.classes import ImageClass, Split, normalize_class_key
from scratchnet.data.filesystem import has_signature, locate_path, make_absolute, read_text
from scratchnet.data.frames.annotations import (
    MAX_DOCUMENT_MEGABYTES,
    Annotation,
    Corners,
    Diagnostics,
    ImageAnnotations,
    ImageIndex,
    ParsedLabels,
    compute_bounding_box,
    compute_ellipse_bounds,
    compute_rotated_bounds,
    merge_entries,
    merge_parts,
    parse_number,
    parse_size,
)
from scratchnet.data.frames.discovery import FrameLayout
from scratchnet.errors import InputError

LABELME_SIGNATURE = re.compile(r'"(shapes|imageData)"\s*:')

_SECTIONS = ("images", "annotations", "categories")
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_MAX_LABELME_MEGABYTES = 256  # A file may embed its image.
_BOX_TYPES = ("rectangle", "mask")  # A mask's points are its bounds.
_ROTATED_TYPES = ("oriented_rectangle", "rotation")  # The second is X-AnyLabeling's.
_OPEN_TYPES = ("point", "points", "line", "linestrip")

Record = dict[str, Any]  # a JSON object


class CocoDocument(NamedTuple):
    """The three sections of a COCO `file`, and the split that its name or directory gives."""

    file: Path
    split: Split | None
    images: list[Record]
    annotations: list[Record]
    categories: list[Record]


def load_coco_documents(
    files: Mapping[Path, Split | None], diagnostics: Diagnostics, *, is_explicit: bool
) -> list[CocoDocument]:
    """Load the COCO files among `files`. If `is_explicit`, the user named them, so all must be."""
    documents = []
    for file, split in files.items():
        if is_explicit or not file.name.startswith(_OTHER_TASKS):
            with diagnostics.collect_faults():
                text = read_text(file, MAX_DOCUMENT_MEGABYTES)
                if is_explicit or '"file_name"' in text or not text:  # as a failed export is
                    documents.append(CocoDocument(file, split, *_parse_sections(file, text)))
    return documents


def read_coco(
    layout: FrameLayout, documents: list[CocoDocument], diagnostics: Diagnostics
) -> ParsedLabels:
    """Read every image that `documents` list. The classes are in the order of their ids."""
    index, entries = ImageIndex(layout.root, layout.images), list[ImageAnnotations]()
    classes: dict[str, ImageClass] = {}
    for document in documents:
        if document.split == "test" and not document.annotations:
            diagnostics.notes.append(f"Skipped {document.file}: it gives no boxes")
            continue
        with diagnostics.collect_faults():
            categories = _read_categories(document)
            classes |= {image_class.key: image_class for image_class in categories.values()}
            images = _read_images(document, index, diagnostics)
            _read_annotations(document, images, categories, diagnostics)
            entries += filter(None, images.values())
    return ParsedLabels(merge_entries(entries, diagnostics), [*classes.values()])


def _parse_sections(file: Path, text: str) -> Iterator[list[Record]]:
    """Yield the images, the annotations and the categories in `text`, a COCO `file`."""

    def drop_segmentation(record: Record) -> Record:  # It would take most of the memory.
        if isinstance(record.pop("segmentation", None), dict):
            record.pop("attributes", None)  # A mask's `bbox` already includes any rotation.
        return record

    content = _parse_json(file, text, drop_segmentation)
    for section in _SECTIONS:
        records = content.get(section) if isinstance(content, dict) else None
        if not isinstance(records, list) or not all(isinstance(r, dict) for r in records):
            raise InputError(f"{file}: no list of `{section}`; export it as COCO, or remove it")
        yield records


def _get_id(record: Record, name: str = "id") -> str:
    """Return the field `name` of `record` in one spelling, so that 7, "7" and 7.0 are equal."""
    return normalize_class_key(str(record.get(name)))


def _read_categories(document: CocoDocument) -> dict[str, ImageClass]:
    """Return the class of each category id, in the order of the ids."""
    used_ids = {_get_id(annotation, "category_id") for annotation in document.annotations}
    parents = {str(category.get("supercategory")) for category in document.categories}
    categories: dict[str, ImageClass] = {}
    for category in sorted(document.categories, key=lambda c: (len(_get_id(c)), _get_id(c))):
        number = _get_id(category)
        if category.get("name") is None or not (name := str(category["name"]).strip()):
            raise InputError(f"{document.file}: category {number} has no name; give it one")
        # Roboflow lists the project itself, as the parent of the real classes.
        if number not in used_ids and name in parents and category.get("supercategory") == "none":
            continue
        if categories.setdefault(number, ImageClass(name, name)).name != name:
            raise InputError(f"{document.file}: two categories have the id {number}; renumber one")
    return categories


def _read_images(
    document: CocoDocument, index: ImageIndex, diagnostics: Diagnostics
) -> dict[str, ImageAnnotations | None]:
    """Return an entry for each image id, or None where the image has a fault."""
    images: dict[str, ImageAnnotations | None] = {}
    names = [str(record.get("file_name")) for record in document.images]
    matches = index.find_all(names, document.file, document.split)
    for record, name, candidates in zip(document.images, names, matches, strict=True):
        with diagnostics.collect_faults(f"{document.file}: image {(image_id := _get_id(record))}"):
            if image_id in images:
                raise InputError("another image has the same id; renumber one")
            images[image_id] = None
            entry = index.create_entry(name, candidates, document.file, document.split)
            entry.stated_size = parse_size(record.get("width"), record.get("height"))
            images[image_id] = entry
    return images


def _read_annotations(
    document: CocoDocument,
    images: dict[str, ImageAnnotations | None],
    categories: dict[str, ImageClass],
    diagnostics: Diagnostics,
) -> None:
    """Append each annotation of `document` to the entry in `images` that has its image id."""
    for ordinal, record in enumerate(document.annotations, 1):
        image_id, category_id = _get_id(record, "image_id"), _get_id(record, "category_id")
        location = f"{document.file}: annotation {record.get('id', ordinal)}"
        if entry := images.get(image_id):
            location += f" of {entry.image.name}"
        with diagnostics.collect_faults(location):
            if image_id not in images:
                raise InputError(f"no image has the id {image_id}; correct or remove the box")
            if category_id not in categories:
                raise InputError(f"no category has the id {category_id}; add it or correct the box")
            xyxy = _parse_bbox(record.get("bbox"))
            if degrees := _get_rotation(record):
                xyxy = compute_rotated_bounds(xyxy, math.radians(degrees))
                diagnostics.events["rotated"].append(document.file)
            if entry:
                key, is_crowd = categories[category_id].key, record.get("iscrowd") in (1, "1")
                annotation = Annotation(location, key, xyxy, is_crowd, _get_area(record))
                entry.annotations.append(annotation)


def _parse_bbox(bbox: object) -> Corners:
    """Convert COCO's [left, top, width, height] to corners."""
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise InputError(
            "its `bbox` is not four numbers; write [left, top, width, height], and any rotation "
            "in degrees as `attributes.rotation`"
        )
    left, top, width, height = map(parse_number, bbox)
    return left, top, left + width, top + height


def _get_rotation(record: Record) -> float:
    """Return the degrees by which CVAT rotates `bbox` about its center."""
    if is_legacy():
        return 0
    for name in ("rotation", "angle"):
        if isinstance(value := record.get(name), int | float) and value:
            raise InputError(
                f"its `{name}` has no standard unit or pivot; write degrees about the center as "
                "`attributes.rotation`, or remove it if `bbox` already bounds the object"
            )
    attributes = record.get("attributes")
    return parse_number(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0


def _get_area(record: Record) -> float:
    """Return `area`, or NaN where it is absent or a placeholder such as 0."""
    try:
        area = parse_number(record.get("area"))
    except InputError:
        return math.nan
    return area if area > 0 else math.nan


def pair_labelme_files(files: Iterable[Path], diagnostics: Diagnostics) -> dict[Path, Path]:
    """Return the labelme files among `files`, by the image that each one's `imagePath` names."""
    pairs: dict[Path, Path] = {}
    for file in files:
        with diagnostics.collect_faults():
            if has_signature(file, LABELME_SIGNATURE):
                image = locate_path(str(_load_labelme_record(file).get("imagePath")), [file.parent])
                pairs |= {make_absolute(image): file} if image else {}
    return pairs


def _load_labelme_record(file: Path) -> Record:
    """Return the JSON object of a labelme `file`. A blank file has no shapes."""
    text = read_text(file, _MAX_LABELME_MEGABYTES)
    record = _parse_json(file, text) if text.strip() else {"shapes": []}
    shapes = record.get("shapes") if isinstance(record, dict) else None
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) for shape in shapes):
        raise InputError(f"{file}: it has no list of `shapes`; save it with labelme, or remove it")
    return dict(record)


def read_labelme_file(entry: ImageAnnotations, diagnostics: Diagnostics) -> None:
    """Fill `entry` with the shapes and the image size in its file."""
    record, parts = _load_labelme_record(entry.file), []
    for number, shape in enumerate(record["shapes"], 1):
        with diagnostics.collect_faults(location := f"{entry.file}: shape {number}"):
            shape_type, label = shape.get("shape_type") or "polygon", shape.get("label")
            if shape_type in _OPEN_TYPES or label == "_background_":
                diagnostics.events["skipped_shapes"].append(entry.file)
                continue
            if label is None or not (key := normalize_class_key(str(label))):
                raise InputError("it has no `label`; give it one, or remove it")
            xyxy = _parse_shape_bounds(shape_type, shape.get("points"))
            if shape_type not in _BOX_TYPES:
                event = "rotated" if shape_type in _ROTATED_TYPES else "polygons"
                diagnostics.events[event].append(entry.file)
            is_part = shape_type in ("polygon", "mask") and shape.get("group_id") is not None
            annotation = Annotation(location, None if label == "__ignore__" else key, xyxy)
            parts.append((annotation, str(shape["group_id"]) if is_part else None))
    entry.annotations = merge_parts(parts)
    with diagnostics.collect_faults(f"{entry.file}: the image's size"):
        entry.stated_size = parse_size(record.get("imageWidth"), record.get("imageHeight"))


def _parse_shape_bounds(shape_type: object, points: object) -> Corners:
    """Return the bounding box of a labelme shape's `points`, or raise InputError if invalid."""
    if not isinstance(points, list) or not all(isinstance(p, list) and len(p) == 2 for p in points):
        raise InputError("its `points` are not pairs of x and y; correct or remove it")
    coordinates = [parse_number(value) for point in points for value in point]
    if shape_type == "circle" and len(points) == 2:  # the center, and a point on the rim
        radius = math.dist(coordinates[:2], coordinates[2:])
        return compute_ellipse_bounds(coordinates[0], coordinates[1], radius, radius, 0)
    if shape_type not in ("polygon", "cuboid", *_BOX_TYPES, *_ROTATED_TYPES):
        raise InputError(
            f"a `{shape_type!s:.40}` of {len(points)} points is not a known shape; "
            "draw it as a rectangle or a polygon"
        )
    return compute_bounding_box(coordinates)


def _parse_json(file: Path, text: str, object_hook: Callable[[Record], Any] | None = None) -> Any:
    """Parse `text`, the content of `file`. An InputError names the file and the line."""
    try:
        return json.loads(text, object_hook=object_hook)
    except MemoryError:
        raise InputError(f"{file}: its records don't fit in memory; divide it") from None
    except (ValueError, RecursionError) as error:
        line, cause = getattr(error, "lineno", 1), getattr(error, "msg", "too long or too deep")
        raise InputError(f"{file}:{line}: not valid JSON ({cause}); export it again") from error
