"""The detector's variants, the hyperparameters of its training, and their presets."""

from dataclasses import dataclass

from scratchnet import optim
from scratchnet.backends.detection import Objective
from scratchnet.data.augment import Augmentation
from scratchnet.detection.mosaic import MosaicConfig
from scratchnet.detection.tiling import Resize, TilingConfig
from scratchnet.models import Design
from scratchnet.schema import stored_as
from scratchnet.training.trainer import Recipe

type Anchors = tuple[tuple[float, float], ...]

DEFAULT_SIZE = 416
COCO_ANCHORS = (
    (10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326),
)  # fmt: skip


@dataclass(frozen=True)
class Variant:
    """A named architecture."""

    design: Design
    anchors: Anchors | None = None  # for `DEFAULT_SIZE`; by default they are clustered


VARIANTS = {
    "lean": Variant(
        Design(
            "resnet18-short", scales=4, neck=(96, 64, 48, 24), depths=(2, 4, 4, 2), negative_slope=0
        )
    ),
    "yolov3": Variant(Design(), COCO_ANCHORS),
    "clustered": Variant(Design()),
    "spp": Variant(Design(spp=True)),
    "tiny": Variant(Design("tiny", scales=2, neck=(256, 128, 64), depths=(2, 1))),
    "four-scales": Variant(Design(scales=4)),
    "five-scales": Variant(Design(scales=5)),
}


@stored_as(
    "Training",
    mosaic="variety",
    sample_budget="pictures",
    gpu_budget_multiplier="on_a_gpu",
    min_crop_fraction="least_crop",
    frozen_layers="frozen",
    tiling="framing",
    crop_size="crop",
)
@dataclass(frozen=True)
class DetectConfig:
    """How a detector is trained. The last four fields are set for a run, from its dataset."""

    variant: str
    objective: Objective
    recipe: Recipe
    mosaic: MosaicConfig
    sample_budget: int  # sets the default epochs: the number of full-size inputs to train on
    gpu_budget_multiplier: int  # multiplies `sample_budget` on a GPU
    spread: float  # see `Grid`
    resize: Resize = "letterbox"  # letterboxing also tiles large frames
    min_crop_fraction: float = 1  # the smallest training crop, as a fraction of the input side
    frozen_layers: int = 0  # how many of a backbone's first layers keep their pretrained weights
    validation: float = 0.1  # the fraction held out, if the data has no such split
    design: Design | None = None
    tiling: TilingConfig | None = None
    crop_size: int = DEFAULT_SIZE
    anchors: Anchors | None = None


DEFAULT = DetectConfig(
    "lean",
    Objective(anchors=3, cells=2, ignore=1, graded=True, overlap_weight=6),
    Recipe(1, optim.WarmCosine(4e-3, 0.1), 8, "adamw", weight_decay=0.05),
    MosaicConfig(
        mosaic_fraction=0.3, zoom=0.25, stretch=0.05, wide_zoom_fraction=0.1,
        object_fraction=0.7, balance=0.5,
        color=Augmentation(exposure=0.4, tint=0.08, saturation=0.5),
    ),
    sample_budget=3200,
    gpu_budget_multiplier=10,
    min_crop_fraction=0.6,
    spread=2.5,
    frozen_layers=4,
)  # fmt: skip
PAPER = DetectConfig(
    "four-scales",
    Objective(),
    Recipe(1, optim.BurnIn(0.001, 0.02, (0.6, 0.8, 0.9)), 64, "sgd", weight_decay=5e-4),
    MosaicConfig(
        zoom=0.25, stretch=0.2, color=Augmentation(exposure=0.4, tint=0.1, saturation=0.5)
    ),
    sample_budget=50_000 * 64,
    gpu_budget_multiplier=1,
    spread=1,
    resize="stretch",
)
PRESETS = {"default": DEFAULT, "paper": PAPER}
CONFIG_TYPES = (
    DetectConfig, Objective, Recipe, MosaicConfig, Augmentation, TilingConfig, Design,
    optim.WarmCosine, optim.BurnIn,
)  # fmt: skip
