import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from scratchnet.data.boxes import Boxes
from scratchnet.data.frames import read_frames
from scratchnet.detection.metrics import compute_detection_metrics
from scratchnet.detection.predictor import Finder, load_model
from scratchnet.errors import InputError
from scratchnet.modelfile import read_tensors, write_tensors
from scratchnet_apps.demo.synthetic import draw_frame, write_street_dataset
from scratchnet_apps.detect.evaluation import evaluate
from scratchnet_apps.detect.inference import open_annotated_video
from scratchnet_apps.signs.inference import BUNDLED_MODEL
from tests.support.clips import read_video


@pytest.fixture
def photos(streets, tmp_path):
    """Two cameras with a file of the same name, and an empty road."""
    for camera, index in ("north", 0), ("south", 1):
        (tmp_path / "in" / camera).mkdir(parents=True)
        shutil.copy(streets / f"images/test/{index}.png", tmp_path / "in" / camera / "a.png")
    Image.new("RGB", (128, 128), "grey").save(tmp_path / "in/empty.jpg")
    return tmp_path / "in"


@pytest.fixture
def predict(run_command, detector):
    def run(*arguments):
        result = run_command("detect", "predict", *arguments, "--model", detector, "--json")
        return result.code, [json.loads(line) for line in result.out.splitlines()]

    return run


def test_panoramas_score_as_well_as_single_frames(streets, detector, tmp_path):
    write_street_dataset(tmp_path, {"test": 3}, (1500, 128), seed=5)
    model = load_model(detector)
    tiled, whole = (evaluate(tmp_path, model, tile=tile).map50 for tile in (None, 0))
    assert tiled > evaluate(streets, model).map50 - 0.05
    assert whole < 0.3


def test_a_bus_larger_than_the_networks_view_is_found(detector):
    rng, finder, targets, actual = np.random.default_rng(3), Finder(load_model(detector)), [], []
    for _ in range(96):  # with 24, sampling alone moves one model's AP between 0.80 and 0.97
        image, boxes = draw_frame(rng)
        targets.append(boxes[boxes.labels == 0].transform(4))
        actual.append(finder(image.resize((512, 512), Image.Resampling.BICUBIC)))
    assert min(Boxes.concatenate(targets).sizes[:, 0]) > 128
    assert compute_detection_metrics(targets, actual, 3).by_class[0].map50 > 0.75


