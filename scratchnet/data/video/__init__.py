"""Video from files, directories and live streams. The modules that need PyAV load on first use."""

from scratchnet.data.video.source import VideoFrame, VideoSource, open_video, subsample_frames

__all__ = ["VideoFrame", "VideoSource", "open_video", "subsample_frames"]
