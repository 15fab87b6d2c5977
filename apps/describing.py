"""Describing a model file for `scratchnet info`: its layers, parameters, FLOPs and classes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from scratchnet.modelfile import Model, reraise_as_model_error
from scratchnet.models import Ensemble
from scratchnet.nn.summary import summarize
from scratchnet.schema import to_record

from .signs.inference import BUNDLED_MODEL


def describe_model(path: Path | str | None = None) -> dict[str, Any]:
    """Return what `info --json` prints for the model at `path`, or else for the bundled one."""
    model = Model.load(path := path or BUNDLED_MODEL)
    with reraise_as_model_error(path):
        width, height = model.details.get("framing", {}).get("size", [model.side] * 2)
        network = model.network
        members = network.members if isinstance(network, Ensemble) else {"": network}
        layers = [
            replace(layer, name=f"{name} {layer.name}".strip())
            for name, member in members.items()
            for layer in summarize(member, (height, width, 3))
        ]
    flops = sum(layer.flops for layer in layers)
    return {
        "task": model.task,
        **model.details,
        "input": f"{width}×{height}×3",
        "zooms": ", ".join(map(str, model.zooms)),
        "parameters": network.count_parameters(),
        "flops": flops,
        "flops_with_zooms": flops * len(model.zooms),
        "layers": [*map(to_record, layers)],
        "classes": [*map(to_record, model.classes)],
    }
