"""The default `signs train` to its test accuracy, or the default search, on GTSRB."""

import tempfile
import time
from pathlib import Path

from benches.gpu import harness
from benches.gpu.harness import Row
from benches.gpu.workloads import TINY_BATCH_SIZE, TINY_GENOME
from scratchnet.backends import Backend
from scratchnet_apps.demo.synthetic import write_sign_dataset
from scratchnet_apps.signs.architecture_search import search
from scratchnet_apps.signs.evaluation import evaluate
from scratchnet_apps.signs.inference import load_model
from scratchnet_apps.signs.training import train

SEARCH_BUDGET = 1.1e15  # FLOPs, as in docs/benchmarks.md
MIN_TEST_ACCURACY = 0.99  # well below the spread between seeds, so that only a fault fails


def run_training(data: Path, output_directory: Path, backend: Backend, tiny: bool) -> Row:
    """Run the default `signs train` on `data`, and return its test accuracy and speed."""
    settings = {"genome": TINY_GENOME, "epochs": 1, "batch_size": TINY_BATCH_SIZE} if tiny else {}
    result = train(data, output_directory, backend=backend, **settings)
    accuracy = evaluate(data, load_model(output_directory, backend)).accuracy
    row = {"test %": 100 * accuracy, "epochs s": result.seconds}
    if accuracy < MIN_TEST_ACCURACY and not tiny:
        row["failed"] = f"expected a test accuracy of at least {MIN_TEST_ACCURACY:.0%}"
    return row | {"images/s": result.images_per_second}


def run_search(data: Path, output_directory: Path, backend: Backend, tiny: bool) -> Row:
    """Run the default architecture search on `data`, and return its best validation accuracy."""
    tiny_settings = {"budget": 1, "batch_size": 1, "max_parameters": 4000}
    settings = tiny_settings if tiny else {"budget": SEARCH_BUDGET}
    result = search(data, output_directory, backend=backend, **settings)
    return {"validation %": 100 * result.fitness, "genomes": result.evaluated}


def main() -> None:
    commands = {"training": run_training, "search": run_search}
    parser = harness.create_parser(__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("data", type=Path, help="GTSRB's directory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, harness.report_row(options.command) as row:
        data, start = options.data, time.perf_counter()
        if options.emulated:
            write_sign_dataset(
                data := Path(directory, "data"), class_count=2, track_count=4, frame_count=1
            )
        if data.exists():
            backend = harness.create_backend(options.emulated)
            run = commands[options.command]
            row |= run(data, Path(directory, "run"), backend, options.emulated)
            row["total s"] = time.perf_counter() - start
        else:
            row["skipped"] = f"{data} does not exist; pass --data"


if __name__ == "__main__":
    main()
