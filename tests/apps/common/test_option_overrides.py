"""Options override config fields by name, so a new option or field could collide by accident."""

import inspect
from dataclasses import is_dataclass

import pytest

from scratchnet_apps import detect, signs, weather
from scratchnet_apps.detect import config as detect_config
from scratchnet_apps.signs import config as signs_config
from scratchnet_apps.weather import config as weather_config


def list_field_paths(config, prefix=""):
    for name, value in vars(config).items():
        yield prefix + name
        if is_dataclass(value):
            yield from list_field_paths(value, f"{prefix}{name}.")


RECIPE_PATHS = "recipe.epochs", "recipe.batch_size"
SEARCH_PATHS = "budget", "population", "generations", "space.max_parameters"


@pytest.mark.parametrize(
    ("command", "presets", "expected_paths"),
    [
        (signs.train, signs_config.PRESETS, {"genome", "validation", *RECIPE_PATHS}),
        (
            signs.search,
            signs_config.SEARCH_PRESETS,
            {*SEARCH_PATHS, *(f"training.{path}" for path in RECIPE_PATHS)},
        ),
        (weather.train, weather_config.PRESETS, {"members", "size", *RECIPE_PATHS}),
        (weather.distill, {"default": weather_config.DISTILLATION}, {"size", *RECIPE_PATHS}),
        (detect.train, detect_config.PRESETS, {"variant", "validation", *RECIPE_PATHS}),
    ],
)
def test_options_match_only_the_intended_config_fields(command, presets, expected_paths):
    option_names = inspect.signature(command).parameters
    for preset in presets.values():
        paths = {path for path in list_field_paths(preset) if path.split(".")[-1] in option_names}
        assert paths == expected_paths
