"""Counting traffic in video: detection, tracking and line crossings, by class and weather."""

from typing import TYPE_CHECKING

from ..common import lazy_exports

if TYPE_CHECKING:
    from .counts import Crossing, Gap
    from .pipeline import Total, UnsavedError, WatchResult
    from .runner import watch, watch_detections
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = ["Crossing", "Gap", "Total", "UnsavedError", "WatchResult", "watch", "watch_detections"]
