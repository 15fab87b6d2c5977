"""Axis-aligned bounding boxes, as ground truth or as detections, and their IoU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False)
class Boxes:
    """The N bounding boxes of one image.

    Attributes:
        xyxy: [N, 4] left, top, right and bottom, in pixels.
        labels: [N] class indices.
        confidences: [N] scores from 0 to 1. Ground truth has 1.
        crowd: [N] whether a box covers many objects that were not labeled apart (COCO's `iscrowd`).
        stated_areas: [N] the objects' own areas in square pixels, as COCO gives them, or NaN.
    """

    xyxy: NDArray[np.float64]
    labels: NDArray[np.int64]
    confidences: NDArray[np.float64]
    crowd: NDArray[np.bool_]
    stated_areas: NDArray[np.float64]

    @classmethod
    def of(
        cls, xyxy: ArrayLike, labels: ArrayLike, confidences: ArrayLike = 1, crowd: ArrayLike = 0
    ) -> "Boxes":
        """Create boxes from `xyxy` [N, 4]. Each other argument is [N], or a scalar for all."""
        corners = np.asarray(xyxy, np.float64).reshape(-1, 4)

        def broadcast(values: ArrayLike, dtype: type) -> NDArray[Any]:
            return np.full(len(corners), values, dtype)

        columns = broadcast(labels, np.int64), broadcast(confidences, float), broadcast(crowd, bool)
        return cls(corners, *columns, broadcast(np.nan, float))

    @classmethod
    def from_rows(cls, rows: NDArray[Any]) -> "Boxes":
        """Create boxes from `rows` [N, 6] of x1, y1, x2, y2, score and class, without zero padding.

        That is one image's part of the result of `Detector.detect`.
        """
        rows = rows[rows[:, 4] > 0]
        return cls.of(rows[:, :4], rows[:, 5], rows[:, 4])

    @classmethod
    def concatenate(cls, parts: Sequence["Boxes"]) -> "Boxes":
        """Return the boxes of all `parts`, in order. `parts` may be empty."""
        columns = zip(*(vars(part).values() for part in (cls.of([], []), *parts)), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> "Boxes":
        """Return the boxes selected by a mask, a slice or an array of indices."""
        return Boxes(*(column[index] for column in vars(self).values()))

    @property
    def sizes(self) -> NDArray[np.float64]:
        """[N, 2] width and height."""
        return self.xyxy[:, 2:] - self.xyxy[:, :2]

    @property
    def areas(self) -> NDArray[np.float64]:
        """[N] width times height."""
        return np.asarray(self.sizes.prod(1))

    @property
    def object_areas(self) -> NDArray[np.float64]:
        """[N] the stated area where there is one, and otherwise the box's."""
        return np.where(np.isnan(self.stated_areas), self.areas, self.stated_areas)

    @property
    def centers(self) -> NDArray[np.float64]:
        """[N, 2] x and y of the center."""
        return (self.xyxy[:, :2] + self.xyxy[:, 2:]) / 2

    def transform(self, scale: ArrayLike = 1, shift: ArrayLike = 0) -> "Boxes":
        """Map each corner to `corner * scale + shift`. Each argument is a scalar or (x, y)."""
        factors = np.asarray(scale)
        corners = self.xyxy.reshape(-1, 2, 2) * factors + np.asarray(shift)
        xyxy = np.sort(corners, 1).reshape(-1, 4)  # A negative scale swaps the sides.
        areas = self.stated_areas * abs(factors.flat[0] * factors.flat[-1])
        return Boxes(xyxy, self.labels, self.confidences, self.crowd, areas)

    def clip(self, left: float, top: float, right: float, bottom: float) -> "Boxes":
        """Return the boxes with their corners clamped to the given rectangle."""
        return replace(self, xyxy=self.xyxy.clip([left, top] * 2, [right, bottom] * 2))

    def compute_intersections(self, others: "Boxes") -> NDArray[np.float64]:
        """Return [N, M]: the area of each box's intersection with each of `others`."""
        a, b = self.xyxy[:, None], others.xyxy
        sides = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
        return np.asarray(sides.clip(min=0).prod(-1))

    def compute_iou(self, others: "Boxes") -> NDArray[np.float64]:
        """Return [N, M]: each box's intersection over union with each of `others`."""
        overlaps = self.compute_intersections(others)
        unions = self.areas[:, None] + others.areas - overlaps
        return np.divide(overlaps, unions, out=np.zeros_like(overlaps), where=overlaps > 0)
