"""`from_pretrained`: DINOv2, SigLIP and DETR from checkpoints in transformers' format.

A loader builds its network without initialization, and maps each key of the file to a view, in
PyTorch's layout, of the array that it fills. So the weights are in memory only once.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from scratchnet import nn
from scratchnet.backends import Backend, get_backend
from scratchnet.errors import InputError
from scratchnet.models.backbone import Normalize
from scratchnet.models.checkpoint import WEIGHTS_FILENAME, Config, load_arrays
from scratchnet.models.detr import Detr, DetrLayer
from scratchnet.models.dinov2 import Dinov2
from scratchnet.models.hub import fetch_hub_file
from scratchnet.models.pretrained import name_resnet_layers
from scratchnet.models.resnet import BLOCK_COUNTS
from scratchnet.models.siglip import (
    AttentionPool,
    Siglip,
    SiglipImageEncoder,
    SiglipTextEncoder,
    parse_tokenizer,
)
from scratchnet.models.vit import TransformerBlock, TransformerStack
from scratchnet.nn import init
from scratchnet.tensor import Tensor

type Pretrained = Dinov2 | Siglip | Detr
type Views = dict[str, np.ndarray]  # by their keys in the file

PRETRAINED_NAMES = (
    "facebook/dinov2-small",
    "google/siglip-base-patch16-224",
    "facebook/detr-resnet-50",
)
CONFIG_FILENAME = "config.json"

_IGNORED_KEY_ENDINGS = ".num_batches_tracked", ".position_ids", ".mask_token"
_BILINEAR, _BICUBIC = 2, 3  # Pillow's filters, as `resample` gives them
# COCO's ids 1 to 90 include these classes, which it never annotated.
_UNANNOTATED_COCO_CLASSES = {
    12: "street sign", 26: "hat", 29: "shoe", 30: "eye glasses", 45: "plate", 66: "mirror",
    68: "window", 69: "desk", 71: "door", 83: "blender",
}  # fmt: skip


def from_pretrained(source: Path | str, backend: Backend | None = None) -> Pretrained:
    """Load DINOv2, SigLIP or DETR, in eval mode on `backend` (default: the CPU).

    Args:
        source: One of `PRETRAINED_NAMES`, which is downloaded once from the Hugging Face hub, or a
            directory with a checkpoint of one of these architectures in transformers' format.
        backend: Where the network runs.

    Raises:
        InputError: The download failed, or the checkpoint is unsupported or damaged.
    """
    checkpoint = _Checkpoint(source)
    load = _LOADERS[checkpoint.config.get_choice("model_type", "", _LOADERS)]
    try:
        with init.skip_init():
            network = load(checkpoint)
    except (ValueError, MemoryError) as error:  # from a constructor
        raise InputError(
            f"{checkpoint.config.path}: its sizes are invalid: {error}; get another copy"
        ) from error
    return network.eval().to(backend or get_backend())


class _Checkpoint:
    """The files of the hub repository or directory `source`, each fetched when it is needed."""

    def __init__(self, source: Path | str) -> None:
        self.source = Path(source)
        if not (self.source.is_dir() or self.source.as_posix() in PRETRAINED_NAMES):
            raise InputError(
                f"{source}: no such pretrained model; give {', '.join(PRETRAINED_NAMES)}, or a "
                "checkpoint's directory"
            )
        self.config = Config.read(self.find_file(CONFIG_FILENAME))

    def find_file(self, filename: str) -> Path:
        """Return the path of `filename`, after downloading it if necessary."""
        if not self.source.is_dir():
            remedy = "try again, or give a directory with a copy of its files"
            return fetch_hub_file(self.source.as_posix(), filename, remedy)
        if not (path := self.source / filename).is_file():
            raise InputError(f"{path}: the file is missing; add it to the checkpoint's directory")
        return path

    def read_preprocessor(self, resample: int) -> Config:
        """Return the preprocessor's config, which must use the filter `resample`."""
        config = Config(self.source / "processor_config.json", {})
        if config.path.is_file():  # transformers 5 nests it there, and reads that first
            config = Config.read(config.path).get_section("image_processor")
        if not config.values:
            config = Config.read(self.find_file("preprocessor_config.json"))
        for key in "do_resize", "do_rescale", "do_normalize":
            config.get_choice(key, True)
        config.get_choice("resample", resample)
        config.get_choice("rescale_factor", 1 / 255)
        return config

    def load_weights(self, network: nn.Module, views: Views, preprocessor: Config) -> None:
        """Fill `views` from the weights, and the `Normalize` in `network` from `preprocessor`."""
        [normalize] = (module for module in network.modules() if isinstance(module, Normalize))
        normalize.mean.data[:] = preprocessor.get_channel_values("image_mean", is_positive=False)
        normalize.std.data[:] = preprocessor.get_channel_values("image_std", is_positive=True)
        path = self.find_file(WEIGHTS_FILENAME)
        load_arrays(path, views, lambda key: key.endswith(_IGNORED_KEY_ENDINGS))


