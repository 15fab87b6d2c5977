"""Tracing of a folded network: the operations of one call, as steps that run without its modules.

Consecutive steps that an inference graph can express are compiled by the back end. Each of the
others calls its `Function` again.
"""

import copy
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from scratchnet.autograd import Function
from scratchnet.backends import graph
from scratchnet.backends.graph import Graph, GraphCompiler, Node, PreparedWeights
from scratchnet.backends.types import Array, Shape
from scratchnet.nn.lowering import Lowering, lower_function, lower_head
from scratchnet.tensor import Tensor

NONE = 0  # the slot that holds None, for an omitted input

active_trace: ContextVar["Trace | None"] = ContextVar("active_trace", default=None)


class Step(NamedTuple):
    """Computes the arrays in the slots `outputs` from those in `inputs`, by `run` or `lowering`."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    run: Callable[..., Sequence[Array]] | None
    lowering: Lowering | None = None
    is_worth_compiling: bool = False


class Trace:
    """Records operations. Each array has a slot, and one that no operation made is a constant."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.steps: list[Step] = []
        self.constants: dict[int, Array] = {NONE: None}
        self.shapes: list[Shape] = [()]
        self._slots: dict[int, tuple[weakref.ref[Any], int]] = {}  # by the array's id
        self._node_slots: set[int] = set()  # the outputs of the steps that have a lowering
        self.inputs = [self._add_slot(x.data) for x in inputs]

    def _add_slot(self, array: Array) -> int:
        self._slots[id(array)] = weakref.ref(array), len(self.shapes)
        self.shapes.append(array.shape)
        return len(self.shapes) - 1

    def get_slot(self, tensor: Tensor | None) -> int:
        """Return the slot of `tensor`, which is added as a constant if it has none."""
        if tensor is None:
            return NONE
        reference, slot = self._slots.get(id(tensor.data), (None, NONE))
        if reference is None or reference() is not tensor.data:
            self.constants[slot := self._add_slot(tensor.data)] = tensor.data
        return slot

    def record_function(
        self, function: Function, inputs: Sequence[Tensor | None], output: Tensor
    ) -> None:
        """Append a step for `function`, which has just run."""
        slots = [self.get_slot(x) for x in inputs]
        # `apply` sets `needs_input_grad` just before `forward`, which saves what follows it.
        template = object.__new__(type(function))
        names = list(vars(function))
        for name in names[: names.index("needs_input_grad") + 1]:
            vars(template)[name] = vars(function)[name]
        step = Step(slots, [self._add_slot(output.data)], functools.partial(_rerun, template))
        operands = [x for x, slot in zip(inputs, slots, strict=True) if slot not in self.constants]
        constants = [self.constants[slot] for slot in slots if slot in self.constants]
        is_ordered = all(slot in self.constants for slot in slots[len(operands) :])
        is_rows = operands and output.ndim == 2 and output.shape[:1] == self.shapes[slots[0]][:1]
        if operands and is_ordered and _are_feature_maps(*operands, output):
            shapes = [self.shapes[slot] for slot in slots[: len(operands)]]
            lowering, is_conv = lower_function(function, template, shapes, constants)
            step = step._replace(lowering=lowering, is_worth_compiling=is_conv)
        elif is_rows and len(operands) == 1 and slots[0] in self._node_slots:
            step = step._replace(lowering=lower_head(function, constants))
        self._append_step(step)

    def _append_step(self, step: Step) -> None:
        self.steps.append(step)
        self._node_slots.update(step.outputs if step.lowering else ())

    def can_lower(self, operands: Sequence[Tensor]) -> bool:
        """Return whether `operands` are traced feature maps, and so can be nodes of a graph."""
        is_traced = self.constants.keys().isdisjoint(map(self.get_slot, operands))
        return is_traced and _are_feature_maps(*operands)

    def replace_steps(
        self, first_step: int, operands: Sequence[Tensor], output: Tensor, lowering: Lowering
    ) -> None:
        """Replace the steps from `first_step` on by `output` = `lowering` of `operands`."""
        slots = [self.get_slot(x) for x in operands]
        del self.steps[first_step:]
        self._append_step(Step(slots, [self.get_slot(output)], None, lowering, True))

    def compile(
        self, outputs: Sequence[Tensor], compiler: GraphCompiler, weights: PreparedWeights
    ) -> "Replay":
        """Return the function from the traced inputs to `outputs`."""
        slots, steps = [self.get_slot(x) for x in outputs], list[Step]()
        phases = _assign_phases(self.steps, self.shapes)
        order = sorted(zip(phases, self.steps, strict=True), key=lambda pair: pair[0])
        groups = [[s for _, s in group] for _, group in itertools.groupby(order, lambda p: p[0])]
        for index, group in enumerate(groups):
            if any(step.is_worth_compiling for step in group):
                later = (step.inputs for other in groups[index + 1 :] for step in other)
                steps += self._compile_group(group, set(slots).union(*later), compiler, weights)
            else:
                steps += group
        return Replay(steps, self.inputs, slots, self.constants, len(self.shapes))

    def _compile_group(
        self, steps: list[Step], needed: set[int], compiler: GraphCompiler, weights: PreparedWeights
    ) -> list[Step]:
        """Return one step that computes those outputs of `steps` that are `needed`, if any are."""
        nodes: dict[int, Node] = {}
        inputs: list[int] = []
        for step in steps:
            operands = [slot for slot in step.inputs if slot not in self.constants]
            for slot in operands:
                if slot not in nodes:
                    nodes[slot] = Node(graph.Input(), [], self.shapes[slot][1:])
                    inputs.append(slot)
            assert step.lowering
            nodes[step.outputs[0]] = step.lowering(*(nodes[slot] for slot in operands))
        outputs = [step.outputs[0] for step in steps if step.outputs[0] in needed]
        if not outputs:
            return []
        segment = Graph([nodes[slot] for slot in inputs], [nodes[slot] for slot in outputs])
        run = compiler.compile_graph(segment, self.shapes[inputs[0]][0], weights)
        shapes = [self.shapes[slot] for slot in outputs]  # some may have been flattened
        return [Step(inputs, outputs, lambda *x: list(map(np.reshape, run(*x), shapes)))]


