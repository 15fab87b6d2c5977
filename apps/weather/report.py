"""The sections of the report of `weather train`, `vote` and `distill`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import numpy as np
from PIL import Image

from scratchnet.data.classes import Split
from scratchnet.data.dataset import Catalog
from scratchnet.data.images import read_image
from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from scratchnet.models.ensemble import RULES
from scratchnet.training.runs import Run

from ..common.report import (
    Block,
    BulletList,
    Group,
    Section,
    Table,
    build_error_sections,
    build_summary,
    create_axes,
    embed_image,
    extract_curve,
    format_legend_label,
    format_percent,
    render_plot,
    tabulate_predictions,
)
from .evaluation import SplitOutputs, compute_metrics, compute_reliability
from .finetuning import TrainedMember
from .gradcam import compute_gradcam, draw_panels
from .inference import combine_probabilities, get_ensemble
from .selection import VoteCandidate, list_candidates

TITLE = "Road weather"
MAX_GRADCAM_CLASSES, MAX_GRADCAM_ERRORS = 8, 4
MAX_SAMPLED_IMAGES = 300  # that are decoded again, for the data set's statistics
MAX_HISTOGRAMS = 10


def build_sections(
    run: Run,
    model: Model,
    members: Mapping[str, TrainedMember],
    validation: SplitOutputs,
    test: SplitOutputs | None,
    catalog: Catalog,
    notes: Sequence[str],
) -> Iterator[Section]:
    """Yield the report's sections. Errors are shown on `test`, or else on `validation`.

    `members` are all that were trained, including those that `model`'s ensemble leaves out.
    """
    ensemble, splits = get_ensemble(model), [validation, *filter(None, [test])]
    fields = {
        "Members": ", ".join(ensemble.members),
        "Rule": f"{ensemble.vote.rule}, at temperature {ensemble.vote.temperature:.2f}",
        "Parameters": f"{ensemble.count_parameters():,}",
        "Command": f"{run.job}: {run.options_summary}",
    }
    yield build_summary(fields, notes)
    yield Section("The vote", [*_describe_ensemble(model, splits)])
    yield Section("Members", [*_describe_members(model, members, splits), *_plot_history(run)])
    if len(members) > 1:
        yield Section("Rules", [*_compare_rules(validation, test)])

    shown = splits[-1]
    probabilities = combine_probabilities(ensemble.vote, shown.stack_probabilities(model))
    yield Section("", [f"What follows is on the {shown.split} images."])
    yield from build_error_sections(shown.images, probabilities, model.classes)
    matrices = [
        Group([tabulate_predictions(shown.images.labels, outputs, model.classes)], summary=name)
        for name, outputs in shown.member_probabilities.items()
    ]
    yield Section("Each member's confusion matrix", matrices)
    yield Section("Grad-CAM", [*_show_gradcam(model, shown, probabilities)])
    yield Section("The data", [*_describe_dataset(catalog)])


def _describe_ensemble(model: Model, splits: Sequence[SplitOutputs]) -> Iterator[Block]:
    """Yield the ensemble's metrics on each split, and its reliability diagram."""
    metrics = [compute_metrics(outputs, model) for outputs in splits]
    rows = [
        ("Accuracy", *(f"{m.accuracy:.2%}" for m in metrics)),
        ("Errors", *(f"{m.errors:,} of {m.images:,}" for m in metrics)),
        ("Unsure", *(f"{m.unsure:,}" for m in metrics)),
        ("Of those, unlike the training set", *(f"{m.unfamiliar:,}" for m in metrics)),
        ("Accuracy when sure", *(format_percent(m.accuracy_when_sure) for m in metrics)),
        ("Calibration error", *(f"{m.calibration_error:.2%}" for m in metrics)),
    ]
    for name in (image_class.name for image_class in model.classes):
        rows.append((f"Recall of {name}", *(format_percent(m.recall.get(name)) for m in metrics)))
    yield Table(rows, ["", *(m.split.title() for m in metrics)])
    yield "The vote and its temperature were chosen on the validation images alone."

    title, vote = "Calibration: larger dots hold more images", get_ensemble(model).vote
    axes = create_axes(title, "confidence (%)", "accuracy (%)")
    axes.plot([0, 100], [0, 100], color="gray", linewidth=1)
    for outputs in splits:
        probabilities = combine_probabilities(vote, outputs.stack_probabilities(model))
        counts, confidence, accuracy = compute_reliability(probabilities, outputs.images.labels)
        sizes = 10 + 150 * np.sqrt(counts / counts.sum())
        axes.scatter(100 * confidence, 100 * accuracy, sizes, alpha=0.6, label=outputs.split)
    yield render_plot(axes)


def _describe_members(
    model: Model, members: Mapping[str, TrainedMember], splits: Sequence[SplitOutputs]
) -> Iterator[Block]:
    """Yield each member's accuracy, voting weight and size, and its initial weights' origin."""
    ensemble, rows = get_ensemble(model), []
    weights = dict(zip(ensemble.members, ensemble.vote.weights, strict=True))
    for name, member in members.items():
        accuracies = (split.compute_accuracy(split.member_probabilities[name]) for split in splits)
        weight = f"{weights[name]:.2f}" if name in weights else "left out"
        parameters = f"{member.network.count_parameters():,}"
        rows.append((name, *map(format_percent, accuracies), weight, parameters))
    yield Table(rows, ["", *(outputs.split.title() for outputs in splits), "Weight", "Parameters"])
    yield BulletList([f"{name}: {member.weights_origin}" for name, member in members.items()])


