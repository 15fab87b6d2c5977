"""Multi-object tracking and line counting, from the boxes of any detector."""

from scratchnet.tracking.lines import CrossingEvent, Line, LineCounter, Point, Trajectory
from scratchnet.tracking.track import Track
from scratchnet.tracking.tracker import Tracker

__all__ = ["CrossingEvent", "Line", "LineCounter", "Point", "Track", "Tracker", "Trajectory"]
