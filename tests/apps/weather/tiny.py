"""A weather preset with narrow members, so that a whole run takes a few seconds."""

from dataclasses import replace

from scratchnet.optim import WarmCosine
from scratchnet.training import fitting
from scratchnet.training.trainer import Recipe
from scratchnet_apps.weather import config, distillation, report
from tests.apps.conftest import FakeAxes
from tests.support.narrow import patch_narrow_layers

MEMBERS = "resnet18", "cbam-resnet18", "mpn-cov-resnet18"
RANDOM_WEIGHTS = dict.fromkeys(MEMBERS, "random")
ONE_MEMBER = {"members": ["resnet18"], "weights": {"resnet18": "random"}}
ONE_MEMBER_ARGUMENTS = "--members", "resnet18", "--weights", "resnet18=random"
TRAINING = replace(
    config.DEFAULT,
    members=MEMBERS,
    recipe=Recipe(2, WarmCosine(4e-3), 8, "adamw"),
    size=32,
    min_steps=50,  # by then the batch norm statistics have converged
)


def shrink_weather_presets(patch):
    patch_narrow_layers(patch)
    patch.setitem(config.PRESETS, "default", TRAINING)
    patch.setattr(distillation, "DISTILLATION", replace(TRAINING, members=("resnet18",)))
    patch.setattr(fitting, "CHECKPOINT_SECONDS", -1)
    skip_weather_plots(patch)


def skip_weather_plots(patch):
    """Replace the plots of the weather report, which are slow to draw."""
    patch.setattr(report, "create_axes", lambda *labels: FakeAxes(labels))
    patch.setattr(report, "render_plot", str)
