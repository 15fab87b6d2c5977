"""`scratchnet weather`: each command parses its options, calls a function and prints the result."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..common import console, options
from ..common.options import COUNT, PATH, RANDOM_WEIGHTS, open_device, open_devices
from ..common.task import run_evaluation, run_prediction, run_with_progress

if TYPE_CHECKING:
    from .evaluation import WeatherMetrics
    from .training import EnsembleResult

TABLE_FORMAT = console.create_classification_format("weather")


def _parse_weights(context: click.Context, option: click.Option, values: list[str]) -> object:
    """Convert the `NAME=FILE` values of `--weights` to a dict."""
    files: dict[str, str] = {}
    for name, _, file in (value.partition("=") for value in values):
        if not file or name in files:
            raise click.BadParameter("give NAME=FILE, once for each member")
        files[name] = file if file == RANDOM_WEIGHTS else str(Path(file).expanduser())
    return files


size_option = click.option(
    "--size", type=int, metavar="PX", help="The input size: smaller is faster.  [default: 224]"
)
weights_option = click.option(
    "--weights",
    multiple=True,
    callback=_parse_weights,
    metavar="NAME=FILE",
    help="Start a member from this safetensors file, not from the hub's; or from `random` weights.",
)
rule_option = click.option(
    "--rule",
    type=click.Choice(["A", "NA", "G", "B"]),
    help="Add confidences, equally or weighted; or go by majority, the best or the worst member "
    "breaking ties.  [default: selected on the validation images]",
)


@click.group()
def weather() -> None:
    """Train and use a voting ensemble that classifies the weather."""


@weather.command()
@options.data
@options.out
@click.option(
    "--members",
    metavar="NAME,...",
    help="Such as resnet18,se-resnet18,cbam-resnet50,mpn-cov-resnet18,drn-d-22,inception-v3.",
)
@options.preset("paper", help="Our recipe, or the published one, which needs a GPU.")
@options.epochs
@weights_option
@size_option
@rule_option
@click.option("--runs", type=COUNT, default=1, metavar="N", help="Repeat it, for a mean accuracy.")
@options.batch_size(16)
@options.group_by
@options.seed
@options.device
@options.ray
@options.as_json
def train(device: str, ray: str | None, as_json: bool, **arguments: Any) -> None:
    """Train members on the images in DATA, and select their vote."""
    from . import train

    if arguments["members"] is not None:
        arguments["members"] = arguments["members"].replace(",", " ").lower().split()
    _print_ensemble(run_with_progress(train, **arguments, **open_devices(device, ray)), as_json)


@weather.command()
@click.argument("models", type=PATH, nargs=-1, required=True, metavar="MODEL...")
@click.option("--data", type=PATH, required=True, metavar="DATA", help="Images to select it on.")
@options.out
@rule_option
@options.device
@options.as_json
def vote(device: str, as_json: bool, **arguments: Any) -> None:
    """Select a vote among the members of models that are already trained."""
    from . import vote

    _print_ensemble(run_with_progress(vote, **arguments, backend=open_device(device)), as_json)


@weather.command()
@options.data
@options.model
@options.out
@click.option(
    "--student", metavar="NAME", help="The network to train.  [default: mpn-cov-resnet18-short]"
)
@options.epochs
@weights_option
@size_option
@options.batch_size(16)
@options.group_by
@options.seed
@options.device
@options.as_json
def distill(model: Path, device: str, as_json: bool, **arguments: Any) -> None:
    """Distill an ensemble into one small network, on the images in DATA."""
    from . import distill, load_model

    teacher = load_model(model, open_device(device))
    _print_ensemble(run_with_progress(distill, **arguments, model=teacher), as_json)


@weather.command("eval")
@options.data
@options.model
@options.device
@options.as_json
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Evaluate a model on the images in DATA that it was not trained on."""
    metrics = run_evaluation("weather", **arguments)
    console.print_result(metrics, as_json, members=None, recall=None)
    if not as_json:
        _print_breakdowns([metrics])


@weather.command()
@options.inputs
@options.model
@options.prediction_options
def predict(**arguments: Any) -> None:
    """Classify the weather in each INPUT: an image, a directory of them, or a video."""
    run_prediction("weather", TABLE_FORMAT, **arguments)


@weather.command()
@options.inputs
@options.model
@options.output("DIR", "Write the heat maps here.")
@options.device
@options.as_json
def explain(inputs: tuple[Path, ...], model: Path, out: Path, device: str, as_json: bool) -> None:
    """Draw Grad-CAM maps of the vote and each member, for each INPUT: an image, or a directory."""
    from . import explain, load_model

    explain_inputs = partial(explain, inputs, load_model(model, open_device(device)), out)
    console.print_predictions(explain_inputs, TABLE_FORMAT, as_json)


def _print_ensemble(result: "EnsembleResult", as_json: bool) -> None:
    """Print the result of `train`, `vote` or `distill`. A table starts with the accuracies."""
    if as_json:
        console.print_result(result, as_json)
        return
    splits = [result.validation, *filter(None, [result.test])]
    rows: dict[str, Any] = {f"{s.split}_accuracy": s.accuracy for s in splits} | vars(result)
    if len(runs := rows.pop("runs", ())) > 1:
        rows["runs"] = ", ".join(f"{accuracy:.2%}" for accuracy in runs)
    else:
        rows["mean_accuracy"] = None
    console.print_result(rows, as_json, validation=None, test=None)
    _print_breakdowns(splits)


def _print_breakdowns(splits: list["WeatherMetrics"]) -> None:
    """Print each member's accuracy and each class's recall, with a column for each split."""
    for heading, field_name in ("member", "members"), ("recall of", "recall"):
        columns = [getattr(metrics, field_name) for metrics in splits]
        names = dict.fromkeys(name for column in columns for name in column)
        rows = ([name, *(f"{c[name]:.2%}" if name in c else "" for c in columns)] for name in names)
        click.echo()
        console.print_table(rows, [heading, *(metrics.split for metrics in splits)])
