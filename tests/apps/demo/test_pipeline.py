import json
from functools import partial

from scratchnet_apps.demo import pipeline
from scratchnet_apps.demo.synthetic import write_sign_dataset
from scratchnet_apps.watch import outputs
from tests.apps.conftest import skip_detection_plots
from tests.apps.weather.tiny import skip_weather_plots


def test_the_demo_runs_end_to_end_and_resumes(run_command, tiny_signs, tmp_path, monkeypatch):
    skip_weather_plots(monkeypatch)
    monkeypatch.setattr(pipeline, "WEATHER_MEMBERS", pipeline.WEATHER_MEMBERS[:1])
    monkeypatch.setattr(pipeline, "IMAGES_PER_WEATHER", 4)
    monkeypatch.setattr(pipeline, "WEATHER_EPOCHS", 1)
    monkeypatch.setattr(
        pipeline.synthetic,
        "write_sign_dataset",
        partial(write_sign_dataset, class_count=2, track_count=3, frame_count=2),
    )
    monkeypatch.setattr(pipeline, "STREET_COUNTS", {"train": 4, "val": 1})
    monkeypatch.setattr(pipeline, "DETECTOR_EPOCHS", 1)
    monkeypatch.setattr(pipeline, "PANORAMA_SIZE", (256, 128))
    monkeypatch.setattr(pipeline, "SEARCH_BUDGET", 1e11)
    monkeypatch.setattr(pipeline, "SIGN_EPOCHS", 2)
    monkeypatch.setattr(pipeline.synthetic, "CLIP_SECONDS", 6)
    monkeypatch.setattr(pipeline, "POSTER_SECOND", 5)
    skip_detection_plots(monkeypatch)
    monkeypatch.setattr(outputs, "build_sections", lambda *_: [])  # the plots of `watch`
    first, again = (run_command("demo", "--out", tmp_path, "--json") for _ in range(2))
    assert first[:2] == again[:2]
    assert "This run has finished" in again.err
    reports = {
        json.loads(first.out)[f"{name}_report"]
        for name in ("search", "training", "weather", "detector", "count")
    }
    assert reports == set(map(str, tmp_path.rglob("report.html")))
