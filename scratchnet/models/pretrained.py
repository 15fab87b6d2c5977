"""ImageNet weights for the backbones, from timm's or torchvision's safetensors files."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from scratchnet import nn
from scratchnet.backends import Shape
from scratchnet.errors import InputError
from scratchnet.models.alexnet import AlexNet
from scratchnet.models.backbone import Backbone
from scratchnet.models.checkpoint import WEIGHTS_FILENAME, open_safetensors, read_array
from scratchnet.models.hub import fetch_hub_file
from scratchnet.models.inception import InceptionV3
from scratchnet.models.registry import build, get_repository
from scratchnet.models.resnet import DRN, Block, ResNet
from scratchnet.nn import init
from scratchnet.nn.state import load_tensors
from scratchnet.tensor import Tensor


@dataclass(frozen=True)
class Weights:
    """A safetensors file with timm's or torchvision's keys."""

    path: Path
    origin: str  # its repository or file name, for messages


@dataclass(frozen=True)
class KeyMap:
    """The correspondence between a pretrained file's keys and a network's layers."""

    architecture: str  # the file's, for messages
    layers: dict[str, nn.Module]  # by their names in the file
    head: str = "fc"
    ignored: tuple[str, ...] = ()  # the file's layers that the network lacks
    uninitialized: tuple[str, ...] = ()  # the network's parts that the file lacks, for messages
    newly_gated: tuple[Block, ...] = ()  # the blocks whose attention the file lacks


def find_weights(name: str, source: Path | str | None = None, option: str = "") -> Weights | None:
    """Locate and validate pretrained weights, so that a wrong file is reported before training.

    Args:
        name: The backbone's name.
        source: A safetensors file to use in place of the published weights.
        option: How the user passes such a file, for the error when the download fails.

    Returns:
        The weights, or None if there is no `source` and the backbone has no published weights.

    Raises:
        InputError: The download failed, or the file doesn't fit the backbone.
    """
    repository = get_repository(name)
    if source is not None:
        weights = Weights(Path(source), Path(source).name)
    elif repository is not None:
        remedy = f"try again, or give a safetensors file with {option or f'--weights {name}=FILE'}"
        weights = Weights(fetch_hub_file(repository, WEIGHTS_FILENAME, remedy), repository)
    else:
        return None
    with init.skip_init():
        network = build(name, classes=1)
    with open_safetensors(weights.path) as file:
        for key in _match_tensors(network, file, weights.path, head=False)[1]:
            read_array(file, key, weights.path)
    return weights


def load_pretrained(network: Backbone, weights: Weights, *, head: bool = False) -> str:
    """Copy `weights` into a newly built `network`, including the classifier only if `head`.

    Return a sentence that says what was loaded. If the file doesn't fit, raise InputError and
    change nothing.
    """
    with open_safetensors(weights.path) as file:
        key_map, tensors = _match_tensors(network, file, weights.path, head)
        arrays = {key: read_array(file, key, weights.path) for key in tensors}
    load_tensors(tensors, {key: _convert_from_torch(arrays[key], tensors[key]) for key in tensors})
    for block in key_map.newly_gated:
        assert block.gate
        # Compensate for the constant factor by which a new gate scales its input.
        norm = block.branch[-1].norm
        norm.weight.data /= block.gate.initial_share
        norm.bias.data /= block.gate.initial_share
    return _describe_loading(key_map, weights, head)


def _match_tensors(
    network: Backbone, file: Any, path: Path, head: bool
) -> tuple[KeyMap, dict[str, Tensor]]:
    """Return the key map, and the tensor of `network` that each key of the open `file` fills.

    The classifier is included if `head`. Raise InputError for a wrong key or shape.
    """
    shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    key_map = _map_keys(network, shapes)
    tensors = dict(_name_tensors(key_map.layers | ({key_map.head: network.head} if head else {})))
    if mismatch := next(_find_mismatches(shapes, tensors, key_map), None):
        raise InputError(
            f"{path}: these weights don't fit the network, as {mismatch}; "
            f"give {key_map.architecture}'s, with timm's or torchvision's keys"
        )
    return key_map, tensors


def _name_tensors(layers: Mapping[str, nn.Module]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor that `layers` hold directly, with its key: layer name, dot, attribute."""
    for name, layer in layers.items():
        for attribute, value in vars(layer).items():
            if isinstance(value, Tensor):
                yield f"{name}.{attribute}", value


