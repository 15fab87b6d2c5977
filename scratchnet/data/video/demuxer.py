"""Demux a file or a stream with PyAV: container metadata, packets, retries, TLS and HLS."""

import base64
import bisect
import contextlib
import errno
import http.client
import io
import itertools
import math
import os
import ssl
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
import warnings
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import av
from PIL import Image

from scratchnet.data.images import MAX_PIXELS
from scratchnet.data.video.source import ADDRESS_PADDING, is_address, redact_address
from scratchnet.data.video.timestamps import MIN_PERIOD
from scratchnet.errors import InputError

type Packet = av.Packet[Any]
type ReceivedPacket = tuple[Packet, float]  # with its arrival time, or 0 in a recording

TIMEOUT = 10  # seconds of silence, after which a stream counts as dropped
VERIFY_VARIABLE = "SCRATCHNET_TLS_VERIFY"
TLS_SCHEMES = "https:", "rtsps:", "rtmps:", "tls:"
BACKLOG_WAIT = 0.5  # seconds, in which the backlog that a live server starts with arrives
MAX_LAG = 60  # seconds in the queue: even decoding alone can't keep up, so the stream is reopened
RETRY_DELAYS = 0, 1, 3  # seconds before each attempt to reopen a recording on a server
HELD_PACKET_COUNT = 4  # the last packets before a connection drops may be incomplete
_READ_ERRORS = av.FFmpegError, OSError, ValueError, http.client.HTTPException
_TEXT_CODECS = "ansi", "bintext", "xbin", "idf"  # FFmpeg plays text files too
_ANIMATION_FORMATS = "gif", "apng", "webp_anim"
_IMAGE_SEQUENCE_FORMATS = "image2", "image2pipe", "ingenient", "rawvideo"


