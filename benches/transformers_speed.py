"""DINOv2, SigLIP and DETR with their published weights, timed beside transformers and ONNX Runtime.

`eager` is transformers as it comes. `tuned` is channels-last, with a malloc that keeps freed memory
and batch norms folded. ONNX Runtime runs PyTorch's export of the eager model.
"""

import os

# Where a host sets these, they halve the speed of NumPy's products. It reads them on import.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import argparse
import functools
import io
import itertools
import re
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch

from benches.harness import (
    OURS,
    Contender,
    Job,
    call_in_subprocess,
    compare_contenders,
    describe_machine,
    disable_malloc_trimming,
)
from benches.suite import format_number, format_speedup, print_header, print_row
from benches.transformers_reference import Reference, import_transformers
from scratchnet import Tensor, models, nn, no_grad
from scratchnet.models.hub import fetch_hub_file

DINOV2, SIGLIP, DETR = models.PRETRAINED_NAMES


class Case(NamedTuple):
    title: str
    repository: str
    shape: tuple[int, int, int]  # batch size, height and width

    def generate_images(self) -> np.ndarray:
        return np.random.default_rng(0).random((*self.shape, 3), np.float32)


CASES = [
    Case("DINOv2-small", DINOV2, (1, 224, 224)),
    Case("DINOv2-small", DINOV2, (16, 224, 224)),
    Case("SigLIP-base, images", SIGLIP, (1, 224, 224)),
    Case("SigLIP-base, images", SIGLIP, (8, 224, 224)),
    Case("DETR-ResNet-50", DETR, (1, 800, 1066)),
    Case("DETR-ResNet-50", DETR, (2, 750, 1333)),
]


def download_checkpoint(repository: str) -> Path:
    """Return the directory of `repository` in the hub's cache."""
    models.from_pretrained(repository)
    return fetch_hub_file(repository, "config.json", "try again").parent


def prepare_scratchnet(case: Case, directory: Path) -> Job:
    network, x = models.from_pretrained(directory), case.generate_images()
    folded = nn.fold(network.image_encoder if isinstance(network, models.Siglip) else network)
    forward = folded.encode_tokens if isinstance(folded, models.Dinov2) else folded
    return no_grad()(lambda: forward(Tensor(x)).data)


def fold_batch_norms(network: torch.nn.Module) -> None:
    """Merge each frozen batch norm of DETR's backbone into the convolution before it."""
    for parent in [*network.modules()]:
        for (_, conv), (name, norm) in itertools.pairwise([*parent.named_children()]):
            if isinstance(conv, torch.nn.Conv2d) and hasattr(norm, "running_var"):
                statistics = norm.running_mean, norm.running_var, 1e-5, norm.weight, norm.bias
                fuse = torch.nn.utils.fuse_conv_bn_weights
                conv.weight, conv.bias = fuse(conv.weight, conv.bias, *statistics)
                setattr(parent, name, torch.nn.Identity())


def prepare_torch(case: Case, directory: Path, *, is_tuned: bool) -> Job:
    reference = Reference(directory)
    x = reference.normalize(case.generate_images())
    if is_tuned:
        disable_malloc_trimming()
        fold_batch_norms(reference)
        reference.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    return torch.inference_mode()(lambda: reference(x))


def prepare_onnx_runtime(case: Case, directory: Path) -> Job:
    reference = Reference(directory)
    x = reference.normalize(case.generate_images())
    torch.onnx.export(reference, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda: session.run(None, {"x": x.numpy()})[0]


PEERS = {
    "eager": functools.partial(prepare_torch, is_tuned=False),
    "tuned": functools.partial(prepare_torch, is_tuned=True),
    "ONNX Runtime": prepare_onnx_runtime,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benches.transformers_speed", description=__doc__)
    parser.add_argument("--only", default="", help="a pattern that a row's name must hold")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=[*PEERS])
    parser.add_argument("--turns", type=int, default=6)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    import_transformers()  # here, or every contender would import it for itself
    names = "numpy", "torch", "transformers", "onnxruntime"
    print(describe_machine(), *(f"{name} {version(name)}" for name in names), sep="; ")
    print_header("Model, batch × height × width", "ms", *options.peers)
    for case in CASES:
        if re.search(options.only, name := f"{case.title}, {'×'.join(map(str, case.shape))}"):
            directory = call_in_subprocess(download_checkpoint, case.repository)
            preparers = {OURS: prepare_scratchnet} | {peer: PEERS[peer] for peer in options.peers}
            contenders = {
                contender: Contender(functools.partial(prepare, case, directory))
                for contender, prepare in preparers.items()
            }
            measurements = compare_contenders(contenders, options.turns)
            baseline = measurements.pop(OURS)
            speedups = (format_speedup(result, baseline) for result in measurements.values())
            print_row(name, format_number(1e3 * baseline.seconds), *speedups)


if __name__ == "__main__":
    main()
