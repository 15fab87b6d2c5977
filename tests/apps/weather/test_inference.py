"""`eval`, `predict`, `explain`, and the report."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from scratchnet import models, nn
from scratchnet.data.images import read_square
from scratchnet.modelfile import Model
from scratchnet.training.scoring import classify
from scratchnet_apps.common import report as pages
from scratchnet_apps.demo.synthetic import write_weather_dataset
from scratchnet_apps.weather import report
from scratchnet_apps.weather import report as survey
from scratchnet_apps.weather.evaluation import compute_reliability
from scratchnet_apps.weather.gradcam import compute_gradcam
from scratchnet_apps.weather.inference import load_model
from scratchnet_apps.weather.training import train
from tests.apps.weather.reference import classify_with_each_member
from tests.apps.weather.tiny import MEMBERS, ONE_MEMBER


def parse_json_lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_predict_matches_the_saved_network_and_eval_matches_predict(
    run_command, weather_run, roads
):
    predictions = parse_json_lines(
        run_command("weather", "predict", roads / "test", "--model", weather_run, "--json")
    )
    pixels = np.stack([read_square(prediction["path"], 256) for prediction in predictions])
    expected = classify(load_model(weather_run).network, pixels)
    assert [prediction["class_id"] for prediction in predictions] == expected.argmax(1).tolist()
    np.testing.assert_allclose([a["confidence"] for a in predictions], expected.max(1), atol=1e-5)
    [score] = parse_json_lines(
        run_command("weather", "eval", roads, "--model", weather_run, "--json")
    )
    assert score["accuracy"] == np.mean([f"/{a['label']}/" in a["path"] for a in predictions])
    assert score["unsure"] == sum(prediction["unsure"] for prediction in predictions)
    assert "recall of" in run_command("weather", "eval", roads, "--model", weather_run).out


def test_eval_matches_classes_by_name_when_the_data_lacks_one(
    run_command, weather_run, roads, tmp_path
):
    shutil.rmtree(shutil.copytree(roads / "test", tmp_path / "data") / "fog")
    arguments = "--model", weather_run, "--json"
    whole, part = (
        parse_json_lines(run_command("weather", "eval", d, *arguments))[0]
        for d in (roads, tmp_path / "data")
    )
    assert part["recall"] == {name: whole["recall"][name] for name in ("rain", "sun")}


@pytest.mark.parametrize("verb", ["predict", "explain"])
def test_an_unreadable_file_gets_an_error_and_the_other_inputs_continue(
    run_command, weather_run, roads, tmp_path, verb
):
    directory = shutil.copytree(roads / "train" / "fog", tmp_path / "in")
    (directory / "0.png").write_text("not an image")
    shutil.copy(roads / "test" / "sun" / "0.png", directory / "9.png")
    where = ("--csv", tmp_path / "t.csv") if verb == "predict" else ("--out", tmp_path / "out")
    result = run_command("weather", verb, directory, "--model", weather_run, "--json", *where)
    assert (result.code, ["error" in line for line in parse_json_lines(result)]) == (
        1,
        [True] + [False] * 8,
    )
    if verb == "predict":
        with (tmp_path / "t.csv").open(encoding="utf-8-sig") as file:
            assert [*csv.DictReader(file)][-1]["label"] == "sun"
    else:
        assert [line["label"] for line in parse_json_lines(result)[-2:]] == ["fog", "sun"]
        assert {*parse_json_lines(result)[-1]["members"]} == {*MEMBERS}


def test_a_sign_model_is_rejected(run_command, roads, tmp_path):
    Model(nn.Linear(1, 1), (), 32, "signs").save(tmp_path / "model")
    (line,) = run_command("weather", "eval", roads, "--model", tmp_path / "model").errors
    assert "this is a signs model" in line


def test_heat_map_paths_mirror_the_inputs_and_never_collide(
    run_command, weather_run, roads, tmp_path
):
    for name in "a/x.png", "a/x.jpg", "b/x.png":
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(roads / "test" / "fog" / "0.png", path)
    inputs, out = (tmp_path / "in" / "a", tmp_path / "in" / "b" / "x.png"), tmp_path / "out"
    assert (
        run_command("weather", "explain", *inputs, "--model", weather_run, "--out", out).code == 0
    )
    sheets = {path.relative_to(out).as_posix() for path in out.rglob("*.png")}
    assert sheets == {"a/x.png.cam.png", "a/x.jpg.cam.png", "b/x.png.cam.png"}
    assert Image.open(out / "b" / "x.png.cam.png").width > 900
    (line,) = run_command(
        "weather", "explain", *inputs, "--model", weather_run, "--out", inputs[0] / "o"
    ).errors
    assert "its images would be among the inputs in" in line


class MeanColorBackbone(models.Backbone):
    """Its features are the mean colors of 4 × 4 cells, and `head` is its classifier's weight."""

    def __init__(self, head):
        self.stages, self.pool = (nn.AvgPool2d(4),), nn.GlobalAvgPool()
        self.head = nn.Linear(3, 3)
        self.head.weight.data[...] = head


