"""Limits on the layers' arguments in a model file.

No weight's shape bounds these arguments, so they could hang a run or exhaust the memory.
"""

import math
from collections.abc import Mapping
from typing import Any

from scratchnet.nn.upsampling import MAX_IMAGE_SIDE

MAX_WINDOW_SIZE = 256  # of a kernel, padding, dilation or upsampling factor
MAX_LAYER_COUNT = 256  # of a transformer

_LIMITS = {  # by stored name
    **dict.fromkeys(("size", "padding", "dilation", "factor"), MAX_WINDOW_SIZE),
    "output_size": MAX_IMAGE_SIDE,
    "num_layers": MAX_LAYER_COUNT,
}
_TRANSPOSED_TYPES = "ConvTranspose1d", "ConvTranspose2d"
_POOL_TYPES = "AvgPool2d", "MaxPool2d"
_STACK_TYPES = "TransformerEncoder", "TransformerDecoder"


def check_architecture(value: Any, is_in_stack: bool = False) -> None:
    """Raise ValueError for a NaN or an oversized argument in the serialized network `value`.

    `is_in_stack` is whether `value` is an argument of a layer that copies it `num_layers` times.
    """
    if isinstance(value, list):
        for item in value:
            check_architecture(item, is_in_stack)
    elif isinstance(value, dict) and value.keys() != {"type", "arguments"}:
        check_architecture([*value.values()], is_in_stack)
    elif isinstance(value, dict) and not str(type_name := value["type"]).startswith("user."):
        arguments, is_stack = value["arguments"], type_name in _STACK_TYPES
        if is_stack and is_in_stack:
            raise ValueError(f"a {type_name} is the layer of another, which a file can't hold")
        limits = _get_limits(type_name, arguments)
        for name, argument in arguments.items():
            _check_numbers(name, argument, limits.get(name, math.inf))
            check_architecture(argument, is_in_stack or is_stack)


def _get_limits(type_name: str, arguments: Mapping[str, Any]) -> dict[str, int]:
    """Return the limits that apply to a layer of `type_name` with `arguments`."""
    limits = dict(_LIMITS)
    if type_name in _POOL_TYPES:
        del limits["size"]  # the input bounds it
    if type_name in _TRANSPOSED_TYPES or arguments.get("ceil_mode"):
        limits["stride"] = MAX_WINDOW_SIZE  # it multiplies the output's size, or pads the input
    return limits


def _check_numbers(name: str, value: Any, limit: float) -> None:
    """Raise ValueError if the argument `value`, or an item of it, is NaN or over `limit`."""
    if isinstance(value, list):
        for item in value:
            _check_numbers(name, item, limit)
    elif isinstance(value, int | float):
        if math.isnan(value):
            raise ValueError(f"a layer's {name} is not a number")
        if value > limit:
            raise ValueError(f"a layer's {name} is {value}, and the limit is {limit}")
