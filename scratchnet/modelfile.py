"""The model file: safetensors, with a JSON header from which the network is constructed.

Checkpoints use the same container. `docs/formats.md` specifies both.
"""

import hashlib
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from scratchnet.autograd import no_grad
from scratchnet.backends import Backend, get_backend
from scratchnet.data.classes import ImageClass
from scratchnet.data.fingerprints import SplitRecord, create_empty_fingerprints
from scratchnet.errors import InputError
from scratchnet.files import write_atomically
from scratchnet.layer_limits import check_architecture
from scratchnet.models import Detector  # and the rest: a file can name only imported classes
from scratchnet.models.detector import Head
from scratchnet.models.detr import Detr
from scratchnet.models.huggingface import CONFIG_FILENAME, PRETRAINED_NAMES, from_pretrained
from scratchnet.nn import Module, init
from scratchnet.nn.upsampling import MAX_IMAGE_SIDE
from scratchnet.schema import from_record, to_record
from scratchnet.serialization import (
    apply_overrides,
    deserialize,
    get_stored_state,
    load_stored_state,
    reconstruct_network,
    serialize,
    serialize_overrides,
)
from scratchnet.tensor import Tensor

FORMAT_VERSION = 1
MODEL_NAME, SETTINGS_NAME = "model.safetensors", "settings.json"  # in a run directory
DETECTION_TASK, EMBEDDING_TASK = "detection", "embedding"  # of pretrained models
MAX_ZOOM_COUNT = 8
MAX_FEATURE_MAP_SIZE = 2**29  # values: the widest YOLOv3's first feature map, at the largest size

_HEADER_KEY = "scratchnet"  # one key, since safetensors writes several in no fixed order
_SEEN_KEY = "#seen"  # no tensor's path begins with "#"
_PARSE_ERRORS = safetensors.SafetensorError, LookupError, ValueError, TypeError, RecursionError


@dataclass(frozen=True, eq=False)
class Model:
    """A network with everything that inference needs.

    Attributes:
        network: Takes RGB images [N, side, side, 3] in 0..1, resized whole with a bilinear filter.
        classes: One for each output, in order.
        side: The input's height and width, in pixels.
        task: The app that it belongs to (`signs`, `weather` or `detection`), or else
            `classification` or `embedding`.
        details: The app's own JSON values.
        seen: Sorted uint64 fingerprints of the training images, which evaluation excludes.
        zooms: Magnifications over which `classify` averages the logits (test-time augmentation).
        held: The fingerprints of the validation and test images, and every split's sketches.
    """

    network: Module
    classes: tuple[ImageClass, ...]
    side: int
    task: str = "classification"
    details: Mapping[str, Any] = field(default_factory=dict)
    seen: np.ndarray = field(default_factory=create_empty_fingerprints)
    zooms: tuple[float, ...] = (1,)
    held: SplitRecord = field(default_factory=SplitRecord)

    def save(self, path: Path | str, *, half: bool = False) -> None:
        """Write the model to `path` atomically. `half` stores kernels and matrices as float16.

        Raises:
            ValueError: The network would not load as it is now.
        """
        reference = reconstruct_network(self.network, _find_subclasses(Module))
        overrides, attribute_arrays = serialize_overrides(self.network, reference)
        arrays = {
            name: x.astype(np.float16) if half and x.ndim > 1 and x.dtype.kind == "f" else x
            for name, x in get_stored_state(self.network).items()
        }
        zooms = {"zooms": self.zooms} if self.zooms != (1,) else {}
        header = {
            "task": self.task,
            "architecture": serialize(self.network),
            **overrides,
            "classes": to_record(self.classes),
            "preprocessing": {"side": self.side, "resize": "bilinear", "range": [0, 1], **zooms},
            "details": self.details,
        }
        check_architecture(header["architecture"])
        arrays |= {**attribute_arrays, _SEEN_KEY: self.seen}
        arrays |= {f"#{name}": array for name, array in to_record(self.held).items() if len(array)}
        write_tensors(Path(path), arrays, header)

    @staticmethod
    def locate(path: Path | str) -> Path:
        """Return the model file in the run directory `path`, or `path` if it is no directory."""
        return Path(path, MODEL_NAME) if Path(path).is_dir() else Path(path)

    @classmethod
    def load(cls, path: Path | str, backend: Backend | None = None) -> "Model":
        """Read a model file or a run directory's model, with the network in `eval` on `backend`.

        `path` may also be a source that `models.from_pretrained` takes.

        Raises:
            InputError: The file is missing, damaged, of a newer format or beyond a limit.
        """
        if _is_pretrained_source(Path(path)):
            pretrained = from_pretrained(path, backend)
            names = pretrained.class_names if isinstance(pretrained, Detr) else ()
            task = DETECTION_TASK if names else EMBEDDING_TASK
            return cls(pretrained, tuple(map(ImageClass, names, names)), pretrained.side, task)
        if not (path := cls.locate(path)).is_file():
            raise InputError(
                f"{path}: no such model; give a model file or a finished run's directory, or one "
                f"of {', '.join(PRETRAINED_NAMES)}"
            )
        arrays, header = read_tensors(path)
        if "task" not in header:
            raise InputError(f"{path}: this is a run's checkpoint; give its {MODEL_NAME}")
        with reraise_as_model_error(path):
            seen, side = arrays.pop(_SEEN_KEY), header["preprocessing"]["side"]
            record = {name[1:]: arrays.pop(name) for name in [*arrays] if name[0] == "#"}
            held = from_record(SplitRecord, record)
            if not (isinstance(side, int) and 0 < side <= MAX_IMAGE_SIDE):
                raise ValueError(f"its input has side {side}, and the limit is {MAX_IMAGE_SIDE}")
            zooms = tuple(header["preprocessing"].get("zooms", [1]))
            if not (0 < len(zooms) <= MAX_ZOOM_COUNT and all(0.5 <= zoom <= 2 for zoom in zooms)):
                raise ValueError(f"it should have 1 to {MAX_ZOOM_COUNT} zooms, each from 0.5 to 2")
            network = _build_network(header, arrays)
            if isinstance(network, Detector):
                check_detector(network, side**2)
            classes = tuple(from_record(ImageClass, entry) for entry in header["classes"])
            task, details = header["task"], dict(header["details"])
            if not all(isinstance(text, str) for text in (task, *(c.name for c in classes))):
                raise ValueError("its task and its classes' names should be text")
            model = cls(network.eval(), classes, side, task, details, seen, zooms, held)
        network.to(backend or get_backend())
        return model


