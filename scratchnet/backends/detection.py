"""Array layouts of the YOLO primitives: grids, anchor priors and the training objective.

A detector's raw output is [N, P, 5 + K]. Each of its P predictions has x, y, width, height,
objectness and K class logits. The box is relative to the prediction's prior, an anchor on a cell:

    center = cell center + (σ(x, y) − ½) · center range
    size = anchor size · exp(width, height)

Targets are [N, T, 5]: x1, y1, x2, y2 in pixels, and class. Rows with a negative class are padding.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scratchnet.backends.types import Array
from scratchnet.schema import stored_as

MAX_LOG_SCALE = 8  # of a box over its anchor: beyond it, the area may overflow
UNMATCHED = -1  # the matched index of a prediction that has no target
IGNORED = -1  # the objectness target of a prediction whose objectness is not trained


class Grid(NamedTuple):
    """One detection scale, with a prediction for each anchor in each cell.

    Attributes:
        stride: The side of a cell, in pixels.
        anchors: Each anchor's (width, height), in pixels.
        spread: The range of a predicted center, in cells (Darknet's `scale_x_y`). With 1, a center
            never leaves its own cell.
    """

    stride: int
    anchors: tuple[tuple[float, float], ...]
    spread: float = 1


class Priors(NamedTuple):
    """Every prediction's prior, ordered by scale, row, column and anchor.

    Attributes:
        table: Float32 [P, 7]: cell center x and y, anchor width and height, center range and
            stride, all in pixels, and the row of `anchors`.
        anchors: Float32 [A, 2]: width and height of the anchors of all scales.
        anchor_layout: Int [A, 5]: for each anchor, its grid's stride, column count and row count,
            the index of its first prediction, and the number of anchors per cell.
        image_area: In pixels.
    """

    table: Array
    anchors: Array
    anchor_layout: Array
    image_area: int

    @classmethod
    def from_grids(
        cls, grids: Sequence[Grid], width: int, height: int, to_device: Callable[[Array], Array]
    ) -> "Priors":
        """Return the priors of a `width` × `height` image, with each array put `to_device`."""
        tables: list[Array] = []
        layout: list[tuple[int, ...]] = []
        for stride, anchors, spread in grids:
            rows, columns, first = height // stride, width // stride, sum(map(len, tables))
            row, column, anchor = np.indices((rows, columns, len(anchors))).reshape(3, -1)
            centers = (np.stack([column, row], 1) + 0.5) * stride
            steps = np.broadcast_to([spread * stride, stride], centers.shape)
            indices = anchor + len(layout)
            tables.append(np.column_stack([centers, np.array(anchors)[anchor], steps, indices]))
            count = len(anchors)
            layout += [(stride, columns, rows, first + i, count) for i in range(count)]
        sizes = np.concatenate([grid.anchors for grid in grids])
        table, sizes = (to_device(x.astype(np.float32)) for x in (np.vstack(tables), sizes))
        return cls(table, sizes, to_device(np.array(layout)), width * height)


@stored_as("Objective")
class Objective(NamedTuple):
    """How targets are assigned to predictions, and the loss terms. The default is Darknet's.

    Attributes:
        anchors: The number of anchors per target: those closest to it in shape, at any scale.
        cells: The number of cells per target along each axis: those nearest to its center.
        ignore: An unmatched prediction whose IoU with a target exceeds this has no objectness loss.
        graded: Whether a match's objectness target is its IoU, rather than 1.
        overlap_weight: The weight of the box loss 1 − GIoU. 0 selects Darknet's coordinate loss.
    """

    anchors: int = 1
    cells: int = 1
    ignore: float = 0.7
    graded: bool = False
    overlap_weight: float = 0
