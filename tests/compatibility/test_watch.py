"""A watch in format 1, stopped at 2.3 seconds: a car has crossed, and is on its way back."""

import io
import json
import shutil
from pathlib import Path

import numpy as np

from scratchnet.tracking import Line, Tracker
from scratchnet.training.runs import Run
from scratchnet_apps.watch.state import WatchState
from scratchnet_apps.watch.store import StreamConfig, open_store
from tests.apps.watch.support import SCRIPTS, find_blocks

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1/watch"


def test_a_resumed_watch_continues_the_same_track(tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "watch")
    config = Run.read(directory).load_config([StreamConfig, Line])
    with open_store(directory) as store:
        watch_state = WatchState(
            config, store, None, Tracker(config.class_names, config.frame_size, 0.5, 2)
        )
        for time, image in SCRIPTS["turning back beyond it"].render_frames()[23:]:
            watch_state.process_frame(image, find_blocks(image), time)
        result = [(round(p.time, 1), p.direction, p.track) for p, _ in store.read_crossings()]
        assert result == [(1.5, "down", 1), (2.5, "up", 1)]
        assert store.read_spans() == [(0, 4.4, None)] and watch_state.position.frame_count == 45


def test_the_state_is_written_back_under_the_same_keys(tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "watch")
    config = Run.read(directory).load_config([StreamConfig, Line])
    with open_store(directory) as store:

        def read_state():
            return json.loads(store.read_value("state")), np.load(
                io.BytesIO(store.read_value("tracks"))
            )

        old_state, old_tracks = read_state()
        WatchState(config, store, None, Tracker(config.class_names, config.frame_size)).save()
        state, tracks = read_state()
    assert len(old_tracks) == 1 and state["started"] == old_state["started"]
    optional_keys = {"crossed": True, "moving": False}
    assert state["journeys"] == [old | optional_keys for old in old_state["journeys"]]
    for key in set(old_tracks.dtype.names) - {"covariance"}:
        np.testing.assert_array_equal(tracks[key], old_tracks[key])
    np.testing.assert_array_equal(
        tracks["covariance"][0].diagonal(), old_tracks["covariance"][0].diagonal()
    )