def _is_pretrained_source(path: Path) -> bool:
    """Return whether `path` is a hub name or a checkpoint's directory, and no model of ours."""
    if not (path / CONFIG_FILENAME).is_file():
        return path.as_posix() in PRETRAINED_NAMES and not path.exists()
    with suppress(OSError, *_PARSE_ERRORS), safetensors.safe_open(path / MODEL_NAME, "np") as file:
        return _HEADER_KEY not in (file.metadata() or {})
    return not (path / SETTINGS_NAME).exists()


def write_tensors(path: Path, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> None:
    """Write `arrays` and a JSON `header` atomically. Equal content gives equal bytes."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"format": FORMAT_VERSION, **header}
    # In ASCII, as a class name may not be valid UTF-8.
    text = json.dumps({**header, "checksum": _compute_checksum(contiguous, header)})
    write_atomically(path, safetensors.numpy.save(contiguous, {_HEADER_KEY: text}))


def read_tensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and header that `write_tensors` wrote, or raise InputError."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            check_format(path, header["format"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if "checksum" in header and header.pop("checksum") != _compute_checksum(arrays, header):
            raise ValueError("its checksum differs")
        return arrays, header
    except FileNotFoundError as error:
        raise InputError(f"{path}: the file is missing; restore it from a copy") from error
    except _PARSE_ERRORS as error:
        raise InputError(
            f"{path}: not a scratchnet file, or a damaged one; give one that scratchnet wrote, "
            "or restore it from a copy"
        ) from error


def _compute_checksum(arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> int:
    """Return the CRC-32 of both. A flipped bit would otherwise silently change predictions."""
    checksum = zlib.crc32(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return checksum


def check_format(path: Path, version: object) -> None:
    """Raise InputError unless this release reads format `version`, which `path` declares."""
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path}: its format is {version}, and this release reads {FORMAT_VERSION}; "
            "upgrade scratchnet"
        )


def hash_network(network: Module) -> str:
    """Return a digest of the architecture and weights, by which a resumed run checks its model."""
    digest = hashlib.sha256(json.dumps(serialize(network)).encode())
    for tensor in network.named_tensors().values():
        digest.update(tensor.numpy().data)
    return digest.hexdigest()[:16]


@contextmanager
def reraise_as_model_error(path: Path | str) -> Iterator[None]:
    """Turn any exception in building or first running a model into an InputError about `path`."""
    try:
        yield
    except Exception as error:  # layers, users' own among them, ran on the file's values
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path}: the model can't be rebuilt: {cause}; restore it from a copy"
        ) from error


def _build_network(header: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> Module:
    """Construct the network that `header` declares, and load the weights in `arrays`."""
    check_architecture(header["architecture"])
    with init.skip_init():
        architecture = _migrate_relu_slopes(header["architecture"])
        network: Module = deserialize(architecture, _find_subclasses(Module))
    apply_overrides(network, header, arrays)
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError("some of its weights are not finite")
    load_stored_state(network, arrays)
    return network


def _find_subclasses(cls: type[Module]) -> Iterator[type[Module]]:
    """Yield every imported subclass of `cls`, at any depth."""
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _find_subclasses(subclass)


def _migrate_relu_slopes(value: Any) -> Any:
    """Replace each stored `ReLU` slope of `true` by 1, as the constructor reads it as `inplace`."""
    if isinstance(value, list):
        return [_migrate_relu_slopes(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "ReLU" and value["arguments"].get("slope") is True:
        return {"type": "ReLU", "arguments": {"slope": 1}}
    return {name: _migrate_relu_slopes(item) for name, item in value.items()}


@no_grad()
def check_detector(network: Detector, pixel_count: int) -> None:
    """Raise ValueError unless `network` is consistent and fits images of `pixel_count` pixels.

    Feature maps grow with the image's area, so one forward pass on the smallest image suffices.
    That pass moves `network` to the portable back end and puts it in `eval`.
    """
    side, backend = network.stride, get_backend("portable")
    if side**2 > pixel_count:
        raise ValueError(f"its stride of {side} is larger than its images")
    x = Tensor(np.zeros((1, side, side, 3), np.float32), backend=backend)
    for index, (layer, y) in enumerate(network.eval().to(backend).iterate_outputs(x)):
        if y.data.size * pixel_count > MAX_FEATURE_MAP_SIZE * side**2:
            max_side = math.isqrt(MAX_FEATURE_MAP_SIZE // y.data.size) * side
            raise ValueError(
                f"layer {index} gives over {MAX_FEATURE_MAP_SIZE:,} values an image, and "
                f"fits only at a size of up to {max_side}"
            )
        if isinstance(layer, Head):
            stride, anchors, _ = layer.grid
            if y.shape[1] * stride**2 != len(anchors) * side**2:
                raise ValueError(f"the head at layer {index} is not given a map at stride {stride}")
