import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from scratchnet import models, nn
from scratchnet.data.dataset import read_catalog
from scratchnet.errors import InputError
from scratchnet.training import fitting
from scratchnet.training.runs import Run
from scratchnet.watcher import Watcher
from scratchnet_apps.demo.synthetic import write_weather_dataset
from scratchnet_apps.weather import config, finetuning
from scratchnet_apps.weather.evaluation import evaluate
from scratchnet_apps.weather.inference import load_model
from scratchnet_apps.weather.training import train
from tests.apps.weather.tiny import (
    MEMBERS,
    ONE_MEMBER,
    ONE_MEMBER_ARGUMENTS,
    RANDOM_WEIGHTS,
    TRAINING,
)


class RecordingWatcher(Watcher):
    """Records notes, and raises `KeyboardInterrupt` at the `count`th that starts with `stop_at`."""

    def __init__(self, stop_at=None, count=1):
        self.notes, self.stop_at, self.count = [], stop_at, count

    def note(self, text):
        self.notes.append(text)
        if self.stop_at and sum(n.startswith(self.stop_at) for n in self.notes) == self.count:
            raise KeyboardInterrupt

    def join_notes_before_training(self):
        return " ".join(self.notes).partition("Epoch")[0]


def test_a_run_holds_the_vote_its_members_their_metrics_and_a_report(weather_run, roads):
    files = {
        p.relative_to(weather_run).as_posix() for p in weather_run.rglob("[!.]*") if p.is_file()
    }
    entry = "model.safetensors", "metrics.jsonl"
    inner = {f"members/{name}/{file}" for name in MEMBERS for file in entry}
    assert files == {*entry, "settings.json", "report.html", *inner}
    rows = Run.read(weather_run).read_metrics()
    assert [(row["member"], row["epoch"]) for row in rows] == [
        (name, epoch) for name in MEMBERS for epoch in (1, 2)
    ]
    score = evaluate(roads, load_model(weather_run))
    assert (score.split, score.images, {*score.members}) == ("test", 9, {*MEMBERS})
    assert score.accuracy > 0.6
    expected = evaluate(roads, load_model(weather_run / "members" / MEMBERS[1]))
    assert expected.accuracy == score.members[MEMBERS[1]]


