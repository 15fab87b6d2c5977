from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from scratchnet_apps.demo.synthetic import write_sign_dataset
from scratchnet_apps.signs import dataset
from scratchnet_apps.signs.config import BUNDLED
from scratchnet_apps.signs.inference import BUNDLED_MODEL, load_model, predict
from tests.data.samples import get_shared_data


@pytest.fixture(scope="module")
def model():
    return load_model()


def test_the_bundled_model_is_small_and_matches_its_preset(model):
    assert BUNDLED_MODEL.stat().st_size < 2_000_000
    assert model.network.count_parameters() <= 500_000
    assert (model.details["genome"], model.classes) == (BUNDLED.genome, dataset.GTSRB_CLASSES)
    assert model.zooms == BUNDLED.zooms


def test_the_bundled_model_classifies_synthetic_signs(model, tmp_path):
    write_sign_dataset(tmp_path, class_count=3, track_count=4, frame_count=2)
    for name, class_id in {"stop": 14, "yield": 13, "speed-30": 1}.items():
        ids = [prediction.class_id for prediction in predict([tmp_path / "train" / name], model)]
        assert ids == [class_id] * 8


def test_the_bundled_model_is_unsure_of_blank_images_noise_and_text(model, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    page = Image.new("RGB", (90, 60), "white")
    ImageDraw.Draw(page).text((4, 4), "Minutes of\nthe meeting\nof 30 May", "black")
    blank_images = [
        Image.new("RGB", (50, 50), color) for color in ("black", "white", "red", "blue")
    ]
    for index, image in enumerate([*blank_images, page, Image.fromarray(noise)]):
        image.save(tmp_path / f"{index}.png")
    assert [prediction.unsure for prediction in predict([tmp_path], model)] == [True] * 6


def test_the_bundled_model_is_unsure_of_photos_without_signs(model):
    predictions = list(predict([get_shared_data("weather") / "val"], model))
    assert np.mean([prediction.unsure for prediction in predictions]) >= 0.98


@pytest.mark.parametrize("scale", [1, 9])
def test_the_bundled_model_classifies_real_signs_at_native_size_and_as_large_jpegs(
    model, tmp_path, scale
):
    paths = sorted(get_shared_data("gtsrb-sample").glob("Train/*/*.png"))
    for path in paths:
        with Image.open(path) as image:
            large = image.resize(
                (image.width * scale, image.height * scale), Image.Resampling.BICUBIC
            )
        large.save(tmp_path / f"{path.stem}.{'png' if scale == 1 else 'jpg'}")
    predictions = list(predict([tmp_path], model))
    is_correct = [f"{a.class_id:05}" == Path(a.path).name[:5] for a in predictions]
    assert len(is_correct) == 129 and np.mean(is_correct) >= 0.99
