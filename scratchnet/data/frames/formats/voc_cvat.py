"""The XML label formats, Pascal VOC and CVAT XML 1.1.

VOC has a file for each image, with named boxes. CVAT has one file for many images, with shapes
under each <image> or each <track>. Both are in pixels.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from scratchnet.data import is_legacy
from scratchnet.data.classes import Split, normalize_class_key
from scratchnet.data.filesystem import has_signature, read_bytes, read_text
from scratchnet.data.frames.annotations import (
    MAX_DOCUMENT_MEGABYTES,
    Annotation,
    Corners,
    Diagnostics,
    ImageAnnotations,
    ImageIndex,
    ParsedLabels,
    collect_classes,
    compute_bounding_box,
    compute_ellipse_bounds,
    compute_rotated_bounds,
    convert_center_box,
    merge_entries,
    merge_parts,
    parse_number,
    parse_size,
)
from scratchnet.data.frames.discovery import LABEL_DIRECTORIES, FrameLayout, find_split_in_names
from scratchnet.errors import InputError

_CVAT_SIGNATURE = re.compile(r"<annotations[\s>]", re.IGNORECASE)
_FRAME_STEM = re.compile(r"frame_([0-9]{6,9})", re.IGNORECASE)
_CLOSED_SHAPES = ("box", "polygon", "ellipse", "mask", "cuboid")
_CUBOID_ATTRIBUTES = [
    f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"
]
_LINE = "#line"  # Not a valid attribute name, so it collides with none.
_EXPAT_ENCODINGS = ("utf-8", "utf-16", "utf-16le", "utf-16be", "iso-8859-1", "us-ascii")


def read_voc_file(entry: ImageAnnotations, diagnostics: Diagnostics) -> None:
    """Fill `entry` with the objects and the image size in its file."""
    if (root := _parse_xml(entry.file)) is None:
        return
    if root.tag != "annotation":
        raise InputError(f"{entry.file}:1: not a VOC <annotation>; export it as Pascal VOC")
    # The challenge counts pixels from 1 and includes both ends. Annotation tools count from 0.
    origin = 1 if "PASCAL VOC" in _get_text(root, "source/annotation") else 0
    for element in root.iterfind("object"):
        with diagnostics.collect_faults(location := _get_location(entry.file, element)):
            if not (key := normalize_class_key(_get_text(element, "name"))):
                raise InputError("the object needs a <name>; complete or remove it")
            xyxy, is_rotated = _parse_voc_box(element, origin)
            is_difficult = _get_text(element, "difficult").casefold() in ("1", "true")
            entry.annotations.append(Annotation(location, key, xyxy, is_difficult))
            diagnostics.events["rotated"] += [entry.file] * is_rotated
    with diagnostics.collect_faults(f"{entry.file}: <size>"):
        width, height = _get_text(root, "size/width"), _get_text(root, "size/height")
        entry.stated_size = parse_size(width, height)


def _parse_voc_box(element: Element, origin: int) -> tuple[Corners, bool]:
    """Return the bounds of an <object>, whose pixels count from `origin`, and if it is rotated."""
    corners = [_get_text(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    if all(corners):
        left, top, right, bottom = map(parse_number, corners)
        xyxy, degrees = (left - origin, top - origin, right, bottom), _get_voc_rotation(element)
        bounds = compute_rotated_bounds(xyxy, math.radians(degrees)) if degrees else xyxy
        return bounds, bool(degrees)
    if (rotated := element.find("robndbox")) is None:
        raise InputError(
            "the object needs a <bndbox> with xmin, ymin, xmax and ymax, or a <robndbox>; "
            "complete or remove it"
        )
    if all(values := [_get_text(rotated, tag) for tag in ("cx", "cy", "w", "h", "angle")]):
        *box, radians = map(parse_number, values)  # as roLabelImg writes it
        return compute_rotated_bounds(convert_center_box(*box), radians), bool(radians)
    xs, ys = ([parse_number(c.text) for c in rotated if c.tag.startswith(axis)] for axis in "xy")
    if not len(xs) == len(ys) == 4:
        raise InputError("<robndbox> needs cx, cy, w, h and angle, or four corners; complete it")
    coordinates = [value for point in zip(xs, ys, strict=True) for value in point]
    return compute_bounding_box(coordinates), True


def _get_voc_rotation(element: Element) -> float:
    """Return the degrees by which CVAT rotates <bndbox> about its center."""
    value = _get_text(element, "attributes/attribute[name='rotation']/value")
    return parse_number(value) if value and not is_legacy() else 0


class CvatDocument(NamedTuple):
    """`images` holds the <image> elements, and `frames` a video's images by frame number."""

    file: Path
    split: Split | None
    root: Element
    images: list[Element]
    frames: dict[int, Path]


