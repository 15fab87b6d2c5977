"""The apps' own training jobs on real images, through graphs, against the CPU."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from scratchnet import get_backend, models, nn
from scratchnet.data.augment import Augmentation
from scratchnet.data.batches import ImageBatches
from scratchnet.data.dataset import ImageSet, read_catalog
from scratchnet.data.splits import load_training_data
from scratchnet.optim import Steps
from scratchnet.training import fitting
from scratchnet.training.runs import Run
from scratchnet.training.trainer import Recipe, Trainer
from scratchnet.watcher import Watcher
from scratchnet_apps.signs import dataset
from scratchnet_apps.signs import training as signs
from scratchnet_apps.weather import config, finetuning, inference
from scratchnet_apps.weather.distillation import DistillationBatches
from scratchnet_apps.weather.outliers import add_outlier_detector
from tests.backends.cuda.tiny_network import LABELS, assert_same_bits, draw_images
from tests.data.samples import get_shared_data
from tests.support.narrow import patch_narrow_layers

CPU = get_backend("cpu")


def copy_subset(source, destination, class_names, image_count):
    for name in class_names:
        (destination / name).mkdir(parents=True)
        for index, path in enumerate(sorted((source / name).iterdir())[:image_count]):
            shutil.copy(path, destination / name / f"{index}{path.suffix}")
    return destination


def get_losses(rows):
    return [[row["loss"], row["validation_loss"]] for row in rows]


@pytest.fixture
def train_signs(tmp_path, monkeypatch):
    """A function that runs `signs train` for 3 epochs of 3 steps, and returns its directory."""
    source = get_shared_data("gtsrb-sample") / "Train"
    data = copy_subset(source, tmp_path / "data", map(str, range(12)), 3)
    monkeypatch.setattr(dataset, "NEGATIVE_IMAGE_COUNT", 4)
    monkeypatch.setattr(signs, "build_training_sections", lambda *_: [])
    monkeypatch.setattr(fitting, "CHECKPOINT_SECONDS", -1)

    def train(name, backend, **options):
        # With average pools: a rounding that changes a max pool's argmax moves a gradient.
        signs.train(
            data, tmp_path / name, genome="8-8-0.7-0.7-16-16-0.7", epochs=3, batch_size=8,
            validation=1 / 3, group_by="none", backend=backend, **options,
        )  # fmt: skip
        return tmp_path / name

    return train


class InterruptingWatcher(Watcher):
    def note(self, text):
        if text.startswith("Epoch 2"):
            raise KeyboardInterrupt


def test_signs_train_matches_the_cpu_in_two_graphs_and_resumes_with_the_same_bytes(
    gpu, captures, train_signs
):
    uninterrupted = train_signs("gpu", gpu)
    losses = get_losses(Run.read(uninterrupted).read_metrics())
    expected = get_losses(Run.read(train_signs("cpu", CPU)).read_metrics())
    np.testing.assert_allclose(losses, expected, rtol=5e-3)
    assert expected[-1][0] < 0.9 * expected[0][0]
    assert len(captures) == 2  # the training step and validation

    with pytest.raises(KeyboardInterrupt):
        train_signs("resumed", gpu, watcher=InterruptingWatcher())
    resumed = train_signs("resumed", gpu)
    for name in "model.safetensors", "metrics.jsonl":
        assert (resumed / name).read_bytes() == (uninterrupted / name).read_bytes()


def test_a_weather_members_job_matches_the_cpu(gpu, captures, tmp_path, monkeypatch):
    patch_narrow_layers(monkeypatch)
    copy_subset(get_shared_data("weather") / "train", tmp_path, ["foggy", "rainy", "sunrise"], 4)
    data = load_training_data(read_catalog(tmp_path), 64, validation=0.25, on_disk=True)
    recipe = Recipe(2, Steps(1e-3), 6, "adamw", weight_decay=0.05)
    plan = replace(config.DEFAULT, recipe=recipe, size=48, min_steps=0)

    def run_job(backend):
        with nn.seeded(0):
            backbone = models.build("se-resnet18", 3)
        events, run = [], Run(Path(), "weather train", {}, "", {})
        job = finetuning.FineTuneJob("se-resnet18", run, 0, backbone, "random", None)
        result = job(finetuning.FineTuneContext(data, plan, backend), events.append)
        rows = [item for item in events if isinstance(item, list)][-1]
        return get_losses(rows), result.metrics["outputs"].probabilities

    (losses, probabilities), expected = run_job(gpu), run_job(CPU)
    np.testing.assert_allclose(losses, expected[0], rtol=2e-2)
    np.testing.assert_allclose(probabilities, expected[1], atol=1e-2)
    assert len(captures) == 2


def test_distillation_runs_its_teacher_in_the_students_graph(gpu, captures):
    def create_network(side):
        return nn.Sequential(nn.Resize(side), nn.Flatten(), nn.Linear(3 * side**2, 43))

    def distill():
        with nn.seeded(0):
            members, student = {"a": create_network(4), "b": create_network(3)}, create_network(2)
        teacher = models.Ensemble(members, models.Vote("A", [0.5, 0.5])).to(gpu)
        images = ImageBatches(draw_images(), LABELS, 43, gpu, Augmentation(exposure=0.2), side=8)
        trainer, batches = (
            Trainer(student.to(gpu), Recipe(2, Steps(0.1), 4)),
            DistillationBatches(images, teacher),
        )
        losses = [trainer.epoch(batches, done, 0) for done in range(2)]
        return trainer.state_dict() | {"losses": np.array(losses)}

    replayed = distill()
    gpu.supports_graphs = False
    assert_same_bits(replayed, distill())
    assert len(captures) == 1


def test_outlier_scores_are_computed_in_the_members_graph(gpu, captures, rng, monkeypatch):
    monkeypatch.setattr(inference, "BATCH_SIZE", 2)
    with nn.seeded(0):
        backbone = models.Backbone()
        backbone.stages = nn.ConvNorm(3, 8), nn.ConvNorm(8, 16, stride=2)
        backbone.pool, backbone.head = nn.GlobalAvgPool(), nn.Linear(16, 3)
    pixels = rng.integers(0, 256, (22, 16, 16, 3), np.uint8)
    pixels[-2], pixels[-1] = 0, pixels[-1] * [1, 1, 0]
    train = ImageSet(pixels[:16], np.zeros(16, np.int64), ("",) * 16)
    member = add_outlier_detector(nn.Sequential(nn.Resize(16), backbone), train)
    expected = inference.run_member(member, pixels[16:]).outlier_scores
    scores = inference.run_member(member.to(gpu), pixels[16:]).outlier_scores
    np.testing.assert_allclose(scores, expected, rtol=2e-2)
    assert len(captures) == 1 and (scores[-2:] > 1).all()
