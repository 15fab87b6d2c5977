"""Training one sign network, from a directory of images to a run directory."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from scratchnet import nn
from scratchnet.backends import Backend
from scratchnet.data.splits import TrainingData
from scratchnet.errors import InputError
from scratchnet.modelfile import MODEL_NAME, Model
from scratchnet.training.fitting import FitResult, fit, get_memory_limit, prefix_validation_metrics
from scratchnet.training.runs import REPORT_NAME, Run
from scratchnet.training.trainer import Trainer
from scratchnet.watcher import SILENT, Watcher

from ..common.report import write_report
from ..common.training import LoadedData, TrainingJob, run_training
from .config import (
    CONFIG_TYPES,
    DEFAULT,
    FINETUNE,
    MAX_FINETUNE_IMAGES,
    PRESETS,
    PRETRAINED_ORIGIN,
    SignsConfig,
)
from .dataset import SignTrainingData, open_signs
from .genome import IMAGE_SIZE, check_genome_fits, format_genome, parse_genome
from .inference import load_model
from .report import TRAINING_TITLE, build_training_sections


@dataclass(frozen=True)
class SignsTrainingResult:
    """The result of `signs train`. Times cover this call's epochs, with their validation."""

    genome: str
    parameters: int
    epochs: int
    images: int  # per epoch
    seconds: float
    images_per_second: float
    validation_accuracy: float | None
    model: str  # the model file's path


def train(
    data: Path | str,
    out: Path | str,
    *,
    preset: str = "default",
    genome: str | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    validation: float | None = None,
    group_by: str = "auto",
    seed: int = 0,
    backend: Backend | None = None,
    watcher: Watcher = SILENT,
) -> SignsTrainingResult:
    """Train a sign classifier, or resume its run. An option that is None takes the preset's value.

    Args:
        data: A directory of classified images, or the file that describes it.
        out: The run directory, which gets the model, the metrics and the report.
        preset: `default`, `paper`, `bundled` or `finetune`. On up to 500 training images, `default`
            means `finetune` unless `genome`, `epochs` or `batch_size` is given.
        genome: The architecture, such as `32-32-0.1-64-64-0.9`.
        epochs: Passes over the training set. By default a small dataset gets more than a large one.
        batch_size: Images per step.
        validation: The fraction of images to hold out, or 0 for none.
        group_by: Which images stay in the same split, as for `--group-by`.
        seed: Seeds the split, the initial weights and the augmentation.
        backend: The device to train on. The default is the CPU.
        watcher: Receives progress and notes.
    """
    genome = None if genome is None else format_genome(parse_genome(genome))
    return run_training(SignsTraining(locals()))


class SignsTraining(TrainingJob[SignsConfig, TrainingData, SignsTrainingResult]):
    """The steps of `signs train`."""

    name, presets, config_types = "signs train", PRESETS, CONFIG_TYPES

    def load_dataset(self) -> LoadedData[TrainingData]:
        catalog = open_signs(self.data_path)
        return self.load_image_splits(catalog, IMAGE_SIZE, validation=self.config.validation)

    def resolve_config(self) -> SignsConfig:
        """Check that a batch fits in memory, and add default epochs to reach `min_steps`."""
        config = self._select_preset()
        if config.pretrained and config.genome != FINETUNE.genome:
            raise InputError(
                f"The finetune preset needs the bundled model's genome, {FINETUNE.genome}; "
                "give --preset finetune or --genome, not both."
            )
        recipe, limit = config.recipe, get_memory_limit(self.backend)
        class_count = len(self.dataset.classes)
        check_genome_fits(parse_genome(config.genome), class_count, recipe.batch_size, limit)
        if self.options["epochs"] is not None:
            return config
        # Batches stay full even if they repeat images: smaller ones are faster, but learn less.
        min_epochs = math.ceil(config.min_steps / recipe.count_steps(len(self.dataset.train)))
        return replace(config, recipe=replace(recipe, epochs=max(recipe.epochs, min_epochs)))

    def _select_preset(self) -> SignsConfig:
        """Return `config`, or `FINETUNE` for a small dataset if nothing else was asked for."""
        config = self.config
        has_options = any(self.options[name] for name in ("genome", "epochs", "batch_size"))
        is_default = not has_options and config == replace(DEFAULT, validation=config.validation)
        if is_default and len(self.dataset.train) <= MAX_FINETUNE_IMAGES:
            return replace(FINETUNE, validation=config.validation)
        return config

    def complete_run(self, run: Run) -> SignsTrainingResult:
        fit_result = self.fit_unless_finished(run, self._fit_model, "validation_accuracy")
        model = Model.load(model_path := run.directory / MODEL_NAME, self.backend)
        sections = build_training_sections(run, model, self.dataset)
        write_report(run.directory / REPORT_NAME, TRAINING_TITLE, sections)
        return SignsTrainingResult(
            genome=format_genome(parse_genome(self.config.genome)),
            parameters=model.network.count_parameters(),
            epochs=self.config.recipe.epochs,
            images=len(self.dataset.train),
            seconds=fit_result.seconds,
            images_per_second=fit_result.images_per_second,
            validation_accuracy=(fit_result.history or [{}])[-1].get("validation_accuracy"),
            model=str(model_path),
        )

    def _fit_model(self, run: Run) -> FitResult:
        """Train the epochs that remain in `run`, and save the model."""
        config, genome = self.config, parse_genome(self.config.genome)
        data = SignTrainingData(self.dataset, config, self.backend, self.seed)
        network = data.create_network(genome, self.seed)
        if config.pretrained:
            self.watcher.note(
                f"Starting from {PRETRAINED_ORIGIN}: scores on its images are too high"
            )
            _load_bundled_blocks(network)
        trainer = Trainer(network.to(self.backend), config.recipe)
        compute_score = data.create_validator(trainer.result)

        def validate(_: nn.Module) -> dict[str, float]:
            has_validation = len(self.dataset.validation)
            return prefix_validation_metrics(asdict(compute_score())) if has_validation else {}

        fit_result = fit(trainer, data.batches, validate, run, self.seed, self.watcher)
        data.create_model(trainer.result, genome).save(run.directory / MODEL_NAME, half=config.half)
        return fit_result


def _load_bundled_blocks(network: nn.Sequential) -> None:
    """Copy the bundled model's weights into `network`, except those of its classifier."""
    bundled = load_model().network.state_dict()
    head_prefix = f"layers.{len(network.layers) - 1}."
    blocks = {path: array for path, array in bundled.items() if not path.startswith(head_prefix)}
    network.load_state_dict(network.state_dict() | blocks)