def _map_layers(layers: Mapping[str, nn.Module], prefix: str = "") -> Views:
    """Return views in PyTorch's layout of the tensors that `layers` hold directly."""
    views = {}
    for name, layer in layers.items():
        for attribute, value in vars(layer).items():
            if isinstance(value, Tensor):
                view = value.data.transpose(3, 2, 0, 1) if value.ndim == 4 else value.data.T
                views[f"{prefix}{name}.{attribute}"] = view
    return views


def _map_block(block: TransformerBlock, prefix: str, names: str) -> Views:
    """Return the views of `block`. `names` are its query, key, value, projection and two norms."""
    *qkv_names, projection, norm1, norm2 = names.split()
    layers = {projection: block.projection, norm1: block.norm1, norm2: block.norm2}
    views = _map_layers({**layers, "mlp.fc1": block.mlp.fc1, "mlp.fc2": block.mlp.fc2}, prefix)
    for suffix, fused in _map_layers({"": block.qkv}).items():
        views |= zip(
            (prefix + name + suffix for name in qkv_names), np.split(fused, 3), strict=True
        )
    for number, scale in enumerate(block.scales, start=1):
        views[f"{prefix}layer_scale{number}.lambda1"] = scale.data
    return views


def _get_square_side(size: Config) -> int:
    """Return the `height` of `size`, which must equal its `width`."""
    return size.get_choice("width", size.get_count("height"))


def _load_dinov2(checkpoint: _Checkpoint) -> Dinov2:
    config, preprocessor = checkpoint.config, checkpoint.read_preprocessor(_BICUBIC)
    config.get_choice("hidden_act", "gelu")
    config.get_choice("use_swiglu_ffn", False)
    preprocessor.get_choice("do_center_crop", True)
    width, patch_size = config.get_count("hidden_size", 768), config.get_count("patch_size", 14)
    network = Dinov2(
        width,
        config.get_count("num_hidden_layers", 12),
        config.get_count("num_attention_heads", 12),
        width * config.get_count("mlp_ratio", 4),
        patch_size,
        config.get_count("image_size", 224) // patch_size,
        _get_square_side(preprocessor.get_section("crop_size")),
        preprocessor.get_section("size").get_count("shortest_edge"),
        config.get_positive_float("layer_norm_eps", 1e-6),
    )
    patch_positions = network.embedding.positions.data.reshape(-1, width)
    positions = np.zeros((1, 1 + len(patch_positions), width), np.float32)
    views = _map_layers({
        "embeddings.patch_embeddings.projection": network.embedding.projection,
        "layernorm": network.encoder.norm,
    })  # fmt: skip
    views["embeddings.cls_token"] = network.class_token.data
    views["embeddings.position_embeddings"] = positions
    names = (
        "attention.attention.query attention.attention.key attention.attention.value "
        "attention.output.dense norm1 norm2"
    )
    for index, block in enumerate(network.encoder.blocks):
        views |= _map_block(block, f"encoder.layer.{index}.", names)
    checkpoint.load_weights(network, views, preprocessor)
    network.class_position.data[:], patch_positions[:] = positions[0, 0], positions[0, 1:]
    return network