class Demuxer:
    """An open container, with its best video stream. Times are in seconds, by its timestamps.

    PyAV's errors quote the whole address, password included, so none of them propagates.
    """

    def __init__(self, source: Path | str) -> None:
        self.source, self.open_time, self.is_remote = source, time.time(), is_address(source)
        self.name = redact_address(source) if self.is_remote else str(source)
        self.container, self.stream = self._open_container()
        self.format_name, self.size = self.container.format.name, self.container.size or 0
        self.time_base = float(self.stream.time_base)
        self.has_timestamps = self._has_real_timestamps()
        codec_period = _compute_period(self.stream.codec_rate)
        guessed_period = _compute_period(self.stream.guessed_rate) if self.has_timestamps else None
        self.stated_period = codec_period or guessed_period  # the encoder's, where it gives one
        self.period = guessed_period or codec_period  # by the timestamps, where there are any
        self.duration = self._read_duration()
        # What has a size is a recording, even on a server, unless that is only a playlist's size.
        is_finite = self.container.duration or self.format_name not in ("hls", "dash", "mpjpeg")
        self.is_live = self.is_remote and not (is_finite and self.size > 0)
        self.has_read_error = False  # whether reading ended with an error
        self.end_time = self.video_end_time = 0.0  # of the packets read, with audio and without
        self.end_position = 0  # bytes
        self._avi_offset = 0  # ticks
        self._containers = contextlib.ExitStack()
        self._containers.enter_context(self.container)

    def close(self) -> None:
        """Close the container, and any that a retry opened."""
        self._containers.close()

    def _open_container(self) -> tuple[av.container.InputContainer, av.VideoStream]:
        """Open `source` and select its video stream, or raise InputError."""
        options = {"resync_size": str(2**31 - 1)}  # else MPEG-TS ends at 64 kB of damage
        address = str(self.source).strip(ADDRESS_PADDING)
        try:
            with warnings.catch_warnings(action="ignore"):  # each demuxer leaves options unused
                if self.is_remote:
                    container = _open_address(address, options)
                else:  # with a colon in it, a relative path would be taken for an address
                    path = str(Path(self.source).absolute())
                    container = av.open(path, "r", container_options=options)
        except _READ_ERRORS as error:
            cause = "not an image or a video that can be read; convert it, or remove it"
            if self.is_remote:
                cause = _describe_network_error(error, address)
            elif isinstance(error, OSError) and error.strerror:
                cause = f"{error.strerror.lower()}; check the path"
        else:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.name in (None, *_TEXT_CODECS):
                cause = "it holds no video that PyAV can read; give an image or a video"
            elif stream.cctx.width * stream.cctx.height > MAX_PIXELS:
                cause = f"its frames have more than {MAX_PIXELS:,} pixels; scale it down"
            else:
                return container, stream
            container.close()
        raise InputError(f"{self.name}: {cause}")

    def _has_real_timestamps(self) -> bool:
        """Return False where FFmpeg would make up timestamps from a default frame rate."""
        if self.format_name in _ANIMATION_FORMATS:
            return not self.is_remote and _has_frame_delay(Path(self.source))
        if self.format_name in _IMAGE_SEQUENCE_FORMATS or self.format_name.endswith("_pipe"):
            return False
        is_bare = self.container.format.flags & av.format.Flags.no_timestamps.value
        return not is_bare or self.format_name == "m4v"  # MPEG-4 has times in its frame headers

    def _read_duration(self) -> float | None:
        """Return the duration in seconds, or None if it is unknown or only a guess."""
        if self.format_name == "avi":  # else FFmpeg fits it to what is left of the file
            return self.stream.frames * self.time_base or None
        if not self.has_timestamps or self.container.duration_estimation_method == "bitrate":
            return None
        return (self.container.duration or 0) / av.time_base or None

    def estimate_frame_count(self) -> float:
        """Return the number of frames, or 0 if the header gives neither a count nor a duration."""
        if self.stream.frames and self.format_name != "avi":  # which counts empty chunks too
            return self.stream.frames
        return (self.duration or 0) / (self.period or math.inf)

    def get_declared_end(self) -> float | None:
        """Return the end time in the header, as opposed to one that FFmpeg measured."""
        if not self.duration or self.container.duration_estimation_method == "pts":
            return None
        if self.format_name.startswith("mov,"):  # a fragmented MP4's header counts no frames
            ticks = (self.stream.start_time or 0) + (self.stream.duration or 0)
            return ticks * self.time_base if self.stream.frames else None
        return self.duration

    def read_packets(self, done: threading.Event | None = None) -> Iterator[Packet]:
        """Yield the video's packets until they end, reading fails, or `done` is set."""
        is_download = self.is_remote and not self.is_live
        try:
            for packet in self._demux_with_retries() if is_download else self.container.demux():
                if done and done.is_set():
                    return
                if not packet.size:
                    continue
                is_video = packet.stream_index == self.stream.index
                if is_video and self.format_name == "avi":
                    self._correct_avi_timestamp(packet)
                ticks = (packet.dts if packet.pts is None else packet.pts) or 0
                if is_video:  # a timecode track's one packet lasts for the whole recording
                    ticks += packet.duration or 0
                end_time = ticks * float(packet.time_base or 0)
                self.end_time = max(self.end_time, end_time)
                if (position := packet.pos) is not None:
                    self.end_position = max(self.end_position, position + packet.size)
                if is_video:
                    self.video_end_time = max(self.video_end_time, end_time)
                    yield packet
        except _READ_ERRORS:
            self.has_read_error = True

    def _demux_with_retries(self) -> Iterator[Packet]:
        """Yield a download's packets, reopening it after a drop that FFmpeg can't resume."""
        container: av.container.InputContainer | None = self.container
        yielded_count, delays = 0, iter(RETRY_DELAYS)
        while container:
            held: deque[Packet] = deque()
            try:
                for packet in itertools.islice(container.demux(), yielded_count, None):
                    held.append(packet)
                    if len(held) > HELD_PACKET_COUNT:
                        yielded_count, delays = yielded_count + 1, iter(RETRY_DELAYS)
                        yield held.popleft()
                break
            except (OSError, av.ExitError, http.client.HTTPException):
                container = self._reopen_container(delays)
        self.has_read_error = not container
        yield from held

    def _reopen_container(self, delays: Iterator[float]) -> av.container.InputContainer | None:
        """Try to reopen after each of `delays`. Return None if all fail, or its size changed."""
        for delay in delays:
            time.sleep(delay)
            with contextlib.suppress(InputError):
                container = self._containers.enter_context(self._open_container()[0])
                return container if (container.size or 0) == self.size else None
        return None

    def _correct_avi_timestamp(self, packet: Packet) -> None:
        """Fix `packet`'s timestamps from the AVI index: FFmpeg's don't count lost chunks."""
        if packet.dts is None or packet.pos is None:
            return
        if packet.pos > self.end_position + 16:
            entries, position = self.stream.index_entries, packet.pos - 8  # of the chunk's header
            index = bisect.bisect_left(entries, position, key=lambda entry: entry.pos)
            if index < len(entries) and entries[index].pos == position:
                offset = entries[index].timestamp - packet.dts
                if offset > self._avi_offset:
                    self._avi_offset, packet.is_corrupt = offset, True
        # It has no presentation timestamps, and FFmpeg's guesses are wrong for H.264's B-frames.
        packet.pts = packet.dts = packet.dts + self._avi_offset


