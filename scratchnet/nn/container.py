"""Containers: `Sequential`, lists and dicts, and `Wiring` for graphs, with its merge layers."""

import functools
import itertools
import operator
from collections.abc import (
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from typing import Any, Self, overload

from scratchnet.nn.module import Module, Parameter
from scratchnet.schema import stored_as
from scratchnet.tensor import Tensor, concatenate

__all__ = [
    "Join", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential", "Sum",
    "Wiring",
]  # fmt: skip

INPUT = -1  # the source index of the network's input


class _Container[T](Module):
    """A module of named items. Each change rebinds an attribute, so a recorded graph notices."""

    def _get_entries(self) -> dict[str, T]:
        """Return the items by name."""
        return vars(self).get("_entries", {})  # type: ignore[no-any-return]

    def _set_entries(self, entries: Mapping[str, T]) -> None:
        """Replace all items."""
        self._entries = {name: self._convert_item(item) for name, item in entries.items()}

    def _convert_item(self, item: Any) -> Any:
        """Return `item` as it is stored, or raise TypeError."""
        if not isinstance(item, Module | None):
            raise TypeError(f"{type(self).__name__} holds modules, got {type(item).__name__}")
        return item

    def _get_attributes(self) -> Iterable[tuple[str, Any]]:
        others = (pair for pair in vars(self).items() if pair[0] != "_entries")
        return [*self._get_entries().items(), *others]

    def _forget_argument(self, argument: object) -> None:
        """Drop an iterator from `built_from`, since it can't be copied or pickled."""
        args, kwargs = self.built_from
        if isinstance(argument, Iterator) and any(x is argument for x in (*args, *kwargs.values())):
            self.built_from = (), {}

    def extra_repr(self) -> str:
        entries = self._get_entries().items()
        return "\n".join(f"({k}): Parameter{x.shape}" for k, x in entries if isinstance(x, Tensor))

    def __len__(self) -> int:
        return len(self._get_entries())

    def __getattr__(self, name: str) -> Any:
        if name in (entries := self._get_entries()):
            return entries[name]
        return object.__getattribute__(self, name)  # which raises the usual AttributeError

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (entries := self._get_entries()):
            self._set_entries(entries | {name: value})
        else:
            super().__setattr__(name, value)

    def _add_entry(self, name: str, item: T) -> None:
        """Append `item` under `name`, or replace the item of that name."""
        entries = self._get_entries()
        if name not in entries and (not name or "." in name or hasattr(self, name)):
            raise KeyError(f"the name {name!r} is empty, has a dot, or is another attribute's")
        self._set_entries(entries | {name: item})

    def add_module(self, name: str, module: Any) -> None:
        """Append `module` under `name`, or replace the item of that name."""
        self._add_entry(name, module)


class _ListContainer[T](_Container[T]):
    """A container with a list's methods. Inserting or deleting renames the items to indices."""

    def _set_items(self, items: Iterable[T]) -> None:
        self._set_entries({str(index): item for index, item in enumerate(items)})

    def _create_similar(self, entries: Mapping[str, T]) -> Any:
        """Return a container of the nearest built-in class, with the items of `entries`."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[T]:
        return iter(self._get_entries().values())

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._create_similar(dict(list(self._get_entries().items())[index]))
        return list(self)[index]

    def __setitem__(self, index: int, item: T) -> None:
        self._add_entry(list(self._get_entries())[operator.index(index)], item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._set_items(items)

    def __add__(self, other: Iterable[T]) -> Self:
        return self[:].extend(other)

    def __iadd__(self, other: Iterable[T]) -> Self:
        return self.extend(other)

    def append(self, item: T) -> Self:
        """Add `item` at the end."""
        return self.extend([item])

    def extend(self, items: Iterable[T]) -> Self:
        """Add `items` at the end."""
        entries = self._get_entries()
        free_names = (str(i) for i in itertools.count(len(entries)) if str(i) not in entries)
        self._set_entries(entries | dict(zip(free_names, items, strict=False)))
        return self

    def insert(self, index: int, item: T) -> Self:
        """Add `item` before the one at `index`."""
        items = list(self)
        items.insert(index, item)
        self._set_items(items)
        return self

    def pop(self, index: int = -1) -> T:
        """Remove the item at `index`, and return it."""
        item = self[index]
        del self[index]
        return item


@stored_as("Sequential")
class Sequential(_ListContainer[Module]):
    """Run `layers` in order, each on the output of the one before.

    A layer's path is `layers.0`, `layers.1` and so on. Given one dict instead, such as an
    `OrderedDict`, each layer is an attribute whose name and path are its key.
    """

    layers: tuple[Module, ...] = ()
    _names: tuple[str, ...] = ()  # empty while the names are the indices

    def __init__(self, *layers: Module | Mapping[str, Module]) -> None:
        self.layers = ()
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            for name, layer in layers[0].items():
                self.add_module(name, layer)
        else:
            self._set_items(layers)  # type: ignore[arg-type]

    def _get_entries(self) -> dict[str, Module]:
        names = self._names or map(str, range(len(self.layers)))
        return dict(zip(names, self.layers, strict=True))

    def _set_entries(self, entries: Mapping[str, Module]) -> None:
        is_numbered = all(name == str(index) for index, name in enumerate(entries))
        vars(self)["layers"] = tuple(map(self._convert_item, entries.values()))
        vars(self).pop("_names", None)
        if not is_numbered:
            vars(self)["_names"] = tuple(entries)

    def _convert_item(self, item: Any) -> Any:
        if isinstance(item, type):
            raise TypeError(f"Sequential takes layers, got a class: write {item.__name__}()")
        if not callable(item):
            raise TypeError(f"Sequential takes layers, got a {type(item).__name__}: unpack a list")
        return item

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(self._get_torch_name(name))

    def __setattr__(self, name: str, value: Any) -> None:
        """A new module becomes a layer, unless the layers are numbered."""
        name = self._get_torch_name(name)
        if name == "layers" and self._names and len(value) != len(self._names):
            del self._names
        if isinstance(value, Module) and not hasattr(self, name):
            if self._names or vars(self).get("layers") == ():
                return self.add_module(name, value)
            if type(self).forward is Sequential.forward:
                raise TypeError(
                    f"the attribute {name!r} would not run: use add_module({name!r}, ...)"
                )
        return super().__setattr__(name, value)

    def _get_attributes(self) -> Iterable[tuple[str, Any]]:
        if not self._names:
            return vars(self).items()
        others = (pair for pair in vars(self).items() if pair[0] != "layers")
        return [*self._get_entries().items(), *others]

    def _get_torch_name(self, name: str) -> str:
        return name.removeprefix("layers.")

    def _create_similar(self, entries: Mapping[str, Module]) -> "Sequential":
        return Sequential(entries) if self._names else Sequential(*entries.values())

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that give the current items."""
        return {"layers": (self._get_entries(),) if self._names else self.layers}

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


@stored_as("ModuleList")
class ModuleList[T: Module](_ListContainer[T]):
    """A list of `modules`, whose paths are their indices."""

    def __init__(self, modules: Iterable[T] | None = None) -> None:
        self._forget_argument(modules)
        self._set_items(modules or ())

    def _create_similar(self, entries: Mapping[str, T]) -> "ModuleList[T]":
        return ModuleList(list(entries.values()))

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that give the current items."""
        return {"modules": list(self)}

    def _format_children(self) -> list[str]:
        """Print each run of equal modules once."""
        lines = []
        for text, run in itertools.groupby(self._get_entries().items(), lambda pair: repr(pair[1])):
            names = [name for name, _ in run]
            label = f"({names[0]}-{names[-1]}): {len(names)} x" if names[1:] else f"({names[0]}):"
            lines.append(f"{label} {text}")
        return lines


@stored_as("ParameterList")
class ParameterList(_ListContainer[Parameter]):
    """A list of `values`, whose paths are their indices. Other tensors become parameters."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self._forget_argument(values)
        self._set_items(map(_to_parameter, values or ()))

    def _convert_item(self, item: Any) -> Parameter:
        return _to_parameter(item)

    def _create_similar(self, entries: Mapping[str, Parameter]) -> "ParameterList":
        return ParameterList(list(entries.values()))


def _to_parameter(value: Any) -> Parameter:
    return value if isinstance(value, Parameter) else Parameter(value)


class _DictContainer[T](_Container[T]):
    """A container with a dict's methods, whose paths are its keys."""

    def __getitem__(self, key: str) -> T:
        return self._get_entries()[key]

    def __setitem__(self, key: str, item: T) -> None:
        self._add_entry(key, item)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._get_entries())

    def keys(self) -> KeysView[str]:
        return self._get_entries().keys()

    def values(self) -> ValuesView[T]:
        return self._get_entries().values()

    def items(self) -> ItemsView[str, T]:
        return self._get_entries().items()

    def update(self, entries: Mapping[str, T] | Iterable[tuple[str, T]]) -> None:
        """Add or replace the items of a mapping, or of (key, item) pairs."""
        for key, item in dict(entries).items():
            self[key] = item

    def pop(self, key: str) -> T:
        """Remove the item `key`, and return it."""
        entries = dict(self._get_entries())
        item = entries.pop(key)
        self._set_entries(entries)
        return item


