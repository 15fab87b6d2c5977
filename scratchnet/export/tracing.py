"""Tracing: recording the operations that lead from a network's input to its outputs.

One trace can't distinguish a dynamic size from a constant, or a weight from something that Python
computed from the input. So there are two, with different values and different dynamic sizes.
A tensor that doesn't derive from the input, and is equal in both, is a constant.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from scratchnet.autograd import Function, no_grad
from scratchnet.backends import Shape
from scratchnet.errors import InputError
from scratchnet.nn import Module
from scratchnet.ops.random import Random
from scratchnet.tensor import Tensor, observing

type Outputs = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
type Source = int | Tensor | None  # of an operand: a step's index, a constant, or none
type Pair = tuple[int, int]  # a step's index in each recording

MIN_TRACE_SIZE = 32  # of a dynamic axis, so that it still varies after strided layers
_DIFFERENT_OPERATIONS = (
    "Can't export a network that runs other operations on an input of another size or other "
    "values; remove its loop over the batch, or its branch"
)


class Free(NamedTuple):
    """A dynamic axis called `name`, whose size is any multiple of `step`."""

    name: str
    step: int = 1


class Step(NamedTuple):
    """A traced operation. Each input is an earlier step's index, a constant tensor, or None."""

    function: Function
    inputs: tuple[Source, ...]
    shape: Shape
    dtype: np.dtype


class Trace(NamedTuple):
    """The steps in order, where step 0 is the input, and the step index of each named output."""

    steps: list[Step]
    outputs: dict[str, int]


def trace_twice(
    network: Module, run: Callable[[Tensor], Outputs], shape: Sequence[int | Free], dtype: Any
) -> list[Trace]:
    """Trace `run` on two random batches of `shape` and `dtype`, with `network` briefly in eval.

    The traces have the same operations and connections.

    Raises:
        InputError: `run` reads the input's values, or its operations depend on the input.
    """
    modes = [(module, module.training) for module in network.modules()]
    try:
        network.eval()
        batches = _generate_batches(shape, dtype)
        first, second = (_Recorder(run, Tensor(x, backend=network.backend)) for x in batches)
        return _align_recordings(first, second)
    finally:
        for module, training in modes:
            module.training = training


def _generate_batches(shape: Sequence[int | Free], dtype: Any) -> Iterator[np.ndarray]:
    """Yield two random batches, between which each dynamic axis grows by a different factor."""
    rng = np.random.default_rng(0)
    for batch_size, *factors in (1,) * (len(shape) + 1), range(3, len(shape) + 4):
        sizes = [batch_size]
        for size, factor in zip(shape, factors, strict=True):
            if isinstance(size, Free):
                size = math.ceil(MIN_TRACE_SIZE / size.step) * size.step * factor
            sizes.append(size)
        high = 256 if np.dtype(dtype) == np.uint8 else 2  # pixels, or indices that fit any table
        values = rng.random(sizes) if np.dtype(dtype).kind == "f" else rng.integers(0, high, sizes)
        yield values.astype(dtype)


class _Record(NamedTuple):
    """A step as it was recorded, with its output."""

    step: Step
    output: Tensor
    checksum: int
    depends_on_input: bool