def _load_siglip(checkpoint: _Checkpoint) -> Siglip:
    vision, text = map(checkpoint.config.get_section, ("vision_config", "text_config"))
    preprocessor = checkpoint.read_preprocessor(_BICUBIC)
    side = _get_square_side(preprocessor.get_section("size"))
    vision.get("image_size", 224, lambda size: size == side, f"the preprocessor's {side}")
    vocabulary_size, text_sizes = text.get_count("vocab_size", 32000), _get_siglip_sizes(text)
    tokenizer_json = _read_tokenizer(checkpoint.find_file("tokenizer.json"), vocabulary_size)
    image_encoder = SiglipImageEncoder(
        *_get_siglip_sizes(vision),
        vision.get_count("patch_size", 16),
        side,
        vision.get_positive_float("layer_norm_eps", 1e-6),
    )
    text_encoder = SiglipTextEncoder(
        vocabulary_size,
        text.get_count("max_position_embeddings", 64),
        *text_sizes,
        text.get_count("projection_size", text_sizes[0]),
        text.get_positive_float("layer_norm_eps", 1e-6),
        len(tokenizer_json),
    )
    text_encoder.tokenizer_json.data[:] = np.frombuffer(tokenizer_json, np.uint8)
    network, pool = Siglip(image_encoder, text_encoder), image_encoder.pool
    width, embedding = image_encoder.width, image_encoder.embedding
    pool_weight, pool_bias = np.zeros((3 * width, width), np.float32), np.zeros(3 * width)
    views = {
        **_map_layers({
            "text_model.final_layer_norm": text_encoder.encoder.norm,
            "text_model.head": text_encoder.head,
            "vision_model.embeddings.patch_embedding": embedding.projection,
            "vision_model.post_layernorm": image_encoder.encoder.norm,
            "vision_model.head.attention.out_proj": pool.projection,
            "vision_model.head.layernorm": pool.norm,
            "vision_model.head.mlp.fc1": pool.mlp.fc1,
            "vision_model.head.mlp.fc2": pool.mlp.fc2,
        }),
        **_map_siglip_blocks(text_encoder.encoder, "text_model"),
        **_map_siglip_blocks(image_encoder.encoder, "vision_model"),
        "logit_scale": network.logit_scale.data,
        "logit_bias": network.logit_bias.data,
        "text_model.embeddings.token_embedding.weight": text_encoder.embedding.weight.data,
        "text_model.embeddings.position_embedding.weight": text_encoder.positions.data,
        "vision_model.embeddings.position_embedding.weight":
            embedding.positions.data.reshape(-1, width),
        "vision_model.head.probe": pool.probe.data[None],
        "vision_model.head.attention.in_proj_weight": pool_weight,
        "vision_model.head.attention.in_proj_bias": pool_bias,
    }  # fmt: skip
    checkpoint.load_weights(network, views, preprocessor)
    _load_pool_projections(pool, pool_weight, pool_bias)
    return network


def _get_siglip_sizes(config: Config) -> tuple[int, int, int, int]:
    """Return the width, depth, head count and MLP width of either encoder's `config`."""
    config.get_choice("hidden_act", "gelu_pytorch_tanh")
    return (
        config.get_count("hidden_size", 768),
        config.get_count("num_hidden_layers", 12),
        config.get_count("num_attention_heads", 12),
        config.get_count("intermediate_size", 3072),
    )


def _read_tokenizer(path: Path, vocabulary_size: int) -> bytes:
    """Return the content of the `tokenizer.json` at `path`, after checking it."""
    try:
        token_count = parse_tokenizer(content := path.read_bytes()).get_vocab_size()
    except ValueError as error:
        raise InputError(f"{path}: not SigLIP's tokenizer: {error}; get another copy") from error
    if token_count > vocabulary_size:
        raise InputError(
            f"{path}: it has {token_count:,} tokens, and vocab_size is {vocabulary_size:,}; "
            "take all files from one checkpoint"
        )
    return content


def _map_siglip_blocks(encoder: TransformerStack, name: str) -> Views:
    names = (
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj self_attn.out_proj "
        "layer_norm1 layer_norm2"
    )
    views: Views = {}
    for index, block in enumerate(encoder.blocks):
        views |= _map_block(block, f"{name}.encoder.layers.{index}.", names)
    return views


