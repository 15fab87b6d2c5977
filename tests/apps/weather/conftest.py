"""A synthetic weather dataset, and an ensemble of narrow members that is trained on it."""

import pytest

from scratchnet_apps.demo.synthetic import write_weather_dataset
from scratchnet_apps.weather.training import train
from tests.apps.conftest import build_once
from tests.apps.weather.tiny import RANDOM_WEIGHTS, shrink_weather_presets


@pytest.fixture(scope="module", autouse=True)
def tiny_weather():
    with pytest.MonkeyPatch.context() as patch:
        shrink_weather_presets(patch)
        yield


@pytest.fixture(scope="session")
def roads(tmp_path_factory):
    """fog, rain and sun: each has eight training, four validation and three test images."""

    def write_splits(directory):
        for seed, (split, count) in enumerate({"train": 8, "val": 4, "test": 3}.items()):
            counts = dict.fromkeys(["fog", "rain", "sun"], count)
            write_weather_dataset(directory / split, counts, seed)

    return build_once(tmp_path_factory, "roads", write_splits)


@pytest.fixture(scope="session")
def weather_run(roads, tmp_path_factory):
    """The run directory of a training on `roads`."""
    with pytest.MonkeyPatch.context() as patch:
        shrink_weather_presets(patch)
        return build_once(
            tmp_path_factory, "weather-run", lambda path: train(roads, path, weights=RANDOM_WEIGHTS)
        )
