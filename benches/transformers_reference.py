"""The pretrained models in transformers, as functions that take and return what ours do."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL import Image

_CLASS_NAMES = {"dinov2": "Dinov2Model", "siglip": "SiglipModel", "detr": "DetrForObjectDetection"}


def import_transformers() -> ModuleType:
    """Import transformers without its dependency `kernels`, which this repository's shadows."""
    os.environ["USE_HUB_KERNELS"] = "0"  # they would be compiled code from the hub
    hidden = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        transformers = importlib.import_module("transformers")
        importlib.import_module("transformers.integrations.hub_kernels")
    finally:
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


class Reference(torch.nn.Module):
    """The checkpoint in `directory`, as a module on normalized images [N, 3, H, W].

    It returns DINOv2's tokens, SigLIP's image embeddings, or DETR's boxes and logits.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__()
        transformers = import_transformers()
        self.model_type = transformers.AutoConfig.from_pretrained(directory).model_type
        model_class = getattr(transformers, _CLASS_NAMES[self.model_type])
        self.model, report = model_class.from_pretrained(directory, output_loading_info=True)
        self.missing_keys = report["missing_keys"]
        self.processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")
        self.eval().requires_grad_(False)

    def preprocess(self, images: Sequence[Image.Image], **options: Any) -> torch.Tensor:
        return self.processor(images, return_tensors="pt", **options).pixel_values

    def normalize(self, x: Any) -> torch.Tensor:
        """Convert our input, an array [N, H, W, 3] in 0..1, to this module's."""
        mean, std = map(torch.tensor, (self.processor.image_mean, self.processor.image_std))
        return ((torch.from_numpy(x) - mean) / std).permute(0, 3, 1, 2).contiguous()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.model_type == "siglip":
            return self.model.vision_model(x).pooler_output
        output = self.model(x)
        if self.model_type == "dinov2":
            return output.last_hidden_state
        return torch.cat([output.pred_boxes, output.logits], 2)
