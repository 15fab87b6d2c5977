"""Detection data sets: reading images with labeled boxes in any of the `formats`, and splitting."""

from scratchnet.data.frames.dataset import Frame, FrameSet, read_frames
from scratchnet.data.frames.splits import FrameSplit, HeldOutFrames, held_out_frames, split_frames

__all__ = [
    "Frame",
    "FrameSet",
    "FrameSplit",
    "HeldOutFrames",
    "held_out_frames",
    "read_frames",
    "split_frames",
]