def test_heat_maps_from_a_folded_copy_match(rng):
    with nn.seeded(0):
        member = nn.Sequential(
            nn.Resize(32), models.ResNet(3, 18, pooling="eigen", channels=8, short=True)
        )
    ensemble = models.Ensemble({"member": member}, models.Vote("A", [1]))
    pixels = rng.integers(256, size=(1, 32, 32, 3), dtype=np.uint8)
    actual, expected = (compute_gradcam(ensemble, pixels, x) for x in (nn.fold(ensemble), None))
    np.testing.assert_allclose(actual.member_heatmaps, expected.member_heatmaps, atol=1e-2)


def test_the_votes_heat_map_averages_the_members_that_agree_with_it():
    # A red patch at the top left, and a green one at the bottom right.
    pixels = np.zeros((1, 32, 32, 3), np.uint8)
    pixels[0, :8, :8, 0] = pixels[0, 24:, 24:, 1] = 255
    heads = {
        "red": np.diag([40, 0, 0]),
        "green": np.diag([0, 20, 0]),
        "redder": np.diag([60, 0, 0]),
    }
    members = {
        name: nn.Sequential(nn.Resize(32), MeanColorBackbone(head)) for name, head in heads.items()
    }
    actual = compute_gradcam(models.Ensemble(members, models.Vote("A", [1 / 3] * 3)), pixels)
    assert actual.member_probabilities.argmax(2).ravel().tolist() == [0, 1, 0]
    assert actual.member_heatmaps[:, 0, [2, 29], [2, 29]].tolist() == [[1, 0], [0, 1], [1, 0]]
    assert (actual.ensemble_heatmaps[0, 2, 2], actual.ensemble_heatmaps[0, 12:].max()) == (1, 0)


def test_attention_and_covariance_heat_maps_match_on_every_back_end(weather_run, roads, backend):
    pixels = np.stack([read_square(roads / "test" / "sun" / "0.png", 256)])
    actual, expected = (
        compute_gradcam(load_model(weather_run, b).network, pixels) for b in (backend, None)
    )
    np.testing.assert_allclose(
        actual.member_probabilities,
        classify_with_each_member(load_model(weather_run).network, pixels),
        atol=1e-3,
    )
    assert actual.member_heatmaps.max((1, 2, 3)).tolist() == [1] * len(MEMBERS)
    np.testing.assert_allclose(actual.member_heatmaps, expected.member_heatmaps, atol=1e-2)


def test_reliability_gives_the_count_confidence_and_accuracy_of_each_bin():
    firsts = np.array([0.62, 0.68, 1, 0.04])
    actual = compute_reliability(np.stack([firsts, 1 - firsts], 1), np.array([0, 1, 0, 1]))
    np.testing.assert_allclose(actual, [[2, 2], [0.65, 0.98], [0.5, 1]])


def test_the_report_has_every_section(weather_run):
    page = (weather_run / "report.html").read_text()
    titles = (
        "Members",
        "Rules",
        "Confusion matrix",
        "Misclassified images",
        "Grad-CAM",
        "The data",
    )
    assert [title for title in titles if f"<h2>{title}</h2>" not in page] == []
    assert all(
        argument in page for argument in ("Calibration", "Brightness", "Image sizes", *MEMBERS)
    )


def test_class_names_are_escaped_in_the_report_and_its_plots(tmp_path, monkeypatch):
    for module in report, survey:
        monkeypatch.setattr(module, "create_axes", pages.create_axes)
        monkeypatch.setattr(module, "render_plot", pages.render_plot)
    write_weather_dataset(data := tmp_path / "data", {"fog": 3, "sun": 3})
    (data / "fog").rename(data / r"<b>$\frac$")
    (data / "sun").rename(data / "晴天")
    train(data, tmp_path / "run", epochs=1, **ONE_MEMBER)
    page = (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page and r"&lt;b&gt;$\frac$" in page and "晴天" in page


def test_explain_writes_neither_among_the_inputs_nor_over_another_images_output(
    run_command, weather_run, roads, tmp_path
):
    data, arguments = shutil.copytree(roads / "test", tmp_path / "in"), ("weather", "explain")
    assert run_command(
        *arguments, data / "fog", data / "sun", "--model", weather_run, "--out", data
    ).errors
    results = [
        run_command(
            *arguments, data / name / "0.png", "--model", weather_run, "--out", tmp_path / "out"
        )
        for name in ("fog", "fog", "sun")
    ]
    assert [result.code for result in results] == [0, 0, 1]
    assert "it is of another image" in results[2].out


def test_explain_accepts_a_one_pixel_high_image_and_continues_after_an_overlong_name(
    run_command, weather_run, tmp_path
):
    (directory := tmp_path / "in").mkdir()
    for name in "a" * 250, "b":
        Image.new("RGB", (1000, 1)).save(directory / f"{name}.png")
    result = run_command(
        "weather", "explain", directory, "--model", weather_run, "--out", tmp_path / "o", "--json"
    )
    assert ["error" in line for line in parse_json_lines(result)] == [True, False]


def test_info_lists_each_members_layers(run_command, weather_run):
    metadata = json.loads(run_command("info", weather_run, "--json").out)
    assert {layer["name"].split()[0] for layer in metadata["layers"]} == {*MEMBERS}
    assert sum(layer["parameters"] for layer in metadata["layers"]) == metadata["parameters"]
    assert "{" not in run_command("info", weather_run).out
