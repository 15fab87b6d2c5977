"""Cropping and resizing uint8 images, and sampling mosaics with their targets for a detector.

An output image is covered by *pieces*. A piece is a rectangle of a source image, resized as by
Pillow's antialiased bilinear filter and padded with gray, then recolored and optionally mirrored.
It is a row of `PIECE_FIELDS` float32 values. Rectangles are left, top, right and bottom.

Mosaic arithmetic is float64 and its results are rounded to float32, so that a kernel whose `exp`
or FMA differs in the last bit still gives the same values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from scratchnet.backends.portable.augment import create_color_matrices
from scratchnet.backends.portable.base import Device, derive_key, draw_bits
from scratchnet.backends.types import Array

if TYPE_CHECKING:  # `import scratchnet` doesn't import Pillow
    from PIL.Image import Image

# A piece's fields.
SOURCE_INDEX = 0
REGION = slice(1, 5)  # of the output, in whole pixels; empty in an unused piece
CONTENT = slice(5, 9)  # the part of the region that is not padding, from its corner, unmirrored
SOURCE_BOX = slice(9, 13)  # the part of the source that is resized to the content
IS_MIRRORED = 13
COLOR_MATRIX = slice(14, 23)  # a row for each output channel
PIECE_FIELDS = 23

PADDING_COLOR = 128, 128, 128
PIECE_COUNT = 4  # in an image. Also the index of the random stream for their regions
CORNER_GRID = 2**20  # steps in a pixel, so that a corner that cancels to 0 is exactly 0

# A piece's random draws, as in kernels/mosaic.cu.
FOCUS, CHOICE, FAR, ZOOM, STRETCH, SUBJECT_SCALE, MIRROR, CORNER = range(8)
COLOR, DRAW_COUNT = CORNER + 2, CORNER + 7


class SourceImages(NamedTuple):
    """RGB images on a device.

    A kernel finds them through `table` alone. So a graph that has `table` as an input serves
    images of any size, and the caller keeps `storage` alive until the graph is launched.
    """

    storage: Any
    table: Array  # int64 [S, 3]: address, width and height


def create_pieces(
    source_index: ArrayLike, source_size: ArrayLike, window: ArrayLike, region: ArrayLike
) -> np.ndarray:
    """Return pieces [..., PIECE_FIELDS] that show `window` [..., 4] in `region` [..., 4].

    `window` is in the pixels of a source of `source_size` [..., 2], and may reach beyond it. The
    arguments broadcast. The pieces are not mirrored, and keep their colors.
    """
    window, region = np.asarray(window, np.float64), np.asarray(region)
    origin, limit = np.tile(window[..., :2], 2), np.tile(source_size, 2)
    scale = np.tile((region[..., 2:] - region[..., :2]) / (window[..., 2:] - window[..., :2]), 2)
    content = np.rint((window.clip(0, limit) - origin) * scale)
    shape = np.broadcast_shapes(np.shape(source_index), content.shape[:-1])
    pieces = np.zeros((*shape, PIECE_FIELDS), np.float32)
    pieces[..., SOURCE_INDEX], pieces[..., REGION] = source_index, region
    pieces[..., CONTENT] = content
    pieces[..., SOURCE_BOX] = (content / scale + origin).clip(0, limit)
    pieces[..., COLOR_MATRIX] = np.eye(3).ravel()
    return pieces


class MosaicTables(NamedTuple):
    """The source images that mosaics are sampled from, and their ground-truth boxes."""

    sources: Array  # int32 [S, 4]: width, height, first row of `boxes`, and row count
    boxes: Array  # float64 [B, 5]: corners and label
    subjects: Array  # int32 [F, 2]: the source and the row of each box that a piece may focus on
    source_cdf: Array  # float64 [S]: cumulative sampling weights
    subject_cdf: Array  # float64 [F]


class MosaicParams(NamedTuple):
    """The distribution of mosaics. A zoom, stretch, exposure or tint limits a logarithm."""

    side: int  # of an output image
    max_targets: int  # rows for an image: at least the number of boxes that it can show
    mosaic_probability: float  # that an image has four pieces, not one
    focus_probability: float  # that a piece is sampled by a subject, not by area
    far_probability: float  # that a piece's zoom is limited by `far_zoom`, not by `zoom`
    zoom: float
    far_zoom: float
    stretch: float
    exposure: float
    tint: float
    saturation: float
    min_visible_fraction: float  # of a box's area, for it to be a target
    min_target_side: float  # in output pixels


class ResamplingOps(Device):
    """Primitives that render pieces of source images, with Pillow, and that sample them."""

    def load_sources(self, images: Sequence[Image | np.ndarray]) -> SourceImages:
        """Put RGB Pillow images, or uint8 arrays [H, W, 3], on this device."""
        return SourceImages(images, np.zeros((len(images), 3), np.int64))

    def store_sources(self, pixels: Any, sizes: np.ndarray) -> SourceImages | None:
        """Put a data set in a GPU's memory, or return None if it doesn't fit or there is no GPU.

        `pixels` is flat uint8, as `store_dataset` takes it: images of `sizes` [S, 2], end to end.
        """
        return None

    def render_pieces(self, sources: SourceImages, pieces: Array, size: tuple[int, int]) -> Array:
        """Return float32 images [N, H, W, 3] in 0..1, for `pieces` [N, K, PIECE_FIELDS].

        `size` is (W, H), and the regions of an image's K pieces cover it exactly once.
        """
        images = np.empty((len(pieces), *size[::-1], 3), np.float32)

        def render_image(index: int) -> None:
            for piece in pieces[index]:
                left, top, right, bottom = piece[REGION].astype(int)
                if left < right and top < bottom:
                    source = sources.storage[int(piece[SOURCE_INDEX])]
                    pixels = np.asarray(render_piece(source, piece))
                    np.divide(pixels, np.float32(255), out=images[index, top:bottom, left:right])

        self.parallel_map(render_image, range(len(pieces)))
        return images

    def sample_mosaics(
        self,
        tables: MosaicTables,
        params: MosaicParams,
        epoch_key: Array,
        step_index: Array,
        batch_size: int,
    ) -> tuple[Array, Array]:
        """Return pieces [N, 4, PIECE_FIELDS] and targets [N, params.max_targets, 5], as float32.

        They depend only on `epoch_key`, a uint32 [1], and `step_index`, an int32 [1]. An image's
        targets are the boxes that it shows, in its own pixels, followed by rows of -1.
        """
        step_key = derive_key(epoch_key, step_index.astype(np.uint32))
        image_keys = derive_key(step_key, np.arange(batch_size, dtype=np.uint32))
        regions = _draw_regions(_draw_uniforms(derive_key(image_keys, PIECE_COUNT), 3), params)
        sizes = regions[..., 2:] - regions[..., :2]
        image_indices, piece_indices = is_used = np.nonzero((sizes > 0).all(2))
        regions, sizes = regions[is_used], sizes[is_used]
        piece_keys = derive_key(image_keys[image_indices], piece_indices.astype(np.uint32))
        u = _draw_uniforms(piece_keys, DRAW_COUNT)

        source_indices, scales, corners = _draw_windows(u, sizes, tables, params)
        windows = np.hstack([corners, corners + sizes / scales])
        used = create_pieces(source_indices, tables.sources[source_indices, :2], windows, regions)
        used[:, IS_MIRRORED] = u[MIRROR] < 0.5
        colors = create_color_matrices(u[COLOR:], params.exposure, params.tint, params.saturation)
        used[:, COLOR_MATRIX] = colors[:, :3].transpose(0, 2, 1).reshape(-1, 9)
        pieces = np.zeros((batch_size, PIECE_COUNT, PIECE_FIELDS), np.float32)
        pieces[is_used] = used

        rows, row_pieces = _transform_boxes(used, scales, corners, tables, params)
        row_images = image_indices[row_pieces]
        targets = np.full((batch_size, params.max_targets, 5), -1, np.float32)
        targets[row_images, np.arange(len(rows)) - row_images.searchsorted(row_images)] = rows
        return pieces, targets


def render_piece(source: Image | np.ndarray, piece: np.ndarray) -> Image:
    """Return the output region that one `piece` [PIECE_FIELDS] shows of `source`, as an image."""
    from PIL import Image

    left, top, right, bottom = piece[REGION].astype(int).tolist()
    image = Image.new("RGB", (right - left, bottom - top), PADDING_COLOR)
    left, top, right, bottom = piece[CONTENT].astype(int).tolist()
    if left < right and top < bottom:
        source = Image.fromarray(source) if isinstance(source, np.ndarray) else source
        size, box = (right - left, bottom - top), piece[SOURCE_BOX].tolist()
        image.paste(source.resize(size, Image.Resampling.BILINEAR, box), (left, top))
    matrix = piece[COLOR_MATRIX].reshape(3, 3)
    if not np.array_equal(matrix, np.eye(3)):
        image = image.convert("RGB", tuple(np.column_stack([matrix, np.zeros(3)]).flat))
    if piece[IS_MIRRORED]:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return image


def _draw_uniforms(keys: np.ndarray, count: int) -> np.ndarray:
    """Return float64 [count, len(keys)] in [0, 1), with 32 bits: tables may have many rows."""
    return np.asarray(draw_bits(keys, np.arange(count, dtype=np.uint32)[:, None]) * 2.0**-32)


def _draw_regions(u: np.ndarray, params: MosaicParams) -> np.ndarray:
    """Return each image's regions, int [N, 4, 4], given uniform values `u` [3, N].

    In an image that is not a mosaic, the last three are empty.
    """
    splits = ((0.3 + 0.4 * u[1:]) * params.side).astype(int)
    x, y = np.where(u[0] < params.mosaic_probability, splits, params.side)
    start, end = np.zeros_like(x), np.full_like(x, params.side)
    regions = [start, start, x, y], [start, y, x, end], [x, start, end, y], [x, y, end, end]
    return np.array(regions).transpose(2, 0, 1)


def _draw_windows(
    u: np.ndarray, sizes: np.ndarray, tables: MosaicTables, params: MosaicParams
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each piece's source index, its scale [2], and its window's top left corner [2].

    `u` [DRAW_COUNT, M] are the uniform values of M pieces, and `sizes` [M, 2] their regions' sizes.
    """
    is_far = u[FAR] < params.far_probability
    zoom = (2 * u[ZOOM] - 1) * np.where(is_far, params.far_zoom, params.zoom)
    stretch = (2 * u[STRETCH] - 1) * params.stretch
    scales = np.exp(np.column_stack([zoom + stretch, zoom - stretch]))

    # A window contains its extent, or else lies within it. The extent is a subject or a source.
    source_indices = _search_cdf(tables.source_cdf, u[CHOICE])
    starts, ends = np.zeros(sizes.shape), tables.sources[source_indices, :2].astype(np.float64)
    is_focused = u[FOCUS] < params.focus_probability
    subjects = tables.subjects[_search_cdf(tables.subject_cdf, u[CHOICE, is_focused])]
    source_indices[is_focused], boxes = subjects[:, 0], tables.boxes[subjects[:, 1]]
    starts[is_focused], ends[is_focused] = boxes[:, :2], boxes[:, 2:4]

    is_fitted = is_focused & ~is_far & (params.zoom < params.far_zoom)  # its subject is not cropped
    fit = (sizes / (scales * (ends - starts))).min(1) * (0.7 + 0.3 * u[SUBJECT_SCALE])
    scales *= np.where(is_fitted, np.minimum(fit, 1), 1)[:, None]

    extents = sizes / scales
    corners = starts + u[CORNER:COLOR].T * (ends - extents - starts)
    margins = tables.sources[source_indices, :2] - extents
    return source_indices, scales, corners.clip(np.minimum(margins, 0), np.maximum(margins, 0))