def _plot_history(run: Run) -> Iterator[Block]:
    """Yield plots of each member's loss and validation accuracy, if `run` trained any."""
    history = run.read_history("validation_accuracy", member=str)
    curves = ("Training loss", "loss", 1), ("Validation accuracy (%)", "validation_accuracy", 100)
    for title, key, scale in curves if history else ():
        axes = create_axes(title, "epoch", "")
        for name in dict.fromkeys(row["member"] for row in history):
            rows = (row for row in history if row["member"] == name)
            axes.plot(*extract_curve(rows, key, scale), ".-", label=name)
        yield render_plot(axes)


def _compare_rules(validation: SplitOutputs, test: SplitOutputs | None) -> Iterator[Block]:
    """Yield a table of accuracy for each voting rule and number of members."""
    probabilities = np.stack([*validation.member_probabilities.values()])
    labels = validation.images.labels

    def format_accuracies(candidate: VoteCandidate) -> str:
        accuracies = [candidate.cross_validate(probabilities, labels).mean()]
        if test:
            indices, vote = candidate.fit_vote(probabilities, labels)
            selected = np.stack([*test.member_probabilities.values()])[indices]
            accuracies.append(test.compute_accuracy(combine_probabilities(vote, selected)))
        return " / ".join(map(format_percent, accuracies))

    yield (
        "A adds the members' confidences, and NA weights them. G and B take the majority, and let "
        "the best or the worst member break a tie. Each accuracy is cross-validated on the "
        "validation images" + ("; the one after it is on the test images." if test else ".")
    )
    counts = sorted({candidate.member_count for candidate in list_candidates(len(probabilities))})
    rows = [
        (f"The best {count}", *(format_accuracies(VoteCandidate(rule, count)) for rule in RULES))
        for count in counts
    ]
    yield Table(rows, ["Members", *RULES])


def _show_gradcam(
    model: Model, outputs: SplitOutputs, probabilities: np.ndarray
) -> Iterator[Block]:
    """Yield heatmaps of the first image of each class, and of the most confident errors."""
    images, names = outputs.images, [image_class.name for image_class in model.classes]
    errors = np.flatnonzero(probabilities.argmax(1) != images.labels)
    worst = errors[np.argsort(-probabilities[errors].max(1))[:MAX_GRADCAM_ERRORS]]
    first_by_class = np.unique(images.labels, return_index=True)[1][:MAX_GRADCAM_CLASSES]
    indices = [*dict.fromkeys([*first_by_class, *worst])]
    heatmaps = compute_gradcam(get_ensemble(model), pixels := images.pixels[indices])
    yield "The vote's heatmap is the mean of those of the members that agree with it."
    for row, index in enumerate(indices):
        source = Image.fromarray(pixels[row])
        (image, *_), *panels = draw_panels(source, heatmaps, row, model, names)
        original = embed_image(image, f"True: {names[images.labels[index]]}", images.paths[index])
        yield Group([original, *(embed_image(*panel) for panel in panels)])


def _describe_dataset(catalog: Catalog) -> Iterator[Block]:
    """Yield image counts by class and split, and plots of a sample's brightness and sizes."""
    counts = Counter((entry.key, entry.split) for entry in catalog.entries)
    splits = [split for split in get_args(Split) if catalog.get_split(split)]
    rows = [
        (f"{label} · {each.name}", *(f"{counts[each.key, split]:,}" for split in splits))
        for label, each in enumerate(catalog.classes)
    ]
    yield Table(rows, ["Class", *(map(str.title, splits) if len(splits) > 1 else ["Images"])])

    step = -(-len(catalog.entries) // MAX_SAMPLED_IMAGES)
    sizes, brightness = Counter[tuple[int, int]](), {c.key: list[float]() for c in catalog.classes}
    for entry in catalog.entries[::step]:
        try:
            image = read_image(catalog.root / entry.path)
        except InputError:  # a damaged file that this job did not need
            continue
        sizes[image.size] += 1
        brightness[entry.key].append(np.asarray(image.convert("L")).mean())
    yield f"The plots are of {sizes.total():,} evenly spaced images."

    axes = create_axes("Brightness", "mean gray level", "images")
    for label, each in enumerate(catalog.classes[:MAX_HISTOGRAMS]):
        name = format_legend_label(label, each.name)
        axes.hist(brightness[each.key], range(0, 257, 16), histtype="step", lw=1.5, label=name)
    yield render_plot(axes)
    axes = create_axes("Image sizes: larger dots hold more", "width (px)", "height (px)")
    widths, heights = zip(*sizes, strict=True)
    axes.scatter(widths, heights, 12 * np.sqrt([*sizes.values()]), alpha=0.5)
    yield render_plot(axes)
