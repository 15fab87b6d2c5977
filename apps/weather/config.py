"""The hyperparameters of weather training, and their presets."""

from dataclasses import dataclass, replace

from scratchnet.data.augment import Augmentation
from scratchnet.optim import Steps, WarmCosine
from scratchnet.schema import stored_as
from scratchnet.training.trainer import Recipe

from .inference import IMAGE_SIZE

MIN_SIZE = 80  # below this, Inception's last feature map is empty


@stored_as(
    "Training",
    crop_fraction="view",
    label_smoothing="smoothing",
    frozen_stages="frozen",
    min_steps="least_steps",
    z_threshold="caution",
)
@dataclass(frozen=True)
class WeatherConfig:
    """How an ensemble's members are fine-tuned, and how their vote is selected."""

    members: tuple[str, ...]
    recipe: Recipe
    augmentation: Augmentation
    crop_fraction: float = 1  # the center crop at inference, as a fraction of each side
    size: int | None = None  # the members' input size; by default, each architecture's native size
    label_smoothing: float = 0
    balance: bool = False  # oversample rare classes
    frozen_stages: int = 0  # how many of a member's first stages keep their pretrained weights
    min_steps: int = 0  # a small dataset gets longer epochs, to reach this many steps in total
    validation: float = 0.2  # the fraction held out, if the data has no predefined splits
    test: float = 0  # likewise
    z_threshold: float = 0  # standard errors by which another vote must beat that of all members


CONFIG_TYPES = WeatherConfig, Recipe, Augmentation, Steps, WarmCosine

DEFAULT = WeatherConfig(
    members=("mpn-cov-resnet50-short", "mpn-cov-resnet18-short", "se-resnet18"),
    recipe=Recipe(4, WarmCosine(1.5e-3), 16, "adamw", weight_decay=0.05),
    augmentation=Augmentation(window=(0.6, 1), mirror=True, exposure=0.15),
    size=224,
    label_smoothing=0.1,
    balance=True,
    frozen_stages=3,
    min_steps=60,
    z_threshold=2,
)

PAPER = WeatherConfig(
    members=(
        "alexnet", "inception-v3", "resnet101", "se-resnet101", "cbam-resnet101", "drn-d-105",
        "mpn-cov-resnet101", "mpn-cov-512-resnet101",
    ),
    recipe=Recipe(100, Steps(1e-3, ((40, 1e-4), (80, 1e-5))), 64, "sgd", 1e-4, decay_all=True),
    augmentation=Augmentation(window=(224 / IMAGE_SIZE, 224 / IMAGE_SIZE), mirror=True),
    crop_fraction=224 / IMAGE_SIZE,
    test=0.2,
)  # fmt: skip

PRESETS = {"default": DEFAULT, "paper": PAPER}

DISTILLATION = replace(DEFAULT, members=("mpn-cov-resnet18-short",))
