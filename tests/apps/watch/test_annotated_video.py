"""The bounds on the annotated video."""

import errno
import math
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

pytest.importorskip("av", reason="needs PyAV for video")

from scratchnet.data.video import writer as video_writer
from scratchnet_apps.watch import outputs
from scratchnet_apps.watch.store import StreamConfig
from tests.support.clips import read_video

LIMIT = 40_000  # bytes


def write_video(directory, times, max_bytes=LIMIT, start_timestamp=1.8e9):
    """Write a frame of noise, about 1 kB, at each of `times`. Return the notes."""
    notes, rng = [], np.random.default_rng(0)
    config, watcher = (
        StreamConfig((48, 48), (), (), (), start_timestamp),
        SimpleNamespace(note=notes.append),
    )
    writer = outputs.AnnotatedVideoWriter(directory, config, max_bytes, watcher)
    for time in times:
        writer.write_frame(
            lambda: Image.fromarray(rng.integers(256, size=(48, 48, 3), dtype="u1")), time
        )
    writer.close()
    return notes


def get_total_size(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def test_a_live_watch_deletes_only_its_own_oldest_parts(tmp_path):
    write_video(tmp_path, range(3), start_timestamp=1.7e9)  # another run's
    write_video(tmp_path, range(12))
    (tmp_path / "annotated-3.mp4").rename(tmp_path / "kept.mp4")
    (tmp_path / "annotated-20.mp4").write_bytes((tmp_path / "kept.mp4").read_bytes())
    kept = [tmp_path / name for name in ("annotated.mp4", "annotated-20.mp4", "kept.mp4")]
    kept_size = sum(path.stat().st_size for path in kept)
    (note,) = write_video(tmp_path, range(12, 150))
    assert "Deleting the oldest" in note and all(path.exists() for path in kept)
    assert 0.7 * LIMIT < get_total_size(tmp_path) - kept_size < 1.15 * LIMIT
    numbers = sorted(int(p.stem.split("-")[1]) for p in {*tmp_path.iterdir()} - {*kept})
    assert numbers[0] > 21 and numbers == [*range(numbers[0], numbers[-1] + 1)]


def test_a_recordings_video_ends_at_the_limit(tmp_path):
    (note,) = write_video(tmp_path, range(150), start_timestamp=None)
    assert "--mp4-limit" in note and [p.name for p in tmp_path.iterdir()] == ["annotated.mp4"]
    assert LIMIT <= get_total_size(tmp_path) < 1.15 * LIMIT


@pytest.mark.parametrize(("max_bytes", "keeps_first_part"), [(1e12, False), (math.inf, True)])
def test_the_video_leaves_a_reserve_on_the_disk(tmp_path, monkeypatch, max_bytes, keeps_first_part):
    def get_disk_usage(_):
        free = outputs.MIN_FREE_BYTES + LIMIT - get_total_size(tmp_path)
        return SimpleNamespace(total=1e12, free=free)

    monkeypatch.setattr(outputs.shutil, "disk_usage", get_disk_usage)
    notes = write_video(tmp_path, range(150), max_bytes)
    assert "nearly full" in notes[0] and get_total_size(tmp_path) < 1.15 * LIMIT
    assert (tmp_path / "annotated.mp4").exists() == keeps_first_part


def test_the_video_continues_in_a_new_part_after_a_failed_write(tmp_path, monkeypatch):
    def fail_to_append(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(video_writer, "append_atomically", fail_to_append)
    (note,) = write_video(tmp_path, range(outputs.VIDEO_RETRY_SECONDS + 10), math.inf)
    assert "No space left" in note
    assert all(read_video(tmp_path / name) for name in ("annotated.mp4", "annotated-2.mp4"))