def _compute_period(rate: Any) -> float | None:
    """Return 1 / `rate`, or None if it is no frame rate: some encoders state their time base."""
    period = 1 / float(rate) if rate else math.nan
    return period if period >= MIN_PERIOD else None


def _has_frame_delay(path: Path) -> bool:
    """Return whether the animated image at `path` states a frame duration."""
    with contextlib.suppress(OSError), Image.open(path) as image:
        image.load()  # WebP's delay is read with its pixels
        return bool(image.info.get("duration"))
    return False


class PacketReceiver:
    """Queues a live stream's packets from a thread. They are small, so a burst loses none."""

    def __init__(self, demuxer: Demuxer, uses_timestamps: bool) -> None:
        """Start receiving. Set `done` to stop, and to close `demuxer`."""
        self.demuxer, self.done = demuxer, threading.Event()
        self.uses_timestamps = uses_timestamps
        self.queue: SimpleQueue[tuple[Packet | None, float]] = SimpleQueue()
        self.arrival = time.time()  # of the packet that was yielded last
        self.first_timestamp: float | None = None
        self.start_time = demuxer.open_time  # an upper bound on when the first frame was captured
        threading.Thread(target=self._receive_packets, daemon=True).start()
        time.sleep(BACKLOG_WAIT)

    def _receive_packets(self) -> None:
        """Queue each packet with its arrival time, and then None."""
        with contextlib.closing(self.demuxer):
            try:
                for packet in self.demuxer.read_packets(self.done):
                    if self.uses_timestamps and packet.pts is not None:
                        timestamp = packet.pts * self.demuxer.time_base
                        if self.first_timestamp is None:
                            self.first_timestamp = timestamp
                        elapsed = timestamp - self.first_timestamp
                        self.start_time = min(self.start_time, time.time() - elapsed)
                    self.queue.put((packet, time.time()))
            finally:
                self.queue.put((None, time.time()))
                self.done.wait()  # the decoder needs the container

    def __iter__(self) -> Iterator[ReceivedPacket]:
        """Yield packets until the stream ends, times out, or lags by `MAX_LAG`."""
        with contextlib.suppress(Empty):
            while time.time() - self.arrival < MAX_LAG:
                packet, self.arrival = self.queue.get(timeout=TIMEOUT)
                if packet is None:
                    return
                yield packet, self.arrival


