"""Decode packets into timed, upright frames: from a recording, or live with reconnection."""

import contextlib
import functools
import heapq
import itertools
import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from time import sleep
from time import time as get_unix_time
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from scratchnet.data.video.colors import convert_to_rgb, find_unsupported_tag
from scratchnet.data.video.demuxer import Demuxer, Packet, PacketReceiver, ReceivedPacket
from scratchnet.data.video.source import FrameGenerator, MissingFrameRateError, VideoFrame
from scratchnet.data.video.timestamps import (
    MAX_REORDER_DEPTH,
    Fault,
    StreamClock,
    Timestamp,
    UnknownPeriodError,
    repair_timestamps,
    sort_by_presentation,
)
from scratchnet.errors import InputError
from scratchnet.watcher import Watcher

type TimedFrame = tuple[av.VideoFrame, float]

MIN_LOSS = 0.5  # seconds of lost frames, after which those that refer to them are dropped too
MIN_GAP = 2  # seconds of lost frames that are reported as a gap
MAX_KEYFRAME_WAIT = 600  # frames: a stream with intra refresh may mark no keyframe
MAX_TRAILER_SIZE = 4096  # bytes after the last packet, in a container that declares no length
MAX_QUEUE_SECONDS = 3  # that live frames may wait before any is skipped
SKIP_FACTOR = 0.02  # times the square of any further wait: the seconds between the frames kept
MIN_RECONNECT_DELAY, MAX_RECONNECT_DELAY = 0.5, 4  # seconds, with exponential backoff
_ZERO_BLOCK = bytes(1024)


class DisplayTransform(NamedTuple):
    """How frames are displayed: resized to square pixels, then rotated or flipped."""

    size: tuple[int, int]
    transposes: list[Image.Transpose]

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, aspect: float) -> "DisplayTransform":
        """Read the display matrix of `frame`. `aspect` is its sample aspect ratio."""
        size = round(frame.width * max(aspect, 1)), round(frame.height / min(aspect, 1))
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls(size, [])
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # (ax + cy, bx + dy)
        is_transposed = abs(b) > abs(a)
        candidates = {
            Image.Transpose.TRANSPOSE: is_transposed,
            Image.Transpose.FLIP_LEFT_RIGHT: (c if is_transposed else a) < 0,
            Image.Transpose.FLIP_TOP_BOTTOM: (b if is_transposed else d) < 0,
        }
        return cls(size, [transpose for transpose, is_needed in candidates.items() if is_needed])

    def render_frame(self, frame: av.VideoFrame, codec_name: str) -> Image.Image:
        """Return `frame`, which `codec_name` decoded, as an upright RGB image."""
        image = convert_to_rgb(frame, codec_name, self.size)
        return functools.reduce(Image.Image.transpose, self.transposes, image)