class _Recorder:
    """Records `run(x)`. A tensor is known by its array, which `detach` shares, and checksum."""

    def __init__(self, run: Callable[[Tensor], Outputs], x: Tensor) -> None:
        self.records: list[_Record] = []  # which keep their arrays alive, so that no id is reused
        self._indices: dict[int, int] = {}  # of the records, by array id
        self._add_record(Function(), (), x, depends_on_input=True)
        with no_grad(), observing(self._record_operation, self._reject_host_read):
            results = run(x)
        if isinstance(results, Sequence):
            results = {f"output_{index}": tensor for index, tensor in enumerate(results)}
        self.outputs: dict[str, int] = {}
        for name, y in (results if isinstance(results, Mapping) else {"output": results}).items():
            if not isinstance(y, Tensor) or not isinstance(index := self._find_source(y), int):
                raise InputError(
                    f"Can't export `{name}`: no operations on tensors lead to it from the input; "
                    "compute it with Tensor's methods"
                )
            self.outputs[name] = index

    def get_constant(self, source: Source) -> Tensor | None:
        """Return the tensor `source`, or None if there is none or it derives from the input."""
        if not isinstance(source, int):
            return source
        return None if self.records[source].depends_on_input else self.records[source].output

    def _find_source(self, tensor: Tensor) -> int | Tensor:
        """Return the index of the record that produced `tensor`, or else a snapshot of it."""
        tensor.version.check_valid()
        index = self._indices.get(id(tensor.data))
        if index is not None and self.records[index].checksum == _compute_checksum(tensor):
            return index
        return _take_snapshot(tensor)

    def _depends_on_input(self, source: Source) -> bool:
        return isinstance(source, int) and self.records[source].depends_on_input

    def _record_operation(self, op: Function, inputs: Sequence[Tensor | None], y: Tensor) -> None:
        """Record `y = op(*inputs)`, even of constants, since `op` may hold a dynamic size."""
        sources = tuple(None if x is None else self._find_source(x) for x in inputs)
        is_variable = isinstance(op, Random) or any(map(self._depends_on_input, sources))
        self._add_record(op, sources, y, is_variable)

    def _reject_host_read(self, tensor: Tensor) -> None:
        """Raise InputError if `tensor`, which Python is about to read, depends on the input."""
        if self._depends_on_input(self._find_source(tensor)):
            raise InputError(
                "Can't export a network that reads its input's values in Python, by `if`, item() "
                "or numpy(): a trace would record only one outcome; use operations on "
                "tensors, such as where()"
            )

    def _add_record(
        self, op: Function, inputs: tuple[Source, ...], y: Tensor, depends_on_input: bool
    ) -> None:
        self._indices[id(y.data)] = len(self.records)
        step = Step(op, inputs, y.shape, y.dtype)
        self.records.append(
            _Record(step, _take_snapshot(y), _compute_checksum(y), depends_on_input)
        )


def _align_recordings(first: _Recorder, second: _Recorder) -> list[Trace]:
    """Pair the steps that the outputs need, from the outputs back, and fold the constant ones."""
    if first.outputs.keys() != second.outputs.keys():
        raise InputError(_DIFFERENT_OPERATIONS)
    outputs = {name: (index, second.outputs[name]) for name, index in first.outputs.items()}
    pending = [(0, 0), *outputs.values()]
    inputs: dict[Pair, list[tuple[Source, Source]]] = {}
    while pending:
        if (pair := pending.pop()) in inputs:
            continue
        a, b = first.records[pair[0]].step, second.records[pair[1]].step
        if _get_signature(a) != _get_signature(b):
            raise InputError(_DIFFERENT_OPERATIONS)
        inputs[pair] = [_fold(first, second, *xs) for xs in zip(a.inputs, b.inputs, strict=True)]
        pending += [(i, j) for i, j in inputs[pair] if isinstance(i, int) and isinstance(j, int)]
    indices: dict[Any, int] = {pair: index for index, pair in enumerate(sorted(inputs))}
    traces = []
    for side, recorder in enumerate((first, second)):
        steps = []
        for pair in indices:
            sources = (
                indices[xs] if isinstance(xs[side], int) else xs[side] for xs in inputs[pair]
            )
            steps.append(recorder.records[pair[side]].step._replace(inputs=tuple(sources)))
        traces.append(Trace(steps, {name: indices[pair] for name, pair in outputs.items()}))
    return traces


def _get_signature(step: Step) -> object:
    """Return what must not differ between the two traces of a step."""
    return type(step.function), len(step.shape), [x is None for x in step.inputs]


def _fold(first: _Recorder, second: _Recorder, a: Source, b: Source) -> tuple[Source, Source]:
    """Return an operand's sources in the two recordings, as tensors unless it needs a step."""
    x, y = first.get_constant(a), second.get_constant(b)
    are_steps = isinstance(a, int) and isinstance(b, int)
    if x is None or y is None:
        if not (are_steps or a is None):
            raise InputError(_DIFFERENT_OPERATIONS)
        return a, b
    if are_steps and (x.shape != y.shape or _compute_checksum(x) != _compute_checksum(y)):
        return a, b
    return x, y


def _take_snapshot(tensor: Tensor) -> Tensor:
    """Return a tensor of the same array, which later in-place methods don't rebind."""
    return Tensor(tensor.data, backend=tensor.backend)


def _compute_checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.backend.to_host(tensor.data).data)
