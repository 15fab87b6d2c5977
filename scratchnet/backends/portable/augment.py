"""Image augmentation: affine warps, color jitter, blur, shading and occlusion (cutout).

A training batch is sampled from stored images, and each image's random parameters are hashed from
its key, so that every device draws the same ones.
"""

from typing import NamedTuple

import numpy as np

from scratchnet.backends.portable.base import BaseOps, derive_key, draw_uniform
from scratchnet.backends.types import Array, Shape

GEOMETRY, COLOR, BLUR, SHADE, PATCH = range(5)  # an image's random streams, as in augment.cu
WINDOW_TOLERANCE = 1e-3  # pixels, so that rounding never changes a whole-pixel margin


class AugmentParams(NamedTuple):
    """The fields of `Augmentation`, in the layout of the kernel's struct."""

    crop: int
    rotation: float
    zoom: float
    stretch: float
    shear: float
    shift: float
    exposure: float
    tint: float
    saturation: float
    blur: float
    shade: float
    cover: float
    min_window: float
    max_window: float
    mirror: bool


class AugmentOps(BaseOps):
    """Primitives that turn stored uint8 images into float32 network inputs."""

    def augment_batch(
        self,
        images: Array,
        target_table: Array,
        samples: Array,
        step_index: Array,
        params: AugmentParams,
        side: int,
    ) -> tuple[Array, Array]:
        """Return float32 images [N, side, side, 3] in 0..1, and their targets [N, K].

        `samples` is uint32 [steps, N, 3], and `step_index`, an int32 [1], selects one step. A
        sample is an index into uint8 `images` [M, S, S, 3], a row of float32 `target_table`, and
        the key from which its augmentation is drawn.
        """
        indices, target_rows, keys = samples[step_index][0].T
        image_side, indices = images.shape[1], indices.astype(np.intp)
        if params.crop:
            padding = (params.crop,) * 2
            images = np.pad(images[indices], [(0, 0), padding, padding, (0, 0)])
            indices = np.arange(len(indices))
        affine = _draw_affine(keys, params, image_side, side).astype(np.float32)
        uniforms = _draw_stream(keys, COLOR, 5)
        color = create_color_matrices(uniforms, params.exposure, params.tint, params.saturation)
        x = self.affine_sample(images, indices, affine, color.astype(np.float32), (side, side))
        if params.blur or params.shade or params.cover:
            defects = (
                _draw_blur(keys, params.blur),
                _draw_shade(keys, params.shade, side),
                _draw_patch(keys, params.cover, side),
            )
            x = self.degrade_images(x, *(defect.astype(np.float32) for defect in defects))
        return x, target_table[target_rows]

    def zoom_images(self, pixels: Array, zooms: tuple[float, ...]) -> Array:
        """Return float32 [len(zooms) * N, H, W, 3] in 0..1, from uint8 `pixels` [N, H, W, 3].

        They are all the images magnified about their centers by `zooms[0]`, then by `zooms[1]`...
        """
        count, center = len(pixels), (np.array(pixels.shape[1:3]) - 1) / 2

        def zoom_by(zoom: float) -> Array:
            if zoom == 1:
                return pixels * np.float32(1 / 255)
            affine = np.column_stack([np.eye(2) / zoom, center - center / zoom])
            matrices = (np.tile(m, (count, 1, 1)) for m in (affine, np.eye(4, 3)))
            affine, color = (self.asarray(matrix, "f") for matrix in matrices)
            return self.affine_sample(pixels, np.arange(count), affine, color)

        return self.concatenate([*map(zoom_by, zooms)], 0)

    def affine_sample(
        self, images: Array, indices: np.ndarray, affine: Array, color: Array, size: Shape = ()
    ) -> Array:
        """Sample uint8 `images[indices]` bilinearly, and return float32 [N, *size, 3] in 0..1.

        Args:
            images: [M, H, W, 3]. Past the border, the edge pixels repeat.
            indices: [N].
            affine: [N, 2, 3], from an output pixel's (row, column, 1) to a source (row, column).
            color: [N, 4, 3], from a sampled (r, g, b, 1) to the output's color before clipping.
            size: The output's (height, width), by default that of `images`.
        """
        xp = self.xp
        _, height, width, _ = images.shape
        rows, columns = (xp.arange(side, dtype="float32") for side in size or (height, width))
        matrix = affine[..., None, None]
        source = matrix[:, :, 0] * rows[:, None] + matrix[:, :, 1] * columns + matrix[:, :, 2]
        y, x = xp.clip(source[:, 0], 0, height - 1), xp.clip(source[:, 1], 0, width - 1)
        top, left = y.astype("int32"), x.astype("int32")
        bottom, right = xp.minimum(top + 1, height - 1), xp.minimum(left + 1, width - 1)
        dy, dx = (y - xp.floor(y))[..., None], (x - xp.floor(x))[..., None]

        def sample_row(row: Array) -> Array:
            image = indices[:, None, None]
            return images[image, row, left] * (1 - dx) + images[image, row, right] * dx

        sampled = (sample_row(top) * (1 - dy) + sample_row(bottom) * dy) / 255
        return xp.clip(sampled @ color[:, None, :3] + color[:, None, 3:], 0, 1)

    def degrade_images(self, x: Array, blur: Array, shade: Array, patch: Array) -> Array:
        """Occlude, then shade, then blur images, as a poor camera would.

        Args:
            x: [N, H, W, C] in 0..1.
            blur: [N, 2]: the fraction that a pixel takes from each vertical and each horizontal
                neighbor, in each of two passes. A negative one sharpens.
            shade: [N, 4], (a, b, c, depth): the gain is 1 + depth · clip(a · y + b · x + c, 0, 1).
            patch: [N, 5]: a box (top, bottom, left, right) and the gray level that fills it.
        """
        xp = self.xp
        count, height, width, channels = x.shape
        x = x.reshape(count, height, -1)  # long inner loops are fast, and a last axis of 3 is not
        rows = xp.arange(height, dtype="float32")[:, None]
        columns = (xp.arange(width * channels) // channels).astype("float32")

        top, bottom, left, right, gray = (patch[:, i, None, None] for i in range(5))
        is_inside = ((top <= rows) & (rows < bottom)) & ((left <= columns) & (columns < right))
        x = xp.where(is_inside, gray, x)

        a, b, c, depth = (shade[:, i, None, None] for i in range(4))
        x *= xp.clip((a * rows + c) + b * columns, 0, 1) * depth + 1

        blur_y = self._create_blur_matrices(blur[:, 0], height)
        blur_x = self._create_blur_matrices(blur[:, 1], width)
        planes = xp.ascontiguousarray((blur_y @ xp.clip(x, 0, 1)).swapaxes(1, 2))
        x = (blur_x @ planes.reshape(count, width, -1)).reshape(count, width, channels, height)
        return xp.ascontiguousarray(x.transpose(0, 3, 1, 2))

    def _create_blur_matrices(self, weights: Array, side: int) -> Array:
        """Return [N, side, side]: two passes of a 3-tap blur with neighbor `weights` [N].

        The edge pixels repeat past the border.
        """
        indices = self.xp.arange(side)
        neighbors = (abs(indices[:, None] - indices) == 1).astype("float32")
        identity = (indices[:, None] == indices).astype("float32")
        once = identity + weights[:, None, None] * (neighbors - identity * neighbors.sum(1))
        return once @ once


def create_color_matrices(
    uniforms: np.ndarray, exposure: float, tint: float, saturation: float
) -> np.ndarray:
    """Return [N, 4, 3] matrices from (r, g, b, 1) to a new color, given `uniforms` [5, N]."""
    signed = (2 * uniforms.T - 1)[:, None]
    chroma = 1 + saturation * signed[..., :1]
    gains = np.exp(exposure * signed[..., 1:2] + tint * signed[..., 2:])
    mixing = (chroma * np.eye(3) + (1 - chroma) / 3) * gains
    return np.concatenate([mixing, np.zeros_like(gains)], axis=1)


def _draw_stream(keys: np.ndarray, stream: int, count: int) -> np.ndarray:
    """Return float64 [count, N]: uniform values from random `stream` of each of N `keys`."""
    indices = np.arange(count, dtype=np.uint32)[:, None]
    return np.asarray(draw_uniform(derive_key(keys, stream), indices), np.float64)


def _draw_affine(keys: np.ndarray, params: AugmentParams, image_side: int, side: int) -> np.ndarray:
    """Return random [N, 2, 3] maps from an output pixel's (row, column, 1) to the padded image."""
    u = _draw_stream(keys, GEOMETRY, 13)
    limits = np.array([np.radians(params.rotation), params.zoom, params.stretch, params.shear])
    angle, zoom, stretch, shear = (2 * u[:4] - 1) * limits[:, None]
    scale_y, scale_x = np.exp(zoom + stretch), np.exp(zoom - stretch)
    cos, sin = np.cos(angle), np.sin(angle)
    linear = np.array([[scale_y * cos, scale_x * (shear - sin)], [scale_y * sin, scale_x * cos]])
    shift = (2 * u[4:6] - 1) * params.shift * image_side + np.floor(u[6:8] * (2 * params.crop + 1))

    spans = image_side * (params.min_window + (params.max_window - params.min_window) * u[8:10])
    corners = np.floor(u[10:12] * (np.floor(image_side - spans + WINDOW_TOLERANCE) + 1))
    is_mirrored = params.mirror & (u[12] < 0.5)
    corners[1] += spans[1] * is_mirrored
    spans[1] *= 1 - 2 * is_mirrored

    strides, center = spans / side, (image_side - 1) / 2
    offset = (linear * (corners + (strides - 1) / 2 - center)).sum(1) + center + shift
    return np.concatenate([linear * strides, offset[:, None]], axis=1).transpose(2, 0, 1).copy()


def _draw_blur(keys: np.ndarray, probability: float) -> np.ndarray:
    """Return the `blur` [N, 2] of `degrade_images`, which is nonzero with `probability`."""
    u = _draw_stream(keys, BLUR, 3)
    return np.column_stack([*(0.43 * u[:2] - 0.1) * (u[2] < probability)])


def _draw_shade(keys: np.ndarray, probability: float, side: int) -> np.ndarray:
    """Return the `shade` [N, 4] of `degrade_images`: a straight edge, 1 to `side` / 2 px wide."""
    u = _draw_stream(keys, SHADE, 6)
    angle, width = 2 * np.pi * u[0], (side / 2) ** u[1]
    normal, point = np.array([np.cos(angle), np.sin(angle)]) / width, (0.2 + 0.6 * u[2:4]) * side
    depth = np.expm1(2.1 * u[4] - 1.2) * (u[5] < probability)
    return np.column_stack([*normal, 0.5 - (normal * point).sum(0), depth])


def _draw_patch(keys: np.ndarray, probability: float, side: int) -> np.ndarray:
    """Return the `patch` [N, 5] of `degrade_images`, which is nonempty with `probability`."""
    u = _draw_stream(keys, PATCH, 6)
    center, radius = u[:2] * side, (0.04 + 0.16 * u[2:4]) * side * (u[4] < probability)
    (top, left), (bottom, right) = center - radius, center + radius
    return np.column_stack([top, bottom, left, right, u[5] ** 3])
