"""Training and inference jobs for a module: in scratchnet, PyTorch's modes and ONNX Runtime."""

import functools
import io
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import onnxruntime
import torch
import torch._inductor.compile_fx  # here, or every contender would import it for itself

from benches.harness import OURS, Contender, Job, call_in_subprocess, disable_malloc_trimming
from benches.torch_reference import convert_to_torch
from scratchnet import Tensor, nn, no_grad, optim
from scratchnet.autograd import Function
from scratchnet.backends import Shape
from scratchnet.tensor import apply
from scratchnet.training.trainer import Recipe, Trainer

EAGER, ONNX_RUNTIME = "eager", "ONNX Runtime"
LEARNING_RATE = 1e-3


class Mode(NamedTuple):
    channels_last: bool = True
    tuned: bool = True  # malloc keeps freed memory; also see `convert_to_torch`
    compiled: bool = False
    bfloat16: bool = False


MODES = {
    EAGER: Mode(channels_last=False, tuned=False),
    "channels-last": Mode(tuned=False),
    "tuned": Mode(),
    "compiled": Mode(compiled=True),
    "bfloat16": Mode(bfloat16=True),
}


class Case(NamedTuple):
    """One row of a table: a module, its input shape, and the workload to time.

    A `step` ends with SGD, and outputs the loss after one step. A `pass` is forward and backward,
    and outputs the input's gradient. A `prediction` is forward in `eval`.
    """

    name: str
    build: Callable[[], nn.Module]
    shape: Shape
    workload: Literal["step", "pass", "prediction"]
    input_count: int = 1
    tolerance: float = 1e-3
    exportable: bool = True  # ONNX has no eigendecomposition
    statistics: tuple[tuple[str, np.ndarray], ...] = ()  # batch norm buffers, by path

    def build_module(self) -> nn.Module:
        with nn.seeded(0):
            module = self.build()
        tensors = module.named_tensors()
        for path, values in self.statistics:
            tensors[path].data[...] = values
        return module.train(self.workload != "prediction")

    def measure_statistics(self) -> tuple[tuple[str, np.ndarray], ...]:
        """Return batch norm statistics of the inputs, which keep random activations in range."""
        for submodule in (module := self.build_module().train()).modules():
            submodule.momentum = 1
        with no_grad():
            module(*map(Tensor, self.generate_inputs()))
        return tuple(item for item in module.state_dict().items() if "running_" in item[0])

    def generate_inputs(self) -> list[np.ndarray]:
        return [_generate_noise(self.shape, seed) for seed in range(self.input_count)]

    def create_contenders(self) -> dict[str, Contender]:
        if self.workload == "prediction":
            self = self._replace(statistics=call_in_subprocess(self.measure_statistics))
        contenders = {OURS: Contender(functools.partial(_prepare_scratchnet, self))}
        for name, mode in MODES.items():
            tolerance = max(self.tolerance, 0.25 * mode.bfloat16)
            contenders[name] = Contender(functools.partial(_prepare_torch, self, mode), tolerance)
        if self.workload == "prediction" and self.exportable:
            contenders[ONNX_RUNTIME] = Contender(
                functools.partial(_prepare_onnx_runtime, self), self.tolerance
            )
        return contenders


def _generate_noise(shape: Shape, seed: int = 9) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class InjectGradient(Function):
    """A scalar loss whose backward returns `grad(shape)`, in place of the rest of a network."""

    def __init__(self, grad: Callable[[Shape], np.ndarray]) -> None:
        self.grad = grad

    def forward(self, y: np.ndarray) -> np.ndarray:
        self.shape = y.shape
        return np.zeros((), y.dtype)

    def backward(self, grad: np.ndarray) -> np.ndarray:
        return self.grad(self.shape)