def _find_mismatches(
    shapes: Mapping[str, Shape], tensors: Mapping[str, Tensor], key_map: KeyMap
) -> Iterator[str]:
    """Describe each missing, misshapen or unexpected key among a file's `shapes`."""
    for key, tensor in tensors.items():
        if key not in shapes:
            yield f"they lack {key}"
        elif shapes[key] not in (expected := _get_torch_shapes(tensor)):
            yield f"{key} has shape {shapes[key]} and not {expected[0]}"
    ignored = tuple(f"{name}." for name in (key_map.head, *key_map.ignored))
    for key in shapes:  # a deeper ResNet has every key of a shallower one
        if not (key in tensors or key.startswith(ignored) or key.endswith(".num_batches_tracked")):
            yield f"it has no layer for {key!r}"


def _get_torch_shapes(tensor: Tensor) -> list[Shape]:
    """Return PyTorch's shapes for `tensor`: [K, C, h, w], or else [K, C] and [K, C, 1, 1]."""
    shape = (*tensor.shape[:-3:-1], *tensor.shape[:-2])
    return [shape, (*shape, 1, 1)] if tensor.ndim == 2 else [shape]


def _convert_from_torch(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Transpose `array` from PyTorch's weight layout to that of `tensor`."""
    return (array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T).reshape(tensor.shape)


def _describe_loading(key_map: KeyMap, weights: Weights, head: bool) -> str:
    """Return a sentence on what was loaded, and on which parts stay random."""
    clauses = [f"Loaded {key_map.architecture} from {weights.origin}"]
    if key_map.newly_gated:
        clauses.append("the gates are new, and change nothing until they are trained")
    match [*key_map.uninitialized, *([] if head else ["the head"])]:
        case [only]:
            clauses.append(f"{only} starts random")
        case [*others, last]:
            clauses.append(f"{', '.join(others)} and {last} start random")
    return "; ".join(clauses) + "."


def _map_keys(network: Backbone, keys: Collection[str]) -> KeyMap:
    """Return the key map for `network`. The file's `keys` show whether it has SE gates."""
    match network:
        case ResNet():
            return _map_resnet_keys(network, file_has_gates=any(".se." in key for key in keys))
        case DRN():
            return _map_drn_keys(network)
        case InceptionV3():
            return _map_inception_keys(network)
        case AlexNet():
            return _map_alexnet_keys(network)
    raise TypeError(f"no published weights fit a {type(network).__name__}")


def _map_resnet_keys(network: ResNet, file_has_gates: bool) -> KeyMap:
    """Return the key map from timm's or torchvision's ResNet."""
    layers, newly_gated = name_resnet_layers(network.stages), []
    for name, block in _name_blocks(network.stages):
        if block.gate and network.attention == "se" and file_has_gates:
            layers |= {f"{name}.se.fc1": block.gate.fc1, f"{name}.se.fc2": block.gate.fc2}
        elif block.gate:
            newly_gated.append(block)
    uninitialized = () if network.pooling == "average" else ("the reduction before the covariance",)
    ignored = ("layer4",) if network.short else ()
    architecture = f"ResNet-{network.depth}"
    return KeyMap(architecture, layers, "fc", ignored, uninitialized, tuple(newly_gated))


def _map_drn_keys(network: DRN) -> KeyMap:
    """Return the key map from a ResNet, without the stem (64 channels, not 32) or its consumers."""
    stem_consumers = "conv1", "bn1", "downsample.0", "downsample.1"
    ignored = "conv1", "bn1", *(f"layer1.0.{name}" for name in stem_consumers)
    named_layers = _name_block_layers(network.stages)
    layers = {name: layer for name, layer in named_layers if name not in ignored}
    uninitialized = "the stem", "the two layers that read it", "the last two levels"
    return KeyMap(f"ResNet-{network.depth}", layers, ignored=ignored, uninitialized=uninitialized)


def name_resnet_layers(stages: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """Return each convolution and norm in a ResNet's `stages`, by its torchvision name."""
    [stem] = _find_modules(nn.ConvNorm, stages[0])
    return {"conv1": stem, "bn1": stem.norm, **dict(_name_block_layers(stages))}


def _name_blocks(stages: Sequence[nn.Module]) -> Iterator[tuple[str, Block]]:
    """Yield each residual block of `stages` with its torchvision name, such as `layer1.0`."""
    for stage_index, stage in enumerate(stages):
        for index, block in enumerate(_find_modules(Block, stage)):
            yield f"layer{stage_index}.{index}", block


def _name_block_layers(stages: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each convolution and norm in the residual blocks, with its torchvision name."""
    for name, block in _name_blocks(stages):
        for layer_index, layer in enumerate(block.branch, start=1):
            yield f"{name}.conv{layer_index}", layer
            yield f"{name}.bn{layer_index}", layer.norm
        if block.shortcut:
            yield f"{name}.downsample.0", block.shortcut
            yield f"{name}.downsample.1", block.shortcut.norm


_INCEPTION_STEM = "1a_3x3 2a_3x3 2b_3x3 3b_1x1 4a_3x3"
_INCEPTION_BLOCKS = {  # blocks of one type: their convolutions, in construction order
    "5b 5c 5d": "1x1 5x5_1 5x5_2 3x3dbl_1 3x3dbl_2 3x3dbl_3 _pool",
    "6a": "3x3 3x3dbl_1 3x3dbl_2 3x3dbl_3",
    "6b 6c 6d 6e": "1x1 7x7_1 7x7_2 7x7_3 7x7dbl_1 7x7dbl_2 7x7dbl_3 7x7dbl_4 7x7dbl_5 _pool",
    "7a": "3x3_1 3x3_2 7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4",
    "7b 7c": "1x1 3x3_1 3x3_2a 3x3_2b 3x3dbl_1 3x3dbl_2 3x3dbl_3a 3x3dbl_3b _pool",
}


def _map_inception_keys(network: InceptionV3) -> KeyMap:
    """Return the key map from timm's or torchvision's Inception-v3."""
    names = [f"Conv2d_{name}" for name in _INCEPTION_STEM.split()] + [
        f"Mixed_{block}.branch{name}"
        for blocks, convolutions in _INCEPTION_BLOCKS.items()
        for block in blocks.split()
        for name in convolutions.split()
    ]
    layers: dict[str, nn.Module] = {}
    for name, layer in zip(names, _find_modules(nn.ConvNorm, network), strict=True):
        layers |= {f"{name}.conv": layer, f"{name}.bn": layer.norm}
    return KeyMap("Inception-v3", layers, ignored=("AuxLogits",))


def _map_alexnet_keys(network: AlexNet) -> KeyMap:
    """Return the key map from torchvision's AlexNet."""
    names = [f"features.{index}" for index in (0, 3, 6, 8, 10)] + ["classifier.1", "classifier.4"]
    layers = *_find_modules(nn.Conv2d, network), *_find_modules(nn.Linear, network.pool)
    return KeyMap("AlexNet", dict(zip(names, layers, strict=True)), head="classifier.6")


def _find_modules[T: nn.Module](module_type: type[T], root: nn.Module) -> list[T]:
    """Return every module of `module_type` in `root`, in construction order."""
    return [module for module in root.modules() if isinstance(module, module_type)]
