"""A long watch of a drawn street, served live on loopback and cut now and then, with its memory.

The detector is the demo's: runs/demo/detect/train.
"""

import argparse
import io
import itertools
import tempfile
import threading
import time
from pathlib import Path

from benches import harness
from scratchnet.data.images import read_image
from scratchnet.detection.predictor import load_model
from scratchnet.watcher import Watcher
from scratchnet_apps.common.console import print_table
from scratchnet_apps.demo import synthetic
from scratchnet_apps.watch import watch
from tests.support.clips import serve_responses, write_video

LOOPS_PER_CONNECTION = 10


class MemoryLog(Watcher):
    def __init__(self, frames: int) -> None:
        self.frames, self.stop, self.rows = frames, threading.Event(), []

    def progress(self, task: str, done: float, total: float, unit: str) -> None:
        if done % (self.frames // 10) == 0:
            self.rows.append((f"{done:,}", f"{harness.read_memory_mb('VmRSS'):.1f}"))
        if done >= self.frames:
            self.stop.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector", type=Path)
    parser.add_argument("--frames", type=int, default=20_000)
    parser.add_argument("--fps", type=float, default=50, help="as served")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        synthetic.write_clip_frames(
            frame_directory := Path(work_directory, "frames"), synthetic.sample_trips(0), 0
        )
        images = [
            read_image(frame_directory / f"{n}.png")
            for n in range(synthetic.CLIP_FPS * synthetic.CLIP_SECONDS)
        ]
        timed_images = (
            (n / options.fps, image) for n, image in enumerate(images * LOOPS_PER_CONNECTION)
        )
        content = write_video(io.BytesIO(), timed_images, format_name="mpegts").getvalue()

        def handle_request(request) -> None:
            request.send_response(200)
            request.end_headers()
            start_time, step = (
                time.monotonic(),
                len(content) // (len(images) * LOOPS_PER_CONNECTION) + 1,
            )
            for index, start in enumerate(range(0, len(content), step)):
                time.sleep(max(start_time + index / options.fps - time.monotonic(), 0))
                request.wfile.write(content[start : start + step])

        log = MemoryLog(options.frames)
        with serve_responses(*itertools.repeat(handle_request, 1000)) as host:
            result = watch(
                f"http://{host}/", load_model(options.detector), Path(work_directory, "out"),
                lines=[synthetic.COUNTING_LINE], stop=log.stop, watcher=log,
            )  # fmt: skip
    print(harness.describe_machine())
    print_table(log.rows, ["frames", "resident MB"])
    print(f"{len(result.crossings)} crossings, {len(result.gaps)} gaps, {result.skipped} skipped")


if __name__ == "__main__":
    main()