class Decoder:
    """Decodes the packets of one demuxer into timed frames. Times are in seconds.

    Frames are timed by `fps` if it is given, else by the stream's timestamps, else by the frame
    rate that it states, else by their arrival. `noted_faults` were already reported to `watcher`.
    """

    def __init__(
        self, demuxer: Demuxer, fps: float | None, watcher: Watcher, noted_faults: set[Fault]
    ) -> None:
        self.demuxer, self.watcher, self.noted_faults = demuxer, watcher, noted_faults
        self.stream, self.codec_name = demuxer.stream, demuxer.stream.name
        bare_period = None if demuxer.has_timestamps else demuxer.stated_period
        self.fixed_period = 1 / fps if fps else bare_period
        self.uses_timestamps = demuxer.has_timestamps and not fps
        self.error_count = 0  # packets that could not be decoded
        self.frames_since_damage = math.inf
        self.origin = 0.0  # the first frame's time, which becomes 0
        self.last_packet_time = -math.inf  # decoded or not, and before `origin` is subtracted
        self.recent_periods: deque[float] = deque(maxlen=9)  # seconds between frames

    def estimate_period(self) -> float:
        """Return the median time between recent frames, else the stated period, else 0."""
        stated_period = self.fixed_period or self.demuxer.period or 0
        return statistics.median_low(self.recent_periods or [stated_period])

    def is_recently_damaged(self) -> bool:
        """Return whether the latest frames may refer to a corrupt packet."""
        return self.frames_since_damage <= MAX_REORDER_DEPTH

    def is_loss(self, seconds: float, min_seconds: float) -> bool:
        """Return whether `seconds` without a frame exceed `min_seconds`, and are due to damage."""
        return self.is_recently_damaged() and seconds > max(3 * self.estimate_period(), min_seconds)

    def decode_frames(self, packets: Iterable[ReceivedPacket]) -> Iterator[VideoFrame]:
        """Yield frames at increasing times from 0, and a gap marker after each long loss."""
        if self.fixed_period:
            frames = self._decode_at_fixed_rate(packets, self.fixed_period)
        else:
            frames = self._decode_by_timestamps(packets)
        transform, last_time, dropped_count = None, 0.0, 0
        for index, (frame, time) in enumerate(frames):
            if tag := find_unsupported_tag(frame):
                name = self.demuxer.name
                raise InputError(f"{name}: its {tag} is not supported; convert it to BT.709")
            if not transform:
                aspect = min(max(float(self.stream.sample_aspect_ratio or 1), 1 / 4), 4)
                transform, self.origin = DisplayTransform.from_frame(frame, aspect), time
            else:
                time = time - self.origin if time - self.origin > last_time else last_time + 1e-3
                if self.is_loss(time - last_time, MIN_LOSS):
                    if not frame.key_frame and dropped_count < MAX_KEYFRAME_WAIT:
                        dropped_count += 1
                        continue
                    if self.is_loss(time - last_time, MIN_GAP):
                        yield VideoFrame(index, round(time - self.estimate_period(), 6), None)
                self.recent_periods.append(time - last_time)
                last_time, dropped_count = time, 0
            self.frames_since_damage += 1
            load_image = functools.partial(transform.render_frame, frame, self.codec_name)
            yield VideoFrame(index, round(last_time, 6), load_image)

    def _decode_packet(self, packet: Packet | None) -> list[av.VideoFrame] | None:
        """Return the frames that `packet` yields, or None on an error. None flushes the decoder."""
        try:
            frames = self.stream.decode(packet)
        except av.FFmpegError:
            self.error_count, self.frames_since_damage = self.error_count + 1, 0
            return None
        is_corrupt = packet is not None and packet.is_corrupt
        if is_corrupt or any(frame.is_corrupt or frame.decode_error_flags for frame in frames):
            self.frames_since_damage = 0
        return frames

    def _decode_at_fixed_rate(
        self, packets: Iterable[ReceivedPacket], period: float
    ) -> Iterator[TimedFrame]:
        """Yield frames `period` apart. Lost frames are counted, so later ones keep their times."""
        counter, decoded_count, skipped_count = _LossCounter(self.demuxer), 0, 0
        losses = Counter[int]()  # by the number of frames decoded before them
        for packet, _ in itertools.chain(packets, [(None, 0)]):
            depth = self.stream.cctx.reorder_depth  # frames that the decoder still holds
            frames = self._decode_packet(packet)
            lost_before, lost_after = counter.count_losses(packet, self.is_recently_damaged())
            if lost_before:
                losses[decoded_count + depth] += lost_before
            for frame in frames or ():
                skipped_count += losses.pop(decoded_count, 0)
                yield frame, (decoded_count + skipped_count) * period
                decoded_count += 1
            if lost_after or frames is None:
                losses[decoded_count + depth] += max(lost_after, 1)
                self.frames_since_damage = 0
        self.last_packet_time = (decoded_count + skipped_count + losses.total() - 1) * period

    def _decode_by_timestamps(self, packets: Iterable[ReceivedPacket]) -> Iterator[TimedFrame]:
        """Yield each frame with its repaired presentation time.

        A frame has its packet's time if the timestamps show how B-frames are reordered. If they are
        in decoding order, it has the earliest time that no other frame has taken.
        """
        recent: dict[int | None, Timestamp] = {}  # by packet index
        unassigned: list[float] = []  # a heap
        reordered_index = time = -math.inf
        timed_packets = itertools.chain(self._time_packets(packets), [(None, None)])
        for index, (packet, timestamp) in enumerate(timed_packets):
            if packet is not None:
                packet.pts, packet.dts = index, None  # the decoder copies `pts` to the frame
            frames = self._decode_packet(packet)
            if timestamp:
                if timestamp.time < self.last_packet_time:
                    reordered_index = index
                self.last_packet_time = max(self.last_packet_time, timestamp.time)
                recent[index] = timestamp
                recent.pop(index - 4 * MAX_REORDER_DEPTH, None)
                if frames is not None:
                    heapq.heappush(unassigned, timestamp.time)
            depth = self.stream.cctx.reorder_depth
            for frame in frames or ():
                source = recent.get(frame.pts)  # the timestamp of the frame's packet
                is_reordered = index - reordered_index < 2 * MAX_REORDER_DEPTH
                if source and not (depth and unassigned and (source.fault or not is_reordered)):
                    time = source.time
                elif unassigned:
                    time = unassigned[0]
                while unassigned and unassigned[0] <= time:
                    heapq.heappop(unassigned)
                if source and source.fault and self.uses_timestamps:
                    self._note_fault(source.fault, time)
                yield frame, time
            while len(unassigned) > depth:  # the decoder skipped a packet
                heapq.heappop(unassigned)

    def _time_packets(
        self, packets: Iterable[ReceivedPacket]
    ) -> Iterator[tuple[Packet, Timestamp | None]]:
        """Pair each packet with its repaired timestamp, or None if it shows no frame."""
        ahead, behind = itertools.tee(packets)
        ordered, indices = itertools.tee(sort_by_presentation(self._read_timestamps(ahead)))
        repaired = repair_timestamps((pair[1] for pair in ordered), self.demuxer.stated_period)
        ready: dict[int, Timestamp] = {}
        index = 0
        for packet, _ in behind:
            if self._is_hidden(packet):
                yield packet, None
                continue
            try:
                while index not in ready:
                    ready[next(indices)[0]] = next(repaired)
            except UnknownPeriodError:
                cause = "its timestamps don't advance"
                raise MissingFrameRateError(self.demuxer.name, cause) from None
            yield packet, ready.pop(index)
            index += 1

    def _read_timestamps(
        self, packets: Iterable[ReceivedPacket]
    ) -> Iterator[tuple[Timestamp, float, int]]:
        """Yield the arguments of `sort_by_presentation`. A missing timestamp is a repeat."""
        time_base, codec, time = self.demuxer.time_base, self.stream.cctx, 0.0
        for packet, arrival in packets:
            if self._is_hidden(packet):
                continue
            if not self.uses_timestamps:
                yield Timestamp(arrival, arrival), arrival, 0
                continue
            pts, dts = packet.pts, packet.dts
            if (ticks := dts if pts is None else pts) is not None:
                time = ticks * time_base
            decoding_time = math.inf if dts is None else dts * time_base
            yield Timestamp(time, arrival), decoding_time, codec.reorder_depth

    def _is_hidden(self, packet: Packet) -> bool:
        """Return whether an edit list discards `packet`, or it is VP8 without `show_frame`."""
        return packet.is_discard or (self.codec_name == "vp8" and not bytes(packet)[0] & 0x10)

    def _note_fault(self, fault: Fault, time: float) -> None:
        """Report a repaired timestamp `fault` at `time`, the first time that it occurs."""
        if fault not in self.noted_faults:
            self.noted_faults.add(fault)
            seconds = time - self.origin if self.recent_periods else 0
            location = "" if self.demuxer.is_live else f", first at {seconds:,.1f} seconds"
            self.watcher.note(
                f"{self.demuxer.name}: its timestamps {fault.value}{location}; "
                "those frames were retimed at its usual frame rate"
            )


