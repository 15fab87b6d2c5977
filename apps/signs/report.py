"""The sections of the reports of `signs train` and `signs search`."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from scratchnet.data.splits import TrainingData
from scratchnet.modelfile import Model
from scratchnet.training.runs import Run
from scratchnet.training.scoring import Score, classify

from ..common.report import (
    Plot,
    Section,
    Table,
    build_error_sections,
    build_summary,
    create_axes,
    extract_curve,
    render_plot,
)
from .genome import split_into_stages
from .trials import Trial, find_pareto_front, rank_trials

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Trials = Sequence[Trial]

TRAINING_TITLE, SEARCH_TITLE = "Sign training", "Sign search"
ACCURACY_LABEL = "validation accuracy (%)"


def build_training_sections(run: Run, model: Model, data: TrainingData) -> list[Section]:
    """Return a summary, the learning curves of `run`, and the errors on the validation set."""
    history = run.read_history("validation_loss", "validation_accuracy")
    plots = [loss_axes := create_axes("Loss", "epoch", "cross-entropy")]
    loss_axes.plot(*extract_curve(history, "loss"), ".-", label="training, as augmented")
    if len(data.validation):
        loss_axes.plot(*extract_curve(history, "validation_loss"), ".-", label="validation")
        plots.append(accuracy_axes := create_axes("Accuracy", "epoch", ACCURACY_LABEL))
        accuracy_axes.plot(*extract_curve(history, "validation_accuracy", 100), "C1.-")
    summary, *errors = _build_model_sections(run, model, data)
    return [summary, Section("Curves", [*map(render_plot, plots)]), *errors]


def build_search_sections(
    run: Run, model: Model, data: TrainingData, trials: Trials, populations: Sequence[Trials]
) -> list[Section]:
    """Return plots of all `trials` and of each generation's population, and `model`'s errors."""
    best_by_genome = list({trial.genome: trial for trial in reversed(rank_trials(trials))}.values())
    rows = [(f"{t.parameters:,}", f"{t.accuracy:.2%}", t.genome) for t in find_pareto_front(trials)]
    note = "Each of these is more accurate than every smaller network that was tried."
    summary, *errors = _build_model_sections(run, model, data)
    return [
        summary,
        Section("Evolution", [*_plot_evolution(best_by_genome, populations)]),
        Section("Accuracy against size", [*_plot_accuracy_by_size(best_by_genome)]),
        Section("Pareto front", [note, Table(rows, ["Parameters", "Accuracy", "Genome"])]),
        *errors,
    ]


def _build_model_sections(run: Run, model: Model, data: TrainingData) -> list[Section]:
    """Return the summary of `model`, followed by its errors on the validation set."""
    fields = {
        "Genome": model.details["genome"],
        "Parameters": f"{model.network.count_parameters():,}",
        "Training images": f"{len(data.train):,} in {len(data.classes)} classes",
    }
    if origin := model.details.get("pretrained"):
        fields["Started from"] = origin
    errors = [Section("", ["Every image was trained on, so none is left to show errors on."])]
    if len(images := data.validation):
        probabilities = classify(model.network, images.pixels, zooms=model.zooms)
        accuracy = Score.from_probabilities(probabilities, images.labels).accuracy
        fields["Validation accuracy"] = f"{accuracy:.2%} of {len(images):,} images"
        errors = build_error_sections(images, probabilities, data.classes)
    return [build_summary(fields | {"Options": run.options_summary}, data.notes), *errors]


def _plot_evolution(trials: Trials, populations: Sequence[Trials]) -> Iterator[Plot]:
    """Yield plots by generation: the range of fitness, the new genomes, and their accuracies."""
    generations = range(1, len(populations) + 1)
    worst, best = ([100 * pick(t.accuracy for t in p) for p in populations] for pick in (min, max))
    axes = create_axes("Fitness of the population", "generation", ACCURACY_LABEL)
    axes.fill_between(generations, worst, best, alpha=0.2)
    axes.plot(generations, best, "o-", label="best")
    axes.plot(generations, worst, "o-", label="worst")
    yield render_plot(axes)

    trial_generations = [trial.generation + 1 for trial in trials]
    axes = create_axes("New individuals", "generation", "networks trained")
    axes.bar(generations, [trial_generations.count(generation) for generation in generations])
    yield render_plot(axes)
    yield render_plot(_scatter_accuracies("Every network", "generation", trial_generations, trials))


def _plot_accuracy_by_size(trials: Trials) -> Iterator[Plot]:
    """Yield plots of accuracy against depth, and against parameters with the Pareto front."""
    depths = [2 * len(split_into_stages(trial.parsed_genome)) + 1 for trial in trials]
    yield render_plot(_scatter_accuracies("Depth", "layers", depths, trials))
    sizes = [trial.parameters / 1000 for trial in trials]
    axes = _scatter_accuracies("Size", "thousand parameters", sizes, trials)
    front = [(trial.parameters / 1000, 100 * trial.accuracy) for trial in find_pareto_front(trials)]
    axes.step(*zip(*front, strict=True), "C3", where="post", label="Pareto front", zorder=0)
    yield render_plot(axes)


def _scatter_accuracies(
    title: str, xlabel: str, x_values: Sequence[float], trials: Trials
) -> "Axes":
    """Return axes with each trial's accuracy at its x value, colored by successive-halving rung."""
    axes = create_axes(title, xlabel, ACCURACY_LABEL)
    rungs = sorted({trial.rung for trial in trials})
    for rung in rungs:
        pairs = zip(x_values, trials, strict=True)
        points = [(x, 100 * trial.accuracy) for x, trial in pairs if trial.rung == rung]
        label = f"rung {rung + 1}" if len(rungs) > 1 else None
        axes.plot(*zip(*points, strict=True), "o", markersize=4, alpha=0.7, label=label)
    return axes
