"""Each case's forward and backward pass replay in a CUDA graph, with the portable results."""

import functools

import numpy as np
import pytest

import scratchnet
from scratchnet import get_backend
from scratchnet.backends.cuda import CudaBackend
from tests.backends.closeness import FLOAT32
from tests.conformance.case import assert_matches
from tests.conformance.catalog import CASES
from tests.emulator import create_emulated_backend

FLOAT16 = 4e-3  # a few roundings of operands and results
FLOAT16_KERNELS = "conv2d_", "grouped_conv", "attention_"  # prefixes of their names
NAMES = [name for name, case in CASES.items() if case.inputs and not case.not_capturable]


@pytest.fixture(scope="module", params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "emulated":
        return create_emulated_backend()
    if not isinstance(get_backend("auto"), CudaBackend):
        pytest.skip("needs an NVIDIA GPU and CuPy")
    return CudaBackend(tune=False)


@pytest.fixture
def kernel_names(gpu, monkeypatch):
    """A list that grows with the name of each kernel that `gpu` launches."""
    names, launch = [], type(gpu.launch).__call__

    def record_launch(self, name, /, *arguments, **keywords):
        names.append(name)
        launch(self, name, *arguments, **keywords)

    monkeypatch.setattr(type(gpu.launch), "__call__", record_launch)
    return names


def compute_results(case, layer, backend, *arrays):
    """Return the outputs and the gradients of their sum of squares, as one flat array."""
    tensors = case.create_tensors(dict(zip(case.inputs, arrays, strict=True)), backend)
    outputs = case.run(scratchnet, layer, tensors)
    if losses := [(y * y).sum() for y in outputs if y.requires_grad]:
        sum(losses).backward()
    grads = [x.grad for x in (*tensors.values(), *layer.parameters()) if x.grad is not None]
    for parameter in layer.parameters():
        parameter.grad = None
    return backend.flatten_arrays([backend.cast(x.data, np.float32) for x in (*outputs, *grads)])


def capture_case(case, backend):
    """Run `case` eagerly, then capture it. Return the graph, and the layer that it reads."""
    layer, arrays = (
        case.create_layer(backend),
        [*map(backend.asarray, case.generate_arrays().values())],
    )
    compute_results(case, layer, backend, *arrays)
    return backend.capture_graph(
        functools.partial(compute_results, case, layer, backend), arrays
    ), layer


@pytest.mark.parametrize("name", NAMES)
def test_replay_on_new_inputs_matches_the_portable_back_end(name, gpu, kernel_names):
    case, portable = CASES[name], get_backend("portable")
    (replay, _layer), arrays = capture_case(case, gpu), case.generate_arrays(seed=1).values()
    result = gpu.to_host(replay(*map(gpu.asarray, arrays)))
    expected = compute_results(case, case.create_layer(portable), portable, *arrays)
    uses_float16 = any(kernel.startswith(FLOAT16_KERNELS) for kernel in kernel_names)
    assert_matches(result, expected, tolerance=FLOAT16 if uses_float16 else FLOAT32)