class _LossCounter:
    """Estimates how many frames were lost without a decoding error for each."""

    def __init__(self, demuxer: Demuxer) -> None:
        self.demuxer = demuxer
        self.packet_count = self.byte_count = 0
        self.last_dts: int | None = None

    def count_losses(self, packet: Packet | None, is_damaged: bool) -> tuple[int, int]:
        """Return the numbers of frames lost before `packet` and after it."""
        demuxer = self.demuxer
        if packet is None:
            return 0, 0
        if demuxer.has_timestamps:  # the demuxer skips damage
            previous, self.last_dts = self.last_dts, packet.dts
            if is_damaged and demuxer.period and previous is not None and packet.dts is not None:
                step = (packet.dts - previous) * demuxer.time_base
                return round(step / demuxer.period) - 1 if step > MIN_GAP else 0, 0
            return 0, 0
        # A bare stream's parser appends a zero-filled range to the packet before it.
        mean_size = self.byte_count / self.packet_count if self.packet_count else math.inf
        if packet.size > 3 * mean_size:
            zero_count = bytes(packet).count(_ZERO_BLOCK) * len(_ZERO_BLOCK)
            if zero_count > 2 * mean_size:
                return 0, round(zero_count / mean_size)
        self.packet_count, self.byte_count = self.packet_count + 1, self.byte_count + packet.size
        return 0, 0


