"""`scratchnet signs`: each command parses its options, calls a function and prints the result."""

from pathlib import Path
from typing import Any

import click

from ..common import options
from ..common.console import create_classification_format, print_result, print_table
from ..common.options import COUNT, PATH, open_device, open_devices
from ..common.task import run_evaluation, run_prediction, run_with_progress

model_option = click.option(
    "--model", type=PATH, help="A model file or run directory.  [default: the bundled GTSRB model]"
)


@click.group()
def signs() -> None:
    """Evolve, train and use traffic-sign classifiers."""


@signs.command()
@click.argument("directory", type=PATH, metavar="DIR")
def download(directory: Path) -> None:
    """Download GTSRB, the German traffic-sign benchmark, into DIR."""
    from ..common.progress import Progress
    from . import download_gtsrb

    with Progress() as watcher:
        download_gtsrb(
            directory,
            progress=lambda name, done, size: watcher.progress(name, done / 1e3, size / 1e3, "kB"),
        )
    print_table([("data", directory)])


@signs.command()
@options.data
@options.out
@click.option("--minutes", type=float, metavar="M", help="How long to search.  [default: 20]")
@click.option("--budget", type=float, metavar="FLOPS", help="The same as FLOPs, such as 1e15.")
@click.option(
    "--max-parameters", type=COUNT, metavar="N", help="The largest network.  [default: 600000]"
)
@options.preset(
    "paper", "random", help="Our search, the published one, or random genomes as a baseline."
)
@click.option(
    "--population", type=click.IntRange(2, 1000), metavar="N", help="Networks per generation."
)
@click.option("--generations", type=COUNT, metavar="N", help="Stop after this many.")
@click.option("--epochs", type=COUNT, metavar="N", help="For each network of the paper's search.")
@options.batch_size(128)
@options.group_by
@options.seed
@options.device
@options.ray
@options.as_json
def search(device: str, ray: str | None, as_json: bool, **arguments: Any) -> None:
    """Search for a small, accurate network for the images in DATA."""
    from . import search

    result = run_with_progress(search, **arguments, **open_devices(device, ray))
    print_result(result, as_json, front=None)
    if not as_json:
        click.echo()
        rows = ((f"{t.parameters:,}", f"{t.accuracy:.2%}", t.genome) for t in result.front)
        print_table(rows, ["parameters", "fitness", "the Pareto front of accuracy against size"])


@signs.command()
@options.data
@options.out
@click.option("--genome", metavar="TEXT", help="The architecture, such as 32-32-0.1-64-64-0.9.")
@click.option("--from-search", type=PATH, metavar="DIR", help="Train this search's best genome.")
@options.epochs
@options.preset(
    "paper", "bundled", "finetune",
    help="Our recipe, the published one, the bundled model's, or fine-tuning of that model.",
)  # fmt: skip
@options.validation("The fraction of images to hold out; 0 for none.")
@options.batch_size(128)
@options.group_by
@options.seed
@options.device
@options.as_json
def train(from_search: Path | None, device: str, as_json: bool, **arguments: Any) -> None:
    """Train one network on the images in DATA."""
    from . import train
    from .architecture_search import read_search_result

    if from_search:
        if arguments["genome"] is not None:
            raise click.UsageError("Give --genome or --from-search, not both.")
        arguments["genome"] = read_search_result(from_search).genome
    print_result(run_with_progress(train, **arguments, backend=open_device(device)), as_json)


@signs.command("eval")
@options.data
@model_option
@options.device
@options.as_json
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Evaluate a model on the images in DATA that it was not trained on."""
    print_result(run_evaluation("signs", **arguments), as_json)


@signs.command()
@options.inputs
@model_option
@options.prediction_options
def predict(**arguments: Any) -> None:
    """Classify each INPUT: an image cropped to one sign, a directory of them, or a video."""
    run_prediction("signs", create_classification_format("sign"), **arguments)