def _rerun(template: Function, *arrays: Array) -> list[Array]:
    """Run a copy of `template`, since `forward` saves arrays on its function."""
    return [np.asarray(copy.copy(template).forward(*arrays))]


def _are_feature_maps(*tensors: Tensor | None) -> bool:
    """Return whether `tensors` are float32 [N, H, W, C], with one N and at least one element."""
    batch_sizes = {
        x is not None and x.ndim == 4 and x.dtype == np.float32 and math.prod(x.shape) and len(x)
        for x in tensors
    }
    return len(batch_sizes) == 1 and all(batch_sizes)


def _assign_phases(steps: Sequence[Step], shapes: Sequence[Shape]) -> list[tuple[int, int]]:
    """Return each step's (phase, batch size), in an order of execution with few, large graphs.

    Phases are odd for steps with a lowering and even for the others, and as early as possible.
    """
    phases: dict[int, int] = {}
    keys = []
    for step in steps:
        phase = max([0, *(phases.get(slot, 0) for slot in step.inputs)])
        phases[step.outputs[0]] = phase = phase + (phase + bool(step.lowering)) % 2
        keys.append((phase, shapes[step.outputs[0]][0] if step.lowering else 0))
    return keys


class Replay:
    """Runs `steps` on the arrays of the slots `inputs`, and returns those of `outputs`."""

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[int],
        outputs: Sequence[int],
        constants: dict[int, Array],
        slot_count: int,
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.initial_values = [constants.get(slot) for slot in range(slot_count)]
        last_uses = {slot: index for index, step in enumerate(steps) for slot in step.inputs}
        self.steps = [
            (step, [x for x in step.inputs if last_uses[x] == index and x not in outputs])
            for index, step in enumerate(steps)
        ]

    def __call__(self, *arrays: Array) -> list[Array]:
        values = self.initial_values.copy()
        for slot, array in zip(self.inputs, arrays, strict=True):
            values[slot] = array
        for step, dead_slots in self.steps:
            assert step.run
            results = step.run(*[values[slot] for slot in step.inputs])
            for slot, array in zip(step.outputs, results, strict=True):
                values[slot] = array
            for slot in dead_slots:
                values[slot] = None
        return [values[slot] for slot in self.outputs]
