"""Tiny checkpoints with random weights, in transformers' format."""

import json
from pathlib import Path
from unittest import mock

import matplotlib
import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from scratchnet import models
from scratchnet.models import huggingface, resnet

MODEL_TYPES = "dinov2", "siglip", "detr"
WORDS = ["</s>", "<unk>", "a", "photo", "of", "rain", "snow", "road"]
_ENCODER = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 24}
CONFIGS = {
    "dinov2": {**_ENCODER, "mlp_ratio": 2, "patch_size": 4, "image_size": 20},
    "siglip": {
        "vision_config": {**_ENCODER, "intermediate_size": 40, "patch_size": 4, "image_size": 16},
        "text_config": {
            **_ENCODER, "hidden_size": 16, "intermediate_size": 20, "projection_size": 24,
            "vocab_size": 256, "max_position_embeddings": 8,
        },
    },
    "detr": {
        "backbone": "resnet18", "d_model": 24, "num_queries": 7,
        "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 40,
        "decoder_layers": 3, "decoder_attention_heads": 2, "decoder_ffn_dim": 40,
        "id2label": {"0": "N/A", "1": "car", "2": "N/A", "3": "bus", "4": "person"},
    },
}  # fmt: skip
PREPROCESSORS = {
    "dinov2": {
        "image_processor_type": "BitImageProcessor", "resample": 3,
        "size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16},
    },
    "siglip": {"image_processor_type": "SiglipImageProcessor", "size": {"height": 16, "width": 16}},
    "detr": {
        "image_processor_type": "DetrImageProcessor",
        "size": {"shortest_edge": 64, "longest_edge": 100},
    },
}  # fmt: skip
TOKENIZER = {
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": [
            {"Sequence": {"id": "A", "type_id": 0}},
            {"SpecialToken": {"id": "</s>", "type_id": 0}},
        ],
        "pair": [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"],
        "special_tokens": {"</s>": {"id": "</s>", "ids": [0], "tokens": ["</s>"]}},
    },
    "model": {
        "type": "WordLevel",
        "unk_token": "<unk>",
        "vocab": {w: i for i, w in enumerate(WORDS)},
    },
}


def read_photograph():
    """A portrait of 512×600 pixels that matplotlib ships."""
    with Image.open(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")) as image:
        return image.convert("RGB")


def narrow_resnets():
    """Return a context in which DETR's ResNet has narrow stages, which transformers can't load."""
    return mock.patch.object(resnet, "STAGE_WIDTHS", (8, 16, 32, 64))


def write_checkpoint(directory, model_type):
    """Write a checkpoint with the loader's own keys, which transformers' loading of it checks."""
    normalization = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
    files = {
        "config.json": {"model_type": model_type, **CONFIGS[model_type]},
        "preprocessor_config.json": PREPROCESSORS[model_type] | normalization,
        "tokenizer.json": TOKENIZER,
    }
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    (directory / "model.safetensors").touch()
    with mock.patch.object(huggingface, "load_arrays") as load_arrays:
        models.from_pretrained(directory)
    rng, views = np.random.default_rng(0), load_arrays.call_args.args[1]
    arrays = {key: _generate_weights(rng, key, view.shape) for key, view in views.items()}
    if model_type == "dinov2":
        arrays["embeddings.mask_token"] = np.zeros((1, 24), np.float32)
    save_file(arrays, directory / "model.safetensors")
    return directory


def _generate_weights(rng, key, shape):
    """Values that keep activations near 1, and of which none is 0 or 1 and so hides a mistake."""
    values = rng.random(shape, np.float32) - 0.5
    if len(shape) == 1:
        return values / 2 if key.endswith(("bias", "mean")) else values + 1
    is_embedding = "position" in key or "token" in key
    return values * (4 if is_embedding else 3 * float(np.prod(shape[1:])) ** -0.5)