def load_cvat_documents(
    layout: FrameLayout, files: Mapping[Path, Split | None], diagnostics: Diagnostics
) -> list[CvatDocument]:
    """Load the CVAT files among `files`. If `layout` names its label files, all must be CVAT's."""
    documents = []
    for file, split in files.items():
        with diagnostics.collect_faults():
            if not (layout.label_files or has_signature(file, _CVAT_SIGNATURE)):
                continue
            root = _parse_xml(file, MAX_DOCUMENT_MEGABYTES)
            if root is None or root.tag != "annotations":
                raise InputError(f"{file}:1: not CVAT's <annotations>; give the data's directory")
            images = root.findall("image")
            is_video = not images and root.find("track") is not None
            frames = _number_frames(layout, file, root) if is_video else {}
            documents.append(CvatDocument(file, split, root, images, frames))
    return documents


def read_cvat(
    layout: FrameLayout, documents: list[CvatDocument], diagnostics: Diagnostics
) -> ParsedLabels:
    """Read every image or frame of `documents`. The classes are in the order of their names."""
    index = ImageIndex(layout.root, layout.images, match_stems=True)
    entries: list[ImageAnnotations] = []
    for document in documents:
        with diagnostics.collect_faults():
            read = _read_cvat_tracks if document.frames else _read_cvat_images
            entries += read(document, index, diagnostics)
    # An export lists every image, so a test subset that nobody labeled would be all background.
    if not any(entry.annotations for entry in entries if entry.split == "test"):
        entries = [entry for entry in entries if entry.split != "test"]
    return ParsedLabels(merge_entries(entries, diagnostics), collect_classes(entries))


def _read_cvat_images(
    document: CvatDocument, index: ImageIndex, diagnostics: Diagnostics
) -> Iterator[ImageAnnotations]:
    """Yield an entry for each <image> of `document` whose file is found."""
    file, elements = document.file, document.images
    # A project's export keeps each subset's images in a directory of the subset's name.
    names = ["/".join(filter(None, (e.get("subset"), e.get("name")))) for e in elements]
    matches = index.find_all(names, file, document.split)
    for element, name, candidates in zip(elements, names, matches, strict=True):
        entry, parts = None, []
        with diagnostics.collect_faults(_get_location(file, element)):
            split = find_split_in_names([element.get("subset", "")]) or document.split
            created = index.create_entry(name, candidates, file, split)
            created.stated_size = parse_size(element.get("width"), element.get("height"))
            entry = created
        for shape in element:
            if annotation := _parse_shape(file, shape, shape.get("label"), diagnostics):
                is_part = shape.tag in ("polygon", "mask") and shape.get("group_id") != "0"
                parts.append((annotation, shape.get("group_id") if is_part else None))
        if entry:
            entry.annotations = merge_parts(parts)
            yield entry


