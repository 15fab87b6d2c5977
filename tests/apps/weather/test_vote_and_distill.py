"""`vote` and `distill`, which start from trained models and must preserve their splits."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from scratchnet import get_backend
from scratchnet.data.augment import Augmentation
from scratchnet.data.batches import ImageBatches
from scratchnet.data.images import read_square
from scratchnet.errors import InputError
from scratchnet.training.scoring import classify
from scratchnet_apps.demo.synthetic import write_weather_dataset
from scratchnet_apps.weather.distillation import DistillationBatches, distill
from scratchnet_apps.weather.evaluation import evaluate
from scratchnet_apps.weather.inference import has_detectors, load_model
from scratchnet_apps.weather.training import train
from scratchnet_apps.weather.voting import vote
from tests.apps.weather.reference import classify_with_each_member
from tests.apps.weather.tiny import MEMBERS, ONE_MEMBER


@pytest.fixture(scope="module")
def unsplit_runs(tmp_path_factory):
    """Data with no splits of its own, and two runs that split it differently."""
    directory = tmp_path_factory.mktemp("unsplit")
    write_weather_dataset(directory / "data", {"fog": 15, "sun": 15})
    for seed in 0, 1:
        train(directory / "data", directory / f"{seed}", seed=seed, epochs=1, **ONE_MEMBER)
    return directory


def test_voting_on_a_runs_members_reproduces_its_model(run_command, weather_run, roads, tmp_path):
    members = (weather_run / "members" / name for name in MEMBERS)
    reply = run_command("weather", "vote", *members, "--data", roads, "--out", tmp_path, "--json")
    assert json.loads(reply.out)["test"]["images"] == 9
    actual, expected = (run / "model.safetensors" for run in (tmp_path, weather_run))
    assert actual.read_bytes() == expected.read_bytes()


def test_a_duplicate_member_gets_one_vote(weather_run, roads, tmp_path):
    result = vote([weather_run, weather_run / "members" / "resnet18"], roads, tmp_path, rule="B")
    assert (result.rule, sorted(result.validation.members)) == ("B", sorted(MEMBERS))


def test_a_vote_is_selected_on_images_that_no_member_was_trained_on(unsplit_runs, tmp_path):
    runs = unsplit_runs / "0", unsplit_runs / "1"
    shared = np.intersect1d(*(load_model(run).held.validation for run in runs))
    result = vote(runs, unsplit_runs / "data", tmp_path)
    assert 0 < result.validation.images == len(shared) < 6
    assert sorted(result.validation.members) == ["resnet18", "resnet18-2"]
    score = evaluate(unsplit_runs / "data", load_model(tmp_path))
    assert (score.split, score.images) == ("validation", len(shared))


def test_a_vote_on_training_images_only_is_refused(weather_run, roads, tmp_path):
    with pytest.raises(InputError, match="all 24 images that could be scored repeat a training"):
        vote([weather_run], roads / "train", tmp_path)


def test_models_with_different_classes_are_refused(weather_run, unsplit_runs, roads, tmp_path):
    with pytest.raises(InputError, match=r"its classes \(fog, sun\) are not those of"):
        vote([weather_run, unsplit_runs / "0"], roads, tmp_path)


@pytest.fixture(scope="module")
def student(unsplit_runs):
    """A student of run 0, distilled with another seed."""
    teacher, directory = load_model(unsplit_runs / "0"), unsplit_runs / "student"
    distill(
        unsplit_runs / "data", teacher, directory, weights=ONE_MEMBER["weights"], epochs=1, seed=1
    )
    return load_model(directory)


def test_a_student_has_an_outlier_detector(student):
    assert has_detectors(student)


def test_a_student_keeps_its_teachers_split_for_any_seed(student, unsplit_runs):
    teacher = load_model(unsplit_runs / "0")
    assert np.array_equal(student.seen, teacher.seen)
    assert np.array_equal(student.held.validation, teacher.held.validation)


def test_a_student_learns_from_the_teacher_and_not_from_the_labels(
    run_command, weather_run, tmp_path
):
    """The training labels are swapped, so a student of the labels would have a recall near 0.

    Rain is left out: whether so brief a training separates it from both depends on rounding.
    """
    data = tmp_path / "data"
    for seed, (split, count) in enumerate({"train": 24, "val": 4, "test": 20}.items(), start=3):
        write_weather_dataset(data / split, {"fog": count, "sun": count}, seed)
    for old, new in ("fog", "was-fog"), ("sun", "fog"), ("was-fog", "sun"):
        (data / "train" / old).rename(data / "train" / new)
    arguments = (
        data,
        "--model",
        weather_run,
        "--out",
        tmp_path / "run",
        "--weights",
        "resnet18=random",
    )
    result = json.loads(run_command("weather", "distill", *arguments, "--epochs", 12, "--json").out)
    assert result["parameters"] < load_model(weather_run).network.count_parameters() / 2.5
    assert min(result["test"]["recall"][name] for name in ("fog", "sun")) > 0.6


def test_distillation_targets_are_the_members_mean_on_the_students_inputs(weather_run, roads):
    teacher = load_model(weather_run).network
    pixels = np.stack([read_square(path, 256) for path in sorted(roads.glob("test/*/0.png"))])
    batches = ImageBatches(pixels, np.arange(3), 3, get_backend(), Augmentation(), side=32)
    [(images, targets)] = DistillationBatches(batches, teacher).draw(1, 3, [0])
    student_pixels = np.rint(images.numpy() * 255).astype(np.uint8)
    np.testing.assert_allclose(
        targets.numpy(), classify_with_each_member(teacher, student_pixels).mean(0), atol=0.02
    )
    assert np.ptp(classify(teacher, student_pixels), axis=0).max() > 0.2


@pytest.fixture(scope="module")
def camera_run(tmp_path_factory):
    """A run on five cameras, after which each frame was saved again, so that its pixels changed."""
    directory = tmp_path_factory.mktemp("camera_run")
    for camera in range(5):
        write_weather_dataset(
            source := directory / f"source-{camera}", {"fog": 2, "sun": 2}, camera
        )
        for name in "fog", "sun":
            shutil.copytree(source / name, directory / "data" / name / f"camera-{camera}")
    train(directory / "data", directory / "run", epochs=1, **ONE_MEMBER)
    for path in sorted(directory.glob("data/*/*/*.png")):
        Image.open(path).save(path.with_suffix(".jpg"))
    return directory / "data", directory / "run"


def test_new_frames_of_a_training_camera_are_not_held_out(camera_run, tmp_path):
    data, run = camera_run
    score = evaluate(data, load_model(run))
    assert (score.split, score.images) == ("validation", 8)
    assert vote([run], data, tmp_path).validation.images == 8


def test_new_frames_of_a_held_out_camera_are_not_trained_on(camera_run, tmp_path):
    data, run = camera_run
    result = distill(data, load_model(run), tmp_path, weights=ONE_MEMBER["weights"], epochs=1)
    assert (result.images, result.validation.images) == (32, 8)


def test_images_that_selected_a_vote_are_excluded_from_its_test(weather_run, roads, tmp_path):
    vote(
        [weather_run],
        shutil.copytree(roads / "test" / "fog", tmp_path / "d" / "fog").parent,
        tmp_path / "v",
    )
    assert [*evaluate(roads, load_model(tmp_path / "v")).recall] == ["rain", "sun"]


def test_a_class_missing_from_the_data_is_reported(run_command, weather_run, roads, tmp_path):
    data = shutil.copytree(roads / "val", tmp_path / "data", ignore=shutil.ignore_patterns("rain"))
    reply = run_command("weather", "vote", weather_run, "--data", data, "--out", tmp_path / "run")
    assert "The data has no images of rain" in reply.err


def test_distillation_on_validation_images_only_is_refused(weather_run, roads, tmp_path):
    with pytest.raises(InputError, match="held out every image of fog, rain, sun"):
        distill(
            roads / "val", load_model(weather_run), tmp_path / "run", weights=ONE_MEMBER["weights"]
        )
    assert not (tmp_path / "run").exists()


def test_a_student_trained_on_other_data_keeps_its_teachers_split_record(unsplit_runs, tmp_path):
    write_weather_dataset(tmp_path / "data", {"fog": 4, "sun": 4}, seed=9)
    teacher, options = (
        load_model(unsplit_runs / "0"),
        {"weights": ONE_MEMBER["weights"], "epochs": 1},
    )
    distill(tmp_path / "data", teacher, tmp_path / "run", **options)
    score = evaluate(unsplit_runs / "data", load_model(tmp_path / "run"))
    assert (score.split, score.images) == ("validation", 6)
    with pytest.raises(InputError, match="teacher was"):
        distill(tmp_path / "data", load_model(unsplit_runs / "1"), tmp_path / "run", **options)