@stored_as("ModuleDict")
class ModuleDict(_DictContainer[Module]):
    """A dict of `modules`, given as a mapping or as (key, module) pairs."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        self._forget_argument(modules)
        self.update(modules or {})

    def get_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that give the current items."""
        return {"modules": list(self.items())}


@stored_as("ParameterDict")
class ParameterDict(_DictContainer[Parameter]):
    """A dict of `parameters`, given as a mapping or as pairs. Other tensors become parameters."""

    def __init__(self, parameters: Any = None) -> None:
        self._forget_argument(parameters)
        self.update(parameters or {})

    def _convert_item(self, item: Any) -> Parameter:
        return _to_parameter(item)


@stored_as("Wiring")
class Wiring(Module):
    """A directed acyclic graph of layers, whose output is that of the last one.

    Layer i is called with the outputs of the earlier layers whose indices are in `sources[i]`.
    The index −1 is the network's input.
    """

    def __init__(self, layers: Sequence[Module], sources: Sequence[Sequence[int]]) -> None:
        for index, (_, inputs) in enumerate(zip(layers, sources, strict=True)):
            if not all(INPUT <= source < index for source in inputs):
                raise ValueError(f"the sources of layer {index} must precede it, got {inputs}")
        self.layers, self.sources = tuple(layers), tuple(map(tuple, sources))

    def iterate_outputs(self, x: Tensor) -> Iterator[tuple[Module, Tensor]]:
        """Run the network on `x`, yielding each layer and its output, which is freed after use."""
        last_use = {source: index for index, inputs in enumerate(self.sources) for source in inputs}
        live = {INPUT: x}
        for index, (layer, inputs) in enumerate(zip(self.layers, self.sources, strict=True)):
            live[index] = y = layer(*(live[source] for source in inputs))
            live = {source: live[source] for source in live if last_use.get(source, 0) > index}
            yield layer, y

    def forward(self, x: Tensor) -> Tensor:
        for _, x in self.iterate_outputs(x):  # noqa: B007, B020
            pass
        return x


@stored_as("Sum")
class Sum(Module):
    """Add the inputs elementwise."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return functools.reduce(operator.add, inputs)


@stored_as("Join")
class Join(Module):
    """Concatenate the inputs along the last (channel) axis."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return concatenate(inputs, -1) if len(inputs) > 1 else inputs[0]
