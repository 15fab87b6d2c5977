"""Fine-tuning all of ResNet-18 at 224 px, from image files, beside PyTorch with timm.

Each contender is a separate process, and they run in interleaved rounds. The time includes reading
files, crops and flips, and AdamW's steps, but not imports, loading weights or compiling.
`eager` decodes in every epoch, as a DataLoader does, and `workers` does that in two processes. The
tuned modes decode once, as we do, and use channels-last, a fused AdamW and a tuned allocator.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benches import harness
from benches.harness import disable_malloc_trimming
from scratchnet import models, optim
from scratchnet.data.batches import ImageBatches
from scratchnet.data.dataset import Catalog, decode_images, read_catalog
from scratchnet.training.trainer import Recipe, Trainer
from scratchnet_apps.common.console import print_table
from scratchnet_apps.weather.config import DEFAULT
from scratchnet_apps.weather.inference import IMAGE_SIZE

MODES = "eager", "workers", "tuned", "tuned+compiled", "tuned+bfloat16", "tuned+compiled+bfloat16"
SIZE, LEARNING_RATE = 224, 1e-3


def prepare_scratchnet(catalog: Catalog, batch_size: int, epochs: int) -> Callable[[], float]:
    network = models.build("resnet18", len(catalog.classes))
    models.load_pretrained(network, models.find_weights("resnet18"))
    trainer = Trainer(network, Recipe(epochs, optim.Steps(LEARNING_RATE), batch_size, "adamw"))

    def train() -> float:
        images = decode_images(catalog, catalog.entries, IMAGE_SIZE, on_disk=True)
        arguments = images.pixels, images.labels, len(catalog.classes), network.backend
        batches = ImageBatches(*arguments, DEFAULT.augmentation, side=SIZE)
        return [trainer.epoch(batches, epoch, 0) for epoch in range(epochs)][-1]

    return train


class CropDataset:
    """What torchvision's RandomResizedCrop and RandomHorizontalFlip do, with Pillow as they do."""

    def __init__(self, catalog: Catalog, use_cache: bool) -> None:
        keys = [image_class.key for image_class in catalog.classes]
        self.files = [(catalog.root / e.path, keys.index(e.key)) for e in catalog.entries]
        self.cached_images = [
            self.read_image(i).resize((IMAGE_SIZE, IMAGE_SIZE))
            for i in range(len(self) * use_cache)
        ]

    def read_image(self, index: int) -> Image.Image:
        return Image.open(self.files[index][0]).convert("RGB")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        image, rng = (
            self.cached_images[index] if self.cached_images else self.read_image(index),
            np.random.default_rng(),
        )
        spans = rng.uniform(*DEFAULT.augmentation.window, 2) * image.size
        corner = rng.uniform(0, image.size - spans)
        image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, (*corner, *corner + spans))
        return np.array(image)[:, :: rng.choice([1, -1])].copy(), self.files[index][1]


def prepare_torch(mode: str, catalog: Catalog, batch_size: int, epochs: int) -> Callable[[], float]:
    import timm
    import torch

    if tuned := "tuned" in mode:
        disable_malloc_trimming()
    layout = torch.channels_last if tuned else torch.contiguous_format
    network = timm.create_model("resnet18.a1_in1k", True, num_classes=len(catalog.classes))
    optimizer = torch.optim.AdamW(
        network.to(memory_format=layout).parameters(), LEARNING_RATE, fused=tuned
    )
    forward = torch.compile(network) if "compiled" in mode else network
    mean, std = (255 * torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))

    def step(pixels: Any, labels: Any) -> float:
        images = ((pixels - mean) / std).permute(0, 3, 1, 2).contiguous(memory_format=layout)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="bfloat16" in mode):
            loss = torch.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    def train() -> float:
        crops, workers = CropDataset(catalog, use_cache=tuned), 2 * (mode == "workers")
        loader = torch.utils.data.DataLoader(crops, batch_size, shuffle=True, num_workers=workers)
        return [statistics.fmean(step(*pair) for pair in loader) for _ in range(epochs)][-1]

    if "compiled" in mode:
        step(
            torch.randint(256, (batch_size, SIZE, SIZE, 3), dtype=torch.uint8),
            torch.arange(batch_size) % 2,
        )
    return train


def run_contender(mode: str, data: Path, image_count: int, batch_size: int, epochs: int) -> None:
    catalog = read_catalog(data)
    entries = catalog.get_split("train")
    indices = np.random.default_rng(0).permutation(len(entries))[: min(image_count, len(entries))]
    used_indices = indices[: len(indices) // batch_size * batch_size]
    arguments = (
        replace(catalog, entries=tuple(entries[i] for i in used_indices)),
        batch_size,
        epochs,
    )
    train = (
        prepare_scratchnet(*arguments) if mode == "scratchnet" else prepare_torch(mode, *arguments)
    )
    start = time.perf_counter()
    loss = train()
    throughput = epochs * len(used_indices) / (time.perf_counter() - start)
    print(json.dumps([throughput, loss, harness.read_memory_mb("VmHWM")]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    for name, default in ("images", 256), ("batch", 32), ("epochs", 2), ("turns", 3):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        run_contender(options.serve, options.data, options.images, options.batch, options.epochs)
        return

    def run_round(mode: str) -> list[float]:
        command = sys.executable, "-m", "benches.finetune", *sys.argv[1:], f"--serve={mode}"
        environment = harness.get_benchmark_environment()
        return json.loads(subprocess.check_output(command, env=environment))

    modes = "scratchnet", *options.modes
    medians = np.median([[*map(run_round, modes)] for _ in range(options.turns)], axis=0)
    rows = (
        (
            mode,
            f"{throughput:.1f}",
            f"{medians[0, 0] / throughput:.2f}",
            f"{loss:.2f}",
            f"{memory:.0f}",
        )
        for mode, (throughput, loss, memory) in zip(modes, medians, strict=True)
    )
    print(harness.describe_machine())
    print_table(rows, ["mode", "images/s", "ours ÷ it", "last epoch's loss", "peak MB"])


if __name__ == "__main__":
    main()