def _prepare_scratchnet(case: Case) -> Job:
    module, arrays = case.build_module(), case.generate_inputs()
    if case.workload == "prediction":
        folded = nn.fold(module)
        return no_grad()(lambda: folded(*map(Tensor, arrays)).data)
    if case.workload == "step":

        def compute_loss(y: Tensor, labels: Tensor) -> Tensor:
            return nn.cross_entropy(y, labels) if y.ndim == 2 else (y * y).mean()

        trainer = Trainer(module, Recipe(1, optim.Steps(LEARNING_RATE)), compute_loss)
        trainer.optimizer.set_lr(LEARNING_RATE)
        batch = Tensor(arrays[0]), Tensor(_generate_labels(case))
        trainer.step(*batch)
        return lambda: trainer.step(*batch).item()
    grad = functools.cache(_generate_noise)

    def forward_backward() -> np.ndarray:
        for parameter in module.parameters():
            parameter.node.grad = None
        inputs = [Tensor(array, requires_grad=True) for array in arrays]
        apply(InjectGradient(grad), module(*inputs)).backward()
        return inputs[0].grad.data

    return forward_backward


def _generate_labels(case: Case) -> np.ndarray:
    return np.arange(case.shape[0]) % 2


def to_torch(array: np.ndarray, channels_last: bool) -> torch.Tensor:
    """Convert an NHWC array to an NCHW tensor, in either memory format."""
    x = torch.from_numpy(array)
    if x.ndim != 4:
        return x
    return x.permute(0, 3, 1, 2) if channels_last else x.permute(0, 3, 1, 2).contiguous()


def _to_nhwc(y: torch.Tensor) -> torch.Tensor:
    y = y.detach().float()
    return y.permute(0, 2, 3, 1) if y.ndim == 4 else y


def convert_for_mode(
    module: nn.Module, mode: Mode
) -> tuple[torch.nn.Module, Callable[..., torch.Tensor]]:
    """Return the PyTorch equivalent of `module`, and its forward function in `mode`."""
    if mode.tuned:
        disable_malloc_trimming()
    network = convert_to_torch(module, mode.tuned)
    if mode.channels_last:
        network = network.to(memory_format=torch.channels_last)
    options = {"freezing": not module.training, "compile_threads": 1}
    forward = torch.compile(network, options=options) if mode.compiled else network
    return network, torch.autocast("cpu", torch.bfloat16)(forward) if mode.bfloat16 else forward


def _prepare_torch(case: Case, mode: Mode) -> Job:
    network, forward = convert_for_mode(case.build_module(), mode)
    batch = [to_torch(array, mode.channels_last) for array in case.generate_inputs()]
    if case.workload == "prediction":
        return torch.inference_mode()(lambda: _to_nhwc(forward(*batch)))
    if case.workload == "step":
        optimizer = torch.optim.SGD(
            network.parameters(),
            LEARNING_RATE,
            0.9,
            weight_decay=5e-4,
            nesterov=True,
            fused=mode.tuned,
        )
        labels = torch.from_numpy(_generate_labels(case))

        def step() -> float:
            optimizer.zero_grad()
            y = forward(*batch).float()
            loss = torch.nn.functional.cross_entropy(y, labels) if y.ndim == 2 else (y * y).mean()
            loss.backward()
            optimizer.step()
            return loss.item()

        step()
        return step
    grad = functools.cache(
        lambda shape, dtype: to_torch(_generate_noise(shape), mode.channels_last).to(dtype)
    )

    def forward_backward() -> torch.Tensor:
        network.zero_grad()
        inputs = [x.detach().requires_grad_() for x in batch]
        y = forward(*inputs)
        y.backward(grad((len(y), *y.shape[2:], y.shape[1]), y.dtype))
        return _to_nhwc(inputs[0].grad)

    return forward_backward


def create_onnx_session(module: nn.Module, *batch: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Export the PyTorch equivalent of `module`, and return a function that runs ONNX Runtime."""
    names = [f"x{index}" for index in range(len(batch))]
    torch.onnx.export(
        convert_to_torch(module), batch, file := io.BytesIO(), input_names=names, dynamo=False
    )
    session = onnxruntime.InferenceSession(file.getvalue())

    def run(*inputs: Any) -> torch.Tensor:
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def _prepare_onnx_runtime(case: Case) -> Job:
    batch = [to_torch(array, channels_last=False) for array in case.generate_inputs()]
    run = create_onnx_session(case.build_module(), *batch)
    return lambda: _to_nhwc(run(*batch))
