"""Tiling for DETR, which attends over its whole input and so needs inputs of its training size."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from scratchnet.detection.tiling import (
    Size,
    TileSpan,
    TilingConfig,
    check_tile_size,
    list_pyramid_scales,
    split_axis,
)
from scratchnet.models.detr import get_resized_size


@dataclass(frozen=True)
class DetrTiling(TilingConfig):
    """Resizes a frame by its short side, with no padding. No tile exceeds `size`.

    Attributes:
        size: The long and the short side of the largest input, in either orientation.
        scale: Network pixels per frame pixel, or None to choose it from each frame's size.
        tiles_panoramas: Whether, with no `scale`, a frame is tiled if the limit on its long side
            would otherwise cost it resolution.
    """

    tiles_panoramas: bool = True

    @property
    def view_side(self) -> int:
        return max(min(self.size) // 2, 1)  # a whole side would make tiles overlap almost entirely

    def with_tile_size(self, tile_size: int | None) -> "DetrTiling":
        """Return a config in which the input's short side spans `tile_size` frame pixels.

        0 resizes frames whole, and None changes nothing.
        """
        if tile_size is None:
            return self
        scale = min(self.size) / check_tile_size(tile_size) if tile_size else None
        return replace(self, scale=scale, tiles_panoramas=False)

    def get_tile_size(self, frame_size: Size) -> int:
        scales = self.get_scales(frame_size)
        is_whole = len(scales) == 1 and not self.scale
        return 0 if is_whole else round(min(self.size) / (self.scale or scales[0][0]))

    def get_scales(self, frame_size: Size) -> list[tuple[float, float]]:
        short_scale = min(self.size) / min(frame_size)
        fit_scale = min(short_scale, max(self.size) / max(frame_size))
        default_scale = max(min(short_scale, 1), fit_scale) if self.tiles_panoramas else fit_scale
        return list_pyramid_scales(self.scale or default_scale, fit_scale)

    def _split_frame(
        self, frame_size: Size, scales: Sequence[float], stride: int
    ) -> list[list[TileSpan]]:
        limits = sorted(self.size, reverse=frame_size[0] >= frame_size[1])
        scaled_sides = [side * scales[0] for side in frame_size]
        if all(round(side) <= limit for side, limit in zip(scaled_sides, limits, strict=True)):
            short_side = max(round(min(scaled_sides)), 1) if self.scale else min(self.size)
            lengths = get_resized_size(frame_size, short_side, max(self.size))
            pairs = zip(lengths, frame_size, strict=True)
            return [[TileSpan(0, length, length / side)] for length, side in pairs]
        axes = zip(frame_size, scales, limits, strict=True)
        return [
            split_axis(side, scale, self.view_side, stride, limit) for side, scale, limit in axes
        ]
