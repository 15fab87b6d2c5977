"""What the weather vote gains when images are few, and what memory it takes when they are many.

DATA has train, validation and test splits. `few` trains on 20 images a class and validates on 10,
drawn afresh for each seed, and scores on all of the test images. `memory` runs one epoch of
`weather train` on the training images, and again on ten crops of each.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benches import harness
from scratchnet import optim
from scratchnet.data.dataset import Catalog, read_catalog
from scratchnet.data.images import read_image
from scratchnet_apps.common.console import print_table
from scratchnet_apps.weather.config import DEFAULT, PRESETS
from scratchnet_apps.weather.training import train

COUNTS = {"train": 20, "validation": 10, "test": None}
# The baseline: one ResNet-18 with no frozen stage.
FULL_FINE_TUNING = replace(
    DEFAULT,
    members=("resnet18",),
    recipe=replace(DEFAULT.recipe, schedule=optim.WarmCosine(3e-3)),
    frozen_stages=0,
)


def sample_few_shot_dataset(
    catalog: Catalog, seed: int, directory: Path, lower_half_only: bool
) -> None:
    rng = np.random.default_rng(seed)
    for split, count in COUNTS.items():
        for key in (image_class.key for image_class in catalog.classes):
            paths = [entry.path for entry in catalog.get_split(split) if entry.key == key]
            (directory / split / key).mkdir(parents=True)
            for path in rng.permutation(paths)[:count]:
                copy = shutil.copy(catalog.root / path, directory / split / key)
                if lower_half_only:
                    image = read_image(copy)
                    image.crop((0, image.height // 2, *image.size)).save(copy, "PNG")


def measure_few_shot(
    catalog: Catalog, work_directory: Path, seeds: list[int], lower_half_only: bool
) -> None:
    PRESETS["usual"], rows = FULL_FINE_TUNING, []
    for seed in seeds:
        sample_few_shot_dataset(
            catalog, seed, data := work_directory / f"data-{seed}", lower_half_only
        )
        vote, baseline = (
            train(data, work_directory / f"{p}-{seed}", preset=p, seed=seed)
            for p in ("default", "usual")
        )
        best = next(iter(vote.validation.members))
        scores = np.array([vote.test.accuracy, vote.test.members[best], baseline.test.accuracy])
        rows.append([*100 * scores, *100 * (scores[0] - scores[1:])])
        print(f"seed {seed}: rule {vote.rule}; by rank, {vote.test.members}", flush=True)
    table = zip([*seeds, "mean"], [*rows, np.mean(rows, axis=0)], strict=True)
    print_table(
        ([name, *(f"{value:.2f}" for value in row)] for name, row in table),
        ["seed", "vote %", "best member %", "ResNet-18 %", "lead on the first", "on the second"],
    )


def measure_memory(catalog: Catalog, work_directory: Path) -> None:
    entries, rows = catalog.get_split("train"), []
    for copies in 1, 10:
        for index, entry in enumerate(entries):
            (directory := work_directory / f"data-{copies}" / entry.key).mkdir(
                parents=True, exist_ok=True
            )
            image = read_image(catalog.root / entry.path)
            for trim in range(copies):
                image.crop((trim, trim, *image.size)).save(directory / f"{index}-{trim}.jpg")
        arguments = (
            "weather",
            "train",
            work_directory / f"data-{copies}",
            "--out",
            work_directory / f"run-{copies}",
        )
        command = (
            sys.executable,
            "-m",
            "scratchnet_apps",
            *arguments,
            "--members=resnet18",
            "--epochs=1",
        )
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert not status, "the training failed"
        rows.append((f"{copies * len(entries):,}", f"{usage.ru_maxrss / 1024:.0f}"))
    print_table(rows, ["images", "peak MB"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["few", "memory"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ground", action="store_true", help="use only each image's lower half")
    options = parser.parse_args()
    print(harness.describe_machine())
    with tempfile.TemporaryDirectory() as work_directory:
        if options.part == "few":
            measure_few_shot(
                read_catalog(options.data), Path(work_directory), options.seeds, options.ground
            )
        else:
            measure_memory(read_catalog(options.data), Path(work_directory))


if __name__ == "__main__":
    main()