def _number_frames(layout: FrameLayout, file: Path, root: Element) -> dict[int, Path]:
    """Return the images beside a video's export, by frame number."""
    if len({track.get("task_id") for track in root.iterfind("track")}) > 1:
        raise InputError(f"{file}: it has tracks of several tasks; export it as CVAT for images")
    is_nested = file.parent.name.casefold() in LABEL_DIRECTORIES
    directory = file.parent.parent if is_nested else file.parent
    images = [image for image in dict(layout.images) if image.is_relative_to(directory)]
    start, stop, size = (_get_integer(root, tag) for tag in ("start_frame", "stop_frame", "size"))
    step = re.search("step=([1-9][0-9]{0,8})", _get_text(root, "meta//frame_filter"))
    start, step_size = start or 0, int(step[1]) if step else 1
    if stop is None:
        stop = start + (size - 1) * step_size if size else 10**9
    numbers = range(start, stop + 1, step_size)
    frames = {int(m[1]): image for image in images if (m := _FRAME_STEM.fullmatch(image.stem))}
    if images and len(frames) == len(images) and all(number in numbers for number in frames):
        return frames
    # Otherwise they are in order, unless CVAT's lexicographic order and the natural one differ.
    if images and len(images) == len(numbers) and images == sorted(images, key=Path.as_posix):
        return dict(zip(numbers, images, strict=True))
    raise InputError(
        f"{file}: its tracks need the video's frames, named from frame_{start:06}, and the "
        f"{len(images):,} images under {directory} are not those; export it with the images"
    )


def _get_integer(root: Element, path: str) -> int | None:
    """Return the integer at `path` anywhere under <meta>, or None without one."""
    text = _get_text(root, f"meta//{path}")
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None


def _read_cvat_tracks(
    document: CvatDocument, index: ImageIndex, diagnostics: Diagnostics
) -> Iterable[ImageAnnotations]:
    """Return an entry for each video frame, interpolating each <track> between keyframes."""
    file, root = document.file, document.root
    size = parse_size(*(_get_integer(root, f"original_size/{tag}") for tag in ("width", "height")))
    entries = {
        number: ImageAnnotations(path, document.split or index.splits[path], file, [], size)
        for number, path in document.frames.items()
    }
    frame_numbers = np.sort([*entries])
    for track in root.iterfind("track"):
        shapes = _parse_track(file, track, diagnostics)
        for number, (annotation, is_outside) in shapes.items():
            if number in entries and not is_outside:
                entries[number].annotations.append(annotation)
            elif not is_outside:
                diagnostics.events["missing_frames"].append(file)
        # An export has a shape for every frame, but other writers give only the keyframes.
        for start, stop in pairwise(sorted(shapes)):
            (first, is_outside), (last, _) = shapes[start], shapes[stop]
            if is_outside or stop - start == 1:
                continue
            between = slice(*frame_numbers.searchsorted([start + 1, stop]))
            for number in frame_numbers[between].tolist():
                weight = (number - start) / (stop - start)
                ends = zip(first.xyxy, last.xyxy, strict=True)
                left, top, right, bottom = (a + weight * (b - a) for a, b in ends)
                entries[number].annotations.append(first._replace(xyxy=(left, top, right, bottom)))
                diagnostics.events["interpolated"].append(file)
    return entries.values()


def _parse_track(
    file: Path, track: Element, diagnostics: Diagnostics
) -> dict[int, tuple[Annotation, bool]]:
    """Return the track's shape by frame number, and whether the object is outside the view."""
    shapes = {}
    for shape in track:
        is_outside = shape.get("outside", "").casefold() in ("1", "true")
        # An outside shape reports its faults, but its repairs are not counted.
        shape_diagnostics = Diagnostics(diagnostics.faults) if is_outside else diagnostics
        if annotation := _parse_shape(file, shape, track.get("label"), shape_diagnostics):
            with diagnostics.collect_faults(annotation.location):
                if not re.fullmatch("[0-9]{1,9}", number := shape.get("frame", "")):
                    raise InputError(f"`frame` is `{number:.40}`; write a frame number")
                shapes[int(number)] = annotation, is_outside
    return shapes


def _parse_shape(
    file: Path, shape: Element, label: str | None, diagnostics: Diagnostics
) -> Annotation | None:
    """Return the annotation of `shape`, or None if it has a fault or encloses no region."""
    if shape.tag not in _CLOSED_SHAPES:
        diagnostics.events["skipped_shapes"].append(file)
        return None
    annotation = None
    with diagnostics.collect_faults(location := _get_location(file, shape)):
        if not (key := normalize_class_key(label or "")):
            raise InputError(f"the <{shape.tag}> has no `label`; give it one, or remove it")
        radians = math.radians(parse_number(shape.get("rotation") or 0))
        annotation = Annotation(location, key, _parse_shape_bounds(shape, radians))
        if shape.tag != "box" or radians:
            diagnostics.events["rotated" if shape.tag == "box" else "polygons"].append(file)
    return annotation


