"""Encode H.264 as a fragmented MP4, which plays even after a kill or a full disk."""

import io
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
from PIL import Image

from scratchnet.data.video.colors import BT601, BT709, LIMITED_RANGE
from scratchnet.files import append_atomically, write_atomically

TICKS_PER_SECOND = 1000
MAX_SIDE = 4096  # pixels: a larger frame is scaled down, since most players refuse it
_TIME_BASE = Fraction(1, TICKS_PER_SECOND)
_FRAGMENT_OPTIONS = {
    "movflags": "empty_moov+default_base_moof",
    "frag_duration": "1000000",
    "flush_packets": "1",
}
_ENCODER_OPTIONS = {"preset": "veryfast", "tune": "zerolatency", "crf": "25"}


class VideoWriter:
    """Writes a variable-frame-rate MP4 in self-contained fragments of one second."""

    def __init__(self, path: Path, comment: str = "") -> None:
        """`path` is created with the first fragment. `comment` goes in its metadata."""
        self.path, self.comment, self.start_time, self.last_pts = path, comment, 0.0, -1
        self.stream: av.VideoStream | None = None
        self._buffer, self._write_bytes = io.BytesIO(), write_atomically

    def write(self, image: Image.Image, time: float) -> None:
        """Append `image`, to be shown at `time` seconds. The first frame's time becomes 0."""
        if not self.stream:
            self.stream, self.start_time = self._open_stream(image.size), time
        frame = av.VideoFrame.from_image(image)
        pts = round((time - self.start_time) * TICKS_PER_SECOND)
        frame.pts = self.last_pts = max(pts, self.last_pts + 1)
        frame.time_base = _TIME_BASE
        self.container.mux(self.stream.encode(frame))
        self._flush_fragments()

    def _open_stream(self, size: tuple[int, int]) -> av.VideoStream:
        """Open the container, and return its H.264 stream for frames of `size`: width, height."""
        sink = SimpleNamespace(write=self._buffer.write)  # not seekable
        self.container = av.open(sink, "w", "mp4", container_options=_FRAGMENT_OPTIONS)
        self.container.metadata["comment"] = self.comment
        stream = self.container.add_stream("libx264", options=_ENCODER_OPTIONS)
        assert isinstance(stream, av.VideoStream)
        codec, scale = stream.cctx, min(MAX_SIDE / max(size), 1)
        codec.width, codec.height = (2 * max(round(side * scale / 2), 1) for side in size)
        codec.pix_fmt, codec.time_base, codec.thread_count = "yuv420p", _TIME_BASE, 1
        codec.colorspace = BT601  # which the conversion uses, and players wouldn't guess for HD
        codec.color_range, codec.color_primaries, codec.color_trc = LIMITED_RANGE, BT709, BT709
        return stream

    def _flush_fragments(self) -> None:
        """Write the buffer to the file once it holds a fragment: a header alone would not play."""
        if b"moof" in (content := self._buffer.getvalue()):
            self._write_bytes(self.path, content)
            self._write_bytes = append_atomically
            self._buffer.seek(self._buffer.truncate(0))

    def close(self) -> None:
        """Flush the encoder, and write the last fragment."""
        if self.stream:
            with self.container:
                self.container.mux(self.stream.encode())
            self._flush_fragments()
