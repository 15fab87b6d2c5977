"""What format 1 wrote stays readable, and its stopped runs can be finished."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from scratchnet import Tensor
from scratchnet.data.batches import ImageBatches
from scratchnet.data.images import read_square
from scratchnet.modelfile import Model
from scratchnet.training.runs import Run
from scratchnet.training.scoring import classify
from scratchnet_apps.signs.architecture_search import search
from scratchnet_apps.signs.evaluation import evaluate
from scratchnet_apps.signs.inference import load_model
from scratchnet_apps.signs.training import train
from tests.apps.conftest import skip_signs_plots

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED_PROBABILITIES = json.loads((FIXTURES / "answers.json").read_text())
GENOME = "4-4-0.1-0.9-4-6-0.9"


def compute_probabilities(model):
    return classify(
        model.network, np.stack([read_square(FIXTURES / p, 32) for p in EXPECTED_PROBABILITIES])
    )


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(FIXTURES / name, tmp_path / name)


def test_the_model_loads_and_gives_the_recorded_predictions():
    model = Model.load(FIXTURES / "trained" / "model.safetensors")
    assert (model.task, model.side, model.details) == ("signs", 32, {"genome": GENOME})
    assert [image_class.key for image_class in model.classes] == ["stop", "yield"]
    np.testing.assert_allclose(
        compute_probabilities(model), list(EXPECTED_PROBABILITIES.values()), atol=1e-5
    )


def test_evaluation_excludes_the_models_training_images():
    # Of each class's four tracks, one was kept for validation.
    assert evaluate(FIXTURES / "data" / "train", load_model(FIXTURES / "trained")).images == 2


@pytest.fixture
def recorded_batches(monkeypatch):
    """The last two epochs' batches as the fixture's run drew them: a run stores no sampler."""

    def draw(batches, steps, size, seed):
        assert (steps, size, seed[0]) == (1, 8, 0)
        with np.load(FIXTURES / "last-batches.npz") as arrays:
            images, targets = arrays[f"images_{seed[1]}"], arrays[f"targets_{seed[1]}"]
        yield tuple(Tensor(x, backend=batches.backend) for x in (images / np.float32(255), targets))

    monkeypatch.setattr(ImageBatches, "draw", draw)


@pytest.mark.parametrize(("name", "epoch_count"), [("trained", 40), ("stopped-training", 38)])
def test_a_resumed_training_gives_the_recorded_predictions(
    copy, recorded_batches, name, epoch_count
):
    directory = copy(name)
    before = Run.read(directory).read_metrics()
    train(FIXTURES / "data", directory, genome=GENOME, epochs=40, batch_size=8)
    after = Run.read(directory).read_metrics()
    assert (len(before), len(after), after[:epoch_count]) == (epoch_count, 40, before)
    np.testing.assert_allclose(
        compute_probabilities(load_model(directory)),
        list(EXPECTED_PROBABILITIES.values()),
        atol=1e-3,
    )


def test_a_stopped_search_keeps_its_trials_and_resumes(copy, monkeypatch):
    skip_signs_plots(monkeypatch)
    directory = copy("stopped-search")
    before = Run.read(directory).read_metrics()
    limits = {"budget": 9e11, "max_parameters": 6000, "population": 2, "generations": 2}
    result = search(FIXTURES / "data", directory, batch_size=4, **limits)
    assert Run.read(directory).read_metrics()[: len(before)] == before
    assert (before[-1]["generation"], result.generations) == (0, 2)
    assert load_model(directory).details == {"genome": result.genome}
