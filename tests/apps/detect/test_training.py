import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from scratchnet import Tensor, no_grad
from scratchnet.data.classes import ImageClass
from scratchnet.detection.predictor import get_tiling, load_model
from scratchnet.errors import InputError
from scratchnet.models import resnet, yolo
from scratchnet.training.runs import Run
from scratchnet.watcher import Watcher
from scratchnet_apps.demo.synthetic import write_street_dataset
from scratchnet_apps.detect import config
from scratchnet_apps.detect.evaluation import evaluate
from scratchnet_apps.detect.planning import replace_heads
from scratchnet_apps.detect.training import train
from tests.apps.conftest import skip_detection_plots
from tests.emulator import create_emulated_backend

TINY_OPTIONS = {"backbone": "patches", "width": 0.25, "size": 64, "epochs": 1, "batch_size": 2}


@pytest.fixture
def small_dataset(tmp_path, monkeypatch):
    """Four frames, and reports without their slow plots."""
    skip_detection_plots(monkeypatch)
    write_street_dataset(tmp_path / "data", {"train": 4, "val": 2})
    return tmp_path / "data"


def test_a_small_detector_learns_synthetic_streets(streets, detector):
    metrics = evaluate(streets, load_model(detector))
    assert (metrics.split, metrics.images) == ("test", 24)
    assert min(entry["map50"] for entry in metrics.classes.values()) > 0.75
    rows = Run.read(detector).read_metrics()
    assert rows[-1]["validation_map50"] > 0.8
    assert "Anchors" in (detector / "report.html").read_text()


@pytest.mark.parametrize(
    ("variant", "strides"),
    [
        ("yolov3", [32, 16, 8]),
        ("clustered", [32, 16, 8]),
        ("spp", [32, 16, 8]),
        ("tiny", [32, 16]),
        ("four-scales", [32, 16, 8, 4]),
        ("five-scales", [32, 16, 8, 4, 2]),
    ],
)
def test_each_of_the_papers_variants_trains_by_its_recipe(
    variant, strides, small_dataset, run_command, tmp_path
):
    arguments = "--width", 0.03, "--size", 64, "--epochs", 1, "--batch-size", 2, "--preset", "paper"
    result = run_command(
        "detect",
        "train",
        small_dataset,
        "--out",
        tmp_path / "run",
        "--variant",
        variant,
        *arguments,
        "--json",
    )
    assert json.loads(result.out)["images"] == 4
    model = load_model(tmp_path / "run")
    grids = [head.grid for head in model.network.heads]
    assert [grid.stride for grid in grids] == strides
    assert (get_tiling(model).resize, grids[0].spread) == ("stretch", 1)
    areas = np.prod([anchor for grid in grids[::-1] for anchor in grid.anchors], 1)
    assert (np.diff(areas) >= 0).all() or variant == "yolov3"
    assert (grids[0].anchors[2] == (57.38, 50.15)) == (variant == "yolov3")  # 373×326 at 416


def test_the_papers_schedule_is_darknets():
    lrs = [
        config.PAPER.recipe.schedule.get_lr(step, 50_000)
        for step in (500, 1000, 29_999, 30_000, 40_000, 45_000)
    ]
    assert lrs == pytest.approx([1e-3 / 16, 1e-3, 1e-3, 1e-4, 1e-5, 1e-6])


@pytest.mark.parametrize("backbone", ["resnet18", "resnet18-short", "resnet50-short"])
def test_a_resnet_backbone_supports_five_scales(backbone, small_dataset, tmp_path, monkeypatch):
    for module in resnet, yolo:  # the first width must equal the stem's
        monkeypatch.setattr(module, "STAGE_WIDTHS", (64, 24, 32, 40))
    options = TINY_OPTIONS | {"backbone": backbone, "width": 0.05, "weights": "random"}
    train(small_dataset, tmp_path / "run", variant="five-scales", **options)
    assert [h.grid.stride for h in load_model(tmp_path / "run").network.heads] == [32, 16, 8, 4, 2]