def _search_cdf(cdf: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Sample an index for each uniform value in `u`, by the cumulative weights `cdf`."""
    return np.asarray(cdf.searchsorted(u * cdf[-1:], "right") if len(u) else u, np.intp)


def _transform_boxes(
    pieces: np.ndarray,
    scales: np.ndarray,
    corners: np.ndarray,
    tables: MosaicTables,
    params: MosaicParams,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the targets [M, 5] that `pieces` show, and the index of each one's piece."""
    firsts, counts = tables.sources[pieces[:, SOURCE_INDEX].astype(int), 2:].T
    indices = np.arange(len(pieces)).repeat(counts)
    boxes = tables.boxes[(firsts - counts.cumsum() + counts)[indices] + np.arange(len(indices))]
    regions = pieces[indices, REGION].reshape(-1, 2, 2)
    sizes = regions[:, 1:] - regions[:, :1]

    full = (boxes[:, :4].reshape(-1, 2, 2) - corners[indices, None]) * scales[indices, None]
    full = np.rint(full * CORNER_GRID) / CORNER_GRID
    is_mirrored = pieces[indices, IS_MIRRORED] > 0
    full[is_mirrored, :, 0] = sizes[is_mirrored, :, 0] - full[is_mirrored, ::-1, 0]
    clipped = full.clip(0, sizes)
    sides, full_sides = clipped[:, 1] - clipped[:, 0], full[:, 1] - full[:, 0]
    is_visible = sides.prod(1) >= params.min_visible_fraction * full_sides.prod(1)
    is_visible &= sides.min(1) >= params.min_target_side
    rows = np.column_stack([(clipped + regions[:, :1]).reshape(-1, 4), boxes[:, 4]])
    return rows[is_visible], indices[is_visible]