def _load_pool_projections(pool: AttentionPool, weight: np.ndarray, bias: np.ndarray) -> None:
    """Split PyTorch's `in_proj_weight` [3 · C, C] and `in_proj_bias` [3 · C] among `pool`."""
    query, key, value = np.split(weight, 3)
    query_bias, _, pool.value_bias.data[:] = np.split(bias, 3)
    pool.query.load_state_dict({"weight": query.T, "bias": query_bias})
    pool.key_weight.data[:] = key.reshape(pool.key_weight.shape)
    pool.value_weight.data[:] = value.reshape(pool.key_weight.shape).transpose(0, 2, 1)


def _load_detr(checkpoint: _Checkpoint) -> Detr:
    config, preprocessor = checkpoint.config, checkpoint.read_preprocessor(_BILINEAR)
    config.get_choice("activation_function", "relu")
    config.get_choice("position_embedding_type", "sine")
    config.get_choice("dilation", False)
    head_count = config.get_count("encoder_attention_heads", 8)
    mlp_width = config.get_count("encoder_ffn_dim", 2048)
    config.get("decoder_attention_heads", 8, lambda x: x == head_count, "the encoder's value")
    config.get("decoder_ffn_dim", 2048, lambda x: x == mlp_width, "the encoder's value")
    size = preprocessor.get_section("size")
    network = Detr(
        _get_detr_labels(config),
        _get_detr_backbone_depth(config),
        config.get_count("d_model", 256),
        head_count,
        mlp_width,
        config.get_count("encoder_layers", 6),
        config.get_count("decoder_layers", 6),
        config.get_count("num_queries", 100),
        size.get_count("shortest_edge"),
        size.get_count("longest_edge"),
    )
    transformer, backbone_layers = network.transformer, name_resnet_layers(network.backbone.layers)
    layers = {
        "model.input_projection": network.projection,
        "model.decoder.layernorm": transformer.norm,
        "class_labels_classifier": network.head.classifier,
        **{f"bbox_predictor.layers.{i}": x for i, x in enumerate(network.head.box_layers)},
    }
    views = _map_layers(layers) | _map_layers(backbone_layers, "model.backbone.conv_encoder.model.")
    views["model.query_position_embeddings.weight"] = transformer.queries.data[0]
    for name, stack in ("encoder", transformer.encoder), ("decoder", transformer.decoder):
        for index, layer in enumerate(stack):
            views |= _map_layers(dict(_name_detr_layers(layer)), f"model.{name}.layers.{index}.")
    checkpoint.load_weights(network, views, preprocessor)
    return network


def _get_detr_backbone_depth(config: Config) -> int:
    """Return the depth of the backbone, which must be one of timm's ResNets."""
    config.get_choice("use_timm_backbone", True)
    if (section := config.get_section("backbone_config")).values:  # since transformers 5
        section.get_choice("model_type", "timm_backbone")
        section.get_choice("output_stride", 32)
        config = section
    depths = {f"resnet{depth}": depth for depth in BLOCK_COUNTS}
    return depths[config.get_choice("backbone", "resnet50", depths)]


def _get_detr_labels(config: Config) -> list[str | None]:
    """Return each logit's class name, or None for a class that training never showed."""
    names = config.get_section("id2label")
    labels = [
        names.get(str(index), None, lambda name: isinstance(name, str), "a class name")
        for index in range(len(names.values))
    ]
    is_coco = _UNANNOTATED_COCO_CLASSES.items() <= set(enumerate(labels))
    unused = {"N/A", *(_UNANNOTATED_COCO_CLASSES.values() if is_coco else ())}
    return [None if label in unused else label for label in labels]


def _name_detr_layers(layer: DetrLayer) -> Iterator[tuple[str, nn.Module]]:
    """Yield each linear layer and norm in `layer`, with its name in the file."""
    yield from {"fc1": layer.mlp.fc1, "fc2": layer.mlp.fc2, "final_layer_norm": layer.norm}.items()
    attentions = {"self_attn": layer.self_attention, "encoder_attn": layer.cross_attention}
    for name, attention in attentions.items():
        if attention:
            yield f"{name}.q_proj", attention.query
            yield f"{name}.k_proj", attention.key
            yield f"{name}.v_proj", attention.value
            yield f"{name}.out_proj", attention.projection
            yield f"{name}_layer_norm", attention.norm


_LOADERS: dict[str, Callable[[_Checkpoint], Pretrained]] = {  # by `model_type`
    "dinov2": _load_dinov2,
    "siglip": _load_siglip,
    "detr": _load_detr,
}