def test_an_interrupted_run_resumes_to_the_same_bytes_even_with_its_data_moved(
    small_dataset, tiny_signs, tmp_path
):
    class InterruptingWatcher(Watcher):
        def note(self, text):
            if text.startswith("Epoch 1/"):
                raise KeyboardInterrupt

    options = TINY_OPTIONS | {"epochs": 3}
    train(small_dataset, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        train(small_dataset, tmp_path / "parts", watcher=InterruptingWatcher(), **options)
    moved = shutil.move(small_dataset, tmp_path / "moved")
    assert train(moved, tmp_path / "parts", **options).seconds
    whole, parts = (
        (tmp_path / run / "model.safetensors").read_bytes() for run in ("whole", "parts")
    )
    assert whole == parts
    (tmp_path / "moved/labels/train/0.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(InputError, match="other images"):
        train(moved, tmp_path / "parts", **options)


def test_a_detector_trains_and_is_scored_on_the_emulator_as_on_the_cpu(
    small_dataset, tmp_path, caplog
):
    gpu = create_emulated_backend()
    for name, backend in ("cpu", None), ("gpu", gpu):
        train(small_dataset, tmp_path / name, backend=backend, **TINY_OPTIONS | {"epochs": 2})
    on_cpu, on_gpu = (Run.read(tmp_path / name).read_metrics() for name in ("cpu", "gpu"))
    assert [row["loss"] for row in on_gpu] == pytest.approx(
        [row["loss"] for row in on_cpu], rel=0.02
    )
    assert "without a CUDA graph" not in caplog.text


def test_a_trained_detector_scores_the_same_on_the_emulator(detector, tmp_path):
    write_street_dataset(tmp_path, {"test": 8}, seed=2)
    on_cpu, on_gpu = (
        evaluate(tmp_path, load_model(detector, b)) for b in (None, create_emulated_backend())
    )
    assert on_cpu.map50 > 0.75
    assert on_gpu.map50 == pytest.approx(on_cpu.map50, abs=0.01)


def test_fine_tuning_starts_from_the_models_boxes_and_keeps_the_classes_that_it_shares(
    detector, rng
):
    model, x = load_model(detector), Tensor(rng.random((1, 64, 64, 3), np.float32))
    network = replace_heads(model, [ImageClass(key, key) for key in ("tram", "bus")], spread=2.5)
    with no_grad():
        before, after = model.network(x).numpy(), network.eval()(x).numpy()
    np.testing.assert_allclose(after[..., [0, 1, 2, 3, 4, 6]], before[..., :6], atol=1e-5)


def test_a_fine_tuned_model_learns_new_classes_and_is_never_scored_on_either_training(
    streets, detector, small_dataset, tmp_path
):
    write_street_dataset(new := tmp_path / "new", {"train": 32, "test": 12}, seed=1)
    text = (new / "data.yaml").read_text()
    (new / "data.yaml").write_text(text.replace("car", "taxi").replace("bus", "tram"))
    train(new, tmp_path / "run", start=detector, epochs=6, validation=0)
    model = load_model(tmp_path / "run")
    assert [c.name for c in model.classes] == ["tram", "taxi", "pedestrian"]
    assert evaluate(new, model).map50 > 0.7
    assert np.isin(load_model(detector).seen, model.seen).all()


def test_large_frames_are_tiled_in_training_and_the_model_stores_their_scale(
    small_dataset, tmp_path
):
    write_street_dataset(wide := tmp_path / "wide", {"train": 2}, (1280, 128))
    trained = train(wide, tmp_path / "run", validation=0, **TINY_OPTIONS)
    assert trained.images > 20
    assert 0.5 < get_tiling(load_model(tmp_path / "run")).scale <= 1


def test_a_frame_with_too_many_tiles_is_named_before_training(small_dataset, tmp_path):
    write_street_dataset(small_dataset, {"val": 1}, (1500, 1500))
    write_street_dataset(small_dataset, {"train": 4, "val": 0})
    with pytest.raises(InputError, match=r"val/0\.png: a frame of 1500×1500"):
        train(small_dataset, tmp_path / "run", tile=32, **TINY_OPTIONS)
    assert not (tmp_path / "run").exists()


def test_default_epochs_cover_the_presets_sample_budget(small_dataset, tmp_path, monkeypatch):
    monkeypatch.setitem(config.PRESETS, "default", replace(config.DEFAULT, sample_budget=20))
    assert train(small_dataset, tmp_path / "run", **TINY_OPTIONS | {"epochs": None}).epochs == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--variant", "yolov9"], "no variant 'yolov9'"),
        (["--backbone", "vgg"], "no backbone 'vgg'"),
        (["--variant", "five-scales"], "no feature map at stride 2"),
        (["--size", "100"], "multiple of 32"),
        (["--width", "0"], "width"),
        (["--tile", "5"], "at least 32"),
        (["--weights", "a.safetensors"], "for a ResNet"),
        (["--batch-size", "10000000"], "doesn't fit in the memory of"),
        (["--from", "nowhere"], "no such model"),
    ],
)
def test_bad_options_are_rejected_before_anything_is_written(
    arguments, message, small_dataset, run_command, tmp_path
):
    [error] = run_command(
        "detect",
        "train",
        small_dataset,
        "--out",
        tmp_path / "run",
        "--backbone=patches",
        *arguments,
    ).errors
    assert message in error
    assert not (tmp_path / "run").exists()
