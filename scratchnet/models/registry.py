"""The model registry: creating a backbone by name, as timm's `create_model` does."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from scratchnet.errors import InputError
from scratchnet.models.alexnet import AlexNet
from scratchnet.models.backbone import Backbone
from scratchnet.models.inception import InceptionV3
from scratchnet.models.resnet import BLOCK_COUNTS, DRN, ResNet

_RESNET_OPTIONS: dict[str, dict[str, Any]] = {  # by name prefix
    "": {},
    "se-": {"attention": "se"},
    "cbam-": {"attention": "cbam"},
    "mpn-cov-": {"pooling": "eigen"},
    "mpn-cov-512-": {"pooling": "eigen", "channels": 512},
    "fast-mpn-cov-": {"pooling": "newton-schulz"},
    "fast-mpn-cov-512-": {"pooling": "newton-schulz", "channels": 512},
}


class _Entry(NamedTuple):
    """A registered backbone. `factory` takes the number of classes."""

    factory: Callable[[int], Backbone]
    repository: str | None = None  # of its weights, on the Hugging Face hub


def _generate_entries() -> Iterator[tuple[str, _Entry]]:
    """Yield every backbone's name and entry."""
    yield "alexnet", _Entry(AlexNet)
    yield "inception-v3", _Entry(InceptionV3, "timm/inception_v3.tv_in1k")
    for depth in BLOCK_COUNTS:
        repository = f"timm/resnet{depth}.a1_in1k"  # a variant takes its plain ResNet's weights
        yield f"drn-d-{depth + 4}", _Entry(partial(DRN, depth=depth), repository)
        for prefix, options in _RESNET_OPTIONS.items():
            name, factory = f"{prefix}resnet{depth}", partial(ResNet, depth=depth, **options)
            yield name, _Entry(factory, repository)
            yield f"{name}-short", _Entry(partial(factory, short=True), repository)


_ENTRIES = dict(_generate_entries())
NAMES = tuple(_ENTRIES)


def check_name(name: str) -> None:
    """Raise InputError, which lists the valid names, unless `name` is in `NAMES`."""
    if name not in _ENTRIES:
        others = ", ".join(known for known in NAMES if "resnet" not in known)
        resnets = ", ".join(f"{prefix}resnetN" for prefix in _RESNET_OPTIONS)
        raise InputError(
            f"{name!r}: no such network; give one of {others}, {resnets}, "
            f"where N is one of {', '.join(map(str, BLOCK_COUNTS))}, and -short may follow it"
        )


def build(name: str, classes: int) -> Backbone:
    """Create the backbone `name`, one of `NAMES`, with `classes` outputs and random weights."""
    check_name(name)
    return _ENTRIES[name].factory(classes)


def get_repository(name: str) -> str | None:
    """Return the Hugging Face repository with the weights for the backbone `name`, or None."""
    check_name(name)
    return _ENTRIES[name].repository