def test_boxes_are_in_the_upright_images_pixels(photos, predict, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(photos / "north/a.png").rotate(90).save(tmp_path / "turned.png", exif=exif)
    _, (upright, turned) = predict(photos / "north/a.png", tmp_path / "turned.png")
    assert upright["boxes"] == turned["boxes"]
    assert upright["boxes"][0].keys() == {"label", "confidence", "xyxy"}


def test_annotated_images_labels_and_the_csv_match_the_json(photos, predict, tmp_path, read_files):
    before, table = read_files(photos), tmp_path / "a.csv"
    _, predictions = predict(
        photos, "--draw", tmp_path / "drawn", "--save-labels", photos, "--csv", table
    )
    assert read_files(tmp_path / "drawn").keys() == before.keys()
    assert before.items() <= read_files(photos).items()
    dataset = read_frames(photos)
    assert [c.name for c in dataset.classes] == ["bus", "car", "pedestrian"]
    for prediction, frame in zip(predictions, dataset.frames, strict=True):
        corners = np.reshape([box["xyxy"] for box in prediction["boxes"]], (-1, 4))
        np.testing.assert_allclose(np.sort(frame.boxes.xyxy, 0), np.sort(corners, 0), atol=0.01)
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [row["label"] for row in rows] == [
        "",
        *(b["label"] for a in predictions for b in a["boxes"]),
    ]
    assert float(rows[1]["right"]) == predictions[1]["boxes"][0]["xyxy"][2]


def test_corrected_labels_and_other_images_are_never_overwritten(
    photos, predict, tmp_path, read_files
):
    arguments = photos, "--draw", tmp_path / "drawn", "--save-labels", tmp_path / "labels"
    assert [predict(*arguments)[0] for _ in range(2)] == [0, 0]
    (corrected := tmp_path / "labels/north/a.txt").write_text("1 0.5 0.5 0.1 0.1\n")
    code, predictions = predict(*arguments)
    assert (code, ["error" in prediction for prediction in predictions]) == (
        1,
        [False, True, False],
    )
    assert predict(*arguments, "--overwrite")[0] == 1
    assert corrected.read_text() == "1 0.5 0.5 0.1 0.1\n"
    before = read_files(photos)
    assert predict(photos / "empty.jpg", "--draw", photos, "--overwrite")[0] == 1
    assert read_files(photos) == before


def test_labels_are_not_saved_in_a_dataset_with_other_class_indices(
    photos, detector, run_command, tmp_path
):
    arguments = (
        "detect",
        "predict",
        photos,
        "--model",
        detector,
        "--save-labels",
        tmp_path / "labels/val",
    )
    (tmp_path / "data.yaml").write_text("train: images\nnames: [car, bus, pedestrian]")
    assert "would be misread" in run_command(*arguments).errors[0]
    (tmp_path / "data.yaml").write_text("train: images\nnames: [bus, car, pedestrian, tram]")
    assert run_command(*arguments).code == 0


def test_a_image_with_a_large_color_profile_is_drawn_again(photos, predict, tmp_path):
    Image.open(photos / "north/a.png").save(
        tmp_path / "b.png", icc_profile=np.random.default_rng(0).bytes(9000)
    )
    assert [predict(tmp_path / "b.png", "--draw", tmp_path / "out")[0] for _ in range(2)] == [0, 0]


def test_a_drawing_without_boxes_is_not_replaced_when_it_is_the_input(photos, predict, tmp_path):
    source, out = photos / "south/a.png", tmp_path / "drawn"
    assert predict(source, "--draw", out, "--confidence", 1)[0] == 0
    before = (out / "a.png").read_bytes()
    code, (prediction,) = predict(out / "a.png", "--draw", out, "--overwrite")
    assert code == 1 and prediction["boxes"] and "overwritten" in prediction["error"]
    assert (out / "a.png").read_bytes() == before


def test_two_images_never_share_a_label_file(photos, predict, tmp_path):
    shutil.copy(photos / "south/a.png", photos / "north/a.jpg")
    _, predictions = predict(photos / "north", "--save-labels", tmp_path / "labels", "--overwrite")
    assert "would replace those of" in predictions[1]["error"]


def test_an_unreadable_file_gets_an_error_and_the_other_inputs_continue(
    photos, run_command, detector
):
    (photos / "broken.jpg").write_text("no")
    result = run_command("detect", "predict", photos, "--model", detector)
    assert result.code == 1
    assert [line.split()[1] for line in result.out.splitlines()[1:3]] == ["error", "nothing"]
    assert "%" in result.out.splitlines()[3]


def test_eval_matches_classes_by_name_and_writes_its_report(
    streets, detector, run_command, tmp_path
):
    shutil.copytree(streets, data := tmp_path / "data")
    (data / "data.yaml").write_text("test: images/test\nnames: [pedestrian, car, bus, unused]")
    for path in (data / "labels/test").iterdir():
        path.write_text("".join(f"{2 - int(x[0])}{x[1:]}\n" for x in path.read_text().splitlines()))
    plain, swapped = (
        run_command("detect", "eval", x, "--model", detector, "--json").out for x in (streets, data)
    )
    assert json.loads(plain) == json.loads(swapped)
    assert json.loads(plain).keys() >= {"map50", "map", "mean_precision", "recall", "images"}
    arguments = "detect", "eval", data, "--model", detector, "--report"
    assert "pedestrian" in run_command(*arguments, tmp_path / "a.html").out
    assert "pedestrian" in (tmp_path / "a.html").read_text()
    assert "overwritten" in run_command(*arguments, detector / "report.html").errors[0]


def test_anchors_are_those_that_a_training_chooses(streets, detector, run_command, tmp_path):
    result = run_command(
        "detect", "anchors", streets, "--size=128", "--plot", tmp_path / "a.html", "--json"
    )
    actual, heads = json.loads(result.out), load_model(detector).network.heads
    assert actual["anchors"] == [
        list(anchor) for head in heads[::-1] for anchor in head.grid.anchors
    ]
    assert actual["mean_iou"] > actual["stock_mean_iou"]
    assert "<img" in (tmp_path / "a.html").read_text()


def test_info_lists_a_detectors_layers(detector, run_command):
    shown = json.loads(run_command("info", detector, "--json").out)
    assert [layer["shape"] for layer in shown["layers"] if layer["name"] == "Head"][-1] == [3072, 8]


@pytest.mark.parametrize("damage", [{"size": [100_000, 128]}, {"size": [128]}, {"scale": 1e300}])
def test_a_classifier_or_a_damaged_model_is_rejected(
    damage, photos, detector, run_command, tmp_path
):
    arrays, header = read_tensors(detector / "model.safetensors")
    header["details"]["framing"] |= damage
    write_tensors(tmp_path / "model.safetensors", arrays, header)
    for model, message in (BUNDLED_MODEL, "detect train"), (tmp_path, "can't be rebuilt"):
        assert message in run_command("detect", "predict", photos, "--model", model).errors[0]


@pytest.fixture
def draw(tmp_path):
    def draw(content, frames, last_result=None):
        (source := tmp_path / "in.mp4").write_bytes(content)
        with open_annotated_video(source, ["car"], tmp_path / "out.mp4") as write_frame:
            for index in range(frames):
                write_frame(Image.new("RGB", (32, 32)), Boxes.of([4, 4, 20, 20], 0), index / 2)
            if last_result:
                raise last_result

    return draw


@pytest.mark.parametrize(
    ("content", "frames", "last_result", "remaining"),
    [
        (b"road", 5, KeyboardInterrupt(), 8),
        (b"road", 0, InputError("it can't be opened"), 8),
        (b"road", 5, InputError("it is truncated"), 5),
        (b"another road", 5, None, 8),
    ],
)
def test_an_annotated_video_is_replaced_only_by_a_complete_one_of_the_same_source(
    content, frames, last_result, remaining, draw, tmp_path
):
    draw(b"road", 8)
    with pytest.raises(type(last_result) if last_result else InputError):
        draw(content, frames, last_result)
    assert len(read_video(tmp_path / "out.mp4")) == remaining
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.mp4", "out.mp4"]
