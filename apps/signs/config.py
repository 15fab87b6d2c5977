"""The hyperparameters of sign training and of the architecture search, and their presets."""

from dataclasses import dataclass, replace
from typing import Literal

from scratchnet.data.augment import Augmentation
from scratchnet.optim import Steps, WarmCosine
from scratchnet.schema import stored_as
from scratchnet.training.trainer import Recipe


@stored_as(
    "Training", label_smoothing="smoothing", negative_fraction="clutter", min_steps="least_steps"
)
@dataclass(frozen=True)
class SignsConfig:
    """How one sign network is trained."""

    genome: str
    recipe: Recipe
    augmentation: Augmentation
    label_smoothing: float = 0
    dropout: float = 0
    standardize: bool = False  # normalize each image by its mean and standard deviation
    negative_fraction: float = 0  # the fraction of each batch that shows no sign
    mirror: bool = False  # flip those GTSRB signs whose mirror image is also a sign
    min_steps: int = 0  # a small dataset gets more epochs, to reach this many steps in total
    validation: float = 0.1  # the fraction of images that is held out
    half: bool = False  # store the weights as float16
    zooms: tuple[float, ...] = (1,)  # test-time augmentation: logits are averaged over these
    pretrained: bool = False  # start from the bundled model's blocks, so `genome` must be its own


@stored_as("Space")
@dataclass(frozen=True)
class SearchSpace:
    """The genomes that a search may try. Each pair is a range for the initial population."""

    widths: tuple[int, ...]
    blocks: tuple[int, int]
    pools: tuple[int, int]
    widening: bool = False  # initial genomes widen with depth, and mutations are small steps
    max_parameters: int | None = None
    max_flops: int | None = None  # of one image's forward pass


@stored_as("Search")
@dataclass(frozen=True)
class SearchConfig:
    """How a genetic search is run."""

    strategy: Literal["evolve", "random", "paper"]
    space: SearchSpace
    training: SignsConfig  # of each candidate
    population: int
    generations: int | None = None  # the maximum
    budget: int | None = None  # in FLOPs


CONFIG_TYPES = SignsConfig, SearchSpace, SearchConfig, Recipe, Augmentation, Steps, WarmCosine

DEFAULT = SignsConfig(
    genome="32-32-0.1-64-64-0.1-128-128-0.1",
    recipe=Recipe(epochs=25, schedule=WarmCosine(0.25), weight_decay=1.5e-3),
    augmentation=Augmentation(
        rotation=12, zoom=0.15, stretch=0.06, shear=0.1, shift=0.08,
        exposure=0.9, tint=0.2, saturation=0.7, blur=0.4, shade=0.3, cover=0.2,
    ),
    label_smoothing=0.1,
    dropout=0.2,
    standardize=True,
    negative_fraction=0.03,
    min_steps=1000,
)  # fmt: skip

BUNDLED = replace(
    DEFAULT,
    genome="32-32-0.1-64-64-64-64-0.1-80-80-80-80-0.1",
    recipe=replace(DEFAULT.recipe, epochs=40),
    mirror=True,
    validation=0,
    half=True,
    zooms=(0.9, 1, 1.1, 1.22),
)

FINETUNE = replace(
    DEFAULT,
    genome=BUNDLED.genome,
    recipe=Recipe(60, WarmCosine(0.003), batch_size=32, optimizer="adamw", weight_decay=0.1),
    min_steps=200,
    pretrained=True,
)
PRETRAINED_ORIGIN = "the bundled model, trained on GTSRB"
MAX_FINETUNE_IMAGES = 500  # up to this many training images, it replaces an unmodified `DEFAULT`

# The paper gives its best network's size but not its genome, so this is the example that it prints.
PAPER = SignsConfig(
    genome="64-256-0.3-128-128-0.6-128-256",
    recipe=Recipe(
        epochs=350,
        schedule=Steps(0.01, ((1, 0.1), (148, 0.01), (248, 0.001))),
        optimizer="sgd",
        decay_all=True,
    ),
    augmentation=Augmentation(crop=4),
)

PRESETS = {"default": DEFAULT, "paper": PAPER, "bundled": BUNDLED, "finetune": FINETUNE}

_DEFAULT_SEARCH = SearchConfig(
    "evolve",
    SearchSpace(
        widths=(8, 16, 24, 32, 48, 64, 96, 128, 192, 256),
        blocks=(3, 6),
        pools=(3, 4),
        widening=True,
        max_parameters=600_000,
    ),
    # A trial is a few hundred steps at most, and over so few AdamW gets much further than SGD.
    replace(DEFAULT, recipe=Recipe(1, WarmCosine(0.004), optimizer="adamw", weight_decay=0.1)),
    population=8,
)

SEARCH_PRESETS = {
    "default": _DEFAULT_SEARCH,
    "random": replace(_DEFAULT_SEARCH, strategy="random"),
    "paper": SearchConfig(
        "paper",
        SearchSpace(widths=(64, 128, 256), blocks=(4, 11), pools=(3, 3)),
        replace(PAPER, recipe=replace(PAPER.recipe, epochs=20)),
        population=20,
        generations=10,
    ),
}
