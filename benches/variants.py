"""The paper's comparison of six detectors, at one width and with equal epochs.

All train by the default recipe, since Darknet's own would barely have started. Finished runs in
`--out` are not trained again, so several processes can share the work with `--only`.
"""

import argparse
import statistics
import time
from pathlib import Path

from benches import harness
from scratchnet.data.frames import read_frames
from scratchnet.data.images import read_image
from scratchnet.detection.predictor import Finder, load_model
from scratchnet_apps.common.console import print_table
from scratchnet_apps.detect.config import VARIANTS
from scratchnet_apps.detect.evaluation import evaluate
from scratchnet_apps.detect.training import train

NAMES = [name for name in VARIANTS if name != "lean"]


def measure_latency_ms(finder: Finder, paths: list[Path]) -> float:
    """Return the median milliseconds from a decoded frame to its boxes."""
    times = []
    for image in map(read_image, paths):
        start = time.perf_counter()
        finder(image)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default="runs/variants")
    parser.add_argument("--width", type=float, default=0.25)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()
    dataset, rows = read_frames(options.data), []
    paths = [dataset.root / frame.path for frame in dataset.frames[-40:]]
    for name in options.only:
        out = options.out / name
        training = train(
            options.data, out, variant=name, width=options.width, epochs=options.epochs
        )
        evaluation = evaluate(options.data, model := load_model(out))
        precisions = [metrics["precision"] for metrics in evaluation.classes.values()]
        fractions = (
            *precisions,
            evaluation.mean_precision,
            evaluation.recall,
            evaluation.map50,
            evaluation.map,
        )
        times = f"{measure_latency_ms(Finder(model), paths):.0f}", f"{training.seconds / 60:.1f}"
        rows.append((name, *("–" if x is None else f"{100 * x:.1f}" for x in fractions), *times))
    print(harness.describe_machine())
    headings = "mean precision", "recall", "mAP@0.5", "mAP", "ms", "minutes trained"
    print_table(rows, ["variant", *evaluation.classes, *headings])


if __name__ == "__main__":
    main()
