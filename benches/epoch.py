"""What `signs train` spends outside its training steps.

The steps are timed inside a real training, so that both figures see the same machine. Everything
else is overhead: batches, augmentation, validation and checkpoints in each epoch, and reading the
files and writing the report once.
"""

import argparse
import tempfile
import time
from unittest.mock import patch

from benches import harness
from scratchnet import Tensor
from scratchnet.training.trainer import Trainer
from scratchnet_apps.signs.config import DEFAULT
from scratchnet_apps.signs.training import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--genome")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    original_step, step_seconds = Trainer.step, 0.0

    def time_step(trainer: Trainer, inputs: Tensor, targets: Tensor) -> Tensor:
        nonlocal step_seconds
        start = time.perf_counter()
        loss = original_step(trainer, inputs, targets)
        step_seconds += time.perf_counter() - start
        return loss

    start = time.perf_counter()
    with (
        patch.object(Trainer, "step", time_step),
        tempfile.TemporaryDirectory() as output_directory,
    ):
        result = train(options.data, output_directory, genome=options.genome, epochs=options.epochs)
    setup_time = time.perf_counter() - start - result.seconds
    step_time, overhead = (
        step_seconds / options.epochs,
        (result.seconds - step_seconds) / options.epochs,
    )
    epochs = DEFAULT.recipe.epochs
    print(f"{harness.describe_machine()}\n{result.genome}, {result.images:,} images")
    print(f"steps of an epoch          {step_time:.1f} s")
    print(f"the rest of an epoch       {overhead:.2f} s, +{overhead / step_time:.1%}")
    print(f"reading and report, once   {setup_time:.1f} s")
    print(f"both, over {epochs} epochs       +{(overhead + setup_time / epochs) / step_time:.1%}")


if __name__ == "__main__":
    main()