def read_recording(demuxer: Demuxer, fps: float | None, watcher: Watcher) -> FrameGenerator:
    """Yield every frame of a recording, and a final gap marker if its end is unreadable."""
    decoder, frame = Decoder(demuxer, fps, watcher, set()), None
    with contextlib.closing(demuxer):
        declared_end = demuxer.get_declared_end()
        for frame in decoder.decode_frames((packet, 0) for packet in demuxer.read_packets()):
            yield frame
    if not frame:
        raise InputError(f"{demuxer.name}: none of its frames can be read; replace it")
    if decoder.error_count:
        watcher.note(f"{demuxer.name}: {decoder.error_count:,} damaged frames were skipped")
    period = decoder.estimate_period()
    last_time = max(decoder.last_packet_time - decoder.origin, frame.time)
    unread_size = demuxer.size - demuxer.end_position if demuxer.end_position else 0
    if declared_end:  # audio may outlast the video, so it counts toward what was read
        scale = period / (demuxer.period or period) if fps else 1
        unread_time = (declared_end - demuxer.end_time) * scale
        missing_time = (declared_end - demuxer.video_end_time) * scale
    elif unread_size > MAX_TRAILER_SIZE:  # at the bit rate so far
        unread_time = missing_time = last_time * unread_size / demuxer.end_position
    else:
        unread_time = missing_time = 0
    if (
        unread_time > max(3 * period, MIN_GAP)
        or (demuxer.has_read_error and (demuxer.is_remote or unread_size > MAX_TRAILER_SIZE))
        or decoder.is_loss(last_time - frame.time + max(unread_time, 0), MIN_LOSS)
    ):
        yield VideoFrame(frame.index + 1, round(last_time + period + max(missing_time, 0), 6), None)


def read_live_stream(demuxer: Demuxer, fps: float | None, watcher: Watcher) -> FrameGenerator:
    """Yield frames forever, in Unix time, skipping some when the consumer falls behind.

    While the stream is down, yield a gap marker before each attempt to reconnect.
    """
    clock, index, last_time = StreamClock(), -1, -math.inf
    noted_faults: set[Fault] = set()
    while True:
        decoder = Decoder(demuxer, fps, watcher, noted_faults)
        receiver = PacketReceiver(demuxer, decoder.uses_timestamps)
        clock.synchronize(
            receiver.first_timestamp, receiver.start_time, demuxer.open_time, receiver.arrival
        )
        try:
            for frame in (each for each in decoder.decode_frames(receiver) if not each.is_gap):
                time, index = clock.to_unix_time(frame.time, receiver.arrival), index + 1
                excess_delay = max(get_unix_time() - receiver.arrival - MAX_QUEUE_SECONDS, 0)
                if time - last_time > SKIP_FACTOR * excess_delay**2:
                    yield VideoFrame(index, last_time := time, frame.load_image)
        except InputError:
            if index < 0:  # after the first frame, it counts as a drop
                raise
        finally:
            receiver.done.set()
        for attempt in itertools.count():
            yield VideoFrame(index, max(get_unix_time(), last_time + 1e-3), None)
            sleep(min(MIN_RECONNECT_DELAY * 2 ** min(attempt, 8), MAX_RECONNECT_DELAY))
            with contextlib.suppress(InputError):
                demuxer = Demuxer(demuxer.source)
                break