def _open_address(address: str, options: dict[str, str]) -> av.container.InputContainer:
    """Open `address` with the demuxer `options`. Errors may quote it, password included."""
    options = options | {
        "analyzeduration": "1000000",  # microseconds
        "fpsprobesize": "0",
        "rtsp_flags": "prefer_tcp",  # UDP loses parts of frames
        "reconnect": "1",  # only where the server gives a size and takes ranges
        "reconnect_delay_max": "2",
        "seg_max_retry": "3",
        "tls_verify": str(int(_is_verification_enabled())),
    }
    if ca_file := _find_ca_file():
        options["ca_file"] = ca_file
    if not (address.lower().startswith("https:") and ".m3u8" in address.lower()):
        return av.open(address, "r", container_options=options, timeout=TIMEOUT)
    # FFmpeg's HLS demuxer drops the TLS options when it opens a segment.
    client = _HlsClient(ca_file)
    options |= {"http_persistent": "0", "http_multiple": "0"}
    playlist_url = client.resolve_redirects(address)
    return av.open(playlist_url, "r", container_options=options, io_open=client.download_url)


def _describe_network_error(error: Exception, address: str) -> str:
    """Return the cause and remedy of an `error` from `_open_address`, without quoting `address`."""
    reason = getattr(error, "reason", error)  # urllib wraps the socket's error
    is_tls_error = isinstance(reason, ssl.SSLError) or getattr(error, "errno", 0) == errno.EIO
    if is_tls_error and address.lower().startswith(TLS_SCHEMES):
        return (
            "the TLS handshake failed, or its certificate is not trusted; for a self-signed one, "
            f"set SSL_CERT_FILE to its PEM file, or {VERIFY_VARIABLE}=0 to connect unverified"
        )
    cause = getattr(reason, "strerror", None) or "not an address"
    if isinstance(error, urllib.error.HTTPError):
        cause = f"Server returned {error.code}"
    elif isinstance(reason, av.ExitError | TimeoutError):
        cause = "timed out"
    return (
        f"can't open the stream ({cause}); check the address, and write any @, /, ? or # in "
        "its password as %40, %2F, %3F or %23"
    )


def _is_verification_enabled() -> bool:
    """Return whether TLS certificates are verified, as they are unless `VERIFY_VARIABLE` is 0."""
    return os.environ.get(VERIFY_VARIABLE) != "0"


def _find_ca_file() -> str | None:
    """Return the path of the trusted certificates, if any.

    The GnuTLS in PyAV's Linux wheels looks only where its build machine had them.
    """
    paths = ssl.get_default_verify_paths()
    bundle = Path(paths.capath or "/etc/ssl/certs", "ca-certificates.crt")
    configured = os.environ.get("SSL_CERT_FILE") or paths.cafile
    return configured or (str(bundle) if bundle.exists() else None)


class _HlsClient:
    """Downloads HLS playlists and segments over HTTP and HTTPS, and no other protocol."""

    def __init__(self, ca_file: str | None) -> None:
        context = ssl.create_default_context(cafile=ca_file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # to accept what GnuTLS does
        if not _is_verification_enabled():
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        self.opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.HTTPSHandler(context=context),
            urllib.request.HTTPHandler(),
            urllib.request.HTTPCookieProcessor(),
            urllib.request.HTTPRedirectHandler(),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.UnknownHandler(),
        ):
            self.opener.add_handler(handler)

    def resolve_redirects(self, url: str) -> str:
        """Return the URL that the relative paths in the playlist at `url` start from."""
        request = _build_request(url)
        with self.opener.open(request, timeout=TIMEOUT) as response:
            return url if response.url == request.full_url else str(response.url)

    def download_url(self, url: str, flags: int, options: dict[str, str]) -> io.BytesIO:
        """Download `url`, as PyAV's `io_open`. `options` has the playlist's byte range, if any."""
        request = _build_request(url)
        if "end_offset" in options:
            last_byte = int(options["end_offset"]) - 1
            request.add_header("Range", f"bytes={options['offset']}-{last_byte}")
        with self.opener.open(request, timeout=TIMEOUT) as response:
            return io.BytesIO(response.read())


def _build_request(url: str) -> urllib.request.Request:
    """Return a request for `url`, with its login moved to a Basic Authorization header."""
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        token = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    return request
