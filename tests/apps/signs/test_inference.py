import shutil

import numpy as np
import pytest
from PIL import Image

from scratchnet import nn
from scratchnet.data.classes import ImageClass
from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from scratchnet_apps.signs import inference
from scratchnet_apps.signs.evaluation import evaluate
from scratchnet_apps.signs.inference import load_model, predict
from scratchnet_apps.signs.training import train
from tests.data.samples import write_images

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "gray": (90, 90, 90)}


def create_color_model(*keys):
    """Return a model whose logits are ten times the mean red, green and blue channels."""
    head = nn.Linear(3, 3)
    head.weight.data[...] = 10 * np.eye(3)
    classes = tuple(ImageClass(key, f"Sign {key}") for key in keys)
    return Model(nn.Sequential(nn.GlobalAvgPool(), head), classes, 32, "signs")


def write_solid_image(path, color):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (50, 20), COLORS[color]).save(path)
    return path


@pytest.mark.parametrize(("keys", "ids"), [("14 02 7", [14, 2, 7, 14]), ("a 2 c", [0, 1, 2, 0])])
def test_predictions_are_in_order_with_numeric_keys_as_ids(tmp_path, monkeypatch, keys, ids):
    monkeypatch.setattr(inference, "BATCH_SIZE", 3)
    paths = [write_solid_image(tmp_path / f"{color}.png", color) for color in COLORS]
    predictions = list(predict(paths, create_color_model(*keys.split())))
    assert [(a.path, a.class_id) for a in predictions] == list(
        zip(map(str, paths), ids, strict=True)
    )
    assert [a.unsure for a in predictions] == [False, False, False, True]
    assert [a.confidence for a in predictions] == pytest.approx(
        [1 / (1 + 2 / np.e**10)] * 3 + [1 / 3]
    )


def test_classes_are_matched_by_key_and_not_by_directory_order(tmp_path):
    for path in "00014/red", "00007/blue", "00007/green":
        write_solid_image(tmp_path / f"test/{path}.png", path[6:])
    result = evaluate(tmp_path, create_color_model("14", "2", "7"))
    assert (result.split, result.images, result.errors, result.accuracy) == ("test", 3, 1, 2 / 3)
    with pytest.raises(InputError, match=r"the model lacks \(7\)"):
        evaluate(tmp_path, create_color_model("14", "2", "8"))


def test_no_training_image_is_scored(signs, signs_run, tmp_path):
    model = load_model(signs_run)
    unsplit = evaluate(signs / "train", model)
    assert (unsplit.split, unsplit.images) == ("validation", 6)

    leaky = shutil.copytree(signs, tmp_path / "leaky")
    for path in (signs / "train/stop").iterdir():
        shutil.copy(path, leaky / "test/stop" / f"copy of {path.name}")
    assert evaluate(leaky, model).images == 6


def test_a_training_image_that_is_saved_again_goes_with_its_camera(tmp_path, tiny_signs):
    data = tmp_path / "data"
    write_images(data, *(f"{c}/camera{n}/{i}.png" for c in "ab" for n in range(4) for i in "12"))
    train(data, tmp_path / "run", epochs=1)
    for path in [*data.rglob("*.png")]:
        Image.open(path).save(path.with_suffix(".jpg"))
    result = evaluate(data, load_model(tmp_path / "run"))
    assert (result.split, result.images) == ("validation", 8)  # one camera's, each twice


def test_a_model_for_another_task_is_rejected(tmp_path):
    model = create_color_model("a", "b", "c")
    Model(model.network, model.classes, 32, "weather").save(tmp_path / "model")
    with pytest.raises(InputError, match="this is a weather model"):
        load_model(tmp_path / "model")


def test_a_model_with_more_outputs_than_classes_is_rejected(tmp_path):
    create_color_model("a", "b").save(tmp_path / "model")
    with pytest.raises(InputError, match="don't match its list of classes"):
        load_model(tmp_path / "model")


@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_predict_accepts_a_single_path(kind, tmp_path):
    Image.new("RGB", (8, 8), "blue").save(path := tmp_path / "a.png")
    (prediction,) = predict(kind(path), create_color_model("0", "1", "2"))
    assert (prediction.path, prediction.class_id) == (str(path), 2)