def train_briefly(data, directory, **options):
    """Train all three members for two epochs that `min_steps` lengthens only slightly."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(config.PRESETS, "default", replace(TRAINING, min_steps=8))
        return train(data, directory, weights=RANDOM_WEIGHTS, **options)


@pytest.fixture(scope="module")
def brief_run(roads, tmp_path_factory):
    train_briefly(roads, directory := tmp_path_factory.mktemp("brief"))
    return directory


def test_an_interrupted_run_resumes_to_the_same_bytes(brief_run, roads, tmp_path, read_files):
    with pytest.raises(KeyboardInterrupt):
        train_briefly(roads, tmp_path, watcher=RecordingWatcher("Epoch", 3))
    train_briefly(roads, tmp_path, watcher=(watcher := RecordingWatcher()))
    assert sum(note.startswith("Epoch") for note in watcher.notes) == 3
    actual, expected = read_files(tmp_path), read_files(brief_run)
    assert [name for name in expected if actual[name] != expected[name]] == []


def test_a_finished_run_is_kept_even_without_its_members(weather_run, roads, tmp_path, read_files):
    directory = shutil.copytree(
        weather_run, tmp_path / "run", ignore=shutil.ignore_patterns("members")
    )
    before = read_files(directory) | {"report.html": None}
    assert train(roads, directory, weights=RANDOM_WEIGHTS).seconds == 0
    assert read_files(directory) | {"report.html": None} == before
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        train(roads, directory, weights=RANDOM_WEIGHTS, seed=1)


def test_a_line_of_metrics_without_its_loss_is_named(weather_run, roads, tmp_path):
    path = shutil.copytree(weather_run, tmp_path / "run") / "metrics.jsonl"
    path.write_text(path.read_text().replace('"loss"', '"lost"', 1))
    with pytest.raises(InputError, match=r"metrics\.jsonl, line 1: .*`loss`"):
        train(roads, path.parent, weights=RANDOM_WEIGHTS)


def test_the_test_images_change_nothing_in_the_model(brief_run, roads, tmp_path):
    data = shutil.copytree(roads, tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    assert train_briefly(data, tmp_path / "run").test is None
    actual, expected = (run / "model.safetensors" for run in (tmp_path / "run", brief_run))
    assert actual.read_bytes() == expected.read_bytes()


def test_the_papers_preset_splits_six_two_two_and_averages_its_runs(tmp_path, monkeypatch):
    paper = replace(config.PAPER, recipe=replace(config.PAPER.recipe, batch_size=4), size=32)
    monkeypatch.setitem(config.PRESETS, "paper", paper)
    write_weather_dataset(data := tmp_path / "data", {"fog": 10, "sun": 10})
    trained = train(data, tmp_path / "run", preset="paper", epochs=1, runs=2, **ONE_MEMBER)
    assert (trained.images, trained.validation.images, trained.test.images) == (12, 4, 4)
    first, second = (load_model(tmp_path / "run" / part) for part in ("", "repeats/2"))
    scores = [evaluate(data, model) for model in (first, second)]
    assert [(score.split, score.images) for score in scores] == [("test", 4)] * 2
    assert trained.mean_accuracy == pytest.approx(np.mean([score.accuracy for score in scores]))
    assert not np.array_equal(*(m.network.parameters()[0].numpy() for m in (first, second)))


def test_two_very_imbalanced_classes_are_both_learned(tmp_path):
    write_weather_dataset(tmp_path / "data" / "train", {"sun": 80, "fog": 4})
    write_weather_dataset(tmp_path / "data" / "test", {"sun": 10, "fog": 10}, seed=1)
    assert min(train(tmp_path / "data", tmp_path / "run", **ONE_MEMBER).test.recall.values()) >= 0.8


def test_pretrained_weights_are_unchanged_in_the_frozen_stages(roads, tmp_path, monkeypatch):
    with nn.seeded(5):
        published = models.build("resnet18", 3).state_dict()
    monkeypatch.setattr(finetuning.models, "find_weights", lambda *args: "weights")
    monkeypatch.setattr(models, "load_pretrained", lambda to, _: str(to.load_state_dict(published)))
    train(roads, tmp_path, members=["resnet18"], epochs=2)
    actual = load_model(tmp_path).network.members["resnet18"].layers[1].state_dict()
    frozen = tuple(f"stages.{stage}." for stage in range(TRAINING.frozen_stages))
    kept = {path for path, array in actual.items() if np.array_equal(array, published[path])}
    assert kept == {path for path in actual if path.startswith(frozen)}


def test_random_initialization_is_announced_before_any_training(roads, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        watcher = RecordingWatcher("resnet18: ")
        train(
            roads,
            tmp_path,
            members=["resnet18", "alexnet"],
            weights=ONE_MEMBER["weights"],
            watcher=watcher,
        )
    assert (
        "resnet18 will start from random weights, as asked" in watcher.join_notes_before_training()
    )
    assert "alexnet will start from random weights, as none" in watcher.join_notes_before_training()


@pytest.mark.parametrize(("split", "name"), [("val", "validation"), ("test", "test")])
def test_a_class_that_a_held_out_split_lacks_is_named_first(roads, tmp_path, split, name):
    shutil.rmtree(shutil.copytree(roads, tmp_path / "data") / split / "rain")
    trained = train(
        tmp_path / "data",
        tmp_path / "run",
        epochs=1,
        watcher=(watcher := RecordingWatcher()),
        **ONE_MEMBER,
    )
    assert f"The {name} split has no images of rain" in watcher.join_notes_before_training()
    assert [*getattr(trained, name).recall] == ["fog", "sun"]


def get_train_error(run_command, data, out, *arguments):
    (line,) = run_command("weather", "train", data, "--out", out, *arguments).errors
    assert not out.exists()
    return line


def test_a_class_with_too_few_images_to_split_is_rejected(run_command, tmp_path):
    write_weather_dataset(tmp_path / "data", {"sun": 5, "fog": 5, "snow": 1})
    line = get_train_error(run_command, tmp_path / "data", tmp_path / "run", *ONE_MEMBER_ARGUMENTS)
    assert "class `snow` has 1 image(s), too few to split" in line


def test_a_class_with_no_training_images_is_rejected(run_command, roads, tmp_path):
    shutil.rmtree(shutil.copytree(roads, tmp_path / "data") / "train" / "rain")
    line = get_train_error(run_command, tmp_path / "data", tmp_path / "run", *ONE_MEMBER_ARGUMENTS)
    assert "class `rain` has no training images" in line


def test_an_absent_hub_is_found_before_the_first_member_trains(
    run_command, roads, tmp_path, monkeypatch
):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    line = get_train_error(run_command, roads, tmp_path / "run", "--weights", "resnet18=random")
    assert "timm/resnet18.a1_in1k" in line and "--weights cbam-resnet18=FILE" in line


def test_a_batch_that_cannot_fit_is_rejected(run_command, roads, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "get_host_memory", lambda: 2**30)
    line = get_train_error(
        run_command, roads, tmp_path / "run", *ONE_MEMBER_ARGUMENTS, "--batch-size", 10**6
    )
    assert "resnet18: A batch of 1,000,000 images doesn't fit in the memory of" in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--members", "resnet19"], "no such network"),
        (["--members", ","], "at least one member"),
        (["--members", "resnet18,ResNet18"], "listed twice"),
        (["--weights", "resnet18"], "NAME=FILE"),
        (["--weights", "resnet50=x"], "not a member"),
        (["--weights", "resnet18=absent.safetensors"], "absent.safetensors: it can't be read"),
        (["--size", "4000"], "from 80 to 256"),
    ],
)
def test_a_bad_option_gets_one_line(run_command, roads, tmp_path, arguments, message):
    assert message in get_train_error(run_command, roads, tmp_path / "run", *arguments)


def test_the_command_prints_the_documented_json(run_command, roads, tmp_path):
    arguments = "weather", "train", roads, "--out", tmp_path, *ONE_MEMBER_ARGUMENTS, "--epochs", 1
    result = json.loads(run_command(*arguments, "--json").out)
    assert result["images"] == len(read_catalog(roads).get_split("train"))
    assert result["images_per_second"] == pytest.approx(24 / result["seconds"])
    assert result["parameters"] == load_model(tmp_path).network.count_parameters()
    assert f"{result['test']['accuracy']:.2%}" in run_command(*arguments).out


def test_test_images_that_were_trained_or_validated_on_are_counted(roads, tmp_path):
    data = shutil.copytree(roads, tmp_path / "data")
    for split in "train", "val":
        shutil.copy(data / split / "fog" / "0.png", data / "test" / "fog" / f"{split}.png")
    trained = train(
        data, tmp_path / "run", epochs=1, watcher=(watcher := RecordingWatcher()), **ONE_MEMBER
    )
    assert trained.test.images == 9
    assert [note[-3:] for note in watcher.notes if "excluded" in note] == [": 1"] * 2
    assert "used to validate the model: 1" in (tmp_path / "run" / "report.html").read_text()