def _parse_shape_bounds(shape: Element, radians: float) -> Corners:
    """Return the bounding box of a CVAT `shape` that is rotated by `radians`."""
    match shape.tag:
        case "box":
            left, top, right, bottom = _parse_attributes(shape, "xtl", "ytl", "xbr", "ybr")
            xyxy = left, top, right, bottom
            return compute_rotated_bounds(xyxy, radians) if radians else xyxy
        case "ellipse":
            x, y, radius_x, radius_y = _parse_attributes(shape, "cx", "cy", "rx", "ry")
            return compute_ellipse_bounds(x, y, radius_x, radius_y, radians)
        case "mask":
            left, top, width, height = _parse_attributes(shape, "left", "top", "width", "height")
            return left, top, left + width, top + height
        case "cuboid":
            return compute_bounding_box(_parse_attributes(shape, *_CUBOID_ATTRIBUTES))
        case _:
            fields = re.findall(r"[^,;\s]+", shape.get("points", ""))
            return compute_bounding_box([*map(parse_number, fields)])


def _parse_attributes(shape: Element, *names: str) -> list[float]:
    """Return the attributes `names` of `shape` as numbers. Raise InputError if one is missing."""
    if missing := [name for name in names if name not in shape.attrib]:
        raise InputError(f"the <{shape.tag}> has no `{missing[0]}`; complete or remove it")
    return [parse_number(shape.get(name)) for name in names]


class _ForeignEncodingError(Exception):
    """The XML declaration names an encoding, `args[0]`, that expat does not implement."""


def _parse_xml(file: Path, max_megabytes: int = 16) -> Element | None:
    """Return the root element, with every tag in lower case, or None if `file` is blank."""
    content = (read_text if is_legacy() else read_bytes)(file, max_megabytes).lstrip()
    if content in ("", b"") or content.strip() == b"\xef\xbb\xbf":
        return None
    try:
        return _build_tree(file, content)
    except _ForeignEncodingError as declared:
        (encoding,) = declared.args
    try:
        assert isinstance(content, bytes)
        return _build_tree(file, content.decode(encoding))
    except (LookupError, ValueError) as error:
        raise InputError(
            f"{file}:1: the text is not in its declared encoding, {encoding}; "
            "correct the declaration"
        ) from error


def _get_text(element: Element, path: str) -> str:
    """Return the stripped text of the first element at `path`, which is empty without one."""
    return element.findtext(path, "").strip()


def _get_location(file: Path, element: Element) -> str:
    """Return `file:line` for an element from `_parse_xml`."""
    return f"{file}:{element.get(_LINE)}"


def _build_tree(file: Path, content: bytes | str) -> Element:
    """Parse `content`, the XML of `file`, recording line numbers and refusing entities."""
    parser, builder = expat.ParserCreate(), TreeBuilder()

    def refuse_entity(*declaration: object) -> None:  # A few can expand to fill the memory.
        raise InputError(f"{file}:{parser.CurrentLineNumber}: it declares an entity; remove it")

    def check_encoding(version: str, encoding: str | None, standalone: int) -> None:
        if isinstance(content, bytes) and encoding and encoding.lower() not in _EXPAT_ENCODINGS:
            raise _ForeignEncodingError(encoding)

    parser.EntityDeclHandler, parser.XmlDeclHandler = refuse_entity, check_encoding
    parser.CharacterDataHandler = builder.data
    parser.EndElementHandler = lambda tag: builder.end(tag.lower())
    parser.StartElementHandler = lambda tag, attributes: builder.start(
        tag.lower(), {**attributes, _LINE: str(parser.CurrentLineNumber)}
    )
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        raise InputError(
            f"{file}:{error.lineno}: not valid XML ({expat.ErrorString(error.code)}); correct it, "
            "and save it as UTF-8 unless it declares another encoding"
        ) from error
    return builder.close()
