"""What the label formats add to checking, training and scoring."""

import json

import numpy as np
import pytest

from scratchnet.backends.portable.resampling import PADDING_COLOR
from scratchnet.data import use_legacy_rules
from scratchnet.data.boxes import Boxes
from scratchnet.data.frames import read_frames, split_frames
from scratchnet.detection.metrics import compute_detection_metrics
from scratchnet.detection.mosaic import ImagePyramidCache
from scratchnet.detection.predictor import load_model
from scratchnet.detection.tiling import TilingConfig
from scratchnet.errors import InputError
from scratchnet.training.runs import Run
from scratchnet.watcher import SILENT
from scratchnet_apps.common.training import LoadedData, load_run_data
from scratchnet_apps.detect import evaluation, training
from tests.apps.conftest import skip_detection_plots
from tests.data.frames import samples
from tests.data.frames.samples import make_coco_record, make_kitti_text, save_image, write_file

TINY_OPTIONS = {"backbone": "patches", "width": 0.25, "size": 64, "epochs": 1, "batch_size": 2}
KITTI_ROWS = make_kitti_text(
    [("car", 8, 4, 40, 20), ("bus", 0, 25, 20, 40), ("DontCare", 50, 0, 80, 40)]
)


@pytest.fixture
def no_plots(monkeypatch):
    skip_detection_plots(monkeypatch)


def write_kitti(root):
    for name in ("train/a", "train/b", "val/c"):
        save_image(root / f"{name}.png")
        write_file(root / f"{name}.txt", KITTI_ROWS)
    return root


def test_check_names_the_format_and_counts_the_repairs(tmp_path, run_command):
    data = write_kitti(tmp_path / "data")
    write_file(data / "train/b.txt", make_kitti_text([("car", 8, 4, 8, 20)]))
    arguments = "detect", "check", data, "--sheet", tmp_path / "sheet.png"
    report = json.loads(run_command(*arguments, "--json").out)
    assert (report["form"], report["classes"]) == ("KITTI", {"bus": 2, "car": 2})
    assert (report["ignore_regions"], report["repairs"]["zero_area"]) == (2, 1)
    rows = [line.split() for line in run_command(*arguments).out.splitlines()]
    assert ["zero-area", "boxes", "dropped", "1"] in rows


def test_an_ignore_region_is_masked_for_training_and_is_part_of_the_digest(tmp_path):
    data = read_frames(write_kitti(tmp_path))
    pyramid = ImagePyramidCache(data.root, data.frames[:1], TilingConfig((80, 80)), SILENT)
    assert (pyramid.read_crop(0, [50, 0, 80, 40]) == PADDING_COLOR).all()
    assert len(pyramid.levels[0].boxes) == 2
    write_file(tmp_path / "train/a.txt", KITTI_ROWS.replace(" 50 ", " 60 "))
    assert split_frames(read_frames(tmp_path)).digest != split_frames(data).digest


def test_a_detection_of_any_class_in_an_ignore_region_is_not_scored(tmp_path, no_plots):
    data = write_kitti(tmp_path / "data")
    training.train(data, tmp_path / "run", **TINY_OPTIONS)
    (frame,) = read_frames(data).get_split("validation")
    ((_, targets, _),) = evaluation.DetectionEvaluator(
        load_model(tmp_path / "run"), data, [frame]
    ).results
    inside = Boxes.of([(55, 5, 65, 15)] * 2, [0, 1], 1)
    detections = Boxes.concatenate([inside, Boxes.of(frame.boxes.xyxy, frame.boxes.labels, 0.5)])
    assert compute_detection_metrics([frame.boxes], [detections], 2).map == 0.5
    metrics = compute_detection_metrics([targets], [detections], 2)
    assert (metrics.map, metrics.mean_precision, metrics.recall) == (1, 1, 1)


