"""Serialization of modules and configs to JSON and back, under the names in `scratchnet.schema`.

An object is stored as `{"type": ..., "arguments": ...}`, which is a call of its constructor.
Deserialization calls only the classes that it is given, so a file can't run other code. What
constructors don't determine (tied weights, attributes set later) is stored as overrides.
"""

import dataclasses
import hashlib
import inspect
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, NoReturn

import numpy as np

from scratchnet.nn import Module, ModuleDict, ModuleList, Sequential, init
from scratchnet.schema import (
    get_member_names,
    get_omitted_defaults,
    get_type_name,
    invert_names,
    is_scratchnet_code,
    rename_keys,
)
from scratchnet.tensor import Tensor, to_python_scalar

_TRANSIENT_ATTRIBUTES = "training", "frozen", "built_from", "_hooks"  # never stored
_ARRAY_PREFIX = "@"  # of an attribute's array in a model file; no tensor's path begins with it


def serialize(value: Any) -> Any:
    """Convert a module, dataclass or named tuple, or lists and dicts of them, to JSON values."""
    if (arguments := _get_arguments(value)) is not None:
        type_name = get_type_name(type(value)) or type(value).__name__
        arguments = rename_keys(arguments, _get_argument_names(type(value)))
        return {"type": type_name, "arguments": serialize(arguments)}
    if isinstance(value, dict):
        return {name: serialize(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize(item) for item in value]
    return to_python_scalar(value)


def deserialize(serialized: Any, classes: Iterable[type]) -> Any:
    """Invert `serialize`, with tuples in place of lists.

    Raises:
        ValueError: `serialized` names a type that is not in `classes`.
    """
    classes_by_name = {name: cls for cls in classes if (name := get_type_name(cls))}

    def build(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(build, item))
        if not isinstance(item, dict):
            return item
        if item.keys() != {"type", "arguments"}:
            return {name: build(value) for name, value in item.items()}
        if item["type"] not in classes_by_name:
            raise ValueError(f"it needs a class {item['type']!r}, which is not defined here")
        cls = classes_by_name[item["type"]]
        names = _get_argument_names(cls)
        aliases = names.keys() - names.values() if is_scratchnet_code(cls) else set()
        if unknown := sorted(aliases & item["arguments"].keys()):  # limits are by stored name
            raise ValueError(f"{item['type']} has no stored arguments {unknown}")
        kwargs = rename_keys(build(item["arguments"]), invert_names(names))
        parameters = list(_get_signature(cls).parameters.values())[1:]
        args: list[Any] = []
        for index, parameter in enumerate(parameters):
            if parameter.kind is parameter.VAR_POSITIONAL:
                args = [kwargs.pop(earlier.name) for earlier in parameters[:index]]
                args += kwargs.pop(parameter.name)
        return cls(*args, **kwargs)

    return build(serialized)


def _get_arguments(value: Any) -> dict[str, Any] | None:
    """Return the constructor arguments of `value` by name, or None if it is not an object.

    Defaults are filled in, so that a later change of a default doesn't change a stored model.
    """
    if type(value) in (Sequential, ModuleList, ModuleDict):  # their items may have been replaced
        return value.get_arguments()  # type: ignore[no-any-return]
    if not isinstance(value, Module):
        if dataclasses.is_dataclass(value):
            return vars(value)
        return value._asdict() if hasattr(value, "_asdict") else None
    args, kwargs = value.built_from
    bound = _get_signature(type(value)).bind(None, *args, **kwargs)
    bound.apply_defaults()
    arguments = dict(list(bound.arguments.items())[1:])
    omitted = get_omitted_defaults(type(value))
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= arguments.pop(name)
        elif name in omitted and np.array_equal(arguments[name], parameter.default):
            del arguments[name]
    return arguments


def _get_signature(cls: type) -> inspect.Signature:
    """Return the signature of `cls.__init__`, with `self`."""
    constructor = cls.__init__  # type: ignore[misc]
    return inspect.signature((lambda self: None) if constructor is object.__init__ else constructor)


def _get_argument_names(cls: type) -> dict[str, str]:
    """Map argument names to stored names. Those that a user's own `__init__` declares are kept."""
    names = get_member_names(cls)
    if names and not is_scratchnet_code(next(b for b in cls.__mro__ if "__init__" in vars(b))):
        declared = _get_signature(cls).parameters.keys()
        return {name: stored for name, stored in names.items() if not declared & {name, stored}}
    return names


def get_stored_paths(network: Module) -> dict[str, str]:
    """Map the path of each module and tensor in `network` to its path in files."""
    stored_paths = {"": ""}
    owners = [("", "", network)]  # the enclosing modules, each with its prefix and stored prefix
    for path, member in network.named_members():
        while not path.startswith(owners[-1][0]):
            owners.pop()
        prefix, stored_prefix, owner = owners[-1]
        name, dot, rest = path.removeprefix(prefix).partition(".")
        stored_name = get_member_names(type(owner)).get(name, name)
        stored_paths[path] = stored_prefix + stored_name + dot + rest
        if isinstance(member, Module):
            owners.append((f"{path}.", f"{stored_paths[path]}.", member))
    return stored_paths


def get_stored_tensors(network: Module) -> dict[str, Tensor]:
    """Return the tensors of `network.state_dict()`, keyed by the paths that files use."""
    return rename_keys(network.named_persistent_tensors(), get_stored_paths(network))


def get_stored_state(network: Module) -> dict[str, np.ndarray]:
    """Return `network.state_dict()`, keyed by the paths that files use."""
    return rename_keys(network.state_dict(), get_stored_paths(network))


def load_stored_state(network: Module, state: Mapping[str, np.ndarray]) -> None:
    """Copy a result of `get_stored_state` into `network`, as `load_state_dict` does."""
    network.load_state_dict(rename_keys(state, invert_names(get_stored_paths(network))))


def reconstruct_network(network: Module, classes: Iterable[type]) -> Module:
    """Serialize and deserialize `network`, which gives it zeros for weights.

    Raises:
        ValueError: `network` was modified in a way that serialization would lose.
    """
    if not all(get_type_name(type(module)) for module in network.modules()):
        raise ValueError("a folded network can't be stored; save the argument of `nn.fold`")
    json.dumps(architecture := serialize(network), default=_refuse_argument)
    with init.skip_init():
        copy: Module = deserialize(architecture, [*classes, *map(type, network.modules())])
    for actual, expected in itertools.zip_longest(*map(_describe_structure, (network, copy))):
        if actual != expected:
            raise ValueError(
                f"the network has {actual} where its constructor makes {expected}, so it would "
                "load differently; make the change through a constructor, and copy the weights"
            )
    return copy


def _refuse_argument(value: object) -> NoReturn:
    name = getattr(value, "__name__", type(value).__name__)
    raise ValueError(
        f"the constructor argument {name!r} can't be stored: expected numbers, strings, modules "
        "or containers of them (for an activation, a module such as nn.SiLU())"
    )


def _describe_structure(network: Module) -> Iterator[str]:
    """Yield a line for each module's class, each built-in module's setting and each tensor."""
    for _, module in network.named_modules(remove_duplicate=False):
        yield (class_name := type(module).__name__)
        for name, value in vars(module).items() if is_scratchnet_code(type(module)) else ():
            if name not in _TRANSIENT_ATTRIBUTES and value is not None and _is_primitive(value):
                yield f"{class_name}.{name} = {_flatten_primitive(value)}"
    for path, tensor in network.named_persistent_tensors().items():
        yield f"{path} of shape {tensor.shape}"


def _flatten_primitive(value: Any) -> Any:
    """Return `value` with its dataclasses and tuples as lists, and NumPy scalars as Python's."""
    if dataclasses.is_dataclass(value):
        value = [*vars(value).values()]
    is_sequence = isinstance(value, list | tuple)
    return [*map(_flatten_primitive, value)] if is_sequence else to_python_scalar(value)


def _is_primitive(value: Any) -> bool:
    """Return whether `value` holds only numbers, strings and None, at any depth."""
    value = _flatten_primitive(value)
    if isinstance(value, list):
        return all(map(_is_primitive, value))
    return isinstance(value, int | float | str | None)


def serialize_overrides(
    network: Module, reference: Module
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Record the tied weights of `network`, and the attributes set later on user modules.

    Args:
        network: The network to store.
        reference: The result of `reconstruct_network(network, ...)`.

    Returns:
        The model header's keys `tied` and `attributes`, each only if it has entries, and the
        arrays that `attributes` refers to.

    Raises:
        ValueError: The two networks differ in a way that can't be stored.
    """
    members, reference_members = _get_members(network), _get_members(reference)
    for alias, original in _find_ties(reference_members).items():
        if members[alias] is not members[original]:
            raise ValueError(
                f"the constructor ties {alias} to {original}, but the network has them separate, "
                "so it would load differently; make the change through a constructor"
            )
    arrays: dict[str, np.ndarray] = {}
    attributes = {
        path: changed
        for path, member in members.items()
        if isinstance(member, Module)
        and not is_scratchnet_code(type(member))
        and (changed := _encode_changed_attributes(member, reference_members[path], arrays))
    }
    overrides = {"tied": _find_ties(members), "attributes": attributes}
    return {key: value for key, value in overrides.items() if value}, arrays


def apply_overrides(
    network: Module, header: Mapping[str, Any], arrays: dict[str, np.ndarray]
) -> None:
    """Apply the result of `serialize_overrides` to a newly constructed `network`, in place.

    The attributes' arrays are removed from `arrays`, which leaves the tensors.
    """
    attribute_arrays = {key: arrays.pop(key) for key in [*arrays] if key.startswith(_ARRAY_PREFIX)}
    members, replacements = _get_members(network), {}
    for path, attributes in header.get("attributes", {}).items():
        if is_scratchnet_code(type(module := members[path])):
            raise ValueError(f"it sets attributes of the built-in {type(module).__name__}")
        names = invert_names(_get_attribute_names(module))
        for name, encoded in rename_keys(attributes, names).items():
            vars(module)[name] = _decode_attribute(encoded, attribute_arrays)
    for alias, original in header.get("tied", {}).items():
        pair = members[alias], members[original]
        if type(pair[0]) is not type(pair[1]) and not all(isinstance(x, Tensor) for x in pair):
            raise ValueError(f"it ties {alias} to {original}, which has another type")
        replacements[id(members[alias])] = members[original]
    if replacements:
        _replace_members(network, replacements)


def _get_attribute_names(module: Module | Tensor) -> dict[str, str]:
    """Map attribute names to stored names, unless `module` uses the stored name itself."""
    names = get_member_names(type(module)).items()
    return {name: old for name, old in names if name in vars(module) and old not in vars(module)}


def _get_members(network: Module) -> dict[str, Module | Tensor]:
    """Return `network` itself and every module and tensor in it, by stored path."""
    return rename_keys({"": network, **dict(network.named_members())}, get_stored_paths(network))


def _find_ties(members: Mapping[str, Module | Tensor]) -> dict[str, str]:
    """Map each later path of a shared tensor, or of a shared module with tensors, to its first."""
    first_paths: dict[int, str] = {}
    ties = {}
    for path, member in members.items():
        first_path = first_paths.setdefault(id(member), path)
        if first_path != path and (isinstance(member, Tensor) or member.named_tensors()):
            ties[path] = first_path
    return ties


def _encode_changed_attributes(
    module: Module, reference: Module | Tensor, arrays: dict[str, np.ndarray]
) -> dict[str, Any]:
    """Encode the attributes that differ from those of `reference`; add their arrays to `arrays`."""
    changed = {}
    for name, value in vars(module).items():
        if name in _TRANSIENT_ATTRIBUTES:
            continue
        initial_value = vars(reference).get(name, NotImplemented)
        if (text := _dump_attribute(value)) is not None:
            if text != _dump_attribute(initial_value):
                changed[name] = _encode_attribute(value, arrays)
        elif _is_known_to_differ(value, initial_value):
            raise ValueError(
                f"{type(module).__name__}.{name} differs from what its constructor makes, and a "
                f"{type(value).__name__} can't be stored, so the network would load differently; "
                "make the change through the constructor"
            )
    return rename_keys(changed, _get_attribute_names(module))


def _dump_attribute(value: Any) -> str | None:
    """Return JSON text that is equal for equal values, or None if `value` can't be stored."""
    try:
        return json.dumps(_encode_attribute(value, {}))
    except TypeError:
        return None


def _is_known_to_differ(value: Any, initial_value: Any) -> bool:
    """Compare values that can't be stored. Objects such as loggers and generators are ignored."""
    if isinstance(initial_value, np.ndarray):
        return not np.array_equal(value, initial_value)
    if dataclasses.is_dataclass(initial_value) or hasattr(initial_value, "_asdict"):
        actual, expected = ((type(x), _flatten_primitive(x)) for x in (value, initial_value))
        return _is_primitive(initial_value) and actual != expected
    if inspect.isroutine(initial_value) or isinstance(initial_value, Enum):
        # Each call of a constructor makes new closures and bound methods, from the same code.
        code, initial_code = (getattr(x, "__code__", x) for x in (value, initial_value))
        return not inspect.isbuiltin(initial_code) and bool(code != initial_code)
    return False


def _encode_attribute(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Convert `value` to JSON values that keep its types, and add its arrays to `arrays`.

    A list stays a list, and any other container becomes an object whose one key names its type.

    Raises:
        TypeError: `value` holds more than numbers, strings, None, numeric arrays and containers.
    """
    value = to_python_scalar(value)
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        digest = hashlib.sha256(f"{value.dtype} {value.shape}".encode() + value.tobytes())
        arrays[name := _ARRAY_PREFIX + digest.hexdigest()] = value
        return {"array": name}
    if type(value) is dict:
        return {"dict": [_encode_attribute([*pair], arrays) for pair in value.items()]}
    if type(value) not in (list, tuple, set):
        raise TypeError(f"can't store a {type(value).__name__}")
    items = [_encode_attribute(item, arrays) for item in value]
    if type(value) is set:
        return {"set": sorted(items, key=json.dumps)}
    return items if type(value) is list else {"tuple": items}


def _decode_attribute(encoded: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Invert `_encode_attribute`."""
    if isinstance(encoded, list):
        return [_decode_attribute(item, arrays) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((type_name, content),) = encoded.items()
    if type_name == "array":
        return arrays[content].copy()  # equal arrays are stored once
    return {"dict": dict, "set": set, "tuple": tuple}[type_name](_decode_attribute(content, arrays))


def _replace_members(value: Any, replacements: Mapping[int, Module | Tensor]) -> Any:
    """Return `value` with every member whose id is in `replacements` replaced, at any depth."""
    value = replacements.get(id(value), value)
    if isinstance(value, tuple):
        items = [_replace_members(item, replacements) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, list):
        value[:] = [_replace_members(item, replacements) for item in value]
    if isinstance(value, Module | dict):
        entries = vars(value) if isinstance(value, Module) else value
        entries.update({key: _replace_members(item, replacements) for key, item in entries.items()})
    return value