def test_ap_by_size_uses_cocos_area_as_pycocotools_does(tmp_path):
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    rng, size = np.random.default_rng(0), (400, 400)
    corners = rng.uniform(0, 200, (60, 2))
    xyxy = np.hstack([corners, corners + rng.uniform(20, 190, (60, 1))])
    content = make_coco_record({"a.png": [("car", *box) for box in xyxy.tolist()]}, size) | {
        "info": {}
    }
    for annotation_id, record in enumerate(content["annotations"], 1):
        area = record["bbox"][2] * record["bbox"][3] * rng.uniform(0.1, 0.9)
        record |= {"id": annotation_id, "iscrowd": 0, "area": area}
    save_image(tmp_path / "a.png", samples.draw_scene(0, size))
    reference = coco.COCO(write_file(tmp_path / "all.json", json.dumps(content)))
    detections = Boxes.of(xyxy + rng.normal(0, 4, xyxy.shape), 0, rng.random(60))
    results = [
        {"image_id": 70, "category_id": 5, "bbox": [*box[:2], *sides], "score": confidence}
        for box, sides, confidence in zip(
            detections.xyxy, detections.sizes, detections.confidences, strict=True
        )
    ]
    expected = cocoeval.COCOeval(reference, reference.loadRes(results), "bbox")
    expected.evaluate(), expected.accumulate(), expected.summarize()
    by_size = compute_detection_metrics(
        [read_frames(tmp_path).frames[0].boxes], [detections], 3
    ).by_size
    actual = [by_size[name]["map"] for name in ("small", "medium", "large")]
    assert actual == pytest.approx(expected.stats[3:6], abs=1e-12)


def write_backgrounds(root, count):
    samples.write_roboflow_yolo(root)
    for index in range(count):
        save_image(root / f"train/images/{index}.png")


def write_rotated(root):
    file = samples.write_roboflow_coco(root) / "train/_annotations.coco.json"
    content = json.loads(file.read_text())
    content["annotations"][1]["attributes"] = {"rotation": 90}
    write_file(file, json.dumps(content))


def write_tracked(root):
    write_file(samples.write_roboflow_yolo(root) / "train/labels/b.txt", "1 0.3 0.3 0.4 0.4 0.9 1")


def write_blank_name(root):
    write_file(samples.write_labelimg(root) / "train/classes.txt", "car\n\nbus\nvan")
    write_file(root / "train/b.txt", "2 .5 .5 .5 .5")


def write_chinese_splits(root):
    (samples.write_flat_voc(root) / "valid").rename(root / "验证集")


# Each digest is in the settings.json that the earlier rules wrote for the data.
LEGACY_DATA = {
    "backgrounds": (lambda root: write_backgrounds(root, 1), "ad3196e67ddf2e11"),
    "mostly missing": (lambda root: write_backgrounds(root, 9), "ad3196e67ddf2e11"),
    "rotated": (write_rotated, "e7ae7f46d2dbd048"),
    "tracked": (write_tracked, "89ab3c79e3e281f7"),
    "blank name": (write_blank_name, "e6e9b723573ecf3a"),
    "chinese splits": (write_chinese_splits, "a40fabbb0bc347b0"),
}


@pytest.mark.parametrize(("write_data", "digest"), LEGACY_DATA.values(), ids=LEGACY_DATA)
def test_a_run_gets_the_data_that_it_began_with(write_data, digest, tmp_path):
    write_data(data := tmp_path / "data")
    settings = {"format": 1, "job": "detect train", "options": {}, "data": digest, "plan": None}
    run = write_file(tmp_path / "run/settings.json", json.dumps(settings)).parent

    def load():
        split = split_frames(read_frames(data))
        return LoadedData(split, split.digest, [])

    assert load_run_data(load, run, SILENT).digest.startswith(digest)
    current = read_frames(data)
    assert current.faults or not split_frames(current).digest.startswith(digest)


def test_a_legacy_run_resumes_and_changed_data_is_still_rejected(tmp_path, no_plots):
    write_backgrounds(data := tmp_path / "data", 1)
    with use_legacy_rules():
        training.train(data, run := tmp_path / "run", **TINY_OPTIONS)
    expected = (model := run / "model.safetensors").read_bytes()
    model.unlink()
    assert not Run.read(run).is_finished
    training.train(data, run, **TINY_OPTIONS)
    assert model.read_bytes() == expected
    write_file(data / "train/labels/b.txt", "0 .5 .5 .5 .5")
    with pytest.raises(InputError, match="other images"):
        training.train(data, run, **TINY_OPTIONS)
